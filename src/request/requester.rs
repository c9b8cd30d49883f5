//! Asking without waiting.
//!
//! Invariant: a request ends only in [`Requester::settle`]. What another thread learns, such as a death or a timeout,
//! it posts to the client as an [`Event`], so that it never overtakes a reply that had come before.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::desk::Desk;
use super::payload::Payload;
use super::pending::{Awaited, End, Pending, Progress, Whom};
use super::roster::{Change, Roster, Ticket};
use super::wire::{self, Trailer, Word};
use crate::broker::transport::{Answer, Request};
use crate::broker::{self, BrokerState, Origin, PublishOptions, Published, Subscription, SubscriptionRef};
use crate::log::Span;
use crate::message::Envelope;
use crate::routes::{Kind, Subscriber};
use crate::sync::{Lock, Thread};
use crate::{Client, Error, Failure, MailboxOptions, Message, Overflow, OwnedMessage, Result};

/// Deadlines are looked at no more often than this, since each look goes through all the requests.
const TICK: Duration = Duration::from_millis(2);

/// On Redis, once a request has waited this long, the clerk checks that its servers are still connected.
#[cfg(feature = "redis")]
const PROBE: Duration = Duration::from_millis(100);

/// Makes requests without waiting, and finds their replies among the messages of one client. It suits an event loop.
/// Most programs want [`Broker::request`](crate::Broker::request) instead.
///
/// Dropping it cancels its requests.
///
/// ```
/// use pubsub::{Broker, Requester, Whom};
///
/// let broker = Broker::new();
/// let _service = broker.serve("ping", Default::default(), |_| Ok::<_, String>("pong"))?;
/// let mailbox = broker.mailbox(Requester::OPTIONS);
/// let requester = mailbox.requester()?;
/// requester.start(1, b"ping", "".into(), Whom::One, std::time::Duration::MAX)?;
/// while requester.pending() > 0 {
///     requester.settle(&*mailbox.receive()?, |progress| assert_eq!(progress.reply, Some(&b"pong"[..])));
/// }
/// # Ok::<(), pubsub::Failure>(())
/// ```
pub struct Requester(pub(super) Arc<Inbox>);

pub(super) enum Event {
    /// A deadline has passed.
    Due,
    Change(Arc<Change>),
    /// The client has missed messages.
    Gap,
    /// A request has ended without being sent.
    Unsendable(u64, End),
    Closed,
}

/// A request that cannot be sent yet.
struct Kept {
    message: OwnedMessage,
    /// The look at the roster that it waits for.
    ticket: Ticket,
}

#[derive(Default)]
struct State {
    /// The number in the name of the inbox's channel.
    number: u64,
    /// Whether a request has ended without its answer, which may still come to that channel.
    expects_late_replies: bool,
    pending: HashMap<u64, Pending>,
    /// By the roster's address and the request's id, so that a full channel holds up no other.
    kept: BTreeMap<(usize, u64), Kept>,
    events: VecDeque<Event>,
    /// When the clerk is to post [`Event::Due`].
    alarm: Option<Instant>,
    /// When it is to ask Redis whether the servers that keep requests waiting are still connected.
    #[cfg(feature = "redis")]
    next_probe: Option<Instant>,
    /// How subscribing to the inbox has ended. Nothing is sent before it has.
    subscribed: Option<Result<(), Failure>>,
}

pub(super) struct Inbox {
    pub desk: Arc<Desk>,
    broker: Arc<BrokerState>,
    /// The subscription through which events are posted. No publish reaches it.
    subscription: Arc<Subscription>,
    state: Lock<State>,
}

impl Client {
    /// Makes this client the inbox of a new [`Requester`]. It must have been made with [`Requester::OPTIONS`], and be used
    /// for nothing else.
    pub fn requester(&self) -> Result<Requester, Failure> {
        let (broker, client) = (self.broker(), self.state());
        if client.options().policy() != Overflow::DropOldest || client.holdings().lock().len() > 0 {
            return Err(Failure::new(Error::Invalid, "a requester needs a client of its own that drops its oldest"));
        }
        let desk = Desk::of(broker)?;
        if let broker::Inbox::Callback = client.inbox {
            broker::start_delivery_thread(broker)?;
        }
        let (subscription, number) = (Arc::new(Subscription::unlisted(client.clone(), b"")), broker::unique_word());
        let state = Lock::new(State { number, ..State::default() });
        let inbox = Arc::new(Inbox { desk, broker: broker.clone(), subscription, state });
        inbox.subscribe(number)?;
        inbox.desk.inboxes.lock().insert(Arc::as_ptr(&inbox).addr(), Arc::downgrade(&inbox));
        let for_gaps = Arc::downgrade(&inbox);
        self.on_gap(move |_| _ = for_gaps.upgrade().inspect(|inbox| inbox.post(Event::Gap)));
        Ok(Requester(inbox))
    }
}

