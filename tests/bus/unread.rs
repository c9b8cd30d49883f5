//! Mailboxes that drop their oldest messages and that nobody reads. Their member leaves the messages with the publisher.

use super::stream::{CHANNEL, numbered};
use super::*;

const KEEPS_THREE: MailboxOptions = MailboxOptions::new().overflow(Overflow::DropOldest).max_messages(3);

/// Publishes a first message, after which the reader stops looking, and then "1" to "5".
fn publish_unread(publisher: &Member) {
    publisher.publish(CHANNEL, "0").unwrap();
    eventually(|| publisher.link_totals().buffered_bytes == 0);
    (1..=5).for_each(|n| _ = publisher.publish(CHANNEL, n.to_string()).unwrap());
}

#[test]
fn the_first_receive_finds_the_newest_messages_after_an_exact_gap() {
    const SENT: u64 = 20_000;
    // A message counts 64 bytes, its channel, and a payload of 16 bytes and 1,000 more.
    let by_bytes = MailboxOptions::new().overflow(Overflow::DropOldest).max_bytes(500 * (64 + CHANNEL.len() + 1016));
    for (options, kept) in [(KEEPS_THREE, 3), (KEEPS_THREE.max_messages(700), 700), (by_bytes, 500)] {
        let bus = Bus::new();
        let (publisher, reader) = (bus.join(), bus.join());
        let (mailbox, (gap, gaps)) = (reader.subscribed(CHANNEL, options), mpsc::channel());
        mailbox.on_gap(move |missed| gap.send(missed).unwrap());
        publish_unread(&publisher);
        (6..SENT).for_each(|n| _ = publisher.publish(CHANNEL, numbered(0, n, 1000)).unwrap());
        let left_with_publisher = publisher.link_totals().buffered_bytes;
        assert!((kept * 1000..kept * 1100 + 300_000).contains(&left_with_publisher), "{left_with_publisher}");

        (SENT - kept..SENT).for_each(|n| assert!(mailbox.receive().unwrap().data() == numbered(0, n, 1000)));
        assert_eq!(gaps.try_iter().collect::<Vec<_>>(), [Some(SENT - kept)]);
        assert_eq!((mailbox.dropped(), mailbox.gaps(), waiting(&mailbox)), (SENT - kept, 0, vec![]));
        assert_eq!((publisher.failures(), reader.failures()), (vec![], vec![]));
    }
}

#[test]
fn a_later_message_from_elsewhere_is_not_pushed_out_by_older_ones() {
    for is_own in [true, false] {
        let bus = Bus::new();
        let (publisher, reader, other) = (bus.join(), bus.join(), bus.join());
        let mailbox = reader.subscribed(CHANNEL, KEEPS_THREE);
        publish_unread(&publisher);
        if is_own { &reader } else { &other }.publish(CHANNEL, "last").unwrap();
        assert_eq!(waiting(&mailbox), ["stream=4", "stream=5", "stream=last"]);
    }
}

#[test]
fn a_flush_has_the_messages_delivered() {
    let bus = Bus::new();
    let (publisher, reader) = (bus.join(), bus.join());
    let _mailbox = reader.subscribed(CHANNEL, KEEPS_THREE);
    publish_unread(&publisher);
    publisher.flush(PATIENCE).unwrap();
    eventually(|| publisher.link_totals().buffered_bytes == 0);
}

#[test]
fn the_messages_outlast_either_member() {
    for is_readers_end in [true, false] {
        let bus = Bus::new();
        let (publisher, reader) = (bus.join(), bus.join());
        let mailbox = reader.subscribed(CHANNEL, KEEPS_THREE);
        publish_unread(&publisher);
        let (leaver, _stayer) = if is_readers_end { (reader, publisher) } else { (publisher, reader) };
        drop(leaver);
        assert_eq!(waiting(&mailbox), ["stream=3", "stream=4", "stream=5"]);
    }
}

#[test]
fn a_flood_for_one_mailbox_costs_another_nothing() {
    let bus = Bus::new();
    let (publisher, reader) = (bus.join(), bus.join());
    let [flooded, quiet] = [CHANNEL, "quiet"].map(|channel| reader.subscribed(channel, KEEPS_THREE));
    publisher.publish("quiet", "first").unwrap();
    publish_unread(&publisher);
    for n in 6..20_000 {
        publisher.publish(CHANNEL, numbered(0, n, 1000)).unwrap();
        if n == 10_000 {
            publisher.publish("quiet", "second").unwrap();
        }
    }
    assert_eq!(waiting(&quiet), ["quiet=first", "quiet=second"]);
    assert_eq!((flooded.dropped(), flooded.gaps(), quiet.dropped(), quiet.gaps()), (19_997, 0, 0, 0));
}

#[test]
fn a_client_that_subscribes_later_is_called_for_each_later_message_and_no_earlier_one() {
    let bus = Bus::new();
    let (publisher, reader) = (bus.join(), bus.join());
    let _mailbox = reader.subscribed(CHANNEL, KEEPS_THREE);
    publish_unread(&publisher);
    let (message, messages) = mpsc::channel();
    let client = reader.client_with_options(KEEPS_THREE, move |new| message.send(new.data().to_vec()).unwrap());
    client.subscribe(CHANNEL).unwrap();
    publisher.publish(CHANNEL, "later").unwrap();
    assert_eq!(messages.recv_timeout(PATIENCE).unwrap(), b"later");
}
