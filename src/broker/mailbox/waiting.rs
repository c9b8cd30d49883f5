//! What a reader does when it finds its mailbox empty.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Mailbox, Received};
use crate::broker::transport::{Request, Transport};
use crate::broker::{BrokerState, ClientState};
use crate::log::Nothing;
use crate::sync::Deadline;
use crate::{Error, Result, Status};

/// A reader looks for this long before it sleeps, which is about what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(20);
/// One that awaits an answer looks for as long as the other side may take to wake up. If it slept sooner, each side
/// would find the other asleep from then on.
const SPIN_FOR_ANSWER: Duration = Duration::from_micros(60);
/// A reader spins only if its last wait was shorter than this. Two threads that have both gone to sleep between a
/// request and its reply take about this long to wake each other.
const SHORT_WAIT: Duration = Duration::from_micros(150);
/// After a spin that found nothing, a reader that publishes nothing lets this many short waits pass before it spins again.
const AFTER_A_MISS: u8 = 7;
/// Each look costs the publisher a cache miss, so a reader that spins looks only this often, unless it awaits an answer.
const LOOK_EVERY: Duration = Duration::from_nanos(250);
/// For the same reason, a reader that has caught up with a stream leaves this long before it looks again.
const GATHER: Duration = Duration::from_micros(10);
/// A realtime mailbox's reader naps through a pause of this length in a steady stream, as when its publisher was
/// interrupted. Waking the reader would be by far the slowest of that thread's publishes.
const PAUSE: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);
/// A wait that ends this late was probably cut in two by a stop of the whole process.
const OVERSLEPT: Duration = Duration::from_millis(100);

/// A transport from which a reader can fetch messages itself, without waiting for another thread to.
pub(crate) trait Source {
    /// Delivers what has arrived, to whichever clients it is for, unless another thread is doing so.
    fn fetch(&self);

    /// Returns once all that had arrived before this call has been delivered.
    fn catch_up(&self);

    /// Sleeps until another member writes, the deadline passes, or the waker that is passed to `arm` is woken. If `arm`
    /// returns false, it does not sleep. It returns false at once if another thread does the fetching, and the caller
    /// must then sleep by other means.
    fn sleep(&self, deadline: Deadline, arm: &mut dyn FnMut(&Waker) -> bool) -> bool;

    /// A reader begins to wait, and will fetch again and again until it sleeps or leaves.
    fn enter(&self);

    /// That reader stops waiting. `was_brief` says that it hardly had to, and so is likely to be back soon.
    fn leave(&self, was_brief: bool);
}

/// One attempt to take messages. Its argument says whether it may pause to let a stream gather.
pub(super) type Attempt<'a> = &'a mut dyn FnMut(bool) -> Result<usize, Nothing>;

fn outcome(attempt: Result<usize, Nothing>) -> Option<Result<Received>> {
    match attempt {
        Ok(count) => Some(Ok(Received::Messages(count))),
        Err(Nothing::Gap(gap)) => Some(Ok(Received::Gap(gap))),
        Err(Nothing::Ended(reason)) => Some(Err(reason)),
        Err(Nothing::Empty | Nothing::CaughtUp(_)) => None,
    }
}

impl Mailbox {
    /// Goes on with a receive whose first attempt gave `nothing`.
    #[inline(never)]
    pub(super) fn wait(
        &self,
        owner @ (broker, client): (&BrokerState, &ClientState),
        nothing: Nothing,
        timeout: Option<Duration>,
        attempt: Attempt<'_>,
    ) -> Result<Received> {
        // A client may join a group while its reader waits.
        let attempt = &mut |gathers| match attempt(gathers) {
            Err(Nothing::Empty) if client.member().is_some_and(|member| broker.fetch_for(member)) => attempt(false),
            other => other,
        };
        let Some(member) = client.member().filter(|_| nothing == Nothing::Empty && timeout != Some(Duration::ZERO))
        else {
            return self.wait_in_cursor(owner, nothing, timeout, attempt);
        };
        broker.gather_for(member);
        outcome(attempt(false))
            .unwrap_or_else(|| broker.wait_as(member, || self.wait_in_cursor(owner, nothing, timeout, attempt)))
    }

