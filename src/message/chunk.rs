//! Memory that holds records, and lasts as long as anybody refers to it.
//!
//! Invariant: a chunk has one writer, its [`Tail`], which only appends. It stores the committed mark after each
//! record, so whoever has loaded a mark may read all that lies before it, with no lock.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, fence};

use super::record::{self, Mark, Record};
use super::shortcut::{Offer, Signals};
use super::{Envelope, LARGE, spare};
use crate::sync::Lasting;
use crate::sync::primitives::Races;
use crate::sync::primitives::atomic::AtomicU64;
use crate::{Error, Result};

pub(crate) struct Chunk {
    bytes: NonNull<[u8]>,
    /// A packed [`Mark`].
    committed: AtomicU64,
    owner: Owner,
    /// Whether it has one record, and will never have another.
    is_single: bool,
    /// Whether one of its references belongs to a published [`Draft`](super::Draft), which only keeps the memory.
    pub(super) is_kept_by_draft: AtomicBool,
    races: Races,
}

/// The owner of a chunk's bytes in shared memory. The bytes stay valid until the lender is dropped.
pub(crate) trait Lender: Any + Send + Sync {
    /// Maps those bytes anew, so that writes go to copies of their pages, which nobody else sees.
    fn map_privately(&self) -> Option<(NonNull<u8>, Box<dyn Send + Sync>)> {
        None
    }
}

enum Owner {
    /// The allocation starts this many bytes before the chunk does.
    Heap(u8),
    Lent(Box<(Lasting, Box<dyn Lender>)>),
}

// SAFETY: a chunk has one writer, which only appends, and readers stay before the committed mark.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

/// A chunk that may hold an aligned payload has room to start on a cache line. Asking the allocator for that would
/// cost more, and make it clear fresh pages by hand.
fn layout(len: usize) -> Layout {
    let slack = if len >= record::ALIGNED_FROM { 56 } else { 0 };
    Layout::from_size_align(len + slack, 8).expect("messages are bounded")
}

impl Chunk {
    fn new(len: usize, is_single: bool) -> Option<Arc<Self>> {
        Self::allocate(len, is_single, alloc::alloc)
    }

    /// A chunk for one record, all of whose bytes are initialised.
    pub fn zeroed(len: usize) -> Result<Arc<Self>> {
        Self::allocate(len, true, alloc::alloc_zeroed).ok_or(Error::OutOfMemory)
    }

    fn allocate(len: usize, is_single: bool, allocate: unsafe fn(Layout) -> *mut u8) -> Option<Arc<Self>> {
        // SAFETY: a chunk has room for a header at least, so the layout is not empty.
        let first = NonNull::new(unsafe { allocate(layout(len)) })?;
        spare::note_allocated(len);
        let skipped = if len >= record::ALIGNED_FROM { first.align_offset(64) } else { 0 };
        // SAFETY: the layout has room for what is skipped.
        let bytes = NonNull::slice_from_raw_parts(unsafe { first.add(skipped) }, len);
        Some(Self::over(bytes, Owner::Heap(skipped as u8), is_single))
    }

    fn over(bytes: NonNull<[u8]>, owner: Owner, is_single: bool) -> Arc<Self> {
        let (committed, is_kept_by_draft, races) = (0.into(), false.into(), Races::default());
        Arc::new(Self { bytes, committed, owner, is_single, is_kept_by_draft, races })
    }

    /// A chunk that holds a copy of this message alone.
    pub fn with_only(envelope: &Envelope<'_>) -> Result<Arc<Self>> {
        let chunk = Self::new(record::size(envelope), true).ok_or(Error::OutOfMemory)?;
        // SAFETY: the chunk is new, and as large as the record.
        unsafe { record::write(chunk.bytes, Mark::default(), envelope, 0) };
        Ok(chunk)
    }

    /// Wraps records that lie in shared memory. A forked child finds a copy of them in their place.
    ///
    /// # Safety
    /// `bytes` start on a multiple of 64, are not inherited, and stay readable until `lender` is dropped. That runs no
    /// user code.
    pub unsafe fn lent(bytes: NonNull<[u8]>, is_single: bool, lender: Box<dyn Lender>) -> Arc<Self> {
        // SAFETY: the caller's contract covers `Lasting::new`, and the `Lasting` is dropped before the lender.
        Self::over(bytes, Owner::Lent(Box::new((unsafe { Lasting::new(bytes) }, lender))), is_single)
    }

