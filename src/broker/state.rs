//! The state that a broker's handles and clients share.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use super::forked::{self, SetAside};
use super::group::Groups;
use super::hook::{ErrorHook, Hook};
use super::identity::Identity;
use super::publish::LaneState;
use super::reports::Reporter;
use super::transport::{Request, StatusFn, Transport, Transports};
use super::{Backlog, ClientState, Extension, Inbox, Source, Subscription};
use crate::log::{self, Holdup, Log, News, Patience};
use crate::message::{Chunk, Draft, Envelope, LARGE};
use crate::routes::{Kind, Routes, Topic, Writer};
use crate::sync::lane::Lanes;
use crate::sync::primitives::atomic::AtomicUsize;
use crate::sync::{CachePadded, Deadline, Lock, Parker, Thread, teardown};
use crate::{Error, Failure, Freed, Queued, Result, Status};

/// How long closing waits, unless `connect` was told otherwise.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// It closes with the last broker handle, and stays in memory for as long as a client does.
pub(crate) struct BrokerState {
    pub(super) this: Weak<Self>,
    pub(super) routes: Routes<ClientState>,
    pub(super) lanes: Lanes<LaneState>,
    pub(super) transports: Transports,
    /// Whether a publish first goes to a transport or, on an embedded broker, to the lines of groups.
    pub(super) sends_on: std::sync::atomic::AtomicBool,
    /// Whether it has ever had a client that is in a group, or does not get its own broker's messages.
    pub(super) has_apart: std::sync::atomic::AtomicBool,
    /// Whether it has ever had a realtime mailbox.
    pub(super) has_realtime: std::sync::atomic::AtomicBool,
    /// Whether it has ever had a realtime publisher.
    pub(super) has_relays: std::sync::atomic::AtomicBool,
    pub on_error: ErrorHook,
    pub on_status: Hook<StatusFn>,
    /// The longest that a `connect` to this broker has asked for.
    pub close_timeout: Lock<Option<Duration>>,
    pub identity: Identity,
    pub(super) layers: Lock<Vec<Arc<dyn Extension>>>,
    pub(super) groups: Groups,
    pub(super) reporter: Reporter,
    pub log: Log<Subscription>,
    /// Where plain callbacks wait when the publisher is a network thread.
    pub(super) backlog: CachePadded<Backlog>,
    handles: CachePadded<AtomicUsize>,
    /// The open clients, each of which knows its position. `None` once the broker has closed.
    clients: CachePadded<Lock<Option<Vec<Arc<ClientState>>>>>,
    /// The mailboxes that are not freed, by address. Closed ones are among them, since those can still be read.
    pub(super) mailboxes: Lock<BTreeMap<usize, Weak<ClientState>>>,
    /// The subscriptions that a forked child gave up when it joined without `rejoin`. A later `rejoin` restores them.
    pub(super) set_aside: Lock<Vec<SetAside>>,
}

/// A broker's counts. While others publish, they are not taken at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Clients that are not closed.
    pub clients: u64,
    /// Channels that have a subscriber.
    pub channels: u64,
    /// Distinct patterns, of both kinds.
    pub patterns: u64,
    /// Publishes that succeeded.
    pub published: u64,
    /// How many subscriptions those publishes matched, less `dropped`.
    pub delivered: u64,
    /// Messages that a client did not get: lost to overflow, replaced, or discarded as it unsubscribed or closed.
    pub dropped: u64,
}

