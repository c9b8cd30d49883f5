//! Every call on a handle, declared once. The exported functions and the bindings both use these methods.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::args::{self, Batch, Borrowed, Bytes, Parts, code};
use super::cross::{Function, Visitor};
use super::listener::{self, Listen, OwnServer};
use super::loan::{Loan, OwnLoan};
use super::options::pubsub_listen_options;
use super::presence_calls::Presence;
use super::request_calls::{Call, Data, Handler, OwnCall, OwnReply, OwnService, Requester, Responder, Service};
use super::stream_calls::{self, Done, Found, Stream};
use super::table::{Free, Handle, Owner, calls};
use super::totals::pubsub_server_totals;
use super::types::PUBSUB_DEFERRED;
use super::values::{AnyHost, ClientId, ErrorHook, LinkState};
use crate::api::backlog::Backlog as OwnBacklog;
use crate::broker::callback::Callback;
use crate::broker::transport::{Answer, Completion, Request};
use crate::broker::{PublishOptions, Published};
use crate::message::Envelope;
use crate::routes::Kind;
use crate::sync::Lock;
use crate::{
    Error, Failure, Freed, LinkTotals, MailboxOptions, Message, OwnedMessage, PresenceWatch, PublisherOptions, Queued,
    Result, Status, Totals, Whom, limits,
};

/// C's `pubsub_broker *`.
pub(crate) type Broker = Handle<OwnBroker>;
/// C's `pubsub_client *`: a callback client or a mailbox. Dropping it never waits, but `retire` can.
pub(crate) type Client = Handle<OwnClient>;
/// C's `pubsub_publisher *`.
pub(super) type Publisher = Handle<crate::Publisher>;
/// C's `pubsub_server *`. Dropping it closes it.
pub(crate) type Server = Handle<OwnServer>;
/// An interpreter's place in a broker, as [`OwnBacklog`] describes it. Only the bindings use it.
pub(crate) type Backlog = Handle<OwnBacklog>;

#[derive(Clone)]
pub(crate) struct OwnBroker {
    pub(super) broker: crate::Broker,
    /// The table does not name the listener, so that a static link can leave out its code.
    pub(super) listen: Listen,
}

impl From<crate::Broker> for Broker {
    fn from(broker: crate::Broker) -> Self {
        Self::create(OwnBroker { broker, listen: listener::listen })
    }
}

impl Deref for OwnBroker {
    type Target = crate::Broker;

    #[inline(always)]
    fn deref(&self) -> &crate::Broker {
        &self.broker
    }
}

impl Free for OwnBroker {}

