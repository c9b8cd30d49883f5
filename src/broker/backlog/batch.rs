//! What one drain takes from its clients' cursors, to run under no lock.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use crate::broker::publish::Turn;
use crate::broker::{ClientState, Subscription};
use crate::log::{Nothing, Writer};
use crate::message::{Gap, Records};

/// A batch has left its clients' bounds and has not run yet, so it is kept small.
const BATCH_BYTES: usize = 256 << 10;

/// A client that has something to be given. The one with the earliest place is the greatest.
pub(super) struct Ready {
    /// A position, and a rank among the deliveries of that publish.
    pub place: (u64, u32),
    pub client: Arc<ClientState>,
}

impl Ord for Ready {
    fn cmp(&self, other: &Self) -> Ordering {
        other.place.cmp(&self.place)
    }
}

impl PartialOrd for Ready {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ready {
    fn eq(&self, other: &Self) -> bool {
        self.place == other.place
    }
}

impl Eq for Ready {}

pub(crate) enum Delivery {
    /// Messages for one subscription. If there are several, no other client of the backlog gets any of them.
    Messages(Arc<Subscription>, Records),
    Gap(Arc<ClientState>, Gap),
    /// A group's member takes its messages only as it begins them.
    Turn(Turn),
}

pub(crate) struct Item {
    /// The position of the item's first message. Items with the same position belong to one publish.
    pub position: u64,
    pub delivery: Delivery,
}

#[derive(Default)]
pub(crate) struct Batch {
    pub items: VecDeque<Item>,
    /// About how many messages the host is offered in its next run. A host that keeps stopping early is offered few.
    pub next_run: usize,
}

impl Drop for Batch {
    /// Counts as dropped the messages that are left in the batch when its backlog closes.
    fn drop(&mut self) {
        for item in &self.items {
            if let Delivery::Messages(receiver, records) = &item.delivery {
                receiver.client.cursor.count_dropped(records.count() as u64);
            }
        }
    }
}

impl Batch {
    pub(super) fn position(&self) -> Option<u64> {
        self.items.front().map(|item| item.position)
    }

    /// How many messages it has.
    pub(super) fn count(&self) -> usize {
        let count = |item: &Item| if let Delivery::Messages(_, records) = &item.delivery { records.count() } else { 0 };
        self.items.iter().map(count).sum()
    }

    /// Forgets the messages of subscriptions that have ended, and counts them as dropped.
    pub(super) fn discard_ended(&mut self) {
        self.items.retain(|item| match &item.delivery {
            Delivery::Messages(receiver, records) if !receiver.may_call() => {
                receiver.client.cursor.count_dropped(records.count() as u64);
                false
            }
            _ => true,
        });
    }

    /// Takes whole publishes, oldest first, until it has `most` deliveries or is large. `publishers` gets those who
    /// are to be woken for the room that this makes.
    ///
    /// A message that can still be replaced stays in its cursor until the earlier messages have run. So does a message
    /// whose client has small bounds. If that ends the batch early, this returns how many deliveries the batch lacks.
    pub(super) fn fill(
        &mut self,
        log: &mut Writer<'_, Subscription>,
        ready: &mut BinaryHeap<Ready>,
        most: usize,
        publishers: &mut Vec<Waker>,
    ) -> Option<usize> {
        let (mut count, mut bytes) = (0, 0);
        while let Some(Ready { place, client }) = ready.pop() {
            if client.member().is_some() {
                if count >= most && self.items.back().is_some_and(|last| last.position != place.0) {
                    ready.push(Ready { place, client });
                    break;
                }
                count = count.saturating_add(client.options().prefetch.min(most));
                self.items.push_back(Item { position: place.0, delivery: Delivery::Turn(Turn::new(client)) });
                continue;
            }
            let mut reading = client.cursor.read();
            let is_readable = reading.is_readable();
            let next = reading.next_place().unwrap_or(place);
            let is_new_publish = self.items.back().is_some_and(|last| last.position != next.0);
            let share = client.options().in_hand();
            let must_stay =
                is_new_publish && (client.options().latest || count >= share.messages || bytes >= share.bytes);
            let is_full = is_new_publish && (count >= most || bytes >= BATCH_BYTES);
            let is_early = ready.peek().is_some_and(|rival| rival.place < next);
            if is_readable && (is_early || must_stay || is_full) {
                drop(reading);
                ready.push(Ready { place: next, client });
                match is_early {
                    true => continue,
                    false => return (!is_full).then(|| most - count),
                }
            }

            let is_alone = ready.is_empty() && (is_new_publish || self.items.is_empty());
            let delivery = match reading.look(false) {
                Ok(()) => {
                    let span = reading.take_span(if is_alone { most.saturating_sub(count) } else { 1 });
                    (count, bytes) = (count + span.records.count(), bytes + span.records.bytes());
                    Some(Delivery::Messages(span.receiver.expect("a callback's spans name it"), span.records))
                }
                Err(Nothing::Gap(gap)) => Some(Delivery::Gap(client.clone(), gap)),
                Err(_) => None,
            };
            let (has_taken, after) = (delivery.is_some(), reading.next_place().unwrap_or(next));
            self.items.extend(delivery.map(|delivery| Item { position: next.0, delivery }));
            let is_readable = has_taken && reading.is_readable();
            publishers.append(&mut reading.finish());
            drop(reading);
            if is_readable {
                ready.push(Ready { place: after, client });
            } else {
                // Arming fails only if the cursor has ended.
                log.arm(&client.cursor);
            }
        }
        None
    }
}
