//! Sleeping until woken, or until a deadline.

use std::cell::Cell;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::fork::ForkGeneration;
use super::primitives::{Condvar, CondvarMutex};

/// A server on this machine answers within this time. Waking a processor that has gone idle takes about as long.
const SPIN: Duration = Duration::from_micros(100);
/// After a spin that got no answer, the thread does not spin for this many times that wait, up to a second.
const REST: u32 = 10;

thread_local! {
    static RESTS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// When a wait gives up.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    /// `timeout` from now; never, for `None` or a time past the clock's range.
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|at| at <= Instant::now())
    }

    /// The time until then, or `None` for never.
    pub fn left(self) -> Option<Duration> {
        self.0.map(|at| at.saturating_duration_since(Instant::now()))
    }

    pub fn earlier(self, other: Self) -> Self {
        Self(self.0.into_iter().chain(other.0).min())
    }
}

/// One thread's wake-up call. A wake that comes before the sleep is kept.
#[derive(Clone, Default)]
pub(crate) struct Parker(Arc<(CondvarMutex<bool>, Condvar)>, ForkGeneration);

impl Parker {
    /// Sleeps until [`wake`](Self::wake) or the deadline. Signal handlers do not end the sleep.
    pub fn sleep(&self, deadline: Deadline) {
        let (woken, changed) = &*self.0;
        let mut woken = woken.lock().unwrap_or_else(PoisonError::into_inner);
        while !*woken && !deadline.has_passed() {
            woken = match deadline.0 {
                None => changed.wait(woken).unwrap_or_else(PoisonError::into_inner),
                Some(at) => {
                    let left = at.saturating_duration_since(Instant::now());
                    changed.wait_timeout(woken, left).unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
        *woken = false;
    }

    /// Like [`sleep`](Self::sleep), for an answer that is on its way. While answers come quickly it spins for them.
    pub fn sleep_for_answer(&self, deadline: Deadline) {
        let start = Instant::now();
        let spins = RESTS_UNTIL.get().is_none_or(|end| end <= start);
        let end = deadline.earlier(Deadline(Some(start + SPIN)));
        while spins && !*self.0.0.lock().unwrap_or_else(PoisonError::into_inner) && !end.has_passed() {
            std::thread::yield_now();
        }
        self.sleep(deadline);
        let waited = start.elapsed();
        if spins && waited > SPIN {
            RESTS_UNTIL.set(Some(start + waited + (waited * REST).min(Duration::from_secs(1))));
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Does nothing to a sleeper that a fork left behind.
    pub fn wake(&self) {
        if self.1.is_current() {
            let (woken, changed) = &*self.0;
            *woken.lock().unwrap_or_else(PoisonError::into_inner) = true;
            changed.notify_one();
        }
    }
}

impl std::task::Wake for Parker {
    fn wake(self: Arc<Self>) {
        Parker::wake(&self);
    }
}
