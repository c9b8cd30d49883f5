//! What the core knows of whatever carries a broker's messages beyond its process.

#![allow(dead_code, reason = "each transport, and each build, uses a part")]

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::group::Supply;
use super::{BrokerState, ClientState, Source, Subscription};
use crate::log::{Holdup, Patience};
use crate::message::shortcut::LastLoan;
use crate::message::{Chunk, Envelope};
use crate::routes::Kind;
use crate::sync::Thread;
use crate::{Failure, Result};

/// A change in a connected broker's link to its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// The link is back, and the server holds the broker's subscriptions again.
    Connected,
    /// The link broke. What others publish from now until [`Connected`](Self::Connected) is missed.
    Disconnected,
}

pub(crate) type StatusFn = dyn Fn(Status, &str) + Send + Sync;

/// A connected broker's counts. They start again from 0 in a forked child that rejoins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkTotals {
    /// How often the link has come back after an outage. On a bus, how often a stalled member has read again.
    pub reconnects: u64,
    /// What waits for the server's acknowledgement, or for other members to take it, as `max_buffered_bytes` counts it.
    pub buffered_bytes: u64,
    /// Publishes that an outage may have lost. On a bus, messages that were dropped for stalled members.
    pub possibly_lost: u64,
}

/// What is known of another member of a bus without its help.
#[derive(Clone, Debug, Default)]
pub(crate) struct Member {
    pub id: u64,
    pub pid: u32,
    pub name: String,
    /// Whether we have stopped waiting for that member.
    pub is_stalled: bool,
    /// Whether one of our publishes waits for that member, or has in the last second.
    pub holds_up: bool,
    /// How many messages we have taken back before that member read them.
    pub dropped: u64,
    pub topics: Vec<(Kind, Vec<u8>)>,
    /// What we have sent to that member, and it has not taken yet.
    pub lag_messages: u64,
    pub lag_bytes: u64,
}

