//! Sharded channels, and clusters as managed services run them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pubsub::StreamOptions;

use super::credentials::Issuer;
use super::nodes::{join, node, share_slots};
use super::*;

/// One channel in each third of the slots.
const ON_EACH_NODE: [&str; 3] = ["b", "c", "a"];

/// Three primaries, and then any replicas of them. No node is ever taken for dead unless the test says so.
pub(super) struct Cluster {
    pub nodes: Vec<RedisServer>,
    _files: Scratch,
}

impl Cluster {
    pub fn start(name: &str, size: usize) -> Self {
        Self::start_with(Scratch::new(name), size, |_| Vec::new())
    }

    fn start_with(files: Scratch, size: usize, arguments: impl Fn(usize) -> Vec<String>) -> Self {
        let start = |index: usize| {
            let (own, name) = (arguments(index), index.to_string());
            let common = ["--repl-diskless-sync", "no"];
            let all: Vec<_> =
                common.into_iter().chain(["--dbfilename", &name]).chain(own.iter().map(|it| &**it)).collect();
            node(&files, &format!("{index}.conf"), &all)
        };
        let nodes: Vec<_> = (0..size).map(start).collect();
        for (index, node) in nodes.iter().enumerate() {
            node.connect().call(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
        }
        share_slots(&nodes);
        join(&nodes);
        let cluster = Self { nodes, _files: files };
        for replica in 3..size {
            cluster.order(replica, &["CLUSTER", "REPLICATE", &cluster.id(replica - 3)]);
        }
        for mut admin in cluster.nodes.iter().map(RedisServer::connect) {
            eventually(|| text(&mut admin, &["CLUSTER", "INFO"]).contains("cluster_state:ok"));
            eventually(|| !text(&mut admin, &["INFO", "replication"]).contains("master_link_status:down"));
        }
        cluster
    }

    pub fn sharded(&self, index: usize) -> String {
        format!("{}?sharded=true", self.nodes[index].url())
    }

    fn id(&self, index: usize) -> String {
        text(&mut self.nodes[index].connect(), &["CLUSTER", "MYID"])
    }

    #[track_caller]
    fn order(&self, index: usize, command: &[&str]) {
        assert_eq!(self.nodes[index].connect().call(command), support::Reply::Status("OK".into()), "{command:?}");
    }

    fn slot(&self, channel: &str) -> i64 {
        self.nodes[1].connect().call(&["CLUSTER", "KEYSLOT", channel]).integer()
    }

    /// As `redis-cli --cluster reshard` does it.
    fn move_slot(&self, channel: &str, from: usize, to: usize) {
        let (slot, source, target) = (self.slot(channel).to_string(), self.id(from), self.id(to));
        // The target raises its epoch past the highest that it knows, so it must have heard of the last move.
        let epoch = |index: usize| {
            let info = text(&mut self.nodes[index].connect(), &["CLUSTER", "INFO"]);
            info.lines().find(|line| line.starts_with("cluster_current_epoch")).unwrap().to_owned()
        };
        eventually(|| epoch(from) == epoch(to));
        self.order(to, &["CLUSTER", "SETSLOT", &slot, "IMPORTING", &source]);
        self.order(from, &["CLUSTER", "SETSLOT", &slot, "MIGRATING", &target]);
        self.order(to, &["CLUSTER", "SETSLOT", &slot, "NODE", &target]);
        self.order(from, &["CLUSTER", "SETSLOT", &slot, "NODE", &target]);
    }

    /// Kills it, and has its replica take over, once that knows of all its slots.
    pub fn replace_first_primary(&mut self) {
        let own = self.id(0);
        let slots = |index: usize| {
            let listing = text(&mut self.nodes[index].connect(), &["CLUSTER", "NODES"]);
            let line = listing.lines().find(|line| line.starts_with(&own)).unwrap();
            line.split_once(" connected").map(|(_, slots)| slots.to_owned())
        };
        eventually(|| slots(3) == slots(0));
        self.nodes[0].stop();
        self.order(3, &["CLUSTER", "FAILOVER", "TAKEOVER"]);
    }

    fn subscribers(&self, index: usize, channel: &str) -> i64 {
        self.nodes[index].connect().call(&["PUBSUB", "SHARDNUMSUB", channel]).items()[1].integer()
    }
}

#[test]
fn a_sharded_link_to_a_lone_server_uses_shard_channels_and_refuses_patterns() {
    let server = RedisServer::start(&[]);
    let (broker, mut admin) =
        (Watched::connect_with(&server.url(), ConnectOptions::new().sharded(true)), server.connect());
    assert_works(&broker);
    let mailbox = subscribed(&broker, "b");
    assert_eq!(mailbox.psubscribe("*"), Err(Error::Sharded));
    broker.flush(PATIENCE).unwrap();
    assert_eq!(["PUBLISH", "SPUBLISH"].map(|verb| admin.call(&[verb, "b", verb]).integer()), [0, 1]);
    broker.stream("b", StreamOptions::new()).unwrap().publish("kept").unwrap();
    assert_eq!(received(&broker, &mailbox), ["b=SPUBLISH", "b=kept"]);
    assert_refused(&format!("{}?sharded=maybe", server.url()), ConnectOptions::new(), Error::Address, "true or false");
}

#[test]
fn a_server_without_patterns_or_shards_is_named_and_serves_the_rest() {
    let hidden = ["PSUBSCRIBE", "PUNSUBSCRIBE", "SSUBSCRIBE"].map(|command| ["--rename-command", command, ""]);
    let server = RedisServer::start(&hidden.concat());
    let broker = Watched::connect(&server.url());
    let mailbox = broker.mailbox(MailboxOptions::new());
    mailbox.psubscribe("a*").unwrap();
    assert_failure(&mailbox.flush(PATIENCE).unwrap_err(), Error::Refused, "this server has no PSUBSCRIBE");
    broker.expect_failure(Error::Refused, "the pattern \"a*\"");
    drop((mailbox, broker.flush(PATIENCE)));
    assert_works(&broker);

    let sharded = Watched::connect(&format!("{}?sharded=true", server.url()));
    assert_failure(&subscribed(&sharded, "a").flush(PATIENCE).unwrap_err(), Error::Refused, "need Redis 7");
}

#[test]
fn counts_and_streams_are_right_from_any_node_sharded_or_not() {
    let cluster = Cluster::start("counts", 3);
    for is_sharded in [false, true] {
        let connect =
            |node: &RedisServer| Watched::connect_with(&node.url(), ConnectOptions::new().sharded(is_sharded));
        let brokers: Vec<_> = cluster.nodes.iter().map(connect).collect();
        for (owner, channel) in ON_EACH_NODE.into_iter().enumerate() {
            assert_eq!(brokers[0].publish_confirmed(channel, "early", PATIENCE), Ok(0));
            let mailboxes: Vec<_> = brokers.iter().map(|broker| subscribed(broker, channel)).collect();
            mailboxes.iter().for_each(|mailbox| mailbox.flush(PATIENCE).unwrap());
            assert_eq!(cluster.subscribers(owner, channel), if is_sharded { 3 } else { 0 });
            for broker in &brokers {
                assert_eq!(broker.publish_confirmed(channel, "counted", PATIENCE), Ok(3));
            }
            brokers[1].stream(channel, StreamOptions::new()).unwrap().publish("kept").unwrap();
            for mailbox in &mailboxes {
                // Between nodes a plain message takes its time, so the first may have met a subscription.
                let all = std::iter::repeat_with(|| mailbox.receive_timeout(PATIENCE).unwrap().data().to_vec());
                let mut all: Vec<_> = all.filter(|data| data != b"early").take(4).collect();
                all.sort();
                assert_eq!(all, [&b"counted"[..], b"counted", b"counted", b"kept"]);
            }
            drop(mailboxes);
            brokers.iter().for_each(|broker| broker.flush(PATIENCE).unwrap());
            assert_eq!(cluster.subscribers(owner, channel), 0);
        }
        assert!(
            brokers.iter().all(|broker| broker.failures.try_recv().is_err() && broker.statuses.try_recv().is_err())
        );
    }
}

#[test]
fn a_count_goes_on_without_a_dead_node_or_a_permission() {
    let mut cluster = Cluster::start("uncounted", 3);
    let (broker, other) = (Watched::connect(&cluster.nodes[0].url()), Watched::connect(&cluster.nodes[1].url()));
    let mailboxes = [&broker, &other].map(|broker| subscribed(broker, "a"));
    mailboxes[1].flush(PATIENCE).unwrap();
    cluster.nodes[2].stop();
    assert_eq!([(); 2].map(|()| broker.publish_confirmed("a", "", PATIENCE)), [Ok(2), Ok(2)]);
    cluster.order(1, &["ACL", "SETUSER", "default", "-pubsub"]);
    assert_eq!([(); 2].map(|()| broker.publish_confirmed("a", "", PATIENCE)), [Ok(1), Ok(1)]);
    broker.expect_failure(Error::Refused, "counts only the subscribers of the link's own node");
}

#[test]
fn a_channel_follows_its_slot_and_a_frozen_node_holds_up_only_its_own() {
    let (cluster, issuer) = (Cluster::start("follows", 3), Issuer::default());
    issuer.rotate(&cluster.nodes);
    let broker = Watched::connect_with(&cluster.sharded(0), issuer.options().heartbeat(Duration::MAX));
    let [moved, still] = ["b", "c"].map(|channel| Marked::new(subscribed(&broker, channel)));
    let deaf = broker.mailbox(MailboxOptions::new().echo(false));
    deaf.subscribe("b").unwrap();
    assert_works(&broker);
    eventually(|| issuer.rotate(&cluster.nodes) == 3);

    cluster.move_slot("b", 0, 2);
    (0..100).for_each(|number| _ = broker.publish("b", number.to_string()).unwrap());
    broker.flush(PATIENCE).unwrap();
    let expected = ["gap".to_owned()].into_iter().chain((0..100).map(|number| format!("b={number}")));
    assert_eq!(moved.events(), expected.collect::<Vec<_>>());
    assert_eq!((cluster.subscribers(2, "b"), waiting(&deaf).len(), still.events().len()), (1, 0, 0));
    broker.expect_failure(Error::Connection, "the channel \"b\" has moved");

    // The node's own word that the subscription has ended meets our unsubscribing.
    for round in 0..10 {
        let (from, to) = if round % 2 == 0 { (2, 0) } else { (0, 2) };
        let passing = subscribed(&broker, "{b}passing");
        passing.flush(PATIENCE).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| cluster.move_slot("b", from, to));
            eventually(|| {
                passing.unsubscribe("{b}passing").and_then(|_| passing.subscribe("{b}passing")).unwrap();
                cluster.subscribers(to, "b") == 1
            });
        });
        assert_eq!(broker.publish_confirmed("{b}passing", "", PATIENCE), Ok(1));
    }
    assert!(broker.statuses.try_recv().is_err());

    cluster.nodes[2].pause();
    broker.publish("b", "held").unwrap();
    assert_eq!(broker.publish_confirmed("c", "free", PATIENCE), Ok(1));
    still.mailbox.flush(PATIENCE).unwrap();
    assert_eq!(still.events(), ["c=free"]);
    assert_eq!(broker.flush(Duration::from_millis(50)).unwrap_err().error(), Error::Timeout);
    cluster.nodes[2].resume();
    broker.flush(PATIENCE).unwrap();
    assert_eq!(moved.events().last().unwrap(), "b=held");
}

