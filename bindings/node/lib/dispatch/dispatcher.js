'use strict';
// Publishing, and running listeners: one thread's state for a broker, shared by all its handles to it.
//
// Invariant: listeners run only while `busy`. A publish made then goes to the core's queue, and that
// queue is emptied before `busy` ends, whether the core or a cached route began the fan-out.
//
// The paths of a publish compare their flags with `true` or `false`. V8 does not know that a field holds only those,
// and would test for every other falsy value.

const { Buffer } = require('node:buffer');
const { performance } = require('node:perf_hooks');
const { addon } = require('../native/addon');
const { copyContext } = require('./context');
const { Deliveries } = require('./deliveries');
const { WeakEntry, living, own, release } = require('../native/lifetime');
const { PendingPublishes } = require('./link');
const { Filled, LARGE, join, toPayload } = require('../native/loans');
const loop = require('../native/loop');
const { CHANNEL, canonical } = require('../native/names');
const { asText } = require('../native/payload');
const { adopt } = require('../native/realm');
const { RoomQueue } = require('./room');
const { Ended, RouteCache } = require('./routes');
const turns = require('./turns');

/** @import { Bytes, Call, CodedError, Codec, Decode, Gap, Native, NativeHandle, Outgoing, Report } from '../native/internal' */
/** @import { Handle } from './handle' */
/** @import { Listener } from './listener' */
/** @import { Route, Subscription } from './routes' */

// The flags of `addon.publish`, above which is the number of a nested publish.
const HAS_CHANNEL = 1;
const HAS_TEXT = 2;
const NESTED = 8;
const OWN_ONLY = 16;
const NO_WAIT = 32;
const SAME_CHANNEL = 64;
const IS_READER = 128;
const IS_LOAN = 256;
const FLAG_BITS = 9;
/** Its answer under `OWN_ONLY` when somebody needs the bytes. */
const NOT_OWN = -1;

/** A payload of this length is within the limit, whatever its characters. */
const SURELY_ALLOWED = 128 << 20;
/** The core's counts are brought up to date before ours outgrow a small integer. */
const MOST_UNCOUNTED = 1 << 28;

/**
 * The dispatchers of brokers that this thread could be given another handle to.
 * @type {Map<string, WeakEntry<Dispatcher>>}
 */
const exposed = new Map();

/**
 * Those with listeners that others can feed, which are not to be collected.
 * @type {Set<Dispatcher>}
 */
const listening = new Set();

const UNDECODABLE = Symbol('undecodable');

/**
 * @param {Decode} decode
 * @param {string} payload
 */
function tryDecode(decode, payload) {
  try {
    return decode(payload);
  } catch {
    return UNDECODABLE;
  }
}

class Dispatcher {
  cache = new RouteCache();
  deliveries = new Deliveries();
  /**
   * Those that are open. One that is dropped is kept only by its clients and servers.
   * @type {Set<{ deref(): Handle | undefined }>}
   */
  handles = new Set();
  roomQueue = new RoomQueue();

  /** False once other threads, native code or the network can reach the broker. */
  #isPrivate = true;
  #busy = false;
  #hasNested = false;
  #published = 0;
  #matched = 0;
  /** Beside those two, the publishes that matched one subscription each. */
  #publishedToOne = 0;
  /** @type {Ended | null} */
  #ended = null;
  #onCachedRoute = false;
  /**
   * The channel whose bytes the native half has kept, if that is known.
   * @type {string | null}
   */
  #lastChannel = null;

  #id = loop.newId();
  /**
   * That of the loop's callback. A turn's own is that of whoever asked for the turn.
   * @type {import('node:async_hooks').AsyncResource | undefined}
   */
  #emptyContext;
  /** @type {(() => void)[]} */
  #afterDrain = [];
  #hasOverflowed = false;
  #sources = 0;
  #brokerId;
  #stopWaking;
  /** Null on an embedded broker. */
  pendingPublishes;
  native;

