//! Who is subscribed to what: from each topic to its clients, and from each client to its topics.
//!
//! Invariant: both sides change together, under the roster's lock, whose holder is "the writer".
//! Publishers read under a pin and write nothing. A topic is in the tables exactly while it has a
//! subscription, and a subscription is retired only after it is unlinked, which keeps its topic
//! and its client alive for every reader that could have seen it.

mod holdings;
mod subscribers;
mod subscription;
mod topic;

use std::hash::{BuildHasher, Hasher};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

pub(crate) use holdings::Holdings;
pub(crate) use subscribers::{Audience, Slot};
pub(crate) use subscription::{Receiver, Subscription};
pub(crate) use topic::{Kind, Topic};

use crate::delivery::Member;
use crate::pattern::{self, Index};
use crate::reclaim::{Pin, Reclaimer};
use crate::sync::primitives::RandomState;
use crate::sync::{Apart, Lock, Locked};
use crate::table::Table;
use crate::uplink::Uplink;
use crate::{Error, Result};

/// Roughly what a subscription and its topic take, beside the name.
const SUBSCRIPTION_BYTES: usize = 112;

pub(crate) struct Routes {
    hasher: RandomState,
    channels: Table<Topic>,
    /// Patterns by their text, for the writer.
    patterns: Table<Topic>,
    /// Patterns by what they match, for publishers.
    index: Index<Topic>,
    /// There is no pattern and no uplink, which a publisher learns from one load.
    is_plain: AtomicBool,
    uplink: OnceLock<Box<dyn Uplink>>,
    pub reclaimer: Reclaimer,
    /// Changes after every change of the routes, for those who cache them.
    pub generation: Apart<AtomicU32>,
    roster: Apart<Lock<Roster>>,
}

/// The open clients. Each knows its seat.
#[derive(Default)]
struct Roster {
    members: Vec<Arc<Member>>,
    closed: bool,
}

/// The right to change the routes.
pub(crate) struct Writer<'a> {
    routes: &'a Routes,
    roster: Locked<'a, Roster>,
}

impl Routes {
    pub fn new() -> Self {
        Self {
            hasher: RandomState::default(),
            channels: Table::new(),
            patterns: Table::new(),
            index: Index::new(),
            is_plain: AtomicBool::new(true),
            uplink: OnceLock::new(),
            reclaimer: Reclaimer::new(),
            generation: Apart::default(),
            roster: Apart::default(),
        }
    }

    pub fn write(&self) -> Writer<'_> {
        Writer { routes: self, roster: self.roster.lock() }
    }

    #[inline(always)]
    fn hash(&self, name: &[u8]) -> u32 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(name);
        hasher.finish() as u32
    }

    fn table(&self, kind: Kind) -> &Table<Topic> {
        if kind == Kind::Channel { &self.channels } else { &self.patterns }
    }

    /// Those subscribed to the channel itself.
    #[inline(always)]
    pub fn channel<'a>(&self, channel: &[u8], pin: &'a Pin<'_>) -> Audience<'a> {
        // SAFETY: a topic that is found under a pin lives as long as the pin.
        let topic = |pointer: NonNull<Topic>| unsafe { pointer.as_ref() };
        match self.channels.find(
            self.hash(channel),
            pin,
            #[inline(always)]
            |pointer| topic(pointer).is_named(channel),
        ) {
            Some(pointer) => topic(pointer).subscribers.audience(pin),
            None => Audience::NOBODY,
        }
    }

    /// Whether a publish goes to its channel's subscribers and nowhere else.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain.load(Relaxed)
    }

    /// The server that every publish goes through, if there is one.
    #[inline]
    pub fn uplink(&self) -> Option<&dyn Uplink> {
        self.uplink.get().map(|uplink| &**uplink)
    }

    #[inline]
    pub fn has_patterns(&self) -> bool {
        !self.index.is_empty()
    }

    /// Calls `found` for each pattern that matches the channel.
    #[inline]
    pub fn patterns<'a>(
        &'a self,
        channel: &[u8],
        pin: &'a Pin<'_>,
        scratch: &mut pattern::Scratch,
        mut found: impl FnMut(&'a Topic, Audience<'a>),
    ) {
        if self.has_patterns() {
            self.index.find(channel, pin, scratch, |topic| found(topic, topic.subscribers.audience(pin)));
        }
    }
}

