//! The listener and a live Redis server get the same bytes, cut at random, and must give the same replies.

use fastrand::Rng;

use super::support::RedisServer;
use super::*;

const PASSWORD: &str = "sesame";
const CHANNELS: &[&[u8]] = &[b"a", b"b", b"ab", b"A", b"", b"news.1", b"a b", b"\r\n", b"\0\xff", b"*", b"'\"\\"];
const PATTERNS: &[&[u8]] = &[b"a*", b"?", b"[ab]", b"news.*", b"a", b"\\*", b"?*\xff", b"[^a]*"];
/// Commands that need no generated names, right and wrong. `|` stands for a space inside a word.
const FIXED: &[&str] = &[
    "ping",
    "ping hello",
    "ping a b",
    "echo a|b",
    "echo",
    "select 0",
    "select 15",
    "select 16",
    "select -1",
    "select 01",
    "select x",
    "client setname worker",
    "client setname a|b",
    "client getname",
    "client id x",
    "client",
    "client nothing",
    "pubsub numpat",
    "pubsub numpat x",
    "pubsub nothing",
    "pubsub",
    "publish a",
    "publish a b c",
    "subscribe",
    "psubscribe",
    "unsubscribe",
    "punsubscribe",
    "nothing at all",
    "hello 4",
    "hello x",
    "hello 3 nothing",
    "hello 2 auth default",
    "auth",
    "auth a b c",
    "auth sesame",
    "auth default sesame",
    "info nothing",
    "command info nothing",
    "command count x",
    "reset x",
    "exec",
    "exec x",
    "discard",
    "multi x",
    "client reply",
    "client reply x",
    "ssubscribe",
    "sunsubscribe",
    "spublish a",
    "pubsub shardchannels a b",
];
/// These only ever open a pipeline: Redis 8.8 does not answer one while it owes another reply.
const WRONG_LOGINS: [&str; 3] = ["auth wrong", "auth nobody x", "hello 3 auth nobody x"];

type Words = Vec<Vec<u8>>;

fn words(text: &str) -> Words {
    text.split(' ').map(|word| word.replace('|', " ").into_bytes()).collect()
}

fn command(rng: &mut Rng) -> Words {
    let (name, pool, count) = match rng.u8(..27) {
        0..=1 => ("subscribe", CHANNELS, rng.usize(1..4)),
        2 => ("psubscribe", PATTERNS, rng.usize(1..3)),
        3..=4 => ("unsubscribe", CHANNELS, rng.usize(..4)),
        5..=6 => ("punsubscribe", PATTERNS, rng.usize(..3)),
        7 => ("pubsub numsub", CHANNELS, rng.usize(..3)),
        8 => ("pubsub channels", PATTERNS, rng.usize(..2)),
        9..=13 => ("publish", CHANNELS, 1),
        14 => ("ssubscribe", CHANNELS, rng.usize(1..4)),
        15..=16 => ("sunsubscribe", CHANNELS, rng.usize(..4)),
        17 => ("pubsub shardnumsub", CHANNELS, rng.usize(..3)),
        18 => ("pubsub shardchannels", PATTERNS, rng.usize(..2)),
        19..=20 => ("spublish", CHANNELS, 1),
        _ => (rng.choice(FIXED).unwrap().to_owned(), CHANNELS, 0),
    };
    let mut command = words(name);
    command[0].iter_mut().filter(|_| rng.bool()).for_each(|byte| byte.make_ascii_uppercase());
    command.extend((0..count).map(|_| rng.choice(pool).unwrap().to_vec()));
    if name.ends_with("publish") {
        let size = if rng.u8(..20) == 0 { rng.usize(..12_000) } else { rng.usize(..20) };
        command.push((0..size).map(|_| rng.u8(..)).collect());
    }
    command
}

/// A transaction, on a connection that it first takes out of all subscriptions: Redis before 7.2
/// counts a publisher's own messages among the replies to `EXEC`. For the same reason it either
/// subscribes or publishes, and names one channel at a time.
fn transaction(rng: &mut Rng) -> Vec<Words> {
    let mut commands = ["unsubscribe", "punsubscribe", "sunsubscribe", "multi"].map(words).to_vec();
    let publishes = rng.bool();
    for _ in 0..rng.usize(..6) {
        let mut command = if rng.u8(..10) == 0 { words("multi") } else { command(rng) };
        let name = command[0].to_ascii_lowercase();
        if name.ends_with(b"subscribe") {
            command.resize(2, b"a".to_vec());
        }
        let is_left_out = name.ends_with(if publishes { b"subscribe" } else { b"publish" });
        // The reply to EXEC is compared as it is, so it must hold no list in an open order.
        let is_list = command.get(1).is_some_and(|word| word.ends_with(b"channels") || word == b"reply");
        if !is_left_out && !is_list {
            commands.push(command);
        }
    }
    commands.push(words(if rng.u8(..5) == 0 { "discard" } else { "exec" }));
    commands
}

