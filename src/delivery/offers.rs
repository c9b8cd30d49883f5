//! Offering a message to mailboxes and backlogs, waiting for room in them, and counting the loss.
//!
//! Nothing here waits while it borrows from a pin: the first pass returns owned references to the
//! subscriptions that were full, and the publisher lets go of its pin before the second.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::spool::Parcel;
use super::{Backlog, Home, Inbox, Member, Offer, Patience, Publisher};
use crate::routes::{Receiver, Subscription};
use crate::sync::fork::Section;
use crate::sync::{Deadline, Parker};
use crate::{Error, Overflow};

/// A host gets its thread back this often while it waits for room, to answer signals.
const HOST_SLEEP: Duration = Duration::from_millis(50);

/// One publish's wait for room. All its timeouts run from the same start.
struct Wait {
    parker: Parker,
    start: Instant,
    interrupted: bool,
}

impl Wait {
    fn new() -> Self {
        Self { parker: Parker::default(), start: Instant::now(), interrupted: false }
    }

    fn deadline(&self, timeout: Duration) -> Deadline {
        Deadline::after(Some(timeout.saturating_sub(self.start.elapsed())))
    }

    fn patience(&self, timeout: Duration) -> Patience<'_> {
        if self.interrupted || self.start.elapsed() >= timeout { Patience::None } else { Patience::Wait(&self.parker) }
    }
}

impl Publisher<'_> {
    fn patience(&self) -> Patience<'static> {
        if self.origin.network { Patience::None } else { Patience::Ask }
    }

    /// Acts on a loss that its client has counted.
    fn settle_loss(&self, member: &Member, offer: Offer) {
        self.hub.dropped.fetch_add(offer.dropped(), Relaxed);
        if matches!(offer, Offer::Overflowed) {
            self.hub.dismiss(member, Error::Overflow);
        }
    }

    /// Returns false if the offer is still open.
    #[inline]
    pub(super) fn offer_to_mailbox(&self, parcel: &Parcel<'_>, to: &Subscription, patience: Patience<'_>) -> bool {
        let Inbox::Mailbox(queue) = &to.member.inbox else { unreachable!("its home is a mailbox") };
        let offer = queue.offer(&to.member.options, parcel, to.topic.as_pattern(), patience);
        if offer.dropped() > 0 {
            to.member.dropped.fetch_add(offer.dropped(), Relaxed);
            self.settle_loss(&to.member, offer);
        }
        !matches!(offer, Offer::Full)
    }

    /// Leaves the message in a client's mailbox or backlog. Returns false, having done nothing, if
    /// that must be waited for.
    #[inline(never)]
    pub(super) fn fill_one(&self, channel: &[u8], data: &[u8], to: Receiver<'_>) -> bool {
        let parcel = Parcel::new(channel, data);
        if to.member.home() == Home::MAILBOX {
            self.offer_to_mailbox(&parcel, &to, self.patience())
        } else {
            self.offer_to_backlog(&parcel, &[to], self.patience())
        }
    }

    /// Returns the subscriptions that must be waited for.
    #[inline]
    pub(super) fn fill_mailboxes(&self, parcel: &Parcel<'_>, mailboxes: &[Receiver<'_>]) -> Vec<Arc<Subscription>> {
        // The mailboxes' locks then share one section, which halves their cost.
        let _section = (mailboxes.len() > 1).then(Section::enter);
        let mut full = Vec::new();
        // A client's later deliveries stay behind the one that waits.
        let mut waiting: Option<HashSet<*const Member>> = None;
        for receiver in mailboxes {
            let member = Arc::as_ptr(&receiver.member);
            if waiting.as_ref().is_some_and(|waiting| waiting.contains(&member))
                || !self.offer_to_mailbox(parcel, receiver, self.patience())
            {
                waiting.get_or_insert_default().insert(member);
                full.push(receiver.to_arc());
            }
        }
        full
    }

    /// Waits on all of them at once, so that one stuck reader delays no other.
    pub(super) fn wait_for_mailboxes(&self, parcel: &Parcel<'_>, full: &[Arc<Subscription>]) {
        let mut wait = Wait::new();
        let mut open: Vec<&Subscription> = full.iter().map(|subscription| &**subscription).collect();
        loop {
            let mut waiting = HashSet::new();
            open.retain(|to| {
                let member = Arc::as_ptr(&to.member);
                let patience = wait.patience(to.member.options.block_timeout);
                let is_open = waiting.contains(&member) || !self.offer_to_mailbox(parcel, to, patience);
                if is_open {
                    waiting.insert(member);
                }
                is_open
            });
            match open.iter().map(|to| to.member.options.block_timeout).min() {
                Some(timeout) => self.sleep(&mut wait, timeout),
                None => break,
            }
        }
        for subscription in full {
            if let Inbox::Mailbox(queue) = &subscription.member.inbox {
                queue.forget_publisher(&wait.parker);
            }
        }
    }

    /// The backlog that a callback waits in when this publisher may not run it.
    fn backlog_of<'m>(&'m self, member: &'m Member) -> &'m Backlog {
        self.hub.backlog_of(member).expect("its home is not a mailbox")
    }

    fn offer_to_backlog(&self, parcel: &Parcel<'_>, group: &[Receiver<'_>], patience: Patience<'_>) -> bool {
        self.backlog_of(&group[0].member).offer(parcel, group, patience, &self.lane.marks, |receiver, offer| {
            self.settle_loss(&receiver.member, offer);
        })
    }

    /// Returns the subscriptions that must be waited for, grouped by backlog.
    pub(super) fn fill_backlogs(&self, parcel: &Parcel<'_>, callbacks: &mut [Receiver<'_>]) -> Vec<Arc<Subscription>> {
        if !callbacks.is_sorted_by_key(|receiver| receiver.member.home()) {
            callbacks.sort_by_key(|receiver| receiver.member.home());
        }
        let mut full = Vec::new();
        for group in by_backlog(callbacks) {
            if !self.offer_to_backlog(parcel, group, self.patience()) {
                full.extend(group.iter().map(|receiver| receiver.to_arc()));
            }
        }
        full
    }

    /// A backlog takes a publish whole, so it is waited for as long as its most patient client asks.
    #[inline]
    pub(super) fn wait_for_backlogs(&self, parcel: &Parcel<'_>, full: &[Arc<Subscription>]) {
        if full.is_empty() {
            return;
        }
        let mut wait = Wait::new();
        let full: Vec<_> = full.iter().map(Receiver::of).collect();
        for group in by_backlog(&full) {
            let options = group.iter().map(|receiver| &receiver.member.options);
            let blocking = options.filter(|options| options.overflow == Some(Overflow::Block));
            let timeout = blocking.map(|options| options.block_timeout).max().unwrap_or_default();
            while !self.offer_to_backlog(parcel, group, wait.patience(timeout)) {
                self.sleep(&mut wait, timeout);
            }
            self.backlog_of(&group[0].member).forget_publisher(&wait.parker);
        }
    }

    fn sleep(&self, wait: &mut Wait, timeout: Duration) {
        let deadline = wait.deadline(timeout);
        match self.origin.backlog.and_then(Backlog::host) {
            Some(host) => {
                let deadline = deadline.earlier(Deadline::after(Some(HOST_SLEEP)));
                wait.interrupted = !host.sleep(&mut || wait.parker.sleep(deadline));
            }
            None => wait.parker.sleep(deadline),
        }
    }
}

fn by_backlog<'s, 'r>(sorted: &'s [Receiver<'r>]) -> impl Iterator<Item = &'s [Receiver<'r>]> {
    sorted.chunk_by(|a, b| a.member.home() == b.member.home())
}
