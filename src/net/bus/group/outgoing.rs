//! Publishing to groups.
//!
//! Invariant: as with the feeds, whatever can fail or wait comes first, so a message goes to all who want it or to nobody.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::calling::Calling;
use super::queue::{Reference, SharedQueue, Slots};
use super::{GroupEntry, LINES};
use crate::broker::group::{Queue, Sender, Sorter, Unwanted};
use crate::log::{Holdup, Mode, Patience};
use crate::message::Envelope;
use crate::message::record::{self, Mark};
use crate::message::shortcut::{Offer, Signals, record_bytes_within};
use crate::net::bus::connection::Connection;
use crate::net::bus::feed::Chunk;
use crate::net::bus::member_file::Entry;
use crate::net::bus::memory::Memory;
use crate::net::bus::parkings::Parkings;
use crate::net::bus::protocol::{CHUNK_HEADER, Fault, MAX_SHARED_RECORD, MemberId, PAGE};
use crate::net::bus::routes::Found;
use crate::net::bus::state::State;
use crate::net::bus::writer::Writer;
use crate::{Error, Failure, Queued, Result};

/// While there are no more lines than this, small ones stay when they are empty. An occasional message then does not
/// wake the bus's thread to remove its line.
const FEW_LINES: usize = 32;
/// What waits for a group is kept this long after its last member has been killed, for the one that takes its place.
const GRACE: Duration = Duration::from_secs(10);

/// The writer's state for groups. It is made when the writer first hears of a group.
pub(in crate::net::bus) struct Outgoing {
    pub(super) sorter: Sorter<SharedQueue>,
    slots: Rc<Slots>,
    pub(super) calling: Calling,
}