/// Silences some of `commands`, and leaves replies on.
fn silence(commands: &mut Vec<Words>, rng: &mut Rng) {
    for _ in 0..rng.usize(1..4) {
        let mode = rng.choice(["client reply off", "client reply skip", "client reply SKIP", "client reply on"]);
        commands.insert(rng.usize(..=commands.len()), words(mode.unwrap()));
    }
    commands.extend(["unsubscribe", "punsubscribe", "sunsubscribe", "client reply on"].map(words));
}

fn inline(command: &Words, rng: &mut Rng) -> Vec<u8> {
    let mut line = Vec::new();
    for word in command {
        if !word.is_empty() && word.iter().all(u8::is_ascii_alphanumeric) && rng.bool() {
            line.extend(word);
        } else if word.iter().all(|byte| (b' '..=b'Z').contains(byte)) && rng.bool() {
            line.extend(format!("'{}'", String::from_utf8_lossy(word).replace('\'', "\\'")).bytes());
        } else {
            line.extend(format!("\"{}\"", word.escape_ascii()).bytes());
        }
        line.extend(rng.choice([" ", "  ", "\t"]).unwrap().bytes());
    }
    line.extend(rng.choice(["\r\n", "\n", "\r\n\r\n", "\n*0\r\n"]).unwrap().bytes());
    line
}

fn is_named(reply: &Reply, names: &[&str]) -> bool {
    matches!(reply, Reply::Array(items) | Reply::Push(items)
        if items.len() > 2 && names.iter().any(|name| items[0] == Reply::bulk(name)))
}

fn sort(replies: &mut [Reply]) {
    replies.sort_by_cached_key(|reply| format!("{reply:?}"));
}

/// Removes what the protocol leaves open, or what differs between versions of Redis.
fn canonical(mut replies: Vec<Reply>) -> Vec<Reply> {
    for reply in &mut replies {
        match reply {
            // HELLO: the version, the connection's number and the modules.
            Reply::Array(items) | Reply::Map(items) if items.first() == Some(&Reply::bulk("server")) => {
                [1, 3, 7, 13].into_iter().for_each(|value| items[value] = Reply::Null);
            }
            // PUBSUB CHANNELS.
            Reply::Array(items) if items.iter().all(|item| CHANNELS.iter().any(|name| *item == Reply::bulk(name))) => {
                sort(items);
            }
            _ => {}
        }
    }
    // Redis 7.2 moved a publisher's own messages from before its reply to after it.
    let is_count = |reply: &Reply| matches!(reply, Reply::Integer(_));
    for run in replies.split_mut(|reply| !is_count(reply) && !is_named(reply, &["message", "pmessage", "smessage"])) {
        run.sort_by_key(is_count);
    }
    // The order among the patterns that match one publish.
    let same_publish = |a: &Reply, b: &Reply| {
        is_named(a, &["pmessage"]) && is_named(b, &["pmessage"]) && a.items()[2..] == b.items()[2..]
    };
    replies.chunk_by_mut(same_publish).for_each(sort);
    // The order in which a bare UNSUBSCRIBE names what it ends. The counts stay where they are.
    let both_end = |a: &Reply, b: &Reply| {
        ["unsubscribe", "punsubscribe", "sunsubscribe"]
            .iter()
            .any(|kind| [a, b].iter().all(|reply| is_named(reply, &[kind])))
    };
    for run in replies.chunk_by_mut(both_end).filter(|run| run.len() > 1) {
        let mut names: Vec<_> = run.iter().map(|reply| reply.items()[1].clone()).collect();
        sort(&mut names);
        for (reply, name) in run.iter_mut().zip(names) {
            let (Reply::Array(items) | Reply::Push(items)) = reply else { unreachable!() };
            items[1] = name;
        }
    }
    replies
}

/// One client's connections to us and to the real server.
struct Twins([Connection; 2]);

impl Twins {
    fn open(bus: &Bus, redis: &RedisServer) -> Self {
        Self([bus.connect(), redis.connect()])
    }

