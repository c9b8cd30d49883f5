//! The publisher's side of a line: a chain of chunks in its memory.
//!
//! Invariant: a chunk is kept until the head has left it, and one that has been linked has a record. A large message's
//! block is kept until the head has passed its record, and then for as long as anybody has a lease on it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::bounds::LEAST_ALLOWANCE;
use super::traces::OwnTraces;
use super::{GroupWords, LINES};
use crate::Queued;
use crate::broker::group::{LineName, Queue, now};
use crate::message::Envelope;
use crate::message::record::{self, Mark, Record};
use crate::message::shortcut::{Offer, Signals};
use crate::net::bus::memory::{Block, Memory};
use crate::net::bus::protocol::{CHUNK_HEADER, MAX_SHARED_CHUNK, PAGE};
use crate::net::bus::state::State;
use crate::net::bus::view::Shared;
use crate::net::line_words::{LineWords, Place};
use crate::routes::is_own;

/// Chunks grow to this size, unless their records are large.
const CHUNK: usize = 64 << 10;
/// This bit of a record's stamp says that its payload is a [`Reference`].
pub(super) const IS_REFERENCE: u64 = 1 << 63;

const _: () = assert!(MAX_SHARED_CHUNK - CHUNK_HEADER < Place::MOST_OFFSET as usize);

/// Where a large message lies: the page of its chunk, how many pages that has, and where its record starts and ends.
pub(super) type Reference = [[u8; 4]; 4];

pub(super) fn decode_name([group, origin, is_second_hand]: [u64; 3]) -> LineName {
    LineName { group, origin, is_second_hand: is_second_hand != 0 }
}

fn between(from: Mark, to: Mark) -> Queued {
    let messages = (to.messages - from.messages) as usize;
    Queued { messages, bytes: (to.bytes - from.bytes) as usize + messages * Queued::OVERHEAD }
}

/// What a publisher's lines have in common.
pub(super) struct Slots {
    words: Shared<GroupWords>,
    pub memory: Arc<Memory>,
    /// The places in the control memory that have been used and are free, each with the last chunk that it had.
    free: RefCell<Vec<(usize, Place)>>,
    used: Cell<usize>,
    /// The blocks of large messages that have been taken.
    pub taken: RefCell<Vec<Arc<Block>>>,
    traces: RefCell<OwnTraces>,
    /// Once this is set, lines stay in the control memory, for members to read after the publisher has gone.
    pub is_closed: Cell<bool>,
}

impl Slots {
    pub fn new(words: Shared<GroupWords>, memory: Arc<Memory>) -> Rc<Self> {
        let (free, used, taken, traces, is_closed) = Default::default();
        Rc::new(Self { words, memory, free, used, taken, traces, is_closed })
    }

    /// Allocates an empty chunk. Its memory may still be in members' caches, and one large write takes it back fastest.
    fn allocate(&self, len: usize) -> io::Result<Block> {
        let block = self.memory.allocate(len)?;
        // SAFETY: the block is the caller's own, and is longer than a header.
        unsafe { block.start().write_bytes(0, if len <= CHUNK { len } else { CHUNK_HEADER }) };
        if block.page() < Place::MOST_PAGES { Ok(block) } else { Err(io::ErrorKind::OutOfMemory.into()) }
    }
}

struct Chunk {
    block: Block,
    start: Place,
    end: Mark,
}

impl Chunk {
    /// The packed mark after its last record, and the start of the next chunk, or 0.
    #[inline(always)]
    fn header(&self) -> &[AtomicU64; 2] {
        // SAFETY: the block starts on a page, and is longer than its header.
        unsafe { self.block.start().cast().as_ref() }
    }

    #[inline(always)]
    fn records(&self) -> NonNull<[u8]> {
        // SAFETY: as above.
        NonNull::slice_from_raw_parts(unsafe { self.block.start().add(CHUNK_HEADER) }, self.block.len() - CHUNK_HEADER)
    }

