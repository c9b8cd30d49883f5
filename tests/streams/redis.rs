//! Streams on real Redis servers: alone, behind sentinels, and in a cluster.

use std::thread;
use std::time::{Duration, Instant};

use pubsub::{After, Broker, Error, Failure, Position, Stream, StreamOptions};

use crate::cluster::{form, node, text};
use crate::support::{RedisServer, Reply, Scratch};
use crate::{PATIENCE, connect, eventually, publish_all, read, stream, take, texts};

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Failure>, error: Error, words: &str) {
    let failure = outcome.err().expect("it fails");
    assert!(failure.error() == error && failure.text().contains(words), "{failure:?}");
}

/// For the first publish after a server has died, which may be sent before that is known.
fn publish_after_outage(stream: &Stream, data: &str) -> Position {
    let start = Instant::now();
    loop {
        match stream.publish(data) {
            Ok(position) => return position,
            Err(failure) => assert!(start.elapsed() < PATIENCE, "{failure}"),
        }
    }
}

#[test]
fn xrange_reads_a_stream_in_the_urls_database() {
    let server = RedisServer::start(&[]);
    for (suffix, database) in [("", "0"), ("/3", "3"), ("/3?db=5", "5")] {
        let broker = connect(&(server.url() + suffix));
        broker.stream("s", StreamOptions::new().ttl(Duration::from_secs(600))).unwrap().publish(database).unwrap();
        let mut admin = server.connect();
        admin.call(&["SELECT", database]);
        let entries = admin.call(&["XRANGE", "s", "-", "+"]);
        let [entry] = entries.items() else { panic!("{entries:?}") };
        assert_eq!(entry.items()[1].items()[2..], [Reply::bulk("data"), Reply::bulk(database)]);
        assert!((500..=600).contains(&admin.call(&["TTL", "s"]).integer()));
    }
    assert_fails(stream(&connect(&(server.url() + "/99")), "s", 1).publish(""), Error::Refused, "cannot SELECT");
}

#[test]
fn a_reader_that_keeps_up_asks_the_server_only_for_long_messages() {
    let server = RedisServer::start(&[]);
    // With so slow a heartbeat, only a notice has the reader look.
    let options = pubsub::ConnectOptions::new().heartbeat(Duration::from_secs(3600));
    let broker = Broker::connect_with(server.url(), options).unwrap();
    let stream = stream(&broker, "s", 10);
    let mailbox = stream.mailbox(After::Start).unwrap();
    let is_read_from_the_key = |data: &str| {
        server.connect().call(&["CONFIG", "RESETSTAT"]);
        let position = stream.publish(data).unwrap();
        let pubsub::StreamEvent::Entry(entry) = mailbox.receive_timeout(PATIENCE).unwrap() else { panic!("a gap") };
        assert_eq!((entry.position(), entry.data()), (position, data.as_bytes()));
        text(&server, &["INFO", "commandstats"]).contains("cmdstat_xrange")
    };
    eventually(|| !is_read_from_the_key("first"));
    assert_eq!(["", "two\nlines\n", &"x".repeat(8193)].map(is_read_from_the_key), [false, false, true]);
}

#[test]
fn a_notice_that_does_not_follow_the_readers_position_is_not_believed() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    let (stream, mut admin) = (stream(&broker, "s", 10), server.connect());
    let mailbox = stream.mailbox(After::Start).unwrap();
    publish_all(&stream, [1]);
    assert_eq!(take(&mailbox, 1), ["1"]);
    let entries = admin.call(&["XRANGE", "s", "-", "+"]);
    let Reply::Bulk(label) = &entries.items()[0].items()[1].items()[1] else { panic!("{entries:?}") };
    let label: Vec<u64> = str::from_utf8(label).unwrap().split(' ').map(|word| word.parse().unwrap()).collect();
    let (life, tag) = (label[1], label[3]);
    for (life, number, previous) in [(life ^ 1, 2, tag), (life, 3, tag), (life, 2, tag ^ 1), (life, 0, tag)] {
        let notice = format!("9-0\n1 {life} {number} 7 {previous}\nstray");
        eventually(|| admin.call(&["PUBLISH", "__libpubsub__:stream:s", &notice]) == Reply::Integer(1));
        broker.flush(PATIENCE).unwrap();
        assert_eq!(mailbox.receive_timeout(Duration::from_millis(50)).unwrap_err().error(), Error::Timeout);
    }
    publish_all(&stream, [2]);
    assert_eq!(take(&mailbox, 1), ["2"]);
}

