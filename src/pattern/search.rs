//! A reader's walk through a trie, which collects the items whose keys a channel satisfies.
//!
//! Edges that depend on exactly where the front cursor is are followed from each place where it can
//! be. All others are followed once, from the leftmost. So only scanning for what may lie anywhere
//! repeats work, and that has an allowance.
//!
//! Invariant: the reader is pinned throughout and writes only to its own scratch. A key that it reads
//! while the writer reuses an entry may not belong to the child, which can only add or lose a new item.
//! Whatever keys it follows, both cursors stay within the channel.

use std::cell::OnceCell;
use std::ptr::NonNull;

use foldhash::fast::RandomState;

use super::key::{Key, PIECE_LEN, Place, Shapes, ones};
use super::node::{Child, Edge, Node};
use super::probe::Probe;
use super::symbol::{Symbols, Unit};

/// How long the trail grows before repeats are first taken out of it.
const UNTIDY: usize = 1024;

/// A node, and the cursors that it is reached with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Visit {
    node: NonNull<()>,
    start: usize,
    end: usize,
}

/// The working memory of a walk. Its pointers mean nothing once the reader's pin has dropped.
#[derive(Default)]
pub(super) struct Trail {
    /// Nodes whose exact edges are still to follow.
    ahead: Vec<Visit>,
    /// Nodes whose other edges are.
    visits: Vec<Visit>,
    candidates: Vec<NonNull<()>>,
    /// How many nodes, probes and bytes the walks since `clear` have looked at.
    pub(super) steps: usize,
}

