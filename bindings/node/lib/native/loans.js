'use strict';
// Loans, and the payloads that are published by way of one: large arrays, and lists.
//
// Publishing detaches a loan's buffer, but a read that is under way, or a socket that was given it as `onread`, still has
// its address. Whatever has the address holds the buffer, so the detached buffer keeps the memory until it is collected.

const { Buffer } = require('node:buffer');
const { addon } = require('./addon');
const check = require('./check');
const { own, release } = require('./lifetime');

/** @import { Bytes, Native, NativeDispatcher, NativeHandle } from './internal' */

/** From this size a payload is copied straight to where its receivers read it. */
const LARGE = 64 << 10;

/**
 * By their memory. One that has ended is null.
 * @type {WeakMap<ArrayBufferLike, { native: Native } | null>}
 */
const loans = new WeakMap();
/** Asking a small array for its memory is slow. */
let hasLent = false;
const ended = addon.newEndedLoans();

/** Its constructor returns its argument, to which a subclass then adds its fields. */
class Existing {
  /** @param {object} object */
  constructor(object) {
    return object;
  }
}

/**
 * A detached buffer, with another over the same memory. The collector knows the size of that, and so does not put it off.
 * The other is in a private field, because the values of a `WeakMap` are freed later.
 */
class Detached extends Existing {
  // eslint-disable-next-line no-unused-private-class-members -- it only has to be held
  #keeper;

  /**
   * @param {ArrayBufferLike} memory
   * @param {Buffer} keeper
   */
  constructor(memory, keeper) {
    super(memory);
    this.#keeper = keeper;
  }
}

/** A payload in the core's memory, which JavaScript can no longer write. */
class Filled {
  /** @param {Native} native */
  constructor(native) {
    this.native = own(this, native);
  }
}

/**
 * @param {NativeHandle} handle
 * @param {number} size
 */
function lend(handle, size) {
  const [buffer, native] = addon.newLoan(handle, size, ended);
  const loan = { native };
  own(loan, native);
  loans.set(buffer.buffer, loan);
  hasLent = true;
  return buffer;
}

/**
 * The loan that an array is a view of, if there is one.
 * @param {Bytes} data
 */
function loanOf(data) {
  const loan = hasLent && typeof data !== 'string' ? loans.get(data.buffer) : undefined;
  if (loan === null) throw check.coded(Error, 'ERR_PUBSUB_INVALID', 'the loan has been published, which ended it');
  return loan;
}

/**
 * @param {NativeDispatcher} dispatcher
 * @param {Uint8Array[]} parts
 */
function join(dispatcher, parts, size = parts[0].length) {
  return new Filled(addon.joinInLoan(dispatcher, parts, size));
}

/**
 * Checks what a user publishes. A loan ends, and a list is joined.
 * @param {unknown} given
 * @param {NativeDispatcher | null} dispatcher null if the result must be bytes
 * @returns {Bytes | Filled}
 */
function toPayload(given, dispatcher, what = 'data') {
  if (Array.isArray(given)) {
    const checked = Array.from(given, (part, at) => check.data(part, `${what}[${at}]`));
    const parts = checked.map((part) => (typeof part === 'string' ? Buffer.from(part) : (loanOf(part), part)));
    const size = parts.reduce((sum, part) => sum + part.length, 0);
    return dispatcher === null || size < LARGE ? Buffer.concat(parts) : join(dispatcher, parts, size);
  }
  const data = check.data(given, what);
  const loan = loanOf(data);
  if (loan === undefined || typeof data === 'string') return data;
  const copy = dispatcher === null || data.byteOffset > 0 ? Buffer.from(data) : null;
  const [native, keeper] = addon.endLoan(loan.native, data.buffer, data.length, ended);
  const filled = new Filled(native);
  loans.set(/** @type {any} */ (new Detached(data.buffer, keeper)), null);
  release(loan);
  if (copy) release(filled);
  return copy ?? filled;
}

module.exports = { Filled, LARGE, join, lend, toPayload };
