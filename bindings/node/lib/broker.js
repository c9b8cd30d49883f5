'use strict';
// The public face of a broker. `index.d.ts` documents it.

const { isExternal } = require('node:util').types;
const { addon } = require('./addon');
const check = require('./check');
const { Client, Mailbox } = require('./client');
const { Handle } = require('./handle');
const { connect } = require('./link');
const { Listener } = require('./listener');
const loop = require('./loop');
const { MailboxState } = require('./mailbox-state');
const { CHANNEL, PATH, PATTERN, canonical } = require('./names');
const { defineQueries } = require('./queries');
const { Server } = require('./server');

/** @import * as api from './index' */
/** @import { NativeHandle } from './internal' */

const BROKER_OPTIONS = { onError: check.callable };
const MAILBOX_OPTIONS = { buffer: check.boolean, signal: check.signal, ...check.fromTable(addon.bounds) };
const CLIENT_OPTIONS = { ...MAILBOX_OPTIONS, once: check.boolean };
const CONNECT_OPTIONS = { ...BROKER_OPTIONS, onStatus: check.callable, ...check.fromTable(addon.connectOptions) };
const LISTEN_OPTIONS = check.fromTable(addon.listenOptions);
const WAIT_OPTIONS = { timeout: check.milliseconds };
const WAIT = 10_000;

class Broker {
  #handle;
  #dispatcher;
  /** @type {object | undefined} */
  #external;

  static {
    defineQueries(this.prototype, addon.brokerQueries, (broker, query, argument) => {
      broker.#dispatcher.count();
      return query(broker.#open.native, argument);
    });
  }

  /** @param {api.BrokerOptions | Handle} [options] */
  constructor(options) {
    if (options instanceof Handle) {
      this.#handle = options;
    } else {
      const { onError } = check.options(options, BROKER_OPTIONS);
      this.#handle = new Handle(addon.newBroker(), onError);
    }
    this.#dispatcher = this.#handle.dispatcher;
  }

  /**
   * A broker that others can reach.
   * @param {NativeHandle} native
   * @param {api.BrokerOptions['onError']} onError
   */
  static #exposed(native, onError) {
    const handle = new Handle(native, onError);
    handle.dispatcher.addSource();
    return new Broker(handle);
  }

  /**
   * @param {string} name
   * @param {api.BrokerOptions} [options]
   */
  static shared(name, options) {
    check.string(name, 'name');
    const { onError } = check.options(options, BROKER_OPTIONS);
    return Broker.#exposed(addon.sharedBroker(name), onError);
  }

  /**
   * @param {object} handle
   * @param {api.BrokerOptions} [options]
   */
  static attach(handle, options) {
    const { onError } = check.options(options, BROKER_OPTIONS);
    const native = isExternal(handle) ? addon.attachBroker(handle) : undefined;
    if (!native) throw check.wrongType(handle, 'handle', 'from broker.handle or pubsub_node_wrap()');
    return Broker.#exposed(native, onError);
  }

  /**
   * @param {string} url
   * @param {api.ConnectOptions} [options]
   */
  static async connect(url, options) {
    // The usual error would show the URL, and so its password.
    if (typeof url !== 'string') throw check.coded(TypeError, 'ERR_INVALID_ARG_TYPE', 'url must be a string');
    const checked = check.options(options, CONNECT_OPTIONS);
    const native = await connect(url, checked);
    if (addon.isLinked(native)) return Broker.#exposed(native, checked.onError);
    return new Broker(new Handle(native, checked.onError));
  }

  get handle() {
    if (this.#external === undefined) {
      this.#external = addon.exportBroker(this.#open.native);
      this.#dispatcher.addSource();
    }
    return this.#external;
  }

  get #open() {
    this.#handle.checkOpen();
    return this.#handle;
  }

  /**
   * @param {api.Name} channel
   * @param {api.Data} data
   */
  publish(channel, data) {
    this.#handle.checkOpen();
    return this.#dispatcher.publish(channel, data);
  }

  /**
   * @param {api.Name} channel
   * @param {api.Data} data
   * @param {api.WaitOptions} [options]
   * @returns {Promise<number>}
   */
  async publishConfirmed(channel, data, options) {
    const { timeout = WAIT } = check.options(options, WAIT_OPTIONS);
    if (this.#dispatcher.pendingPublishes === null) return this.publish(channel, data);
    const [{ native }, name, payload] = [this.#open, canonical(channel, CHANNEL), check.data(data, 'data')];
    const answer = loop.request((id) => addon.publishConfirmed(native, name, payload, timeout, loop.native, id));
    // The message may still be on its way after the timeout.
    this.#dispatcher.pendingPublishes.published();
    return answer;
  }

  /** @param {api.WaitOptions} [options] */
  async flush(options) {
    const { timeout = WAIT } = check.options(options, WAIT_OPTIONS);
    const { native } = this.#open;
    await loop.request((id) => addon.flush(native, timeout, loop.native, id));
  }

  /**
   * @param {number | string} address
   * @param {api.ListenOptions} [options]
   */
  listen(address, options) {
    if (typeof address !== 'number') check.string(address, 'address');
    const checked = check.options(options, LISTEN_OPTIONS);
    return new Server(this.#open, String(address), checked);
  }

  /**
   * @param {api.Listener<any>} listener
   * @param {api.ClientOptions} [options]
   */
  client(listener, options) {
    check.callable(listener, 'listener');
    const checked = check.options(options, CLIENT_OPTIONS);
    return new Client(new Listener(this.#open, listener, checked));
  }

  /**
   * @param {api.Name} channel
   * @param {api.Listener<any>} listener
   * @param {api.ClientOptions} [options]
   */
  subscribe(channel, listener, options) {
    const name = canonical(channel, CHANNEL);
    return started(this.client(listener, options), (client) => client.subscribe(name));
  }

  /**
   * @param {api.Name} pattern
   * @param {api.Listener<any>} listener
   * @param {api.ClientOptions} [options]
   */
  psubscribe(pattern, listener, options) {
    const name = canonical(pattern, PATTERN);
    return started(this.client(listener, options), (client) => client.psubscribe(name));
  }

  /**
   * @param {api.Name} pattern
   * @param {api.Listener<any>} listener
   * @param {api.ClientOptions} [options]
   */
  pathSubscribe(pattern, listener, options) {
    const name = canonical(pattern, PATH);
    return started(this.client(listener, options), (client) => client.pathSubscribe(name));
  }

  /** @param {api.MailboxOptions} [options] */
  mailbox(options) {
    const checked = check.options(options, MAILBOX_OPTIONS);
    return new Mailbox(new MailboxState(this.#open, checked));
  }

  get closed() {
    return this.#handle.closed;
  }

  close() {
    this.#external = undefined;
    this.#handle.close();
  }

  [Symbol.dispose]() {
    this.close();
  }
}

/**
 * Gives a new client its first subscription, or leaves no client behind.
 * @param {Client} client
 * @param {(client: Client) => void} subscribe
 */
function started(client, subscribe) {
  try {
    // Its signal may have aborted already.
    if (!client.closed) subscribe(client);
    return client;
  } catch (error) {
    client.close();
    throw error;
  }
}

module.exports = { Broker };
