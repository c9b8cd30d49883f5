'use strict';
// A `redis-server` from PATH, on a loopback port of its own.

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const net = require('node:net');

async function freePort() {
  const server = net.createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await new Promise((resolve) => server.close(resolve));
  return port;
}

class RedisServer {
  /** Among the arguments, stands for the server's port. */
  static PORT = Symbol('port');

  #process;
  #arguments;

  /** Resolves once the server accepts connections. */
  static async start(...args) {
    const server = new RedisServer();
    server.#arguments = args;
    for (;;) {
      server.port = await freePort();
      try {
        await server.restart();
        return server;
      } catch (error) {
        // Somebody else took the port between our look and the server's bind.
        if (!error.message.includes('Address already in use')) throw error;
      }
    }
  }

  get url() {
    return `redis://127.0.0.1:${this.port}`;
  }

  restart() {
    const given = this.#arguments.map((word) => (word === RedisServer.PORT ? this.port : word));
    const args = ['--bind', '127.0.0.1', '--port', this.port, '--save', '', ...given];
    const child = (this.#process = spawn('redis-server', args, { stdio: ['ignore', 'pipe', 'inherit'] }));
    const kill = () => child.kill('SIGKILL');
    process.on('exit', kill);
    return new Promise((resolve, reject) => {
      let log = '';
      child.stdout.on('data', (chunk) => (log += chunk).includes('Ready to accept connections') && resolve());
      child.on('error', reject).on('close', () => {
        process.off('exit', kill);
        reject(new Error(`the server did not start:\n${log}`));
      });
    });
  }

  signal(name) {
    this.#process.kill(name);
  }

  /** Kills it without warning, as a crash would. */
  async stop() {
    if (this.#process.kill('SIGKILL')) await once(this.#process, 'close');
  }
}

module.exports = { RedisServer };
