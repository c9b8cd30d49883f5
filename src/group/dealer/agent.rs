//! The thread that works for all of a broker's groups, and the errands that other threads leave for it.
//!
//! Invariant: only that thread touches a seat. It runs no user code, so no handler can hold up a group.

use std::collections::VecDeque;
use std::sync::{Arc, Weak, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};

use super::echo::Unechoed;
use super::seat::Seat;
use super::wire::{self, Address, Item, Letter, Marker, Note};
use crate::broker::hook::quoted;
use crate::broker::transport::{Answer, Completion};
use crate::broker::{self, BrokerState, ClientState, Origin, Subscription};
use crate::message::Envelope;
use crate::routes::{Subscriber, is_own};
use crate::sync::fork::ForkGeneration;
use crate::sync::{Deadline, Lock, Parker};
use crate::{Error, Failure, Mailbox, MailboxOptions, Overflow, OwnedMessage, Result, Status};

/// The agent's mailboxes are emptied at once, so this bound matters only if it gets no time to run.
const OPTIONS: MailboxOptions = MailboxOptions {
    is_own: true,
    is_counted: false,
    gaps_as_messages: true,
    ..MailboxOptions::new().max_bytes(256 << 20).overflow(Overflow::DropOldest)
};

type Errand = Box<dyn FnOnce(&mut Agent) + Send>;

/// What other threads know of the seat that a group's new subscriptions go to.
struct Door {
    seat: u64,
    /// The addresses of the seat's subscriptions.
    subscriptions: HashSet<usize>,
    /// The mailbox with which the seat began to tap, while it has that.
    tap: Weak<Mailbox>,
    /// Whether the group has members in other brokers.
    has_others: bool,
}

#[derive(Default)]
struct Front {
    doors: HashMap<u64, Door>,
    errands: Vec<Errand>,
    /// The addresses of the members that are known to be ready.
    ready: HashSet<usize>,
    has_ended: bool,
    waited_in_vain_at: Option<Instant>,
}

/// The part of the agent that other threads share.
pub(super) struct Agency {
    broker: Weak<BrokerState>,
    pub id: u64,
    pub unechoed: Unechoed,
    made_in: ForkGeneration,
    front: Lock<Front>,
    /// A subscription is made under this, so that none comes between the steps of opening a seat.
    opening: Lock<()>,
    parker: Parker,
    /// It is woken when the thread has ended.
    closer: Parker,
}

fn address_of<T>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).addr()
}

impl Agency {
    pub fn start(broker: &Arc<BrokerState>, id: u64) -> Result<Arc<Self>> {
        let (unechoed, made_in, front, opening, parker, closer) = Default::default();
        let agency =
            Arc::new(Self { broker: Arc::downgrade(broker), id, unechoed, made_in, front, opening, parker, closer });
        let context = (broker.clone(), agency.clone());
        crate::sys::spawn("pubsub-dealer", move || Agent::run(context.0, context.1)).map_err(|_| Error::System)?;
        Ok(agency)
    }

    pub fn is_in_this_process(&self) -> bool {
        self.made_in.is_current()
    }

    /// A mailbox that wakes the agent, subscribed to one channel.
    pub fn mailbox(&self, channel: &str) -> Result<Arc<Mailbox>> {
        let mailbox = Mailbox::new(&self.broker.upgrade().ok_or(Error::Closed)?, OPTIONS)?;
        mailbox.set_waker(Some(Waker::from(Arc::new(self.parker.clone()))));
        mailbox.subscribe(channel).map(|_| Arc::new(mailbox))
    }

    fn leave_errand(&self, front: &mut Front, errand: impl FnOnce(&mut Agent) + Send + 'static) {
        if !front.has_ended {
            front.errands.push(Box::new(errand));
            self.parker.wake();
        }
    }

    fn leave_for_seat(
        &self,
        front: &mut Front,
        seat: u64,
        errand: impl FnOnce(&mut Seat, &mut Context) + Send + 'static,
    ) {
        self.leave_errand(front, move |Agent { seats, context, .. }| {
            if let Some(seat) = seats.get_mut(&seat) {
                errand(seat, context);
            }
        });
    }

