//! What members see of each other. Two in one process are two members, as two in different processes are.

use std::sync::Arc;

use super::stream::{CHANNEL, Checker, Flood, numbered};
use super::*;

#[test]
fn a_members_own_callbacks_run_before_its_publish_returns_and_others_get_it_later() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let (sender, calls) = mpsc::channel();
    let _clients = [&a, &b].map(|member| {
        let sender = sender.clone();
        let client = member.client(move |_| sender.send(std::thread::current().id()).unwrap());
        client.subscribe("news").unwrap();
        client.flush(PATIENCE).unwrap();
        client
    });
    assert_eq!(a.publish("news", "hello"), Ok(1));
    let here = std::thread::current().id();
    let mut threads: Vec<_> = calls.try_iter().collect();
    assert!(threads.contains(&here));
    threads.extend((threads.len() < 2).then(|| calls.recv_timeout(PATIENCE).unwrap()));
    assert_ne!(threads[0], threads[1]);
}

#[test]
fn a_message_reaches_each_subscription_once_and_the_counts_are_those_of_redis() {
    let bus = Bus::new();
    let (a, b, c) = (bus.join(), bus.join(), bus.join());
    let (own, first, second) = [&a, &b, &b].map(|member| member.subscribed("logs/db/error", BLOCKING)).into();
    let (own, first, second): (Mailbox, Mailbox, Mailbox) = (own, first, second);
    let _twin = a.subscribed("logs/db/error", BLOCKING);
    first.psubscribe("logs/*").unwrap();
    second.path_subscribe("logs/**/error").unwrap();
    b.flush(PATIENCE).unwrap();

    // Each member counts once for each of its channels or patterns.
    assert_eq!(a.publish_confirmed("logs/db/error", "1", PATIENCE), Ok(4));
    // The path pattern is held as one, and not as its prefix.
    assert_eq!(c.publish_confirmed("logs/db/info", "2", PATIENCE), Ok(1));
    assert_eq!((a.publish("logs/x", "3"), a.flush(PATIENCE)), (Ok(0), Ok(())));
    assert_eq!(waiting(&own), ["logs/db/error=1"]);
    assert_eq!(
        waiting(&first),
        ["logs/db/error=1", "logs/*>logs/db/error=1", "logs/*>logs/db/info=2", "logs/*>logs/x=3"]
    );
    assert_eq!(waiting(&second), ["logs/db/error=1", "logs/**/error>logs/db/error=1"]);
    assert_eq!((c.numsub("logs/db/error"), c.numpat(), c.channels().len()), (Ok(0), 0, 0));
    assert_eq!([&a, &b, &c].map(|member| member.members()), [Some(3); 3]);
    assert_eq!((b.totals().published, b.totals().delivered), (0, 6));
}

#[test]
fn a_name_is_held_until_its_last_client_lets_go() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let mut mailboxes = vec![b.subscribed("x", BLOCKING), b.subscribed("x", BLOCKING)];
    for expected in [1, 0] {
        mailboxes.pop();
        b.flush(PATIENCE).unwrap();
        assert_eq!(a.publish_confirmed("x", "", PATIENCE), Ok(expected));
    }
}

#[test]
fn a_newcomer_holds_everybodys_subscriptions_when_connect_returns() {
    let bus = Bus::new();
    let old = bus.join();
    let mailbox = old.mailbox(BLOCKING);
    (0..20_000).for_each(|n| _ = mailbox.subscribe(format!("channel {n}")).unwrap());
    let new = bus.join();
    (0..20_000).for_each(|n| _ = new.publish(format!("channel {n}"), "").unwrap());
    // What it has put in shared memory outlives it.
    drop(new);
    (0..20_000).for_each(|_| drop(mailbox.receive_timeout(PATIENCE).unwrap()));
}

