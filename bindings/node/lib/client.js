'use strict';
// The public faces of listeners and mailboxes. `index.d.ts` documents them.

const check = require('./check');
const { CHANNEL, PATH, PATTERN } = require('./names');

/** @import * as api from './index' */
/** @import { Inbox } from './inbox' */
/** @import { AnyMessage, CodedError, Payload } from './internal' */
/** @import { Member } from './member' */

const GET_OPTIONS = { timeout: check.milliseconds, signal: check.signal };
const NO_OPTIONS = {};

/** @implements {api.Client} */
class Client {
  #member;

  /** @param {Member} member */
  constructor(member) {
    this.#member = member;
  }

  /** @param {api.Name[]} channels */
  subscribe(...channels) {
    return this.#member.subscribe(CHANNEL, channels);
  }

  /** @param {api.Name[]} patterns */
  psubscribe(...patterns) {
    return this.#member.subscribe(PATTERN, patterns);
  }

  /** @param {api.Name[]} patterns */
  pathSubscribe(...patterns) {
    return this.#member.subscribe(PATH, patterns);
  }

  /** @param {api.Name[]} channels */
  unsubscribe(...channels) {
    return this.#member.unsubscribe(CHANNEL, channels);
  }

  /** @param {api.Name[]} patterns */
  punsubscribe(...patterns) {
    return this.#member.unsubscribe(PATTERN, patterns);
  }

  /** @param {api.Name[]} patterns */
  pathUnsubscribe(...patterns) {
    return this.#member.unsubscribe(PATH, patterns);
  }

  channels() {
    return this.#member.names(CHANNEL);
  }

  patterns() {
    return this.#member.names(PATTERN);
  }

  pathPatterns() {
    return this.#member.names(PATH);
  }

  get dropped() {
    return this.#member.dropped();
  }

  get queued() {
    return this.#member.queued();
  }

  get closed() {
    return this.#member.closed;
  }

  ref() {
    return this.#setRef(true);
  }

  unref() {
    return this.#setRef(false);
  }

  hasRef() {
    return this.#member.hasRef;
  }

  /** @param {boolean} hasRef */
  #setRef(hasRef) {
    this.#member.hasRef = hasRef;
    this.#member.updateHold();
    return this;
  }

  close() {
    this.#member.close();
  }

  [Symbol.dispose]() {
    this.close();
  }
}

/** @implements {api.Mailbox<Payload>} */
class Mailbox extends Client {
  #inbox;

  /** @param {Inbox} inbox */
  constructor(inbox) {
    super(inbox);
    this.#inbox = inbox;
  }

  /**
   * @param {api.GetOptions} [options]
   * @returns {Promise<any>}
   */
  async get(options) {
    return this.#inbox.get(options === undefined ? NO_OPTIONS : check.options(options, GET_OPTIONS));
  }

  tryGet() {
    return this.#inbox.take() ?? null;
  }

  /** @returns {AsyncIterableIterator<AnyMessage>} */
  [Symbol.asyncIterator]() {
    const inbox = this.#inbox;
    let done = false;
    // A generator would not do: its `return` waits behind a `next` that may never settle.
    return {
      async next() {
        try {
          const next = done ? null : inbox.get(NO_OPTIONS);
          const value = next instanceof Promise ? await next : next;
          if (value !== null) return { value, done: false };
        } catch (error) {
          done = true;
          inbox.close();
          if (/** @type {CodedError} */ (error).code !== 'ERR_PUBSUB_CLOSED') throw error;
        }
        return { value: undefined, done: true };
      },
      async return(value) {
        done = true;
        inbox.close();
        return { value, done };
      },
      [Symbol.asyncIterator]() {
        return this;
      },
    };
  }
}

module.exports = { Client, Mailbox };