#[test]
fn a_sharded_link_starts_in_the_background_and_outlives_every_connection() {
    alone(&[], || {
        let cluster = Cluster::start("background", 3);
        cluster.order(1, &["ACL", "SETUSER", "app", "on", ">sesame", "&a", "&b", "+@all", "-cluster"]);
        let denied = format!("{}?sharded=true", with_login(&cluster.nodes[1], "app:sesame"));
        assert_refused(&denied, ConnectOptions::new(), Error::Refused, "refuses CLUSTER NODES");

        let broker = Watched::connect_with(&cluster.sharded(0), ConnectOptions::new().wait(false));
        let mailboxes = ON_EACH_NODE.map(|channel| Marked::new(subscribed(&broker, channel)));
        let all_hear = || ON_EACH_NODE.iter().all(|channel| broker.publish_confirmed(channel, "", PATIENCE) == Ok(1));
        assert!(all_hear());
        mailboxes.iter().for_each(|mailbox| assert_eq!(mailbox.events().len(), 1));
        in_child(|| broker.rejoin().is_ok() && broker.publish_confirmed("a", "child", PATIENCE) == Ok(2));
        broker.flush(PATIENCE).unwrap();
        assert_eq!(mailboxes[2].events(), ["a=child"]);

        cluster.nodes.iter().for_each(|node| drop(node.connect().call(&["CLIENT", "KILL", "TYPE", "pubsub"])));
        mailboxes.iter().for_each(|mailbox| eventually(|| mailbox.events().contains(&"gap".into())));
        eventually(|| broker.link_totals().reconnects > 0 && all_hear());

        cluster.order(0, &["ACL", "SETUSER", "default", "-ssubscribe"]);
        let refused = Marked::new(subscribed(&broker, "{b}refused"));
        assert_failure(&refused.mailbox.flush(PATIENCE).unwrap_err(), Error::Refused, "NOPERM");
        cluster.order(0, &["ACL", "SETUSER", "default", "+ssubscribe"]);
        refused.mailbox.flush(PATIENCE).unwrap();
        refused.expect_gap();
    });
}