    /// Has the agent do something with a seat, if that is still there.
    pub fn with_seat(&self, seat: u64, errand: impl FnOnce(&mut Seat, &mut Context) + Send + 'static) {
        self.leave_for_seat(&mut self.front.lock(), seat, errand);
    }

    pub fn with_seat_of(&self, member: &ClientState, errand: impl FnOnce(&mut Seat, &mut Context) + Send + 'static) {
        let front = &mut *self.front.lock();
        if let Some(seat) = member.group().and_then(|group| front.doors.get(&group)).map(|door| door.seat) {
            self.leave_for_seat(front, seat, errand);
        }
    }

    /// Adds a member's subscription to its group's seat. A new seat begins to tap at once, on the caller's thread. If
    /// the seat turns out to be the group's first, it then misses nothing that this broker publishes after the
    /// subscribe.
    pub fn subscribed(&self, subscription: &Arc<Subscription>) -> Result<()> {
        let (group, _opening) = (subscription.client.group().ok_or(Error::Invalid)?, self.opening.lock());
        let count = |door: &mut Door| {
            door.subscriptions.insert(address_of(subscription));
            (door.seat, door.tap.upgrade())
        };
        let known = self.front.lock().doors.get_mut(&group).map(count);
        let (seat, tap) = known.map_or_else(|| self.open_seat(group, subscription), Ok)?;
        let new = subscription.clone();
        self.with_seat(seat, move |seat, _| seat.add(new));
        self.forget_ready(&subscription.client);
        tap.map_or(Ok(()), |tap| {
            super::tap::subscribe(&tap, group, subscription.topic.kind(), subscription.topic.name())
        })
    }

    fn open_seat(&self, group: u64, first: &Arc<Subscription>) -> Result<(u64, Option<Arc<Mailbox>>)> {
        let (seat, channel) = (broker::unique_word(), wire::marker_channel(group));
        let (tap, broker) = (self.mailbox(&channel)?, self.broker.upgrade().ok_or(Error::Closed)?);
        let hello = Marker::Hello.to_bytes(Address { broker: self.id, seat }, 0);
        let is_announced =
            broker::publish(&broker, &Origin::NETWORK, Envelope::new(channel.as_bytes(), &hello)).is_ok();
        let (tap, front) = (is_announced.then_some(tap), &mut *self.front.lock());
        let weak = tap.as_ref().map(Arc::downgrade).unwrap_or_default();
        front
            .doors
            .insert(group, Door { seat, subscriptions: [address_of(first)].into(), tap: weak, has_others: false });
        let own = tap.clone();
        self.leave_errand(front, move |agent| {
            agent.seats.insert(seat, Seat::new(&agent.context, group, seat, own));
        });
        Ok((seat, tap))
    }

    pub fn unsubscribed(&self, member: &Arc<ClientState>, ended: &[Arc<Subscription>]) {
        let (Some(broker), Some(group)) = (self.broker.upgrade(), member.group()) else { return };
        self.unechoed.forget_ended();
        let others = |door: &Door| door.has_others || door.subscriptions.len() > ended.len();
        let has_takers = self.front.lock().doors.get(&group).is_some_and(others) && !member.has_overflowed();
        let mut unbegun = Vec::new();
        broker.take_back(member, &mut |envelope| {
            unbegun.extend(has_takers.then(|| OwnedMessage::new(envelope, None)));
            has_takers
        });
        let (front, ended) = (&mut *self.front.lock(), ended.to_vec());
        front.ready.remove(&address_of(member));
        if let Some(door) = front.doors.get_mut(&group) {
            ended.iter().for_each(|subscription| _ = door.subscriptions.remove(&address_of(subscription)));
            let (seat, member) = (door.seat, member.clone());
            self.leave_for_seat(front, seat, move |seat, context| seat.remove(context, &member, &ended, unbegun));
        }
    }

