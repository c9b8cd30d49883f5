//! Leaves a message in mailboxes that the caller has chosen, whatever they subscribe to.

use std::sync::atomic::Ordering::Relaxed;

use super::broker::BrokerState;
use super::offer::Patience;
use super::spool::Outgoing;
use super::{ClientState, Inbox, Origin, PublishCall};
use crate::Result;
use crate::ground::Thread;

/// It never waits, and a full mailbox acts as it does on any publish.
pub(crate) fn post<'a>(
    broker: &BrokerState,
    clients: impl Iterator<Item = &'a ClientState>,
    pattern: &[u8],
    channel: &[u8],
    data: &[u8],
) -> Result<()> {
    let (thread, outgoing) = (Thread::current(), Outgoing::new(channel, data));
    outgoing.store()?;
    let call = PublishCall::new(broker, &thread, &Origin::PLAIN);
    for client in clients {
        let Inbox::Mailbox(queue) = &client.inbox else { continue };
        let offer = queue.offer(&client.options, &outgoing, Some(pattern), Patience::None);
        if offer.dropped() > 0 {
            client.dropped.fetch_add(offer.dropped(), Relaxed);
            call.settle_loss(client, offer);
        }
    }
    Ok(())
}
