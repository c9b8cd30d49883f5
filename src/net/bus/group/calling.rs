//! Waking one idle member for each message.
//!
//! A publisher prefers a member that is already looking for messages. Otherwise it *calls* the idle member that it has
//! called least recently. That member may be frozen or busy. So while other idle members have been passed over, the
//! bus's thread *recalls*: it calls all the idle members of any line that has not moved since its last look.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::{GroupWords, Outgoing};
use crate::broker::group::{BUCKETS, Queue, Taker, bucket_of};
use crate::net::bus::connection::Connection;
use crate::net::bus::parkings::Parkings;
use crate::net::bus::protocol::MemberId;
use crate::net::bus::state::State;
use crate::net::words::{Standing, Wake};
use crate::sync::Thread;

const RECALL_EVERY: Duration = Duration::from_millis(2);

/// A member of the bus that has members of groups.
struct Callee {
    /// `None` if the callee is this member itself.
    connection: Option<Arc<Connection>>,
    /// For each bucket, the last offers that this publisher has used: that of an idle member, and that of a looking
    /// member.
    used: [[u32; 2]; BUCKETS],
    called_at: u64,
}

impl Callee {
    /// The callee's words for groups, or `None` if it has not answered yet. It looks at the lines once it has.
    fn words<'a>(&'a self, state: &'a State) -> Option<&'a GroupWords> {
        let Some(connection) = &self.connection else { return Some(&state.control.groups) };
        if connection.control().is_none() && connection.has_said(Standing::ANSWERED) {
            state.with_mesh(|mesh| mesh.hear_answers(state));
        }
        connection.control().map(|control| &control.groups)
    }

    /// The offers that have not been used: of an idle member, and of one that is looking.
    fn offers(&self, state: &State, bucket: usize) -> [Option<u32>; 2] {
        let Some(words) = self.words(state) else { return [None; 2] };
        let unused = |offer: Option<u32>, kind: usize| offer.filter(|&offer| offer != self.used[bucket][kind]);
        [unused(words.idle[bucket].offer(), 0), unused(words.looking[bucket].offer(), 1)]
    }

    fn call(&mut self, state: &State, bucket: usize, offer: u32) {
        self.used[bucket][0] = offer;
        self.words(state).inspect(|words| _ = words.called.fetch_or(1 << bucket, SeqCst));
        match &self.connection {
            Some(connection) => connection.wake_reader(state),
            None => match state.control.attention.call(state.id.bit()) {
                Wake::Nobody => {}
                Wake::Receiver => state.waits.wake_all(&state.control.attention.futex),
                Wake::Thread => _ = state.wake_thread(),
            },
        }
    }
}

#[derive(Default)]
pub(super) struct Calling {
    callees: HashMap<u64, Callee>,
    /// The count of parkings and the sorter's epoch when the groups that were found last had no idle member. While both
    /// stay the same, there is nobody to call.
    calm_at: Option<(u64, u64)>,
    calls: u64,
    /// Whether an idle member has been passed over since the last recall.
    has_passed_over: bool,
}

impl Calling {
    pub fn add(&mut self, member: MemberId, connection: Option<&Arc<Connection>>) {
        let new = || Callee { connection: connection.cloned(), used: [[0; 2]; BUCKETS], called_at: 0 };
        self.callees.entry(member.0).or_insert_with(new);
    }

    pub fn remove(&mut self, member: MemberId) {
        self.callees.remove(&member.0);
    }

    /// The connection with another member that has members of groups.
    pub fn connection(&self, member: u64) -> Option<&Arc<Connection>> {
        self.callees.get(&member)?.connection.as_ref()
    }

    /// Wakes one of the brokers of a group, if need be. Returns whether any was idle.
    fn call_one(&mut self, state: &State, bucket: usize, brokers: impl Iterator<Item = u64>) -> bool {
        let (mut idle, mut looking, mut count) = (None::<(u64, u64, u32)>, None, 0);
        for broker in brokers {
            let Some(callee) = self.callees.get(&broker) else { continue };
            let [is_idle, is_looking] = callee.offers(state, bucket);
            idle = idle.into_iter().chain(is_idle.map(|offer| (callee.called_at, broker, offer))).min();
            (looking, count) =
                (looking.or(is_looking.map(|offer| (broker, offer))), count + usize::from(is_idle.is_some()));
        }
        let Some((_, broker, offer)) = idle else { return false };
        let callee = self.callees.get_mut(&looking.map_or(broker, |(broker, _)| broker)).expect("it was just seen");
        match looking {
            Some((_, offer)) => callee.used[bucket][1] = offer,
            None => {
                self.calls += 1;
                callee.called_at = self.calls;
                callee.call(state, bucket, offer);
            }
        }
        if looking.is_some() || count > 1 {
            self.has_passed_over = true;
            if !state.groups.must_recall.load(Relaxed) {
                state.groups.must_recall.store(true, Relaxed);
                state.wake_thread();
            }
        }
        true
    }
}

