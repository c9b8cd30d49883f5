'use strict';
// What the core answered when asked who receives a channel, remembered so that a publish to this
// thread's own listeners need not leave JavaScript.
//
// Invariant: a cache exists only while every change of the broker's routes is made through this
// thread's clients, which report each one here. The exception, a mailbox that overflows or is
// collected, leaves a route that is remembered as the core's to deliver, which is never wrong.

const { CHANNEL, PATH, PATTERN } = require('./names');

/** @import { Listener } from './internal' */

/** Roughly in bytes. A cache that reaches this starts afresh. */
const MOST_WEIGHT = 8 << 20;
const ROUTE_WEIGHT = 256;
const SUBSCRIPTION_WEIGHT = 64;

/** One of the subscriptions that a channel matches. */
class Subscription {
  /**
   * @param {Listener} listener
   * @param {string | undefined} pattern
   */
  constructor(listener, pattern) {
    this.call = listener.call;
    this.buffer = listener.buffer;
    this.pattern = pattern;
    this.listener = listener;
    this.kind = pattern === undefined ? CHANNEL : listener.hasUsed(PATH) ? PATH : PATTERN;
  }
}

class Route {
  /**
   * @param {string} channel
   * @param {Subscription[] | null} subscriptions null if the core must deliver
   */
  constructor(channel, subscriptions) {
    this.subscriptions = subscriptions;
    this.wantsText = subscriptions?.some((subscription) => !subscription.buffer) ?? false;
    this.wantsBytes = subscriptions?.some((subscription) => subscription.buffer) ?? false;
    this.weight = ROUTE_WEIGHT + 2 * channel.length;
    for (const { pattern } of subscriptions ?? []) this.weight += SUBSCRIPTION_WEIGHT + 2 * (pattern?.length ?? 0);
  }
}

const NO_PROPERTIES = Object.create(null);

/** An object with no prototype of its own would start as a hash table, which is slower for a few channels. */
function newTable() {
  return Object.create(NO_PROPERTIES);
}

class RouteCache {
  /**
   * Not a Map: a property's name is found by address, and does not keep a long string that it was cut from.
   * @type {Record<string, Route | undefined>}
   */
  routes = newTable();
  #weight = 0;

  get isEmpty() {
    return this.#weight === 0;
  }

  /**
   * @param {string} channel
   * @param {(number | string | undefined)[] | undefined} answer indexes and patterns in turn
   * @param {(Listener | undefined)[]} listeners by index
   */
  learn(channel, answer, listeners) {
    /** @type {Subscription[] | null} */
    let subscriptions = answer ? [] : null;
    for (let at = 0; answer && subscriptions && at < answer.length; at += 2) {
      const listener = /** @type {Listener} */ (listeners[/** @type {number} */ (answer[at])]);
      const pattern = /** @type {string | undefined} */ (answer[at + 1]);
      // The answer does not say which kind of pattern matched, and unsubscribing needs to know.
      if (pattern !== undefined && listener.hasUsed(PATTERN) && listener.hasUsed(PATH)) subscriptions = null;
      else subscriptions.push(new Subscription(listener, pattern));
    }
    const route = new Route(channel, subscriptions);
    if (this.#weight + route.weight > MOST_WEIGHT) this.forgetAll();
    this.#weight += route.weight;
    this.routes[channel] = route;
    return route;
  }

  /** @param {string} channel */
  forget(channel) {
    this.#weight -= this.routes[channel]?.weight ?? 0;
    delete this.routes[channel];
  }

  forgetAll() {
    if (!this.isEmpty) this.routes = newTable();
    this.#weight = 0;
  }
}

module.exports = { Route, RouteCache, Subscription };
