'use strict';
// Publishing, and running listeners: one thread's state for a broker, shared by all its handles to it.
//
// Invariant: listeners run only while `busy`. A publish made then goes to the core's queue, and that
// queue is emptied before `busy` ends, whether the core or a cached route began the fan-out.

const { Buffer } = require('node:buffer');
const { setImmediate } = require('node:timers');
const { addon } = require('./addon');
const check = require('./check');
const { PendingPublishes } = require('./link');
const loop = require('./loop');
const { CHANNEL, canonical } = require('./names');
const { asBytes, asText } = require('./payload');
const { RouteCache } = require('./routes');
const { living, own, release } = require('./lifetime');

/** @import { Data } from './index' */
/** @import { CodedError, Deliver, Handle, Listener, NativeHandle, Payload } from './internal' */
/** @import { Route, Subscription } from './routes' */

// The flags of `addon.publish`.
const HAS_CHANNEL = 1;
const HAS_TEXT = 2;
const NESTED = 8;

/** A payload of this length is within the limit, whatever its characters. */
const SURELY_ALLOWED = 128 << 20;
/** The core's counts are brought up to date before ours outgrow a small integer. */
const MOST_UNCOUNTED = 1 << 28;

/**
 * The dispatchers of brokers that this thread could be given another handle to.
 * @type {Map<string, WeakRef<Dispatcher>>}
 */
const exposed = new Map();
const collected = new FinalizationRegistry((/** @type {string} */ brokerId) => {
  if (!exposed.get(brokerId)?.deref()) exposed.delete(brokerId);
});

class Dispatcher {
  /**
   * Null once other threads, native code or the network can reach the broker.
   * @type {RouteCache | null}
   */
  cache = new RouteCache();
  /**
   * Those that are open. One that is dropped is kept only by its clients and servers.
   * @type {Set<WeakRef<Handle>>}
   */
  handles = new Set();

  #busy = false;
  #hasNested = false;
  #published = 0;
  #matched = 0;
  /**
   * The subscriptions that have ended during a fan-out along a cached route, by `subscriptionKey`.
   * @type {Set<string> | null}
   */
  #ended = null;
  #onCachedRoute = false;

  /** @type {(Listener | undefined)[]} */
  #listeners = [];
  /** @type {number[]} */
  #freeIndexes = [];

  // The message that the core is delivering.
  #channel = '';
  /** @type {Payload} */
  #text = '';
  /** @type {Payload} */
  #bytes = '';

  #id = loop.newId();
  #hasOverflowed = false;
  #sources = 0;
  #brokerId;
  /** Null unless the broker is on a server. */
  pendingPublishes;
  native;

