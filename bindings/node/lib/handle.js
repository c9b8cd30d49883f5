'use strict';
// What a `Broker` owns: one handle to a broker, its error hook, and the clients and servers made through it.

const { addon } = require('./addon');
const { coded } = require('./check');
const { throwUncaught } = require('./loop');
const { Station } = require('./station');
const { living, weakEntry } = require('./weak');

/** @import { BrokerOptions } from './index' */
/** @import { AnyMessage, NativeHandle } from './internal' */
/** @typedef {{ deref(): { close(): void, updateHold?(): void } | undefined }} Seat */

class Handle {
  closed = false;
  /** @type {Set<Seat>} */
  seats = new Set();

  /**
   * @param {NativeHandle} native
   * @param {BrokerOptions['onError']} onError
   */
  constructor(native, onError) {
    this.native = native;
    this.onError = onError;
    this.station = Station.of(native);
    this.entry = weakEntry(this.station.handles, this);
    this.station.handles.add(this.entry);
  }

  members() {
    return living(this.seats);
  }

  checkOpen() {
    if (this.closed) throw coded(Error, 'ERR_PUBSUB_CLOSED', 'the broker is closed');
  }

  /**
   * Reports a failure that no caller can be told of.
   * @param {unknown} error
   * @param {AnyMessage | undefined} message
   */
  fail(error, message) {
    const { onError } = this;
    try {
      if (onError) onError(error, message);
      else throwUncaught(error);
    } catch (hookError) {
      throwUncaught(hookError);
    }
  }

  close() {
    if (this.closed) return;
    this.closed = true;
    for (const member of this.members()) member.close();
    this.station.leave(this);
    addon.releaseBroker(this.native);
  }
}

module.exports = { Handle };
