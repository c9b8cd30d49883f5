//! Dealing, and how it passes from one seat to the next.
//!
//! Invariant: a message belongs to the seat whose [claim](Marker::Claim) was the last before the message. A seat taps
//! before it claims, and the claim reaches both that seat and the old dealer among the group's messages. So both divide
//! the messages at the same place, however late either reads and whatever it believes of the roster. A seat that may
//! have missed a claim stops dealing.
//!
//! A cluster's nodes can put a message on different sides of a claim. So the old dealer also tells the new dealer what
//! it saw around the claim, and the new dealer drops or adds the difference. If that handover does not come, the new
//! dealer drops all the messages around the claim, and marks a gap.

mod claim;
mod term;

use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};

use self::claim::Claim;
use self::term::Term;
use super::agent::Context;
use super::seat::Seat;
use super::table::Who;
use super::tap::{Tap, Tapped};
use super::wire::{self, Address, Item, Marker, Note, Tally, Topic};
use crate::Error;

/// How long one side of a handover waits for a step of the other's, or for a marker of its own.
const PATIENCE: Duration = Duration::from_secs(3);
/// A look at the roster that has failed is made again after this long.
const RETRY: Duration = Duration::from_millis(500);

pub(super) enum Role {
    Follows,
    Claims(Claim),
    Deals(Box<Term>),
    /// The seat was the dealer, and has seen the claim of the seat `to`. It counts the messages that follow until the
    /// claim settles.
    Yields {
        to: Address,
        claim: u64,
        tallies: Tallies,
        until: Instant,
    },
}

/// The state of a *look*, which asks the server who is in the roster now. A seat acts on its seniority only after a
/// look.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Look {
    None,
    Asked,
    Failed(Instant),
    Answered,
}

type Tallies = HashMap<u64, [u64; 2]>;

impl Role {
    pub fn note_ready(&mut self, who: Who, serial: u64) {
        if let Self::Deals(term) = self {
            term.table.note_ready(who, serial);
        }
    }

    /// Whether some member may take the item. Only the dealer can know that none does.
    pub fn would_deal(&self, item: &Item) -> bool {
        if let Self::Deals(term) = self { term.table.wants(item) } else { true }
    }

    pub fn note_handover(&mut self, number: u64, tallies: Vec<Tally>) {
        if let Self::Claims(claim) = self
            && claim.number == number
        {
            claim.handover = Some(tallies);
        }
    }

    /// Makes a dealer answer each seat again, so that the seats repeat their wants.
    pub fn forget_answers(&mut self) {
        if let Self::Deals(term) = self {
            term.seated.values_mut().for_each(|version| *version = 0);
        }
    }
}

impl Seat {
    /// Does what the seat's role asks for now. `is_changed` says that some seat's members may have changed. It returns when to come back.
    pub fn play_role(&mut self, context: &mut Context, now: Instant, is_changed: bool) -> Option<Instant> {
        let before = std::mem::discriminant(&self.role);
        let next = match self.role {
            Role::Follows => self.follow(context),
            Role::Claims(_) => self.claim(context, now, is_changed),
            Role::Deals(_) => self.deal(context, now, is_changed),
            Role::Yields { .. } => self.hand_over(context, now),
        };
        if let Look::Failed(at) = self.look {
            if at + RETRY > now {
                return next.into_iter().chain([at + RETRY]).min();
            }
            self.begin_look(context);
        }
        if std::mem::discriminant(&self.role) == before { next } else { Some(now) }
    }

    fn begin_look(&mut self, context: &Context) {
        self.look = Look::Asked;
        let (agency, seat) = (context.agency.clone(), self.address.seat);
        self.room.begin_list().then(move |listed| {
            agency.with_seat(seat, |seat, _| {
                seat.look = if listed.is_ok() { Look::Answered } else { Look::Failed(Instant::now()) };
                seat.is_roster_new = true;
                if let Some(failure) =
                    listed.err().filter(|it| !matches!(it.error(), Error::Timeout | Error::Connection))
                {
                    seat.failure = Some(failure);
                    // A seat that cannot read the roster will never deal, so nobody would read its tap.
                    seat.tap.take_if(|_| matches!(seat.role, Role::Follows));
                }
            });
        });
    }

    fn mark(&self, context: &Context, marker: Marker, claim: u64) {
        context.publish(&wire::marker_channel(self.group), &marker.to_bytes(self.address, claim));
    }

    fn own_seniority(&self) -> Option<(u64, u64)> {
        self.listed.iter().find(|seat| seat.address == self.address).map(|seat| seat.seniority)
    }

    /// Subscribes the tap to the topics of every seat's members. With `leaves_the_rest`, it instead unsubscribes the
    /// tap from all other topics.
    fn follow_topics(&mut self, leaves_the_rest: bool) {
        let others = self.listed.iter().filter(|seat| seat.address != self.address).map(|seat| &seat.standing);
        let members = others.chain([&self.standing]).flat_map(|standing| &standing.members);
        let topics: HashSet<&Topic> = members.flat_map(|member| &member.topics).collect();
        self.tap
            .iter_mut()
            .for_each(|tap| if leaves_the_rest { tap.leave_all_but(&topics) } else { tap.add_all(&topics) });
    }

    /// Stops dealing or claiming. The queue goes to the head, or stays for this seat's next term.
    fn step_down(&mut self) {
        (self.role, self.tap, self.had_dealer) = (Role::Follows, None, true);
        if self.look == Look::Answered {
            self.look = Look::None;
        }
        // A seat that is leaving keeps `has_claimed` set until the next dealer answers. Otherwise the change of its
        // entry could overtake its handover.
        self.standing.has_claimed &= self.standing.is_leaving;
        self.renew();
    }

    fn follow(&mut self, context: &mut Context) -> Option<Instant> {
        if self.head.is_some_and(|head| head != self.address) {
            (self.tap, self.had_dealer) = (None, true);
        }
        match (self.look, self.head == Some(self.address)) {
            (Look::None, true) => self.begin_look(context),
            // A seat that cannot be listed would otherwise never hear why.
            (Look::None, false) if self.listed.is_empty() && !self.has_looked => self.begin_look(context),
            (Look::Answered, true) => self.begin_claim(context),
            (Look::Answered, false) => self.look = Look::None,
            _ => {}
        }
        self.has_looked |= self.look != Look::None;
        None
    }

    fn hand_over(&mut self, context: &mut Context, now: Instant) -> Option<Instant> {
        let Role::Yields { to, claim, tallies, until } = &mut self.role else { return None };
        let is_settled = loop {
            match self.tap.as_mut().and_then(Tap::next) {
                Some(Tapped::Job(job)) => tallies.entry(job.hash()).or_default()[1] += 1,
                Some(Tapped::Marker(Marker::Settle, _, number)) if number == *claim => break true,
                Some(Tapped::Gap | Tapped::Marker(Marker::Claim, ..)) => break false,
                Some(Tapped::Marker(..)) => {}
                None if now < *until => return Some(*until),
                None => break false,
            }
        };
        let (to, note) = (*to, Note::Handover { claim: *claim, tallies: tallies.drain().collect() });
        if is_settled {
            self.return_queue(context, Some(to));
            self.send(context, to, note);
        }
        if !self.standing.is_leaving {
            // The new dealer took this seat for dead, and so did not tell it of the gap.
            self.mark_gap(context);
        }
        self.step_down();
        None
    }
}
