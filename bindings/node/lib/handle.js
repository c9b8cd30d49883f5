'use strict';
// What a `Broker` owns: one handle to a broker, its error hook, and the clients and servers made through it.

const { coded } = require('./check');
const { throwUncaught } = require('./loop');
const { Dispatcher } = require('./dispatcher');
const { living, own, release, weakEntry } = require('./lifetime');

/** @import { BrokerOptions } from './index' */
/** @import { AnyMessage, Child, NativeHandle } from './internal' */

class Handle {
  closed = false;
  /**
   * Its clients and servers.
   * @type {Set<Child>}
   */
  children = new Set();

  /**
   * @param {NativeHandle} native
   * @param {BrokerOptions['onError']} onError
   */
  constructor(native, onError) {
    this.native = own(this, native);
    this.onError = onError;
    this.dispatcher = Dispatcher.of(native);
    this.entry = weakEntry(this.dispatcher.handles, this);
    this.dispatcher.handles.add(this.entry);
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
    for (const child of living(this.children)) child.close();
    this.dispatcher.leave(this);
    release(this);
  }
}

module.exports = { Handle };
