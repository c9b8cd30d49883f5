//! Who reads the feeds: a thread that waits in `receive`, which spares it a wake-up, or else the bus's thread.
//!
//! One receiver at a time is the *lead*. It notes in the control memory whether it is looking at the feeds or sleeping.
//! While receivers keep coming back for more, the bus's thread only *watches*: once a millisecond it checks that they
//! still do.
//!
//! Invariant: whoever stops looking parks every feed, unless the bus's thread is looking or watching.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, TryLockError, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::reading::{Reading, Round};
use super::state::State;
use crate::broker::Source;
use crate::net::words::Attention;
use crate::sync::{CachePadded, Deadline, ThreadId};

const WATCH: Duration = Duration::from_millis(1);
/// Receivers are in mid stream once they have come back this often with hardly a wait.
const STREAK: u32 = 3;
/// A lead that has been woken this often with nothing for itself steps down. It only stands between the feeds and their
/// readers.
const WAKES_IN_VAIN: u32 = 16;
/// Each look at a stream costs its writer several cache misses. So a receiver that has caught up with one leaves this
/// long before the next, and the bus's thread sleeps for a little longer.
const GATHER: Duration = Duration::from_micros(10);
const THREAD_GATHER: Duration = Duration::from_micros(50);

thread_local! {
    static IS_READING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is delivering from the feeds of some bus, as it is when it calls a waker.
pub(super) fn is_reading() -> bool {
    IS_READING.get()
}

struct Feeds {
    reading: Reading,
    /// When a receiver last caught up with a stream.
    streamed_at: Option<Instant>,
}

pub(super) struct Readers {
    state: Arc<State>,
    feeds: CachePadded<Mutex<Option<Feeds>>>,
    /// The lead's thread, or 0.
    lead: AtomicU64,
    /// How often the lead has slept in its present wait.
    sleeps: AtomicU32,
    sleeper: Arc<Sleeper>,
    waker: Waker,
    /// How often receivers have come back with hardly a wait, since the bus's thread last asked.
    streak: AtomicU32,
    /// Whether a receiver's time has run out during a watch. It may now sleep elsewhere, as an event loop does.
    has_given_up: AtomicBool,
}

/// Wakes the lead for a message of this process's own.
struct Sleeper {
    state: Weak<State>,
    is_asleep: AtomicBool,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if let Some(state) = self.is_asleep.load(SeqCst).then(|| self.state.upgrade()).flatten() {
            state.control.attention.futex.fetch_add(1, Release);
            state.waits.wake_all(&state.control.attention.futex);
        }
    }
}

impl Readers {
    pub fn new(state: Arc<State>, reading: Reading) -> Self {
        let sleeper = Arc::new(Sleeper { state: Arc::downgrade(&state), is_asleep: false.into() });
        let feeds = CachePadded(Mutex::new(Some(Feeds { reading, streamed_at: None })));
        let (lead, sleeps, streak, has_given_up) = Default::default();
        Self { state, feeds, lead, sleeps, waker: sleeper.clone().into(), sleeper, streak, has_given_up }
    }

    /// Runs `work` on the feeds. Returns `None` if this member has left, if this thread is already reading (as inside a
    /// waker), or if another thread is reading and `waits` is false.
    #[inline]
    fn with_feeds<R>(&self, waits: bool, work: impl FnOnce(&mut Feeds) -> R) -> Option<R> {
        struct Over;
        impl Drop for Over {
            fn drop(&mut self) {
                IS_READING.set(false);
            }
        }
        let _over = (!IS_READING.replace(true)).then(|| Over)?;
        let mut feeds = match self.feeds.try_lock() {
            Ok(feeds) => feeds,
            Err(TryLockError::WouldBlock) if !waits => return None,
            Err(TryLockError::WouldBlock) => self.feeds.lock().unwrap_or_else(PoisonError::into_inner),
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        };
        feeds.as_mut().map(work)
    }

    /// Returns false if there is more to read.
    fn park(&self) -> bool {
        self.with_feeds(true, |feeds| feeds.reading.park()).unwrap_or(true)
    }

    fn attend(&self, clear: u32, set: u32) -> u32 {
        self.state.control.attention.attend(clear, set)
    }

    fn is_lead(&self) -> bool {
        self.lead.load(Relaxed) == ThreadId::current().number()
    }

    fn take_lead(&self) -> bool {
        let is_taken =
            !is_reading() && self.lead.compare_exchange(0, ThreadId::current().number(), Acquire, Relaxed).is_ok();
        if is_taken {
            self.sleeps.store(0, Relaxed);
            self.attend(0, Attention::RECEIVER_LOOKS);
        }
        is_taken
    }

