'use strict';
// A broker on a server or a bus: connecting, and keeping the process alive while publishes are on their way.

const { basename, isAbsolute } = require('node:path');
const { addon } = require('../native/addon');
const check = require('../native/check');
const { copyContext } = require('./context');
const { living, own, release } = require('../native/lifetime');
const loop = require('../native/loop');
const { adopt } = require('../native/realm');

/** @import { ConnectOptions } from '../index' */
/** @import { CodedError, Native, NativeHandle } from '../native/internal' */
/** @import { Handle } from './handle' */
/** @typedef {'connected' | 'disconnected'} Status */

/**
 * @param {string} url
 * @param {ConnectOptions} options
 * @returns {Promise<NativeHandle>}
 */
function connect(url, options) {
  const hooks = loop.newId();
  const { onError, onStatus } = options;
  /** @param {CodedError | [Status, string] | undefined} news `undefined` once there can be no more */
  const tell = (news) => {
    try {
      if (Array.isArray(news)) onStatus?.(news[0], news[1]);
      else if (!news) loop.callbacks.delete(hooks);
      else if (onError) onError(news, undefined);
      else process.emitWarning(news);
    } catch (hookError) {
      loop.throwUncaught(hookError);
    }
  };
  loop.callbacks.set(hooks, (_, all) => {
    for (const news of adopt(all) ?? [undefined]) copyContext().runInAsyncScope(tell, undefined, news);
  });
  // Node makes a script's path absolute. Under `node -e` this is the first argument, which may be a URL with a password.
  const program = isAbsolute(process.argv[1] ?? '') ? basename(process.argv[1]) : undefined;
  const asker = options.credentials && askerOf(options.credentials);
  return loop.request((id) => addon.connect(url, options, program, loop.native, id, hooks, asker));
}

/**
 * The id of a callback that answers the core's questions for credentials.
 * @param {NonNullable<ConnectOptions['credentials']>} get
 */
function askerOf(get) {
  const id = loop.newId();
  /** @param {Native} native */
  const answer = async (native) => {
    // If the promise is dropped and never settles, so is this, and the core's thread stops waiting.
    const question = { native };
    own(question, native);
    try {
      const { username, password, expiresIn } = check.credentials(await get());
      addon.giveCredentials(native, username, password, expiresIn);
    } catch (error) {
      addon.refuseCredentials(native, check.textOf(error));
    }
    release(question);
  };
  loop.callbacks.set(id, (_, native) => (native ? copyContext().runInAsyncScope(answer, undefined, native) : loop.callbacks.delete(id)));
  return id;
}

/**
 * Holds the event loop from a publish until the server has acknowledged it, or it is lost. On a bus nothing is held,
 * because a message arrives even if its publisher exits.
 */
class PendingPublishes {
  /** How many there have been. */
  count = 0;
  /** Whether some may not have arrived. */
  isWaiting = false;
  #handles;

  /** @param {Set<{ deref(): Handle | undefined }>} handles */
  constructor(handles) {
    this.#handles = handles;
  }

  published() {
    this.count++;
    if (!this.isWaiting) this.#wait();
  }

  #wait() {
    const [handle] = living(this.#handles);
    this.isWaiting = handle !== undefined;
    const { count } = this;
    if (!handle?.isOnServer) return;
    // Collecting the last handle would close the link.
    loop.hold(handle, true);
    // A loss is told to the error hook and to the next flush.
    const done = () => {
      loop.hold(handle, false);
      if (this.count > count) this.#wait();
      else this.isWaiting = false;
    };
    loop.request((id) => addon.whenIdle(handle.native, Infinity, loop.native, id)).then(done, done);
  }
}

module.exports = { PendingPublishes, connect };
