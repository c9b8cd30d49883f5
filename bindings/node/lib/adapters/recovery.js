'use strict';
// Socket.IO's connection state recovery. The servers of a namespace speak through a stream, from which any of them can
// give a client what it missed.
//
// A server serves its own sockets at once, and the others' messages in the stream's order. So the offset that follows
// an event's arguments has three parts: a position, a server's id and a number. It says that the client has had the
// stream up to that position, and that server's messages up to that number, wherever those lie.
//
// An entry of the stream is a server's number and payload, a claim on a session, or empty.

const { randomUUID } = require('node:crypto');
const { performance } = require('node:perf_hooks');
const { setTimeout: sleep } = require('node:timers/promises');
const { coded } = require('../native/check');
const { Sessions, TICK } = require('./sessions');
const wire = require('./wire');

/** @import { Adapter, BroadcastOptions, Room } from 'socket.io-adapter' */
/** @import { Broker } from '../index' */
/**
 * A client that has come back, until its socket is connected.
 * @typedef {object} Returning
 * @property {Room[]} rooms
 * @property {string} uid of the server in its offset
 * @property {number} number in its offset
 * @property {any[]} packets that it has missed
 * @property {number} since
 */

const CLAIM = 'claim';
/** How many milliseconds a client waits for its session, before it is given a new one. */
const RESTORE_TIMEOUT = 10_000;

/**
 * Socket.IO recovers no other packets.
 * @param {any} packet
 * @param {BroadcastOptions['flags']} flags
 */
function isRecovered(packet, flags) {
  return packet.type === wire.EVENT && packet.id === undefined && flags?.volatile === undefined;
}

/**
 * An entry's first word, and the rest.
 * @param {string} entry
 */
function split(entry) {
  const space = entry.indexOf(' ');
  return [entry.slice(0, space), entry.slice(space + 1)];
}

/**
 * The packet of an entry, with an offset, if the client is owed it.
 * @param {Returning} client
 * @param {string} entry
 * @param {string} offset
 */
function owed(client, entry, offset) {
  const [number, payload] = split(entry);
  if (entry === '' || number === CLAIM) return [];
  let message;
  try {
    message = wire.decode(payload.slice(wire.UID_LENGTH));
  } catch {
    // The servers reported it when they read it live.
    return [];
  }
  const { method, data: packet, selection } = message;
  const { rooms, except, flags } = selection;
  if (method !== 'broadcast' || !isRecovered(packet, flags)) return [];
  if (payload.slice(0, wire.UID_LENGTH) === client.uid ? Number(number) <= client.number : flags.local) return [];
  const isIn = (/** @type {Set<Room>} */ some) => client.rooms.some((room) => some.has(room));
  return (rooms.size > 0 && !isIn(rooms)) || isIn(except) ? [] : [{ ...packet, data: [...packet.data, offset] }];
}

class Recovery {
  sessions;
  /** Resolves once the stream is being followed. */
  ready;
  #adapter;
  #uid;
  #receive;
  #report;
  /** The kinds of failure since the last tick. An outage fails every message and session alike. */
  #reported = new Set();
  #duration;
  #stream;
  #ticker;
  #closed = new AbortController();
  /** That of the last entry that was read, and empty before the stream has answered. */
  #position = '';
  #readAt = performance.now();
  #sent = 0;
  /**
   * By their numbers, this server's entries that it has yet to read back.
   * @type {Map<number, string>}
   */
  #unread = new Map();
  /**
   * What to do on reading each of this server's claims.
   * @type {Map<string, () => void>}
   */
  #claims = new Map();
  /**
   * By the socket's id.
   * @type {Map<string, Returning>}
   */
  #returning = new Map();

  /**
   * @param {Adapter} adapter
   * @param {Broker} broker
   * @param {{ uid: string, name: string, keep: number }} settings `name` is the stream's
   * @param {(payload: string) => void} receive is given the other servers' payloads
   * @param {(error: unknown) => void} report
   */
  constructor(adapter, broker, { uid, name, keep }, receive, report) {
    this.#adapter = adapter;
    this.#uid = uid;
    this.#receive = receive;
    this.#report = (/** @type {any} */ error) => {
      const kind = error.code ?? error.message;
      if (this.#reported.has(kind)) return;
      this.#reported.add(kind);
      report(error);
    };
    this.#duration = Math.max(1, adapter.nsp.server.opts.connectionStateRecovery.maxDisconnectionDuration);
    const ttl = 2 * (this.#duration + TICK) + RESTORE_TIMEOUT;
    // With a `keep` of 1, a reader would not be told of a gap.
    this.#stream = broker.stream(name, { keep: Math.max(keep, 2), ttl, encode: String, decode: String });
    this.sessions = new Sessions(broker, `${name}#`, this.#duration, this.#report);
    adapter.on('leave-room', (_, id) => this.sessions.touch(id));
    this.ready = this.#follow().catch(report);
    this.#ticker = setInterval(() => (broker.closed ? this.close() : this.#tick()), TICK).unref();
  }

  /** It begins at an entry of its own, so that its offsets have a position also in a new stream. */
  async #follow() {
    const start = await this.#stream.publish('').catch(this.#report);
    const { signal } = this.#closed;
    if (signal.aborted) return;
    this.sessions.begin((this.#position = start ?? ''));
    this.#stream.subscribe(this.#read, { after: start ?? 'now', onGap: this.#onGap, signal });
  }

  close() {
    this.#closed.abort();
    clearInterval(this.#ticker);
  }

  /** What a client has had, if it is connected to this server. */
  get offset() {
    return this.#offsetAt(this.#sent);
  }

  /** @param {number} number */
  #offsetAt(number) {
    return `${this.#position} ${this.#uid} ${number}`;
  }

  /**
   * A packet as this server's sockets get it.
   * @param {any} packet has just been sent
   * @param {BroadcastOptions} selection
   */
  withOffset(packet, { rooms, flags }) {
    // A handler often answers its socket once it has changed the socket's data.
    if (rooms.size === 1) for (const room of rooms) this.sessions.touch(room);
    return isRecovered(packet, flags) ? { ...packet, data: [...packet.data, this.offset] } : packet;
  }

  /** @param {string} text a message for the other servers */
  send(text) {
    const number = ++this.#sent;
    const entry = `${number} ${this.#uid}${text}`;
    this.#unread.set(number, entry);
    this.#keepForReturning(entry);
    this.#stream.publish(entry).catch((error) => {
      this.#unread.delete(number);
      this.#report(error);
    });
  }

  /** @type {(position: string, entry: string) => void} */
  #read = (position, entry) => {
    this.#position = position;
    this.#readAt = performance.now();
    if (entry === '') return;
    const [number, text] = split(entry);
    if (number === CLAIM) return this.#onClaim(text);
    if (!text.startsWith(this.#uid)) {
      this.#keepForReturning(entry);
      return this.#receive(text);
    }
    for (const earlier of this.#unread.keys()) {
      if (earlier > Number(number)) break;
      this.#unread.delete(earlier);
    }
  };

  /** @param {string} entry is about to be delivered to the sockets that are connected */
  #keepForReturning(entry) {
    for (const client of this.#returning.values()) client.packets.push(...owed(client, entry, this.offset));
  }

  /**
   * Later offsets would hide the loss. So the clients are made to reconnect, and learn that they have not recovered.
   * @param {number | null} missed
   */
  #onGap = (missed) => {
    const { name, sockets } = this.#adapter.nsp;
    const text = `the namespace ${JSON.stringify(name)} missed ${missed ?? 'some'} messages, so its clients must reconnect`;
    for (const socket of [...sockets.values()]) socket.conn.close();
    this.#returning.clear();
    this.#report(coded(Error, 'ERR_PUBSUB_GAP', text));
  };

