//! `Broker::connect`, against real servers on loopback.

#![cfg(feature = "redis")]

#[path = "../support/mod.rs"]
mod support;

mod access;
mod behaviour;
mod outages;
mod peers;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use pubsub::{Broker, ConnectOptions, Error, Failure, Mailbox, MailboxOptions, Message, Status};
use support::{Connection, RedisServer};

/// Turns what never happens into a failure instead of a hang.
const PATIENCE: Duration = Duration::from_secs(30);

/// A broker, with what its hooks have heard.
struct Watched {
    broker: Broker,
    statuses: mpsc::Receiver<(Status, String)>,
    failures: mpsc::Receiver<Failure>,
}

impl Watched {
    fn connect(url: &str) -> Self {
        Self::connect_with(url, ConnectOptions::new())
    }

    fn connect_with(url: &str, options: ConnectOptions) -> Self {
        let broker = Broker::connect_with(url, options).unwrap();
        let ((status, statuses), (failure, failures)) = (mpsc::channel(), mpsc::channel());
        broker.on_status(move |new, cause| drop(status.send((new, cause.to_owned()))));
        broker.on_error(move |new, _| drop(failure.send(new.clone())));
        Self { broker, statuses, failures }
    }

    /// Waits for the next status, and returns its cause.
    #[track_caller]
    fn expect_status(&self, expected: Status) -> String {
        let (status, cause) = self.statuses.recv_timeout(PATIENCE).expect("the status changes");
        assert_eq!(status, expected, "{cause}");
        cause
    }

    #[track_caller]
    fn expect_failure(&self, error: Error, part: &str) {
        assert_failure(&self.failures.recv_timeout(PATIENCE).expect("the error hook is called"), error, part);
    }
}

impl std::ops::Deref for Watched {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

#[track_caller]
fn assert_failure(failure: &Failure, error: Error, part: &str) {
    assert!(failure.error() == error && failure.text().contains(part), "{failure:?} is not {error:?} with {part:?}");
}

fn subscribed(broker: &Broker, channel: &str) -> Mailbox {
    let mailbox = broker.mailbox(MailboxOptions::new());
    mailbox.subscribe(channel).unwrap();
    mailbox
}

/// `channel=data`, or `pattern>channel=data`.
fn show(message: &Message) -> String {
    let pattern = message.pattern().map(|pattern| format!("{}>", pattern.escape_ascii())).unwrap_or_default();
    format!("{pattern}{}={}", message.channel().escape_ascii(), message.data().escape_ascii())
}

fn waiting(mailbox: &Mailbox) -> Vec<String> {
    std::iter::from_fn(|| mailbox.try_receive().ok()).map(|message| show(&message)).collect()
}

/// Everything that the server had for the mailbox by now.
#[track_caller]
fn received(broker: &Broker, mailbox: &Mailbox) -> Vec<String> {
    broker.flush(PATIENCE).unwrap();
    waiting(mailbox)
}

fn server_channels(admin: &mut Connection) -> Vec<String> {
    let names = admin.call(&["PUBSUB", "CHANNELS"]);
    let mut names: Vec<_> = names.items().iter().map(|name| name.bytes().escape_ascii().to_string()).collect();
    names.sort();
    names
}

fn server_patterns(admin: &mut Connection) -> i64 {
    admin.call(&["PUBSUB", "NUMPAT"]).integer()
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}
