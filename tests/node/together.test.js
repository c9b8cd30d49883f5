'use strict';
// Groups, requests, presence and peers: what the table of cases cannot say, because it needs promises, signals or threads.

const assert = require('node:assert/strict');
const { AsyncLocalStorage } = require('node:async_hooks');
const { randomUUID } = require('node:crypto');
const { getEventListeners, once } = require('node:events');
const { after, describe, it } = require('node:test');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { Broker } = require('libpubsub');
const { RedisServer } = require('./redis');
const { PATIENCE, code, collectUntil, inProcess, inWorker, newBus, prints, until } = require('./support');

const server = RedisServer.start();
after(async () => (await server).stop());

const URLS = { memory: () => `memory://${randomUUID()}`, ipc: newBus, redis: async () => (await server).url };
const PATIENT = { timeout: PATIENCE };
const numbers = (count) => Array.from({ length: count }, (_, at) => at);
const sorted = (values) => values.toSorted((a, b) => a - b);

/** A promise that its `open` resolves. */
function newGate() {
  let open;
  return Object.assign(new Promise((resolve) => (open = resolve)), { open });
}

for (const [scheme, newUrl] of Object.entries(URLS)) {
  /** Each test has two brokers and a name of its own, and must take the errors that it expects. */
  const test = (title, body) =>
    it(title, async (t) => {
      const [url, errors] = [await newUrl(), []];
      const connect = () => Broker.connect(url, { closeTimeout: PATIENCE, onError: (error) => errors.push(error) });
      const [near, far] = [await connect(), await connect()];
      t.after(() => [near, far].forEach((broker) => broker.close()));
      await body({ url, near, far, errors, name: randomUUID() });
      assert.deepEqual(errors, []);
    });

  describe(`a group on ${scheme}://`, () => {
    test('gives a listener no more while as many of its promises are pending as its concurrency', async ({ near, far, name }) => {
      const [gate, slow, quick] = [newGate(), [], []];
      await near.topic(name).subscribe((job) => (slow.push(job), gate), { group: 'g', concurrency: 2 }).flush();
      for (const job of numbers(50)) far.topic(name).publish(job);
      await until(() => slow.length === 2);
      far.topic(name).subscribe((job) => quick.push(job), { group: 'g' });
      // One more may have been set aside for the slow one.
      await until(() => quick.length >= 47);
      assert.equal(slow.length, 2);
      gate.open();
      await until(() => slow.length + quick.length === 50);
      assert.deepEqual(sorted([...slow, ...quick]), numbers(50));
    });

    test('has done its own jobs after a drain', async ({ near, name }) => {
      const done = [];
      await near.topic(name).subscribe(async (job) => (await nextTurn(), done.push(job)), { group: 'g' }).flush();
      for (const job of numbers(50)) near.topic(name).publish(job);
      await near.drain();
      assert.deepEqual(done, numbers(50));
    });

    for (const end of ['close', Symbol.asyncDispose]) {
      test(`has its last member do what waits at ${String(end)}`, async ({ near, name }) => {
        const done = [];
        await near.topic(name).subscribe((job) => void done.push(job), { group: 'g' }).flush();
        for (const job of numbers(50)) near.topic(name).publish(job);
        await near[end]();
        assert.deepEqual(done, numbers(50));
      });
    }

    test('passes its jobs to the next group of a broker that is being disposed of', async ({ near, name }) => {
      const [packing, shipping, shipped] = [near.topic(`${name}.pack`), near.topic(`${name}.ship`), []];
      await shipping.subscribe(async (job) => (await nextTurn(), shipped.push(job)), { group: 'shippers' }).flush();
      await packing.subscribe(async (job) => (await nextTurn(), shipping.publish(job)), { group: 'packers' }).flush();
      for (const job of numbers(20)) packing.publish(job);
      await near[Symbol.asyncDispose]();
      assert.deepEqual(shipped, numbers(20));
    });

    test('begins no more in a broker that is being disposed of, if others can go on', async ({ near, far, name }) => {
      const [gate, begun, box] = [newGate(), [], far.topic(name).mailbox({ group: 'g' })];
      await box.flush();
      for (let count = 0; count < 2; count++) await near.topic(name).subscribe((job) => (begun.push(job), gate), { group: 'g' }).flush();
      for (const job of numbers(20)) far.topic(name).publish(job);
      await until(() => begun.length === 2);
      const [closing, rest] = [near[Symbol.asyncDispose](), []];
      // It has the jobs that were set aside for the two only once they have left.
      while (rest.length < 18) rest.push(await box.get(PATIENT));
      gate.open();
      await closing;
      assert.deepEqual(sorted([...begun, ...rest]), numbers(20));
    });

    test('loses nothing when a busy member is disposed of', async ({ near, far, name }) => {
      const [gate, done] = [newGate(), []];
      let begun = 0;
      await near.topic(name).subscribe(async (job) => (begun++, await gate, done.push(job)), { group: 'g', prefetch: 8 }).flush();
      for (const job of numbers(20)) far.topic(name).publish(job);
      await until(() => begun === 1);
      await far.topic(name).subscribe((job) => done.push(job), { group: 'g' }).flush();
      const disposed = near[Symbol.asyncDispose]();
      await until(() => done.length === 19);
      assert.equal(near.closed, false);
      gate.open();
      await disposed;
      assert.deepEqual(sorted(done), numbers(20));
    });

    test("reports a member's failures, and runs it in no store", async ({ near, errors, name }) => {
      const [storage, stores] = [new AsyncLocalStorage(), []];
      const listener = (job) => {
        stores.push(storage.getStore());
        storage.enterWith('job');
        return job === 0 ? assert.fail('thrown') : Promise.reject(new Error('rejected'));
      };
      await storage.run('outer', async () => {
        await near.topic(name).subscribe(listener, { group: 'g' }).flush();
        for (const data of ['0', '{', '1']) near.publish(name, data);
      });
      await until(() => errors.length === 3);
      storage.disable();
      assert.deepEqual(errors.splice(0).map((error) => error.name), ['AssertionError', 'SyntaxError', 'Error']);
      assert.deepEqual(stores, [undefined, undefined]);
    });
  });

  describe(`requests on ${scheme}://`, () => {
    test('carry text, bytes, lists, loans and nothing', async ({ near, far, name }) => {
      const size = 1 << 20;
      const answer = (data) => (data.length === 0 ? undefined : data.length === size ? far.loan(size).fill(data) : ['re ', data]);
      await far.serve(name, answer, { buffer: true }).flush();
      assert.deepEqual([await near.request(name, 'é'), await near.request(name, '')], ['re é', '']);
      assert.deepEqual(await near.gather(name, [Buffer.of(255), 'x'], { buffer: true }), [Buffer.from('re \xffx', 'latin1')]);
      const loan = near.loan(size).fill(7);
      assert.ok((await near.request(name, loan, { buffer: true })).equals(Buffer.alloc(size, 7)));
      assert.equal(loan.length, 0);
    });

    test('carry the values of a topic, and tell the requester of every kind of failure', async ({ near, far, name }) => {
      const answers = { id: () => ({ id: 2n ** 60n }), none() {}, nan: () => NaN, late: () => Promise.reject('just text') };
      await far.topic(name).serve((kind) => answers[kind]()).flush();
      const topic = near.topic(name);
      assert.deepEqual([await topic.request('id'), await topic.gather('none')], [{ id: 2n ** 60n }, [null]]);
      await assert.rejects(topic.request('nan'), { ...code('REMOTE'), message: /has NaN/ });
      await assert.rejects(topic.gather('late'), { ...code('REMOTE'), message: 'just text', replies: [] });
      await assert.rejects(near.request(name, '{'), { ...code('REMOTE'), message: /JSON/ });
      await assert.rejects(topic.request(NaN), TypeError);
      await assert.rejects(near.topic(name, { decode: () => assert.fail('mine') }).request('id'), /mine/);
    });

    test('may be nested, or many at a time', async ({ near, far, name }) => {
      const depth = async (left) => (left === 0 ? 0 : 1 + (await far.topic(name).request(left - 1, PATIENT)));
      await far.topic(name).serve(depth, { concurrency: Infinity }).flush();
      const depths = numbers(2000).map((at) => (at % 100 === 0 ? at / 100 : 0));
      assert.deepEqual(await Promise.all(depths.map((left) => near.topic(name).request(left, PATIENT))), depths);
    });

    test('can be cancelled, and leave nothing on their signal', async ({ near, far, name }) => {
      const [gate, begun, controller] = [newGate(), newGate(), new AbortController()];
      const { signal } = controller;
      await far.serve(name, async (data) => (data === 'slow' && (begun.open(), await gate), data)).flush();
      assert.deepEqual([await near.request(name, 'a', { signal }), getEventListeners(signal, 'abort')], ['a', []]);
      const slow = near.request(name, 'slow', { signal, timeout: Infinity });
      await begun;
      controller.abort(new Error('mine'));
      for (const call of [slow, near.gather(name, '', { signal })]) await assert.rejects(call, /mine/);
      gate.open();
      assert.equal(await near.request(name, 'next'), 'next');
    });

    test('that have begun are answered by a service or a broker that is disposed of', async ({ near, far, name }) => {
      for (const pick of [(service) => service, () => far]) {
        const [gate, begun] = [newGate(), newGate()];
        const service = far.serve(name, () => (begun.open(), gate));
        await service.flush();
        const reply = near.request(name, '', PATIENT);
        await begun;
        const disposed = pick(service)[Symbol.asyncDispose]();
        assert.equal(await Promise.race([disposed, nextTurn('waiting')]), 'waiting');
        gate.open('done');
        assert.deepEqual([await reply, await disposed, service.closed], ['done', undefined, true]);
      }
    });

    test('end when their own broker closes', async ({ near, far, name }) => {
      await far.serve(name, () => new Promise(() => {})).flush();
      const reply = near.request(name, '', { timeout: Infinity });
      near.close();
      for (const call of [reply, near.request(name, '')]) await assert.rejects(call, code('CLOSED'));
    });

    test('reach a worker thread, and fail when that is terminated', async ({ url, near, name }) => {
      const serve = async ({ Broker, url, name }) => {
        const [broker, { parentPort }] = [await Broker.connect(url), require('node:worker_threads')];
        broker.presence(name).join('worker');
        await broker.serve(name, (data) => (data ? data.repeat(2) : new Promise(() => parentPort.postMessage('stuck')))).flush();
        await broker.presence(name).flush();
        parentPort.postMessage('ready');
      };
      const worker = inWorker(serve, { url, name });
      await once(worker, 'message');
      for (const at of numbers(200)) assert.equal(await near.request(name, `${at}`, PATIENT), `${at}${at}`);
      assert.equal((await near.presence(name).list()).length, 1);
      const stuck = assert.rejects(near.request(name, '', PATIENT), code('CONNECTION'));
      await once(worker, 'message');
      await Promise.all([worker.terminate(), stuck]);
      await until(async () => (await near.presence(name).list()).length === 0);
    });
  });

  describe(`presence on ${scheme}://`, () => {
    test('has entries with ids, keys and values, until they are disposed of', async ({ near, far, name }) => {
      const [room, events, controller] = [near.presence(name), [], new AbortController()];
      const watch = room.watch((...all) => events.push(...all), { signal: controller.signal });
      const me = room.join('ann\udcff', { id: 2n ** 60n });
      const entry = { id: me.id, key: 'ann\udcff', value: { id: 2n ** 60n } };
      assert.deepEqual([await room.list(), me.key, room.name], [[entry], entry.key, name]);
      // The events of one entry may be folded into one, so each is awaited before the next change.
      await until(() => events.length === 1);
      assert.throws(() => me.update(NaN), TypeError);
      me.update('é'.repeat(5000));
      await room.flush();
      assert.equal((await far.presence(name).list())[0].value.length, 5000);
      await until(() => events.length === 2);
      me[Symbol.dispose]();
      me.leave();
      assert.throws(() => me.update(1), code('CLOSED'));
      await until(() => events.length === 3);
      assert.deepEqual([events[0], events.map(({ kind }) => kind)], [{ kind: 'join', entry }, ['join', 'update', 'leave']]);
      controller.abort();
      assert.equal(watch.closed, true);
    });

    test("has shown who is there once a watch is flushed, and drops a closed broker's entries", async ({ near, far, name }) => {
      const keys = new Set();
      for (const key of numbers(100)) far.presence(name).join(`${key}`);
      global.gc();
      await far.presence(name).flush();
      await near.presence(name).watch(({ kind, entry }) => keys[kind === 'join' ? 'add' : 'delete'](entry.key)).flush();
      assert.equal(keys.size, 100);
      far.close();
      await until(() => keys.size === 0);
    });
  });
}

