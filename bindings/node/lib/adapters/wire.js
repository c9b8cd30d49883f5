'use strict';
// The messages between Socket.IO servers, as text.
//
// A payload starts with its sender's id. A message is an array: the adapter's method that it calls, that method's
// argument, the rooms, exceptions and flags that select the sockets, and a question's id. It is JSON, or what
// `values.js` makes of it if JSON would change a value. For speed, the usual packet goes as its data alone, and the last
// three are left out if all are empty.

const { isDeepStrictEqual, types } = require('node:util');
const json = require('../api/json');
const { pack, unpack } = require('./values');

/** @import { BroadcastOptions } from 'socket.io-adapter' */
/** @typedef {{ method: string, data: any, selection: Required<BroadcastOptions>, id: string }} Message */

const UID_LENGTH = 16;
/** Socket.IO's usual type of packet. */
const EVENT = 2;

/** @param {any} packet */
const isPacket = (packet) => Number.isInteger(packet?.type) && Array.isArray(packet.data);

/**
 * The tests of the methods' arguments. A method of a later version has none, and the adapter ignores it.
 * @type {Map<string, (data: any) => boolean>}
 */
const ARGUMENTS = new Map([
  ['broadcast', isPacket],
  ['broadcastWithAck', isPacket],
  ['addSockets', Array.isArray],
  ['delSockets', Array.isArray],
  ['serverSideEmit', (event) => Array.isArray(event) && ['string', 'number'].includes(typeof event[0])],
]);

/** @param {any} value */
function isObject(value) {
  return typeof value === 'object' && value !== null;
}

/** @param {object} value is spared a call out of JavaScript if it is an array or a literal */
function isBinary(value) {
  return ArrayBuffer.isView(value) || (!Array.isArray(value) && value.constructor !== Object && types.isAnyArrayBuffer(value));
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
 * What the usual parsers write for a value that `pack` cannot carry.
 * @type {import('./values').Convert}
 */
function simplified(value) {
  if (!isObject(value)) return undefined;
  if (ArrayBuffer.isView(value)) return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
  if (types.isAnyArrayBuffer(value)) return new Uint8Array(value);
  const written = shown(value);
  return written === value ? Object.fromEntries(Object.entries(value).filter(([key]) => key !== 'toJSON')) : written;
}

/**
 * Throws unless another server's clients will get what this one's do.
 * @param {any} namespace
 * @param {any[]} message
 */
function encodeBroadcast({ name: nsp, server }, message) {
  const [packet, isCustom] = [message[1], Boolean(server.opts.parser)];
  // The default parser writes JSON itself. Another may tell an `undefined` property from none.
  if (isCustom ? json.isPlain(packet.data, true) : !hasBinary(packet.data)) {
    if (packet.type === EVENT && packet.id === undefined) message[1] = packet.data;
    return JSON.stringify(message);
  }
  let isChanged = false;
  const text = pack(message, 'the broadcast', (value) => ((isChanged = true), simplified(value)));
  // What the parser refuses must fail here, and not on every other server.
  const forClients = server.encoder.encode({ ...packet, nsp });
  if (!isCustom || !isChanged) return text;
  if (isDeepStrictEqual(forClients, server.encoder.encode({ ...unpack(text)[1], nsp }))) return text;
  // The parser carries more of some value than is left of it, so this throws and names the first.
  return pack(packet.data, 'the broadcast');
}

/**
 * The text of a value that must arrive as it is. It throws for one that cannot.
 * @param {unknown} value
 * @param {string} what names it in the error
 */
function encodeValue(value, what = 'the answer') {
  return json.isPlain(value) ? JSON.stringify(value) : pack(value, what);
}

/**
 * A socket's data must arrive as it is. The rest, such as a handshake with a session, need not.
 * @param {any[]} sockets
 */
function encodeSockets(sockets) {
  const details = sockets.map(({ id, handshake, rooms, data }) => {
    if (!json.isPlain(data)) pack(data, `the data of socket ${id}`);
    const shown = Object.entries(handshake).filter(([key]) => key !== 'sessionStore');
    return { id, handshake: Object.fromEntries(shown), rooms: [...rooms], data };
  });
  return json.isPlain(details) ? JSON.stringify(details) : pack(details, 'the answer', simplified);
}

/**
 * Throws for a value that cannot be carried.
 * @param {any} namespace
 * @param {string} method
 * @param {unknown} data
 * @param {Partial<BroadcastOptions>} [selection]
 */
function encode(namespace, method, data, { rooms = new Set(), except, flags = {} } = {}, id = '') {
  const message = [method, data, [...rooms]];
  if (id || except?.size || Object.keys(flags).length > 0) message.push([...(except ?? [])], flags, id);
  if (ARGUMENTS.get(method) === isPacket) return encodeBroadcast(namespace, message);
  if (json.isPlain(message)) return JSON.stringify(message);
  if (method === 'serverSideEmit') encodeValue(data, 'the event');
  return pack(message, 'the message', simplified);
}

/**
 * Throws unless the text is a message that the adapter can act on.
 * @param {string} text
 * @returns {Message}
 */
function decode(text) {
  const message = unpack(text);
  const [method, given, rooms, except = [], flags = {}, id = ''] = Array.isArray(message) ? message : [];
  const fits = ARGUMENTS.get(method);
  const data = fits === isPacket && Array.isArray(given) ? { type: EVENT, data: given } : given;
  const selects = Array.isArray(rooms) && Array.isArray(except) && isObject(flags);
  if (!selects || typeof id !== 'string' || fits?.(data) === false) throw new TypeError('it is not a message of a Socket.IO server');
  return { method, data, selection: { rooms: new Set(rooms), except: new Set(except), flags }, id };
}

module.exports = { EVENT, UID_LENGTH, decode, encode, encodeSockets, encodeValue };
