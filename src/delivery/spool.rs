//! Stores messages in order, packed into chunks, so that queueing a small one allocates nothing.
//!
//! Allocating on one thread and freeing on another costs several times the rest of a delivery.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::delivery::message::SharedBytes;
use crate::{OwnedMessage, Queued, Result};

/// What each message is charged beside its bytes. It covers the record and the chunks' slack.
pub(super) const OVERHEAD: usize = 64;
/// A channel and payload larger than this together are stored once, and shared.
pub(super) const MAX_COPIED: usize = 1024;
const CHUNK_BYTES: usize = 16 << 10;
const CHUNK_RECORDS: usize = 512;
/// What an idle spool may keep for reuse.
const IDLE_BYTES: usize = 4 << 10;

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
    pub fn shared(&self) -> Option<&SharedBytes> {
        self.shared.get()
    }

    /// Makes the one copy of a large message. It comes before the message is offered to anyone, so that
    /// failing leaves nothing half done, and no lock is held meanwhile.
    #[inline]
    pub fn store(&self) -> Result<()> {
        let len = self.channel.len() + self.data.len();
        if len > MAX_COPIED && self.shared.get().is_none() {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(len)?;
            bytes.extend_from_slice(self.channel);
            bytes.extend_from_slice(self.data);
            self.shared.get_or_init(|| Arc::new(bytes.into()));
        }
        Ok(())
    }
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

struct Record<T> {
    tag: T,
    channel_len: u32,
    body_len: u32,
    pattern_len: Option<u16>,
    shared: Option<SharedBytes>,
}

impl<T> Record<T> {
    fn pattern_len(&self) -> usize {
        self.pattern_len.map_or(0, usize::from)
    }

    fn charge(&self) -> usize {
        OVERHEAD + self.body_len as usize + self.pattern_len()
    }

    fn len_in_chunk(&self) -> usize {
        self.pattern_len() + if self.shared.is_some() { 0 } else { self.body_len as usize }
    }
}

struct Chunk<T> {
    records: VecDeque<Record<T>>,
    /// Each record's pattern, then its channel and payload unless those are shared.
    bytes: Vec<u8>,
    /// Where the first record's bytes start.
    start: usize,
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
    #[inline]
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

    #[inline]
    pub(super) fn outgoing(&self) -> Outgoing<'a> {
        let (channel, data) = self.channel_and_data();
        Outgoing { channel, data, shared: self.shared.cloned().map_or_else(OnceCell::new, OnceCell::from) }
    }
}

/// A queue of messages, each with a tag. Only its last chunk can be empty.
pub(super) struct Spool<T> {
    chunks: VecDeque<Chunk<T>>,
    queued: Queued,
}

impl<T> Default for Spool<T> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), queued: Queued::default() }
    }
}

impl<T: Copy> Spool<T> {
    #[inline]
    pub fn queued(&self) -> Queued {
        self.queued
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued.messages == 0
    }

    #[inline(always)]
    pub fn push(&mut self, tag: T, outgoing: &Outgoing<'_>, pattern: Option<&[u8]>) {
        let record = Record {
            tag,
            channel_len: outgoing.channel.len() as u32,
            body_len: (outgoing.channel.len() + outgoing.data.len()) as u32,
            pattern_len: pattern.map(|pattern| pattern.len() as u16),
            shared: outgoing.shared.get().cloned(),
        };
        let has_room = |Chunk { records, bytes, .. }: &Chunk<T>| {
            records.len() < CHUNK_RECORDS && bytes.len() + record.len_in_chunk() <= bytes.capacity().max(CHUNK_BYTES)
        };
        if !self.chunks.back().is_some_and(has_room) {
            self.add_chunk();
        }
        let chunk = self.chunks.back_mut().expect("a chunk has room");
        if let Some(pattern) = pattern {
            chunk.bytes.extend_from_slice(pattern);
        }
        if record.shared.is_none() {
            chunk.bytes.extend_from_slice(outgoing.channel);
            chunk.bytes.extend_from_slice(outgoing.data);
        }
        chunk.records.push_back(record);
        self.queued = self.queued.plus(Queued { messages: 1, bytes: outgoing.charge(pattern) });
    }