for (const end of ['drain', 'close', 'asyncDispose']) {
  it(`a group's last member has done what waits after ${end}`, async () => {
    const [broker, done] = [await Broker.connect('memory://', { closeTimeout: PATIENCE }), []];
    broker.topic('jobs').subscribe(async (job) => (done.push(job), nextTurn()), { group: 'g' });
    for (const job of numbers(20)) broker.topic('jobs').publish(job);
    assert.deepEqual(done, []);
    await (broker[end] ?? broker[Symbol.asyncDispose]).call(broker);
    assert.deepEqual(done, numbers(20));
  });
}

for (const end of ['close', Symbol.asyncDispose]) {
  it(`a group's last member that has left one channel does what waits on the others at ${String(end)}`, async () => {
    const [broker, done] = [await Broker.connect(URLS.memory(), { closeTimeout: PATIENCE }), []];
    const client = broker.client(async (job) => (done.push(job), nextTurn()), { group: 'g' });
    client.subscribe('old', 'jobs');
    client.psubscribe('more.*');
    for (const channel of ['jobs', 'old', 'more.1', 'jobs']) broker.publish(channel, channel);
    client.unsubscribe('old');
    await broker[end]();
    assert.deepEqual(done, ['jobs', 'more.1', 'jobs']);
  });
}

