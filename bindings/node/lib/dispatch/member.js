'use strict';
// A listener in a group.

const { addon } = require('../native/addon');
const { CHANNEL, PATH, PATTERN } = require('../native/names');
const { asBytes, asText } = require('../native/payload');
const { Worker } = require('./worker');

/** @import { ClientOptions } from '../index' */
/** @import { Call, Codec, CodedError, Query, Raw } from '../native/internal' */
/** @import { Handle } from './handle' */

/** @type {(channel: string, raw: Raw, pattern?: string) => { channel: string, raw: Raw, pattern: string | undefined }} */
const rawMessage = (channel, raw, pattern) => ({ channel, raw, pattern });

class Member extends Worker {
  #call;
  #buffer;
  #once;
  #group;
  #decode;
  /** Whether its mailbox may hold messages of a subscription that has ended, as that of a group's last member does. */
  #hasLeftovers = false;
  #discarded = 0;
  /**
   * By kind, the subscriptions that it had when it left. It still does the messages that wait for them.
   * @type {string[][] | undefined}
   */
  #lastNames;

  /**
   * @param {Handle} handle
   * @param {Call} call
   * @param {ClientOptions} options
   * @param {Codec} [codec] of its topic, if it takes values
   */
  constructor(handle, call, options, codec) {
    super(handle, options);
    this.#call = call;
    this.#buffer = options.buffer ?? false;
    this.#once = options.once;
    this.#group = options.group;
    this.#decode = codec?.decode;
    this.register(handle.add(this), options.signal);
  }

  #receive() {
    try {
      return addon.receive(this.native, this.#buffer, rawMessage);
    } catch (error) {
      if (/** @type {CodedError} */ (error).code === 'ERR_PUBSUB_OVERFLOW') this.setCount(0);
      return undefined;
    }
  }

  /** @override */
  beginNext() {
    const next = this.#receive();
    if (next === undefined) return (this.#hasLeftovers = false);
    if (typeof next === 'number' || next === null) this.tellGap(next);
    else if (this.#hasLeftovers && !this.#holds(next.channel, next.pattern)) this.#discarded++;
    else this.#begin(next);
    return true;
  }

  /**
   * @param {string} channel
   * @param {string | undefined} pattern
   */
  #holds(channel, pattern) {
    const kinds = pattern === undefined ? [CHANNEL] : [PATTERN, PATH];
    return kinds.some((kind) => (this.#lastNames?.[kind] ?? this.names(kind)).includes(pattern ?? channel));
  }

  /** @param {ReturnType<typeof rawMessage>} next */
  #begin({ channel, raw, pattern }) {
    const [{ handle }, call, decode] = [this, this.#call, this.#decode];
    /** @type {import('../native/internal').AnyMessage} */
    const message = { channel, data: '', pattern };
    let value;
    try {
      message.data = (this.#buffer ? asBytes : asText)(raw);
      value = decode ? decode(message.data) : message.data;
    } catch (error) {
      return handle.report(error, message);
    }
    handle.dispatcher.roomQueue.noteReader();
    if (this.#once) this.close();
    try {
      const result = /** @type {any} */ (call(value, channel, pattern));
      if (typeof result?.then === 'function') this.follow(result, null, (error) => handle.fail(error, message));
    } catch (error) {
      handle.fail(error, message);
    }
  }

  /**
   * Those of one handle's members that are still in their groups, and whose work nobody else would go on with.
   * @param {Member[]} all
   */
  static lastAmong(all) {
    const members = all.filter((member) => !member.closed && !member.#lastNames);
    /** @type {Map<unknown, number>} */
    const counts = new Map();
    for (const member of members) counts.set(member.#group, (counts.get(member.#group) ?? 0) + 1);
    return members.filter((member) => !addon.hasSuccessor(member.native, counts.get(member.#group) ?? 1));
  }

  /**
   * On Redis, what waits for a group that is all in this broker is with this broker's dealer.
   * @param {number} timeout
   * @param {boolean} withJobs whether to wait too for what it is then dealt
   */
  async caughtUpWithDealer(timeout, withJobs) {
    if (addon.brokerQueries.status(this.handle.native) !== 'connected') return;
    // A subscription that fails is reported by other means.
    await this.flush(timeout).catch(() => {});
    if (withJobs) await this.caughtUp();
  }

  /** @override */
  leave() {
    this.#lastNames ??= [CHANNEL, PATTERN, PATH].map((kind) => this.names(kind));
    super.leave();
  }

  /** @override */
  ended() {
    this.#hasLeftovers = true;
  }

  /**
   * @override
   * @param {Query} query
   */
  ask(query) {
    return query === addon.clientQueries.dropped ? super.ask(query) + this.#discarded : super.ask(query);
  }

  /** @override */
  afterClose() {
    this.#discarded += addon.clientQueries.queued(this.native).messages;
    super.afterClose();
  }
}

module.exports = { Member };
