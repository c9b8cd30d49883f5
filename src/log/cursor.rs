//! One client's place in the log, and its reader's side of it.
//!
//! Invariant: a cursor starts and stops following an audience only under the log's lock, which is taken before the
//! cursor's own. An armed cursor follows none, so the next message for it is handed over one by one, and wakes its reader.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use super::spans::{Span, Spans};
use super::stall::{Progress, Readers};
use super::streak::{Run, Streak};
use super::{MailboxOptions, Overflow, Queued, Receiver};
use crate::Error;
use crate::message::{Envelope, Gap};
use crate::sync::primitives::atomic::{AtomicBool, AtomicU64};
use crate::sync::{Lock, Locked, rare};

// What a reader writes comes last.
#[repr(C)]
pub(crate) struct Cursor<R> {
    pub options: MailboxOptions,
    pub readers: Arc<Readers>,
    /// Whether the next message is to wake the reader. It changes under the log's lock.
    pub(super) is_armed: AtomicBool,
    /// Whether the reader is told of gaps.
    pub marks_gaps: AtomicBool,
    /// Whether an event loop reads it.
    pub is_on_loop: AtomicBool,
    dropped: AtomicU64,
    /// The count for the whole log.
    all_dropped: Arc<AtomicU64>,
    pub(super) streak: OnceLock<Box<Streak<R>>>,
    /// It is locked through [`lock`](Self::lock) or [`lock_to_add`](Self::lock_to_add).
    pub(super) state: Lock<State<R>>,
}

pub(super) struct State<R> {
    pub spans: Spans<R>,
    pub following: Option<Following>,
    /// Whether the spans may exceed the bounds. If so, the oldest messages are dropped before anybody reads or counts
    /// them.
    pub is_untrimmed: bool,
    /// Whether the client's subscriptions have been out of force, so that a gap must come before its next message.
    pub owes_gap: bool,
    pub ended: Option<Error>,
    /// Whether a thread may be taking from the first span without the lock.
    pub has_streak: bool,
    pub run: Run,
    /// The position of a message for which the publisher must wait. If the message also matched other subscriptions of
    /// this client, those deliveries wait too, which keeps their order.
    pub held_at: u64,
    /// The bytes that smaller messages must leave free for a large message that has been waiting for room.
    pub claimed: u32,
    pub progress: Progress,
    /// Those who wait for room.
    pub publishers: Vec<Waker>,
    /// When the reader last found several new messages at once.
    streamed_at: Option<Instant>,
}

/// The key of the audience whose chunk a cursor's last span grows with, and the client's place among its members.
// Every client has one, so it is kept small.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(super) struct Following(pub u64, pub u32);

/// Why a reader gets no message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nothing {
    Empty,
    /// A gap comes first. It has been taken.
    Gap(Gap),
    /// The reader has caught up with a stream, of which it last saw more at this time.
    CaughtUp(Instant),
    Ended(Error),
}

/// A cursor that is locked for reading. Dropping it wakes the publishers for whom there may now be room.
pub(crate) struct Reading<'a, R: Receiver> {
    cursor: &'a Cursor<R>,
    /// `None` only after [`finish`](Self::finish) has released the lock.
    state: Option<Locked<'a, State<R>>>,
    has_taken: bool,
}

impl<R: Receiver> Cursor<R> {
    pub(super) fn new(options: MailboxOptions, readers: Arc<Readers>, all_dropped: Arc<AtomicU64>) -> Self {
        let (following, is_untrimmed, owes_gap, ended, held_at, progress, publishers, streamed_at) = Default::default();
        let (spans, (claimed, has_streak, run, streak)) = (Spans::of(&options), Default::default());
        let state = State {
            spans,
            following,
            is_untrimmed,
            owes_gap,
            ended,
            has_streak,
            run,
            held_at,
            claimed,
            progress,
            publishers,
            streamed_at,
        };
        let (marks_gaps, (is_on_loop, dropped)) = (options.gaps_as_messages.into(), Default::default());
        let (is_armed, state) = (true.into(), Lock::new(state));
        Self { options, readers, is_armed, marks_gaps, is_on_loop, dropped, all_dropped, streak, state }
    }

