//! The servers of one channel, as a requester's broker knows them.

use std::sync::{Arc, OnceLock, Weak};

use super::desk::Desk;
use super::wire::{self, Standing};
use crate::presence::{self, Presence, PresenceEntry};
use crate::sync::Lock;
use crate::{Error, Failure};

/// A server that this broker may ask.
#[derive(Clone, Copy)]
pub(super) struct Server {
    pub number: u64,
    /// Its broker.
    pub owner: u64,
    pub standing: Standing,
}

/// What has happened to a channel's servers between one version of the roster and the next.
#[derive(Default)]
pub(super) struct Change {
    /// The address of the roster that has changed.
    pub roster: usize,
    /// The roster's new version. A loss concerns only the requests that were sent under an older one.
    pub version: u64,
    /// Those that have stopped, whether or not they have left.
    pub stopped: Vec<u64>,
    pub left: Vec<u64>,
    /// Whether any server is now open, and whether any has stopped and is yet to leave.
    pub has_open: bool,
    pub has_stopping: bool,
    /// Whether requests that waited for the group may have been lost.
    pub has_loss: bool,
}

impl Change {
    /// Says only that requests which no server has spoken of are lost. The servers' standings are told by other changes.
    pub fn loss(roster: &Roster, version: u64) -> Self {
        Self {
            roster: roster.address(),
            version,
            has_loss: true,
            has_open: true,
            has_stopping: true,
            ..Self::default()
        }
    }

    /// Whether a server has left without having stopped.
    pub fn has_death(&self) -> bool {
        self.left.iter().any(|server| !self.stopped.contains(server))
    }
}

/// The number of a *look*, which brings the roster up to date with all that had happened when it began.
pub(super) type Ticket = u64;

#[derive(Default)]
pub(super) struct View {
    pub version: u64,
    pub servers: Vec<Server>,
    /// The first look that shows what this broker's own servers have done.
    needed: Ticket,
    /// The last look that was asked for, the last that has begun, and the last that has ended.
    wanted: Ticket,
    begun: Ticket,
    done: Ticket,
    is_looking: bool,
    #[cfg(feature = "redis")]
    probed_at: Option<std::time::Instant>,
    /// Why the last look failed, if it did.
    failure: Option<Failure>,
}

impl View {
    /// Those that take requests.
    pub fn open(&self) -> impl Iterator<Item = &Server> + Clone {
        self.servers.iter().filter(|server| !server.standing.is_stopped)
    }

    /// Whether a request can go by this view with no further look.
    pub fn is_usable(&self) -> bool {
        self.done >= self.needed && self.open().next().is_some()
    }

    /// How that look has ended, or `None` until it has.
    pub fn outcome_of(&self, ticket: Ticket) -> Option<Result<(), Failure>> {
        (self.done >= ticket).then(|| self.failure.clone().filter(|_| ticket > 0).map_or(Ok(()), Err))
    }
}

pub(super) struct Roster {
    pub served: Box<[u8]>,
    pub to_one: Vec<u8>,
    pub to_all: Vec<u8>,
    pub view: Lock<View>,
    desk: Weak<Desk>,
    room: Presence,
    #[cfg(feature = "redis")]
    prober: crate::group::dealer::Prober,
    entries: OnceLock<presence::Roster>,
}

impl Roster {
    pub fn open(desk: &Arc<Desk>, served: &[u8]) -> Result<Arc<Self>, Failure> {
        let roster = Arc::new(Self {
            served: served.into(),
            to_one: wire::channel_of(wire::TO_ONE, served)?,
            to_all: wire::channel_of(wire::TO_ALL, served)?,
            view: Lock::default(),
            desk: Arc::downgrade(desk),
            room: Presence::private(&desk.broker()?, &wire::room_of(served)),
            #[cfg(feature = "redis")]
            prober: Default::default(),
            entries: OnceLock::new(),
        });
        let weak = Arc::downgrade(&roster);
        let entries = roster.room.roster(move |_| _ = weak.upgrade().inspect(|roster| roster.update()))?;
        // Presence keeps the entries that have left only after a first call.
        entries.take_leavers();
        drop(roster.entries.set(entries));
        Ok(roster)
    }

    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// A server of this very broker has come or stopped, which the next request must see.
    pub fn mark_stale(&self) {
        let mut view = self.view.lock();
        view.needed = view.begun + 1;
    }

    /// Asks for a look that begins after this call, and returns its ticket. The look is over when this returns, unless
    /// it must ask Redis or another thread is looking. Calls that come during a look share the next look.
    pub fn look(self: &Arc<Self>) -> Ticket {
        let ticket = {
            let mut view = self.view.lock();
            view.wanted = view.begun + 1;
            view.wanted
        };
        self.begin_look();
        ticket
    }