impl Trail {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.ahead.clear();
        self.visits.clear();
        self.candidates.clear();
        self.steps = 0;
    }

    pub(super) fn reserve(&mut self, len: usize) {
        self.ahead.reserve(len);
        self.visits.reserve(len);
        self.candidates.reserve(len);
    }

    pub(super) fn add_candidate(&mut self, item: NonNull<()>) {
        self.candidates.push(item);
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

    #[inline(always)]
    fn reach(&mut self, child: Option<Child<'_>>, start: usize, end: usize) {
        match child {
            Some(Child::Leaf(item)) => self.candidates.push(item),
            Some(Child::Node(node)) => self.ahead.push(Visit { node: node.into_raw(), start, end }),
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
    hasher: &'a RandomState,
    channel: &'a [u8],
    is_path: bool,
    /// After so many steps nothing more is scanned for, and all that it could lead to is a candidate.
    allowance: usize,
    /// The channel's unit and width, which most searches never need.
    measures: OnceCell<(Unit, usize)>,
}

/// The state of the scan at one node.
struct Scan {
    /// Where its own visits begin.
    earlier: usize,
    tidy_at: usize,
}

impl<'a> Search<'a> {
    #[inline]
    pub(super) fn new(hasher: &'a RandomState, channel: &'a [u8], is_path: bool, allowance: usize) -> Self {
        Search { hasher, channel, is_path, allowance, measures: OnceCell::new() }
    }

    /// Adds to the trail every item under `root` that may match.
    ///
    /// # Safety
    /// The caller is pinned, and has cleared the trail under that pin.
    pub(super) unsafe fn run(&self, root: &Edge, trail: &mut Trail) {
        trail.reach(root.child(), 0, self.channel.len());
        loop {
            // Nothing here was reached from more than one place, so no edge need wait.
            while let Some(visit @ Visit { node, start, end }) = trail.ahead.pop() {
                // SAFETY: the trail holds only nodes that were reached under the caller's pin.
                let node = unsafe { Node::from_raw(node) };
                let shapes = self.follow_exact_edges(node, start, end, trail);
                if shapes.meets(Shapes::FLOATING) {
                    trail.visits.push(visit);
                } else if shapes.exceeds(Shapes::EXACT) {
                    self.follow_other_edges(node, start, end, trail);
                }
            }
            let Some(Visit { node, start, end }) = trail.visits.pop() else { return };
            // SAFETY: as above.
            let node = unsafe { Node::from_raw(node) };
            if node.shapes().meets(Shapes::FLOATING) {
                // SAFETY: the caller is pinned, and nothing is ahead.
                unsafe { self.scan(node, start, end, trail) };
            }
            if node.shapes().exceeds(Shapes::EXACT.or(Shapes::FLOATING)) {
                self.follow_other_edges(node, start, end, trail);
            }
        }
    }

    /// Returns the node's shapes.
    #[inline(always)]
    fn follow_exact_edges(&self, node: Node<'_>, start: usize, end: usize, trail: &mut Trail) -> Shapes {
        let shapes = node.shapes();
        trail.steps += 1;
        if shapes.meets(Shapes::pieces(Place::Front)) {
            let (_, fars) = node.filters();
            for len in shapes.lengths(Place::Front, self.limit(end).saturating_sub(start)) {
                if fars.admits(self.channel[start + len - 1]) {
                    trail.reach(self.piece(node, Place::Front, start, len), start + len, end);
                }
            }
        }
        if shapes.meets(Shapes::SWITCH) {
            trail.reach(child(node, Key::SWITCH), start, end);
        }
        if shapes.meets(Shapes::probes(Place::Front)) {
            self.try_probes(node, Place::Front, start, end, trail);
        }
        shapes
    }

    /// Follows those that are neither exact nor floating.
    #[inline(always)]
    fn follow_other_edges(&self, node: Node<'_>, start: usize, end: usize, trail: &mut Trail) {
        let (shapes, (_, fars)) = (node.shapes(), node.filters());
        for len in shapes.lengths(Place::Back, end) {
            if fars.admits(self.channel[end - len]) {
                trail.reach(self.piece(node, Place::Back, end - len, len), start, end - len);
            }
        }
        if shapes.exceeds(Shapes::EXACT.or(Shapes::FLOATING).or(Shapes::pieces(Place::Back))) {
            self.follow_rare_edges(node, start, end, trail);
        }
    }

    #[inline(never)]
    fn follow_rare_edges(&self, node: Node<'_>, start: usize, end: usize, trail: &mut Trail) {
        let shapes = node.shapes();
        if shapes.meets(Shapes::END) {
            trail.reach(child(node, Key::END), start, end);
        }
        if shapes.meets(Shapes::probes(Place::Back)) {
            self.try_probes(node, Place::Back, start, end, trail);
        }
        if shapes.meets(Shapes::REWIND) {
            trail.reach(child(node, Key::REWIND), 0, end);
        }
        if shapes.meets(Shapes::WIDTH) {
            trail.reach(child(node, Key::width(self.measures().1)), start, end);
        }
        if shapes.meets(Shapes::IDENTITY) {
            node.entries().for_each(|(_, child)| trail.reach(Some(child), start, end));
        }
    }

    /// Follows the probes at the front or at the back.
    #[inline(never)]
    fn try_probes(&self, node: Node<'_>, place: Place, start: usize, end: usize, trail: &mut Trail) {
        let ((unit, _), mut walked) = (self.measures(), 0);
        // The cursors after a probe that passes.
        let mut pass = |probe: Probe| {
            let (from, skip) = if place == Place::Front { (start, probe.skip()) } else { (end, -1 - probe.skip()) };
            walked += if unit == Unit::Byte { 1 } else { 1 + skip.unsigned_abs() };
            let at = unit.shift(self.channel, from, skip)?;
            let (symbol, after) = unit.read(self.channel, at)?;
            probe.accepts(symbol).then_some(if place == Place::Front { (after, end) } else { (start, at) })
        };
        if node.covering_probe().is_none_or(|all| pass(all).is_some()) {
            node.edges().for_each(|(key, edge)| {
                if key.shape().meets(Shapes::probes(place))
                    && let Some((start, end)) = pass(key.as_probe())
                {
                    trail.reach(edge.child(), start, end);
                }
            });
        }
        trail.steps += walked;
    }

    /// Follows the floating edges.
    ///
    /// # Safety
    /// The caller is pinned, and nothing is ahead.
    #[inline(never)]
    unsafe fn scan(&self, node: Node<'_>, start: usize, end: usize, trail: &mut Trail) {
        let mut scan = Scan { earlier: trail.visits.len(), tidy_at: 2 * trail.len() + UNTIDY };
        // SAFETY: the caller's promise is passed on.
        let finished = unsafe {
            if node.shapes().meets(Shapes::PROBES) {
                self.scan_for_probes(node, start, end, &mut scan, trail)
            } else {
                self.scan_for_pieces(node, start, end, &mut scan, trail)
            }
        };
        if finished.is_none() {
            trail.visits.truncate(scan.earlier);
            // SAFETY: a scan leaves nothing ahead.
            unsafe { take_all_floating(node, trail) };
        } else if trail.visits.len() > scan.earlier + 1 {
            trail.merge_visits(scan.earlier);
        }
    }

    /// Follows the floating pieces, wherever their first and last bytes allow. `None` if the
    /// allowance ran out.
    ///
    /// # Safety
    /// As for [`scan`](Self::scan).
    unsafe fn scan_for_pieces(
        &self,
        node: Node<'_>,
        start: usize,
        end: usize,
        scan: &mut Scan,
        trail: &mut Trail,
    ) -> Option<()> {
        // The starts that a block of 64 bytes answers for.
        const STRIDE: usize = 64 - PIECE_LEN;
        let (firsts, fars) = node.filters();
        let limit = self.limit(end);
        let mut from = start.saturating_sub(self.overlap());
        while from < limit {
            let block = &self.channel[from..limit.min(from + 64)];
            self.spend(block.len(), trail)?;
            let (mut starts, mut ends) = (0u64, 0u64);
            for &byte in block.iter().rev() {
                starts = starts << 1 | u64::from(firsts.admits(byte));
                ends = ends << 1 | u64::from(fars.admits(byte));
            }
            starts &= (1 << STRIDE) - 1;
            for len in node.shapes().lengths(Place::Anywhere, PIECE_LEN) {
                for at in ones(starts & ends >> (len - 1)) {
                    if let Some(child) = self.piece(node, Place::Anywhere, from + at, len) {
                        // SAFETY: the caller's promise is passed on.
                        unsafe { self.found(child, from + at + len, end, scan, trail) }?;
                    }
                }
            }
            from += STRIDE;
        }
        Some(())
    }

    /// The same for the floating probes.
    ///
    /// # Safety
    /// As for [`scan`](Self::scan).
    #[inline(never)]
    unsafe fn scan_for_probes(
        &self,
        node: Node<'_>,
        start: usize,
        end: usize,
        scan: &mut Scan,
        trail: &mut Trail,
    ) -> Option<()> {
        let ((unit, _), text) = (self.measures(), &self.channel[..end]);
        let symbols = || std::iter::successors(unit.read(text, start), |&(_, after)| unit.read(text, after));
        self.spend(end.saturating_sub(start), trail)?;
        let present = Symbols::from_iter(symbols().map(|(symbol, _)| symbol));
        if node.covering_probe().is_some_and(|all| !all.accepts_any(present)) {
            return Some(());
        }
        for (key, edge) in node.edges() {
            let probe = key.as_probe();
            self.spend(1, trail)?;
            if key.shape().meets(Shapes::probes(Place::Anywhere))
                && probe.accepts_any(present)
                && let Some(child) = edge.child()
            {
                self.spend(end.saturating_sub(start), trail)?;
                for (_, after) in symbols().filter(|&(symbol, _)| probe.accepts(symbol)) {
                    // SAFETY: the caller's promise is passed on.
                    unsafe { self.found(child, after, end, scan, trail) }?;
                }
            }
        }
        Some(())
    }

    /// Goes on from one of the places that a scan has found.
    ///
    /// # Safety
    /// As for [`scan`](Self::scan).
    unsafe fn found(
        &self,
        child: Child<'_>,
        start: usize,
        end: usize,
        scan: &mut Scan,
        trail: &mut Trail,
    ) -> Option<()> {
        trail.reach(Some(child), start, end);
        while let Some(visit @ Visit { node, start, end }) = trail.ahead.pop() {
            // SAFETY: it has just been reached under the caller's pin.
            if self.follow_exact_edges(unsafe { Node::from_raw(node) }, start, end, trail).exceeds(Shapes::EXACT) {
                trail.visits.push(visit);
            }
        }
        if trail.len() > scan.tidy_at {
            trail.merge_visits(scan.earlier);
            trail.candidates();
            scan.tidy_at = 2 * trail.len() + UNTIDY;
        }
        self.spend(1, trail)
    }

    #[inline]
    fn spend(&self, steps: usize, trail: &mut Trail) -> Option<()> {
        (trail.steps <= self.allowance).then(|| trail.steps += steps)
    }

    fn measures(&self) -> (Unit, usize) {
        *self.measures.get_or_init(|| {
            let unit = if self.is_path { Unit::for_paths(self.channel) } else { Unit::Byte };
            (unit, unit.count(self.channel))
        })
    }

    /// How many bytes of the channel two neighbouring segments may share.
    #[inline]
    fn overlap(&self) -> usize {
        self.is_path.into()
    }

    /// How far pieces may read forwards, with the back cursor at `end`.
    #[inline]
    fn limit(&self, end: usize) -> usize {
        (end + self.overlap()).min(self.channel.len())
    }

    /// The child under the piece that the channel has at `at`.
    #[inline(always)]
    fn piece<'n>(&self, node: Node<'n>, place: Place, at: usize, len: usize) -> Option<Child<'n>> {
        let bytes = word_at(self.channel, at) & u64::MAX >> (64 - 8 * len);
        node.get(Key::piece(self.hasher, place, bytes, len))?.child()
    }
}

#[inline(never)]
fn child(node: Node<'_>, key: Key) -> Option<Child<'_>> {
    node.get(key)?.child()
}

/// Makes a candidate of every item below the floating edges.
///
/// # Safety
/// The caller is pinned, and nothing is ahead.
#[cold]
unsafe fn take_all_floating(node: Node<'_>, trail: &mut Trail) {
    for (_, child) in node.entries().filter(|(key, _)| key.shape().meets(Shapes::FLOATING)) {
        trail.reach(Some(child), 0, 0);
        while let Some(below) = trail.ahead.pop() {
            trail.steps += 1;
            // SAFETY: it has just been reached under the caller's pin.
            unsafe { Node::from_raw(below.node) }.entries().for_each(|(_, child)| trail.reach(Some(child), 0, 0));
        }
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
