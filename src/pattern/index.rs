//! Finds the patterns that match a channel without trying them all.
//!
//! Each pattern is a sequence of keys, made from short pieces of its literal text, and lives in a
//! trie at the first key that no other pattern shares. A reader follows the keys that a channel
//! contains, and the matcher has the last word on each pattern that it reaches.
//!
//! Invariant: one writer at a time, and any number of pinned readers. Every node has at least two
//! leaves below it. Each change takes effect through one store, which leaves every other leaf
//! reachable by the same keys, and nodes are retired only once unlinked.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use foldhash::quality::RandomState;

use super::Pattern;
use super::node::{Child, Leaf, Node, Slot};
use super::piece::{Key, glob_keys, path_keys};
use super::search::{Search, Trail};
use crate::reclaim::{Pin, Reclaimer};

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

// SAFETY: its pointers are followed only during the `find` that stored them.
unsafe impl Send for Scratch {}

/// A set of borrowed items, searched by channel.
pub(crate) struct Index<T> {
    len: AtomicUsize,
    globs: Slot,
    paths: Slot,
    hasher: RandomState,
    items: PhantomData<fn() -> T>,
}

impl<T: Indexed> Index<T> {
    pub(crate) fn new() -> Self {
        const { assert!(align_of::<T>() > 1, "the lowest bit of a pointer marks a node") };
        Index {
            len: AtomicUsize::new(0),
            globs: Slot::default(),
            paths: Slot::default(),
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
        if self.globs.child().is_some() {
            // SAFETY: the pin is held, and the trail was just cleared.
            unsafe { Search { hasher: &self.hasher, channel, overlap: 0 }.run(&self.globs, trail) };
        }
        if self.paths.child().is_some() {
            enclosed.clear();
            enclosed.push(b'/');
            enclosed.extend_from_slice(channel);
            enclosed.push(b'/');
            // SAFETY: as above.
            unsafe { Search { hasher: &self.hasher, channel: enclosed, overlap: 1 }.run(&self.paths, trail) };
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
    /// it is removed and the readers pinned by then have left. Readers pin with this `reclaimer`.
    pub(crate) unsafe fn insert(&self, item: NonNull<T>, reclaimer: &Reclaimer) {
        // SAFETY: by the caller.
        unsafe { self.each_route(item, |root, route| self.link(root, &route, reclaimer)) };
        self.len.store(self.len.load(Relaxed) + 1, Release);
    }

    /// # Safety
    /// As for [`insert`](Self::insert), but `item` is in the index.
    pub(crate) unsafe fn remove(&self, item: NonNull<T>, reclaimer: &Reclaimer) {
        // SAFETY: by the caller.
        unsafe { self.each_route(item, |root, route| unlink(root, &route, reclaimer)) };
        self.len.store(self.len.load(Relaxed) - 1, Release);
    }

    /// # Safety
    /// `item` is alive.
    unsafe fn each_route(&self, item: NonNull<T>, mut visit: impl FnMut(&Slot, Route<'_>)) {
        let route =
            |alternative, keys| Route { leaf: Leaf { item: item.cast(), alternative }, keys, hasher: &self.hasher };
        // SAFETY: by the caller.
        match unsafe { item.as_ref() }.pattern() {
            Pattern::Glob(text) => visit(&self.globs, route(0, glob_keys(&self.hasher, text))),
            Pattern::Path(path) => {
                for (number, text) in (0..=u8::MAX).zip(path.alternatives()) {
                    visit(&self.paths, route(number, path_keys(&self.hasher, text)));
                }
            }
        }
    }

    /// # Safety
    /// `leaf` is in the index.
    unsafe fn route_of(&self, leaf: Leaf) -> Route<'_> {
        // SAFETY: items in the index are alive.
        let keys = match unsafe { leaf.item.cast::<T>().as_ref() }.pattern() {
            Pattern::Glob(text) => glob_keys(&self.hasher, text),
            Pattern::Path(path) => {
                path_keys(&self.hasher, path.alternatives().nth(leaf.alternative.into()).unwrap_or_default())
            }
        };
        Route { leaf, keys, hasher: &self.hasher }
    }

    /// # Safety
    /// The caller is the only writer.
    unsafe fn link(&self, root: &Slot, route: &Route<'_>, reclaimer: &Reclaimer) {
        let leaf = Child::Leaf(route.leaf);
        let mut slot = root;
        for depth in 0.. {
            let node = match slot.child() {
                None => return slot.set(leaf),
                // SAFETY: the other leaf is in the index.
                Some(Child::Leaf(other)) => return slot.set(fork(route, &unsafe { self.route_of(other) }, depth)),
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
                    return unsafe { node.retire(reclaimer) };
                }
                None => return node.add(key, leaf),
            }
        }
    }
}

/// The way from a root to a leaf.
struct Route<'a> {
    leaf: Leaf,
    keys: Vec<Key>,
    hasher: &'a RandomState,
}

impl Route<'_> {
    /// A route never ends, and no two are the same all the way.
    fn key(&self, depth: usize) -> Key {
        self.keys.get(depth).copied().unwrap_or_else(|| Key::identity(self.hasher, (self.leaf, depth)))
    }
}

/// Builds the branch that holds two leaves whose routes agree before `depth`.
fn fork<'n>(one: &Route<'_>, other: &Route<'_>, depth: usize) -> Child<'n> {
    assert!(one.leaf != other.leaf, "an item is indexed only once");
    let mut parting = depth;
    while one.key(parting) == other.key(parting) {
        parting += 1;
    }
    let fork = Node::new(2);
    fork.add(one.key(parting), Child::Leaf(one.leaf));
    fork.add(other.key(parting), Child::Leaf(other.leaf));
    (depth..parting).rfold(Child::Node(fork), |below, depth| {
        let node = Node::new(1);
        node.add(one.key(depth), below);
        Child::Node(node)
    })
}

/// # Safety
/// The caller is the only writer.
unsafe fn unlink(root: &Slot, route: &Route<'_>, reclaimer: &Reclaimer) {
    // The nodes above the leaf, each with the slot that holds it.
    let mut above = Vec::new();
    let mut slot = root;
    while let Some(Child::Node(node)) = slot.child() {
        let next = node.get(route.key(above.len())).expect("an item is removed only after it was added");
        above.push((slot, node));
        slot = next;
    }
    let Some(&(holder, parent)) = above.last() else {
        return root.clear();
    };
    parent.remove(route.key(above.len() - 1));
    if parent.len() == 1
        && let Some((_, survivor @ Child::Leaf(_))) = parent.entries().next()
    {
        // The survivor moves up past every node that leads only to it.
        let needless = &above[above.iter().rposition(|(_, node)| node.len() > 1).map_or(0, |at| at + 1)..];
        needless[0].0.set(survivor);
        for (_, node) in needless {
            // SAFETY: the survivor has just taken the place of the topmost.
            unsafe { node.retire(reclaimer) };
        }
    } else if parent.is_sparse() {
        holder.set(Child::Node(parent.copy(parent.len())));
        // SAFETY: its copy has just taken its place.
        unsafe { parent.retire(reclaimer) };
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
