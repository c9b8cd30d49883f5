//! Frees what the writer has unlinked, once no publisher can still be reading it.
//!
//! Invariant: a pointer that a reader got from [`Pin::load`] stays valid until that pin drops,
//! provided that the writer retires it only after making it unreachable. Retired values drop on
//! any thread and under any lock, so their destructors must run no user code.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::ground::fork::ForkGuard;
use crate::ground::primitives::atomic::{AtomicPtr, AtomicUsize};
use crate::ground::primitives::{Collector, Guard, LocalGuard, OwnedGuard, boxed};
use crate::ground::{CachePadded, LiveThread, Thread};

/// Handing a batch over interrupts every running thread, so batches are large.
const BATCH_VALUES: usize = 1024;
const BATCH_BYTES: usize = 128 << 10;

pub(crate) struct Reclaimer {
    collector: AtomicPtr<Collector>,
    retired_bytes: CachePadded<AtomicUsize>,
}

fn new_collector() -> *mut Collector {
    let _guard = ForkGuard::enter();
    Box::into_raw(Box::new(Collector::new().batch_size(BATCH_VALUES)))
}

impl Reclaimer {
    pub fn new() -> Self {
        Self { collector: AtomicPtr::new(new_collector()), retired_bytes: CachePadded::default() }
    }

    #[inline]
    fn collector(&self) -> &Collector {
        // SAFETY: a collector is freed only by `drop`.
        unsafe { &*self.collector.load(Relaxed) }
    }

    #[inline]
    pub fn pin<'a>(&'a self, thread: &'a Thread) -> Pinned<'a, impl Sized> {
        let live = (!thread.is_exiting()).then(|| self.collector().enter());
        let exiting = live.is_none().then(|| Box::new(ExitingGuard::new(self.collector())));
        Pinned((live, exiting), Pin(PhantomData))
    }

    /// [`pin`](Self::pin) for the fast path, small enough to stay in registers.
    #[inline(always)]
    pub fn pin_live<'a>(&'a self, _: &'a LiveThread) -> Pinned<'a, LocalGuard<'a>> {
        Pinned(self.collector().enter(), Pin(PhantomData))
    }

    /// Drops the box at `value` after the readers that are pinned now. `bytes` is roughly the
    /// memory that this gives back.
    ///
    /// # Safety
    /// `value` came from `Box::into_raw`, is retired once, and new readers cannot reach it.
    pub unsafe fn retire_box<T: Send + 'static>(&self, value: *mut T, bytes: usize) {
        // SAFETY: by the caller.
        unsafe { self.retire(value, bytes, boxed) }
    }

    /// Keeps this reference for as long as the readers that are pinned now.
    pub fn retire_arc<T: Send + Sync + 'static>(&self, value: Arc<T>, bytes: usize) {
        unsafe fn release<T>(value: *mut T, _: &Collector) {
            // SAFETY: the pointer came from `Arc::into_raw`, below.
            drop(unsafe { Arc::from_raw(value) });
        }
        // SAFETY: the reference is ours to give up.
        unsafe { self.retire(Arc::into_raw(value).cast_mut(), bytes, release) }
    }

    unsafe fn retire<T>(&self, value: *mut T, bytes: usize, free: unsafe fn(*mut T, &Collector)) {
        let retired = self.retired_bytes.load(Relaxed) + bytes;
        let flush = retired >= BATCH_BYTES;
        self.retired_bytes.store(if flush { 0 } else { retired }, Relaxed);

        let thread = Thread::current();
        if thread.is_exiting() {
            let guard = ExitingGuard::new(self.collector());
            // SAFETY: by the caller.
            unsafe { guard.0.defer_retire(value, free) };
            if flush {
                guard.0.flush();
            }
        } else if flush {
            let guard = self.collector().enter();
            // SAFETY: by the caller.
            unsafe { guard.defer_retire(value, free) };
            guard.flush();
        } else {
            // SAFETY: by the caller.
            unsafe { self.collector().retire(value, free) };
        }
    }

    /// Forgets the pins of the threads that a fork left behind, which would hold up all freeing
    /// for ever. What they held up so far is leaked.
    ///
    /// # Safety
    /// The process has one thread, and that thread holds no pin of this reclaimer.
    pub unsafe fn forget_pins(&self) {
        self.collector.store(new_collector(), Relaxed);
    }
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        // SAFETY: it came from `new_collector`, and pins borrow `self`.
        drop(unsafe { Box::from_raw(*self.collector.get_mut()) });
    }
}

/// Proof that the writer frees nothing which this thread can see, for as long as it is borrowed.
pub(crate) struct Pin<'a>(PhantomData<&'a *const ()>);

impl Pin<'_> {
    /// Loads a pointer that stays valid while this pin is borrowed.
    #[inline]
    pub fn load<T>(&self, pointer: &AtomicPtr<T>) -> *mut T {
        pointer.load(SeqCst)
    }
}

/// Holds a [`Pin`] until it is dropped.
pub(crate) struct Pinned<'a, G>(G, Pin<'a>);

impl<'a, G> std::ops::Deref for Pinned<'a, G> {
    type Target = Pin<'a>;

    #[inline]
    fn deref(&self) -> &Pin<'a> {
        &self.1
    }
}

/// A guard that needs no thread-local value. It takes seize's global mutex at both ends.
struct ExitingGuard<'a>(ManuallyDrop<OwnedGuard<'a>>);

impl<'a> ExitingGuard<'a> {
    #[cold]
    fn new(collector: &'a Collector) -> Self {
        let _guard = ForkGuard::enter();
        Self(ManuallyDrop::new(collector.enter_owned()))
    }
}

impl Drop for ExitingGuard<'_> {
    #[cold]
    fn drop(&mut self) {
        let _guard = ForkGuard::enter();
        // SAFETY: the guard is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
