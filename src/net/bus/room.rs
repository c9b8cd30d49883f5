//! Whether another member has room for a message.
//!
//! A route has a *gate* for each topic with patient clients that it matches. A publish waits at a gate while the member
//! holds that topic's key, while the topic's bound is on its way already, or while the feed has `max_buffered_bytes`.
//! What the gates allow is turned into the route's credit, so that most publishes look at none of them.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::group::MOST_RESERVED;
use super::holds::hold_on;
use super::member_file::{Bounds, IS_HOLDING};
use super::routes::FeedId;
use super::state::State;
use super::writer::{Peer, Writer};
use crate::log::{Holdup, Mode, Patience, Pressure, Queued};
use crate::message::Envelope;
use crate::message::shortcut::record_bytes_within;

/// A member is not taken for frozen sooner than this, whatever its `block_timeout`. It is several of its pulses.
const LEAST_SILENCE: Duration = Duration::from_secs(1);
/// A flush stops waiting for a member that has been silent this long. So does a publish, if the member has been left
/// too much already.
pub(super) const SHORT_SILENCE: Duration = Duration::from_millis(100);
/// A backlog is reserved with its member in steps of this size.
const RESERVE_STEP: usize = 1 << 20;

/// An amount of messages. It is used up when either part is.
#[derive(Clone, Copy, Default)]
pub(super) struct Credit {
    messages: i64,
    bytes: i64,
}

impl Credit {
    const AMPLE: Self = Self { messages: i64::MAX, bytes: i64::MAX };

    #[inline(always)]
    pub fn is_left(self) -> bool {
        self.messages > 0 && self.bytes > 0
    }

    #[inline(always)]
    pub fn spend(&mut self, envelope: &Envelope<'_>) {
        self.spend_on(1, envelope.len());
    }

    /// `bytes` are those of the channels and payloads.
    #[inline(always)]
    pub fn spend_on(&mut self, messages: u32, bytes: usize) {
        let bytes = (bytes + messages as usize * Queued::OVERHEAD) as i64;
        *self = self.minus(Self { messages: messages.into(), bytes });
    }

    /// How many bytes of records it is sure to cover.
    pub fn record_bytes(self) -> usize {
        let [messages, bytes] = [self.messages, self.bytes].map(|left| usize::try_from(left).unwrap_or(0));
        record_bytes_within(messages, bytes, Queued::OVERHEAD)
    }

    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        Self { messages: self.messages - other.messages, bytes: self.bytes - other.bytes }
    }

    fn least(self, other: Self) -> Self {
        Self { messages: self.messages.min(other.messages), bytes: self.bytes.min(other.bytes) }
    }
}

pub(super) struct Gate {
    feed: FeedId,
    key: u32,
    bounds: Bounds,
    /// The bound is sent in halves, and this is what is left of the current half. The next half begins once the reader
    /// has passed `checkpoint`, which is the feed's count when the current half began.
    left: Credit,
    checkpoint: u64,
}

/// What a publish must wait for.
enum Wait {
    Hold,
    /// Wait until the reader has taken this many messages.
    Taken(u64),
}

impl Gate {
    pub fn new(feed: FeedId, key: u32, bounds: Bounds) -> Self {
        Self { feed, key, bounds, left: Credit::default(), checkpoint: 0 }
    }

    /// Lets the message at hand pass, and returns the credit for later messages. Fails with what the publish must wait
    /// for.
    fn pass(&mut self, peer: &mut Peer, limit: usize, is_reader: bool) -> Result<Credit, Wait> {
        let hold = peer.connection.control().and_then(|control| hold_on(control, self.key));
        if hold.is_some_and(|hold| hold == Pressure::PastReserve || !is_reader) {
            return Err(Wait::Hold);
        }
        let feed = &mut peer.feeds[0];
        feed.take_back(usize::MAX);
        if !self.left.is_left() {
            if feed.passed < self.checkpoint {
                return Err(Wait::Taken(self.checkpoint));
            }
            let half = |bound: u32| i64::from(bound / 2).max(1);
            self.left = Credit { messages: half(self.bounds.max_messages), bytes: half(self.bounds.max_bytes) };
            self.checkpoint = feed.sent();
        }
        match limit.saturating_sub(feed.backlog()) {
            0 => Err(Wait::Taken((feed.passed + feed.sent()).div_ceil(2))),
            // Only a publisher that is also a reader may pass a hold, so it leaves no credit for the next publisher.
            _ if hold.is_some() => Ok(Credit::default()),
            room => Ok(self.left.least(Credit { bytes: room.min(isize::MAX as usize) as i64, ..Credit::AMPLE })),
        }
    }
}

