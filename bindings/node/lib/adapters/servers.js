'use strict';
// The other servers of a Socket.IO namespace: who they are, and what they answer.
//
// Each server is present in the namespace's room, and serves a channel of its own. A question travels as any other
// message, so that it keeps its place among joins and broadcasts. Requests then fetch the answers to it, from the servers
// that were present before it was sent. Those have had it, since a server joins only once it hears the messages.

const { setMaxListeners } = require('node:events');
const { performance } = require('node:perf_hooks');
const { setTimeout: sleep } = require('node:timers/promises');
const { coded } = require('../native/check');
const { BETWEEN } = require('./outbox');
const { unpack } = require('./values');

/** @import { Broker, Joined, Presence, PresenceEntry, PresenceEvent } from '../index' */
/** @import { Handle } from '../dispatch/handle' */
/** @typedef {{ recovers: boolean, pid: number }} Card what a server tells of itself. Its key is its channel. */
/** @typedef {{ texts: string[], isComplete: boolean, failure?: unknown, timer: NodeJS.Timeout, wake?: (value?: unknown) => void }} Answers */

/** A reply starts with one of these. Answers follow. */
const [MORE, LAST] = '+.';
/** For how many milliseconds answers outlast their question's timeout, which is the asking server's to tell. */
const GRACE = 1000;

class Servers {
  /** @type {Map<string, PresenceEntry<Card>>} by id */
  #present = new Map();
  /** @type {Map<string, { asks: number, silence: AbortController }>} those that are being tested, by channel */
  #tested = new Map();
  /** @type {Map<string, Answers>} this server's, by the id of the question, until they are fetched */
  #answers = new Map();
  /** @type {Promise<PresenceEntry<Card>[]> | undefined} the room's list, until it may have changed */
  listed;
  /** @type {Promise<string[]> | undefined} */
  #others;
  /** @type {Promise<void> | undefined} */
  #entering;
  /** @type {Joined<Card> | undefined} */
  #entry;
  #closed = new AbortController();
  #hasToldOfMismatch = false;
  #broker;
  #handle;
  #settings;
  #room;

