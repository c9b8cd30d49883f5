//! One publish: find the receivers, fill the mailboxes, run the callbacks.
//!
//! Invariant: the receivers are fixed before any user code runs, and no lock is held while it does.
//! The lane is busy from the first callback until every nested publish has had its turn.

use std::sync::Arc;

use super::lane::OwnLane;
use super::spool::Parcel;
use super::{Backlog, Home};
use crate::hub::Hub;
use crate::reclaim::Pin;
use crate::routes::{Audience, Receiver};
use crate::sync::{LiveThread, Thread, rare};
use crate::{Result, limits, pattern};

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
pub(super) type Match<'a> = (Option<&'a [u8]>, Audience<'a>);

/// Buffers that a lane reuses, so that a publish allocates nothing.
#[derive(Default)]
pub(super) struct Scratch<'a> {
    index: pattern::Scratch,
    matches: Vec<Match<'a>>,
    mailboxes: Vec<Receiver<'a>>,
    callbacks: Vec<Receiver<'a>>,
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
pub(crate) type KeepAlive = Option<Arc<Hub>>;

/// Publishes on the calling thread, and returns how many subscriptions matched.
#[inline(always)]
pub(crate) fn publish(hub: &Arc<Hub>, origin: &Origin<'_>, channel: &[u8], data: &[u8]) -> Result<usize> {
    limits::CHANNEL.check(channel.len())?;
    limits::PAYLOAD.check(data.len())?;
    let mut keep_alive = None;
    Ok(match publish_to_channel(hub, origin, channel, data, &mut keep_alive) {
        Some(count) => count,
        // Not `return`, which would send the usual result through memory too.
        None => {
            rare();
            publish_to_anyone(hub, origin, channel, data)?
        }
    })
}

/// The usual case, where there are no patterns and the channel has only callbacks to run or one subscriber,
/// is kept in straight-line code that needs no list of its own.
#[inline(always)]
fn publish_to_channel(
    hub: &Hub,
    origin: &Origin<'_>,
    channel: &[u8],
    data: &[u8],
    keep_alive: &mut KeepAlive,
) -> Option<usize> {
    if let Some(thread) = LiveThread::current()
        && let Some(lane) = hub.lanes.existing(&thread)
        && let publisher = (Publisher { hub, lane, origin })
        && !publisher.is_nested()
        && hub.routes.is_plain()
    {
        let pin = hub.routes.reclaimer.pin_live(&thread);
        let audience = hub.routes.channel(channel, &pin);
        if publisher.may_call(audience.home) {
            let count = audience.count;
            lane.count(1, count as u64);
            publisher.call_channel(channel, data, audience);
            drop(pin);
            *keep_alive = publisher.finish();
            return Some(count);
        }
        if let Some(lone) = audience.lone()
            && (Publisher { ..publisher }).fill_one(channel, data, lone)
        {
            lane.count(1, 1);
            return Some(1);
        }
    }
    None
}

#[inline(never)]
fn publish_to_anyone(hub: &Arc<Hub>, origin: &Origin<'_>, channel: &[u8], data: &[u8]) -> Result<usize> {
    if let Some(uplink) = hub.routes.uplink() {
        return super::remote::send(hub, uplink, channel, data);
    }
    let (thread, mut keep_alive) = (Thread::current(), None);
    Publisher::new(hub, &thread, origin).publish(&thread, channel, data, &mut keep_alive)
}

/// One thread's call into one broker.
pub(crate) struct Publisher<'a> {
    pub(super) hub: &'a Hub,
    pub(super) lane: OwnLane<'a>,
    pub(super) origin: &'a Origin<'a>,
}

impl<'a> Publisher<'a> {
    #[inline]
    pub fn new(hub: &'a Hub, thread: &'a Thread, origin: &'a Origin<'a>) -> Self {
        Self { hub, lane: hub.lanes.own(thread), origin }
    }

