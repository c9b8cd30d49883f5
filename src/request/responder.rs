//! Serving a channel with any client.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::desk::Desk;
use super::payload::Payload;
use super::wire::{self, Standing, Trailer, Word};
use crate::broker::transport::{self, Answer, Completion};
use crate::broker::{self, BrokerState, ClientState, Origin};
#[cfg(feature = "redis")]
use crate::group::dealer;
use crate::presence::{Joined, Presence};
use crate::routes::Kind;
use crate::stream::reply::Reply;
use crate::sync::{Deadline, Lock, Parker, ThreadId};
use crate::{Client, Error, Failure, Message, Result};

/// A server on Redis waits this long for its group's dealer before it lets requesters see it. A frozen dealer must not
/// keep it from starting, and the group has the channel already.
const WAIT_FOR_DEALER: Duration = Duration::from_secs(2);

/// Numbers the accepted requests of all responders, so that a responder refuses another responder's [`ReplyTo`].
static ACCEPTED: AtomicU64 = AtomicU64::new(0);

/// Answers the requests that come to one client, at any time and from any thread. Most programs want
/// [`Broker::serve`](crate::Broker::serve), which has a thread of its own.
///
/// Dropping it [stops](Self::stop) it, and the requests that it has not answered fail with [`Error::Connection`].
///
/// ```
/// let broker = pubsub::Broker::new();
/// let mailbox = broker.mailbox(Default::default());
/// let responder = mailbox.serve("echo")?;
/// let asker = std::thread::spawn(move || broker.request("echo", "hello", std::time::Duration::MAX));
/// let message = mailbox.receive()?;
/// let request = responder.accept(&message).unwrap();
/// responder.reply(request.reply_to, request.data)?;
/// assert_eq!(asker.join().unwrap()?.data(), b"hello");
/// # Ok::<(), pubsub::Failure>(())
/// ```
pub struct Responder(pub(super) Arc<Post>);

/// A request that a [`Responder`] has accepted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// The channel that is served.
    pub channel: &'a [u8],
    /// The payload.
    pub data: &'a [u8],
    /// The value to pass to [`Responder::reply`] or [`Responder::fail`].
    pub reply_to: ReplyTo,
}

/// Stands for one request that has yet to be answered. The number means something only to its responder, and is not 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct ReplyTo(pub u64);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Open,
    /// It has left its group.
    Stopped,
    /// It accepts nothing more, and leaves the roster with its last answer.
    Finishing,
    Left,
}

struct State {
    phase: Phase,
    unanswered: HashMap<ReplyTo, Trailer>,
    /// How many accepted requests are unanswered, or have an answer that is still being sent.
    unfinished: usize,
    /// Its entry in the roster, once its subscriptions hold, or why they do not.
    entry: Option<Result<Arc<Joined>, Failure>>,
    /// As [`Standing::losses`].
    losses: u8,
    /// The only thread that can run its handler, if that is known.
    thread: Option<ThreadId>,
    /// Whether its reader calls [`Post::finish`] once the client has closed and is empty.
    will_finish: bool,
    /// The closing broker, which waits for the last answer.
    closer: Option<Parker>,
}

/// One server of one channel.
pub(super) struct Post {
    desk: Arc<Desk>,
    broker: Arc<BrokerState>,
    client: Arc<ClientState>,
    pub served: Box<[u8]>,
    room: Presence,
    pub number: u64,
    state: Lock<State>,
    /// The requests that it has prefetched, whose requesters have yet to be told so.
    held: Option<Arc<Lock<Vec<Trailer>>>>,
}

fn unless_late(answer: Answer) -> Result<(), Failure> {
    answer.err().filter(|failure| failure.error() != Error::Timeout).map_or(Ok(()), Err)
}

