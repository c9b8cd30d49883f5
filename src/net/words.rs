//! The words in shared memory by which two members of a bus keep in step.
//!
//! Invariant: nobody waits for another process to finish a step, so a member that dies or freezes at any instruction
//! leaves the words usable. Any bits are valid in them, and what they say is checked before it is used.
//!
//! These exchanges have the same shape: each side stores, fences, and loads what the other stores. So one of the two
//! at least sees the other.
//!
//! | Purpose | One side stores, and then loads | The other side stores, and then loads |
//! |---|---|---|
//! | Taking a chunk back | the first span that is left; the leases | a lease; the first span that is left |
//! | Waking a reader | a message; whether the feed is parked | that the feed is parked; its messages |
//! | Waking a writer | what it waits for; the reader's progress | its progress; what the writer waits for |
//! | Joining | a knock, or an answer; the other's subscriptions | a subscription; the knock, or the answer |

#![cfg_attr(not(feature = "ipc"), allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::primitives::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

/// How many chunks of one feed its reader can hold at once.
pub(crate) const LEASES: usize = if cfg!(pubsub_model) { 1 } else { 32 };

/// Processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T>(T);

/// What every publish of a member looks at. Other members write it, and seldom.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Doorbell {
    news: AtomicU64,
    has_parked: AtomicU64,
    /// Not 0 while the member publishes without fences. A reader that parks then fences it instead.
    is_hasty: AtomicU64,
}

impl Doorbell {
    /// Some member's subscriptions have changed.
    pub const SUBSCRIPTIONS: u64 = 1;
    /// Some member has a client that is newly full.
    pub const HOLDS: u64 = 2;
    /// A member has come, answered or gone.
    pub const MEMBERS: u64 = 4;

    pub fn ring(&self, news: u64) {
        self.news.fetch_or(news, SeqCst);
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.news.load(Acquire) != 0
    }

    pub fn answer(&self) -> u64 {
        self.news.swap(0, SeqCst)
    }

    /// Whether a reader has parked a feed since the last call. Call it after each message.
    #[inline(always)]
    pub fn has_parked(&self, is_hasty: bool) -> bool {
        if is_hasty {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        self.has_parked.load(Relaxed) != 0 && self.has_parked.swap(0, SeqCst) != 0
    }

    /// The words of [`has_rung`](Self::has_rung) and [`has_parked`](Self::has_parked), for a hasty writer to load.
    #[cfg(not(pubsub_model))]
    pub fn words(&self) -> [&AtomicU64; 2] {
        [&self.news, &self.has_parked]
    }

    /// Says that a reader wants to be woken by the next message. It is to look once more afterwards.
    pub fn note_parking(&self, fence_writer: impl FnOnce()) {
        self.has_parked.swap(1, SeqCst);
        fence(SeqCst);
        if self.is_hasty.load(Acquire) != 0 {
            fence_writer();
        }
    }

    pub fn set_hasty(&self, is_hasty: bool) {
        self.is_hasty.store(is_hasty.into(), Release);
        fence(SeqCst);
    }
}

/// What one member says of itself on a connection.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Standing {
    /// How often its subscriptions have changed.
    changes: AtomicU64,
    /// The bits below, which are only ever set.
    said: AtomicU64,
}

impl Standing {
    /// It has sent its answer.
    pub const ANSWERED: u64 = 1;
    /// It was using the bus before it dialled, so the two have missed what each other published.
    pub const LATE: u64 = 2;
    /// It writes no more and takes no more, but may still have leases.
    pub const ENDED: u64 = 4;
    /// It has ended the connection, and stays on the bus.
    pub const GAVE_UP: u64 = 8;

    pub fn say(&self, bits: u64) {
        self.said.fetch_or(bits, Release);
    }

    pub fn has_said(&self, bit: u64) -> bool {
        self.said.load(Acquire) & bit != 0
    }

    /// Says that its file has changed. Look for knocks and answers afterwards, and then ring every doorbell.
    pub fn note_changes<'a>(connections: impl Iterator<Item = &'a Self>) {
        connections.for_each(|own| _ = own.changes.fetch_add(1, Release));
        fence(SeqCst);
    }

    /// Says that it has answered. Its file may have changed since the other read it, so the other is to read it again.
    pub fn answer(&self, other: &Doorbell) {
        self.changes.fetch_add(1, Release);
        self.say(Self::ANSWERED);
        other.ring(Doorbell::MEMBERS);
    }

    /// For the other member, who reads the file if this has changed, or is the first count after its knock or answer.
    pub fn changes(&self) -> u64 {
        fence(SeqCst);
        self.changes.load(Acquire)
    }
}