impl Outgoing {
    fn of<'a>(place: &'a mut Option<Box<Self>>, state: &State, memory: &Arc<Memory>) -> &'a mut Self {
        place.get_or_insert_with(|| {
            let slots = Slots::new(state.control.part(|control| &control.groups), memory.clone());
            Box::new(Self { sorter: Sorter::new(LINES), slots, calling: Calling::default() })
        })
    }

    /// Takes in an entry of another member's file.
    pub fn apply(
        (place, memory): (&mut Option<Box<Self>>, &Arc<Memory>),
        state: &State,
        connection: &Arc<Connection>,
        entry: &Entry<'_>,
    ) -> Result<(), Fault> {
        let ((taker, name), this) = (GroupEntry::read(connection.id, entry)?, Self::of(place, state, memory));
        this.calling.add(connection.id, Some(connection));
        let changed = this.sorter.change(taker, (entry.kind, name), entry.policy.patient.is_some());
        this.note_change(state);
        changed.map_err(|_| Fault::Malformed("subscribes to a malformed pattern"))
    }

    /// Forgets the subscriptions of another member.
    pub fn forget(&mut self, state: &State, member: MemberId) {
        self.sorter.forget(|broker| broker == member.0);
        self.calling.remove(member);
        self.note_change(state);
    }

    /// Call it after subscriptions have changed. It asks for care, because messages that wait may no longer be wanted.
    fn note_change(&self, state: &State) {
        if !self.sorter.lines.is_empty() {
            state.ask_for_care();
        }
    }

    /// How many groups a message of this member's to `channel` is for.
    #[inline(always)]
    pub fn find(&mut self, state: &State, channel: &[u8]) -> usize {
        self.sorter.find(channel, Sender { origin: state.id.0, group: None })
    }

    /// How many of the groups that `channel` leads to have no matching member in this broker.
    pub fn count_elsewhere(&mut self, state: &State, channel: &[u8]) -> usize {
        self.find(state, channel);
        let is_here = |group| self.sorter.found().any(|taker| taker.group == group && taker.broker == state.id.0);
        self.sorter.groups().filter(|&group| !is_here(group)).count()
    }

    /// Says whether a message for the groups that have been found must wait, and otherwise makes room for it.
    #[inline(always)]
    pub fn admit(&mut self, state: &State, envelope: &Envelope<'_>, patience: &Patience<'_>) -> Result<Option<Holdup>> {
        let reference = Envelope::new(envelope.channel, &[0; size_of::<Reference>()]);
        let record = if envelope.len() + envelope.extra.len() > MAX_SHARED_RECORD { &reference } else { envelope };
        let (one, are_many) = (Queued::one(envelope, None), self.sorter.lines.len() >= FEW_LINES);
        let ask_for_care = |is_needed: bool| _ = is_needed.then(|| state.ask_for_care());
        self.sorter.open(|name| {
            ask_for_care(are_many || !crate::routes::is_own(envelope.channel));
            SharedQueue::open(state, &self.slots, name, envelope.channel).map_err(|cause| state.lack(&cause))
        })?;
        self.allow(state, one.bytes);
        let holdup = self.sorter.admit(
            (one, patience),
            || patience.sign_up(&mut state.waiters.lock()),
            |queue| queue.reserve(record).map(ask_for_care).map_err(|cause| state.lack(&cause)),
        )?;
        if holdup.is_some() && std::mem::take(&mut self.sorter.must_ask) {
            self.ask_for_progress(state);
        }
        Ok(holdup)
    }

    /// Offers a shortcut the chunk of the only group that was found, if a publish there would do nothing but write its
    /// record. Also returns the stamp that all the shortcut's records get.
    pub fn offer(&mut self, state: &State, parkings: &Parkings, signals: Signals) -> Option<(Offer, u64)> {
        let (stamp, is_calm) = (self.sorter.next_stamp(), self.is_calm(parkings));
        let (queue, room) = self.sorter.only_queue().filter(|_| is_calm)?;
        // The next care ends the loan, so the stamp is never much older than a message.
        state.ask_for_care();
        Some((queue.offer(record_bytes_within(room.messages, room.bytes, Queued::OVERHEAD), stamp, signals), stamp))
    }

    /// Takes in the records that a shortcut has written to the chunk that it was offered.
    pub fn end_loan(&mut self, state: &State, parkings: &mut Parkings, end: Mark) {
        if self.sorter.only_queue().expect("nothing has changed since").0.move_end(end) {
            self.call(state, parkings);
        }
    }

    /// Leaves a large message that has been admitted. It is the one record of `chunk`, and lies at `start`.
    fn put_large(&mut self, envelope: &Envelope<'_>, (chunk, start): (&Chunk, Mark), mode: Mode, stamp: Option<u64>) {
        let block = chunk.block();
        let place: Reference =
            [block.page(), (block.len() / PAGE) as u32, start.offset, chunk.end().offset].map(u32::to_ne_bytes);
        let (reference, len) = (Envelope::new(envelope.channel, place.as_flattened()), envelope.data.len());
        let push = |queue: &mut SharedQueue, stamp| queue.push_large(&reference, (block, len), stamp);
        self.sorter.put((envelope, mode), stamp, push);
    }

    /// Frees the large messages that have been taken and are no longer leased. With `asks`, members that have leases
    /// are asked to wake this member when a lease ends.
    pub fn release_large(&mut self, state: &State, asks: bool) {
        self.sorter.lines.iter_mut().filter(|line| line.queue.is_large()).for_each(|line| _ = line.queue.look());
        let mut taken = self.slots.taken.borrow_mut();
        if taken.is_empty() {
            return;
        }
        let mut leases = Vec::new();
        state.with_mesh(|mesh| {
            for connection in mesh.lessees() {
                if asks {
                    connection.own().waits.swap(1, SeqCst);
                }
                leases.extend(connection.line_leases()[0].take_back(0).into_iter().filter(|&lease| lease != 0));
            }
        });
        taken.retain(|block| leases.contains(&(block.page() + 1)));
    }

    /// Drops what no member wants any more, and lets go of the memory that is not needed.
    fn care(&mut self, state: &State) {
        self.drop_unwanted(state, GRACE);
        let are_many = self.sorter.lines.len() > FEW_LINES || self.sorter.takers().next().is_none();
        self.sorter.sweep(|queue| {
            let added = queue.added();
            let is_active = std::mem::replace(&mut queue.seen_by_care, added) != added;
            // The trace of an idle line would stand for a loss if all the processes were killed.
            let is_in_the_way = are_many || queue.is_large() || queue.traced.is_some();
            // Members are asked to wake us when they have emptied a line that is no longer written to.
            if is_in_the_way && (is_active || (queue.at_most().messages > 0 && !queue.await_end())) {
                state.ask_for_care();
            }
            is_in_the_way && !is_active
        });
        self.release_large(state, true);
        self.lower_allowances();
    }

    fn drop_unwanted(&mut self, state: &State, grace: Duration) {
        let Unwanted { count, example, are_any_kept } = self.sorter.drop_unwanted(None, grace);
        if are_any_kept {
            state.ask_for_care();
        }
        if let Some(group) = example.filter(|_| count > 0) {
            let text = format!("{group} has no member left on {}; messages dropped: {count}", state.url());
            self.sorter.reports.push(Failure::new(Error::Dropped, text));
        }
    }
}

impl Writer {
    /// Takes in what this broker's own members have subscribed to.
    pub fn read_own_groups(&mut self, state: &State) {
        let changes = std::mem::take(&mut *state.groups.changes.lock());
        for (taker, kind, name, has_begun) in changes {
            let groups = Outgoing::of(&mut self.groups, state, &self.memory);
            groups.calling.add(state.id, None);
            groups.sorter.change(taker, (kind, &name), has_begun).expect("the routes have taken it");
            groups.note_change(state);
        }
    }

