//! How much may wait for a client, and what happens past that.

use std::time::Duration;

use crate::{Error, Result};

/// What a full mailbox does with one more message. Every lost message is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// End every subscription, as Redis does. The reader drains what is queued, and then gets
    /// [`Error::Overflow`](crate::Error::Overflow).
    Disconnect,
    /// Drop the oldest messages to make room.
    DropOldest,
    /// Drop the new message.
    DropNewest,
    /// Make the publisher wait for room, up to the block timeout, and then drop the new message.
    Block,
}

/// The bounds of a mailbox, or of a callback client's share of the backlog.
///
/// ```
/// use pubsub::{MailboxOptions, Overflow};
///
/// let latest_ten = MailboxOptions::new().max_messages(10).overflow(Overflow::DropOldest);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MailboxOptions {
    pub(crate) max_messages: usize,
    pub(crate) max_bytes: usize,
    pub(crate) overflow: Option<Overflow>,
    pub(crate) block_timeout: Duration,
    pub(crate) latest: bool,
    pub(crate) realtime: bool,
    /// Whether a cut-off goes to the error hook. The listener deals with its connections' own.
    pub(crate) is_reported: bool,
}

impl MailboxOptions {
    /// 32 MiB, any number of messages, and a block timeout of one second.
    pub const fn new() -> Self {
        Self {
            max_messages: 0,
            max_bytes: 32 << 20,
            overflow: None,
            block_timeout: Duration::from_secs(1),
            latest: false,
            realtime: false,
            is_reported: true,
        }
    }

    /// The most messages that may wait; 0 sets no bound.
    pub const fn max_messages(self, max_messages: usize) -> Self {
        Self { max_messages, ..self }
    }

    /// The most bytes that may wait. A message counts its channel, pattern and payload, and 64
    /// bytes more. An empty mailbox accepts any one message.
    pub const fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// By default a mailbox has [`Overflow::Disconnect`], and a callback [`Overflow::DropOldest`].
    pub const fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow: Some(overflow), ..self }
    }

    /// How long a publisher waits under [`Overflow::Block`]. `Duration::MAX` waits for ever.
    pub const fn block_timeout(self, block_timeout: Duration) -> Self {
        Self { block_timeout, ..self }
    }

    /// Keeps only the newest waiting message of each channel and subscription, in the place of the one that it
    /// replaces. Each replaced message counts as dropped. The bounds apply to what is left.
    pub const fn latest(self, latest: bool) -> Self {
        Self { latest, ..self }
    }

    /// Makes a mailbox that takes all of `max_bytes` at once. After a thread's first publish, publishing to it never
    /// allocates, frees or waits for another thread, and makes no system call except to wake its reader. Other
    /// receivers of the same publish keep their usual costs.
    ///
    /// It needs [`Overflow::DropOldest`] or [`Overflow::DropNewest`], and a `max_bytes` from 64 to 1 GiB. It does
    /// not go with [`latest`](Self::latest), or with a callback. A message that could never fit is dropped.
    ///
    /// ```
    /// use pubsub::{Broker, MailboxOptions, Overflow};
    ///
    /// let broker = Broker::new();
    /// let log = broker.try_mailbox(MailboxOptions::new().realtime(true).max_bytes(1 << 20).overflow(Overflow::DropOldest))?;
    /// log.psubscribe("joint.*")?;
    /// broker.publish("joint.1", 0.25f32.to_le_bytes())?;
    /// assert_eq!(log.receive()?.channel(), b"joint.1");
    /// # Ok::<(), pubsub::Error>(())
    /// ```
    pub const fn realtime(self, realtime: bool) -> Self {
        Self { realtime, ..self }
    }

    /// Refuses a mailbox's options that do not go together.
    pub(crate) fn check(&self) -> Result<()> {
        let drops = matches!(self.overflow, Some(Overflow::DropOldest | Overflow::DropNewest));
        let suits_realtime = drops && !self.latest && (64..=1 << 30).contains(&self.max_bytes);
        if self.realtime && !suits_realtime { Err(Error::Invalid) } else { Ok(()) }
    }

    /// Refuses what only a mailbox can do.
    pub(crate) fn for_callback(self) -> Result<Self> {
        if self.realtime { Err(Error::Invalid) } else { Ok(self) }
    }

    /// Whether a publisher that has been trying for this long has yet to give up on a full queue.
    pub(crate) fn blocks_after(&self, trying_for: Duration) -> bool {
        self.overflow == Some(Overflow::Block) && trying_for < self.block_timeout
    }

    /// Whether a message of `bytes` may join what is `queued`.
    #[inline]
    pub(crate) fn admits(&self, queued: Queued, bytes: usize) -> bool {
        queued.messages == 0
            || (queued.bytes + bytes <= self.max_bytes
                && (self.max_messages == 0 || queued.messages < self.max_messages))
    }
}

impl Default for MailboxOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// What waits for a client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queued {
    /// How many messages wait.
    pub messages: usize,
    /// Their size, as [`MailboxOptions::max_bytes`] counts it.
    pub bytes: usize,
}

impl Queued {
    #[inline]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }

    #[inline]
    pub(crate) fn minus(self, other: Self) -> Self {
        Self { messages: self.messages - other.messages, bytes: self.bytes - other.bytes }
    }
}
