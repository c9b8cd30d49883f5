'use strict';

const { Broker } = require('./broker');

module.exports = { Broker };
