'use strict';
// A publish takes one of several ways to this thread's listeners. They must not differ.

const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { describe, it } = require('node:test');
const { Broker } = require('libpubsub');
const { describeBehaviour } = require('./behaviour');
const { built, code, logTo, takeAll } = require('./support');

const host = require(built('host.node'));

const BROKERS = {
  'a private broker': (options) => new Broker(options),
  'a shared broker': (options) => Broker.shared(randomUUID(), options),
  'a broker made by C': (options) => Broker.attach(host.newBroker(), options),
};

for (const [name, open] of Object.entries(BROKERS)) describeBehaviour(name, open, async () => {});

/** With `mixed`, a mailbox is among the receivers of `channels`, and `extra` is its share of a count. */
function describeNesting(name, open, mixed) {
  const extra = Number(mixed);
  const test = (title, channels, body) =>
    it(title, (t) => {
      const errors = [];
      const broker = open({ onError: (error) => errors.push(error.code) });
      t.after(() => broker.close());
      const box = broker.mailbox({ maxMessages: 10, overflow: 'drop_oldest' });
      if (mixed) box.subscribe(...channels);
      body({ broker, box, errors, log: [] });
      assert.deepEqual(errors, []);
    });

  describe(`${name}, with ${mixed ? 'mixed' : 'local'} receivers`, () => {
    test('nested publishes wait their turn, and all end before the outermost', ['b'], ({ broker, log }) => {
      const replies = { a: ['b', 'c'], b: ['d'], c: [], d: [] };
      const reply = (_, channel) => replies[channel].forEach((next) => log.push(`${next}=${broker.publish(next, '')}`));
      broker.client(reply).subscribe(...'abcd');
      broker.client((_, channel) => void log.push(channel)).subscribe(...'abcd');
      for (let round = 0; round < 2; round++) {
        broker.publish('a', '');
        assert.equal(log.splice(0).join(' '), `b=${2 + extra} c=2 a d=2 b c d`);
      }
    });

    test('a nested publish fills mailboxes and fixes its receivers at once', ['a'], ({ broker, log }) => {
      const replies = broker.mailbox();
      replies.subscribe('b');
      const leaver = broker.subscribe('b', logTo(log, 'leaver'));
      broker.subscribe('b', logTo(log, 'stayer'));
      broker.subscribe('a', () => {
        const array = Buffer.from('x');
        broker.publish('b', array);
        array.fill('y');
        log.push(...takeAll(replies));
        leaver.close();
        broker.subscribe('b', logTo(log, 'late'));
      });
      broker.publish('a', '');
      assert.deepEqual(log, ['x', 'stayer b x']);
    });

    test('a feedback loop is stopped after a million publishes, on a flat stack', ['c'], ({ broker, errors }) => {
      let calls = 0;
      const client = broker.subscribe('c', () => void (calls++, broker.publish('c', '')));
      broker.publish('c', '');
      assert.deepEqual([calls, errors.splice(0)], [1_000_001, [code('FEEDBACK_LOOP').code]]);
      client.close();
      assert.equal(broker.publish('c', ''), extra);
    });

    test('nested publishes may hold 256 MiB', ['a'], ({ broker, errors }) => {
      let calls = 0;
      broker.subscribe('b', () => void calls++, { buffer: true });
      broker.subscribe('a', () => [1, 2, 3].forEach(() => broker.publish('b', new Uint8Array(100 << 20))));
      broker.publish('a', '');
      assert.deepEqual([calls, errors.splice(0)], [2, [code('FEEDBACK_LOOP').code]]);
    });

    test('the totals count every publish, even from inside a listener', ['a'], ({ broker, log }) => {
      broker.subscribe('a', () => void (broker.publish('b', ''), log.push(broker.totals().published)));
      broker.psubscribe('?', () => {});
      for (const channel of ['a', 'b', 'a', 'nobody']) broker.publish(channel, '');
      const totals = { clients: 3, channels: 1, patterns: 1, published: 6, delivered: 7 + 2 * extra, dropped: 0 };
      assert.deepEqual([log, broker.totals()], [[2, 5], totals]);
    });

    test('a listener may publish to another broker, whose listener publishes back', ['a'], ({ broker, log }) => {
      const other = new Broker();
      other.mailbox().subscribe('there');
      other.subscribe('there', () => void broker.publish('b', 'back'));
      broker.subscribe('a', () => void other.publish('there', 'out'));
      broker.client(logTo(log)).subscribe('a', 'b');
      broker.publish('a', 'first');
      assert.deepEqual(log, ['a first', 'b back']);
    });

    test(
      'a listener cannot change what others get by changing the array that was sent',
      ['c'],
      ({ broker, box, log }) => {
        const array = new Uint8Array(5000).fill(0x61);
        broker.subscribe('c', () => void structuredClone(array.fill(0), { transfer: [array.buffer] }));
        broker.subscribe('c', (data) => void log.push(String(data)), { buffer: true });
        broker.publish('c', array);
        assert.deepEqual([...log, ...takeAll(box)], Array(1 + extra).fill('a'.repeat(5000)));
        assert.equal(broker.publish('nobody', array), 0);
      },
    );
  });
}

