'use strict';
// A connected broker beside ioredis, on one server.

const assert = require('node:assert/strict');
const { once } = require('node:events');
const net = require('node:net');
const Redis = require('ioredis');
const { Broker } = require('../..');
const { RedisServer } = require('../../tests/node/redis');
const { PAYLOAD, compare, counter, now } = require('./harness');

const COUNT = 50_000;
const BATCH = 1000;

async function withServer(measure) {
  const server = await RedisServer.start('--client-output-buffer-limit', 'pubsub 0 0 0');
  const [broker, redis] = [await Broker.connect(server.url), new Redis(server.port, '127.0.0.1')];
  await redis.ping();
  const pair = await measure(broker, redis, server);
  broker.close();
  redis.disconnect();
  await server.stop();
  return pair;
}

/** Each timing ends when the server has acknowledged everything. ioredis is fastest with explicit pipelines. */
function publishing(broker, redis) {
  const timed = (send) => async () => {
    const start = now();
    await send();
    return (now() - start) / COUNT;
  };
  const ours = () => {
    for (let at = 0; at < COUNT; at++) broker.publish('readings', PAYLOAD);
    return broker.flush();
  };
  const peer = async () => {
    for (let sent = 0; sent < COUNT; sent += BATCH) {
      const pipeline = redis.pipeline();
      for (let at = 0; at < BATCH; at++) pipeline.publish('readings', PAYLOAD);
      assert.equal((await pipeline.exec()).at(-1)[0], null);
    }
  };
  return compare(timed(ours), timed(peer), 3);
}

/** A bare socket sends commands that were encoded beforehand, so the publisher costs both sides little. */
async function receiving(broker, redis, server) {
  const publisher = net.connect(server.port, '127.0.0.1').resume();
  await once(publisher, 'connect');
  let current;
  broker.subscribe('ours', (data) => current.listener(data));
  redis.on('message', (_, data) => current.listener(data));
  await Promise.all([broker.flush(), redis.subscribe('peer')]);
  const time = (channel) => {
    const words = ['PUBLISH', channel, PAYLOAD].map((word) => `$${word.length}\r\n${word}\r\n`);
    const commands = Buffer.from(`*3\r\n${words.join('')}`.repeat(COUNT));
    return async () => {
      current = counter(COUNT);
      const start = now();
      publisher.write(commands);
      return ((await current.done) - start) / COUNT;
    };
  };
  const pair = await compare(time('ours'), time('peer'), 3);
  publisher.destroy();
  return pair;
}

const beside = { peer: 'ioredis', target: '>=1.5' };

module.exports = [
  { id: 'node.redis.publish', what: 'Node: publishing to a server', ...beside, run: () => withServer(publishing) },
  { id: 'node.redis.receive', what: 'Node: receiving from a server', ...beside, run: () => withServer(receiving) },
];
