//! Memory to write a message in, which is then published with no copy.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::broker::{self, BrokerState, Origin};
use crate::message::{Draft, Envelope, LARGE};
use crate::{Broker, Error, Result, limits};

/// Bytes to write a payload in. Its receivers read those very bytes, in other processes of a bus too.
///
/// The bytes are initialised, but can hold parts of earlier messages. Dropping an unpublished loan frees them. A loan
/// does not keep its broker open.
///
/// ```
/// let broker = pubsub::Broker::new();
/// let mailbox = broker.mailbox(Default::default());
/// mailbox.subscribe("frames")?;
/// let mut loan = broker.loan(1 << 20)?;
/// loan.fill(7);
/// let written = loan.as_ptr();
/// loan.publish("frames")?;
/// assert_eq!(mailbox.receive()?.data().as_ptr(), written);
/// # Ok::<(), pubsub::Error>(())
/// ```
#[must_use = "a loan that is dropped publishes nothing"]
pub struct Loan {
    broker: Arc<BrokerState>,
    /// `None` once it has been published.
    lent: Option<Lent>,
    len: usize,
}

/// The spare bytes after each loan, in which a request or a reply has its address.
pub(crate) const TRAILER_ROOM: usize = 40;

/// A loan as C and the bindings have it. Its bytes stay where they are until it is dropped.
pub(crate) struct Lent {
    draft: Draft,
    /// Whether it has been published, or is being.
    is_ended: AtomicBool,
}

impl Lent {
    pub fn new(broker: &BrokerState, size: usize) -> Result<Self> {
        limits::PAYLOAD.check(size)?;
        Ok(Self { draft: broker.draft(size + TRAILER_ROOM)?, is_ended: false.into() })
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        let all = self.draft.bytes();
        NonNull::slice_from_raw_parts(all.cast(), all.len() - TRAILER_ROOM)
    }

    /// Has `publish` send the first `used` bytes. The loan ends if `is_sent` says so of the outcome.
    ///
    /// # Safety
    /// Nobody writes the bytes meanwhile.
    pub unsafe fn publish<T>(
        &self,
        (channel, used): (&[u8], usize),
        publish: impl FnOnce(Envelope<'_>) -> Result<T>,
        is_sent: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        // SAFETY: the contract is the same.
        unsafe { self.publish_with_trailer((channel, used), &[], publish, is_sent) }
    }

    /// Likewise, but the payload goes on with `trailer`, which is no longer than [`TRAILER_ROOM`].
    ///
    /// # Safety
    /// Nobody else uses the bytes meanwhile.
    pub unsafe fn publish_with_trailer<T>(
        &self,
        (channel, used): (&[u8], usize),
        trailer: &[u8],
        publish: impl FnOnce(Envelope<'_>) -> Result<T>,
        is_sent: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        limits::CHANNEL.check(channel.len())?;
        if used > self.bytes().len() || self.is_ended.swap(true, Acquire) {
            return Err(Error::Invalid);
        }
        // SAFETY: `is_ended` was false, so the draft is unpublished. The caller promises that nobody else uses the
        // bytes.
        let outcome = publish(unsafe {
            self.draft.bytes().as_mut()[used..][..trailer.len()].copy_from_slice(trailer);
            self.draft.address(channel, used + trailer.len())
        });
        match outcome.as_ref().is_ok_and(is_sent) {
            true => self.draft.note_published(),
            false => self.is_ended.store(false, Release),
        }
        outcome
    }
}

impl Broker {
    /// Lends `size` bytes to write a payload in. No size or number of loans has to be declared beforehand.
    pub fn loan(&self, size: usize) -> Result<Loan> {
        Ok(Loan { broker: self.state.clone(), lent: Some(Lent::new(&self.state, size)?), len: size })
    }

    /// Publishes the parts as one payload. Large parts are joined during the one copy that a publish makes anyway.
    pub fn publish_parts(&self, channel: impl AsRef<[u8]>, parts: &[&[u8]]) -> Result<usize> {
        let size = parts.iter().fold(0, |size: usize, part| size.saturating_add(part.len()));
        if size <= LARGE {
            return self.publish(channel, parts.concat());
        }
        let mut loan = self.loan(size)?;
        parts.iter().fold(&mut *loan, |rest, part| {
            let (own, rest) = rest.split_at_mut(part.len());
            own.copy_from_slice(part);
            rest
        });
        loan.publish(channel)
    }
}

impl Loan {
    /// Leaves only the first `len` bytes to be published.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// As [`Broker::publish`]. If it succeeds the loan has ended: it is empty, and publishing it gives
    /// [`Error::Invalid`]. If it fails the loan is as it was.
    pub fn publish(&mut self, channel: impl AsRef<[u8]>) -> Result<usize> {
        let broker = self.broker.clone();
        self.publish_with_trailer(channel.as_ref(), &[], |envelope| match broker.is_closed() {
            true => Err(Error::Closed),
            false => broker::publish(&broker, &Origin::PLAIN, envelope),
        })
    }

    /// As [`Lent::publish_with_trailer`].
    pub(crate) fn publish_with_trailer<T>(
        &mut self,
        channel: &[u8],
        trailer: &[u8],
        publish: impl FnOnce(Envelope<'_>) -> Result<T>,
    ) -> Result<T> {
        let lent = self.lent.as_ref().ok_or(Error::Invalid)?;
        // SAFETY: the bytes are written only through `&mut self`.
        let outcome = unsafe { lent.publish_with_trailer((channel, self.len), trailer, publish, |_| true) }?;
        (self.lent, self.len) = (None, 0);
        Ok(outcome)
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: until it is published, the bytes are this loan's alone.
        self.lent.as_ref().map_or(&[], |lent| unsafe { &lent.bytes().as_ref()[..self.len] })
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        self.lent.as_ref().map_or(&mut [], |lent| unsafe { &mut lent.bytes().as_mut()[..self.len] })
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}