  /** @param {NativeHandle} handle */
  constructor(handle) {
    this.#brokerId = addon.brokerId(handle);
    this.native = own(this, addon.newDispatcher(handle, loop.native, this.#id));
    this.pendingPublishes = addon.isLinked(handle) ? new PendingPublishes(this.handles) : null;
  }

  /** @param {NativeHandle} handle */
  static of(handle) {
    return exposed.get(addon.brokerId(handle))?.deref() ?? new Dispatcher(handle);
  }

  /** Whether a message could come from outside this thread's JavaScript. */
  get hasSources() {
    return this.#sources > 0;
  }

  /** From now on, others may publish and subscribe unseen. */
  addSource() {
    if (this.cache !== null) {
      this.count();
      this.cache = null;
      exposed.set(this.#brokerId, new WeakRef(this));
      collected.register(this, this.#brokerId);
      this.#listenForWakes();
    }
    if (++this.#sources === 1) this.#updateHolds();
  }

  /** A server has stopped. Nobody can tell when the other sources have. */
  removeSource() {
    // What it accepted is still owed to the listeners, and can take many turns of the loop.
    const isOwed = this.#sources === 1 && this.#listeners.some((listener) => listener?.isOwed);
    if (isOwed) setImmediate(() => this.removeSource());
    else if (--this.#sources === 0) this.#updateHolds();
  }

  #updateHolds() {
    for (const handle of living(this.handles)) for (const child of living(handle.children)) child.updateHold?.();
  }

  /** @param {Handle} handle has closed its clients */
  leave(handle) {
    this.count();
    this.handles.delete(handle.entry);
    if (this.handles.size > 0) return;
    this.cache?.forgetAll();
    exposed.delete(this.#brokerId);
    // What closing listeners have queued may be owed to other threads.
    if (!this.#busy) release(this);
  }

  /** Tells the core of the publishes that it did not see. */
  count() {
    if (this.#published > 0) addon.count(this.native, this.#published, this.#matched);
    this.#published = this.#matched = 0;
  }

  /** The index that `addListener` will fill. */
  get nextIndex() {
    return this.#freeIndexes.at(-1) ?? this.#listeners.length;
  }

  /** @param {Listener} listener */
  addListener(listener) {
    this.#freeIndexes.pop();
    this.#listeners[listener.index] = listener;
    this.#listenForWakes();
  }

  /** @param {Listener} listener */
  removeListener(listener) {
    this.#listeners[listener.index] = undefined;
    if (this.#freeIndexes.push(listener.index) === this.#listeners.length) {
      this.#listeners = [];
      this.#freeIndexes = [];
      loop.callbacks.delete(this.#id);
    }
    if (this.#onCachedRoute) this.#ended ??= new Set();
  }

  /**
   * @param {Listener} listener
   * @param {number} kind
   * @param {string} [name] every one of the kind, if there is none
   */
  subscriptionEnded(listener, kind, name) {
    if (this.#onCachedRoute) (this.#ended ??= new Set()).add(subscriptionKey(listener, kind, name));
  }

  /**
   * @param {unknown} channel
   * @param {unknown} data
   * @returns {number}
   */
  publish(channel, data) {
    if (this.cache !== null && !this.#busy && typeof channel === 'string' && typeof data === 'string') {
      const route = this.cache.routes[channel];
      if (route !== undefined && route.subscriptions !== null && !route.wantsBytes && data.length <= SURELY_ALLOWED) {
        return this.#deliverAlong(route.subscriptions, channel, data, '');
      }
    }
    const count = this.#publishAnything(canonical(channel, CHANNEL), check.data(data, 'data'));
    this.pendingPublishes?.published();
    return count;
  }

  /**
   * @param {string} channel
   * @param {Data} data
   */
  #publishAnything(channel, data) {
    if (this.#busy) {
      this.#hasNested = true;
      return addon.publish(this.native, this.#deliver, channel, data, NESTED);
    }
    const route = this.cache !== null && data.length <= SURELY_ALLOWED ? this.#route(this.cache, channel) : null;
    if (route === null || route.subscriptions === null) return this.#publishThroughCore(channel, data);
    // The publisher may reuse its array, so listeners get a copy.
    const bytes = route.wantsBytes || (route.wantsText && typeof data !== 'string') ? Buffer.from(data) : '';
    const text = route.wantsText ? asText(typeof data === 'string' ? data : bytes) : '';
    return this.#deliverAlong(route.subscriptions, channel, text, bytes);
  }

  /**
   * @param {RouteCache} cache
   * @param {string} channel
   * @returns {Route}
   */
  #route(cache, channel) {
    return cache.routes[channel] ?? cache.learn(channel, addon.resolve(this.native, channel), this.#listeners);
  }

  /**
   * @param {Subscription[]} subscriptions
   * @param {string} channel
   * @param {Payload} text
   * @param {Payload} bytes
   */
  #deliverAlong(subscriptions, channel, text, bytes) {
    const count = subscriptions.length;
    if ((++this.#published | (this.#matched += count)) >= MOST_UNCOUNTED) this.count();
    this.#busy = this.#onCachedRoute = true;
    try {
      for (let at = 0; at < count; at++) {
        const subscription = subscriptions[at];
        if (this.#ended !== null && hasEnded(this.#ended, subscription, channel)) continue;
        const { call, pattern } = subscription;
        const data = subscription.buffer ? bytes : text;
        try {
          const result = call(data, channel, pattern);
          if (result !== undefined) subscription.listener.watch(result, { channel, data, pattern });
        } catch (error) {
          subscription.listener.fail(error, { channel, data, pattern });
        }
      }
    } finally {
      this.#busy = this.#onCachedRoute = false;
      this.#ended = null;
    }
    if (this.#hasNested) this.#runNested();
    return count;
  }

  /**
   * @param {string} channel
   * @param {Data} data
   */
  #publishThroughCore(channel, data) {
    const isText = typeof data === 'string';
    this.#channel = channel;
    if (isText) this.#text = data;
    this.#busy = true;
    try {
      return addon.publish(this.native, this.#deliver, channel, data, isText ? HAS_CHANNEL | HAS_TEXT : HAS_CHANNEL);
    } finally {
      this.#busy = this.#hasNested = false;
      this.#text = this.#bytes = '';
    }
  }

  #runNested() {
    this.#busy = true;
    try {
      addon.runNested(this.native, this.#deliver);
    } finally {
      this.#busy = this.#hasNested = false;
      this.#text = this.#bytes = '';
    }
  }

  /** @type {Deliver} */
  #deliver = (index, newChannel, raw, pattern) => {
    const listener = /** @type {Listener} */ (this.#listeners[index]);
    const channel = (this.#channel = newChannel ?? this.#channel);
    const { call } = listener;
    let data = listener.buffer ? (this.#bytes = raw ?? this.#bytes) : (this.#text = raw ?? this.#text);
    try {
      data = listener.buffer ? (this.#bytes = asBytes(data)) : (this.#text = asText(data));
      const result = call(data, channel, pattern);
      if (result !== undefined) listener.watch(result, { channel, data, pattern });
    } catch (error) {
      listener.fail(error, { channel, data, pattern });
    }
  };

  /** While the loop knows the dispatcher, it is not collected. */
  #listenForWakes() {
    if (this.cache !== null || this.#listeners.length === 0 || loop.callbacks.has(this.#id)) return;
    loop.callbacks.set(this.#id, this.#wake);
    // The core sends one wake-up for each drain, and the last may have found nobody.
    addon.post(loop.native, this.#id);
  }

  #wake = loop.oncePerTurn(() => {
    if (this.handles.size === 0) return;
    let more = true;
    this.#busy = true;
    try {
      more = addon.drain(this.native, this.#deliver, this.#reportLoss);
    } finally {
      this.#busy = false;
      this.#text = this.#bytes = '';
      if (more) addon.post(loop.native, this.#id);
    }
    if (this.#hasNested) this.#runNested();
    if (this.#hasOverflowed && !more) {
      this.#hasOverflowed = false;
      for (const listener of this.#listeners) listener?.noticeOverflow();
    }
  });

  /**
   * @param {CodedError} error
   * @param {boolean} again
   */
  #reportLoss = (error, again) => {
    this.#hasOverflowed ||= error.code === 'ERR_PUBSUB_OVERFLOW';
    const hooked = living(this.handles).filter((handle) => handle.onError);
    for (const handle of hooked) handle.fail(error, undefined);
    if (hooked.length === 0 && !again) process.emitWarning(error);
  };
}

/**
 * @param {Listener} listener
 * @param {number} kind
 * @param {string} [name]
 */
function subscriptionKey(listener, kind, name) {
  return name === undefined ? `${listener.index} ${kind}` : `${listener.index} ${kind} ${name}`;
}

/**
 * @param {Set<string>} ended
 * @param {Subscription} subscription
 * @param {string} channel
 */
function hasEnded(ended, { listener, kind, pattern }, channel) {
  if (listener.closed) return true;
  if (ended.size === 0) return false;
  return ended.has(subscriptionKey(listener, kind)) || ended.has(subscriptionKey(listener, kind, pattern ?? channel));
}

module.exports = { Dispatcher };