#[test]
#[ignore = "slow"]
fn six_nodes_lose_nothing_unmarked_while_slots_move_and_primaries_are_replaced() {
    let mut cluster = Cluster::start("six", 6);
    let channels: Vec<_> = (0..24).map(|number| format!("room.{number}")).collect();
    let owners: Vec<_> = channels.iter().map(|channel| (cluster.slot(channel) as usize / 5000).min(2)).collect();
    let owned_by = |node| channels.iter().zip(&owners).filter(move |(_, owner)| **owner == node).map(|(it, _)| it);
    // Redis 7.0 passes nothing to an old primary until it knows that as a replica. So a subscriber that is the last to
    // hear of a planned failover gets its mark after the loss, and here it is the first.
    let publisher = Watched::connect_with(&cluster.sharded(0), ConnectOptions::new().heartbeat(Duration::MAX));
    let subscriber = Watched::connect(&cluster.sharded(0));
    let roomy = MailboxOptions::new().max_bytes(1 << 30);
    let mailboxes: Vec<_> = channels.iter().map(|_| Marked::new(subscriber.mailbox(roomy))).collect();
    channels.iter().zip(&mailboxes).for_each(|(channel, it)| _ = it.mailbox.subscribe(channel).unwrap());
    subscriber.flush(PATIENCE).unwrap();
    let settle = || {
        eventually(|| channels.iter().all(|channel| publisher.publish_confirmed(channel, "-", PATIENCE) == Ok(1)));
    };

    let is_over = AtomicBool::new(false);
    let sent = std::thread::scope(|scope| {
        let start = Instant::now();
        let (publisher, channels, is_over) = (&*publisher, &channels, &is_over);
        let publishing = scope.spawn(move || {
            let mut sent = 0;
            while !is_over.load(SeqCst) && start.elapsed() < 4 * PATIENCE {
                channels.iter().for_each(|channel| _ = publisher.publish(channel, sent.to_string()).unwrap());
                sent += 1;
                std::thread::sleep(Duration::from_millis(1));
            }
            sent
        });
        owned_by(1).take(3).for_each(|channel| cluster.move_slot(channel, 1, 0));
        owned_by(0).take(3).for_each(|channel| cluster.move_slot(channel, 0, 1));
        settle();
        cluster.replace_first_primary();
        subscriber.expect_status(Status::Disconnected);
        subscriber.expect_status(Status::Connected);
        settle();
        // A planned failover leaves the old primary up, as a replica that would serve on.
        cluster.order(4, &["CLUSTER", "FAILOVER", "TAKEOVER"]);
        eventually(|| cluster.subscribers(4, owned_by(1).next_back().unwrap()) == 1);
        subscriber.flush(PATIENCE).unwrap();
        is_over.store(true, SeqCst);
        publishing.join().unwrap()
    });
    channels.iter().for_each(|it| _ = publisher.publish_confirmed(it, sent.to_string(), PATIENCE).unwrap());

    for ((channel, mailbox), owner) in channels.iter().zip(&mailboxes).zip(&owners) {
        let (mut next, mut is_marked, mut gaps) = (0, false, 0);
        eventually(|| {
            let events = mailbox.events();
            for (at, event) in events.iter().enumerate() {
                let around = &events[at.saturating_sub(30)..events.len().min(at + 30)];
                match event.split_once('=').map(|(_, data)| data.parse::<usize>()) {
                    None => (is_marked, gaps) = (true, gaps + 1),
                    Some(Ok(number)) => {
                        assert!(
                            number == next || (number > next && is_marked),
                            "{channel}: {number} came for {next} in {around:?} {owner}"
                        );
                        (next, is_marked) = (number + 1, false);
                    }
                    Some(Err(_)) => {}
                }
            }
            next > sent
        });
        assert_eq!(gaps > 0, *owner != 2, "{channel} had {gaps} gaps");
    }
}

