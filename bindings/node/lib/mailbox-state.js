'use strict';
// A client whose messages wait in the core until they are asked for.
//
// Invariant: while anyone waits, either the last receive found nothing, so the core will wake the
// loop, or a turn of the loop has been asked for. Waiters are served in order.

const { performance } = require('node:perf_hooks');
const { clearTimeout, setImmediate, setTimeout } = require('node:timers');
const { addon } = require('./addon');
const loop = require('./loop');
const { ClientState } = require('./client-state');
const { asBytes, asText } = require('./payload');
const { weakEntry } = require('./lifetime');

/** @import { Handle } from './handle' */
/** @import { GetOptions, MailboxOptions } from './index' */
/** @import { AnyMessage, CodedError, MakeMessage } from './internal' */
/** @typedef {{ resolve(message: AnyMessage | null): void, reject(error: unknown): void }} Waiter */

/** A reader that always finds a message lets timers and I/O run this often, in milliseconds. */
const TURN = 2;
const LONGEST_TIMER = 2 ** 31 - 1;

/** @type {MakeMessage} */
const textMessage = (channel, raw, pattern) => ({ channel, data: asText(raw), pattern });
/** @type {MakeMessage} */
const bytesMessage = (channel, raw, pattern) => ({ channel, data: asBytes(raw), pattern });

class MailboxState extends ClientState {
  /** @type {Set<Waiter>} */
  #waiters = new Set();
  #turnEnds = 0;
  #id;
  #buffer;

  /**
   * @param {Handle} handle
   * @param {MailboxOptions} options
   */
  constructor(handle, options) {
    const id = loop.newId();
    super(handle, addon.newMailbox(handle.native, options, loop.native, id));
    this.#id = id;
    this.#buffer = options.buffer ?? false;
    // A mailbox that nobody can read any more is collected, and so subscriptions filling.
    this.register(weakEntry(handle.children, this), options.signal);
  }

  /** The next message, if one waits. */
  take() {
    try {
      return addon.receive(this.native, this.#buffer, this.#buffer ? bytesMessage : textMessage);
    } catch (error) {
      if (/** @type {CodedError} */ (error).code === 'ERR_PUBSUB_OVERFLOW') this.setCount(0);
      throw error;
    }
  }

  /**
   * @param {GetOptions} options
   * @returns {AnyMessage | Promise<AnyMessage | null>}
   */
  get(options) {
    options.signal?.throwIfAborted();
    if (this.#waiters.size === 0) {
      if (performance.now() >= this.#turnEnds) setImmediate(() => this.#serve());
      else return this.take() ?? this.#wait(options);
    }
    return this.#wait(options);
  }

  /**
   * @param {GetOptions} options
   * @returns {Promise<AnyMessage | null>}
   */
  #wait({ timeout = Infinity, signal }) {
    return new Promise((resolve, reject) => {
      /** @type {NodeJS.Timeout | undefined} */
      let timer;
      const leave = () => {
        clearTimeout(timer);
        signal?.removeEventListener('abort', abort);
        this.#waiters.delete(waiter);
        if (this.#waiters.size === 0) loop.callbacks.delete(this.#id);
      };
      /** @type {Waiter} */
      const waiter = { resolve: (message) => (leave(), resolve(message)), reject: (error) => (leave(), reject(error)) };
      const abort = () => waiter.reject(signal?.reason);

      // Node's timers can fire early, and cannot wait for long.
      const deadline = performance.now() + timeout;
      const startTimer = () => {
        timer = setTimeout(expire, Math.min(Math.max(Math.ceil(deadline - performance.now()), 1), LONGEST_TIMER));
      };
      const expire = () => {
        this.#serve();
        if (!this.#waiters.has(waiter)) return;
        if (performance.now() < deadline) startTimer();
        else waiter.resolve(null);
      };

      this.#waiters.add(waiter);
      loop.callbacks.set(this.#id, this.#wake);
      signal?.addEventListener('abort', abort);
      if (timeout !== Infinity) startTimer();
    });
  }

  #wake = loop.oncePerTurn(() => this.#serve());

  #serve() {
    this.#turnEnds = performance.now() + TURN;
    for (const waiter of this.#waiters) {
      try {
        const message = this.take();
        if (message === undefined) return;
        waiter.resolve(message);
      } catch (error) {
        waiter.reject(error);
      }
    }
  }

  /** @override */
  updateHold() {
    super.updateHold();
    // Another thread's wake-up may be on its way, and a loop that nothing holds would end without it.
    if (this.#waiters.size > 0) setImmediate(() => this.#serve());
  }

  /** @override */
  afterClose() {
    this.#serve();
  }
}

module.exports = { MailboxState };
