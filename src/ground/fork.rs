//! Makes `fork` wait until no other thread holds, or waits for, one of our locks.
//!
//! Invariant: every lock is taken inside a [`ForkGuard`], and the process forks only while no other
//! thread is in one. So a child inherits every lock free and every structure whole, and has
//! nothing to unlock. A section therefore never blocks on anything but a lock, and runs no user code.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use super::CachePadded;
use super::primitives::thread_local;

const SHARDS: usize = 32;

/// How many threads are in a section, spread out so that threads seldom share a counter.
static INSIDE: [CachePadded<AtomicUsize>; SHARDS] = [const { CachePadded(AtomicUsize::new(0)) }; SHARDS];
static FORKING: CachePadded<AtomicBool> = CachePadded(AtomicBool::new(false));
static FORKS: AtomicU32 = AtomicU32::new(0);

struct Local {
    depth: Cell<usize>,
    counter: Cell<Option<&'static AtomicUsize>>,
}

thread_local! {
    static LOCAL: Local = const { Local { depth: Cell::new(0), counter: Cell::new(None) } };
}

impl Local {
    #[inline]
    fn counter(&self) -> &'static AtomicUsize {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        self.counter.get().unwrap_or_else(|| {
            let counter = &*INSIDE[NEXT.fetch_add(1, Relaxed) % SHARDS];
            self.counter.set(Some(counter));
            counter
        })
    }
}

/// Holds off `fork` while it lives. Sections nest.
pub(crate) struct ForkGuard(PhantomData<*const ()>);

impl ForkGuard {
    #[inline]
    pub fn enter() -> Self {
        LOCAL.with(|local| {
            if local.depth.replace(local.depth.get() + 1) == 0 {
                let counter = local.counter();
                counter.fetch_add(1, SeqCst);
                if FORKING.load(SeqCst) {
                    stand_back(counter);
                }
            }
        });
        Self(PhantomData)
    }

    /// Runs user code for a caller that holds no lock, but may be in a section that spans several.
    /// The code must not unwind.
    pub fn step_out(user_code: impl FnOnce()) {
        let is_inside = LOCAL.with(|local| local.depth.get() == 1);
        if is_inside {
            drop(Self(PhantomData));
        }
        user_code();
        if is_inside {
            std::mem::forget(Self::enter());
        }
    }
}

#[cold]
fn stand_back(counter: &AtomicUsize) {
    while FORKING.load(SeqCst) {
        counter.fetch_sub(1, Release);
        while FORKING.load(Relaxed) {
            std::thread::yield_now();
        }
        counter.fetch_add(1, SeqCst);
    }
}

impl Drop for ForkGuard {
    #[inline]
    fn drop(&mut self) {
        LOCAL.with(|local| {
            if local.depth.replace(local.depth.get() - 1) == 1 {
                local.counter().fetch_sub(1, Release);
            }
        });
    }
}

/// Which process this is, along a line of forks. What was made in another epoch may refer to
/// threads and descriptors that are not ours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

impl Default for ForkGeneration {
    fn default() -> Self {
        Self::current()
    }
}

/// Has `repair` run in each child, before `fork` returns there.
pub(crate) fn install(repair: fn()) {
    register_handlers();
    let _guard = ForkGuard::enter();
    REPAIR.get_or_init(|| repair);
}

/// Handlers that are registered early prepare last and repair first. So the program's own handlers
/// can wait for a thread that is calling us, and can call us in the child.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array.00101"))]
static AT_LOAD: extern "C" fn() = register_handlers;

extern "C" fn register_handlers() {
    // pthread_once, unlike `Once`, starts over in a child that was forked in mid call.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn register() {
        // Such a child has counted its fork if it inherited the handlers.
        if FORKS.load(Relaxed) == 0 {
            // SAFETY: the handlers are plain functions, and the library is never unloaded.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        }
    }
    // SAFETY: only pthread_once touches ONCE.
    unsafe { libc::pthread_once(&raw mut ONCE, register) };
}

static REPAIR: std::sync::OnceLock<fn()> = std::sync::OnceLock::new();

extern "C" fn before() {
    while FORKING.swap(true, SeqCst) {
        std::thread::yield_now();
    }
    LOCAL.with(|local| {
        // Other libraries' handlers may call us on this thread: the raised depth lets them in.
        let already_inside = local.depth.replace(local.depth.get() + 1) > 0;
        for counter in &INSIDE {
            let own = usize::from(already_inside && std::ptr::eq(&**counter, local.counter()));
            while counter.load(SeqCst) > own {
                std::thread::yield_now();
            }
        }
    });
}

extern "C" fn in_parent() {
    LOCAL.with(|local| local.depth.set(local.depth.get() - 1));
    FORKING.store(false, SeqCst);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    in_parent();
    // A thread that was standing back may have been counted at the instant of the fork.
    for counter in &INSIDE {
        counter.store(0, Relaxed);
    }
    LOCAL.with(|local| {
        if local.depth.get() > 0 {
            // A signal handler forked in mid section, so a lock may be ours. It can only exec.
            local.counter().store(1, Relaxed);
        } else if let Some(repair) = REPAIR.get() {
            repair();
        }
    });
}
