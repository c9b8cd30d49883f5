'use strict';
// The Socket.IO adapter's rules, with each server on a broker of its own in this process.

const assert = require('node:assert/strict');
const { EventEmitter, once } = require('node:events');
const http = require('node:http');
const v8 = require('node:v8');
const { describe, it } = require('node:test');
const { Broker } = require('libpubsub');
const { createAdapter } = require('libpubsub/socket.io');
const { Server } = require('socket.io');
const { URLS, atEnd, connect, socketTo, startRedis, startWorker } = require('../frameworks/support');
const { code, inProcess, prints, ROOT, until } = require('../support');

const msgpack = require(require.resolve('socket.io-msgpack-parser', { paths: [`${ROOT}/tests/node/tools`] }));

/** What starts a payload. */
const SENDER = '0123456789abcdef';

/** A parser that carries whatever `structuredClone` does. */
const cloning = {
  Encoder: class {
    encode = (packet) => [v8.serialize(packet)];
  },
  Decoder: class extends EventEmitter {
    add = (bytes) => this.emit('decoded', v8.deserialize(Buffer.from(bytes)));
    destroy() {}
  },
};

async function serve(t, url, { parser, connectionStateRecovery, ...options } = {}, brokerOptions) {
  const broker = await connect(t, url, brokerOptions);
  const server = http.createServer();
  const io = new Server(server, { adapter: createAdapter(broker, options), parser, connectionStateRecovery, cleanupEmptyChildNamespaces: true });
  io.on('connection', (socket) => socket.join(socket.handshake.auth.rooms ?? []));
  await Promise.all([once(server.listen(0, '127.0.0.1'), 'listening'), io.of('/').adapter.init()]);
  atEnd(t, () => io.close());
  const count = () => io.of('/').adapter.serverCount();
  return { io, broker, count, join: (auth) => socketTo(t, server.address().port, { parser, ...auth }) };
}

async function pair(t, url, options, inAll = 2) {
  const servers = [await serve(t, url, options), await serve(t, url, options)];
  for (const { count } of servers) await until(async () => (await count()) === inAll);
  return servers;
}

/** What each socket has heard before an event that `io` now sends to all. */
async function heardBy(io, ...sockets) {
  const ended = sockets.map((socket) => once(socket, 'end'));
  io.emit('end');
  await Promise.all(ended);
  return sockets.map(({ heard }) => heard.splice(0).slice(0, -1));
}

