'use strict';
// An adapter for Socket.IO. `socket.io.d.ts` documents it.
//
// A namespace has one channel. Where a subscription holds at once, and keeps its order with the others, each room has
// one too, for its broadcasts. Redis does neither. With connection state recovery, a stream takes the place of them all.

const { addon } = require('../native/addon');
const { Buffer } = require('node:buffer');
const { createHash, randomBytes } = require('node:crypto');
const { performance } = require('node:perf_hooks');
const { setTimeout: sleep } = require('node:timers/promises');
const { Adapter } = require('socket.io-adapter');
const { insideOf } = require('../api/broker');
const check = require('../native/check');
const { BETWEEN, Outbox } = require('./outbox');
const { SEPARATOR, checkPrefix } = require('./prefix');
const { Recovery } = require('./recovery');
const { Servers } = require('./servers');
const wire = require('./wire');

/** @import { BroadcastOptions, Room } from 'socket.io-adapter' */
/** @import { Broker } from '../index' */
/** @import { AdapterOptions } from './socket.io' */

/** @param {string} cause */
const unsupported = (cause) => check.coded(Error, 'ERR_PUBSUB_UNSUPPORTED', cause);

const { version } = require('socket.io-adapter/package.json');
if (version.localeCompare('2.5.5', 'en', { numeric: true }) < 0) {
  throw unsupported(`libpubsub/socket.io needs socket.io-adapter 2.5.5 or later, not ${version}: update socket.io`);
}

const OPTIONS = {
  prefix: checkPrefix,
  ...check.fromTable({ heartbeatInterval: 'period', heartbeatTimeout: 'period', keep: 'limit', maxBytes: addon.bounds.maxBytes }),
};
const DEFAULTS = { prefix: 'socket.io', heartbeatInterval: 5000, heartbeatTimeout: 10_000, keep: 100_000, maxBytes: 32 << 20 };
/** A longer namespace is known by its hash. Clients name the dynamic ones, and a channel's length is limited. */
const LONGEST_NAME = 1024;
const LONGEST_TIMER = 2 ** 31;
/** Socket.IO's own, for a question that has none. */
const TIMEOUT = 5000;
/** How long a server may take over a join before it can miss the new room's broadcasts. It is then stalled in any case. */
const JOIN_TIMEOUT = 10_000;
/** For how long joins gather before the other servers are asked whether they have acted on them. */
const JOINS_GATHER = 10;
/** How long a new server waits for the others to hear of it. */
const GREETING_TIMEOUT = 1000;
/** The methods that other servers apply to their sockets as this one does, and do not answer. */
const OPERATIONS = ['addSockets', 'delSockets', 'disconnectSockets'];
/** @type {any} */
const LOCAL = Adapter.prototype;

/** @param {string} text */
const hash = (text) => createHash('sha256').update(text).digest('hex');
/** @type {(name: unknown) => name is string} */
const fits = (name) => typeof name === 'string' && name.length <= LONGEST_NAME && name.isWellFormed();

/**
 * What Socket.IO's callers are told if some server has not answered.
 * @param {Promise<Promise<number>[]>} asked
 */
async function failureOf(asked) {
  const errors = (await Promise.allSettled(await asked)).flatMap((outcome) => (outcome.status === 'rejected' ? outcome.reason : []));
  const error = errors.find(({ code }) => code !== 'ERR_PUBSUB_TIMEOUT');
  if (error?.code === 'ERR_PUBSUB_REMOTE') return check.coded(Error, 'ERR_PUBSUB_REFUSED', `another server could not answer: ${error.message}`);
  return error ?? (errors.length > 0 ? new Error(`timeout reached: missing ${errors.length} responses`) : null);
}

