//! A lossy feed whose mailboxes nobody reads is *dormant*: its reader neither looks at it nor is woken by its messages.
//!
//! The writer drops the spans that those mailboxes would have dropped, and the reader later counts them as it counts any
//! span that was taken back. Either side *rouses* the feed: the reader before anybody could see the difference, and the
//! writer before it would drop anything else.
//!
//! Invariant: a member has one dormant feed at most, and delivers it before anything newer for its lossy clients.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::connection::Connection;
use super::state::State;
use super::writer::Peer;
use crate::broker::BrokerState;
use crate::net::words::FeedWords;
use crate::routes::Class;
use crate::sys;

/// A mailbox counts as unread after this many milliseconds. A feed that was roused is read for as long.
const PERIOD: u64 = 100;
/// A writer that keeps less than this could pass its limit with one chunk, before it had roused the reader.
const LEAST_BUFFER: u64 = 4 << 20;

fn lossy_feed(connection: &Connection) -> &FeedWords {
    &connection.theirs().feeds[Class::Lossy as usize]
}

/// The reader's side.
#[derive(Default)]
pub(super) struct Dormant {
    /// Whose lossy feed is dormant.
    pub writer: Option<Arc<Connection>>,
    next_try: u64,
}

impl Dormant {
    pub fn is(&self, connection: &Arc<Connection>) -> bool {
        self.writer.as_ref().is_some_and(|writer| Arc::ptr_eq(writer, connection))
    }

    /// Call it after reading from a member's lossy feed.
    pub fn try_begin(&mut self, state: &State, broker: &BrokerState, connection: &Arc<Connection>) {
        let now = sys::tick();
        if now < self.next_try {
            return;
        }
        self.next_try = now + PERIOD;
        let buffer = connection.control().map_or(0, |control| control.max_buffered_bytes.load(Relaxed));
        if buffer >= LEAST_BUFFER
            && let Some(bounds) = broker.bounds_of_unread()
            && let Ok(bytes) = u32::try_from(bounds.bytes)
            && u64::from(bytes) <= buffer / 2
        {
            lossy_feed(connection).make_dormant(bounds.messages.try_into().unwrap_or(u32::MAX), bytes);
            state.has_dormant_feed.store(true, Release);
            self.writer = Some(connection.clone());
        }
    }

    /// Whether the writer, or a thread here, has asked for the feed to be read, or the writer has gone.
    #[inline]
    pub fn is_roused(&self, state: &State) -> bool {
        self.writer.as_ref().is_some_and(|writer| {
            !state.has_dormant_feed.load(Acquire) || writer.has_ended() || lossy_feed(writer).dormant_bounds().is_none()
        })
    }

    /// Has the next round of reading rouse the feed.
    pub fn ask_to_end(&self) {
        self.writer.as_ref().inspect(|writer| _ = lossy_feed(writer).rouse());
    }

    /// Returns the member whose lossy feed is now to be read.
    pub fn end(&mut self, state: &State) -> Option<Arc<Connection>> {
        let writer = self.writer.take()?;
        lossy_feed(&writer).rouse();
        self.next_try = sys::tick() + PERIOD;
        // The feed is not parked, so somebody has to go on looking.
        state.wake_thread();
        Some(writer)
    }
}

/// The writer's side.
impl Peer {
    /// Drops what a dormant feed's clients would have dropped, and rouses the feed if it still nears `limit`.
    #[inline]
    pub fn tend_dormant(&mut self, state: &State, limit: usize) {
        let feed = &mut self.feeds[Class::Lossy as usize];
        if feed
            .words
            .dormant_bounds()
            .is_some_and(|bounds| !feed.drop_overflow(bounds) || feed.backlog() > limit / 4 * 3)
        {
            self.rouse(state);
        }
    }

    pub fn rouse(&self, state: &State) {
        if self.feeds[Class::Lossy as usize].words.rouse() {
            self.connection.wake_reader(state);
        }
    }
}
