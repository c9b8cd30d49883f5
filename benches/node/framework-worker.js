'use strict';
// A worker of frameworks.js. Each side can `send` a batch of events, and `listen` for them with a function.

const assert = require('node:assert/strict');
const { setImmediate: nextTurn } = require('node:timers/promises');
const Redis = require('ioredis');
const { Broker } = require('../..');
const { PAYLOAD, counter, now } = require('./harness');

const BATCH = 100;
const [url, port, ...names] = process.argv.slice(2);

/** A server with one socket in the room. In the place of a connection, it takes the packet that is ready to write. */
function socketIo(adapter) {
  const io = new (require('socket.io').Server)({ adapter });
  const listen = (listener) => {
    const writeToEngine = ([packet]) => listener(packet.slice('2["said","'.length, -'"]'.length));
    io.sockets.sockets.set('socket', { id: 'socket', client: { writeToEngine } });
    io.sockets.adapter.addAll('socket', new Set(['room']));
  };
  const send = () => {
    for (let at = 0; at < BATCH; at++) io.to('room').emit('said', PAYLOAD);
  };
  return { listen, send };
}

/** Events are read as a resolver reads them. A batch is published at once, so that Redis can pipeline it. */
function graphql(pubsub) {
  let current;
  const read = async () => {
    for await (const { said } of pubsub.asyncIterableIterator('SAID')) current(said);
  };
  const listen = async (listener) => {
    const isFirst = !current;
    current = listener;
    if (isFirst) read();
    pubsub.unsubscribe(await pubsub.subscribe('SAID', () => {}));
  };
  const send = () => Promise.all(Array.from({ length: BATCH }, () => pubsub.publish('SAID', { said: PAYLOAD })));
  return { listen, send };
}

async function ioredis() {
  const client = new Redis(port, '127.0.0.1');
  await client.ping();
  return client;
}

const nodeRedis = () => require('redis').createClient({ url: `redis://127.0.0.1:${port}` }).connect();

/** `name` is that of a function of the package, and `options` give the adapter channels of its own. */
async function onRedis(connect, name, options) {
  const [publisher, subscriber] = [await connect(), await connect()];
  const side = socketIo(require('@socket.io/redis-adapter')[name](publisher, subscriber, options));
  return { ...side, listen: (listener) => (side.listen(listener), subscriber.ping()) };
}

const SIDES = {
  async socketIo() {
    const broker = await Broker.connect(url, { onError: assert.ifError });
    const side = socketIo(require('../../bindings/node/lib/adapters/socket.io').createAdapter(broker));
    await broker.flush();
    return side;
  },
  redisAdapter: () => onRedis(nodeRedis, 'createAdapter', { key: 'a' }),
  ioredisAdapter: () => onRedis(ioredis, 'createAdapter', { key: 'b' }),
  shardedAdapter: () => onRedis(nodeRedis, 'createShardedAdapter', { channelPrefix: 'c' }),
  clusterAdapter: () => socketIo(require('@socket.io/cluster-adapter').createAdapter()),
  async graphql() {
    const { PubSub } = require('../../bindings/node/lib/adapters/graphql');
    return graphql(new PubSub(await Broker.connect(url, { onError: assert.ifError })));
  },
  async graphqlRedis() {
    const { RedisPubSub } = require('graphql-redis-subscriptions');
    return graphql(new RedisPubSub({ publisher: await ioredis(), subscriber: await ioredis() }));
  },
};

const sides = {};
let received;
const JOBS = {
  async connect() {
    for (const name of names) sides[name] = await SIDES[name]();
  },
  async listen({ side, count }) {
    received = counter(count);
    await sides[side].listen(received.listener);
  },
  finish: () => received.done,
  async send({ side, count }) {
    const start = now();
    for (let sent = 0; sent < count; sent += BATCH) await Promise.all([sides[side].send(), nextTurn()]);
    return start;
  },
};

process.on('message', async (message) => {
  if (message.job) process.send({ job: message.job, answer: await JOBS[message.job](message) });
});
process.send({});