impl Requester {
    /// The options of a requester's client. It has no bound, since it gets only what was asked for, and it never makes a
    /// server wait.
    pub const OPTIONS: MailboxOptions = MailboxOptions::new().max_bytes(usize::MAX).overflow(Overflow::DropOldest);

    /// Starts a request. `id` is a number that this requester has never had. What cannot be sent yet is kept, and sent in
    /// the order of the ids. No [`Progress`] follows a failure.
    pub fn start(
        &self,
        id: u64,
        channel: &[u8],
        data: Payload<'_>,
        whom: Whom,
        timeout: Duration,
    ) -> Result<(), Failure> {
        self.0.desk.check()?;
        let deadline = self.0.start(id, self.0.desk.roster(channel)?, data, whom, timeout)?;
        self.0.set_alarm(deadline).inspect_err(|_| self.cancel(id)).map_err(Into::into)
    }

    /// Forgets a request. A server that has it, or is yet to take it, still runs it. While no request is pending, the
    /// client need not be read, since late replies do not pile up in it.
    pub fn cancel(&self, id: u64) {
        if self.0.cancel(id) {
            self.0.state.lock().expects_late_replies = true;
            self.0.shut_out_late_replies();
        }
    }

    /// How many requests have yet to end.
    pub fn pending(&self) -> usize {
        self.0.pending()
    }

    /// Takes in one message that the requester's client has received, and calls `visit` with the news of each request
    /// that the message affects. Every message of the client must be passed here, in order.
    pub fn settle(&self, message: &Message, mut visit: impl FnMut(Progress<'_>)) {
        let Some((data, Trailer { id, server, word, .. })) = Trailer::split(message.data()) else { return };
        let mut state = self.0.state.lock();
        if word == Word::Event {
            let event = state.events.pop_front();
            drop(state);
            event.into_iter().for_each(|event| self.0.act_on(event, &mut visit));
            return self.0.shut_out_late_replies();
        }
        let Some((is_reply, end)) = state.pending.get_mut(&id).map(|it| it.hear(server, word, data)) else { return };
        let (ended, expects_late_replies) = (end.as_ref().map(|_| state.remove(id)), state.expects_late_replies);
        drop((state, ended));
        if expects_late_replies {
            self.0.shut_out_late_replies();
        }
        if is_reply || end.is_some() {
            visit(Progress { id, reply: is_reply.then_some(data), end });
        }
    }
}

impl Drop for Requester {
    fn drop(&mut self) {
        self.0.desk.inboxes.lock().remove(&Arc::as_ptr(&self.0).addr());
    }
}

impl fmt::Debug for Requester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Requester").field("pending", &self.pending()).finish_non_exhaustive()
    }
}

impl State {
    /// Forgets a request. The caller is to drop the result only once the lock is free.
    fn remove(&mut self, id: u64) -> Option<(Pending, Option<Kept>)> {
        let pending = self.pending.remove(&id)?;
        if self.pending.capacity() > 8 * self.pending.len().max(64) {
            self.pending.shrink_to(2 * self.pending.len());
        }
        let kept = self.kept.remove(&(pending.roster.address(), id));
        Some((pending, kept))
    }

    /// The first request that is kept for this roster, or for one at a later address.
    fn first_kept_from(&self, roster: usize) -> Option<(usize, u64)> {
        self.kept.range((roster, 0)..).next().map(|(key, _)| *key)
    }
}

impl Inbox {
    pub fn pending(&self) -> usize {
        self.state.lock().pending.len()
    }

    /// Returns whether the request had been sent.
    fn cancel(&self, id: u64) -> bool {
        let forgotten = self.state.lock().remove(id);
        forgotten.is_some_and(|(pending, _)| pending.is_sent())
    }

    /// Subscribes to the channel with this number. Requests are kept until that holds.
    fn subscribe(self: &Arc<Self>, number: u64) -> Result<()> {
        let (client, this) = (&self.subscription.client, Arc::downgrade(self));
        self.broker.subscribe(client, Kind::Channel, &wire::inbox_channel(number))?;
        let subscribed = move |answer: Answer| _ = this.upgrade().inspect(|inbox| inbox.note_subscribed(answer));
        match self.broker.transport() {
            Some(transport) => transport.ask_then(Request::Subscriptions(client), Duration::MAX, Box::new(subscribed)),
            None => subscribed(Ok(0)),
        }
        Ok(())
    }

