'use strict';
// What depends on the collector: native objects that go with their owners, and sets that keep nothing alive.

const { addon } = require('./addon');

/** @import { Native } from './internal' */

const owners = new FinalizationRegistry(addon.release);
const collected = new FinalizationRegistry((/** @type {[WeakRef<Set<unknown>>, unknown]} */ [set, entry]) => {
  set.deref()?.delete(entry);
});

/**
 * Releases `native` when `owner` is collected, unless `release` does so before.
 * @template {Native} T
 * @param {object} owner
 * @param {T} native
 */
function own(owner, native) {
  owners.register(owner, native, owner);
  return native;
}

/** @param {{ native: Native }} owner */
function release(owner) {
  owners.unregister(owner);
  addon.release(owner.native);
}

/**
 * Makes an entry for `set`, which leaves it when `target` is collected.
 * @template {object} T
 * @param {Set<unknown>} set
 * @param {T} target
 */
function weakEntry(set, target) {
  const entry = new WeakRef(target);
  collected.register(target, [new WeakRef(set), entry]);
  return entry;
}

/**
 * @template T
 * @param {Set<{ deref(): T | undefined }>} set
 * @returns {T[]} those that have not been collected
 */
function living(set) {
  return [...set].flatMap((entry) => entry.deref() ?? []);
}

module.exports = { living, own, release, weakEntry };