    /// Appends and commits a record. Returns false if there is no room.
    #[inline(always)]
    fn push(&mut self, envelope: &Envelope<'_>, stamp: u64) -> bool {
        // SAFETY: the block is this chunk's own, and nobody believes what lies past the committed mark.
        let Some(end) = (unsafe { record::write(self.records(), self.end, envelope, stamp) }) else { return false };
        self.end = end;
        self.header()[0].store(end.pack(), Release);
        true
    }

    fn record_at(&self, at: Mark) -> Option<Record<'_>> {
        // SAFETY: all before `end` has been written, by this process alone, and the result borrows the block.
        unsafe { Record::at(self.records().cast(), at, self.end.offset as usize) }
    }
}

pub(super) struct SharedQueue {
    slots: Rc<Slots>,
    slot: usize,
    /// The chunk that is being written. `older` has the chunks before it.
    last: Chunk,
    older: VecDeque<Chunk>,
    /// The next chunk's memory, once a message is known to need it.
    spare: Option<Block>,
    /// Where the head was in the oldest chunk at the last look.
    at: Mark,
    queued: Queued,
    passed: u64,
    /// The large messages that wait: how many messages came before each, its block, and its bytes beyond its record's.
    large: VecDeque<(u64, Arc<Block>, usize)>,
    /// Its group, if that has a trace.
    pub traced: Option<u64>,
    /// How many bytes it may have without [asking](super::bounds).
    pub allowance: usize,
    /// How many messages had been added at the last care.
    pub seen_by_care: u64,
    /// How many messages had left it at the last recall, if any waited then.
    pub seen_by_recall: Option<u64>,
}

impl SharedQueue {
    /// Opens a line whose first message is to be on `channel`.
    pub fn open(state: &State, slots: &Rc<Slots>, name: LineName, channel: &[u8]) -> io::Result<Self> {
        let block = slots.allocate(PAGE)?;
        let unused = || (slots.used.get() < LINES).then(|| (slots.used.replace(slots.used.get() + 1), Place(0)));
        let (slot, before) = slots.free.borrow_mut().pop().or_else(unused).ok_or(io::ErrorKind::OutOfMemory)?;
        let last = Chunk { start: before.next_chunk(block.page()), block, end: Mark::default() };
        slots.words.lines[slot].open([name.group, name.origin, name.is_second_hand.into()], last.start);
        slots.words.used.store(slots.used.get() as u64, Relaxed);
        slots.words.opened.fetch_add(1, SeqCst);
        // Requests need no trace, since each tells of its own failure.
        let traced = (!is_own(channel)).then_some(name.group);
        traced.inspect(|&group| slots.traces.borrow_mut().add_line(state, group));
        let (older, spare, at, queued, passed, large, seen_by_care, seen_by_recall) = Default::default();
        Ok(Self {
            slots: slots.clone(),
            slot,
            last,
            older,
            spare,
            at,
            queued,
            passed,
            large,
            traced,
            allowance: LEAST_ALLOWANCE,
            seen_by_care,
            seen_by_recall,
        })
    }

    fn words(&self) -> &LineWords {
        &self.slots.words.lines[self.slot]
    }

    fn first(&self) -> &Chunk {
        self.older.front().unwrap_or(&self.last)
    }

    /// How many messages it has been given.
    pub fn added(&self) -> u64 {
        self.passed + self.queued.messages as u64
    }

    /// Whether it keeps more memory than one page.
    pub fn is_large(&self) -> bool {
        self.last.block.len() > PAGE || !self.older.is_empty() || !self.large.is_empty() || self.spare.is_some()
    }

    /// Sees to it that a record fits. Returns whether that took more memory.
    #[inline(always)]
    pub fn reserve(&mut self, envelope: &Envelope<'_>) -> io::Result<bool> {
        let names_len = envelope.channel.len() + envelope.extra.len();
        let end = record::layout(self.last.end.offset as usize, names_len, envelope.data.len()).1;
        if end <= self.last.records().len() {
            Ok(false)
        } else {
            self.reserve_chunk(record::size(envelope)).map(|()| true)
        }
    }

