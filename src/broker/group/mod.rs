//! Groups: subscriptions that share their messages, so that each goes to one of them.
//!
//! A publisher's [`sorter`] finds the groups that match, and leaves the message in a [`line`] of each. No member is
//! chosen yet. A [`member`] that holds nothing and wants more takes from the lines, so whichever is ready first gets
//! the message. A member that finds nothing is *idle*, and [`waking`] decides which idle member the next message wakes.
//!
//! The lines are the broker's [`Supply`]. An embedded broker keeps them on the [`heap`], and a bus in shared memory. On
//! Redis there are none, and a [`Dealer`] gives messages to members.
//!
//! Invariant: a message is taken from its line and put in a member's cursor under the groups' lock. So a member that
//! has unsubscribed, and then taken that lock, holds all that it will ever get.

#[cfg(fuzzing)]
#[path = "../../../tests/fuzz/member_door.rs"]
mod door;
mod heap;
mod line;
mod member;
mod membership;
mod sorter;
mod waking;
mod want;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hashbrown::HashMap;
use heap::HeapSupply;
pub(super) use member::Membership;
#[allow(unused_imports, reason = "only a bus has lines of its own")]
pub(crate) use {
    line::{LineName, Policy, Queue, Terms},
    member::now,
    sorter::{Sender, Sorter, Taker, Unwanted},
    want::{Head, Purpose, Want},
};

use super::transport::{Answer, Completion};
use super::{BrokerState, ClientState, Subscription};
use crate::Result;
use crate::message::{Envelope, Records};
use crate::sync::Lock;
use crate::sync::fork::ForkGuard;
use crate::sync::primitives::atomic::AtomicUsize;

/// Where state must have a fixed size, groups are hashed into this many *buckets*. Groups that share a bucket cause
/// each other needless wake-ups.
pub(crate) const BUCKETS: usize = 64;

pub(crate) fn bucket_of(group: u64) -> usize {
    group as usize % BUCKETS
}

