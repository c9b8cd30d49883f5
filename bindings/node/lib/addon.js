'use strict';
// Loads the native half, or says why it cannot.

const { existsSync } = require('node:fs');
const path = require('node:path');

const platform = `${process.platform}-${process.arch}`;
const file = path.join(__dirname, `libpubsub.${platform}.node`);

if (!existsSync(file)) {
  const message =
    `libpubsub has no binary for ${platform}: ${file} is missing. ` +
    'An install from git builds it with Rust, but not under --ignore-scripts. ' +
    `Or run "npm pack" in a checkout on ${platform}, and install that tarball, which needs no script.`;
  throw Object.assign(new Error(message), { code: 'ERR_PUBSUB_NO_BINARY' });
}

/**
 * A copy, because V8 has made the original a hash table, and each call would search it.
 * @type {import('./internal').Addon}
 */
const addon = { ...require(file) };

module.exports = { addon };