    fn note_subscribed(&self, answer: Answer) {
        self.state.lock().subscribed = Some(answer.map(drop));
        self.desk.send_what_waits();
    }

    /// Nobody need read a mailbox while it has no request pending, so late replies would stay in it. This moves such an
    /// inbox to a new channel, which they do not reach, and discards those that have come.
    fn shut_out_late_replies(self: &Arc<Self>) {
        let (client, mut state) = (&self.subscription.client, self.state.lock());
        // The library's own mailboxes are always read, or are dropped with a request that fails.
        let may_go_unread = client.mailbox().is_ok() && !client.options().is_own;
        let is_idle = state.pending.is_empty() && state.subscribed == Some(Ok(())) && self.desk.check().is_ok();
        if !(is_idle && std::mem::take(&mut state.expects_late_replies) && may_go_unread) {
            return;
        }
        let number = broker::unique_word();
        (state.number, state.subscribed) = (number, None);
        drop(state);
        let unsubscribed = self.broker.unsubscribe_all(client, Kind::Channel);
        let is_event = |payload: &[u8]| Trailer::split(payload).is_some_and(|(_, it)| it.word == Word::Event);
        let has_event = |span: &Span<Subscription>| span.records.iter().any(|record| is_event(record.envelope.data));
        // No publisher waits for a mailbox that drops its oldest, so there is nobody to wake.
        drop(self.broker.log.write().retain(&client.cursor, has_event));
        if let Err(error) = unsubscribed.and_then(|_| self.subscribe(number)) {
            self.note_subscribed(Err(error.into()));
        }
    }

    /// It changes whenever the client may have missed a message.
    fn losses(&self) -> u64 {
        self.subscription.client.gaps.load(Relaxed) + self.subscription.client.cursor.dropped()
    }

    /// Sends a request, or keeps it for the clerk to send. Returns its deadline, which the caller is to watch.
    pub fn start(
        &self,
        id: u64,
        roster: Arc<Roster>,
        data: Payload<'_>,
        whom: Whom,
        timeout: Duration,
    ) -> Result<Option<Instant>, Failure> {
        self.subscription.client.check_open()?;
        let ticket = if whom == Whom::One && self.can_trust(&roster) { 0 } else { roster.look() };
        let (awaited, started) = (Awaited::Unsent(whom), Instant::now());
        let mut pending = Pending { roster: roster.clone(), awaited, timeout, started, sent_under: (0, 0) };
        let (deadline, mut state) = (pending.deadline(), self.state.lock());
        if state.pending.contains_key(&id) {
            return Err(Failure::new(Error::Invalid, format!("the requester already has a request with the id {id}")));
        }
        if state.first_kept_from(roster.address()).is_none_or(|(first, _)| first != roster.address()) {
            match self.address(&mut pending, ticket, (&state.subscribed, state.pending.is_empty())) {
                Ok(()) => {}
                Err(Err(failure)) => return Err(failure),
                Err(end) => {
                    state.pending.insert(id, pending);
                    drop(state);
                    self.post(Event::Unsendable(id, end));
                    return Ok(None);
                }
            }
        }
        let (is_sendable, server) =
            (pending.is_sent(), if let Awaited::Presumed(it) = pending.awaited { it } else { 0 });
        state.pending.insert(id, pending);
        let inbox = state.number;
        drop(state);

        let (channel, word) = match whom {
            Whom::One => (&roster.to_one, Word::Request),
            Whom::All => (&roster.to_all, Word::Gather),
        };
        let trailer = Trailer { origin: self.desk.origin, inbox, id, server, word };
        let outcome = data.send(&self.broker, channel, trailer, |envelope| {
            if is_sendable && self.publish(envelope, Duration::ZERO)?.is_none() {
                return Ok(());
            }
            let message = OwnedMessage::new(&envelope.store(&mut None)?, None);
            self.desk.call_clerk()?;
            self.keep(id, whom, Kept { message, ticket });
            self.desk.send_what_waits();
            Ok(())
        });
        outcome.inspect_err(|_| _ = self.cancel(id))?;
        #[cfg(feature = "redis")]
        if self.broker.dealer().is_some()
            && *self.state.lock().next_probe.get_or_insert(started + PROBE) == started + PROBE
        {
            // Without a clerk, a dead server is found by its heartbeats.
            let _ = self.desk.call_clerk();
        }
        Ok(deadline)
    }

