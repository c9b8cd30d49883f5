//! Bounding the memory that frozen groups pin, beyond the bounds of each line.
//!
//! A line has an *allowance* of bytes, which is raised step by step as the line grows. A line that is refused a step is
//! full, and its overflow policy applies. There are two reasons to refuse.
//!
//! - All of this member's lines together have used their [`BUDGET`], and this line has its even share of that.
//! - The group's members do not run. Each step is added to a sum in one member's file, which that member clears whenever
//!   it runs. So the sum counts what all publishers have left for it since it froze, even if they have been killed.

use std::sync::atomic::Ordering::Relaxed;

use super::Outgoing;
use super::calling::brokers_of;
use crate::broker::group::{Policy, Queue};
use crate::net::bus::connection::Connection;
use crate::net::bus::member_file::RESERVED;
use crate::net::bus::room::SHORT_SILENCE;
use crate::net::bus::state::State;
use crate::{Error, Failure};

/// Every line is allowed this much without asking.
pub(super) const LEAST_ALLOWANCE: usize = 128 << 10;
/// What one member's lines share. A group whose `max_bytes` is larger has that instead.
const BUDGET: usize = 128 << 20;
/// What all publishers together may leave for a member that does not run. Here too a larger `max_bytes` applies.
pub(in crate::net::bus) const MOST_RESERVED: usize = 256 << 20;

impl Connection {
    fn reserved(&self) -> usize {
        self.file.word(RESERVED).unwrap_or(0) as usize
    }

    /// Adds `bytes` to the sum in the other member's file. Returns false instead if that has reached `most`. Publishers
    /// update the sum with no lock, so it can be a little low.
    pub fn reserve(&self, bytes: usize, most: usize) -> bool {
        let before = self.reserved();
        let after = before.saturating_add(bytes);
        if before < most {
            let _ = self.file.set_word(RESERVED, after as u64);
        }
        // A member that runs then clears the sum long before anything is refused.
        if after > MOST_RESERVED / 4 {
            self.wake_thread();
        }
        before < most
    }
}

impl State {
    /// The bus's thread calls this in each round, to show that this member runs.
    pub(super) fn clear_reserved(&self) {
        self.with_mesh(|mesh| {
            let own = mesh.journal.file();
            if own.header.reserved.load(Relaxed) != 0 {
                let _ = own.file.set_word(RESERVED, 0);
            }
        });
    }
}

impl Outgoing {
    /// Raises the allowance of each line that was found, if it is too small for `bytes` more.
    #[inline(always)]
    pub(super) fn allow(&mut self, state: &State, bytes: usize) {
        let mut index = 0;
        while let Some((place, terms)) = self.sorter.found_line(index) {
            let queue = &self.sorter.lines[place].queue;
            let needed = terms.max_bytes.min(queue.at_most().bytes + bytes);
            // Under `latest` a line has one message.
            if needed > queue.allowance && terms.policy != Policy::Latest {
                self.raise_allowance(state, place, needed, terms.max_bytes);
            }
            index += 1;
        }
    }

    #[inline(never)]
    fn raise_allowance(&mut self, state: &State, place: usize, needed: usize, max_bytes: usize) {
        let (line, mut wanted) = (&self.sorter.lines[place], max_bytes.min(needed + needed / 4));
        let (group, allowance) = (line.name.group, line.queue.allowance);
        if !self.has_own_member(state, group) {
            let others = self.sorter.lines.iter().filter(|other| !std::ptr::eq(*other, line));
            let (sizes, budget) = (others.map(|other| other.queue.at_most().bytes), BUDGET.max(max_bytes));
            let even_share = budget / (1 + sizes.clone().filter(|&size| size > LEAST_ALLOWANCE).count());
            wanted = wanted.min(even_share.max(budget.saturating_sub(sizes.sum())));
        }
        let is_raised = wanted > allowance && self.reserve(state, group, wanted - allowance, max_bytes);
        let line = &mut self.sorter.lines[place];
        line.queue.allowance = if is_raised { wanted } else { allowance };
        line.most_bytes = if line.queue.allowance < needed { line.queue.allowance } else { usize::MAX };
    }

    /// Whether a member that was found is in this broker, and so is not frozen.
    fn has_own_member(&self, state: &State, group: u64) -> bool {
        brokers_of(self.sorter.found(), group).any(|broker| broker == state.id.0)
    }

    /// Reserves bytes with one of the members that were found. It takes the one with the least sum, which is one that
    /// runs if any does.
    fn reserve(&self, state: &State, group: u64, bytes: usize, max_bytes: usize) -> bool {
        let connections = brokers_of(self.sorter.found(), group).filter_map(|broker| self.calling.connection(broker));
        self.has_own_member(state, group)
            || connections
                .min_by_key(|it| it.reserved())
                .is_none_or(|it| it.reserve(bytes, MOST_RESERVED.max(max_bytes)))
    }

    /// Takes back the allowance of the lines that use less than half of it.
    pub(super) fn lower_allowances(&mut self) {
        for line in &mut self.sorter.lines {
            let bytes = line.queue.at_most().bytes;
            if bytes < line.queue.allowance / 2 {
                (line.queue.allowance, line.most_bytes) = (bytes.max(LEAST_ALLOWANCE), usize::MAX);
            }
        }
    }

    /// For a member that leaves. A line can be past its allowance, since it always takes one message. This empties such
    /// a line if its group's members have been left too much already, and do not run.
    pub(super) fn drop_unallowed(&mut self, state: &State) {
        let mut pause = Some(SHORT_SILENCE);
        for place in 0..self.sorter.lines.len() {
            if !self.sorter.find_front(place) {
                continue;
            }
            let line = &self.sorter.lines[place];
            let excess = line.queue.at_most().bytes.saturating_sub(line.queue.allowance);
            let max_bytes = self.sorter.found().map(|taker| taker.terms.max_bytes).max().unwrap_or(0);
            let is_allowed = || excess == 0 || self.reserve(state, line.name.group, excess, max_bytes);
            if is_allowed() || pause.take().map(std::thread::sleep).is_some_and(|()| is_allowed()) {
                continue;
            }
            let (group, count) = (self.sorter.describe(line.name.group), self.sorter.lines[place].drop_all());
            let text = format!("{group} is frozen, and has been left too much already; messages dropped: {count}");
            self.sorter.reports.push(Failure::new(Error::Dropped, text));
        }
    }
}