/// The brokers that have members of a group among `takers`, which are in order.
pub(super) fn brokers_of<'a>(takers: impl Iterator<Item = &'a Taker>, group: u64) -> impl Iterator<Item = u64> {
    let mut last = None;
    takers.filter(move |it| it.group == group && last.replace(it.broker) != Some(it.broker)).map(|it| it.broker)
}

impl Outgoing {
    /// Call it after a message has been left for the groups that were found.
    #[inline(always)]
    pub(super) fn call(&mut self, state: &State, parkings: &mut Parkings) {
        parkings.look(state);
        if !self.is_calm(parkings) || !self.sorter.reports.is_empty() {
            self.call_idle(state, parkings.count);
        }
    }

    /// Whether every idle member of the groups that were found has been called, and no member has become idle since.
    #[inline(always)]
    pub(super) fn is_calm(&self, parkings: &Parkings) -> bool {
        self.calling.calm_at == Some((parkings.count, self.sorter.epoch))
    }

    #[inline(never)]
    fn call_idle(&mut self, state: &State, parkings: u64) {
        // A member that went idle before this line was opened has not rung our doorbell, so only a fence shows its offer.
        fence(SeqCst);
        let mut is_calm = true;
        for group in self.sorter.groups() {
            is_calm &= !self.calling.call_one(state, bucket_of(group), brokers_of(self.sorter.found(), group));
        }
        self.calling.calm_at = is_calm.then_some((parkings, self.sorter.epoch));
        self.sorter.reports.drain(..).for_each(|failure| state.report(failure));
    }

    /// Asks the brokers of the members that were found to show those members' progress.
    #[cold]
    pub(super) fn ask_for_progress(&self, state: &State) {
        for callee in self.sorter.found().filter_map(|taker| self.calling.callees.get(&taker.broker)) {
            if callee.words(state).is_some_and(|words| words.asked.swap(1, SeqCst) == 0) {
                callee.connection.as_ref().map_or_else(|| state.wake_thread(), |connection| connection.wake_thread());
            }
        }
    }

    /// Calls every idle member of each line that has not moved since the last recall. Returns whether another recall is
    /// needed.
    fn recall(&mut self, state: &State) -> bool {
        let mut goes_on = std::mem::take(&mut self.calling.has_passed_over);
        for place in 0..self.sorter.lines.len() {
            let has_message = self.sorter.find_front(place);
            let (group, queue) = (self.sorter.lines[place].name.group, &mut self.sorter.lines[place].queue);
            let passed = has_message.then_some(queue.passed());
            let is_stuck = std::mem::replace(&mut queue.seen_by_recall, passed) == passed;
            for broker in brokers_of(self.sorter.found(), group).filter(|_| has_message) {
                let Some(callee) = self.calling.callees.get_mut(&broker) else { continue };
                match callee.offers(state, bucket_of(group)) {
                    [Some(offer), _] if is_stuck => callee.call(state, bucket_of(group), offer),
                    [offer, _] => goes_on |= offer.is_some(),
                }
            }
        }
        goes_on
    }
}

impl State {
    /// For the bus's thread: does what is due for groups, and says when to come back. The thread keeps `recall_at`
    /// between calls.
    pub fn serve_groups(&self, recall_at: &mut Option<Instant>, now: Instant) -> Option<Instant> {
        self.clear_reserved();
        if self.groups.has_made_room.load(Relaxed) && self.groups.has_made_room.swap(false, SeqCst) {
            self.ask_for_care();
            self.wake_waiters();
        }
        if recall_at.take_if(|at| *at <= now).is_some() {
            let thread = Thread::current();
            let mut writer = self.lock_writer(&thread);
            let groups = writer.as_mut().and_then(|writer| writer.groups.as_mut());
            self.groups.must_recall.store(groups.is_some_and(|groups| groups.recall(self)), Relaxed);
        }
        if self.groups.must_recall.load(Relaxed) {
            recall_at.get_or_insert(now + RECALL_EVERY);
        }
        recall_at.iter().copied().chain(self.serve_orphans(now)).min()
    }
}
