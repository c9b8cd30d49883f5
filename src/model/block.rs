//! A publisher that waits for room in a mailbox, against receiving, closing and freeing.

use std::sync::Arc;

use super::check::{check, spawn};
use super::fixtures::{BLOCKING, mailbox, read_to_end, warm_broker};
use crate::{Broker, Error, Mailbox};

/// A mailbox that is full with the message `1`.
fn full_mailbox() -> (Broker, Arc<Mailbox>) {
    let broker = warm_broker();
    let mailbox = mailbox(&broker, BLOCKING);
    broker.publish("a", "1").unwrap();
    (broker, mailbox)
}

#[test]
fn closing_releases_the_publisher_and_keeps_what_was_queued() {
    check(2, &[0, 1], || {
        let (broker, mailbox) = full_mailbox();
        let to_close = mailbox.clone();
        let closer = spawn(move || to_close.close());
        let matched = broker.publish("a", "2").unwrap();
        closer.join().unwrap();
        assert_eq!(read_to_end(|| mailbox.try_receive()), ("1".into(), Error::Closed));
        matched
    });
}

#[test]
fn freeing_releases_the_publisher() {
    check(2, &[0, 1], || {
        let (broker, mailbox) = full_mailbox();
        let freer = spawn(move || drop(mailbox));
        let matched = broker.publish("a", "2").unwrap();
        freer.join().unwrap();
        matched
    });
}

#[test]
fn receiving_lets_two_publishers_in_and_nothing_is_lost() {
    check(1, &[*b"123", *b"132"], || {
        let (broker, mailbox) = full_mailbox();
        let handle = broker.clone();
        let other = spawn(move || handle.publish("a", "3").unwrap());
        let reader = spawn(move || [(); 3].map(|()| mailbox.receive().unwrap().data()[0]));
        broker.publish("a", "2").unwrap();
        other.join().unwrap();
        reader.join().unwrap()
    });
}

#[test]
fn a_publisher_and_a_reader_both_end_when_the_mailbox_closes() {
    check(1, &[("1".into(), Error::Closed), ("12".into(), Error::Closed)], || {
        let (broker, mailbox) = full_mailbox();
        let (to_read, to_close) = (mailbox.clone(), mailbox.clone());
        let (reader, closer) = (spawn(move || read_to_end(|| to_read.receive())), spawn(move || to_close.close()));
        broker.publish("a", "2").unwrap();
        closer.join().unwrap();
        assert_eq!(mailbox.dropped(), 0);
        reader.join().unwrap()
    });
}

#[test]
fn publishers_that_never_wait_lose_nothing_in_a_race_for_the_last_place() {
    check(2, &[1, 2], || {
        let broker = warm_broker();
        let (mailbox, handle) = (mailbox(&broker, BLOCKING), broker.clone());
        let other = spawn(move || handle.try_publish("a", "1").is_ok());
        let sent = usize::from(broker.try_publish("a", "2").is_ok()) + usize::from(other.join().unwrap());
        assert_eq!((mailbox.queued().messages, mailbox.dropped()), (sent, 0));
        sent
    });
}
