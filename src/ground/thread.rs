//! Who the calling thread is, from its first call to its last destructor.
//!
//! Invariant: no two threads hold one index at a time, and an index changes hands under a lock.
//! A thread keeps its index until its pthread key destructors run, which `exit` never does: it may be
//! called from a callback, whose lane must not pass to another thread. Other key destructors call us
//! later than ours, so then a thread borrows an index for each outermost call.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Lock;
use super::fork::ForkGuard;
use super::primitives::{at_thread_end, thread_local};

const NONE: usize = usize::MAX;

struct Local {
    /// The index, until the thread starts to exit.
    index: Cell<usize>,
    /// The index from then on, kept or borrowed.
    borrowed: Cell<usize>,
    exiting: Cell<bool>,
    exit_section: Cell<Option<ManuallyDrop<ForkGuard>>>,
    id: Cell<u64>,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            index: Cell::new(NONE),
            borrowed: Cell::new(NONE),
            exiting: Cell::new(false),
            exit_section: Cell::new(None),
            id: Cell::new(0),
        }
    };
    static BEFORE_SEIZE: ExitHook = const { ExitHook };
    static AFTER_SEIZE: ExitHook = const { ExitHook };
}

/// The number of indexes ever given out, and those that came back.
static INDEXES: Lock<(usize, Vec<usize>)> = Lock::new((0, Vec::new()));

fn take_index() -> usize {
    let (count, free) = &mut *INDEXES.lock();
    free.pop().unwrap_or_else(|| std::mem::replace(count, *count + 1))
}

fn return_index(index: usize) {
    INDEXES.lock().1.push(index);
}

impl Local {
    fn start_exiting(&self) {
        if !self.exiting.replace(true) {
            self.borrowed.set(self.index.replace(NONE));
        }
    }
}

fn end_thread() {
    LOCAL.with(|local| {
        // A thread whose first call came from a key destructor has run no exit hook.
        local.start_exiting();
        return_index(local.borrowed.replace(NONE));
    });
}

/// seize takes a global mutex in its thread-local destructor. Two of these are registered around
/// that destructor, so that it runs inside a section and no child inherits the mutex locked.
struct ExitHook;

impl Drop for ExitHook {
    fn drop(&mut self) {
        LOCAL.with(|local| match local.exit_section.take() {
            Some(section) => drop(ManuallyDrop::into_inner(section)),
            None => {
                local.start_exiting();
                local.exit_section.set(Some(ManuallyDrop::new(ForkGuard::enter())));
            }
        });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tenure {
    Live,
    /// Exiting; the thread still has its index, or an outer call has borrowed one.
    Exiting,
    /// Exiting; this call has borrowed the index.
    Borrower,
}

/// The calling thread, for the length of one call.
pub(crate) struct Thread {
    index: usize,
    tenure: Tenure,
    _stays_here: PhantomData<*const ()>,
}

impl Thread {
    #[inline]
    pub fn current() -> Self {
        LiveThread::current().map_or_else(Self::register, |live| Self::new(live.index, Tenure::Live))
    }

    #[inline]
    fn new(index: usize, tenure: Tenure) -> Self {
        Self { index, tenure, _stays_here: PhantomData }
    }

    #[cold]
    fn register() -> Self {
        LOCAL.with(|local| {
            if !local.exiting.get() {
                let _guard = ForkGuard::enter();
                local.index.set(take_index());
                at_thread_end(end_thread);
                BEFORE_SEIZE.with(|_| ());
                static ANY: std::sync::LazyLock<seize::Collector> = std::sync::LazyLock::new(seize::Collector::new);
                drop(ANY.enter());
                AFTER_SEIZE.with(|_| ());
                Self::new(local.index.get(), Tenure::Live)
            } else if local.borrowed.get() == NONE {
                local.borrowed.set(take_index());
                Self::new(local.borrowed.get(), Tenure::Borrower)
            } else {
                Self::new(local.borrowed.get(), Tenure::Exiting)
            }
        })
    }

    /// A small number that no other running thread has. Later threads reuse it.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether thread-local values with destructors, such as seize's, may be gone.
    #[inline]
    pub fn is_exiting(&self) -> bool {
        self.tenure != Tenure::Live
    }
}

impl Drop for Thread {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn give_back() {
            return_index(LOCAL.with(|local| local.borrowed.replace(NONE)));
        }
        if self.tenure == Tenure::Borrower {
            give_back();
        }
    }
}

/// A [`Thread`] that has made a call before and is not exiting, so it has nothing to give back.
pub(crate) struct LiveThread(ManuallyDrop<Thread>);

impl LiveThread {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        let index = LOCAL.with(|local| local.index.get());
        (index != NONE).then(|| Self(ManuallyDrop::new(Thread::new(index, Tenure::Live))))
    }
}

impl std::ops::Deref for LiveThread {
    type Target = Thread;

    #[inline]
    fn deref(&self) -> &Thread {
        &self.0
    }
}

/// Names a thread, and is never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ThreadId(u64);

impl ThreadId {
    #[inline]
    pub fn current() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        LOCAL.with(|local| {
            if local.id.get() == 0 {
                local.id.set(NEXT.fetch_add(1, Ordering::Relaxed));
            }
            Self(local.id.get())
        })
    }
}
