//! Building a Redis Cluster.

#![allow(dead_code, reason = "each test program uses a part")]

use crate::eventually;
use crate::support::{RedisServer, Scratch};

pub fn text(server: &RedisServer, command: &[&str]) -> String {
    String::from_utf8_lossy(server.connect().call(command).bytes()).into()
}

/// A node with no slots. It takes no other node for dead, unless `arguments` give it another `--cluster-node-timeout`.
pub fn node(files: &Scratch, name: &str, arguments: &[&str]) -> RedisServer {
    let cluster = ["--cluster-enabled", "yes", "--cluster-port", RedisServer::SECOND_PORT];
    let state = ["--dir", &files.path(""), "--cluster-config-file", name, "--repl-diskless-sync-delay", "0"];
    RedisServer::start(&[&cluster[..], &state, &["--cluster-node-timeout", "600000"], arguments].concat())
}

/// Gives each of the first three nodes a third of the slots.
pub fn share_slots(nodes: &[RedisServer]) {
    for (node, [first, last]) in nodes.iter().zip([["0", "4999"], ["5000", "9999"], ["10000", "16383"]]) {
        node.connect().call(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
    }
}

/// Returns once each node is linked to all the others.
pub fn join<'a>(nodes: impl IntoIterator<Item = &'a RedisServer>) {
    let nodes = Vec::from_iter(nodes);
    for (index, known) in nodes.iter().enumerate() {
        let listing = text(known, &["CLUSTER", "NODES"]);
        let own = listing.lines().find(|line| line.contains("myself")).unwrap();
        let bus = own.split(['@', ',', ' ']).nth(2).unwrap();
        for node in &nodes[index + 1..] {
            node.connect().call(&["CLUSTER", "MEET", "127.0.0.1", &known.port().to_string(), bus]);
        }
    }
    let is_linked = |line: &&str| line.contains(" connected") && !line.contains("handshake");
    for node in &nodes {
        eventually(|| text(node, &["CLUSTER", "NODES"]).lines().filter(is_linked).count() == nodes.len());
    }
}

/// Like [`join`], but it also waits until each node knows who has every slot.
pub fn form<'a>(nodes: impl IntoIterator<Item = &'a RedisServer> + Clone) {
    join(nodes.clone());
    for node in nodes {
        eventually(|| text(node, &["CLUSTER", "INFO"]).contains("cluster_state:ok"));
    }
}
