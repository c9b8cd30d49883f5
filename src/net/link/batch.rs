//! One pipeline of commands, and what its replies are owed to.

use redis::{Cmd, Pipeline};

use super::mirror::{Mirror, Name};
use super::outbox::{Entry, Load, OVERHEAD, RUN_BYTES, Reply, Run};

/// Valkey 9.0 to 9.1.0 send a payload this large ahead of its push, if the publisher subscribes to it.
/// The push then takes the next frame for its payload. A ping's reply there shows the fault, where
/// another message's payload would pass for the right one.
const MAY_BE_TORN: usize = 16 << 10;

/// What a command is for. Each gets exactly one reply, because each names at most one channel.
pub(super) enum Purpose {
    /// So many commands in a row.
    Publishes(usize),
    Confirm(Reply),
    Subscribe(Name, u64),
    Unsubscribe,
    Flush(u64, Reply),
    Idle(Reply),
    /// The subscriptions of a new connection come before this.
    Restored,
    /// Any reply will do, even an ACL's refusal.
    Ping,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub purposes: Vec<Purpose>,
    pub load: Load,
    /// About what the commands take on the wire.
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Batch {
    pub commands: Pipeline,
    pub ledger: Ledger,
}

impl Batch {
    pub fn is_full(&self) -> bool {
        self.ledger.bytes >= RUN_BYTES
    }

    pub fn add(&mut self, entry: Entry, mirror: &mut Mirror) {
        match entry {
            Entry::Publishes(run) => self.publish(&run),
            Entry::Confirm(run, reply) => {
                run.iter().for_each(|(channel, data)| self.command(&[b"PUBLISH", channel, data]));
                self.ledger.load.add(run.load);
                self.ledger.purposes.push(Purpose::Confirm(reply));
                // From Redis 7.2 on, our own push comes after the reply.
                self.ping(Purpose::Ping);
            }
            Entry::Join(new) => {
                let (name, ticket) = mirror.join(new);
                self.subscribe(name, ticket);
            }
            Entry::Leave(old) => {
                if let Some(name) = mirror.leave(&old) {
                    self.command(&[if name.is_pattern { b"PUNSUBSCRIBE" } else { b"UNSUBSCRIBE" }, &name.text]);
                    self.ledger.purposes.push(Purpose::Unsubscribe);
                }
            }
            Entry::Flush(number, reply) => self.ping(Purpose::Flush(number, reply)),
            Entry::Idle(reply) => self.ping(Purpose::Idle(reply)),
            Entry::Restore(name) => self.subscribe(name.clone(), mirror.expect(name)),
            Entry::Restored => self.ping(Purpose::Restored),
        }
    }

    fn subscribe(&mut self, name: Name, ticket: u64) {
        self.command(&[if name.is_pattern { b"PSUBSCRIBE" } else { b"SUBSCRIBE" }, &name.text]);
        self.ledger.purposes.push(Purpose::Subscribe(name, ticket));
    }

    pub fn ping(&mut self, purpose: Purpose) {
        self.command(&[b"PING"]);
        self.ledger.purposes.push(purpose);
    }

    fn publish(&mut self, run: &Run) {
        for (channel, data) in run.iter() {
            self.command(&[b"PUBLISH", channel, data]);
            match self.ledger.purposes.last_mut() {
                Some(Purpose::Publishes(count)) => *count += 1,
                _ => self.ledger.purposes.push(Purpose::Publishes(1)),
            }
            if data.len().max(channel.len()) >= MAY_BE_TORN {
                self.ping(Purpose::Ping);
            }
        }
        self.ledger.load.add(run.load);
    }

    #[inline]
    fn command(&mut self, words: &[&[u8]]) {
        let len = words.iter().map(|word| word.len()).sum();
        let mut command = Cmd::with_capacity(words.len(), len);
        words.iter().for_each(|word| redis::RedisWrite::write_arg(&mut command, word));
        self.commands.add_command(command);
        self.ledger.bytes += OVERHEAD + len;
    }
}
