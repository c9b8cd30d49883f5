'use strict';
// The other servers of a Socket.IO namespace: who has answered, and who has gone without a word.
//
// A server has gone when it is silent for too long, or sooner when its own channel has lost its subscriber.
// A count of 0 says so only after a higher one, because a Redis cluster counts just the subscribers of one node.

/** Milliseconds between the calls of `tick`. */
const TICK = 1000;
/** Milliseconds between counts, while a request waits. */
const COUNT_EVERY = 100;
/** How long a newcomer waits for answers. A watcher of the channel is counted, and never answers. */
const GREETING_TIMEOUT = 1000;

/** @typedef {{ silence: number, wasCounted: boolean, isCounting: boolean }} Server */

class Roster {
  /**
   * The ids of those that are there.
   * @type {Set<string>}
   */
  present = new Set();
  /**
   * One that has gone stays for a while, since its last messages may still be on their way.
   * @type {Map<string, Server>}
   */
  #known = new Map();
  #requests = 0;
  /** @type {NodeJS.Timeout | undefined} */
  #counter;
  /** @type {(() => void) | undefined} */
  #onArrival;
  #timeout;
  #countSubscribers;
  #onGone;

  /**
   * @param {number} timeout of a silence, in milliseconds
   * @param {(uid: string) => Promise<number>} countSubscribers of a server's own channel
   * @param {(uid: string) => void} onGone
   */
  constructor(timeout, countSubscribers, onGone) {
    this.#timeout = timeout;
    this.#countSubscribers = countSubscribers;
    this.#onGone = onGone;
  }

  /** @param {string} uid */
  heard(uid) {
    let server = this.#known.get(uid);
    if (!server) this.#known.set(uid, (server = { silence: 0, wasCounted: false, isCounting: false }));
    server.silence = 0;
    if (this.present.has(uid)) return;
    this.present.add(uid);
    this.#count(uid);
    this.#onArrival?.();
  }

  /** @param {string} uid */
  remove(uid) {
    if (this.present.delete(uid)) this.#onGone(uid);
  }

  /** Silence is counted in ticks, so a pause of this process is not blamed on the others. */
  tick() {
    for (const [uid, server] of this.#known) {
      if (server.silence > this.#timeout) {
        this.#known.delete(uid);
        this.remove(uid);
      }
      server.silence += TICK;
    }
  }

  /**
   * Resolves once as many servers have answered as a greeting reached, or at the timeout, also if that is never known.
   * @param {Promise<number>} reached
   * @returns {Promise<void>}
   */
  answered(reached) {
    return new Promise((resolve) => {
      let expected = Infinity;
      const end = () => {
        clearTimeout(timer);
        this.#onArrival = undefined;
        resolve();
      };
      const timer = setTimeout(end, GREETING_TIMEOUT).unref();
      this.#onArrival = () => void (this.present.size >= expected && end());
      const expect = (/** @type {number} */ count) => {
        expected = count;
        this.#onArrival?.();
      };
      reached.then(expect, () => {});
    });
  }

  /** Looks out for servers that have gone, until the function that it returns is called. */
  watch() {
    let isWatching = true;
    if (this.#requests++ === 0) {
      this.#counter = setInterval(() => this.present.forEach((uid) => this.#count(uid)), COUNT_EVERY).unref();
    }
    return () => {
      if (isWatching && --this.#requests === 0) clearInterval(this.#counter);
      isWatching = false;
    };
  }

  /** @param {string} uid */
  async #count(uid) {
    const server = /** @type {Server} */ (this.#known.get(uid));
    if (server.isCounting) return;
    server.isCounting = true;
    // A failure says nothing of that server, and the broker reports its own trouble.
    const count = await this.#countSubscribers(uid).catch(() => undefined);
    server.isCounting = false;
    if (count) server.wasCounted = true;
    else if (count === 0 && server.wasCounted) this.remove(uid);
  }
}

module.exports = { Roster, TICK };
