'use strict';
// A Socket.IO server. Its heartbeats are too rare to explain anything that a test sees.

const { createAdapter } = require('libpubsub/socket.io');
const { Server } = require('socket.io');
const { serveTest } = require('./worker');

serveTest(async (broker, server) => {
  const io = new Server(server, { adapter: createAdapter(broker, { heartbeatInterval: 1e6, heartbeatTimeout: 2e6 }) });
  io.on('connection', (socket) => {
    socket.data.name = socket.handshake.auth.name;
    socket.join(socket.handshake.auth.rooms ?? []);
    socket.on('say', (room, ...words) => io.to(room).emit('said', ...words));
  });
  io.on('double', (bytes, answer) => answer(Buffer.concat([bytes, bytes])));
  await io.of('/').adapter.init();
  return { io };
});
