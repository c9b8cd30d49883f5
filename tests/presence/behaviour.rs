//! What holds on every URL.

use std::sync::mpsc;
use std::task::{Context, Poll, Wake, Waker};

use pubsub::{Joined, MAX_PRESENCE_KEY_LEN, MAX_PRESENCE_VALUE_LEN, MAX_ROOM_LEN, Overflow};

use super::*;

macro_rules! on_every_url {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn memory() {
                super::$name(concat!("memory://", stringify!($name)));
            }

            #[test]
            #[cfg(feature = "ipc")]
            fn ipc() {
                let files = crate::support::Scratch::new(&stringify!($name)[..24]);
                super::$name(&format!("ipc://{}", files.path("bus")));
            }

            #[test]
            #[cfg(feature = "redis")]
            fn redis() {
                let server = crate::support::RedisServer::start(&[]);
                super::$name(&server.url());
            }
        }
    )*};
}

on_every_url!(
    a_watcher_gets_what_is_there_and_then_each_change,
    calls_take_effect_in_order_with_no_waiting,
    names_keys_and_values_are_any_bytes_within_limits,
    a_slow_watcher_loses_nothing_and_holds_little,
    a_handler_may_use_the_room_and_stops_with_its_watch,
    patterns_and_lists_of_channels_show_nothing_of_presence,
    events_add_up_to_the_list_whatever_is_done,
    list_and_flush_can_be_awaited,
    a_forked_child_keeps_its_watches_as_it_keeps_subscriptions,
);

fn a_watcher_gets_what_is_there_and_then_each_change(url: &str) {
    let (one, other) = (connect(url), connect(url));
    let room = one.presence("room").unwrap();
    let (first, second) = (room.join("ann", "1").unwrap(), room.join("ann", "2").unwrap());
    let _elsewhere = one.presence("room2").unwrap().join("bob", "").unwrap();
    room.flush(PATIENCE).unwrap();
    let mut tally = Tally::new(&other, "room");
    assert_eq!(tally.take(2), ["Join ann=1", "Join ann=2"]);
    let seen = other.presence("room").unwrap();
    assert_eq!(seen.list().unwrap().iter().map(PresenceEntry::id).collect::<Vec<_>>(), [first.id(), second.id()]);

    first.update("1").unwrap();
    first.update("3").unwrap();
    assert_eq!(tally.take(1), ["Update ann=3"]);
    assert_eq!(list(&seen), ["ann=3", "ann=2"]);
    second.leave();
    second.leave();
    assert_fails(second.update("4"), Error::Closed, "has left");
    drop(first);
    assert_eq!(tally.take(2), ["Leave ann=2", "Leave ann=3"]);
    assert_eq!(list(&seen), NOBODY);
}

fn calls_take_effect_in_order_with_no_waiting(url: &str) {
    let broker = connect(url);
    let (room, mailbox) = (broker.presence("room").unwrap(), broker.mailbox(MailboxOptions::new()));
    drop(room.join("gone", "").unwrap());
    let _watch = room.watch_with(&mailbox).unwrap();
    let me = room.join("ann", "1").unwrap();
    me.update("2").unwrap();
    assert_eq!(list(&room), ["ann=2"]);
    drop(me);
    for kind in [PresenceChange::Join, PresenceChange::Update, PresenceChange::Leave] {
        let message = mailbox.receive_timeout(PATIENCE).unwrap();
        assert_eq!((message.channel(), PresenceEvent::decode(message.data()).unwrap().kind), (&b"room"[..], kind));
    }

    let me = room.join("ann", "").unwrap();
    drop(broker);
    assert_fails(me.update("3"), Error::Closed, "closed");
    assert_fails(room.join("bob", ""), Error::Closed, "closed");
    assert_fails(room.list(), Error::Closed, "closed");
    assert_fails(room.watch(|_| ()), Error::Closed, "closed");
}

