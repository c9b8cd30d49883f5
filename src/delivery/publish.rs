//! One publish: find the receivers, fill the mailboxes, run the callbacks.
//!
//! Invariant: the receivers are fixed before any user code runs, and no lock is held while it does.
//! The lane is busy from the first callback until every nested publish has had its turn.

use std::sync::Arc;

use super::lane::OwnLane;
use super::spool::Outgoing;
use super::{Backlog, Destination};
use crate::delivery::broker::BrokerState;
use crate::ground::limits;
use crate::ground::reclaim::Pin;
use crate::ground::{LiveThread, Thread, rare};
use crate::routes::{Snapshot, SubscriptionRef};
use crate::{Result, pattern};

/// Who publishes, which decides whose callbacks they may run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin<'a> {
    /// The backlog whose host is publishing.
    pub backlog: Option<&'a Backlog>,
    /// The first value of the message's note.
    pub note: usize,
    /// The host is itself running a callback, out of our sight, so this publish is nested.
    pub nested: bool,
    /// A network thread runs no callback and never waits.
    pub network: bool,
}

impl Origin<'_> {
    /// A program's own thread, on behalf of no host.
    pub const PLAIN: Self = Self { backlog: None, note: 0, nested: false, network: false };
}

/// The subscribers of one topic that matched, with its text if it is a pattern.
pub(super) type Match<'a> = (Option<&'a [u8]>, Snapshot<'a>);

/// Buffers that a lane reuses, so that a publish allocates nothing.
#[derive(Default)]
pub(super) struct Scratch<'a> {
    index: pattern::Scratch,
    matches: Vec<Match<'a>>,
    mailboxes: Vec<SubscriptionRef<'a>>,
    callbacks: Vec<SubscriptionRef<'a>>,
}

impl Scratch<'_> {
    fn recycle(mut self: Box<Self>) -> Box<Scratch<'static>> {
        self.matches.clear();
        self.mailboxes.clear();
        self.callbacks.clear();
        // SAFETY: only the lifetime changes, and nothing borrowed is left.
        unsafe { std::mem::transmute::<Box<Self>, Box<Scratch<'static>>>(self) }
    }
}

/// The broker itself, if a callback dropped the caller's handle. Drop it after the last borrow.
pub(crate) type KeepAlive = Option<Arc<BrokerState>>;

/// Publishes on the calling thread, and returns how many subscriptions matched.
#[inline(always)]
pub(crate) fn publish(broker: &Arc<BrokerState>, origin: &Origin<'_>, channel: &[u8], data: &[u8]) -> Result<usize> {
    limits::CHANNEL.check(channel.len())?;
    limits::PAYLOAD.check(data.len())?;
    let mut keep_alive = None;
    Ok(match publish_to_channel(broker, origin, channel, data, &mut keep_alive) {
        Some(count) => count,
        // Not `return`, which would send the usual result through memory too.
        None => {
            rare();
            publish_to_anyone(broker, origin, channel, data)?
        }
    })
}

/// The usual case, where there are no patterns and the channel has only callbacks to run or one subscriber,
/// is kept in straight-line code that needs no list of its own.
#[inline(always)]
fn publish_to_channel(
    broker: &BrokerState,
    origin: &Origin<'_>,
    channel: &[u8],
    data: &[u8],
    keep_alive: &mut KeepAlive,
) -> Option<usize> {
    if let Some(thread) = LiveThread::current()
        && let Some(lane) = broker.lanes.existing(&thread)
        && let publisher = (PublishCall { broker, lane, origin })
        && !publisher.is_nested()
        && broker.routes.is_plain()
    {
        let pin = broker.routes.reclaimer.pin_live(&thread);
        let snapshot = broker.routes.channel(channel, &pin);
        if publisher.may_call(snapshot.destination) {
            let count = snapshot.count;
            lane.count(1, count as u64);
            publisher.call_channel(channel, data, snapshot);
            drop(pin);
            *keep_alive = publisher.finish();
            return Some(count);
        }
        if let Some(lone) = snapshot.lone()
            && (PublishCall { ..publisher }).fill_one(channel, data, lone)
        {
            lane.count(1, 1);
            return Some(1);
        }
    }
    None
}

#[inline(never)]
fn publish_to_anyone(broker: &Arc<BrokerState>, origin: &Origin<'_>, channel: &[u8], data: &[u8]) -> Result<usize> {
    if let Some(transport) = broker.routes.transport() {
        return super::remote::send(broker, transport, channel, data);
    }
    let (thread, mut keep_alive) = (Thread::current(), None);
    PublishCall::new(broker, &thread, origin).publish(&thread, channel, data, &mut keep_alive)
}

/// One thread's call into one broker.
pub(crate) struct PublishCall<'a> {
    pub(super) broker: &'a BrokerState,
    pub(super) lane: OwnLane<'a>,
    pub(super) origin: &'a Origin<'a>,
}

impl<'a> PublishCall<'a> {
    #[inline]
    pub fn new(broker: &'a BrokerState, thread: &'a Thread, origin: &'a Origin<'a>) -> Self {
        Self { broker, lane: broker.lanes.own(thread), origin }
    }

