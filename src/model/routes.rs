//! Publishing against subscribing and unsubscribing, which free what a publisher may be reading.

use std::sync::Arc;

use super::check::{check_freeing, spawn};
use super::fixtures::warm_broker;
use super::probe::subscriber;
use crate::{Error, MailboxOptions};

#[test]
fn a_lone_subscriber_leaves_in_mid_publish_and_later_publishes_miss_it() {
    check_freeing(2, &[(0, 0), (1, 0), (1, 1)], || {
        let broker = warm_broker();
        let (client, probe) = subscriber(&broker, "a");
        let leaver = spawn(move || (client.unsubscribe("a").unwrap(), client));
        let matched = broker.publish("a", "").unwrap();
        let _client = leaver.join().unwrap();
        assert_eq!(broker.publish("a", ""), Ok(0));
        (matched, probe.calls())
    });
}

#[test]
fn a_list_shrinks_in_mid_publish_and_who_stays_is_called_once() {
    check_freeing(2, &[0, 1], || {
        let broker = warm_broker();
        let [(client, probe), stayer] = [(); 2].map(|()| subscriber(&broker, "a"));
        let leaver = spawn(move || (client.unsubscribe("a").unwrap(), client));
        broker.publish("a", "").unwrap();
        let _client = leaver.join().unwrap();
        assert_eq!(stayer.1.calls(), 1);
        probe.calls()
    });
}

#[test]
fn a_list_grows_in_mid_publish_and_each_client_that_is_counted_is_called_once() {
    // The first list has four slots: one newcomer takes the last, and the next needs a new list.
    check_freeing(2, &[3, 4, 5], || {
        let broker = warm_broker();
        let old = [(); 3].map(|()| subscriber(&broker, "a"));
        let handle = broker.clone();
        let joiner = spawn(move || [(); 2].map(|()| subscriber(&handle, "a")));
        let matched = broker.publish("a", "").unwrap();
        let new = joiner.join().unwrap();
        for (place, (_, probe)) in old.iter().chain(&new).enumerate() {
            assert_eq!(probe.calls(), usize::from(place < matched));
        }
        matched
    });
}

#[test]
fn a_mailbox_that_joins_a_list_of_callbacks_gets_the_publish_that_counted_it() {
    check_freeing(2, &[(2, Err(Error::Timeout)), (3, Ok(()))], || {
        let broker = warm_broker();
        let _callbacks = [(); 2].map(|()| subscriber(&broker, "a"));
        let mailbox = Arc::new(broker.mailbox(MailboxOptions::new()));
        let newcomer = mailbox.clone();
        let joiner = spawn(move || newcomer.subscribe("a").unwrap());
        let matched = broker.publish("a", "").unwrap();
        joiner.join().unwrap();
        (matched, mailbox.try_receive().map(drop))
    });
}

#[test]
fn a_channel_is_found_while_the_table_moves() {
    check_freeing(2, &[1], || {
        let broker = warm_broker();
        // The first array holds seven.
        let clients = ["a", "b", "c", "d", "e", "f", "g"].map(|channel| subscriber(&broker, channel));
        let handle = broker.clone();
        let joiner = spawn(move || subscriber(&handle, "h"));
        broker.publish("a", "").unwrap();
        let _newcomer = joiner.join().unwrap();
        clients[0].1.calls()
    });
}
