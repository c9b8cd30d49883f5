//! One broker's place in one group: its entry in the roster, and its members' dealings with the dealer.
//!
//! Invariant: a seat leaves the roster only when it holds no message, and the dealer has said that it sends no more.

use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::agent::Context;
use super::members::Members;
use super::queue::Queue;
use super::role::{Look, Role};
use super::table::BATCH_BYTES;
use super::tap::Tap;
use super::wire::{self, Address, Item, Note, Standing};
use super::{Prober, Tracker};
use crate::broker::transport::Answer;
use crate::broker::{ClientState, Subscription};
use crate::message::Gap;
use crate::presence::{Joined, Presence, PresenceEntry, Roster};
use crate::{Error, Failure, Mailbox, Overflow, OwnedMessage};

/// The pauses between asking the server whether the seat's neighbour is still connected. The shorter is for a new
/// neighbour, which may be the dead process that this one was started to replace.
const PROBES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(500));
/// A group's only seat stays for this long after its last member, so that the next member finds it dealing.
const LINGER: Duration = Duration::from_millis(250);
/// Losses that go on are reported no more often than this.
const REPORT: Duration = Duration::from_secs(10);

/// A seat as the roster shows it.
pub(super) struct Listed {
    pub address: Address,
    pub seniority: (u64, u64),
    pub standing: Standing,
}

impl Listed {
    fn of(entry: &PresenceEntry) -> Option<Self> {
        let address = Address { broker: entry.owner(), seat: u64::from_le_bytes(entry.key().try_into().ok()?) };
        Some(Self { address, seniority: entry.seniority(), standing: Standing::from_bytes(entry.value())? })
    }
}

pub(super) struct Seat {
    pub group: u64,
    pub address: Address,
    pub room: Presence,
    roster: Option<Roster>,
    entry: Option<Joined>,
    pub standing: Standing,
    /// Whether the entry is behind the standing, and whether `listed` is behind the roster.
    pub has_changed: bool,
    pub is_roster_new: bool,
    /// The oldest first.
    pub listed: Vec<Listed>,
    /// Who deals, or is about to: the oldest seat that is not leaving.
    pub head: Option<Address>,
    pub members: Members,
    /// The latest version of this seat's members that the dealer has confirmed.
    in_force: u64,
    /// Why its members get nothing, or not everything.
    pub failure: Option<Failure>,
    pub trackers: Vec<Weak<dyn Tracker>>,
    pub role: Role,
    pub look: Look,
    pub has_looked: bool,
    pub tap: Option<Tap>,
    pub queue: Queue,
    /// Whether another dealer, or this seat in an earlier term, may have had messages that the next term misses.
    pub had_dealer: bool,
    vacant_since: Option<Instant>,
    prober: Prober,
    /// When to probe next, and the pause after that.
    next_probe: (Instant, Duration),
    next_report: Instant,
}

impl Seat {
    pub fn new(context: &Context, group: u64, seat: u64, tap: Option<Arc<Mailbox>>) -> Self {
        let (room, agency) = (Presence::private(&context.broker, wire::room(group).as_bytes()), context.agency.clone());
        let roster = room.roster(move |_| agency.with_seat(seat, |seat, _| seat.is_roster_new = true));
        Self {
            group,
            address: Address { broker: context.agency.id, seat },
            room,
            failure: roster.as_ref().err().cloned(),
            roster: roster.ok(),
            entry: None,
            standing: Standing::default(),
            has_changed: false,
            is_roster_new: false,
            listed: Vec::new(),
            head: None,
            members: Members::default(),
            in_force: 0,
            trackers: Vec::new(),
            role: Role::Follows,
            look: Look::None,
            has_looked: false,
            tap: tap.map(|mailbox| Tap::new(mailbox, group)),
            queue: Queue::default(),
            had_dealer: false,
            vacant_since: None,
            prober: Prober::default(),
            next_probe: (Instant::now(), PROBES.0),
            next_report: Instant::now(),
        }
    }

    pub fn send(&self, context: &mut Context, to: Address, note: Note) {
        context.send(self.group, self.address, to, note);
    }