// A call that may run a callback or a hook's destructor works on a clone, because those may free the handle.
calls! {
    impl OwnBroker {
        pub(super) fn try_clone(broker) -> Result<Broker> {
            Ok(Broker::create(broker.clone()))
        }

        /// The address of an atomic word that changes after every change of the routes.
        pub(super) fn generation_address(broker) -> Result<*const c_void> {
            Ok(broker.generation().as_ptr().cast_const().cast())
        }

        /// It is in C's terms, so that `pubsub_publish` only has to jump here.
        pub(super) fn publish_for_c(broker, channel: Bytes<'_>, data: Bytes<'_>) -> i64 {
            // SAFETY: the copy is never dropped. It is needed because a callback may free the handle, and it stays
            // valid because a broker outlives a publish that is under way on the thread that drops it.
            let broker = ManuallyDrop::new(unsafe { std::ptr::read(&broker.broker) });
            code(
                #[inline(always)]
                || broker.publish_inline(channel.within(limits::CHANNEL)?, data.within(limits::PAYLOAD)?),
            )
        }

        pub fn try_publish(broker, channel: &[u8], data: &[u8]) -> Result<usize> {
            broker.clone().try_publish(channel, data)
        }

        pub(super) fn publish_parts(broker, channel: &[u8], parts: Parts<'_>) -> Result<usize> {
            broker.clone().publish_parts(channel, &parts.read()?)
        }

        pub fn numsub(broker, channel: &[u8]) -> Result<usize> {
            broker.numsub(channel)
        }

        pub fn numpat(broker) -> Result<usize> {
            Ok(broker.numpat())
        }

        pub(super) fn visit_channels(broker, pattern: Option<&[u8]>, visitor: Visitor<'_>) -> Result<usize> {
            let channels = pattern.map_or_else(|| Ok(broker.channels()), |pattern| broker.channels_matching(pattern))?;
            Ok(visitor.list(&channels))
        }

        pub fn totals(broker) -> Result<Totals> {
            Ok(broker.totals())
        }

        pub(super) fn set_error_hook(broker, hook: Option<ErrorHook>) -> Result<()> {
            broker.clone().set_error_hook(hook.map(ErrorHook::into_hook));
            Ok(())
        }

        pub(super) fn client(broker, options: MailboxOptions, callback: Callback) -> Result<Client> {
            let id = ClientId::of(&callback);
            Ok(OwnClient::handle(broker.client_with_callback(bounded(options)?.for_callback()?, callback), id))
        }

        pub fn mailbox(broker, options: MailboxOptions) -> Result<Client> {
            Ok(OwnClient::handle(broker.try_mailbox(bounded(options)?)?.into_client(), None))
        }

        pub(super) fn publisher(broker, options: PublisherOptions) -> Result<Publisher> {
            broker.publisher(options).map(Publisher::create)
        }

        pub fn loan(broker, size: usize) -> Result<Loan> {
            OwnLoan::handle(&broker.state, size)
        }

        pub(super) fn backlog(broker, host: AnyHost) -> Result<Backlog> {
            Ok(Backlog::create(OwnBacklog::new(&broker, Arc::new(host))))
        }

        pub(super) fn listen_with(broker, address: &str, options: Option<pubsub_listen_options>) -> Result<Server, Failure> {
            (broker.listen)(&broker, address, options).map(Server::create)
        }

        pub fn flush(broker, timeout: Duration) -> Answer {
            broker.clone().ask(Request::Flush, timeout)
        }

        /// On an embedded broker it is a publish by no backlog's host.
        pub fn publish_confirmed(broker, channel: &[u8], data: &[u8], timeout: Duration) -> Answer {
            broker.clone().ask(publishing(channel, data)?, timeout)
        }

        /// Flushes without waiting. `done` runs exactly once: on the link's own thread, where it may
        /// wait, or on this one if no server is needed. It must not panic, and keeps no broker open.
        pub fn flush_then(broker, timeout: Duration, done: Completion) -> () {
            broker.clone().ask_then(Request::Flush, timeout, done);
        }

        /// Like `flush_then`, but refusals and losses are left for a flush to tell.
        pub fn when_idle(broker, timeout: Duration, done: Completion) -> () {
            broker.clone().ask_then(Request::Idle, timeout, done);
        }

        /// `done` is as in `flush_then`.
        pub fn publish_confirmed_then(broker, channel: &[u8], data: &[u8], timeout: Duration, done: Completion) -> () {
            match publishing(channel, data) {
                Ok(request) => broker.clone().ask_then(request, timeout, done),
                Err(error) => done(Err(error.into())),
            }
        }

        /// On a bus, gives what a confirmed publish to `channel` would count. `done` is as in `flush_then`.
        pub fn count_then(broker, channel: &[u8], timeout: Duration, done: Completion) -> () {
            match limits::CHANNEL.check(channel.len()) {
                Ok(()) => broker.clone().ask_then(Request::Count(channel), timeout, done),
                Err(error) => done(Err(error.into())),
            }
        }

        pub(super) fn set_status_hook(broker, hook: Option<Function<(Status, String)>>) -> Result<()> {
            let hook = hook.map(|hook| Arc::new(move |status, cause: &str| hook.call((status, cause.into()))) as _);
            broker.clone().set_status_hook(hook);
            Ok(())
        }

        pub fn link_state(broker) -> LinkState {
            match broker.status() {
                None => LinkState::Embedded,
                Some(Status::Connected) => LinkState::Connected,
                Some(Status::Disconnected) => LinkState::Disconnected,
            }
        }

        /// How many publishes the server has yet to acknowledge.
        pub fn pending(broker) -> usize {
            broker.pending()
        }

        pub fn rejoin(broker) -> Result<(), Failure> {
            broker.rejoin()
        }

        pub fn members(broker) -> Result<Option<usize>> {
            Ok(broker.members())
        }

        pub fn stream(broker, name: &[u8], options: crate::StreamOptions) -> Result<Stream, Failure> {
            broker.stream(name, options).map(Stream::create)
        }

        /// Each name is the payload of an entry.
        pub fn streams(broker, pattern: &[u8]) -> Result<Found, Failure> {
            stream_calls::names(&broker, pattern).wait()
        }

        /// `done` is as in [`stream_calls`].
        pub fn streams_then(broker, pattern: &[u8], done: Done<Found>) -> () {
            stream_calls::names(&broker, pattern).then(move |outcome| done.call(outcome));
        }

        pub fn presence(broker, room: &[u8]) -> Result<Presence, Failure> {
            broker.presence(room).map(Presence::create)
        }

        /// Gives them as JSON.
        pub fn peers(broker, timeout: Duration) -> Result<String, Failure> {
            Ok(crate::peers::to_json(&broker.clone().peers(timeout)?))
        }

        /// `done` runs exactly once, on this thread or on one that may run user code. It must not panic.
        pub fn peers_then(broker, timeout: Duration, done: Done<String>) -> () {
            broker.clone().peers_then(timeout, Box::new(move |peers| done.call(peers.map(|it| crate::peers::to_json(&it)))));
        }

        pub(super) fn request(broker, channel: &[u8], data: Data<'_>, timeout: Duration) -> Result<OwnedMessage, Failure> {
            broker.clone().request(channel, data.payload()?, timeout)
        }

        /// Sends a request or a gather, and does not wait for replies.
        pub fn call(broker, channel: &[u8], data: Data<'_>, whom: Whom, timeout: Duration) -> Result<Call, Failure> {
            broker.clone().call(channel, data.payload()?, whom, timeout).map(OwnCall::handle)
        }

        pub(super) fn serve_with(broker, channel: &[u8], options: MailboxOptions, handler: Handler) -> Result<Service, Failure> {
            let handler = Arc::new(handler);
            let own = handler.clone();
            let handle = move |responder: &Arc<_>, request, to| own.call((request, OwnReply::handle(responder, to)));
            let service = broker.clone().serve_with(channel, bounded(options)?, handle)?;
            Ok(OwnService::handle(service, handler))
        }

        pub fn link_totals(broker) -> Result<LinkTotals> {
            Ok(broker.link_totals())
        }
    }
}

