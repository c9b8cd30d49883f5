'use strict';
// usage: member.js URL MEMBERS. The same program as member.c.

const { setTimeout } = require('node:timers/promises');
const { Broker } = require('libpubsub');

async function main(url, members) {
  const broker = await Broker.connect(url);
  const mailbox = broker.mailbox();
  mailbox.subscribe('hello');

  while ((await broker.publishConfirmed('hello', '')) < members) await setTimeout(10);
  broker.publish('hello', 'Node');

  for (let heard = 1; heard < members; heard++) {
    let name = '';
    while (name === '' || name === 'Node') name = (await mailbox.get()).data;
    console.log(`  Node got hello from ${name}`);
  }
  broker.close();
}

main(process.argv[2], Number(process.argv[3]));
