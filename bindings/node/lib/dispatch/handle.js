'use strict';
// What a `Broker` owns: one handle to a broker, its error hook, and the clients and servers made through it.

const { performance } = require('node:perf_hooks');
const { addon } = require('../native/addon');
const { coded } = require('../native/check');
const { Dispatcher } = require('./dispatcher');
const { WeakEntry, living, own, release } = require('../native/lifetime');
const { Listener } = require('./listener');
const loop = require('../native/loop');
const { Member } = require('./member');
const { Requester } = require('./requester');
const { wait } = require('./timer');
const { Worker } = require('./worker');

/** @import { BrokerOptions } from '../index' */
/** @import { AnyMessage, Bytes, Child, NativeHandle, Outgoing } from '../native/internal' */

class Handle {
  closed = false;
  /**
   * Its clients and servers.
   * @type {Set<{ deref(): Child | undefined }>}
   */
  children = new Set();
  /** How many publishes its streams have made. */
  streamPublishes = 0;
  /** How many messages its groups' members have begun, and how many requests its services have. */
  begun = { jobs: 0, requests: 0 };
  /** @type {Requester | undefined} */
  #requester;
  /** How many promises that its listeners returned have yet to settle. */
  #tasks = 0;
  /**
   * Those who wait for all of them.
   * @type {((value: unknown) => void)[]}
   */
  #drains = [];
  /** @type {Promise<void> | undefined} */
  #closing;
  #closeTimeout;
  #entry;
  /** The loop's callback that hears of its mailboxes' losses. */
  lossId = loop.newId();
  #ignoreLosses;

