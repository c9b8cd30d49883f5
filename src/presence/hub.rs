//! All that one process has of a broker's presence, and the thread that looks after it.
//!
//! Invariant: the store and the rooms change under one lock, and the thread runs no user code but wakers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::ThreadId;
use std::time::Duration;

use super::rooms::{Name, Observer, Rooms, oldest_first};
use super::store::{Memory, Question, Store};
use super::watcher::{Feeder, Watcher};
use crate::broker::{BrokerState, Extension, start_delivery_thread, unique_word};
use crate::stream::reply::{Done, Outcome, Reply};
use crate::sync::fork::{self, ForkGeneration};
use crate::sync::{Lock, Parker};
use crate::{Error, Failure, Mailbox, MailboxOptions, Overflow, PresenceEntry};

/// How many messages the thread takes before it sees to its other work.
const BATCH: usize = 1024;

type MakeStore = dyn Fn(&Arc<Hub>) -> Box<dyn Store> + Send + Sync;

/// What a broker keeps. A hub is made at first use, and again in a forked child.
pub(crate) struct Layer {
    make_store: Box<MakeStore>,
    place: Lock<Place>,
}

#[derive(Default)]
struct Place {
    hub: Option<Arc<Hub>>,
    /// In a forked child, the watchers that its parent had, until they go on.
    inherited: Vec<Arc<Watcher>>,
}

pub(crate) struct Hub {
    broker: Arc<BrokerState>,
    generation: ForkGeneration,
    /// The store is `None` once the broker has closed.
    state: Lock<(Option<Box<dyn Store>>, Rooms)>,
    feeder: Arc<Feeder>,
    next_id: AtomicU64,
    thread: Lock<Option<ThreadId>>,
    mailbox: OnceLock<Mailbox>,
}

impl Layer {
    pub fn new(make_store: impl Fn(&Arc<Hub>) -> Box<dyn Store> + Send + Sync + 'static) -> Self {
        Self { make_store: Box::new(make_store), place: Lock::default() }
    }

    /// The layer of an embedded broker, or of a member of a bus. A link to Redis makes its own as it connects.
    fn local(_broker: &BrokerState) -> Self {
        #[cfg(feature = "ipc")]
        if let Some(directory) = _broker.transport().and_then(|bus| bus.directory()).map(std::path::Path::to_owned) {
            return Self::new(move |_| Box::new(super::files::FileStore::new(directory.clone())));
        }
        Self::new(|_| Box::new(Memory))
    }

    /// In a forked child, takes the watchers from the parent's hub, and stops listening for that.
    fn leave_parents_hub(&self) {
        let mut place = self.place.lock();
        let Some(hub) = place.hub.take_if(|hub| !hub.generation.is_current()) else { return };
        place.inherited = hub.state.lock().1.take_watchers();
        drop(place);
        hub.mailbox.get().inspect(|mailbox| mailbox.close());
        // The rest of it may refer to the parent's threads and descriptors.
        std::mem::forget(hub);
    }
}

impl Extension for Layer {
    fn close(&self, timeout: Duration) {
        self.leave_parents_hub();
        let Some(hub) = std::mem::take(&mut *self.place.lock()).hub else { return };
        let left = hub.leave_all(timeout);
        hub.close();
        if let Err(failure) = left {
            hub.broker.on_error.report(&failure, None);
        }
    }

    fn rejoined(&self) {
        self.leave_parents_hub();
    }

    fn resume(&self) -> Outcome<()> {
        let inherited = std::mem::take(&mut self.place.lock().inherited);
        let outcomes = inherited.iter().map(|watcher| Hub::of(&watcher.broker)?.watch(watcher));
        // One that fails does not keep the others from going on.
        outcomes.fold(Ok(()), Result::and)
    }
}

