//! The broker and a live Redis server are given the same commands, and must give the same answers.

mod support;

use std::fmt;
use std::sync::mpsc;

use fastrand::Rng;
use pubsub::{Broker, Client, Error, Mailbox, MailboxOptions, Message};
use support::{Connection, RedisServer, Reply};

/// Bytes that a failure prints legibly.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Bytes(Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

impl From<&Reply> for Bytes {
    fn from(reply: &Reply) -> Self {
        Self(reply.bytes().to_vec())
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Delivery {
    pattern: Option<Bytes>,
    channel: Bytes,
    data: Bytes,
}

impl From<&Message> for Delivery {
    fn from(message: &Message) -> Self {
        Self {
            pattern: message.pattern().map(|pattern| Bytes(pattern.to_vec())),
            channel: Bytes(message.channel().to_vec()),
            data: Bytes(message.data().to_vec()),
        }
    }
}

impl From<&Reply> for Delivery {
    fn from(push: &Reply) -> Self {
        let (pattern, channel, data) = match push.items() {
            [kind, channel, data] if kind.bytes() == b"message" => (None, channel, data),
            [kind, pattern, channel, data] if kind.bytes() == b"pmessage" => (Some(pattern.into()), channel, data),
            _ => panic!("not a message: {push:?}"),
        };
        Self { pattern, channel: channel.into(), data: data.into() }
    }
}

/// The order among matching patterns is unspecified; where the channel's delivery stands is not.
fn with_patterns_sorted(mut deliveries: Vec<Delivery>) -> Vec<Delivery> {
    for run in deliveries.split_mut(|delivery| delivery.pattern.is_none()) {
        run.sort();
    }
    deliveries
}

enum Subscriber {
    Callback(Client, mpsc::Receiver<Delivery>),
    Mailbox(Mailbox),
}

impl Subscriber {
    fn new(broker: &Broker, mailbox: bool) -> Self {
        if mailbox {
            return Self::Mailbox(broker.mailbox(MailboxOptions::default()));
        }
        let (sender, receiver) = mpsc::channel();
        let client = broker.client(move |message: &Message| sender.send(message.into()).unwrap());
        Self::Callback(client, receiver)
    }

    fn client(&self) -> &Client {
        match self {
            Self::Callback(client, _) => client,
            Self::Mailbox(mailbox) => mailbox,
        }
    }

    fn drain(&self) -> Vec<Delivery> {
        match self {
            Self::Callback(_, receiver) => receiver.try_iter().collect(),
            Self::Mailbox(mailbox) => std::iter::from_fn(|| match mailbox.try_receive() {
                Ok(message) => Some(Delivery::from(&*message)),
                Err(Error::Timeout) => None,
                Err(error) => panic!("the mailbox failed: {error}"),
            })
            .collect(),
        }
    }
}

/// One broker and one server, with the same clients on each. Every method asserts that they agree.
struct Twins {
    broker: Broker,
    clients: Vec<(Subscriber, Connection)>,
    control: Connection,
    server: RedisServer,
    seed: u64,
}

impl Twins {
    fn new(seed: u64, clients: usize) -> Self {
        let broker = Broker::new();
        let server = RedisServer::start(&[]);
        let clients = (0..clients).map(|i| (Subscriber::new(&broker, i % 2 == 1), server.connect())).collect();
        Self { broker, clients, control: server.connect(), server, seed }
    }

    /// Runs (P)SUBSCRIBE or (P)UNSUBSCRIBE; the latter with no name removes everything.
    fn change(&mut self, who: usize, verb: &str, name: Option<&Bytes>) {
        let (subscriber, connection) = &mut self.clients[who];
        let client = subscriber.client();
        let ours = match (verb, name) {
            ("SUBSCRIBE", Some(name)) => client.subscribe(&name.0),
            ("PSUBSCRIBE", Some(name)) => client.psubscribe(&name.0),
            ("UNSUBSCRIBE", Some(name)) => client.unsubscribe(&name.0),
            ("PUNSUBSCRIBE", Some(name)) => client.punsubscribe(&name.0),
            ("UNSUBSCRIBE", None) => client.unsubscribe_all(),
            ("PUNSUBSCRIBE", None) => client.punsubscribe_all(),
            _ => unreachable!("{verb} {name:?}"),
        };
        connection.send(&command(&[verb], name));
        let theirs = connection.drain().last().unwrap().items()[2].integer();
        assert_eq!(ours.unwrap() as i64, theirs, "{verb} {name:?}, seed {}", self.seed);
    }

    fn replace_client(&mut self, who: usize, mailbox: bool) {
        let fresh = (Subscriber::new(&self.broker, mailbox), self.server.connect());
        let (_, mut connection) = std::mem::replace(&mut self.clients[who], fresh);
        connection.send(&["QUIT"]);
        assert_eq!(connection.read_until_closed(), b"+OK\r\n");
    }

    fn publish(&mut self, channel: &Bytes, data: &[u8]) -> usize {
        let count = self.broker.publish(&channel.0, data).unwrap();
        let their_count = self.control.call(&[b"PUBLISH", &channel.0[..], data]).integer();
        for (subscriber, connection) in &mut self.clients {
            let ours = with_patterns_sorted(subscriber.drain());
            let theirs = with_patterns_sorted(connection.drain().iter().map(Delivery::from).collect());
            assert_eq!(ours, theirs, "deliveries of {channel:?}, seed {}", self.seed);
        }
        assert_eq!(count as i64, their_count, "PUBLISH {channel:?}, seed {}", self.seed);
        count
    }

    fn channels(&mut self, pattern: Option<&Bytes>) -> usize {
        let ours = match pattern {
            Some(pattern) => self.broker.channels_matching(&pattern.0).unwrap(),
            None => self.broker.channels(),
        };
        let mut ours: Vec<Bytes> = ours.into_iter().map(Bytes).collect();
        let reply = self.control.call(&command(&["PUBSUB", "CHANNELS"], pattern));
        let mut theirs: Vec<Bytes> = reply.items().iter().map(Bytes::from).collect();
        ours.sort();
        theirs.sort();
        assert_eq!(ours, theirs, "CHANNELS {pattern:?}, seed {}", self.seed);
        ours.len()
    }

    fn numsub(&mut self, channel: &Bytes) {
        let ours = self.broker.numsub(&channel.0).unwrap();
        let reply = self.control.call(&command(&["PUBSUB", "NUMSUB"], Some(channel)));
        assert_eq!(ours as i64, reply.items()[1].integer(), "NUMSUB {channel:?}, seed {}", self.seed);
    }

    fn numpat(&mut self) {
        let theirs = self.control.call(&["PUBSUB", "NUMPAT"]).integer();
        assert_eq!(self.broker.numpat() as i64, theirs, "NUMPAT, seed {}", self.seed);
    }
}

fn command<'a>(words: &[&'a str], name: Option<&'a Bytes>) -> Vec<&'a [u8]> {
    words.iter().map(|word| word.as_bytes()).chain(name.map(|name| &name.0[..])).collect()
}

/// Bytes that mean something to a pattern, to C, to RESP or to UTF-8, and a few that do not.
const ALPHABET: &[u8] = b"aaabbcAz.-^]][[\\\\**?!{},/\0\r\n\x7f\x80\xc3\xa9\xff";

/// Shared between patterns, and overlapping each other, to exercise an index built on literals.
const WORDS: &[&str] = &["a", "ab", "aba", "abab", ".", ".17.", "sensor.", ".temp", "building.floor.temperature."];

fn noise(rng: &mut Rng, longest: usize) -> Vec<u8> {
    (0..rng.usize(..=longest)).map(|_| *rng.choice(ALPHABET).unwrap()).collect()
}

/// A piece of a pattern, and some text that it has a fair chance of matching.
fn piece(rng: &mut Rng) -> (Vec<u8>, Vec<u8>) {
    let [x, y, z] = [(); 3].map(|()| *rng.choice(ALPHABET).unwrap());
    let near = vec![*rng.choice(&[x, y, z]).unwrap()];
    let word = rng.choice(WORDS).unwrap().as_bytes().to_vec();
    match rng.u8(..16) {
        0..4 => (word.clone(), word),
        4..7 => (b"*".to_vec(), noise(rng, 3)),
        7 => (b"*".to_vec(), word),
        8 => (b"?".to_vec(), near),
        9 => (vec![b'\\', x], vec![x]),
        10 => (vec![b'[', x, b'-', y, b']'], near),
        11 => (vec![b'[', b'^', x, y, b']'], near),
        12 => ([b"[", &[x, y][..rng.usize(..=2)], &noise(rng, 3)].concat(), near),
        13 => (vec![b'[', x, y, b']'], near),
        _ => (vec![x], vec![x]),
    }
}

/// A pattern, and a channel that matches it or nearly does.
fn pattern_and_channel(rng: &mut Rng) -> (Bytes, Bytes) {
    let (pattern, mut channel): (Vec<_>, Vec<_>) = (0..rng.usize(..=6)).map(|_| piece(rng)).unzip();
    let pattern = pattern.concat();
    // What the server makes of a range that crosses 0x80 depends on its platform's `char`.
    if pattern.windows(3).any(|range| range[1] == b'-' && (range[0] ^ range[2]) >= 0x80) {
        return pattern_and_channel(rng);
    }
    if let Some(part) = rng.choice(&mut channel).filter(|_| rng.u8(..4) == 0) {
        *part = noise(rng, 2);
    }
    (Bytes(pattern), Bytes(channel.concat()))
}

#[test]
fn random_commands_from_several_clients_get_the_servers_answers() {
    const CLIENTS: usize = 4;
    let mut delivered = 0;
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let mut twins = Twins::new(seed, CLIENTS);
        // Few names, so that clients collide; and some are both a channel and a pattern.
        let (mut patterns, mut channels): (Vec<_>, Vec<_>) = (0..3 + seed).map(|_| pattern_and_channel(rng)).unzip();
        patterns.extend([Bytes(b"*".to_vec()), Bytes(Vec::new())]);
        channels.extend_from_slice(&patterns[patterns.len() - 3..]);

        for _ in 0..1000 {
            let who = rng.usize(..CLIENTS);
            let (pattern, channel) = (rng.choice(&patterns).unwrap(), rng.choice(&channels).unwrap());
            match rng.u8(..100) {
                0..16 => twins.change(who, "SUBSCRIBE", Some(channel)),
                16..32 => twins.change(who, "PSUBSCRIBE", Some(pattern)),
                32..41 => twins.change(who, "UNSUBSCRIBE", Some(channel)),
                41..50 => twins.change(who, "PUNSUBSCRIBE", Some(pattern)),
                50 => twins.change(who, "UNSUBSCRIBE", None),
                51 => twins.change(who, "PUNSUBSCRIBE", None),
                52 => twins.replace_client(who, rng.bool()),
                53..57 => _ = twins.channels(None),
                57..62 => _ = twins.channels(Some(pattern)),
                62..67 => twins.numsub(channel),
                67..71 => twins.numpat(),
                _ => delivered += twins.publish(channel, &noise(rng, 12).repeat(1 << rng.u8(..8))),
            }
        }
    }
    assert!(delivered > 5000, "only {delivered} deliveries were compared");
}