for (const [how, leave] of Object.entries({ closes: (client) => client.close(), unsubscribes: (client) => client.unsubscribe() })) {
  it(`a group's last member that ${how} gets nothing more, and the rest is counted`, async () => {
    const [broker, heard] = [new Broker(), []];
    const client = broker.subscribe('jobs', (job) => void (heard.push(job), leave(client)), { group: 'g' });
    for (const job of 'abc') broker.publish('jobs', job);
    await broker.drain();
    assert.deepEqual([heard, client.dropped], [['a'], 2]);
  });
}

it('a private broker honours echo and groups on a channel that it has published to before', async () => {
  const [broker, heard] = [new Broker(), []];
  assert.equal(broker.publish('c', '1'), 0);
  broker.subscribe('c', assert.fail, { echo: false });
  assert.equal(broker.publish('c', '2'), 0);
  for (let count = 0; count < 2; count++) broker.subscribe('c', (data) => heard.push(data), { group: 'g' });
  assert.equal(broker.publish('c', '3'), 1);
  await broker.drain();
  assert.deepEqual(heard, ['3']);
});

it('a script with a private broker ends by itself, once it has had its replies, jobs and events', () => {
  const script = async ({ Broker }) => {
    const broker = new Broker();
    broker.serve('shout', (text) => text.toUpperCase());
    broker.serve('stuck', () => new Promise(() => {}));
    console.log(await broker.request('shout', 'a'), await broker.request('stuck', '', { timeout: 20 }).catch(({ code }) => code));
    broker.subscribe('jobs', (key) => broker.presence('room').join(key), { group: 'g' });
    broker.presence('room').watch(({ entry }) => console.log(entry.key));
    broker.publish('jobs', 'ann');
  };
  return prints(inProcess(script), 'A ERR_PUBSUB_TIMEOUT\nann\n');
});

