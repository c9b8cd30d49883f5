//! The *desk* is what one broker keeps for requests in one process. Its *clerk* is a thread that watches the deadlines
//! of requests that no thread waits for, sends the requests that could not be sent at once, and attends to doubts.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::call::Caller;
use super::doubt::Doubt;
use super::future::Replies;
use super::requester::{Event, Inbox};
use super::responder::Post;
use super::roster::{Change, Roster};
use super::wire::Trailer;
use crate::broker::transport::Request;
use crate::broker::{BrokerState, Extension};
use crate::presence::Presence;
use crate::sync::fork::ForkGeneration;
use crate::sync::{Deadline, Lock, Parker};
use crate::{Error, Failure, Result};

/// Past this many rosters, those that no request uses are let go.
const MOST_ROSTERS: usize = 256;
/// The timeout of the round trip to Redis in [`Desk::after_traffic`].
const ROUND_TRIP: Duration = Duration::from_secs(1);

type Posts = HashMap<Box<[u8]>, Vec<Arc<Post>>>;

/// The broker's layer. A forked child begins with a new desk.
#[derive(Default)]
struct Requests(Lock<Option<Arc<Desk>>>);

pub(super) struct Desk {
    broker: Weak<BrokerState>,
    /// The broker's id.
    pub origin: u64,
    made_in: ForkGeneration,
    is_ended: AtomicBool,
    rosters: Lock<HashMap<Box<[u8]>, Arc<Roster>>>,
    /// The requesters, by their addresses.
    pub inboxes: Lock<HashMap<usize, Weak<Inbox>>>,
    doubts: Lock<Vec<Doubt>>,
    /// The servers of each channel.
    posts: Lock<Posts>,
    /// The callers that no blocking call is using.
    pub callers: Lock<Vec<Caller>>,
    pub replies: Lock<Option<Arc<Replies>>>,
    has_clerk: Lock<bool>,
    clerk: Parker,
    /// It wakes the clerk.
    pub waker: Waker,
}

impl Extension for Requests {
    fn close(&self, timeout: Duration) {
        let Some(desk) = self.0.lock().clone().filter(|desk| desk.made_in.is_current()) else { return };
        let (deadline, posts) = (Deadline::after(Some(timeout)), desk.all_posts());
        posts.iter().for_each(|post| post.stop());
        posts.iter().for_each(|post| post.close(deadline));
        desk.end();
    }

    fn rejoined(&self) {
        let old = self.0.lock().take();
        old.inspect(|desk| desk.abandon());
    }
}

impl Desk {
    pub fn of(broker: &Arc<BrokerState>) -> Result<Arc<Self>> {
        let usable = |layer: &Requests| layer.0.lock().clone().filter(|desk| desk.made_in.is_current());
        if let Some(desk) = broker.existing_layer().and_then(|layer| usable(&layer)) {
            return Ok(desk);
        }
        if broker.is_closed() {
            return Err(Error::Closed);
        }
        // This makes the layer of presence first, so that it closes after ours.
        drop(Presence::private(broker, b"request:").begin_flush(Duration::ZERO));
        let (layer, clerk) = (broker.layer(Requests::default), Parker::default());
        let new = Arc::new(Self {
            broker: Arc::downgrade(broker),
            origin: broker.id(),
            made_in: ForkGeneration::current(),
            is_ended: false.into(),
            rosters: Lock::default(),
            inboxes: Lock::default(),
            doubts: Lock::default(),
            posts: Lock::default(),
            callers: Lock::default(),
            replies: Lock::default(),
            has_clerk: Lock::default(),
            waker: Arc::new(clerk.clone()).into(),
            clerk,
        });
        let mut current = layer.0.lock();
        let parents = current.take_if(|desk| !desk.made_in.is_current());
        let desk = current.get_or_insert(new).clone();
        drop(current);
        parents.inspect(|parents| parents.abandon());
        Ok(desk)
    }

    pub fn check(&self) -> Result<()> {
        match self.is_ended.load(Acquire) {
            _ if !self.made_in.is_current() => Err(Error::Forked),
            true => Err(Error::Closed),
            false => Ok(()),
        }
    }

    pub fn broker(&self) -> Result<Arc<BrokerState>> {
        self.broker.upgrade().ok_or(Error::Closed)
    }

    pub fn roster(self: &Arc<Self>, served: &[u8]) -> Result<Arc<Roster>, Failure> {
        if let Some(roster) = self.existing_roster(served) {
            return Ok(roster);
        }
        let (new, mut rosters) = (Roster::open(self, served)?, self.rosters.lock());
        let is_crowded = rosters.len() >= MOST_ROSTERS && rosters.len() % MOST_ROSTERS == 0;
        let unused: Vec<_> = rosters.extract_if(|_, roster| is_crowded && Arc::strong_count(roster) == 1).collect();
        let roster = rosters.entry(served.into()).or_insert_with(|| new.clone()).clone();
        drop((rosters, unused));
        Ok(roster)
    }

    pub fn existing_roster(&self, served: &[u8]) -> Option<Arc<Roster>> {
        self.rosters.lock().get(served).cloned()
    }