    /// For the bus's thread: reads the feeds or watches the receivers. Returns when to come back, or `None` to sleep
    /// until woken. The thread keeps `watch_until` between calls.
    pub fn serve(&self, watch_until: &mut Option<Instant>, now: Instant) -> Option<Duration> {
        if self.has_given_up.swap(false, Acquire) {
            self.streak.store(0, Relaxed);
            *watch_until = None;
        }
        let was_watching = watch_until.take_if(|until| *until <= now).is_some();
        if watch_until.is_none() && self.streak.load(Relaxed) >= if was_watching { 1 } else { STREAK } {
            self.streak.store(0, Relaxed);
            self.attend(0, Attention::THREAD_LOOKS);
            *watch_until = Some(now + WATCH);
        }
        if let Some(until) = watch_until {
            return Some(*until - now);
        }
        match self.with_feeds(true, |feeds| feeds.reading.read())? {
            round @ (Round { has_more: true, .. } | Round { messages: 2.., .. }) => {
                self.attend(0, Attention::THREAD_LOOKS);
                Some(if round.has_more { Duration::ZERO } else { THREAD_GATHER })
            }
            _ => {
                self.attend(Attention::THREAD_LOOKS, 0);
                (!self.park()).then_some(Duration::ZERO)
            }
        }
    }

    /// Delivers the dormant feed, if there is one. If this thread cannot read now, the bus's thread does it.
    pub fn rouse(&self, waits: bool) {
        if self.with_feeds(waits, |feeds| feeds.reading.rouse()).is_none() {
            self.leave_rousing_to_thread();
        }
    }

    fn leave_rousing_to_thread(&self) {
        if self.state.has_dormant_feed.swap(false, SeqCst) {
            self.state.wake_thread();
        }
    }

    /// As [`Reading::begin_subscription`]. Returns false, having done nothing, if this thread cannot read now.
    pub fn between_arrivals(&self, subscribe: &mut dyn FnMut()) -> bool {
        self.with_feeds(true, |feeds| feeds.reading.begin_subscription(subscribe)).is_some()
    }

    pub fn close(&self) {
        let feeds = self.feeds.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(feeds);
    }
}

impl Source for Readers {
    fn fetch(&self) {
        self.with_feeds(false, |feeds| {
            let round = feeds.reading.read();
            if round.messages > 1 && !round.has_more {
                feeds.streamed_at = Some(Instant::now());
            }
        });
    }

    fn catch_up(&self) {
        match self.with_feeds(true, |feeds| feeds.reading.catch_up()) {
            Some(Round { messages: 0, .. }) => {}
            Some(_) => _ = self.streak.fetch_add(1, Relaxed),
            None => self.leave_rousing_to_thread(),
        }
    }

    fn enter(&self) {
        self.take_lead();
        if let Some(since) = self.with_feeds(false, |feeds| feeds.streamed_at.take()).flatten() {
            while since.elapsed() < GATHER {
                std::thread::yield_now();
            }
        }
    }

    fn sleep(&self, deadline: Deadline, arm: &mut dyn FnMut(&Waker) -> bool) -> bool {
        if !self.is_lead() && !self.take_lead() {
            return false;
        } else if self.sleeps.fetch_add(1, Relaxed) >= WAKES_IN_VAIN {
            self.leave(false);
            return false;
        }
        let futex = &self.state.control.attention.futex;
        let wake_ups = futex.load(Acquire);
        self.attend(Attention::RECEIVER_LOOKS, Attention::RECEIVER_SLEEPS);
        if self.park() {
            self.sleeper.is_asleep.store(true, SeqCst);
            if arm(&self.waker) {
                self.state.waits.sleep(futex, wake_ups, deadline.left());
            }
            self.sleeper.is_asleep.store(false, Relaxed);
        }
        let attention = self.attend(Attention::RECEIVER_SLEEPS, Attention::RECEIVER_LOOKS);
        if attention & Attention::THREAD_LOOKS != 0 && deadline.has_passed() {
            self.has_given_up.store(true, Release);
            self.state.wake_thread();
        }
        true
    }

    fn leave(&self, was_brief: bool) {
        if !self.is_lead() {
            return;
        }
        let streak = if was_brief { self.streak.load(Relaxed).saturating_add(1) } else { 0 };
        self.streak.store(streak, Relaxed);
        let is_watched = self.attend(Attention::RECEIVER_LOOKS, 0) & Attention::THREAD_LOOKS != 0;
        if !is_watched && (streak >= STREAK || !self.park()) {
            self.attend(0, Attention::THREAD_LOOKS);
            self.state.wake_thread();
        }
        self.lead.store(0, Release);
    }
}