  /**
   * @param {Broker} broker
   * @param {Handle} handle
   * @param {{ room: string, channel: string, recovers: boolean, heartbeatInterval: number, heartbeatTimeout: number }} settings
   * @param {() => Promise<unknown>} listening resolves once this server hears the others' messages
   */
  constructor(broker, handle, settings, listening) {
    const { signal } = this.#closed;
    setMaxListeners(0, signal);
    this.#broker = broker;
    this.#handle = handle;
    this.#settings = settings;
    this.#room = /** @type {Presence<Card>} */ (broker.presence(settings.room));
    const service = broker.serve(settings.channel, (request) => request && this.#reply(request), { concurrency: Infinity, signal });
    const watch = this.#room.watch(this.#onChange, { signal });
    const join = () => void (service.closed || (this.#entry = this.#room.join(settings.channel, { recovers: settings.recovers, pid: process.pid })));
    const report = (/** @type {unknown} */ error) => void (service.closed || handle.report(error));
    // Elsewhere a subscription holds at once, and so does an entry.
    if (handle.isOnServer) {
      const entered = Promise.all([listening(), service.flush()]).catch(report).then(join).then(() => watch.flush());
      this.#entering = entered.catch(report).then(() => (this.#entering = undefined));
    } else join();
  }

  close() {
    this.#closed.abort();
    this.#entry?.leave();
    for (const id of this.#answers.keys()) this.#forget(id);
  }

  /** @param {PresenceEvent<Card>} event */
  #onChange = ({ kind, entry }) => {
    this.listed = undefined;
    if (kind === 'leave') return void this.#present.delete(entry.id);
    this.#present.set(entry.id, entry);
    const { room, recovers } = this.#settings;
    if (entry.value.recovers === recovers || this.#hasToldOfMismatch) return;
    this.#hasToldOfMismatch = true;
    const text = `on ${JSON.stringify(room)}, process ${entry.value.pid} ${recovers ? 'lacks' : 'has'} connectionStateRecovery, unlike this one`;
    this.#handle.report(coded(Error, 'ERR_PUBSUB_INVALID', `${text}. Servers without it do not hear those with it: give it to all, or to none`));
  };

  /** The channels of those that are asked. Calls with no wait between them get the same list. */
  others() {
    if (!this.#others) queueMicrotask(() => (this.#others = undefined));
    return (this.#others ??= this.list());
  }

  async list() {
    if (this.#entering && this.#broker.status === 'connected') await this.#entering;
    const [{ channel, recovers }, isClosed] = [this.#settings, this.#closed.signal.aborted];
    // Only a watch that is under way tells of changes.
    if (isClosed || this.#present.size === 0) this.listed = undefined;
    // A watch can be behind, but on Redis it saves a round trip, and lasts through an outage.
    const isWatched = this.#handle.isOnServer && !isClosed;
    const fail = () => {
      this.listed = undefined;
      return [];
    };
    const entries = isWatched ? [...this.#present.values()] : await (this.listed ??= this.#room.list().catch(fail));
    const hearing = entries.filter(({ value }) => value?.recovers || !recovers).map(({ key }) => key);
    return hearing.filter((other) => other !== channel && !this.#tested.get(other)?.silence.signal.aborted);
  }

  /**
   * Sends a question, and gives a promise for each other server. That resolves to the number of its answers once it has
   * given them all or gone, and rejects if it fails or the time runs out.
   * @param {string} id of the question. It starts with the timeout.
   * @param {() => void} send
   * @param {(answer: any) => void} onAnswer
   */
  async ask(id, send, onAnswer) {
    const [deadline, others] = [performance.now() + parseFloat(id), this.others()];
    if (this.#entering || (this.#handle.isOnServer && this.#closed.signal.aborted)) await others;
    send();
    return (await others).map((channel) => this.#fetch(channel, id, deadline, onAnswer));
  }

  /** @type {(channel: string, id: string, deadline: number, onAnswer: (answer: any) => void) => Promise<number>} */
  async #fetch(channel, id, deadline, onAnswer) {
    const [broker, server] = [this.#broker, this.#tested.get(channel) ?? this.#test(channel)];
    const [{ signal }, { reconnects }] = [server.silence, broker.linkTotals()];
    let count = 0;
    server.asks++;
    try {
      for (let reply = MORE; reply[0] === MORE; ) {
        const timeout = Math.max(Math.ceil(deadline - performance.now()), 0);
        reply = await broker.request(channel, id, { timeout, signal });
        for (const text of reply.split(BETWEEN).slice(1)) (count++, onAnswer(unpack(text)));
      }
    } catch (/** @type {any} */ error) {
      const isOutage = () => this.#handle.isOnServer && (broker.status !== 'connected' || broker.linkTotals().reconnects > reconnects);
      const hasGone = error.code === 'ERR_PUBSUB_NO_RESPONDERS' || (error.code === 'ERR_PUBSUB_CONNECTION' && !isOutage());
      if (!hasGone && error !== signal.reason) throw error;
    } finally {
      server.asks--;
    }
    return count;
  }

  /** @param {string} channel of a server that is being asked. If it is silent for too long it is given up, until it answers. */
  #test(channel) {
    const [{ heartbeatInterval, heartbeatTimeout }, { signal }] = [this.#settings, this.#closed];
    const server = { asks: 0, silence: new AbortController() };
    const ping = () => this.#broker.request(channel, '', { timeout: heartbeatTimeout - heartbeatInterval, signal });
    const keepTesting = async () => {
      do {
        await sleep(heartbeatInterval, null, { ref: false, signal }).catch(() => {});
        while (await ping().catch((error) => error.code === 'ERR_PUBSUB_TIMEOUT')) server.silence.abort();
      } while (server.asks > 0 && !server.silence.signal.aborted && !signal.aborted && !this.#handle.closed);
      this.#tested.delete(channel);
    };
    setMaxListeners(0, server.silence.signal);
    this.#tested.set(channel, server);
    keepTesting();
    return server;
  }

  /**
   * Takes one of this server's answers to a question, or with `null` only says whether more will follow.
   * @param {string} id
   * @param {(() => string) | null} encode
   * @param {boolean} isLast
   */
  answer(id, encode, isLast) {
    const answers = this.#answersTo(id);
    try {
      if (encode && !answers.isComplete) answers.texts.push(encode());
    } catch (error) {
      this.#handle.report((answers.failure = error));
    }
    answers.isComplete ||= isLast;
    if (encode || isLast) answers.wake?.();
  }

  /** @type {(id: string) => Answers} The answer and the request can come in either order. */
  #answersTo(id) {
    const startTimer = () => setTimeout(() => this.#forget(id), Math.min(parseFloat(id) + GRACE, 2 ** 31 - 1)).unref();
    const answers = this.#answers.get(id) ?? { texts: [], isComplete: false, timer: startTimer() };
    this.#answers.set(id, answers);
    return answers;
  }

  /** @param {string} id */
  #forget(id) {
    clearTimeout(this.#answers.get(id)?.timer);
    this.#answers.get(id)?.wake?.();
    this.#answers.delete(id);
  }

  /** @param {string} id of the question whose answers are given, as soon as there are any */
  async #reply(id) {
    // The question has usually come too, and reading it now saves a turn of the event loop.
    if (!this.#answers.has(id)) this.#handle.dispatcher.catchUpNow(1);
    const answers = this.#answersTo(id);
    if (answers.texts.length === 0 && !answers.isComplete && !answers.failure) await new Promise((wake) => (answers.wake = wake));
    if (answers.isComplete) this.#forget(id);
    if (answers.failure) throw answers.failure;
    return [answers.isComplete || this.#closed.signal.aborted ? LAST : MORE, ...answers.texts.splice(0)].join(BETWEEN);
  }
}

module.exports = { Servers };
