//! One publish: find the receivers, fill the mailboxes, run the callbacks.
//!
//! Invariant: the receivers are fixed before any user code runs, and no lock is held while it does.
//! The lane is busy from the first callback until every nested publish has had its turn.
//!
//! A publish that reaches only realtime mailboxes, or nobody, takes no lock, and neither allocates nor frees.

mod call;
mod callbacks;
mod drain;
mod hosted;
mod lane;
mod losses;
mod nested;
mod origin;
mod queue;
mod realtime;
mod relay;
mod room;
pub(crate) mod select;
mod shortcut;
mod turn;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use call::PublishCall;
pub(crate) use drain::STOP_DRAIN;
pub(crate) use hosted::{Published, publish_with};
use lane::KeepAlive;
pub(super) use lane::LaneState;
pub(crate) use origin::{Origin, PublishOptions};
pub(super) use queue::audience;
pub(crate) use realtime::RealtimePublisher;
use select::{Receivers, select};
pub(super) use turn::Turn;

use super::{BrokerState, ClientState, Subscription, SubscriptionRef};
use crate::log::{Holdup, Mode, Patience};
use crate::message::shortcut::Taken;
use crate::message::{Draft, Envelope, LARGE, Records};
use crate::routes::{Destination, Subscriber};
use crate::sync::{Thread, rare};
use crate::{Error, Result, limits};

/// Publishes on the calling thread, and returns how many subscriptions matched.
#[inline(always)]
pub(crate) fn publish(broker: &Arc<BrokerState>, origin: &Origin<'_>, envelope: Envelope<'_>) -> Result<usize> {
    let mut keep_alive = None;
    // The usual case gets a copy of the same code, without the steps that it has no use for.
    if envelope.len() <= LARGE
        && let Some(thread) = Thread::known()
        && let Some(lane) = broker.lanes.existing(&thread)
    {
        // Each use builds its own `PublishCall`, so that the one on the fast path can stay in registers.
        let call = || PublishCall { broker, lane, origin };
        let taken = call().take_shortcut(&thread, &envelope);
        if let Taken::Sent(count) = taken {
            return Ok(count);
        } else if broker.routes.has_patterns() {
            rare();
            return publish_in_general(broker, origin, &{ envelope });
        }
        if broker.sends_on() && taken != Taken::Unwanted {
            rare();
            if let Some(count) = call().send(&thread, &{ envelope }, &mut keep_alive)? {
                return Ok(count);
            }
            // Many members of a bus only publish.
            if !broker.routes.may_have_channels() && !call().is_nested() {
                lane.count(1, 0);
                return Ok(0);
            }
        }
        return call().deliver::<false>(envelope, |_| Ok(()), &mut keep_alive);
    }
    rare();
    publish_in_general(broker, origin, &{ envelope })
}

#[inline(never)]
fn publish_in_general(broker: &Arc<BrokerState>, origin: &Origin<'_>, envelope: &Envelope<'_>) -> Result<usize> {
    limits::CHANNEL.check(envelope.channel.len())?;
    limits::PAYLOAD.check(envelope.data.len())?;
    let (thread, mut keep_alive) = (Thread::current(), None);
    let call = PublishCall::new(broker, &thread, origin);
    let shared =
        if envelope.len() > LARGE && envelope.stored.is_none() { call.copy_for_all(&thread, envelope)? } else { None };
    // SAFETY: the draft is new, and has been written.
    let envelope =
        &shared.as_ref().map_or(*envelope, |draft| unsafe { draft.address(envelope.channel, envelope.data.len()) });
    call.reserve_once(|| call.lane.scratch.reserve());
    if broker.sends_on()
        && let Some(count) = call.send(&thread, envelope, &mut keep_alive)?
    {
        return Ok(count);
    }
    call.deliver::<true>(*envelope, |_| Ok(()), &mut keep_alive)
}

/// Keeps the broker alive for a publish that is going to wait. The error hook may run meanwhile, and free the handle
/// that the publish came through.
#[cold]
fn hold(broker: &BrokerState) -> KeepAlive {
    broker.this.upgrade().map(|broker| broker as _)
}

/// What a publish has left to do once it has let go of its pin, because it has to wait for room.
#[derive(Default)]
struct Rest {
    /// A large message, where it is stored.
    stored: Option<Records>,
    full_mailboxes: Vec<Arc<Subscription>>,
    /// The callbacks that run only after the wait for the mailboxes.
    callbacks: Vec<Arc<Subscription>>,
    full_backlogs: Vec<Arc<Subscription>>,
}