impl Client {
    /// Makes this client a server of `channel`. The client must be in no group, and be used for nothing else. This call
    /// never waits, so on Redis requesters see the server a little later: see [`Responder::flush`].
    pub fn serve(&self, channel: impl AsRef<[u8]>) -> Result<Responder, Failure> {
        let (broker, client, served) = (self.broker(), self.state(), channel.as_ref());
        if client.group().is_some() || client.options().latest || client.options().realtime {
            return Err(Failure::new(
                Error::Invalid,
                "a server serves one channel, and takes no group, latest or realtime",
            ));
        }
        let (to_one, to_all) = (wire::channel_of(wire::TO_ONE, served)?, wire::channel_of(wire::TO_ALL, served)?);
        let state = State {
            phase: Phase::Open,
            unanswered: HashMap::new(),
            unfinished: 0,
            entry: None,
            losses: 0,
            thread: None,
            will_finish: false,
            closer: None,
        };
        let responder = Responder(Arc::new(Post {
            desk: Desk::of(broker)?,
            broker: broker.clone(),
            client: client.clone(),
            served: served.into(),
            room: Presence::private(broker, &wire::room_of(served)),
            number: broker::unique_word() | 1,
            state: Lock::new(state),
            held: (client.options().prefetch > 1).then(Arc::default),
        }));
        let post = responder.0.clone();
        post.desk.add_post(&post);
        if let Some(held) = post.held.clone() {
            let note = move |payload: &[u8]| held.lock().extend(Trailer::split(payload).map(|(_, trailer)| trailer));
            client.set_on_taken(Some(Arc::new(note)));
        }
        self.subscribe(&to_all)?;
        self.subscribe_in_group(&to_one, Kind::Channel, &to_one)?;
        #[cfg(feature = "redis")]
        dealer::track(broker, client, Arc::<Post>::downgrade(&post));
        post.subscribed(Duration::MAX).then(move |outcome| drop(post.enter(outcome)));
        Ok(responder)
    }
}

impl Responder {
    /// Waits until requesters everywhere can see this server. Only on Redis does that take any time.
    pub fn flush(&self, timeout: Duration) -> Result<(), Failure> {
        let (Post { broker, client, room, .. }, start) = (&*self.0, Instant::now());
        broker.transport().map_or(Ok(0), |it| it.ask(transport::Request::Subscriptions(client), timeout))?;
        broker.dealer().map_or(Ok(()), |dealer| unless_late(dealer.flush(client.group(), WAIT_FOR_DEALER)))?;
        self.0.enter(Ok(()))?;
        room.flush(timeout.saturating_sub(start.elapsed()))
    }

    /// Like [`flush`](Self::flush), without waiting. `done` must not wait either.
    #[allow(dead_code, reason = "only event loops cannot wait")]
    pub(crate) fn flush_then(&self, timeout: Duration, done: Completion) {
        let (post, start) = (self.0.clone(), Instant::now());
        let listed = self.0.subscribed(timeout).and_then(move |()| match post.enter(Ok(())) {
            Ok(()) => post.room.begin_flush(timeout.saturating_sub(start.elapsed())),
            failure => Reply::Ready(failure),
        });
        listed.then(|outcome| done(outcome.map(|()| 0)));
    }

    /// Says that only the calling thread runs this server's handler. A blocking request from that thread, which nobody
    /// else could answer, then fails at once.
    pub fn bind_to_this_thread(&self) {
        self.0.state.lock().thread = Some(ThreadId::current());
    }

