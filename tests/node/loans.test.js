'use strict';
// Loans, lists, and large payloads that are read where they lie.

const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { once } = require('node:events');
const { readFileSync, writeFileSync } = require('node:fs');
const { after, it } = require('node:test');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { Broker } = require('libpubsub');
const { RedisServer } = require('./redis');
const { code, collectUntil, inProcess, inWorker, newBus, prints, until } = require('./support');

const SIZE = 1 << 20;
const server = RedisServer.start();
after(async () => (await server).stop());

const URLS = { memory: () => `memory://${randomUUID()}`, ipc: newBus, redis: async () => (await server).url };
const isAll = (buffer, byte, size = SIZE) => buffer.equals(Buffer.alloc(size, byte));

async function member(t, url) {
  const broker = await Broker.connect(url);
  t.after(() => broker.close());
  return broker;
}

async function frames(broker, options) {
  const box = broker.mailbox({ buffer: true, ...options });
  box.subscribe('frames');
  await box.flush();
  return box;
}

for (const [kind, newUrl] of Object.entries(URLS)) {
  const test = (title, body) =>
    it(`${kind}: ${title}`, async (t) => {
      const url = await newUrl();
      const [writer, reader] = [await member(t, url), await member(t, url)];
      await body({ writer, reader, box: await frames(reader) });
    });

  test('publishing ends a loan, and a later write reaches nobody', async ({ writer, box }) => {
    for (const call of ['publish', 'publishAsync', 'publishConfirmed']) {
      for (const size of [0, 5, SIZE]) {
        const loan = writer.loan(size).fill(7);
        const slice = loan.subarray(1);
        const sent = writer[call]('frames', loan);
        loan[0] = slice[0] = 8;
        await sent;
        assert.deepEqual([loan.length, slice.length, isAll((await box.get()).data, 7, size)], [0, 0, true]);
        for (const again of [loan, [loan]]) assert.throws(() => writer.publish('frames', again), code('INVALID'));
      }
    }
  });

  test('a part of a loan may be published', async ({ writer, box }) => {
    for (const from of [0, 3]) {
      const loan = writer.loan(SIZE).fill(1).fill(2, from, from + 500_000);
      writer.publish('frames', loan.subarray(from, from + 500_000));
      assert.deepEqual([loan.length, isAll((await box.get()).data, 2, 500_000)], [0, true]);
    }
  });

  test('a list is joined', async ({ writer, box }) => {
    for (const call of ['publish', 'publishAsync', 'publishConfirmed']) {
      for (const body of [Buffer.of(1, 2), Buffer.alloc(SIZE, 'abc')]) {
        await writer[call]('frames', ['é', new Uint8Array(0), body, Uint16Array.of(0x4141), new ArrayBuffer(1)]);
        assert.ok((await box.get()).data.equals(Buffer.concat([Buffer.from('é'), body, Buffer.from('AA\0')])));
      }
    }
    writer.publish('frames', []);
    assert.equal((await box.get()).data.length, 0);
  });

  test("a write to a large payload is seen by no other mailbox or listener's thread", async ({ writer, reader, box }) => {
    const [own, other] = [await frames(writer), await frames(reader)];
    let spoilt = 0;
    await reader.subscribe('frames', (data) => void (data.fill(0), spoilt++), { buffer: true }).flush();
    for (const frame of [writer.loan(SIZE).fill(7), Buffer.alloc(SIZE, 7)]) writer.publish('frames', frame);
    await until(() => spoilt === 2);
    const got = [];
    for (const from of [box, box, other, other, own, own]) {
      const { data } = await from.get();
      assert.ok(isAll(data, 7));
      got.push(data.fill(got.length));
    }
    assert.ok(got.every((data, at) => isAll(data, at)));
  });
}

