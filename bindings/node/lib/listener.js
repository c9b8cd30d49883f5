'use strict';
// A client that receives through a function.

const { addon } = require('./addon');
const { ClientState } = require('./client-state');

/** @import { Handle } from './handle' */
/** @import { ClientOptions } from './index' */
/** @import { AnyMessage, Call } from './internal' */

const { dropped, queued } = addon.clientQueries;

class Listener extends ClientState {
  #disconnects;

  /**
   * @param {Handle} handle
   * @param {Call} call
   * @param {ClientOptions} options
   */
  constructor(handle, call, options) {
    const { dispatcher } = handle;
    const { buffer = false, once, signal } = options;
    const index = dispatcher.nextIndex;
    super(handle, addon.newListener(dispatcher.native, index, buffer, options));
    this.index = index;
    this.buffer = buffer;
    this.#disconnects = options.overflow === 'disconnect';
    /** @type {Call} */
    this.call = once ? (data, channel, pattern) => (this.close(), call(data, channel, pattern)) : call;
    dispatcher.addListener(this);
    this.register({ deref: () => this }, signal);
  }

  /**
   * @param {unknown} error
   * @param {AnyMessage} message
   */
  fail(error, message) {
    this.handle.fail(error, message);
  }

  /**
   * Treats a promise's rejection as the listener's exception.
   * @param {any} result
   * @param {AnyMessage} message
   */
  watch(result, message) {
    if (typeof result?.then !== 'function') return;
    result.then(undefined, (/** @type {unknown} */ error) => this.fail(error, message));
  }

  /** Whether messages wait for it in the backlog. */
  get isOwed() {
    return this.ask(queued).messages > 0;
  }

  /** Lets go of the event loop if an overflow has ended the subscriptions. */
  noticeOverflow() {
    if (this.#disconnects && this.ask(dropped) > 0 && !this.isOwed) this.setCount(0);
  }

  /**
   * @override
   * @param {number} kind
   * @param {string} [name]
   */
  ended(kind, name) {
    this.handle.dispatcher.subscriptionEnded(this, kind, name);
  }

  /** @override */
  afterClose() {
    addon.forgetListener(this.handle.dispatcher.native, this.native);
    this.release();
    this.handle.dispatcher.removeListener(this);
  }
}

module.exports = { Listener };
