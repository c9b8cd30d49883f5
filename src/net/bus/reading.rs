//! Delivering what the other members have written to this broker's clients.
//!
//! Invariant: one thread reads at a time. A feed's count moves on only once its messages are in mailboxes and backlogs,
//! and the keys of the clients that they left full are held. A member that is not watched has both its feeds parked,
//! but for one that is [dormant](super::dormant).

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::connection::Connection;
use super::dormant::Dormant;
use super::gap;
use super::inbound::{Inbound, Loss, Next};
use super::lease::{Leased, is_of_leaver};
use super::protocol::{Fault, MemberId, mix};
use super::state::State;
use super::view::{Shared, View};
use crate::broker::arrivals::Arrivals;
use crate::broker::{BrokerState, GONE};
use crate::message::{Envelope, Records};
use crate::net::words::Standing;
use crate::routes::Class;
use crate::sync::Thread;
use crate::sync::lane::STORES_DRAIN;
use crate::{Error, Failure, MAX_CHANNEL_LEN};

/// How many bytes are read from one feed before the next feed has its turn. Each step also counts `STEP_BYTES`.
const TURN_BYTES: usize = 256 << 10;
const STEP_BYTES: usize = 128;
/// No member has this much waiting, so catching up ends here whatever it claims.
const MOST_BYTES: usize = 2 << 30;
/// A member gives its channels consecutive hints, and remembers nearly this many.
const KEYS: usize = 16 << 10;
const CLASSES: [Class; 2] = [Class::Patient, Class::Lossy];

/// Another member, as one that is read.
struct Sender {
    connection: Arc<Connection>,
    view: View,
    feeds: [Inbound; 2],
}

/// What some reading came to.
#[derive(Clone, Copy, Default)]
pub(super) struct Round {
    pub messages: u64,
    pub has_more: bool,
}

/// How much to read of each feed.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Turn,
    /// All that it has now.
    All,
}

pub(super) struct Reading {
    state: Arc<State>,
    broker: Arc<BrokerState>,
    watched: Vec<Sender>,
    parked: Vec<Sender>,
    /// The receivers that recent hints stood for: a tag, which depends on the routes' generation too, and a key.
    keys: Box<[(u64, u64); KEYS]>,
    channel: Vec<u8>,
    /// The word on which newcomers knock, and what it held when they were last let in.
    knock: (Shared<AtomicU64>, u64),
    awaits_answers: bool,
    /// Members that have gone. The broker is told once all that they wrote has been read.
    departed: Vec<MemberId>,
    dormant: Dormant,
    /// The address of the subscription that is beginning, or 0.
    beginning: usize,
}

impl Reading {
    pub fn new(state: Arc<State>, broker: Arc<BrokerState>, knock: Shared<AtomicU64>) -> Self {
        let (watched, parked, channel, awaits_answers, departed) = Default::default();
        Self {
            state,
            broker,
            watched,
            parked,
            // Zeroed memory takes no room until it is used.
            keys: vec![(0, 0); KEYS].try_into().expect("that is its length"),
            channel,
            knock: (knock, 0),
            awaits_answers,
            departed,
            dormant: Dormant::default(),
            beginning: 0,
        }
    }

    /// Gives each member that may have news a turn.
    #[inline]
    pub fn read(&mut self) -> Round {
        self.read_watched(Extent::Turn)
    }

    /// Reads all that has been written so far, also by members that the thread has yet to let in.
    pub fn catch_up(&mut self) -> Round {
        self.rouse();
        self.review_members();
        let knock = self.knock.0.load(Acquire);
        if std::mem::replace(&mut self.knock.1, knock) != knock || self.awaits_answers {
            self.state.with_mesh(|mesh| mesh.catch_up(&self.state));
            // A member that we had not answered could not tell us of its messages, so every member is read.
            self.watched.append(&mut self.parked);
        }
        self.read_watched(Extent::All)
    }

    /// Calls `subscribe`, and then reads all that was written without knowledge of its subscription, which gets none
    /// of that. Those messages may have been sent for another topic's sake, with others between them left out.
    pub fn begin_subscription(&mut self, subscribe: &mut dyn FnMut()) {
        self.state.newest_subscription.store(0, Relaxed);
        subscribe();
        self.beginning = self.state.newest_subscription.load(Relaxed);
        self.catch_up();
        self.beginning = 0;
    }

