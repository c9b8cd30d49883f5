'use strict';
// The machine bus, between real processes.

const assert = require('node:assert/strict');
const { once } = require('node:events');
const { it } = require('node:test');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { Broker } = require('libpubsub');
const { describeBehaviour } = require('./behaviour');
const { PATIENCE, code, inProcess, inWorker, newBus, prints, until } = require('./support');

describeBehaviour('ipc://', (options) => Broker.connect(newBus(), { closeTimeout: PATIENCE, ...options }), nextTurn);

async function member(t, url, options) {
  const broker = await Broker.connect(url, options);
  t.after(() => broker.close());
  return broker;
}

/** Starts a member that takes one message of `c` at a time, and only when it is sent a line. */
async function reluctantReader(t, url, blockTimeout = 60_000) {
  const script = async ({ Broker, url, blockTimeout }) => {
    const broker = await Broker.connect(url, { onError() {} });
    const box = broker.mailbox({ maxMessages: 1, overflow: 'block', blockTimeout });
    box.subscribe('c');
    await box.flush();
    console.log('ready');
    await require('node:events').once(process.stdin, 'data');
    let count = 0;
    for await (const { data } of box) if (data !== `${count++}`.padEnd(100)) break;
    console.log(count - 1);
    process.stdin.destroy();
  };
  const reader = inProcess(script, { url, blockTimeout });
  t.after(() => reader.child.kill('SIGKILL'));
  await once(reader.child.stdout, 'data');
  return { reader };
}

it('a script may publish and end, and members come and go', async (t) => {
  const url = newBus();
  const broker = await member(t, url);
  const orders = broker.topic('orders').mailbox();
  await orders.flush();
  assert.deepEqual([broker.members, broker.status], [1, 'connected']);
  const script = async ({ Broker, url }) => {
    const broker = await Broker.connect(url);
    console.log(broker.members, await broker.publishConfirmed('orders', '0'), broker.topic('orders').publish({ id: 1 }));
  };
  await prints(inProcess(script, { url }), '2 1 0\n');
  assert.deepEqual([await orders.get(), await orders.get()], [0, { id: 1 }]);
  await until(() => broker.members === 1);
});

it("listeners get another member's bursts in one order, also after it has left", async (t) => {
  const [url, heard, expected] = [newBus(), [], []];
  const [broker, other] = [await member(t, url), await member(t, url)];
  const channels = { a: ['a', 'b'], b: ['b', 'c', 'é'], c: ['d'] };
  for (const [name, own] of Object.entries(channels)) {
    const client = broker.client((data, channel) => void heard.push(`${name} ${channel} ${data}`));
    for (const channel of own) client.subscribe(channel);
  }
  const box = broker.mailbox();
  box.subscribe('c');
  for (let round = 0; round < 200; round++) {
    const channel = ['a', 'b', 'c', 'é', 'b', 'd', 'a'][round % 7];
    for (let at = 0; at < (round * 37) % 300; at++) {
      const data = `${round} ${at} ü`.padEnd(at === 150 ? 40_000 : 0);
      other.publish(channel, data);
      for (const [name, own] of Object.entries(channels)) if (own.includes(channel)) expected.push(`${name} ${channel} ${data}`);
    }
    if (round % 50 === 0) await other.flush();
  }
  other.close();
  await broker.drain();
  assert.equal(heard.length, expected.length);
  assert.equal(heard.findIndex((line, at) => line !== expected[at]), -1);
  assert.equal(box.queued.messages, expected.filter((line) => line.startsWith('b c')).length);
});

it('a topic by reference encodes only while another member wants its channel', async (t) => {
  const [url, encoded, heard] = [newBus(), [], []];
  const [broker, other] = [await member(t, url), await member(t, url)];
  const encode = (value) => (encoded.push(value), JSON.stringify(value));
  const topic = broker.topic('c', { encode, byReference: true });
  topic.subscribe((value) => void heard.push(value));
  const values = [{ id: 1 }, { id: 2 }];
  topic.publish(values[0]);
  const box = other.topic('c').mailbox();
  await box.flush();
  topic.publish(values[1]);
  assert.deepEqual([await box.get(), encoded], [{ id: 2 }, [values[1]]]);
  assert.ok(heard[0] === values[0] && heard[1] === values[1]);
});