impl Hub {
    pub(super) fn of(broker: &Arc<BrokerState>) -> Outcome<Arc<Self>> {
        broker.join_if_forked()?;
        let layer = broker.layer(|| Layer::local(broker));
        layer.leave_parents_hub();
        let mut place = layer.place.lock();
        if let Some(hub) = &place.hub {
            return Ok(hub.clone());
        }
        if broker.is_closed() {
            return Err(Error::Closed.into());
        }
        let hub = Arc::new(Self {
            broker: broker.clone(),
            generation: ForkGeneration::current(),
            state: Lock::new((None, Rooms::new(broker.clone()))),
            feeder: Arc::default(),
            next_id: unique_word().into(),
            thread: Lock::default(),
            mailbox: OnceLock::new(),
        });
        hub.state.lock().0 = Some((layer.make_store)(&hub));
        if broker.transport().is_some() {
            hub.start_thread()?;
        }
        place.hub = Some(hub.clone());
        drop(place);
        if broker.transport().is_none() {
            // A child keeps the subscriptions of an embedded broker without `rejoin`, and so its watches too.
            layer.resume()?;
        }
        Ok(hub)
    }

    /// The broker's hub, if it has one.
    pub(super) fn existing(broker: &BrokerState) -> Option<Arc<Self>> {
        broker.existing_layer::<Layer>()?.place.lock().hub.clone()
    }

    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// What wakes the thread, which then has the store [work](Store::work).
    pub fn parker(&self) -> &Parker {
        &self.feeder.parker
    }

    /// The mailbox in which the store hears from other brokers. It drops its oldest messages and slows no publisher,
    /// since the store recovers from a gap. Only the hub's thread uses it.
    #[allow(dead_code, reason = "an embedded broker hears from nobody")]
    pub fn mailbox(&self) -> &Mailbox {
        self.mailbox.get_or_init(|| {
            let lossy = MailboxOptions::new().overflow(Overflow::DropOldest);
            let options = MailboxOptions { is_own: true, is_counted: false, gaps_as_messages: true, ..lossy };
            let mailbox = Mailbox::new(&self.broker, options).expect("only a realtime mailbox can fail");
            mailbox.set_waker(Some(Waker::from(Arc::new(self.parker().clone()))));
            mailbox
        })
    }

    /// Tells the error hook, on a thread of its own, because a slow hook must not make this broker miss a heartbeat.
    #[allow(dead_code, reason = "in an embedded broker nothing fails")]
    pub fn report(&self, failure: Failure) {
        let broker = self.broker.clone();
        drop(crate::sys::spawn("pubsub-hooks", move || {
            fork::begin_callbacks();
            broker.on_error.report(&failure, None);
            fork::end_callbacks();
        }));
    }

    /// Runs `work` under the lock, and then does what has come of it.
    pub(super) fn with<T>(self: &Arc<Self>, work: impl FnOnce(&mut dyn Store, &mut Rooms) -> Outcome<T>) -> Outcome<T> {
        if !self.generation.is_current() {
            return Err(Error::Forked.into());
        }
        let owner = self.broker.id();
        let mut state = self.state.lock();
        let (Some(store), rooms) = &mut *state else { return Err(Error::Closed.into()) };
        rooms.owner = owner;
        let outcome = work(&mut **store, rooms);
        let (next, has_tasks) = (std::mem::take(&mut rooms.next), !rooms.later.is_empty());
        drop(state);
        next.into_iter().for_each(|task| task(self));
        self.feeder.feed().iter().for_each(|closed| self.forget(&closed.room, closed.id));
        if has_tasks {
            self.parker().wake();
        }
        outcome
    }

    /// A watched room's entries, oldest first. It only takes the lock, so its caller may hold one of its own.
    pub(super) fn loaded_entries(&self, room: &[u8]) -> Option<Vec<PresenceEntry>> {
        let entries = self.state.lock().1.loaded_entries(room);
        entries.filter(|_| self.generation.is_current()).map(oldest_first)
    }

    /// Begins a watch, or goes on with one that a forked child has inherited.
    pub(super) fn watch(self: &Arc<Self>, watcher: &Arc<Watcher>) -> Outcome<()> {
        if watcher.has_plain_callback() {
            start_delivery_thread(&self.broker)?;
        }
        watcher.attach(self.feeder.clone());
        self.observe(&watcher.room, watcher.id, &Observer::Watcher(watcher.clone()))
    }

    pub(super) fn observe(self: &Arc<Self>, room: &Name, id: u64, observer: &Observer) -> Outcome<()> {
        self.start_thread()?;
        self.with(|store, rooms| {
            // An inherited watch may have been dropped, also just now by another thread.
            if !matches!(observer, Observer::Watcher(watcher) if watcher.has_ended()) {
                store.refresh(rooms)?;
                if rooms.add_observer(room, id, observer.clone()) {
                    store.follow(rooms, room);
                }
            }
            Ok(())
        })
    }

