//! A *line*: the messages that one publisher has left for one group on one set of topics, and what happens when it is
//! full.

use std::time::Duration;

use crate::log::{Mode, Patience, ReportPace};
use crate::sync::primitives::tick;
use crate::{MailboxOptions, Overflow, Queued};

/// A message's *stamp* orders it among those of other lines. It is the coarse clock's time, above a count of this many bits.
pub(super) const COUNT_BITS: u32 = 20;

/// What a full line does. The variants are in order, from losing the most to losing the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Policy {
    Disconnect,
    DropNewest,
    /// Each channel has a line of its own, which holds one message.
    Latest,
    DropOldest,
    Block,
}

/// What a member asks of its group's lines. Where members differ, the greatest applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Terms {
    pub policy: Policy,
    pub max_messages: usize,
    pub max_bytes: usize,
    pub timeout: Duration,
}

impl Terms {
    pub fn of(options: &MailboxOptions) -> Self {
        let policy = match options.policy() {
            _ if options.latest => Policy::Latest,
            Overflow::Disconnect => Policy::Disconnect,
            Overflow::DropNewest => Policy::DropNewest,
            Overflow::DropOldest => Policy::DropOldest,
            Overflow::Block => Policy::Block,
        };
        let Queued { messages: max_messages, bytes: max_bytes } = options.bounds();
        Self { policy, max_messages, max_bytes, timeout: options.block_timeout }
    }

    #[inline(always)]
    pub(super) fn holds(&self, queued: Queued) -> bool {
        queued.messages <= 1 || (queued.bytes <= self.max_bytes && queued.messages <= self.max_messages)
    }
}

/// What a member needs to know of a line.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LineName {
    pub group: u64,
    /// The id of the broker that published its messages, as far as that matters to `echo`.
    pub origin: u64,
    /// Whether the line's messages were handed back by a member, or taken over from a publisher that has gone.
    pub is_second_hand: bool,
}

/// Where a line's messages lie, as its publisher sees it. Members may take from its front at any moment.
pub(crate) trait Queue {
    /// What waited at the last look, and what has been added since.
    fn at_most(&self) -> Queued;

    /// What waits now.
    fn look(&mut self) -> Queued;

    /// How many messages had left it at the last look.
    fn passed(&self) -> u64;

    /// The stamp and the channel of the message that was first at the last look.
    fn front(&self) -> Option<(u64, &[u8])>;

    /// The payload of that message.
    fn front_payload(&self) -> Option<&[u8]>;

    /// Drops that message. Returns false if a member has taken it meanwhile.
    fn drop_front(&mut self) -> bool;

    /// Notes dropped messages, so that the next member that looks at the line is told of them.
    fn note_lost(&mut self, count: u64);

    /// Whether there are dropped messages of which no member has been told.
    fn has_lost(&self) -> bool;

    /// Marks the line as overflowed under `disconnect`, which cuts off the group's current members.
    fn cut_off(&mut self);

    /// A number that members change while they work through what they hold.
    fn pulse(&self) -> u64;

    /// Tells members whether a publisher that also receives has taken it past its bounds.
    fn set_in_reserve(&mut self, _is_in_reserve: bool) {}

    /// Asks members to wake the publisher once there is room. Returns false if they have taken more since the last look.
    fn await_room(&mut self) -> bool;
}

/// The last bytes of a payload, which are enough to identify one of the library's own messages.
pub(super) fn end_of(payload: &[u8]) -> Box<[u8]> {
    payload[payload.len().saturating_sub(64)..].into()
}

/// What a publish must do about a full line whose policy is `block`.
pub(super) enum Room {
    GoOn,
    /// The publisher looks again after this time. With `true`, it first asks the members to show their progress.
    Wait(Duration, bool),
    /// Only the publisher's own thread could make room.
    CannotWait,
}

pub(crate) struct Line<Q> {
    pub name: LineName,
    pub queue: Q,
    /// A hash of its topics.
    pub(super) topics: u64,
    /// The terms that applied to the line's last message.
    pub(super) terms: Terms,
    /// A bound on its bytes that its supply sets, beside the members' own.
    pub most_bytes: usize,
    /// How many messages its publisher has dropped.
    dropped: u64,
    /// The sum of the messages that members have taken and the pulse, and when that sum was first seen.
    progress: (u64, u64),
    /// When the members were last asked to show their progress.
    asked_at: u64,
    /// Since when no member has wanted its first message.
    pub(super) unwanted_at: Option<u64>,
    pub(super) is_stalled: bool,
    /// Whether a publisher has been told that this line holds it up.
    pub(super) has_been_named: bool,
    report_pace: ReportPace,
}

impl<Q: Queue> Line<Q> {
    pub(super) fn new(name: LineName, topics: u64, terms: Terms, queue: Q) -> Self {
        let (dropped, progress, asked_at, unwanted_at, is_stalled, has_been_named, report_pace) = Default::default();
        Self {
            name,
            queue,
            topics,
            terms,
            most_bytes: usize::MAX,
            dropped,
            progress,
            asked_at,
            unwanted_at,
            is_stalled,
            has_been_named,
            report_pace,
        }
    }