it('publishAsync waits for a slow member while the loop runs, and loses nothing', async (t) => {
  const url = newBus();
  const broker = await member(t, url, { maxBufferedBytes: 1000 });
  const { reader } = await reluctantReader(t, url);
  let sent = 0;
  const sending = (async () => {
    for (; sent < 500; sent++) await broker.publishAsync('c', `${sent}`.padEnd(100));
    await broker.publishAsync('c', 'end');
  })();
  for (let turn = 0; turn < 20; turn++) await nextTurn();
  assert.ok(sent < 500);
  reader.child.stdin.write('\n');
  await sending;
  await prints(reader, 'ready\n500\n');
  assert.equal(broker.linkTotals().possiblyLost, 0);
});

it('publishConfirmed runs own listeners at once, and waits for room up to its timeout', async (t) => {
  const [url, heard] = [newBus(), []];
  const broker = await member(t, url, { maxBufferedBytes: 1000 });
  const { reader } = await reluctantReader(t, url);
  broker.subscribe('c', (data) => void heard.push(data));
  const first = broker.publishConfirmed('c', '0'.padEnd(100));
  assert.deepEqual([heard.length, await first], [1, 2]);
  const counts = Array.from({ length: 50 }, (_, at) =>
    broker.publishConfirmed('c', `${at + 1}`.padEnd(100), { timeout: Infinity }),
  );
  await assert.rejects(broker.publishConfirmed('c', 'end', { timeout: 20 }), code('TIMEOUT'));
  reader.child.stdin.write('\n');
  assert.deepEqual(await Promise.all(counts), Array(50).fill(2));
  await prints(reader, 'ready\n51\n');
});

it('a worker whose publish waits for a slow member can be terminated', async (t) => {
  const url = newBus();
  await reluctantReader(t, url);
  const flood = async ({ Broker, url }) => {
    const broker = await Broker.connect(url, { maxBufferedBytes: 1000 });
    require('node:worker_threads').parentPort.postMessage('flooding');
    for (;;) broker.publish('c', 'x'.repeat(100));
  };
  const worker = inWorker(flood, { url });
  await once(worker, 'message');
  await new Promise((resolve) => setTimeout(resolve, 100));
  assert.equal(await worker.terminate(), 1);
});

it('a frozen member is passed over, and the loss is told', async (t) => {
  const [url, errors] = [newBus(), []];
  const broker = await member(t, url, { maxBufferedBytes: 1000, onError: (error) => errors.push(error.code) });
  const { reader } = await reluctantReader(t, url, 200);
  reader.child.kill('SIGSTOP');
  for (let count = 0; count < 100; count++) await broker.publishAsync('c', 'x'.repeat(100));
  await until(() => errors.includes(code('DROPPED').code));
  assert.ok(broker.linkTotals().possiblyLost > 0);
});

it("a member that listens puts its connections on the bus, within maxTotalBytes", async (t) => {
  const url = newBus();
  const [serving, other] = [await member(t, url), await member(t, url)];
  assert.throws(() => serving.listen(0), { ...code('LISTEN'), message: /needs a password/ });
  assert.ok(!serving.listen().port);
  const server = serving.listen(0, { maxTotalBytes: 64 << 20, password: 'sesame' });
  const client = await member(t, `redis://:sesame@127.0.0.1:${server.port}`, { onError() {} });
  const box = client.mailbox();
  box.subscribe('c');
  await box.flush();
  await serving.flush();
  other.publish('c', 'across');
  assert.equal((await box.get()).data, 'across');
  client.close();
});

it('a bad name is refused with the cause', () => assert.rejects(Broker.connect('ipc://a b'), code('ADDRESS')));