    fn all_inboxes(&self) -> Vec<Arc<Inbox>> {
        self.inboxes.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// The requesters that have requests under way.
    pub fn busy_inboxes(&self) -> Vec<Arc<Inbox>> {
        self.all_inboxes().into_iter().filter(|inbox| inbox.pending() > 0).collect()
    }

    /// Fails the requests that a full queue has dropped, given the ends of their payloads.
    pub fn fail_dropped(&self, ends: &[Box<[u8]>]) {
        let requests = ends.iter().filter_map(|end| Trailer::split(end));
        requests.for_each(|(_, request)| self.all_inboxes().iter().for_each(|inbox| inbox.fail_if_own(request)));
    }

    /// A server has died, and others go on. On Redis the dealer knows what the dead one held, so only a bus has doubts.
    pub fn begin_doubt(self: &Arc<Self>, served: &[u8], version: u64) {
        let is_bus = self.broker().is_ok_and(|broker| broker.transport().is_some_and(|it| it.supply().is_some()));
        if let Some(roster) = self.existing_roster(served).filter(|_| is_bus && !self.busy_inboxes().is_empty()) {
            self.doubts.lock().push(Doubt::new(roster, version));
            // Without a clerk, such a request is left to its timeout.
            let _ = self.call_clerk();
        }
    }

    fn all_posts(&self) -> Vec<Arc<Post>> {
        self.posts.lock().values().flatten().cloned().collect()
    }

    pub fn posts_of(&self, served: &[u8]) -> Vec<Arc<Post>> {
        self.posts.lock().get(served).cloned().unwrap_or_default()
    }

    pub fn add_post(&self, post: &Arc<Post>) {
        self.posts.lock().entry(post.served.clone()).or_default().push(post.clone());
    }

    pub fn remove_post(&self, post: &Arc<Post>) {
        let mut posts = self.posts.lock();
        let Some(own) = posts.get_mut(&post.served) else { return };
        own.retain(|other| !Arc::ptr_eq(other, post));
        if own.is_empty() {
            posts.remove(&post.served);
        }
    }

    /// Tells the requesters of a change among the servers, after every reply that the servers sent before it.
    pub fn tell_of(&self, change: Change) {
        let busy = self.busy_inboxes();
        if !busy.is_empty() {
            let change = Arc::new(change);
            self.after_traffic(move || busy.iter().for_each(|inbox| inbox.post(Event::Change(change.clone()))));
        }
    }

    /// Calls `then` once Redis has what this broker has published, and this broker has what others had published.
    /// Presence travels apart from messages, and could otherwise overtake them.
    pub fn after_traffic(&self, then: impl FnOnce() + Send + 'static) {
        let Ok(broker) = self.broker() else { return };
        match broker.transport().filter(|transport| transport.echoes()) {
            Some(link) => link.ask_then(Request::Idle, ROUND_TRIP, Box::new(|_| then())),
            None => {
                broker.catch_up();
                then();
            }
        }
    }

    /// Has the clerk look at everything again, if there is a clerk. Without one, nothing waits.
    pub fn send_what_waits(&self) {
        self.clerk.wake();
    }

    /// Wakes the clerk, or starts it.
    pub fn call_clerk(self: &Arc<Self>) -> Result<()> {
        self.clerk.wake();
        if std::mem::replace(&mut *self.has_clerk.lock(), true) {
            return Ok(());
        }
        let desk = self.clone();
        crate::sys::spawn("pubsub-requests", move || desk.work()).map(drop).map_err(|_| {
            *self.has_clerk.lock() = false;
            Error::System
        })
    }

    fn work(&self) {
        let mut doubts = Vec::new();
        while self.check().is_ok() {
            let mut next = self.all_inboxes().iter().filter_map(|inbox| inbox.attend()).min();
            doubts.append(&mut self.doubts.lock());
            doubts.retain_mut(|doubt| {
                doubt.attend(self).inspect(|&at| next = next.into_iter().chain([at]).min()).is_some()
            });
            self.clerk.sleep(Deadline::after(next.map(|next| next.saturating_duration_since(Instant::now()))));
        }
    }

    /// Ends every request, and lets go of the clients that would keep the broker in memory.
    fn end(&self) {
        self.is_ended.store(true, Release);
        self.clerk.wake();
        if self.made_in.is_current() {
            self.all_inboxes().iter().for_each(|inbox| inbox.post(Event::Closed));
        }
        let (callers, replies) = (std::mem::take(&mut *self.callers.lock()), self.replies.lock().take());
        let rosters = std::mem::take(&mut *self.rosters.lock());
        replies.iter().for_each(|replies| replies.close());
        let doubts = std::mem::take(&mut *self.doubts.lock());
        drop((callers, rosters, doubts));
    }

    /// Ends the desk after the broker has got a new id, as in a forked child. The desk's servers must not rejoin their
    /// groups, since nobody would answer for them.
    fn abandon(&self) {
        self.all_posts().iter().for_each(|post| post.dismiss());
        self.end();
    }
}
