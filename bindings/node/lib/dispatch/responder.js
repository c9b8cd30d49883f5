'use strict';
// A handler that answers the requests of one channel.

const { addon } = require('../native/addon');
const check = require('../native/check');
const { own, release } = require('../native/lifetime');
const { Linger } = require('./linger');
const { Filled, toPayload } = require('../native/loans');
const loop = require('../native/loop');
const { asBytes, asText } = require('../native/payload');
const { Worker } = require('./worker');

/** @import { Handler, ServeOptions } from '../index' */
/** @import { Codec, Raw } from '../native/internal' */
/** @import { Handle } from './handle' */

const { maxMessages, maxBytes, overflow, blockTimeout } = addon.bounds;
const { echo, prefetch } = addon.sharing;

/** @type {(to: number, raw: Raw) => { to: number, raw: Raw }} */
const rawRequest = (to, raw) => ({ to, raw });

class Responder extends Worker {
  /** @override */
  static OPTIONS = {
    buffer: check.boolean,
    signal: check.signal,
    ...check.fromTable({ maxMessages, maxBytes, overflow, blockTimeout, echo, prefetch, concurrency: 'limit' }),
  };

  /**
   * @override
   * @type {Worker['work']}
   */
  work = 'requests';
  #channel;
  #handler;
  #buffer;
  #codec;
  #responder;
  #linger = new Linger();
  /** Whether the last receive found a request. */
  #isWarm = false;

  /**
   * @param {Handle} handle
   * @param {string} channel
   * @param {Handler<any, unknown>} handler
   * @param {ServeOptions} options
   * @param {Codec} [codec] of its topic, if it takes and gives values
   */
  constructor(handle, channel, handler, options, codec) {
    super(handle, options);
    try {
      this.#responder = { native: addon.newResponder(this.native, channel) };
    } catch (error) {
      super.close();
      throw error;
    }
    own(this.#responder, this.#responder.native);
    this.#channel = channel;
    this.#handler = handler;
    this.#buffer = options.buffer ?? false;
    this.#codec = codec;
    this.setCount(1);
    this.register(handle.add(this), options.signal);
  }

  /** @override */
  beginNext() {
    const ms = this.#isWarm && this.busy === 0 && this.handle.dispatcher.hasSources ? this.#linger.next() : 0;
    const request = addon.takeRequest(this.native, this.#responder.native, ms, this.#buffer, rawRequest);
    this.#isWarm = request !== undefined;
    if (ms > 0) this.#linger.note(this.#isWarm);
    if (request !== undefined) this.#begin(request);
    return request !== undefined;
  }

  /** @param {ReturnType<typeof rawRequest>} request */
  #begin({ to, raw }) {
    const [handler, decode] = [this.#handler, this.#codec?.decode];
    // A handler that closes its own service still answers.
    this.busy++;
    try {
      const payload = (this.#buffer ? asBytes : asText)(raw);
      const result = /** @type {any} */ (handler(decode ? decode(payload) : payload, this.#channel));
      if (typeof result?.then !== 'function') this.#reply(to, result);
      else this.follow(result, (value) => this.#reply(to, value), (error) => this.#fail(to, error));
    } catch (error) {
      this.#fail(to, error);
    }
    if (--this.busy === 0 && this.closed) this.afterWork();
  }

  /**
   * @param {number} to
   * @param {unknown} result
   */
  #reply(to, result) {
    let data;
    try {
      const { dispatcher } = this.handle;
      data = this.#codec ? this.#codec.encode(result ?? null) : toPayload(result ?? '', dispatcher.native, 'the reply');
      addon.reply(this.#responder.native, to, data instanceof Filled ? data.native : data, data instanceof Filled);
    } catch (error) {
      this.#fail(to, error);
    } finally {
      if (data instanceof Filled) release(data);
    }
  }

  /**
   * @param {number} to
   * @param {unknown} error
   */
  #fail(to, error) {
    try {
      addon.failRequest(this.#responder.native, to, check.textOf(error));
    } catch {
      // The core has told the requester already: of a reply that it refused, or that this broker has closed.
    }
  }

  /**
   * @override
   * @param {number} timeout
   */
  flush(timeout) {
    if (this.closed) throw check.coded(Error, 'ERR_PUBSUB_CLOSED', 'the service is closed');
    return loop.request((id) => addon.flushResponder(this.#responder.native, timeout, loop.native, id));
  }

  /** @override */
  leave() {
    if (!this.closed) addon.stopResponder(this.#responder.native);
    super.leave();
  }

  /** @override */
  close() {
    if (this.closed) return;
    addon.stopResponder(this.#responder.native);
    super.close();
    if (this.busy === 0) this.afterWork();
  }

  /**
   * Whoever still waits for an answer is told that the server has gone.
   * @override
   */
  afterWork() {
    release(this.#responder);
  }
}

module.exports = { Responder };
