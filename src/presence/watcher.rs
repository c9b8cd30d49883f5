//! Giving a client a room's events as messages, at its own pace.
//!
//! Invariant: one thread at a time posts to a broker's watchers, and only while their clients have room, so no client
//! overflows. Changes that do not fit yet wait here. Once many wait, all the changes of an entry are *folded* into one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::PresenceChange;
use super::rooms::Name;
use super::store::Change;
use crate::broker::{BrokerState, ClientState, Inbox, Subscription, SubscriptionRef, post};
use crate::log::Receiver;
use crate::message::Envelope;
use crate::sync::{Lock, Parker};

/// Changes that take less memory than this are not folded.
const UNFOLDED_BYTES: usize = 1 << 20;
/// What a waiting change takes beside its entry's bytes.
const OVERHEAD: usize = 64;

pub(super) struct Watcher {
    pub id: u64,
    pub room: Name,
    pub broker: Arc<BrokerState>,
    to: Arc<Subscription>,
    waiting: Lock<Waiting>,
    has_ended: AtomicBool,
}

#[derive(Default)]
struct Waiting {
    changes: VecDeque<Change>,
    bytes: usize,
    bytes_after_folding: usize,
    /// The feeder of the hub that has this watcher. In a forked child it is replaced.
    feeder: Arc<Feeder>,
    /// Whether the feeder has it on its list.
    is_due: bool,
}

/// The watchers that may have something to be given.
#[derive(Default)]
pub(super) struct Feeder {
    /// The watchers that are due, and whether a thread is feeding watchers now.
    due: Lock<(Vec<Arc<Watcher>>, bool)>,
    /// The hub's thread.
    pub parker: Parker,
}

fn weight(change: &Change) -> usize {
    change.entry().as_bytes().len() + OVERHEAD
}

/// The kind of event that a change makes, or `None` if users cannot see the change.
fn kind(change: &Change) -> Option<PresenceChange> {
    match (&change.old, &change.new) {
        (None, Some(_)) => Some(PresenceChange::Join),
        (Some(_), None) => Some(PresenceChange::Leave),
        (Some(old), Some(new)) if (old.key(), old.value()) != (new.key(), new.value()) => Some(PresenceChange::Update),
        _ => None,
    }
}

impl Waiting {
    fn fold(&mut self) {
        let (mut places, mut folded) = (HashMap::<u64, usize>::new(), Vec::<Change>::new());
        for change in self.changes.drain(..) {
            match places.entry(change.entry().id()) {
                Entry::Occupied(place) => folded[*place.get()].new = change.new,
                Entry::Vacant(place) => {
                    place.insert(folded.len());
                    folded.push(change);
                }
            }
        }
        self.changes = folded.into_iter().filter(|change| kind(change).is_some()).collect();
        self.bytes = self.changes.iter().map(weight).sum();
        self.bytes_after_folding = self.bytes;
    }

    fn take(&mut self) -> Option<Change> {
        let Some(change) = self.changes.pop_front() else {
            self.changes.shrink_to(16);
            return None;
        };
        self.bytes -= weight(&change);
        self.bytes_after_folding = self.bytes_after_folding.min(self.bytes);
        Some(change)
    }

    fn put_back(&mut self, change: Change) {
        self.bytes += weight(&change);
        self.changes.push_front(change);
        if self.bytes > UNFOLDED_BYTES + 2 * self.bytes_after_folding {
            self.fold();
        }
    }
}

impl Watcher {
    pub fn new(id: u64, room: Name, broker: Arc<BrokerState>, client: Arc<ClientState>) -> Arc<Self> {
        let to = Arc::new(Subscription::unlisted(client, b""));
        Arc::new(Self { id, room, broker, to, waiting: Lock::default(), has_ended: false.into() })
    }

    pub fn has_plain_callback(&self) -> bool {
        matches!(self.to.client.inbox, Inbox::Callback)
    }

    /// Has `feeder` give it what waits, and all that follows.
    pub fn attach(self: &Arc<Self>, feeder: Arc<Feeder>) {
        let mut waiting = self.waiting.lock();
        (waiting.feeder, waiting.is_due) = (feeder, false);
        if !waiting.changes.is_empty() {
            self.enlist(&mut waiting);
        }
    }

    pub fn add(self: &Arc<Self>, change: Change) {
        if kind(&change).is_some() {
            let mut waiting = self.waiting.lock();
            waiting.bytes += weight(&change);
            waiting.changes.push_back(change);
            self.enlist(&mut waiting);
        }
    }

    pub fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    fn enlist(self: &Arc<Self>, waiting: &mut Waiting) {
        if !std::mem::replace(&mut waiting.is_due, true) {
            waiting.feeder.due.lock().0.push(self.clone());
        }
    }

    /// Posts what the client has room for.
    fn feed(self: &Arc<Self>) {
        let broker = &*self.broker;
        let (waker, mut event) = (Waker::from(self.clone()), Vec::new());
        let count = {
            let mut waiting = self.waiting.lock();
            waiting.is_due = false;
            waiting.changes.len()
        };
        // What comes meanwhile makes it due again.
        for _ in (0..=count).take_while(|_| !self.has_ended()) {
            let Some(change) = self.waiting.lock().take() else { return };
            let (channel, entry) = (&self.room[1..], change.entry());
            if !self.to.cursor().has_room_for(&Envelope::new(channel, entry.as_bytes()), self.to.pattern(), &waker) {
                return self.waiting.lock().put_back(change);
            }
            event.clear();
            entry.encode(kind(&change).expect("no other is kept"), &mut event);
            if post(broker, [SubscriptionRef::of(&self.to)].into_iter(), Envelope::new(channel, &event)).is_err() {
                // There is no memory for it now. The room's next change tries again.
                return self.waiting.lock().put_back(change);
            }
        }
    }
}

impl Wake for Watcher {
    /// The client has made room, or has closed.
    fn wake(self: Arc<Self>) {
        let mut waiting = self.waiting.lock();
        self.enlist(&mut waiting);
        waiting.feeder.parker.wake();
    }
}

impl Feeder {
    /// Feeds those who are due, unless another thread is at it. Returns those whose clients have closed.
    pub fn feed(&self) -> Vec<Arc<Watcher>> {
        let mut watchers = match &mut *self.due.lock() {
            (due, is_feeding) if !due.is_empty() && !*is_feeding => {
                *is_feeding = true;
                std::mem::take(due)
            }
            _ => return Vec::new(),
        };
        watchers.retain(|watcher| {
            let has_closed = watcher.to.client.check_open().is_err();
            if !has_closed {
                watcher.feed();
            }
            has_closed
        });
        let (due, is_feeding) = &mut *self.due.lock();
        *is_feeding = false;
        if !due.is_empty() {
            self.parker.wake();
        }
        watchers
    }
}
