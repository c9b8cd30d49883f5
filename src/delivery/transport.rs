//! What the core knows of whatever carries a broker's messages beyond its process.

#![cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only the link implements this"))]

use std::sync::Arc;
use std::time::Duration;

use super::Subscription;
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

/// Something that takes an answer from the server.
#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    /// Everything before this is acknowledged. It fails if anything was refused or lost.
    Flush,
    /// Like a flush, but it leaves such a failure for the next flush to tell.
    Idle,
    /// Publishes, and gives the server's count.
    Publish { channel: &'a [u8], data: &'a [u8] },
}

pub(crate) type Answer = Result<usize, Failure>;
pub(crate) type Completion = Box<dyn FnOnce(Answer) + Send>;

/// Takes publishes and changes of subscription, in call order, and brings messages back through
/// `Arrivals`.
pub(crate) trait Transport: Send + Sync {
    /// Fails in a forked child.
    fn check(&self) -> Result<()>;

    /// Queues a publish, without waiting.
    fn publish(&self, channel: &[u8], data: &[u8]) -> Result<()>;

    /// The routes' writer calls this for each new subscription, so it must not wait.
    fn subscribed(&self, subscription: &Arc<Subscription>);

    /// The routes' writer calls this once for each subscription that has ended.
    fn unsubscribed(&self, subscription: &Arc<Subscription>);

    /// Waits for the answer.
    fn ask(&self, request: Request<'_>, timeout: Duration) -> Result<usize, Failure>;

    /// Gives `done` the answer, on a thread that may run user code.
    fn ask_then(&self, request: Request<'_>, timeout: Duration, done: Completion);

    /// The latest status.
    fn status(&self) -> Status;

    /// How many publishes the server has yet to acknowledge.
    fn pending(&self) -> usize;

    /// Flushes for a bounded time, and ends the link. It fails if a publish may be lost.
    fn close(&self) -> Result<(), Failure>;
}