it('a loan that waits for room is published whole', async () => {
  const broker = new Broker();
  const box = await frames(broker, { maxMessages: 1 });
  const sent = Promise.all([1, 2, 3].map((byte) => broker.publishAsync('frames', broker.loan(SIZE).fill(byte))));
  await nextTurn();
  for (const byte of [1, 2, 3]) assert.ok(isAll((await box.get()).data, byte));
  assert.deepEqual(await sent, [1, 1, 1]);
});

it('a wrong size or part is refused, and a loan outlasts its broker', () => {
  const broker = new Broker();
  for (const size of [-1, 1.5, Infinity]) assert.throws(() => broker.loan(size), { code: 'ERR_OUT_OF_RANGE' });
  assert.throws(() => broker.loan(2 ** 40), code('PAYLOAD_TOO_LARGE'));
  assert.throws(() => broker.publish('c', ['', 1]), /data\[1\] must be/);
  const loan = broker.loan(SIZE);
  broker.close();
  assert.throws(() => broker.publish('c', loan), code('CLOSED'));
  assert.ok(isAll(loan.fill(1), 1));
});

it("frames stay whole across 100,000 later messages, their publisher's death, and close", async (t) => {
  const [url, held] = [newBus(), []];
  const broker = await member(t, url);
  const box = await frames(broker);
  let later = 0;
  broker.subscribe('frames', (data) => void held.push(data), { buffer: true });
  broker.subscribe('later', () => void later++, { buffer: true });
  const script = async ({ Broker, url, size }) => {
    const broker = await Broker.connect(url);
    // They are more than a reader may hold in place.
    for (let byte = 0; byte < 80; byte++) broker.publish('frames', broker.loan(size).fill(byte));
    for (let at = 0; at < 100_000; at++) broker.publish('later', at % 1000 ? 'x' : broker.loan(size).fill(255));
    process.stdin.resume();
  };
  const writer = inProcess(script, { url, size: SIZE });
  const taken = [];
  while (taken.length < 80) taken.push((await box.get()).data);
  await until(() => later === 100_000);
  const areWhole = () => [held, taken].every((all) => all.length === 80 && all.every((data, at) => isAll(data, at)));
  assert.ok(areWhole());
  writer.child.kill('SIGKILL');
  await writer;
  await collectUntil(() => broker.members === 1);
  assert.ok(areWhole());
  broker.close();
  global.gc();
  assert.ok(areWhole());
  assert.ok(isAll(taken[0].fill(9), 9) && isAll(held[0], 0));
});

it('a frame reaches another member, or another thread, with no copy', async (t) => {
  const peak = () => Number(/VmHWM:\s*(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))[1]) << 10;
  const size = 48 << 20;
  for (const url of [newBus(), URLS.memory()]) {
    const [broker, held] = [await member(t, url), []];
    const client = broker.subscribe('frames', (data) => void held.push(data), { buffer: true });
    const send = async ({ Broker, url, size }) => {
      const { parentPort } = require('node:worker_threads');
      const broker = await Broker.connect(url);
      const loan = broker.loan(size).fill(7);
      parentPort.on('message', () => broker.publish('frames', loan) + broker.publish('sent', '')).postMessage('filled');
    };
    const sent = broker.mailbox();
    sent.subscribe('sent');
    const worker = inWorker(send, { url, size });
    await once(worker, 'message');
    // This forgets the peak so far.
    writeFileSync('/proc/self/clear_refs', '5');
    const before = peak();
    worker.postMessage('go');
    while (sent.queued.messages === 0);
    await until(() => held.length === 1);
    assert.deepEqual([held[0][size - 1], peak() - before < size / 2, client.dropped], [7, true, 0]);
    await worker.terminate();
  }
});

it('a loop that never yields keeps neither its loans nor what it has received', () => {
  const script = ({ Broker }) => {
    const broker = new Broker();
    const box = broker.mailbox({ buffer: true });
    box.subscribe('c');
    for (let round = 0; round < 250; round++) {
      broker.publish('c', broker.loan(4 << 20).fill(1));
      box.tryGet();
    }
    console.log(process.memoryUsage.rss() < 600 << 20);
  };
  return prints(inProcess(script), 'true\n');
});