for (const scheme of Object.keys(URLS)) {
  describe(`on ${scheme}://`, () => {
    it('rooms select the same sockets on each server, and their names are data', async (t) => {
      const [a, b] = await pair(t, await URLS[scheme](t));
      const rooms = [['tea'], ['t*'], ['tea', 7]];
      const sockets = await Promise.all([a, b].flatMap(({ join }) => rooms.map((rooms) => join({ rooms }))));
      a.io.to('tea').emit('tea');
      a.io.to('t*').emit('star');
      a.io.to(['tea', 7]).emit('once');
      a.io.except(7).emit('except');
      a.io.to('7').emit('nobody');
      const each = [['tea', 'once', 'except'], ['star', 'except'], ['tea', 'once']];
      assert.deepEqual((await heardBy(a.io, ...sockets)).map((heard) => heard.flat()), [...each, ...each]);
      a.io.local.emit('local');
      a.io.to(sockets[3].id).emit('private');
      assert.deepEqual(await heardBy(a.io, sockets[0], sockets[3]), [[['local']], [['private']]]);
    });

    it('joins, leaves and disconnections take effect in the order of their calls', async (t) => {
      const [a, b] = await pair(t, await URLS[scheme](t));
      const sockets = [await a.join(), await b.join()];
      const payload = { step: 1 };
      a.io.socketsJoin('new');
      a.io.to('new').emit('in', payload);
      payload.step = 2;
      a.io.sockets.sockets.get(sockets[0].id).emit('direct');
      a.io.socketsLeave('new');
      a.io.to('new').emit('out');
      assert.deepEqual(await heardBy(a.io, ...sockets), [[['in', { step: 1 }], ['direct']], [['in', { step: 1 }]]]);
      const gone = Promise.all(sockets.map((socket) => once(socket, 'disconnect')));
      a.io.emit('bye');
      a.io.disconnectSockets();
      await gone;
      assert.deepEqual(sockets.map(({ heard }) => heard), [[['bye']], [['bye']]]);
    });

    it('acknowledgements come from every server, or from this one alone', async (t) => {
      const [a, b] = await pair(t, await URLS[scheme](t));
      const [here, there] = [await a.join(), await b.join()];
      here.on('ask', (answer) => answer('here'));
      there.on('ask', (answer) => answer(Buffer.from('there')));
      const patient = a.io.timeout(60_000);
      assert.deepEqual((await patient.emitWithAck('ask')).sort(), ['here', Buffer.from('there')]);
      assert.deepEqual(await patient.local.emitWithAck('ask'), ['here']);
      assert.deepEqual(await patient.to('empty').emitWithAck('ask'), []);
      const [remote] = await a.io.in(there.id).fetchSockets();
      assert.deepEqual([...remote.rooms], [there.id]);
      assert.deepEqual(await remote.timeout(60_000).emitWithAck('ask'), Buffer.from('there'));
      await assert.rejects(a.io.to(there.id).timeout(50).emitWithAck('unanswered'), /timed out/);
    });

    it('a question follows the joins before it, and acknowledgements that came are given at a timeout', async (t) => {
      const [a, b] = await pair(t, await URLS[scheme](t));
      const [quick, silent] = [await b.join(), await b.join()];
      for (let round = 0; round < 20; round++) {
        a.io.socketsJoin(`room ${round}`);
        assert.equal((await a.io.in(`room ${round}`).timeout(60_000).fetchSockets()).length, 2);
      }
      quick.on('ask', (answer) => answer('quick'));
      for (const socket of [quick, silent]) socket.on('between', (answer) => answer());
      a.io.emit('before');
      const between = a.io.timeout(60_000).emitWithAck('between');
      a.io.emit('after');
      assert.deepEqual((await heardBy(a.io, silent))[0].map(([name]) => name), ['before', 'between', 'after']);
      assert.equal((await between).length, 2);
      await until(() => a.io.timeout(100).emitWithAck('ask').catch(({ responses }) => `${responses}` === 'quick'));
    });

    it('servers with and without connection state recovery are both told', async (t) => {
      const url = await URLS[scheme](t);
      const [a, b] = [await serve(t, url), await serve(t, url, { connectionStateRecovery: {} })];
      await until(() => a.broker.errors.length > 0 && b.broker.errors.length > 0);
      assert.match(a.broker.errors[0].message, new RegExp(`"socket.io#/", process ${process.pid} has connectionStateRecovery`));
      assert.match(b.broker.errors[0].message, /lacks connectionStateRecovery/);
      assert.deepEqual(await b.io.fetchSockets(), []);
    });

    it('a new dynamic namespace knows the other servers, and an emptied one can say goodbye', async (t) => {
      const [a, b] = await pair(t, await URLS[scheme](t));
      for (const { io } of [a, b]) {
        io.of(/^\/team/).on('connection', async (socket) => {
          socket.on('disconnect', () => socket.nsp.emit('left'));
          socket.emit('count', (await socket.nsp.fetchSockets()).length);
        });
      }
      for (const namespace of ['/team*', '/team'.padEnd(70_000, 's')]) {
        const first = await a.join({ namespace });
        await until(() => first.heard.length === 1);
        const second = await b.join({ namespace });
        await until(() => second.heard.length === 1);
        second.close();
        await until(() => first.heard.length === 2);
        assert.deepEqual([first.heard, second.heard], [[['count', 1], ['left']], [['count', 2]]]);
        await until(async () => (await a.io.of(namespace).adapter.serverCount()) === 1);
      }
      assert.deepEqual([a.broker.errors, b.broker.errors], [[], []]);
      await a.io.close();
      assert.deepEqual(b.broker.channels(), ['socket.io#/']);
    });
  });
}

it("a remote client gets what a local one does, whatever the payload's shape", async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t));
  const sockets = [await a.join(), await b.join()];
  const bytes = Uint8Array.from({ length: 256 }, (_, at) => at);
  const payloads = [
    [Buffer.from(bytes), Buffer.alloc(0), bytes.buffer, bytes.subarray(9, 12), Buffer.alloc(1 << 20, 'x\n')],
    [{ 'a\n"': [null, { file: Buffer.of(1), when: new Date(0) }], constructor: 1 }, undefined, NaN],
    [{ type: 'Buffer', data: [1] }, 'line\nline', '\ud800é', { toJSON: () => ({ inner: Buffer.of(2) }) }],
    [],
  ];
  for (const payload of payloads) a.io.emit('event', ...payload);
  const [local, remote] = await heardBy(a.io, ...sockets);
  assert.deepEqual(remote, local);
  assert.deepEqual([remote.length, remote[0][4]], [4, Buffer.of(9, 10, 11)]);
});

class User {
  name = 'ann';
}

