'use strict';

const { spawnSync } = require('node:child_process');
const assert = require('node:assert/strict');
const { it } = require('node:test');
const { inProcess, prints, program } = require('../support');

const ROUNDS = {
  mailboxes: (broker) => {
    const box = broker.mailbox();
    box.subscribe('c');
    box.close();
  },
  'mailboxes with unread messages': (broker) => {
    const box = broker.mailbox();
    box.subscribe('c');
    broker.publish('c', 'x'.repeat(2000));
    box.close();
  },
  'mailboxes that are being waited on': (broker) => {
    const box = broker.mailbox();
    const next = box.get().catch(() => {});
    box.close();
    return next;
  },
  listeners: (broker) => broker.subscribe('c', () => {}).close(),
  'calls of next': (broker) => Promise.all([broker.next('c'), broker.publish('c', '')]),
  brokers: (broker) => {
    for (const other of [new broker.constructor(), broker.constructor.shared('other')]) {
      other.subscribe('c', () => {});
      other.close();
    }
  },
};

for (const [what, round] of Object.entries(ROUNDS)) {
  it(`closed ${what} are not kept by a loop that never yields`, () => {
    const script = async ({ Broker, source }) => {
      const [broker, round] = [Broker.shared('bus'), eval(source)];
      const used = async () => {
        for (let at = 0; at < 30_000; at++) await round(broker);
        global.gc();
        global.gc();
        return process.memoryUsage();
      };
      const [first, second] = [await used(), await used()];
      const [heap, resident] = [second.heapUsed - first.heapUsed, second.rss - first.rss];
      console.log((heap < 1 << 20 && resident < 24 << 20) || { heap, resident });
    };
    return prints(inProcess(script, { source: String(round) }), 'true\n');
  });
}

it('a payload that there is no memory to copy is an error, and the broker goes on', () => {
  const script = async ({ Broker }) => {
    const { execFileSync } = require('node:child_process');
    const broker = Broker.shared('bus', { onError: (error) => console.log('listener', error.code) });
    const big = Buffer.alloc(300 << 20);
    const limit = (more) => {
      const used = parseInt(require('node:fs').readFileSync('/proc/self/statm', 'utf8')) * 4096;
      execFileSync('prlimit', [`--pid=${process.pid}`, `--as=${used + more}:`]);
    };
    broker.subscribe('c', (data) => console.log(data.length), { buffer: true });
    limit(450 << 20);
    broker.publish('c', big);
    limit(150 << 20);
    try {
      broker.publish('c', big);
    } catch (error) {
      console.log('publish', error.code);
    }
    broker.publish('c', 'small');
    broker.close();
  };
  const { stdout, stderr } = spawnSync(process.execPath, ['-e', program(script)], { encoding: 'utf8', timeout: 60_000 });
  assert.equal(stdout + stderr, 'listener ERR_PUBSUB_OUT_OF_MEMORY\npublish ERR_PUBSUB_OUT_OF_MEMORY\n5\n');
});
