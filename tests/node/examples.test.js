'use strict';

const assert = require('node:assert/strict');
const { once } = require('node:events');
const path = require('node:path');
const { it } = require('node:test');
const { ROOT, built, node, prints } = require('./support');

const example = (name, ...args) => node(path.join(ROOT, 'examples', 'node', name), ...args);

it('hello.js', () => prints(example('hello.js'), 'hello_1: world\n'));

it('workers.mjs', () => prints(example('workers.mjs'), '2 squared is 4\n3 squared is 9\n4 squared is 16\n'));

it('sensor.js', () => {
  const readings = [21, 22, 23].map((reading) => `sensors/kitchen/temp = ${reading}\n`);
  return prints(example('sensor.js', built('sensor.node')), readings.join(''));
});

it('orders.js ships every order that it accepted before SIGTERM', async () => {
  const service = example('orders.js');
  const [line] = await once(service.child.stdout, 'data');
  const post = async (body) => {
    const request = { method: 'POST', body, headers: { connection: 'close' } };
    return (await fetch(`http://127.0.0.1:${/\d+/.exec(line)}`, request)).status;
  };
  assert.deepEqual([await post('{"id":1}'), await post('{'), await post('{"id":2}')], [202, 400, 202]);
  service.child.kill('SIGTERM');
  await prints(service, `${line}shipped 1\nshipped 2\n`);
});
