//! What a program sees whichever URL it is given.

use std::sync::Arc;

use pubsub::{MAX_CHANNEL_LEN, Overflow};

use super::*;

macro_rules! on_each_url {
    ($(fn $name:ident($broker:ident) $body:block)*) => {
        $(fn $name($broker: Watched) $body)*

        mod memory {
            $(#[test]
            fn $name() {
                super::$name(super::Watched::connect("memory://"));
            })*
        }

        mod redis {
            $(#[test]
            fn $name() {
                let server = super::RedisServer::start(&[]);
                super::$name(super::Watched::connect(&server.url()));
            })*
        }

        #[cfg(feature = "server")]
        mod listener {
            $(#[test]
            fn $name() {
                let host = super::Broker::new();
                let server = host.listen("0").unwrap();
                super::$name(super::Watched::connect(&format!("redis://127.0.0.1:{}", server.port().unwrap())));
            })*
        }
    };
}

on_each_url! {
    fn a_client_gets_one_delivery_for_the_channel_and_then_one_for_each_pattern(broker) {
        let mailbox = subscribed(&broker, "foo");
        assert_eq!(mailbox.psubscribe("f*"), Ok(2));
        assert_eq!(broker.publish("foo", "1"), Ok(2));
        assert_eq!(broker.publish("far", "2"), Ok(1));
        assert_eq!(broker.publish("bar", "3"), Ok(0));
        assert_eq!(received(&broker, &mailbox), ["foo=1", "f*>foo=1", "f*>far=2"]);
        let totals = broker.totals();
        assert_eq!((totals.published, totals.delivered, totals.dropped), (3, 3, 0));
    }

    fn names_and_payloads_are_any_bytes(broker) {
        let mailbox = broker.mailbox(MailboxOptions::new());
        let large: Vec<u8> = (0..3 << 20).map(|at: u32| (at % 251) as u8).collect();
        let longest = vec![b'c'; MAX_CHANNEL_LEN];
        for (channel, data) in [(&b""[..], &b""[..]), (b"\0\xff\r\n", b"\r\n+OK\r\n\0"), (&longest, &large)] {
            mailbox.subscribe(channel).unwrap();
            broker.publish(channel, data).unwrap();
            let message = mailbox.receive_timeout(PATIENCE).unwrap();
            assert!(message.channel() == channel && message.data() == data);
        }
        let too_long = vec![0; MAX_CHANNEL_LEN + 1];
        assert_eq!(broker.publish(&too_long, ""), Err(Error::ChannelTooLong));
        assert_eq!(broker.publish_confirmed(&too_long, "", PATIENCE).unwrap_err().error(), Error::ChannelTooLong);
    }

    fn a_new_subscription_hears_later_publishes_and_no_earlier_one(broker) {
        let mut mailboxes = Vec::new();
        for round in 0..200 {
            let mailbox = broker.mailbox(MailboxOptions::new());
            match round % 3 {
                0 => mailbox.subscribe("a/b"),
                1 => mailbox.psubscribe("a/*"),
                _ => mailbox.path_subscribe("a/*"),
            }
            .unwrap();
            mailboxes.push(mailbox);
            broker.publish("a/b", round.to_string()).unwrap();
        }
        for (first, mailbox) in mailboxes.iter().enumerate() {
            let pattern = if first % 3 == 0 { "" } else { "a/*>" };
            let expected: Vec<_> = (first..200).map(|round| format!("{pattern}a/b={round}")).collect();
            assert_eq!(received(&broker, mailbox), expected);
        }
    }

    fn subscribing_again_does_not_bring_what_was_published_in_between(broker) {
        let (stays, returns) = (subscribed(&broker, "a"), subscribed(&broker, "a"));
        returns.unsubscribe("a").unwrap();
        broker.publish("a", "between").unwrap();
        returns.subscribe("a").unwrap();
        broker.publish("a", "after").unwrap();
        assert_eq!(received(&broker, &returns), ["a=after"]);
        assert_eq!(waiting(&stays), ["a=between", "a=after"]);
    }

    fn when_one_of_two_clients_leaves_the_other_still_receives(broker) {
        let (leaves, stays) = (subscribed(&broker, "a"), subscribed(&broker, "a"));
        broker.flush(PATIENCE).unwrap();
        leaves.unsubscribe("a").unwrap();
        assert_eq!(broker.publish("a", "1"), Ok(1));
        assert_eq!(received(&broker, &stays), ["a=1"]);
        assert_eq!(waiting(&leaves), [""; 0]);
        assert_eq!((broker.numsub("a"), broker.channels()), (Ok(1), vec![b"a".to_vec()]));
    }

    fn path_patterns_match_by_level_and_deliver_once_each(broker) {
        let mailbox = broker.mailbox(MailboxOptions::new());
        for pattern in ["s/*/temp", "s/{a,a,b}/**", r"odd\*\[/?", "{x,y}"] {
            mailbox.path_subscribe(pattern).unwrap();
        }
        mailbox.psubscribe("s/*").unwrap();
        for channel in ["s/a/temp", "s/c/d/temp", "odd*[/z", "oddly[/z", "y", "z"] {
            broker.publish(channel, "").unwrap();
        }
        let mut all = received(&broker, &mailbox);
        all.sort();
        let odd = r"odd\\*\\[/?>odd*[/z=";
        let expected = [odd, "s/*/temp>s/a/temp=", "s/*>s/a/temp=", "s/*>s/c/d/temp=", "s/{a,a,b}/**>s/a/temp=", "{x,y}>y="];
        assert_eq!(all, expected);

        mailbox.punsubscribe("s/*").unwrap();
        broker.publish("s/c/temp", "").unwrap();
        assert_eq!(received(&broker, &mailbox), ["s/*/temp>s/c/temp="]);
    }

    fn callbacks_run_in_subscription_order_and_may_publish(broker) {
        let (sender, seen) = mpsc::channel();
        let (first_sender, handle) = (sender.clone(), broker.clone());
        let first = broker.client(move |message| {
            first_sender.send(format!("first {}", show(message))).unwrap();
            handle.publish("reply", message.data()).unwrap();
        });
        let second = broker.client(move |message| sender.send(format!("second {}", show(message))).unwrap());
        first.subscribe("request").unwrap();
        second.subscribe("request").unwrap();
        second.subscribe("reply").unwrap();
        broker.publish("request", "1").unwrap();
        let seen: Vec<_> = (0..3).map(|_| seen.recv_timeout(PATIENCE).unwrap()).collect();
        assert_eq!(seen, ["first request=1", "second request=1", "second reply=1"]);
    }

    fn a_callback_may_flush_and_wait_for_a_confirmation(broker) {
        let (sender, answers) = mpsc::channel();
        let handle = broker.clone();
        let client = broker.client(move |_| {
            sender.send((handle.flush(PATIENCE), handle.publish_confirmed("nobody", "", PATIENCE))).unwrap();
        });
        client.subscribe("a").unwrap();
        broker.publish("a", "").unwrap();
        assert_eq!(answers.recv_timeout(PATIENCE), Ok((Ok(()), Ok(0))));
    }

    fn a_callbacks_panic_goes_to_the_error_hook_and_the_others_are_served(broker) {
        let (sender, seen) = mpsc::channel();
        let failing = broker.client(|_| std::panic::resume_unwind(Box::new("it broke")));
        let sound = broker.client(move |message| sender.send(show(message)).unwrap());
        failing.subscribe("a").unwrap();
        sound.subscribe("a").unwrap();
        broker.publish("a", "1").unwrap();
        broker.expect_failure(Error::Callback, "it broke");
        assert_eq!(seen.recv_timeout(PATIENCE).unwrap(), "a=1");
    }

    fn each_threads_messages_arrive_in_order(broker) {
        const EACH: u32 = 10_000;
        let mailbox = broker.mailbox(MailboxOptions::new());
        mailbox.psubscribe("*").unwrap();
        std::thread::scope(|scope| {
            for thread in 0..3 {
                let broker = &broker.broker;
                scope.spawn(move || (0..EACH).for_each(|at| assert_eq!(broker.publish([thread], at.to_le_bytes()), Ok(1))));
            }
        });
        let mut next = [0u32; 3];
        for _ in 0..3 * EACH {
            let message = mailbox.receive_timeout(PATIENCE).unwrap();
            let next = &mut next[usize::from(message.channel()[0])];
            assert_eq!(message.data(), next.to_le_bytes());
            *next += 1;
        }
    }

    fn a_full_mailbox_follows_its_policy(broker) {
        let with = |overflow| {
            let mailbox = broker.mailbox(MailboxOptions::new().max_messages(2).overflow(overflow));
            mailbox.subscribe("a").unwrap();
            mailbox
        };
        let [oldest, newest, cut_off] = [Overflow::DropOldest, Overflow::DropNewest, Overflow::Disconnect].map(with);
        for data in ["1", "2", "3", "4"] {
            broker.publish("a", data).unwrap();
        }
        assert_eq!((received(&broker, &oldest), oldest.dropped()), (vec!["a=3".into(), "a=4".into()], 2));
        assert_eq!((waiting(&newest), newest.dropped()), (vec!["a=1".into(), "a=2".into()], 2));
        assert_eq!((waiting(&cut_off), cut_off.dropped()), (vec!["a=1".into(), "a=2".into()], 1));
        assert_eq!(cut_off.try_receive().err(), Some(Error::Overflow));
        assert_eq!(broker.numsub("a"), Ok(2));
    }

    fn a_confirmed_publish_is_counted_and_delivered_when_it_returns(broker) {
        let mailbox = subscribed(&broker, "a");
        mailbox.psubscribe("*").unwrap();
        assert_eq!(broker.publish_confirmed("a", "1", Duration::MAX), Ok(2));
        assert_eq!(waiting(&mailbox), ["a=1", "*>a=1"]);
        assert_eq!(broker.totals().published, 1);
    }

    fn closing_delivers_what_was_published_and_then_ends_the_clients(broker) {
        let mailbox = subscribed(&broker, "a");
        let token = Arc::new(());
        let held = token.clone();
        broker.on_status(move |_, _| drop(held.clone()));
        broker.publish("a", "last").unwrap();
        drop(broker);
        assert_eq!(waiting(&mailbox), ["a=last"]);
        assert_eq!(mailbox.receive().err(), Some(Error::Closed));
        assert_eq!(mailbox.subscribe("b"), Err(Error::Closed));
        assert_eq!(Arc::strong_count(&token), 1);
    }

    fn a_callback_may_drop_the_last_handle(broker) {
        let mailbox = subscribed(&broker, "goodbye");
        let (give, given) = mpsc::channel::<Broker>();
        let given = std::sync::Mutex::new(given);
        let client = broker.client(move |_| {
            let last = given.lock().unwrap().recv().unwrap();
            last.publish("goodbye", "").unwrap();
        });
        client.subscribe("a").unwrap();
        give.send(broker.clone()).unwrap();
        broker.publish("a", "").unwrap();
        drop(broker);
        assert_eq!(show(&mailbox.receive_timeout(PATIENCE).unwrap()), "goodbye=");
        assert_eq!(mailbox.receive_timeout(PATIENCE).err(), Some(Error::Closed));
    }
}