const CARRIED = {
  msgpack: [msgpack, [new Date(0), NaN, Buffer.of(1), { absent: undefined }, new User(), { toJSON: () => 'shown' }]],
  cloning: [cloning, [new Date(0), new Set([1n]), new Map([[1, -0]]), Float32Array.of(1), { absent: undefined }]],
};
for (const [name, [parser, values]] of Object.entries(CARRIED)) {
  it(`with the ${name} parser a remote client gets what a local one does`, async (t) => {
    const [a, b] = await pair(t, await URLS.ipc(t), { parser });
    const sockets = [await a.join(), await b.join()];
    for (const value of values) a.io.emit('event', value);
    const [local, remote] = await heardBy(a.io, ...sockets);
    assert.deepEqual([remote, remote.length, remote[0]], [local, values.length, ['event', new Date(0)]]);
    for (const socket of sockets) socket.on('ask', (answer) => answer(new Date(1)));
    assert.deepEqual(await a.io.timeout(60_000).emitWithAck('ask'), [new Date(1), new Date(1)]);
  });
}

it('a value that a parser carries, and the adapter cannot, is refused at the sender', async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t), { parser: cloning });
  const sockets = [await a.join(), await b.join()];
  assert.throws(() => a.io.emit('event', new (class Tags extends Set {})([1])), /instance of Tags/);
  assert.deepEqual(await heardBy(a.io, ...sockets), [[], []]);
});

it('what cannot be sent is thrown at the sender, and troubles no other server', async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t));
  const socket = await b.join();
  assert.throws(() => a.io.emit('event', 1n), /BigInt/);
  assert.throws(() => a.io.emit('event', 1n, Buffer.of(1)), /BigInt/);
  assert.throws(() => a.io.serverSideEmit('event', new User()), /the event has an instance of User/);
  await assert.rejects(a.io.serverSideEmitWithAck('event', new User()), /the event has an instance of User/);
  assert.deepEqual([await heardBy(a.io, socket), a.broker.errors, b.broker.errors], [[[]], [], []]);
});

it("a socket's data and a server's answer arrive as they were, or the request names the cause", async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t));
  const socket = b.io.sockets.sockets.get((await b.join()).id);
  const value = { since: new Date(0), roles: new Set(['admin']), id: 1n };
  socket.data = value;
  socket.handshake.session = new User();
  b.io.on('echo', (given, answer) => answer(given ?? new User()));
  assert.deepEqual((await a.io.fetchSockets())[0].data, value);
  assert.deepEqual(await a.io.serverSideEmitWithAck('echo', value), [value]);
  value.self = value;
  const message = new RegExp(`the data of socket ${socket.id} has a circular reference at value.self`);
  await assert.rejects(a.io.timeout(60_000).fetchSockets(), { ...code('REFUSED'), message });
  await assert.rejects(a.io.serverSideEmitWithAck('echo', null), /the answer has an instance of User/);
  assert.equal(b.broker.errors.length, 2);
});

it('a burst that is followed by process.exit() is sent whole', async (t) => {
  const url = await URLS.ipc(t);
  const socket = await (await serve(t, url)).join();
  const script = async ({ Broker, ROOT, url }) => {
    const load = require('node:module').createRequire(`${ROOT}/`);
    const adapter = load('libpubsub/socket.io').createAdapter(await Broker.connect(url));
    const io = new (load('socket.io').Server)(require('node:http').createServer(), { adapter });
    await io.of('/').adapter.init();
    for (const event of 'abc') io.emit(event);
    process.exit();
  };
  await prints(inProcess(script, { ROOT, url }), '');
  await until(() => socket.heard.length === 3);
});

it('a burst arrives whole and in order, past a handler that throws', async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t));
  const socket = await b.join();
  b.io.on('fail', () => assert.fail('mine'));
  const events = Array.from({ length: 500 }, (_, at) => ['event', at, '\x1e'.repeat(at % 100 ? 1 : 5000)]);
  for (const event of events) {
    a.io.emit(...event);
    if (event[1] === 250) a.io.serverSideEmit('fail');
  }
  assert.deepEqual(await heardBy(a.io, socket), [events]);
  assert.deepEqual(b.broker.errors.map(({ message }) => message), ['mine']);
});

it('applications with different prefixes do not meet', async (t) => {
  const url = await URLS.ipc(t);
  const [a, b] = [await serve(t, url, { prefix: 'sho*' }), await serve(t, url, { prefix: 'shop' })];
  const sockets = [await a.join(), await b.join()];
  b.io.emit('b');
  await b.broker.flush();
  await a.broker.drain();
  assert.deepEqual([await heardBy(a.io, sockets[0]), await heardBy(b.io, sockets[1])], [[[]], [[['b']]]]);
  assert.deepEqual([await a.count(), await b.count()], [1, 1]);
});