    #[inline(never)]
    fn reserve_chunk(&mut self, record_len: usize) -> io::Result<()> {
        self.pass_chunks(self.words().head());
        let largest = if record_len > CHUNK / 32 { MAX_SHARED_CHUNK } else { CHUNK };
        let len = largest.min(2 * self.last.block.len()).max((CHUNK_HEADER + record_len).next_power_of_two());
        if self.spare.as_ref().is_none_or(|spare| spare.len() < len) {
            self.spare = Some(self.slots.allocate(len)?);
        }
        Ok(())
    }

    /// Adds a message, unless that needs a new chunk.
    #[inline(always)]
    pub fn try_push(&mut self, envelope: &Envelope<'_>, stamp: u64) -> bool {
        let is_pushed = self.last.push(envelope, stamp);
        if is_pushed {
            self.queued = self.queued.plus(Queued::one(envelope, None));
        }
        is_pushed
    }

    /// Adds a message for which room has been reserved.
    pub fn push(&mut self, envelope: &Envelope<'_>, stamp: u64) {
        if !self.try_push(envelope, stamp) {
            self.push_in_new_chunk(envelope, stamp);
        }
    }

    /// Offers a shortcut up to `most` bytes of the last chunk's free end. The offer's audience is a number that no feed
    /// has, and `epoch` must differ from that of every other loan.
    pub fn offer(&self, most: usize, epoch: u64, signals: Signals) -> Offer {
        let (records, end, committed) = (self.last.records(), self.last.end, NonNull::from(&self.last.header()[0]));
        let records =
            NonNull::slice_from_raw_parts(records.cast(), records.len().min(most.saturating_add(end.offset as usize)));
        Offer { records, end, committed, committed_bits: u64::MAX, audience: u64::MAX, epoch, signals }
    }

    /// Moves the end past the records that a shortcut has committed. Returns whether there were any.
    pub fn move_end(&mut self, end: Mark) -> bool {
        let before = std::mem::replace(&mut self.last.end, end);
        self.queued = self.queued.plus(between(before, end));
        end != before
    }

    #[inline(never)]
    fn push_in_new_chunk(&mut self, envelope: &Envelope<'_>, stamp: u64) {
        let block = self.spare.take().expect("room has been reserved");
        let mut new = Chunk { start: self.last.start.next_chunk(block.page()), block, end: Mark::default() };
        assert!(new.push(envelope, stamp), "room has been reserved");
        self.queued = self.queued.plus(Queued::one(envelope, None));
        self.last.header()[1].store(new.start.0, Release);
        self.older.push_back(std::mem::replace(&mut self.last, new));
    }

    /// Adds a large message, whose payload has `len` bytes. The payload of `reference` says where in `block` the
    /// message lies.
    pub fn push_large(&mut self, reference: &Envelope<'_>, (block, len): (&Arc<Block>, usize), stamp: u64) {
        let more = len.saturating_sub(reference.data.len());
        self.large.push_back((self.added(), block.clone(), more));
        self.push(reference, stamp | IS_REFERENCE);
        self.queued.bytes += more;
    }

    /// Notes that the head has come to `to`, in the oldest chunk.
    fn pass(&mut self, to: Mark) {
        let taken = between(std::mem::replace(&mut self.at, to), to);
        (self.queued, self.passed) = (self.queued.minus(taken), self.passed + taken.messages as u64);
        while self.large.front().is_some_and(|(before, ..)| *before < self.passed) {
            let (_, block, more) = self.large.pop_front().expect("it was just seen");
            self.queued.bytes -= more;
            self.slots.taken.borrow_mut().push(block);
        }
    }