    #[inline(always)]
    pub fn read(&self) -> Reading<'_, R> {
        let mut state = self.lock();
        if state.is_untrimmed {
            rare();
            self.catch_up(&mut state);
            self.trim(&mut state);
        }
        Reading { cursor: self, state: Some(state), has_taken: false }
    }

    /// Shows `take` between one and `most` messages, each with its pattern. `gathers` is as for [`Reading::look`].
    /// Returns how many, and whether the cursor then seems empty.
    #[inline(always)]
    pub fn take(
        &self,
        (most, gathers): (usize, bool),
        take: &mut impl FnMut(&Envelope<'_>, Option<&[u8]>),
    ) -> Result<(usize, bool), Nothing> {
        let mut state = self.lock();
        let count = if state.is_untrimmed || most == 0 { 0 } else { state.spans.take_first(most, take) };
        // Mostly that is all, and nobody waits for room.
        let may_be_room = !state.publishers.is_empty() || self.options.is_half_empty(state.spans.queued);
        if count == most && count > 0 && !(state.progress.has_been_full() && may_be_room) {
            state.progress.note();
            if most == 1 {
                self.count_towards_streak(&mut state);
            }
            return Ok((count, state.spans.queued.messages == 0));
        }
        rare();
        if state.is_untrimmed {
            self.catch_up(&mut state);
            self.trim(&mut state);
        }
        let mut reading = Reading { cursor: self, state: Some(state), has_taken: count > 0 };
        Ok((reading.take_more(count, (most, gathers), take)?, reading.seems_empty()))
    }

    pub fn queued(&self) -> Queued {
        let mut reading = self.read();
        self.catch_up(reading.state());
        self.trim(reading.state());
        reading.state().spans.queued
    }

    pub fn dropped(&self) -> u64 {
        drop(self.read());
        self.dropped_so_far()
    }

    pub(super) fn dropped_so_far(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Adds to the client's and the log's counts of dropped messages. It takes no lock.
    pub fn count_dropped(&self, count: u64) {
        if count > 0 && self.options.is_counted {
            self.dropped.fetch_add(count, Relaxed);
            self.all_dropped.fetch_add(count, Relaxed);
        }
    }

    /// Whether the next message wakes the reader. If so, no message has come and the cursor has not ended since it was
    /// armed.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Relaxed)
    }

    /// Takes in what has been committed since the last look, and returns how many messages that is.
    #[inline]
    pub(super) fn catch_up(&self, state: &mut State<R>) -> usize {
        let count = state.spans.follow();
        if count > 0 && count == state.spans.queued.messages {
            state.progress.start_waiting();
        }
        count
    }

    /// Drops what an untrimmed cursor holds beyond its bounds.
    pub(super) fn trim(&self, state: &mut State<R>) {
        if state.is_untrimmed {
            self.trim_whole_spans(state);
            let mut count = 0;
            while !self.options.holds(state.spans.queued) {
                count += state.spans.drop_first(false);
            }
            self.count_dropped(count);
            state.is_untrimmed = state.following.is_some();
        }
    }

    /// The part of [`trim`](Self::trim) that looks at no record.
    pub(super) fn trim_whole_spans(&self, state: &mut State<R>) {
        while let Some(first) = state.spans.first()
            && !self.options.holds(state.spans.queued.minus(first.queued()))
        {
            self.count_dropped(state.spans.drop_first(true));
        }
    }

    /// Call it after a reader has taken from a cursor that has been full. Returns the publishers to wake.
    #[cold]
    pub(super) fn make_room(&self, state: &mut State<R>) -> Vec<Waker> {
        // Looking for new records costs the publisher a cache miss, so it is put off until the known ones are down to
        // half.
        if self.options.is_half_empty(state.spans.queued) {
            self.catch_up(state);
        }
        if self.options.is_half_empty(state.spans.queued) {
            state.progress.note_half_empty();
            state.is_untrimmed &= self.options.policy() == Overflow::DropOldest;
        }
        std::mem::take(&mut state.publishers)
    }

    /// Whether a reader would get anything but [`Nothing::Empty`], going by the last look.
    pub(super) fn has_news(&self, state: &mut State<R>) -> bool {
        let has_gap = self.marks_gaps.load(Relaxed) && *state.spans.first_gap() != Gap::NONE;
        state.spans.queued.messages > 0 || has_gap || state.ended.is_some()
    }

    /// Shows `visit` the chunk of each span.
    #[cfg(any(feature = "ipc", feature = "server"))]
    pub fn visit_records(&self, visit: impl FnMut(&mut crate::message::Records)) {
        self.read().state().spans.records().for_each(visit);
    }
}