    /// Like [`publish`](Self::publish), on a bus that has had groups. `found` is for the feeds.
    #[inline(never)]
    pub fn publish_with_groups(
        &mut self,
        state: &State,
        found: Found,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        let groups = self.groups.as_mut().expect("the caller has seen them");
        if groups.find(state, envelope.channel) == 0 {
            return self.publish_to_feeds(state, found, envelope, patience);
        }
        let stamp = groups.sorter.next_stamp();
        if let (None, Some((queue, room))) = (found.route, groups.sorter.only_queue())
            && room.messages > 0
            && room.bytes >= Queued::one(envelope, None).bytes
            && queue.try_push(envelope, stamp)
        {
            groups.call(state, &mut self.parkings);
            return Ok(None);
        }
        self.publish_to_all(state, found, envelope, patience)
    }

    /// The general case of [`publish_with_groups`](Self::publish_with_groups): the message is also for feeds, or is for
    /// several groups, or its line must be opened, grown or given room.
    #[inline(never)]
    fn publish_to_all(
        &mut self,
        state: &State,
        found: Found,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        if let Some(holdup) = self.groups.as_mut().map_or(Ok(None), |groups| groups.admit(state, envelope, patience))? {
            return Ok(Some(holdup));
        }
        let holdup = self.publish_to_feeds(state, found, envelope, patience)?;
        if let Some(groups) = self.groups.as_mut().filter(|_| holdup.is_none()) {
            groups.sorter.put((envelope, patience.mode), None, |queue, stamp| queue.push(envelope, stamp));
            groups.call(state, &mut self.parkings);
        }
        Ok(holdup)
    }

    /// Leaves a large message for the groups that want it. They had room before it was written.
    pub fn give_large_to_groups(
        &mut self,
        state: &State,
        envelope: &Envelope<'_>,
        place: (&Chunk, Mark),
        mode: Mode,
    ) -> Result<()> {
        let is_wanted = self.is_for_groups(state, envelope.channel);
        let Some(groups) = self.groups.as_mut().filter(|_| is_wanted) else { return Ok(()) };
        groups.admit(state, envelope, &Patience::new(Mode::Insists))?;
        groups.put_large(envelope, place, mode, None);
        groups.call(state, &mut self.parkings);
        Ok(())
    }

    /// Has the groups of a channel told of messages that a realtime publisher has lost. Its own broker tells its members.
    pub fn mark_gap_for_groups(&mut self, state: &State, channel: &[u8], count: u64) {
        if let Some(groups) = &mut self.groups
            && groups.count_elsewhere(state, channel) > 0
            && groups.admit(state, &Envelope::new(channel, &[]), &Patience::new(Mode::Insists)).is_ok()
        {
            groups.sorter.note_lost(count);
        }
    }

    /// Puts a message that was handed back or taken over in a second-hand line. It gets `stamp`, and `lost` messages
    /// are noted as lost before it. Returns false if no member wants it or there is no memory.
    pub(super) fn pass_on(
        &mut self,
        state: &State,
        sender: Sender,
        envelope: &Envelope<'_>,
        (stamp, lost): (u64, u64),
    ) -> bool {
        let Some(groups) = &mut self.groups else { return false };
        let insists = Patience::new(Mode::Insists);
        if groups.sorter.find(envelope.channel, sender) == 0 || groups.admit(state, envelope, &insists).is_err() {
            return false;
        }
        groups.sorter.note_lost(lost);
        if envelope.len() + envelope.extra.len() > MAX_SHARED_RECORD {
            let Ok(chunk) = Chunk::new(&groups.slots.memory, CHUNK_HEADER + record::size(envelope)) else {
                return false;
            };
            chunk.push(envelope, 0);
            groups.put_large(envelope, (&chunk, Mark::default()), insists.mode, Some(stamp));
            state.ask_for_care();
        } else {
            groups.sorter.put((envelope, insists.mode), Some(stamp), |queue, stamp| queue.push(envelope, stamp));
        }
        groups.call(state, &mut self.parkings);
        true
    }

    /// The groups' part of the writer's [care](Self::care). Returns the reports that are due.
    pub fn care_for_groups(&mut self, state: &State) -> Vec<Failure> {
        if self.groups.is_some() || !state.groups.changes.lock().is_empty() {
            self.take_in_news(state);
        }
        self.groups.as_mut().map_or(Vec::new(), |groups| {
            groups.care(state);
            std::mem::take(&mut groups.sorter.reports)
        })
    }

    /// For a member that leaves the bus: drops what no member wants, and keeps the other lines in place for the members
    /// to take. Returns a last report.
    pub fn leave_groups(&mut self, state: &State) -> Option<Failure> {
        self.groups.as_ref()?;
        self.take_in_news(state);
        let groups = self.groups.as_mut()?;
        groups.drop_unwanted(state, Duration::ZERO);
        groups.drop_unallowed(state);
        groups.sorter.sweep(|_| true);
        groups.release_large(state, false);
        groups.slots.is_closed.set(true);
        groups.sorter.reports.pop()
    }
}
