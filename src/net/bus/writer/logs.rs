//! In which logs a message is written, and the spans by which feeds follow them.
//!
//! A message is usually written once, in its route's log, and each feed that was following another log gets a new span.
//! A span costs its writer and its reader far more than a small record does. So while routes take turns, a small message
//! is instead *copied* to the logs that its feeds follow already.
//!
//! Invariant: a log gets a message only if all of its feeds want it, and each of them gets it from one log.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Peer, Writer};
use crate::log::{Holdup, Patience};
use crate::message::Envelope;
use crate::message::record::{self, Mark};
use crate::net::bus::feed::Chunk;
use crate::net::bus::protocol::{CHUNK_HEADER, MAX_SHARED_CHUNK, PAGE};
use crate::net::bus::state::State;

/// Chunks grow to this size, and further if their records are large or memory is ample.
const CHUNK: usize = 64 << 10;
/// The largest record that is copied.
const MOST_COPIED: usize = 2 << 10;
/// A log that gets this many messages in a row is worth the spans that bring its feeds together.
const LONG_RUN: u64 = 16;
/// After this many messages have been copied, the feeds are brought together to see whether the runs have grown.
const COPIES_IN_A_ROW: u32 = 256;

impl Writer {
    /// Like [`publish`](Self::publish), for a message that must pass the gates, or needs new chunks, spans or copies.
    #[inline(never)]
    pub(super) fn publish_with_care(
        &mut self,
        state: &State,
        (route, hint): (u32, u64),
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> io::Result<Option<Holdup>> {
        let (own, size) = (self.routes.routes[route as usize].log, record::size(envelope));
        let is_copied = self.choose_logs(own, size);
        let fits = |writer: &Self, log: u32| {
            writer.routes.logs[log as usize].chunk.as_ref().is_some_and(|chunk| chunk.has_room(envelope))
        };
        let all_fit = self.places.iter().all(|&(log, _)| fits(self, log));
        if (!all_fit || !self.routes.routes[route as usize].credit.is_left())
            && let Some(holdup) = self.admit(route, state, patience)
        {
            return Ok(Some(holdup));
        }
        for index in 0..self.places.len() {
            let log = self.places[index].0;
            if !all_fit && !fits(self, log) {
                self.open_chunk(state, log, size)?;
            }
            self.places[index].1 = self.routes.logs[log as usize].chunk.as_ref().expect("a chunk is open").end();
        }
        if self.routes.logs[own as usize].followed_for.is_none() {
            self.reserve_spans(own)?;
        }

        let (route_state, logs) = (&mut self.routes.routes[route as usize], &mut self.routes.logs);
        route_state.credit.spend(envelope);
        let mut has_new_span = false;
        for (index, (&(log, start), &audience)) in self.places.iter().zip(&route_state.audiences).enumerate() {
            let chunk = logs[log as usize].chunk.as_ref().expect("a chunk is open");
            if chunk.end() == start {
                chunk.push(envelope, hint);
            }
            let id = logs[own as usize].feeds[index];
            let feed = &mut Peer::of(&mut self.peers, id).feeds[id.class()];
            if feed.open_log == Some(log) {
                feed.audience.take_if(|old| *old != audience);
            } else {
                has_new_span = true;
                let left = feed.add_span(chunk, start, audience, Some(log));
                left.inspect(|&left| logs[left as usize].followed_for = None);
            }
        }
        logs[own as usize].followed_for = (!is_copied).then_some(route);
        self.tell_readers(state, route, has_new_span);
        Ok(None)
    }

    /// Fills `places` with a log for each feed of the log `own`. Returns whether any is another log.
    fn choose_logs(&mut self, own: u32, size: usize) -> bool {
        let (logs, places) = (&mut self.routes.logs, &mut self.places);
        let feeds = &logs[own as usize].feeds;
        // It stands for a feed that must leave its log, since that has feeds which do not want this message.
        const STRAY: u32 = u32::MAX;
        let (mut within, mut strays, mut at_home) = (own, 0, 0);
        places.clear();
        for &id in feeds {
            let is_within = |&log: &u32| {
                log == within || logs[log as usize].feeds.iter().all(|other| feeds.binary_search(other).is_ok())
            };
            let home = Peer::of(&mut self.peers, id).feeds[id.class()].home.filter(|log| *log == own || is_within(log));
            within = home.unwrap_or(within);
            strays += usize::from(home.is_none());
            at_home += usize::from(home == Some(own));
            places.push((home.unwrap_or(STRAY), Mark::default()));
        }
        if at_home == places.len() {
            return false;
        }
        let log = &mut logs[own as usize];
        log.copies_left = match log.copies_left {
            _ if size > MOST_COPIED || strays == places.len() => 0,
            0 if log.messages() - log.run_from < LONG_RUN => COPIES_IN_A_ROW,
            left => left.saturating_sub(1),
        };
        if log.copies_left == 0 {
            log.run_from = log.messages();
            places.fill((own, Mark::default()));
            return false;
        }
        for (index, (log, _)) in places.iter_mut().enumerate().filter(|(_, (log, _))| *log == STRAY) {
            let id = self.routes.logs[own as usize].feeds[index];
            *log = self.routes.log_of(vec![id]);
        }
        true
    }

    fn open_chunk(&mut self, state: &State, place: u32, record_len: usize) -> io::Result<()> {
        let log = &self.routes.logs[place as usize];
        let is_small = record_len <= CHUNK / 32;
        // Each new chunk costs some work for each feed. But every log has one, and so has every frozen member.
        let is_ample = self.max_buffered_bytes >= 16 * MAX_SHARED_CHUNK && self.memory.used() < self.budget / 4;
        let largest = if is_small && !is_ample { CHUNK } else { MAX_SHARED_CHUNK };
        let len = log.next_chunk_len.min(largest).max((CHUNK_HEADER + record_len).next_power_of_two());
        let chunk = Chunk::new(&self.memory, len)?;
        if is_small {
            chunk.clear();
        }
        self.close_log(place);
        let log = &mut self.routes.logs[place as usize];
        (log.chunk, log.next_chunk_len) = (Some(Rc::new(chunk)), 2 * len);
        state.ask_for_care();
        Ok(())
    }

    pub(super) fn close_log(&mut self, place: u32) {
        let log = &mut self.routes.logs[place as usize];
        for &id in &log.feeds {
            let feed = &mut Peer::of(&mut self.peers, id).feeds[id.class()];
            if feed.open_log == Some(place) {
                feed.close_span();
            }
        }
        log.earlier_messages = log.messages();
        (log.chunk, log.followed_for, log.next_chunk_len, log.last_seen) = (None, None, PAGE, 0);
    }

    pub(super) fn reserve_spans(&mut self, log: u32) -> io::Result<()> {
        let mut feeds = self.routes.logs[log as usize].feeds.iter();
        feeds.try_for_each(|&id| Peer::of(&mut self.peers, id).feeds[id.class()].reserve(&self.memory))
    }

    /// Gives each feed of the route the only record of `chunk`.
    pub(super) fn list_alone(&mut self, state: &State, place: u32, chunk: &Rc<Chunk>, start: Mark) {
        let (route, logs) = (&self.routes.routes[place as usize], &mut self.routes.logs);
        for (index, &audience) in route.audiences.iter().enumerate() {
            let id = logs[route.log as usize].feeds[index];
            let left = Peer::of(&mut self.peers, id).feeds[id.class()].add_span(chunk, start, audience, None);
            left.inspect(|&left| logs[left as usize].followed_for = None);
        }
        self.tell_readers(state, place, true);
    }

    fn tell_readers(&mut self, state: &State, route: u32, has_new_span: bool) {
        if !state.has_published.load(Relaxed) {
            state.has_published.store(true, Relaxed);
        }
        self.parkings.look(state);
        let log = &self.routes.logs[self.routes.routes[route as usize].log as usize];
        // A feed starts out parked, without its reader having said so.
        if has_new_span || log.parkings != self.parkings.count {
            self.wake_readers(state, route);
        }
    }
}
