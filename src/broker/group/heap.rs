//! The lines of an embedded broker's groups.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use super::member::now;
use super::{Head, Purpose, Queue, Sender, Sorter, Supply, Taker, Want};
use crate::broker::{BrokerState, Subscription};
use crate::log::{Holdup, Mode, Patience};
use crate::message::record::{self, Record};
use crate::message::{Envelope, LARGE, Records, Tail};
use crate::sync::Lock;
use crate::{Queued, Result};

/// Chunks grow to this size.
const CHUNK: usize = 64 << 10;

#[derive(Default)]
struct HeapQueue {
    /// A message that has a chunk of its own has its stamp beside it.
    runs: VecDeque<(Records, Option<u64>)>,
    tail: Option<Tail>,
    queued: Queued,
    passed: u64,
    lost: u64,
    cut_at: u64,
    pulse: u64,
}

impl HeapQueue {
    fn push(&mut self, envelope: &Envelope<'_>, stamp: u64) {
        self.queued = self.queued.plus(Queued::one(envelope, None));
        if envelope.stored.is_some() {
            return self.runs.push_back((Records::only(envelope), Some(stamp)));
        }
        let old = self.tail.take_if(|tail| !tail.has_room(envelope));
        let len = old.map_or(CHUNK / 16, |old| CHUNK.min(2 * old.capacity())).max(record::size(envelope));
        let tail = self.tail.get_or_insert_with(|| Tail::new(len));
        let mut new = tail.next_records();
        tail.push(envelope, stamp);
        new.follow();
        if !self.runs.back_mut().is_some_and(|(last, _)| last.join(&new)) {
            self.runs.push_back((new, None));
        }
    }

    /// The records of the first run.
    fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.runs.front().into_iter().flat_map(|(records, stamp)| {
            records.iter().map(|mut record| {
                record.position = stamp.unwrap_or(record.position);
                record
            })
        })
    }

    /// Takes the first `count` messages, which must all be in the first run.
    fn take(&mut self, count: usize) -> Records {
        let taken = self.runs[0].0.split_first(count, usize::MAX);
        if self.runs[0].0.count() == 0 {
            self.runs.pop_front();
        }
        self.queued = self.queued.minus(Queued { messages: count, bytes: taken.bytes() + count * Queued::OVERHEAD });
        self.passed += count as u64;
        taken
    }
}

impl Queue for HeapQueue {
    fn at_most(&self) -> Queued {
        self.queued
    }

    fn look(&mut self) -> Queued {
        self.queued
    }

    fn passed(&self) -> u64 {
        self.passed
    }

    fn front(&self) -> Option<(u64, &[u8])> {
        self.records().next().map(|record| (record.position, record.envelope.channel))
    }

    fn front_payload(&self) -> Option<&[u8]> {
        self.records().next().map(|record| record.envelope.data)
    }

    fn drop_front(&mut self) -> bool {
        self.take(1).count() == 1
    }

    fn note_lost(&mut self, count: u64) {
        self.lost += count;
    }

    fn has_lost(&self) -> bool {
        self.lost > 0
    }

    fn cut_off(&mut self) {
        self.cut_at = now();
    }

    fn pulse(&self) -> u64 {
        self.pulse
    }

    fn await_room(&mut self) -> bool {
        true
    }
}

pub(super) struct HeapSupply(Lock<State>);

struct State {
    sorter: Sorter<HeapQueue>,
    /// Those who wait for room.
    publishers: Vec<Waker>,
    heads: Vec<Head<usize>>,
}

impl State {
    /// Leaves a message for the groups that have been found. The caller has given a large one a chunk of its own.
    fn put(&mut self, envelope: &Envelope<'_>, patience: &Patience<'_>, stamp: Option<u64>) -> Result<Option<Holdup>> {
        let one = Queued::one(envelope, None);
        let sign_up = || patience.sign_up(&mut self.publishers);
        self.sorter.open(|_| Ok(HeapQueue::default()))?;
        let holdup = self.sorter.admit((one, patience), sign_up, |_| Ok(()))?;
        if holdup.is_none() {
            self.sorter.put((envelope, patience.mode), stamp, |queue, stamp| queue.push(envelope, stamp));
        }
        Ok(holdup)
    }
}

