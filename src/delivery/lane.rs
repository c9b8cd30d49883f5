//! What one thread keeps for one broker, so that publishing writes nothing shared.
//!
//! Invariant: only the thread that holds a lane's index touches its [`Own`] part, or writes its
//! counters and its mark. Nested publishes are queued, so a lane runs at most one callback at a time.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, OnceLock};

use super::backlog::Marks;
use super::pending::Pending;
use super::publish::{KeepAlive, Scratch};
use super::{ClientState, teardown};
use crate::delivery::broker::BrokerState;
use crate::ground::primitives::atomic::{AtomicPtr, AtomicU8, AtomicU64, compiler_fence, fence};
use crate::ground::primitives::{can_fence_all_threads, fence_all_threads};
use crate::ground::{Lock, Thread, rare};

/// This system cannot fence other threads, so each mark pays for a fence of its own.
const SELF_FENCE: u8 = 1;
/// A client is being freed, and waits to hear that this lane has left its callback.
const AWAITED: u8 = 2;

#[repr(C, align(128))]
pub(crate) struct Lane {
    /// The client whose callback this thread is in, or is about to check and enter.
    running: AtomicPtr<ClientState>,
    alerts: AtomicU8,
    published: AtomicU64,
    matched: AtomicU64,
    own: Own,
    thread: usize,
}

// SAFETY: `own` is reached only through `OwnLane`, which stays on the thread that holds the index.
unsafe impl Send for Lane {}
// SAFETY: as above.
unsafe impl Sync for Lane {}

#[derive(Default)]
#[repr(C)]
pub(super) struct Own {
    /// Whether an outermost publish is running callbacks, so that a new publish is nested.
    pub busy: Cell<bool>,
    /// Whether `nested` or `keep_alive` has anything for the outermost publish to finish.
    pub unfinished: Cell<bool>,
    pub marks: RefCell<Marks>,
    pub scratch: Cell<Option<Box<Scratch<'static>>>>,
    pub nested: RefCell<Pending>,
    pub nested_count: Cell<usize>,
    pub nested_bytes: Cell<usize>,
    /// The broker, if a callback dropped the handle that the outermost publish came through.
    pub keep_alive: Cell<KeepAlive>,
}

impl Lane {
    pub(super) fn thread(&self) -> usize {
        self.thread
    }

    pub(super) fn is_running(&self, client: &ClientState) -> bool {
        ptr::eq(self.running.load(Acquire), client)
    }

    /// Asks the lane to call [`teardown::check_in`] before its next callback, or after its last.
    pub(super) fn await_check_in(&self) {
        self.alerts.fetch_or(AWAITED, Release);
    }
}

/// The calling thread's lane.
#[derive(Clone, Copy)]
pub(super) struct OwnLane<'a>(&'a Lane, std::marker::PhantomData<&'a Thread>);

impl std::ops::Deref for OwnLane<'_> {
    type Target = Own;

    #[inline]
    fn deref(&self) -> &Own {
        &self.0.own
    }
}

impl OwnLane<'_> {
    #[inline]
    pub fn count(self, published: u64, matched: u64) {
        self.0.published.store(self.0.published.load(Relaxed) + published, Relaxed);
        self.0.matched.store(self.0.matched.load(Relaxed) + matched, Relaxed);
    }

    /// Says which client this thread will call next, or null for none. The store is ordered before
    /// the caller's later loads, as [`Lanes::fence`] sees them.
    #[inline(always)]
    pub fn mark(self, client: *const ClientState) {
        self.0.running.store(client.cast_mut(), Release);
        compiler_fence(SeqCst);
        if self.0.alerts.load(Relaxed) != 0 {
            self.heed_alerts(client);
        }
    }

    #[cold]
    fn heed_alerts(self, client: *const ClientState) {
        loop {
            fence(SeqCst);
            if self.0.alerts.load(Relaxed) & AWAITED == 0 {
                return;
            }
            // Destructors may run now, and this thread is in nobody's callback while they do.
            self.0.running.store(ptr::null_mut(), Release);
            self.0.alerts.fetch_and(!AWAITED, Acquire);
            teardown::check_in(self.0);
            self.0.running.store(client.cast_mut(), Release);
        }
    }
}

