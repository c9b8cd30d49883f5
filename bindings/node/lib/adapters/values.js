'use strict';
// Text for the values that JSON cannot hold, such as a `Date`, a `Set`, `NaN` or a `Buffer`.
//
// It is `~` and then JSON, in which every array starts with the name of what it stands for: `["Date",0]`, or
// `["Array",1,2]`. So no value of a user's can be mistaken for another, and no JSON for this.

const { Buffer } = require('node:buffer');
const { types } = require('node:util');
const { Place, isPlain, isRecord } = require('../api/json');

const MARK = '~';

/**
 * A class whose instances are carried: how to know one, the values that it is made of, and how to make it of those.
 * @typedef {[is: (value: any) => boolean, parts: (value: any) => unknown[], make: (parts: any[]) => unknown]} Kind
 */

/** @param {ArrayBufferView} view */
const toBase64 = (view) => [Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString('base64')];
/** @param {string[]} parts */
const toArrayBuffer = ([text]) => new Uint8Array(Buffer.from(String(text), 'base64')).buffer;

/** @type {Map<string, Kind>} */
const KINDS = new Map([
  ['Array', [Array.isArray, (array) => array, (items) => items]],
  ['Set', [types.isSet, (set) => [...set], (items) => new Set(items)]],
  ['Map', [types.isMap, (map) => [...map], (entries) => new Map(entries)]],
  ['Date', [types.isDate, (date) => [date.getTime()], ([time]) => new Date(time)]],
  ['RegExp', [types.isRegExp, ({ source, flags }) => [source, flags], ([source, flags]) => new RegExp(source, flags)]],
  ['URL', [(url) => url instanceof URL, ({ href }) => [href], ([href]) => new URL(href)]],
  ['Buffer', [Buffer.isBuffer, toBase64, ([text]) => Buffer.from(String(text), 'base64')]],
  ['ArrayBuffer', [types.isArrayBuffer, (buffer) => toBase64(new Uint8Array(buffer)), toArrayBuffer]],
]);

/** @type {(new (buffer: ArrayBuffer) => ArrayBufferView)[]} */
const VIEWS = [Int8Array, Int16Array, Int32Array, BigInt64Array, Float32Array, Float64Array, DataView];
for (const View of VIEWS.concat(Uint8Array, Uint8ClampedArray, Uint16Array, Uint32Array, BigUint64Array)) {
  KINDS.set(View.name, [ArrayBuffer.isView, toBase64, (parts) => new View(toArrayBuffer(parts))]);
}

for (const Class of [Error, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError]) {
  KINDS.set(Class.name, [
    types.isNativeError,
    (error) => [error.message, 'cause' in error ? { cause: error.cause } : {}, error.stack, { ...error }],
    ([message, options, stack, fields]) => {
      const error = Object.assign(new Class(message, options), { stack });
      return Object.defineProperties(error, Object.getOwnPropertyDescriptors(fields));
    },
  ]);
}

/** @type {Map<string, (text: string) => unknown>} */
const PRIMITIVES = new Map(Object.entries({ undefined: () => undefined, number: Number, bigint: BigInt }));

/**
 * @callback Convert gives what to send in the place of a value that cannot be carried
 * @param {any} value
 * @returns {unknown}
 */

/**
 * @param {any} value
 * @param {Place} place
 * @param {string} what
 * @param {Convert} [convert]
 * @returns {unknown}
 */
function tag(value, place, what, convert) {
  if (value === undefined) return ['undefined'];
  if (value === null || (typeof value !== 'object' && isPlain(value))) return value;
  if (typeof value === 'number' || typeof value === 'bigint') return [typeof value, value === 0 ? '-0' : String(value)];
  /** @type {(item: unknown, key: string | number) => unknown} */
  const tagItem = (item, key) => {
    place.keys.push(key);
    const tagged = tag(item, place, what, convert);
    place.keys.pop();
    return tagged;
  };
  const refusal = () => Object.assign(place, { value }).refusal(what, 'which cannot be sent to another worker');
  if (place.holders.has(value)) throw refusal();
  const name = Array.isArray(value) ? 'Array' : value.constructor?.name;
  const kind = KINDS.get(name);
  let tagged;
  place.holders.add(value);
  if (kind?.[0](value)) tagged = [name, ...Array.from(kind[1](value), tagItem)];
  else if (typeof value === 'object' && isRecord(value) && typeof value.toJSON !== 'function') {
    tagged = Object.fromEntries(Object.entries(value).map(([key, item]) => [key, tagItem(item, key)]));
  } else if (convert) tagged = tag(convert(value), place, what, convert);
  place.holders.delete(value);
  if (tagged === undefined) throw refusal();
  return tagged;
}

/**
 * @param {any} tagged
 * @returns {any}
 */
function untag(tagged) {
  if (typeof tagged !== 'object' || tagged === null) return tagged;
  if (!Array.isArray(tagged)) return Object.fromEntries(Object.entries(tagged).map(([key, item]) => [key, untag(item)]));
  const [name, ...parts] = tagged;
  const [makePrimitive, kind] = [PRIMITIVES.get(name), KINDS.get(name)];
  if (makePrimitive) return makePrimitive(parts[0]);
  if (kind) return kind[2](parts.map(untag));
  throw new TypeError('it has a value of an unknown kind');
}

/**
 * Throws for a cycle. Without `convert` it also throws for a function, a symbol or an instance of any other class.
 * @param {unknown} value
 * @param {string} what names it in the error
 * @param {Convert} [convert]
 */
function pack(value, what, convert) {
  return MARK + JSON.stringify(tag(value, new Place(), what, convert));
}

/**
 * @param {string} text from `pack`, or JSON
 * @param {(text: string) => any} parse reads the latter
 */
function unpack(text, parse = JSON.parse) {
  return text.startsWith(MARK) ? untag(JSON.parse(text.slice(MARK.length))) : parse(text);
}

module.exports = { pack, unpack };
