//! Tests hundreds of Redis patterns at once, for those that overlap too much for the trie.
//!
//! When each place of many patterns accepts much of what a channel has there, a search of the trie follows thousands of
//! branches. Here a pattern is instead one bit of each row of a block. A row stands for one place and the low four bits
//! of a byte, and has the bits of the patterns that may accept such a byte there. A reader intersects its channel's rows.
//!
//! Invariant: one writer at a time, and any number of pinned readers. A reader that meets a slot while it changes can
//! only add or lose that slot's item.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use foldhash::fast::RandomState;

use super::key::ones;
use super::token::{Token, Tokens};
use crate::sync::reclaim::Garbage;

const WORDS: usize = 8;
const SLOTS: usize = 64 * WORDS;
const PLACES: usize = 32;
/// The row for a channel that ends before the place.
const ENDED: usize = 16;
/// A pattern with fewer classes and `?` before its first star stays in the trie.
const LEAST_WILDCARDS: usize = 4;

/// What a block would hold of a pattern.
pub(super) struct Outline {
    /// The first place that is tested: that of the first wildcard, rounded down to a multiple of 8.
    start: usize,
    /// For each place, a bit for each row that it accepts.
    rows: [u32; PLACES],
    /// A channel that the pattern matches.
    pub sample: Vec<u8>,
}

impl Outline {
    pub fn of(pattern: &[u8]) -> Option<Self> {
        let head = || Tokens(pattern).take_while(|token| !matches!(token, Token::Star));
        let mut wildcards = head().enumerate().filter(|(_, token)| !matches!(token, Token::Byte(_)));
        let start = wildcards.next()?.0 / 8 * 8;
        wildcards.nth(LEAST_WILDCARDS - 2)?;

        let mut rows = [!0; PLACES];
        for (place, token) in rows.iter_mut().zip(head().skip(start)) {
            *place = match token {
                Token::Byte(byte) => 1 << (byte % 16),
                Token::Class(class) if !class.negated => {
                    let bytes = class.ranges().flat_map(|(low, high)| (low..=high).take(16));
                    bytes.fold(0, |all, byte| all | 1 << (byte % 16))
                }
                _ => (1 << ENDED) - 1,
            };
        }
        let mut sample = Vec::with_capacity(pattern.len());
        for token in Tokens(pattern) {
            // A channel's bytes tend to be like their neighbours.
            let last = sample.last().copied().unwrap_or(b'0');
            sample.push(match token {
                Token::Star => continue,
                Token::Byte(byte) => byte,
                Token::Class(class) if !class.negated => class.ranges().next().map(|(low, high)| low.midpoint(high))?,
                _ => (0..=u8::MAX).map(|step| last.wrapping_add(step)).find(|&byte| token.accepts(byte))?,
            });
        }
        Some(Self { start, rows, sample })
    }
}

#[repr(align(64))]
struct Row([AtomicU64; WORDS]);

#[repr(C)]
struct Block {
    next: AtomicPtr<Block>,
    start: usize,
    len: AtomicUsize,
    /// By byte and then by place, since channels use few of the bytes and all of the places.
    rows: [[Row; PLACES]; ENDED + 1],
    items: [AtomicPtr<()>; SLOTS],
}

impl Block {
    /// The slots whose patterns may match `channel`.
    #[inline]
    fn passing(&self, channel: &[u8]) -> impl Iterator<Item = usize> {
        let (text, mut left) = (channel.get(self.start..).unwrap_or_default(), [!0; WORDS]);
        for place in 0..PLACES {
            let Row(row) = &self.rows[text.get(place).map_or(ENDED, |byte| usize::from(byte % 16))][place];
            left.iter_mut().zip(row).for_each(|(left, word)| *left &= word.load(Relaxed));
            if place % 4 == 3 && left.iter().fold(0, |any, word| any | word) == 0 {
                break;
            }
        }
        left.into_iter().enumerate().flat_map(|(word, bits)| ones(bits).map(move |bit| 64 * word + bit))
    }

    fn write(&self, slot: usize, accepted: [u32; PLACES], item: *mut ()) {
        let (word, bit) = (slot / 64, slot % 64);
        for (number, rows) in self.rows.iter().enumerate() {
            for (Row(row), accepted) in rows.iter().zip(accepted) {
                row[word]
                    .store(row[word].load(Relaxed) & !(1 << bit) | u64::from(accepted >> number & 1) << bit, Relaxed);
            }
        }
        self.items[slot].store(item, Release);
    }
}

