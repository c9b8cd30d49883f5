//! Getting a message to its receivers: mailboxes, callbacks, and the backlog for those that
//! cannot be called from the publisher's thread.

mod backlog;
pub(crate) mod broker;
pub(crate) mod callback;
mod calls;
mod client;
pub(crate) mod hook;
mod lane;
pub(crate) mod message;
mod offers;
pub(crate) mod options;
mod pending;
mod publish;
mod queue;
pub(crate) mod remote;
mod spool;
pub(crate) mod teardown;
#[cfg(any(feature = "redis", feature = "server"))]
mod thread;
pub(crate) mod transport;

pub(crate) use backlog::{Backlog, Host};
pub(crate) use client::{ClientState, Destination, Inbox};
pub(crate) use lane::Lanes;
pub(crate) use publish::{Origin, PublishCall, publish};
pub(crate) use queue::Queue;
#[cfg(feature = "server")]
pub(crate) use spool::Front;
#[cfg(any(feature = "redis", feature = "server"))]
pub(crate) use thread::start_delivery_thread;

/// What became of a message that was offered to a bounded queue.
#[derive(Clone, Copy)]
#[must_use]
enum Offer {
    /// It is queued, or its client has closed. To that end this many were dropped.
    Settled { dropped: u64 },
    /// It was dropped, and the client must now lose its subscriptions.
    Overflowed,
    /// There is no room yet, and the publisher may wait for some.
    Full,
}

impl Offer {
    fn dropped(self) -> u64 {
        match self {
            Self::Settled { dropped } => dropped,
            Self::Overflowed => 1,
            Self::Full => 0,
        }
    }
}

/// How a publisher meets a full queue whose policy is to block.
#[derive(Clone, Copy)]
enum Patience<'a> {
    /// Drop the message.
    None,
    /// Answer [`Offer::Full`].
    Ask,
    /// Answer [`Offer::Full`], and wake this thread when there may be room.
    Wait(&'a crate::ground::Parker),
}