    /// If it is due, checks that the servers of slow requests are still connected. Returns when to check again.
    #[cfg(feature = "redis")]
    fn probe(&self, now: Instant) -> Option<Instant> {
        let mut state = self.state.lock();
        if state.next_probe.take_if(|at| *at <= now).is_none() || state.pending.is_empty() {
            return state.next_probe;
        }
        state.next_probe = Some(now + PROBE);
        let slow = state.pending.values().filter(|pending| pending.started + PROBE <= now);
        let rosters: HashMap<_, _> = slow.map(|pending| (pending.roster.address(), pending.roster.clone())).collect();
        drop(state);
        rosters.values().for_each(|roster| roster.probe(&self.broker, self.desk.origin, now));
        Some(now + PROBE)
    }

    /// Whether a request can be sent without a new look at the roster. The roster must have a server, and the transport
    /// must know of a receiver, since a bus learns at once when the last server has closed.
    fn can_trust(&self, roster: &Roster) -> bool {
        let view = roster.view.lock();
        let (is_usable, has_local) = (view.is_usable(), view.open().any(|server| server.owner == self.desk.origin));
        drop(view);
        is_usable
            && (has_local || self.broker.transport().is_none_or(|it| it.wants(&Thread::current(), &roster.to_one)))
    }

    /// Decides whose answer a request is to wait for, if it can be sent now. It gives the end, if it never can.
    fn address(
        &self,
        pending: &mut Pending,
        ticket: Ticket,
        (subscribed, is_alone): (&Option<Result<(), Failure>>, bool),
    ) -> Result<(), End> {
        let view = pending.roster.view.lock();
        if let (Awaited::Unsent(whom), Some(subscribed), Some(looked)) =
            (&pending.awaited, subscribed, view.outcome_of(ticket))
        {
            subscribed.clone().and(looked).map_err(Err)?;
            pending.awaited = Awaited::choose(*whom, &pending.roster, &view, is_alone)?;
            pending.sent_under = (view.version, self.losses());
        }
        Ok(())
    }

    /// Publishes a request. If there is no room, it returns when to try again. The clerk is woken if there may be room sooner.
    fn publish(&self, envelope: Envelope<'_>, waited: Duration) -> Result<Option<Duration>> {
        let origin = Origin { waker: Some(&self.desk.waker), ..Origin::PLAIN };
        let options = PublishOptions { trying_for: Some(waited), ..PublishOptions::default() };
        let published = broker::publish_with(&self.broker, origin, &options, envelope)?;
        self.desk.fail_dropped(&self.broker.take_dropped_by_groups());
        Ok(match published {
            Published::NoRoom(retry_in) => Some(retry_in),
            Published::Sent(_) | Published::Queued(_) | Published::NotOwn => None,
        })
    }

    /// Keeps a request to be sent later, unless it has ended meanwhile.
    fn keep(&self, id: u64, whom: Whom, kept: Kept) {
        let state = &mut *self.state.lock();
        if let Some(pending) = state.pending.get_mut(&id) {
            pending.awaited = Awaited::Unsent(whom);
            state.kept.insert((pending.roster.address(), id), kept);
        }
    }

    /// For the clerk: does what is due, and says when to come back.
    pub fn attend(&self) -> Option<Instant> {
        let (mut next, mut from) = (None, 0);
        while let Some((roster, id)) = { self.state.lock().first_kept_from(from) } {
            if let Err(retry_in) = self.send_kept(roster, id) {
                next = next.into_iter().chain(Instant::now().checked_add(retry_in)).min();
                from = roster + 1;
            }
        }
        let now = Instant::now();
        #[cfg(feature = "redis")]
        let next = next.into_iter().chain(self.probe(now)).min();
        let mut state = self.state.lock();
        let is_due = state.alarm.take_if(|alarm| *alarm <= now).is_some() && !state.pending.is_empty();
        let next = next.into_iter().chain(state.alarm).min();
        drop(state);
        if is_due {
            self.post(Event::Due);
        }
        next
    }