    fn wait_in_cursor(
        &self,
        (broker, client): (&BrokerState, &ClientState),
        nothing: Nothing,
        timeout: Option<Duration>,
        attempt: Attempt<'_>,
    ) -> Result<Received> {
        let source = broker.source();
        client.cursor.readers.note_present();
        if let Nothing::CaughtUp(since) = nothing {
            // With more readers than processors, one that spun here would keep the others from their turn.
            while source.is_none() && since.elapsed() < GATHER {
                std::thread::yield_now();
            }
        } else if let Some(outcome) = outcome(Err(nothing)) {
            return outcome;
        }
        if timeout == Some(Duration::ZERO) {
            broker.catch_up();
        } else {
            source.inspect(|source| source.enter());
            let (start, deadline) = (Instant::now(), Deadline::after(timeout));
            let (published, unspun) =
                (broker.published_since_last_wait(), self.watchers.waits_without_spin.load(Relaxed));
            // A reader that has just published is probably waiting for the answer.
            let (spin, pause) = if published == 1 { (SPIN_FOR_ANSWER, Duration::ZERO) } else { (SPIN, LOOK_EVERY) };
            // A model must do the same on each run, and how often a spin looks depends on the clock.
            let spins = (unspun == 0 || (published > 0 && unspun <= AFTER_A_MISS)) && !cfg!(pubsub_model);
            let end = if spins { start + spin } else { start };
            let spun = broker.spin_as(client, || self.spin(source, (end, pause), attempt));
            let was_brief = spun.is_some();
            let found = spun.or_else(|| self.sleep((broker, client), deadline, attempt));
            let unspun = match unspun {
                _ if was_brief => 0,
                _ if start.elapsed() >= SHORT_WAIT => AFTER_A_MISS + 1,
                0 => AFTER_A_MISS,
                left => left - 1,
            };
            self.watchers.waits_without_spin.store(unspun, Relaxed);
            source.inspect(|source| source.leave(was_brief));
            if let Some(found) = found {
                return found;
            }
            broker.catch_up();
            if timeout.is_some_and(|timeout| start.elapsed() > timeout.saturating_add(OVERSLEPT)) {
                broker.transport().inspect(|&transport| hear_from_server(transport));
            }
        }
        loop {
            if let Some(outcome) = outcome(attempt(false)) {
                return outcome;
            }
            if !(self.watchers.are_watching() || broker.log.has_many_audiences()) || self.rest(broker, client) {
                return Err(Error::Timeout);
            }
        }
    }

    fn spin(
        &self,
        source: Option<&dyn Source>,
        (end, pause): (Instant, Duration),
        attempt: Attempt<'_>,
    ) -> Option<Result<Received>> {
        loop {
            source.inspect(|source| source.fetch());
            let (found, now) = (outcome(attempt(true)), Instant::now());
            if found.is_some() || now >= end {
                return found;
            }
            while !pause.is_zero() && now.elapsed() < pause {
                std::hint::spin_loop();
            }
        }
    }

    fn sleep(
        &self,
        (broker, client): (&BrokerState, &ClientState),
        deadline: Deadline,
        attempt: Attempt<'_>,
    ) -> Option<Result<Received>> {
        let source = broker.source();
        if source.is_none() && self.realtime.as_ref().is_some_and(|realtime| realtime.is_steady()) {
            let end = deadline.earlier(Deadline::after(Some(PAUSE)));
            while !end.has_passed() {
                std::thread::sleep(NAP);
                if let Some(found) = outcome(attempt(false)) {
                    return Some(found);
                }
            }
        }
        while !deadline.has_passed() {
            self.realtime.as_ref().inspect(|realtime| realtime.note_sleep());
            let mut arm_with = |waker: &Waker| {
                self.watchers.add(waker, false);
                self.rest(broker, client)
            };
            if !source.is_some_and(|source| source.sleep(deadline, &mut arm_with)) {
                self.watchers.sleep(deadline, || self.rest(broker, client));
            }
            source.inspect(|source| source.fetch());
            if let Some(found) = outcome(attempt(false)) {
                return Some(found);
            }
        }
        None
    }
}

/// Lets the network thread, which was stopped too, hand in what the server sent meanwhile.
fn hear_from_server(transport: &dyn Transport) {
    if transport.echoes() && transport.status() == Status::Connected {
        // The receive then finds nothing, as it would have anyway.
        let _ = transport.ask(Request::Idle, Duration::from_secs(1));
    }
}