    /// The first chunk grows from nothing, so that a quiet mailbox stays small.
    #[cold]
    fn add_chunk(&mut self) {
        let (records, bytes) = self.chunks.back().map_or((0, 0), |last| (last.records.len(), CHUNK_BYTES));
        self.chunks.reserve_exact(usize::from(self.chunks.is_empty()));
        let (records, bytes) = (VecDeque::with_capacity(records), Vec::with_capacity(bytes));
        self.chunks.push_back(Chunk { records, bytes, start: 0 });
    }

    #[inline(always)]
    pub fn front(&self) -> Option<Front<'_, T>> {
        let chunk = self.chunks.front()?;
        let record = chunk.records.front()?;
        let (pattern, copied) = chunk.bytes[chunk.start..][..record.len_in_chunk()].split_at(record.pattern_len());
        Some(Front {
            tag: record.tag,
            pattern: record.pattern_len.map(|_| pattern),
            body: record.shared.as_ref().map_or(copied, |shared| shared),
            channel_len: record.channel_len as usize,
            shared: record.shared.as_ref(),
        })
    }

    /// The tag of the message after the front one.
    #[inline]
    pub fn second_tag(&self) -> Option<T> {
        let record = self.chunks.front()?.records.get(1).or_else(|| self.chunks.get(1)?.records.front())?;
        Some(record.tag)
    }

    /// Drops the oldest message. Returns false if there is none.
    #[inline(always)]
    pub fn pop(&mut self) -> bool {
        let is_last_chunk = self.chunks.len() == 1;
        let Some(chunk) = self.chunks.front_mut() else { return false };
        let Some(record) = chunk.records.pop_front() else { return false };
        chunk.start += record.len_in_chunk();
        self.queued.messages -= 1;
        self.queued.bytes -= record.charge();
        if chunk.records.is_empty() {
            if is_last_chunk {
                chunk.bytes.clear();
                chunk.start = 0;
            } else {
                self.chunks.pop_front();
            }
        }
        true
    }

    /// Moves the oldest chunks, uncopied, to a spool that is empty, for as long as they fit in `limit`.
    pub fn move_chunks(&mut self, to: &mut Self, limit: Queued) {
        let fits = |queued: Queued| queued.messages <= limit.messages && queued.bytes <= limit.bytes;
        if fits(self.queued) {
            return std::mem::swap(self, to);
        }
        while let Some(chunk) = self.chunks.front() {
            let (messages, bytes) = (chunk.records.len(), chunk.records.iter().map(Record::charge).sum());
            let moved = to.queued.plus(Queued { messages, bytes });
            if !fits(moved) {
                return;
            }
            if to.is_empty() {
                to.chunks.clear();
            }
            to.chunks.extend(self.chunks.pop_front());
            to.queued = moved;
            self.queued.messages -= messages;
            self.queued.bytes -= bytes;
        }
    }

    /// It looks at every message.
    #[cfg(feature = "server")]
    pub fn memory(&self) -> super::memory::Memory {
        use super::memory::Memory;
        self.chunks.iter().flat_map(|chunk| &chunk.records).fold(Memory::default(), |memory, record| {
            let shared = record.shared.as_ref().map_or_else(Memory::default, Memory::share_of);
            memory.plus(Memory::of(OVERHEAD + record.len_in_chunk())).plus(shared)
        })
    }

    /// Gives back what an empty spool kept from a burst.
    pub fn trim(&mut self) {
        let kept = |chunk: &Chunk<T>| chunk.bytes.capacity() + chunk.records.capacity() * size_of::<Record<T>>();
        if self.is_empty() && self.chunks.front().is_some_and(|chunk| kept(chunk) > IDLE_BYTES) {
            *self = Self::default();
        }
    }
}