    #[inline(always)]
    fn publish(self, thread: &Thread, channel: &[u8], data: &[u8], keep_alive: &mut KeepAlive) -> Result<usize> {
        let pin = self.hub.routes.reclaimer.pin(thread);
        let mut scratch: Box<Scratch<'_>> = self.lane.scratch.take().unwrap_or_default();
        self.find(channel, &pin, &mut scratch);
        let nested = self.is_nested();
        if !nested && scratch.matches.iter().all(|(_, audience)| self.may_call(audience.home)) {
            let count = scratch.matches.iter().map(|(_, audience)| audience.count).sum();
            self.lane.count(1, count as u64);
            self.call_matches(channel, data, &scratch.matches);
            self.lane.scratch.set(Some(scratch.recycle()));
            drop(pin);
            *keep_alive = self.finish();
            return Ok(count);
        }

        let Scratch { matches, mailboxes, callbacks, .. } = &mut *scratch;
        for (_, audience) in matches {
            for receiver in audience.iter() {
                if receiver.member.home() == Home::MAILBOX { &mut *mailboxes } else { &mut *callbacks }.push(receiver);
            }
        }
        let (parcel, count) = (Parcel::new(channel, data), mailboxes.len() + callbacks.len());
        if nested {
            self.check_nested_limits(&parcel, callbacks.len())?;
        }
        self.lane.count(1, count as u64);

        let full_mailboxes = self.fill_mailboxes(&parcel, mailboxes);
        let full_backlogs = if full_mailboxes.is_empty() {
            let full_backlogs = self.run_or_queue(&parcel, callbacks);
            self.lane.scratch.set(Some(scratch.recycle()));
            drop(pin);
            full_backlogs
        } else {
            let callbacks: Vec<_> = callbacks.iter().map(|receiver| receiver.to_arc()).collect();
            self.lane.scratch.set(Some(scratch.recycle()));
            drop(pin);
            self.wait_for_mailboxes(&parcel, &full_mailboxes);
            self.run_or_queue(&parcel, &mut callbacks.iter().map(Receiver::of).collect())
        };
        self.wait_for_backlogs(&parcel, &full_backlogs);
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
        let routes = &self.hub.routes;
        let audience = routes.channel(channel, pin);
        if audience.count > 0 {
            matches.push((None, audience));
        }
        routes.patterns(channel, pin, index, |topic, audience| matches.push((Some(topic.name()), audience)));
    }

    /// Shows `visit` each subscription that a publish to `channel` would match, in order.
    pub fn resolve(&self, thread: &Thread, channel: &[u8], visit: impl FnMut(Receiver<'_>)) {
        let pin = self.hub.routes.reclaimer.pin(thread);
        let mut scratch: Box<Scratch<'_>> = self.lane.scratch.take().unwrap_or_default();
        self.find(channel, &pin, &mut scratch);
        scratch.matches.iter().flat_map(|(_, audience)| audience.iter()).for_each(visit);
        self.lane.scratch.set(Some(scratch.recycle()));
    }

    /// How many subscriptions a publish to `channel` would match.
    pub(super) fn count_matches(&self, thread: &Thread, channel: &[u8]) -> usize {
        let pin = self.hub.routes.reclaimer.pin(thread);
        let mut scratch: Box<Scratch<'_>> = self.lane.scratch.take().unwrap_or_default();
        self.find(channel, &pin, &mut scratch);
        let count = scratch.matches.iter().map(|(_, audience)| audience.count).sum();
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

    /// Whether this publisher may run callbacks of that home now. A host must not overtake what its
    /// own thread has already put in its backlog.
    #[inline(always)]
    pub(super) fn may_call(&self, home: Home) -> bool {
        if home == Home::ANY_THREAD {
            return !self.origin.network;
        }
        self.origin.backlog.is_some_and(|own| Home::of(own) == home && !self.lane.marks.borrow().is_waiting_in(own))
    }

    /// Ends an outermost publish.
    #[inline(always)]
    pub(super) fn finish(&self) -> KeepAlive {
        let keep_alive = if self.lane.unfinished.get() { Self { ..*self }.run_nested() } else { None };
        self.lane.busy.set(false);
        keep_alive
    }
}
