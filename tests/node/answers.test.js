'use strict';
// The example of server-sent events that resume.

const assert = require('node:assert/strict');
const { once } = require('node:events');
const path = require('node:path');
const { it } = require('node:test');
const { Broker } = require('libpubsub');
const { RedisServer } = require('./redis');
const { ROOT, newBus, node, prints, until } = require('./support');

const EXAMPLE = path.join(ROOT, 'examples', 'node', 'answers.js');

async function serve(t) {
  const ended = node(EXAMPLE);
  const kill = () => (ended.child.kill('SIGKILL'), ended);
  t.after(kill);
  const address = `http://127.0.0.1:${/\d+/.exec(await once(ended.child.stdout, 'data'))}/answers/42/events`;
  return { kill, get: (id, signal) => fetch(address, { headers: id ? { 'last-event-id': id } : {}, signal }) };
}

const fields = (name, text) => Array.from(text.matchAll(new RegExp(`^${name}: (.*)\n`, 'gm')), ([, value]) => value);

for (const scheme of ['ipc', 'redis']) {
  it(`on ${scheme}://, answers.js resumes on another worker after a kill, marks a gap and refuses a malformed id`, async (t) => {
    const redis = scheme === 'redis' ? await RedisServer.start() : null;
    t.after(() => redis?.stop());
    process.env.BROKER_URL = redis?.url ?? newBus();
    const [model, [first, second]] = [node(EXAMPLE, '42'), await Promise.all([serve(t), serve(t)])];
    t.after(() => model.child.kill());
    const body = (await first.get()).body.pipeThrough(new TextDecoderStream()).getReader();
    model.child.stdin.write('one\ntwo\n');
    let before = '';
    while (fields('data', before).length < 2) before += (await body.read()).value;
    await first.kill();
    model.child.stdin.end('three\nfour\n');
    const id = fields('id', before).at(-1);
    const after = await (await second.get(id)).text();
    assert.deepEqual(fields('data', before + after).map(JSON.parse), ['one', 'two', 'three', 'four']);
    assert.deepEqual(fields('event', after), ['end']);
    await prints(model, '');

    const broker = await Broker.connect(process.env.BROKER_URL);
    await broker.stream('answer.42', { keep: 1 }).publish(null);
    assert.deepEqual(fields('event', await (await second.get(id)).text()), ['gap', 'end']);
    assert.equal((await second.get('../42')).status, 400);

    // The reader of a browser that has left is closed.
    const heard = redis ? '__libpubsub__:stream:answer.42' : 'answer.42';
    const [leave, readers] = [new AbortController(), () => broker.publishConfirmed(heard, '')];
    await until(async () => (await readers()) === 0);
    await second.get('now', leave.signal);
    await until(async () => (await readers()) === 1);
    leave.abort();
    await until(async () => (await readers()) === 0);
    broker.close();
    assert.equal((await second.kill()).stderr, '');
  });
}
