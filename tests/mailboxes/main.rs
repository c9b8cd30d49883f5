//! Mailboxes that keep the latest messages, realtime ones, and the report of a cut-off.

mod bounds;
mod cut_off;
mod waiting;

use std::time::Duration;

use pubsub::{Broker, Mailbox, MailboxOptions, Overflow};

/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);
const LATEST: MailboxOptions = MailboxOptions::new().latest(true);
const REALTIME: MailboxOptions = MailboxOptions::new().realtime(true).max_bytes(1 << 20).overflow(Overflow::DropNewest);

/// A mailbox of channel `a`.
fn mailbox(broker: &Broker, options: MailboxOptions) -> Mailbox {
    let mailbox = broker.mailbox(options);
    mailbox.subscribe("a").unwrap();
    mailbox
}

/// The payloads that wait, run together.
fn take_all(mailbox: &Mailbox) -> String {
    let messages = std::iter::from_fn(|| mailbox.try_receive().ok());
    messages.map(|message| message.data().escape_ascii().to_string()).collect()
}
