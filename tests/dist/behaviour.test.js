'use strict';
// The rules of every broker, on an installed package. It starts no process, so an emulator can run it.

const assert = require('node:assert/strict');
const { mkdtempSync } = require('node:fs');
const path = require('node:path');
const { after, it } = require('node:test');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { Broker } = require('libpubsub');
const { describeBehaviour } = require('../node/behaviour');

const far = new Broker();
const server = far.listen(0);
after(() => far.close());

/** A server may push after it has answered, and each turn drains only a batch. */
async function afterRoundTrips(broker) {
  for (let trip = 0; trip < 2; trip++) await broker.flush();
  for (let turn = 0; turn < 20; turn++) await nextTurn();
}

const newBus = () => `ipc://${mkdtempSync(path.resolve('bus-'))}`;
const listener = async () => `redis://127.0.0.1:${(await server).port}`;

describeBehaviour('a private broker', (options) => new Broker(options), nextTurn);
describeBehaviour('ipc://', (options) => Broker.connect(newBus(), options), nextTurn);
describeBehaviour('a listener', async (options) => Broker.connect(await listener(), options), afterRoundTrips, false);

it('has groups, requests, presence, streams and loans between two members of a bus', async (t) => {
  const url = newBus();
  const [one, other] = [await Broker.connect(url), await Broker.connect(url)];
  t.after(() => Promise.all([one.close(), other.close()]));

  const job = new Promise((resolve) => other.topic('jobs').subscribe(resolve, { group: 'packers' }));
  one.topic('jobs').publish({ id: 1 });
  assert.deepEqual(await job, { id: 1 });

  other.serve('sum', (frame) => String(frame.reduce((sum, byte) => sum + byte)), { buffer: true });
  assert.equal(await one.request('sum', one.loan(1 << 20).fill(2)), String(2 << 20));

  const { id } = one.presence('room').join('key', 1);
  await one.presence('room').flush();
  assert.deepEqual(await other.presence('room').list(), [{ id, key: 'key', value: 1 }]);

  const position = await one.stream('flags').publish(true);
  assert.deepEqual(await other.stream('flags').last(), [position, true]);
});