for (const [kind, newUrl] of Object.entries(URLS)) {
  it(`${kind}: a read that ends after its loan was published, refused or dropped spoils no other message`, async () => {
    const script = async ({ Broker, url, fifo, size }) => {
      const fs = require('node:fs');
      require('node:child_process').execFileSync('mkfifo', [fifo]);
      const [broker, fd] = [await Broker.connect(url), fs.openSync(fifo, 'r+')];
      const box = broker.mailbox({ buffer: true });
      box.subscribe('later');
      const ends = [
        (loan) => broker.publish('nobody', loan),
        (loan) => broker.publish('nobody', loan.subarray(1)),
        (loan) => broker.publishAsync('c'.repeat(70_000), loan).catch(() => {}),
        () => {},
      ];
      const collect = () => (global.gc(), require('node:timers/promises').setImmediate());
      for (const [end, isLate] of ends.flatMap((end) => [[end, false], [end, true]])) {
        let loan = broker.loan(size);
        const read = new Promise((resolve) => fs.read(fd, loan, 4096, 4096, null, (...answer) => resolve(answer[0] ?? answer[1])));
        if (isLate) await collect();
        end(loan);
        loan = null;
        for (let round = 0; round < 2; round++) await collect();
        const later = [broker.loan(size).fill(1), broker.loan(size).fill(1)];
        fs.writeSync(fd, Buffer.alloc(4096, 2));
        if ((await read) !== 4096) console.log(await read);
        for (const frame of later) broker.publish('later', frame);
        for (const { data } of [await box.get(), await box.get()]) if (data.includes(2)) console.log('spoilt');
      }
      broker.close();
    };
    await prints(inProcess(script, { url: await newUrl(), fifo: `${newBus().slice('ipc://'.length)}/fifo`, size: SIZE }), '');
  });

  it(`${kind}: a socket that goes on reading into a published loan spoils no other message`, async () => {
    const script = async ({ Broker, url, size }) => {
      const [net, { once }] = [require('node:net'), require('node:events')];
      const [broker, server] = [await Broker.connect(url), net.createServer().listen(0, '127.0.0.1')];
      const box = broker.mailbox({ buffer: true });
      box.subscribe('later');
      await Promise.all([box.flush(), once(server, 'listening')]);
      let loan = broker.loan(size);
      const onread = { buffer: loan, callback: (count) => void socket.emit('read', count) };
      const socket = net.connect({ port: server.address().port, host: '127.0.0.1', onread });
      const [[peer]] = await Promise.all([once(server, 'connection'), once(socket, 'connect')]);
      broker.publish('nobody', loan);
      loan = onread.buffer = null;
      for (let round = 0; round < 2; round++) await (global.gc(), require('node:timers/promises').setImmediate());
      const later = [broker.loan(size).fill(1), broker.loan(size).fill(1)];
      peer.end('x');
      console.log(...(await once(socket, 'read')));
      for (const frame of later) broker.publish('later', frame);
      for (const { data } of [await box.get(), await box.get()]) if (data.includes('x')) console.log('spoilt');
      for (const open of [server, broker]) open.close();
    };
    await prints(inProcess(script, { url: await newUrl(), size: SIZE }), '1\n');
  });
}

it('a published loan is given back once it is collected, also behind one that is held', () => {
  const script = async ({ Broker }) => {
    const broker = new Broker();
    global.held = broker.loan(1);
    broker.publish('c', global.held);
    for (let round = 0; round < 500; round++) {
      broker.publish('c', broker.loan(4 << 20).fill(1));
      if (round > 250) await require('node:timers/promises').setImmediate();
    }
    console.log(process.memoryUsage.rss() < 600 << 20);
  };
  return prints(inProcess(script), 'true\n');
});
