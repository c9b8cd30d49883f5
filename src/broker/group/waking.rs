//! Members that have found nothing to take, and which of them a message wakes.
//!
//! A thread that waits in a member's mailbox is sure to come for the message, so one such thread is woken and no other
//! member. As it leaves, it wakes the next member if more messages wait. An event loop or a backlog's host may be busy,
//! so if no thread waits, all of those are woken.
//!
//! Invariant: a member arms its cursor, is listed as idle, and then looks at the lines once more. A publisher adds its
//! message, and then looks for idle members. So one of the two sees the other.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::line::COUNT_BITS;
use super::want::LastMatch;
use super::{Membership, Purpose, State, Supply, Want, bucket_of};
use crate::broker::{Backlog, BrokerState, ClientState};
use crate::sync::primitives::tick;

/// Each look at a line costs its publisher cache misses, so a member that has caught up waits this long to look again.
const GATHER: Duration = Duration::from_micros(10);

/// Whether a thread waits in the member's mailbox.
fn is_sure(client: &&Arc<ClientState>) -> bool {
    client.member().is_some_and(|member| member.waiting.load(Relaxed) > 0)
}

impl BrokerState {
    pub(super) fn has_idle_members(&self) -> bool {
        self.groups.members.get().is_some_and(|members| members.idle.load(Relaxed) > 0)
    }

    /// Whether a message waits that the member could take.
    fn is_waited_for(&self, supply: &dyn Supply, client: &ClientState, last: &mut LastMatch) -> bool {
        let mut want = Want::new(self, client, last, Purpose::Peek);
        supply.take(&mut want);
        want.has_found
    }

    /// Lists as idle a member whose cursor is armed, so that the group's next message wakes it. If a message waits
    /// already, this wakes the member and returns false.
    pub(in crate::broker) fn rest_member(&self, member: &Membership) -> bool {
        let (client, members) = (member.client(), self.groups.members());
        self.dealer().inspect(|dealer| dealer.ready(&client));
        let Some(supply) = self.supply() else { return true };
        let mut state = members.state.lock();
        // A member that has closed must not be listed again.
        if client.check_open().is_err() {
            return true;
        } else if !self.is_waited_for(supply, &client, &mut state.last_match) {
            if !member.is_idle.swap(true, Relaxed) {
                state.idle.entry(member.group()).or_default().push(client.clone());
                state.counts[bucket_of(member.group())] += 1;
                members.idle.fetch_add(1, Relaxed);
            }
            supply.set_idle(bucket_of(member.group()), true);
            if !self.is_waited_for(supply, &client, &mut state.last_match) {
                return true;
            }
        }
        self.end_idleness(&mut state, &client, member);
        drop(state);
        self.rouse(&client);
        false
    }

    pub(super) fn end_idleness(&self, state: &mut State, client: &Arc<ClientState>, member: &Membership) {
        if !member.is_idle.swap(false, Relaxed) {
            return;
        }
        let (group, bucket) = (member.group(), bucket_of(member.group()));
        let idle = state.idle.get_mut(&group).expect("it is listed");
        idle.retain(|other| !Arc::ptr_eq(other, client));
        if idle.is_empty() {
            state.idle.remove(&group);
        }
        self.groups.members().idle.fetch_sub(1, Relaxed);
        state.counts[bucket] -= 1;
        if state.counts[bucket] == 0 {
            self.supply().inspect(|supply| supply.set_idle(bucket, false));
        }
    }

    /// Tells a member's reader to come, although its cursor has nothing.
    pub fn rouse(&self, client: &Arc<ClientState>) {
        self.change_cursor(client, |log, tell| log.disarm(&client.cursor, tell));
    }

    /// Adds to `chosen` the idle members of a group that are to be woken.
    fn choose(&self, supply: &dyn Supply, state: &mut State, group: u64, chosen: &mut Vec<Arc<ClientState>>) {
        let (State { idle, last_match, .. }, first) = (&mut *state, chosen.len());
        let Some(idle) = idle.get(&group) else { return };
        // On a bus, this thread may itself wait for one of these members. It is awake already, so its member comes
        // first.
        let own = idle.iter().filter(is_sure).find(|client| client.cursor.readers.last_is_this_thread());
        let mut sure = own.into_iter().chain(idle.iter().filter(is_sure));
        match sure.find(|client| self.is_waited_for(supply, client, last_match)) {
            Some(sure) => chosen.push(sure.clone()),
            None => {
                let host = |client: &ClientState| self.backlog_of(client).map(std::ptr::from_ref::<Backlog>);
                for client in idle.iter().filter(|client| !is_sure(client)) {
                    let has_rival = host(client).is_some() && chosen[first..].iter().any(|it| host(it) == host(client));
                    if !has_rival && self.is_waited_for(supply, client, last_match) {
                        chosen.push(client.clone());
                    }
                }
            }
        }
        for client in &chosen[first..] {
            self.end_idleness(state, client, client.membership());
        }
    }

    /// Wakes idle members of a group for what waits.
    pub(super) fn wake_group(&self, group: u64) {
        let (mut state, mut chosen) = (self.groups.members().state.lock(), Vec::new());
        self.supply().inspect(|supply| self.choose(*supply, &mut state, group, &mut chosen));
        drop(state);
        chosen.iter().for_each(|client| self.rouse(client));
    }