    pub fn ready(&self, member: &Arc<ClientState>) {
        let front = &mut *self.front.lock();
        let Some(door) = member.group().and_then(|group| front.doors.get(&group)) else { return };
        // A batch may have come since the member's reader looked. The member is then not ready, and must get no second
        // batch.
        if !front.ready.contains(&address_of(member)) && member.cursor.queued().messages == 0 {
            let (seat, member) = (door.seat, member.clone());
            front.ready.insert(address_of(&member));
            self.leave_for_seat(front, seat, move |seat, context| seat.note_ready(context, &member));
        }
    }

    /// Forgets that a member has said that it is ready, so that it is heard when it says so again.
    pub fn forget_ready(&self, member: &Arc<ClientState>) {
        self.front.lock().ready.remove(&address_of(member));
    }

    /// Calls `done` once the dealer of `group`, or with `None` of every group, knows this broker's members as they are
    /// now. `done` must not wait.
    pub fn flush(&self, group: Option<u64>, timeout: Duration, done: Completion) {
        let mut front = self.front.lock();
        if front.has_ended {
            drop(front);
            return done(Err(Error::Closed.into()));
        }
        let deadline = Instant::now().checked_add(timeout);
        self.leave_errand(&mut front, move |agent| {
            let seats = agent.seats.iter().filter(|(_, seat)| group.is_none_or(|group| group == seat.group));
            let versions = seats.map(|(number, seat)| (*number, seat.standing.version)).collect();
            agent.flushes.push(Flush { versions, deadline, done });
        });
    }

    pub fn has_others(&self, group: u64) -> bool {
        self.front.lock().doors.get(&group).is_some_and(|door| door.has_others)
    }

    pub fn is_last(&self, member: &ClientState) -> bool {
        let (own, front) = (member.holdings().lock().iter().filter(|it| it.is_grouped()).count(), self.front.lock());
        let door = member.group().and_then(|group| front.doors.get(&group));
        own > 0 && door.is_some_and(|door| !door.has_others && door.subscriptions.len() <= own)
    }

    /// As [`Dealer::give_all`](crate::broker::Dealer::give_all). A seat that is new, or behind, first has time to catch up.
    pub fn give_all(&self, member: &Arc<ClientState>) {
        /// The longest wait for the agent, which a frozen server can hold up.
        const PATIENCE: Duration = Duration::from_millis(500);
        /// After a wait in vain there is none for this long, so that closing many members costs one.
        const PAUSE: Duration = Duration::from_secs(10);
        let wait = |has_ended: mpsc::Receiver<()>| {
            let is_paused = self.front.lock().waited_in_vain_at.is_some_and(|at| at.elapsed() < PAUSE);
            if !is_paused && has_ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                self.front.lock().waited_in_vain_at = Some(Instant::now());
            }
        };
        // Each wait ends when its sender is dropped.
        let ((flushing, flushed), (giving, given), own) = (mpsc::channel(), mpsc::channel(), member.clone());
        if self
            .broker
            .upgrade()
            .is_some_and(|broker| broker.transport().map(|it| it.status()) == Some(Status::Connected))
        {
            self.flush(member.group(), 2 * PATIENCE, Box::new(move |_| drop(flushing)));
            wait(flushed);
        }
        self.with_seat_of(member, move |seat, context| {
            seat.give_all(context, &own);
            drop(giving);
        });
        wait(given);
    }

    pub fn note_others(&self, group: u64, has_others: bool) {
        self.front.lock().doors.entry(group).and_modify(|door| door.has_others = has_others);
    }

    /// Closes the seat's door, so that later subscriptions open a new seat. Returns false, having done nothing, if the
    /// seat has a subscription.
    pub fn shut_door(&self, group: u64) -> bool {
        let doors = &mut self.front.lock().doors;
        doors.get(&group).is_none_or(|door| door.subscriptions.is_empty()).then(|| doors.remove(&group)).is_some()
    }

    /// Runs `work` unless an errand is waiting, and keeps new subscriptions out meanwhile. Returns whether `work` ran.
    pub fn unless_behind(&self, work: impl FnOnce()) -> bool {
        let _opening = self.opening.lock();
        let is_current = self.front.lock().errands.is_empty();
        is_current.then(work).is_some()
    }

    /// Waits until each seat has handed back or handed over what it has.
    pub fn close(&self, timeout: Duration) {
        let mut front = self.front.lock();
        if self.is_in_this_process() && !front.has_ended {
            let deadline = Deadline::after(Some(timeout));
            self.leave_errand(&mut front, move |agent| agent.context.closing = Some(deadline));
            drop(front);
            self.closer.sleep(Deadline::NEVER);
        }
    }
}