#[test]
#[ignore = "slow"]
fn a_sharded_link_leaves_a_frozen_primary_that_the_cluster_replaces() {
    let cluster = Cluster::start("frozen", 4);
    let broker = Watched::connect_with(&cluster.sharded(0), ConnectOptions::new().heartbeat(HEARTBEAT));
    let mailbox = Marked::new(subscribed(&broker, "b"));
    mailbox.mailbox.flush(PATIENCE).unwrap();
    for index in 0..4 {
        eventually(|| text(&mut cluster.nodes[index].connect(), &["CLUSTER", "NODES"]).contains("slave"));
    }
    cluster.nodes[0].pause();
    (1..4).for_each(|index| cluster.order(index, &["CONFIG", "SET", "cluster-node-timeout", "1500"]));
    eventually(|| broker.publish_confirmed("b", "on", PATIENCE) == Ok(1));
    assert_eq!(mailbox.events().first().unwrap(), "gap");
    assert_eq!(cluster.subscribers(3, "b"), 1);
}

#[test]
fn a_sharded_link_goes_on_when_the_program_closes_its_descriptors() {
    alone(&[], || {
        let cluster = Cluster::start("daemon", 3);
        in_child(|| {
            let broker = Watched::connect(&cluster.sharded(0));
            let mailbox = Marked::new(subscribed(&broker, "a"));
            broker.flush(PATIENCE).unwrap();
            // SAFETY: this child uses none of its inherited descriptors again.
            (3..1024).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
            eventually(|| broker.publish_confirmed("a", "on", PATIENCE) == Ok(1));
            mailbox.events().first().is_some_and(|first| first == "gap")
        });
    });
}