  /**
   * A client can be back before its old server has noticed that it left. That server now lets go of its session.
   * @param {string} claim
   */
  #onClaim(claim) {
    const [, sid] = split(claim);
    this.#returning.delete(sid);
    this.sessions.release(sid)?.socket.disconnect();
    this.#claims.get(claim)?.();
  }

  /**
   * It rejects, or gives `null`, unless the session and all that the client missed are kept.
   * @param {string} pid
   * @param {string} offset
   */
  async restore(pid, offset) {
    const [position, uid, number] = offset.split(' ');
    const session = await this.sessions.find(pid);
    const after = position || session?.start;
    await this.ready;
    if (!session || !after || after === 'now' || !/^\d+$/.test(number) || this.#closed.signal.aborted) return null;
    const { sid, rooms, data } = session;
    /** @type {Returning} */
    const client = { rooms, uid, number: Number(number), packets: [], since: performance.now() };
    const mailbox = this.#stream.mailbox({ after, signal: AbortSignal.timeout(RESTORE_TIMEOUT) });
    const claim = `${randomUUID()} ${sid}`;
    try {
      // The mailbox gives what lies before the claim, and this server's own reader the rest.
      const isRead = new Promise((resolve) => this.#claims.set(claim, () => resolve(this.#welcome(sid, client))));
      await this.#stream.publish(`${CLAIM} ${claim}`);
      const missed = [];
      for (let [at, entry] = await mailbox.get(); entry !== `${CLAIM} ${claim}`; [at, entry] = await mailbox.get()) {
        missed.push(...owed(client, entry, `${at} ${uid} ${number}`));
      }
      await Promise.race([isRead, sleep(RESTORE_TIMEOUT, null, { ref: false })]);
      if (this.#returning.get(sid) !== client) return null;
      client.packets = missed.concat(client.packets);
      // Socket.IO would send them before its middleware has run, and lose what comes meanwhile. See `joined`.
      return { sid, pid, rooms, data, missedPackets: [] };
    } catch (error) {
      if (this.#returning.get(sid) === client) this.#returning.delete(sid);
      throw error;
    } finally {
      this.#claims.delete(claim);
      mailbox.close();
    }
  }

  /**
   * From now on, what this server delivers is kept for the client.
   * @param {string} sid
   * @param {Returning} client
   */
  #welcome(sid, client) {
    for (const [number, entry] of this.#unread) client.packets.push(...owed(client, entry, this.#offsetAt(number)));
    this.#returning.set(sid, client);
  }

  /** @param {string} id of a socket that has joined a room, as each does at the moment when it connects */
  joined(id) {
    const socket = this.#adapter.nsp.sockets.get(id);
    if (!socket) return;
    const [isNew, client] = [this.sessions.keep(socket), this.#returning.get(id)];
    this.#returning.delete(id);
    // What it missed was given up while a middleware ran. It comes back with the same offset.
    if (isNew && socket.recovered && !client) socket.conn.close();
    for (const packet of client?.packets ?? []) socket.packet(packet);
  }

  /** @param {string} id of a socket that has disconnected, or that a middleware has refused */
  left(id) {
    this.#returning.delete(id);
    this.sessions.end(id);
  }

  #tick() {
    const now = performance.now();
    this.#reported.clear();
    this.sessions.tick();
    // A middleware may never answer.
    for (const [sid, { since }] of this.#returning) if (now - since > this.#duration + RESTORE_TIMEOUT) this.#returning.delete(sid);
    if (now - this.#readAt < this.#duration / 2) return;
    // The stream of a quiet namespace must not expire while it has a server.
    this.#readAt = now;
    this.#stream.publish('').catch(this.#report);
  }
}

module.exports = { Recovery };
