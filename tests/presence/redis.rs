//! Real servers: leases, outages, failovers and clusters.

use std::sync::mpsc;

use super::cluster::{form, node, text};
use super::support::{RedisServer, Reply, Scratch};
use super::worker::{entries, start_worker};
use super::*;

const KEY: &str = "__libpubsub__:presence:{p}";
/// On a slow machine a live broker's entries may expire and return with this, so tests only say where things end.
const QUICK: Duration = Duration::from_millis(300);

fn has_key(server: &RedisServer) -> bool {
    server.connect().call(&["DBSIZE"]) != Reply::Integer(0)
}

/// How many commands of presence's the server has run, also in scripts.
fn commands(server: &RedisServer) -> u64 {
    let ours = |line: &&str| ["cmdstat_z", "cmdstat_eval", "cmdstat_publish"].iter().any(|it| line.starts_with(it));
    text(server, &["INFO", "commandstats"])
        .lines()
        .filter(ours)
        .map(|line| line.split(['=', ',']).nth(1).unwrap().parse::<u64>().unwrap())
        .sum()
}

fn expect_list(broker: &Broker, expected: &[&str]) {
    eventually(|| {
        let mut listed: Vec<_> = broker.presence("room").unwrap().list().unwrap_or_default().iter().map(show).collect();
        listed.sort();
        listed == expected
    });
}

#[test]
fn closing_and_exiting_leave_at_once_and_a_child_keeps_to_itself() {
    let server = RedisServer::start(&[]);
    worker::closing_and_exiting_leave_at_once_and_a_child_keeps_to_itself(&server.url());
    eventually(|| !has_key(&server));
}

#[test]
fn a_program_that_only_makes_a_handle_sends_nothing() {
    let server = RedisServer::start(&[]);
    let broker = connect_beating(&server.url(), QUICK);
    broker.presence("room").unwrap().flush(PATIENCE).unwrap();
    drop(broker);
    assert_eq!(commands(&server), 0);
}

#[test]
fn a_killed_workers_entries_leave_when_its_own_lease_ends_which_is_within_three_heartbeats() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    let (mut tally, mut worker) = (Tally::new(&broker, "room"), start_worker(&server.url(), Duration::from_secs(1)));
    worker.obey("join 1500");
    tally.reach(&entries(1500));
    drop(worker);
    let mut admin = server.connect();
    let leases = admin.call(&["ZRANGEBYLEX", KEY, "[d:", "(d;"]);
    let number = |digits: &[u8]| str::from_utf8(digits).unwrap().parse::<u64>().unwrap();
    let time = admin.call(&["TIME"]);
    let now = number(time.items()[0].bytes()) * 1000 + number(time.items()[1].bytes()) / 1000;
    assert!(leases.items().iter().all(|lease| number(&lease.bytes()[2..18]) < now + 3000));
    tally.reach(NOBODY);
}

#[test]
fn entries_expire_though_nobody_is_awake_and_a_watcher_that_thaws_hears_of_it() {
    let server = RedisServer::start(&[]);
    let (mut watcher, mut worker) = (start_worker(&server.url(), NEVER), start_worker(&server.url(), QUICK));
    watcher.obey("watch");
    worker.obey("join 1");
    watcher.obey("reach 0=");
    watcher.freeze();
    drop(worker);
    eventually(|| !has_key(&server));
    watcher.thaw();
    watcher.obey("reach");
}

#[test]
fn a_frozen_workers_entries_leave_and_return_as_the_youngest() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    let (mut tally, mut worker) = (Tally::new(&broker, "room"), start_worker(&server.url(), QUICK));
    worker.obey("join 1");
    let _me = broker.presence("room").unwrap().join("ann", "").unwrap();
    tally.reach(&["0=", "ann="]);
    let before = tally.entries.clone();
    worker.freeze();
    tally.reach(&["ann="]);
    worker.thaw();
    tally.reach(&["0=", "ann="]);
    assert_eq!(tally.entries, before);
    eventually(|| list(&broker.presence("room").unwrap()) == ["ann=", "0="]);
}

