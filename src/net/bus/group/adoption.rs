//! Taking over what a publisher that has gone has left for groups.
//!
//! Only the members that were on the bus with the publisher can read its memory. So one of them moves the messages to
//! its own lines, where newcomers can take them too. It moves one message at a time, so it loses at most one if it is
//! killed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::incoming::{Claim, Publisher, Read};
use super::queue::decode_name;
use crate::broker::group::Sender;
use crate::net::bus::protocol::Fault;
use crate::net::bus::state::State;
use crate::net::bus::writer::Writer;
use crate::net::words::Standing;
use crate::sync::Thread;
use crate::{Error, Failure};

/// Members are given this many milliseconds to take the messages where they lie. Each waits up to as much again, so that
/// they seldom begin together.
const GRACE: u64 = 100;
/// This member's own publishes and takes get a turn after so many steps.
const MOST_STEPS: usize = 256;

impl State {
    /// Notes which publishers have gone. Those that had no lines are forgotten at once.
    pub fn review_publishers(&self) {
        let mut incoming = self.groups.incoming.lock();
        incoming.traces.is_current = false;
        incoming.publishers.retain_mut(|publisher| {
            let Some(connection) = publisher.connection().cloned() else { return true };
            if publisher.adopt_at.is_some() || !(connection.has_ended() || connection.has_said(Standing::ENDED)) {
                return true;
            }
            publisher.refresh(self);
            publisher.adopt_at = Some(Instant::now() + Duration::from_millis(GRACE + self.id.0 % GRACE));
            let has_given_up =
                connection.own().standing.has_said(Standing::GAVE_UP) || connection.has_said(Standing::GAVE_UP);
            !publisher.lines.is_empty() && !has_given_up
        });
        if incoming.publishers.iter().any(|publisher| publisher.adopt_at.is_some()) {
            self.groups.has_orphans.store(true, Relaxed);
            drop(incoming);
            self.wake_thread();
        }
    }

    /// For the bus's thread: takes over what is due, and says when to come back.
    pub(super) fn serve_orphans(&self, now: Instant) -> Option<Instant> {
        let due = || {
            let mut incoming = self.groups.incoming.lock();
            if incoming.traces.look_at.take_if(|at| *at <= now).is_some() {
                // The readers then review the publishers, and have the idle members look at the traces.
                self.note_members();
            }
            let adoptions = incoming.publishers.iter().filter_map(|publisher| publisher.adopt_at);
            let due = adoptions.chain(incoming.traces.look_at).min();
            self.groups.has_orphans.store(due.is_some(), Relaxed);
            due
        };
        let at = self.groups.has_orphans.load(Relaxed).then(due).flatten()?;
        if at <= now {
            self.adopt(Some(now));
        }
        Some(at)
    }

    /// Takes over everything that departed publishers have left, before this broker leaves a group or the bus.
    pub fn adopt_all(&self) {
        /// This limit stops a faulty member, which says that it has gone and goes on writing, from keeping us for ever.
        const MOST_TURNS: usize = 100_000;
        if self.groups.has_had_members.load(Relaxed) {
            self.review_publishers();
            let _ = (0..MOST_TURNS).find(|_| !self.adopt(None));
        }
    }

    /// Takes over some messages of a departed publisher that is due by `now`, or with `None` of any departed publisher.
    /// Returns whether there was such a publisher.
    fn adopt(&self, now: Option<Instant>) -> bool {
        let thread = Thread::current();
        let mut writer = self.lock_writer(&thread);
        let mut writer = writer.as_mut().filter(|_| self.groups.has_had_members.load(Relaxed));
        writer.iter_mut().for_each(|writer| writer.take_in_news(self));
        let mut incoming = self.groups.incoming.lock();
        let is_due = |publisher: &Publisher| publisher.adopt_at.is_some_and(|at| now.is_none_or(|now| at <= now));
        let Some(place) = incoming.publishers.iter().position(is_due) else { return false };
        let (publisher, mut lost) = (&mut incoming.publishers[place], 0);
        let is_over = writer.map_or(Ok(true), |writer| writer.take_over(self, publisher, &mut lost));
        let label = publisher.connection().map(|connection| connection.file.label.clone()).unwrap_or_default();
        if matches!(is_over, Ok(true)) {
            publisher.remove_spent_traces(self);
        }
        let gone = (!matches!(is_over, Ok(false))).then(|| incoming.publishers.swap_remove(place));
        drop((incoming, gone));
        let what = || format!("what the member {label} of {} had left for a group", self.url());
        if let Err(fault) = is_over {
            self.report(Failure::new(Error::Dropped, format!("{} is lost: {fault}", what())));
        } else if lost > 0 {
            let text = format!("{} has no member, or no memory; messages dropped: {lost}", what());
            self.report(Failure::new(Error::Dropped, text));
        }
        true
    }
}

impl Writer {
    /// Moves some messages of the groups that have a member anywhere. Returns whether those were all.
    fn take_over(&mut self, state: &State, publisher: &mut Publisher, lost: &mut u64) -> Result<bool, Fault> {
        let mut steps = 0;
        while let Some(&(group, slot)) = publisher.lines.last() {
            let name = decode_name(publisher.words(state, slot).name());
            let is_wanted = self.groups.as_ref().is_some_and(|it| it.sorter.takers().any(|taker| taker.group == group));
            // The origin matters only for `echo`, so the messages of all departed publishers can share one line.
            let is_known =
                name.origin == state.id.0 || self.peers.iter().flatten().any(|it| it.connection.id.0 == name.origin);
            let sender = Sender { origin: if is_known { name.origin } else { 0 }, group: Some(group) };
            if !is_wanted || name.group != group {
                publisher.lines.pop();
                continue;
            }
            loop {
                if steps == MOST_STEPS {
                    return Ok(false);
                }
                let mut is_first = true;
                steps += 1;
                match publisher.claim(state, (slot, name), |_, _| std::mem::take(&mut is_first))? {
                    Claim::Taken(Read { records, stamp, .. }) => {
                        let before = publisher.words(state, slot).take_lost();
                        let first = records.as_ref().ok().and_then(|records| records.front());
                        *lost += u64::from(
                            !first.is_some_and(|it| self.pass_on(state, sender, &it.envelope, (stamp, before))),
                        );
                    }
                    Claim::Beaten => {}
                    Claim::Nothing => break,
                }
            }
            publisher.lines.pop();
        }
        Ok(true)
    }
}
