//! Those who wait for a mailbox to become readable: threads, wakers and a descriptor.
//!
//! Invariant: waking them takes no lock, so that a realtime publisher can do it.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};
use std::task::Waker;

use crate::sync::fork::ForkGeneration;
use crate::sync::inherited::ThisProcess;
use crate::sync::primitives::Futex;
use crate::sync::primitives::atomic::{AtomicBool, AtomicU32};
use crate::sync::{Deadline, Replaceable};
use crate::sys::PollFlag;
use crate::{Error, Result};

struct Watcher {
    waker: Waker,
    made_in: ForkGeneration,
    /// Whether it is woken each time, and not just once.
    is_lasting: AtomicBool,
    is_due: AtomicBool,
}

type Wakers = Arc<[Arc<Watcher>]>;

#[derive(Default)]
pub(super) struct Watchers {
    threads: Futex,
    sleeping: AtomicU32,
    wakers: Replaceable<Wakers>,
    flag: Replaceable<ThisProcess<PollFlag>>,
    has_lasting_waker: AtomicBool,
    has_flag: AtomicBool,
    /// Whether anybody has received or waited since a bus last asked. If not, the bus may be putting off deliveries.
    pub is_attended: std::sync::atomic::AtomicBool,
    /// How many short waits are to pass before a reader spins again.
    pub waits_without_spin: std::sync::atomic::AtomicU8,
}

impl Watchers {
    #[inline(always)]
    pub fn has_flag(&self) -> bool {
        self.has_flag.load(Relaxed)
    }

    /// Whether anybody relies on being told, even when no receive waits.
    pub fn are_watching(&self) -> bool {
        self.has_flag() || self.has_lasting_waker.load(Relaxed)
    }

    pub fn are_any(&self) -> bool {
        self.has_flag() || self.sleeping.load(SeqCst) > 0 || self.wakers.with(|wakers| !wakers.is_empty()) == Some(true)
    }

    /// Sleeps if `arm` succeeds. It may return early.
    pub fn sleep(&self, deadline: Deadline, arm: impl FnOnce() -> bool) {
        self.sleeping.fetch_add(1, SeqCst);
        let wake_ups = self.threads.count();
        if arm() {
            self.threads.sleep(wake_ups, deadline.left());
        }
        self.sleeping.fetch_sub(1, Relaxed);
    }

    pub fn set_flag(&self, is_raised: bool) {
        if self.has_flag() {
            self.flag.with(|flag| {
                flag.get().map(|flag| if is_raised { _ = flag.raise_shared() } else { flag.lower_shared() })
            });
        }
    }

    /// Wakes the threads and the wakers. Unless this is `realtime`, a waker may replace itself or free the mailbox.
    pub fn wake(&self, is_realtime: bool) {
        if self.sleeping.load(SeqCst) > 0 {
            self.threads.wake_all();
        }
        let wake = |wakers: &Wakers| {
            let is_due = |it: &&Arc<Watcher>| it.is_due.swap(false, AcqRel) || it.is_lasting.load(Relaxed);
            for watcher in wakers.iter().filter(is_due).filter(|watcher| watcher.made_in.is_current()) {
                // Its panic has been printed, and must not stop another client's delivery.
                drop(catch_unwind(AssertUnwindSafe(|| watcher.waker.wake_by_ref())));
            }
        };
        if is_realtime {
            self.wakers.with(wake);
        } else {
            self.wakers.with(Wakers::clone).inspect(wake);
        }
    }

    /// Has `waker` woken the next time that the mailbox becomes readable, or with `is_lasting` every time. A lasting
    /// waker replaces the previous one, which is woken once more because a task may still be waiting on it.
    pub fn add(&self, waker: &Waker, is_lasting: bool) {
        let is_it = |it: &&Arc<Watcher>| it.waker.will_wake(waker) && it.made_in.is_current();
        let made_in = ForkGeneration::current();
        let new =
            Arc::new(Watcher { waker: waker.clone(), made_in, is_lasting: is_lasting.into(), is_due: true.into() });
        self.wakers.update(|old| {
            let stays = |it: &&Arc<Watcher>| {
                if is_lasting && it.is_lasting.swap(false, Relaxed) {
                    it.is_due.store(true, Release);
                }
                it.is_lasting.load(Relaxed) || (it.is_due.load(Relaxed) && !is_it(it))
            };
            old.into_iter().flat_map(|old| old.iter()).filter(stays).cloned().chain([new.clone()]).collect()
        });
        self.has_lasting_waker.fetch_or(is_lasting, Relaxed);
    }

    pub fn remove_wakers(&self) {
        self.wakers.replace(None);
    }

    /// Forgets a waker that was to be woken once.
    pub fn remove_waker(&self, waker: &Waker) {
        let stays = |it: &&Arc<Watcher>| it.is_lasting.load(Relaxed) || !it.waker.will_wake(waker);
        self.wakers.update(|old| old.into_iter().flat_map(|old| old.iter()).filter(stays).cloned().collect());
    }

    /// The descriptor, and whether this call has made it. The caller holds a lock.
    pub fn fd(&self) -> Result<(RawFd, bool)> {
        let is_new = !self.has_flag();
        if is_new {
            self.flag.replace(Some(ThisProcess::new(PollFlag::new().map_err(|_| Error::System)?)));
            self.has_flag.store(true, Relaxed);
        }
        self.flag.with(|flag| flag.get().map(|flag| (flag.fd(), is_new))).unwrap_or(Err(Error::Closed))
    }

    /// Lets go of a descriptor that is the parent's, so that a forked child may ask for one of its own.
    pub fn forget_parents_flag(&self) {
        if self.flag.with(|flag| flag.get().is_err()) == Some(true) {
            self.flag.replace(None);
            self.has_flag.store(false, Relaxed);
        }
    }

    pub fn clear(&self) {
        self.flag.replace(None);
        self.remove_wakers();
    }

    pub fn forget_other_threads(&self) {
        self.wakers.forget_users();
        self.flag.forget_users();
        self.sleeping.store(0, Relaxed);
    }
}