    /// Accepts a message that the client has received as a request. Call it just before handling the request. It gives
    /// `None` if the message is not a request, or the broker has closed.
    pub fn accept<'a>(&self, message: &'a Message) -> Option<Request<'a>> {
        let (post, (_, trailer)) = (&*self.0, Trailer::split(message.data())?);
        if !matches!(trailer.word, Word::Request | Word::Gather) {
            return None;
        }
        let mut state = post.state.lock();
        if state.phase == Phase::Left {
            drop(state);
            post.notify(trailer, Word::Lost);
            return None;
        }
        state.unfinished += 1;
        let (reply_to, is_presumed) =
            (ReplyTo(ACCEPTED.fetch_add(1, Relaxed) + 1), trailer.server == post.number && state.phase == Phase::Open);
        state.unanswered.insert(reply_to, trailer);
        drop(state);
        if trailer.word == Word::Request && !is_presumed {
            post.notify(trailer, Word::Taken);
        }
        let held = post.held.as_ref().map(|held| std::mem::take(&mut *held.lock())).unwrap_or_default();
        held.into_iter().filter(|other| *other != trailer).for_each(|other| post.notify(other, Word::Held));
        let (channel, data) = wire::contents(message);
        Some(Request { channel, data, reply_to })
    }

    /// Answers a request. It never waits for the requester. A second answer gives [`Error::Invalid`]. If the reply cannot
    /// be sent, as when it is too large, the requester is told why.
    pub fn reply<'a>(&self, to: ReplyTo, data: impl Into<Payload<'a>>) -> Result<()> {
        self.0.answer(to, Word::Reply, data.into())
    }

    /// Like [`reply`](Self::reply), but the request fails with [`Error::Remote`] and this text.
    pub fn fail(&self, to: ReplyTo, text: &str) -> Result<()> {
        self.0.answer(to, Word::Failed, text.into())
    }

    /// Takes no more requests, and hands those that it has not begun back to the other servers. Those that it has
    /// accepted can still be answered.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// How many requests have been accepted and not answered.
    pub fn unanswered(&self) -> usize {
        self.0.state.lock().unfinished
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.0.stop();
        self.0.give_up();
        self.0.leave();
        self.0.desk.remove_post(&self.0);
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("channel", &String::from_utf8_lossy(&self.0.served)).finish_non_exhaustive()
    }
}

impl Post {
    /// Completes once the client's subscriptions hold for every publisher.
    fn subscribed(&self, timeout: Duration) -> Reply<()> {
        let (broker, client) = (self.broker.clone(), self.client.clone());
        Reply::later(move |done| {
            let Some(transport) = broker.transport() else { return done(Ok(())) };
            let (own, group) = (broker.clone(), client.group());
            let then = move |answer: Answer| match own.dealer().filter(|_| answer.is_ok()) {
                Some(dealer) => dealer.flush_then(group, WAIT_FOR_DEALER, Box::new(|it| done(unless_late(it)))),
                None => done(answer.map(drop)),
            };
            transport.ask_then(transport::Request::Subscriptions(&client), timeout, Box::new(then));
        })
    }

    fn standing(&self, state: &State) -> [u8; 3] {
        Standing { is_stopped: state.phase > Phase::Open, echoes: self.client.echoes(), losses: state.losses }
            .to_bytes()
    }

    /// Joins the roster, unless it has or the subscriptions have failed.
    fn enter(&self, subscribed: Result<(), Failure>) -> Result<(), Failure> {
        let mut state = self.state.lock();
        if state.entry.is_none() && state.phase == Phase::Open {
            let join = |()| self.room.join(self.number.to_le_bytes(), self.standing(&state));
            state.entry = Some(subscribed.and_then(join).map(Arc::new));
        }
        let outcome = state.entry.clone().map_or(Err(Error::Closed.into()), |entry| entry.map(drop));
        drop(state);
        self.desk.existing_roster(&self.served).inspect(|roster| roster.mark_stale());
        outcome
    }

    /// Updates this server's entry in the roster, so that requesters see its standing.
    fn announce(&self) {
        let state = self.state.lock();
        if let Some(Ok(entry)) = &state.entry {
            // An entry that cannot be changed has left, or is about to.
            drop(entry.update(self.standing(&state)));
        }
        drop(state);
        self.desk.existing_roster(&self.served).inspect(|roster| roster.mark_stale());
    }

    fn send(&self, to: Trailer, word: Word, data: Payload<'_>) -> Result<()> {
        self.desk.check()?;
        let (channel, trailer) = (wire::inbox_channel(to.inbox), Trailer { server: self.number, word, ..to });
        data.send(&self.broker, &channel, trailer, |envelope| broker::publish(&self.broker, &Origin::PLAIN, envelope))
            .map(drop)
    }

    /// Tells a requester how its request stands. If this cannot be sent, the request is left to its timeout.
    fn notify(&self, to: Trailer, word: Word) {
        let _ = self.send(to, word, "".into());
    }

