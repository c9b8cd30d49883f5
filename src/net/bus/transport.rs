//! A member of a bus, as its broker sees it.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::directory::{Directory, failure};
use super::flush::Flush;
use super::memory::Memory;
use super::mesh::Mesh;
use super::protocol::{MAX_SHARED_RECORD, MemberId};
use super::readers::{Readers, is_reading};
use super::reading::Reading;
use super::state::State;
use super::thread::{BusThread, Flushes, KEEP_STILL};
use super::view::Shared;
use super::writer::Writer;
use crate::broker::arrivals::Arrivals;
use crate::broker::group::Supply;
use crate::broker::transport::{Answer, Completion, Member, Request, Transport};
use crate::broker::{self, BrokerState, Origin, PublishCall, Source, Subscription, start_delivery_thread};
use crate::log::{Holdup, Mode, Patience};
use crate::message::shortcut::LastLoan;
use crate::message::{Chunk, Envelope};
use crate::net::notices::Notices;
use crate::routes::Class;
use crate::sync::inherited::ThisProcess;
use crate::sync::{Deadline, Lock, Thread};
use crate::{Broker, ConnectOptions, Error, Failure, LinkTotals, Result, Status, sys};

struct Bus {
    running: ThisProcess<Running>,
    broker: Weak<BrokerState>,
    directory: Directory,
    max_buffered_bytes: usize,
}

struct Running {
    state: Arc<State>,
    readers: Arc<Readers>,
    flushes: Arc<Flushes>,
    thread: Lock<Option<JoinHandle<()>>>,
}

/// `place` is what follows `ipc://`.
pub(crate) fn connect(place: &str, options: &ConnectOptions) -> Result<Broker, Failure> {
    let (directory, broker) = (Directory::parse(place)?, Broker::new());
    broker.state.identity.set(&options.names);
    broker.state.set_transport(Box::new(Bus::join(
        &broker.state,
        directory,
        options.max_buffered_bytes,
        (Duration::ZERO, false),
    )?));
    Ok(broker)
}

impl Bus {
    /// Its thread begins after `pause`.
    fn join(
        broker: &Arc<BrokerState>,
        directory: Directory,
        max_buffered_bytes: usize,
        (pause, is_late): (Duration, bool),
    ) -> Result<Self, Failure> {
        let lacks = |what| {
            let url = &directory.url;
            move |cause| failure(format_args!("cannot join {url}: cannot {what}"), &cause)
        };
        let id = MemberId(sys::random_word().map_err(lacks("choose an id"))?);
        let (control, control_fd) = Shared::create().map_err(lacks("make shared memory"))?;
        let memory = Memory::new().map_err(lacks("make shared memory"))?;
        let state = State::new(id, directory.clone(), control, Notices::start(broker)?, broker.log.shortcut().clone())
            .map_err(lacks("open a descriptor"))?;
        start_delivery_thread(broker)?;

        let mut mesh = Mesh::new(&state, broker.name(), control_fd, memory.clone())?;
        mesh.join(&state, is_late)?;
        state.add_publisher(None, memory.view());
        let reading = Reading::new(state.clone(), broker.clone(), mesh.journal.knock());
        let writer = Writer::new(state.unique_word(), mesh.journal.knock(), memory, max_buffered_bytes);
        state.control.max_buffered_bytes.store(writer.max_buffered_bytes as u64, Relaxed);
        *state.lock_writer(&Thread::current()) = Some(writer);
        *state.mesh.lock() = Some(mesh);

        let (readers, flushes) =
            (Arc::new(Readers::new(state.clone(), reading)), Arc::new(Lock::new(Some(Vec::new()))));
        let broker = Arc::downgrade(broker);
        let work = BusThread {
            state: state.clone(),
            readers: readers.clone(),
            flushes: flushes.clone(),
            broker: broker.clone(),
        };
        let thread =
            Lock::new(Some(sys::spawn("pubsub-bus", move || work.run(pause)).map_err(lacks("start a thread"))?));
        let running = ThisProcess::new(Running { state, readers, flushes, thread });
        Ok(Self { running, broker, directory, max_buffered_bytes })
    }

    /// Delivers a dormant feed before a publish that reaches lossy clients here. Its older messages would otherwise
    /// come later, and push this one out.
    #[cold]
    fn keep_order_with_dormant(&self, readers: &Readers, thread: &Thread, channel: &[u8], patience: &Patience<'_>) {
        if self.broker.upgrade().is_some_and(|broker| Arrivals::new(&broker, thread).key(channel, Class::Lossy) != 0) {
            readers.rouse(patience.mode != Mode::Never);
        }
    }