impl<R: Receiver> Reading<'_, R> {
    #[inline(always)]
    fn state(&mut self) -> &mut State<R> {
        self.state.as_mut().expect("it goes only with this")
    }

    pub fn is_readable(&mut self) -> bool {
        let (cursor, state) = (self.cursor, self.state());
        let has_news = cursor.has_news(state) || cursor.catch_up(state) > 0;
        cursor.trim(state);
        has_news
    }

    /// Whether nothing is known to wait. More may have been committed since the last look.
    #[inline(always)]
    pub fn seems_empty(&mut self) -> bool {
        self.state().spans.queued.messages == 0
    }

    /// Succeeds if a message comes next. A reader that `gathers` is told when it has caught up with a stream, before
    /// it looks for more.
    #[inline(always)]
    pub fn look(&mut self, gathers: bool) -> Result<(), Nothing> {
        if self.is_next_a_message() { Ok(()) } else { self.look_further(gathers) }
    }

    /// Whether a message is known to come next, with no gap before it.
    #[inline(always)]
    pub fn is_next_a_message(&mut self) -> bool {
        self.state().spans.first().is_some_and(|first| first.gap == Gap::NONE)
    }

    /// Whether it is armed, and a receive would wait.
    pub fn is_idle(&mut self) -> bool {
        self.cursor.is_armed() && !self.is_readable()
    }

    #[inline(never)]
    fn look_further(&mut self, gathers: bool) -> Result<(), Nothing> {
        let (cursor, state) = (self.cursor, self.state());
        if state.spans.queued.messages == 0 {
            if let Some(since) = state.streamed_at.take().filter(|_| gathers) {
                return Err(Nothing::CaughtUp(since));
            }
            state.streamed_at = (cursor.catch_up(state) > 1 && gathers).then(Instant::now);
            cursor.trim(state);
        }
        match std::mem::take(state.spans.first_gap()) {
            gap if gap != Gap::NONE && cursor.marks_gaps.load(Relaxed) => Err(Nothing::Gap(gap)),
            _ if state.spans.queued.messages > 0 => Ok(()),
            _ => Err(state.ended.map_or(Nothing::Empty, Nothing::Ended)),
        }
    }

    /// Where the next message stands in the order of publishing, and among the deliveries of its publish.
    pub fn next_place(&mut self) -> Option<(u64, u32)> {
        let first = self.state().spans.first()?;
        let position = match first.position {
            0 => first.records.front().map_or(0, |record| record.position),
            last => last + 1 - first.records.count() as u64,
        };
        Some((position, first.rank))
    }

    /// Goes on with a [`Cursor::take`] that has had `count` messages.
    #[inline(always)]
    fn take_more(
        &mut self,
        mut count: usize,
        (most, gathers): (usize, bool),
        take: &mut impl FnMut(&Envelope<'_>, Option<&[u8]>),
    ) -> Result<usize, Nothing> {
        let mut has_looked = false;
        while count < most {
            if let taken @ 1.. = self.state().spans.take_first(most - count, take) {
                (count, self.has_taken) = (count + taken, true);
            } else if self.is_next_a_message() {
                self.drop_unreadable();
            } else if count == 0 {
                self.look_further(gathers)?;
            } else if std::mem::replace(&mut has_looked, true) || !self.look_once_more() {
                break;
            }
        }
        Ok(count)
    }

    /// Turns records whose lengths another process has spoilt into a gap.
    #[cold]
    fn drop_unreadable(&mut self) {
        self.has_taken = true;
        self.cursor.count_dropped(self.state().spans.drop_first(true));
    }

    /// Looks for more messages once a batch has taken all the known ones. During a stream it returns false without
    /// looking, so that messages can gather.
    #[inline(never)]
    fn look_once_more(&mut self) -> bool {
        let (cursor, state) = (self.cursor, self.state());
        if state.streamed_at.is_none() {
            cursor.catch_up(state);
            cursor.trim(state);
        }
        state.streamed_at.is_none()
    }

    /// Takes up to `most` messages from the first span, in which [`look`](Self::look) has found a message. They can be
    /// read after the lock is released.
    pub fn take_span(&mut self, most: usize) -> Span<R> {
        self.has_taken = true;
        let share = self.cursor.options.in_hand();
        self.state().spans.take_with(|first| Span {
            records: first.records.split_first(most.min(share.messages).max(1), share.bytes),
            receiver: first.receiver.clone(),
            ..*first
        })
    }

    /// Releases the cursor's lock, and returns the publishers to wake. A caller that holds another lock wakes them once
    /// it has released that lock too.
    #[must_use]
    #[inline(always)]
    pub fn finish(&mut self) -> Vec<Waker> {
        let (cursor, mut publishers) = (self.cursor, Vec::new());
        if let Some(mut state) = self.state.take().filter(|_| self.has_taken) {
            state.progress.note();
            // Publishers sign up only with a cursor that has been full.
            if state.progress.has_been_full() {
                publishers = cursor.make_room(&mut state);
            }
        }
        publishers
    }
}

impl<R: Receiver> Drop for Reading<'_, R> {
    #[inline(always)]
    fn drop(&mut self) {
        let publishers = self.finish();
        if !publishers.is_empty() {
            rare();
            publishers.into_iter().for_each(Waker::wake);
        }
    }
}