    pub fn look_and_wait(&self) -> Result<(), Failure> {
        self.room.begin_list().wait().map(|_| self.update())
    }

    /// Has the servers whose connections to Redis are gone leave at once, unless that has just been done.
    #[cfg(feature = "redis")]
    pub fn probe(&self, broker: &crate::broker::BrokerState, own: u64, now: std::time::Instant) {
        const PAUSE: std::time::Duration = std::time::Duration::from_millis(90);
        let mut view = self.view.lock();
        if view.probed_at.is_none_or(|last| last + PAUSE <= now) {
            view.probed_at = Some(now);
            let owners: hashbrown::HashSet<_> =
                view.servers.iter().map(|it| it.owner).filter(|it| *it != own).collect();
            drop(view);
            owners.into_iter().for_each(|owner| self.prober.probe(broker, &self.room, owner));
        }
    }

    fn begin_look(self: &Arc<Self>) {
        {
            let mut view = self.view.lock();
            if view.is_looking || view.wanted <= view.done {
                return;
            }
            (view.begun, view.is_looking) = (view.wanted, true);
        }
        let this = self.clone();
        self.room.begin_list().then(move |listed| {
            this.update();
            let mut view = this.view.lock();
            match listed {
                // Each request has its own timeout, which may outlast an outage, so the look is tried again.
                Err(failure) if failure.error() == Error::Timeout && Arc::strong_count(&this) > 2 => {
                    view.wanted = view.begun + 1;
                }
                listed => (view.done, view.failure) = (view.begun, listed.err()),
            }
            view.is_looking = false;
            drop(view);
            this.desk.upgrade().inspect(|desk| desk.send_what_waits());
            this.begin_look();
        });
    }

    /// Takes over what presence knows, and tells the requesters what has changed.
    fn update(&self) {
        let (Some(desk), Some(entries)) = (self.desk.upgrade(), self.entries.get()) else { return };
        let servers_of = |entries: Vec<PresenceEntry>| -> Vec<Server> {
            let server_of = |entry: &PresenceEntry| {
                let (number, owner) = (u64::from_le_bytes(entry.key().try_into().ok()?), entry.owner());
                let standing =
                    Standing::from_bytes(entry.value()).filter(|standing| standing.echoes || owner != desk.origin)?;
                Some(Server { number, owner, standing })
            };
            entries.iter().filter_map(server_of).collect()
        };
        let mut view = self.view.lock();
        let Some(now) = entries.entries().map(servers_of) else { return };
        let leavers = servers_of(entries.take_leavers());
        let before = std::mem::replace(&mut view.servers, now);
        let find = |servers: &[Server], number| servers.iter().find(|server| server.number == number).copied();
        view.version += 1;
        let mut change = Change { roster: self.address(), version: view.version, ..Change::default() };
        // A leaver comes with its last standing, and may have joined since the last version.
        for server in leavers.iter().chain(before.iter().filter(|old| find(&leavers, old.number).is_none())) {
            let (number, now) = (server.number, find(&view.servers, server.number));
            let is_leaver = now.is_none() || find(&leavers, number).is_some();
            let last = now.unwrap_or(*server).standing;
            change.left.extend(is_leaver.then_some(number));
            change.stopped.extend((last.is_stopped && (is_leaver || !server.standing.is_stopped)).then_some(number));
        }
        let losses_before = |number| find(&before, number).map_or(0, |old| old.standing.losses);
        change.has_loss = view.servers.iter().any(|server| server.standing.losses != losses_before(server.number));
        view.servers.retain(|server| !server.standing.is_stopped || find(&leavers, server.number).is_none());
        change.has_open = view.open().next().is_some();
        change.has_stopping = view.open().count() < view.servers.len();
        drop(view);
        if change.has_loss || !change.left.is_empty() || !change.stopped.is_empty() {
            change.has_open = change.has_open || self.clear_or_find_newcomer(&desk);
            if change.has_open && change.has_death() {
                desk.begin_doubt(&self.served, change.version);
            }
            desk.tell_of(change);
        }
    }

    /// On a bus, requests wait in their requester's memory. This drops those that are about to fail for want of a
    /// server, so that the next server does not run them. Returns whether a new server has subscribed already, and so
    /// may take them.
    fn clear_or_find_newcomer(&self, desk: &Desk) -> bool {
        let (Ok(broker), mut has_newcomer) = (desk.broker(), false) else { return false };
        if let Some(supply) = broker.transport().and_then(|bus| bus.supply()) {
            // A server that subscribes after they were dropped is too late for them.
            if supply.drop_unwanted(crate::log::group_number(&self.to_one)) == 0 {
                broker.group_members(&self.to_one, &mut |member| has_newcomer |= member != desk.origin);
            }
        }
        has_newcomer
    }
}
