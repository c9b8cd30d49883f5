//! The one rule for a message that finds a cursor full.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::cursor::{Cursor, State};
use super::patience::{Holdup, Mode, Patience};
use super::spans::Span;
use super::{Overflow, Queued, Receiver};
use crate::Error;
use crate::message::{Envelope, Gap};

/// Each publisher in [`Mode::Insists`] can take a client a little past its bound. However many they are, the client
/// holds at most this many bytes beyond four times the bound.
const MOST_INSISTED_BYTES: usize = 256 << 20;

/// A message that has waited this long claims the room that it needs, or smaller messages could starve it.
const CLAIM_AFTER: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Take,
    DropOldest,
    DropNew,
    CutOff,
    /// The publisher waits, and looks again after this time.
    Wait(Duration),
    /// Only the publisher's own thread could make room.
    CannotWait,
    Closed,
}

/// An event in a client's cursor, on which the broker acts once it holds no lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum News {
    /// The cursor was armed, and a receive would no longer wait.
    Readable,
    /// The client has overflowed under `disconnect`.
    CutOff,
    /// The client has lost this many messages, although its policy is `block`.
    Lost(u64),
    /// The client's losses are due to be reported. `dropped` is its total so far.
    Report { dropped: u64, is_stalled: bool },
    /// The client has taken a message from another member of a bus, and has no room for the next.
    Full,
}

/// How hard a `block` client presses back on publishers in other processes.
#[cfg(feature = "ipc")]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    /// Only publishers that are themselves readers may go on.
    Full,
    PastReserve,
}

impl<R: Receiver> Cursor<R> {
    /// Says what becomes of one more message. The cursor has caught up.
    pub(super) fn judge(
        &self,
        state: &mut State<R>,
        envelope: &Envelope<'_>,
        receiver: &R,
        patience: &Patience<'_>,
    ) -> Verdict {
        let address = if receiver.is_named_in_span() { std::ptr::from_ref(receiver).addr() } else { 0 };
        let own = Queued::one(envelope, receiver.pattern());
        let claimed = state.claimed as usize;
        self.end_streak_unless_room(state, own.plus(Queued { messages: 0, bytes: claimed }));
        let mut after = state.spans.queued_beside(envelope, address).plus(own);
        if own.bytes < claimed && !patience.is_reader && matches!(patience.mode, Mode::Waits | Mode::Tries) {
            after.bytes += claimed;
        }
        let verdict = self.judge_total(state, after, patience);
        match verdict {
            Verdict::Wait(_) if patience.waited >= CLAIM_AFTER => state.claimed = claimed.max(own.bytes) as u32,
            Verdict::Wait(_) => {}
            // Whoever made the claim may have given up, so it also ends when the cursor has run empty.
            _ if own.bytes >= claimed || after.messages == 1 || state.progress.is_stalled => state.claimed = 0,
            _ => {}
        }
        verdict
    }

    /// Like [`judge`](Self::judge), given the total that would wait `after` the message.
    pub(super) fn judge_total(&self, state: &mut State<R>, after: Queued, patience: &Patience<'_>) -> Verdict {
        if state.ended.is_some() {
            return Verdict::Closed;
        }
        state.progress.look_at_pulse(&self.readers);
        if self.options.holds(after) {
            return Verdict::Take;
        }
        state.progress.note_full();
        match self.options.policy() {
            Overflow::DropOldest => Verdict::DropOldest,
            Overflow::DropNewest => Verdict::DropNew,
            Overflow::Disconnect => Verdict::CutOff,
            Overflow::Block => self.judge_block(state, after, patience),
        }
    }

    fn judge_block(&self, state: &mut State<R>, after: Queued, patience: &Patience<'_>) -> Verdict {
        let Some(retry_in) = self.time_to_stall(state) else { return Verdict::DropOldest };
        let is_own = patience.mode == Mode::Waits && self.readers.is_only_this_thread(self.options.block_timeout);
        match patience.mode {
            Mode::Never => Verdict::DropOldest,
            Mode::Insists if self.is_flooded(after) => Verdict::DropOldest,
            Mode::Insists | Mode::Paced => Verdict::Take,
            _ if (patience.is_reader || is_own) && self.options.holds(after.divided_by(2)) => Verdict::Take,
            _ if is_own => Verdict::CannotWait,
            _ => Verdict::Wait(retry_in),
        }
    }

    fn is_flooded(&self, queued: Queued) -> bool {
        queued.messages > 4
            && queued.bytes > self.options.max_bytes.saturating_mul(4).saturating_add(MOST_INSISTED_BYTES)
    }

    fn time_to_stall(&self, state: &mut State<R>) -> Option<Duration> {
        // A mailbox on an event loop often serves one browser, and one slow browser must not slow a whole site.
        let must_recover = self.options.overflow.is_none() && self.is_on_loop.load(Relaxed);
        state.progress.time_to_stall(&self.readers, self.options.block_timeout, must_recover)
    }

    /// Has the publisher woken when there may be room.
    pub(super) fn hold_up(state: &mut State<R>, receiver: &R, patience: &Patience<'_>, retry_in: Duration) -> Holdup {
        patience.sign_up(&mut state.publishers);
        const DEEP: usize = 32 << 10;
        let is_deep = state.spans.queued.messages > DEEP;
        Holdup {
            is_deep,
            ..Holdup::new(patience, retry_in, &mut state.progress.has_been_named, || receiver.describe())
        }
    }