    #[inline(always)]
    fn publish(self, thread: &Thread, channel: &[u8], data: &[u8], keep_alive: &mut KeepAlive) -> Result<usize> {
        let pin = self.broker.routes.reclaimer.pin(thread);
        let mut scratch: Box<Scratch<'_>> = self.lane.scratch.take().unwrap_or_default();
        self.find(channel, &pin, &mut scratch);
        let nested = self.is_nested();
        if !nested && scratch.matches.iter().all(|(_, snapshot)| self.may_call(snapshot.destination)) {
            let count = scratch.matches.iter().map(|(_, snapshot)| snapshot.count).sum();
            self.lane.count(1, count as u64);
            self.call_matches(channel, data, &scratch.matches);
            self.lane.scratch.set(Some(scratch.recycle()));
            drop(pin);
            *keep_alive = self.finish();
            return Ok(count);
        }

        let Scratch { matches, mailboxes, callbacks, .. } = &mut *scratch;
        for (_, snapshot) in matches {
            for receiver in snapshot.iter() {
                if receiver.client.destination() == Destination::MAILBOX { &mut *mailboxes } else { &mut *callbacks }
                    .push(receiver);
            }
        }
        let (outgoing, count) = (Outgoing::new(channel, data), mailboxes.len() + callbacks.len());
        if nested {
            self.check_nested_limits(&outgoing, callbacks.len())?;
        }
        self.lane.count(1, count as u64);

        let full_mailboxes = self.fill_mailboxes(&outgoing, mailboxes);
        let full_backlogs = if full_mailboxes.is_empty() {
            let full_backlogs = self.run_or_queue(&outgoing, callbacks);
            self.lane.scratch.set(Some(scratch.recycle()));
            drop(pin);
            full_backlogs
        } else {
            let callbacks: Vec<_> = callbacks.iter().map(|receiver| receiver.to_arc()).collect();
            self.lane.scratch.set(Some(scratch.recycle()));
            drop(pin);
            self.wait_for_mailboxes(&outgoing, &full_mailboxes);
            self.run_or_queue(&outgoing, &mut callbacks.iter().map(SubscriptionRef::of).collect())
        };
        self.wait_for_backlogs(&outgoing, &full_backlogs);
        if !nested {
            *keep_alive = self.finish();
        }
        Ok(count)
    }

    /// The channel's own subscribers come first.
    #[inline]
    fn find<'p>(&self, channel: &[u8], pin: &'p Pin<'_>, scratch: &mut Scratch<'p>)
    where
        'a: 'p,
    {
        let Scratch { index, matches, .. } = scratch;
        let routes = &self.broker.routes;
        let snapshot = routes.channel(channel, pin);
        if snapshot.count > 0 {
            matches.push((None, snapshot));
        }
        routes.patterns(channel, pin, index, |topic, snapshot| matches.push((Some(topic.name()), snapshot)));
    }

    /// Shows `visit` each subscription that a publish to `channel` would match, in order.
    pub fn resolve(&self, thread: &Thread, channel: &[u8], visit: impl FnMut(SubscriptionRef<'_>)) {
        let pin = self.broker.routes.reclaimer.pin(thread);
        let mut scratch: Box<Scratch<'_>> = self.lane.scratch.take().unwrap_or_default();
        self.find(channel, &pin, &mut scratch);
        scratch.matches.iter().flat_map(|(_, snapshot)| snapshot.iter()).for_each(visit);
        self.lane.scratch.set(Some(scratch.recycle()));
    }

    /// How many subscriptions a publish to `channel` would match.
    pub(super) fn count_matches(&self, thread: &Thread, channel: &[u8]) -> usize {
        let pin = self.broker.routes.reclaimer.pin(thread);
        let mut scratch: Box<Scratch<'_>> = self.lane.scratch.take().unwrap_or_default();
        self.find(channel, &pin, &mut scratch);
        let count = scratch.matches.iter().map(|(_, snapshot)| snapshot.count).sum();
        self.lane.scratch.set(Some(scratch.recycle()));
        count
    }

    /// Adds publishes that a host delivered by itself to the broker's totals.
    pub fn count(&self, published: u64, matched: u64) {
        self.lane.count(published, matched);
    }

    #[inline]
    pub(super) fn is_nested(&self) -> bool {
        self.lane.busy.get() || self.origin.nested
    }

    /// Whether this publisher may run callbacks of that destination now. A host must not overtake what its
    /// own thread has already put in its backlog.
    #[inline(always)]
    pub(super) fn may_call(&self, destination: Destination) -> bool {
        if destination == Destination::ANY_THREAD {
            return !self.origin.network;
        }
        self.origin
            .backlog
            .is_some_and(|own| Destination::of(own) == destination && !self.lane.marks.borrow().is_waiting_in(own))
    }

    /// Ends an outermost publish.
    #[inline(always)]
    pub(super) fn finish(&self) -> KeepAlive {
        let keep_alive = if self.lane.unfinished.get() { Self { ..*self }.run_nested() } else { None };
        self.lane.busy.set(false);
        keep_alive
    }
}