#[test]
fn the_sample_of_version_1_is_read_and_appended_to() {
    let server = RedisServer::start(&[]);
    for line in include_str!("../data/streams/1/redis.commands").lines() {
        assert!(matches!(server.connect().call(&line.split('\t').collect::<Vec<_>>()), Reply::Bulk(_)), "{line}");
    }
    crate::check_samples(&connect(&server.url()), include_str!("../data/streams/1/redis.txt"));
}

#[test]
fn a_reader_resumes_across_a_restart_with_appendonly() {
    let files = Scratch::new("appendonly");
    let mut server = RedisServer::start(&["--appendonly", "yes", "--appendfsync", "always", "--dir", &files.path("")]);
    let (one, other) = (connect(&server.url()), connect(&server.url()));
    let (writer, reader) = (stream(&one, "s", 1000), stream(&other, "s", 1000));
    let mailbox = reader.mailbox(After::Start).unwrap();
    let positions = publish_all(&writer, 0..20);
    assert_eq!(take(&mailbox, 10), texts(0..10));
    server.restart();
    publish_after_outage(&writer, "20");
    publish_all(&writer, 21..30);
    assert_eq!(take(&mailbox, 20), texts(10..30));
    assert_eq!(read(&reader, positions[4]), texts(5..30));
}

#[test]
fn a_publish_waits_out_a_short_outage_and_a_restart_with_nothing_kept_is_a_gap() {
    let mut server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    let stream = stream(&broker, "s", 1000);
    let mailbox = stream.mailbox(After::Start).unwrap();
    publish_all(&stream, [1]);
    assert_eq!(take(&mailbox, 1), ["1"]);
    server.stop();
    thread::scope(|scope| {
        scope.spawn(|| publish_after_outage(&stream, "2"));
        assert_eq!(mailbox.receive_timeout(Duration::from_millis(300)).unwrap_err().error(), Error::Timeout);
        server.restart();
    });
    assert_eq!(take(&mailbox, 2), ["gap ?", "2"]);
}

#[test]
#[ignore = "slow"]
fn a_publish_gives_up_after_ten_seconds() {
    let mut server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    server.stop();
    let start = std::time::Instant::now();
    assert_fails(stream(&broker, "s", 1).publish(""), Error::Timeout, "did not answer in time: cannot connect to");
    assert!(start.elapsed().as_secs() >= 10);
}

#[test]
fn a_refusal_names_what_is_needed_and_appends_nothing() {
    let server = RedisServer::start(&[]);
    let as_user = |rules: &str| {
        let command = format!("ACL SETUSER app reset on >secret {rules}");
        assert_eq!(server.connect().call(&command.split(' ').collect::<Vec<_>>()), Reply::Status("OK".into()));
        connect(&format!("redis://app:secret@{}", server.address()))
    };
    for rules in ["&* +@all", "~* &* +@pubsub", "~* &* +@all -xadd", "~* &* +@all -persist", "~* &s +@all"] {
        assert_fails(stream(&as_user(rules), "s", 10).publish(""), Error::Refused, "a user who may run EVAL, XADD");
        assert_eq!(server.connect().call(&["EXISTS", "s"]), Reply::Integer(0), "{rules}");
    }
    let broker = as_user("~* &* +@pubsub");
    assert_fails(stream(&broker, "s", 10).mailbox(After::Start).unwrap().receive(), Error::Refused, "EVAL");

    publish_all(&stream(&connect(&server.url()), "private", 10), [1]);
    let commands = "+eval +xadd +xrange +xrevrange +pexpire +persist +del +scan +publish +subscribe";
    let broker = as_user(&format!("~s &s &__libpubsub__:stream:s {commands}"));
    let stream = stream(&broker, "s", 10);
    let mailbox = stream.mailbox(After::Now).unwrap();
    publish_all(&stream, [1]);
    assert_eq!(take(&mailbox, 1), ["1"]);
    assert_eq!(broker.streams("*").unwrap(), [b"s"]);
    assert!(stream.delete().unwrap());
}

