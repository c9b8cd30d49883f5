//! Joining a group, and leaving it with nothing lost.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::heap::HeapSupply;
use super::{Membership, Sender, made_once};
use crate::broker::{BrokerState, ClientState, Inbox, Subscription, start_delivery_thread};
use crate::log::Span;
use crate::message::Envelope;
use crate::routes::{Kind, Subscriber};
use crate::{Error, Result};

impl BrokerState {
    /// Makes a client a member. It fails for one that is in another group.
    pub(in crate::broker) fn enrol(&self, client: &Arc<ClientState>, group: u64) -> Result<()> {
        self.groups.members();
        client.set_apart();
        self.has_apart.store(true, Relaxed);
        match client.membership().group.compare_exchange(0, group, Relaxed, Relaxed) {
            Err(other) if other != group => Err(Error::Invalid),
            _ => Ok(()),
        }
    }

    /// Subscribes for the client's group. Its other subscriptions stay as they are.
    pub fn subscribe_in_group(&self, client: &Arc<ClientState>, group: u64, kind: Kind, name: &[u8]) -> Result<usize> {
        if client.options().realtime {
            return Err(Error::Invalid);
        }
        let is_newcomer = client.member().is_none();
        self.enrol(client, group)?;
        client.check_open()?;
        if self.transport().is_none() {
            made_once(&self.groups.heap, HeapSupply::new);
            self.sends_on.store(true, Relaxed);
        }
        if let (Inbox::Callback, Some(broker), false) = (&client.inbox, self.this.upgrade(), self.backlog.is_open()) {
            start_delivery_thread(&broker)?;
        }
        let mut added = None;
        let count = self.subscribe_with(client, (kind, name), true, |new| {
            self.tell_supply(new, true);
            added = Some(new.clone());
        })?;
        let told = added.map_or(Ok(()), |new| match self.dealer() {
            Some(dealer) => dealer.subscribed(&new),
            None => self.supply().map(drop).ok_or(Error::Unsupported),
        });
        told.inspect_err(|_| _ = self.unsubscribe(client, kind, name))?;
        self.wake_for_subscription(client, is_newcomer);
        Ok(count)
    }

    /// The routes' writer calls this for each subscription of a group that begins or ends.
    pub(in crate::broker) fn tell_supply(&self, subscription: &Arc<Subscription>, has_begun: bool) {
        match self.transport() {
            None => _ = self.groups.heap.get().inspect(|heap| heap.change(subscription, has_begun)),
            Some(transport) if transport.supply().is_none() => {}
            Some(transport) if has_begun => transport.subscribed(subscription),
            Some(transport) => transport.unsubscribed(subscription),
        }
        if let Some(member) = subscription.client.member().filter(|_| !has_begun) {
            member.ended.lock().push(subscription.clone());
        }
    }

    /// Whether the group, and each of the member's channels in it, has a member that passes `is_other`. Its arguments
    /// are whether that member is this broker's, and the member's serial number.
    fn has_taker(&self, member: &Membership, is_other: impl Fn(bool, u64) -> bool) -> bool {
        let Some(supply) = self.supply() else { return false };
        let has_taker = |channel: Option<&[u8]>| {
            let mut has_taker = false;
            supply.visit_takers(channel, &mut |taker| {
                has_taker |= taker.group == member.group() && is_other(taker.readers.is_some(), taker.serial);
            });
            has_taker
        };
        let mut channels: Vec<_> = member.client().holdings().lock().iter().cloned().collect();
        channels.retain(|it| it.is_grouped() && it.topic.kind() == Kind::Channel);
        has_taker(None) && channels.iter().all(|it| has_taker(Some(it.topic.name())))
    }

    /// Whether the client is a member whose work would go on if that many of its group's members in this broker left.
    pub fn has_successor(&self, client: &ClientState, leaving: usize) -> bool {
        let Some(member) = client.member() else { return false };
        let Some(supply) = self.supply() else { return self.dealer().is_some_and(|it| it.has_others(member.group())) };
        let mut here = 0;
        if leaving < usize::MAX {
            supply
                .visit_takers(None, &mut |it| here += usize::from(it.group == member.group() && it.readers.is_some()));
        }
        self.has_taker(member, |is_own, serial| !is_own || (here > leaving && serial != member.serial))
    }