  /**
   * @param {NativeHandle} native
   * @param {BrokerOptions & { closeTimeout?: number | undefined }} options
   */
  constructor(native, { onError, closeTimeout = addon.defaultCloseTimeout }) {
    this.native = own(this, native);
    this.onError = onError;
    this.isOnServer = addon.brokerQueries.members(native) === undefined;
    this.#closeTimeout = closeTimeout;
    this.dispatcher = Dispatcher.of(native);
    this.#entry = new WeakEntry(this, this.dispatcher.handles);
    this.dispatcher.handles.add(this.#entry);
    this.#ignoreLosses = loop.setWeakly(this.lossId, this, reportTo);
  }

  /**
   * @param {Child} child
   * @returns {() => void} removes it
   */
  add(child) {
    const entry = { deref: () => child };
    this.children.add(entry);
    return () => void this.children.delete(entry);
  }

  /**
   * Like `add`, but the child may be collected.
   * @param {Child} child
   */
  addWeakly(child) {
    const entry = new WeakEntry(child, this.children);
    this.children.add(entry);
    return () => entry.remove();
  }

  get requester() {
    this.checkOpen();
    return (this.#requester ??= new Requester(this));
  }

  checkOpen() {
    if (this.closed === true) throw coded(Error, 'ERR_PUBSUB_CLOSED', 'the broker is closed');
  }

  /**
   * Reports a failure of the program's own that no caller can be told of.
   * @param {unknown} error
   * @param {AnyMessage | undefined} message
   */
  fail(error, message) {
    const { onError } = this;
    try {
      if (onError) onError(error, message);
      else loop.throwUncaught(error);
    } catch (hookError) {
      loop.throwUncaught(hookError);
    }
  }

  /**
   * Like `fail`, for what others can cause, which must not end the process.
   * @param {unknown} error
   * @param {AnyMessage} [message]
   */
  report(error, message) {
    if (this.onError) return this.fail(error, message);
    const cause = error instanceof Error ? error.message : String(error);
    if (message) process.emitWarning(`a message on ${JSON.stringify(message.channel)} was skipped: ${cause}`);
    else process.emitWarning(/** @type {Error} */ (error));
  }

  /** @param {Outgoing} outgoing */
  publishAsync(outgoing) {
    const { dispatcher } = this;
    this.checkOpen();
    return dispatcher.roomQueue.publish(outgoing, (...how) => (this.checkOpen(), dispatcher.send(outgoing, ...how)));
  }

  /**
   * @param {Outgoing} outgoing holds no loan, if the broker is on a server
   * @param {number} timeout
   * @returns {number | Promise<number>}
   */
  publishConfirmed(outgoing, timeout) {
    const { pendingPublishes } = this.dispatcher;
    this.checkOpen();
    if (pendingPublishes === null) return this.dispatcher.send(outgoing);
    if (!this.isOnServer) return this.#publishConfirmedOnBus(outgoing, timeout);
    const data = /** @type {Bytes} */ (outgoing.data ?? outgoing.codec?.encode(outgoing.value));
    const answer = loop.request((id) => addon.publishConfirmed(this.native, outgoing.channel, data, timeout, loop.native, id));
    // The message may still be on its way after the timeout.
    pendingPublishes.published();
    return answer;
  }

  /**
   * A publish of this thread's own, which runs its listeners and never blocks, between a count and a flush.
   * @param {Outgoing} outgoing
   * @param {number} timeout
   * @returns {Promise<number>}
   */
  #publishConfirmedOnBus(outgoing, timeout) {
    const send = async () => {
      await this.publishAsync(outgoing);
      await loop.request((id) => addon.whenIdle(this.native, timeout, loop.native, id));
    };
    const counted = loop.request((id) => addon.countReceivers(this.native, outgoing.channel, timeout, loop.native, id));
    const confirmed = Promise.all([counted, send()]);
    return wait(
      { timeout },
      (waiter) => {
        confirmed.then(([count]) => waiter.resolve(count), waiter.reject);
        return () => {};
      },
      (waiter) => waiter.reject(coded(Error, 'ERR_PUBSUB_TIMEOUT', `not every member had it after ${timeout} ms`)),
    );
  }

  /**
   * Has `drain` wait for a promise of the program's own.
   * @param {PromiseLike<unknown>} promise
   * @param {(error: unknown) => void} fail
   */
  follow(promise, fail) {
    Promise.resolve(promise).then(this.#taskEnded, (error) => (fail(error), this.#taskEnded()));
    this.#tasks++;
  }

  #taskEnded = () => {
    if (--this.#tasks === 0 && this.#drains.length > 0) for (const resume of this.#drains.splice(0)) resume(null);
  };

  /**
   * @param {number} timeout
   * @param {(signal: AbortSignal) => Promise<void>} settle
   * @returns {Promise<void>}
   */
  drain(timeout, settle = (signal) => this.#settle(signal, timeout)) {
    const pending = () => this.#workers.reduce((sum, { busy }) => sum + busy, this.#tasks);
    const late = () => `listeners had not finished after ${timeout} ms; promises still pending: ${pending()}`;
    return wait(
      { timeout },
      (waiter) => {
        const stop = new AbortController();
        settle(stop.signal).then(waiter.resolve, waiter.reject);
        return () => stop.abort();
      },
      (waiter) => waiter.reject(coded(Error, 'ERR_PUBSUB_TIMEOUT', late())),
    );
  }

  /**
   * Goes on until a whole round finds nothing to wait for, since each kind of work can cause the others.
   * @param {AbortSignal} signal
   * @param {number} timeout
   * @param {(keyof Handle['begun'])[]} work of its workers that is waited for too
   */
  async #settle(signal, timeout, work = ['jobs', 'requests']) {
    const { dispatcher } = this;
    const { pendingPublishes, roomQueue } = dispatcher;
    for (let isQuiet = false; !isQuiet && !this.closed && !signal.aborted; ) {
      const [published, { streamPublishes }, begun] = [pendingPublishes?.count, this, { ...this.begun }];
      await roomQueue.passed();
      if (pendingPublishes?.isWaiting && !this.closed) {
        await loop.request((id) => addon.whenIdle(this.native, timeout, loop.native, id));
      }
      await dispatcher.caughtUp();
      if (this.#tasks > 0) await new Promise((resume) => this.#drains.push(resume));
      const children = living(this.children).filter((child) => !(child instanceof Worker) || work.includes(child.work));
      await Promise.all(children.map((child) => child.caughtUp?.()));
      const dealtTo = this.isOnServer ? Member.lastAmong(this.#members) : [];
      await Promise.all(dealtTo.map((member) => member.caughtUpWithDealer(timeout, work.includes('jobs'))));
      isQuiet = this.#tasks === 0 && roomQueue.isEmpty && published === pendingPublishes?.count && dispatcher.isIdle;
      isQuiet &&= streamPublishes === this.streamPublishes && work.every((kind) => begun[kind] === this.begun[kind]);
    }
  }

  get #listeners() {
    return living(this.children).filter((child) => child instanceof Listener);
  }

  get #workers() {
    return living(this.children).filter((child) => child instanceof Worker);
  }

  get #members() {
    return living(this.children).filter((child) => child instanceof Member);
  }