/// Something that takes an answer from the server, or from the other members.
#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    /// Everything before this is acknowledged. It fails if anything was refused or lost.
    Flush,
    /// Like a flush, but it leaves such a failure for the next flush to tell.
    Idle,
    /// This client's subscriptions hold. It fails only if one of them is refused.
    Subscriptions(&'a Arc<ClientState>),
    /// On a bus, the count that publishing to this channel would give. A host makes a confirmed publish out of this
    /// request, an ordinary publish and a flush.
    Count(&'a [u8]),
    /// Publishes, and gives the server's count.
    Publish { channel: &'a [u8], data: &'a [u8] },
}

pub(crate) type Answer = Result<usize, Failure>;
pub(crate) type Completion = Box<dyn FnOnce(Answer) + Send>;

/// Takes publishes and changes of subscription, in call order. It brings messages back through `Arrivals`.
pub(crate) trait Transport: Send + Sync {
    /// Fails in a forked child.
    fn check(&self) -> Result<()>;

    /// Whether the broker's own clients get its publishes back from a server. If not, the broker delivers to them.
    fn echoes(&self) -> bool;

    /// Whether a publish to `channel` would go anywhere.
    fn wants(&self, _thread: &Thread, _channel: &[u8]) -> bool {
        true
    }

    /// Sends or queues a message, and never waits. If it fails or is held up, nobody gets it, and the waker of
    /// `patience` is woken when there may be room. A publisher that never waits is not held up.
    fn publish(&self, thread: &Thread, envelope: &Envelope<'_>, patience: &Patience<'_>) -> Result<Option<Holdup>>;

    /// Lends this thread the chunk to which messages to `channel` go, if it can. `is_heard` says whether the broker has
    /// receivers of that channel while its routes are of `generation`. If so, the only loan is one that tells the thread
    /// that no other member wants the channel.
    fn begin_shortcut(&self, _thread: &Thread, _channel: &[u8], _generation: u32, _is_heard: bool) -> Option<LastLoan> {
        None
    }

    /// Ends that loan, and wakes the readers who wait for its messages.
    fn end_shortcut(&self, _thread: &Thread) {}

    /// Allocates a chunk for one record of `len` bytes, in memory from which the transport can send without a copy.
    /// Returns `None` if the transport has no such memory for that size.
    fn lend(&self, _len: usize) -> Result<Option<Arc<Chunk>>> {
        Ok(None)
    }

    /// Tells the other members' receivers of `channel`, or with `None` of every channel, that the next `count` messages
    /// were lost. With `is_reported` their error hooks are told too. A link to a server cannot do this.
    fn mark_gap(&self, _channel: Option<&[u8]>, _count: u64, _is_reported: bool) {}

    /// Fails if it cannot carry a subscription of this kind.
    fn accepts(&self, _kind: Kind) -> Result<()> {
        Ok(())
    }

    /// Calls `subscribe` once, which adds at most one subscription. That then gets each publisher's messages from some
    /// point on, with none left out.
    fn between_arrivals(&self, subscribe: &mut dyn FnMut()) {
        subscribe();
    }

    /// The routes' writer calls this for each new subscription, so it must not wait.
    fn subscribed(&self, subscription: &Arc<Subscription>);

    /// The routes' writer calls this once for each subscription that has ended.
    fn unsubscribed(&self, subscription: &Arc<Subscription>);

    /// Where a reader that waits can fetch messages for itself.
    fn source(&self) -> Option<&dyn Source> {
        None
    }

    /// Where the messages of groups wait, if the transport keeps them. Such a transport is also told of the groups'
    /// subscriptions.
    fn supply(&self) -> Option<&dyn Supply> {
        None
    }

    /// Waits for the answer.
    fn ask(&self, request: Request<'_>, timeout: Duration) -> Answer;

    /// Gives `done` the answer, on a thread that may run user code.
    fn ask_then(&self, request: Request<'_>, timeout: Duration, done: Completion);

    /// The latest status.
    fn status(&self) -> Status;

    /// How many publishes closing would have to wait for.
    fn pending(&self) -> usize;

    fn totals(&self) -> LinkTotals;

    /// How many members a bus has.
    fn members(&self) -> Option<usize> {
        None
    }

    /// Whether its server is one of several, which may order two publishers' messages differently.
    fn is_cluster(&self) -> bool {
        false
    }

    /// This member's id on a bus.
    fn id(&self) -> Option<u64> {
        None
    }

    /// Whether a bus has another member with this id.
    fn has_member(&self, _id: u64) -> bool {
        false
    }

    /// The other members of a bus, frozen ones too. Their topics are listed only `with_topics`.
    fn other_members(&self, _with_topics: bool) -> Option<Vec<Member>> {
        None
    }

    /// Asks each other member of a bus to describe itself. It takes no subscription of theirs.
    fn ask_members(&self, _question: u64) {}

    /// How many channels and patterns of a bus's other members match.
    fn count_elsewhere(&self, _channel: &[u8]) -> usize {
        0
    }

    /// Where a bus's members find each other.
    fn directory(&self) -> Option<&std::path::Path> {
        None
    }

    /// In a forked child, makes a transport like this one that connects in the background. It has no subscriptions.
    fn rejoin(&self) -> Result<Box<dyn Transport>, Failure>;

    /// Called on a transport that [`rejoin`](Self::rejoin) made, once it has become the broker's.
    fn resume(&self) {}

    /// Calls `subscribe`, which begins gaps and restores inherited subscriptions. Returns whether those are in force
    /// by now. If not, the transport ends the gaps when they are.
    fn resubscribe(&self, subscribe: &dyn Fn()) -> bool {
        subscribe();
        true
    }

    /// Flushes for a bounded time, and ends the transport. It fails if a publish may be lost.
    fn close(&self) -> Result<(), Failure>;
}

impl BrokerState {
    /// Runs `subscribe` as [`Transport::between_arrivals`] does.
    pub(super) fn between_arrivals<R>(&self, subscribe: impl FnOnce() -> R) -> R {
        let Some(transport) = self.transport() else { return subscribe() };
        let (mut subscribe, mut result) = (Some(subscribe), None);
        transport.between_arrivals(&mut || result = subscribe.take().map(|subscribe| subscribe()));
        result.expect("the transport calls it once")
    }
}

/// A chain of the transports that a forked child inherited, which ends with the current transport. The old ones stay,
/// because a thread may still have been borrowing one when it was replaced.
#[derive(Default)]
pub(super) struct Transports(OnceLock<Box<(Box<dyn Transport>, Transports)>>);

impl Transports {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    #[inline(always)]
    pub fn current(&self) -> Option<&dyn Transport> {
        let mut last = self.0.get()?;
        while let Some(next) = last.1.0.get() {
            last = next;
        }
        Some(&*last.0)
    }

    /// Only the routes' writer calls this.
    pub fn push(&self, transport: Box<dyn Transport>) {
        match self.0.get() {
            Some(older) => older.1.push(transport),
            None => drop(self.0.set(Box::new((transport, Self::default())))),
        }
    }
}