/// How a member that has something to read is to be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wake {
    /// One of its threads is looking anyway.
    Nobody,
    /// A thread in `receive` sleeps on [`Attention::futex`].
    Receiver,
    /// Its bus thread waits for a byte on the socket.
    Thread,
}

/// Which writers have news for a member, and which of its threads attend to them.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Attention {
    /// A bit for each writer, by its id modulo 64.
    ready: AtomicU64,
    attending: AtomicU32,
    /// It counts the wake-ups of a receiver.
    pub futex: AtomicU32,
}

impl Attention {
    pub const RECEIVER_LOOKS: u32 = 1;
    pub const RECEIVER_SLEEPS: u32 = 2;
    pub const THREAD_LOOKS: u32 = 4;

    /// Says that a feed which was parked has news.
    pub fn call(&self, writers: u64) -> Wake {
        self.set_ready(writers);
        fence(SeqCst);
        match self.attending.load(Acquire) {
            0 => Wake::Thread,
            attending if attending & Self::RECEIVER_SLEEPS == 0 => Wake::Nobody,
            _ => {
                self.futex.fetch_add(1, Release);
                Wake::Receiver
            }
        }
    }

    /// Notes that members may have news, for the thread that reads next.
    pub fn set_ready(&self, writers: u64) {
        self.ready.fetch_or(writers, SeqCst);
    }

    #[inline]
    pub fn take_ready(&self) -> u64 {
        if self.ready.load(Relaxed) == 0 { 0 } else { self.ready.swap(0, SeqCst) }
    }

    /// Clears some bits and sets others, and returns the result. Whoever was the last to look must then take the
    /// ready bits, and park every feed.
    pub fn attend(&self, clear: u32, set: u32) -> u32 {
        let change = |attending| attending & !clear | set;
        let before = self.attending.fetch_update(SeqCst, SeqCst, |attending| Some(change(attending)));
        fence(SeqCst);
        change(before.unwrap_or_else(|before| before))
    }
}

/// One direction of a connection, for one class of client.
#[derive(Default)]
#[repr(C)]
pub(crate) struct FeedWords {
    written: Apart<Written>,
    read: Apart<Read>,
    /// Each is 0, or one more than the page at which a chunk starts that the reader is using.
    leases: Apart<[AtomicU32; LEASES]>,
}

#[derive(Default)]
#[repr(C)]
struct Written {
    /// Twice the number of spans that there have been, less one while the last is open.
    head: AtomicU64,
    /// The spans before this one have been taken back.
    first: AtomicU64,
    /// Where the ring of spans is.
    ring: AtomicU64,
    /// How far the writer had read the reader's file when it last found a subscription there, and the next span then.
    learnt: AtomicU64,
    learnt_at: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct Read {
    /// How many messages the reader has dealt with.
    taken: AtomicU64,
    /// The writer wants to be woken when `taken` reaches this, unless it is 0.
    wanted: AtomicU64,
    /// It is 0 while the feed is parked.
    is_watched: AtomicU64,
    /// While the feed is dormant, the most that its clients keep: messages in the high half, and bytes in the low.
    dormant: AtomicU64,
}

/// The writer's side.
impl FeedWords {
    /// Shows the reader the spans that were written before.
    #[inline]
    pub fn announce(&self, spans: u64, is_open: bool) {
        self.written.0.head.store(2 * spans - u64::from(is_open), Release);
    }

    /// The old ring may be reused after this.
    pub fn move_ring(&self, ring: u64) {
        self.written.0.ring.store(ring, Release);
        fence(SeqCst);
    }

    /// Ends the spans before `first`, and returns the leases. Their chunks may be reused unless they are among these.
    #[inline]
    pub fn take_back(&self, first: u64) -> [u32; LEASES] {
        self.written.0.first.store(first, Release);
        fence(SeqCst);
        std::array::from_fn(|slot| self.leases.0[slot].load(Acquire))
    }

    pub fn has_leases(&self) -> bool {
        self.leases.0.iter().any(|lease| lease.load(Acquire) != 0)
    }