/// Another reference to a topic that is in a table.
///
/// # Safety
/// The caller is the writer, and got the pointer from a table.
unsafe fn share(topic: NonNull<Topic>) -> Arc<Topic> {
    // SAFETY: tables hold pointers from `Arc::as_ptr`, to topics that a subscription keeps alive.
    unsafe {
        Arc::increment_strong_count(topic.as_ptr());
        Arc::from_raw(topic.as_ptr())
    }
}

fn pointer_to(topic: &Arc<Topic>) -> NonNull<Topic> {
    NonNull::new(Arc::as_ptr(topic).cast_mut()).expect("an Arc is not null")
}

impl Writer<'_> {
    fn find(&self, kind: Kind, name: &[u8]) -> Option<Arc<Topic>> {
        // SAFETY: this is the writer, and the table's topics are alive.
        unsafe {
            let is_it = |topic: NonNull<Topic>| topic.as_ref().is_named(name) && topic.as_ref().kind() == kind;
            self.routes.table(kind).find_as_writer(self.routes.hash(name), is_it).map(|topic| share(topic))
        }
    }

    /// Call it once, before the broker has a client.
    #[cfg(feature = "redis")]
    pub fn set_uplink(&mut self, uplink: Box<dyn Uplink>) {
        self.routes.uplink.get_or_init(|| uplink);
        self.changed();
    }

    fn changed(&mut self) {
        let is_plain = !self.routes.has_patterns() && self.routes.uplink().is_none();
        if is_plain != self.routes.is_plain() {
            self.routes.is_plain.store(is_plain, Relaxed);
        }
        let generation = &self.routes.generation;
        generation.store(generation.load(Relaxed).wrapping_add(1), Release);
    }

    /// Seats a new client. A closed broker closes it instead.
    pub fn admit(&mut self, member: &Arc<Member>) {
        if self.roster.closed {
            member.set_ended(Error::Closed);
        } else {
            member.seat.store(self.roster.members.len(), Relaxed);
            self.roster.members.push(member.clone());
        }
    }

    /// Ends a client's subscriptions for good, because it is [`Error::Closed`] or had an
    /// [`Error::Overflow`].
    pub fn dismiss(&mut self, member: &Member, reason: Error) {
        let was_closed = member.is_closed();
        member.set_ended(reason);
        let mut holdings = member.holdings.lock();
        for kind in [Kind::Channel, Kind::Pattern] {
            self.unlink_all(holdings.take(kind), reason == Error::Overflow);
        }
        if reason == Error::Closed && !was_closed {
            let (members, seat) = (&mut self.roster.members, member.seat.load(Relaxed));
            members.swap_remove(seat);
            if let Some(moved) = members.get(seat) {
                moved.seat.store(seat, Relaxed);
            }
            if members.len() < members.capacity() / 4 {
                members.shrink_to(members.len() * 2);
            }
        }
    }

    /// Admits nobody from now on, and returns those who are still seated.
    pub fn close(&mut self) -> Vec<Arc<Member>> {
        self.roster.closed = true;
        self.members()
    }

    pub fn subscribe(&mut self, member: &Arc<Member>, kind: Kind, name: &[u8]) -> Result<usize> {
        member.check_open()?;
        self.routes.uplink().map_or(Ok(()), Uplink::check)?;
        let mut holdings = member.holdings.lock();
        let (topic, is_new) = match self.find(kind, name) {
            Some(topic) if holdings.holds(&topic) => return Ok(holdings.len()),
            Some(topic) => (topic, false),
            None => (Arc::new(Topic::new(kind, name)?), true),
        };
        let new = Arc::new(Subscription::new(member.clone(), topic));
        let Routes { index, reclaimer, .. } = self.routes;
        // SAFETY: this is the writer. The holdings keep the subscription, and so its topic, until
        // `unlink` has taken them out again.
        unsafe {
            new.topic.subscribers.add(Receiver::of(&new), reclaimer);
            if is_new {
                self.routes.table(kind).insert(self.routes.hash(name), pointer_to(&new.topic), reclaimer);
                if kind != Kind::Channel {
                    index.insert(pointer_to(&new.topic), reclaimer);
                }
            }
        }
        self.routes.uplink().inspect(|uplink| uplink.join(&new));
        holdings.insert(new);
        self.changed();
        Ok(holdings.len())
    }

    pub fn unsubscribe(&mut self, member: &Member, kind: Kind, name: &[u8]) -> Result<usize> {
        member.check_open()?;
        let mut holdings = member.holdings.lock();
        if let Some(old) = self.find(kind, name).and_then(|topic| holdings.remove(&topic)) {
            self.unlink(old, false);
        }
        Ok(holdings.len())
    }

    /// Ends all the client's channels, or else all its patterns of both kinds.
    pub fn unsubscribe_all(&mut self, member: &Member, kind: Kind) -> Result<usize> {
        member.check_open()?;
        let mut holdings = member.holdings.lock();
        self.unlink_all(holdings.take(kind), false);
        Ok(holdings.len())
    }

    /// Each few are looked up first, so that their misses in a large table overlap. Unlinking has
    /// atomic steps, which would take those misses one at a time.
    fn unlink_all(&mut self, mut all: impl Iterator<Item = Arc<Subscription>>, by_overflow: bool) {
        loop {
            let few: [_; 16] = std::array::from_fn(|_| all.next());
            if few[0].is_none() {
                return;
            }
            for topic in few.iter().flatten().map(|old| &old.topic) {
                let (table, hash) = (self.routes.table(topic.kind()), self.routes.hash(topic.name()));
                // SAFETY: this is the writer.
                std::hint::black_box(unsafe { table.find_as_writer(hash, |other| other == pointer_to(topic)) });
            }
            few.into_iter().flatten().for_each(|old| self.unlink(old, by_overflow));
        }
    }

    fn unlink(&mut self, old: Arc<Subscription>, by_overflow: bool) {
        old.end(by_overflow);
        self.routes.uplink().inspect(|uplink| uplink.leave(&old));
        let Routes { index, reclaimer, .. } = self.routes;
        let (kind, name) = (old.topic.kind(), old.topic.name());
        // SAFETY: this is the writer, and `subscribe` linked all of these.
        unsafe {
            if !old.topic.subscribers.remove(&old, reclaimer) {
                self.routes.table(kind).remove(self.routes.hash(name), pointer_to(&old.topic), reclaimer);
                if kind != Kind::Channel {
                    index.remove(pointer_to(&old.topic), reclaimer);
                }
            }
        }
        let bytes = SUBSCRIPTION_BYTES + name.len();
        reclaimer.retire_arc(old, bytes);
        self.changed();
    }

    pub fn numsub(&self, channel: &[u8]) -> usize {
        // SAFETY: this is the writer.
        self.find(Kind::Channel, channel).map_or(0, |topic| unsafe { topic.subscribers.audience_as_writer() }.count)
    }

    /// How many channels, or else patterns of both kinds, have a subscriber.
    pub fn count(&self, kind: Kind) -> usize {
        // SAFETY: this is the writer.
        unsafe { self.routes.table(kind).len() }
    }

    pub fn members(&self) -> Vec<Arc<Member>> {
        self.roster.members.clone()
    }

    pub fn clients(&self) -> usize {
        self.roster.members.len()
    }

    /// The channels, or else the patterns of both kinds, that have a subscriber.
    pub fn topics(&self, kind: Kind) -> Vec<Arc<Topic>> {
        // SAFETY: this is the writer.
        unsafe { self.routes.table(kind).entries().map(|topic| share(topic)).collect() }
    }
}