#[test]
fn without_waiting_to_connect_a_publish_still_reaches_those_who_were_there() {
    let bus = Bus::new();
    let old = bus.join();
    let mailbox = old.subscribed("x", BLOCKING);
    for _ in 0..20 {
        bus.join_with(ConnectOptions::new().wait(false)).publish("x", "").unwrap();
        mailbox.receive_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn a_reply_finds_a_subscription_that_was_made_before_the_request_with_no_flush() {
    let bus = Bus::new();
    let (asker, helper) = (bus.join(), bus.join());
    let handle = helper.clone();
    let echo = helper.client(move |request| _ = handle.publish(request.data(), "").unwrap());
    echo.subscribe("request").unwrap();
    echo.flush(PATIENCE).unwrap();
    let replies = asker.mailbox(BLOCKING);
    for channel in (0..200).map(|n| format!("reply {n}")) {
        replies.subscribe(&channel).unwrap();
        asker.publish("request", &channel).unwrap();
        assert_eq!(replies.receive_timeout(PATIENCE).unwrap().channel(), channel.as_bytes());
    }
}

#[test]
fn names_and_payloads_of_every_size_arrive_whole() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let mailbox = b.mailbox(BLOCKING);
    let (longest, large) =
        (vec![b'c'; pubsub::MAX_CHANNEL_LEN], (0..9 << 20).map(|at: u32| (at % 251) as u8).collect::<Vec<_>>());
    for channel in [&b""[..], b"\0\xff\r\n", &longest] {
        mailbox.subscribe(channel).unwrap();
        mailbox.flush(PATIENCE).unwrap();
        for len in (0..20).chain(4080..4100).chain([32 << 10, large.len()]) {
            a.publish(channel, &large[..len]).unwrap();
            let message = mailbox.receive_timeout(PATIENCE).unwrap();
            assert!(message.channel() == channel && message.data() == &large[..len], "{len}");
        }
    }
}

#[test]
fn each_thread_keeps_its_order() {
    let bus = Bus::new();
    let (a, b) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(50_000)), bus.join());
    let checker = Checker::start(&b, BLOCKING);
    let floods = [0, 1, 2].map(|sender| Flood::start(&a, sender, 6000));
    eventually(|| (0..3).all(|sender| checker.run(sender).count > 1000));
    floods.map(Flood::stop).into_iter().zip(0..).for_each(|(count, sender)| checker.expect_all(sender, count));
}

#[test]
fn a_full_mailbox_holds_up_only_the_publishes_that_it_would_receive() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let (mailbox, other) = (b.subscribed(CHANNEL, BLOCKING.max_messages(2)), b.subscribed("other", BLOCKING));
    let (newcomer, lossy) = (b.mailbox(BLOCKING), b.subscribed("lossy", MailboxOptions::new().latest(true)));
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| (0..500).for_each(|n| _ = a.publish(CHANNEL, numbered(0, n, 100)).unwrap()));
        assert_failure(&a.next_failure(), Error::HeldUp, &format!("(pid {})", std::process::id()));
        // A change of the topic's clients does not end the hold.
        for _ in 0..50 {
            newcomer.subscribe(CHANNEL).and(newcomer.unsubscribe(CHANNEL)).unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        assert!(!publisher.is_finished() && mailbox.queued().messages <= 4, "{:?}", mailbox.queued());
        assert_eq!(["other", "lossy"].map(|channel| a.publish_confirmed(channel, "", PATIENCE)), [Ok(1), Ok(1)]);
        assert_eq!([waiting(&other), waiting(&lossy)], [["other="], ["lossy="]]);
        (0..500).for_each(|n| assert_eq!(mailbox.receive_timeout(PATIENCE).unwrap().data(), numbered(0, n, 100)));
    });
    assert_eq!((mailbox.dropped(), mailbox.gaps(), a.link_totals().possibly_lost), (0, 0, 0));
}

#[test]
fn a_callbacks_backlog_blocks_the_publisher_too() {
    let bus = Bus::new();
    let (a, b) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(1000)), bus.join());
    let (sender, seen) = mpsc::sync_channel(0);
    let client =
        b.client_with_options(BLOCKING.max_messages(1), move |message| drop(sender.send(message.data().to_vec())));
    client.subscribe("x").unwrap();
    client.flush(PATIENCE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|n| _ = a.publish("x", numbered(0, n, 0)).unwrap()));
        (0..200).for_each(|n| assert_eq!(seen.recv_timeout(PATIENCE).unwrap(), numbered(0, n, 0)));
    });
    assert_eq!(client.dropped(), 0);
}