impl BrokerState {
    /// A broker with one handle.
    pub fn new() -> Arc<Self> {
        let broker = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            routes: Routes::new(),
            lanes: Lanes::new(),
            transports: Transports::default(),
            sends_on: false.into(),
            has_apart: false.into(),
            has_realtime: false.into(),
            has_relays: false.into(),
            on_error: Hook::new(),
            on_status: Hook::new(),
            close_timeout: Lock::default(),
            identity: Identity::default(),
            layers: Lock::default(),
            groups: Groups::default(),
            reporter: Reporter::default(),
            log: Log::new(),
            backlog: CachePadded::default(),
            handles: CachePadded(AtomicUsize::new(1)),
            clients: CachePadded(Lock::new(Some(Vec::new()))),
            mailboxes: Lock::default(),
            set_aside: Lock::default(),
        });
        forked::register(&broker);
        broker
    }

    pub fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    pub fn add_handle_if_open(&self) -> bool {
        self.handles.fetch_update(Relaxed, Relaxed, |handles| (handles > 0).then_some(handles + 1)).is_ok()
    }

    pub fn drop_handle(self: &Arc<Self>) {
        // A callback may drop the handle that its publish came through, so that publish holds the broker instead.
        if let Some(lane) = self.lanes.existing(&Thread::current()).filter(|lane| lane.is_busy()) {
            lane.keep_alive(self.clone());
            lane.shared().unfinished.store(true, Relaxed);
        }
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            self.close();
        }
    }

    fn close(&self) {
        let has_callback = |client: &Arc<ClientState>| matches!(client.inbox, Inbox::Callback);
        if self.backlog.is_open() && self.clients().iter().any(has_callback) {
            self.let_callbacks_finish();
        }
        let lost_by_members = self.close_members();
        self.close_layers(self.time_to_close());
        if let Some(Err(failure)) = self.transport().map(Transport::close) {
            self.on_error.report(&failure, None);
        }
        let clients = self.clients.lock().take().unwrap_or_default();
        let waiting = clients.iter().filter(|it| has_callback(it)).map(|it| self.queued(it).messages).sum::<usize>();
        let waiting = waiting + self.backlog.in_hand() + lost_by_members;
        clients.iter().for_each(|client| self.dismiss(client, Error::Closed));
        if waiting > 0 {
            let text = format!("the broker closed before its callbacks had caught up; messages dropped: {waiting}");
            self.on_error.report(&Failure::new(Error::Dropped, text), None);
        }
        self.backlog.close();
        self.on_error.set(None);
        self.on_status.set(None);
    }

    fn time_to_close(&self) -> Duration {
        self.close_timeout.lock().unwrap_or(CLOSE_TIMEOUT)
    }

    /// Waits, for up to the close timeout, until the delivery thread has run what has come so far.
    fn let_callbacks_finish(&self) {
        let timeout = self.time_to_close();
        let (deadline, parker) = (Deadline::after(Some(timeout)), Parker::default());
        if self.backlog.readers.last_is_this_thread() {
            return;
        }
        // This broker's own messages come back through a server. A failure is left for the last flush to tell.
        let echoing = self.transport().filter(|it| it.pending() > 0 && it.status() == Status::Connected);
        drop(echoing.map(|transport| transport.ask(Request::Idle, timeout)));
        let (position, waker) = (self.position_for_callbacks(), Waker::from(Arc::new(parker.clone())));
        while !self.backlog.has_run(position, &waker) && !deadline.has_passed() {
            parker.sleep(deadline);
        }
    }

    /// Tells the error hook, on another thread.
    pub fn report_later(&self, failure: Failure) {
        self.reporter.add(self.on_error.get(), failure);
    }

    pub fn is_closed(&self) -> bool {
        self.handles.load(Relaxed) == 0
    }

    #[inline(always)]
    pub(super) fn has_transport(&self) -> bool {
        !self.transports.is_empty()
    }

    #[inline(always)]
    pub(super) fn sends_on(&self) -> bool {
        self.sends_on.load(Relaxed)
    }

    /// As [`Transport::publish`].
    pub(super) fn send_on(
        &self,
        thread: &Thread,
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        match self.transport() {
            Some(transport) => transport.publish(thread, envelope, patience),
            None => self.give_to_groups(envelope, patience),
        }
    }

    #[inline]
    pub fn transport(&self) -> Option<&dyn Transport> {
        self.transports.current()
    }

    /// Call it once, before the broker has a client.
    #[cfg(any(feature = "ipc", feature = "redis"))]
    pub fn set_transport(&self, transport: Box<dyn Transport>) {
        self.transports.push(transport);
        self.sends_on.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn source(&self) -> Option<&dyn Source> {
        self.transport()?.source()
    }

    /// Takes in what realtime publishers and other members have published, so that an answer is not stale.
    pub fn catch_up(&self) {
        self.pass_on_realtime();
        self.source().inspect(|source| source.catch_up());
    }

    /// Room for a payload, where it can be published from with no copy.
    pub fn draft(&self, len: usize) -> Result<Draft> {
        if self.has_transport() && len > LARGE {
            self.join_if_forked().map_err(|failure| failure.error())?;
        }
        let lend = |len| self.transport().map_or(Ok(None), |transport| transport.lend(len));
        Draft::new(len, |len| lend(len)?.map_or_else(|| Chunk::zeroed(len), Ok))
    }

    /// Notes that this thread receives from a mailbox.
    pub(super) fn note_reader(&self) {
        self.lanes.own(&Thread::current()).note_reader(true);
    }

    /// For a reader that begins to wait: how many messages its thread has published since it last did so.
    pub(super) fn published_since_last_wait(&self) -> u64 {
        let thread = Thread::current();
        let lane = self.lanes.own(&thread);
        lane.published().wrapping_sub(lane.published_at_wait.replace(lane.published()))
    }

    pub(super) fn write_routes(&self) -> Writer<'_, ClientState> {
        self.routes.write(&self.lanes.all)
    }

    /// Takes in a new client. One that joins a closed broker is closed from the start.
    pub fn admit(&self, client: ClientState) -> Arc<ClientState> {
        let client = Arc::new(client);
        if client.options().group != 0 {
            self.enrol(&client, client.options().group).expect("it is in no other group");
        } else if !client.echoes() {
            self.has_apart.store(true, Relaxed);
        }
        if client.mailbox().is_ok() {
            self.has_realtime.fetch_or(client.options().realtime, Relaxed);
            self.mailboxes.lock().insert(Arc::as_ptr(&client).addr(), Arc::downgrade(&client));
        }
        let is_open = self.clients.lock().as_mut().is_some_and(|clients| {
            client.position.store(clients.len(), Relaxed);
            clients.push(client.clone());
            true
        });
        if !is_open {
            self.dismiss(&client, Error::Closed);
        }
        client
    }

    /// The clients that are open.
    pub fn clients(&self) -> Vec<Arc<ClientState>> {
        self.clients.lock().clone().unwrap_or_default()
    }

    /// Ends a client, because it is [`Error::Closed`] or had an [`Error::Overflow`]. It waits for no user code.
    pub fn dismiss(&self, client: &ClientState, reason: Error) {
        if reason == Error::Closed {
            self.before_closing(client);
        }
        let mut routes = self.write_routes();
        let is_leaving = reason == Error::Closed && !client.is_closed();
        client.set_ended(reason);
        for kind in [Kind::Channel, Kind::Pattern] {
            routes.unsubscribe_all(client, kind, reason == Error::Overflow, |old| self.tell_ended(old));
        }
        if is_leaving && let Some(clients) = &mut *self.clients.lock() {
            let position = client.position.load(Relaxed);
            clients.swap_remove(position);
            clients.get(position).inspect(|moved| moved.position.store(position, Relaxed));
            if clients.len() < clients.capacity() / 4 {
                clients.shrink_to(clients.len() * 2);
            }
        }
        drop(routes);
        self.after_unsubscribing(client);
        match client.mailbox() {
            Ok(mailbox) => mailbox.end(self, client, reason),
            Err(_) => self.end_callbacks(client, reason),
        }
    }

    /// Queues nothing more for a callback client. One that is cut off is still given what waits.
    pub fn end_callbacks(&self, client: &ClientState, reason: Error) {
        let publishers = self.log.write().end(&client.cursor, reason, |_| ());
        publishers.into_iter().for_each(Waker::wake);
        if reason == Error::Closed {
            self.discard(client, |_| true);
        }
    }

    /// Forgets what waits for those subscriptions of a callback client, and counts it as dropped.
    pub(super) fn discard(&self, client: &ClientState, is_ended: impl Fn(&Subscription) -> bool) {
        let stays = |span: &log::Span<Subscription>| !span.receiver.as_deref().is_some_and(&is_ended);
        let (count, publishers) = self.log.write().retain(&client.cursor, stays);
        client.cursor.count_dropped(count);
        self.backlog_of(client).inspect(|backlog| backlog.discard_ended());
        publishers.into_iter().for_each(Waker::wake);
    }

    /// Brings a client's counts up to date.
    fn settle(&self, client: &ClientState) {
        self.catch_up();
        self.settle_member(client);
        if client.has_unsubscribed.swap(false, Relaxed) && client.mailbox().is_err() {
            // A member's messages for its group are not discarded here. The thread that unsubscribes hands them back.
            self.discard(client, |subscription| !subscription.may_call() && !subscription.is_grouped());
        }
    }

    pub fn queued(&self, client: &ClientState) -> Queued {
        self.settle(client);
        client.mailbox().map_or_else(|_| client.cursor.queued(), |mailbox| mailbox.queued(client))
    }

    pub fn dropped(&self, client: &ClientState) -> u64 {
        self.settle(client);
        client.cursor.dropped()
    }

    /// Changes a client's cursor under the log's lock, and wakes its reader if that makes it readable.
    pub(super) fn change_cursor(
        &self,
        client: &Arc<ClientState>,
        change: impl FnOnce(&mut log::Writer<'_, Subscription>, &mut dyn FnMut(News)),
    ) {
        let (mut log, mut is_readable) = (self.log.write(), false);
        change(&mut log, &mut |_| is_readable = true);
        if is_readable {
            self.backlog_of(client).inspect(|backlog| backlog.enlist(client, log.position()));
            drop(log);
            self.announce(client);
        }
    }

    /// Wakes whoever reads for a client that has become readable.
    pub(super) fn announce(&self, client: &ClientState) {
        match &client.inbox {
            Inbox::Mailbox(mailbox) => mailbox.announce(client),
            Inbox::Callback => self.backlog.wake_host(),
            Inbox::Hosted(backlog) => backlog.wake_host(),
        }
    }

    /// Forgets a mailbox that is being freed.
    pub fn release(&self, client: &Arc<ClientState>) {
        self.mailboxes.lock().remove(&Arc::as_ptr(client).addr());
        if client.options().realtime {
            // The ring is freed only with the client's old subscriptions, so it counts as garbage to have them freed
            // soon.
            self.write_routes().retire(client.clone(), client.options().max_bytes);
        }
    }

    /// Replaces by copies the records that clients have been lent, in the chunks that `is_leaving` picks.
    #[cfg(feature = "ipc")]
    pub fn copy_out_of(&self, is_leaving: impl Fn(&Chunk) -> bool) {
        let mailboxes: Vec<_> = self.mailboxes.lock().values().filter_map(Weak::upgrade).collect();
        for client in mailboxes.into_iter().chain(self.clients().into_iter().filter(|it| it.mailbox().is_err())) {
            client.cursor.visit_records(|records| {
                if let Some(copy) = is_leaving(records.chunk()).then(|| records.to_heap()).flatten() {
                    *records = copy;
                }
            });
        }
    }

    /// Drops `remains` once the callback of `client`, which is closed, is over on every thread.
    pub fn after_callback(&self, client: &ClientState, remains: impl Send + 'static, wait: bool) -> Freed {
        teardown::free(&self.lanes.all, client.as_mark(), remains, wait)
    }

    /// Where messages wait for a callback client.
    #[inline]
    pub fn backlog_of<'a>(&'a self, client: &'a ClientState) -> Option<&'a Backlog> {
        match &client.inbox {
            Inbox::Callback => Some(&self.backlog),
            Inbox::Hosted(backlog) => Some(backlog),
            Inbox::Mailbox(_) => None,
        }
    }

    pub fn subscribe(&self, client: &Arc<ClientState>, kind: Kind, name: &[u8]) -> Result<usize> {
        match client.options().group {
            0 => self.subscribe_with(client, (kind, name), false, |new| {
                _ = self.transport().inspect(|it| it.subscribed(new))
            }),
            group => self.subscribe_in_group(client, group, kind, name),
        }
    }

    /// The routes' writer shows `added` the subscription, if it is new.
    pub(super) fn subscribe_with(
        &self,
        client: &Arc<ClientState>,
        (kind, name): (Kind, &[u8]),
        is_grouped: bool,
        added: impl FnOnce(&Arc<Subscription>),
    ) -> Result<usize> {
        kind.limit().check(name.len())?;
        if self.has_transport() {
            self.join_if_forked().map_err(|failure| failure.error())?;
            self.reopen(client);
        }
        self.catch_up();
        self.between_arrivals(|| {
            let (mut routes, transport) = (self.write_routes(), self.transport());
            client.check_open()?;
            transport.map_or(Ok(()), |transport| transport.accepts(kind))?;
            routes.subscribe_with(client, (kind, name), is_grouped, added)
        })
    }

    pub fn unsubscribe(&self, client: &ClientState, kind: Kind, name: &[u8]) -> Result<usize> {
        kind.limit().check(name.len())?;
        self.leave(client, |routes| routes.unsubscribe(client, kind, name, |old| self.tell_ended(old)))
    }

    /// Ends all the client's channels, or else all its patterns of both kinds.
    pub fn unsubscribe_all(&self, client: &ClientState, kind: Kind) -> Result<usize> {
        self.leave(client, |routes| routes.unsubscribe_all(client, kind, false, |old| self.tell_ended(old)))
    }

    fn leave(&self, client: &ClientState, end: impl FnOnce(&mut Writer<'_, ClientState>) -> usize) -> Result<usize> {
        self.catch_up();
        let mut routes = self.write_routes();
        let count = client.check_open().map(|()| end(&mut routes));
        drop(routes);
        self.after_unsubscribing(client);
        count
    }

    fn tell_ended(&self, old: &Arc<Subscription>) {
        old.client.has_unsubscribed.store(true, Relaxed);
        if old.is_grouped() {
            self.tell_supply(old, false);
        } else {
            self.transport().inspect(|transport| transport.unsubscribed(old));
        }
    }

    pub fn numsub(&self, channel: &[u8]) -> usize {
        self.write_routes().numsub(channel)
    }

    /// How many channels, or else patterns of both kinds, have a subscriber.
    pub fn count(&self, kind: Kind) -> usize {
        self.write_routes().count(kind)
    }

    /// The channels, or else the patterns of both kinds, that have a subscriber.
    pub fn topics(&self, kind: Kind) -> Vec<Arc<Topic<Subscription>>> {
        self.write_routes().topics(kind)
    }

    /// A word that changes after every change of the routes.
    pub fn generation(&self) -> &std::sync::atomic::AtomicU32 {
        &self.routes.generation
    }

    pub fn totals(&self) -> Totals {
        self.catch_up();
        self.totals_so_far()
    }

    /// Like [`totals`](Self::totals), but it takes nothing in, and so suits the threads that carry messages.
    pub fn totals_so_far(&self) -> Totals {
        let clients = self.clients();
        clients.iter().for_each(|client| drop(client.cursor.read()));
        let dropped = self.log.dropped();
        let (published, matched) = self.lanes.all.totals();
        let clients = clients.iter().filter(|client| !client.options().is_own).count() as u64;
        let [channels, patterns] = [Kind::Channel, Kind::Pattern].map(|kind| self.count(kind) as u64);
        Totals { clients, channels, patterns, published, delivered: matched.saturating_sub(dropped), dropped }
    }
}
