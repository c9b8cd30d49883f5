//! The log: readers that follow a chunk while it grows, ends, is trimmed and is freed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::check::{check, spawn};
use super::fixtures::{BLOCKING, mailbox, read_to_end, warm_broker};
use crate::{Broker, Mailbox, MailboxOptions, Overflow};

const ONLY_NEWEST: MailboxOptions = MailboxOptions::new().max_messages(1).overflow(Overflow::DropOldest);

/// Empty mailboxes that follow a chunk with room for `left` more messages of one byte, which is 3 at most.
fn following<const COUNT: usize>(options: MailboxOptions, left: usize) -> (Broker, [Arc<Mailbox>; COUNT]) {
    let broker = warm_broker();
    let mailboxes = [(); COUNT].map(|()| mailbox(&broker, options));
    // The first chunks hold one, two and four.
    for _ in 0..7 - left {
        broker.publish("a", "0").unwrap();
        mailboxes.iter().for_each(|mailbox| drop(mailbox.try_receive().unwrap()));
    }
    (broker, mailboxes)
}

fn publish_each(broker: &Broker, payloads: &str) {
    payloads.bytes().for_each(|byte| _ = broker.publish("a", [byte]).unwrap());
}

/// What one poll finds. It reads under no lock.
fn poll(mailbox: &Mailbox) -> String {
    let mut text = String::new();
    let _ = mailbox.poll(usize::MAX, Some(Duration::ZERO), |message| text.push(message.data()[0].into()));
    text
}

fn rest(mailbox: &Mailbox) -> String {
    read_to_end(|| mailbox.try_receive()).0
}

/// Returns how many messages one poll finds while they are published.
fn poll_against(payloads: &str, left: usize) -> usize {
    let (broker, [mailbox]) = following(MailboxOptions::new(), left);
    let to_read = mailbox.clone();
    let reader = spawn(move || poll(&to_read));
    publish_each(&broker, payloads);
    let first = reader.join().unwrap();
    assert_eq!(first.clone() + &rest(&mailbox), payloads, "a message is missing");
    first.len()
}

#[test]
fn a_follower_reads_only_what_has_been_committed() {
    check(3, &[0, 1, 2], || poll_against("12", 3));
}

#[test]
fn a_follower_misses_nothing_where_a_chunk_ends() {
    check(3, &[0, 1, 2], || poll_against("123", 1));
}

#[test]
fn a_follower_that_goes_to_sleep_is_woken_and_the_other_follows_on() {
    check(2, &[(*b"12", "12".into())], || {
        let (broker, [sleeper, other]) = following(MailboxOptions::new(), 3);
        let reader = spawn(move || [(); 2].map(|()| sleeper.receive().unwrap().data()[0]));
        publish_each(&broker, "12");
        (reader.join().unwrap(), rest(&other))
    });
}

#[test]
fn two_publishers_give_all_followers_one_order() {
    check(2, &["12", "21"].map(String::from), || {
        let (broker, [one, other]) = following(MailboxOptions::new(), 1);
        let handle = broker.clone();
        let publisher = spawn(move || publish_each(&handle, "2"));
        publish_each(&broker, "1");
        let first = poll(&one);
        publisher.join().unwrap();
        let order = first + &rest(&one);
        assert_eq!(order, rest(&other));
        order
    });
}

#[test]
fn a_follower_holds_its_publisher_at_its_bound() {
    check(2, &[0, 1, 2], || {
        let (broker, [mailbox]) = following(BLOCKING.max_messages(2), 3);
        // This thread has read, and so would have the reserve.
        let handle = broker.clone();
        let publisher = spawn(move || publish_each(&handle, "123"));
        let (queued, first) = (mailbox.queued().messages, mailbox.receive().unwrap());
        publisher.join().unwrap();
        assert_eq!((first.data(), rest(&mailbox), mailbox.dropped()), (&b"1"[..], "23".into(), 0));
        queued
    });
}

/// What a mailbox with room for one gets of three messages, with `_` for each that it is told it has missed.
fn trim_against_reading(left: usize) -> String {
    let (broker, [mailbox]) = following(ONLY_NEWEST, left);
    // The lock is hidden from loom, and is held across none of its steps.
    let text = Arc::<Mutex<String>>::default();
    let own = text.clone();
    mailbox.on_gap(move |missed| *own.lock().unwrap() += &"_".repeat(missed.unwrap() as usize));
    let (own, to_read) = (text.clone(), mailbox.clone());
    let read = move || {
        let found = poll(&to_read);
        *own.lock().unwrap() += &found;
    };
    let again = read.clone();
    let reader = spawn(move || (again(), again()));
    publish_each(&broker, "123");
    reader.join().unwrap();
    assert!(mailbox.queued().messages <= 1, "it is past its bound");
    read();
    let text = text.lock().unwrap().clone();
    assert_eq!(text.matches('_').count() as u64, mailbox.dropped());
    text
}

#[test]
fn trimming_against_a_reader_marks_each_loss_at_its_place() {
    let outcomes = ["__3", "_23", "1_3", "123"].map(String::from);
    check(2, &outcomes, || trim_against_reading(3));
    check(2, &outcomes, || trim_against_reading(2));
}

#[test]
fn a_chunk_that_the_log_gives_up_lasts_for_whoever_reads_it() {
    const LEN: usize = 9000;
    check(2, &[*b"12", *b"2-"], || {
        let broker = warm_broker();
        let mailbox = mailbox(&broker, ONLY_NEWEST);
        broker.publish("a", [b'1'; LEN]).unwrap();
        let whole = |data: &[u8]| (assert!(data == [data[0]; LEN] && data[0] != 0xff, "a payload is freed"), data[0]).1;
        let (to_read, mut polled) = (mailbox.clone(), b'-');
        let reader = spawn(move || to_read.try_receive().unwrap());
        broker.publish("a", [b'2'; LEN]).unwrap();
        let held = reader.join().unwrap();
        let _ = mailbox.poll(1, Some(Duration::ZERO), |message| polled = whole(message.data()));
        drop((mailbox, broker));
        [whole(held.data()), polled]
    });
}

#[test]
fn a_streak_and_another_reader_take_each_message_once() {
    check(2, &[(*b"23", b'4'), (*b"24", b'3'), (*b"34", b'2')], || {
        // The next chunk holds eight.
        let (broker, [mailbox]) = following(MailboxOptions::new(), 0);
        publish_each(&broker, "123456");
        let next = |mailbox: &Mailbox| mailbox.try_receive().unwrap().data()[0];
        // A streak begins only with messages that the cursor has seen.
        assert_eq!((mailbox.queued().messages, next(&mailbox)), (6, b'1'));
        let to_read = mailbox.clone();
        let other = spawn(move || next(&to_read));
        let taken = ([next(&mailbox), next(&mailbox)], other.join().unwrap());
        assert!(!taken.0.contains(&taken.1), "a message is repeated");
        assert_eq!(rest(&mailbox), "56");
        taken
    });
}