  /** The members that nobody can replace, if there are several members, since those may be giving each other work. */
  get #stages() {
    return this.#members.length > 1 ? Member.lastAmong(this.#members) : [];
  }

  /** First gives its listeners what waits for them, for up to `closeTimeout`. */
  deliverAndClose() {
    // The thread may be behind with another handle's messages, which are not this one's to wait for.
    const hasListeners = this.#listeners.length > 0;
    if (hasListeners || this.#members.length > 0) {
      if (this.dispatcher.pendingPublishes?.isWaiting) addon.awaitEchoes(this.native, this.#closeTimeout);
    }
    if (hasListeners) this.dispatcher.catchUpNow(this.#closeTimeout);
    const [deadline, stages] = [performance.now() + this.#closeTimeout, this.#stages];
    while (stages.filter((member) => member.beginAll(deadline)).length > 0);
    for (const worker of this.#workers) {
      worker.leave();
      worker.beginAll(deadline);
    }
    this.#close();
  }

  #close() {
    if (this.closed) return;
    this.closed = true;
    const listeners = [...this.#listeners, ...this.#workers];
    const dropped = () => listeners.reduce((sum, listener) => sum + listener.ask(addon.clientQueries.dropped), 0);
    const before = dropped();
    for (const child of living(this.children)) child.close();
    this.#entry.remove();
    this.#ignoreLosses();
    this.dispatcher.handleClosed();
    release(this);
    this.dispatcher.afterDrain(() => {
      const text = `the broker closed before its listeners had caught up; messages dropped: ${dropped() - before}`;
      if (dropped() > before) this.report(coded(Error, 'ERR_PUBSUB_DROPPED', text));
    });
  }

  closeAsync() {
    return (this.#closing ??= this.#drainAndClose());
  }

  /**
   * Workers stay while the rest of this handle may give them work. Then they leave, since others could keep them busy for ever.
   * @param {AbortSignal} signal
   */
  async #windDown(signal) {
    if (this.#workers.length > 0) await this.#settle(signal, this.#closeTimeout, this.dispatcher.hasSources ? [] : undefined);
    const [members, stages] = [this.#members, this.#stages];
    for (const member of members) if (!stages.includes(member)) member.leave();
    if (members.length > 0) await this.#settle(signal, this.#closeTimeout, ['jobs']);
    for (const worker of this.#workers) worker.leave();
    await this.#settle(signal, this.#closeTimeout);
  }

  async #drainAndClose() {
    // Servers go first, so that listeners hear all that those accepted.
    await Promise.all(living(this.children).map((child) => child.closeAsync?.()));
    await this.drain(this.#closeTimeout, (signal) => this.#windDown(signal)).catch((error) => this.report(error));
    if (this.closed) return;
    // The last handle to a link waits for it as it goes, so another thread is given that one.
    const last = this.dispatcher.pendingPublishes && addon.cloneBroker(this.native);
    this.#close();
    if (last) await loop.request((id) => addon.releaseBrokerThen(last, loop.native, id));
  }
}

/** @type {(handle: Handle, error: unknown) => void} */
const reportTo = (handle, error) => handle.report(error);

module.exports = { Handle };
