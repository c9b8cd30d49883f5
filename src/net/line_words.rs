//! The words in shared memory by which the members of a group take a publisher's messages, and are woken for them.
//!
//! Invariant: a message belongs to whoever moves its line's head past it, with one compare-and-swap. So it goes to one
//! member at most, and a member that dies or freezes at any instruction holds up nobody. A member copies or leases the
//! message first, and the publisher reuses memory only once the head has passed it. So a copy that is torn is never kept.

#![cfg_attr(not(feature = "ipc"), allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::primitives::atomic::{AtomicU32, AtomicU64, fence};

/// A place in a line: from the top, 25 bits that count its chunks, 15 for a record's offset in words, and 24 for the page of
/// that chunk. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place(pub u64);

impl Place {
    const PAGE_BITS: u32 = 24;
    const COUNT_AT: u32 = Self::PAGE_BITS + 15;
    /// Offsets and pages lie below these.
    pub const MOST_OFFSET: u32 = 8 << 15;
    pub const MOST_PAGES: u32 = 1 << Self::PAGE_BITS;

    /// The start of the chunk that comes after this one's.
    pub fn next_chunk(self, page: u32) -> Self {
        let count = (self.0 >> Self::COUNT_AT) % ((1 << (64 - Self::COUNT_AT)) - 1) + 1;
        Self(count << Self::COUNT_AT | u64::from(page))
    }

    #[inline(always)]
    pub fn page(self) -> u32 {
        self.0 as u32 % Self::MOST_PAGES
    }

    #[inline(always)]
    pub fn offset(self) -> u32 {
        (self.0 >> Self::PAGE_BITS) as u32 % (Self::MOST_OFFSET / 8) * 8
    }

    /// Another place in the same chunk.
    #[inline(always)]
    pub fn at(self, offset: u32) -> Self {
        Self(
            self.0 >> Self::COUNT_AT << Self::COUNT_AT
                | u64::from(offset / 8) << Self::PAGE_BITS
                | u64::from(self.page()),
        )
    }

    fn has_reached(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) as i64 >= 0
    }
}

/// One of a publisher's lines.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct LineWords {
    /// The place of the first message that nobody has taken, or 0 while this is not in use.
    head: AtomicU64,
    /// The place at which the publisher wants to be woken, or 0.
    wake_at: AtomicU64,
    /// How many messages the publisher has dropped. A member takes the count, and leaves 0.
    pub lost: AtomicU64,
    /// When it last overflowed under `disconnect`.
    pub cut_at: AtomicU64,
    /// Its group, its origin, and whether it is second hand. The last word also has the bit `IN_RESERVE`.
    name: [AtomicU64; 3],
    /// Members that have been asked add to it if they are working through what they hold.
    pub pulse: AtomicU64,
}

impl LineWords {
    const IN_RESERVE: u64 = 2;

    pub fn open(&self, name: [u64; 3], head: Place) {
        self.name.iter().zip(name).for_each(|(word, value)| word.store(value, Release));
        [&self.wake_at, &self.lost, &self.cut_at].iter().for_each(|word| word.store(0, Relaxed));
        self.set_head(head);
    }

    /// The publisher calls this only for a line that is empty, or whose head a faulty member has spoilt.
    pub fn set_head(&self, head: Place) {
        self.head.store(head.0, Release);
    }

    #[inline]
    pub fn head(&self) -> Place {
        Place(self.head.load(Acquire))
    }

    /// The line's name. It is to be trusted only if the head is the same before and after this call.
    #[inline]
    pub fn name(&self) -> [u64; 3] {
        let [group, origin, flags] = self.name.each_ref().map(|word| word.load(Acquire));
        [group, origin, flags & !Self::IN_RESERVE]
    }

    /// Whether the line was past its bounds when its publisher last looked. It only chooses among lines, so it may be stale.
    pub fn is_in_reserve(&self) -> bool {
        self.name[2].load(Relaxed) & Self::IN_RESERVE != 0
    }

    pub fn set_in_reserve(&self, is_in_reserve: bool) {
        if self.is_in_reserve() != is_in_reserve {
            self.name[2].fetch_xor(Self::IN_RESERVE, Relaxed);
        }
    }

    /// Whether what has been read since `head` was loaded may be believed.
    #[inline]
    pub fn is_still_at(&self, head: Place) -> bool {
        fence(Acquire);
        self.head() == head
    }

    /// The publisher calls this before it lets go of memory that the head has left.
    pub fn before_reuse(&self) {
        fence(Release);
    }

    /// Takes the messages between two places. Returns false if somebody else has moved the head.
    #[inline]
    pub fn claim(&self, head: Place, end: Place) -> bool {
        self.head.compare_exchange(head.0, end.0, SeqCst, Relaxed).is_ok()
    }

    /// Takes the count of dropped messages. It is capped, so that sums of such counts cannot overflow.
    #[inline]
    pub fn take_lost(&self) -> u64 {
        if self.lost.load(Relaxed) == 0 { 0 } else { self.lost.swap(0, SeqCst).min(1 << 40) }
    }

    /// Whether a member that has claimed up to `end` must wake the publisher.
    #[inline]
    pub fn must_wake(&self, end: Place) -> bool {
        fence(SeqCst);
        let wanted = self.wake_at.load(Relaxed);
        wanted != 0 && end.has_reached(Place(wanted)) && self.take_wish()
    }

    /// Takes the publisher's wish to be woken, wherever the head is. After `true` the caller must wake it.
    pub fn take_wish(&self) -> bool {
        self.wake_at.load(Relaxed) != 0 && self.wake_at.swap(0, SeqCst) != 0
    }

    /// Asks to be woken once the head has reached `wanted`, or an earlier place that was asked for. Returns false if it has.
    pub fn await_head(&self, wanted: Place) -> bool {
        let sooner = |old| Some(if old != 0 && wanted.has_reached(Place(old)) { old } else { wanted.0 });
        let _ = self.wake_at.fetch_update(SeqCst, SeqCst, sooner);
        fence(SeqCst);
        !self.head().has_reached(wanted)
    }
}

/// Whether a member is ready for a group's message. Only that member writes it, so a publisher that is stopped while it
/// wakes the member hides it from no other. Each publisher remembers the last [offer](Self::offer) that it has used.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Readiness(AtomicU32);

impl Readiness {
    /// Each `true` makes a new offer.
    #[inline]
    pub fn set(&self, is_ready: bool) {
        let old = self.0.load(Relaxed);
        self.0.store(if is_ready { old.wrapping_add(2) | 1 } else { old & !1 }, Release);
    }

    /// The offer that stands now, if the member is ready. It is never 0.
    #[inline]
    pub fn offer(&self) -> Option<u32> {
        Some(self.0.load(Acquire)).filter(|word| word & 1 == 1)
    }
}