impl PublishCall<'_> {
    /// Copies a large payload to a bus's memory, if both other members and this one's clients are going to read it there.
    #[cold]
    fn copy_for_all(&self, thread: &Thread, envelope: &Envelope<'_>) -> Result<Option<Draft>> {
        let is_queued = |to: SubscriptionRef<'_>| {
            self.reaches(&to) && !to.client.options().realtime && !self.may_call(to.client.destination())
        };
        let is_for_both = self.broker.transport().is_some_and(|it| !it.echoes() && it.wants(thread, envelope.channel))
            && self.resolve(envelope.channel, |receivers| receivers.iter().any(is_queued));
        let draft =
            (is_for_both && envelope.extra.is_empty()).then(|| self.broker.draft(envelope.data.len())).transpose()?;
        // SAFETY: the draft is as long as the payload, and is this call's alone.
        Ok(draft.inspect(|draft| unsafe { draft.bytes().as_mut() }.copy_from_slice(envelope.data)))
    }

    /// Gives the message to the transport. Returns the count, if a server is going to send it back to this broker.
    #[inline(always)]
    fn send(&self, thread: &Thread, envelope: &Envelope<'_>, keep_alive: &mut KeepAlive) -> Result<Option<usize>> {
        let Some(transport) = self.broker.transport() else {
            return Self { ..*self }.send_to_groups(thread, envelope, keep_alive).map(|()| None);
        };
        let echoes = transport.echoes();
        if !echoes && (self.is_nested() || self.must_check_room()) {
            Self { ..*self }.check_before_sending(envelope)?;
        }
        match transport.publish(thread, envelope, &self.patience()) {
            Ok(None) if !echoes && self.lane.shortcut.is_due() => Self { ..*self }.ask_for_shortcut(envelope.channel),
            Ok(None) => {}
            setback => {
                *keep_alive = hold(self.broker);
                Self { ..*self }.send_again(thread, envelope, setback)?;
            }
        }
        Ok(echoes.then(|| Self { ..*self }.count_sent(envelope.channel)))
    }

    /// Like [`send`](Self::send), for an embedded broker: leaves the message in the lines of its groups.
    #[inline(never)]
    fn send_to_groups(&self, thread: &Thread, envelope: &Envelope<'_>, keep_alive: &mut KeepAlive) -> Result<()> {
        if self.is_nested() || self.must_check_room() {
            self.check_before_sending(envelope)?;
        }
        match self.broker.give_to_groups(envelope, &self.patience()) {
            Ok(None) => Ok(()),
            setback => {
                *keep_alive = hold(self.broker);
                self.send_again(thread, envelope, setback)
            }
        }
    }

    /// Goes on with a publish that was held up, or that is the first of a forked child.
    #[cold]
    fn send_again(&self, thread: &Thread, envelope: &Envelope<'_>, mut setback: Result<Option<Holdup>>) -> Result<()> {
        let mut attempt = |patience: &Patience<'_>| self.broker.send_on(thread, envelope, patience);
        if matches!(setback, Err(Error::Forked)) {
            self.broker.join_if_forked().map_err(|failure| failure.error())?;
            setback = attempt(&self.patience());
        }
        match setback? {
            None => Ok(()),
            Some(holdup) if self.origin.mode == Mode::Tries => Err(self.come_back_later(holdup)),
            Some(_) => self.wait_for_room(&mut attempt),
        }
    }

    /// Other members must not get a message that is then refused here.
    #[inline(never)]
    fn check_before_sending(&self, envelope: &Envelope<'_>) -> Result<()> {
        self.resolve(envelope.channel, |receivers| {
            if self.is_nested() {
                let callbacks = receivers.iter().filter(|to| to.client.destination().is_callback()).count();
                self.check_nested_limits(envelope, callbacks)?;
            }
            if receivers.count() > 0 && self.must_check_room() { self.check_room(envelope, receivers) } else { Ok(()) }
        })
    }

    #[inline(never)]
    fn count_sent(&self, channel: &[u8]) -> usize {
        self.count(1, 0);
        self.resolve(channel, |receivers| self.count_of(receivers))
    }

    /// Delivers to this broker's own clients, unless `check` refuses them.
    #[inline(always)]
    fn deliver<const ANY_PATTERNS: bool>(
        self,
        envelope: Envelope<'_>,
        check: impl FnOnce(&Receivers<'_, ClientState, ANY_PATTERNS>) -> Result<()>,
        keep_alive: &mut KeepAlive,
    ) -> Result<usize> {
        let pin = self.lane.pin();
        let receivers =
            select::<_, ANY_PATTERNS>(&self.broker.routes, envelope.channel, &pin, &self.lane.own().scratch);
        check(&receivers)?;
        let count = receivers.count();
        if !self.is_nested() && receivers.all_at(|destination| self.may_call(destination)) {
            self.lane.count(1, count as u64);
            // Marking the lane can take a lock, which a realtime publisher that nobody hears must not.
            if count > 0 {
                self.call_all(envelope, &receivers);
            }
            drop(receivers);
            drop(pin);
            *keep_alive = self.finish(count > 0);
            return Ok(count);
        }
        if self.queue_quickly(&{ envelope }, &receivers) {
            self.lane.count(1, count as u64);
            if receivers.destination() == Destination::MAILBOX && self.lane.shortcut.is_due() {
                drop(receivers);
                drop(pin);
                Self { ..self }.ask_for_shortcut(envelope.channel);
            }
            return Ok(count);
        }

        rare();
        let (envelope, is_nested) = ({ envelope }, self.is_nested());
        let (count, rest) = Self { ..self }.fill_and_call(&envelope, receivers.in_general())?;
        drop(pin);
        if let Some(rest) = rest {
            *keep_alive = hold(self.broker);
            Self { ..self }.do_the_rest(&envelope, *rest);
        }
        if !is_nested && (self.lane.busy.get() || self.lane.has_reports.get()) {
            *keep_alive = self.finish(true);
        }
        Ok(count)
    }

    /// Where there are realtime mailboxes, a thread makes all the room that it will need on its first publish.
    #[inline]
    fn reserve_once(&self, reserve: impl FnOnce()) {
        // A busy lane's buffers may be lent to the outermost publish.
        if self.broker.has_realtime.load(Relaxed) && !self.lane.has_reserved.get() && !self.lane.busy.get() {
            rare();
            reserve();
            self.lane.has_reserved.set(true);
        }
    }

    /// Does all that needs no waiting, for receivers of every sort.
    #[inline(never)]
    fn fill_and_call(
        self,
        envelope: &Envelope<'_>,
        mut receivers: Receivers<'_, ClientState>,
    ) -> Result<(usize, Option<Box<Rest>>)> {
        self.reserve_once(|| receivers.reserve());
        if self.must_check_room() && !self.broker.sends_on() {
            self.check_room(envelope, &receivers)?;
        }
        let (mut rest, mut place, patience) = (Rest::default(), None, self.patience_to_queue());
        let (count, envelope) = if receivers.destination() == Destination::MAILBOX {
            // There may be very many mailboxes, so they are not listed. The log visits only those that need it.
            let envelope = envelope.store(&mut place)?;
            self.lane.count(1, receivers.count() as u64);
            rest.full_mailboxes = self.append((receivers.key(None), receivers.iter()), &envelope, &patience).waiting;
            (receivers.count(), envelope)
        } else {
            let count = self.count_of(&receivers);
            let (mailboxes, callbacks) = receivers.split();
            if self.broker.has_apart.load(Relaxed) {
                [&mut *mailboxes, &mut *callbacks].into_iter().for_each(|list| list.retain(|to| self.reaches(to)));
            }
            self.check_nested_limits(envelope, callbacks.len())?;
            let is_queued = |to: &SubscriptionRef<'_>| !self.is_nested() && !self.may_call(to.client.destination());
            let is_logged = mailboxes.iter().any(|to| !to.client.options().realtime) || callbacks.iter().any(is_queued);
            let envelope = if is_logged { envelope.store(&mut place)? } else { *envelope };
            // A group's message is counted when a member takes it.
            self.lane.count(1, (mailboxes.len() + callbacks.len()) as u64);

            self.fill_rings(&envelope, mailboxes.iter().copied());
            rest.full_mailboxes = self.append(audience(mailboxes.iter().copied()), &envelope, &patience).waiting;
            if rest.full_mailboxes.is_empty() {
                rest.full_backlogs = self.run_or_queue(&envelope, callbacks);
            } else {
                rest.callbacks = callbacks.iter().map(|receiver| receiver.to_arc()).collect();
            }
            (count, envelope)
        };
        let must_wait = !rest.full_mailboxes.is_empty() || !rest.full_backlogs.is_empty();
        Ok((
            count,
            must_wait.then(|| Box::new(Rest { stored: envelope.stored.map(|_| Records::only(&envelope)), ..rest })),
        ))
    }

    #[inline(never)]
    fn do_the_rest(self, envelope: &Envelope<'_>, mut rest: Rest) {
        let stored = rest.stored.take();
        let envelope = stored.as_ref().and_then(Records::front).map_or(*envelope, |record| record.envelope);
        if !rest.full_mailboxes.is_empty() {
            self.wait_until_queued(&envelope, rest.full_mailboxes);
            rest.full_backlogs =
                self.run_or_queue(&envelope, &mut rest.callbacks.iter().map(SubscriptionRef::of).collect());
        }
        self.wait_until_queued(&envelope, rest.full_backlogs);
    }
}
