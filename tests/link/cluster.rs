//! A real Redis Cluster.

use super::nodes::{join, share_slots};
use super::*;

/// A node that soon notices when others are silent.
fn node(files: &Scratch, name: &str, arguments: &[&str]) -> RedisServer {
    nodes::node(files, name, &[&["--cluster-node-timeout", "1500"], arguments].concat())
}

fn three_nodes(files: &Scratch) -> [RedisServer; 3] {
    let nodes = ["a", "b", "c"].map(|name| node(files, name, &[]));
    share_slots(&nodes);
    nodes
}

#[track_caller]
fn assert_hears(mailbox: &Mailbox, node: &RedisServer) {
    node.connect().call(&["PUBLISH", "a", &node.address()]);
    assert_eq!(show(&mailbox.receive_timeout(PATIENCE).unwrap()), format!("a={}", node.address()));
}

#[test]
#[ignore = "slow"]
fn the_link_moves_from_node_to_node_as_they_die_or_freeze() {
    let files = Scratch::new("moves");
    let mut nodes = three_nodes(&files);
    join(&nodes);
    let broker = Watched::connect_with(&nodes[0].url(), ConnectOptions::new().heartbeat(HEARTBEAT));
    let mailbox = subscribed(&broker, "a");
    broker.flush(PATIENCE).unwrap();
    nodes.iter().for_each(|node| assert_hears(&mailbox, node));

    nodes[0].stop();
    broker.expect_status(Status::Disconnected);
    let [second, third] =
        if broker.expect_status(Status::Connected).contains(&nodes[1].address()) { [1, 2] } else { [2, 1] };
    nodes[1..].iter().for_each(|node| assert_hears(&mailbox, node));
    assert_eq!(mailbox.gaps(), 1);

    nodes[second].pause();
    assert!(broker.expect_status(Status::Disconnected).contains("heartbeat"));
    assert!(broker.expect_status(Status::Connected).contains(&nodes[third].address()));
    assert_hears(&mailbox, &nodes[third]);
    broker.expect_failure(Error::Connection, "reaches no other node");
    assert_eq!(mailbox.gaps(), 3);
}

#[test]
#[ignore = "slow"]
fn the_gap_of_a_node_that_was_cut_off_ends_when_it_reaches_another_again() {
    let files = Scratch::new("cut-off");
    let nodes = three_nodes(&files);
    join(&nodes);
    let broker = Watched::connect_with(&nodes[0].url(), ConnectOptions::new().heartbeat(HEARTBEAT));
    let early = Marked::new(subscribed(&broker, "a"));
    nodes[1..].iter().for_each(RedisServer::pause);
    broker.expect_failure(Error::Connection, "reaches no other node");
    let late = Marked::new(subscribed(&broker, "a"));

    // The link's own return ends nothing while its node is alone.
    broker.flush(PATIENCE).unwrap();
    nodes[0].connect().call(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    broker.expect_status(Status::Disconnected);
    broker.expect_status(Status::Connected);
    broker.flush(PATIENCE).unwrap();
    assert!(early.events().is_empty() && late.events().is_empty());

    nodes[1..].iter().for_each(RedisServer::resume);
    early.expect_gap();
    late.expect_gap();
}

#[test]
#[ignore = "slow"]
fn nodes_that_join_later_are_learnt() {
    let files = Scratch::new("join-later");
    let mut nodes = three_nodes(&files);
    let broker = Watched::connect_with(&nodes[0].url(), ConnectOptions::new().heartbeat(HEARTBEAT));
    let mailbox = subscribed(&broker, "a");
    join(&nodes);
    let mut admin = nodes[0].connect();
    let before = calls(&mut admin, "hello");
    eventually(|| calls(&mut admin, "hello") > before + 1);
    nodes[0].stop();
    broker.expect_status(Status::Disconnected);
    broker.expect_status(Status::Connected);
    assert_hears(&mailbox, &nodes[2]);
}

#[test]
#[ignore = "slow"]
fn a_forked_child_rejoins_though_the_urls_node_has_died() {
    alone(&[], || {
        let files = Scratch::new("forked");
        let mut nodes = three_nodes(&files);
        join(&nodes);
        let broker = Watched::connect(&nodes[0].url());
        nodes[0].stop();
        in_child(|| broker.rejoin().is_ok() && broker.publish_confirmed("a", "", PATIENCE) == Ok(0));
    });
}

#[test]
fn a_user_who_may_not_list_the_nodes_is_told_once_and_served() {
    let files = Scratch::new("unlisted");
    let node = node(&files, "a", &["--user", "app", "on", ">sesame", "&*", "+@all"]);
    let options = ConnectOptions::new().heartbeat(HEARTBEAT);
    let (broker, mut admin) = (Watched::connect_with(&with_login(&node, "app:sesame"), options), node.connect());
    admin.call(&["ACL", "SETUSER", "app", "-cluster"]);
    broker.expect_failure(Error::Refused, "CLUSTER NODES was answered with NOPERM");
    admin.call(&["ACL", "LOG", "RESET"]);
    admin.call(&["CLIENT", "KILL", "USER", "app"]);
    broker.expect_status(Status::Disconnected);
    assert_works(&broker);
    assert_eq!((admin.call(&["ACL", "LOG"]).items().len(), broker.failures.try_recv().ok()), (0, None));
}

#[test]
#[ignore = "slow"]
fn other_nodes_that_turn_the_link_away_do_not_keep_it_from_the_urls() {
    let files = Scratch::new("turned-away");
    let nodes = three_nodes(&files);
    join(&nodes);
    let (broker, mut admin) = (Watched::connect(&nodes[0].url()), nodes[0].connect());
    let mailbox = subscribed(&broker, "a");
    broker.flush(PATIENCE).unwrap();
    // Users and passwords are each node's own.
    nodes[1..].iter().for_each(|node| drop(node.connect().call(&["CONFIG", "SET", "requirepass", "sesame"])));
    admin.call(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    broker.expect_status(Status::Disconnected);
    assert!(broker.expect_status(Status::Connected).contains(&nodes[0].address()));
    assert_hears(&mailbox, &nodes[0]);
}

#[test]
#[ignore = "slow"]
fn the_link_leaves_a_node_that_is_removed_from_its_cluster() {
    let files = Scratch::new("removed");
    let nodes = ["stays", "goes"].map(|name| node(&files, name, &[]));
    nodes[0].connect().call(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    join(&nodes);
    let broker = Watched::connect_with(&nodes[1].url(), ConnectOptions::new().heartbeat(HEARTBEAT));
    let mailbox = subscribed(&broker, "a");
    broker.flush(PATIENCE).unwrap();
    // This is what `redis-cli --cluster del-node` does.
    nodes[0].connect().call(&["CLUSTER", "FORGET", &text(&mut nodes[1].connect(), &["CLUSTER", "MYID"])]);
    nodes[1].connect().call(&["CLUSTER", "RESET", "SOFT"]);
    assert!(broker.expect_status(Status::Disconnected).contains("removed from its cluster"));
    assert!(broker.expect_status(Status::Connected).contains(&nodes[0].address()));
    assert_hears(&mailbox, &nodes[0]);
}
