//! Running the callbacks that wait in a backlog.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use super::PublishCall;
use crate::Message;
use crate::broker::backlog::{Batch, Delivery, Item};
use crate::broker::{Backlog, ClientState, Lent, Subscription};
use crate::log::Receiver;
use crate::message::{Gap, Records};
use crate::sync::fork;

/// A callback that sets this in its message's note ends the drain after that message.
pub(crate) const STOP_DRAIN: usize = 1 << (usize::BITS - 1);

/// A host's function that runs several messages of one subscription at once, given the callback's data. It returns how
/// many it has run, counting from the first. If it returns 0, the ordinary callback gets the first message. It stops
/// after a message whose callback publishes or ends a subscription. It may set [`STOP_DRAIN`] in the first message's
/// note.
pub(crate) type Run<'a> = &'a dyn Fn(*mut c_void, &[Message]) -> usize;

/// Closing a client does not end a subscription that is outside the routes, such as a watch of presence.
#[inline(always)]
fn is_wanted(receiver: &Subscription) -> bool {
    receiver.may_call() && !receiver.client.is_closed()
}

impl PublishCall<'_> {
    /// Runs about `most` callbacks from the origin's backlog, each message as an outermost publish.
    /// Returns whether more are waiting.
    pub fn drain(&self, most: usize) -> bool {
        self.drain_with(most, None)
    }

    /// Likewise, but `run` is offered the messages that follow each other for one subscription.
    pub fn drain_with(&self, most: usize, run: Option<Run<'_>>) -> bool {
        let Some(backlog) = self.origin.backlog else { return false };
        if self.lane.busy.get() {
            return true;
        }
        let Some(mut batch) = backlog.begin_drain() else { return false };
        let mut wanted = Some(most);
        while let Some(most) = wanted {
            let lacking = if batch.items.is_empty() { backlog.fill(&self.broker.log, &mut batch, most) } else { None };
            self.lane.note_reader(!batch.items.is_empty());
            backlog.tell_host();
            let goes_on = self.run_batch(backlog, &mut batch, run);
            wanted = lacking.filter(|_| goes_on);
        }
        backlog.end_drain(batch)
    }

    /// Returns false if it was told to stop.
    fn run_batch(&self, backlog: &Backlog, batch: &mut Batch, run: Option<Run<'_>>) -> bool {
        while let Some(first) = batch.items.front() {
            backlog.tell_host();
            let (position, mut note) = (first.position, 0);
            self.lane.busy.begin(self.origin.host());
            while let Some(Item { delivery, .. }) = batch.items.front_mut().filter(|item| item.position == position) {
                let has_more = match delivery {
                    Delivery::Messages(receiver, records) => run
                        .and_then(|run| {
                            self.offer_run((backlog, run), receiver, records, &mut batch.next_run, &mut note)
                        })
                        .unwrap_or_else(|| self.call_first(backlog, receiver, records, &mut note)),
                    Delivery::Gap(client, gap) => self.call_for_gap(client, *gap),
                    Delivery::Turn(turn) => self.call_member(turn, &mut note),
                };
                backlog.readers.beat();
                if has_more {
                    break;
                }
                batch.items.pop_front();
            }
            self.end_calls();
            // The caller holds the broker.
            self.finish(true);
            if note & STOP_DRAIN != 0 || fork::is_waiting() {
                return false;
            }
        }
        true
    }

    /// Runs the callback for the first of the records, and returns whether there are more.
    #[inline(always)]
    fn call_first(&self, backlog: &Backlog, receiver: &Subscription, records: &mut Records, note: &mut usize) -> bool {
        let client = &*receiver.client;
        self.lane.mark(client.as_mark());
        let Some(record) = records.front().filter(|_| is_wanted(receiver)) else {
            client.cursor.count_dropped(records.count() as u64);
            backlog.note_begun(records.count());
            return false;
        };
        backlog.note_begun(1);
        let message = Lent::new(record.envelope, &self.broker.on_error, *note);
        let message = message.with_pattern(receiver.pattern());
        // SAFETY: the lane was marked before the check.
        unsafe { client.call(&message) };
        *note = message.note.load(Relaxed);
        records.advance(record.next);
        records.count() > 0
    }

    /// Returns whether there are more records, or `None` if the host has run none.
    fn offer_run(
        &self,
        (backlog, run): (&Backlog, Run<'_>),
        receiver: &Subscription,
        records: &mut Records,
        next_run: &mut usize,
        note: &mut usize,
    ) -> Option<bool> {
        self.lane.mark(receiver.client.as_mark());
        if records.count() < 2 || !is_wanted(receiver) {
            return None;
        }
        let most = records.count().min(*next_run + 2);
        let (mut messages, mut last_end) = (Vec::with_capacity(most), None);
        for record in records.iter().take(most) {
            let message = Lent::new(record.envelope, &self.broker.on_error, 0);
            messages.push(message.with_pattern(receiver.pattern()));
            last_end = Some(record.next);
        }
        let taken = run(receiver.client.data(), Lent::as_messages(&messages));
        let has_all = taken == messages.len();
        *next_run = if has_all { (*next_run).max(2 * taken) } else { taken + taken / 4 };
        let end = if has_all { last_end? } else { records.iter().nth(taken.checked_sub(1)?)?.next };
        backlog.note_begun(taken);
        *note = messages[0].note.load(Relaxed);
        drop(messages);
        records.advance(end);
        Some(records.count() > 0)
    }

    #[cold]
    pub(super) fn call_for_gap(&self, client: &ClientState, gap: Gap) -> bool {
        self.lane.mark(client.as_mark());
        match client.on_gap.get() {
            _ if client.is_closed() => {}
            // The panic has been printed, and must not stop the drain.
            Some(hook) => drop(catch_unwind(AssertUnwindSafe(move || hook(gap.count())))),
            // SAFETY: the lane was marked before the check.
            None if client.options().gaps_as_messages => unsafe {
                client.call(&Lent::of_gap(gap, &self.broker.on_error))
            },
            None => {}
        }
        false
    }
}
