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

/// Leaves messages in mailboxes and backlogs. It never waits, and runs no callback.
#[cfg(feature = "redis")]
pub(crate) struct Arrivals<'a> {
    publisher: Publisher<'a>,
    callbacks: Vec<crate::routes::Receiver<'a>>,
}

#[cfg(feature = "redis")]
impl<'a> Arrivals<'a> {
    pub fn new(hub: &'a Hub, thread: &'a Thread) -> Self {
        const NETWORK: &Origin<'_> = &Origin { network: true, ..Origin::PLAIN };
        Self { publisher: Publisher::new(hub, thread, NETWORK), callbacks: Vec::new() }
    }

    pub fn deliver(
        &mut self,
        channel: &[u8],
        data: &[u8],
        receivers: impl Iterator<Item = crate::routes::Receiver<'a>>,
    ) {
        let parcel = super::spool::Parcel::new(channel, data);
        self.callbacks.clear();
        for receiver in receivers {
            self.publisher.count(0, 1);
            if receiver.member.home() == super::Home::MAILBOX {
                self.publisher.offer_to_mailbox(&parcel, &receiver, super::Patience::None);
            } else {
                self.callbacks.push(receiver);
            }
        }
        self.publisher.fill_backlogs(&parcel, &mut self.callbacks);
    }
}
