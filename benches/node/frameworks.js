'use strict';
// The framework adapters beside their peers: a broadcast from one `cluster` worker to another.

const cluster = require('node:cluster');
const { on, once } = require('node:events');
const { mkdtempSync, rmSync } = require('node:fs');
const { tmpdir } = require('node:os');
const path = require('node:path');
const { RedisServer } = require('../../tests/node/redis');
const { compare } = require('./harness');

const COUNT = 10_000;

/** Has a worker do something, and returns its answer. The cluster adapter's messages pass by on the same pipe. */
async function ask(worker, job, side) {
  const messages = on(worker, 'message', { close: ['exit'] });
  worker.send({ job, side, count: COUNT });
  for await (const [message] of messages) if (message.job === job) return message.answer;
  throw new Error('a worker has ended');
}

/** The cost of the peers is that of the fastest in each round. */
async function between(ours, peers) {
  const server = await RedisServer.start('--client-output-buffer-limit', 'pubsub 0 0 0');
  const directory = mkdtempSync(path.join(tmpdir(), 'libpubsub-'));
  require('@socket.io/cluster-adapter').setupPrimary();
  const args = [`ipc://${directory}`, server.port, ours, ...peers];
  cluster.setupPrimary({ exec: path.join(__dirname, 'framework-worker.js'), args });
  const workers = [cluster.fork(), cluster.fork()];
  await Promise.all(workers.map((worker) => once(worker, 'message')));
  await Promise.all(workers.map((worker) => ask(worker, 'connect')));
  const [sender, receiver] = workers;

  const time = async (side) => {
    await ask(receiver, 'listen', side);
    const [end, start] = await Promise.all([ask(receiver, 'finish'), ask(sender, 'send', side)]);
    return (end - start) / COUNT;
  };
  const fastest = async () => {
    const costs = [];
    for (const peer of peers) costs.push(await time(peer));
    return Math.min(...costs);
  };
  const pair = await compare(() => time(ours), fastest, 3);
  await Promise.all(workers.map((worker) => (worker.process.kill('SIGKILL'), once(worker, 'exit'))));
  await server.stop();
  rmSync(directory, { recursive: true });
  return pair;
}

module.exports = [
  {
    id: 'node.adapter.socketio',
    what: 'Node: a Socket.IO broadcast between workers',
    peer: 'the fastest of its Redis and cluster adapters',
    target: '>=2',
    processes: 3,
    run: () => between('socketIo', ['redisAdapter', 'ioredisAdapter', 'shardedAdapter', 'clusterAdapter']),
  },
  {
    id: 'node.adapter.graphql',
    what: 'Node: a GraphQL event between workers',
    peer: 'graphql-redis-subscriptions',
    target: '>=2',
    processes: 3,
    run: () => between('graphql', ['graphqlRedis']),
  },
];