#[test]
fn a_mailbox_that_nobody_reads_stalls_and_both_sides_hear_what_it_alone_loses() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let stuck = b.subscribed("x", BLOCKING.max_messages(1).block_timeout(Duration::from_millis(50)));
    let (healthy, start) = (b.subscribed("x", BLOCKING), Instant::now());
    (0..10).for_each(|n| _ = a.publish("x", n.to_string()).unwrap());
    a.flush(PATIENCE).unwrap();
    assert!(start.elapsed() >= Duration::from_millis(40));
    assert_eq!((waiting(&stuck), stuck.dropped(), waiting(&healthy).len()), (vec!["x=9".into()], 9, 10));
    assert_eq!(b.next_failure().error(), Error::Dropped);
    let dropped = std::iter::repeat_with(|| a.next_failure()).find(|failure| failure.error() != Error::HeldUp);
    assert_failure(&dropped.unwrap(), Error::Dropped, "a client of the member");
}

#[test]
fn two_members_that_flood_each_other_under_block_lose_nothing() {
    let bus = Bus::new();
    let members = [(); 2].map(|()| Arc::new(bus.join_with(ConnectOptions::new().max_buffered_bytes(4000))));
    let checkers = members.each_ref().map(|member| Checker::start(member, BLOCKING.max_messages(4)));
    let floods = [0, 1].map(|sender| Flood::start(&members[sender], sender as u64, 500));
    eventually(|| checkers[0].run(1).count > 2000 && checkers[1].run(0).count > 2000);
    for (count, sender) in floods.map(Flood::stop).into_iter().zip(0..) {
        checkers.iter().for_each(|checker| checker.expect_all(sender, count));
    }
}

#[test]
fn a_publish_that_is_refused_as_a_feedback_loop_reaches_no_other_member() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let (mailbox, handle, (sender, outcome)) = (b.subscribed("large", BLOCKING), a.clone(), mpsc::channel());
    let client = a.client(move |_| sender.send(handle.publish("large", vec![0; 257 << 20])).unwrap());
    client.subscribe("start").and(client.subscribe("large")).unwrap();
    a.publish_confirmed("start", "", PATIENCE).unwrap();
    assert_eq!((outcome.try_recv(), mailbox.queued().messages), (Ok(Err(Error::FeedbackLoop)), 0));
}

#[test]
fn a_confirmed_publish_that_finds_no_room_times_out_unsent() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let mailbox = b.subscribed("x", BLOCKING.max_messages(1));
    assert_eq!((a.publish_confirmed("x", "1", PATIENCE), mailbox.queued().messages), (Ok(1), 1));
    let refusal = a.publish_confirmed("x", "2", Duration::from_millis(50)).unwrap_err();
    assert_failure(&refusal, Error::Timeout, "nothing was sent");
    assert_eq!((waiting(&mailbox), a.flush(PATIENCE), waiting(&mailbox)), (vec!["x=1".into()], Ok(()), vec![]));
}

#[test]
fn a_confirmed_publish_counts_a_receiver_that_leaves_as_soon_as_it_has_the_message() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let mailbox = b.subscribed("x", BLOCKING);
    let client = a.client(move |_| {
        mailbox.receive_timeout(PATIENCE).and(mailbox.unsubscribe("x")).unwrap();
        mailbox.flush(PATIENCE).unwrap();
    });
    client.subscribe("x").unwrap();
    assert_eq!(a.publish_confirmed("x", "", PATIENCE), Ok(2));
}