    pub fn tracker(&self) -> Option<Arc<dyn Tracker>> {
        self.trackers.iter().rev().find_map(Weak::upgrade)
    }

    /// The id of the broker that published `message`, or 0 if no tracker can tell.
    pub fn origin_of(&self, message: &OwnedMessage) -> u64 {
        self.tracker().and_then(|tracker| tracker.origin(message.data())).unwrap_or(0)
    }

    /// Raises the version of the seat's members, so that the dealer reads them again and answers.
    pub fn renew(&mut self) {
        self.standing.version += 1;
        self.has_changed = true;
    }

    pub fn add(&mut self, subscription: Arc<Subscription>) {
        self.tap.iter_mut().for_each(|tap| tap.add((subscription.topic.kind(), subscription.topic.name().into())));
        self.members.add(subscription);
        self.vacant_since = None;
        self.renew();
    }

    pub fn remove(
        &mut self,
        context: &mut Context,
        member: &Arc<ClientState>,
        ended: &[Arc<Subscription>],
        unbegun: Vec<OwnedMessage>,
    ) {
        let known = self.members.number_of(member).map_or(&[][..], |number| &self.members.all[&number].with_origins);
        let item_of = |message: OwnedMessage| {
            let is_it = |job: &OwnedMessage| (job.channel(), job.data()) == (message.channel(), message.data());
            let found = known.iter().find(|item| item.job().is_some_and(is_it)).cloned();
            found.unwrap_or_else(|| Item::Job(Rc::new(message), 0))
        };
        self.queue.put_back(unbegun.into_iter().map(item_of).collect());
        self.members.remove(member, ended);
        self.trackers.retain(|tracker| tracker.strong_count() > 0);
        self.renew();
        if self.members.all.is_empty() {
            self.vacant_since = Some(Instant::now());
            if !self.has_others() {
                member.cursor.count_dropped(self.queue.take_all().iter().filter_map(Item::job).count() as u64);
            }
        } else if member.check_open().is_ok() {
            // The member's messages may have been handed back, and then nothing would wake its reader to ask for more.
            self.note_ready(context, member);
        }
    }

    fn has_others(&self) -> bool {
        self.listed.iter().any(|seat| seat.address != self.address && !seat.standing.members.is_empty())
    }

    pub fn note_ready(&mut self, context: &mut Context, member: &Arc<ClientState>) {
        let (number, holds_nothing) = (self.members.number_of(member), || member.cursor.queued().messages == 0);
        if number.is_none() || !holds_nothing() {
            // The member said that it was ready before it had subscribed, or before its last batch came, so it must say
            // so again.
            context.agency.forget_ready(member);
        }
        if let Some(number) = number.filter(|number| !self.members.all[number].is_waiting && holds_nothing()) {
            self.want_anew(context, number);
        }
    }

    fn want_anew(&mut self, context: &mut Context, member: u64) {
        let Some(local) = self.members.all.get_mut(&member) else { return };
        (local.serial, local.is_waiting) = (local.serial + 1, true);
        local.with_origins.clear();
        let serial = local.serial;
        self.head.inspect(|&head| self.send(context, head, Note::Want { member, serial }));
    }

    /// Sends the wants of the waiting members again. A dealer that has had them already ignores them.
    fn repeat_wants(&self, context: &mut Context) {
        for (&member, local) in self.members.all.iter().filter(|(_, local)| local.is_waiting) {
            self.head.inspect(|&head| self.send(context, head, Note::Want { member, serial: local.serial }));
        }
    }

    /// Tells each member that it may have missed any number of messages.
    pub fn mark_gap(&self, context: &Context) {
        self.members.all.values().for_each(|local| context.broker.add_gap(&local.client, Gap::UNKNOWN));
    }

    /// The link has been down, so batches, wants and answers may be lost.
    pub fn note_lost_letters(&mut self, context: &mut Context) {
        self.members.all.values_mut().for_each(|local| local.serial += 1);
        if self.in_force > 0 {
            self.mark_gap(context);
            self.tracker().inspect(|tracker| tracker.lost(None));
        }
        self.role.forget_answers();
        self.is_roster_new = true;
        self.renew();
    }

