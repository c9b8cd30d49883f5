//! What subscribers get, and in what order.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;

use pubsub::MailboxOptions;

use super::*;

/// Runs `test` while another thread publishes rising numbers to each of `channels`.
fn while_publishing(broker: &Broker, channels: &[&str], test: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in (0u64..).take_while(|_| !stopped.load(Relaxed)) {
                channels.iter().for_each(|channel| assert!(broker.publish(channel, number.to_string()).is_ok()));
                // The readers must keep up, on however few cores.
                if number % 64 == 0 {
                    thread::sleep(Duration::from_micros(200));
                }
            }
        });
        let _stop = Stop(&stopped);
        test();
    });
}

/// The next frame that is not a message, and the channels of the messages before it.
fn skip_messages(connection: &mut Connection) -> (Reply, Vec<Reply>) {
    let mut channels = Vec::new();
    loop {
        match connection.read() {
            Reply::Array(items) if items[0] == Reply::bulk("message") => channels.push(items[1].clone()),
            other => return (other, channels),
        }
    }
}

#[test]
fn three_channels_are_acknowledged_with_rising_counts_before_any_message() {
    let bus = Bus::new();
    while_publishing(&bus.broker, &["a", "b", "c"], || {
        for _ in 0..100 {
            let mut connection = bus.connect();
            connection.send(&["SUBSCRIBE", "a", "b", "c"]);
            for (name, held) in [("a", 1), ("b", 2), ("c", 3)] {
                assert_eq!(connection.read(), acknowledgement("subscribe", name, held));
            }
            assert_eq!(connection.read().items()[0], Reply::bulk("message"));
        }
    });
}

#[test]
fn no_message_follows_the_acknowledgement_that_ends_its_subscription() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    while_publishing(&bus.broker, &["a", "b"], || {
        for _ in 0..150 {
            assert_eq!(connection.call(&["SUBSCRIBE", "a", "b"]), acknowledgement("subscribe", "a", 1));
            assert_eq!(connection.read(), acknowledgement("subscribe", "b", 2));
            connection.read();
            connection.send(&["UNSUBSCRIBE", "a"]);
            assert_eq!(skip_messages(&mut connection).0, acknowledgement("unsubscribe", "a", 1));
            connection.send(&["UNSUBSCRIBE", "b"]);
            let (last, channels) = skip_messages(&mut connection);
            assert_eq!(last, acknowledgement("unsubscribe", "b", 0));
            assert!(!channels.contains(&Reply::bulk("a")));
            assert_eq!(connection.call(&["PING"]), status("PONG"));
        }
    });
}

#[test]
fn unsubscribing_with_nothing_held_gets_one_reply() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    for command in ["unsubscribe", "punsubscribe"] {
        let expected = Reply::Array(vec![Reply::bulk(command), Reply::Null, Reply::Integer(0)]);
        assert_eq!(connection.call(&[command]), expected);
        assert_eq!(connection.drain(), []);
    }
}

#[test]
fn a_client_that_disconnects_without_a_word_leaves_no_subscription() {
    let bus = Bus::new();
    let before = bus.broker.totals();
    let (mut polite, abrupt) = (bus.subscriber("news"), bus.subscriber("weather"));
    polite.call(&["PSUBSCRIBE", "n*"]);
    // Closing on an unread message resets the connection.
    bus.broker.publish("weather", "unread").unwrap();
    assert_eq!((bus.broker.channels().len(), bus.broker.numpat()), (2, 1));
    drop((polite, abrupt));
    eventually(|| bus.server.totals().connections == 0);
    let after = bus.broker.totals();
    assert_eq!((after.clients, after.channels, after.patterns), (before.clients, 0, 0));
}

#[test]
fn a_subscriber_that_stops_reading_is_cut_off_and_holds_nobody_up() {
    let bus = Bus::with(ListenOptions::new().max_bytes(1 << 20));
    let (mut stuck, mut reader, mut publisher) = (bus.subscriber("a"), bus.subscriber("a"), bus.connect());
    let data = "x".repeat(50_000);
    for sent in 0.. {
        let count = publisher.call(&["PUBLISH", "a", &data]).integer();
        assert_eq!(reader.read(), message("a", &data));
        assert!(sent < 10_000, "the subscriber was never cut off");
        if count == 1 {
            break;
        }
    }
    eventually(|| bus.server.totals().connections == 2);
    assert_eq!(bus.server.totals().overflowed, 1);
    assert_eq!(bus.broker.totals().dropped, 1);
    assert!(stuck.read_until_closed().starts_with(b"*3\r\n$7\r\nmessage\r\n"));
}