fn bounded(options: MailboxOptions) -> Result<MailboxOptions> {
    if options.max_bytes == 0 { Err(Error::Invalid) } else { Ok(options) }
}

fn publishing<'a>(channel: &'a [u8], data: &'a [u8]) -> Result<Request<'a>> {
    limits::CHANNEL.check(channel.len())?;
    limits::PAYLOAD.check(data.len())?;
    Ok(Request::Publish { channel, data })
}

impl Free for crate::Publisher {}

calls! {
    impl crate::Publisher {
        /// It is in C's terms, so that `pubsub_publisher_publish` only has to jump here.
        pub(super) fn publish_for_c(publisher, channel: Bytes<'_>, data: Bytes<'_>) -> i64 {
            code(
                #[inline(always)]
                || {
                    let (channel, data) = (channel.within(limits::CHANNEL)?, data.within(limits::PAYLOAD)?);
                    // SAFETY: only `pubsub_publisher_publish` calls this, and it is for one thread at a time.
                    unsafe { crate::Publisher::publish_at(&raw const *publisher, channel, data) }
                },
            )
        }
    }
}

pub(crate) struct OwnClient {
    client: crate::Client,
    id: Option<ClientId>,
    /// They end as the client closes. Few clients have any, so they take little room until then.
    watches: OnceLock<Box<Lock<Vec<PresenceWatch>>>>,
}

impl OwnClient {
    fn handle(client: crate::Client, id: Option<ClientId>) -> Client {
        Client::create(Self { client, id, watches: OnceLock::new() })
    }

    fn end_watches(&self) {
        drop(self.watches.get().map(|watches| std::mem::take(&mut *watches.lock())));
    }
}

impl ClientId {
    fn of(callback: &Callback) -> Option<Self> {
        Some(Self(callback.data.pointer().addr()))
    }
}

impl Deref for OwnClient {
    type Target = crate::Client;

    #[inline(always)]
    fn deref(&self) -> &crate::Client {
        &self.client
    }
}

impl AsRef<crate::Client> for Owner<OwnClient> {
    fn as_ref(&self) -> &crate::Client {
        &self.0
    }
}

impl Free for OwnClient {
    fn free(owner: Owner<Self>, wait: bool) -> i64 {
        if crate::Client::free_owner(owner, wait) == Freed::Done { 0 } else { PUBSUB_DEFERRED.into() }
    }
}

