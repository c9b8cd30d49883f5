//! A topic's subscriptions, oldest first.
//!
//! Invariant: a list only has slots appended and slots emptied, so the first `len` slots that a
//! reader saw are a snapshot, less those who have left. A full or half-empty list is replaced,
//! which makes both changes cost O(1) amortised. The clients own the subscriptions, and retire
//! each after removing it here.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Subscription, SubscriptionRef};
use crate::delivery::{ClientState, Destination};
use crate::ground::primitives::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::ground::reclaim::{Pin, Reclaimer};

/// Null, a lone subscription (the usual case, which needs no list), or a list marked by its low bit.
#[derive(Default)]
pub(super) struct Subscribers(AtomicPtr<Subscription>);

struct List {
    /// The slots used, and above them those that are not empty: one load gives a pair that agrees.
    counts: AtomicU64,
    /// The destination that every subscriber has, or [`Destination::MIXED`].
    destination: AtomicUsize,
    slots: Box<[Entry]>,
}

#[derive(Default)]
pub(crate) struct Entry {
    subscription: AtomicPtr<Subscription>,
    /// Spares a fan-out one cache miss for each subscription. It is cleared when the subscription
    /// ends, and when its list is replaced and would not hear of that.
    client: AtomicPtr<ClientState>,
}

impl Entry {
    /// The client, if it is known to be still subscribed. Otherwise ask [`receiver`](Self::receiver).
    #[inline(always)]
    pub fn live_client(&self) -> Option<&ClientState> {
        // SAFETY: a slot is lent only for as long as its subscription, which owns the client, lives.
        unsafe { self.client.load(Acquire).as_ref() }
    }

    #[inline(always)]
    pub fn receiver(&self) -> Option<SubscriptionRef<'_>> {
        // SAFETY: as above.
        unsafe { SubscriptionRef::from_ptr(self.subscription.load(Acquire)) }
    }
}

const ONE_LIVE: u64 = 1 << 32;

impl List {
    /// The slots used, and how many of them are not empty.
    #[inline(always)]
    fn used(&self) -> (&[Entry], usize) {
        let counts = self.counts.load(Acquire);
        (&self.slots[..counts as u32 as usize], (counts >> 32) as usize)
    }

    fn push(&self, new: SubscriptionRef<'_>) {
        let (position, destination) = (self.used().0.len(), new.client.destination());
        if position == 0 || self.destination.load(Relaxed) != destination.0 {
            self.destination.store(if position == 0 { destination.0 } else { Destination::MIXED.0 }, Relaxed);
        }
        new.position.store(position as u32, Relaxed);
        self.slots[position].subscription.store(new.as_ptr(), Release);
        self.slots[position].client.store(Arc::as_ptr(&new.client).cast_mut(), Release);
        self.counts.store(self.counts.load(Relaxed) + 1 + ONE_LIVE, Release);
    }
}

/// The subscribers that a topic had at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    lone: Option<SubscriptionRef<'a>>,
    slots: &'a [Entry],
    pub count: usize,
    pub destination: Destination,
}

impl<'a> Snapshot<'a> {
    pub const NOBODY: Self = Self { lone: None, slots: &[], count: 0, destination: Destination::ANY_THREAD };

    /// # Safety
    /// `pointer` was in a `Subscribers`, and what it leads to stays alive for `'a`.
    #[inline(always)]
    unsafe fn at(pointer: *mut Subscription) -> Self {
        // SAFETY: by the caller.
        if let Some(list) = unsafe { as_list(pointer).as_ref() } {
            let (slots, count) = list.used();
            return Self { lone: None, slots, count, destination: Destination(list.destination.load(Relaxed)) };
        }
        // SAFETY: by the caller.
        match unsafe { SubscriptionRef::from_ptr(pointer) } {
            Some(lone) => Self { lone: Some(lone), slots: &[], count: 1, destination: lone.client.destination() },
            None => Self::NOBODY,
        }
    }

