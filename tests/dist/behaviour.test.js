'use strict';
// The rules of every broker, on an installed package. It starts no process, so an emulator can run it.

const { mkdtempSync } = require('node:fs');
const path = require('node:path');
const { after } = require('node:test');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { Broker } = require('libpubsub');
const { describeBehaviour } = require('../node/behaviour');

const far = new Broker();
const server = far.listen(0);
after(() => far.close());

/** A server may push after it has answered, and each turn drains only a batch. */
async function afterRoundTrips(broker) {
  for (let trip = 0; trip < 2; trip++) await broker.flush();
  for (let turn = 0; turn < 20; turn++) await nextTurn();
}

const newBus = () => `ipc://${mkdtempSync(path.resolve('bus-'))}`;
const listener = async () => `redis://127.0.0.1:${(await server).port}`;

describeBehaviour('a private broker', (options) => new Broker(options), nextTurn);
describeBehaviour('ipc://', (options) => Broker.connect(newBus(), options), nextTurn);
describeBehaviour('a listener', async (options) => Broker.connect(await listener(), options), afterRoundTrips, false);
