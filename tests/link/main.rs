//! `Broker::connect`, against real servers on loopback.

#![cfg(feature = "redis")]

#[path = "../support/cluster.rs"]
mod nodes;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/wait.rs"]
mod wait;

mod access;
mod behaviour;
mod bounds;
mod chaos;
mod cluster;
mod credentials;
mod echo;
mod gaps;
mod hosts;
mod managed;
mod outages;
mod pace;
mod peers;
mod refusals;
mod sentinel;
mod tls;
mod together;

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use pubsub::{Broker, ConnectOptions, Error, Failure, Mailbox, MailboxOptions, Message, Status};
use support::{Connection, RedisServer, Scratch};
use wait::eventually;

/// Turns what never happens into a failure instead of a hang.
const PATIENCE: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_millis(400);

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

/// A mailbox that shows its gaps among its messages: `gap 3`, or `gap` for one of unknown size.
struct Marked {
    mailbox: Mailbox,
    seen: Arc<Mutex<Vec<String>>>,
}

impl Marked {
    fn new(mailbox: Mailbox) -> Self {
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let noted = seen.clone();
        mailbox.on_gap(move |missed| {
            noted.lock().unwrap().push(missed.map_or("gap".into(), |count| format!("gap {count}")))
        });
        Self { mailbox, seen }
    }

    /// What has come since the last call.
    fn events(&self) -> Vec<String> {
        while let Ok(message) = self.mailbox.try_receive() {
            self.seen.lock().unwrap().push(show(&message));
        }
        std::mem::take(&mut self.seen.lock().unwrap())
    }

    /// Waits, without a word to the server, until a gap and nothing else has come.
    #[track_caller]
    fn expect_gap(&self) {
        let mut events = Vec::new();
        eventually(|| {
            events = self.events();
            !events.is_empty()
        });
        assert_eq!(events, ["gap"]);
    }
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

/// Every password in these tests has "sesame" in it.
#[track_caller]
fn assert_refused(url: &str, options: ConnectOptions, error: Error, part: &str) {
    let failure = Broker::connect_with(url, options).unwrap_err();
    assert_failure(&failure, error, part);
    assert!(!format!("{failure:?}").contains("sesame"), "{failure:?}");
}

#[track_caller]
fn assert_works(broker: &Broker) {
    let mailbox = subscribed(broker, "a");
    broker.publish("a", "1").unwrap();
    broker.publish("a", vec![b'x'; 2 << 20]).unwrap();
    let all = received(broker, &mailbox);
    assert_eq!((&*all[0], all[1].len()), ("a=1", 2 + (2 << 20)));
    assert!(!format!("{broker:?}").contains("sesame"));
}

fn with_login(server: &RedisServer, login: &str) -> String {
    server.url().replace("://", &format!("://{login}@"))
}

fn text(admin: &mut Connection, command: &[&str]) -> String {
    String::from_utf8_lossy(admin.call(command).bytes()).into()
}

/// How often the server has run a command.
fn calls(admin: &mut Connection, command: &str) -> usize {
    let all = text(admin, &["INFO", "commandstats"]);
    let after = all.split_once(&format!("cmdstat_{command}:calls=")).map(|(_, after)| after);
    after.map_or(0, |after| after.split(',').next().unwrap().parse().unwrap())
}

/// A server that is running a script, and answers most commands with BUSY, until this is dropped.
struct Busy(Connection, Connection);

impl Busy {
    fn begin(server: &RedisServer) -> Self {
        let (mut spinning, mut other) = (server.connect(), server.connect());
        other.call(&["CONFIG", "SET", "lua-time-limit", "10"]);
        spinning.send(&["EVAL", "for turn = 1, 1e10 do end", "0"]);
        eventually(|| matches!(other.call(&["PING"]), support::Reply::Error(_)));
        Self(spinning, other)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.1.call(&["SCRIPT", "KILL"]);
        self.0.read();
    }
}

/// Runs the calling test again in a process of its own, with `environment`, and there runs `test`.
fn alone(environment: &[(&str, &str)], test: impl FnOnce()) {
    if std::env::var_os("PUBSUB_TEST_ALONE").is_some() {
        return test();
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    let output = again.env("PUBSUB_TEST_ALONE", "1").envs(environment.iter().copied()).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success() && out.contains("1 passed"), "{}: {out}{errors}", output.status);
}

/// Forks, and checks that `is_sound` holds in the child. Only a test that runs [`alone`] may.
fn in_child(is_sound: impl FnOnce() -> bool) {
    // SAFETY: the other threads are the library's, which is made to be forked under, or wait in a read.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let code = i32::from(!is_sound());
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(code) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
