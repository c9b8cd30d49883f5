'use strict';
// What keeps a process alive, and what keeps a broker from being collected.

const assert = require('node:assert/strict');
const { it } = require('node:test');
const { Broker } = require('libpubsub');
const { collectUntil, inProcess, prints } = require('./support');

it('a script with a private broker ends by itself, once it has had its own messages', () => {
  const script = async ({ Broker }) => {
    const broker = new Broker();
    broker.subscribe('c', (data) => console.log(data));
    const box = broker.mailbox();
    box.subscribe('c');
    setTimeout(() => broker.publish('c', 'heard'), 20);
    console.log((await box.get()).data);
    await box.get();
    console.log('never');
  };
  return prints(inProcess(script), 'heard\nheard\n');
});

for (const kind of ['listener', 'mailbox']) {
  for (const end of ['close', 'unsubscribe', 'unref', 'closeBroker']) {
    it(`a shared ${kind} keeps the process alive until ${end}`, () => {
      const script = ({ Broker, kind, end }) => {
        const broker = Broker.shared('bus');
        const client = kind === 'listener' ? broker.client(() => {}) : broker.mailbox();
        client.subscribe('c');
        client.unref().ref();
        const finish = () => {
          if (end === 'closeBroker') broker.close();
          else client[end]();
          console.log('was alive');
        };
        setTimeout(finish, 50).unref();
      };
      return prints(inProcess(script, { kind, end }), 'was alive\n');
    });
  }
}

it('exporting a broker makes its earlier subscriptions keep the process alive', () => {
  const script = ({ Broker }) => {
    const broker = new Broker();
    const client = broker.subscribe('c', () => {});
    void broker.handle;
    setTimeout(() => (console.log('was alive'), client.close()), 50).unref();
  };
  return prints(inProcess(script), 'was alive\n');
});

it('without onError an exception is uncaught, after the fan-out', () => {
  const script = ({ Broker }) => {
    process.on('uncaughtException', (error) => console.log(error.message));
    const fail = (message) => () => {
      throw new Error(message);
    };
    const [plain, hooked] = [new Broker(), new Broker({ onError: fail('from the hook') })];
    plain.subscribe('c', fail('thrown'));
    plain.subscribe('c', async () => fail('rejected')());
    plain.subscribe('c', () => console.log('next listener'));
    hooked.subscribe('c', fail('handled'));
    console.log(plain.publish('c', ''), hooked.publish('c', ''));
  };
  return prints(inProcess(script), 'next listener\n3 1\nthrown\nfrom the hook\nrejected\n');
});

it('a listener may exit the process', async () => {
  const script = ({ Broker }) => {
    const broker = Broker.shared('bus');
    broker.subscribe('c', () => process.exit(7));
    broker.publish('c', '');
  };
  assert.deepEqual(await inProcess(script), { status: 7, stdout: '', stderr: '' });
});

it('a private broker starts no thread and opens no descriptor', () => {
  const script = ({ Broker }) => {
    const count = () =>
      ['task', 'fd'].map((kind) => require('node:fs').readdirSync(`/proc/self/${kind}`).length).join();
    const before = count();
    const broker = new Broker();
    broker.subscribe('c', () => {});
    broker.mailbox().subscribe('c');
    broker.publish('c', '');
    console.log(count() === before);
  };
  return prints(inProcess(script), 'true\n');
});

/** Resolves once a collection has taken what `make` returns. */
function collected(make) {
  let isGone = false;
  const registry = new FinalizationRegistry(() => (isGone = true));
  registry.register(make());
  return collectUntil(() => registry && isGone);
}

it('a private broker is collected with its listeners, though they refer to it', () =>
  collected(() => {
    const broker = new Broker();
    broker.subscribe('c', () => broker.numpat());
    broker.mailbox().subscribe('c');
    broker.publish('c', '');
    return broker;
  }));

it('a closed listener is collected while its broker lives', async () => {
  const broker = new Broker();
  await collected(() => {
    const listener = () => {};
    const client = broker.psubscribe('*', listener);
    broker.publish('c', '');
    client.close();
    return listener;
  });
  assert.equal(broker.publish('c', ''), 0);
});

it('a listener goes on receiving when its client and its shared broker are dropped', async () => {
  const heard = [];
  await collected(() =>
    Broker.shared('dropped')
      .subscribe('c', (data) => void heard.push(data))
      .unref(),
  );
  assert.equal(Broker.shared('dropped').publish('c', 'x'), 1);
  assert.deepEqual(heard, ['x']);
});

it('a mailbox keeps its broker open', async () => {
  let box;
  await collected(() => {
    const broker = new Broker();
    box = broker.mailbox();
    return broker;
  });
  assert.equal(box.subscribe('c'), 1);
});

it('closing a handle closes only its own clients, and the last one frees the name', () => {
  const [first, second] = [Broker.shared('two'), Broker.shared('two')];
  const clients = [first, second].map((broker) => broker.subscribe('c', () => {}));
  first.close();
  assert.deepEqual([clients.map((client) => client.closed), second.publish('c', '')], [[true, false], 1]);
  second.close();
  assert.equal(Broker.shared('two').totals().published, 0);
});

it('a handle that is dropped is collected, though another listens to its broker', async (t) => {
  const listening = Broker.shared('passing');
  t.after(() => listening.close());
  listening.subscribe('c', () => {});
  await collected(() => {
    const onError = () => {};
    Broker.shared('passing', { onError }).publish('c', '');
    return onError;
  });
  assert.equal(listening.publish('c', ''), 1);
});
