//! A message whose payload is written in place, before its channel is known.
//!
//! The payload lies at a fixed place in a chunk of its own. The header and the channel are put before it later.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use super::record::{self, HEADER};
use super::{Chunk, Envelope, LARGE};
use crate::Result;

/// The room before a large payload. A longer channel than fits there costs a copy.
const HEADROOM: usize = (4 << 10) - 64;

pub(crate) struct Draft {
    chunk: Arc<Chunk>,
    data_at: usize,
    len: usize,
}

impl Draft {
    /// `allocate` gives a chunk of at least so many bytes, all initialised, to which nobody else refers.
    pub fn new(len: usize, allocate: impl FnOnce(usize) -> Result<Arc<Chunk>>) -> Result<Self> {
        let data_at = if len > LARGE { HEADROOM } else { 0 };
        Ok(Self { chunk: allocate((data_at + len).next_multiple_of(8).max(HEADER))?, data_at, len })
    }

    /// Where the payload lies. It stays valid while this lasts, and may be written until the message is published.
    pub fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: `new` made the chunk at least `data_at + len` bytes long.
        NonNull::slice_from_raw_parts(unsafe { self.chunk.start().add(self.data_at) }, self.len)
    }

    /// Makes a message for `channel` from the first `used` bytes of the payload. `used` is at most the draft's length.
    ///
    /// # Safety
    /// It has not been published, and nobody writes the payload while the result is used.
    pub unsafe fn address<'a>(&'a self, channel: &'a [u8], used: usize) -> Envelope<'a> {
        // SAFETY: the bytes are initialised, and nobody writes them meanwhile.
        let envelope = Envelope::new(channel, &unsafe { self.bytes().as_ref() }[..used]);
        // A small part of a large chunk is better copied, since whoever got it would keep the whole.
        let is_worth_keeping = used > LARGE && used >= self.len / 8;
        let Some(at) = self.data_at.checked_sub(record::data_offset(&envelope)).filter(|_| is_worth_keeping) else {
            return envelope;
        };
        // SAFETY: the names end before the payload, and nobody else has the chunk yet.
        unsafe { record::write_names(self.chunk.start().add(at), &envelope, 0) };
        Envelope { stored: Some(&self.chunk), ..envelope }
    }

    /// Call it once the publish has returned. The message's only receiver may then write the payload without a copy.
    pub fn note_published(&self) {
        self.chunk.is_kept_by_draft.store(true, Release);
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.chunk.is_kept_by_draft.store(false, Release);
    }
}