type Slot = OnceLock<Arc<Lane>>;

const NEAR: usize = 32;

/// A broker's lanes, by thread index.
pub(crate) struct Lanes {
    near: [Slot; NEAR],
    /// Block `n` has the indexes whose highest bit is `n`.
    far: [OnceLock<Box<[Slot]>>; 32],
    /// Slots are filled under this lock, so a lane that is not listed yet has read no route yet.
    all: Lock<Vec<Arc<Lane>>>,
    can_fence_others: bool,
}

impl Lanes {
    pub fn new() -> Self {
        let (near, far) = Default::default();
        Self { near, far, all: Lock::default(), can_fence_others: can_fence_all_threads() }
    }

    #[inline(always)]
    pub(super) fn existing<'a>(&'a self, thread: &'a Thread) -> Option<OwnLane<'a>> {
        let index = thread.index();
        let slot = match self.near.get(index) {
            Some(slot) => slot,
            None => {
                rare();
                &self.far[index.ilog2() as usize].get()?[index - (1 << index.ilog2())]
            }
        };
        Some(OwnLane(slot.get()?, std::marker::PhantomData))
    }

    #[inline]
    pub(super) fn own<'a>(&'a self, thread: &'a Thread) -> OwnLane<'a> {
        self.existing(thread).unwrap_or_else(|| self.add(thread))
    }

    #[cold]
    fn add<'a>(&'a self, thread: &'a Thread) -> OwnLane<'a> {
        let index = thread.index();
        let lane = Arc::new(Lane {
            running: AtomicPtr::default(),
            alerts: AtomicU8::new(if self.can_fence_others { 0 } else { SELF_FENCE }),
            published: 0.into(),
            matched: 0.into(),
            own: Own::default(),
            thread: index,
        });
        let mut all = self.all.lock();
        all.push(lane.clone());
        let slot = self.near.get(index).unwrap_or_else(|| {
            let first = 1 << index.ilog2();
            &self.far[index.ilog2() as usize].get_or_init(|| (0..first).map(|_| Slot::new()).collect())[index - first]
        });
        OwnLane(slot.get_or_init(|| lane), std::marker::PhantomData)
    }

    /// The heavy half of [`OwnLane::mark`]'s fence. For each lane, either its mark is visible after
    /// this, or its loads after the mark see what this thread stored before.
    pub(super) fn fence(&self, thread: &Thread) {
        if self.all.lock().iter().any(|lane| lane.thread != thread.index()) {
            fence(SeqCst);
            if self.can_fence_others {
                fence_all_threads();
            }
        }
    }

    pub(super) fn running(&self, client: &ClientState) -> Vec<Arc<Lane>> {
        self.all.lock().iter().filter(|lane| lane.is_running(client)).cloned().collect()
    }

    /// How many publishes there have been, and how many subscriptions they matched.
    pub fn totals(&self) -> (u64, u64) {
        let all = self.all.lock();
        let sum = |counter: fn(&Lane) -> &AtomicU64| all.iter().map(|lane| counter(lane).load(Relaxed)).sum();
        (sum(|lane| &lane.published), sum(|lane| &lane.matched))
    }

    /// If this thread is inside a publish, has that publish hold `broker` until it returns.
    pub fn outlive_publish(&self, broker: &Arc<BrokerState>) {
        if let Some(lane) = self.existing(&Thread::current()).filter(|lane| lane.busy.get()) {
            lane.keep_alive.set(Some(broker.clone()));
            lane.unfinished.set(true);
        }
    }

    /// In a forked child, forgets the other threads' callbacks. Returns whether they may have left
    /// pins behind while this thread holds none.
    pub fn forget_other_threads(&self, thread: &Thread) -> bool {
        let mut any = false;
        for lane in self.all.lock().iter().filter(|lane| lane.thread != thread.index()) {
            lane.running.store(ptr::null_mut(), Relaxed);
            // It may have been in mid change, so it must never be dropped.
            std::mem::forget(lane.clone());
            any = true;
        }
        let Some(lane) = self.existing(thread) else { return any };
        lane.marks.take();
        any && !lane.busy.get()
    }
}
