//! Stands in for `membarrier` and the compiler fence that it pairs with.
//!
//! Of one such light fence and one heavy fence, either happens before the other. Two light fences
//! order nothing, and nor does a light fence with an ordinary one.

use std::cell::Cell;
use std::sync::atomic::Ordering::{self, Acquire, Release};

use loom::sync::atomic::AtomicU8;

/// Whom a thread can fence, on the system that is modelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fences {
    EveryThread,
    OwnThread,
}

std::thread_local! {
    // All of a model's threads run on the thread of its test.
    static CHOSEN: Cell<Fences> = const { Cell::new(Fences::OwnThread) };
}

loom::lazy_static! {
    static ref LIGHT: AtomicU8 = AtomicU8::new(0);
    static ref HEAVY: AtomicU8 = AtomicU8::new(0);
}

impl Fences {
    pub fn choose(self) {
        CHOSEN.set(self);
    }

    pub fn chosen() -> Self {
        CHOSEN.get()
    }
}

pub(crate) fn can_fence_all_threads() -> bool {
    // A broker asks as it is made. Left until later, making these would order the racing threads.
    let _ = (&*LIGHT, &*HEAVY);
    CHOSEN.get() == Fences::EveryThread
}

pub(crate) fn fence_all_threads() -> bool {
    assert_eq!(CHOSEN.get(), Fences::EveryThread);
    pair(&HEAVY, &LIGHT);
    true
}

pub(crate) fn compiler_fence(_: Ordering) {
    if CHOSEN.get() == Fences::EveryThread {
        pair(&LIGHT, &HEAVY);
    }
}

/// Updates, unlike loads, always see the newest value.
fn pair(own: &AtomicU8, other: &AtomicU8) {
    own.fetch_add(0, Release);
    other.fetch_add(0, Acquire);
}