#[test]
fn random_patterns_match_the_channels_that_the_server_says() {
    let (mut delivered, mut listed) = (0, 0);
    for seed in 100..108 {
        let rng = &mut Rng::with_seed(seed);
        let mut twins = Twins::new(seed, 1);
        let cases: Vec<_> = (0..400).map(|_| pattern_and_channel(rng)).collect();
        for (pattern, channel) in &cases {
            twins.change(0, "PSUBSCRIBE", Some(pattern));
            twins.change(0, "SUBSCRIBE", Some(channel));
        }
        for (pattern, channel) in &cases {
            delivered += twins.publish(channel, b"") - 1;
            listed += twins.channels(Some(pattern));
        }
    }
    assert!(delivered > 5000 && listed > 5000, "only {delivered} and {listed} matches were compared");
}

#[test]
fn pattern_edge_cases_have_the_servers_recorded_answers() {
    let table = include_str!("data/redis-patterns.jsonl");
    assert!(!table.is_empty());
    for line in table.lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let (pattern, channel) = (case["pattern"].as_str().unwrap(), case["channel"].as_str().unwrap());
        let matches = usize::from(case["match"].as_bool().unwrap());

        let broker = Broker::new();
        let subscriber = Subscriber::new(&broker, false);
        subscriber.client().psubscribe(pattern).unwrap();
        assert_eq!(broker.publish(channel, b"").unwrap(), matches, "{line}");
        assert_eq!(subscriber.drain().len(), matches, "{line}");
        subscriber.client().subscribe(channel).unwrap();
        assert_eq!(broker.channels_matching(pattern).unwrap().len(), matches, "{line}");
    }
}