    /// Wakes members of the groups whose buckets are the bits of `called`, because publishers have left them messages.
    /// A publisher calls a bucket only once, until it is told again that the bucket has idle members.
    #[cfg(feature = "ipc")]
    pub fn wake_members(&self, called: u64) {
        let (Some(members), Some(supply)) = (self.groups.members.get(), self.supply()) else { return };
        let (mut state, mut chosen) = (members.state.lock(), Vec::new());
        let groups: Vec<_> = state.idle.keys().copied().filter(|&group| called >> bucket_of(group) & 1 != 0).collect();
        groups.iter().for_each(|&group| self.choose(supply, &mut state, group, &mut chosen));
        let mut told = 0u64;
        for group in groups {
            let bucket = bucket_of(group);
            if state.counts[bucket] > 0 && told >> bucket & 1 == 0 {
                supply.set_idle(bucket, true);
                told |= 1 << bucket;
            }
            // A thread that waits wakes the next member as it leaves.
            if !chosen.iter().any(|client| client.group() == Some(group) && is_sure(&client)) {
                self.choose(supply, &mut state, group, &mut chosen);
            }
        }
        drop(state);
        chosen.iter().for_each(|client| self.rouse(client));
    }

    /// Wakes a member for a new subscription, which may match messages that wait. With `is_newcomer` the client has
    /// just joined its group, so its reader may be asleep without being listed as idle.
    pub(super) fn wake_for_subscription(&self, client: &Arc<ClientState>, is_newcomer: bool) {
        self.catch_up();
        match self.backlog_of(client) {
            // After a fork it may be neither armed nor listed.
            Some(backlog) => {
                let mut log = self.log.write();
                log.disarm(&client.cursor, |_| ());
                backlog.enlist(client, log.position());
                drop(log);
                backlog.wake_host();
            }
            None if is_newcomer => self.rouse(client),
            // Its reader may have begun to wait before there were lines, or on a transport that has been replaced.
            None if client.cursor.is_armed() && client.mailbox().is_ok_and(|mailbox| mailbox.is_watched()) => {
                self.rest_member(client.membership());
            }
            None => {}
        }
    }

    /// Runs `wait`, in which this thread waits in a member's mailbox.
    pub(in crate::broker) fn wait_as<R>(&self, member: &Membership, wait: impl FnOnce() -> R) -> R {
        member.waiting.fetch_add(1, Relaxed);
        let outcome = wait();
        member.waiting.fetch_sub(1, Relaxed);
        self.wake_group(member.group());
        outcome
    }

    /// Runs `spin`, in which this thread looks for the member's next message again and again.
    pub(in crate::broker) fn spin_as<R>(&self, client: &ClientState, spin: impl FnOnce() -> R) -> R {
        let Some((supply, group)) = client.group().and_then(|group| Some((self.supply()?, group))) else {
            return spin();
        };
        supply.set_looking(bucket_of(group), true);
        let outcome = spin();
        supply.set_looking(bucket_of(group), false);
        outcome
    }

    /// Lets more messages come for a member that has caught up with a stream.
    pub(in crate::broker) fn gather_for(&self, member: &Membership) {
        if member.has_caught_up.load(Relaxed) && !cfg!(pubsub_model) {
            member.has_caught_up.store(false, Relaxed);
            let since = Instant::now();
            while since.elapsed() < GATHER {
                std::thread::yield_now();
            }
        }
    }

    /// A member's callback has had its turn in its backlog. `has_run` says whether there was a message.
    pub(in crate::broker) fn end_turn(&self, client: &Arc<ClientState>, has_run: bool) {
        let (member, Some(backlog)) = (client.membership(), self.backlog_of(client)) else { return };
        let awaited = {
            let mut awaited = member.awaited.lock();
            awaited.take_if(|(_, since)| !has_run || member.stamp.load(Relaxed) >> COUNT_BITS > *since);
            awaited.map(|(position, _)| position)
        };
        let mut log = self.log.write();
        let next = client.cursor.read().next_place().map(|(position, _)| position);
        if client.is_closed() || (next.is_none() && client.has_overflowed()) {
            return;
        } else if awaited.is_some() || !log.arm(&client.cursor) {
            backlog.enlist(client, awaited.into_iter().chain(next).min().unwrap_or(log.position()));
            drop(log);
        } else {
            drop(log);
            self.rest_member(member);
        }
        if self.has_idle_members() {
            self.wake_group(member.group());
        }
    }

    /// The members that have callbacks, and whose work no other broker would go on with.
    fn last_callbacks(&self) -> Vec<Arc<ClientState>> {
        let mut members = if self.has_apart.load(Relaxed) { self.clients() } else { Vec::new() };
        members.retain(|it| it.mailbox().is_err() && it.member().is_some() && !self.has_successor(it, usize::MAX));
        members
    }

    /// The position up to which a backlog's callbacks must run to have had every message that has come to this broker.
    /// That includes the messages that wait for a group whose members are all in this broker.
    pub fn position_for_callbacks(&self) -> u64 {
        self.catch_up();
        let mut members = self.last_callbacks();
        if let Some(dealer) = self.dealer().filter(|_| !members.is_empty()) {
            // Callbacks take turns anyway, but a mailbox's reader would be left with nothing.
            let read: HashSet<_> =
                self.clients().iter().filter(|it| it.mailbox().is_ok()).map(|it| it.group()).collect();
            members.drain(..).filter(|it| !read.contains(&it.group())).for_each(|client| dealer.give_all(&client));
        }
        let position = self.log.write().position();
        for client in members {
            let mut awaited = client.membership().awaited.lock();
            *awaited = Some((awaited.map_or(position, |(earlier, _)| earlier), tick()));
        }
        position
    }
}
