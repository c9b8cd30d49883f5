'use strict';
// A service that takes orders over HTTP, ships them in the background, and loses none when it is stopped.
// BROKER_URL=ipc://shop or redis://... lets several of it hear each other's orders.

const { once } = require('node:events');
const { createServer } = require('node:http');
const { json } = require('node:stream/consumers');
const { setTimeout: sleep } = require('node:timers/promises');
const { Broker } = require('libpubsub');

async function main() {
  const broker = await Broker.connect(process.env.BROKER_URL ?? 'memory://', { onError: console.error });
  const orders = broker.topic('orders');
  const shipping = orders.subscribe(async (order) => {
    await sleep(100);
    console.log(`shipped ${order.id}`);
  });
  await shipping.flush();

  const server = createServer(async (request, response) => {
    try {
      await orders.publishAsync(await json(request));
      response.writeHead(202).end();
    } catch (error) {
      response.writeHead(error instanceof SyntaxError ? 400 : 503).end(error.message);
    }
  });
  await once(server.listen(process.env.PORT ?? 0, '127.0.0.1'), 'listening');
  console.log(`listening on ${server.address().port}`);

  await once(process, 'SIGTERM');
  await once(server.close(), 'close');
  await broker[Symbol.asyncDispose]();
  process.exit();
}

main();