for (const kind of ['member', 'service', 'watch']) {
  for (const end of ['close', 'unref']) {
    it(`a ${kind} on a bus keeps the process alive until ${end}`, () => {
      const script = async ({ Broker, url, kind, end }) => {
        const broker = await Broker.connect(url);
        const start = {
          member: () => broker.subscribe('c', () => {}, { group: 'g' }),
          service: () => broker.serve('c', () => {}),
          watch: () => broker.presence('c').watch(() => {}),
        };
        const receiver = start[kind]();
        broker.presence('c').join('me');
        setTimeout(() => (receiver[end](), console.log('was alive')), 50).unref();
      };
      return prints(inProcess(script, { url: newBus(), kind, end }), 'was alive\n');
    });
  }
}

it('a private broker is collected with its members, services and entries', async () => {
  let isGone = false;
  const registry = new FinalizationRegistry(() => (isGone = true));
  const use = async (broker) => {
    registry.register(broker);
    broker.subscribe('c', () => broker.numpat(), { group: 'g' });
    broker.serve('c', () => `${broker.numpat()}`);
    broker.presence('c').join('me');
    await broker.request('c', '');
  };
  await use(new Broker());
  await collectUntil(() => registry && isGone);
});

it('timers run during an endless exchange of requests', async (t) => {
  const name = randomUUID();
  const broker = Broker.shared(name);
  const serve = ({ Broker, name }) => (Broker.shared(name).serve('c', String), require('node:worker_threads').parentPort.postMessage(0));
  const worker = inWorker(serve, { name });
  t.after(() => (broker.close(), worker.terminate()));
  await once(worker, 'message');
  let ticks = 0;
  const timer = setInterval(() => ticks++, 1);
  while (ticks < 50) await broker.request('c', '', PATIENT);
  clearInterval(timer);
});

it('wrong options are refused with their cause, and leave nothing behind', async () => {
  const broker = new Broker();
  assert.throws(() => broker.subscribe('c', () => {}, { concurrency: 2 }), /concurrency needs a group/);
  assert.throws(() => broker.subscribe('c', () => {}, { group: 'g', concurrency: 0 }), RangeError);
  assert.throws(() => broker.mailbox({ group: '' }), { ...code('INVALID'), message: /group/ });
  assert.throws(() => broker.serve('c', 'text'), /handler must be a function/);
  assert.throws(() => broker.serve('c', () => {}, { group: 'g' }), /there is no option 'group'/);
  assert.throws(() => broker.serve('c'.repeat(70_000), () => {}), code('CHANNEL_TOO_LONG'));
  assert.throws(() => broker.presence(1), /room must be a string/);
  assert.throws(() => broker.presence('room').join('k'.repeat(2000)), { ...code('INVALID'), message: /1024/ });
  assert.equal(broker.totals().clients, 0);
  await assert.rejects(broker.request('c', 1), /data must be/);
  await assert.rejects(broker.gather('c', '', { timeuot: 1 }), /there is no option 'timeuot'/);
});
