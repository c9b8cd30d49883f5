//! How a seat becomes the dealer: it taps the group's topics, publishes a claim, and waits for the old dealer's handover.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::{Look, PATIENCE, Role};
use crate::broker;
use crate::group::dealer::agent::Context;
use crate::group::dealer::seat::Seat;
use crate::group::dealer::tap::{Tap, Tapped};
use crate::group::dealer::wire::{self, Address, Item, Marker, Tally};

/// Two subscribers are taken to get one message within this time of each other. A cluster's nodes hold back what they
/// pass on for 40 ms at a time, and a proxy may hide such nodes.
const SKEW: Duration = Duration::from_millis(20);
const SKEW_IN_A_CLUSTER: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Subscribing,
    Subscribed,
    ClaimSent,
    ClaimSeen,
    SettleSent,
    SettleSeen,
}

pub(in crate::group::dealer) struct Claim {
    pub(super) number: u64,
    step: Step,
    /// When the step is over, or given up.
    until: Option<Instant>,
    /// The dealer that is to hand over.
    from: Option<Address>,
    /// What came before the claim, and what between that and its settling.
    tapped: [Vec<Item>; 2],
    pub(super) handover: Option<Vec<Tally>>,
    pub(super) seniority: (u64, u64),
}

fn skew(context: &Context) -> Duration {
    if context.broker.transport().is_some_and(|link| link.is_cluster()) { SKEW_IN_A_CLUSTER } else { SKEW }
}

impl Claim {
    fn go_to(&mut self, step: Step, until: Instant) {
        (self.step, self.until) = (step, Some(until));
    }

    /// The messages around the claim that the old dealer has not taken. Outside a cluster they are exactly the messages
    /// after the claim.
    fn reconcile(&mut self, tallies: Vec<Tally>) -> Vec<Item> {
        let [mut before, mut after] = std::mem::take(&mut self.tapped);
        // For each hash: how many the old dealer took, and how many more it saw after the claim than this seat did.
        let mut differences: HashMap<u64, (u64, i64)> =
            tallies.into_iter().map(|(hash, [taken, seen])| (hash, (taken, seen as i64))).collect();
        after.iter().for_each(|item| differences.entry(item.hash()).or_default().1 -= 1);
        after.retain(|item| match differences.get_mut(&item.hash()) {
            Some((taken @ 1.., more @ ..0)) => {
                (*taken, *more) = (*taken - 1, *more + 1);
                false
            }
            _ => true,
        });
        before.retain(|item| match differences.get_mut(&item.hash()) {
            Some((_, more @ 1..)) => {
                *more -= 1;
                true
            }
            _ => false,
        });
        before.append(&mut after);
        before
    }
}

impl Seat {
    pub(super) fn begin_claim(&mut self, context: &mut Context) {
        self.look = Look::None;
        if self.tap.is_none() {
            self.tap =
                context.agency.mailbox(&wire::marker_channel(self.group)).ok().map(|it| Tap::new(it, self.group));
        }
        self.follow_topics(false);
        let (Some(tap), Some(seniority)) = (&self.tap, self.own_seniority()) else { return };
        let from = self.listed.iter().rfind(|seat| seat.standing.has_claimed && seat.address != self.address);
        let (number, from, agency, seat) =
            (broker::unique_word(), from.map(|seat| seat.address), context.agency.clone(), self.address.seat);
        let subscribed = move |seat: &mut Seat, context: &mut Context| {
            if let Role::Claims(claim) = &mut seat.role
                && claim.number == number
            {
                claim.go_to(
                    Step::Subscribed,
                    Instant::now() + if claim.from.is_some() { skew(context) } else { Duration::ZERO },
                );
            }
        };
        tap.mailbox.flush_then(Duration::MAX, Box::new(move |_| agency.with_seat(seat, subscribed)));
        self.had_dealer |= from.is_some();
        (self.standing.has_claimed, self.has_changed) = (true, true);
        let (step, tapped) = (Step::Subscribing, Default::default());
        self.role = Role::Claims(Claim { number, step, until: None, from, tapped, handover: None, seniority });
    }