  /** @param {NativeHandle} handle */
  constructor(handle) {
    this.#brokerId = addon.brokerId(handle);
    this.native = own(this, addon.newDispatcher(handle, loop.native, this.#id, this.roomQueue.id));
    this.#stopWaking = loop.setWeakly(this.#id, this, Dispatcher.#woken);
    const isEmbedded = addon.brokerQueries.status(handle) === 'embedded';
    this.pendingPublishes = isEmbedded ? null : new PendingPublishes(this.handles);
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
    if (this.#isPrivate) {
      this.count();
      this.cache.forgetAll();
      this.#isPrivate = false;
      exposed.get(this.#brokerId)?.remove();
      exposed.set(this.#brokerId, new WeakEntry(this, exposed, this.#brokerId));
      if (this.deliveries.listeners.length > 0) listening.add(this);
    }
    if (++this.#sources === 1) this.#updateHolds();
  }

  /** A server has stopped. Nobody can tell when the other sources have. */
  async removeSource() {
    // What it accepted is still owed to the listeners, and can take many turns of the loop.
    await this.caughtUp();
    if (--this.#sources === 0) this.#updateHolds();
  }

  /** Whether nothing waits for the listeners. */
  get isIdle() {
    return this.handles.size === 0 || addon.hasRun(this.native, addon.position(this.native));
  }

  /** Resolves once the listeners have had what waits for them now. */
  async caughtUp() {
    const position = this.handles.size > 0 ? addon.position(this.native) : 0;
    while (this.handles.size > 0 && !addon.hasRun(this.native, position)) await this.roomQueue.sleep();
  }

  /**
   * Gives the listeners what waits for them now, for up to `timeout`. Inside a listener it cannot.
   * @param {number} timeout
   */
  catchUpNow(timeout) {
    const [position, deadline] = [addon.position(this.native), performance.now() + timeout];
    while (!this.#busy && this.handles.size > 0 && performance.now() < deadline && !addon.hasRun(this.native, position)) {
      addon.callWithoutContext(() => this.#drain(Math.min(turns.TURN, deadline - performance.now())));
    }
  }

  /**
   * Runs `work` once no drain is under way. Only then has the core counted all that a closed listener left.
   * @param {() => void} work
   */
  afterDrain(work) {
    if (this.deliveries.isFromBacklog) this.#afterDrain.push(work);
    else work();
  }

  #updateHolds() {
    for (const handle of living(this.handles)) for (const child of living(handle.children)) child.updateHold?.();
  }

  /** A handle has closed its clients, and left `handles`. */
  handleClosed() {
    this.count();
    this.roomQueue.wake();
    if (this.handles.size > 0) return;
    this.#stopWaking();
    this.cache.forgetAll();
    exposed.get(this.#brokerId)?.remove();
    // What closing listeners have queued may be owed to other threads.
    if (!this.#busy) release(this);
  }

  /** Tells the core of the publishes that it did not see. */
  count() {
    const published = this.#published + this.#publishedToOne;
    if (published > 0) addon.count(this.native, published, this.#matched + this.#publishedToOne);
    this.#published = this.#matched = this.#publishedToOne = 0;
  }

  /** @param {Listener} listener */
  addListener(listener) {
    this.deliveries.add(listener);
    if (!this.#isPrivate) listening.add(this);
  }

  /** @param {Listener} listener */
  removeListener(listener) {
    this.deliveries.remove(listener);
    if (this.deliveries.listeners.length === 0) listening.delete(this);
    if (this.#onCachedRoute) this.#ended ??= new Ended();
  }

  /**
   * @param {Listener} listener
   * @param {number} kind
   * @param {string} [name] every one of the kind, if there is none
   */
  subscriptionEnded(listener, kind, name) {
    this.deliveries.isInterrupted = true;
    if (this.#onCachedRoute) (this.#ended ??= new Ended()).add(listener, kind, name);
  }

  /**
   * @param {unknown} channel
   * @param {unknown} data
   * @returns {number}
   */
  publish(channel, data) {
    if (this.#isPrivate === true && this.#busy === false && typeof channel === 'string' && typeof data === 'string') {
      const route = this.cache.routes[channel];
      if (route !== undefined && data.length <= SURELY_ALLOWED) {
        if (route.loneCall !== null) return this.#deliverToOne(route.loneCall, route, channel, data);
        if (route.subscriptions !== null && route.wantsBytes === false) {
          return this.#deliverAlong(route.subscriptions, channel, data, '');
        }
      }
    }
    const name = typeof channel === 'string' && channel === this.#lastChannel ? channel : canonical(channel, CHANNEL);
    return this.#publishPayload(name, typeof data === 'string' ? data : toPayload(data, this.native));
  }

  /**
   * Publishes a topic's payload. If only the listeners of one topic receive it, it need not leave JavaScript.
   * @param {string} channel
   * @param {Bytes} data
   * @returns {number}
   */
  publishEncoded(channel, data) {
    if (this.#isPrivate === true && this.#busy === false && typeof data === 'string' && data.length <= SURELY_ALLOWED) {
      const route = this.#route(channel);
      const { decode, topicSubscriptions } = route;
      if (decode !== null && topicSubscriptions !== null && route.wantsBytes === false) {
        const value = tryDecode(decode, data);
        // The core's way reports a failure, and knows of subscriptions that `decode` has changed.
        if (value !== UNDECODABLE && this.cache.routes[channel] === route) {
          return this.#deliverAlong(topicSubscriptions, channel, value, value, data);
        }
      }
    }
    return this.#publishPayload(channel, data);
  }

  /**
   * Publishes a topic's value with no payload, if only that topic's listeners receive it. Otherwise it returns -1.
   * @param {string} channel
   * @param {unknown} value
   * @param {(value: unknown) => unknown} copy gives what `decode` would, or `undefined`
   * @param {Decode} decode
   */
  publishCopy(channel, value, copy, decode) {
    const route = this.#isPrivate === true && this.#busy === false ? this.cache.routes[channel] : undefined;
    if (route?.decode !== decode || route.topicSubscriptions === null) return -1;
    const copied = copy(value);
    // A getter may have changed the subscriptions.
    if (copied === undefined || this.cache.routes[channel] !== route) return -1;
    return this.#deliverAlong(route.topicSubscriptions, channel, copied, copied);
  }

  /**
   * Publishes the value of a topic by reference.
   * @param {string} channel
   * @param {unknown} value
   * @param {Codec} codec
   * @returns {number}
   */
  publishValue(channel, value, codec) {
    const route = this.cache.routes[channel];
    if (this.#busy === false && route?.decode === codec.decode && route.topicSubscriptions !== null) {
      return this.#deliverAlong(route.topicSubscriptions, channel, value, value);
    }
    return this.send({ channel, data: undefined, value, codec });
  }

  /**
   * @param {Outgoing} outgoing keeps its value's encoding, for another attempt
   * @param {number} [ms] how long a caller that cannot wait has been trying. The answer is then an `Attempt`'s.
   * @param {boolean} [isReader] whether that caller may use the reserve
   * @returns {number}
   */
  send(outgoing, ms, isReader) {
    const flags = isReader ? IS_READER : 0;
    const { channel, value, codec } = outgoing;
    if (codec === null) return this.#publishPayload(channel, /** @type {Bytes | Filled} */ (outgoing.data), flags, ms);
    const route = this.#route(channel);
    if (route.takesValues(codec.decode)) {
      const subscriptions = route.topicSubscriptions;
      if (subscriptions !== null && !this.#busy) return this.#deliverAlong(subscriptions, channel, value, value);
      // Unless the route is known for sure, the core must see that nobody else gets the empty payload.
      const count = this.#publishThroughCore(channel, '', subscriptions ? flags : flags | OWN_ONLY, codec.decode, value, ms);
      if (count !== NOT_OWN) return count;
    }
    const data = /** @type {Bytes} */ (outgoing.data ??= codec.encode(value));
    return this.#publishThroughCore(channel, data, flags, codec.decode, value, ms);
  }

  /**
   * @param {string} channel
   * @param {Bytes | Filled} data
   * @param {number} [flags]
   * @param {number} [ms]
   */
  #publishPayload(channel, data, flags = 0, ms = undefined) {
    if (typeof data !== 'string' && data instanceof Filled) return this.#publishFilled(channel, data, flags, ms, true);
    const route = this.#isPrivate && !this.#busy && data.length <= SURELY_ALLOWED ? this.#route(channel) : null;
    if (!route?.subscriptions) {
      if (typeof data === 'string' || data.length < LARGE) return this.#publishThroughCore(channel, data, flags, null, null, ms);
      return this.#publishFilled(channel, join(this.native, [data]), flags, ms, false);
    }
    // The publisher may reuse its array, so listeners get a copy.
    const bytes = route.wantsBytes || (route.wantsText && typeof data !== 'string') ? Buffer.from(data) : '';
    const text = route.wantsText ? asText(typeof data === 'string' ? data : bytes) : '';
    return this.#deliverAlong(route.subscriptions, channel, text, bytes);
  }

  /**
   * Lets go of the payload at once, so that its memory can be used again.
   * @param {string} channel
   * @param {Filled} filled
   * @param {number} flags
   * @param {number | undefined} ms
   * @param {boolean} isTriedAgain if there is no room
   */
  #publishFilled(channel, filled, flags, ms, isTriedAgain) {
    let count = 0;
    try {
      return (count = this.#publishThroughCore(channel, filled.native, flags | IS_LOAN, null, null, ms));
    } finally {
      if (count >= 0 || !isTriedAgain) release(filled);
    }
  }

  /** @param {string} channel */
  #route(channel) {
    const { cache, deliveries } = this;
    return (
      cache.routes[channel] ??
      cache.learn(channel, addon.resolve(this.native, channel), deliveries.listeners, this.#isPrivate)
    );
  }

  /**
   * Like `#deliverAlong`, but nobody comes after the listener, so it does not matter what subscriptions it ends.
   * @param {Call} call
   * @param {Route} route
   * @param {string} channel
   * @param {string} data
   */
  #deliverToOne(call, route, channel, data) {
    if (++this.#publishedToOne >= MOST_UNCOUNTED) this.count();
    const pattern = route.lonePattern;
    this.#busy = true;
    try {
      const result = call(data, channel, pattern);
      if (result !== undefined) route.own[0].listener.watch(result, data, channel, pattern);
    } catch (error) {
      route.own[0].listener.fail(error, data, channel, pattern);
    } finally {
      this.#busy = false;
    }
    if (this.#hasNested === true) this.#runNested();
    return 1;
  }

  /**
   * @param {Subscription[]} subscriptions
   * @param {string} channel
   * @param {unknown} text
   * @param {unknown} bytes
   * @param {string} [payload] that those were decoded from
   */
  #deliverAlong(subscriptions, channel, text, bytes, payload) {
    const count = subscriptions.length;
    if ((++this.#published | (this.#matched += count)) >= MOST_UNCOUNTED) this.count();
    this.#busy = this.#onCachedRoute = true;
    try {
      for (let at = 0; at < count; at++) {
        const subscription = subscriptions[at];
        if (this.#ended !== null && this.#ended.has(subscription, channel)) continue;
        const { call, pattern } = subscription;
        const data = subscription.buffer === true ? bytes : text;
        try {
          const result = call(data, channel, pattern);
          if (result !== undefined) subscription.listener.watch(result, data, channel, pattern, payload);
        } catch (error) {
          subscription.listener.fail(error, data, channel, pattern, payload);
        }
      }
    } finally {
      this.#busy = this.#onCachedRoute = false;
      this.#ended = null;
    }
    if (this.#hasNested === true) this.#runNested();
    return count;
  }

  /**
   * @param {string} channel
   * @param {Bytes | Native} data
   * @param {number} flags
   * @param {Decode | null} decode the listeners of topics that have it take `value`
   * @param {unknown} value
   * @param {number} [ms]
   */
  #publishThroughCore(channel, data, flags, decode, value, ms) {
    const { deliveries } = this;
    let answer;
    if (ms !== undefined) flags |= NO_WAIT;
    if (this.#busy) {
      this.#hasNested = true;
      flags |= NESTED | (deliveries.nextNested << FLAG_BITS);
      answer = addon.publish(this.native, deliveries.deliver, channel, data, flags, ms);
      if (answer > 0 && answer & 1) deliveries.addNested(decode, value);
    } else {
      const isText = typeof data === 'string';
      deliveries.begin(channel, isText ? data : '', decode, value);
      flags |= isText ? HAS_CHANNEL | HAS_TEXT : HAS_CHANNEL;
      if (channel === this.#lastChannel) flags |= SAME_CHANNEL;
      else this.#lastChannel = null;
      this.#busy = true;
      try {
        answer = addon.publish(this.native, deliveries.deliver, channel, data, flags, ms);
        this.#lastChannel ??= channel;
      } finally {
        this.#busy = this.#hasNested = false;
        deliveries.end();
      }
    }
    if (answer < 0) return answer;
    this.pendingPublishes?.published();
    return answer >>> 1;
  }

  #runNested() {
    this.#busy = true;
    try {
      addon.runNested(this.native, this.deliveries.deliver);
    } finally {
      this.#busy = this.#hasNested = false;
      this.deliveries.end();
    }
  }

  /** @param {Dispatcher} dispatcher */
  static #woken(dispatcher) {
    dispatcher.#emptyContext = copyContext();
    turns.schedule(dispatcher.#takeTurn);
  }

  #takeTurn = () => {
    if (this.handles.size > 0) this.#emptyContext?.runInAsyncScope(this.#drain, null, turns.timeLeft());
  };

  /** @param {number} ms */
  #drain = (ms) => {
    const { deliveries } = this;
    let more = true;
    this.#busy = deliveries.isFromBacklog = true;
    try {
      more = addon.drain(this.native, deliveries.deliver, deliveries.deliverRun, this.#report, Math.max(ms, 0));
    } finally {
      this.#busy = deliveries.isFromBacklog = false;
      // Unlike an immediate, this does not keep the process alive for listeners that are `unref`ed.
      if (more) addon.wake(this.native);
    }
    if (this.#hasNested) this.#runNested();
    deliveries.end();
    for (const work of this.#afterDrain.splice(0)) work();
    if (!this.#hasOverflowed || more) return;
    this.#hasOverflowed = false;
    // Those that were cut off have had what was left, and no longer hold the event loop.
    for (const listener of deliveries.listeners) if (listener?.ask(addon.clientQueries.overflowed)) listener.setCount(0);
  };

  /** @type {Report} */
  #report = (news, index) => {
    if (index !== undefined) {
      return copyContext().runInAsyncScope(() => this.deliveries.listeners[index]?.tellGap(/** @type {Gap} */ (news)));
    }
    const error = adopt(/** @type {CodedError} */ (news));
    this.#hasOverflowed ||= error.code === 'ERR_PUBSUB_OVERFLOW';
    const hooked = living(this.handles).filter((handle) => handle.onError);
    for (const handle of hooked) copyContext().runInAsyncScope(() => handle.fail(error, undefined));
    if (hooked.length === 0) process.emitWarning(error);
  };
}

module.exports = { Dispatcher };
