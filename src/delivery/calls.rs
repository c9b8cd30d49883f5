//! Running callbacks: at once, in their turn after a nested publish, or from a backlog.

use std::ptr;
use std::sync::Arc;

use super::lane::OwnLane;
use super::pending::Pending;
use super::publish::{KeepAlive, Match};
use super::spool::Parcel;
use super::{Home, Publisher};
use crate::limits::{MAX_NESTED_BYTES, MAX_NESTED_PUBLISHES};
use crate::message::Lent;
use crate::routes::{Audience, Receiver, Slot, Subscription};
use crate::{Error, Message, Result};

#[inline(always)]
fn call(lane: OwnLane<'_>, receiver: Receiver<'_>, message: &Message) {
    let member = &*receiver.get().member;
    lane.mark(member);
    if receiver.may_call() {
        // SAFETY: the lane was marked before the check.
        unsafe { member.call(message) };
    }
}

#[inline(never)]
fn call_each(lane: OwnLane<'_>, slots: &[Slot], message: &Message) {
    #[cold]
    fn ask_the_subscription(lane: OwnLane<'_>, slot: &Slot, message: &Message) {
        if let Some(receiver) = slot.receiver() {
            call(lane, receiver, message);
        }
    }
    for slot in slots {
        if let Some(member) = slot.live_member() {
            lane.mark(member);
            if slot.live_member().is_some() {
                // SAFETY: the lane was marked before the second check.
                unsafe { member.call(message) };
                continue;
            }
        }
        ask_the_subscription(lane, slot, message);
    }
}

impl Publisher<'_> {
    /// Makes the lane busy, and a message for its callbacks. [`end_calls`](Self::end_calls) follows them.
    #[inline(always)]
    fn begin_calls<'m>(&'m self, channel: &'m [u8], data: &'m [u8], note: usize) -> Lent<'m> {
        self.lane.busy.set(true);
        Lent::new(channel, data, &self.hub.on_error, note)
    }

    #[inline(always)]
    fn end_calls(&self) {
        self.lane.mark(ptr::null());
    }

    #[inline]
    fn call_with_own_pattern<'m>(&self, receiver: Receiver<'m>, message: &mut Lent<'m>) {
        message.set_pattern(receiver.get().topic.as_pattern());
        call(self.lane, receiver, message);
    }

    #[inline(always)]
    fn call_audience(&self, audience: Audience<'_>, message: &Message) {
        match audience.lone() {
            Some(lone) => call(self.lane, lone, message),
            None => call_each(self.lane, audience.listed(), message),
        }
    }

    /// Calls a channel's subscribers, all of whom this publisher may call.
    #[inline(always)]
    pub(super) fn call_channel(&self, channel: &[u8], data: &[u8], audience: Audience<'_>) {
        self.call_audience(audience, &self.begin_calls(channel, data, self.origin.note));
        self.end_calls();
    }

    /// Calls everyone in `matches`, all of whom this publisher may call.
    #[inline]
    pub(super) fn call_matches(&self, channel: &[u8], data: &[u8], matches: &[Match<'_>]) {
        let mut message = self.begin_calls(channel, data, self.origin.note);
        for &(pattern, audience) in matches {
            message.set_pattern(pattern);
            self.call_audience(audience, &message);
        }
        self.end_calls();
    }

    /// Runs the callbacks, or queues them if this publish is nested. Returns those whose backlog
    /// must be waited for.
    #[inline]
    pub(super) fn run_or_queue(
        &self,
        parcel: &Parcel<'_>,
        callbacks: &mut Vec<Receiver<'_>>,
    ) -> Vec<Arc<Subscription>> {
        if callbacks.is_empty() {
            Vec::new()
        } else if self.is_nested() {
            self.queue(parcel, callbacks);
            Vec::new()
        } else {
            self.run(parcel, self.origin.note, callbacks)
        }
    }

    /// Calls those that this publisher may call, and then leaves the message in the others'
    /// backlogs. In that order, a reply from a backlog's host cannot overtake the request.
    fn run(&self, parcel: &Parcel<'_>, note: usize, callbacks: &mut Vec<Receiver<'_>>) -> Vec<Arc<Subscription>> {
        let own_home = self.origin.backlog.map(Home::of).filter(|&home| self.may_call(home));
        let mut message = self.begin_calls(parcel.channel, parcel.data, note);
        callbacks.retain(|&receiver| {
            let home = receiver.member.home();
            let runs_here = if home == Home::ANY_THREAD { self.may_call(home) } else { Some(home) == own_home };
            if runs_here {
                self.call_with_own_pattern(receiver, &mut message);
            }
            !runs_here
        });
        self.end_calls();
        self.fill_backlogs(parcel, callbacks)
    }

    pub(super) fn check_nested_limits(&self, parcel: &Parcel<'_>, callbacks: usize) -> Result<()> {
        let fits = self.lane.nested_count.get() < MAX_NESTED_PUBLISHES
            && self.lane.nested_bytes.get() + Pending::charge(parcel, callbacks) <= MAX_NESTED_BYTES;
        if fits || callbacks == 0 { Ok(()) } else { Err(Error::FeedbackLoop) }
    }

    fn queue(&self, parcel: &Parcel<'_>, callbacks: &[Receiver<'_>]) {
        let mut nested = self.lane.nested.borrow_mut();
        callbacks.iter().for_each(|&receiver| nested.add_receiver(receiver));
        nested.add_message(parcel);
        self.lane.nested_count.update(|count| count + 1);
        self.lane.nested_bytes.update(|bytes| bytes + Pending::charge(parcel, callbacks.len()));
        self.lane.unfinished.set(true);
    }

    /// Gives each nested publish its turn, and those that they make in turn.
    #[cold]
    pub(super) fn run_nested(self) -> KeepAlive {
        let mut round = Pending::default();
        while !self.lane.nested.borrow().is_empty() {
            round = self.lane.nested.replace(round);
            round.drain(|parcel, callbacks| {
                self.lane.nested_bytes.update(|bytes| bytes - Pending::charge(parcel, callbacks.len()));
                let full_backlogs = self.run(parcel, 0, callbacks);
                self.wait_for_backlogs(parcel, &full_backlogs);
            });
        }
        self.lane.nested_count.set(0);
        self.lane.unfinished.set(false);
        self.lane.keep_alive.take()
    }

    /// Runs what a host queued with [`Origin::nested`](super::Origin::nested), once its own callbacks are over.
    pub fn finish_for_host(&self) {
        if !self.lane.busy.get() {
            self.finish();
        }
    }

    /// Runs about `most` callbacks from the origin's backlog, each message as an outermost publish.
    /// Returns whether more are waiting.
    pub fn drain(&self, most: usize) -> bool {
        let Some(backlog) = self.origin.backlog else { return false };
        self.lane.busy.get()
            || backlog.drain(most, |parcel, callbacks| {
                let mut message = self.begin_calls(parcel.channel, parcel.data, 0);
                callbacks.iter().for_each(|&receiver| self.call_with_own_pattern(receiver, &mut message));
                self.end_calls();
                // The caller holds the broker.
                self.finish();
            })
    }
}
