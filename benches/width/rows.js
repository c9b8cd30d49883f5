'use strict';
// The rows of main.py, through the Node.js package. Payloads are strings, which is the default.

const assert = require('node:assert/strict');
const { randomBytes } = require('node:crypto');
const { createInterface } = require('node:readline');
const { setTimeout: sleep } = require('node:timers/promises');
const { Broker } = require('../..');

const CHANNEL = 'orders.eu-west.created';

const names = (count, end = '') => Array.from({ length: count }, (_, i) => `user.${i * i * 7919}.inbox${end}`);

class Cell {
  cleanups = [];
  heard = 0;

  constructor(url, size, count, near, far) {
    Object.assign(this, { url, size, count, near, far });
    this.data = randomBytes(size / 2).toString('hex');
    this.value = { id: 7, text: this.data };
  }

  isWhole = (data) => data.length === this.size;
  hear = (data) => {
    if (data.length === this.size && ++this.heard === this.count) this.allHeard(this.heard);
  };

  async ready(receiver) {
    this.cleanups.push(() => receiver.close());
    await receiver.flush();
    return receiver;
  }

  mailbox({ toPattern, buffer } = {}) {
    const mailbox = this.far.mailbox({ buffer });
    if (toPattern) mailbox.psubscribe('user.*');
    else mailbox.subscribe(CHANNEL);
    return this.ready(mailbox);
  }

  /** Adds up `count` calls. */
  sum(call) {
    let total = 0;
    for (let i = 0; i < this.count; i++) total += call(i);
    return total;
  }

  /** A burst that awaits `count` calls, and counts the right results. */
  each(call, isRight) {
    return async () => {
      let total = 0;
      for (let i = 0; i < this.count; i++) total += isRight(await call());
      return total;
    };
  }

  sender(channels = [CHANNEL], data = this.data) {
    return () => this.sum((i) => this.near.publish(channels[i % channels.length], data));
  }

  topicSender(topic = this.near.topic(CHANNEL)) {
    return () => this.sum(() => topic.publish(this.value));
  }

  async stream(broker, entries = 0, name = CHANNEL) {
    const stream = broker.stream(name, { encode: String, decode: String });
    this.cleanups.push(() => stream.delete());
    await Promise.all(Array.from({ length: entries }, () => stream.publish(this.data)));
    return stream;
  }

  async joined() {
    const room = this.near.presence(CHANNEL);
    const entries = Array.from({ length: this.count }, () => room.join('ann', this.value));
    this.cleanups.push(() => (entries.forEach((entry) => entry.leave()), room.flush()));
    await room.flush();
    return entries;
  }
}

const inTurn = (send, take) => async () => (await send(), take());

async function toCallbacks(c, clients, send) {
  for (const client of clients) await c.ready(client);
  return () =>
    new Promise((resolve) => {
      Object.assign(c, { heard: 0, allHeard: resolve });
      send();
    });
}

async function toMailbox(c, send, options) {
  const mailbox = await c.mailbox(options);
  return inTurn(send, c.each(() => mailbox.get(), (message) => c.isWhole(message.data)));
}

async function acknowledged(c, send) {
  const mailbox = await c.mailbox();
  return c.each(inTurn(send, () => mailbox.get()), (message) => c.isWhole(message.data));
}

async function served(c, servers, ask, isRight) {
  for (let i = 0; i < servers; i++) await c.ready(c.far.serve(CHANNEL, (data) => data));
  return c.each(ask, isRight);
}

async function subscriptions(c, add, remove, end) {
  const [client, wanted] = [await c.ready(c.far.client(c.hear)), names(c.count, end)];
  const change = async (method) => {
    const left = wanted.map((name) => client[method](name)).at(-1);
    await c.far.flush();
    return left;
  };
  return async () => (await change(add)) - (await change(remove));
}

function clients(c, make, wanted = names(c.count)) {
  return async () => {
    const made = wanted.map(make);
    const done = c.sum((i) => made[i].subscribe(wanted[i]));
    await c.far.flush();
    for (const client of made) client.close();
    await c.far.flush();
    return done;
  };
}

async function withChannels(c, burst) {
  const [client, wanted] = [c.far.client(c.hear), names(c.count)];
  client.subscribe(...wanted);
  await c.ready(client);
  return () => burst(wanted);
}

