'use strict';
// A client that receives through a function.

const { Buffer } = require('node:buffer');
const { addon } = require('../native/addon');
const check = require('../native/check');
const { ClientState } = require('./client');

/** @import { Handle } from './handle' */
/** @import { ClientOptions } from '../index' */
/** @import { AnyMessage, Call, Codec, Payload } from '../native/internal' */

const BOUNDS = Object.keys({ ...addon.bounds, ...addon.sharing });

class Listener extends ClientState {
  /** @override */
  static OPTIONS = { ...ClientState.OPTIONS, ...check.fromTable({ once: 'boolean', concurrency: 'limit' }) };

  #codec;

  /**
   * @param {Handle} handle
   * @param {Call} call
   * @param {ClientOptions} options
   * @param {Codec} [codec] of its topic, if it takes values
   */
  constructor(handle, call, options, codec) {
    const { dispatcher } = handle;
    const { buffer = false, once, signal } = options;
    const index = dispatcher.deliveries.nextIndex;
    // Native code is slow to look up a property, also one that is not there.
    const bounds = BOUNDS.some((name) => name in options) ? options : undefined;
    super(handle, addon.newListener(dispatcher.native, index, buffer, bounds), options.onGap);
    this.index = index;
    this.buffer = buffer;
    this.decode = codec?.decode ?? null;
    this.#codec = codec;
    /** @type {Call} */
    this.call = once ? (data, channel, pattern) => (this.close(), call(data, channel, pattern)) : call;
    dispatcher.addListener(this);
    this.register(handle.add(this), signal);
  }

  /**
   * Calls its function, and reports a failure.
   * @param {unknown} data
   * @param {string} channel
   * @param {string | undefined} pattern
   * @param {Payload} [payload] that `data` was decoded from
   */
  run(data, channel, pattern, payload) {
    const { call } = this;
    try {
      const result = call(data, channel, pattern);
      if (result !== undefined) this.watch(result, data, channel, pattern, payload);
    } catch (error) {
      this.fail(error, data, channel, pattern, payload);
    }
  }

  /**
   * Reports its function's exception.
   * @param {unknown} error
   * @param {any} data
   * @param {string} channel
   * @param {string | undefined} pattern
   * @param {Payload} [payload] that `data` was decoded from
   */
  fail(error, data, channel, pattern, payload) {
    const message = { channel, data: payload ?? data, pattern };
    const codec = payload === undefined ? this.#codec : undefined;
    // The hook is given a payload, which a value that nobody has encoded gets only if the hook looks.
    const encode = () => Buffer.from(/** @type {Codec} */ (codec).encode(data));
    if (codec) Object.defineProperty(message, 'data', { get: this.buffer ? encode : () => encode().toString() });
    this.handle.fail(error, message);
  }

  /**
   * Reports a message that could not be made into what its function takes.
   * @param {unknown} error
   * @param {AnyMessage} message
   */
  refuse(error, message) {
    this.handle.report(error, message);
  }

  /**
   * Follows a promise that its function returned.
   * @param {any} result
   * @param {unknown} data
   * @param {string} channel
   * @param {string | undefined} pattern
   * @param {Payload} [payload]
   */
  watch(result, data, channel, pattern, payload) {
    if (typeof result?.then !== 'function') return;
    this.handle.follow(result, (error) => this.fail(error, data, channel, pattern, payload));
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
    const { dispatcher } = this.handle;
    addon.forgetListener(dispatcher.native, this.native);
    dispatcher.removeListener(this);
    dispatcher.afterDrain(() => this.release());
  }
}

module.exports = { Listener };
