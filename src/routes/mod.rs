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
pub(crate) use subscribers::{Entry, Snapshot};
pub(crate) use subscription::{Subscription, SubscriptionRef};
pub(crate) use topic::{Kind, Topic};

use crate::delivery::ClientState;
use crate::delivery::transport::Transport;
use crate::ground::primitives::RandomState;
use crate::ground::reclaim::{Pin, Reclaimer};
use crate::ground::table::Table;
use crate::ground::{CachePadded, Lock, Locked};
use crate::pattern::{self, Index};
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
    /// There is no pattern and no transport, which a publisher learns from one load.
    is_plain: AtomicBool,
    transport: OnceLock<Box<dyn Transport>>,
    pub reclaimer: Reclaimer,
    /// Changes after every change of the routes, for those who cache them.
    pub generation: CachePadded<AtomicU32>,
    roster: CachePadded<Lock<Roster>>,
}

/// The open clients. Each knows its seat.
#[derive(Default)]
struct Roster {
    clients: Vec<Arc<ClientState>>,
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
            transport: OnceLock::new(),
            reclaimer: Reclaimer::new(),
            generation: CachePadded::default(),
            roster: CachePadded::default(),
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
    pub fn channel<'a>(&self, channel: &[u8], pin: &'a Pin<'_>) -> Snapshot<'a> {
        // SAFETY: a topic that is found under a pin lives as long as the pin.
        let topic = |pointer: NonNull<Topic>| unsafe { pointer.as_ref() };
        match self.channels.find(
            self.hash(channel),
            pin,
            #[inline(always)]
            |pointer| topic(pointer).is_named(channel),
        ) {
            Some(pointer) => topic(pointer).subscribers.snapshot(pin),
            None => Snapshot::NOBODY,
        }
    }

    /// Whether a publish goes to its channel's subscribers and nowhere else.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain.load(Relaxed)
    }

    /// The server that every publish goes through, if there is one.
    #[inline]
    pub fn transport(&self) -> Option<&dyn Transport> {
        self.transport.get().map(|transport| &**transport)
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
        mut found: impl FnMut(&'a Topic, Snapshot<'a>),
    ) {
        if self.has_patterns() {
            self.index.find(channel, pin, scratch, |topic| found(topic, topic.subscribers.snapshot(pin)));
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
    pub fn set_transport(&mut self, transport: Box<dyn Transport>) {
        self.routes.transport.get_or_init(|| transport);
        self.changed();
    }

    fn changed(&mut self) {
        let is_plain = !self.routes.has_patterns() && self.routes.transport().is_none();
        if is_plain != self.routes.is_plain() {
            self.routes.is_plain.store(is_plain, Relaxed);
        }
        let generation = &self.routes.generation;
        generation.store(generation.load(Relaxed).wrapping_add(1), Release);
    }

    /// Seats a new client. A closed broker closes it instead.
    pub fn admit(&mut self, client: &Arc<ClientState>) {
        if self.roster.closed {
            client.set_ended(Error::Closed);
        } else {
            client.seat.store(self.roster.clients.len(), Relaxed);
            self.roster.clients.push(client.clone());
        }
    }

    /// Ends a client's subscriptions for good, because it is [`Error::Closed`] or had an
    /// [`Error::Overflow`].
    pub fn dismiss(&mut self, client: &ClientState, reason: Error) {
        let was_closed = client.is_closed();
        client.set_ended(reason);
        let mut holdings = client.holdings.lock();
        for kind in [Kind::Channel, Kind::Pattern] {
            self.unlink_all(holdings.take(kind), reason == Error::Overflow);
        }
        if reason == Error::Closed && !was_closed {
            let (clients, seat) = (&mut self.roster.clients, client.seat.load(Relaxed));
            clients.swap_remove(seat);
            if let Some(moved) = clients.get(seat) {
                moved.seat.store(seat, Relaxed);
            }
            if clients.len() < clients.capacity() / 4 {
                clients.shrink_to(clients.len() * 2);
            }
        }
    }

    /// Admits nobody from now on, and returns those who are still seated.
    pub fn close(&mut self) -> Vec<Arc<ClientState>> {
        self.roster.closed = true;
        self.clients()
    }

    pub fn subscribe(&mut self, client: &Arc<ClientState>, kind: Kind, name: &[u8]) -> Result<usize> {
        client.check_open()?;
        self.routes.transport().map_or(Ok(()), Transport::check)?;
        let mut holdings = client.holdings.lock();
        let (topic, is_new) = match self.find(kind, name) {
            Some(topic) if holdings.holds(&topic) => return Ok(holdings.len()),
            Some(topic) => (topic, false),
            None => (Arc::new(Topic::new(kind, name)?), true),
        };
        let new = Arc::new(Subscription::new(client.clone(), topic));
        let Routes { index, reclaimer, .. } = self.routes;
        // SAFETY: this is the writer. The holdings keep the subscription, and so its topic, until
        // `unlink` has taken them out again.
        unsafe {
            new.topic.subscribers.add(SubscriptionRef::of(&new), reclaimer);
            if is_new {
                self.routes.table(kind).insert(self.routes.hash(name), pointer_to(&new.topic), reclaimer);
                if kind != Kind::Channel {
                    index.insert(pointer_to(&new.topic), reclaimer);
                }
            }
        }
        self.routes.transport().inspect(|transport| transport.join(&new));
        holdings.insert(new);
        self.changed();
        Ok(holdings.len())
    }

    pub fn unsubscribe(&mut self, client: &ClientState, kind: Kind, name: &[u8]) -> Result<usize> {
        client.check_open()?;
        let mut holdings = client.holdings.lock();
        if let Some(old) = self.find(kind, name).and_then(|topic| holdings.remove(&topic)) {
            self.unlink(old, false);
        }
        Ok(holdings.len())
    }

    /// Ends all the client's channels, or else all its patterns of both kinds.
    pub fn unsubscribe_all(&mut self, client: &ClientState, kind: Kind) -> Result<usize> {
        client.check_open()?;
        let mut holdings = client.holdings.lock();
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
        self.routes.transport().inspect(|transport| transport.leave(&old));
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
        self.find(Kind::Channel, channel).map_or(0, |topic| unsafe { topic.subscribers.snapshot_as_writer() }.count)
    }

    /// How many channels, or else patterns of both kinds, have a subscriber.
    pub fn count(&self, kind: Kind) -> usize {
        // SAFETY: this is the writer.
        unsafe { self.routes.table(kind).len() }
    }

    pub fn clients(&self) -> Vec<Arc<ClientState>> {
        self.roster.clients.clone()
    }

    pub fn client_count(&self) -> usize {
        self.roster.clients.len()
    }

    /// The channels, or else the patterns of both kinds, that have a subscriber.
    pub fn topics(&self, kind: Kind) -> Vec<Arc<Topic>> {
        // SAFETY: this is the writer.
        unsafe { self.routes.table(kind).entries().map(|topic| share(topic)).collect() }
    }
}