    /// Reads all of the dormant feed, if there is one.
    pub fn rouse(&mut self) {
        let Some(writer) = self.dormant.end(&self.state) else { return };
        let is_its = |sender: &Sender| Arc::ptr_eq(&sender.connection, &writer);
        self.watched.extend(self.parked.extract_if(.., |sender| is_its(sender)));
        if let Some(place) = self.watched.iter().position(is_its) {
            self.read_one(place, Extent::All);
        }
        self.state.has_dormant_feed.store(false, Release);
    }

    /// Reads, and then asks every writer to wake this member. Returns false if some of them are still to be watched.
    pub fn park(&mut self) -> bool {
        if self.read().has_more {
            return false;
        }
        for place in (0..self.watched.len()).rev() {
            let Sender { connection, feeds, .. } = &self.watched[place];
            let awake = if self.dormant.is(connection) { &feeds[..1] } else { feeds };
            connection.control().inspect(|control| {
                awake.iter().for_each(|feed| feed.leases.words().park(&control.doorbell, fence_writers))
            });
            if self.read_one(place, Extent::Turn).is_some_and(|round| round.messages == 0 && !round.has_more) {
                let mut sender = self.watched.swap_remove(place);
                sender.feeds.iter_mut().for_each(Inbound::rest);
                self.parked.push(sender);
            }
        }
        if !self.departed.is_empty() {
            self.tell_of_departed();
        }
        self.watched.is_empty()
    }

    #[inline]
    fn read_watched(&mut self, extent: Extent) -> Round {
        self.review_members();
        let ready = self.state.control.attention.take_ready();
        if ready != 0 {
            self.watched.extend(self.parked.extract_if(.., |sender| ready & sender.connection.id.bit() != 0));
            match self.state.control.groups.take_calls() {
                0 => {}
                called => self.broker.wake_members(called),
            }
        }
        if self.dormant.is_roused(&self.state) {
            self.rouse();
        }
        let mut round = Round::default();
        for place in (0..self.watched.len()).rev() {
            let own = self.read_one(place, extent).unwrap_or_default();
            round = Round { messages: round.messages + own.messages, has_more: round.has_more || own.has_more };
        }
        if !self.departed.is_empty() {
            self.tell_of_departed();
        }
        round
    }

    #[cold]
    fn tell_of_departed(&mut self) {
        let thread = Thread::current();
        let is_being_read = |id| self.watched.iter().any(|it| it.connection.id == id && it.connection.has_ended());
        for id in self.departed.extract_if(.., |id| !is_being_read(*id)) {
            for class in CLASSES {
                // Only a large message can fail.
                let _ = Arrivals::new(&self.broker, &thread).deliver(Envelope::new(GONE, &id.0.to_le_bytes()), class);
            }
        }
    }

    #[inline]
    fn review_members(&mut self) {
        if self.state.have_members_changed.load(Acquire) && self.state.have_members_changed.swap(false, AcqRel) {
            self.take_up_members();
        }
    }

    #[cold]
    fn take_up_members(&mut self) {
        let known = self.watched.len();
        self.state.with_mesh(|mesh| {
            for (connection, view) in mesh.for_readers.drain(..) {
                let feeds = [0, 1].map(|class| Inbound::new(connection.clone(), class));
                self.watched.push(Sender { connection, view, feeds });
            }
            self.departed.append(&mut mesh.departed);
            self.awaits_answers = mesh.members().any(|connection| connection.control().is_none());
            self.knock = (mesh.journal.knock(), 0);
        });
        self.watched[known..]
            .iter()
            .for_each(|new| self.state.add_publisher(Some(new.connection.clone()), new.view.another()));
        // The last are read first, and a member that has joined again wrote on its old connection before its new one.
        self.watched.rotate_left(known);
        self.state.review_publishers();
        // A newcomer could not yet call our idle group members, and a member that has died may have been about to.
        self.broker.wake_members(u64::MAX);
        self.watched.extend(self.parked.extract_if(.., |sender| sender.connection.has_ended()));
        if self.state.has_gap.swap(false, SeqCst) {
            let thread = Thread::current();
            CLASSES.into_iter().for_each(|class| Arrivals::new(&self.broker, &thread).mark_unknown_gap(class));
        }
    }

