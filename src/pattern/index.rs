//! Finds the patterns that match a channel without trying them all.
//!
//! Each alternative of a pattern has a route: keys made from its literal text, its classes and the
//! gaps between them. The item sits in a trie at the first key that no other item shares. A reader
//! follows the keys that a channel satisfies, and the matcher has the last word on each pattern that
//! it reaches. A pattern that overlaps with very many others goes to the [sieve](super::sieve) instead.
//!
//! Invariant: one writer at a time, and any number of pinned readers. Every node has at least two
//! items below it between changes. Each store leaves every other item reachable by the same
//! keys, and nodes are retired only once unlinked.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use foldhash::fast::RandomState;

use super::Pattern;
use super::key::Key;
use super::node::{Child, Edge, Node};
use super::route::{glob_keys, path_keys};
use super::search::{Search, Trail};
use super::sieve::{Outline, Sieve};
use crate::sync::reclaim::{Garbage, Pin};

/// The steps that a search may spend on scanning: so many, and so many more for each item.
const ALLOWANCE: usize = 1 << 20;
const ALLOWANCE_PER_ITEM: usize = 1 << 10;

/// A part of the trie is crowded if a search takes more than `.0` steps, and `.1` more for each byte of the channel.
/// Fuzzing lowers this, to reach the sieve.
const CROWDED: (usize, usize) = if cfg!(fuzzing) { (4, 0) } else { (64, 4) };
/// About what the matcher takes for one pattern.
const STEPS_PER_CANDIDATE: usize = 32;

/// Something that an [`Index`] can hold. Its pattern never changes.
pub(crate) trait Indexed: Send + Sync + 'static {
    fn pattern(&self) -> Pattern<'_>;
}

/// The working memory of [`Index::find`], which allocates nothing once this has grown.
#[derive(Default)]
pub(crate) struct Scratch {
    trail: Trail,
    /// The channel with a `/` at each end.
    enclosed: Vec<u8>,
}

impl Scratch {
    /// Makes room for any channel, and for finding `items` of them several times over.
    pub(crate) fn reserve(&mut self, items: usize) {
        self.trail.reserve(4 * items);
        self.enclosed.reserve(crate::limits::MAX_CHANNEL_LEN + 2);
    }

    /// How much work the last search was.
    #[cfg(test)]
    pub(super) fn steps(&self) -> usize {
        self.trail.steps
    }
}

// SAFETY: its pointers are followed only during the `find` that stored them.
unsafe impl Send for Scratch {}

/// A set of borrowed items, searched by channel.
pub(crate) struct Index<T> {
    len: AtomicUsize,
    globs: Edge,
    paths: Edge,
    pub(super) sieve: Sieve,
    /// The steps by which the last trial search passed its budget. Each later pattern deducts its own budget, and counts
    /// as crowded with no trial while more is left. So adding patterns takes linear time, however many match one channel.
    unpaid_steps: AtomicUsize,
    hasher: RandomState,
    items: PhantomData<fn() -> T>,
}