/// Where the messages of a broker's groups wait.
pub(crate) trait Supply {
    /// Looks at the lines for the [`Purpose`] of `want`. With [`Purpose::Take`], it takes and returns the oldest
    /// messages that the member can have.
    fn take(&self, want: &mut Want<'_>) -> Option<Records>;

    /// Says whether a group in that bucket has an idle member here. After `true`, a message is either found by the
    /// next [`take`](Self::take), or leads to [`BrokerState::wake_members`].
    fn set_idle(&self, _bucket: usize, _is_idle: bool) {}

    /// Says whether a member is looking again and again, so that no other has to be woken for the next message.
    fn set_looking(&self, _bucket: usize, _is_looking: bool) {}

    /// Gives a message to the group again. Returns false if no member wants it.
    fn hand_back(&self, sender: Sender, envelope: &Envelope<'_>) -> bool;

    /// Drops this broker's messages for a group that no member wants any more, and returns how many they are.
    fn drop_unwanted(&self, group: u64) -> u64;

    /// Takes the last bytes of each message on the library's own channels that this broker's publishes have dropped.
    fn take_dropped(&self) -> Vec<Box<[u8]>>;

    /// Whether a message that this broker has published, with an earlier stamp, may still wait for the group. Only a bus
    /// is asked.
    fn has_waiting_before(&self, _group: u64, _stamp: u64) -> bool {
        false
    }

    /// Shows `visit` each member that a publish to `channel` could reach, or with `None` each that there is.
    fn visit_takers(&self, channel: Option<&[u8]>, visit: &mut dyn FnMut(&Taker));
}

/// Gives messages to a broker's members on Redis, which has no lines to take from. It is called under no lock.
pub(crate) trait Dealer: Send + Sync {
    /// A member has a new subscription, of which the transport does not hear. An error undoes it.
    fn subscribed(&self, subscription: &Arc<Subscription>) -> Result<()>;

    /// These subscriptions of a member have ended. What it holds for them is to be [taken back](BrokerState::take_back).
    fn unsubscribed(&self, member: &Arc<ClientState>, ended: &[Arc<Subscription>]);

    /// The member holds nothing, and its reader wants more. It is called again and again, and must not wait.
    fn ready(&self, member: &Arc<ClientState>);

    /// Whether other brokers have members of the group.
    fn has_others(&self, group: u64) -> bool;

    /// Whether the group has no subscriptions but this member's.
    fn is_last(&self, member: &ClientState) -> bool;

    /// Gives the member all that waits for it in this broker, whatever its `prefetch`. It waits only briefly.
    fn give_all(&self, member: &Arc<ClientState>);

    /// Waits until the subscriptions of this broker's members of a group hold, or with `None` those of all its groups.
    fn flush(&self, group: Option<u64>, timeout: Duration) -> Answer;

    /// Like [`flush`](Self::flush), but gives the answer to `done`, on a thread that may run user code.
    fn flush_then(&self, group: Option<u64>, timeout: Duration, done: Completion);
}

/// What a broker keeps for its groups. All but the dealer is made with the first member.
#[derive(Default)]
pub(super) struct Groups {
    dealer: OnceLock<Arc<dyn Dealer>>,
    heap: OnceLock<Box<HeapSupply>>,
    members: OnceLock<Box<Members>>,
}

struct Members {
    /// This is the groups' lock.
    state: Lock<State>,
    /// How many members are idle.
    idle: AtomicUsize,
}

struct State {
    /// The idle members of each group. The first has been so for longest.
    idle: HashMap<u64, Vec<Arc<ClientState>>>,
    /// How many of them each bucket has.
    counts: [u32; BUCKETS],
    last_match: want::LastMatch,
}

/// Gets a value, or makes it. Forks are held off meanwhile, or the child would wait for the value for ever.
fn made_once<T>(place: &OnceLock<Box<T>>, make: impl FnOnce() -> T) -> &T {
    place.get().unwrap_or_else(|| {
        let _no_fork = ForkGuard::enter();
        place.get_or_init(|| Box::new(make()))
    })
}

impl Groups {
    fn members(&self) -> &Members {
        made_once(&self.members, || {
            let state = State { idle: HashMap::new(), counts: [0; BUCKETS], last_match: Default::default() };
            Members { state: Lock::new(state), idle: 0.into() }
        })
    }
}

impl BrokerState {
    /// Call it once, before the broker has a client.
    #[allow(dead_code, reason = "only Redis has one")]
    pub fn set_dealer(&self, dealer: Arc<dyn Dealer>) {
        drop(self.groups.dealer.set(dealer));
    }

    pub fn dealer(&self) -> Option<&dyn Dealer> {
        self.groups.dealer.get().map(|dealer| &**dealer)
    }

    fn supply(&self) -> Option<&dyn Supply> {
        match self.transport() {
            Some(transport) => transport.supply(),
            None => self.groups.heap.get().map(|heap| &**heap as _),
        }
    }

    /// As [`Supply::take_dropped`]. It costs nothing until something has been dropped.
    pub fn take_dropped_by_groups(&self) -> Vec<Box<[u8]>> {
        let supply = sorter::HAS_DROPPED_OWN.load(Relaxed).then(|| self.supply()).flatten();
        supply.map(Supply::take_dropped).unwrap_or_default()
    }

    /// Whether a message that this broker had published by `time`, a tick of the coarse clock, may still wait for the group.
    pub fn has_waiting_since(&self, group: u64, time: u64) -> bool {
        self.supply().is_some_and(|supply| supply.has_waiting_before(group, (time + 1) << line::COUNT_BITS))
    }

    /// Shows `visit` the broker's id of each group member that a publish to `channel` could reach. On Redis it shows none.
    pub fn group_members(&self, channel: &[u8], visit: &mut dyn FnMut(u64)) {
        // An embedded broker lists its members with 0 for the broker's id.
        let own = self.transport().is_none().then(|| self.id());
        self.supply().inspect(|it| it.visit_takers(Some(channel), &mut |taker| visit(own.unwrap_or(taker.broker))));
    }
}
