//! What holds alike on an embedded broker and on a bus.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use super::*;

macro_rules! everywhere {
    ($(fn $name:ident($place:ident) $body:block)*) => {
        $(fn $name($place: &Place) $body)*

        mod on_memory {
            $(#[test] fn $name() { super::$name(&crate::Place::Memory(pubsub::Broker::new())) })*
        }

        #[cfg(feature = "ipc")]
        mod on_a_bus {
            $(#[test] fn $name() { super::$name(&crate::Place::bus()) })*
        }
    };
}

fn is_readable(mailbox: &Mailbox) -> bool {
    let mut asked =
        libc::pollfd { fd: std::os::fd::AsRawFd::as_raw_fd(&mailbox.fd().unwrap()), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one entry.
    unsafe { libc::poll(&mut asked, 1, 0) == 1 }
}

everywhere! {
    fn each_group_and_each_plain_subscriber_gets_a_message_once(place) {
        let (broker, [one, other]) = (place.join(), [pool(); 2].map(|options| place.worker(options)));
        let (second, plain) = (place.worker(pool().group("second")), place.worker(MailboxOptions::new()));
        publish(&broker, 0..4);
        assert_eq!([next(&other), next(&one), next(&one), next(&other)], [0, 1, 2, 3]);
        assert_eq!([drain(&one), drain(&other), drain(&second), drain(&plain)], [vec![], vec![], all(0..4), all(0..4)]);
    }

    fn a_long_stream_to_a_plain_subscriber_reaches_a_group_too(place) {
        let (broker, plain) = (place.join(), place.worker(MailboxOptions::new()));
        publish(&broker, 0..10_000);
        let member = place.worker(pool().prefetch(256));
        publish(&broker, 10_000..30_000);
        assert!(drain(&plain) == all(0..30_000) && drain(&member) == all(10_000..30_000));
    }

    fn a_long_stream_keeps_its_order_its_bounds_and_its_receivers(place) {
        let options = pool().prefetch(256).max_messages(12_000);
        let (broker, member) = (place.join(), place.worker(options));
        member.subscribe("other").unwrap();
        for first in (0..60_000).step_by(6000) {
            publish(&broker, first..first + 5999);
            broker.publish("other", (first + 5999).to_le_bytes()).unwrap();
            assert!(drain(&member) == all(first..first + 6000));
        }
        assert_eq!((0..).find(|number: &u64| broker.try_publish("jobs", number.to_le_bytes()).is_err()), Some(12_000));
        assert!(drain(&member) == all(0..12_000));
        publish(&broker, 0..5000);
        let plain = place.worker(MailboxOptions::new());
        publish(&broker, 5000..5001);
        assert!(drain(&member) == all(0..5001) && drain(&plain) == [5000]);
    }

    fn a_publish_counts_each_group_once(place) {
        let broker = place.join();
        let members = [pool(), pool(), pool().group("second")].map(|options| subscribed(&broker, "jobs", options));
        members[0].psubscribe("j*").unwrap();
        assert_eq!((broker.publish("jobs", [0; 8]), broker.numsub("jobs")), (Ok(2), Ok(3)));
        let _elsewhere = place.worker(pool());
        assert_eq!(broker.publish_confirmed("jobs", [0; 8], PATIENCE).unwrap(), 2);
        assert_eq!(members.map(|member| drain(&member).len()), [2, 0, 2]);
    }

    fn a_member_gets_only_what_it_matches_and_in_order(place) {
        let (broker, other_broker, narrow) = (place.join(), place.join(), place.worker(pool().prefetch(8)));
        let wide = other_broker.mailbox(pool().prefetch(8));
        wide.psubscribe("*s").and(wide.path_subscribe("a/*")).unwrap();
        for (number, channel) in (0u64..).zip(["tasks", "jobs", "a/b", "jobs", "tasks", "a/b", "nobody"]) {
            broker.publish(channel, number.to_le_bytes()).unwrap();
        }
        assert_eq!(next(&narrow), 1);
        let got = std::iter::from_fn(|| wide.try_receive().ok()).map(|it| (number_of(&it), it.pattern().unwrap().to_vec()));
        let got: Vec<_> = got.filter(|(number, _)| *number != 3).collect();
        assert_eq!(got, [(0, "*s"), (2, "a/*"), (4, "*s"), (5, "a/*")].map(|(number, pattern)| (number, pattern.into())));
    }

    fn a_member_holds_no_more_than_its_prefetch(place) {
        let (broker, greedy, other) = (place.join(), place.worker(pool().prefetch(5)), place.worker(pool()));
        publish(&broker, 0..20);
        assert_eq!((greedy.queued().messages, next(&greedy), greedy.queued().messages), (0, 0, 4));
        assert_eq!(other.receive_batch(&mut Vec::new(), 100, Some(PATIENCE)), Ok(1));
        assert_eq!((drain(&other), drain(&greedy)), (all(6..20), all(1..5)));
    }

    fn a_newcomer_helps_with_what_waits(place) {
        let (broker, _busy, other_broker) = (place.join(), place.worker(pool()), place.join());
        publish(&broker, 0..10);
        let newcomer = other_broker.mailbox(pool());
        newcomer.psubscribe("jo*").unwrap();
        assert_eq!((0..10).map(|_| next(&newcomer)).collect::<Vec<_>>(), all(0..10));
    }

    fn a_member_hands_back_what_it_has_not_begun(place) {
        let (broker, stays) = (place.join(), place.worker(pool()));
        let [closes, leaves, goes] = [pool().prefetch(4); 3].map(|options| place.worker(options));
        publish(&broker, 0..12);
        let begun = [&closes, &leaves, &goes].map(|member| next(member));
        closes.close();
        leaves.unsubscribe("jobs").unwrap();
        drop(goes);
        assert_eq!((drain(&closes), drain(&leaves), closes.dropped(), leaves.dropped()), (vec![], vec![], 0, 0));
        assert_eq!(sorted((0..9).map(|_| next(&stays)).chain(begun).collect()), all(0..12));
    }

    fn the_last_member_can_read_what_waited_after_it_has_closed(place) {
        let (broker, [one, last]) = (place.join(), [pool(); 2].map(|options| place.worker(options)));
        publish(&broker, 0..5);
        one.close();
        last.close();
        publish(&broker, 5..6);
        assert_eq!((drain(&one), drain(&last), last.try_receive().err()), (vec![], all(0..5), Some(Error::Closed)));
        assert_eq!(drain(&place.worker(pool())), []);
    }

    fn so_can_the_last_member_for_one_channel(place) {
        let (broker, last) = (place.join(), place.worker(pool()));
        let other = subscribed(&broker, "other", pool());
        publish(&broker, 0..5);
        last.close();
        assert_eq!((drain(&last), drain(&other), last.dropped()), (all(0..5), vec![], 0));
    }

    fn workers_that_feed_each_other_neither_deadlock_nor_lose(place) {
        const JOBS: u64 = 300;
        const HOPS: u64 = 6;
        // Each hop goes to the same group, or to the other one.
        for channels in [["a", "a"], ["a", "b"]] {
            let (feeder, (finished, results)) = (place.join(), mpsc::channel());
            let workers = [0, 1].map(|index| {
                let broker = place.join();
                let options = pool().group(channels[index]).max_messages(8);
                (subscribed(&broker, channels[index], options), broker, channels[1 - index])
            });
            let done = thread::scope(|scope| {
                for (mailbox, broker, next) in &workers {
                    let finished = finished.clone();
                    scope.spawn(move || {
                        while let Ok(number) = mailbox.receive().map(|message| number_of(&message)) {
                            match number < JOBS * HOPS {
                                true => drop(broker.publish(next, (number + JOBS).to_le_bytes()).unwrap()),
                                false => finished.send(number % JOBS).unwrap(),
                            }
                        }
                    });
                }
                scope.spawn(|| (0..JOBS).for_each(|job| _ = feeder.publish("a", job.to_le_bytes()).unwrap()));
                let done = (0..JOBS).map_while(|_| results.recv_timeout(PATIENCE).ok()).collect();
                workers.iter().for_each(|(mailbox, ..)| mailbox.close());
                done
            });
            assert_eq!(sorted(done), all(0..JOBS), "{channels:?}");
        }
    }

    fn a_pipeline_that_stays_full_starves_no_other_publisher(place) {
        let [source, worker, sink, other] = [(); 4].map(|()| place.join());
        let bounded = |broker, channel| subscribed(broker, channel, pool().group(channel).max_messages(4));
        let (jobs, results, echo) = (bounded(&worker, "jobs"), bounded(&sink, "results"), subscribed(&source, "a", pool()));
        // The source is a reader too, so that it has a reserve. Each stage fills its own as far as it goes.
        source.publish("a", "").and(echo.receive()).unwrap();
        let fill = |broker: &Broker, channel, count| (0..count).for_each(|_| _ = broker.publish(channel, [0; 8]).unwrap());
        fill(&source, "jobs", 1);
        next(&jobs);
        fill(&worker, "results", 6);
        other.publish("jobs", 1u64.to_le_bytes()).unwrap();
        fill(&source, "jobs", 6);
        let is_taken = (0..100).any(|_| {
            let job = next(&jobs);
            fill(&source, "jobs", 1);
            job == 1
        });
        assert!(is_taken && next(&results) == 0);
    }

    fn what_the_last_member_unsubscribes_from_is_counted_as_dropped(place) {
        let broker = place.join();
        let member = subscribed(&broker, "jobs", pool());
        publish(&broker, 0..5);
        member.unsubscribe("jobs").and(member.subscribe("jobs")).unwrap();
        assert_eq!((drain(&member), member.dropped()), (vec![], 5));
    }

    fn a_burst_wakes_as_many_sleeping_members_as_it_has_messages(place) {
        let (broker, together) = (place.join(), place.join());
        let (apart, near) = ([pool(); 2].map(|it| place.worker(it)), [pool(); 3].map(|it| subscribed(&together, "jobs", it)));
        let barrier = Barrier::new(6);
        thread::scope(|scope| {
            for member in apart.iter().map(|worker| &worker.mailbox).chain(&near) {
                scope.spawn(|| (0..200).for_each(|_| _ = (next(member), barrier.wait())));
            }
            (0..200).for_each(|_| _ = (publish(&broker, 0..5), barrier.wait()));
        });
    }

    fn a_callback_that_is_busy_is_given_nothing(place) {
        let [broker, slow_broker] = [(); 2].map(|()| place.join());
        let (began, ends) = (mpsc::channel(), mpsc::channel::<()>());
        let wait = Mutex::new(ends.1);
        let slow = slow_broker.client_with_options(pool(), move |message| {
            began.0.send(number_of(message)).unwrap();
            let _ = wait.lock().unwrap().recv();
        });
        slow.subscribe("jobs").unwrap();
        publish(&broker, 0..1);
        assert_eq!(began.1.recv_timeout(PATIENCE), Ok(0));
        let fast = place.worker(pool());
        for number in 1..50 {
            publish(&broker, number..number + 1);
            assert_eq!(next(&fast), number);
        }
        drop(ends.0);
    }

    fn a_callback_that_closes_in_mid_prefetch_hands_back_the_rest(place) {
        let (broker, own_broker, stays) = (place.join(), place.join(), place.worker(pool()));
        publish(&broker, 0..10);
        let (client, (sender, seen)) = (Arc::new(std::sync::OnceLock::<pubsub::Client>::new()), mpsc::channel());
        let own = Arc::downgrade(&client);
        let made = own_broker.client_with_options(pool().prefetch(8), move |message| {
            own.upgrade().unwrap().get().unwrap().close();
            sender.send(number_of(message)).unwrap();
        });
        let _ = client.get_or_init(|| made).subscribe("jobs");
        assert_eq!(seen.recv_timeout(PATIENCE), Ok(0));
        assert_eq!(sorted((1..10).map(|_| next(&stays)).collect()), all(1..10));
    }

    fn callbacks_of_one_broker_take_turns(place) {
        let (broker, own_broker, (sender, seen)) = (place.join(), place.join(), mpsc::channel());
        let _clients = [0, 1, 2].map(|who| {
            let sender = sender.clone();
            let client = own_broker.client_with_options(pool(), move |it| sender.send((who, number_of(it))).unwrap());
            client.subscribe("jobs").map(|_| client).unwrap()
        });
        publish(&broker, 0..3000);
        let (who, numbers): (Vec<_>, Vec<_>) = (0..3000).map(|_| seen.recv_timeout(PATIENCE).unwrap()).unzip();
        assert!(numbers == all(0..3000) && [0, 1, 2].iter().all(|one| who.contains(one)));
    }

    fn closing_a_broker_runs_what_waits_for_a_group_that_is_its_alone(place) {
        let broker = Broker::connect_with(place.url(), pubsub::ConnectOptions::new().close_timeout(PATIENCE)).unwrap();
        let count = Arc::new(AtomicU64::new(0));
        let own = count.clone();
        let client = broker.client_with_options(pool(), move |_| _ = (thread::sleep(Duration::from_micros(100)), own.fetch_add(1, SeqCst)));
        client.subscribe("jobs").unwrap();
        publish(&broker, 0..200);
        drop(broker);
        assert_eq!(count.load(SeqCst), 200);
    }

    fn the_descriptor_says_whether_the_group_has_a_message(place) {
        let (broker, member) = (place.join(), place.worker(pool()));
        for _ in 0..3 {
            assert!(!is_readable(&member));
            publish(&broker, 0..2);
            eventually(|| is_readable(&member));
            assert!(next(&member) == 0 && is_readable(&member) && next(&member) == 1);
            // Another thread may still be telling it of the second.
            eventually(|| drain(&member).is_empty() && !is_readable(&member));
        }
    }

    fn a_member_that_waits_before_it_subscribes_is_woken(place) {
        let (broker, own_broker) = (place.join(), place.join());
        let [watched, blocked] = ["first", "second"].map(|name| own_broker.mailbox(pool().group(name)));
        assert!(!is_readable(&watched));
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(next(&blocked), 0));
            watched.subscribe("jobs").and(blocked.subscribe("jobs")).unwrap();
            assert!(!is_readable(&watched));
            publish(&broker, 0..1);
            eventually(|| is_readable(&watched));
        });
    }

    fn a_full_group_slows_its_publisher_and_loses_nothing(place) {
        let (broker, member) = (place.join(), place.worker(pool().max_messages(4)));
        publish(&broker, 0..4);
        assert_eq!((broker.try_publish("jobs", "").err(), broker.try_publish("other", "")), (Some(Error::Timeout), Ok(0)));
        thread::scope(|scope| {
            scope.spawn(|| publish(&broker, 4..2000));
            assert_eq!((0..2000).map(|_| next(&member)).collect::<Vec<_>>(), all(0..2000));
        });
    }

    fn a_message_that_a_full_group_refuses_reaches_nobody(place) {
        let (broker, _member, plain) = (place.join(), place.worker(pool().max_messages(1)), place.worker(MailboxOptions::new()));
        publish(&broker, 0..1);
        for len in [8, 1 << 20] {
            assert_eq!(broker.try_publish("jobs", vec![0; len]), Err(Error::Timeout));
        }
        assert_eq!(drain(&plain), [0]);
    }

    fn a_member_that_nobody_reads_does_not_hold_up_the_others(place) {
        let (broker, [_abandoned, member]) = (place.join(), [pool().max_messages(4); 2].map(|it| place.worker(it)));
        thread::scope(|scope| {
            scope.spawn(|| publish(&broker, 0..1000));
            assert_eq!((0..1000).map(|_| next(&member)).collect::<Vec<_>>(), all(0..1000));
        });
    }

    fn a_thread_that_would_wait_for_itself_is_refused(place) {
        let broker = place.join();
        let member = subscribed(&broker, "jobs", pool().max_messages(2));
        assert_eq!(drain(&member), []);
        publish(&broker, 0..4);
        assert_eq!((broker.publish("jobs", ""), drain(&member)), (Err(Error::BufferFull), all(0..4)));
    }

    fn a_stalled_group_loses_its_oldest_and_that_is_marked_and_reported(place) {
        let (broker, member) = (place.join(), place.worker(pool().max_messages(3).block_timeout(Duration::from_millis(20))));
        let (failures, (sender, gaps)) = (failures_of(&broker), mpsc::channel());
        member.on_gap(move |count| sender.send(count).unwrap());
        publish(&broker, 0..10);
        assert_eq!((drain(&member), member.dropped(), gaps.try_iter().collect()), (all(7..10), 7, vec![Some(7)]));
        let failure = failures.iter().find(|failure| failure.error() == Error::Dropped).unwrap();
        assert!(failure.text().starts_with(r#"the group "pool" for "jobs" has stalled"#), "{failure}");
    }

    fn a_member_that_works_through_its_prefetch_has_not_stalled(place) {
        // The prefetched jobs take longer than the timeout. If the machine is too slow for one scale, a longer one is
        // tried. A member that was taken for stalled would lose messages at every scale.
        let mut timeout = Duration::from_millis(500);
        eventually(|| {
            timeout *= 2;
            let options = pool().group(format!("{timeout:?}")).max_messages(20).prefetch(20).block_timeout(timeout);
            let (broker, member) = (place.join(), place.worker(options));
            publish(&broker, 0..20);
            assert_eq!(next(&member), 0);
            thread::scope(|scope| {
                scope.spawn(|| publish(&broker, 20..50));
                (1..20).for_each(|number| assert_eq!((thread::sleep(timeout / 12), next(&member)).1, number));
                (20..).map(|number| (number, next(&member))).find(|&(_, got)| got == 49) == Some((49, 49))
            })
        });
    }

    fn the_lossy_policies_apply_to_what_waits_for_the_group(place) {
        let broker = place.join();
        let cases = [(Overflow::DropOldest, 7..10, Error::Timeout), (Overflow::DropNewest, 0..3, Error::Timeout), (Overflow::Disconnect, 0..3, Error::Overflow)];
        for (policy, kept, end) in cases {
            let options = pool().group(format!("{policy:?}")).max_messages(3).overflow(policy);
            let [one, other] = [options; 2].map(|options| place.worker(options));
            publish(&broker, 0..10);
            assert_eq!((drain(&one), one.dropped(), one.try_receive().err()), (all(kept), 7, Some(end)));
            assert_eq!((other.dropped(), other.try_receive().err()), (0, Some(end)));
        }
    }

    fn latest_keeps_each_channels_newest_in_the_place_of_its_oldest(place) {
        let (broker, member) = (place.join(), place.worker(pool().latest(true).max_messages(2).prefetch(4)));
        member.psubscribe("?").unwrap();
        for (channels, kept) in [("ababa", [4, 3]), ("abc", [1, 2])] {
            (0u64..).zip(channels.bytes()).for_each(|(number, name)| _ = broker.publish([name], number.to_le_bytes()).unwrap());
            assert_eq!(drain(&member), kept);
        }
        assert_eq!(member.dropped(), 4);
    }

    fn one_member_that_would_lose_nothing_decides_for_the_group(place) {
        let (broker, _lossy) = (place.join(), place.worker(pool().max_messages(1).overflow(Overflow::DropOldest)));
        let patient = place.worker(pool());
        publish(&broker, 0..10);
        assert_eq!(drain(&patient), all(0..10));
    }

    fn messages_of_any_size_and_loans_arrive_whole(place) {
        let (broker, [one, other], plain) = (place.join(), [pool().prefetch(3); 2].map(|it| place.worker(it)), place.worker(MailboxOptions::new()));
        let own = subscribed(&broker, "jobs", pool().group("own"));
        let payload = |len: usize| (0..len).map(|index| (index % 251 + len) as u8).collect::<Vec<_>>();
        let lengths = [0, 5, 4096, 9000, 32 << 10, 40_000, 3 << 20, 1];
        for len in lengths {
            let mut loan = broker.loan(len).unwrap();
            loan.copy_from_slice(&payload(len));
            loan.publish("jobs").and(broker.publish("jobs", payload(len))).unwrap();
        }
        let held = one.receive_timeout(PATIENCE).unwrap();
        one.close();
        for (member, skipped) in [(&other.mailbox, 1), (&plain.mailbox, 0), (&own, 0)] {
            let got: Vec<_> = (skipped..16).map(|_| member.receive_timeout(PATIENCE).unwrap()).collect();
            for (message, len) in got.iter().zip(lengths.iter().flat_map(|&len| [len; 2]).skip(skipped)) {
                assert!(message.data() == payload(len) && message.data().as_ptr().addr() % if len < 4096 { 8 } else { 64 } == 0);
            }
        }
        assert_eq!(held.data(), []);
    }

    fn a_realtime_publisher_reaches_a_group(place) {
        let (broker, member) = (place.join(), place.worker(pool()));
        let mut publisher = broker.publisher(pubsub::PublisherOptions::new().realtime(true)).unwrap();
        publisher.publish("jobs", 7u64.to_le_bytes()).unwrap();
        assert_eq!(next(&member), 7);
    }

    fn withoutecho_a_client_gets_only_what_other_brokers_publish(place) {
        let (broker, deaf) = (place.join(), MailboxOptions::new().echo(false));
        let realtime = deaf.realtime(true).max_bytes(4096).overflow(Overflow::DropOldest);
        let [hears, mailboxes @ ..] = [MailboxOptions::new(), deaf, realtime, pool().echo(false)].map(|it| subscribed(&broker, "jobs", it));
        let (sender, seen) = mpsc::channel();
        let callback = broker.client_with_options(deaf, move |message| sender.send(number_of(message)).unwrap());
        callback.psubscribe("j*").unwrap();
        assert_eq!((broker.publish("jobs", [0; 8]), drain(&hears), seen.try_iter().count()), (Ok(1), vec![0], 0));
        assert!(mailboxes.iter().all(|mailbox| drain(mailbox).is_empty()));
        if let Place::Bus(_) = place {
            publish(&place.join(), 1..2);
            assert_eq!((mailboxes.each_ref().map(next), seen.recv_timeout(PATIENCE)), ([1; 3], Ok(1)));
        }
    }

    fn a_member_withoutecho_leaves_its_own_brokers_messages_to_the_others(place) {
        let (broker, other) = (place.join(), place.worker(pool().prefetch(4)));
        let (deaf, stays) = (subscribed(&broker, "jobs", pool().echo(false)), place.worker(pool()));
        publish(&broker, 0..8);
        assert_eq!((drain(&deaf), next(&other)), (vec![], 0));
        other.close();
        assert_eq!((drain(&deaf), sorted((1..8).map(|_| next(&stays)).collect())), (vec![], all(1..8)));
    }

    fn every_message_is_delivered_exactly_once_while_members_come_and_go(place) {
        const EACH: u64 = 20_000;
        let (seed, options) = (seed(), pool().max_messages(500));
        let (anchor, seen, is_over) = (place.worker(options), Arc::new(Mutex::new(Vec::new())), AtomicBool::new(false));
        thread::scope(|scope| {
            for thread in 0..3 {
                let (mut random, seen, is_over) = (fastrand::Rng::with_seed(seed ^ thread), &seen, &is_over);
                scope.spawn(move || {
                    while !is_over.load(SeqCst) {
                        let (broker, options, own) = (place.join(), options.prefetch(random.usize(1..300)), seen.clone());
                        if random.bool() {
                            let client = broker.client_with_options(options, move |it| own.lock().unwrap().push(number_of(it)));
                            client.psubscribe("j*").unwrap();
                            thread::sleep(Duration::from_micros(random.u64(..2000)));
                        } else {
                            let mailbox = subscribed(&broker, "jobs", options);
                            let got = (0..random.u32(..500)).map_while(|_| mailbox.receive_timeout(Duration::from_millis(1)).ok());
                            got.for_each(|it| own.lock().unwrap().push(number_of(&it)));
                        }
                    }
                });
            }
            for first in [0, EACH] {
                scope.spawn(move || (first..first + EACH).step_by(2000).for_each(|first| publish(&place.join(), first..first + 2000)));
            }
            let mut last = (0, Instant::now());
            while last.0 < 2 * EACH as usize && last.1.elapsed() < PATIENCE {
                let got = anchor.receive_timeout(Duration::from_millis(5)).ok().map(|it| number_of(&it));
                let mut seen = seen.lock().unwrap();
                seen.extend(got);
                last = (seen.len(), if seen.len() > last.0 { Instant::now() } else { last.1 });
                drop(seen);
                thread::sleep(Duration::from_micros(200));
            }
            is_over.store(true, SeqCst);
        });
        let seen = sorted([std::mem::take(&mut *seen.lock().unwrap()), drain(&anchor)].concat());
        assert!(seen == all(0..2 * EACH), "{} messages were delivered", seen.len());
    }
}

#[test]
fn options_that_make_no_sense_are_refused() {
    let realtime = pool().realtime(true).overflow(Overflow::DropOldest);
    for options in [pool().group(""), pool().prefetch(0), realtime] {
        assert_eq!(Broker::new().try_mailbox(options).err(), Some(Error::Invalid));
    }
}