#[test]
fn a_reply_never_overtakes_a_message_published_before_its_command() {
    let bus = Bus::new();
    let mut subscriber = bus.subscriber("a");
    for number in 0..50_000 {
        bus.broker.publish("a", number.to_string()).unwrap();
    }
    assert!(subscriber.drain().into_iter().eq((0..50_000).map(|number| message("a", number.to_string()))));
}

#[test]
fn payloads_of_every_size_arrive_whole_and_in_order() {
    let bus = Bus::new();
    let (mut subscriber, mut publisher) = (bus.subscriber("a"), bus.connect());
    let mut rng = fastrand::Rng::with_seed(1);
    let sizes = [0, 9, 10, 99, 100, 1024, 8192, 8193, 70_000, 3, 12 << 20].into_iter().chain([9000; 40]);
    let payloads: Vec<Vec<u8>> =
        sizes.map(|size| vec![0; size]).map(|mut data| (rng.fill(&mut data), data).1).collect();
    for data in &payloads {
        assert_eq!(publisher.call(&[b"PUBLISH", &b"a"[..], data]), Reply::Integer(1));
    }
    assert!(payloads.iter().all(|data| subscriber.read() == message("a", data)));
}

#[test]
fn a_long_pipeline_can_be_sent_before_any_reply_is_read() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    let word = "x".repeat(10_000);
    connection.send_raw(&encode(&["ECHO", &word]).repeat(2500));
    assert!((0..2500).all(|_| connection.read() == Reply::bulk(&word)));
}

#[test]
fn the_program_hears_connections_and_its_callbacks_hold_none_of_them_up() {
    let bus = Bus::new();
    let mailbox = bus.broker.mailbox(MailboxOptions::new());
    mailbox.path_subscribe("jobs/*").unwrap();
    let (seen, calls) = mpsc::sync_channel(0);
    let client = bus.broker.client(move |message| drop(seen.send(message.data().to_vec())));
    client.subscribe("jobs/1").unwrap();
    let calls = calls;

    let mut connection = bus.connect();
    for data in ["first", "second"] {
        assert_eq!(connection.call(&["PUBLISH", "jobs/1", data]), Reply::Integer(2));
        assert_eq!(mailbox.try_receive().unwrap().data(), data.as_bytes());
    }
    assert_eq!(connection.call(&["PUBSUB", "NUMSUB", "jobs/1"]).items()[1], Reply::Integer(1));
    assert_eq!([(); 2].map(|()| calls.recv_timeout(PATIENCE).unwrap()), [&b"first"[..], b"second"]);
}

#[test]
fn two_servers_of_one_broker_are_one_bus() {
    let bus = Bus::new();
    let other = bus.broker.listen("127.0.0.1:0").unwrap();
    let mut subscriber = bus.subscriber("a");
    assert_eq!(Connection::open(other.port().unwrap()).call(&["PUBLISH", "a", "hi"]), Reply::Integer(1));
    assert_eq!(subscriber.read(), message("a", "hi"));
}

#[test]
fn a_publisher_gets_its_reply_before_its_own_message() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    connection.call(&["HELLO", "3"]);
    connection.call(&["SUBSCRIBE", "a"]);
    connection.send_raw(b"PUBLISH a hi\r\n");
    assert_eq!(connection.drain(), [Reply::Integer(1), Reply::Push(message("a", "hi").items().to_vec())]);
}

#[test]
fn messages_from_the_program_and_from_connections_arrive_in_the_order_of_their_causes() {
    let bus = Bus::new();
    let mut subscribers = [("2", "SUBSCRIBE"), ("3", "SUBSCRIBE"), ("2", "PSUBSCRIBE"), ("3", "PSUBSCRIBE")].map(
        |(protocol, command)| {
            let mut subscriber = bus.connect();
            subscriber.call(&["HELLO", protocol]);
            subscriber.call(&[command, "a"]);
            subscriber
        },
    );
    let (mut publisher, mut rng, mut sent) = (bus.connect(), fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..500 {
        let sizes: Vec<_> = (0..rng.usize(1..6)).map(|_| rng.choice([1, 1, 1, 900, 2000]).unwrap()).collect();
        let burst: Vec<_> = (sent.len()..).zip(sizes).map(|(number, size)| format!("{number:size$}")).collect();
        if rng.bool() {
            burst.iter().for_each(|data| assert_eq!(bus.broker.publish("a", data), Ok(4)));
        } else {
            publisher.send_raw(&burst.iter().flat_map(|data| encode(&["PUBLISH", "a", data])).collect::<Vec<_>>());
            burst.iter().for_each(|_| assert_eq!(publisher.read(), Reply::Integer(4)));
        }
        sent.extend(burst.iter().map(Reply::bulk));
    }
    for subscriber in &mut subscribers {
        assert!(subscriber.drain().iter().map(|message| message.items().last().unwrap()).eq(&sent));
    }
}