    /// What waits now.
    #[cold]
    pub(super) fn look(&mut self) -> Queued {
        let (queued, taken) =
            (self.queue.look(), (self.queue.passed() - self.dropped).wrapping_add(self.queue.pulse()));
        if taken != self.progress.0 {
            self.progress = (taken, tick());
        }
        if queued.bytes <= self.terms.max_bytes / 2 && queued.messages <= self.terms.max_messages / 2 {
            (self.is_stalled, self.has_been_named) = (false, false);
        }
        if self.terms.holds(queued) {
            self.queue.set_in_reserve(false);
        }
        queued
    }

    /// Decides whether a publish must wait for room in this line. `is_own` says whether only this thread reads for the
    /// group. `prefetches` says whether a member may be busy with messages that it took long ago.
    #[cold]
    pub(super) fn room_for(
        &mut self,
        one: Queued,
        patience: &Patience<'_>,
        prefetches: bool,
        is_own: impl Fn() -> bool,
    ) -> Room {
        /// How long members are given to answer.
        const ANSWER: Duration = Duration::from_millis(100);
        loop {
            let after = self.look().plus(one);
            if self.terms.holds(after) || self.is_stalled {
                return Room::GoOn;
            }
            let since = self.queue.front().map_or(0, |(stamp, _)| stamp >> COUNT_BITS).max(self.progress.1);
            let (now, step) = (tick(), self.terms.timeout / 8);
            let age = |at| Duration::from_millis(now.saturating_sub(at));
            let has_had_last_chance =
                age(since).saturating_sub(age(self.asked_at)) >= self.terms.timeout && self.asked_at >= since;
            let must_ask =
                prefetches && !has_had_last_chance && age(since) >= step && age(self.asked_at) >= step.max(2 * ANSWER);
            // Members that have not been asked lately are not taken for stalled before they could answer.
            let for_answer = if must_ask { ANSWER } else { ANSWER.saturating_sub(age(self.asked_at)) };
            let left = self.terms.timeout.saturating_sub(age(since)).max(for_answer);
            self.is_stalled = left.is_zero();
            let is_own = patience.mode == Mode::Waits && is_own();
            if self.is_stalled {
                return Room::GoOn;
            } else if (patience.is_reader || is_own) && self.terms.holds(after.divided_by(2)) {
                self.queue.set_in_reserve(true);
                return Room::GoOn;
            } else if is_own {
                return Room::CannotWait;
            } else if self.queue.await_room() {
                // Members wake the publisher only once they have taken much, so their progress is looked at several times.
                self.asked_at = if must_ask { now } else { self.asked_at };
                return Room::Wait(left.min(step).max(Duration::from_millis(1)), must_ask);
            }
        }
    }

    /// Drops old messages to make room for a new one, and returns how many. Returns `None` if the new message is to be
    /// dropped instead. `ends` gets the [end](end_of) of each old message that is dropped.
    #[cold]
    pub(super) fn make_room(&mut self, one: Queued, mode: Mode, mut ends: Option<&mut Vec<Box<[u8]>>>) -> Option<u64> {
        /// A message that can neither wait nor fail, such as one that is handed back, may take a line this far beyond
        /// four times its bound.
        const MOST_INSISTED_BYTES: usize = 256 << 20;
        let (mut terms, before) = (self.terms, self.dropped);
        let is_full = !terms.holds(self.look().plus(one));
        match terms.policy {
            Policy::Disconnect | Policy::DropNewest if is_full && !self.name.is_second_hand => {
                self.queue.note_lost(1);
                if terms.policy == Policy::Disconnect {
                    self.queue.cut_off();
                }
                return None;
            }
            Policy::Block if !self.is_stalled && mode != Mode::Never => {
                terms.max_messages = usize::MAX;
                terms.max_bytes = terms.max_bytes.saturating_mul(4).saturating_add(MOST_INSISTED_BYTES);
            }
            _ => {}
        }
        while !terms.holds(self.queue.at_most().plus(one)) {
            let end = ends.as_ref().and_then(|_| self.queue.front_payload()).map(end_of);
            if self.drop_front(true)
                && let Some(ends) = &mut ends
            {
                ends.extend(end);
            }
        }
        Some(self.dropped - before)
    }

    /// Drops every message, as a loss that members hear of, and returns how many there were.
    #[cfg(feature = "ipc")]
    pub fn drop_all(&mut self) -> u64 {
        let before = self.dropped;
        while self.queue.look().messages > 0 {
            self.drop_front(true);
        }
        self.dropped - before
    }

    /// Drops the first message, and returns false if a member took it first. With `is_marked`, members hear of the loss.
    pub(super) fn drop_front(&mut self, is_marked: bool) -> bool {
        let is_dropped = self.queue.drop_front();
        self.dropped += u64::from(is_dropped);
        if is_dropped && is_marked {
            self.queue.note_lost(1);
        }
        is_dropped
    }

    /// How many messages it has lost in all, if that is due to be reported.
    pub(super) fn loss_to_report(&mut self) -> Option<u64> {
        self.report_pace.may_report().then_some(self.dropped)
    }

    /// Whether the line is empty and has no loss left to tell, so that it can be removed.
    pub fn is_spent(&mut self) -> bool {
        self.queue.look().messages == 0 && !self.queue.has_lost()
    }
}