    /// Sends `input` to both, and compares all that comes back. Returns how many frames that was.
    #[track_caller]
    fn agree(&mut self, input: &[u8], rng: &mut Rng) -> usize {
        let input = [input, b"PING the-end\r\n"].concat();
        let is_end = |reply: &Reply| match reply {
            Reply::Array(items) => items.last() == Some(&Reply::bulk("the-end")),
            other => *other == Reply::bulk("the-end"),
        };
        let [ours, theirs] = self.0.each_mut().map(|connection| {
            let mut rest = &input[..];
            while !rest.is_empty() {
                let most = rest.len().min(rng.choice([3, 30, 3000]).unwrap());
                connection.send_raw(rest.split_off(..rng.usize(1..=most)).unwrap());
                // Without a pause, the server would seldom see the cut.
                if rng.u8(..16) == 0 {
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
            canonical(std::iter::repeat_with(|| connection.read()).take_while(|reply| !is_end(reply)).collect())
        });
        assert_eq!(ours, theirs, "ours is on the left, for {}", input.escape_ascii());
        ours.len()
    }
}

fn streams_agree(protocols: &[u8], password: Option<&str>) {
    let bus = Bus::with(password.into_iter().fold(ListenOptions::new(), ListenOptions::password));
    let redis = RedisServer::start(&["--requirepass", password.unwrap_or_default()]);
    let seeds = std::env::var("PUBSUB_TEST_SEEDS").map_or(8, |count| count.parse().expect("a number of seeds"));
    let mut frames = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let hello = |rng: &mut Rng| format!("hello {} auth default {PASSWORD}", rng.choice(protocols).unwrap());
        let mut clients: Vec<_> = (0..3).map(|_| Twins::open(&bus, &redis)).collect();
        for client in &mut clients {
            client.agree(&encode(&words(&hello(rng))), rng);
        }
        for _ in 0..100 {
            let mut commands: Vec<_> = (0..rng.usize(1..8)).map(|_| command(rng)).collect();
            match rng.u8(..12) {
                // By itself, because Redis drops an unauthenticated connection that is owed much.
                0 => commands = ["reset", "ping", "subscribe a", &hello(rng)].map(words).to_vec(),
                1 => commands.push(words(&hello(rng))),
                2 => commands.insert(0, words(rng.choice(WRONG_LOGINS).unwrap())),
                3 | 4 => commands = transaction(rng),
                5 => silence(&mut commands, rng),
                _ => {}
            }
            let encoded = commands.iter().flat_map(|words| if rng.bool() { encode(words) } else { inline(words, rng) });
            let input: Vec<u8> = encoded.collect();
            frames += clients[rng.usize(..3)].agree(&input, rng);
        }
        for client in &mut clients {
            client.agree(b"", rng);
            for connection in &mut client.0 {
                connection.send(&["QUIT"]);
                assert_eq!(connection.read_until_closed(), b"+OK\r\n");
            }
        }
    }
    assert!(frames as u64 > 400 * seeds, "only {frames} frames were compared");
}

#[test]
fn resp2_streams_get_the_servers_replies() {
    streams_agree(&[2], None);
}

#[test]
fn resp3_streams_get_the_servers_replies() {
    streams_agree(&[3], None);
}

#[test]
fn streams_that_change_protocol_behind_a_password_get_the_servers_replies() {
    streams_agree(&[2, 3], Some(PASSWORD));
}

#[test]
fn odd_and_malformed_input_gets_the_servers_replies() {
    let (bus, redis) = (Bus::new(), RedisServer::start(&[]));
    let long = format!("{} {} {} w\r\nclient {0}\r\nquit\r\n", "x".repeat(200), "y".repeat(100), "z".repeat(100));
    let inputs = [
        "*x\r\n",
        "*01\r\n",
        "*+1\r\n",
        "*\r\n",
        "*1\r\n+a\r\n",
        "*1\r\n\r\n",
        "*1\r\n$-1\r\n",
        "*1\r\n$04\r\n",
        "ping\r\necho \"a\r\n",
        "echo 'a\r\n",
        "*-1\r\n*0\r\n \r\nquit now\r\n",
        "echo 'a\\'b\\n'\necho \"\\x4g\\q\\x41\\a\\b\"\necho a\"b c\"\necho \"\"\nquit\n",
        "\"a\\r\\nb\" c\r\npubsub channels a b\r\nquit\r\n",
        "POST / HTTP/1.1\r\n",
        "multi\nping\nreset\nexec\nmulti\nping\nquit\n",
        "multi\n\nping\n*0\r\nmulti\necho a\nexec\nmulti\nexec\nmulti\nping\n*x\r\n",
        "multi\nsubscribe a b\nping\npublish c d\nunsubscribe a b\nexec\nquit\n",
        "client reply off\nreset\nclient reply skip\nreset\nclient reply skip\n\nping\nquit\n",
        "client reply skip\nmulti\nping\nclient reply\nexec\nclient reply off\nmulti\nsubscribe a\nexec\n*x\r\n",
        &long,
    ];
    for input in inputs {
        let [ours, theirs] = Twins::open(&bus, &redis).0.map(|mut connection| {
            connection.send_raw(input.as_bytes());
            String::from_utf8(connection.read_until_closed()).unwrap()
        });
        assert_eq!(ours, theirs, "ours is on the left, for {input:?}");
    }
}

#[test]
fn every_command_has_the_servers_arity() {
    let (bus, redis) = (Bus::new(), RedisServer::start(&[]));
    let mut real = redis.connect();
    for ours in bus.connect().call(&["COMMAND"]).items() {
        let theirs = real.call(&[b"COMMAND", &b"INFO"[..], ours.items()[0].bytes()]);
        let shape = |entry: &Reply| (entry.items().len(), entry.items()[..2].to_vec(), entry.items()[3..6].to_vec());
        assert_eq!(shape(ours), shape(&theirs.items()[0]));
    }
}