impl<T: Indexed> Index<T> {
    pub(crate) fn new() -> Self {
        const { assert!(align_of::<T>() > 1, "the lowest bit of a pointer marks a node") };
        Index {
            len: AtomicUsize::new(0),
            globs: Edge::default(),
            paths: Edge::default(),
            sieve: Sieve::default(),
            unpaid_steps: AtomicUsize::new(0),
            hasher: RandomState::default(),
            items: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len.load(Acquire) == 0
    }

    /// Calls `found` once for each item that matches, in no particular order. An item that is added
    /// or removed meanwhile may or may not be among them.
    pub(crate) fn find<'p>(
        &'p self,
        channel: &[u8],
        _pin: &'p Pin<'_>,
        scratch: &mut Scratch,
        mut found: impl FnMut(&'p T),
    ) {
        let Scratch { trail, enclosed } = scratch;
        trail.clear();
        let allowance = ALLOWANCE.saturating_add(ALLOWANCE_PER_ITEM.saturating_mul(self.len.load(Relaxed)));
        if self.globs.child().is_some() {
            // SAFETY: the pin is held, and the trail was just cleared.
            unsafe { Search::new(&self.hasher, channel, false, allowance).run(&self.globs, trail) };
        }
        if !self.sieve.is_empty() {
            self.sieve.find(channel, |item| trail.add_candidate(item));
        }
        if self.paths.child().is_some() {
            enclosed.clear();
            enclosed.push(b'/');
            enclosed.extend_from_slice(channel);
            enclosed.push(b'/');
            // SAFETY: as above.
            unsafe { Search::new(&self.hasher, enclosed, true, allowance).run(&self.paths, trail) };
        }
        for candidate in trail.candidates() {
            // SAFETY: it was reached under the pin, and an item outlives the pins that can reach it.
            let item = unsafe { candidate.cast::<T>().as_ref() };
            if item.pattern().matches(channel) {
                found(item);
            }
        }
    }

    /// # Safety
    /// No other `insert` or `remove` is running, and `item` is not in the index. It stays alive until
    /// it is removed and the readers pinned by then have left. `garbage` waits for their pins.
    pub(crate) unsafe fn insert(&self, item: NonNull<T>, garbage: &mut Garbage) {
        // SAFETY: the caller keeps the item alive, and is the only writer.
        unsafe {
            let pattern = item.as_ref().pattern();
            if !self.crowded_outline(pattern).is_some_and(|outline| self.sieve.insert(item.cast(), &outline)) {
                let (root, routes) = self.routes(item.cast(), pattern);
                routes.iter().for_each(|route| self.link(root, route, garbage));
            }
        }
        self.len.store(self.len.load(Relaxed) + 1, Release);
    }

    /// The pattern's outline, if the sieve could take it and the trie is crowded where it would go.
    ///
    /// # Safety
    /// The caller is the only writer.
    unsafe fn crowded_outline(&self, pattern: Pattern<'_>) -> Option<Outline> {
        let Pattern::Glob(text) = pattern else { return None };
        let (outline, mut trail) = (Outline::of(text)?, Trail::default());
        let most = CROWDED.0 + CROWDED.1 * outline.sample.len();
        let mut cost = self.unpaid_steps.load(Relaxed);
        if cost <= most {
            // SAFETY: nothing is freed under the writer, and the trail is new.
            unsafe { Search::new(&self.hasher, &outline.sample, false, ALLOWANCE).run(&self.globs, &mut trail) };
            cost = trail.steps + STEPS_PER_CANDIDATE * trail.candidates().len();
        }
        self.unpaid_steps.store(cost.saturating_sub(most), Relaxed);
        (cost > most).then_some(outline)
    }

    /// # Safety
    /// As for [`insert`](Self::insert), but `item` is in the index.
    pub(crate) unsafe fn remove(&self, item: NonNull<T>, garbage: &mut Garbage) {
        // SAFETY: the caller keeps the item alive, and is the only writer.
        unsafe {
            if !self.sieve.remove(item.cast(), garbage) {
                let (root, routes) = self.routes(item.cast(), item.as_ref().pattern());
                routes.iter().for_each(|route| unlink(root, route, garbage));
            }
        }
        self.len.store(self.len.load(Relaxed) - 1, Release);
    }

    /// The root that an item belongs under, and its routes from there.
    fn routes(&self, item: NonNull<()>, pattern: Pattern<'_>) -> (&Edge, Vec<Route<'_>>) {
        let hasher = &self.hasher;
        let route = |keys| Route { item, keys, hasher };
        match pattern {
            Pattern::Glob(text) => (&self.globs, vec![route(glob_keys(hasher, text))]),
            Pattern::Path(path) => (&self.paths, path_keys(hasher, path).map(route).collect()),
        }
    }

    /// # Safety
    /// The caller is the only writer.
    unsafe fn link(&self, root: &Edge, route: &Route<'_>, garbage: &mut Garbage) {
        let leaf = Child::Leaf(route.item);
        let mut slot = root;
        for depth in 0.. {
            let node = match slot.child() {
                None => return slot.set(leaf),
                Some(Child::Leaf(item)) if item == route.item => return,
                Some(Child::Leaf(item)) => {
                    // SAFETY: items in the index are alive.
                    let (_, mut others) = self.routes(item, unsafe { item.cast::<T>().as_ref() }.pattern());
                    others.retain(|other| (0..depth).all(|above| other.key(above) == route.key(above)));
                    return slot.set(fork(route, others, depth));
                }
                Some(Child::Node(node)) => node,
            };
            let key = route.key(depth);
            match node.get(key) {
                Some(next) => slot = next,
                None if node.is_full() => {
                    let larger = node.copy(node.len() + 1);
                    larger.add(key, leaf);
                    slot.set(Child::Node(larger));
                    // SAFETY: its copy has just taken its place.
                    return unsafe { node.retire(garbage) };
                }
                None => return node.add(key, leaf),
            }
        }
    }
}

/// The way from a root to an item, for one alternative of its pattern.
struct Route<'a> {
    item: NonNull<()>,
    keys: Vec<Key>,
    hasher: &'a RandomState,
}

