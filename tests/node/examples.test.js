'use strict';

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