    /// Does what a request asks, and returns the wait that is to follow. It waits up to `patience` to publish.
    fn begin(&self, request: Request<'_>, timeout: Duration, patience: Duration) -> Result<Flush, Failure> {
        let (broker, deadline) = (self.broker.upgrade().ok_or(Error::Closed)?, Deadline::after(Some(timeout)));
        let state = &self.running.get()?.state;
        // As on a server, each member counts once for each of its channels or patterns.
        let count = |channel: &[u8]| {
            let own = PublishCall::new(&broker, &Thread::current(), &Origin::PLAIN).count_topics(channel);
            own + self.count_elsewhere(channel)
        };
        let check_subscriptions =
            || state.with_mesh(|mesh| mesh.catch_up_journal(state)).unwrap_or(Err(Error::Closed.into()));
        match request {
            Request::Subscriptions(_) => check_subscriptions().map(|()| Flush::done(0)),
            Request::Flush => check_subscriptions().map(|()| Flush::begin(state, 0, deadline)),
            Request::Idle => Ok(Flush::begin(state, 0, deadline)),
            Request::Count(channel) => Ok(Flush::done(count(channel))),
            Request::Publish { channel, data } => {
                // The count comes first, because a receiver may unsubscribe as soon as it has the message.
                let count = count(channel);
                let origin = Origin { deadline: Deadline::after(Some(patience)), ..Origin::PLAIN };
                broker::publish(&broker, &origin, Envelope::new(channel, data)).map_err(|error| match error {
                    Error::Timeout => Failure::new(error, "timed out: a subscriber has no room, and nothing was sent"),
                    _ => error.into(),
                })?;
                Ok(Flush::begin(state, count, deadline))
            }
        }
    }
}

impl State {
    /// What a call gets once this member has left.
    #[cold]
    pub fn why_gone(&self) -> Error {
        if self.is_replaced.load(Acquire) { Error::Forked } else { Error::Closed }
    }

    #[cold]
    pub fn lack(&self, cause: &io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::FileTooLarge => Error::FileSizeLimit,
            io::ErrorKind::Other => {
                // The host has closed the descriptor.
                self.replace();
                Error::Forked
            }
            _ => Error::OutOfMemory,
        }
    }
}

impl Transport for Bus {
    fn check(&self) -> Result<()> {
        if self.running.get()?.state.is_replaced.load(Acquire) { Err(Error::Forked) } else { Ok(()) }
    }

    fn echoes(&self) -> bool {
        false
    }

    fn wants(&self, thread: &Thread, channel: &[u8]) -> bool {
        let Ok(Running { state, .. }) = self.running.get() else { return true };
        state
            .lock_writer(thread)
            .as_mut()
            .is_none_or(|writer| writer.find(state, channel).route.is_some() || writer.is_for_groups(state, channel))
    }

    fn publish(&self, thread: &Thread, envelope: &Envelope<'_>, patience: &Patience<'_>) -> Result<Option<Holdup>> {
        let Running { state, readers, .. } = self.running.get()?;
        if state.has_dormant_feed.load(Relaxed) {
            self.keep_order_with_dormant(readers, thread, envelope.channel, patience);
        }
        if envelope.len() + envelope.extra.len() > MAX_SHARED_RECORD {
            return state.publish_large(envelope, patience);
        }
        match &mut *state.lock_writer(thread) {
            Some(writer) => writer.publish(state, envelope, patience),
            None => Err(state.why_gone()),
        }
    }

    fn begin_shortcut(&self, thread: &Thread, channel: &[u8], generation: u32, is_heard: bool) -> Option<LastLoan> {
        let state = &*self.running.get().ok()?.state;
        state.lock_writer(thread).as_mut()?.begin_shortcut(state, thread, channel, (generation, is_heard))
    }

    fn end_shortcut(&self, thread: &Thread) {
        // Taking the writer's lock ends the loan.
        self.running.get().iter().for_each(|running| drop(running.state.lock_writer(thread)));
    }

    fn mark_gap(&self, channel: Option<&[u8]>, count: u64, is_reported: bool) {
        if let Ok(Running { state, .. }) = self.running.get() {
            // With no memory even for this, the publisher's own report is all that there can be.
            drop(state.lock_writer(&Thread::current()).as_mut().map(|writer| {
                writer.heed_news(state);
                channel.inspect(|channel| writer.mark_gap_for_groups(state, channel, count));
                writer.mark_gap(state, channel, count, is_reported)
            }));
        }
    }

    fn lend(&self, len: usize) -> Result<Option<Arc<Chunk>>> {
        (len > MAX_SHARED_RECORD).then(|| self.running.get()?.state.lend(len)).transpose()
    }

    fn between_arrivals(&self, subscribe: &mut dyn FnMut()) {
        if !self.running.get().is_ok_and(|running| running.readers.between_arrivals(subscribe)) {
            subscribe();
        }
    }

