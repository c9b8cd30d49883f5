//! What a seat does while it is the dealer: it queues the messages that it taps, and deals them to ready members.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::claim::Claim;
use super::{Look, PATIENCE, Role, Tallies};
use crate::Error;
use crate::broker::transport::Answer;
use crate::group::dealer::Tracker;
use crate::group::dealer::agent::Context;
use crate::group::dealer::queue::most_generous;
use crate::group::dealer::seat::Seat;
use crate::group::dealer::table::Table;
use crate::group::dealer::tap::{Tap, Tapped};
use crate::group::dealer::wire::{Address, Item, Marker, Note};

/// The agent turns to its other work after this many messages.
const TURN: usize = 256;

/// One seat's time as the dealer.
#[derive(Default)]
pub(in crate::group::dealer) struct Term {
    pub(super) table: Table,
    /// The seniority of the seat's entry when it claimed. An entry that expires and comes back has a new seniority.
    seniority: (u64, u64),
    /// The version of each seat that the table has.
    pub(super) seated: HashMap<Address, u64>,
    /// Whether the seats have yet to be told of a gap before this term.
    owes_gap: bool,
    /// Whether the tap and the queue may have what no member takes.
    is_untidy: bool,
    has_said_end: bool,
    /// The messages that the dealer has taken since it began to leave, counted by their hashes.
    tallies: Tallies,
}

fn tell_of_loss(tracker: Option<&dyn Tracker>, item: &Item) {
    tracker.zip(item.job()).inspect(|(tracker, job)| tracker.lost(Some(job.data())));
}

impl Seat {
    /// Makes this seat the dealer. `tapped` is what the claim has left for this seat, or `None` if that is not known.
    pub(super) fn begin_term(&mut self, context: &mut Context, tapped: Option<Vec<Item>>) -> Option<Instant> {
        let Role::Claims(Claim { seniority, .. }) = self.role else { return None };
        self.role = Role::Deals(Box::new(Term { seniority, owes_gap: tapped.is_none(), ..Term::default() }));
        self.reseat(context);
        match tapped {
            Some(jobs) => jobs.into_iter().for_each(|job| self.enqueue(context, job)),
            None => drop(self.tracker().inspect(|tracker| tracker.lost(None))),
        }
        None
    }

    /// Brings the table and the tap up to date with the roster, and answers the seats that have changed.
    fn reseat(&mut self, context: &mut Context) {
        let tracker = self.tracker();
        let Role::Deals(term) = &mut self.role else { return };
        let others = self.listed.iter().filter(|seat| seat.address != self.address);
        let all = others.map(|seat| (seat.address, &seat.standing)).chain([(self.address, &self.standing)]);
        for (gone, _) in term.seated.extract_if(|address, _| all.clone().all(|(other, _)| other != *address)) {
            term.table.unseat(gone).iter().for_each(|item| tell_of_loss(tracker.as_deref(), item));
        }
        let mut changed = Vec::new();
        for (address, standing) in all {
            if term.seated.insert(address, standing.version) != Some(standing.version) {
                term.table.seat(address, &standing.members);
                changed.push((address, standing.version));
            }
        }
        self.queue.options = most_generous(term.table.options()).unwrap_or_default();
        let has_gap = std::mem::take(&mut term.owes_gap);
        term.is_untidy = true;
        self.follow_topics(false);

        let (agency, seat) = (context.agency.clone(), self.address.seat);
        let Some(tap) = self.tap.as_ref().filter(|_| !changed.is_empty()) else { return };
        let answer = move |answer: Answer| {
            // After any other failure the tap has a gap, and the next term answers.
            let refusal = match answer {
                Ok(_) => String::new(),
                Err(failure) if failure.error() == Error::Refused => failure.text().into(),
                Err(_) => return,
            };
            agency.with_seat(seat, move |seat, context| {
                for (to, version) in changed {
                    seat.send(context, to, Note::InForce { version, has_gap, refusal: refusal.clone() });
                }
            });
        };
        tap.mailbox.flush_then(Duration::MAX, Box::new(answer));
    }