    /// Acts on any verdict but `Wait`, for the messages in the span that `span` makes. Returns whether they are queued.
    /// The cursor follows no audience. `is_crowd` says that there are too many cursors to trim each one exactly.
    pub(super) fn apply(
        &self,
        state: &mut State<R>,
        verdict: Verdict,
        is_crowd: bool,
        span: impl FnOnce() -> Span<R>,
        tell: &mut impl FnMut(News),
    ) -> bool {
        let is_queued = matches!(verdict, Verdict::Take | Verdict::DropOldest | Verdict::CannotWait);
        if is_queued {
            if std::mem::take(&mut state.owes_gap) {
                state.spans.add_gap(Gap::UNKNOWN);
            }
            if state.spans.queued.messages == 0 {
                state.progress.start_waiting();
            }
            self.count_dropped(state.spans.push(span()).into());
        }
        match verdict {
            Verdict::DropOldest => self.drop_oldest(state, is_crowd, tell),
            Verdict::DropNew => {
                state.spans.add_gap(Gap::of(1));
                self.count_dropped(1);
            }
            Verdict::CutOff => {
                state.ended = Some(Error::Overflow);
                self.count_dropped(1);
                tell(News::CutOff);
            }
            Verdict::Closed => self.count_dropped((state.ended == Some(Error::Overflow)).into()),
            Verdict::Take | Verdict::CannotWait | Verdict::Wait(_) => {}
        }
        self.announce(state, tell);
        is_queued
    }

    fn drop_oldest(&self, state: &mut State<R>, is_crowd: bool, tell: &mut impl FnMut(News)) {
        let is_chosen = self.options.policy() == Overflow::DropOldest;
        let (before, must_report) = (self.dropped_so_far(), !is_chosen && state.progress.report_pace.may_report());
        state.is_untrimmed = true;
        if !self.options.latest && !must_report && (is_chosen || (is_crowd && state.progress.is_stalled)) {
            self.trim_whole_spans(state);
        } else {
            self.trim(state);
        }
        if !is_chosen {
            tell(News::Lost(self.dropped_so_far() - before));
        }
        if must_report {
            tell(News::Report { dropped: self.dropped_so_far(), is_stalled: state.progress.is_stalled });
        }
    }

    /// Whether one more message fits. If not, `waker` is woken when the reader has taken something. It is for a client
    /// whose only sender can hold messages back.
    #[allow(dead_code, reason = "only presence holds messages back")]
    pub fn has_room_for(&self, envelope: &Envelope<'_>, pattern: Option<&[u8]>, waker: &std::task::Waker) -> bool {
        let state = &mut *self.lock();
        self.catch_up(state);
        let has_room =
            state.ended.is_some() || self.options.holds(state.spans.queued.plus(Queued::one(envelope, pattern)));
        if !has_room {
            state.progress.note_full();
            Patience { waker: Some(waker), ..Patience::new(Mode::Tries) }.sign_up(&mut state.publishers);
        }
        has_room
    }

    pub(super) fn tell_if_full(&self, state: &State<R>, tell: &mut impl FnMut(News)) {
        if self.options.policy() == Overflow::Block && self.options.is_full(state.spans.queued) {
            tell(News::Full);
        }
    }

    /// Disarms a cursor that has become readable.
    pub(super) fn announce(&self, state: &mut State<R>, tell: &mut impl FnMut(News)) {
        if self.is_armed() && self.has_news(state) {
            self.is_armed.store(false, Relaxed);
            tell(News::Readable);
        }
    }

    /// Whether publishers in other processes must wait for this client, and if so when to ask again at the latest.
    /// `waker` is then woken when the reader takes something.
    #[cfg(feature = "ipc")]
    pub fn pressure(&self, waker: &std::task::Waker) -> Option<(Pressure, Duration)> {
        let state = &mut *self.lock_to_add();
        self.catch_up(state);
        if self.options.is_full(state.spans.queued) {
            self.end_streak(state);
        }
        state.progress.look_at_pulse(&self.readers);
        if state.ended.is_some() || !self.options.is_full(state.spans.queued) {
            return None;
        }
        state.progress.note_full();
        let retry_in = self.time_to_stall(state)?;
        Patience { waker: Some(waker), ..Patience::new(Mode::Tries) }.sign_up(&mut state.publishers);
        // Two members that publish to each other can each have a whole bound's worth on its way. The reserve must be
        // larger than that, or both would wait.
        let is_past_reserve = self.options.is_full(state.spans.queued.divided_by(4)) && state.spans.queued.messages > 3;
        Some((if is_past_reserve { Pressure::PastReserve } else { Pressure::Full }, retry_in))
    }

    /// For a `block` client: whether it is full, and whether it has stalled.
    #[allow(dead_code, reason = "only the list of peers asks")]
    pub fn condition(&self) -> (bool, bool) {
        let state = &mut *self.lock();
        self.catch_up(state);
        state.progress.look_at_pulse(&self.readers);
        let is_patient = state.ended.is_none() && self.options.policy() == Overflow::Block;
        let is_full = is_patient && self.options.is_full(state.spans.queued);
        if is_full {
            state.progress.note_full();
            self.time_to_stall(state);
        }
        (is_full, is_patient && state.progress.is_stalled)
    }
}

/// The span in which `receiver` gets `records`.
pub(super) fn span_for<R: Receiver>(
    receiver: &Arc<R>,
    records: crate::message::Records,
    position: u64,
    rank: u32,
) -> Span<R> {
    Span { records, receiver: receiver.is_named_in_span().then(|| receiver.clone()), position, rank, gap: Gap::NONE }
}