    pub(super) fn claim(&mut self, context: &mut Context, now: Instant, is_changed: bool) -> Option<Instant> {
        if is_changed {
            self.follow_topics(false);
        }
        let Role::Claims(claim) = &mut self.role else { return None };
        while claim.step < Step::SettleSeen && (claim.step < Step::ClaimSeen || self.had_dealer) {
            let is_past_claim = claim.step >= Step::ClaimSeen;
            match self.tap.as_mut().and_then(Tap::next) {
                None => break,
                Some(Tapped::Job(job)) => claim.tapped[usize::from(is_past_claim)].push(job),
                Some(Tapped::Marker(marker, _, number)) if number == claim.number => match marker {
                    Marker::Claim => claim.go_to(Step::ClaimSeen, now + skew(context)),
                    _ => claim.go_to(Step::SettleSeen, now + PATIENCE),
                },
                Some(Tapped::Gap | Tapped::Marker(Marker::Claim, ..)) if is_past_claim => {
                    self.step_down();
                    return None;
                }
                Some(Tapped::Gap | Tapped::Marker(Marker::Claim, ..)) => {
                    claim.tapped[0].clear();
                    self.had_dealer = true;
                }
                Some(Tapped::Marker(Marker::End, ..)) if !is_past_claim => {
                    claim.tapped[0].clear();
                    (claim.from, self.had_dealer) = (None, false);
                }
                Some(Tapped::Marker(..)) => {}
            }
        }
        let is_due = claim.until.is_some_and(|until| until <= now);
        let may_answer = self.listed.iter().any(|seat| Some(seat.address) == claim.from && seat.standing.has_claimed);
        let (marker, step) = match claim.step {
            Step::ClaimSeen if !self.had_dealer => {
                let all = std::mem::take(&mut claim.tapped[0]);
                return self.begin_term(context, Some(all));
            }
            Step::SettleSeen if claim.handover.is_some() || is_due || !may_answer => {
                let rest = claim.handover.take().map(|tallies| claim.reconcile(tallies));
                return self.begin_term(context, rest);
            }
            Step::Subscribed if is_due => (Marker::Claim, Step::ClaimSent),
            Step::ClaimSeen if is_due => (Marker::Settle, Step::SettleSent),
            _ if is_due => {
                self.step_down();
                return None;
            }
            _ => return claim.until,
        };
        claim.go_to(step, now + PATIENCE);
        let number = claim.number;
        self.mark(context, marker, number);
        Some(now + PATIENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OwnedMessage;
    use crate::group::dealer::role::Tallies;
    use crate::message::Envelope;

    fn jobs(payloads: &str) -> Vec<Item> {
        let job = |byte| Item::Job(OwnedMessage::new(&Envelope::new(b"jobs", &[byte]), None).into(), 0);
        payloads.bytes().map(job).collect()
    }

    /// Each tap's messages are letters, with a bar at the claim.
    fn left_for_the_new_dealer(old: &str, new: &str) -> String {
        let [old, tapped] = [old, new].map(|all| <[&str; 2]>::from(all.split_once('|').unwrap()).map(jobs));
        let mut tallies = Tallies::new();
        (0..2).for_each(|side| old[side].iter().for_each(|job| tallies.entry(job.hash()).or_default()[side] += 1));
        let (step, seniority) = (Step::SettleSeen, (0, 0));
        let mut claim = Claim { number: 0, step, until: None, from: None, tapped, handover: None, seniority };
        let left = claim.reconcile(tallies.into_iter().collect());
        left.iter().filter_map(Item::job).map(|job| char::from(job.data()[0])).collect()
    }

    #[test]
    fn each_message_around_a_claim_has_one_dealer() {
        assert_eq!(left_for_the_new_dealer("abc|def", "bc|def"), "def");
        assert_eq!(left_for_the_new_dealer("aaaa|aa", "a|aa"), "aa");
        assert_eq!(left_for_the_new_dealer("abc|def", "b|cdef"), "def");
        assert_eq!(left_for_the_new_dealer("abc|def", "bcd|ef"), "def");
        assert_eq!(left_for_the_new_dealer("abc|def", "bd|ceg"), "deg");
    }
}
