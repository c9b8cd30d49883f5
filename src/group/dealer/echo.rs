//! `echo(false)` for the members of a group on Redis. A payload does not say who published it, and the dealer may be
//! another broker. So a broker sends a [marker](Marker::Own) ahead of each publish that matches one of its own members
//! with `echo` off. A sharded link keeps order only within a slot, so there the marker goes on a *companion* channel in
//! the message's slot.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::wire::{self, Address, Marker};
use crate::broker::{BrokerState, Subscription};
use crate::log::Patience;
use crate::message::Envelope;
use crate::pattern::Indexed;
use crate::routes::{Kind, is_own};
use crate::sync::{Lock, Thread};
use crate::{Error, Message, Result};

/// A marker is forgotten once this many have come after it, as when its publish has failed.
const MOST_AWAITED: usize = 64;

/// Whether any broker of this process has had a member with `echo` off. Until then, publishes skip the check.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// The subscriptions of a broker's members that do not want its own publishes.
#[derive(Default)]
pub(super) struct Unechoed(Lock<Vec<Arc<Subscription>>>);

impl Unechoed {
    pub fn add(&self, broker: &BrokerState, subscription: &Arc<Subscription>) -> Result<()> {
        // The library's own payloads name their brokers.
        if subscription.client.echoes() || is_own(subscription.topic.name()) {
            return Ok(());
        }
        if is_sharded(broker) && wire::companion_channel(0, subscription.topic.name()).is_none() {
            return Err(Error::Unsupported);
        }
        IS_USED.store(true, Relaxed);
        self.0.lock().push(subscription.clone());
        Ok(())
    }

    pub fn forget_ended(&self) {
        self.0.lock().retain(|subscription| subscription.is_live());
    }

    fn groups_for(&self, channel: &[u8]) -> Vec<u64> {
        let matches = |it: &&Arc<Subscription>| match it.topic.kind() {
            Kind::Channel => it.topic.name() == channel,
            Kind::Pattern | Kind::Path => it.topic.pattern().matches(channel),
        };
        let mut groups: Vec<_> = self.0.lock().iter().filter(matches).filter_map(|it| it.client.group()).collect();
        groups.sort_unstable();
        groups.dedup();
        groups
    }
}

fn is_sharded(broker: &BrokerState) -> bool {
    broker.transport().is_some_and(|link| link.accepts(Kind::Pattern).is_err())
}

/// The channel on which the markers for one of a group's channels travel, unless that is the group's marker channel.
pub(super) fn companion_of(broker: &BrokerState, group: u64, channel: &[u8]) -> Option<Vec<u8>> {
    (is_sharded(broker) && !is_own(channel)).then(|| wire::companion_channel(group, channel)).flatten()
}

/// The link calls this before it queues a publish.
#[inline]
pub(crate) fn before_publish(broker: &Weak<BrokerState>, channel: &[u8], data: &[u8]) {
    if IS_USED.load(Relaxed) && !is_own(channel) {
        broker.upgrade().inspect(|broker| mark_own(broker, channel, data));
    }
}

fn mark_own(broker: &BrokerState, channel: &[u8], data: &[u8]) {
    let (Some(agency), Some(link)) = (super::existing_agency(broker), broker.transport()) else { return };
    for group in agency.unechoed.groups_for(channel) {
        let marker = Marker::Own.to_bytes(Address { broker: agency.id, seat: 0 }, wire::hash(channel, data));
        let channel = companion_of(broker, group, channel).unwrap_or_else(|| wire::marker_channel(group).into());
        // If there is no room for the marker, there is none for the message either, and the publisher tries both again.
        drop(link.publish(&Thread::current(), &Envelope::new(&channel, &marker), &Patience::NEVER));
    }
}

/// For a tap: the hashes of the messages that have been announced and have yet to come, each with its broker.
#[derive(Default)]
pub(super) struct Announced(VecDeque<(u64, u64)>);

impl Announced {
    pub fn add(&mut self, hash: u64, broker: u64) {
        self.0.push_back((hash, broker));
        self.0.drain(..self.0.len().saturating_sub(MOST_AWAITED));
    }

    /// The id of the broker that published `message`, or 0 if no marker announced it.
    pub fn take_origin(&mut self, message: &Message) -> u64 {
        let hash = (!self.0.is_empty()).then(|| wire::hash(message.channel(), message.data()));
        let place = self.0.iter().position(|(announced, _)| Some(*announced) == hash);
        place.and_then(|place| self.0.remove(place)).map_or(0, |(_, broker)| broker)
    }
}
