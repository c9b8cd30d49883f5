'use strict';
// What every figure shares: timing two sides fairly, in one process.

const assert = require('node:assert/strict');

const PAYLOAD = Buffer.alloc(64, 'x').toString();

function now() {
  return Number(process.hrtime.bigint());
}

/** The pair whose ratio is the median. */
function median(pairs) {
  return pairs.toSorted((a, b) => a.peer / a.ours - b.peer / b.ours)[pairs.length >> 1];
}

/** Warms both sides up, then returns the median of `count` pairs of costs. The sides take turns to go first. */
async function compare(ours, peer, count = 5) {
  const pairs = [];
  for (let round = 0; round <= count; round++) {
    const pair = {};
    const sides = Object.entries({ ours, peer });
    for (const [side, measure] of round % 2 ? sides : sides.reverse()) pair[side] = await measure();
    if (round > 0) pairs.push(pair);
  }
  return median(pairs);
}

/** Nanoseconds for each operation, from calling `batch`, which does `operations` of them, for 40 ms. */
function timeBatches(operations, batch) {
  const start = now();
  let batches = 0;
  do {
    batch();
    batches++;
  } while (now() - start < 40e6);
  return (now() - start) / (batches * operations);
}

/** A listener that resolves `done` with the time at which it has had `count` whole payloads. */
function counter(count) {
  let resolve;
  const done = new Promise((settle) => (resolve = settle));
  const listener = (data) => {
    assert.ok(data.length === PAYLOAD.length);
    if (--count === 0) resolve(now());
  };
  return { listener, done };
}

module.exports = { PAYLOAD, compare, counter, median, now, timeBatches };
