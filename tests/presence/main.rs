//! Presence, on every URL that this build has.

#[path = "../support/child.rs"]
mod child;
#[cfg(feature = "redis")]
#[path = "../support/cluster.rs"]
mod cluster;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/wait.rs"]
mod wait;

mod behaviour;
#[cfg(feature = "ipc")]
mod bus;
mod closing;
#[cfg(feature = "redis")]
mod redis;
#[allow(dead_code, reason = "each URL's tests use a part")]
mod worker;

use std::collections::BTreeMap;
use std::time::Duration;

use pubsub::{
    Broker, ConnectOptions, Error, Failure, Mailbox, MailboxOptions, Presence, PresenceChange, PresenceEntry,
    PresenceEvent, PresenceWatch,
};
use wait::eventually;

const PATIENCE: Duration = Duration::from_secs(60);
/// With this heartbeat nothing expires during a test, and nothing is put right by a periodic check.
const NEVER: Duration = Duration::from_secs(3600);

fn connect_beating(url: &str, heartbeat: Duration) -> Broker {
    let broker = Broker::connect_with(url, ConnectOptions::new().heartbeat(heartbeat).close_timeout(PATIENCE)).unwrap();
    broker.on_status(|_, _| ());
    broker
}

fn connect(url: &str) -> Broker {
    connect_beating(url, NEVER)
}

fn show(entry: &PresenceEntry) -> String {
    format!("{}={}", entry.key().escape_ascii(), entry.value().escape_ascii())
}

fn list(room: &Presence) -> Vec<String> {
    room.list().unwrap().iter().map(show).collect()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, Failure>, error: Error, words: &str) {
    let failure = outcome.unwrap_err();
    assert!(failure.error() == error && failure.text().contains(words), "{failure:?}");
}

/// A watcher that adds up its events, and checks that each can follow those before it.
struct Tally {
    watch: PresenceWatch,
    mailbox: Mailbox,
    entries: BTreeMap<u64, String>,
    events: usize,
}

impl Tally {
    fn new(broker: &Broker, room: impl AsRef<[u8]>) -> Self {
        Self::with_options(broker, room, MailboxOptions::new())
    }

    fn with_options(broker: &Broker, room: impl AsRef<[u8]>, options: MailboxOptions) -> Self {
        let (room, mailbox) = (broker.presence(room).unwrap(), broker.mailbox(options));
        mailbox.on_gap(|_| std::process::abort());
        let watch = room.watch_with(&mailbox).unwrap();
        room.flush(PATIENCE).unwrap();
        Self { watch, mailbox, entries: BTreeMap::new(), events: 0 }
    }

    fn next_within(&mut self, timeout: Duration) -> Option<String> {
        let event = PresenceEvent::decode(self.mailbox.receive_timeout(timeout).ok()?.data()).unwrap();
        let (id, shown) = (event.entry.id(), show(&event.entry));
        match event.kind {
            PresenceChange::Join => assert_eq!(self.entries.insert(id, shown.clone()), None),
            PresenceChange::Update => assert_ne!(self.entries.insert(id, shown.clone()).unwrap(), shown),
            PresenceChange::Leave => assert_eq!(self.entries.remove(&id).unwrap(), shown),
        }
        self.events += 1;
        Some(format!("{:?} {shown}", event.kind))
    }

    #[track_caller]
    fn take(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.next_within(PATIENCE).expect("an event comes")).collect()
    }

    /// Takes events until they add up to these entries, in any order.
    #[track_caller]
    fn reach(&mut self, expected: &[impl AsRef<str>]) {
        let mut expected: Vec<_> = expected.iter().map(AsRef::as_ref).collect();
        expected.sort_unstable();
        let is_reached = |entries: &BTreeMap<u64, String>| {
            let mut have: Vec<_> = entries.values().collect();
            have.sort_unstable();
            have == expected
        };
        while self.entries.len() != expected.len() || !is_reached(&self.entries) {
            assert!(
                self.next_within(PATIENCE).is_some(),
                "{:.2000} is not {expected:?}",
                format!("{:?}", self.entries)
            );
        }
    }
}

const NOBODY: &[&str] = &[];
