'use strict';
// A C thread publishes, and a listener hears it: node sensor.js path/to/sensor.node

const path = require('node:path');
const { Broker } = require('libpubsub');

const sensor = require(path.resolve(process.argv[2]));

const broker = new Broker();
broker.pathSubscribe('sensors/*/temp', (data, channel) => console.log(`${channel} = ${data}`));
// Once native code can publish, the subscriptions keep the process alive until they are closed.
broker.subscribe('done', () => broker.close());
sensor.start(broker.handle);
