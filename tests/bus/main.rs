//! The machine bus, with real processes, on directories of the tests' own.

#![cfg(feature = "ipc")]

mod access;
mod behaviour;
mod child;
mod hosts;
mod loans;
#[path = "../support/child.rs"]
mod process;
mod processes;
mod protocol;
mod stream;
mod unread;
#[path = "../support/wait.rs"]
mod wait;

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pubsub::{Broker, ConnectOptions, Error, Failure, Mailbox, MailboxOptions, Overflow};
use wait::eventually;

/// Turns what never happens into a failure instead of a hang.
const PATIENCE: Duration = Duration::from_secs(60);

/// A mailbox that loses nothing.
const BLOCKING: MailboxOptions = MailboxOptions::new().overflow(Overflow::Block).block_timeout(Duration::MAX);

/// A bus in a directory of its own, which goes with it.
struct Bus(PathBuf);

impl Bus {
    fn new() -> Self {
        let path = std::env::temp_dir().join(format!("pubsub-test-{:x}", fastrand::u64(..)));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn url(&self) -> String {
        format!("ipc://{}", self.0.display())
    }

    fn join(&self) -> Member {
        self.join_with(ConnectOptions::new())
    }

    fn join_with(&self, options: ConnectOptions) -> Member {
        Member::new(Broker::connect_with(self.url(), options).unwrap())
    }

    fn files(&self) -> Vec<PathBuf> {
        std::fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

impl Drop for Bus {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// A broker, with what its error hook has heard.
struct Member {
    broker: Broker,
    failures: std::sync::Mutex<mpsc::Receiver<Failure>>,
}

impl Member {
    fn new(broker: Broker) -> Self {
        let (failure, failures) = mpsc::channel();
        broker.on_error(move |new, _| drop(failure.send(new.clone())));
        Self { broker, failures: failures.into() }
    }

    /// A mailbox whose subscription holds for every member.
    fn subscribed(&self, channel: &str, options: MailboxOptions) -> Mailbox {
        let mailbox = self.mailbox(options);
        mailbox.subscribe(channel).unwrap();
        mailbox.flush(PATIENCE).unwrap();
        mailbox
    }

    fn next_failure(&self) -> Failure {
        self.failures.lock().unwrap().recv_timeout(PATIENCE).expect("the error hook is called")
    }

    fn failures(&self) -> Vec<Failure> {
        self.failures.lock().unwrap().try_iter().collect()
    }

    #[track_caller]
    fn expect_members(&self, count: usize) {
        eventually(|| self.members() == Some(count));
    }
}

impl std::ops::Deref for Member {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

#[track_caller]
fn assert_failure(failure: &Failure, error: Error, part: &str) {
    assert!(failure.error() == error && failure.text().contains(part), "{failure:?} is not {error:?} with {part:?}");
}

/// The number that a report of drops ends with.
fn count_in(report: &str) -> u64 {
    report.rsplit(' ').next().unwrap().parse().unwrap_or_else(|_| panic!("no count in {report:?}"))
}

/// What waits in the mailbox, as `channel=data` or `pattern>channel=data`.
fn waiting(mailbox: &Mailbox) -> Vec<String> {
    let show = |message: pubsub::OwnedMessage| {
        let pattern = message.pattern().map(|pattern| format!("{}>", pattern.escape_ascii())).unwrap_or_default();
        format!("{pattern}{}={}", message.channel().escape_ascii(), message.data().escape_ascii())
    };
    std::iter::from_fn(|| mailbox.try_receive().ok()).map(show).collect()
}
