'use strict';
const { Broker } = require('libpubsub');

const broker = new Broker();
broker.psubscribe('hello_*', (data, channel) => console.log(`${channel}: ${data}`));
broker.publish('hello_1', 'world'); // prints "hello_1: world", then returns 1