    pub(super) fn deal(&mut self, context: &mut Context, now: Instant, is_changed: bool) -> Option<Instant> {
        if is_changed {
            self.reseat(context);
        }
        self.tidy(context);
        let seniority = self.own_seniority();
        let Role::Deals(term) = &mut self.role else { return None };
        let is_last = self.standing.is_leaving && self.head.is_none() && !term.has_said_end;
        match self.look {
            Look::None if is_last => self.begin_look(context),
            Look::Answered if seniority != Some(term.seniority) => {
                self.step_down();
                return None;
            }
            Look::Answered => {
                term.has_said_end |= is_last;
                self.look = Look::None;
                is_last.then(|| self.mark(context, Marker::End, 0));
            }
            _ => {}
        }
        self.deal_queue(context);
        for _ in 0..TURN {
            let tapped = self.tap.as_mut().filter(|_| self.look == Look::None).and_then(Tap::next);
            let Role::Deals(term) = &mut self.role else { return None };
            match tapped {
                None => {
                    self.deal_queue(context);
                    return None;
                }
                Some(Tapped::Job(job)) => self.enqueue(context, job),
                // If this seat's entry has expired, the seat that says hello may take itself for the dealer.
                Some(Tapped::Marker(Marker::Hello, ..)) => self.begin_look(context),
                Some(Tapped::Marker(Marker::Claim, to, claim)) => {
                    let tallies = std::mem::take(&mut term.tallies);
                    self.role = Role::Yields { to, claim, tallies, until: now + PATIENCE };
                    return None;
                }
                Some(Tapped::Marker(marker, from, _)) if marker != Marker::End || from != self.address => {}
                Some(Tapped::Marker(..) | Tapped::Gap) => {
                    self.step_down();
                    return None;
                }
            }
        }
        self.deal_queue(context);
        Some(now)
    }

    /// Drops the topics and the messages that no member takes. This is put off while a subscription is on its way,
    /// since that may take them.
    fn tidy(&mut self, context: &Context) {
        if matches!(&self.role, Role::Deals(term) if term.is_untidy) && !self.has_changed {
            let is_done = context.agency.unless_behind(|| self.follow_topics(true));
            if let (Role::Deals(term), true) = (&mut self.role, is_done) {
                term.is_untidy = false;
                context.report_unwanted(&self.queue.take_unless(|item| term.table.wants(item)));
            }
        }
    }

    fn enqueue(&mut self, context: &mut Context, mut job: Item) {
        if let Item::Job(message, origin @ 0) = &mut job {
            *origin = self.origin_of(message);
        }
        if !self.queue.has_room_for(&job) {
            self.deal_queue(context);
        }
        let Role::Deals(term) = &mut self.role else { return };
        if self.standing.is_leaving {
            term.tallies.entry(job.hash()).or_default()[0] += 1;
        }
        if !term.table.wants(&job) {
            // A subscription that takes it may be on its way.
            if !self.has_changed && context.agency.unless_behind(|| ()) {
                return;
            }
            term.is_untidy = true;
        }
        let tracker = self.tracker();
        if !self.queue.push(job, |dropped| tell_of_loss(tracker.as_deref(), dropped)) {
            self.cut_off(context);
        }
    }

    /// Deals all that waits, whoever is ready, and then has every member's subscriptions end.
    fn cut_off(&mut self, context: &mut Context) {
        while let Role::Deals(term) = &mut self.role {
            term.table.make_all_ready();
            if !self.deal_queue(context) {
                break;
            }
        }
        let Role::Deals(term) = &mut self.role else { return };
        for &seat in term.seated.keys() {
            term.table.seat(seat, &[]);
            context.send(self.group, self.address, seat, Note::CutOff);
        }
        self.queue.options = Default::default();
    }

    /// Deals to the ready members, and returns whether it dealt anything. A dealer that is leaving keeps its queue for
    /// the next dealer, to which the members now send their wants.
    fn deal_queue(&mut self, context: &mut Context) -> bool {
        let Role::Deals(term) = &mut self.role else { return false };
        if self.standing.is_leaving || self.queue.is_empty() {
            return false;
        }
        let batches = term.table.deal(&mut self.queue);
        let has_dealt = !batches.is_empty();
        batches.into_iter().for_each(|((seat, member), items)| self.send(context, seat, Note::Deal { member, items }));
        has_dealt
    }
}
