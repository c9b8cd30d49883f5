//! The messages that wait for a group at its dealer, and what happens past their bounds.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::wire::{Item, POLICIES};
use crate::{MailboxOptions, Overflow, Queued};

/// An item's place in the order of dealing. Those that come back go before the rest.
pub(super) type Place = i64;

#[derive(Default)]
pub(super) struct Queue {
    items: BTreeMap<Place, Item>,
    /// No item has had a place outside these.
    first: Place,
    last: Place,
    queued: Queued,
    pub options: MailboxOptions,
    /// With `latest`, where each channel's message waits.
    latest: HashMap<Box<[u8]>, Place>,
}

fn size_of(item: &Item) -> Queued {
    item.job().map_or(Queued::default(), |_| Queued { messages: 1, bytes: Queued::OVERHEAD + item.len() })
}

/// The most generous of each option.
pub(super) fn most_generous(all: impl Iterator<Item = MailboxOptions>) -> Option<MailboxOptions> {
    all.reduce(|one, other| {
        let policy = POLICIES.into_iter().find(|policy| [one.policy(), other.policy()].contains(policy));
        MailboxOptions {
            max_messages: one.bounds().messages.max(other.bounds().messages),
            max_bytes: one.max_bytes.max(other.max_bytes),
            overflow: policy,
            latest: one.latest && other.latest,
            ..one
        }
    })
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn has_room_for(&self, item: &Item) -> bool {
        let (with, bounds) = (self.queued.plus(size_of(item)), self.options.bounds());
        with.messages <= 1 || (with.messages <= bounds.messages && with.bytes <= bounds.bytes)
    }

    fn insert(&mut self, place: Place, item: Item) {
        self.queued = self.queued.plus(size_of(&item));
        if let Some(job) = item.job().filter(|_| self.options.latest) {
            self.latest.entry(job.channel().into()).or_insert(place);
        }
        self.items.insert(place, item);
    }

    pub fn remove(&mut self, place: Place) -> Option<Item> {
        let item = self.items.remove(&place)?;
        self.queued = self.queued.minus(size_of(&item));
        if let Some(job) = item.job().filter(|job| self.latest.get(job.channel()) == Some(&place)) {
            self.latest.remove(job.channel());
        }
        Some(item)
    }

    /// Adds a new message. A publisher on Redis cannot be slowed, so `block` drops the oldest. It returns false if the
    /// members are to be cut off. `on_drop` is shown each message for which there is no room.
    pub fn push(&mut self, item: Item, on_drop: impl Fn(&Item)) -> bool {
        if let Some(&place) = item.job().and_then(|job| self.latest.get(job.channel())) {
            self.remove(place);
            self.insert(place, item);
            self.lose_at_front(1);
            return true;
        }
        while !self.has_room_for(&item) {
            match self.options.policy() {
                Overflow::Disconnect => {
                    on_drop(&item);
                    return false;
                }
                Overflow::DropNewest => {
                    on_drop(&item);
                    match self.items.get_mut(&self.last) {
                        Some(Item::Gap(count)) => *count += 1,
                        _ => self.append(Item::Gap(1)),
                    }
                    return true;
                }
                Overflow::Block | Overflow::DropOldest => {
                    let oldest = self.items.iter().find(|(_, item)| item.job().is_some()).map(|(place, _)| *place);
                    oldest.and_then(|place| self.remove(place)).inspect(&on_drop);
                    self.lose_at_front(1);
                }
            }
        }
        self.append(item);
        true
    }

    fn append(&mut self, item: Item) {
        self.last += 1;
        self.insert(self.last, item);
    }

    fn lose_at_front(&mut self, count: u64) {
        match self.items.values_mut().next() {
            Some(Item::Gap(so_far)) => *so_far += count,
            _ => self.put_back(vec![Item::Gap(count)]),
        }
    }

    /// Puts items at the front, in their order, whatever the bounds.
    pub fn put_back(&mut self, items: Vec<Item>) {
        for item in items.into_iter().rev() {
            self.first -= 1;
            self.insert(self.first, item);
        }
    }

    /// The lowest place that has been used. It changes whenever an item is put at the front.
    pub fn first(&self) -> Place {
        self.first
    }

    pub fn from(&self, place: Place) -> impl Iterator<Item = (Place, &Item)> {
        self.items.range(place..).map(|(place, item)| (*place, item))
    }

    pub fn take_unless(&mut self, mut stays: impl FnMut(&Item) -> bool) -> Vec<Item> {
        let leaving: Vec<_> = self.from(Place::MIN).filter(|(_, item)| !stays(item)).map(|(place, _)| place).collect();
        leaving.into_iter().filter_map(|place| self.remove(place)).collect()
    }

    pub fn take_all(&mut self) -> Vec<Item> {
        (self.queued, self.latest) = Default::default();
        std::mem::take(&mut self.items).into_values().collect()
    }
}
