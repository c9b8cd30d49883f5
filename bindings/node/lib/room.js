'use strict';
// Publishes that wait for room while the event loop runs.

const { Buffer } = require('node:buffer');
const { performance } = require('node:perf_hooks');
const { setImmediate: nextTurn, setTimeout: sleep } = require('node:timers/promises');

/** @import { Outgoing } from './internal' */

/** The answer of an attempt that sent nothing, because it would have had to wait. */
const NO_ROOM = -1;
/** Room is looked for at each of this many turns, and then after pauses that grow to as many milliseconds. */
const EAGERNESS = 8;

/** Keeps one thread's publishes to a broker in the order of their calls. */
class RoomQueue {
  length = 0;
  /** @type {Promise<unknown>} */
  #last = Promise.resolve();

  /**
   * @param {Outgoing} outgoing
   * @param {(ms: number) => number} attempt is told for how long it has been tried
   * @returns {number | Promise<number>}
   */
  publish(outgoing, attempt) {
    const count = this.length === 0 ? attempt(0) : NO_ROOM;
    if (count !== NO_ROOM) return count;
    // The publisher may reuse its array.
    if (typeof outgoing.data === 'object') outgoing.data = Buffer.from(outgoing.data);
    const sent = this.#wait(this.#last, attempt);
    this.#last = sent.catch(() => {});
    return sent;
  }

  /** Resolves once those that wait now have been sent, or have failed. */
  get passed() {
    return this.#last;
  }

  /**
   * @param {Promise<unknown>} before
   * @param {(ms: number) => number} attempt
   */
  async #wait(before, attempt) {
    this.length++;
    try {
      await before;
      const start = performance.now();
      for (let attempts = 0; ; attempts++) {
        const count = attempt(performance.now() - start);
        if (count !== NO_ROOM) return count;
        await (attempts < EAGERNESS ? nextTurn() : sleep(Math.min(attempts - EAGERNESS + 1, EAGERNESS)));
      }
    } finally {
      this.length--;
    }
  }
}

module.exports = { NO_ROOM, RoomQueue };