it("a namespace whose name spells a room's channel is kept apart from that room", async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t));
  const [here, there] = [a, b].map(({ io }) => io.of('/#tea'));
  const [inRoom, inNamespace] = [await b.join({ rooms: ['tea'] }), await b.join({ namespace: there.name })];
  a.io.to('tea').emit('room');
  here.emit('namespace');
  assert.deepEqual([await heardBy(here, inNamespace), await heardBy(a.io, inRoom)], [[[['namespace']]], [[['room']]]]);
});

it('a server is known to the others once its init has resolved', async (t) => {
  const url = await URLS.ipc(t);
  const a = await serve(t, url);
  for (let count = 2; count < 6; count++) {
    await serve(t, url);
    assert.equal(await a.count(), count);
  }
});

it('a message that cannot be decoded is reported and skipped', async (t) => {
  const [a, b] = await pair(t, await URLS.ipc(t));
  const socket = await b.join();
  const message = (method, data, ...rest) => JSON.stringify(Object.assign([method, data, [], [], {}, ''], ...rest));
  const broadcast = message('broadcast', ['event', null]);
  const bad = ['', '{', 'null', '[]', '\ufffd', '~', '~["constructor"]', '~["bigint","x"]', `~${broadcast}`];
  for (const at of [1, 2, 3, 4, 5]) bad.push(message('broadcast', ['event'], { [at]: null }));
  for (const method of ['broadcast', 'broadcastWithAck', 'addSockets', 'delSockets', 'serverSideEmit']) bad.push(message(method, {}), message(method, 1));
  for (const text of [...bad, message('close'), broadcast]) a.broker.publish('socket.io#/', SENDER + text);
  assert.deepEqual(await heardBy(a.io, socket), [[['event', null]]]);
  assert.deepEqual([b.broker.errors.length, await b.count()], [bad.length, 2]);
});

it('with no error hook that is a warning, and a program that closes its server ends', () => {
  const program = async ({ Broker, ROOT, SENDER }) => {
    const load = require('node:module').createRequire(`${ROOT}/`);
    process.removeAllListeners('warning').on('warning', ({ message }) => console.log(message));
    const broker = Broker.shared('chat');
    const io = new (load('socket.io').Server)(require('node:http').createServer());
    io.adapter(load('libpubsub/socket.io').createAdapter(broker));
    broker.publish('socket.io#/', `${SENDER}{}`);
    await io.timeout(1e6).emitWithAck('nobody');
    await io.close();
  };
  const warning = 'a message on "socket.io#/" was skipped: it is not a message of a Socket.IO server\n';
  return prints(inProcess(program, { ROOT, SENDER }), warning);
});

for (const scheme of ['ipc', 'redis']) {
  it(`a script emits and exits, on ${scheme}://`, async (t) => {
    const url = await URLS[scheme](t);
    const a = await serve(t, url, { heartbeatTimeout: Infinity });
    const socket = await a.join();
    const script = async ({ Broker, ROOT, url }) => {
      const load = require('node:module').createRequire(`${ROOT}/`);
      const broker = await Broker.connect(url);
      const adapter = load('libpubsub/socket.io').createAdapter(broker);
      const io = new (load('socket.io').Server)(require('node:http').createServer(), { adapter });
      io.emit('news');
      await io.close();
      await broker[Symbol.asyncDispose]();
    };
    await prints(inProcess(script, { ROOT, url }), '');
    await until(async () => socket.heard.length > 0 && (await a.count()) === 1);
    assert.deepEqual(socket.heard, [['news']]);
  });
}

it("a room's broadcast goes only to the servers that have somebody in it", async (t) => {
  const url = await URLS.ipc(t);
  const [[a, b], idle] = [await pair(t, url), await serve(t, url)];
  const [member, other] = [await b.join({ rooms: ['tea'] }), await idle.join()];
  const deliveredFor = async (count) => {
    const before = idle.broker.totals().delivered;
    for (let at = 0; at < count; at++) await a.io.to('tea').emit('tea');
    assert.equal((await heardBy(a.io, member, other))[0].length, count);
    return idle.broker.totals().delivered - before;
  };
  assert.ok((await deliveredFor(100)) < 10);
  a.io.socketsJoin('coffee');
  await until(async () => (await deliveredFor(100)) < 10);
  member.close();
  await until(() => b.broker.channels('socket.io#/#*').length === 0);
});

