'use strict';
// What a Socket.IO namespace sends to other servers. Socket.IO neither waits for a publish nor hears of its failure,
// so this bounds the one and reports the other.
//
// A message is published at once. Those that follow it before the running code returns share payloads, since each
// publish may have to wake every other worker.

const { Buffer } = require('node:buffer');
const { coded } = require('../native/check');
const { CHANNEL, canonical } = require('../native/names');

/** @import { Handle } from '../dispatch/handle' */

/** Stands between the messages of one payload. JSON and base64 never hold it. */
const BETWEEN = '\x1e';
/** In characters. A longer message goes alone. */
const LONGEST_BATCH = 4000;

/**
 * Those with a batch that the end of the running code will publish. `process.exit()` comes before that.
 * @type {Set<Outbox>}
 */
const gathering = new Set();
const flushAll = () => gathering.forEach((outbox) => outbox.flush());

class Outbox {
  #handle;
  #settings;
  #isGathering = false;
  #channel = '';
  /** @type {string[]} */
  #batch = [];
  #length = 0;
  /** Of the publishes that wait for room. */
  #waitingBytes = 0;
  #dropped = 0;

  /**
   * @param {Handle} handle
   * @param {{ uid: string, namespace: string, maxBytes: number }} settings
   */
  constructor(handle, settings) {
    this.#handle = handle;
    this.#settings = settings;
  }

  /**
   * @param {string} channel
   * @param {string} text
   */
  send(channel, text) {
    while (this.#length > 0 && (channel !== this.#channel || this.#length + text.length > LONGEST_BATCH)) this.flush();
    this.#channel = channel;
    this.#batch.push(text);
    this.#length += text.length + BETWEEN.length;
    if (this.#isGathering) return this.#flushAtExit();
    this.#isGathering = true;
    queueMicrotask(this.#endGathering);
    this.flush();
  }

  #flushAtExit() {
    if (gathering.size === 0) process.on('exit', flushAll);
    gathering.add(this);
  }

  #endGathering = () => {
    this.#isGathering = false;
    if (gathering.delete(this) && gathering.size === 0) process.off('exit', flushAll);
    this.flush();
  };

  /** Publishes what has gathered. That can run another server's handlers, which may send more. */
  flush() {
    const batch = this.#batch;
    if (batch.length === 0) return;
    this.#batch = [];
    this.#length = 0;
    if (this.#waitingBytes > this.#settings.maxBytes) return this.#drop(batch.length);
    this.#publish(this.#settings.uid + batch.join(BETWEEN), batch.length);
  }

  /**
   * @param {string} data
   * @param {number} count of its messages
   */
  async #publish(data, count) {
    let bytes = 0;
    try {
      const sent = this.#handle.publishAsync({ channel: canonical(this.#channel, CHANNEL), data, value: null, codec: null });
      if (typeof sent !== 'number') {
        this.#waitingBytes += bytes = Buffer.byteLength(data);
        await sent;
      }
      if (this.#waitingBytes === bytes) this.endDrops();
    } catch (error) {
      if (/** @type {any} */ (error).code === 'ERR_PUBSUB_BUFFER_FULL') this.#drop(count);
      else if (bytes === 0 || !this.#handle.closed) this.#handle.report(error);
    } finally {
      this.#waitingBytes -= bytes;
    }
  }

  /** Tells how many messages were dropped, now that sending works again. */
  endDrops() {
    const dropped = this.#dropped;
    this.#dropped = 0;
    if (dropped > 0) this.#reportDrops(`dropped ${dropped} messages`);
  }

  /** @param {number} count */
  #drop(count) {
    this.#dropped += count;
    if (this.#dropped === count) this.#reportDrops('is dropping messages');
  }

  /** @param {string} what */
  #reportDrops(what) {
    const text = `the namespace ${JSON.stringify(this.#settings.namespace)} ${what} for other servers, because too much is unsent`;
    this.#handle.report(coded(Error, 'ERR_PUBSUB_BUFFER_FULL', text));
  }
}

module.exports = { BETWEEN, Outbox };