    /// Ends a watch or a roster.
    pub(super) fn forget(self: &Arc<Self>, room: &Name, id: u64) {
        // The observer is dropped under no lock.
        drop(self.with(|store, rooms| {
            let removed = rooms.remove_observer(room, id);
            if matches!(removed, Some((_, true))) {
                store.unfollow(rooms, room);
            }
            Ok(removed)
        }));
    }

    /// Runs `begin` under the lock, and returns the reply that it is to complete.
    fn reply<T: Send + 'static>(
        self: Arc<Self>,
        begin: impl FnOnce(&mut dyn Store, &mut Rooms, Done<T>) + Send + 'static,
    ) -> Reply<T> {
        Reply::later(move |done| {
            let mut done = Some(done);
            let begun = self.with(|store, rooms| {
                begin(store, rooms, done.take().expect("nothing else takes it"));
                Ok(())
            });
            if let (Err(failure), Some(done)) = (begun, done) {
                done(Err(failure));
            }
        })
    }

    /// Has the store answer a question later. `question` is given the callback for the answer, and builds the question
    /// from it.
    pub(super) fn ask<T: Send + 'static>(
        self: Arc<Self>,
        question: impl FnOnce(Done<T>) -> Question + Send + 'static,
    ) -> Reply<T> {
        self.reply(|store, rooms, done| store.ask(rooms, question(done)))
    }

    /// Answers once the thread has run the tasks that wait now.
    pub(super) fn after_tasks(self: Arc<Self>) -> Reply<()> {
        Reply::Ready(self.start_thread()).and_then(|()| self.reply(|_, rooms, done| rooms.later(|_| done(Ok(())))))
    }

    /// An embedded broker needs the thread only once it has a watcher.
    fn start_thread(self: &Arc<Self>) -> Outcome<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let hub = self.clone();
            let started = crate::sys::spawn("pubsub-presence", move || hub.run()).map_err(|_| Error::System)?;
            *thread = Some(started.thread().id());
        }
        Ok(())
    }

    fn run(self: Arc<Self>) {
        let mut messages = Vec::new();
        loop {
            let is_listening = self.state.lock().0.as_ref().is_some_and(|store| store.is_listening());
            let mailbox = self.mailbox.get().filter(|_| is_listening);
            let has_heard =
                mailbox.is_some_and(|it| it.receive_batch(&mut messages, BATCH, Some(Duration::ZERO)).is_ok());
            let worked = self.with(|store, rooms| {
                messages.iter().for_each(|message| store.hear(rooms, message.gap().is_none().then_some(&**message)));
                Ok((store.work(rooms), store.is_listening()))
            });
            messages.clear();
            let tasks = std::mem::take(&mut self.state.lock().1.later);
            tasks.into_iter().for_each(|task| task(&self));
            match worked {
                Ok((_, true)) if has_heard || !is_listening => {}
                Ok((deadline, _)) => self.parker().sleep(deadline),
                Err(_) => return,
            }
        }
    }

    /// Leaves every room, and waits up to `timeout` for a server to know it. In a forked child it does nothing.
    pub fn leave_all(self: &Arc<Self>, timeout: Duration) -> Outcome<()> {
        let must_flush = self.with(|store, rooms| {
            rooms.own.clear();
            Ok(store.leave_all(rooms))
        });
        if must_flush != Ok(true) || *self.thread.lock() == Some(std::thread::current().id()) {
            return Ok(());
        }
        self.clone().ask(move |done| Question::Flush(timeout, done)).wait().map_err(|failure| {
            Failure::new(failure.error(), format!("the broker's presence entries stay until they expire: {failure}"))
        })
    }

    /// Ends the watches and the thread.
    fn close(&self) {
        let mut state = self.state.lock();
        let mut store = state.0.take();
        store.iter_mut().for_each(|store| store.close(&mut state.1));
        let observers = state.1.clear();
        drop(state);
        drop((store, observers));
        self.feeder.feed();
        self.parker().wake();
    }
}
