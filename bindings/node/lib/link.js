'use strict';
// A broker on a server: connecting, and keeping the process alive while publishes are on their way.

const { addon } = require('./addon');
const loop = require('./loop');
const { living } = require('./lifetime');

/** @import { ConnectOptions } from './index' */
/** @import { Callback, Handle, NativeHandle } from './internal' */

/**
 * @param {string} url
 * @param {ConnectOptions} options
 * @returns {Promise<NativeHandle>}
 */
function connect(url, options) {
  const hooks = loop.newId();
  const { onError, onStatus } = options;
  /** @type {Callback} */
  const receive = (error, news) => {
    try {
      if (error && onError) onError(error, undefined);
      else if (error) process.emitWarning(error);
      else if (news) onStatus?.(news[0], news[1]);
      else loop.callbacks.delete(hooks);
    } catch (hookError) {
      loop.throwUncaught(hookError);
    }
  };
  loop.callbacks.set(hooks, receive);
  return loop.request((id) => addon.connect(url, options, loop.native, id, hooks));
}

/** Holds the event loop from a publish until the server has acknowledged it, or it is lost. */
class PendingPublishes {
  #isWaiting = false;
  #hasMore = false;
  #handles;

  /** @param {Set<WeakRef<Handle>>} handles */
  constructor(handles) {
    this.#handles = handles;
  }

  published() {
    if (this.#isWaiting) this.#hasMore = true;
    else this.#wait();
  }

  #wait() {
    const [handle] = living(this.#handles);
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
    loop.request((id) => addon.whenIdle(handle.native, Infinity, loop.native, id)).then(done, done);
  }
}

module.exports = { PendingPublishes, connect };