class BrokerAdapter extends Adapter {
  uid = randomBytes(wire.UID_LENGTH / 2).toString('hex');
  #handle;
  #channel;
  #client;
  #outbox;
  /** @type {Recovery | undefined} */
  #recovery;
  #servers;
  #hasRoomChannels;
  /**
   * The servers whose messages may be making others join rooms, each with a deadline. While there are any, a room's
   * channel may lack a subscriber.
   * @type {Map<string, number>}
   */
  #joining = new Map();
  #unsettledJoins = 0;
  /** @type {{ room?: string, channel: string }} The last room's, so that a burst reuses one string. */
  #last = { channel: '' };
  #questions = 0;

  static {
    for (const method of OPERATIONS) {
      /** @type {(this: BrokerAdapter, selection: BroadcastOptions, argument: unknown) => void} */
      const everywhere = function (selection, argument) {
        if (!selection.flags?.local) this.#send(method, wire.encode(this.nsp, method, argument, selection));
        LOCAL[method].call(this, selection, argument);
      };
      Object.assign(this.prototype, { [method]: everywhere });
    }
  }

  /**
   * @param {any} namespace
   * @param {Broker} broker
   * @param {typeof DEFAULTS} options
   */
  constructor(namespace, broker, options) {
    const { handle } = insideOf(broker);
    super(namespace);
    const prefix = options.prefix + SEPARATOR;
    // With the separator, a namespace's name could spell the channel of another's room.
    const name = fits(namespace.name) && !namespace.name.includes(SEPARATOR) ? namespace.name : hash(namespace.name);
    this.#handle = handle;
    this.#channel = prefix + name;
    if (namespace.server.opts.connectionStateRecovery) {
      const settings = { uid: this.uid, name: `${prefix}kept:${name}`, keep: options.keep };
      this.#recovery = new Recovery(this, broker, settings, (data) => this.#read(data, settings.name), (error) => handle.report(error));
    }

    this.#outbox = new Outbox(handle, { uid: this.uid, namespace: namespace.name, maxBytes: options.maxBytes });
    const client = (this.#client = broker.subscribe(this.#channel, this.#read, { maxBytes: options.maxBytes, onGap: () => this.#outbox.endDrops() }));
    this.#hasRoomChannels = !handle.isOnServer && !this.#recovery;
    if (this.#hasRoomChannels) {
      this.on('create-room', (room) => fits(room) && !client.closed && client.subscribe(this.#channelOf(room)));
      this.on('delete-room', (room) => fits(room) && !client.closed && client.unsubscribe(this.#channelOf(room)));
    }

    const room = Buffer.byteLength(this.#channel) <= LONGEST_NAME ? this.#channel : hash(this.#channel);
    const settings = { ...options, room, channel: prefix + this.uid, recovers: Boolean(this.#recovery) };
    this.#servers = new Servers(broker, handle, settings, () => Promise.all([client.flush(), this.#recovery?.ready]));
  }

  /** @param {string} room */
  #channelOf(room) {
    if (room !== this.#last.room) this.#last = { room, channel: this.#channel + SEPARATOR + room };
    return this.#last.channel;
  }

  /**
   * The constructor has done the work, because only the latest releases of Socket.IO call this.
   * @override
   */
  async init() {
    await Promise.all([this.#servers.list(), this.#recovery?.ready]);
    if (!this.#client.closed) await this.#catchUp(GREETING_TIMEOUT);
  }

  /** @override */
  close() {
    this.#outbox.flush();
    this.#client.close();
    this.#servers.close();
    this.#recovery?.close();
  }

  /** @type {(data: string, channel: string) => void} A failure costs only one message. A handler's exception counts as a listener's. */
  #read = (data, channel) => {
    // Several servers may share a broker, so `echo: false` would not do.
    if (data.startsWith(this.uid)) return;
    const sender = data.slice(0, wire.UID_LENGTH);
    for (const text of data.slice(wire.UID_LENGTH).split(BETWEEN)) {
      let message;
      try {
        this.#receive(sender, (message = wire.decode(text)));
      } catch (error) {
        this.#handle[message ? 'fail' : 'report'](error, { channel, data: text, pattern: undefined });
      }
    }
  };

  /** @type {(sender: string, message: wire.Message) => void} */
  #receive(sender, { method, data, selection, id }) {
    // A local broadcast is in the stream only for its server's clients, should they come back elsewhere.
    if (this.#client.closed || selection.flags.local) return;
    const servers = this.#servers;
    if (this.#mayJoin(method)) this.#joining.set(sender, performance.now() + JOIN_TIMEOUT);
    if (method === 'broadcast') {
      super.broadcast(this.#recovery?.withOffset(data, selection) ?? data, selection);
    } else if (OPERATIONS.includes(method)) {
      LOCAL[method].call(this, selection, data);
    } else if (method === 'broadcastWithAck') {
      let due = 0;
      const onCount = (/** @type {number} */ count) => servers.answer(id, null, (due += count) === 0);
      super.broadcastWithAck(data, selection, onCount, (ack) => servers.answer(id, () => wire.encodeValue(ack), --due === 0));
    } else if (method === 'fetchSockets') {
      super.fetchSockets(selection).then((sockets) => servers.answer(id, () => wire.encodeSockets(sockets), true));
    } else if (method === 'serverSideEmit') {
      if (id) data.push((/** @type {unknown} */ value) => servers.answer(id, () => wire.encodeValue(value), true));
      this.nsp._onServerSideEmit(data);
    } else if (method === 'catchUp') {
      // The sender may have just joined, unseen by the watch of presence, so the servers are listed again.
      servers.listed = undefined;
      servers.answer(id, null, true);
    } else if (method === 'joinsSettled') this.#joining.delete(sender);
  }

  /** @type {(method: string, text: string, room?: unknown) => void} With a room, only its servers need the message. */
  #send(method, text, room) {
    if (this.#mayJoin(method) && this.#unsettledJoins++ === 0) this.#settleJoins();
    if (this.#recovery) this.#recovery.send(text);
    else this.#outbox.send(this.#hasRoomChannels && fits(room) && !this.#isJoining() ? this.#channelOf(room) : this.#channel, text);
  }

  /** @type {(method: string, data: unknown, selection: Partial<BroadcastOptions>, onAnswer: (answer: any) => void) => Promise<Promise<number>[]>} */
  #ask(method, data, selection, onAnswer) {
    const id = `${selection.flags?.timeout || TIMEOUT} ${this.uid} ${++this.#questions}`;
    const text = wire.encode(this.nsp, method, data, selection, id);
    return this.#servers.ask(id, () => this.#send(method, text), onAnswer);
  }

  /** @param {number} timeout of the wait until the other servers have acted on all that this one has sent */
  #catchUp(timeout) {
    return failureOf(this.#ask('catchUp', null, { flags: { timeout } }, () => {}));
  }

  /** @param {string} method of a message. A handler of the program's own may join a room too. */
  #mayJoin(method) {
    return this.#hasRoomChannels && (method === 'addSockets' || method === 'serverSideEmit');
  }

  #isJoining() {
    for (const [uid, deadline] of this.#joining) if (deadline < performance.now()) this.#joining.delete(uid);
    return this.#joining.size > 0 || this.#unsettledJoins > 0;
  }

  /** Tells the other servers once they have all acted on this one's joins. */
  async #settleJoins() {
    while (this.#unsettledJoins > 0) {
      await sleep(JOINS_GATHER, null, { ref: false });
      const count = this.#unsettledJoins;
      if (!this.#handle.closed) await this.#catchUp(JOIN_TIMEOUT);
      this.#unsettledJoins -= count;
    }
    if (!this.#handle.closed) this.#send('joinsSettled', wire.encode(this.nsp, 'joinsSettled', null));
  }

  /**
   * It throws for a packet that cannot be encoded, as the default adapter does.
   * @override
   * @param {unknown} packet
   * @param {BroadcastOptions} selection
   */
  broadcast(packet, selection) {
    const room = selection.rooms.size === 1 ? selection.rooms.values().next().value : undefined;
    if (this.#recovery || !selection.flags?.local) this.#send('broadcast', wire.encode(this.nsp, 'broadcast', packet, selection), room);
    super.broadcast(this.#recovery?.withOffset(packet, selection) ?? packet, selection);
  }

  /**
   * @override
   * @param {string} id
   * @param {Set<Room>} rooms
   */
  addAll(id, rooms) {
    super.addAll(id, rooms);
    this.#recovery?.joined(id);
  }

  /**
   * @override
   * @param {string} id
   */
  delAll(id) {
    super.delAll(id);
    this.#recovery?.left(id);
  }

  /**
   * @override
   * @param {{ sid: string }} session
   */
  persistSession({ sid }) {
    this.#recovery?.sessions.suspend(sid);
  }

  /**
   * @override
   * @param {string} pid
   * @param {string} offset
   * @returns {any} a promise of the session, or of `null`
   */
  restoreSession(pid, offset) {
    return this.#recovery?.restore(pid, offset);
  }

  /**
   * Socket.IO waits for as many counts of clients as `serverCount` then says, and has its own timeout. Another server's
   * count follows its acknowledgements, so the broadcast goes on without those of one that dies.
   * @override
   * @param {unknown} packet
   * @param {BroadcastOptions} selection
   * @param {(clientCount: number) => void} onCount
   * @param {(answer: unknown) => void} onAck
   */
  broadcastWithAck(packet, selection, onCount, onAck) {
    const counts = selection.flags?.local
      ? this.#servers.others().then((servers) => servers.map(async () => 0))
      : this.#ask('broadcastWithAck', packet, selection, onAck);
    counts.then((all) => all.forEach((count) => count.then(onCount, () => {})));
    super.broadcastWithAck(packet, selection, onCount, onAck);
  }

  /** @override */
  async serverCount() {
    return 1 + (await this.#servers.others()).length;
  }

  /**
   * @override
   * @param {BroadcastOptions} selection
   */
  async fetchSockets(selection) {
    const lists = [super.fetchSockets(selection)];
    const asked = selection.flags?.local ? null : this.#ask('fetchSockets', null, selection, (list) => lists.push(list));
    const failure = asked && (await failureOf(asked));
    if (failure) throw failure;
    return (await Promise.all(lists)).flat();
  }

  /**
   * It throws for an argument that cannot be carried.
   * @override
   * @param {any[]} packet may end with the function that takes the answers
   */
  serverSideEmit(packet) {
    const onAnswers = typeof packet.at(-1) === 'function' ? packet.pop() : undefined;
    if (!onAnswers) return this.#send('serverSideEmit', wire.encode(this.nsp, 'serverSideEmit', packet));
    /** @type {unknown[]} */
    const answers = [];
    failureOf(this.#ask('serverSideEmit', packet, {}, (answer) => answers.push(answer))).then((failure) => onAnswers(failure, answers));
  }
}

/**
 * @param {Broker} broker
 * @param {AdapterOptions} [options]
 */
function createAdapter(broker, options) {
  insideOf(broker);
  const given = Object.entries(check.options(options, OPTIONS)).filter(([, value]) => value !== undefined);
  const settings = { ...DEFAULTS, ...Object.fromEntries(given) };
  if (settings.heartbeatInterval >= Math.min(settings.heartbeatTimeout, LONGEST_TIMER)) {
    const rule = `must be less than heartbeatTimeout, and than ${LONGEST_TIMER}`;
    throw check.coded(RangeError, 'ERR_OUT_OF_RANGE', `options.heartbeatInterval ${rule}`);
  }
  // Socket.IO calls it with `new`, which an arrow function refuses.
  return function (/** @type {any} */ namespace) {
    if (!namespace.serverSideEmitWithAck) throw unsupported('libpubsub/socket.io needs Socket.IO 4.6 or later');
    return new BrokerAdapter(namespace, broker, settings);
  };
}

module.exports = { createAdapter };