calls! {
    impl OwnClient {
        /// `None` for a mailbox.
        pub fn id(client) -> Option<ClientId> {
            client.id
        }

        pub fn subscribe(client, kind: Kind, name: &[u8]) -> Result<usize> {
            client.subscribe_to(kind, name)
        }

        pub fn unsubscribe(client, kind: Kind, name: &[u8]) -> Result<usize> {
            client.unsubscribe_from(kind, name)
        }

        /// Leaves every channel, or else every pattern of both kinds.
        pub fn unsubscribe_all(client, kind: Kind) -> Result<usize> {
            client.unsubscribe_from_all(kind)
        }

        pub(super) fn visit_names(client, kind: Kind, visitor: Visitor<'_>) -> Result<usize> {
            let names = client.names(kind);
            Ok(visitor.list(&names))
        }

        /// Has the client get the room's events, until it is closed.
        pub fn watch(client, room: &Presence) -> Result<(), Failure> {
            let watch = room.own().ok_or(Error::Invalid)?.watch_with(&client)?;
            client.watches.get_or_init(Box::default).lock().push(watch);
            Ok(())
        }

        pub fn requester(client) -> Result<Requester, Failure> {
            client.requester().map(Requester::create)
        }

        pub fn serve(client, channel: &[u8]) -> Result<Responder, Failure> {
            client.serve(channel).map(Responder::create)
        }

        pub fn dropped(client) -> Result<usize> {
            Ok(client.dropped().try_into().unwrap_or(usize::MAX))
        }

        /// Counts messages that a binding had taken, and never delivered.
        pub fn count_dropped(client, count: u64) -> () {
            client.count_dropped(count);
        }

        pub fn gaps(client) -> Result<usize> {
            Ok(client.gaps().try_into().unwrap_or(usize::MAX))
        }

        pub fn overflowed(client) -> Result<bool> {
            Ok(client.overflowed())
        }

        /// Whether it is a member whose work would go on if that many of its group's members in this broker left.
        pub fn has_successor(client, leaving: usize) -> Result<bool> {
            Ok(client.broker().has_successor(client.state(), leaving))
        }

        pub fn queued(client) -> Result<Queued> {
            Ok(client.queued())
        }

        /// Tells the broker's error hook that the client's owner could not handle `message`.
        pub(super) fn report(client, failure: Failure, message: &Message) -> Result<()> {
            client.report(&failure, message);
            Ok(())
        }

        pub(super) fn set_loss_hook(client, hook: ErrorHook) -> () {
            client.set_loss_hook(Some(hook.into_hook()));
        }

        pub fn flush(client, timeout: Duration) -> Result<(), Failure> {
            client.flush(timeout)
        }

        /// `done` is as in the broker's `flush_then`.
        pub fn flush_then(client, timeout: Duration, done: Completion) -> () {
            client.flush_then(timeout, done);
        }

        /// Never waits. What is in a mailbox stays readable.
        pub fn close(client) -> () {
            client.end_watches();
            client.close();
        }

        /// Closes the client and drops its callback, as [`crate::Client::free`] does, or without `wait` as
        /// `free_nowait` does. It may be called again, and from several threads.
        pub fn retire(client, wait: bool) -> Freed {
            client.end_watches();
            client.retire(wait)
        }

        /// It is in C's terms, so that `pubsub_receive` only has to jump here. A timeout of -1 waits for ever.
        pub(super) fn receive_for_c(client, timeout_ns: i64, batch: Batch<'_>) -> i64 {
            code(|| {
                let (most, store) = batch.open()?;
                client.take_messages(args::timeout(timeout_ns, Duration::from_nanos)?, most, store)
            })
        }

        /// Like `receive_for_c`, for `pubsub_poll`.
        pub(super) fn poll_for_c(client, timeout_ms: i64, most: usize, callback: Borrowed) -> i64 {
            code(|| {
                let timeout = args::timeout(timeout_ms, Duration::from_millis)?;
                client.poll_with(timeout, most, |message| callback.call(message))
            })
        }

        /// The hook is given how many messages were missed, if that is known.
        pub(super) fn set_gap_hook(client, hook: Option<Function<Option<u64>>>) -> Result<()> {
            client.set_gap_hook(hook.map(|hook| Arc::new(move |missed| hook.call(missed)) as _));
            Ok(())
        }

        pub fn fd(client) -> Result<RawFd> {
            client.raw_fd()
        }

        pub(super) fn wake_with(client, wake: Function<()>) -> Result<()> {
            client.add_waker(Some(&Arc::new(wake).into()), true)
        }
    }
}

