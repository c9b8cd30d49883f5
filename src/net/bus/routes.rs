//! Where each channel's messages go, remembered so that a publish needs one lookup.
//!
//! A channel leads to a *route*: the set of other members' topics that it matches. A route leads to a *log*: the chunk in
//! which messages are written for one set of feeds. So all of a log's records are wanted by all of its feeds.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;
use std::rc::Rc;

use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};

use super::feed::Chunk;
use super::protocol::{PAGE, mix};
use super::room::{Credit, Gate};
use super::wanted::{Interest, Wanted};

/// Past either of these, the channels are forgotten and looked up anew.
const MOST_CHANNELS: usize = 14_000;
const MOST_NAME_BYTES: usize = 1 << 20;
/// Past this many routes, the routes and their logs are forgotten too.
const MOST_ROUTES: usize = 16_000;

/// Twice a member's place among the peers, and one more for its lossy clients.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct FeedId(u16);

impl FeedId {
    pub fn new(peer: u16, is_lossy: bool) -> Self {
        Self(2 * peer + u16::from(is_lossy))
    }

    #[inline(always)]
    pub fn peer(self) -> usize {
        usize::from(self.0 / 2)
    }

    #[inline(always)]
    pub fn class(self) -> usize {
        usize::from(self.0 % 2)
    }
}

/// What a publish needs to know of its channel.
#[derive(Clone, Copy)]
pub(super) struct Found {
    /// `None` if no other member wants it.
    pub route: Option<u32>,
    /// A number that no other channel has. It goes in each record, so that readers can remember its receivers.
    pub hint: u64,
}

struct Channel {
    name: Range<u32>,
    found: Found,
}

pub(super) struct Route {
    pub log: u32,
    /// What may be sent before the gates are looked at again, and what that was after the last look.
    pub credit: Credit,
    pub granted: Credit,
    pub gates: Box<[Gate]>,
    /// For each feed of the log, a number that stands for the clients who get these messages there.
    pub audiences: Box<[u64]>,
    /// How many topics it matches.
    pub count: usize,
}

#[derive(Default)]
pub(super) struct Log {
    pub chunk: Option<Rc<Chunk>>,
    /// The route of its last message, provided that every feed has its open span in `chunk`.
    pub followed_for: Option<u32>,
    /// How many times readers had parked when its feeds were last looked at.
    pub parkings: u64,
    pub feeds: Box<[FeedId]>,
    pub next_chunk_len: usize,
    /// Where `chunk` ended at the last care.
    pub last_seen: u32,
    /// How many messages it had before `chunk`, and when its feeds were last brought together in it.
    pub earlier_messages: u64,
    pub run_from: u64,
    /// How many more of its messages are copied to the logs that its feeds follow.
    pub copies_left: u32,
}

impl Log {
    pub fn messages(&self) -> u64 {
        self.earlier_messages + self.chunk.as_ref().map_or(0, |chunk| chunk.end().messages.into())
    }
}

pub(super) struct Routes {
    hasher: RandomState,
    channels: HashTable<Channel>,
    names: Vec<u8>,
    next_hint: u64,
    /// It changes whenever channels are forgotten.
    pub epoch: u64,
    pub routes: Vec<Route>,
    route_places: HashMap<Box<[Interest]>, u32>,
    pub logs: Vec<Log>,
    log_places: HashMap<Box<[FeedId]>, u32>,
}

/// Compares short names in place, where a call to `memcmp` would cost as much as the lookup.
#[inline(always)]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && match a.len() {
            4..8 => (a.first_chunk::<4>() == b.first_chunk()) & (a.last_chunk::<4>() == b.last_chunk()),
            8..=16 => (a.first_chunk::<8>() == b.first_chunk()) & (a.last_chunk::<8>() == b.last_chunk()),
            _ => a == b,
        }
}

#[inline(always)]
fn hash(hasher: &RandomState, name: &[u8]) -> u64 {
    let mut hasher = hasher.build_hasher();
    hasher.write(name);
    hasher.finish()
}

