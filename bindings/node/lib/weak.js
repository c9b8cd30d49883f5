'use strict';
// Sets that can be listed, and do not keep their members from being collected.

const collected = new FinalizationRegistry((/** @type {[WeakRef<Set<unknown>>, unknown]} */ [set, entry]) => {
  set.deref()?.delete(entry);
});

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

module.exports = { living, weakEntry };