fn names_keys_and_values_are_any_bytes_within_limits(url: &str) {
    let (one, other) = (connect(url), connect(url));
    let long = [0xff; MAX_ROOM_LEN];
    let names: [&[u8]; 9] = [b"", b"a", b"ae", b"av", b"a:", b"../../x", b"}{\0\r\n", b"*", &long];
    let _all = names.map(|name| one.presence(name).unwrap().join(name, name).unwrap());
    let room = one.presence("large").unwrap();
    let large = room.join("k", vec![7; MAX_PRESENCE_VALUE_LEN]).unwrap();
    room.flush(PATIENCE).unwrap();
    for name in names {
        let entries = other.presence(name).unwrap().list().unwrap();
        assert_eq!(entries.iter().map(|it| (it.key(), it.value())).collect::<Vec<_>>(), [(name, name)]);
    }
    assert!(other.presence("large").unwrap().list().unwrap()[0].value() == vec![7; MAX_PRESENCE_VALUE_LEN]);

    assert_fails(one.presence([0; MAX_ROOM_LEN + 1]), Error::Invalid, "name has 1025 bytes, and the limit is 1024");
    assert_fails(room.join([0; MAX_PRESENCE_KEY_LEN + 1], ""), Error::Invalid, "key has 1025 bytes");
    assert_fails(room.join("", vec![0; MAX_PRESENCE_VALUE_LEN + 1]), Error::Invalid, "value has 1048577 bytes");
    assert_fails(large.update(vec![0; MAX_PRESENCE_VALUE_LEN + 1]), Error::Invalid, "the limit is 1048576");
    assert_fails(room.watch_with(&one.mailbox(MailboxOptions::new().latest(true))), Error::Invalid, "latest");
    assert_fails(room.watch_with(&Broker::new().mailbox(MailboxOptions::new())), Error::Invalid, "another broker");
}

fn a_slow_watcher_loses_nothing_and_holds_little(url: &str) {
    let (one, other) = (connect(url), connect(url));
    let small = MailboxOptions::new().max_messages(2).block_timeout(Duration::ZERO);
    let policies = [Overflow::Block, Overflow::DropOldest, Overflow::DropNewest, Overflow::Disconnect];
    let tallies = policies.map(|policy| Tally::with_options(&other, "room", small.overflow(policy)));
    let room = one.presence("room").unwrap();
    let _entries: Vec<_> = (0..20).map(|key| room.join(key.to_string(), "").unwrap()).collect();
    let busy = room.join("busy", "").unwrap();
    for round in 0..1000 {
        busy.update(format!("{round:10000}")).unwrap();
        drop(room.join("brief", "").unwrap());
    }
    busy.update("done").unwrap();
    let expected = list(&room);
    assert_eq!(list(&other.presence("room").unwrap()), expected);
    for mut tally in tallies {
        tally.reach(&expected);
        assert!(tally.events < 1000 && tally.mailbox.dropped() == 0, "{}", tally.events);
    }
}