#[test]
fn entries_return_after_a_restart_with_what_was_done_meanwhile() {
    let mut server = RedisServer::start(&[]);
    let (one, other) = (connect_beating(&server.url(), QUICK), connect(&server.url()));
    let (room, mut tally) = (one.presence("room").unwrap(), Tally::new(&other, "room"));
    let [_idle, busy, leaver] = ["idle", "busy", "leaver"].map(|key| room.join(key, "").unwrap());
    tally.reach(&["idle=", "busy=", "leaver="]);
    server.restart();
    expect_list(&other, &["busy=", "idle=", "leaver="]);

    server.stop();
    drop(leaver);
    (0..100).for_each(|round| busy.update(vec![round; 1 << 20]).unwrap());
    busy.update("done").unwrap();
    let _new = room.join("new", "").unwrap();
    assert_fails(room.flush(Duration::from_millis(50)), Error::Timeout, "did not answer");
    server.restart();
    tally.reach(&["idle=", "busy=done", "new="]);
    expect_list(&other, &["busy=done", "idle=", "new="]);
    let received = text(&server, &["INFO", "stats"]);
    let bytes = received.lines().find_map(|line| line.strip_prefix("total_net_input_bytes:")).unwrap();
    assert!(bytes.parse::<u64>().unwrap() < 30 << 20, "the values in between were kept: {bytes}");
}

#[test]
fn events_add_up_though_connections_keep_breaking() {
    let server = RedisServer::start(&[]);
    let (one, other) = (connect(&server.url()), connect(&server.url()));
    let (room, mut tally, mut admin) = (one.presence("room").unwrap(), Tally::new(&other, "room"), server.connect());
    let (mut random, mut joined) = (fastrand::Rng::with_seed(2), Vec::new());
    for step in 0..400 {
        joined.push(room.join(step.to_string(), "").unwrap());
        joined[random.usize(..joined.len())].update(step.to_string()).unwrap();
        if random.bool() {
            drop(joined.swap_remove(random.usize(..joined.len())));
        }
        match step % 80 {
            0 => drop(admin.call(&["CLIENT", "KILL", "TYPE", "pubsub"])),
            40 => drop(admin.call(&["CLIENT", "KILL", "TYPE", "normal"])),
            70 => room.flush(PATIENCE).unwrap(),
            _ => {}
        }
    }
    room.flush(PATIENCE).unwrap();
    let listed = list(&room);
    assert_eq!(listed.len(), joined.len());
    tally.reach(&listed);
}

#[test]
fn changes_that_are_never_published_are_found_by_the_next_check() {
    let server = RedisServer::start(&[]);
    server.connect().call(&["ACL", "SETUSER", "mute", "on", ">p", "~*", "&*", "+@all", "-publish"]);
    let (mute, other) =
        (connect(&format!("redis://mute:p@{}", server.address())), connect_beating(&server.url(), QUICK));
    let mut tally = Tally::new(&other, "room");
    let me = mute.presence("room").unwrap().join("ann", "").unwrap();
    assert_eq!(tally.take(1), ["Join ann="]);
    drop(me);
    assert_eq!(tally.take(1), ["Leave ann="]);
}

#[test]
fn a_refusal_names_what_is_needed_and_entries_come_once_it_is_lifted() {
    let server = RedisServer::start(&[]);
    server.connect().call(&[
        "ACL",
        "SETUSER",
        "u",
        "on",
        ">p",
        "~__libpubsub__:*",
        "&__libpubsub__:*",
        "+@all",
        "-eval",
    ]);
    let (broker, (sender, failures)) =
        (connect_beating(&format!("redis://u:p@{}", server.address()), QUICK), mpsc::channel());
    broker.on_error(move |failure, _| drop(sender.send(failure.clone())));
    let room = broker.presence("room").unwrap();
    let _me = room.join("ann", "").unwrap();
    assert!(
        std::iter::from_fn(|| failures.recv_timeout(PATIENCE).ok())
            .any(|failure| failure.error() == Error::Refused && failure.text().contains("EVAL"))
    );
    assert_fails(room.flush(PATIENCE), Error::Refused, "presence needs");
    assert_fails(room.list(), Error::Refused, "presence needs");
    server.connect().call(&["ACL", "SETUSER", "u", "+eval"]);
    expect_list(&connect(&server.url()), &["ann="]);
}

#[test]
fn databases_have_rooms_of_their_own() {
    let server = RedisServer::start(&[]);
    let [zero, two] = [0, 2].map(|database| connect(&format!("{}/{database}", server.url())));
    let mut tally = Tally::new(&two, "room");
    let _ann = zero.presence("room").unwrap().join("ann", "").unwrap();
    assert_eq!(list(&zero.presence("room").unwrap()), ["ann="]);
    let _bob = two.presence("room").unwrap().join("bob", "").unwrap();
    assert_eq!(tally.take(1), ["Join bob="]);
}