#[cfg(feature = "server")]
#[test]
fn a_server_with_no_keys_is_named() {
    let embedded = Broker::new();
    let server = embedded.listen("127.0.0.1:0").unwrap();
    let broker = connect(&format!("redis://127.0.0.1:{}", server.port().unwrap()));
    assert_fails(stream(&broker, "s", 10).publish(""), Error::Refused, "server with keys");
}

#[test]
fn keys_that_are_not_ours_are_refused_and_left_alone() {
    let server = RedisServer::start(&[]);
    let (broker, mut admin) = (connect(&server.url()), server.connect());
    admin.call(&["SET", "string", "x"]);
    admin.call(&["XADD", "foreign", "*", "job", "1"]);
    admin.call(&["XADD", "newer", "*", "pubsub", "2 whatever comes", "data", ""]);
    let cases = [
        ("string", Error::Refused, "no stream"),
        ("foreign", Error::Invalid, "not written by libpubsub"),
        ("newer", Error::Unsupported, "version 2"),
    ];
    for (name, error, words) in cases {
        let stream = stream(&broker, name, 1);
        assert_fails(stream.publish(""), error, words);
        assert_fails(stream.last(), error, words);
        assert_fails(stream.delete(), error, words);
    }
    assert_eq!(admin.call(&["DBSIZE"]), Reply::Integer(3));
    assert_eq!(broker.streams("*").unwrap(), [b"newer"]);
}

#[test]
fn at_maxmemory_a_publish_fails_and_the_rest_goes_on() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    let stream = stream(&broker, "s", 10);
    publish_all(&stream, [1]);
    server.connect().call(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_fails(stream.publish("2"), Error::Limit, "maxmemory");
    assert_eq!(read(&stream, After::Start), ["1"]);
    assert!(stream.delete().unwrap());
}

#[test]
fn a_failover_that_loses_the_tail_is_a_gap() {
    let files = Scratch::new("failover");
    let start =
        |name| RedisServer::start(&["--dir", &files.path(""), "--dbfilename", name, "--repl-diskless-sync", "no"]);
    let (first, second) = (start("first"), start("second"));
    let configuration = files.path("sentinel.conf");
    std::fs::write(&configuration, format!("sentinel monitor bus 127.0.0.1 {} 1\n", first.port())).unwrap();
    let sentinel = RedisServer::start(&[&configuration, "--sentinel"]);
    let url = format!("redis+sentinel://{}/bus", sentinel.address());
    let (one, other) = (connect(&url), connect(&url));
    let (writer, reader) = (stream(&one, "s", 100), stream(&other, "s", 100));
    let mailbox = reader.mailbox(After::Start).unwrap();
    let shared = publish_all(&writer, 1..=2);

    second.connect().call(&["REPLICAOF", "127.0.0.1", &first.port().to_string()]);
    eventually(|| second.connect().call(&["XLEN", "s"]) == Reply::Integer(2));
    second.connect().call(&["REPLICAOF", "NO", "ONE"]);
    let lost = publish_all(&writer, 3..=4);
    assert_eq!(take(&mailbox, 4), texts(1..=4));

    sentinel.connect().call(&["SENTINEL", "REMOVE", "bus"]);
    sentinel.connect().call(&["SENTINEL", "MONITOR", "bus", "127.0.0.1", &second.port().to_string(), "1"]);
    drop(first);
    let mut new = vec![publish_after_outage(&writer, "5")];
    new.extend(publish_all(&writer, 6..=7));
    assert!(!lost.iter().any(|position| new.contains(position)));
    assert_eq!(take(&mailbox, 4), ["gap ?", "5", "6", "7"]);
    assert_eq!(read(&reader, lost[1]), ["gap ?", "5", "6", "7"]);
    assert_eq!(read(&reader, shared[1]), ["5", "6", "7"]);

    // Trimming has taken what would show that the numbers were given out twice.
    publish_all(&stream(&one, "s", 2), [8]);
    assert_eq!(read(&reader, lost[1]), ["gap ?", "7", "8"]);
}

