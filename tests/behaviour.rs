//! Plays the tables of behaviour cases, whose heads explain their steps.

#[path = "support/child.rs"]
mod child;
mod support;
#[path = "support/wait.rs"]
mod wait;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pubsub::{
    Broker, Client, ConnectOptions, Error, Failure, Mailbox, MailboxOptions, Message, Overflow, OwnedMessage,
};
use pubsub::{Joined, Presence, PresenceEntry, PresenceWatch, Service};
use {child::Child, wait::eventually};

const PATIENCE: Duration = Duration::from_secs(30);
const TABLES: [&str; 2] = [include_str!("data/behaviour.txt"), include_str!("data/together.txt")];
const ON_PURPOSE: &str = "this is failing on purpose";

#[test]
fn in_memory() {
    play("memory", |case| format!("memory://case-{case}"));
}

#[test]
#[cfg(feature = "ipc")]
fn on_a_bus() {
    let scratch = support::Scratch::new("behaviour");
    play("ipc", |case| format!("ipc://{}", scratch.path(&case.to_string())));
}

#[test]
#[cfg(feature = "redis")]
fn on_redis() {
    let server = support::RedisServer::start(&[]);
    play("redis", |_| server.url());
}

/// Each case runs on a thread that is named after it, so that a failure says which it was.
fn play(kind: &str, url: impl Fn(usize) -> String) {
    let (mut played, mut failed) = (0, 0);
    for (number, case) in TABLES.iter().flat_map(|table| table.split("\ncase ").skip(1)).enumerate() {
        let (title, steps) = case.split_once('\n').unwrap();
        if title.split(' ').next().unwrap().split(',').any(|named| named == kind) {
            let url = url(number);
            let case = thread::Builder::new().name(format!("{kind}: {title}")).spawn(move || {
                let mut case = Case::new(&url, if steps.contains("signal KILL") { 1 } else { 5 }, false);
                steps
                    .lines()
                    .filter(|line| !line.is_empty() && !line.starts_with('#'))
                    .for_each(|line| case.step(line));
                if !steps.contains("\nsignal ") {
                    assert_eq!(*case.reported.lock().unwrap(), case.expected_reports);
                }
            });
            failed += usize::from(case.unwrap().join().is_err());
            played += 1;
        }
    }
    assert!(played > 0 && failed == 0, "{failed} of {played} cases failed");
}

crate::in_the_child!(be_the_worker);

/// `order` has the heartbeat in seconds, and the URL.
fn be_the_worker(order: &str) {
    let (heartbeat, url) = order.split_once(' ').unwrap();
    let mut case = Case::new(url, heartbeat.parse().unwrap(), true);
    for line in std::io::stdin().lines() {
        case.step(line.unwrap().leak());
        println!("ok");
    }
    std::process::exit(0);
}

type Items = Arc<Mutex<VecDeque<String>>>;

enum Receiver {
    Mailbox(Mailbox),
    Callback(Client),
    Service {
        _service: Service,
    },
    Watch {
        _watch: PresenceWatch,
    },
    /// A service or a watch that has been closed.
    Ended,
}

struct Case {
    clients: HashMap<&'static str, (Receiver, Items)>,
    members: HashSet<&'static str>,
    entries: HashMap<&'static str, (Joined, Presence)>,
    near: Broker,
    far: Broker,
    started: Option<JoinHandle<()>>,
    reported: Arc<Mutex<HashSet<String>>>,
    expected_reports: HashSet<String>,
    worker: Option<Child>,
    order_for_worker: String,
}

impl Case {
    fn new(url: &str, heartbeat: u64, is_worker: bool) -> Self {
        let reported = Arc::<Mutex<HashSet<String>>>::default();
        let connect = || {
            let options = ConnectOptions::new().heartbeat(Duration::from_secs(heartbeat));
            let (broker, reported) = (Broker::connect_with(url, options).unwrap(), reported.clone());
            broker.on_error(move |failure, _| _ = reported.lock().unwrap().insert(word_for(failure.error())));
            broker
        };
        let near = connect();
        Self {
            clients: HashMap::new(),
            members: HashSet::new(),
            entries: HashMap::new(),
            far: if is_worker { near.clone() } else { connect() },
            near,
            started: None,
            reported,
            expected_reports: HashSet::new(),
            worker: None,
            order_for_worker: format!("{heartbeat} {url}"),
        }
    }

