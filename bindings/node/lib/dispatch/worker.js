'use strict';
// A client that shares its messages with others: it takes one from its mailbox only when it is free to begin it, and a
// call whose promise is pending keeps it busy. `Member` and `Responder` say what it does with each.
//
// Invariant: while it is free, either the last receive found nothing, so the core will wake the loop, or a turn is
// scheduled.

const { performance } = require('node:perf_hooks');
const { addon } = require('../native/addon');
const { ClientState } = require('./client');
const { copyContext, emptyContext } = require('./context');
const loop = require('../native/loop');
const turns = require('./turns');

/** @import { ClientOptions } from '../index' */
/** @import { Handle } from './handle' */

/**
 * Those that others can feed, which are not to be collected.
 * @type {Set<Worker>}
 */
const listening = new Set();

class Worker extends ClientState {
  /** How many of its promises are pending. */
  busy = 0;
  /** @type {keyof Handle['begun']} */
  work = 'jobs';
  #concurrency;
  #context = emptyContext();
  #stopWaking;
  #isDelivering = false;
  /**
   * Those who wait until it has nothing to do.
   * @type {((value: unknown) => void)[]}
   */
  #drains = [];

  /**
   * @param {Handle} handle
   * @param {ClientOptions} options
   */
  constructor(handle, options) {
    const [id, bounds] = [loop.newId(), { ...options, overflow: options.overflow ?? 'block' }];
    super(handle, addon.newMailbox(handle.native, bounds, loop.native, id, handle.lossId), options.onGap);
    this.#concurrency = options.concurrency ?? 1;
    this.#stopWaking = loop.setWeakly(id, this, Worker.#woken);
  }

  /**
   * Begins the next message, and returns whether there was one.
   * @type {() => boolean}
   */
  beginNext() {
    return false;
  }

  /** @param {Worker} worker */
  static #woken(worker) {
    turns.schedule(worker.#takeTurn);
  }

  #takeTurn = () => {
    while (this.busy < this.#concurrency && !this.closed) {
      if (!this.#deliverOne()) break;
      if (turns.timeLeft() <= 0) return turns.schedule(this.#takeTurn);
    }
    if (this.busy === 0 && this.#drains.length > 0) for (const resume of this.#drains.splice(0)) resume(null);
  };

  #deliverOne() {
    this.#isDelivering = true;
    try {
      const hasBegun = this.#context.runInAsyncScope(copyContext).runInAsyncScope(this.beginNext, this);
      if (hasBegun) this.handle.begun[this.work]++;
      return hasBegun;
    } finally {
      this.#isDelivering = false;
    }
  }

  /**
   * Is busy until a handler's promise has settled.
   * @param {PromiseLike<unknown>} promise
   * @param {((value: any) => void) | null} succeed
   * @param {(error: unknown) => void} fail
   */
  follow(promise, succeed, fail) {
    this.busy++;
    Promise.resolve(promise).then(succeed, fail).then(this.#resume);
  }

  #resume = () => {
    if (--this.busy === 0 && this.closed) this.afterWork();
    if (turns.timeLeft() > 0) this.#takeTurn();
    else turns.schedule(this.#takeTurn);
  };

  /** Resolves once nothing waits for it, and its promises have settled. */
  async caughtUp() {
    const idle = new Promise((resume) => this.#drains.push(resume));
    turns.schedule(this.#takeTurn);
    await idle;
  }

  /** Takes no new messages, and hands back those that another can do. It goes on with the rest. */
  leave() {
    if (this.closed) return;
    addon.closeClient(this.native);
    turns.schedule(this.#takeTurn);
  }

  /**
   * Begins all that waits at once, unless its own handler is running. Returns whether it began any.
   * @param {number} deadline
   */
  beginAll(deadline) {
    let count = 0;
    while (!this.#isDelivering && !this.closed && performance.now() < deadline && this.#deliverOne()) count++;
    return count > 0;
  }

  /** @override */
  updateHold() {
    super.updateHold();
    if (this.handle.dispatcher.hasSources && !this.closed) listening.add(this);
    else listening.delete(this);
  }

  /** @override */
  afterClose() {
    this.#stopWaking();
    this.release();
    // Its handle no longer has it, but a drain must wait for its promises, and for that of a handler which is running.
    if (this.busy > 0 || this.#isDelivering || this.#drains.length > 0) this.handle.follow(this.caughtUp(), () => {});
  }

  /** Hears that it has closed, and that its last promise has settled. */
  afterWork() {}
}

module.exports = { Worker };