    pub fn hear(&mut self, context: &mut Context, from: Address, note: Note) {
        match note {
            Note::Want { member, serial } => self.role.note_ready((from, member), serial),
            Note::Deal { member, items } => self.take_batch(context, member, items),
            Note::Return(items) => {
                let (wanted, unwanted) = items.into_iter().partition::<Vec<_>, _>(|item| self.role.would_deal(item));
                self.queue.put_back(wanted);
                context.report_unwanted(&unwanted);
            }
            Note::InForce { version, has_gap, refusal } => {
                if has_gap {
                    self.mark_gap(context);
                    let text =
                        "the member that dealt for a group has died, frozen or lost its link; messages may be lost";
                    // A group with a tracker is one of servers, and each request that is lost fails by itself.
                    if !self.members.all.is_empty() && self.tracker().is_none() {
                        context.report(Failure::new(Error::Dropped, text));
                    }
                }
                self.in_force = self.in_force.max(version);
                self.failure = (!refusal.is_empty()).then(|| Failure::new(Error::Refused, refusal));
                self.repeat_wants(context);
            }
            Note::Handover { claim, tallies } => self.role.note_handover(claim, tallies),
            Note::CutOff => {
                for local in self.members.all.values().filter(|it| it.client.options().policy() == Overflow::Disconnect)
                {
                    context.broker.dismiss(&local.client, Error::Overflow);
                    context.report(Failure::new(
                        Error::Overflow,
                        "overflow: a group fell behind and lost its subscriptions",
                    ));
                }
            }
        }
    }

    pub fn give_all(&mut self, context: &mut Context, member: &Arc<ClientState>) {
        if let Some(number) = self.members.number_of(member).filter(|_| !self.queue.is_empty() && !self.has_others()) {
            let is_own_echo = |item: &Item| matches!(item, Item::Job(_, origin) if *origin == context.agency.id);
            let items = self.queue.take_unless(|item| !member.options().echo && is_own_echo(item));
            self.take_batch(context, number, items);
        }
    }

    fn take_batch(&mut self, context: &mut Context, member: u64, items: Vec<Item>) {
        let Some(local) = self.members.all.get_mut(&member) else { return self.queue.put_back(items) };
        let (rest, missed) = local.give(&context.broker, items);
        context.agency.forget_ready(&local.client);
        if local.client.cursor.queued().messages == 0 {
            // The reader may have finished the batch already, and said that it is ready while that was still being
            // ignored.
            context.broker.rouse(&local.client);
        }
        let now = Instant::now();
        if missed > 0 && local.client.options().policy() == Overflow::Block && self.next_report <= now {
            self.next_report = now + REPORT;
            let text =
                "a group is full, and a publisher on Redis cannot be slowed; its oldest messages are being dropped";
            context.report(Failure::new(Error::Dropped, text));
        }
        if local.is_waiting {
            self.want_anew(context, member);
        }
        self.queue.put_back(rest);
    }

    /// Whether the dealer has confirmed `version` of the seat's members, or why it cannot. It is `None` until either is
    /// known.
    pub fn outcome_of(&self, version: u64) -> Option<Answer> {
        let is_done = self.in_force >= version || (self.standing.is_leaving && self.head.is_none());
        self.failure.clone().map(Err).or(is_done.then_some(Ok(0)))
    }

    pub fn has_left(&self) -> bool {
        let is_done = self.entry.is_none() || self.head.is_none() || self.in_force >= self.standing.version;
        self.standing.is_leaving && matches!(self.role, Role::Follows) && is_done
    }

    /// Does what there is to do, and says when to come back.
    pub fn step(&mut self, context: &mut Context, now: Instant) -> Option<Instant> {
        let is_roster_new = std::mem::take(&mut self.is_roster_new);
        if is_roster_new {
            self.read_roster(context, now);
        }
        let leaves_at = self.consider_leaving(context, now);
        let has_changed = self.has_changed && context.is_reachable;
        if has_changed {
            self.show_standing(context);
        }
        let next = self.play_role(context, now, is_roster_new || has_changed);
        if matches!(self.role, Role::Follows) {
            self.return_queue(context, self.head);
        }
        let soon = ((self.has_changed && context.is_reachable) || self.is_roster_new).then_some(now);
        [leaves_at, next, soon, self.probe(context, now)].into_iter().flatten().min()
    }