impl Peer {
    /// Reserves our backlog with the member, and returns whether that was refused because it has been left too much.
    pub fn reserve(&mut self) -> bool {
        let backlog = self.backlog_in_steps();
        if backlog > self.reserved && !self.is_overdrawn {
            self.is_overdrawn = !self.connection.reserve(backlog - self.reserved, MOST_RESERVED);
            self.reserved = if self.is_overdrawn { self.reserved } else { backlog };
        }
        self.is_overdrawn
    }

    fn backlog_in_steps(&self) -> usize {
        self.feeds.iter().map(|feed| feed.backlog()).sum::<usize>() / RESERVE_STEP * RESERVE_STEP
    }

    /// Forgets the reservation for what the member has read, and lets one that was refused be tried again.
    pub fn review_reservation(&mut self) {
        if self.connection.control().is_some() {
            // A frozen member's backlog wavers as its oldest spans are dropped, which must not be reserved twice.
            let backlog = self.backlog_in_steps();
            self.reserved = if backlog < self.reserved / 2 { backlog } else { self.reserved };
            self.is_overdrawn = false;
        }
    }

    /// The most bytes that may wait in one of the member's feeds. For a member that has not answered and has been left
    /// too much, it also gives the short silence after which the member counts as stalled.
    fn allowance(&mut self, limit: usize) -> (usize, Option<Duration>) {
        let has_answered = self.connection.control().is_some();
        // A `max_buffered_bytes` above the common bound is kept for a member that has answered.
        if (!has_answered || limit <= MOST_RESERVED) && self.reserve() {
            (limit.min(self.reserved.max(RESERVE_STEP)), (!has_answered).then_some(SHORT_SILENCE))
        } else {
            (limit, None)
        }
    }

    /// Frees the spans that the member has read. Past `limit`, it also drops the oldest unread spans: always in the
    /// lossy feed, and in the patient feed if that has stalled or the publisher `never_waits`.
    pub fn shed(&mut self, state: &State, limit: usize, never_waits: bool) {
        let (limit, _) = self.allowance(limit);
        self.look();
        self.tend_dormant(state, limit);
        let [patient, lossy] = &mut self.feeds;
        self.lost += patient.take_back(if patient.is_stalled || never_waits { limit } else { usize::MAX });
        lossy.take_back(limit);
    }

    pub fn look(&mut self) {
        let pulse = self.connection.control().map_or(0, |control| control.pulse.load(Relaxed) | 1 << 63);
        self.recoveries += self.feeds.iter_mut().map(|feed| u64::from(feed.look(pulse))).sum::<u64>();
    }

    /// How much longer to wait for the answer of a member that holds keys, since only the answer shows which keys.
    /// Otherwise short-lived programs could each publish before their answer came, and a full client would slow none of
    /// them.
    fn time_for_answer(&self) -> Option<Duration> {
        let connection = Some(&self.connection).filter(|connection| connection.control().is_none())?;
        let left = SHORT_SILENCE.checked_sub(connection.made_at.elapsed())?;
        (connection.file.word(IS_HOLDING).ok()? != 0).then_some(left)
    }