fn a_handler_may_use_the_room_and_stops_with_its_watch(url: &str) {
    let broker = connect(url);
    let (room, (sender, seen)) = (broker.presence("room").unwrap(), mpsc::channel());
    let inner = room.clone();
    let watch = room.watch(move |event| sender.send((event.kind, list(&inner))).unwrap()).unwrap();
    let me = room.join("ann", "1").unwrap();
    assert_eq!(seen.recv_timeout(PATIENCE).unwrap(), (PresenceChange::Join, vec!["ann=1".into()]));
    drop(watch);
    drop(me);
    assert_eq!(seen.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    assert_eq!(list(&room), NOBODY);
}

fn patterns_and_lists_of_channels_show_nothing_of_presence(url: &str) {
    let (one, other) = (connect(url), connect(url));
    let (mut tally, all) = (Tally::new(&other, "room"), other.mailbox(MailboxOptions::new()));
    all.psubscribe("*").and(all.subscribe("room")).unwrap();
    all.flush(PATIENCE).unwrap();
    let _me = one.presence("room").unwrap().join("ann", "").unwrap();
    tally.reach(&["ann="]);
    assert_eq!(other.totals().clients, 2);
    one.publish("room", "no event").unwrap();
    assert_eq!(all.receive_timeout(PATIENCE).unwrap().data(), b"no event");
    assert_eq!((other.channels(), tally.next_within(Duration::ZERO)), (vec![b"room".to_vec()], None));
}

fn events_add_up_to_the_list_whatever_is_done(url: &str) {
    const ROOMS: [&str; 3] = ["a", "b", "c"];
    let seed = std::env::var("PRESENCE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, brokers) = (fastrand::Rng::with_seed(seed), [(); 3].map(|()| connect(url)));
    let (mut entries, mut tallies) = (Vec::<(Joined, &str, String)>::new(), Vec::<(Tally, &str)>::new());
    for step in 1..=3000 {
        let (broker, name) = (&brokers[random.usize(..3)], ROOMS[random.usize(..3)]);
        let value = step.to_string().repeat(if random.u8(..8) == 0 { 2000 } else { 1 });
        let (entry, tally) = (random.usize(..entries.len().max(1)), random.usize(..tallies.len().max(1)));
        match random.u8(..100) {
            0..25 => entries.push((broker.presence(name).unwrap().join("k", &value).unwrap(), name, value)),
            25..60 if !entries.is_empty() => {
                entries[entry].0.update(&value).unwrap();
                entries[entry].2 = value;
            }
            60..83 if !entries.is_empty() => drop(entries.swap_remove(entry)),
            83..86 => {
                let options = MailboxOptions::new().max_messages(random.usize(..4));
                tallies.push((Tally::with_options(broker, name, options), name));
            }
            86..89 if !tallies.is_empty() => drop(tallies.swap_remove(tally)),
            89..92 => drop(broker.presence(name).unwrap().list().unwrap()),
            _ => drop(tallies.get_mut(tally).map(|(tally, _)| tally.next_within(Duration::ZERO))),
        }
        if step % 500 == 0 {
            brokers.iter().for_each(|broker| broker.presence("").unwrap().flush(PATIENCE).unwrap());
            for name in ROOMS {
                let own = entries.iter().filter(|(_, room, _)| *room == name);
                let model: BTreeMap<_, _> = own.map(|(joined, _, value)| (joined.id(), format!("k={value}"))).collect();
                let expected: Vec<_> = model.values().collect();
                tallies.iter_mut().filter(|(_, room)| *room == name).for_each(|(tally, _)| tally.reach(&expected));
                let lists = brokers.each_ref().map(|broker| broker.presence(name).unwrap().list().unwrap());
                assert!(lists[0].iter().map(|entry| (entry.id(), show(entry))).collect::<BTreeMap<_, _>>() == model);
                assert!(lists[0] == lists[1] && lists[1] == lists[2]);
            }
        }
    }
}

fn a_forked_child_keeps_its_watches_as_it_keeps_subscriptions(url: &str) {
    let mut worker = worker::start_worker(url, NEVER);
    worker.obey("join 1");
    worker.obey("fork watching");
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) =
        (std::pin::pin!(future), Waker::from(std::sync::Arc::new(Unpark(std::thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => std::thread::park(),
        }
    }
}

fn list_and_flush_can_be_awaited(url: &str) {
    let (one, other) = (connect(url), connect(url));
    let room = one.presence("room").unwrap();
    let me = room.join("ann", "").unwrap();
    block_on(room.flush_async(PATIENCE)).unwrap();
    assert_eq!(block_on(other.presence("room").unwrap().list_async()).unwrap()[0].id(), me.id());
}

#[test]
fn what_is_no_event_is_not_decoded() {
    let event = |kind: u8, key_len: u8| [&[kind, 0, 0, 0, key_len][..], &[0; 27], b"keyvalue"].concat();
    assert_eq!(show(&PresenceEvent::decode(&event(3, 3)).unwrap().entry), "key=value");
    for payload in [&event(0, 3)[..], &event(4, 3), &event(1, 9), &event(1, 0)[..31], b""] {
        assert_eq!(PresenceEvent::decode(payload), None);
    }
}
