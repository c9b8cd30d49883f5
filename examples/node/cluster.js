'use strict';
// A Socket.IO chat on several workers, with no Redis. A worker that dies is replaced.
//
//   PORT=3000 node cluster.js
//   PORT=3000 BROKER_URL=redis://localhost node cluster.js     the same, on as many machines as you like
//
// A client is `io('ws://127.0.0.1:3000', { transports: ['websocket'], auth: { room: 'tea' } })`.

const cluster = require('node:cluster');
const { once } = require('node:events');
const http = require('node:http');
const { Broker } = require('libpubsub');
const { createAdapter } = require('libpubsub/socket.io');
const { Server } = require('socket.io');

const { BROKER_URL = 'ipc://chat', PORT = 3000, WORKERS = 4 } = process.env;

function supervise() {
  let isStopping = false;
  const start = () => {
    const worker = cluster.fork();
    worker.once('listening', ({ port }) => {
      console.log(`worker ${worker.process.pid} listens on port ${port}`);
      worker.once('exit', () => isStopping || start());
    });
    // One that could not start is not replaced, since the next would fail too.
    worker.once('exit', (status) => status && (process.exitCode = status));
  };
  for (let count = 0; count < WORKERS; count++) start();
  process.once('SIGTERM', () => {
    isStopping = true;
    for (const worker of Object.values(cluster.workers)) worker.process.kill('SIGTERM');
  });
}

async function serve() {
  const broker = await Broker.connect(BROKER_URL, { onError: (error) => console.error(error) });
  const server = http.createServer();
  // Long polling would need every request of a client to reach the same worker.
  const io = new Server(server, { adapter: createAdapter(broker), transports: ['websocket'] });

  io.on('connection', (socket) => {
    if (typeof socket.handshake.auth.room !== 'string') return socket.disconnect();
    const room = `room:${socket.handshake.auth.room}`;
    socket.data.worker = process.pid;
    socket.join(room);
    socket.on('say', (text) => typeof text === 'string' && io.to(room).emit('said', text));
    socket.on('who', async () => {
      try {
        const sockets = await io.in(room).fetchSockets();
        socket.emit('here', sockets.map(({ id, data }) => ({ id, worker: data.worker })));
      } catch (error) {
        console.error(error);
      }
    });
  });
  await io.of('/').adapter.init(); // the other workers' broadcasts now reach this one
  server.listen(Number(PORT), '127.0.0.1');

  await once(process, 'SIGTERM');
  await io.close();
  await broker[Symbol.asyncDispose]();
  cluster.worker.disconnect();
}

if (cluster.isPrimary) supervise();
else serve();
