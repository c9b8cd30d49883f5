//! The subscriptions that one client holds.

use std::sync::Arc;

use hashbrown::HashTable;

use super::subscribers::Listed;
use super::{Class, Destination, Kind, Subscription, Topic};
use crate::sync::Lock;
use crate::sync::primitives::atomic::AtomicU32;

/// What the routes need of a client. Dropping one must run no user code.
pub(crate) trait Subscriber: Sized + Send + Sync + 'static {
    /// It never changes.
    fn destination(&self) -> Destination;

    /// What a topic's list says of it. [`Destination::MIXED`] has publishers look at each subscription.
    #[inline(always)]
    fn listed_destination(&self) -> Destination {
        self.destination()
    }

    fn holdings(&self) -> &Lock<Holdings<Self>>;

    /// A number for one of its subscriptions, which never changes. A topic keeps the sum of these for each class.
    fn key(_subscription: &Subscription<Self>) -> (Class, u64) {
        (Class::Patient, 0)
    }
}

impl<C: Subscriber> Listed for Subscription<C> {
    type Client = C;

    fn client(&self) -> &C {
        &self.client
    }

    #[inline(always)]
    fn destination(&self) -> Destination {
        self.client.listed_destination()
    }

    #[inline(always)]
    fn key(&self) -> (Class, u64) {
        C::key(self)
    }

    fn position(&self) -> &AtomicU32 {
        &self.position
    }
}

/// The owner of a client's subscriptions. Each keeps the client, and so this, alive until the writer ends it.
pub(crate) struct Holdings<C> {
    channels: HashTable<Arc<Subscription<C>>>,
    /// Most clients have none.
    patterns: Option<Box<HashTable<Arc<Subscription<C>>>>>,
}

impl<C> Default for Holdings<C> {
    fn default() -> Self {
        Self { channels: HashTable::new(), patterns: None }
    }
}

/// Hashes an address so that neighbours in memory stay neighbours in the table. Filling, growing
/// and emptying a large table then walk memory nearly in order.
fn hash<S>(topic: &Topic<S>) -> u64 {
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    let address = std::ptr::from_ref(topic).addr() as u64;
    let place = ((address >> 14).wrapping_mul(MIX) >> 32) + (address >> 4);
    (place & (u64::MAX >> 7)) | (address.wrapping_mul(MIX) & !(u64::MAX >> 7))
}

impl<C> Holdings<C> {
    fn set(&mut self, kind: Kind) -> &mut HashTable<Arc<Subscription<C>>> {
        if kind.is_pattern() { self.patterns.get_or_insert_default() } else { &mut self.channels }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Subscription<C>>> {
        self.channels.iter().chain(self.patterns.as_deref().into_iter().flatten())
    }

    pub fn len(&self) -> usize {
        self.channels.len() + self.patterns.as_ref().map_or(0, |patterns| patterns.len())
    }

    pub(super) fn holds(&mut self, topic: &Topic<Subscription<C>>) -> bool {
        self.set(topic.kind()).find(hash(topic), |held| std::ptr::eq(&*held.topic, topic)).is_some()
    }

    pub(super) fn insert(&mut self, new: Arc<Subscription<C>>) {
        self.set(new.topic.kind()).insert_unique(hash(&new.topic), new, |held| hash(&held.topic));
    }

    pub(super) fn remove(&mut self, topic: &Topic<Subscription<C>>) -> Option<Arc<Subscription<C>>> {
        let set = self.set(topic.kind());
        let (old, _) = set.find_entry(hash(topic), |held| std::ptr::eq(&*held.topic, topic)).ok()?.remove();
        if set.len() < set.capacity() / 8 {
            set.shrink_to(set.len() * 2, |held| hash(&held.topic));
        }
        Some(old)
    }

    /// Takes the channels, or else both kinds of pattern.
    pub(super) fn take(&mut self, kind: Kind) -> impl Iterator<Item = Arc<Subscription<C>>> + use<C> {
        std::mem::take(self.set(kind)).into_iter()
    }

    pub fn names(&mut self, kind: Kind) -> Vec<Vec<u8>> {
        let of_kind = self.set(kind).iter().filter(|held| held.topic.kind() == kind);
        of_kind.map(|held| held.topic.name().to_vec()).collect()
    }
}
