//! `Broker::peers` and the `pubsub` command, with real processes, on buses and servers of the tests' own.

#![cfg(all(feature = "ipc", feature = "redis", feature = "server", target_os = "linux"))]

mod arguments;
#[path = "../support/child.rs"]
mod child;
mod kept;
mod messages;
mod metrics;
mod peers;
mod process;
#[path = "../support/mod.rs"]
mod support;
mod top;

use std::time::{Duration, Instant};

use process::{Process, pubsub, worker};
use pubsub::{Broker, ConnectOptions, Mailbox, MailboxOptions, Peer};
use serde_json::{Value, json};
use support::{RedisServer, Scratch};

/// Turns what never happens into a failure instead of a hang.
const PATIENCE: Duration = Duration::from_secs(60);
/// For a mailbox that is to be full, and never stalled.
const SMALL: MailboxOptions = MailboxOptions::new().max_messages(4).block_timeout(Duration::MAX);

/// A bus in a directory of its own, which goes with it.
struct Bus {
    url: String,
    scratch: Scratch,
}

impl Bus {
    fn new() -> Self {
        let scratch = Scratch::new(&format!("{:x}", fastrand::u64(..)));
        Self { url: format!("ipc://{}", scratch.path("bus")), scratch }
    }

    fn join(&self, name: &str) -> Broker {
        named(&self.url, name)
    }
}

fn named(url: &str, name: &str) -> Broker {
    let broker = Broker::connect_with(url, ConnectOptions::new().name(name)).unwrap();
    broker.on_error(|_, _| {});
    broker
}

fn subscribed(broker: &Broker, channel: &str, options: MailboxOptions) -> Mailbox {
    let mailbox = broker.mailbox(options);
    mailbox.subscribe(channel).unwrap();
    mailbox.flush(PATIENCE).unwrap();
    mailbox
}

/// Waits until `look` finds something.
#[track_caller]
fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(start.elapsed() < PATIENCE, "it never happened"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until another member of the bus has this subscription.
fn await_subscriber(broker: &Broker, name: &str) {
    let has_it = |peer: &Peer| peer.clients.iter().any(|client| client.subscriptions.iter().any(|it| it == name));
    eventually(|| broker.peers(PATIENCE).unwrap().into_iter().find(|peer| !peer.is_self && has_it(peer)));
}

/// Runs `work` while another thread publishes as fast as it may. `work` drops whatever holds that thread up.
fn while_flooding<T>(broker: &Broker, channel: &str, work: impl FnOnce() -> T) -> T {
    let (running, stopped) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(1)) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                (0..200).for_each(|_| _ = broker.publish(channel, "12345678").unwrap());
            }
        });
        let _running = running;
        work()
    })
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|cause| panic!("{cause} in {line:?}"))
}