    /// Call it before a client closes. The last member of a group takes the messages that wait for the group.
    pub(in crate::broker) fn before_closing(&self, client: &ClientState) {
        let Some(member) = client.member().filter(|_| client.check_open().is_ok()) else { return };
        match self.dealer() {
            Some(dealer) if dealer.is_last(client) => dealer.give_all(&member.client()),
            None if !self.has_taker(member, |is_own, serial| !is_own || serial != member.serial) => {
                self.take_all(&member.client(), member);
            }
            _ => {}
        }
    }

    /// Hands back what a client holds for the subscriptions of its group that have ended. No lock is held.
    pub(in crate::broker) fn after_unsubscribing(&self, client: &ClientState) {
        let Some(member) = client.member() else { return };
        let (client, ended) = (member.client(), std::mem::take(&mut *member.ended.lock()));
        let mut state = self.groups.members().state.lock();
        state.last_match = Default::default();
        if client.check_open().is_err() {
            self.end_idleness(&mut state, &client, member);
        }
        drop(state);
        // Another thread may be unsubscribing, and have yet to hand back what closing is about to discard.
        let will_discard = client.is_closed() && client.mailbox().is_err();
        if ended.is_empty() && !(will_discard && client.cursor.queued().messages > 0) {
            return;
        }
        self.dealer().filter(|_| !ended.is_empty()).inspect(|dealer| dealer.unsubscribed(&client, &ended));
        if let Some(supply) = self.supply() {
            let sender = Sender { origin: member.origin.load(Relaxed), group: Some(member.group()) };
            self.take_back(&client, &mut |envelope| supply.hand_back(sender, envelope));
            client.cursor.count_dropped(supply.drop_unwanted(member.group()));
            self.wake_group(member.group());
        }
        if client.mailbox().is_err() {
            self.discard(&client, |to| !to.may_call() && ended.iter().any(|own| std::ptr::eq(&**own, to)));
        }
    }

    /// Offers `give`, in order, each message that a member holds for its group's subscriptions that have ended. `give`
    /// returns whether it has passed the message on. The other messages stay with the member.
    pub fn take_back(&self, member: &Arc<ClientState>, give: &mut dyn FnMut(&Envelope<'_>) -> bool) {
        let is_ended = |to: &Subscription| to.is_grouped() && !to.is_live() && !to.is_cut_off();
        let held = std::cell::RefCell::new(Vec::new());
        let stays = |span: &Span<Subscription>| {
            let ended = span.receiver.clone().filter(|to| is_ended(to));
            ended.map(|to| held.borrow_mut().push((to, span.records.clone()))).is_none()
        };
        let (_, publishers) = self.log.write().retain(&member.cursor, stays);
        publishers.into_iter().for_each(std::task::Waker::wake);
        let mut kept = Vec::new();
        for (to, mut records) in held.into_inner() {
            while records.count() > 0 {
                let first = records.split_first(1, usize::MAX);
                if !first.front().is_some_and(|record| give(&record.envelope)) {
                    kept.push((to.clone(), first));
                }
            }
        }
        if !kept.is_empty() {
            self.change_cursor(member, |log, tell| log.put(&member.cursor, kept, tell));
        }
    }

    /// Closes the members while they can still hand back. Returns how many messages their callbacks have thereby lost.
    pub(in crate::broker) fn close_members(&self) -> usize {
        let mut members = if self.has_apart.load(Relaxed) { self.clients() } else { Vec::new() };
        members.retain(|client| client.member().is_some());
        // A mailbox can still be read after it closes, so mailboxes close last and keep what waits for their groups.
        members.sort_by_key(|client| client.mailbox().is_ok());
        let lost_by = |client: &Arc<ClientState>| {
            let before = self.dropped(client);
            self.dismiss(client, Error::Closed);
            if client.mailbox().is_ok() { 0 } else { (client.cursor.dropped() - before) as usize }
        };
        members.iter().map(lost_by).sum()
    }
}