const ROWS = {
  callback: (c) => toCallbacks(c, [c.far.subscribe(CHANNEL, c.hear)], c.sender()),
  'callback.pattern': (c) => toCallbacks(c, [c.far.psubscribe('user.*', c.hear)], c.sender(names(100))),
  'callback.topic': (c) =>
    toCallbacks(c, [c.far.topic(CHANNEL).subscribe((value) => c.hear(value.text))], c.topicSender()),
  receive: (c) => toMailbox(c, c.sender()),
  'receive.pattern': (c) => toMailbox(c, c.sender(names(100)), { toPattern: true }),
  async 'receive.topic'(c) {
    const mailbox = await c.ready(c.far.topic(CHANNEL).mailbox());
    return inTurn(c.topicSender(), c.each(() => mailbox.get(), (value) => c.isWhole(value.text)));
  },
  'receive.async': (c) => toMailbox(c, c.each(() => c.near.publishAsync(CHANNEL, c.data), Number)),
  parts: (c) => toMailbox(c, c.sender([CHANNEL], [c.data.slice(0, c.size / 2), c.data.slice(c.size / 2)])),
  loan(c, bytes = Buffer.from(c.data)) {
    const lend = () => {
      const loan = c.near.loan(c.size);
      loan.set(bytes);
      return c.near.publish(CHANNEL, loan);
    };
    return toMailbox(c, () => c.sum(lend), { buffer: true });
  },
  unheard: (c) => async () => {
    const receivers = c.sender()();
    await c.near.flush();
    return c.count - receivers;
  },
  group: (c) => toCallbacks(c, [1, 2].map(() => c.far.subscribe(CHANNEL, c.hear, { group: 'workers' })), c.sender()),
  confirmed: (c) => acknowledged(c, () => c.near.publishConfirmed(CHANNEL, c.data)),
  flush: (c) => acknowledged(c, () => (c.near.publish(CHANNEL, c.data), c.near.flush())),
  request: (c) => served(c, 1, () => c.near.request(CHANNEL, c.data), c.isWhole),
  async 'request.topic'(c, topic = c.near.topic(CHANNEL)) {
    await c.ready(c.far.topic(CHANNEL).serve((value) => value));
    return c.each(() => topic.request(c.value), (value) => c.isWhole(value.text));
  },
  gather: (c) => served(c, 2, () => c.near.gather(CHANNEL, c.data), (replies) => replies.length === 2),
  async 'stream.publish'(c) {
    const stream = await c.stream(c.near);
    return c.each(() => stream.publish(c.data), Boolean);
  },
  async 'stream.receive'(c) {
    const [stream, mailbox] = [await c.stream(c.near), await c.ready((await c.stream(c.far)).mailbox())];
    const take = c.each(() => mailbox.get(), (entry) => c.isWhole(entry[1]));
    return inTurn(c.each(() => stream.publish(c.data), Boolean), take);
  },
  async 'stream.read'(c) {
    const stream = await c.stream(c.near, c.count);
    return async () => (await stream.read()).length;
  },
  async 'stream.last'(c) {
    const stream = await c.stream(c.near, c.count);
    return c.each(() => stream.last(), (entry) => c.isWhole(entry[1]));
  },
  async streams(c) {
    for (const name of names(c.count)) await c.stream(c.near, 1, name);
    return async () => (await c.far.streams('user.*')).length;
  },
  subscribe: (c) => subscriptions(c, 'subscribe', 'unsubscribe', ''),
  psubscribe: (c) => subscriptions(c, 'psubscribe', 'punsubscribe', '.*'),
  path_subscribe: (c) => subscriptions(c, 'pathSubscribe', 'pathUnsubscribe', '/**'),
  client: (c) => clients(c, () => c.far.client(c.hear)),
  mailbox: (c) => clients(c, () => c.far.mailbox()),
  numsub: (c) => withChannels(c, (wanted) => c.sum((i) => c.far.numsub(wanted[i]))),
  channels: (c) => withChannels(c, () => c.far.channels('user.*').length),
  totals: (c) => withChannels(c, () => c.sum(() => c.far.totals().channels === c.count)),
  'presence.join'(c, room = c.near.presence(CHANNEL)) {
    return async () => {
      const entries = Array.from({ length: c.count }, () => room.join('ann', c.value));
      const present = (await room.list()).length;
      for (const entry of entries) entry.leave();
      return present - (await room.list()).length;
    };
  },
  async 'presence.update'(c, room = c.near.presence(CHANNEL)) {
    const entries = await c.joined();
    return async () => {
      c.value.id++;
      for (const entry of entries) entry.update(c.value);
      return (await room.list()).length;
    };
  },
  async 'presence.list'(c, room = c.far.presence(CHANNEL)) {
    await c.joined();
    return async () => (await room.list()).length;
  },
  connect: (c) =>
    c.each(() => Broker.connect(c.url), (broker) => {
      const isUp = broker.status !== 'disconnected';
      broker.close();
      return isUp;
    }),
  peers: (c) => c.each(() => c.near.peers(), (peers) => !peers.some((peer) => peer.stalled)),
};

/** The median of the bursts of 15 ms, after one to warm up. */
async function measure(burst, count, pauseUs) {
  const costs = [];
  for (const end = performance.now() + 15; costs.length < 2 || performance.now() < end; ) {
    if (pauseUs) await sleep(pauseUs / 1000);
    const start = performance.now();
    const done = await burst();
    costs.push(((performance.now() - start) * 1e6) / count);
    assert.equal(done, count, 'the work was not done');
  }
  return costs.slice(1).sort((a, b) => a - b)[(costs.length - 1) >> 1];
}

async function answer(row, url, size, count, pauseUs) {
  if (!ROWS[row]) return '-';
  const cell = new Cell(url, +size, +count, await Broker.connect(url), await Broker.connect(url));
  const cost = await measure(await ROWS[row](cell), +count, +pauseUs);
  for (const cleanup of cell.cleanups.reverse()) await cleanup();
  cell.near.close();
  cell.far.close();
  return String(cost);
}

async function main() {
  for await (const line of createInterface({ input: process.stdin })) console.log(await answer(...line.split(' ')));
}

main();