impl Free for OwnBacklog {}

calls! {
    impl OwnBacklog {
        pub(super) fn client_with_callback(backlog, options: MailboxOptions, callback: Callback) -> Result<Client> {
            let id = ClientId::of(&callback);
            Ok(OwnClient::handle(backlog.client(bounded(options)?.for_callback()?, callback), id))
        }

        /// It gives a code, because copying a `Result` that has just been written stalls the processor.
        pub(super) fn publish_for_code(backlog, channel: &[u8], data: &[u8], note: usize, nested: bool) -> i64 {
            code(#[inline(always)] || backlog.publish(channel, data, note, nested))
        }

        /// After `NoRoom` the host is told when to retry.
        pub fn publish_with(backlog, channel: &[u8], data: &[u8], options: PublishOptions) -> Result<Published> {
            backlog.publish_with(Envelope::new(channel, data), &options)
        }

        /// As the broker's.
        pub fn loan(backlog, size: usize) -> Result<Loan> {
            OwnLoan::handle(&backlog.broker, size)
        }

        /// As `publish_with`, for the first `used` bytes of a loan, which ends if they are sent.
        pub fn publish_loan(backlog, channel: &[u8], loan: &Loan, used: usize, options: PublishOptions) -> Result<Published> {
            let publish = |envelope: Envelope<'_>| backlog.publish_with(envelope, &options);
            let is_sent = |outcome: &Published| matches!(outcome, Published::Sent(_) | Published::Queued(_));
            // SAFETY: a script that writes meanwhile spoils its own message, whose bytes we only copy.
            unsafe { loan.own().ok_or(Error::Invalid)?.lent.publish((channel, used), publish, is_sent) }
        }

        /// Runs the callbacks of the publishes that were made with `nested`.
        pub fn run_nested(backlog) -> () {
            backlog.run_nested();
        }

        /// Runs about `most` waiting callbacks, each message as an outermost publish. Returns whether to
        /// call again; if not, the host is woken when there is more. A callback can end it sooner, with
        /// [`STOP_DRAIN`](crate::broker::STOP_DRAIN).
        pub fn drain(backlog, most: usize) -> bool {
            backlog.drain(most)
        }

        /// `run` is given a client's id, and the address and the number of its messages.
        pub(super) fn drain_with(backlog, most: usize, run: Function<(usize, (*const c_void, usize)), usize>) -> bool {
            backlog.drain_in_runs(most, |data, messages| run.call((data.addr(), (messages.as_ptr().cast(), messages.len()))))
        }

        /// The position of the last message that has come to the broker.
        pub fn position(backlog) -> Result<u64> {
            Ok(backlog.position())
        }

        /// Whether the callbacks have had all that came up to `position`, or with `u64::MAX` all that there is. If not,
        /// the host is told to retry when the next drain ends.
        pub fn has_run(backlog, position: u64) -> bool {
            backlog.has_run(position)
        }

        /// Gives the host the reports that wait, on this thread and without a drain.
        pub fn tell_host(backlog) -> () {
            backlog.tell_host();
        }

        pub(super) fn visit_receivers(backlog, channel: &[u8], visitor: Visitor<'_>) -> Result<bool> {
            let mut visitor = visitor;
            limits::CHANNEL.check(channel.len())?;
            Ok(backlog.resolve(channel, |data, pattern| _ = visitor.show((pattern, data.addr()))))
        }

        /// Adds publishes that the host delivered by itself, along a resolved route, to the totals.
        pub fn count(backlog, published: u64, matched: u64) -> () {
            backlog.count(published, matched);
        }
    }
}

impl Free for OwnServer {}

calls! {
    impl OwnServer {
        /// `None` on a Unix socket.
        pub fn port(server) -> Option<u16> {
            server.port()
        }

        pub(super) fn totals_for_c(server) -> Result<pubsub_server_totals> {
            Ok(listener::totals(&server))
        }

        /// Waits until the address is free.
        pub fn close(server) -> () {
            server.close();
        }
    }
}