/// What a seat works with.
pub(super) struct Context {
    pub broker: Arc<BrokerState>,
    pub agency: Arc<Agency>,
    /// Whether the server sends this broker its letters. Until then it has no entry, or it would be taken for dead.
    pub is_reachable: bool,
    pub closing: Option<Deadline>,
    /// Letters between this broker's own seats need no server.
    own_letters: VecDeque<Letter>,
}

impl Context {
    /// Publishes, and ignores a failure. An outage is followed by a gap, after which the seats repeat what was lost.
    pub fn publish(&self, channel: &str, payload: &[u8]) {
        let origin = Origin {
            mode: crate::log::Mode::Waits,
            deadline: self.closing.unwrap_or(Deadline::NEVER),
            ..Origin::NETWORK
        };
        let _ = broker::publish(&self.broker, &origin, Envelope::new(channel.as_bytes(), payload));
    }

    pub fn send(&mut self, group: u64, from: Address, to: Address, note: Note) {
        let letter = Letter { group, from, to: to.seat, note };
        if to.broker == self.agency.id {
            self.own_letters.push_back(letter);
        } else {
            self.publish(&wire::broker_channel(to.broker), &letter.to_bytes());
        }
    }

    /// Reports messages that are dropped because no member is left for them. Requests are left out, since each reports
    /// its own failure.
    pub fn report_unwanted(&self, items: &[Item]) {
        let mut jobs = items.iter().filter_map(Item::job).filter(|job| !is_own(job.channel()));
        if let Some(first) = jobs.next() {
            let (channel, count) = (quoted(first.channel()), jobs.count() + 1);
            let text = format!("a group has no member left for {channel}; messages dropped: {count}");
            self.report(Failure::new(Error::Dropped, text));
        }
    }

    pub fn report(&self, failure: Failure) {
        let broker = self.broker.clone();
        super::run_user_code(&self.broker, move || broker.on_error.report(&failure, None));
    }
}

struct Flush {
    /// The seats that are waited for, each with a version of its members.
    versions: Vec<(u64, u64)>,
    deadline: Option<Instant>,
    done: Completion,
}

struct Agent {
    context: Context,
    seats: HashMap<u64, Seat>,
    flushes: Vec<Flush>,
    /// How many rounds of work have left more to do at once, since flushes were last settled.
    busy_rounds: u8,
    /// Why this broker can get no letters.
    failure: Option<Failure>,
}

/// Lets the broker close when the thread ends, however it does.
struct End<'a>(&'a Agency);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.front.lock().has_ended = true;
        self.0.closer.wake();
    }
}

impl Agent {
    fn run(broker: Arc<BrokerState>, agency: Arc<Agency>) {
        let _end = End(&agency);
        let inbox = agency.mailbox(&wire::broker_channel(agency.id));
        let context = Context {
            broker,
            agency: agency.clone(),
            is_reachable: false,
            closing: None,
            own_letters: VecDeque::new(),
        };
        let mut agent = Self { context, seats: HashMap::new(), flushes: Vec::new(), busy_rounds: 0, failure: None };
        if let Ok(inbox) = inbox {
            agent.check_inbox(&inbox);
            while agent.context.closing.is_none_or(|deadline| !deadline.has_passed() && !agent.seats.is_empty()) {
                let next = agent.work(&inbox).map(|next| next.saturating_duration_since(Instant::now()));
                let closing = agent
                    .context
                    .closing
                    .map(|it| if agent.seats.is_empty() { Deadline::after(Some(Duration::ZERO)) } else { it });
                agency.parker.sleep(Deadline::after(next).earlier(closing.unwrap_or(Deadline::NEVER)));
            }
        }
        agency.front.lock().has_ended = true;
        agent.run_errands();
        agent.seats.drain().for_each(|(_, mut seat)| seat.give_up(&mut agent.context));
        agent.flushes.into_iter().for_each(|flush| (flush.done)(Err(Error::Closed.into())));
    }