#[test]
fn nodes_are_verified_by_the_host_names_that_they_announce() {
    let files = Scratch::new("names");
    files.certify("ca", "");
    let issued = "-CA ca.pem -CAkey ca.key -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=";
    files.certify("number", &format!("{issued}IP:127.0.0.1"));
    files.certify("name", &format!("{issued}DNS:localhost"));
    let (folder, options) = (files.path(""), ConnectOptions::new().ca_file(files.path("ca.pem")));
    // The URL's node has a certificate for its number. The others have only a name, but are redirected to by number.
    let cluster = Cluster::start_with(files, 3, |index| {
        let (own, name) = if index == 0 { ("number", "") } else { ("name", "localhost") };
        let [certificate, key, authority] =
            [format!("{own}.pem"), format!("{own}.key"), "ca.pem".into()].map(|it| format!("{folder}/{it}"));
        let tls = ["--tls-port", RedisServer::THIRD_PORT, "--tls-cluster", "yes", "--tls-auth-clients", "no"];
        let files = ["--tls-cert-file", &certificate, "--tls-key-file", &key, "--tls-ca-cert-file", &authority];
        [&tls[..], &files, &["--cluster-announce-hostname", name]].concat().into_iter().map(String::from).collect()
    });
    let mut admin = cluster.nodes[0].connect();
    eventually(|| text(&mut admin, &["CLUSTER", "NODES"]).matches(",localhost").count() == 2);
    let port = admin.call(&["CONFIG", "GET", "tls-port"]).items()[1].bytes().escape_ascii().to_string();
    for is_sharded in [false, true] {
        let broker = Watched::connect_with(&format!("rediss://127.0.0.1:{port}"), options.clone().sharded(is_sharded));
        for channel in ON_EACH_NODE {
            let mailbox = subscribed(&broker, channel);
            assert!(broker.publish_confirmed(channel, "plain", PATIENCE).unwrap() >= 1);
            broker.stream(channel, StreamOptions::new()).unwrap().publish("kept").unwrap();
            eventually(|| waiting(&mailbox).contains(&format!("{channel}=kept")));
        }
        assert!(broker.statuses.try_recv().is_err());
    }
}

#[test]
fn a_host_name_that_does_not_resolve_gives_way_to_the_nodes_number() {
    // A label of this length fails before any name server is asked.
    let files = Scratch::new("unresolved");
    let alone = node(&files, "a", &["--cluster-announce-hostname", &"x".repeat(70)]);
    let other = node(&files, "b", &["--cluster-announce-hostname", &"y".repeat(70)]);
    other.connect().call(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    let nodes = [alone, other];
    join(&nodes);
    eventually(|| text(&mut nodes[0].connect(), &["CLUSTER", "NODES"]).contains("yyy"));
    assert_works(&Watched::connect(&format!("{}?sharded=true", nodes[0].url())));
}
