'use strict';
// A listening server. `index.d.ts` documents it.

const { addon } = require('./addon');
const loop = require('./loop');

/** @import * as api from './index' */
/** @import { Handle, Seat } from './handle' */

/**
 * An open server is not collected, and so neither is its broker.
 * @type {Set<Server>}
 */
const open = new Set();

/** @implements {api.Server} */
class Server {
  #handle;
  #native;
  #hasRef = true;
  /** @type {Seat} */
  #seat = { deref: () => this };

  /**
   * @param {Handle} handle
   * @param {string} address
   * @param {api.ListenOptions} options
   */
  constructor(handle, address, options) {
    this.#native = addon.listen(handle.native, address, options);
    this.#handle = handle;
    handle.seats.add(this.#seat);
    handle.station.addFeed();
    open.add(this);
    this.ref();
  }

  get port() {
    return addon.serverPort(this.#native);
  }

  totals() {
    return addon.serverTotals(this.#native);
  }

  ref() {
    this.#hasRef = true;
    loop.hold(this, open.has(this));
    return this;
  }

  unref() {
    this.#hasRef = false;
    loop.hold(this, false);
    return this;
  }

  hasRef() {
    return this.#hasRef;
  }

  close() {
    if (!open.delete(this)) return;
    addon.closeServer(this.#native);
    loop.hold(this, false);
    this.#handle.seats.delete(this.#seat);
    this.#handle.station.removeFeed();
  }

  [Symbol.dispose]() {
    this.close();
  }
}

module.exports = { Server };