    /// Tries to send a request that was kept. If it must be kept for longer, this gives when to try again.
    fn send_kept(&self, roster: usize, id: u64) -> Result<(), Duration> {
        let mut locked = self.state.lock();
        let state = &mut *locked;
        let (Some(kept), Some(pending)) = (state.kept.remove(&(roster, id)), state.pending.get_mut(&id)) else {
            return Ok(());
        };
        let Awaited::Unsent(whom) = pending.awaited else { return Ok(()) };
        let addressed = self.address(pending, kept.ticket, (&state.subscribed, false));
        // The trailer was written earlier, and may name a server, which will then send no `Taken`.
        if let (Awaited::Anybody, Some((_, Trailer { server: server @ 1.., .. }))) =
            (&pending.awaited, Trailer::split(kept.message.data()))
        {
            pending.awaited = Awaited::Presumed(server);
        }
        let (is_sendable, waited) = (pending.is_sent(), pending.started.elapsed());
        drop(locked);
        let publish = |message: &Message| {
            // SAFETY: this copy of the library made the message, and the reference lasts as long as that does.
            let stored = unsafe { message.stored.as_ref() };
            self.publish(Envelope { stored, ..Envelope::new(message.channel(), message.data()) }, waited)
        };
        let retry_in = addressed.and_then(|()| match is_sendable {
            true => publish(&kept.message).map_err(|error| Err(error.into())),
            false => Ok(Some(Duration::MAX)),
        });
        match retry_in {
            Ok(None) => {}
            Ok(Some(retry_in)) => {
                self.keep(id, whom, kept);
                return Err(retry_in);
            }
            Err(end) => self.post(Event::Unsendable(id, end)),
        }
        Ok(())
    }

    /// Has [`Event::Due`] posted by then.
    fn set_alarm(&self, time: Option<Instant>) -> Result<()> {
        let mut state = self.state.lock();
        let Some(time) = time.filter(|time| state.alarm.is_none_or(|alarm| *time < alarm)) else { return Ok(()) };
        state.alarm = Some(time);
        drop(state);
        self.desk.call_clerk()
    }

    /// Leaves an event behind the messages that the client has now. It runs no callback, and needs no server.
    pub fn post(&self, event: Event) {
        self.state.lock().events.push_back(event);
        self.post_trailer(Trailer { origin: 0, inbox: 0, id: 0, server: 0, word: Word::Event });
    }

    /// Says that no reply will come to a request, if this inbox has made it.
    pub fn fail_if_own(&self, request: Trailer) {
        if request.inbox == self.state.lock().number {
            self.post_trailer(Trailer { word: Word::Lost, ..request });
        }
    }

    fn post_trailer(&self, trailer: Trailer) {
        let to = [SubscriptionRef::of(&self.subscription)].into_iter();
        broker::post(&self.broker, to, Envelope::new(b"", &trailer.to_bytes()))
            .expect("a small message needs no chunk of its own");
    }

    fn act_on(&self, event: Event, visit: &mut dyn FnMut(Progress<'_>)) {
        match event {
            Event::Due => {
                self.expire(visit);
                let next = self.state.lock().pending.values().filter_map(Pending::deadline).min();
                // The clerk runs already, since it posted this.
                let _ = self.set_alarm(next.map(|next| next.max(Instant::now() + TICK)));
            }
            Event::Change(change) => self.end_where(|pending| pending.review(&change), visit),
            Event::Gap => self.end_where(|pending| pending.review_losses(self.losses()), visit),
            Event::Closed => self.end_where(|_| Some(Err(Error::Closed.into())), visit),
            Event::Unsendable(id, end) => {
                let removed = self.state.lock().remove(id);
                removed.into_iter().for_each(|_| visit(Progress { id, reply: None, end: Some(end.clone()) }));
            }
        }
    }

    /// Ends the requests whose time has run out.
    pub fn expire(&self, visit: &mut dyn FnMut(Progress<'_>)) {
        let now = Instant::now();
        self.end_where(|pending| pending.expire(now), visit);
    }

    fn end_where(&self, mut end: impl FnMut(&mut Pending) -> Option<End>, visit: &mut dyn FnMut(Progress<'_>)) {
        let mut state = self.state.lock();
        let mut ends: Vec<_> = state.pending.iter_mut().filter_map(|(id, it)| Some((*id, end(it)?))).collect();
        let removed: Vec<_> = ends.iter().map(|(id, _)| state.remove(*id)).collect();
        state.expects_late_replies |= !ends.is_empty();
        drop((state, removed));
        ends.sort_unstable_by_key(|(id, _)| *id);
        ends.into_iter().for_each(|(id, end)| visit(Progress { id, reply: None, end: Some(end) }));
    }
}
