//! The two halves of a publish that goes through a server: sending it, and delivering what comes back.

use super::{Origin, PublishCall};
use crate::Result;
use crate::delivery::broker::BrokerState;
use crate::delivery::transport::Transport;
use crate::ground::Thread;

/// Queues the message for the server, and returns how many of this broker's subscriptions match.
pub(super) fn send(broker: &BrokerState, transport: &dyn Transport, channel: &[u8], data: &[u8]) -> Result<usize> {
    transport.publish(channel, data)?;
    let thread = Thread::current();
    let publisher = PublishCall::new(broker, &thread, &Origin::PLAIN);
    publisher.count(1, 0);
    Ok(publisher.count_matches(&thread, channel))
}

/// Adds a publish that went to the server by another way to the totals.
#[cfg(feature = "redis")]
pub(crate) fn count_sent(broker: &BrokerState) {
    PublishCall::new(broker, &Thread::current(), &Origin::PLAIN).count(1, 0);
}

/// Leaves messages in mailboxes and backlogs. It never waits, and runs no callback.
#[cfg(feature = "redis")]
pub(crate) struct Arrivals<'a> {
    publisher: PublishCall<'a>,
    callbacks: Vec<crate::routes::SubscriptionRef<'a>>,
}

#[cfg(feature = "redis")]
impl<'a> Arrivals<'a> {
    pub fn new(broker: &'a BrokerState, thread: &'a Thread) -> Self {
        const NETWORK: &Origin<'_> = &Origin { network: true, ..Origin::PLAIN };
        Self { publisher: PublishCall::new(broker, thread, NETWORK), callbacks: Vec::new() }
    }

    pub fn deliver(
        &mut self,
        channel: &[u8],
        data: &[u8],
        receivers: impl Iterator<Item = crate::routes::SubscriptionRef<'a>>,
    ) {
        let outgoing = super::spool::Outgoing::new(channel, data);
        self.callbacks.clear();
        for receiver in receivers {
            self.publisher.count(0, 1);
            if receiver.client.destination() == super::Destination::MAILBOX {
                self.publisher.offer_to_mailbox(&outgoing, &receiver, super::Patience::None);
            } else {
                self.callbacks.push(receiver);
            }
        }
        self.publisher.fill_backlogs(&outgoing, &mut self.callbacks);
    }
}
