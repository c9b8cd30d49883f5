'use strict';
// A client that receives through a function.

const { addon } = require('./addon');
const { Member } = require('./member');

/** @import { Handle } from './handle' */
/** @import { ClientOptions } from './index' */
/** @import { AnyMessage, Payload } from './internal' */
/** @typedef {(data: Payload, channel: string, pattern: string | undefined) => unknown} Call */

class Listener extends Member {
  #droppedInAll = 0;
  #disconnects;

  /**
   * @param {Handle} handle
   * @param {Call} call
   * @param {ClientOptions} options
   */
  constructor(handle, call, options) {
    const { station } = handle;
    const { buffer = false, once, signal } = options;
    const slot = station.nextSlot;
    super(handle, addon.newListener(station.native, slot, buffer, options));
    this.slot = slot;
    this.buffer = buffer;
    this.#disconnects = options.overflow === 'disconnect';
    /** @type {Call} */
    this.call = once ? (data, channel, pattern) => (this.close(), call(data, channel, pattern)) : call;
    station.addListener(this);
    this.sit({ deref: () => this }, signal);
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

  /** Lets go of the event loop if an overflow has ended the subscriptions. */
  noticeOverflow() {
    if (this.#disconnects && this.dropped() > 0 && this.queued().messages === 0) this.setCount(0);
  }

  /**
   * @override
   * @param {number} kind
   * @param {string} [name]
   */
  ended(kind, name) {
    this.handle.station.subscriptionEnded(this, kind, name);
  }

  /** @override */
  dropped() {
    return this.closed ? this.#droppedInAll : super.dropped();
  }

  /** @override */
  queued() {
    return this.closed ? { messages: 0, bytes: 0 } : super.queued();
  }

  /** @override */
  release() {
    this.#droppedInAll = super.dropped();
    addon.releaseListener(this.handle.station.native, this.native);
    this.handle.station.removeListener(this);
  }
}

module.exports = { Listener };