    /// Lets go of the chunks before that of `head`.
    fn pass_chunks(&mut self, head: Place) {
        while let Some(end) = self.older.front().filter(|first| first.start != head.at(0)).map(|first| first.end) {
            self.pass(end);
            self.words().before_reuse();
            self.older.pop_front();
            self.at = Mark::default();
        }
    }

    /// The first record, and its chunk. That is the second chunk if the head is at the end of the first.
    fn first_record(&self) -> Option<(Record<'_>, &Chunk)> {
        let (first, second) = (self.first(), self.older.get(1).unwrap_or(&self.last));
        let in_second = || Some((second.record_at(Mark::default()).filter(|_| !self.older.is_empty())?, second));
        first.record_at(self.at).map(|record| (record, first)).or_else(in_second)
    }

    /// Asks members to wake the publisher once they have taken everything. Returns false if they have.
    pub fn await_end(&self) -> bool {
        self.words().await_head(self.last.start.at(self.last.end.offset))
    }
}

impl Queue for SharedQueue {
    #[inline(always)]
    fn at_most(&self) -> Queued {
        self.queued
    }

    fn look(&mut self) -> Queued {
        let head = self.words().head();
        self.pass_chunks(head);
        let (first, mut to) = (self.first(), self.at);
        while let Some(record) = first.record_at(to).filter(|_| to.offset < head.offset() || first.start != head.at(0))
        {
            to = record.next;
        }
        if first.start.at(to.offset) != head {
            // A member has broken the protocol. What it has skipped counts as taken.
            self.words().set_head(first.start.at(to.offset));
        }
        self.pass(to);
        self.queued
    }

    fn passed(&self) -> u64 {
        self.passed
    }

    fn front(&self) -> Option<(u64, &[u8])> {
        self.first_record().map(|(record, _)| (record.position & !IS_REFERENCE, record.envelope.channel))
    }

    fn front_payload(&self) -> Option<&[u8]> {
        let (record, _) = self.first_record()?;
        if record.position & IS_REFERENCE == 0 {
            return Some(record.envelope.data);
        }
        let [_, _, start, end] = Reference::try_from(record.envelope.data.as_chunks().0).ok()?.map(u32::from_ne_bytes);
        let (block, at) = (&self.large.front()?.1, Mark { offset: start, ..Mark::default() });
        // SAFETY: this process wrote the reference, for the first large message that waits, and `self` keeps its block.
        unsafe { Record::at(block.start().add(CHUNK_HEADER), at, end as usize) }.map(|large| large.envelope.data)
    }

    fn drop_front(&mut self) -> bool {
        let end = self.first_record().map(|(record, chunk)| chunk.start.at(record.next.offset));
        let is_dropped = end.is_some_and(|end| self.words().claim(self.first().start.at(self.at.offset), end));
        self.look();
        is_dropped
    }

    fn note_lost(&mut self, count: u64) {
        self.words().lost.fetch_add(count, SeqCst);
    }

    fn has_lost(&self) -> bool {
        self.words().lost.load(Relaxed) != 0
    }

    fn cut_off(&mut self) {
        self.words().cut_at.store(now(), SeqCst);
    }

    fn pulse(&self) -> u64 {
        self.words().pulse.load(Relaxed)
    }

    fn set_in_reserve(&mut self, is_in_reserve: bool) {
        self.words().set_in_reserve(is_in_reserve);
    }

    /// Being woken costs microseconds, so a long line is left to become half empty.
    fn await_room(&mut self) -> bool {
        let next = || self.first_record().map(|(record, chunk)| chunk.start.at(record.next.offset));
        let middle = self.older.get(self.older.len() / 2).filter(|_| self.older.len() > 3).map(|chunk| chunk.start);
        middle.or_else(next).is_some_and(|wanted| self.words().await_head(wanted))
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        if !self.slots.is_closed.get() {
            self.traced.inspect(|&group| self.slots.traces.borrow_mut().remove_line(group));
            self.words().set_head(Place(0));
            self.words().before_reuse();
            self.slots.free.borrow_mut().push((self.slot, self.last.start));
        }
    }
}