impl HeapSupply {
    pub fn new() -> Self {
        Self(Lock::new(State { sorter: Sorter::new(usize::MAX), publishers: Vec::new(), heads: Vec::new() }))
    }

    pub fn change(&self, subscription: &Subscription, has_begun: bool) {
        let (taker, topic) = (Taker::of(&subscription.client, 0), &subscription.topic);
        self.0.lock().sorter.change(taker, (topic.kind(), topic.name()), has_begun).expect("the routes have taken it");
    }
}

impl Supply for HeapSupply {
    fn take(&self, want: &mut Want<'_>) -> Option<Records> {
        let State { sorter, publishers, heads } = &mut *self.0.lock();
        heads.clear();
        for (place, line) in sorter.lines.iter_mut().enumerate() {
            if !want.suits(line.name, 0) || line.queue.front().is_some_and(|(_, channel)| !want.matches(channel)) {
                continue;
            }
            heads.extend(line.queue.front().map(|(stamp, _)| Head { stamp, publisher: None, line: place }));
            line.queue.pulse += u64::from(want.purpose == Purpose::ShowProgress);
            want.waiting += line.queue.queued.messages;
            if want.hears_of_losses() {
                want.lost.0 += std::mem::take(&mut line.queue.lost);
                want.cut_at = want.cut_at.max(line.queue.cut_at);
            }
        }
        want.has_found = !heads.is_empty();
        let (place, last_stamp) = Head::oldest(heads).filter(|_| want.purpose == Purpose::Take)?;
        want.begin(sorter.lines[place].name);
        let queue = &mut sorter.lines[place].queue;
        let count = queue
            .records()
            .take_while(|record| record.position <= last_stamp && want.add(record.envelope, record.position))
            .count();
        if count == 0 {
            return None;
        }
        want.publishers.append(publishers);
        want.has_emptied = count == queue.queued.messages;
        Some(queue.take(count))
    }

    fn hand_back(&self, sender: Sender, envelope: &Envelope<'_>) -> bool {
        let mut state = self.0.lock();
        state.sorter.find(envelope.channel, sender) > 0
            && state.put(envelope, &Patience::new(Mode::Insists), Some(0)).is_ok()
    }

    fn drop_unwanted(&self, group: u64) -> u64 {
        let mut state = self.0.lock();
        let (unwanted, publishers) =
            (state.sorter.drop_unwanted(Some(group), Duration::ZERO), std::mem::take(&mut state.publishers));
        // A line that has overflowed under `disconnect` stays, until it has cut off the other members too.
        let has_members = state.sorter.takers().next().is_some();
        state.sorter.sweep(|queue| queue.cut_at == 0 || !has_members);
        drop(state);
        publishers.into_iter().for_each(Waker::wake);
        unwanted.count
    }

    fn take_dropped(&self) -> Vec<Box<[u8]>> {
        std::mem::take(&mut self.0.lock().sorter.dropped)
    }

    fn visit_takers(&self, channel: Option<&[u8]>, visit: &mut dyn FnMut(&Taker)) {
        self.0.lock().sorter.visit_takers(channel, 0, visit);
    }
}

impl BrokerState {
    /// What a transport's publish does, for the groups of a broker that has none.
    pub(in crate::broker) fn give_to_groups(
        &self,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        let Some(HeapSupply(state)) = self.groups.heap.get().map(|heap| &**heap) else { return Ok(None) };
        let (sender, mut place) = (Sender::default(), None);
        if envelope.len() > LARGE && state.lock().sorter.find(envelope.channel, sender) == 0 {
            return Ok(None);
        }
        let (envelope, mut state) = (envelope.store(&mut place)?, state.lock());
        if state.sorter.find(envelope.channel, sender) == 0 {
            return Ok(None);
        }
        let holdup = state.put(&envelope, patience, None)?;
        let groups: Vec<_> = state.sorter.groups().take_while(|_| self.has_idle_members()).collect();
        let (reports, must_ask) =
            (std::mem::take(&mut state.sorter.reports), std::mem::take(&mut state.sorter.must_ask));
        drop(state);
        if must_ask {
            self.show_progress();
        }
        reports.into_iter().for_each(|failure| self.reporter.add(self.on_error.get(), failure));
        groups.into_iter().for_each(|group| self.wake_group(group));
        Ok(holdup)
    }
}