impl Route<'_> {
    /// A route never ends, and those of two items always part.
    fn key(&self, depth: usize) -> Key {
        self.keys.get(depth).copied().unwrap_or_else(|| Key::identity(self.hasher, (self.item, depth)))
    }
}

/// Builds the branch that holds `route` and another item's routes, which all agree before `depth`.
fn fork<'n>(route: &Route<'_>, mut others: Vec<Route<'_>>, depth: usize) -> Child<'n> {
    // From the top down: each node, with room left for the route's own key.
    let mut chain = Vec::new();
    while let Some(other) = others.first().map(|other| other.item) {
        let depth = depth + chain.len();
        let key = route.key(depth);
        let mut parting: Vec<_> =
            others.extract_if(.., |other| other.key(depth) != key).map(|other| other.key(depth)).collect();
        parting.sort_unstable();
        parting.dedup();
        let node = Node::new(parting.len() + 1);
        parting.into_iter().for_each(|key| node.add(key, Child::Leaf(other)));
        chain.push((node, key));
    }
    chain.into_iter().rfold(Child::Leaf(route.item), |below, (node, key)| {
        node.add(key, below);
        Child::Node(node)
    })
}

/// Removes the leaf on `route`, unless it went with another of the item's routes.
///
/// # Safety
/// The caller is the only writer.
unsafe fn unlink(root: &Edge, route: &Route<'_>, garbage: &mut Garbage) {
    // The nodes above the leaf, each with the slot that holds it.
    let mut above = Vec::new();
    let mut slot = root;
    loop {
        match slot.child() {
            Some(Child::Leaf(item)) if item == route.item => break,
            Some(Child::Node(node)) => {
                let Some(next) = node.get(route.key(above.len())) else { return };
                above.push((slot, node));
                slot = next;
            }
            _ => return,
        }
    }
    let Some((_, parent)) = above.last() else {
        return root.clear();
    };
    parent.remove(route.key(above.len() - 1));
    for (holder, node) in above.into_iter().rev() {
        match node.only_item() {
            Some(item) => holder.set(Child::Leaf(item)),
            None if node.is_sparse() => holder.set(Child::Node(node.copy(node.len()))),
            None => return,
        }
        // SAFETY: something else has just taken its place.
        unsafe { node.retire(garbage) };
    }
}

impl<T> Index<T> {
    pub(super) fn nodes(&mut self) -> Vec<Node<'_>> {
        let mut nodes: Vec<_> = [&self.globs, &self.paths].iter().filter_map(|root| root.child()?.node()).collect();
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.entries().filter_map(|(_, child)| child.node()));
            next += 1;
        }
        nodes
    }
}

impl<T> Drop for Index<T> {
    fn drop(&mut self) {
        for node in self.nodes() {
            // SAFETY: readers borrow the index, so none is left, and each node is listed once.
            unsafe { node.free() };
        }
    }
}
