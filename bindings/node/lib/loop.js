'use strict';
// This thread's event loop: what wakes it, and what keeps it alive.

const { setImmediate } = require('node:timers');
const { addon } = require('./addon');

/** @import { Callback } from './internal' */

/** @type {Map<number, Callback>} */
const callbacks = new Map();
/** @type {Set<object>} */
const holders = new Set();
let lastId = 0;

const native = addon.newLoop((id, error, value) => callbacks.get(id)?.(error, value));

/** A number by which native code, on any thread, can reach `callbacks`. */
function newId() {
  return ++lastId;
}

/**
 * Keeps the loop alive, and `holder` from being collected, or subscriptions doing so.
 * @param {object} holder
 * @param {boolean} holds
 */
function hold(holder, holds) {
  if (holds === holders.has(holder)) return;
  if (holds) holders.add(holder);
  else holders.delete(holder);
  addon.hold(native, holds);
}

/**
 * Makes a callback that runs `task` once, later in the same turn of the loop. Node dispatches a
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
 * @param {(id: number) => void} start
 * @returns {Promise<any>}
 */
function request(start) {
  return new Promise((resolve, reject) => {
    const id = newId();
    start(id);
    hold(resolve, true);
    callbacks.set(id, (error, value) => {
      callbacks.delete(id);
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

module.exports = { hold, newId, oncePerTurn, native, callbacks, request, throwUncaught };
