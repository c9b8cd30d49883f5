'use strict';
// Finishes the payloads of the native half, which passes whichever of the two forms is cheaper.

const { Buffer } = require('node:buffer');

/** @import { Payload } from './internal' */

/**
 * @param {Payload} raw
 * @returns {string}
 */
function asText(raw) {
  return typeof raw === 'string' ? raw : raw.toString();
}

/**
 * @param {Payload} raw a string has one character for each byte
 * @returns {Buffer}
 */
function asBytes(raw) {
  return typeof raw === 'string' ? Buffer.from(raw, 'latin1') : raw;
}

module.exports = { asBytes, asText };
