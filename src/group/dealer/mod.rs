//! Groups on Redis, which has no groups for publish and subscribe.
//!
//! A broker that has members of a group has a [`seat`] in the group, and an entry in the group's *roster*, which is a
//! private room of presence. The oldest seat is the *dealer*. Only the dealer subscribes to the group's channels and
//! patterns, through its [`tap`]. It keeps the [`queue`], and deals each message to a member that has said that it is
//! ready. The [`role`] of dealer passes from seat to seat in such a way that no message is dealt twice. Seats send each
//! other *letters*, on a channel that each broker has for them.
//!
//! One thread, the [`agent`], does all this for a broker. This file has what other threads call.

mod agent;
#[cfg(fuzzing)]
#[path = "../../../tests/fuzz/letter_door.rs"]
mod door;
mod echo;
mod members;
mod probe;
mod queue;
mod role;
mod seat;
mod table;
mod tap;
mod wire;

use std::sync::{Arc, Weak};
use std::time::Duration;

use self::agent::Agency;
pub(crate) use self::echo::before_publish;
pub(crate) use self::probe::Prober;
use crate::broker::transport::{Answer, Completion, Request};
use crate::broker::{BrokerState, ClientState, Dealer, Extension, Subscription};
use crate::sync::Lock;
use crate::{Error, Result};

/// A layer that understands a group's payloads, and is told when they are lost. Requests use it to fail early.
pub(crate) trait Tracker: Send + Sync {
    /// The id of the broker that published `payload`, if the payload says.
    fn origin(&self, payload: &[u8]) -> Option<u64>;

    /// Called with a payload that the full queue has dropped, or that was dealt to a member that has died. With `None`,
    /// any message that waited for the group may be lost.
    fn lost(&self, payload: Option<&[u8]>);
}

/// The broker's layer. It has an agency from its first member on, and a forked child begins with none.
#[derive(Default)]
struct Groups(Lock<Option<Arc<Agency>>>);

impl Extension for Groups {
    fn close(&self, timeout: Duration) {
        let agency = self.0.lock().clone();
        agency.inspect(|agency| agency.close(timeout));
    }

    fn rejoined(&self) {
        let old = self.0.lock().take();
        old.inspect(|agency| agency.close(Duration::ZERO));
    }
}

fn existing_agency(broker: &BrokerState) -> Option<Arc<Agency>> {
    broker.existing_layer::<Groups>()?.0.lock().clone().filter(|agency| agency.is_in_this_process())
}

fn agency(broker: &Arc<BrokerState>) -> Result<Arc<Agency>> {
    if let Some(agency) = existing_agency(broker) {
        return Ok(agency);
    }
    let (groups, id) = (broker.layer(Groups::default), broker.id());
    let mut current = groups.0.lock();
    match &*current {
        Some(agency) if agency.is_in_this_process() => Ok(agency.clone()),
        _ => {
            // A forked child has nothing of its parent's agency to end.
            std::mem::forget(current.take());
            Ok(current.insert(Agency::start(broker, id)?).clone())
        }
    }
}

/// Lets a broker on Redis have groups. Until it has a member, this costs nothing.
pub(crate) fn install(broker: &Arc<BrokerState>) {
    // This layer is made first so that it closes last, since a broker that no longer takes letters is taken for dead.
    broker.layer(Groups::default);
    broker.set_dealer(Arc::new(OnRedis(Arc::downgrade(broker))));
}

/// Tells `tracker` of the group that `member` is in, for as long as both last.
pub(crate) fn track(broker: &BrokerState, member: &ClientState, tracker: Weak<dyn Tracker>) {
    existing_agency(broker).inspect(|agency| agency.with_seat_of(member, |seat, _| seat.trackers.push(tracker)));
}

struct OnRedis(Weak<BrokerState>);

impl OnRedis {
    fn existing_agency(&self) -> Option<Arc<Agency>> {
        existing_agency(&*self.0.upgrade()?)
    }
}

impl Dealer for OnRedis {
    fn subscribed(&self, subscription: &Arc<Subscription>) -> Result<()> {
        let broker = self.0.upgrade().ok_or(Error::Closed)?;
        broker.transport().map_or(Ok(()), |link| link.accepts(subscription.topic.kind()))?;
        let agency = agency(&broker)?;
        agency.unechoed.add(&broker, subscription).and_then(|()| agency.subscribed(subscription))?;
        // Another thread may have ended the subscription, and told the agency before the agency knew of it.
        if !subscription.is_live() {
            agency.unsubscribed(&subscription.client, std::slice::from_ref(subscription));
        }
        Ok(())
    }

    fn unsubscribed(&self, member: &Arc<ClientState>, ended: &[Arc<Subscription>]) {
        self.existing_agency().inspect(|agency| agency.unsubscribed(member, ended));
    }

    fn ready(&self, member: &Arc<ClientState>) {
        self.existing_agency().inspect(|agency| agency.ready(member));
    }

    fn has_others(&self, group: u64) -> bool {
        self.existing_agency().is_some_and(|agency| agency.has_others(group))
    }

    fn is_last(&self, member: &ClientState) -> bool {
        self.existing_agency().is_some_and(|agency| agency.is_last(member))
    }

    fn give_all(&self, member: &Arc<ClientState>) {
        self.existing_agency().inspect(|agency| agency.give_all(member));
    }

    fn flush(&self, group: Option<u64>, timeout: Duration) -> Answer {
        let Some(agency) = self.existing_agency() else { return Ok(0) };
        let (sender, answer) = std::sync::mpsc::channel();
        agency.flush(group, timeout, Box::new(move |answer| drop(sender.send(answer))));
        answer.recv().map_err(|_| Error::Closed)?
    }

    fn flush_then(&self, group: Option<u64>, timeout: Duration, done: Completion) {
        let (Some(broker), Some(agency)) = (self.0.upgrade(), self.existing_agency()) else { return done(Ok(0)) };
        agency.flush(group, timeout, Box::new(move |answer| run_user_code(&broker, || done(answer))));
    }
}

/// Runs `work` on the link's thread for hooks, by making it the completion of a request with a timeout of zero.
fn run_user_code(broker: &BrokerState, work: impl FnOnce() + Send + 'static) {
    let link = broker.transport().expect("only a link has a dealer");
    link.ask_then(Request::Idle, Duration::ZERO, Box::new(|_| work()));
}