it('a join that a busy server has yet to act on holds for the broadcasts of every server', async (t) => {
  const url = await URLS.ipc(t);
  const [busy, [a, b]] = [await startWorker(t, 'socket-io-worker.js', url), await pair(t, url, {}, 3)];
  const [socket, witness, blocked] = [await socketTo(t, busy.port), await b.join(), a.broker.next('blocked')];
  const block = ({ broker }) => {
    const resume = broker.mailbox();
    resume.subscribe('resume');
    broker.publish('blocked', '');
    while (resume.queued.messages === 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2);
  };
  const resumed = busy.run(block);
  await blocked;
  a.io.socketsJoin('new');
  a.io.to('new').emit('first');
  await Promise.all([once(witness, 'first'), a.broker.flush()]);
  b.io.to('new').emit('second');
  b.broker.publish('resume', '');
  await resumed;
  await until(() => socket.heard.length === 2);
});

for (const scheme of ['ipc', 'redis']) {
  it(`on ${scheme}://, a watcher of every channel does not hide a death`, async (t) => {
    const url = await URLS[scheme](t);
    await (await connect(t, url)).psubscribe('*', () => {}).flush();
    const doomed = await startWorker(t, 'socket-io-worker.js', url);
    await socketTo(t, doomed.port);
    const a = await serve(t, url, { heartbeatInterval: 1e6, heartbeatTimeout: 2e6 });
    assert.equal((await a.io.timeout(60_000).fetchSockets()).length, 1);
    await doomed.kill();
    assert.deepEqual(await a.io.timeout(60_000).fetchSockets(), []);
  });

  it(`on ${scheme}://, a frozen server is given up after the heartbeat timeout, and asked again when it wakes`, async (t) => {
    const url = await URLS[scheme](t);
    const a = await serve(t, url, { heartbeatInterval: 100, heartbeatTimeout: 900 });
    const frozen = await startWorker(t, 'socket-io-worker.js', url);
    await socketTo(t, frozen.port);
    await until(async () => (await a.count()) === 2);
    await frozen.stop();
    await assert.rejects(a.io.timeout(1).fetchSockets(), /timeout reached: missing 1 responses/);
    assert.deepEqual([await a.io.timeout(60_000).fetchSockets(), await a.count()], [[], 1]);
    frozen.signal('SIGCONT');
    await until(async () => (await a.io.timeout(60_000).fetchSockets()).length === 1);
  });
}

it('in an outage local clients are served, what waits is bounded, and the servers meet again', async (t) => {
  const redis = await startRedis(t);
  const options = { maxBytes: 10_000, heartbeatInterval: 1e6, heartbeatTimeout: 2e6 };
  const a = await serve(t, redis.url, options, { maxBufferedBytes: 1000 });
  const local = await a.join();
  await redis.stop();
  await until(() => a.broker.status === 'disconnected');
  for (let count = 0; count < 100; count++) a.io.emit('event', 'x'.repeat(1000));
  assert.equal((await heardBy(a.io, local))[0].length, 100);
  const reports = () => a.broker.errors.filter((error) => error.code === 'ERR_PUBSUB_BUFFER_FULL').map(String);
  assert.match(reports().join(), /^Error: the namespace "\/" is dropping messages[^:]*$/);

  await redis.restart();
  await until(() => reports().length === 2);
  assert.match(reports()[1], /dropped 100 messages/);
  const b = await serve(t, redis.url, options);
  const remote = await b.join();
  await until(async () => (await a.io.fetchSockets()).length === 2);
  assert.deepEqual(await heardBy(a.io, remote), [[]]);
});

it('wrong arguments are refused with their cause', () => {
  const broker = new Broker();
  assert.throws(() => createAdapter('ipc://chat'), /broker must be a Broker/);
  assert.throws(() => createAdapter(Promise.resolve(broker)), /broker must be a Broker, not .*Promise/);
  assert.throws(() => createAdapter(broker, { key: 'chat' }), /there is no option 'key', only prefix/);
  assert.throws(() => createAdapter(broker, { prefix: 'a#b' }), /prefix must not contain '#'/);
  assert.throws(() => createAdapter(broker, { heartbeatTimeout: 5000 }), /must be less than heartbeatTimeout/);
  const never = { heartbeatInterval: 2 ** 31, heartbeatTimeout: Infinity };
  assert.throws(() => createAdapter(broker, never), /heartbeatInterval must be/);
  assert.throws(() => createAdapter(broker, { prefix: 'p'.repeat(1025) }), /longer than 1024/);
  broker.close();
  assert.throws(() => createAdapter(broker), code('CLOSED'));
});