    /// The record at `at`, unless its lengths lead past `end`.
    ///
    /// # Safety
    /// `at` is on a multiple of 8, and `end` lies in the chunk. All before it has been written.
    #[cfg(feature = "ipc")]
    #[inline(always)]
    pub unsafe fn record_at(&self, at: Mark, end: u32) -> Option<Record<'_>> {
        // SAFETY: the contract is the same, and the result borrows the chunk.
        unsafe { Record::at(self.bytes.cast(), at, end as usize) }
    }

    /// As [`Record::pass_alike`].
    ///
    /// # Safety
    /// `record` was read from this chunk, with this `end`.
    #[cfg(feature = "ipc")]
    #[inline(always)]
    pub unsafe fn pass_alike(
        &self,
        record: &Record<'_>,
        end: u32,
        visit: impl FnMut(&Envelope<'_>, u64) -> bool,
    ) -> Mark {
        // SAFETY: the contract is the same.
        unsafe { record.pass_alike((self.start(), end as usize), usize::MAX, visit) }
    }

    /// Whether anybody but the holder of this reference may read it.
    pub(super) fn has_other_readers(self: &Arc<Self>) -> bool {
        // The draft's reference is left out only if the flag was set both before and after the references were counted.
        let (was_kept, count) = (self.is_kept_by_draft.load(Acquire), Arc::strong_count(self));
        fence(Acquire);
        self.lender().is_some() || count > 1 + usize::from(was_kept && self.is_kept_by_draft.load(Acquire))
    }

    pub fn lender(&self) -> Option<&dyn Lender> {
        match &self.owner {
            Owner::Heap(_) => None,
            Owner::Lent(lent) => Some(&*lent.1),
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.bytes.cast()
    }

    /// The marks around a message that is stored in this chunk.
    pub fn marks_of(&self, envelope: &Envelope<'_>) -> (Mark, Mark) {
        let data_at = envelope.data.as_ptr().addr() - self.start().addr().get();
        let from = data_at.saturating_sub(record::data_offset(envelope)) & !7;
        let to = (from + record::size(envelope)).min(self.len());
        (
            Mark { offset: from as u32, ..Mark::default() },
            Mark { offset: to as u32, messages: 1, bytes: envelope.len() as u32 },
        )
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Owner::Heap(skipped) = self.owner {
            // SAFETY: `allocate` made the allocation there, with this layout.
            unsafe {
                spare::note_freeing(self.bytes);
                alloc::dealloc(self.start().sub(skipped.into()).as_ptr(), layout(self.len()));
            }
        }
    }
}

/// The right to append to a chunk.
pub(crate) struct Tail {
    chunk: Arc<Chunk>,
    end: Mark,
}

impl Tail {
    /// `len` is at most [`Mark::MAX_PACKED`].
    pub fn new(len: usize) -> Self {
        let chunk = Chunk::new(len, false).unwrap_or_else(|| alloc::handle_alloc_error(layout(len)));
        Self { chunk, end: Mark::default() }
    }

    /// Zeroes a chunk that has no records yet. Its memory may still be in the readers' caches, and one large write
    /// takes those cache lines back far faster than many small writes.
    pub fn clear(&mut self) {
        debug_assert_eq!(self.end, Mark::default());
        // SAFETY: this is the only writer, and nobody reads past the committed mark.
        unsafe { self.chunk.start().write_bytes(0, self.capacity()) };
    }

    pub fn capacity(&self) -> usize {
        self.chunk.len()
    }

    pub fn has_room(&self, envelope: &Envelope<'_>) -> bool {
        let names_len = envelope.channel.len() + envelope.extra.len();
        record::layout(self.end.offset as usize, names_len, envelope.data.len()).1 <= self.capacity()
    }

    /// Appends and commits a record. Returns false if there is no room.
    #[inline(always)]
    pub fn push(&mut self, envelope: &Envelope<'_>, position: u64) -> bool {
        // SAFETY: this is the only writer, and nobody reads past the committed mark.
        let Some(end) = (unsafe { record::write(self.chunk.bytes, self.end, envelope, position) }) else {
            return false;
        };
        self.chunk.races.write(self.end.offset);
        self.end = end;
        self.chunk.committed.store(end.pack(), Release);
        true
    }

    /// Offers up to `most` bytes of the chunk's free end to a shortcut.
    pub fn offer(&self, most: usize, audience: u64) -> Offer {
        let len = self.capacity().min(most.saturating_add(self.end.offset as usize));
        let (records, signals) = (NonNull::slice_from_raw_parts(self.chunk.start(), len), Signals::none());
        // The cast changes the type only in the models, which take no shortcut.
        let committed = NonNull::from(&self.chunk.committed).cast();
        Offer { records, end: self.end, committed, committed_bits: u64::MAX, audience, epoch: 0, signals }
    }

    /// Moves the end past the records that a shortcut has committed. Returns their count and their bytes.
    pub fn take_in_borrowed(&mut self) -> (usize, usize) {
        let before = std::mem::replace(&mut self.end, Mark::unpack(self.chunk.committed.load(Acquire)));
        ((self.end.messages - before.messages) as usize, (self.end.bytes - before.bytes) as usize)
    }

    /// An empty run of records, which starts where the next record will be written.
    pub fn next_records(&self) -> Records {
        Records { chunk: self.chunk.clone(), start: self.chunk.bytes.cast(), from: self.end, to: self.end }
    }
}

/// Consecutive records of one chunk.
#[derive(Clone)]
pub(crate) struct Records {
    chunk: Arc<Chunk>,
    /// The chunk's first byte. The chunk itself shares a cache line with the committed mark, which is ever changing.
    start: NonNull<u8>,
    from: Mark,
    to: Mark,
}

// SAFETY: `start` points into the chunk, which is shared between threads.
unsafe impl Send for Records {}
// SAFETY: as above.
unsafe impl Sync for Records {}

impl Records {
    /// # Safety
    /// `from` is a record's place, and all that lies before `to` has been written.
    #[cfg(feature = "ipc")]
    pub unsafe fn between(chunk: Arc<Chunk>, from: Mark, to: Mark) -> Self {
        assert!(to.offset as usize <= chunk.len() && from.offset.is_multiple_of(8), "records lie inside their chunk");
        Self { start: chunk.bytes.cast(), chunk, from, to }
    }

    /// The message alone in a chunk: the one in which it is stored already, or else a copy.
    pub fn only(envelope: &Envelope<'_>) -> Self {
        let copy = || Chunk::with_only(envelope).unwrap_or_else(|_| alloc::handle_alloc_error(layout(envelope.len())));
        let chunk = envelope.stored.cloned().unwrap_or_else(copy);
        let whole = Mark { offset: chunk.len() as u32, messages: 1, bytes: envelope.len() as u32 };
        let (from, to) = envelope.stored.map_or((Mark::default(), whole), |chunk| chunk.marks_of(envelope));
        Self { start: chunk.start(), chunk, from, to }
    }

    #[cfg(any(feature = "ipc", feature = "server"))]
    pub fn chunk(&self) -> &Arc<Chunk> {
        &self.chunk
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        (self.to.messages - self.from.messages) as usize
    }

    /// The marks before the first record, and after the last.
    pub fn marks(&self) -> (Mark, Mark) {
        (self.from, self.to)
    }

    /// The total length of the records' channels and payloads.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        (self.to.bytes - self.from.bytes) as usize
    }

    /// The first record, or `None` if there is none or another process has overwritten its lengths.
    #[inline(always)]
    pub fn front(&self) -> Option<Record<'_>> {
        self.at(self.from)
    }

    /// The records, as far as they can be read.
    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        std::iter::successors(self.front(), |record| self.at(record.next)).take(self.count())
    }

    #[inline(always)]
    fn at(&self, place: Mark) -> Option<Record<'_>> {
        // SAFETY: all before `to` has been written, and this keeps the chunk.
        let mut record = unsafe { Record::at(self.start, place, self.to.offset as usize) }?;
        self.chunk.races.read(place.offset);
        if record.next.messages > self.to.messages || record.next.bytes > self.to.bytes {
            return None;
        }
        if record.envelope.len() > LARGE && self.chunk.is_single {
            record.envelope.stored = Some(&self.chunk);
        }
        Some(record)
    }

    /// Shows `visit` up to `most` records that come after `record`, which is one of these, and have the same lengths.
    /// Returns the mark after them.
    #[inline(always)]
    pub fn pass_alike(&self, record: &Record<'_>, most: usize, mut visit: impl FnMut(&Envelope<'_>)) -> Mark {
        // Another process may have overwritten lengths since the records were counted.
        let (left, len) = ((self.to.messages - record.next.messages) as usize, record.envelope.len());
        let fits = left * len <= (self.to.bytes - record.next.bytes) as usize;
        let left = if fits { left } else { (self.to.bytes - record.next.bytes) as usize / len };
        // The models are to see each read.
        let most = if cfg!(pubsub_model) { 0 } else { most.min(left) };
        // SAFETY: `Self::at` read `record` with this same start and end.
        unsafe {
            record.pass_alike(
                (self.start, self.to.offset as usize),
                most,
                #[inline(always)]
                |envelope, _| {
                    visit(envelope);
                    true
                },
            )
        }
    }

    /// Moves past the front record, whose `next` is given.
    #[inline(always)]
    pub fn advance(&mut self, next: Mark) {
        self.from = next;
    }

    /// Takes the first records: at least one, and no more than `count`. It stops after `bytes` or more.
    pub fn split_first(&mut self, count: usize, bytes: usize) -> Self {
        let from = self.from;
        let mut to = if self.count() <= count && self.bytes() <= bytes { self.to } else { from };
        let last = from.messages + count.min(self.count()) as u32;
        while to.messages < last && ((to.bytes - from.bytes) as usize) < bytes.max(1) {
            let Some(record) = self.at(to) else {
                to = self.to;
                break;
            };
            let bytes_left = bytes.saturating_sub((record.next.bytes - from.bytes) as usize);
            let most = ((last - record.next.messages) as usize).min(bytes_left / record.envelope.len().max(1));
            to = self.pass_alike(&record, most, |_| ());
        }
        self.from = to;
        Self { from, to, ..self.clone() }
    }

    /// Takes in what the chunk's writer has committed since.
    #[inline]
    pub fn follow(&mut self) {
        self.to = Mark::unpack(self.chunk.committed.load(Acquire));
    }

    /// Extends this run by `next`, if `next` follows it directly in the same chunk. Returns whether it did.
    pub fn join(&mut self, next: &Self) -> bool {
        let is_next = Arc::ptr_eq(&self.chunk, &next.chunk) && self.to == next.from;
        if is_next {
            self.to = next.to;
        }
        is_next
    }

    /// The same records on the heap, with no hold on this chunk. `None` if there is no memory for them.
    #[cfg(feature = "ipc")]
    pub fn to_heap(&self) -> Option<Self> {
        // SAFETY: all before `to` has been written, and this keeps the chunk.
        unsafe { Self::copied(self.start, (self.from, self.to), self.chunk.is_single) }
    }

    /// A copy on the heap of the records between two marks. `None` if there is no memory for them.
    ///
    /// # Safety
    /// The marks count from `source`, and are in order. `from` is on a multiple of 8, and all before `to` can be read.
    #[cfg(feature = "ipc")]
    pub unsafe fn copied(source: NonNull<u8>, (from, to): (Mark, Mark), is_single: bool) -> Option<Self> {
        // Payloads keep their alignment if the records keep their place within a cache line.
        let (first, end) = (from.offset & !63, to.offset);
        let chunk = Chunk::new(((end - first) as usize).max(record::HEADER), is_single)?;
        let start = chunk.bytes.cast::<u8>();
        // SAFETY: the source lies before `to`, and the new chunk is as long.
        unsafe { start.copy_from_nonoverlapping(source.add(first as usize), (end - first) as usize) };
        let moved = |mark: Mark| Mark { offset: mark.offset - first, ..mark };
        Some(Self { chunk, start, from: moved(from), to: moved(to) })
    }
}