    /// Finds out whether the server has taken the subscription to this broker's letters.
    fn check_inbox(&self, inbox: &Mailbox) {
        let agency = self.context.agency.clone();
        let done = move |answer: Answer| {
            agency.leave_errand(&mut agency.front.lock(), |agent| {
                agent.context.is_reachable |= answer.is_ok();
                agent.failure = answer.err().filter(|failure| failure.error() == Error::Refused);
            });
        };
        inbox.flush_then(Duration::MAX, Box::new(done));
    }

    fn run_errands(&mut self) {
        let errands = std::mem::take(&mut self.context.agency.front.lock().errands);
        errands.into_iter().for_each(|errand| errand(self));
    }

    /// Does what there is to do, and says when to come back.
    fn work(&mut self, inbox: &Mailbox) -> Option<Instant> {
        self.run_errands();
        while let Ok(message) = inbox.try_receive() {
            if message.gap().is_some() {
                if !self.context.is_reachable {
                    self.check_inbox(inbox);
                }
                self.seats.values_mut().for_each(|seat| seat.note_lost_letters(&mut self.context));
            } else if let Some(letter) = Letter::from_bytes(message.data()) {
                self.deliver(letter);
            }
        }
        let (now, mut next) = (Instant::now(), None);
        self.seats.retain(|_, seat| {
            next = next.into_iter().chain(seat.step(&mut self.context, now)).min();
            let has_left = seat.has_left();
            has_left.then(|| seat.give_up(&mut self.context));
            !has_left
        });
        for letter in std::mem::take(&mut self.context.own_letters) {
            // A batch for a member changes nothing that a step would look at.
            next = if let Note::Deal { .. } = letter.note { next } else { Some(now) };
            self.deliver(letter);
        }
        let next = next.into_iter().chain((!self.context.own_letters.is_empty()).then_some(now)).min();
        // A flush ends once what has come is queued and dealt, unless a flood keeps the agent busy.
        self.busy_rounds = if next.is_some_and(|next| next <= now) { self.busy_rounds.wrapping_add(1) } else { 0 };
        if self.busy_rounds == 0 {
            self.settle_flushes(now);
        }
        self.flushes.iter().filter_map(|flush| flush.deadline).chain(next).min()
    }

    fn deliver(&mut self, Letter { group, from, to, note }: Letter) {
        let context = &mut self.context;
        match (self.seats.get_mut(&to).filter(|seat| seat.group == group), note) {
            (Some(seat), note) => seat.hear(context, from, note),
            // The addressed seat has left. Its items go back to the sender from seat 0, which keeps them from being
            // returned again.
            (None, Note::Return(items)) if from.seat == 0 => context.report_unwanted(&items),
            (None, Note::Deal { items, .. } | Note::Return(items)) => {
                context.send(group, Address { broker: context.agency.id, seat: 0 }, from, Note::Return(items));
            }
            (None, _) => {}
        }
    }

    fn settle_flushes(&mut self, now: Instant) {
        for flush in std::mem::take(&mut self.flushes) {
            let outcome_at =
                |(seat, version): &(u64, u64)| self.seats.get(seat).map_or(Some(Ok(0)), |it| it.outcome_of(*version));
            let outcome = self.failure.clone().map(Err).or_else(|| {
                flush.versions.iter().try_fold(Ok(0), |all: Answer, seat| Some(all.and(outcome_at(seat)?)))
            });
            let late =
                || Err(Failure::new(Error::Timeout, "timed out: the member that deals for the group has not answered"));
            match outcome.or_else(|| flush.deadline.is_some_and(|deadline| deadline <= now).then(late)) {
                Some(answer) => (flush.done)(answer),
                None => self.flushes.push(flush),
            }
        }
    }
}
