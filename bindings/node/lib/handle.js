'use strict';
// What a `Broker` owns: one handle to a broker, its error hook, and the clients and servers made through it.

const { addon } = require('./addon');
const { coded } = require('./check');
const { throwUncaught } = require('./loop');
const { Station } = require('./station');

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
    this.station.handles.add(this);
  }

  members() {
    return [...this.seats].flatMap((seat) => seat.deref() ?? []);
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
