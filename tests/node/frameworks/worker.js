'use strict';
// The worker's end of `startWorker`.

const { once } = require('node:events');
const http = require('node:http');
const { Broker } = require('libpubsub');

/** `build(broker, server)` returns the parts of the application that a test's functions are given. */
async function serveTest(build) {
  const errors = [];
  const broker = await Broker.connect(process.argv[2], { onError: (error) => errors.push(String(error)) });
  const server = http.createServer();
  const application = { broker, errors, ...(await build(broker, server)) };
  await once(server.listen(0, '127.0.0.1'), 'listening');
  process.on('disconnect', () => process.exit());
  process.on('message', async ([id, body, argument]) => {
    try {
      process.send([id, { value: await (0, eval)(body)(application, argument) }]);
    } catch (error) {
      process.send([id, { error }]);
    }
  });
  process.send(server.address().port);
}

module.exports = { serveTest };
