//! The writer's side of a feed: the spans that one class of another member's clients is to read, in order.
//!
//! Invariant: a feed keeps a chunk for as long as one of its spans lies there, or its reader has a lease on it. An open
//! span is closed before its log commits anything that is not for this feed, and before its chunk is let go.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::memory::{Block, Memory};
use super::protocol::{CHUNK_HEADER, PAGE, RingWord, Span, SpanWords};
use super::view::Shared;
use crate::Queued;
use crate::message::Envelope;
use crate::message::record::{self, Mark};
use crate::message::shortcut::{Offer, Signals};
use crate::net::words::FeedWords;

/// What a span counts towards a backlog beside its records.
const SPAN_COST: u64 = 64;

/// A block of records, to which one thread at a time appends.
pub(super) struct Chunk {
    block: Arc<Block>,
    end: Cell<Mark>,
}

impl Chunk {
    /// `len` includes the chunk's header.
    pub fn new(memory: &Arc<Memory>, len: usize) -> io::Result<Self> {
        Ok(Self { block: Arc::new(memory.allocate(len)?), end: Cell::default() })
    }

    /// A chunk whose only record has been written already, and ends at `end`.
    pub fn written(block: Arc<Block>, end: Mark) -> Self {
        Self { block, end: end.into() }
    }

    pub fn block(&self) -> &Arc<Block> {
        &self.block
    }

    pub fn len(&self) -> usize {
        self.block.len()
    }

    #[inline(always)]
    pub fn end(&self) -> Mark {
        self.end.get()
    }

    #[inline(always)]
    pub fn has_room(&self, envelope: &Envelope<'_>) -> bool {
        let names_len = envelope.channel.len() + envelope.extra.len();
        CHUNK_HEADER + record::layout(self.end().offset as usize, names_len, envelope.data.len()).1 <= self.len()
    }

    /// Zeroes a chunk that has no records yet. Its memory may still be in the readers' caches, and one large write
    /// takes those cache lines back far faster than many small writes.
    pub fn clear(&self) {
        // SAFETY: the block is this chunk's own. No span lies in it yet.
        unsafe { self.block.start().add(CHUNK_HEADER).write_bytes(0, self.len() - CHUNK_HEADER) };
    }

    /// Up to `most` bytes of the free end.
    pub fn offer(&self, most: usize, (audience, epoch): (u64, u64), signals: Signals) -> Offer {
        let (end, committed) = (self.end(), self.block.start().cast());
        let len = (self.len() - CHUNK_HEADER).min(most.saturating_add(end.offset as usize));
        // SAFETY: the block is longer than the header.
        let records = NonNull::slice_from_raw_parts(unsafe { self.block.start().add(CHUNK_HEADER) }, len);
        Offer { records, end, committed, committed_bits: Mark::OFFSET_BITS, audience, epoch, signals }
    }

    /// Moves the end past the records that a shortcut has committed. Returns the previous end.
    pub fn move_end(&self, end: Mark) -> Mark {
        self.end.replace(end)
    }

    /// Appends a record for which there is room, and commits it.
    #[inline(always)]
    pub fn push(&self, envelope: &Envelope<'_>, hint: u64) {
        // SAFETY: the block is this chunk's own, starts on a page and is longer than the header. Nobody reads past
        // the committed word, which is its first.
        unsafe {
            let records =
                NonNull::slice_from_raw_parts(self.block.start().add(CHUNK_HEADER), self.len() - CHUNK_HEADER);
            let end = record::write(records, self.end(), envelope, hint).expect("there is room");
            self.end.set(end);
            self.block.start().cast::<AtomicU64>().as_ref().store(end.offset.into(), Release);
        }
    }
}

/// An amount of a feed.
#[derive(Clone, Copy, Default)]
struct Total {
    messages: u64,
    bytes: u64,
    /// Those of the bytes that are channels and payloads.
    lengths: u64,
}

/// A span that has not been taken back.
struct Listed {
    chunk: Rc<Chunk>,
    start: Mark,
    before: Total,
}

impl Listed {
    /// The feed's total if the span ends where its chunk now does.
    #[inline]
    fn total(&self) -> Total {
        let end = self.chunk.end();
        Total {
            messages: self.before.messages + u64::from(end.messages - self.start.messages),
            bytes: self.before.bytes + u64::from(end.offset - self.start.offset) + SPAN_COST,
            lengths: self.before.lengths + u64::from(end.bytes - self.start.bytes),
        }
    }
}

pub(super) struct Feed {
    pub words: Shared<FeedWords>,
    ring: Option<Block>,
    ring_word: RingWord,
    /// The number of the first of `spans`.
    first: u64,
    spans: VecDeque<Listed>,
    /// The log with which the last span grows, if it is open.
    pub open_log: Option<u32>,
    /// The log of its last span that was open.
    pub home: Option<u32>,
    /// What all the spans that have ended come to.
    closed: Total,
    /// Chunks that are kept only for the reader's leases.
    leased: Vec<Rc<Chunk>>,
    /// Which clients the latest messages were for, and since which message. `None` if the open span has a mixture.
    pub audience: Option<u64>,
    same_since: u64,
    /// How many messages the reader has taken or lost, as of the last look.
    pub passed: u64,
    /// How many of the `passed` messages were taken back unread.
    pub dropped: u64,
    /// The reader's count and its member's pulse at the last look. `silent_since` is when we began to wait for either
    /// to change.
    progress: (u64, u64),
    silent_since: Option<Instant>,
    pub is_stalled: bool,
}

