'use strict';
// The empty async context in which the event loop runs listeners.
//
// A listener can fill it with `enterWith`, and the next message must not see that. A new context for
// each message would double the cost of a delivery, so the one context is emptied again.

const { AsyncLocalStorage, AsyncResource } = require('node:async_hooks');

/** Before Node 24 a store is a property of the resource. Elsewhere, entering a resource restores its stores. */
const STORE = 'kResourceStore';
const STORES_ARE_PROPERTIES = STORE in new AsyncLocalStorage();

/**
 * The properties of `current` that are stores.
 * @type {symbol[]}
 */
let stores = [];
/** @type {any} */
let current = null;

class WatchedResource extends AsyncResource {}

const watcher = new Proxy(AsyncResource.prototype, {
  set(prototype, key, value, resource) {
    if (typeof key === 'symbol' && key.description === STORE) stores.push(key);
    return Reflect.set(prototype, key, value, resource);
  },
});
if (STORES_ARE_PROPERTIES) Object.setPrototypeOf(WatchedResource.prototype, watcher);

/** Captures the context of the event loop's callback that is running, which is empty. */
function capture() {
  return new AsyncResource('libpubsub');
}

/**
 * @param {AsyncResource} empty from `capture`
 * @param {() => void} work
 */
function runInEmpty(empty, work) {
  stores = [];
  current = empty.runInAsyncScope(() => new WatchedResource('libpubsub'));
  current.runInAsyncScope(work);
}

/**
 * Comes before each message, inside `runInEmpty`.
 * @returns {AsyncResource | null} what its listeners must enter, unless they are in it already
 */
function emptyAgain() {
  for (let at = 0; at < stores.length; at++) current[stores[at]] = undefined;
  return STORES_ARE_PROPERTIES ? null : current;
}

module.exports = { capture, emptyAgain, runInEmpty };
