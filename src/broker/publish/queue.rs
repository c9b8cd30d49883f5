//! Leaving a message in the log for mailboxes and backlogs.
//!
//! Nothing here waits while it borrows from a pin: the first pass returns owned references to the subscriptions that
//! were full, and the publisher lets go of its pin before it waits for them.

use std::sync::Arc;

use super::PublishCall;
use super::select::Receivers;
use crate::broker::{ClientState, Subscription, SubscriptionRef};
use crate::log::{Appended, Mode, News, Patience, Receiver};
use crate::message::Envelope;
use crate::routes::{Destination, Subscriber};
use crate::sync::ArcRef;
use crate::{Error, Result};

/// The key of an audience, and its members.
pub(in crate::broker) fn audience<'r>(
    receivers: impl Iterator<Item = SubscriptionRef<'r>> + Clone,
) -> (u64, impl Iterator<Item = SubscriptionRef<'r>>) {
    let in_log = receivers.filter(|to| to.client.destination() != Destination::REALTIME);
    (in_log.clone().fold(0, |sum, to| sum.wrapping_add(to.key())), in_log)
}

impl PublishCall<'_> {
    /// The short way, for receivers who all wait in one place and need nothing but the record. Returns false, having
    /// done nothing, for any others.
    #[inline(always)]
    pub(super) fn queue_quickly<const ANY_PATTERNS: bool>(
        &self,
        envelope: &Envelope<'_>,
        receivers: &Receivers<'_, ClientState, ANY_PATTERNS>,
    ) -> bool {
        match receivers.destination() {
            Destination::MAILBOX => self.broker.log.write().append_to_followers(receivers.key(None), envelope),
            Destination::MIXED => false,
            destination => {
                let first = receivers.iter().next();
                first.is_some_and(|first| {
                    Self { ..*self }.queue_for(destination, first, receivers.key(None), envelope, receivers.count())
                })
            }
        }
    }

    #[inline(never)]
    fn queue_for(
        self,
        all_at: Destination,
        first: SubscriptionRef<'_>,
        key: u64,
        envelope: &Envelope<'_>,
        count: usize,
    ) -> bool {
        if all_at == Destination::REALTIME {
            let is_ready = count == 1 && self.lane.has_reserved.get();
            is_ready.then(|| self.fill_rings(envelope, [first].into_iter())).is_some()
        } else {
            let mut log = self.broker.log.write();
            let is_queued = !self.is_nested() && log.append_to_followers(key, envelope);
            let position = log.position();
            drop(log);
            is_queued.then(|| self.set_goals([first].into_iter(), position)).is_some()
        }
    }

    /// Gives the message to those of `receivers` that are realtime mailboxes.
    #[inline]
    pub(in crate::broker) fn fill_rings<'r>(
        &self,
        envelope: &Envelope<'_>,
        receivers: impl Iterator<Item = SubscriptionRef<'r>>,
    ) {
        for to in receivers.filter(|to| to.client.destination() == Destination::REALTIME) {
            to.client.mailbox().iter().for_each(|mailbox| mailbox.push_realtime(&to.client, envelope, to.pattern()));
        }
    }

    /// Gives the message to those of an audience who have room, wakes their readers, and acts on any loss.
    pub(in crate::broker) fn append<'r>(
        &self,
        (key, receivers): (u64, impl Iterator<Item = SubscriptionRef<'r>>),
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Appended<Subscription> {
        let mut appended = Appended::default();
        // An audience with no members has the key 0.
        if key != 0 {
            let mut log = self.broker.log.write();
            if !log.append_to_followers(key, envelope) {
                log.append((key, receivers), envelope, patience, &mut appended);
                self.enlist(&appended, log.position());
            }
            appended.position = log.position();
        }
        self.settle(&appended);
        appended
    }

    /// The caller holds the log's lock.
    pub(in crate::broker) fn enlist(&self, appended: &Appended<Subscription>, position: u64) {
        for (to, _) in appended.news.iter().filter(|(_, news)| *news == News::Readable) {
            self.broker.backlog_of(&to.client).inspect(|backlog| backlog.enlist(&to.client, position));
        }
    }

    pub(in crate::broker) fn settle(&self, appended: &Appended<Subscription>) {
        for (to, news) in &appended.news {
            match *news {
                News::Readable => self.broker.announce(&to.client),
                News::CutOff => self.cut_off(to),
                News::Report { dropped, is_stalled } => self.report_loss(to, dropped, is_stalled),
                News::Lost(_) | News::Full => {}
            }
        }
    }

    /// Leaves the message for callbacks that this publisher may not run. Returns those that must be waited for.
    pub(super) fn fill_backlogs(
        &self,
        envelope: &Envelope<'_>,
        callbacks: &[SubscriptionRef<'_>],
    ) -> Vec<Arc<Subscription>> {
        let appended = self.append(audience(callbacks.iter().copied()), envelope, &self.patience_to_queue());
        self.set_goals(callbacks.iter().copied(), appended.position);
        appended.waiting
    }

    fn set_goals<'r>(&self, callbacks: impl Iterator<Item = SubscriptionRef<'r>>, position: u64) {
        // A network thread is no backlog's host, so it can overtake nothing.
        for to in callbacks.filter(|_| !self.origin.network) {
            self.broker.backlog_of(&to.client).inspect(|backlog| self.lane.goals.borrow_mut().set(backlog, position));
        }
    }

    /// Waits on all of them at once, so that one stuck reader delays no other.
    pub(super) fn wait_until_queued(&self, envelope: &Envelope<'_>, mut full: Vec<Arc<Subscription>>) {
        if full.is_empty() {
            return;
        }
        let mut attempt = |patience: &Patience<'_>| {
            let appended = self.append(audience(full.iter().map(ArcRef::of)), envelope, patience);
            self.set_goals(full.iter().map(ArcRef::of), appended.position);
            full = appended.waiting;
            Ok(appended.holdup)
        };
        // Others have the message already, so a wait that is cut short must not lose it for the rest.
        if self.wait_for_room(&mut attempt).is_err() {
            drop(attempt(&Patience::new(Mode::Insists)));
        }
    }

    /// Whether this publish may have to be refused before anybody has the message.
    #[inline(always)]
    pub(super) fn must_check_room(&self) -> bool {
        self.origin.mode == Mode::Tries || (self.origin.mode == Mode::Waits && self.lane.reads_here())
    }

    /// Fails with `BufferFull` if this thread would wait for itself, and with `Timeout` if it tries and must come back.
    pub(in crate::broker) fn check_room(
        &self,
        envelope: &Envelope<'_>,
        receivers: &Receivers<'_, ClientState>,
    ) -> Result<()> {
        let is_queued = |to: &SubscriptionRef<'_>| match to.client.destination() {
            _ if !self.reaches(to) => false,
            Destination::MAILBOX => true,
            Destination::REALTIME => false,
            destination => !self.will_call(destination),
        };
        let (key, queued) = match receivers.destination() {
            Destination::MAILBOX => (receivers.key(None), receivers.iter().filter(is_queued)),
            _ => (audience(receivers.iter().filter(is_queued)).0, receivers.iter().filter(is_queued)),
        };
        if key == 0 {
            return Ok(());
        }
        let holdup = self.broker.log.write().check((key, queued), envelope, &self.patience());
        holdup?.map_or(Ok(()), |holdup| Err(self.come_back_later(holdup)))
    }

    /// The patience with which a message is queued. A publish in [`Mode::Tries`] has checked for room by now and cannot
    /// take the message back, so it insists.
    pub(super) fn patience_to_queue(&self) -> Patience<'_> {
        let patience = self.patience();
        if patience.mode == Mode::Tries { Patience::new(Mode::Insists) } else { patience }
    }

    pub(in crate::broker) fn cut_off(&self, to: &Subscription) {
        self.broker.dismiss(&to.client, Error::Overflow);
        if to.client.options().is_reported {
            let text = format!("overflow: {} fell behind and lost its subscriptions", to.describe());
            self.report_for(&to.client, crate::Failure::new(Error::Overflow, text));
        }
    }

    fn report_loss(&self, to: &Subscription, dropped: u64, is_stalled: bool) {
        let cause = match is_stalled {
            true => format!("has stalled: it has not kept up for {:?}", to.client.options().block_timeout),
            false => "is full, and its publisher cannot be slowed".into(),
        };
        let text = format!("{} {cause}; its oldest messages are being dropped, so far {dropped}", to.describe());
        self.report_for(&to.client, crate::Failure::new(Error::Dropped, text));
    }
}