impl Feed {
    pub fn new(words: Shared<FeedWords>) -> Self {
        let (ring, ring_word, first, spans, open_log, closed, leased) = Default::default();
        let (audience, same_since, passed, progress, silent_since, is_stalled) = Default::default();
        Self {
            words,
            ring,
            ring_word,
            first,
            spans,
            open_log,
            home: None,
            closed,
            leased,
            audience,
            same_since,
            passed,
            dropped: 0,
            progress,
            silent_since,
            is_stalled,
        }
    }

    #[inline]
    fn total(&self) -> Total {
        self.spans.back().filter(|_| self.open_log.is_some()).map_or(self.closed, Listed::total)
    }

    /// How many messages it has been given.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.total().messages
    }

    /// What the feed had after the first span that is left.
    fn total_of_first(&self) -> Total {
        self.spans.get(1).map_or_else(|| self.total(), |next| next.before)
    }

    /// The bytes that wait for the reader. Those of the span that it is in are estimated.
    pub fn backlog(&self) -> usize {
        let (Some(first), after) = (self.spans.front(), self.total_of_first()) else { return 0 };
        let (count, bytes) = (after.messages - first.before.messages, after.bytes - first.before.bytes);
        let left = after.messages.saturating_sub(self.passed).min(count);
        (self.total().bytes - after.bytes + if left == count { bytes } else { bytes * left / count }) as usize
    }

    pub fn is_leased(&self) -> bool {
        !self.leased.is_empty()
    }

    fn capacity(&self) -> usize {
        self.ring.as_ref().map_or(0, |ring| ring.len() / size_of::<SpanWords>())
    }

    #[inline]
    fn entry(ring: &Block, span: u64) -> &SpanWords {
        let place = span as usize & (ring.len() / size_of::<SpanWords>() - 1);
        // SAFETY: the place lies in the block, which is aligned and whose size is a power of two.
        unsafe { ring.start().cast::<SpanWords>().add(place).as_ref() }
    }

    /// Sees to it that the ring has room for one more span.
    #[inline]
    pub fn reserve(&mut self, memory: &Arc<Memory>) -> io::Result<()> {
        if self.spans.len() < self.capacity() { Ok(()) } else { self.make_room(memory) }
    }

    #[cold]
    fn make_room(&mut self, memory: &Arc<Memory>) -> io::Result<()> {
        self.take_back(usize::MAX);
        if self.spans.len() < self.capacity() / 2 {
            return Ok(());
        }
        let new = memory.allocate(self.ring.as_ref().map_or(PAGE, |old| 2 * old.len()))?;
        if let Some(old) = &self.ring {
            for span in self.first..self.first + self.spans.len() as u64 {
                let words = Self::entry(&new, span).iter().zip(Self::entry(old, span));
                words.for_each(|(new, old)| new.store(old.load(Relaxed), Relaxed));
            }
        }
        self.ring_word = self.ring_word.next(new.page(), new.len() / size_of::<SpanWords>());
        self.words.move_ring(self.ring_word.0);
        self.ring = Some(new);
        Ok(())
    }

    /// Ends the open span, without saying so yet. Returns the log that it was in.
    #[inline]
    fn end_span(&mut self) -> Option<u32> {
        let (log, last, ring) = (self.open_log.take()?, self.spans.back()?, self.ring.as_ref()?);
        let range = Span { start: last.start.offset, end: last.chunk.end().offset, ..Span::default() }.encode()[1];
        Self::entry(ring, self.first + self.spans.len() as u64 - 1)[1].store(range, Relaxed);
        self.closed = last.total();
        Some(log)
    }

    pub fn close_span(&mut self) {
        if self.end_span().is_some() {
            self.words.announce(self.first + self.spans.len() as u64, false);
        }
    }

    /// Tells the reader that the next messages are written with its file known up to `place`.
    pub fn note_learnt(&mut self, place: u64) {
        self.close_span();
        self.words.note_learnt(place, self.first + self.spans.len() as u64);
    }

    /// Adds a span for the last record of `chunk`, which is at `start`. With a `log`, the span stays open and grows
    /// with that log. The ring must have room. Returns the log of the span that this ends, if that span was open.
    #[inline]
    pub fn add_span(&mut self, chunk: &Rc<Chunk>, start: Mark, audience: u64, log: Option<u32>) -> Option<u32> {
        let left = self.end_span();
        if self.audience.replace(audience) != Some(audience) {
            self.same_since = self.closed.messages;
        }
        let (page, pages, end) = (chunk.block.page(), (chunk.len() / PAGE) as u32, chunk.end().offset);
        self.write_entry(Span {
            page,
            pages,
            is_single: log.is_none(),
            start: start.offset,
            end,
            before: self.closed.messages,
            same_since: self.same_since,
        });
        let listed = Listed { chunk: chunk.clone(), start, before: self.closed };
        if log.is_none() {
            self.closed = listed.total();
        }
        self.spans.push_back(listed);
        (self.open_log, self.home) = (log, log.or(self.home));
        self.words.announce(self.first + self.spans.len() as u64, log.is_some());
        left
    }

    #[inline]
    fn write_entry(&self, span: Span) {
        let entry = Self::entry(self.ring.as_ref().expect("room is reserved"), self.first + self.spans.len() as u64);
        entry.iter().zip(span.encode()).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Drops the spans that have been read, and the oldest unread spans while more than `limit` bytes wait. The newest
    /// span stays, so that the reader can tell which clients lost messages. Returns how many messages were dropped
    /// unread.
    pub fn take_back(&mut self, limit: usize) -> u64 {
        self.passed = self.words.taken().clamp(self.passed, self.sent());
        let (first, passed, stays) = (self.first, self.passed, usize::from(self.open_log.is_some()));
        while self.spans.len() > stays
            && (self.total_of_first().messages <= self.passed || (self.spans.len() > 1 && self.backlog() > limit))
        {
            self.pop_span();
        }
        if self.first != first || self.is_leased() {
            self.drop_unleased();
        }
        self.passed - passed
    }

    /// For a dormant feed: drops the spans that clients with these bounds would have dropped. Returns false, having
    /// dropped nothing, if the reader could not tell them exactly what they lost.
    pub fn drop_overflow(&mut self, (messages, bytes): (u32, u32)) -> bool {
        // A reader takes a count near 2^32 for nonsense.
        const MOST_LOST: u64 = 1 << 30;
        let (taken, total) = (self.words.taken(), self.total());
        if self.audience.is_none() || self.same_since > taken || total.messages.saturating_sub(taken) > MOST_LOST {
            return false;
        }
        self.passed = taken.clamp(self.passed, total.messages);
        while let Some(before) = self.spans.get(1).map(|second| second.before) {
            let later = total.messages - before.messages;
            if later < messages.into()
                && total.lengths - before.lengths + later * Queued::OVERHEAD as u64 <= bytes.into()
            {
                break;
            }
            self.pop_span();
        }
        true
    }

    /// Drops every span, and returns how many messages were unread. An empty span stays in the ring, to tell the reader
    /// how many messages the feed had.
    pub fn take_back_all(&mut self) -> u64 {
        self.close_span();
        let lost = self.take_back(0);
        let passed = self.passed;
        if !self.spans.is_empty() {
            self.write_entry(Span { before: self.closed.messages, same_since: u64::MAX, ..Span::default() });
            self.pop_span();
            self.words.announce(self.first + 1, false);
            self.drop_unleased();
        }
        lost + self.passed - passed
    }

    fn pop_span(&mut self) {
        let unread = self.total_of_first().messages.saturating_sub(self.passed);
        (self.passed, self.dropped) = (self.passed + unread, self.dropped + unread);
        let chunk = self.spans.pop_front().expect("there is one").chunk;
        self.first += 1;
        if !self.leased.iter().rev().take(8).any(|other| Rc::ptr_eq(other, &chunk)) {
            self.leased.push(chunk);
        }
    }

    fn drop_unleased(&mut self) {
        let mut leases = self.words.take_back(self.first);
        // Each lease keeps one entry, so the list stays short whatever the reader does.
        self.leased.retain(|chunk| {
            let page = chunk.block.page() + 1;
            let is_leased = leases.contains(&page);
            leases.iter_mut().filter(|lease| is_leased && **lease == page).for_each(|lease| *lease = 0);
            is_leased
        });
    }

    /// Gives up a ring that has grown, once it is empty.
    pub fn shrink(&mut self) {
        if self.spans.is_empty() && self.ring.take_if(|ring| ring.len() > PAGE).is_some() {
            self.spans = VecDeque::new();
        }
    }

    /// Notes whether the reader has moved since the last look. Returns whether it has thereby recovered from a stall.
    pub fn look(&mut self, pulse: u64) -> bool {
        let progress = (self.words.taken(), pulse);
        let has_moved = std::mem::replace(&mut self.progress, progress) != progress;
        if has_moved {
            self.silent_since = None;
        }
        has_moved && std::mem::take(&mut self.is_stalled)
    }

    /// A reader that has nothing to take is not silent.
    pub fn end_silence_if_idle(&mut self) {
        if self.passed == self.sent() {
            self.silent_since = None;
        }
    }

    /// For how long the reader has not moved. Call it after a look, while there is something to wait for.
    pub fn silence(&mut self) -> Duration {
        self.silent_since.get_or_insert_with(Instant::now).elapsed()
    }
}
