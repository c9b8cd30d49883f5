'use strict';
// The messages between Socket.IO servers, as text.
//
// The first line is the message in JSON, with the sender's id first and `null` in the place of each binary value.
// Each of those adds two lines: the keys that lead to it, in JSON, and its bytes in base64. So no value of a user's
// can be mistaken for a placeholder.
//
// The usual message, a broadcast with no binary value and no acknowledgement, is an array of its values. Keys and
// nesting would take a third of the time of writing and parsing it.

const { Buffer } = require('node:buffer');
const { isAnyArrayBuffer } = require('node:util').types;
const { MessageType } = require('socket.io-adapter');

/** @import { ClusterMessage, ClusterResponse } from 'socket.io-adapter' */
/** @typedef {ClusterMessage | ClusterResponse} Message */

/** @param {any} value */
function isObject(value) {
  return typeof value === 'object' && value !== null;
}

/** @param {object} value */
function isBinary(value) {
  return ArrayBuffer.isView(value) || (!isPlain(value) && isAnyArrayBuffer(value));
}

/** Spares most values a call out of JavaScript. */
function isPlain(/** @type {object} */ value) {
  return Array.isArray(value) || value.constructor === Object;
}

/** What JSON would write in the place of a value. */
function shown(/** @type {any} */ value) {
  return isObject(value) && typeof value.toJSON === 'function' && !isBinary(value) ? value.toJSON() : value;
}

/**
 * @param {unknown} given
 * @returns {boolean}
 */
function hasBinary(given) {
  const value = shown(given);
  if (!isObject(value)) return false;
  if (Array.isArray(value)) return value.some(hasBinary);
  if (isBinary(value)) return true;
  for (const key in value) if (hasBinary(value[key])) return true;
  return false;
}

/**
 * A copy without the binary values, which are added to `lines`.
 * @param {unknown} given
 * @param {(string | number)[]} path
 * @param {string[]} lines
 * @returns {unknown}
 */
function detach(given, path, lines) {
  const value = shown(given);
  if (!isObject(value)) return value;
  if (isBinary(value)) {
    const isView = ArrayBuffer.isView(value);
    const bytes = isView ? Buffer.from(value.buffer, value.byteOffset, value.byteLength) : Buffer.from(value);
    lines.push(JSON.stringify(path), bytes.toString('base64'));
    return null;
  }
  /** @type {(item: unknown, key: string | number) => unknown} */
  const detachItem = (item, key) => {
    path.push(key);
    const copy = detach(item, path, lines);
    path.pop();
    return copy;
  };
  if (Array.isArray(value)) return value.map(detachItem);
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, detachItem(item, key)]));
}

/**
 * Puts a binary value back. It follows only the message's own keys, so a path cannot reach a prototype.
 * @param {any} message
 * @param {string[]} path
 * @param {Buffer} bytes
 */
function attach(message, path, bytes) {
  let holder;
  let value = message;
  for (const key of path) {
    holder = value;
    value = isObject(holder) && Object.hasOwn(holder, key) ? holder[key] : undefined;
  }
  if (!holder || value !== null) throw new TypeError('a binary value has no place in its message');
  holder[path[path.length - 1]] = bytes;
}

/**
 * Makes a test of whether a message is this sender's, which does not parse it.
 * @param {string} uid
 * @returns {(text: string) => boolean}
 */
function sentBy(uid) {
  const [inArray, inObject] = [`["${uid}"`, `{"uid":"${uid}"`];
  return (text) => text.startsWith(inArray) || text.startsWith(inObject);
}

/**
 * The values of a broadcast, or `null` if it has more than those.
 * @param {string} uid
 * @param {string} nsp
 * @param {any} data
 */
function flatten(uid, nsp, { packet, opts, requestId }) {
  const isUsual = requestId === undefined && Array.isArray(packet.data) && Object.keys(packet).length === 2;
  if (!isUsual || hasBinary(packet.data)) return null;
  return [uid, nsp, packet.type, packet.data, opts.rooms, opts.except, opts.flags];
}

/** @param {any[]} values */
function unflatten([uid, nsp, type, data, rooms, except, flags]) {
  return { uid, nsp, type: MessageType.BROADCAST, data: { packet: { type, data }, opts: { rooms, except, flags } } };
}

/**
 * @param {string} uid
 * @param {Message & { data?: unknown }} message
 */
function encode(uid, { nsp, type, data }) {
  const values = type === MessageType.BROADCAST ? flatten(uid, nsp, data) : null;
  if (values !== null) return JSON.stringify(values);
  const message = { uid, nsp, type, data };
  if (!hasBinary(data)) return JSON.stringify(message);
  /** @type {string[]} */
  const lines = [];
  return [JSON.stringify(detach(message, [], lines)), ...lines].join('\n');
}

/**
 * Throws unless the text is a message that the adapter can act on.
 * @param {string} text
 * @returns {Message}
 */
function decode(text) {
  const lines = text.includes('\n') ? text.split('\n') : [text];
  const parsed = JSON.parse(lines[0]);
  const message = Array.isArray(parsed) ? unflatten(parsed) : parsed;
  for (let at = 1; at < lines.length; at += 2) {
    attach(message, JSON.parse(lines[at]), Buffer.from(lines[at + 1], 'base64'));
  }
  const hasSender = typeof message?.uid === 'string' && typeof message.nsp === 'string';
  if (hasSender && fits(message.type, message.data)) return message;
  throw new TypeError('it is not a message of a Socket.IO server');
}

/**
 * Whether `data` is what a message of this type has. A type of a later version passes, and the adapter ignores it.
 * @param {MessageType} type
 * @param {any} data
 */
function fits(type, data) {
  const selects = Array.isArray(data?.opts?.rooms) && Array.isArray(data.opts.except);
  switch (type) {
    case MessageType.BROADCAST:
      return selects && Number.isInteger(data.packet?.type) && Array.isArray(data.packet.data);
    case MessageType.SOCKETS_JOIN:
    case MessageType.SOCKETS_LEAVE:
      return selects && Array.isArray(data.rooms);
    case MessageType.DISCONNECT_SOCKETS:
    case MessageType.FETCH_SOCKETS:
      return selects;
    case MessageType.FETCH_SOCKETS_RESPONSE:
      return Array.isArray(data?.sockets) && data.sockets.every(isObject);
    case MessageType.SERVER_SIDE_EMIT:
      return Array.isArray(data?.packet) && ['string', 'number'].includes(typeof data.packet[0]);
    case MessageType.BROADCAST_CLIENT_COUNT:
      return Number.isInteger(data?.clientCount);
    case MessageType.SERVER_SIDE_EMIT_RESPONSE:
    case MessageType.BROADCAST_ACK:
      return isObject(data);
    default:
      return Number.isInteger(type);
  }
}

module.exports = { decode, encode, sentBy };