    /// Returns the gate's credit, or else when to look again.
    fn admit(
        &mut self,
        gate: &mut Gate,
        limit: usize,
        state: &State,
        patience: &Patience<'_>,
    ) -> Result<Credit, Duration> {
        let (limit, short_silence) = self.allowance(limit);
        let may_wait = matches!(patience.mode, Mode::Waits | Mode::Tries);
        if let Some(left) = self.time_for_answer().filter(|_| may_wait) {
            patience.sign_up(&mut state.waiters.lock());
            return Err(left.min(SHORT_SILENCE / 16));
        }
        let (mut has_asked, own_timeout) = (false, gate.bounds.timeout().max(LEAST_SILENCE));
        if own_timeout > self.longest_timeout {
            (self.longest_timeout, self.feeds[0].is_stalled) = (own_timeout, false);
        }
        while !self.feeds[0].is_stalled {
            let wait = match gate.pass(self, limit, patience.is_reader) {
                Ok(credit) => {
                    self.feeds[0].end_silence_if_idle();
                    return Ok(credit);
                }
                Err(_) if !may_wait => return Ok(Credit::default()),
                Err(wait) => wait,
            };
            self.look();
            let (silence, longest) = (self.feeds[0].silence(), short_silence.unwrap_or(self.longest_timeout));
            self.feeds[0].is_stalled = silence >= longest;
            // This topic's clients have stalled, but dropping from the feed would also lose the messages of clients
            // with longer timeouts.
            if (own_timeout..longest).contains(&silence) && self.feeds[0].backlog() < limit {
                return Ok(Credit::default());
            }
            let timeout = if silence < own_timeout { own_timeout.min(longest) } else { longest };
            let left = timeout.saturating_sub(silence);
            patience.sign_up(&mut state.waiters.lock());
            let must_wait = match wait {
                Wait::Taken(count) => !self.feeds[0].words.wait_for(count),
                Wait::Hold if has_asked => true,
                Wait::Hold => {
                    self.connection.own().waits.swap(1, SeqCst);
                    has_asked = true;
                    false
                }
            };
            if must_wait && !left.is_zero() {
                // Silence is timed from the look that follows the last progress.
                return Err(left.min(timeout / 8));
            }
        }
        Ok(Credit::AMPLE)
    }
}

impl Writer {
    /// The most that may wait in one feed. While this member's memory is past its budget, feeds share that evenly.
    pub fn feed_limit(&mut self, state: &State) -> usize {
        let is_short = self.memory.is_past(self.budget);
        if self.memory.used() > self.budget / 2 {
            self.peers.iter().flatten().for_each(|peer| peer.rouse(state));
        }
        if is_short != (state.control.is_short.load(Relaxed) != 0) {
            state.control.is_short.store(is_short.into(), Relaxed);
        }
        if !is_short {
            return self.max_buffered_bytes;
        }
        let feeds = self.peers.iter().flatten().flat_map(|peer| &peer.feeds);
        let limit =
            self.max_buffered_bytes.min(self.budget / feeds.filter(|feed| feed.sent() > feed.passed).count().max(1));
        self.peers.iter_mut().flatten().for_each(|peer| peer.shed(state, limit, false));
        limit
    }

    /// Renews a route's credit, unless the message at hand must wait.
    pub fn admit(&mut self, route: u32, state: &State, patience: &Patience<'_>) -> Option<Holdup> {
        let limit = self.feed_limit(state);
        let route = &mut self.routes.routes[route as usize];
        let spent = std::mem::take(&mut route.granted).minus(std::mem::take(&mut route.credit));
        let (mut credit, mut holdup) = (Credit::AMPLE, None);
        for feeds in self.routes.logs[route.log as usize].feeds.chunk_by(|a, b| a.peer() == b.peer()) {
            Peer::of(&mut self.peers, feeds[0]).shed(
                state,
                limit,
                patience.mode == Mode::Never && feeds[0].class() == 0,
            );
        }
        for gate in &mut route.gates {
            gate.left = gate.left.minus(spent);
            let peer = Peer::of(&mut self.peers, gate.feed);
            match peer.admit(gate, limit, state, patience) {
                Ok(own) => credit = credit.least(own),
                Err(retry_in) => {
                    peer.holds_up_until = Instant::now().checked_add(retry_in.saturating_add(Duration::from_secs(1)));
                    let name = || format!("the member {} of {}", peer.connection.file.label, state.url());
                    Holdup::new(patience, retry_in, &mut peer.has_been_named, name).add_to(&mut holdup);
                }
            }
        }
        if holdup.is_none() {
            (route.credit, route.granted) = (credit, credit);
        }
        holdup
    }

    /// Has the next publish of every route look at its gates.
    pub fn withdraw_credit(&mut self) {
        for route in &mut self.routes.routes {
            route.granted = route.granted.minus(std::mem::take(&mut route.credit));
        }
    }
}
