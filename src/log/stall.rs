//! Who reads a cursor, and whether they have stalled.
//!
//! Times are those of the coarse clock, in milliseconds, because a reader looks at it for each receive.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::sync::fork::ForkGeneration;
use crate::sync::primitives::tick;
use crate::sync::{Lock, ThreadId};

/// The threads that are waiting in a publish, each with the time by which it will have looked again.
static WAITING: Lock<Vec<(u64, u64)>> = Lock::new(Vec::new());

fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// Notes that this thread is waiting in a publish, for `time` at most. Meanwhile the clients that this thread reads get
/// twice their timeout before they stall.
pub(crate) fn note_waiting(time: Duration) {
    const TO_WAKE_UP: u64 = 200;
    let (thread, now, mut waiting) = (ThreadId::current().number(), tick(), WAITING.lock());
    waiting.retain(|&(other, until)| other != thread && until > now);
    waiting.push((thread, now.saturating_add(millis(time)).saturating_add(TO_WAKE_UP)));
}

/// What readers show of themselves without a lock. All the clients of one backlog share one.
#[derive(Default)]
pub(crate) struct Readers {
    /// The thread that read last.
    last: AtomicU64,
    /// When the reading thread last changed, or 0 if it never has.
    other_at: AtomicU64,
    /// It changes with each callback, since those run after their messages have left the cursor.
    pulse: AtomicU32,
    /// The fork generation of the last process in which a reader looked for messages.
    present_in: AtomicU32,
}

impl Readers {
    /// Notes that this thread reads. Returns whether another was the last to, or none has.
    #[inline(always)]
    pub fn note_thread(&self) -> bool {
        let thread = ThreadId::current().number();
        let is_new = self.last.load(Relaxed) != thread;
        if is_new && self.last.swap(thread, Relaxed) != 0 {
            self.other_at.store(tick(), Relaxed);
        }
        is_new
    }

    /// Notes that this process has a reader, which may not have had a message yet.
    pub fn note_present(&self) {
        self.present_in.store(ForkGeneration::current().number(), Relaxed);
    }

    #[inline(always)]
    pub fn beat(&self) {
        self.pulse.store(self.pulse.load(Relaxed).wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    pub fn last_is_this_thread(&self) -> bool {
        self.last.load(Relaxed) == ThreadId::current().number()
    }

    /// Whether this thread reads, and no other has for `time`.
    pub fn is_only_this_thread(&self, time: Duration) -> bool {
        let other_at = self.other_at.load(Relaxed);
        self.last_is_this_thread() && (other_at == 0 || tick().saturating_sub(other_at) > millis(time))
    }

    fn is_waiting_in_publish(&self, now: u64) -> bool {
        let last = self.last.load(Relaxed);
        !self.last_is_this_thread() && WAITING.lock().iter().any(|&(thread, until)| thread == last && until > now)
    }
}

/// How a `block` cursor's reader is getting on.
#[derive(Default)]
pub(super) struct Progress {
    /// When a message was last taken, or last arrived in an empty cursor.
    at: u64,
    pulse: u32,
    /// A forked child has no reader to wait for, until one of its own threads reads.
    made_in: ForkGeneration,
    /// When it was first found full, since it was last half empty.
    full_at: Option<NonZeroU64>,
    pub is_stalled: bool,
    /// Whether a publisher has been told that this holds it up.
    pub has_been_named: bool,
    pub report_pace: ReportPace,
}

impl Progress {
    #[inline(always)]
    pub fn note(&mut self) {
        (self.at, self.made_in) = (tick(), ForkGeneration::current());
    }

    pub fn note_at(&mut self, taken_at: u64) {
        self.at = self.at.max(taken_at);
    }

    /// A message has come where none was waiting.
    pub fn start_waiting(&mut self) {
        self.at = tick();
    }

    pub fn look_at_pulse(&mut self, readers: &Readers) {
        if std::mem::replace(&mut self.pulse, readers.pulse.load(Relaxed)) != self.pulse {
            self.at = tick();
        }
    }

    #[inline(always)]
    pub fn has_been_full(&self) -> bool {
        self.full_at.is_some()
    }

    pub fn note_full(&mut self) {
        self.full_at.get_or_insert_with(|| NonZeroU64::new(tick()).unwrap_or(NonZeroU64::MIN));
    }

    pub fn note_half_empty(&mut self) {
        (self.full_at, self.is_stalled, self.has_been_named) = (None, false, false);
    }

    /// For a full cursor: how long a publisher may sleep before it looks again, or `None` once the reader has stalled.
    /// With `must_recover`, the reader also stalls if it does not get back to half empty within `timeout`.
    pub fn time_to_stall(&mut self, readers: &Readers, timeout: Duration, must_recover: bool) -> Option<Duration> {
        let (now, timeout) = (tick(), millis(timeout));
        let since = self.full_at.filter(|_| must_recover).map_or(self.at, |full_at| full_at.get().min(self.at));
        let passed = now.saturating_sub(since);
        let is_excused = !self.is_stalled && passed >= timeout && readers.is_waiting_in_publish(now);
        let left = timeout.saturating_mul(if is_excused { 2 } else { 1 }).saturating_sub(passed);
        let has_reader =
            self.made_in.is_current() || readers.present_in.load(Relaxed) == ForkGeneration::current().number();
        self.is_stalled |= left == 0 || !has_reader;
        // The pulse says that there has been progress, but not when. So it is looked at several times.
        (!self.is_stalled).then(|| Duration::from_millis(left.min(timeout / 8).max(1)))
    }
}

/// Spaces out reports of loss. While losses go on, the pauses between reports double from a second to an hour.
#[derive(Default)]
// Every client has one, so it is kept small.
#[repr(Rust, packed(4))]
pub(crate) struct ReportPace {
    /// The earliest time for the next report.
    due: u64,
    /// The length of the pause that ends at `due`.
    pause: u32,
}

impl ReportPace {
    /// Whether to report a loss now. If so, the next pause begins.
    pub fn may_report(&mut self) -> bool {
        const PAUSES: (u32, u32) = (1000, 3_600_000);
        let now = tick();
        let Some(overdue) = now.checked_sub(self.due) else { return false };
        let goes_on = overdue < u64::from(self.pause);
        self.pause = if goes_on { PAUSES.1.min(self.pause * 2) } else { PAUSES.0 };
        self.due = now + u64::from(self.pause);
        true
    }
}