    #[inline]
    pub fn taken(&self) -> u64 {
        self.read.0.taken.load(Acquire)
    }

    /// Whether the reader must be woken. Call it after [`Doorbell::has_parked`].
    #[inline]
    pub fn unpark(&self) -> bool {
        self.read.0.is_watched.load(Relaxed) == 0 && self.read.0.is_watched.swap(1, SeqCst) == 0
    }

    /// Says that the spans from `span` on are written with the reader's file known up to `place`.
    pub fn note_learnt(&self, place: u64, span: u64) {
        self.written.0.learnt_at.store(span, Relaxed);
        self.written.0.learnt.store(place, Release);
    }

    /// The most messages and bytes that the clients of a dormant feed keep.
    #[inline]
    pub fn dormant_bounds(&self) -> Option<(u32, u32)> {
        Some(self.read.0.dormant.load(Relaxed)).filter(|&word| word != 0).map(|word| ((word >> 32) as u32, word as u32))
    }

    /// Clears the word that makes the feed dormant, and returns whether it was set. Either side may call it.
    pub fn rouse(&self) -> bool {
        self.dormant_bounds().is_some() && self.read.0.dormant.swap(0, SeqCst) != 0
    }

    /// Asks to be woken when the reader has taken so many, and returns whether it has already.
    pub fn wait_for(&self, taken: u64) -> bool {
        let sooner = |wanted| Some(if wanted == 0 { taken } else { taken.min(wanted) });
        let _ = self.read.0.wanted.fetch_update(SeqCst, SeqCst, sooner);
        fence(SeqCst);
        self.taken() >= taken
    }
}

/// The reader's side.
impl FeedWords {
    /// How many spans have begun.
    #[inline]
    pub fn spans(&self) -> u64 {
        self.written.0.head.load(Acquire).div_ceil(2)
    }

    /// Whether a span has begun, and whether it has ended.
    #[inline]
    pub fn progress_of(&self, span: u64) -> (bool, bool) {
        let head = self.written.0.head.load(Acquire);
        (head.div_ceil(2) > span, head / 2 > span)
    }

    #[inline]
    pub fn first(&self) -> u64 {
        self.written.0.first.load(Acquire)
    }

    /// Runs `read` on the ring, and returns its result unless the span or the ring may have been reused meanwhile.
    #[inline]
    pub fn read_span<T>(&self, span: u64, read: impl FnOnce(u64) -> T) -> Option<T> {
        let ring = self.written.0.ring.load(Acquire);
        let result = read(ring);
        fence(Acquire);
        (self.written.0.ring.load(Acquire) == ring && self.first() <= span).then_some(result)
    }

    /// Keeps a span's chunk from being reused. Returns false, with the slot free, if it has been taken back already.
    #[inline]
    pub fn lease(&self, slot: usize, page: u32, span: u64) -> bool {
        self.leases.0[slot].store(page.wrapping_add(1), Release);
        fence(SeqCst);
        let is_held = self.first() <= span;
        if !is_held {
            self.release(slot);
        }
        is_held
    }

    #[inline]
    pub fn release(&self, slot: usize) {
        self.leases.0[slot].store(0, Release);
    }

    /// Returns whether the writer must be woken.
    #[inline]
    pub fn set_taken(&self, taken: u64) -> bool {
        self.read.0.taken.store(taken, Release);
        fence(SeqCst);
        (1..=taken).contains(&self.read.0.wanted.load(Relaxed)) && self.read.0.wanted.swap(0, SeqCst) != 0
    }

    /// Whether a span that has begun was written with the entry at `place` of the reader's file known.
    pub fn had_learnt(&self, place: u64, span: u64) -> bool {
        self.written.0.learnt.load(Acquire) > place && self.written.0.learnt_at.load(Relaxed) <= span
    }

    /// Says that the reader will not look until it is roused. `messages` is not 0.
    pub fn make_dormant(&self, messages: u32, bytes: u32) {
        self.read.0.dormant.store(u64::from(messages) << 32 | u64::from(bytes), Relaxed);
    }

    /// Asks to be woken by the next message. Look at the feed once more afterwards.
    pub fn park(&self, writer: &Doorbell, fence_writer: impl FnOnce()) {
        if self.read.0.is_watched.load(Acquire) != 0 {
            self.read.0.is_watched.swap(0, SeqCst);
            writer.note_parking(fence_writer);
        }
    }
}
