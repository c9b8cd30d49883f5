//! A reader's walk through a trie, which collects the items whose pieces a channel contains.
//!
//! Invariant: the reader is pinned throughout and writes only to its own scratch. It enters a node
//! at most once, with the widest stretch of channel that the keys leading there can leave.

use std::ptr::NonNull;

use foldhash::quality::RandomState;

use super::node::{Child, Edge, Node};
use super::piece::{Key, PIECE_LEN, Place, ones};

/// A node to enter, and the stretch of channel that is left for its pieces.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Visit {
    node: NonNull<()>,
    start: usize,
    end: usize,
    /// The piece that led here may occur again, so what continues it need not lie at `start`.
    repeated: bool,
}

/// The working memory of a walk. Its pointers mean nothing once the reader's pin has dropped.
#[derive(Default)]
pub(super) struct Trail {
    visits: Vec<Visit>,
    candidates: Vec<NonNull<()>>,
}

impl Trail {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.visits.clear();
        self.candidates.clear();
    }

    pub(super) fn reserve(&mut self, len: usize) {
        self.visits.reserve(len);
        self.candidates.reserve(len);
    }

    /// The items that the walks since `clear` have reached, once each.
    #[inline]
    pub(super) fn candidates(&mut self) -> &[NonNull<()>] {
        if self.candidates.len() > 1 {
            self.candidates.sort_unstable();
            self.candidates.dedup();
        }
        &self.candidates
    }

    #[inline]
    fn reach(&mut self, child: Option<Child<'_>>, start: usize, end: usize) {
        match child {
            Some(Child::Leaf(item)) => self.candidates.push(item),
            Some(Child::Node(node)) => self.visits.push(Visit { node: node.into_raw(), start, end, repeated: false }),
            None => {}
        }
    }

    /// Keeps only the leftmost visit to each node among those from `from` on.
    #[cold]
    fn merge_visits(&mut self, from: usize) {
        self.visits[from..].sort_unstable();
        let mut kept = from;
        for at in from..self.visits.len() {
            if kept == from || self.visits[kept - 1].node != self.visits[at].node {
                self.visits[kept] = self.visits[at];
                kept += 1;
            } else {
                self.visits[kept - 1].repeated = true;
            }
        }
        self.visits.truncate(kept);
    }

    fn len(&self) -> usize {
        self.visits.len() + self.candidates.len()
    }
}

/// One channel, to be looked up in one trie.
pub(super) struct Search<'a> {
    pub(super) hasher: &'a RandomState,
    pub(super) channel: &'a [u8],
    /// How many bytes of the channel two neighbouring pieces may share.
    pub(super) overlap: usize,
}

impl Search<'_> {
    /// Adds to the trail every item under `root` that may match.
    ///
    /// # Safety
    /// The caller is pinned, and has cleared the trail under that pin.
    pub(super) unsafe fn run(&self, root: &Edge, trail: &mut Trail) {
        trail.reach(root.child(), 0, self.channel.len());
        while let Some(Visit { node, start, end, repeated }) = trail.visits.pop() {
            // SAFETY: the node was reached under the caller's pin.
            let node = unsafe { Node::from_raw(node) };
            let shapes = node.shapes();
            if shapes.has_identity() {
                node.entries().for_each(|(_, child)| trail.reach(Some(child), start, end));
                continue;
            }
            if shapes.has_end() {
                trail.reach(node.get(Key::END).and_then(Edge::child), start, end);
            }
            let (_, fars) = node.filters();
            if repeated && shapes.has(Place::Front) {
                self.scan(node, Place::Front, start, end, trail);
            } else {
                for len in shapes.lengths(Place::Front, end.saturating_sub(start)) {
                    if fars.admits(self.channel[start + len - 1]) {
                        trail.reach(self.follow(node, Place::Front, start, len), start + len, end);
                    }
                }
            }
            for len in shapes.lengths(Place::Back, end) {
                if fars.admits(self.channel[end - len]) {
                    trail.reach(self.follow(node, Place::Back, end - len, len), start, end - len);
                }
            }
            if shapes.has(Place::Anywhere) {
                self.scan(node, Place::Anywhere, start, end, trail);
            }
        }
    }

    /// Follows the floating pieces of one place, wherever their first and last bytes allow.
    fn scan(&self, node: Node<'_>, place: Place, start: usize, end: usize, trail: &mut Trail) {
        // The starts that a block of 64 bytes answers for.
        const STRIDE: usize = 64 - PIECE_LEN;
        let (firsts, fars) = node.filters();
        let earlier = trail.visits.len();
        let too_many = trail.len() + 2 * node.len() + 64;
        let limit = (end + self.overlap).min(self.channel.len());
        let mut from = start.saturating_sub(self.overlap);
        while from < limit {
            let block = &self.channel[from..limit.min(from + 64)];
            let (mut starts, mut ends) = (0u64, 0u64);
            for &byte in block.iter().rev() {
                starts = starts << 1 | u64::from(firsts.admits(byte));
                ends = ends << 1 | u64::from(fars.admits(byte));
            }
            starts &= (1 << STRIDE) - 1;
            for len in node.shapes().lengths(place, PIECE_LEN) {
                for at in ones(starts & ends >> (len - 1)) {
                    trail.reach(self.follow(node, place, from + at, len), from + at + len, end);
                }
            }
            from += STRIDE;
            // The channel keeps reaching the same children: taking them all is cheaper than reading on.
            if trail.len() > too_many {
                let open = |key: Key| key.is_floating() && key.shape().has(place);
                for (_, child) in node.entries().filter(|&(key, _)| open(key)) {
                    trail.reach(Some(child), from, end);
                }
                trail.visits[earlier..].iter_mut().for_each(|visit| visit.repeated = true);
                break;
            }
        }
        if trail.visits.len() > earlier + 1 {
            trail.merge_visits(earlier);
        }
    }

    /// The child under the piece that the channel has at `at`.
    #[inline(always)]
    fn follow<'n>(&self, node: Node<'n>, place: Place, at: usize, len: usize) -> Option<Child<'n>> {
        let bytes = word_at(self.channel, at) & u64::MAX >> (64 - 8 * len);
        node.get(Key::piece(self.hasher, place, bytes, len))?.child()
    }
}

/// The bytes from `at` on, in little-endian order, as many as exist and fit. `at` is in bounds.
#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> u64 {
    let Some(last) = bytes.len().checked_sub(PIECE_LEN) else {
        return bytes[at..].iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    };
    let from = at.min(last);
    bytes[from..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word) >> (8 * (at - from)))
}