    fn step(&mut self, line: &'static str) {
        let check = |actual: String, expected: &str| assert_eq!(actual, expected, "in `{line}`");
        let check_count = |count: pubsub::Result<usize>, expected| {
            check(count.map_or_else(word_for, |count| count.to_string()), expected);
        };
        match *line.split(' ').collect::<Vec<_>>() {
            [kind @ ("mailbox" | "callback"), name, ref options @ ..] => self.make(kind, name, "", options),
            ["serve", name, channel, ref options @ ..] => self.make("serve", name, channel, options),
            [call, name, text, count] if call.ends_with("subscribe") => {
                check_count(self.change(call, name, text), count)
            }
            ["close", name] => self.close(name),
            ["publish", channel, result, ref payloads @ ..] => {
                payloads.iter().for_each(|data| check_count(self.near.publish(channel, data), result));
                self.settle();
            }
            ["send", channel, ref payloads @ ..] => {
                self.sender(channel, payloads)();
                self.settle();
            }
            ["start", channel, ref payloads @ ..] => self.started = Some(thread::spawn(self.sender(channel, payloads))),
            ["finish"] => {
                self.started.take().unwrap().join().unwrap();
                self.settle();
            }
            ["sleep", time] => thread::sleep(Duration::from_millis(time.parse().unwrap())),
            ["expect", name, ref items @ ..] => items.iter().for_each(|item| check(self.next(name, item), item)),
            ["dropped", name, count] => check(self.client(name).dropped().to_string(), count),
            ["queued", name, messages, bytes] => {
                let queued = self.client(name).queued();
                check(format!("{} {}", queued.messages, queued.bytes), &format!("{messages} {bytes}"));
            }
            ["numsub", channel, count] => check_count(self.near.numsub(channel), count),
            ["numpat", count] => check(self.near.numpat().to_string(), count),
            ["reported", kind] => {
                eventually(|| self.reported.lock().unwrap().contains(kind));
                self.expected_reports.insert(kind.into());
            }
            ["far", ..] => {
                std::mem::swap(&mut self.near, &mut self.far);
                self.step(&line["far ".len()..]);
                std::mem::swap(&mut self.near, &mut self.far);
            }
            ["worker", ..] => {
                self.worker
                    .get_or_insert_with(|| Child::start_with(&self.order_for_worker))
                    .obey(&line["worker ".len()..]);
            }
            ["signal", "KILL"] => drop(self.worker.take().unwrap()),
            ["signal", "STOP"] => self.worker.as_ref().unwrap().freeze(),
            ["signal", "CONT"] => self.worker.as_ref().unwrap().thaw(),
            ["share", count, ref names @ ..] => self.share(count.parse().unwrap(), names),
            ["request", channel, data, result] => {
                let timeout = if result == "timeout" { Duration::from_millis(200) } else { PATIENCE };
                check(self.near.request(channel, data, timeout).map_or_else(word_for_failure, text_of), result);
            }
            ["gather", channel, data, ref results @ ..] => {
                let timeout = if results.last() == Some(&"timeout") { Duration::from_secs(1) } else { PATIENCE };
                let gathered = self.near.gather(channel, data, timeout);
                let mut words: Vec<_> = gathered.replies.into_iter().map(text_of).collect();
                words.sort();
                words.extend(gathered.failure.map(word_for_failure));
                check(words.join(" "), &results.join(" "));
            }
            ["join", name, room, key, value] => {
                let room = self.near.presence(room).unwrap();
                self.entries.insert(name, (room.join(key, value).unwrap(), room.clone()));
                room.flush(PATIENCE).unwrap();
            }
            ["update", name, value] => {
                let (joined, room) = &self.entries[name];
                joined.update(value).and_then(|()| room.flush(PATIENCE)).unwrap();
            }
            ["watch", name, room] => self.watch(name, &self.near.presence(room).unwrap()),
            ["present", room, ref items @ ..] => eventually(|| {
                let present: Vec<_> = self.near.presence(room).unwrap().list().unwrap().iter().map(item_of).collect();
                present.len() == items.len() && items.iter().all(|item| present.iter().any(|each| each == item))
            }),
            _ => panic!("`{line}` is no step"),
        }
    }

    fn change(&self, call: &str, name: &str, text: &str) -> pubsub::Result<usize> {
        let client = self.client(name);
        let count = match call {
            "subscribe" => client.subscribe(text),
            "psubscribe" => client.psubscribe(text),
            "path_subscribe" => client.path_subscribe(text),
            "unsubscribe" => client.unsubscribe(text),
            "punsubscribe" => client.punsubscribe(text),
            "path_unsubscribe" => client.path_unsubscribe(text),
            _ => panic!("`{call}` is no step"),
        };
        if self.members.contains(name) {
            client.flush(PATIENCE).unwrap();
        }
        count
    }

    fn close(&mut self, name: &str) {
        if let Some((joined, room)) = self.entries.remove(name) {
            drop(joined);
            return room.flush(PATIENCE).unwrap();
        }
        match &mut self.clients.get_mut(name).unwrap().0 {
            Receiver::Mailbox(mailbox) => mailbox.close(),
            Receiver::Callback(client) => client.close(),
            other => *other = Receiver::Ended,
        }
    }

    fn watch(&mut self, name: &'static str, room: &Presence) {
        let items = Items::default();
        let events = items.clone();
        let watch = room.watch(move |event| {
            events.lock().unwrap().push_back(format!("{:?}:{}", event.kind, item_of(&event.entry)).to_lowercase());
        });
        self.clients.insert(name, (Receiver::Watch { _watch: watch.unwrap() }, items));
        room.flush(PATIENCE).unwrap();
    }

    fn share(&self, count: usize, names: &[&str]) {
        let (mut had, mut turns) = (HashSet::new(), names.iter().cycle());
        eventually(|| {
            let item = self.next(turns.next().unwrap(), "empty");
            assert!(!item.contains('=') || had.insert(item), "a message came twice");
            had.len() == count
        });
    }

