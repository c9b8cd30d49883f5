//! A message on its way into a queue, and on its way out.

use std::cell::OnceCell;
use std::sync::Arc;

use super::message::SharedBytes;
use crate::{OwnedMessage, Result};

/// What each message is charged beside its bytes. It covers the record and the chunks' slack.
pub(super) const OVERHEAD: usize = 64;
/// A channel and payload larger than this together are stored once, and shared.
pub(super) const MAX_COPIED: usize = 1024;

/// One publish's bytes, on their way into any number of spools.
pub(super) struct Outgoing<'a> {
    pub channel: &'a [u8],
    pub data: &'a [u8],
    shared: OnceCell<SharedBytes>,
}

impl<'a> Outgoing<'a> {
    #[inline]
    pub fn new(channel: &'a [u8], data: &'a [u8]) -> Self {
        Self { channel, data, shared: OnceCell::new() }
    }

    /// What it counts towards a bound.
    #[inline]
    pub fn charge(&self, pattern: Option<&[u8]>) -> usize {
        OVERHEAD + self.channel.len() + self.data.len() + pattern.map_or(0, <[u8]>::len)
    }

    /// The one copy of a large message, once it is stored.
    #[inline(always)]
    pub fn shared(&self) -> Option<&SharedBytes> {
        self.shared.get()
    }

    /// Makes the one copy of a large message. It comes before the message is offered to anyone, so that
    /// failing leaves nothing half done, and no lock is held meanwhile.
    #[inline(always)]
    pub fn store(&self) -> Result<()> {
        if self.channel.len() + self.data.len() > MAX_COPIED && self.shared.get().is_none() {
            let copy = join(self.channel, self.data)?;
            self.shared.get_or_init(|| copy);
        }
        Ok(())
    }
}

/// Copies both to memory that can be shared.
#[cold]
pub(super) fn join(first: &[u8], rest: &[u8]) -> Result<SharedBytes> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(first.len() + rest.len())?;
    bytes.extend_from_slice(first);
    bytes.extend_from_slice(rest);
    Ok(Arc::new(bytes.into()))
}

#[cfg(feature = "ipc")]
impl<'a> Outgoing<'a> {
    /// The channel and the payload of a message that is [stored](Self::store), to keep.
    pub fn into_shared(self) -> SharedBytes {
        self.shared.into_inner().unwrap_or_else(|| Arc::new([self.channel, self.data].concat().into()))
    }

    pub fn from_shared(body: &'a SharedBytes, channel_len: usize) -> Self {
        let (channel, data) = body.split_at(channel_len);
        let shared = if body.len() > MAX_COPIED { body.clone().into() } else { OnceCell::new() };
        Self { channel, data, shared }
    }
}

/// The oldest message of a queue.
pub(crate) struct Front<'a, T> {
    pub tag: T,
    pub pattern: Option<&'a [u8]>,
    /// The channel, and then the payload.
    pub(super) body: &'a [u8],
    pub(super) channel_len: usize,
    pub(super) shared: Option<&'a SharedBytes>,
}

impl<'a, T> Front<'a, T> {
    #[inline(always)]
    pub fn to_owned(&self) -> OwnedMessage {
        OwnedMessage::new(self.pattern, self.body, self.channel_len, self.shared)
    }

    #[inline]
    pub fn channel_and_data(&self) -> (&'a [u8], &'a [u8]) {
        self.body.split_at(self.channel_len)
    }

    /// The channel and payload, if they are stored once for all receivers.
    #[cfg(feature = "server")]
    #[inline]
    pub fn shared(&self) -> Option<&'a SharedBytes> {
        self.shared
    }

    #[cfg(any(feature = "server", all(test, not(pubsub_model))))]
    pub(super) fn charge(&self) -> usize {
        OVERHEAD + self.body.len() + self.pattern.map_or(0, <[u8]>::len)
    }

    #[inline]
    pub(super) fn outgoing(&self) -> Outgoing<'a> {
        let (channel, data) = self.channel_and_data();
        Outgoing { channel, data, shared: self.shared.cloned().map_or_else(OnceCell::new, OnceCell::from) }
    }
}
