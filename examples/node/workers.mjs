// One bus for all threads: the main thread hands out numbers, and a worker squares them.

import { Worker, isMainThread } from 'node:worker_threads';
import { Broker } from 'libpubsub';

const broker = Broker.shared('squares');

if (isMainThread) {
  // Nothing is stored for later subscribers, so the worker says when it is listening.
  broker.subscribe('ready', () => ['2', '3', '4'].forEach((number) => broker.publish('job', number)));
  const results = broker.mailbox();
  results.subscribe('result');
  new Worker(new URL(import.meta.url));

  let count = 0;
  for await (const { data } of results) {
    console.log(data);
    if (++count === 3) break;
  }
  broker.publish('stop', '');
  broker.close();
} else {
  broker.subscribe('job', (number) => broker.publish('result', `${number} squared is ${number * number}`));
  broker.subscribe('stop', () => broker.close());
  broker.publish('ready', '');
}