    /// Reads one watched member. Returns `None` if the member is finished with, and has been swapped out of `watched`.
    fn read_one(&mut self, place: usize, extent: Extent) -> Option<Round> {
        let Sender { connection, view, feeds } = &mut self.watched[place];
        let has_ended = connection.has_ended();
        let mut is_over = has_ended && connection.own().standing.has_said(Standing::GAVE_UP);
        let mut round = Round::default();
        for (feed, class) in feeds.iter_mut().zip(CLASSES) {
            let is_lossy = class == Class::Lossy;
            if is_over || (is_lossy && !has_ended && self.dormant.is(connection)) || feed.is_quiet(view) {
                continue;
            } else if is_lossy && self.dormant.writer.is_some() {
                // The next round begins with the dormant feed.
                self.dormant.ask_to_end();
                round.has_more = true;
                continue;
            }
            let (thread, before) = (Thread::current(), feed.taken);
            let (state, broker, keys, channel) = (&self.state, &*self.broker, &mut *self.keys, &mut self.channel);
            let (arrivals, beginning) = (Arrivals::new(broker, &thread), self.beginning);
            let mut turn = Turn { state, broker, arrivals, keys, channel, class, feed, beginning };
            match turn.run(view, extent) {
                Ok(has_more) => round.has_more |= has_more,
                Err(fault) => {
                    state.give_up(connection, fault);
                    is_over = true;
                }
            }
            if is_lossy && extent == Extent::Turn && !has_ended && !is_over {
                self.dormant.try_begin(state, broker, connection);
            }
            round.messages += turn.finish() - before;
        }
        if !is_over && (!has_ended || round.has_more) {
            return Some(round);
        }
        let mut sender = self.watched.swap_remove(place);
        sender.feeds.iter_mut().for_each(Inbound::rest);
        if sender.feeds.iter().any(|feed| feed.leases.are_any_held()) {
            // A single leased chunk would keep all of the departed member's memory mapped.
            self.broker.copy_out_of(is_of_leaver);
        }
        drop(sender);
        self.state.wake_thread();
        None
    }
}

impl Drop for Reading {
    /// A mailbox can be read after its broker has closed, and must not keep other members' memory.
    fn drop(&mut self) {
        self.broker.copy_out_of(|chunk| chunk.lender().is_some());
    }
}

/// Makes visible what hasty writers have committed.
pub(super) fn fence_writers() {
    if !crate::sys::fence_other_processes() {
        std::thread::sleep(STORES_DRAIN);
    }
}

/// One feed's turn.
struct Turn<'a> {
    state: &'a Arc<State>,
    broker: &'a BrokerState,
    arrivals: Arrivals<'a>,
    keys: &'a mut [(u64, u64); KEYS],
    channel: &'a mut Vec<u8>,
    class: Class,
    feed: &'a mut Inbound,
    beginning: usize,
}

