'use strict';
// A broker on a server: connecting, and keeping the process alive while publishes are on their way.

const { addon } = require('./addon');
const loop = require('./loop');
const { living } = require('./weak');

/** @import { ConnectOptions } from './index' */
/** @import { NativeHandle, Receive } from './internal' */
/** @import { Station } from './station' */

/**
 * @param {string} url
 * @param {ConnectOptions} options
 * @returns {Promise<NativeHandle>}
 */
function connect(url, options) {
  const hooks = loop.newToken();
  const { onError, onStatus } = options;
  /** @type {Receive} */
  const receive = (error, news) => {
    try {
      if (error && onError) onError(error, undefined);
      else if (error) process.emitWarning(error);
      else if (news) onStatus?.(news[0], news[1]);
      else loop.receivers.delete(hooks);
    } catch (hookError) {
      loop.throwUncaught(hookError);
    }
  };
  loop.receivers.set(hooks, receive);
  return loop.request((token) => addon.connect(url, options, loop.port, token, hooks));
}

/** Holds the event loop from a publish until the server has acknowledged it, or it is lost. */
class Outbox {
  #isWaiting = false;
  #hasMore = false;
  #station;

  /** @param {Station} station */
  constructor(station) {
    this.#station = station;
  }

  published() {
    if (this.#isWaiting) this.#hasMore = true;
    else this.#wait();
  }

  #wait() {
    const [handle] = living(this.#station.handles);
    this.#isWaiting = handle !== undefined;
    this.#hasMore = false;
    if (!handle) return;
    // Collecting the last handle would close the link.
    loop.hold(handle, true);
    // A loss is told to the error hook and to the next flush.
    const done = () => {
      loop.hold(handle, false);
      if (this.#hasMore) this.#wait();
      else this.#isWaiting = false;
    };
    loop.request((token) => addon.whenIdle(handle.native, Infinity, loop.port, token)).then(done, done);
  }
}

module.exports = { Outbox, connect };