#[test]
fn subscriptions_hold_while_their_file_is_written_afresh_and_it_stays_small() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let mailbox = b.subscribed("old", BLOCKING);
    mailbox.psubscribe("pattern.*").unwrap();
    for channel in (0..600).map(|n| format!("{n:01000}")) {
        mailbox.subscribe(&channel).unwrap();
        [&channel, "old", "pattern.1"].iter().for_each(|channel| _ = a.publish(channel, "").unwrap());
        assert_eq!(waiting(&mailbox).len(), 3);
        mailbox.unsubscribe(&channel).unwrap();
        assert_eq!(a.publish_confirmed(&channel, "", PATIENCE), Ok(0));
    }
    assert!(bus.files().iter().all(|file| file.metadata().unwrap().len() < 100_000));
}

#[test]
fn readers_of_different_channels_each_get_theirs_in_order() {
    let bus = Bus::new();
    let (a, members) = (bus.join(), [(); 3].map(|()| bus.join()));
    let mailboxes = members.each_ref().map(|member| member.mailbox(BLOCKING));
    let wants = |reader: usize, n: u64| ((n % 8) >> reader) & 1 == 1;
    for (reader, n) in (0..3).flat_map(|reader| (0..8).map(move |n| (reader, n))).filter(|&(it, n)| wants(it, n)) {
        mailboxes[reader].subscribe(n.to_string()).unwrap();
    }
    let mut random = fastrand::Rng::with_seed(1);
    let sent: Vec<_> = (0..20_000).map(|n| n * 8 + random.u64(..8)).collect();
    let len = |n: u64| [0, 50, 300, 40_000][if n.is_multiple_of(1001) { 3 } else { n as usize % 3 }];
    std::thread::scope(|scope| {
        for (reader, mailbox) in mailboxes.iter().enumerate() {
            let wanted = sent.iter().filter(move |&&n| wants(reader, n));
            let check = move |&n| assert!(mailbox.receive_timeout(PATIENCE).unwrap().data() == numbered(0, n, len(n)));
            scope.spawn(move || wanted.for_each(check));
        }
        sent.iter().for_each(|&n| _ = a.publish((n % 8).to_string(), numbered(0, n, len(n))).unwrap());
    });
    assert!(mailboxes.iter().all(|mailbox| waiting(mailbox).is_empty()));
}

#[test]
fn a_message_that_is_held_stays_whole_whoever_leaves() {
    let bus = Bus::new();
    let (a, b, c) = (bus.join(), bus.join(), bus.join());
    let (mailbox, other) = (b.subscribed("x", BLOCKING), c.subscribed("x", BLOCKING));
    let send = |n| {
        a.publish("x", numbered(0, n, 100_000)).unwrap();
        drop(other.receive_timeout(PATIENCE).unwrap());
    };
    (0..50).for_each(send);
    let held: Vec<_> = (0..50).map(|_| mailbox.receive_timeout(PATIENCE).unwrap()).collect();
    (50..100).for_each(send);
    drop((mailbox, b));
    a.expect_members(2);
    (100..200).for_each(send);
    drop((other, a, c));
    assert!((0..).zip(&held).all(|(n, message)| message.data() == numbered(0, n, 100_000)));
}

#[test]
fn a_large_message_gets_its_turn_among_small_ones_to_a_slow_member() {
    let bus = Bus::new();
    let (a, b) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(2000)), bus.join());
    let (mailbox, start) = (b.subscribed("x", BLOCKING.max_messages(1)), Instant::now());
    let is_over = std::sync::OnceLock::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while is_over.get().is_none() && start.elapsed() < PATIENCE {
                a.publish("x", "small").unwrap();
            }
        });
        eventually(|| mailbox.queued().messages > 0);
        scope.spawn(|| a.publish("x", [0; 5000]).unwrap());
        while mailbox.receive_timeout(PATIENCE).unwrap().data() == b"small" {
            std::thread::sleep(Duration::from_millis(1));
        }
        is_over.set(start.elapsed()).unwrap();
        mailbox.close();
    });
    assert!(is_over.into_inner().unwrap() < PATIENCE, "it came only after the small ones had stopped");
}

