'use strict';
// The listeners of one dispatcher, and how the core's calls reach them: each in the async context of
// its message, with the payload or the value that it takes.

const { AsyncResource } = require('node:async_hooks');
const { isLate } = require('../native/addon').addon;
const { copyContext } = require('./context');
const { asBytes, asText } = require('../native/payload');

/** @import { Decode, Deliver, DeliverRun, Payload, Raw } from '../native/internal' */
/** @import { Listener } from './listener' */

/** A publish from inside a listener, which waits for its turn. It keeps the caller's async context. */
class NestedPublish extends AsyncResource {
  /**
   * @param {Decode | null} decode
   * @param {unknown} value
   */
  constructor(decode, value) {
    super('libpubsub');
    this.decode = decode;
    this.value = value;
  }
}

/**
 * Runs a listener that shares the message with no other.
 * @param {Listener} listener
 * @param {string} raw
 * @param {string} channel
 * @param {string | undefined} pattern
 */
function runAlone(listener, raw, channel, pattern) {
  const { decode } = listener;
  /** @type {any} */
  let data = '';
  let payload;
  try {
    data = listener.buffer ? asBytes(raw) : raw;
    if (decode !== null) data = decode((payload = data));
  } catch (error) {
    return listener.refuse(error, { channel, data, pattern });
  }
  listener.run(data, channel, pattern, payload);
}

class Deliveries {
  /** @type {(Listener | undefined)[]} */
  listeners = [];
  /** @type {number[]} */
  #freeIndexes = [];
  /**
   * The core names each by its place here, from 1.
   * @type {(NestedPublish | undefined)[]}
   */
  #nested = [];
  isFromBacklog = false;
  /** Whether a listener has published or ended a subscription, so that the core must say what comes next. */
  isInterrupted = false;

  // The message that the core is delivering.
  #channel = '';
  /** @type {Raw} */
  #text = '';
  /** @type {Raw} */
  #bytes = '';
  /** @type {AsyncResource | null} */
  #context = null;
  /**
   * The topics with this `decode` take `#value`, the publisher's own.
   * @type {Decode | null}
   */
  #decode = null;
  /** @type {unknown} */
  #value;
  /**
   * What was last decoded from the payload.
   * @type {{ decode: Decode, value: unknown } | null}
   */
  #decoded = null;
  /** Whether the four above are all unset, as they usually stay. */
  #isPlain = true;

  /** The index that `add` will fill. */
  get nextIndex() {
    return this.#freeIndexes.at(-1) ?? this.listeners.length;
  }

  /** @param {Listener} listener */
  add(listener) {
    this.#freeIndexes.pop();
    this.listeners[listener.index] = listener;
  }

  /** @param {Listener} listener */
  remove(listener) {
    this.isInterrupted = true;
    this.listeners[listener.index] = undefined;
    if (this.#freeIndexes.push(listener.index) < this.listeners.length) return;
    this.listeners = [];
    this.#freeIndexes = [];
  }

  /**
   * Keeps the parts of an outermost publish, which the core then need not pass back.
   * @param {string} channel
   * @param {string} text
   * @param {Decode | null} decode
   * @param {unknown} value
   */
  begin(channel, text, decode, value) {
    this.#channel = channel;
    this.#text = text;
    if (decode === null) return;
    this.#decode = decode;
    this.#value = value;
    this.#isPlain = false;
  }

  /** The number of the next nested publish. */
  get nextNested() {
    return this.#nested.length + 1;
  }

  /**
   * @param {Decode | null} decode
   * @param {unknown} value
   */
  addNested(decode, value) {
    this.isInterrupted = true;
    this.#nested.push(new NestedPublish(decode, value));
  }

  /** Lets go of everything, once the core has no more to deliver. */
  end() {
    this.#text = this.#bytes = '';
    if (!this.#isPlain) this.#unset();
    if (this.#nested.length > 0) this.#nested = [];
  }

  #unset() {
    this.#context = this.#decode = this.#decoded = this.#value = null;
    this.#isPlain = true;
  }

  /** @param {number | undefined} number of a nested publish */
  #nextMessage(number) {
    if (!this.#isPlain) this.#unset();
    const nested = number === undefined ? undefined : this.#nested[number - 1];
    const context = nested ?? (this.isFromBacklog ? copyContext() : null);
    if (context === null) return;
    this.#context = context;
    this.#isPlain = false;
    if (nested === undefined) return;
    this.#nested[/** @type {number} */ (number) - 1] = undefined;
    this.#decode = nested.decode;
    this.#value = nested.value;
  }

  /** @type {Deliver} */
  deliver = (place, channel, raw, pattern, number) => {
    if (place & 1) this.#nextMessage(number);
    if (channel !== undefined) this.#channel = channel;
    const listener = /** @type {Listener} */ (this.listeners[place >> 1]);
    if (raw !== undefined) {
      if (listener.buffer) this.#bytes = raw;
      else this.#text = raw;
    }
    if (this.#context === null) this.#run(listener, pattern);
    else this.#context.runInAsyncScope(this.#run, this, listener, pattern);
  };

  /** @type {DeliverRun} */
  deliverRun = (index, packed, channel, pattern) => {
    const listener = /** @type {Listener} */ (this.listeners[index]);
    this.isInterrupted = false;
    for (let at = 0, count = 1; at < packed.length; count++) {
      const channelLength = packed.charCodeAt(at) - 1;
      const dataLength = (packed.charCodeAt(at + 1) << 7) | packed.charCodeAt(at + 2);
      at += 3;
      if (channelLength >= 0) channel = packed.slice(at, (at += channelLength));
      copyContext().runInAsyncScope(runAlone, undefined, listener, packed.slice(at, (at += dataLength)), channel, pattern);
      if (this.isInterrupted || isLate()) return count;
    }
    return 0;
  };

  /**
   * @param {Listener} listener
   * @param {string | undefined} pattern
   */
  #run(listener, pattern) {
    const { decode } = listener;
    const channel = this.#channel;
    /** @type {any} */
    let data = '';
    let payload;
    try {
      if (decode !== null && decode === this.#decode) data = this.#value;
      else data = listener.buffer ? (this.#bytes = asBytes(this.#bytes)) : (this.#text = asText(this.#text));
      if (decode !== null && decode !== this.#decode) data = this.#decodeOnce(decode, (payload = data));
    } catch (error) {
      return listener.refuse(error, { channel, data, pattern });
    }
    listener.run(data, channel, pattern, payload);
  }

  /**
   * @param {Decode} decode
   * @param {Payload} payload
   */
  #decodeOnce(decode, payload) {
    this.#isPlain = false;
    if (this.#decoded?.decode !== decode) this.#decoded = { decode, value: decode(payload) };
    return this.#decoded.value;
  }
}

module.exports = { Deliveries };