#[test]
fn a_join_and_a_heartbeat_take_as_many_commands_among_many_entries_as_among_few() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url());
    let (room, mut joined) = (broker.presence("room").unwrap(), Vec::new());
    let costs = [100, 5000].map(|count| {
        for key in 0..count {
            joined.push(room.join("k", "").unwrap());
            joined.push(broker.presence(key.to_string()).unwrap().join("k", "").unwrap());
        }
        room.flush(PATIENCE).unwrap();
        let start = commands(&server);
        // A flush with nothing to send renews the lease, as a heartbeat does.
        room.flush(PATIENCE).unwrap();
        let beaten = commands(&server);
        joined.push(room.join("k", "").unwrap());
        room.flush(PATIENCE).unwrap();
        (beaten - start, commands(&server) - beaten)
    });
    assert!(costs.iter().all(|&(beat, join)| (1..20).contains(&beat) && (1..50).contains(&join)), "{costs:?}");
}

#[test]
fn a_failover_that_loses_the_last_changes_is_put_right() {
    let files = Scratch::new("failover");
    let start =
        |name| RedisServer::start(&["--dir", &files.path(""), "--dbfilename", name, "--repl-diskless-sync", "no"]);
    let (first, second, configuration) = (start("first"), start("second"), files.path("sentinel.conf"));
    std::fs::write(&configuration, format!("sentinel monitor bus 127.0.0.1 {} 1\n", first.port())).unwrap();
    let sentinel = RedisServer::start(&[&configuration, "--sentinel"]);
    let url = format!("redis+sentinel://{}/bus", sentinel.address());
    // A sentinel that is set up anew is only noticed at a heartbeat.
    let [one, other] = [(); 2].map(|()| connect_beating(&url, Duration::from_secs(1)));
    let (room, mut tally) = (one.presence("room").unwrap(), Tally::new(&other, "room"));
    let [_idle, busy, leaver] = ["idle", "busy", "leaver"].map(|key| room.join(key, "").unwrap());
    room.flush(PATIENCE).unwrap();

    second.connect().call(&["REPLICAOF", "127.0.0.1", &first.port().to_string()]);
    eventually(|| has_key(&second));
    second.connect().call(&["REPLICAOF", "NO", "ONE"]);
    drop(leaver);
    busy.update("lost").unwrap();
    let _new = room.join("new", "").unwrap();
    tally.reach(&["idle=", "busy=lost", "new="]);

    sentinel.connect().call(&["SENTINEL", "REMOVE", "bus"]);
    sentinel.connect().call(&["SENTINEL", "MONITOR", "bus", "127.0.0.1", &second.port().to_string(), "1"]);
    drop(first);
    let _last = room.join("last", "").unwrap();
    room.flush(PATIENCE).unwrap();
    let expected = ["busy=lost", "idle=", "last=", "new="];
    tally.reach(&expected);
    expect_list(&other, &expected);
}

fn a_cluster_goes_on_when_a_replica_takes_over(name: &str, parameters: &str) {
    let files = Scratch::new(name);
    let [bystander, mut primary, replica] = ["a", "b", "c"].map(|name| node(&files, name, &[]));
    assert_ne!(primary.connect().call(&["CLUSTER", "KEYSLOT", KEY]), Reply::Integer(0));
    bystander.connect().call(&["CLUSTER", "ADDSLOTS", "0"]);
    primary.connect().call(&["CLUSTER", "ADDSLOTSRANGE", "1", "16383"]);
    form([&bystander, &primary, &replica]);
    let [one, other] = [(); 2].map(|()| connect_beating(&format!("{}{parameters}", bystander.url()), QUICK));
    let (room, mut tally) = (one.presence("room").unwrap(), Tally::new(&other, "room"));
    let me = room.join("ann", "1").unwrap();
    tally.reach(&["ann=1"]);
    replica.connect().call(&["CLUSTER", "REPLICATE", &text(&primary, &["CLUSTER", "MYID"])]);
    eventually(|| has_key(&replica));
    eventually(|| text(&bystander, &["CLUSTER", "NODES"]).contains("slave"));
    primary.stop();
    me.update("2").unwrap();
    replica.connect().call(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    tally.reach(&["ann=2"]);
    expect_list(&other, &["ann=2"]);
}

#[test]
fn a_cluster_goes_on_when_a_replica_takes_the_keys_place() {
    a_cluster_goes_on_when_a_replica_takes_over("cluster", "");
}

#[test]
#[ignore = "slow"]
fn so_does_one_with_sharded_channels() {
    a_cluster_goes_on_when_a_replica_takes_over("sharded", "?sharded=true");
}