    fn answer(&self, to: ReplyTo, word: Word, data: Payload<'_>) -> Result<()> {
        self.desk.check()?;
        let to = self.state.lock().unanswered.remove(&to).ok_or(Error::Invalid)?;
        let outcome = self.send(to, word, data).inspect_err(|error| {
            let _ = self.send(to, Word::Failed, (&format!("the reply could not be sent: {error}")).into());
        });
        let mut state = self.state.lock();
        state.unfinished -= 1;
        if state.unfinished == 0 && state.phase == Phase::Finishing {
            drop(state);
            self.finish();
        }
        outcome
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        if state.phase > Phase::Open || self.desk.check().is_err() {
            return;
        }
        state.phase = Phase::Stopped;
        let unsaid: Vec<_> = state.unanswered.values().filter(|it| it.server == self.number).copied().collect();
        drop(state);
        // This fails only if the client has closed, which has ended its subscriptions anyway.
        let _ = self.broker.unsubscribe_all(&self.client, Kind::Channel);
        unsaid.into_iter().for_each(|request| self.notify(request, Word::Taken));
        self.announce();
    }

    /// Makes a closing broker wait for [`finish`](Self::finish), since the server's reader may be about to accept a
    /// request.
    pub fn promise_to_finish(&self) {
        self.state.lock().will_finish = true;
    }

    /// Its reader will accept nothing more, so it may leave as soon as all is answered.
    pub fn finish(&self) {
        self.stop();
        let mut state = self.state.lock();
        if state.phase == Phase::Stopped {
            state.phase = Phase::Finishing;
        }
        if state.unfinished == 0 {
            drop(state);
            self.leave();
        }
    }

    /// Tells the requesters who still wait that no reply will come.
    fn give_up(&self) {
        let unanswered = std::mem::take(&mut self.state.lock().unanswered);
        unanswered.into_values().for_each(|request| self.notify(request, Word::Lost));
    }

    fn leave(&self) {
        let mut state = self.state.lock();
        state.phase = Phase::Left;
        let (entry, closer) = (state.entry.take(), state.closer.take());
        drop(state);
        if entry.is_some() && self.desk.check().is_ok() {
            self.desk.after_traffic(move || drop(entry));
        }
        closer.inspect(Parker::wake);
    }

    /// For a closing broker: lets a handler on another thread finish, and then leaves.
    pub fn close(&self, deadline: Deadline) {
        let (parker, mut state) = (Parker::default(), self.state.lock());
        let is_at_work = state.will_finish || (state.thread.is_some() && state.unfinished > 0);
        if is_at_work && state.thread != Some(ThreadId::current()) && state.phase < Phase::Left {
            state.closer = Some(parker.clone());
            if !state.will_finish {
                state.phase = Phase::Finishing;
            }
            drop(state);
            parker.sleep(deadline);
            state = self.state.lock();
        }
        state.phase = Phase::Left;
        drop(state);
        self.give_up();
        // The broker's entries all leave next, and must not overtake the replies.
        let link =
            self.broker.transport().filter(|link| link.pending() > 0 && link.status() == crate::Status::Connected);
        drop(link.map(|link| link.ask(transport::Request::Idle, deadline.left().unwrap_or(Duration::MAX))));
    }

    /// Closes the client.
    pub fn dismiss(&self) {
        self.broker.dismiss(&self.client, Error::Closed);
    }

    /// Whether it takes this broker's requests, and its handler cannot run while the calling thread waits.
    pub fn needs_this_thread(&self) -> bool {
        let is_drained_here = self.client.mailbox().is_err() && self.client.cursor.readers.last_is_this_thread();
        let state = self.state.lock();
        state.phase == Phase::Open
            && self.client.echoes()
            && (is_drained_here || state.thread == Some(ThreadId::current()))
    }
}

#[cfg(feature = "redis")]
impl dealer::Tracker for Post {
    fn origin(&self, payload: &[u8]) -> Option<u64> {
        Trailer::split(payload).map(|(_, trailer)| trailer.origin)
    }

    fn lost(&self, payload: Option<&[u8]>) {
        match payload {
            Some(payload) => Trailer::split(payload).into_iter().for_each(|(_, it)| self.notify(it, Word::Lost)),
            None => {
                let mut state = self.state.lock();
                state.losses = state.losses % u8::MAX + 1;
                drop(state);
                self.announce();
            }
        }
    }
}