describeNesting('a private broker', BROKERS['a private broker'], false);
describeNesting('a private broker', BROKERS['a private broker'], true);
describeNesting('a broker made by C', BROKERS['a broker made by C'], true);

it('remembered routes deliver what the core would, through any sequence of calls', () => {
  const play = (broker, seed) => {
    const random = (count) => (seed = (seed * 48271) % 0x7fffffff) % count;
    const pick = (choices) => choices[random(choices.length)];
    const [log, clients] = [[], []];
    let budget = 0;
    const names = (choices) => (random(4) ? [pick(choices)] : []);
    const channels = ['a', 'b', 'a/b'];
    const act = () => {
      const at = random(6);
      if (!clients[at] || clients[at].closed) {
        const listener = (...delivery) => {
          log.push(`${at} ${delivery}`);
          if (budget-- > 0 && random(2)) act();
        };
        const options = { buffer: !random(3) };
        clients[at] = random(8) ? broker.client(listener, { ...options, once: !random(8) }) : broker.mailbox(options);
      }
      // Each pattern matches its own channels, since the order among patterns is not fixed.
      const publish = () => broker.publish(pick(channels), pick(['text', Buffer.from('bytes')]));
      const calls = [
        ...Array(6).fill(publish),
        ...Array(3).fill(() => clients[at].subscribe(pick(channels))),
        () => clients[at].psubscribe('a*'),
        () => clients[at].pathSubscribe('b*'),
        () => clients[at].unsubscribe(...names(channels)),
        () => clients[at].punsubscribe(...names(['a*', 'b*'])),
        () => clients[at].pathUnsubscribe(...names(['a*', 'b*'])),
        () => clients[at].close(),
      ];
      log.push(pick(calls)());
    };
    for (let step = 0; step < 2000; step++) {
      budget = 5;
      act();
    }
    log.push(broker.totals());
    broker.close();
    return log;
  };
  for (let seed = 1; seed <= 10; seed++) {
    assert.deepEqual(play(new Broker(), seed), play(Broker.shared(randomUUID()), seed), `seed ${seed}`);
  }
});

it('a string is sent as its UTF-8, whatever its length and wherever it stops being ASCII', () => {
  const broker = new Broker();
  const box = broker.mailbox({ buffer: true });
  box.subscribe('a');
  for (const length of [0, 1, 15, 16, 17, 1020, 1021, 1022, 1023, 1024, 1025]) {
    for (const last of ['', '\0', '\x7f', '\x80', 'é', '\u0141', '😀', '\ud800']) {
      const text = 'x'.repeat(length) + last;
      broker.publish('a', text);
      assert.deepEqual(box.tryGet().data, Buffer.from(text));
    }
  }
});

it('a publish goes to its own channel, after a nested or refused one to another', () => {
  const broker = Broker.shared(randomUUID());
  const box = broker.mailbox();
  box.psubscribe('*');
  broker.subscribe('request', () => void broker.publish('reply', ''));
  for (const channel of ['request', 'request', 'reply', 'reply', 'request']) broker.publish(channel, '');
  for (let round = 0; round < 2; round++) {
    assert.throws(() => broker.publish('x'.repeat(65_537), ''), code('CHANNEL_TOO_LONG'));
  }
  broker.publish('request', '');
  const channels = Array.from({ length: box.queued.messages }, () => box.tryGet().channel);
  assert.equal(channels.join(' '), 'request reply request reply reply reply request reply request reply');
  broker.close();
});

it('channels that never repeat leave memory as it was', () => {
  const broker = new Broker();
  let heard = 0;
  broker.psubscribe('*', () => void heard++);
  const heapAfter = (round) => {
    for (let at = 0; at < 100_000; at++) broker.publish(`${round} ${at}`.padEnd(200), '');
    global.gc();
    return process.memoryUsage().heapUsed;
  };
  const first = heapAfter(1);
  assert.ok(heapAfter(2) - first < 16 << 20);
  assert.equal(heard, 200_000);
});

it('a short channel cut from a long string does not keep that string', () => {
  const broker = new Broker();
  global.gc();
  const before = process.memoryUsage().heapUsed;
  for (let at = 0; at < 200; at++) broker.publish(`${at}`.padEnd(1e6, 'x').slice(0, 20), '');
  global.gc();
  assert.ok(process.memoryUsage().heapUsed - before < 16 << 20);
  assert.equal(broker.totals().published, 200);
});