    fn read_roster(&mut self, context: &mut Context, now: Instant) {
        let Some(entries) = self.roster.as_ref().and_then(Roster::entries) else { return };
        let neighbour = self.neighbour();
        self.listed = entries.iter().filter_map(Listed::of).collect();
        if self.neighbour() != neighbour {
            self.next_probe = (now, PROBES.0);
        }
        context.agency.note_others(self.group, self.has_others());
        self.choose_head(context);
    }

    fn choose_head(&mut self, context: &mut Context) {
        let is_leaving =
            |seat: &Listed| if seat.address == self.address { &self.standing } else { &seat.standing }.is_leaving;
        let head = self.listed.iter().find(|seat| !is_leaving(seat)).map(|seat| seat.address);
        if std::mem::replace(&mut self.head, head) != head {
            self.repeat_wants(context);
        }
    }

    /// Begins to leave if the seat has no members, or says when to look again. A seat that is claiming finishes that
    /// first, so that only one claims at a time.
    fn consider_leaving(&mut self, context: &mut Context, now: Instant) -> Option<Instant> {
        let since = self.vacant_since.filter(|_| !self.standing.is_leaving && !matches!(self.role, Role::Claims(_)))?;
        if now < since + LINGER && !self.has_others() && context.closing.is_none() {
            return Some(since + LINGER);
        }
        if context.agency.shut_door(self.group) {
            (self.standing.is_leaving, self.has_changed) = (true, self.entry.is_some());
            self.choose_head(context);
        }
        None
    }

    fn show_standing(&mut self, context: &Context) {
        (self.has_changed, self.standing.members) = (false, self.members.describe());
        let value = self.standing.to_bytes();
        let shown = match &self.entry {
            Some(entry) => entry.update(value),
            None => self.room.join(self.address.seat.to_le_bytes(), value).map(|entry| self.entry = Some(entry)),
        };
        if let Err(failure) = shown {
            let text = format!("a group's subscriptions in one broker cannot be shown to its other members: {failure}");
            context.report(self.failure.insert(Failure::new(failure.error(), text)).clone());
        }
    }

    /// Sends what it has to the seat that is to deal it. The last batch goes first, since each is put at the front.
    pub fn return_queue(&mut self, context: &mut Context, to: Option<Address>) {
        let Some(to) = to.filter(|to| *to != self.address && !self.queue.is_empty()) else { return };
        let mut items = self.queue.take_all();
        while !items.is_empty() {
            let mut bytes = 0;
            let is_in_batch = |item: &&Item| {
                bytes += item.len() + size_of::<[u64; 3]>();
                bytes <= BATCH_BYTES
            };
            let count = items.iter().rev().take_while(is_in_batch).count().max(1);
            self.send(context, to, Note::Return(items.split_off(items.len() - count)));
        }
    }

    /// The broker that this seat probes: that of the next older seat, or for the oldest seat that of the youngest. So
    /// every broker is probed by another.
    fn neighbour(&self) -> Option<u64> {
        let own = self.listed.iter().position(|seat| seat.address == self.address)?;
        let (older, younger) = self.listed.split_at(own);
        older
            .iter()
            .rev()
            .chain(younger.iter().rev())
            .map(|seat| seat.address.broker)
            .find(|it| *it != self.address.broker)
    }

    fn probe(&mut self, context: &Context, now: Instant) -> Option<Instant> {
        if self.listed.len() > 1 && self.next_probe.0 <= now {
            self.next_probe = (now + self.next_probe.1, PROBES.1);
            self.neighbour().inspect(|&owner| self.prober.probe(&context.broker, &self.room, owner));
        }
        (self.listed.len() > 1).then_some(self.next_probe.0)
    }

    /// Returns the queue to the dealer, or else reports it. The seat has left, or its broker can wait no longer.
    pub fn give_up(&mut self, context: &mut Context) {
        self.return_queue(context, self.head);
        context.report_unwanted(&self.queue.take_all());
    }
}