#[test]
fn a_waker_may_drop_the_last_handle() {
    struct Closer(std::sync::Mutex<Option<Member>>);
    impl std::task::Wake for Closer {
        fn wake(self: Arc<Self>) {
            let member = self.0.lock().unwrap().take();
            drop(member);
        }
    }
    let bus = Bus::new();
    let a = bus.join();
    for _ in 0..10 {
        let b = bus.join();
        let (read, watched) = (b.subscribed("ping", BLOCKING), b.subscribed("close", BLOCKING));
        watched.set_waker(Some(Arc::new(Closer(Some(b).into())).into()));
        // The reader is then fetching for itself, and so is often the one to call the waker.
        let reader = std::thread::spawn(move || std::iter::repeat_with(|| read.receive()).find_map(Result::err));
        (0..2000).for_each(|_| _ = a.publish("ping", "").unwrap());
        a.publish("close", "").unwrap();
        eventually(|| reader.is_finished());
        a.expect_members(1);
    }
}

#[test]
fn the_last_message_of_each_burst_wakes_its_reader_while_another_thread_publishes_now_and_then() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let (mailbox, other) = (b.subscribed("x", BLOCKING), b.subscribed("y", BLOCKING));
    let (ended, ends) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for n in 0..20 * 3000 {
                assert_eq!(mailbox.receive_timeout(PATIENCE).unwrap().data(), numbered(0, n, 0));
                if n % 3000 == 1500 {
                    b.publish("y", "").and(a.publish("y", "")).unwrap();
                } else if n % 3000 == 2999 {
                    ended.send(()).unwrap();
                }
            }
        });
        for burst in 0..20 {
            (0..3000).for_each(|n| _ = a.publish("x", numbered(0, burst * 3000 + n, 0)).unwrap());
            ends.recv_timeout(PATIENCE / 2).unwrap();
        }
    });
    assert_eq!(other.queued().messages, 40);
}

#[test]
fn a_channel_that_nobody_else_wanted_reaches_a_member_as_soon_as_that_subscribes() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    let (call, calls) = mpsc::channel();
    let client = a.client(move |_| call.send(()).unwrap());
    client.subscribe("own").unwrap();
    for is_newcomer in [false, true] {
        (0..10_000).for_each(|_| assert_eq!(a.publish("own", "unwanted"), Ok(1)));
        let newcomer = is_newcomer.then(|| bus.join());
        let mailbox = newcomer.as_ref().unwrap_or(&b).subscribed("own", BLOCKING);
        a.publish("own", "wanted").unwrap();
        assert_eq!((waiting(&mailbox), calls.try_iter().count()), (vec!["own=wanted".into()], 10_001));
    }
}

#[test]
fn a_pattern_that_begins_in_mid_stream_misses_nothing_after_its_first_message() {
    let bus = Bus::new();
    let (a, b) = (bus.join(), bus.join());
    // Only the even messages come to this member for as long as it has no pattern.
    let _even = Checker::start(&b, BLOCKING);
    let is_over = std::sync::atomic::AtomicBool::new(false);
    let runs = std::thread::scope(|scope| {
        scope.spawn(|| {
            for n in (0..).take_while(|_| !is_over.load(std::sync::atomic::Ordering::Relaxed)) {
                a.publish(if n % 2 == 0 { CHANNEL } else { "odd" }, numbered(0, n, 0)).unwrap();
                if n % 256 == 0 {
                    a.flush(PATIENCE).unwrap();
                }
            }
        });
        let first_four = || {
            let mailbox = b.mailbox(BLOCKING);
            mailbox.psubscribe("*")?;
            let number = |message: pubsub::OwnedMessage| u64::from_le_bytes(message.data()[8..].try_into().unwrap());
            (0..4).map(|_| mailbox.receive_timeout(PATIENCE).map(number)).collect::<Result<Vec<_>, _>>()
        };
        let runs: Result<Vec<_>, _> = (0..200).map(|_| first_four()).collect();
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        runs
    });
    runs.unwrap().iter().for_each(|run| assert_eq!(run[3] - run[0], 3, "{run:?}"));
}