impl Turn<'_> {
    /// Returns whether there may be more.
    fn run(&mut self, view: &mut View, extent: Extent) -> Result<bool, Fault> {
        let (spans, mut spent) = (self.feed.leases.words().spans(), 0);
        while spent < TURN_BYTES || (extent == Extent::All && self.feed.number() < spans && spent < MOST_BYTES) {
            spent += STEP_BYTES;
            match self.feed.next(view)? {
                Next::Nothing => return Ok(false),
                Next::Moved => {}
                Next::Records(leased, end) => {
                    spent += (end - self.feed.at.offset) as usize;
                    self.deliver(leased, end)?;
                    // A second look at an open span would only take its cache line from the writer.
                    if self.feed.is_in_open_span() {
                        return Ok(false);
                    }
                }
                Next::TooLarge(len) => {
                    self.arrivals.mark_unknown_gap(self.class);
                    self.report_no_memory(len);
                }
            }
        }
        Ok(true)
    }

    /// Hands over each run of records that have the same receivers.
    fn deliver(&mut self, leased: Leased, end: u32) -> Result<(), Fault> {
        const TORN: Fault = Fault::Malformed("wrote a record that does not fit its span");
        // The generation is loaded after the records' end was, so it covers every subscription made before any of these
        // records.
        let stamp = mix(u64::from(self.broker.generation().load(Acquire)) << 1 | self.class as u64);
        if self.beginning != 0 {
            let (leases, span) = (&self.feed.leases, self.feed.number());
            let is_known = leases.words().had_learnt(leases.connection.own_file.newest.load(Relaxed), span);
            // What follows a known span is known too, even if the writer has since learnt of a later change.
            self.beginning = if is_known { 0 } else { self.beginning };
            self.arrivals.too_new = self.beginning;
        }
        while self.feed.at.offset < end {
            let from = self.feed.at;
            // SAFETY: the lease keeps the chunk, and the writer has committed what lies before `end`, which is inside it.
            let record_at = |at| unsafe { leased.chunk.record_at(at, end) }.ok_or(TORN);
            let first = record_at(from)?;
            let key = self.key_of(first.position, first.envelope.channel, stamp);
            let mut to = first.next;
            while to.offset < end {
                let record = record_at(to)?;
                if self.key_of(record.position, record.envelope.channel, stamp) != key {
                    break;
                }
                let keys = &*self.keys;
                let is_known = |_: &Envelope<'_>, hint| keys[hint as usize % KEYS] == (hint ^ stamp, key);
                // SAFETY: `record` has just been read from this chunk, with this `end`.
                to = unsafe { leased.chunk.pass_alike(&record, end, is_known) };
            }
            if first.envelope.channel.len() > MAX_CHANNEL_LEN {
                return Err(TORN);
            }
            self.copy_channel(first.envelope.channel);
            if let Some(loss) = self.feed.loss.take() {
                self.mark(loss);
            }
            // SAFETY: both marks were reached by reading records, as above.
            let records = unsafe { Records::between(leased.chunk.clone(), from, to) };
            (self.feed.at, self.feed.taken) = (to, self.feed.taken + records.count() as u64);
            if first.position == gap::HINT {
                self.mark_publishers_loss(gap::read(first.envelope.data).ok_or(TORN)?);
            } else if key != 0 {
                self.hand_over(records, key, leased.may_be_kept);
            }
        }
        Ok(())
    }

    fn hand_over(&mut self, records: Records, key: u64, may_be_kept: bool) {
        let (count, bytes) = (records.count(), records.bytes());
        let Some(records) = (if may_be_kept { Some(records) } else { records.to_heap() }) else {
            self.arrivals.mark_gap(self.channel, self.class, count as u64);
            return self.report_no_memory(bytes);
        };
        let show_life = || _ = self.state.control.pulse.fetch_add(1, Relaxed);
        if self.arrivals.deliver_span((self.channel, key), records, self.class, show_life).is_err() {
            self.report_no_memory(bytes);
        }
    }

    /// A channel is matched only in a copy, since its writer could change it meanwhile.
    fn copy_channel(&mut self, channel: &[u8]) {
        self.channel.clear();
        self.channel.extend_from_slice(&channel[..channel.len().min(MAX_CHANNEL_LEN)]);
    }

    #[inline(always)]
    fn key_of(&mut self, hint: u64, channel: &[u8], stamp: u64) -> u64 {
        match self.keys[hint as usize % KEYS] {
            (tag, key) if tag == hint ^ stamp => key,
            _ => self.look_up(hint, channel, stamp),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, hint: u64, channel: &[u8], stamp: u64) -> u64 {
        self.copy_channel(channel);
        let key = self.arrivals.key(self.channel, self.class);
        self.keys[hint as usize % KEYS] = (hint ^ stamp, key);
        key
    }

    #[cold]
    fn mark(&mut self, Loss { count, is_exact }: Loss) {
        match is_exact {
            true => self.arrivals.mark_gap(self.channel, self.class, count),
            false => self.arrivals.mark_unknown_gap(self.class),
        }
        if self.class == Class::Patient {
            let (url, label) = (self.state.url(), &self.feed.leases.connection.file.label);
            let text =
                format!("this member of {url} stalled; messages that the member {label} dropped for it: {count}");
            self.state.report(Failure::new(Error::Dropped, text));
        }
    }

    #[cold]
    fn mark_publishers_loss(&self, (count, is_reported): (u64, bool)) {
        match count {
            0 => self.arrivals.mark_unknown_gap(self.class),
            _ => self.arrivals.mark_gap(self.channel, self.class, count),
        }
        if is_reported && self.class == Class::Patient {
            let (url, label) = (self.state.url(), &self.feed.leases.connection.file.label);
            let text = format!("a realtime publisher in the member {label} of {url} has lost messages");
            self.state.report(Failure::new(Error::Dropped, text));
        }
    }

    #[cold]
    fn report_no_memory(&self, len: usize) {
        let text = format!("no memory for a message of about {len} bytes from {}", self.state.url());
        self.state.report(Failure::new(Error::OutOfMemory, text));
    }

    /// Tells the writer what has come of the turn. Returns the feed's count.
    fn finish(mut self) -> u64 {
        if let Some(loss) = self.feed.loss.take_if(|_| self.feed.is_in_empty_span) {
            self.mark(Loss { is_exact: false, ..loss });
        }
        if !self.arrivals.full.is_empty() {
            self.arrivals.full.sort_unstable_by_key(Arc::as_ptr);
            self.arrivals.full.dedup_by_key(|client| Arc::as_ptr(client));
            self.arrivals.full.iter().for_each(|client| self.state.hold(client));
        }
        let connection = &self.feed.leases.connection;
        if self.arrivals.lost > 0 && connection.own().lost.fetch_add(self.arrivals.lost, SeqCst) == 0 {
            connection.wake_thread();
        }
        self.feed.acknowledge();
        self.feed.taken
    }
}
