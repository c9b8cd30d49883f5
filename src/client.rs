//! A client: its subscriptions, and its end.

use std::fmt;

use crate::membership::Membership;
use crate::routes::Kind;
use crate::{Freed, Queued, Result};

/// A set of subscriptions with one receiver. Dropping it is [`free`](Self::free).
///
/// Each change returns how many channels and patterns the client then holds. Subscribing twice, or
/// removing what is not held, changes nothing.
///
/// ```
/// let broker = pubsub::Broker::new();
/// let client = broker.client(|message| println!("{message:?}"));
/// assert_eq!(client.subscribe("foo")?, 1);
/// assert_eq!(client.psubscribe("f*")?, 2);
/// assert_eq!(broker.publish("foo", "once for each subscription")?, 2);
/// assert_eq!(client.punsubscribe_all()?, 1);
/// # Ok::<(), pubsub::Error>(())
/// ```
#[must_use = "dropping a client ends its subscriptions"]
pub struct Client(Option<Membership>);

impl Client {
    pub(crate) fn new(membership: Membership) -> Self {
        Self(Some(membership))
    }

    #[inline]
    pub(crate) fn membership(&self) -> &Membership {
        self.0.as_ref().expect("only freeing takes it")
    }

    /// Subscribes to a channel. Any publish that starts after this returns reaches the client.
    pub fn subscribe(&self, channel: impl AsRef<[u8]>) -> Result<usize> {
        self.membership().subscribe(Kind::Channel, channel.as_ref())
    }

    /// Subscribes to a Redis pattern: `*`, `?`, `[abc]`, `[^abc]`, `[a-z]` and `\x`, on bytes.
    pub fn psubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.membership().subscribe(Kind::Pattern, pattern.as_ref())
    }

    /// Subscribes to a path pattern, such as `sensors/*/temp`, `logs/**/error` or `*.{png,jpg}`.
    /// A malformed one is refused with its cause.
    pub fn path_subscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.membership().subscribe(Kind::Path, pattern.as_ref())
    }

    /// Leaves a channel. It never waits, so a callback may still be running on another thread.
    pub fn unsubscribe(&self, channel: impl AsRef<[u8]>) -> Result<usize> {
        self.membership().unsubscribe(Kind::Channel, channel.as_ref())
    }

    /// Leaves a Redis pattern.
    pub fn punsubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.membership().unsubscribe(Kind::Pattern, pattern.as_ref())
    }

    /// Leaves a path pattern.
    pub fn path_unsubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.membership().unsubscribe(Kind::Path, pattern.as_ref())
    }

    /// Leaves every channel.
    pub fn unsubscribe_all(&self) -> Result<usize> {
        self.membership().unsubscribe_all(Kind::Channel)
    }

    /// Leaves every pattern, of both kinds.
    pub fn punsubscribe_all(&self) -> Result<usize> {
        self.membership().unsubscribe_all(Kind::Pattern)
    }

    /// The client's channels, in no order.
    pub fn channels(&self) -> Vec<Vec<u8>> {
        self.membership().names(Kind::Channel)
    }

    /// The client's Redis patterns, in no order.
    pub fn patterns(&self) -> Vec<Vec<u8>> {
        self.membership().names(Kind::Pattern)
    }

    /// The client's path patterns, in no order.
    pub fn path_patterns(&self) -> Vec<Vec<u8>> {
        self.membership().names(Kind::Path)
    }

    /// What waits in the client's mailbox, or in its share of the backlog.
    pub fn queued(&self) -> Queued {
        self.membership().queued()
    }

    /// How many messages the client has lost to overflow.
    pub fn dropped(&self) -> u64 {
        self.membership().dropped()
    }

    /// Ends every subscription for good, without waiting. What is in a mailbox stays readable.
    pub fn close(&self) {
        self.membership().close();
    }

    /// Closes the client, waits for its callback to end on other threads, and drops the callback.
    ///
    /// It gives [`Freed::Deferred`] if the callback is on this thread's stack, or if waiting would
    /// complete a cycle of threads that free each other's clients.
    pub fn free(mut self) -> Freed {
        self.end(true)
    }

    /// Like [`free`](Self::free), for a caller that holds a lock which the callback takes.
    pub fn free_nowait(mut self) {
        self.end(false);
    }

    fn end(&mut self, wait: bool) -> Freed {
        self.0.take().map_or(Freed::Done, |membership| Membership::free(membership, wait))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.end(true);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("queued", &self.queued())
            .field("dropped", &self.dropped())
            .finish_non_exhaustive()
    }
}
