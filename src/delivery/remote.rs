//! The two halves of a publish that goes through a server: sending it, and delivering what comes back.

use super::{Origin, Publisher};
use crate::Result;
use crate::hub::Hub;
use crate::sync::Thread;
use crate::uplink::Uplink;

/// Queues the message for the server, and returns how many of this broker's subscriptions match.
pub(super) fn send(hub: &Hub, uplink: &dyn Uplink, channel: &[u8], data: &[u8]) -> Result<usize> {
    uplink.publish(channel, data)?;
    let thread = Thread::current();
    let publisher = Publisher::new(hub, &thread, &Origin::PLAIN);
    publisher.count(1, 0);
    Ok(publisher.count_matches(&thread, channel))
}

/// Adds a publish that went to the server by another way to the totals.
#[cfg(feature = "redis")]
pub(crate) fn count_sent(hub: &Hub) {
    Publisher::new(hub, &Thread::current(), &Origin::PLAIN).count(1, 0);
}

/// Leaves a message in the mailboxes and backlogs of `receivers`. It never waits, and runs no callback.
#[cfg(feature = "redis")]
pub(crate) fn deliver<'r>(
    hub: &Hub,
    channel: &[u8],
    data: &[u8],
    receivers: impl Iterator<Item = crate::routes::Receiver<'r>>,
) {
    use super::spool::Parcel;
    use super::{Home, Patience};

    let (thread, origin) = (Thread::current(), Origin { network: true, ..Origin::PLAIN });
    let publisher = Publisher::new(hub, &thread, &origin);
    let (parcel, mut callbacks) = (Parcel::new(channel, data), Vec::new());
    for receiver in receivers {
        publisher.count(0, 1);
        if receiver.member.home() == Home::MAILBOX {
            publisher.offer_to_mailbox(&parcel, &receiver, Patience::None);
        } else {
            callbacks.push(receiver);
        }
    }
    publisher.fill_backlogs(&parcel, &mut callbacks);
}