impl Channel {
    #[inline(always)]
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.name.start as usize..self.name.end as usize]
    }
}

impl Routes {
    /// `first_hint` is random, so that the hints of different members do not meet.
    pub fn new(first_hint: u64) -> Self {
        let (hasher, channels, names, routes, route_places, logs, log_places) = Default::default();
        Self {
            hasher,
            channels,
            names,
            next_hint: first_hint,
            epoch: first_hint,
            routes,
            route_places,
            logs,
            log_places,
        }
    }

    #[inline(always)]
    pub fn find(&self, channel: &[u8]) -> Option<Found> {
        let mut alike = self.channels.iter_hash(hash(&self.hasher, channel));
        loop {
            let known = alike.next()?;
            if is_same(known.name(&self.names), channel) {
                return Some(known.found);
            }
        }
    }

    pub fn is_crowded(&self) -> bool {
        self.routes.len() >= MOST_ROUTES
    }

    /// Looks up a channel that [`find`](Self::find) does not know.
    pub fn resolve(&mut self, channel: &[u8], wanted: &mut Wanted) -> Found {
        if self.channels.len() >= MOST_CHANNELS || self.names.len() >= MOST_NAME_BYTES {
            self.forget_channels();
        }
        let mut interests = Vec::new();
        wanted.find(channel, &mut interests);
        interests.sort_unstable();
        let known = self.route_places.get(&*interests).copied();
        let route = (!interests.is_empty()).then(|| known.unwrap_or_else(|| self.add_route(interests, wanted)));
        self.next_hint = self.next_hint.wrapping_add(1);
        let (found, Self { hasher, channels, names, .. }) = (Found { route, hint: self.next_hint }, self);
        let name = names.len() as u32..(names.len() + channel.len()) as u32;
        names.extend(channel);
        channels.insert_unique(hash(hasher, channel), Channel { name, found }, |known| hash(hasher, known.name(names)));
        found
    }

    fn add_route(&mut self, interests: Vec<Interest>, wanted: &Wanted) -> u32 {
        let (mut feeds, mut audiences, mut gates) = (Vec::new(), Vec::new(), Vec::new());
        for of_peer in interests.chunk_by(|a, b| a.peer == b.peer) {
            let (mut patient, mut lossy) = (None, None);
            for &interest in of_peer {
                let policy = wanted.policy(interest);
                let add = |sum: &mut Option<u64>| *sum = Some(sum.unwrap_or(0).wrapping_add(mix(interest.key.into())));
                if let Some(bounds) = policy.patient {
                    gates.push(Gate::new(FeedId::new(interest.peer, false), interest.key, bounds));
                    add(&mut patient);
                }
                if policy.has_lossy {
                    add(&mut lossy);
                }
            }
            for (audience, is_lossy) in [(patient, false), (lossy, true)] {
                feeds.extend(audience.map(|_| FeedId::new(of_peer[0].peer, is_lossy)));
                audiences.extend(audience);
            }
        }
        let log = self.log_of(feeds);
        let (place, count, (credit, granted)) = (self.routes.len() as u32, interests.len(), Default::default());
        self.routes.push(Route { log, credit, granted, gates: gates.into(), audiences: audiences.into(), count });
        self.route_places.insert(interests.into(), place);
        place
    }

    /// The log of these feeds, which are in order.
    pub fn log_of(&mut self, feeds: Vec<FeedId>) -> u32 {
        *self.log_places.entry(feeds.into()).or_insert_with_key(|feeds| {
            self.logs.push(Log { feeds: feeds.clone(), next_chunk_len: PAGE, ..Log::default() });
            self.logs.len() as u32 - 1
        })
    }

    /// Forgets which route each channel leads to. The routes stay, with their counts of what is on its way.
    pub fn forget_channels(&mut self) {
        self.channels.clear();
        self.names.clear();
        self.epoch = self.next_hint;
    }

    /// Forgets the channels, the routes and the logs. No feed may have an open span.
    pub fn forget_all(&mut self) {
        *self = Self::new(self.next_hint);
    }
}
