//! Publishing to the other members.
//!
//! Invariant: a publish first takes in every change that was announced before it began. Whatever can fail comes before
//! its record is written, so a message goes to all who want it or to nobody.

mod care;
mod logs;
mod news;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::feed::{Chunk, Feed};
use super::group::Outgoing;
use super::member_file::Bookmark;
use super::memory::Memory;
use super::parkings::Parkings;
use super::routes::{FeedId, Found, Routes};
use super::shortcut::Lent;
use super::state::State;
use super::view::Shared;
use super::wanted::Wanted;
use crate::log::{Holdup, Patience, ReportPace};
use crate::message::Envelope;
use crate::message::record::Mark;
use crate::sys::shared::most_file_len;
use crate::{LinkTotals, Result};

/// This member's memory has a budget of twice `max_buffered_bytes`, and of this at least.
const LEAST_BUDGET: usize = 128 << 20;

/// Another member, as the writer sees it.
pub(super) struct Peer {
    pub connection: Arc<Connection>,
    /// For its patient clients, and for its lossy ones.
    pub feeds: [Feed; 2],
    bookmark: Bookmark,
    /// Its count of changes when its file was last read, if it has been.
    changes: Option<u64>,
    /// How much has been reserved in its file, and whether more was refused.
    pub reserved: usize,
    pub is_overdrawn: bool,
    /// Messages that its patient clients have lost, and stalls that have ended, since they were last counted.
    pub lost: u64,
    pub recoveries: u64,
    pub has_been_named: bool,
    /// Until when it is listed as holding this member up.
    pub holds_up_until: Option<Instant>,
    /// The longest `block_timeout` among the clients for whom its patient feed may have anything.
    pub longest_timeout: Duration,
    /// Spaces out the reports of what its stalled clients have lost.
    report_pace: ReportPace,
}

impl Peer {
    fn new(connection: Arc<Connection>) -> Self {
        let feeds = [0, 1].map(|class| Feed::new(connection.own_feed(class)));
        let (bookmark, changes, reserved, is_overdrawn, lost, recoveries, has_been_named, report_pace) =
            Default::default();
        Self {
            connection,
            feeds,
            bookmark,
            changes,
            reserved,
            is_overdrawn,
            lost,
            recoveries,
            has_been_named,
            holds_up_until: None,
            longest_timeout: Duration::ZERO,
            report_pace,
        }
    }

    #[inline(always)]
    pub fn of(peers: &mut [Option<Self>], feed: FeedId) -> &mut Self {
        peers[feed.peer()].as_mut().expect("routes are forgotten when a member leaves")
    }
}

pub(super) struct Writer {
    pub routes: Routes,
    /// The word in this member's file on which newcomers knock, and what it held when they were last let in.
    pub knock: (Shared<AtomicU64>, u64),
    pub parkings: Parkings,
    pub lent: Option<Lent>,
    pub groups: Option<Box<Outgoing>>,
    pub peers: Vec<Option<Peer>>,
    /// Members that have left, and still have leases.
    leavers: Vec<Peer>,
    wanted: Wanted,
    /// For each feed of the route at hand, the log in which it gets the message, and where the record starts.
    places: Vec<(u32, Mark)>,
    pub memory: Arc<Memory>,
    pub max_buffered_bytes: usize,
    pub budget: usize,
    totals: LinkTotals,
}

// SAFETY: every reference to each of its chunks is inside it, so they all change threads together.
unsafe impl Send for Writer {}

impl Writer {
    pub fn new(first_hint: u64, knock: Shared<AtomicU64>, memory: Arc<Memory>, max_buffered_bytes: usize) -> Self {
        // Shared memory counts as a file.
        let budget = max_buffered_bytes.saturating_mul(2).max(LEAST_BUDGET).min(most_file_len() / 4);
        let (routes, wanted, max_buffered_bytes) =
            (Routes::new(first_hint), Wanted::new(), max_buffered_bytes.min(budget));
        let (parkings, peers, leavers, totals) = Default::default();
        Self {
            routes,
            knock: (knock, 0),
            parkings,
            lent: None,
            groups: None,
            peers,
            leavers,
            wanted,
            places: Vec::new(),
            memory,
            max_buffered_bytes,
            budget,
            totals,
        }
    }

    /// Whether a message to `channel` would go to a group, as of the last news.
    pub fn is_for_groups(&mut self, state: &State, channel: &[u8]) -> bool {
        self.groups.as_mut().is_some_and(|groups| groups.find(state, channel) > 0)
    }