    fn make(&mut self, kind: &str, name: &'static str, channel: &str, words: &[&'static str]) {
        let (mut options, mut reply, mut fails, mut dies) = (MailboxOptions::new(), None, false, false);
        for word in words {
            match word.split_once('=').unwrap() {
                ("max_messages", count) => options = options.max_messages(count.parse().unwrap()),
                ("max_bytes", count) => options = options.max_bytes(count.parse().unwrap()),
                ("block_timeout", time) => {
                    options = options.block_timeout(Duration::from_millis(time.parse().unwrap()))
                }
                ("overflow", "block") => options = options.overflow(Overflow::Block),
                ("overflow", "drop_oldest") => options = options.overflow(Overflow::DropOldest),
                ("overflow", "drop_newest") => options = options.overflow(Overflow::DropNewest),
                ("overflow", "disconnect") => options = options.overflow(Overflow::Disconnect),
                ("latest", "1") => options = options.latest(true),
                ("reply", channel) => reply = Some((self.near.clone(), channel)),
                ("group", group) => (options, _) = (options.group(group), self.members.insert(name)),
                ("prefetch", count) => options = options.prefetch(count.parse().unwrap()),
                ("echo", "0") => options = options.echo(false),
                ("fails", "1") => fails = true,
                ("dies", "1") => dies = true,
                _ => panic!("`{word}` is no option"),
            }
        }
        let items = Items::default();
        let (messages, gaps) = (items.clone(), items.clone());
        if kind == "serve" {
            let service = self.near.serve(channel, options, move |request| {
                messages.lock().unwrap().push_back(item_for(request));
                // SAFETY: raise takes no pointer.
                assert!(!dies || unsafe { libc::raise(libc::SIGKILL) } == 0);
                if fails { Err(ON_PURPOSE) } else { Ok([name.as_bytes(), b":", request.data()].concat()) }
            });
            self.clients.insert(name, (Receiver::Service { _service: service.unwrap() }, items));
            return;
        }
        let receiver = match kind {
            "mailbox" => Receiver::Mailbox(self.near.mailbox(options)),
            _ => Receiver::Callback(self.near.client_with_options(options, move |message| {
                messages.lock().unwrap().push_back(item_for(message));
                reply.iter().for_each(|(near, channel)| _ = near.publish(channel, message.data()).unwrap());
                assert!(!fails, "{ON_PURPOSE}");
            })),
        };
        self.clients.insert(name, (receiver, items));
        self.client(name).on_gap(move |missed| {
            gaps.lock().unwrap().push_back(missed.map_or("gap:?".into(), |count| format!("gap:{count}")))
        });
    }

    fn client(&self, name: &str) -> &Client {
        match &self.clients[name].0 {
            Receiver::Mailbox(mailbox) => mailbox,
            Receiver::Callback(client) => client,
            _ => panic!("{name} is no client"),
        }
    }

    fn sender(&self, channel: &'static str, payloads: &[&'static str]) -> impl FnOnce() + use<> {
        self.near.flush(PATIENCE).unwrap();
        let (mut far, payloads) = (self.far.publisher(Default::default()).unwrap(), payloads.to_vec());
        move || payloads.iter().for_each(|data| _ = far.publish(channel, data).unwrap())
    }

    fn settle(&self) {
        self.far.flush(PATIENCE).and(self.near.flush(PATIENCE)).unwrap();
    }

    fn next(&self, name: &str, expected: &str) -> String {
        let (receiver, items) = &self.clients[name];
        let has_run_out = || items.lock().unwrap().is_empty();
        match receiver {
            Receiver::Mailbox(mailbox) if has_run_out() => {
                let received = mailbox.receive_timeout(self.started.as_ref().map_or(Duration::ZERO, |_| PATIENCE));
                items.lock().unwrap().push_back(received.map_or_else(word_for, |message| item_for(&message)));
            }
            _ if expected != "empty" => eventually(|| !has_run_out()),
            _ => {}
        }
        items.lock().unwrap().pop_front().unwrap_or("empty".into())
    }
}

fn item_for(message: &Message) -> String {
    let pattern = message.pattern().map_or(Vec::new(), |pattern| [pattern, b">"].concat());
    String::from_utf8([&pattern, message.channel(), b"=", message.data()].concat()).unwrap()
}

fn item_of(entry: &PresenceEntry) -> String {
    String::from_utf8([entry.key(), b"=", entry.value()].concat()).unwrap()
}

fn text_of(reply: OwnedMessage) -> String {
    String::from_utf8(reply.data().to_vec()).unwrap()
}

fn word_for_failure(failure: Failure) -> String {
    match failure.error() {
        Error::Timeout => "timeout".into(),
        Error::NoResponders => "no_responders".into(),
        Error::Remote if !failure.text().contains(ON_PURPOSE) => failure.text().into(),
        other => word_for(other),
    }
}

fn word_for(error: Error) -> String {
    match error {
        Error::Timeout => "empty".into(),
        Error::BufferFull => "buffer_full".into(),
        Error::HeldUp => "held_up".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}
