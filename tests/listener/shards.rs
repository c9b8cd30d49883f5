//! Shard channels, where comparing replies with Redis's cannot show it.

use pubsub::MailboxOptions;

use super::*;

fn shard_subscriber(bus: &Bus, channel: &str) -> Connection {
    let mut connection = bus.connect();
    assert_eq!(connection.call(&["SSUBSCRIBE", channel]), acknowledgement("ssubscribe", channel, 1));
    connection
}

fn shard_message(channel: &str, data: &str) -> Reply {
    Reply::Array(["smessage", channel, data].map(Reply::bulk).to_vec())
}

#[test]
fn the_servers_of_one_broker_share_them_and_the_program_does_not() {
    let (bus, stranger) = (Bus::new(), Bus::new());
    let mailbox = bus.broker.mailbox(MailboxOptions::new());
    mailbox.psubscribe("*").unwrap();
    let mut subscriber = shard_subscriber(&bus, "a");
    let other = bus.broker.listen("0").unwrap();
    assert_eq!(Connection::open(other.port().unwrap()).call(&["SPUBLISH", "a", "hi"]), Reply::Integer(1));
    assert_eq!(stranger.connect().call(&["SPUBLISH", "a", "no"]), Reply::Integer(0));
    assert_eq!((mailbox.queued().messages, bus.broker.channels().len()), (0, 0));
    assert_eq!(bus.broker.publish("a", "no"), Ok(1));
    assert_eq!(subscriber.drain(), [shard_message("a", "hi")]);

    drop(subscriber);
    eventually(|| bus.connect().call(&["PUBSUB", "SHARDCHANNELS"]) == Reply::Array(vec![]));
}

#[test]
fn their_messages_keep_their_place_among_the_others() {
    let bus = Bus::new();
    let (mut subscriber, mut publisher) = (shard_subscriber(&bus, "a"), bus.connect());
    subscriber.call(&["SUBSCRIBE", "a"]);
    let large = "x".repeat(20_000);
    publisher.send_raw(&[encode(&["PUBLISH", "a", "1"]), encode(&["SPUBLISH", "a", &large])].concat().repeat(500));
    publisher.drain();
    let expected = [message("a", "1"), shard_message("a", &large)];
    assert!(subscriber.drain().into_iter().eq(expected.into_iter().cycle().take(1000)));
}

#[test]
fn the_empty_class_is_a_pattern_that_matches_nothing() {
    let bus = Bus::new();
    let mut subscriber = bus.connect();
    subscriber.call(&["PSUBSCRIBE", "[]"]);
    let channels = (0..=255).map(|byte| vec![byte]).chain([vec![], b"[]".to_vec()]);
    channels.for_each(|channel| assert_eq!(bus.broker.publish(channel, "x"), Ok(0)));
}

#[test]
fn they_are_under_the_same_limits() {
    let bus = Bus::with(ListenOptions::new().max_subscriptions(1).max_bytes(1 << 20));
    let (mut stuck, mut publisher) = (shard_subscriber(&bus, "a"), bus.connect());
    assert!(matches!(stuck.call(&["SUBSCRIBE", "b"]), Reply::Error(text) if text.contains("limit is 1")));
    let long = "c".repeat(pubsub::MAX_CHANNEL_LEN + 1);
    assert_eq!(publisher.call(&["SPUBLISH", &long, "x"]), error("ERR the channel is longer than 64 KiB"));
    eventually(|| publisher.call(&["SPUBLISH", "a", &"x".repeat(500_000)]) == Reply::Integer(0));
    assert_eq!(bus.server.totals().overflowed, 1);
}
