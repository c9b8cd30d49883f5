//! The writer's work between publishes: freeing memory, counting losses, and leaving the bus.

use std::sync::atomic::Ordering::{Acquire, SeqCst};

use super::{Peer, Writer};
use crate::net::bus::feed::Feed;
use crate::net::bus::protocol::PAGE;
use crate::net::bus::room::SHORT_SILENCE;
use crate::net::bus::state::State;
use crate::{Error, Failure, LinkTotals};

impl Peer {
    /// Takes the count of messages that the member's stalled clients have lost. Returns 0 until a report is due.
    fn take_clients_losses(&mut self) -> u64 {
        let lost = &self.connection.theirs().lost;
        if lost.load(Acquire) == 0 || !self.report_pace.may_report() {
            return 0;
        }
        lost.swap(0, SeqCst).min(u32::MAX.into())
    }
}

impl Writer {
    /// Frees the memory that is no longer needed, and returns the reports that are due. Readers that still use some of
    /// it are asked to wake this member when they have finished.
    pub fn care(&mut self, state: &State) -> Vec<Failure> {
        self.review_members(state);
        let mut reports = self.care_for_groups(state);
        for place in 0..self.routes.logs.len() {
            let log = &mut self.routes.logs[place];
            // The smallest chunks stay, so that a message now and then costs no care.
            if let Some(end) = log.chunk.as_ref().filter(|chunk| chunk.len() > PAGE).map(|chunk| chunk.end().offset) {
                if std::mem::replace(&mut log.last_seen, end) == end {
                    self.close_log(place as u32);
                }
                state.ask_for_care();
            }
        }
        let (limit, mut has_forgotten) = (self.feed_limit(state), false);
        for peer in self.peers.iter_mut().flatten() {
            peer.review_reservation();
            peer.has_been_named &= !state.waiters.lock().is_empty();
            peer.shed(state, limit, false);
            if peer.feeds[0].sent() > peer.feeds[0].passed {
                peer.feeds[0].silence();
            } else {
                has_forgotten |= !std::mem::take(&mut peer.longest_timeout).is_zero();
            }
            for feed in &mut peer.feeds {
                feed.shrink();
                if feed.backlog() > PAGE && feed.words.wait_for(feed.sent()) {
                    state.ask_for_care();
                }
            }
        }
        if has_forgotten {
            // Each route's next publish then gives its timeout again.
            self.withdraw_credit();
        }
        for peer in self.peers.iter_mut().flatten().chain(&mut self.leavers) {
            if peer.feeds.iter().any(Feed::is_leased) {
                peer.connection.own().waits.swap(1, SeqCst);
                peer.feeds.iter_mut().for_each(|feed| _ = feed.take_back(usize::MAX));
            }
        }
        reports.append(&mut self.count_losses(state));
        self.leavers.retain(|peer| !peer.connection.is_gone() && peer.feeds.iter().any(Feed::is_leased));
        reports
    }

    fn count_losses(&mut self, state: &State) -> Vec<Failure> {
        let mut reports = Vec::new();
        for peer in self.peers.iter_mut().flatten().chain(&mut self.leavers) {
            let losses = [
                ("the member", std::mem::take(&mut peer.lost)),
                ("a client of the member", peer.take_clients_losses()),
            ];
            self.totals.reconnects += std::mem::take(&mut peer.recoveries);
            for (who, lost) in losses.into_iter().filter(|&(_, lost)| lost > 0) {
                let (label, url) = (&peer.connection.file.label, state.url());
                let text = format!("{who} {label} of {url} has stalled; messages dropped for it: {lost}");
                self.totals.possibly_lost += lost;
                reports.push(Failure::new(Error::Dropped, text));
            }
        }
        reports
    }

    pub fn totals(&mut self, state: &State) -> LinkTotals {
        let mut totals = self.totals;
        for peer in self.peers.iter_mut().flatten() {
            peer.shed(state, usize::MAX, false);
            totals.reconnects += peer.recoveries;
            totals.possibly_lost += peer.lost;
            totals.buffered_bytes += peer.feeds.iter().map(|feed| feed.backlog() as u64).sum::<u64>();
        }
        totals
    }

    /// Leaves behind only what is still to be read, and nothing for a frozen member that has been left too much already.
    /// Returns the first report that the hooks have not had.
    pub fn leave(mut self, state: &State) -> Option<Failure> {
        let for_groups = self.leave_groups(state);
        self.forget_routes();
        let taken = |peer: &Peer| peer.feeds.each_ref().map(|feed| feed.words.taken());
        let mut overdrawn = Vec::new();
        for peer in self.peers.iter_mut().flatten() {
            peer.shed(state, self.max_buffered_bytes, false);
            if peer.reserve() {
                overdrawn.push((taken(peer), peer));
            }
        }
        if !overdrawn.is_empty() {
            std::thread::sleep(SHORT_SILENCE);
        }
        for (_, peer) in overdrawn.into_iter().filter(|(before, peer)| *before == taken(peer)) {
            peer.lost += peer.feeds.each_mut().map(Feed::take_back_all)[0];
        }
        self.memory.close();
        self.count_losses(state).into_iter().next().or(for_groups)
    }
}