/// Two primaries. The first has the key `c`.
fn cluster(files: &Scratch) -> [RedisServer; 2] {
    let nodes = [("a", "0", "8191"), ("b", "8192", "16383")].map(|(name, first, last)| {
        let node = node(files, name, &[]);
        node.connect().call(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
        node
    });
    form(&nodes);
    nodes
}

#[test]
#[ignore = "slow"]
fn a_stream_goes_on_when_a_replica_takes_its_nodes_place() {
    let files = Scratch::new("takeover");
    let ([mut primary, second], replica) = (cluster(&files), node(&files, "replica", &[]));
    form([&primary, &second, &replica]);
    let (one, other) = (connect(&primary.url()), connect(&second.url()));
    let (writer, mailbox) = (stream(&one, "c", 10), stream(&other, "c", 10).mailbox(After::Start).unwrap());
    publish_all(&writer, [1, 2]);
    assert_eq!(take(&mailbox, 2), ["1", "2"]);
    replica.connect().call(&["CLUSTER", "REPLICATE", &text(&primary, &["CLUSTER", "MYID"])]);
    eventually(|| replica.connect().call(&["DBSIZE"]) == Reply::Integer(1));
    eventually(|| text(&second, &["CLUSTER", "NODES"]).contains("slave"));
    primary.stop();
    replica.connect().call(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    publish_after_outage(&writer, "3");
    assert_eq!(take(&mailbox, 1), ["3"]);
}

#[test]
fn streams_are_found_on_every_node_of_a_cluster_and_follow_their_slots() {
    let files = Scratch::new("cluster");
    let nodes = cluster(&files);
    let (one, other) = (connect(&nodes[0].url()), connect(&nodes[1].url()));
    let names = ["a", "b", "c", "d", "{a}.1", "{b}.1", "{}"];
    for name in names {
        let mailbox = stream(&other, name, 10).mailbox(After::Now).unwrap();
        publish_all(&stream(&one, name, 10), [1, 2]);
        assert_eq!(take(&mailbox, 2), ["1", "2"]);
    }
    assert!(nodes.iter().all(|node| node.connect().call(&["DBSIZE"]).integer() > 0));
    assert_eq!(one.streams("*").unwrap(), names.map(str::as_bytes));
    // A slot is asked after once.
    nodes[0].connect().call(&["CONFIG", "RESETSTAT"]);
    names.iter().for_each(|name| _ = stream(&one, name, 10).last().unwrap());
    assert!(!text(&nodes[0], &["INFO", "errorstats"]).contains("MOVED"));

    let [from, to] = nodes.each_ref().map(|node| text(node, &["CLUSTER", "MYID"]));
    let slot = nodes[0].connect().call(&["CLUSTER", "KEYSLOT", "c"]).integer().to_string();
    let (writer, mailbox) = (stream(&one, "c", 10), stream(&other, "c", 10).mailbox(After::Start).unwrap());
    nodes[1].connect().call(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from]);
    nodes[0].connect().call(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to]);
    publish_all(&writer, [3]);
    let moved = nodes[0].connect().call(&["MIGRATE", "127.0.0.1", &nodes[1].port().to_string(), "c", "0", "5000"]);
    assert_eq!(moved, Reply::Status("OK".into()));
    publish_all(&writer, [4]);
    nodes.iter().rev().for_each(|node| _ = node.connect().call(&["CLUSTER", "SETSLOT", &slot, "NODE", &to]));
    publish_all(&writer, [5]);
    assert_eq!(take(&mailbox, 5), texts(1..=5));
}

#[test]
fn publishes_from_many_threads_share_round_trips_and_get_their_own_positions() {
    let server = RedisServer::start(&[]);
    let broker: Broker = connect(&server.url());
    let stream = stream(&broker, "s", 1000);
    publish_all(&stream, [0]);
    server.connect().call(&["CLIENT", "PAUSE", "500"]);
    let positions: Vec<_> = thread::scope(|scope| {
        let stream = &stream;
        let threads: Vec<_> = (1..=20).map(|number| scope.spawn(move || publish_all(stream, [number])[0])).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    for event in stream.read(After::Start, usize::MAX).unwrap().into_iter().skip(1) {
        let pubsub::StreamEvent::Entry(entry) = event else { panic!("nothing was trimmed") };
        assert_eq!(entry.position(), positions[str::from_utf8(entry.data()).unwrap().parse::<usize>().unwrap() - 1]);
    }
}
