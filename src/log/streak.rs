//! A streak: one thread's right to take the messages of a cursor's first span one by one, without the cursor's lock.
//!
//! The thread reads its own copy of the span, and says how far it has got. Whoever locks the cursor catches up with
//! that, so a publisher can add messages meanwhile. Whoever removes messages, or waits for room, first ends the streak.
//!
//! Invariant: a streak never takes the span's last message, so a cursor becomes empty only under its lock.

use std::sync::atomic::Ordering::Relaxed;

use super::cursor::{Cursor, State};
use super::spans::Span;
use super::{Overflow, Queued, Receiver};
use crate::message::record::Mark;
use crate::message::{Gap, OwnedMessage};
use crate::sync::biased::BiasedLock;
use crate::sync::fork::ForkGuard;
use crate::sync::primitives::atomic::AtomicU64;
use crate::sync::primitives::tick;
use crate::sync::{Locked, Thread};

/// Another thread pays microseconds to end a streak, so one begins only after this many receives in a row by one thread.
const RUN: u16 = if cfg!(any(pubsub_model, fuzzing)) { 1 } else { 1024 };
/// It is not worth beginning for a span with fewer messages.
const LEAST: usize = if cfg!(any(pubsub_model, fuzzing)) { 4 } else { 16 };

pub(super) struct Streak<R> {
    span: BiasedLock<Option<Span<R>>>,
    /// The packed mark before the first message that has not been taken.
    next: AtomicU64,
    /// The time at which the streak last took a message.
    taken_at: AtomicU64,
}

/// The low bits of the index of the thread that received last, and how often it has in a row.
#[derive(Default)]
pub(super) struct Run(u8, u16);

impl<R: Receiver> Cursor<R> {
    /// The next message, if this thread has a streak.
    #[inline(always)]
    pub fn take_in_streak(&self) -> Option<OwnedMessage> {
        let streak = self.streak.get()?;
        let thread = Thread::known().filter(|_| self.readers.last_is_this_thread())?;
        let _no_fork = ForkGuard::enter();
        // SAFETY: the index is this thread's, and nothing here takes the lock again.
        let mut span = unsafe { streak.span.lock_if_favoured(thread.index()) }?;
        let span = span.as_mut().filter(|span| span.records.count() > 1)?;
        let record = span.records.front()?;
        let (message, next) = (OwnedMessage::new(&record.envelope, span.pattern()), record.next);
        span.records.advance(next);
        streak.next.store(next.pack(), Relaxed);
        streak.taken_at.store(tick(), Relaxed);
        Some(message)
    }

    /// Call it after a receive of one message, with no publisher waiting.
    #[inline(always)]
    pub(super) fn count_towards_streak(&self, state: &mut State<R>) {
        let Some(thread) = Thread::known() else { return };
        let Run(last, count) = state.run;
        state.run = Run(thread.index() as u8, if last == thread.index() as u8 { count.saturating_add(1) } else { 1 });
        if state.run.1 >= RUN && state.spans.queued.messages >= LEAST {
            self.begin_streak(state, &thread);
        }
    }

    #[inline(never)]
    fn begin_streak(&self, state: &mut State<R>, thread: &Thread) {
        let Some(first) = state.spans.first().filter(|first| first.records.count() >= LEAST) else { return };
        // A streak cannot note that a full or stalled cursor is half empty again, so none begins that would get there.
        let recovers =
            state.progress.has_been_full() && self.options.is_half_empty(state.spans.queued.minus(first.queued()));
        let (start, end) = first.records.marks();
        let is_plain = self.options.policy() == Overflow::Block && first.gap == Gap::NONE;
        // Another process's marks may be too large to pack. After a refusal, the next try comes a few receives later.
        if !is_plain || recovers || Mark::unpack(end.pack()) != end {
            state.run.1 = RUN.saturating_sub(LEAST as u16);
            return;
        }
        let new = || Box::new(Streak { span: BiasedLock::new(None), next: 0.into(), taken_at: 0.into() });
        let streak = self.streak.get_or_init(new);
        // SAFETY: the index is this thread's, which is not in `take_in_streak`.
        let Some(mut span) = (unsafe { streak.span.lock_and_favour(thread.index()) }) else {
            state.run.1 = 0;
            return;
        };
        *span = Some(Span { records: first.records.clone(), receiver: first.receiver.clone(), ..*first });
        streak.next.store(start.pack(), Relaxed);
        state.has_streak = true;
    }

    /// Locks the cursor, and lets a streak go on. The caller removes no message.
    #[inline(always)]
    pub(super) fn lock_to_add(&self) -> Locked<'_, State<R>> {
        let mut state = self.state.lock();
        if state.has_streak {
            self.catch_up_with_streak(&mut state);
        }
        state
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Locked<'_, State<R>> {
        let mut state = self.state.lock();
        self.end_streak(&mut state);
        state
    }

    /// In a forked child, has the next receive take the lock, which shows that the child has a reader.
    pub fn forget_streak(&self) {
        self.streak.get().inspect(|_| drop(self.lock()));
    }

    /// Ends a streak unless `more` surely fits, so that overflow is judged on an exact count.
    #[inline(always)]
    pub(super) fn end_streak_unless_room(&self, state: &mut State<R>, more: Queued) {
        if state.has_streak && !self.options.holds(state.spans.queued.plus(more)) {
            self.end_streak(state);
        }
    }

    #[inline(always)]
    pub(super) fn end_streak(&self, state: &mut State<R>) {
        if state.has_streak {
            self.take_span_back(state);
        }
    }

    #[inline(never)]
    fn take_span_back(&self, state: &mut State<R>) {
        let (streak, thread) = (self.streak.get().expect("it has a streak"), Thread::current());
        // SAFETY: as in `begin_streak`.
        *unsafe { streak.span.lock(thread.index()) } = None;
        self.catch_up_with_streak(state);
        state.has_streak = false;
        if state.run.0 != thread.index() as u8 {
            state.run.1 = 0;
        }
    }

    fn catch_up_with_streak(&self, state: &mut State<R>) {
        let streak = self.streak.get().expect("it has a streak");
        state.spans.take_with(|first| first.records.advance(Mark::unpack(streak.next.load(Relaxed))));
        state.progress.note_at(streak.taken_at.load(Relaxed));
    }
}