    fn subscribed(&self, subscription: &Arc<Subscription>) {
        if let Ok(Running { state, .. }) = self.running.get() {
            state.newest_subscription.store(Arc::as_ptr(subscription).addr(), Relaxed);
            state.with_mesh(|mesh| mesh.change(state, subscription, true));
        }
    }

    fn unsubscribed(&self, subscription: &Arc<Subscription>) {
        if let Ok(Running { state, .. }) = self.running.get() {
            state.with_mesh(|mesh| mesh.change(state, subscription, false));
        }
    }

    fn source(&self) -> Option<&dyn Source> {
        Some(&*self.running.get().ok()?.readers)
    }

    fn supply(&self) -> Option<&dyn Supply> {
        Some(&*self.running.get().ok()?.state)
    }

    fn ask(&self, request: Request<'_>, timeout: Duration) -> Answer {
        self.begin(request, timeout, timeout)?.wait(&self.running.get()?.state)
    }

    fn ask_then(&self, request: Request<'_>, timeout: Duration, done: Completion) {
        let begun = self.begin(request, timeout, Duration::ZERO).and_then(|flush| Ok((flush, self.running.get()?)));
        let (mut flush, running) = match begun {
            Ok(begun) => begun,
            Err(failure) => return done(Err(failure)),
        };
        if let Ok(answer) = flush.poll(&running.state, false) {
            return done(answer);
        }
        let mut flushes = running.flushes.lock();
        match &mut *flushes {
            Some(waiting) => {
                waiting.push((flush, done));
                running.state.wake_thread();
            }
            None => {
                drop(flushes);
                done(Err(Error::Closed.into()));
            }
        }
    }

    fn status(&self) -> Status {
        let is_on_bus = self.running.get().is_ok_and(|running| !running.state.is_closed.load(Acquire));
        if is_on_bus { Status::Connected } else { Status::Disconnected }
    }

    /// What has been published is in shared memory, which outlives this member.
    fn pending(&self) -> usize {
        0
    }

    fn totals(&self) -> LinkTotals {
        let Ok(Running { state, .. }) = self.running.get() else { return LinkTotals::default() };
        state.lock_writer(&Thread::current()).as_mut().map(|writer| writer.totals(state)).unwrap_or_default()
    }

    fn members(&self) -> Option<usize> {
        let Ok(Running { state, .. }) = self.running.get() else { return Some(0) };
        let others = state.with_mesh(|mesh| {
            mesh.catch_up(state);
            mesh.member_count()
        });
        Some(others.unwrap_or(0) + 1)
    }

    fn id(&self) -> Option<u64> {
        Some(self.running.get().ok()?.state.id.0)
    }

    fn has_member(&self, id: u64) -> bool {
        self.running.get().is_ok_and(|running| running.state.has_member(MemberId(id)))
    }

    fn other_members(&self, with_topics: bool) -> Option<Vec<Member>> {
        Some(self.running.get().map(|running| running.state.other_members(with_topics)).unwrap_or_default())
    }

    fn ask_members(&self, question: u64) {
        self.running.get().iter().for_each(|running| running.state.ask_members(question));
    }

    fn count_elsewhere(&self, channel: &[u8]) -> usize {
        let Ok(Running { state, .. }) = self.running.get() else { return 0 };
        state.lock_writer(&Thread::current()).as_mut().map_or(0, |writer| writer.count(state, channel))
    }

    fn directory(&self) -> Option<&std::path::Path> {
        Some(&self.directory.path)
    }

    fn rejoin(&self) -> Result<Box<dyn Transport>, Failure> {
        let broker = self.broker.upgrade().ok_or(Error::Closed)?;
        // What a member published just after its descriptors were closed may be lost, so the others mark a gap.
        let is_late = self.running.get().is_ok_and(|old| old.state.has_published.load(Acquire));
        Ok(Box::new(Self::join(&broker, self.directory.clone(), self.max_buffered_bytes, (KEEP_STILL, is_late))?))
    }

    fn close(&self) -> Result<(), Failure> {
        let Ok(Running { state, readers, thread, .. }) = self.running.get() else { return Ok(()) };
        // A mailbox can still be read after its broker has closed.
        readers.rouse(true);
        state.adopt_all();
        // The hooks go with the broker, so losses that they have not heard of are told here.
        let writer = state.lock_writer(&Thread::current()).take();
        let untold = writer.and_then(|writer| writer.leave(state));
        state.is_closed.store(true, Release);
        let (is_woken, thread) = (state.wake_thread(), thread.lock().take());
        // A waker may have dropped the last handle. The thread cannot end until that waker returns, so it is not joined
        // then.
        let is_other = |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        if let Some(thread) = thread.filter(|thread| is_woken && !is_reading() && is_other(thread)) {
            let _ = thread.join();
        }
        untold.map_or(Ok(()), Err)
    }
}
