'use strict';
// This thread's event loop: what wakes it, and what keeps it alive.

const { setImmediate } = require('node:timers');
const { addon } = require('./addon');

/** @import { NativePort, Receive } from './internal' */

/** @type {Map<number, Receive>} */
const receivers = new Map();
/** @type {Set<object>} */
const holders = new Set();
let lastToken = 0;

const port = addon.newPort((token, error, value) => receivers.get(token)?.(error, value));

/** A number by which native code, on any thread, can reach `receivers`. */
function newToken() {
  return ++lastToken;
}

/**
 * Keeps the loop alive, and `holder` from being collected, or stops doing so.
 * @param {object} holder
 * @param {boolean} holds
 */
function hold(holder, holds) {
  if (holds === holders.has(holder)) return;
  if (holds) holders.add(holder);
  else holders.delete(holder);
  addon.hold(port, holds);
}

/**
 * Makes a receiver that runs `task` once, later in the same turn of the loop. Node dispatches a
 * thousand wake-ups in a row, so doing the work in each could starve timers and I/O.
 * @param {() => void} task
 * @returns {() => void}
 */
function oncePerTurn(task) {
  let due = false;
  const run = () => {
    due = false;
    task();
  };
  return () => {
    if (!due) setImmediate(run).unref();
    due = true;
  };
}

/**
 * Keeps the loop alive until the one answer to a native call has come.
 * @param {(token: number) => void} start
 * @returns {Promise<any>}
 */
function request(start) {
  return new Promise((resolve, reject) => {
    const token = newToken();
    start(token);
    hold(resolve, true);
    receivers.set(token, (error, value) => {
      receivers.delete(token);
      hold(resolve, false);
      if (error) reject(error);
      else resolve(value);
    });
  });
}

/** @param {unknown} error */
function throwUncaught(error) {
  process.nextTick(() => {
    throw error;
  });
}

module.exports = { hold, newToken, oncePerTurn, port, receivers, request, throwUncaught };