    /// The subscriber of a topic that has only one, and so no list.
    #[inline(always)]
    pub fn lone(self) -> Option<SubscriptionRef<'a>> {
        self.lone
    }

    /// Everyone but a [`lone`](Self::lone) subscriber.
    #[inline(always)]
    pub fn listed(self) -> &'a [Entry] {
        self.slots
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = SubscriptionRef<'a>> {
        self.lone.into_iter().chain(self.slots.iter().filter_map(Entry::receiver))
    }
}

#[inline]
fn as_list(pointer: *mut Subscription) -> *mut List {
    if pointer.addr() & 1 == 1 { pointer.map_addr(|address| address - 1).cast() } else { std::ptr::null_mut() }
}

impl Subscribers {
    #[inline(always)]
    pub fn snapshot<'a>(&self, pin: &'a Pin<'_>) -> Snapshot<'a> {
        // SAFETY: lists and subscriptions are retired, not freed.
        unsafe { Snapshot::at(pin.load(&self.0)) }
    }

    /// # Safety
    /// The caller is the only writer, and changes nothing while it uses the result.
    pub unsafe fn snapshot_as_writer(&self) -> Snapshot<'_> {
        // SAFETY: only the writer retires anything.
        unsafe { Snapshot::at(self.0.load(Relaxed)) }
    }

    /// # Safety
    /// The caller is the only writer, and keeps `new` alive until it is removed and retired.
    pub unsafe fn add(&self, new: SubscriptionRef<'_>, reclaimer: &Reclaimer) {
        // SAFETY: by the caller.
        unsafe {
            match as_list(self.0.load(Relaxed)).as_ref() {
                Some(list) if list.used().0.len() < list.slots.len() => list.push(new),
                _ => self.replace(Some(new), reclaimer),
            }
        }
    }

    /// Returns whether anyone is left.
    ///
    /// # Safety
    /// The caller is the only writer, and `old` is present.
    pub unsafe fn remove(&self, old: &Subscription, reclaimer: &Reclaimer) -> bool {
        // SAFETY: only the writer retires a list.
        let Some(list) = (unsafe { as_list(self.0.load(Relaxed)).as_ref() }) else {
            self.0.store(std::ptr::null_mut(), Release);
            return false;
        };
        let slot = &list.slots[old.position.load(Relaxed) as usize];
        slot.client.store(std::ptr::null_mut(), Release);
        slot.subscription.store(std::ptr::null_mut(), Release);
        list.counts.store(list.counts.load(Relaxed) - ONE_LIVE, Release);
        let (used, live) = list.used();
        if live == 1 || live * 2 < used.len() {
            // SAFETY: by the caller.
            unsafe { self.replace(None, reclaimer) };
        }
        true
    }

    /// Moves the subscribers, and one more, to a list with room to double.
    unsafe fn replace(&self, new: Option<SubscriptionRef<'_>>, reclaimer: &Reclaimer) {
        // SAFETY: the caller is the writer, and nothing is retired until the end.
        let old = unsafe { self.snapshot_as_writer() };
        let count = old.count + usize::from(new.is_some());
        let replacement = if count == 1 {
            old.iter().chain(new).next().expect("one was counted").as_ptr()
        } else {
            let slots = (0..count * 2).map(|_| Entry::default()).collect();
            let list = Box::new(List { counts: 0.into(), destination: 0.into(), slots });
            old.iter().chain(new).for_each(|receiver| list.push(receiver));
            Box::into_raw(list).map_addr(|address| address + 1).cast()
        };
        old.slots.iter().for_each(|slot| slot.client.store(std::ptr::null_mut(), Release));
        let old = as_list(self.0.swap(replacement, Release));
        if !old.is_null() {
            // SAFETY: it was boxed here, and is no longer reachable.
            unsafe { reclaimer.retire_box(old, size_of::<List>() + size_of_val(&*(*old).slots)) };
        }
    }
}