    /// To which feeds a message to `channel` would go now.
    #[inline(always)]
    pub fn find(&mut self, state: &State, channel: &[u8]) -> Found {
        self.heed_news(state);
        match self.routes.find(channel) {
            Some(found) => found,
            None => self.resolve(channel),
        }
    }

    /// How many channels and patterns of other members match, and groups that have members only there.
    pub fn count(&mut self, state: &State, channel: &[u8]) -> usize {
        let topics = self.find(state, channel).route.map_or(0, |route| self.routes.routes[route as usize].count);
        topics + self.groups.as_mut().map_or(0, |groups| groups.count_elsewhere(state, channel))
    }

    #[cold]
    fn resolve(&mut self, channel: &[u8]) -> Found {
        if self.routes.is_crowded() {
            self.forget_routes();
        }
        self.routes.resolve(channel, &mut self.wanted)
    }

    /// Sends a message that is small enough to share a chunk.
    #[inline(always)]
    pub fn publish(
        &mut self,
        state: &State,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        let found = self.find(state, envelope.channel);
        if state.is_replaced.load(Relaxed) {
            Err(state.why_gone())
        } else if self.groups.is_some() {
            self.publish_with_groups(state, found, envelope, patience)
        } else {
            self.publish_to_feeds(state, found, envelope, patience)
        }
    }

    #[inline(always)]
    pub fn publish_to_feeds(
        &mut self,
        state: &State,
        found: Found,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        let Found { route: Some(place), hint } = found else { return Ok(None) };
        let route = &mut self.routes.routes[place as usize];
        let log = &self.routes.logs[route.log as usize];
        match &log.chunk {
            Some(chunk) if route.credit.is_left() && log.followed_for == Some(place) && chunk.has_room(envelope) => {
                route.credit.spend(envelope);
                chunk.push(envelope, hint);
                self.parkings.look(state);
                if log.parkings != self.parkings.count {
                    self.wake_readers(state, place);
                }
                Ok(None)
            }
            _ => self.publish_with_care(state, (place, hint), envelope, patience).map_err(|cause| state.lack(&cause)),
        }
    }

    /// For a message that needs a chunk of its own: takes its share of the credit, and returns its hint if it is wanted.
    pub fn admit_large(
        &mut self,
        state: &State,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Result<Option<u64>, Holdup>> {
        let Found { route, hint } = self.find(state, envelope.channel);
        let is_for_groups = self.is_for_groups(state, envelope.channel);
        if let Some(groups) = self.groups.as_mut().filter(|_| is_for_groups) {
            groups.release_large(state, false);
            if let Some(holdup) = groups.admit(state, envelope, patience)? {
                return Ok(Err(holdup));
            }
        }
        let Some(place) = route else { return Ok(Ok(is_for_groups.then_some(hint))) };
        if let Some(holdup) = self.admit(place, state, patience) {
            return Ok(Err(holdup));
        }
        self.routes.routes[place as usize].credit.spend(envelope);
        Ok(Ok(Some(hint)))
    }

    /// Sends the only record of `chunk`, which is at `start`. `give_to_others` runs once the feeds have room, and if it
    /// fails nothing is sent.
    pub fn publish_large(
        &mut self,
        state: &State,
        channel: &[u8],
        (chunk, start): (Chunk, Mark),
        give_to_others: impl FnOnce(&mut Self, &Chunk) -> Result<()>,
    ) -> Result<()> {
        state.ask_for_care();
        let route = self.find(state, channel).route;
        if let Some(place) = route {
            self.reserve_spans(self.routes.routes[place as usize].log).map_err(|cause| state.lack(&cause))?;
        }
        give_to_others(self, &chunk)?;
        route.inspect(|&place| self.list_alone(state, place, &Rc::new(chunk), start));
        Ok(())
    }

    #[inline(never)]
    pub fn wake_readers(&mut self, state: &State, route: u32) {
        let log = &mut self.routes.logs[self.routes.routes[route as usize].log as usize];
        log.parkings = self.parkings.count;
        for &id in &log.feeds {
            let peer = Peer::of(&mut self.peers, id);
            if peer.feeds[id.class()].words.unpark() {
                peer.connection.wake_reader(state);
            }
        }
    }

    pub fn forget_routes(&mut self) {
        for feed in self.peers.iter_mut().flatten().flat_map(|peer| &mut peer.feeds) {
            feed.close_span();
            feed.home = None;
        }
        self.routes.forget_all();
    }
}