/// A block, and a place in it.
type Slot = (NonNull<Block>, usize);

#[derive(Default)]
pub(super) struct Sieve {
    first: AtomicPtr<Block>,
    /// Where each item lies. Only the writer uses it.
    slots: UnsafeCell<HashMap<NonNull<()>, Slot, RandomState>>,
}

// SAFETY: it owns its blocks, which hold only atomics once they are linked, and it never follows an item's pointer.
unsafe impl Send for Sieve {}
// SAFETY: as above, and only the one writer uses `slots`.
unsafe impl Sync for Sieve {}

impl Sieve {
    /// The blocks stay valid while the caller is pinned or is the writer.
    fn blocks(&self) -> impl Iterator<Item = &Block> {
        // SAFETY: a block is retired only once it is unlinked, and keeps its own link.
        let follow = |link: &AtomicPtr<Block>| unsafe { link.load(SeqCst).as_ref() };
        std::iter::successors(follow(&self.first), move |block| follow(&block.next))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.load(SeqCst).is_null()
    }

    /// Shows `found` every item that may match. The caller is pinned.
    #[inline(never)]
    pub fn find(&self, channel: &[u8], mut found: impl FnMut(NonNull<()>)) {
        for block in self.blocks() {
            block.passing(channel).filter_map(|slot| NonNull::new(block.items[slot].load(SeqCst))).for_each(&mut found);
        }
    }

    /// Returns false, having added nothing, if two patterns of the block pass the item's sample channel already.
    ///
    /// # Safety
    /// The caller is the only writer.
    pub unsafe fn insert(&self, item: NonNull<()>, outline: &Outline) -> bool {
        let has_room = |block: &&Block| block.start == outline.start && block.len.load(Relaxed) < SLOTS;
        let block = self.blocks().find(has_room).unwrap_or_else(|| self.add_block(outline.start));
        if block.passing(&outline.sample).nth(1).is_some() {
            return false;
        }
        let slot = block.items.iter().position(|item| item.load(Relaxed).is_null()).expect("it has room");
        block.write(slot, outline.rows, item.as_ptr());
        block.len.fetch_add(1, Relaxed);
        // SAFETY: the caller is the only writer.
        unsafe { &mut *self.slots.get() }.insert(item, (block.into(), slot));
        true
    }

    fn add_block(&self, start: usize) -> &Block {
        let layout = std::alloc::Layout::new::<Block>();
        // SAFETY: zeros are an empty block, which nobody else sees before it is linked. It is too large for a small stack.
        unsafe {
            let block = std::alloc::alloc_zeroed(layout).cast::<Block>();
            let fresh = block.as_mut().unwrap_or_else(|| std::alloc::handle_alloc_error(layout));
            (fresh.start, fresh.next) = (start, self.first.load(Relaxed).into());
            self.first.store(block, Release);
            &*block
        }
    }

    /// Returns whether the item was here.
    ///
    /// # Safety
    /// The caller is the only writer, and `garbage` waits for the readers' pins.
    pub unsafe fn remove(&self, item: NonNull<()>, garbage: &mut Garbage) -> bool {
        // SAFETY: the caller is the only writer.
        let slots = unsafe { &mut *self.slots.get() };
        let Some((place, slot)) = slots.remove(&item) else { return false };
        // SAFETY: a block lives while it has an item.
        let block = unsafe { place.as_ref() };
        block.write(slot, [0; PLACES], ptr::null_mut());
        if block.len.fetch_sub(1, Relaxed) == 1 {
            let mut links = std::iter::once(&self.first).chain(self.blocks().map(|block| &block.next));
            let link = links.find(|link| link.load(Relaxed) == place.as_ptr()).expect("it is in the list");
            let unlinked = link.swap(block.next.load(Relaxed), Release);
            // SAFETY: it was allocated as a box is, and has just been unlinked.
            unsafe { garbage.retire_box(unlinked, size_of::<Block>()) };
            slots.shrink_to(2 * slots.len());
        }
        true
    }
}

impl Drop for Sieve {
    fn drop(&mut self) {
        let mut next = *self.first.get_mut();
        while !next.is_null() {
            // SAFETY: it was allocated as a box is, and readers borrow the sieve, so none is left.
            next = *unsafe { Box::from_raw(next) }.next.get_mut();
        }
    }
}
