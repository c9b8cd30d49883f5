//! How a transport hands messages in.

#![allow(dead_code, reason = "each transport uses a part")]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::publish::audience;
use super::{BrokerState, ClientState, Origin, PublishCall, Subscription, SubscriptionRef};
use crate::Result;
use crate::log::{Appended, Mode, News, Patience};
use crate::message::{Envelope, Gap};
use crate::sync::Thread;

/// Leaves messages in mailboxes and backlogs. It never waits, and runs no callback.
pub(crate) struct Arrivals<'a> {
    call: PublishCall<'a>,
    /// The `block` clients that have been left full. Only a bus hears of them.
    pub full: Vec<Arc<ClientState>>,
    /// How many messages stalled clients have lost.
    pub lost: u64,
    /// The address of a subscription that has begun here, and that a bus's messages are to pass by. It is 0 for none.
    pub too_new: usize,
}

/// The generation of the routes, and a number of the link's.
type Stamp = (u32, u64);

/// A cache for one channel or pattern of a server: the key of its audience and the number of its receivers. It is valid
/// while its [`Stamp`] is current.
#[derive(Default)]
pub(crate) struct Memo(Cell<Option<(Stamp, u64, usize)>>);

impl<'a> Arrivals<'a> {
    pub fn new(broker: &'a BrokerState, thread: &'a Thread) -> Self {
        Self { call: PublishCall::new(broker, thread, &Origin::NETWORK), full: Vec::new(), lost: 0, too_new: 0 }
    }

    /// Shows `visit` each subscription that `channel` matches.
    pub fn resolve(&self, channel: &[u8], visit: impl FnMut(SubscriptionRef<'_>)) {
        self.call.resolve(channel, |receivers| receivers.iter().filter(|to| !to.is_grouped()).for_each(visit));
    }

    /// Shows `visit` one subscription to each pattern that `channel` matches.
    pub fn resolve_patterns(&self, channel: &[u8], visit: impl FnMut(SubscriptionRef<'_>)) {
        self.call.resolve(channel, |all| {
            all.patterns().iter().filter_map(|(_, to)| to.iter().find(|to| !to.is_grouped())).for_each(visit);
        });
    }

    /// Delivers a message to the subscriptions that a server sent it for, and returns how many they are. A `memo` saves
    /// going through them, while the routes and the number paired with the memo stay the same. If there is no memory
    /// for the message, each receiver gets a gap, and this fails so that the transport can report the loss.
    pub fn deliver_to<'r>(
        &mut self,
        envelope: Envelope<'_>,
        receivers: impl Iterator<Item = SubscriptionRef<'r>> + Clone,
        memo: Option<(&Memo, u64)>,
    ) -> Result<usize> {
        let mut place = None;
        let envelope = envelope.store(&mut place).inspect_err(|_| self.lose(receivers.clone()))?;
        let stamp = (self.call.broker.generation().load(Acquire), memo.map_or(0, |(_, number)| number));
        let known = memo.and_then(|(memo, _)| memo.0.get()).filter(|(old, ..)| *old == stamp);
        let (_, key, count) =
            known.unwrap_or_else(|| (stamp, audience(receivers.clone()).0, receivers.clone().count()));
        memo.inspect(|(memo, _)| memo.0.set(Some((stamp, key, count))));
        self.call.count(0, count as u64);
        self.fill(&envelope, (key, receivers), Mode::Never);
        Ok(count)
    }

    /// Counts one message as dropped for each of `receivers`, and marks its place.
    pub fn lose<'r>(&self, receivers: impl Iterator<Item = SubscriptionRef<'r>>) {
        for receiver in receivers {
            self.call.count(0, 1);
            self.call.broker.add_gap(&receiver.client, Gap::of(1));
        }
    }

    #[inline]
    fn fill<'r>(
        &mut self,
        envelope: &Envelope<'_>,
        (key, receivers): (u64, impl Iterator<Item = SubscriptionRef<'r>> + Clone),
        mode: Mode,
    ) {
        if self.call.broker.has_realtime.load(Relaxed) {
            self.call.fill_rings(envelope, receivers.clone());
        }
        let in_log = receivers.filter(|to| !to.client.options().realtime);
        let appended = self.call.append((key, in_log), envelope, &Patience::new(mode));
        self.take_note(appended);
    }

    #[inline]
    fn take_note(&mut self, appended: Appended<Subscription>) {
        for (to, news) in appended.news {
            match news {
                News::Full => self.full.push(to.client.clone()),
                News::Lost(count) => self.lost += count,
                News::Readable | News::CutOff | News::Report { .. } => {}
            }
        }
    }
}

/// A bus has a feed for each [`Class`] of clients, and its messages go to whoever of that class is subscribed when they
/// arrive. A `block` client takes them past its bound, and is then listed as full.
#[cfg(feature = "ipc")]
mod from_a_bus {
    use super::*;
    use crate::message::Records;
    use crate::routes::{Class, Destination, Subscriber};
    use crate::{Overflow, Queued};

    /// Records are lent to this many clients at most. For more, one copy into their common chunk costs less.
    const MOST_BORROWERS: usize = 8;

    impl BrokerState {
        /// The greatest bounds of the lossy clients, if deliveries to them can be put off. That is so if each is a
        /// mailbox that drops its oldest messages, has no reader waiting, and has not been read since the last call.
        /// Whoever next reads one of them, or waits for it, then [catches up](Self::catch_up).
        pub fn bounds_of_unread(&self) -> Option<Queued> {
            let mut clients = self.clients();
            clients.retain(|client| client.class() == Class::Lossy);
            // Mailboxes are armed under this lock, so one that is armed later finds itself marked.
            let _log = self.log.write();
            let suits = |client: &Arc<ClientState>| {
                let options = client.options();
                let drops_oldest = options.policy() == Overflow::DropOldest && !options.latest;
                let is_plain = client.destination() == Destination::MAILBOX && client.member().is_none();
                drops_oldest && is_plain && !client.cursor.is_armed()
            };
            if !clients.iter().all(suits) {
                return None;
            }
            let mailboxes = clients.iter().filter_map(|client| client.mailbox().ok());
            let read = mailboxes.filter(|mailbox| !mailbox.mark_unread()).count();
            let greatest =
                |a: Queued, b: Queued| Queued { messages: a.messages.max(b.messages), bytes: a.bytes.max(b.bytes) };
            clients.iter().map(|client| client.options().bounds()).reduce(greatest).filter(|_| read == 0)
        }
    }

    impl Arrivals<'_> {
        /// A filter for the subscriptions of `class`, which leaves out the one that is `too_new`.
        fn is_for(&self, class: Class) -> impl Fn(&SubscriptionRef<'_>) -> bool + Copy + use<> {
            let too_new = self.too_new;
            move |to| to.is_of(class) && std::ptr::from_ref::<Subscription>(to).addr() != too_new
        }

        /// A number that is the same for channels with the same receivers, until the routes' generation changes.
        #[inline]
        pub fn key(&self, channel: &[u8], class: Class) -> u64 {
            // Realtime mailboxes have no key, so channels that may have one are all told apart.
            let has_realtime = self.call.broker.has_realtime.load(Relaxed);
            let own = if has_realtime { self.call.broker.routes.hash_of(channel) } else { 0 };
            self.call.resolve(channel, |receivers| receivers.key(Some(class))) ^ own
        }

        /// Copies one message in, unless it is stored in a chunk of its own. It fails as `deliver_to` does.
        pub fn deliver(&mut self, envelope: Envelope<'_>, class: Class) -> Result<()> {
            let (call, mut place) = (self.call, None);
            call.resolve(envelope.channel, |all| {
                let receivers = all.iter().filter(self.is_for(class));
                let envelope = envelope.store(&mut place).inspect_err(|_| self.lose(receivers.clone()))?;
                let key = if self.too_new == 0 { all.key(Some(class)) } else { audience(receivers.clone()).0 };
                let is_for_all = key == all.key(None) && key != 0 && !call.broker.has_apart.load(Relaxed);
                call.count(0, if is_for_all { all.count() } else { receivers.clone().count() } as u64);
                self.fill(&envelope, (key, receivers), Mode::Paced);
                Ok(())
            })
        }

        /// Delivers records whose channels all had this [`key`](Self::key). `channel` is a copy of the first record's
        /// channel. If all the receivers are suitable mailboxes or hosts' callbacks, they read the records in place.
        /// Otherwise each record is delivered singly, and `show_life` is called now and then.
        pub fn deliver_span(
            &mut self,
            (channel, key): (&[u8], u64),
            mut records: Records,
            class: Class,
            show_life: impl Fn(),
        ) -> Result<()> {
            let call = self.call;
            let is_lent = call.resolve(channel, |all| {
                let receivers = all.iter().filter(self.is_for(class));
                let borrows = |to: SubscriptionRef<'_>| {
                    let options = to.client.options();
                    let suits = matches!(options.policy(), Overflow::Block | Overflow::DropOldest) && !options.latest;
                    suits && !matches!(to.client.destination(), Destination::ANY_THREAD | Destination::REALTIME)
                };
                // A client with two matching subscriptions would get the whole span for one, and then again for the
                // other.
                let is_twice = |(index, to): (usize, SubscriptionRef<'_>)| {
                    receivers.clone().take(index).any(|other| Arc::ptr_eq(&other.client, &to.client))
                };
                if all.count() > MOST_BORROWERS
                    || all.key(Some(class)) != key
                    || !receivers.clone().all(borrows)
                    || receivers.clone().enumerate().any(is_twice)
                {
                    return false;
                }
                let (mut appended, mut log) = (Appended::default(), call.broker.log.write());
                let positions = log.take_positions(records.count());
                for (rank, to) in (0..).zip(receivers) {
                    call.count(0, records.count() as u64);
                    // Only a backlog merges its clients by position.
                    let last = if to.client.destination().is_callback() { *positions.end() } else { 0 };
                    log.lend(to, &records, (last, rank), &mut appended);
                }
                call.enlist(&appended, *positions.start());
                drop(log);
                call.settle(&appended);
                self.take_note(appended);
                true
            });
            let (mut outcome, mut own) = (Ok(()), Vec::new());
            while let Some(record) = records.front().filter(|_| !is_lent) {
                // The channel is copied before it is matched, because another process could change it meanwhile.
                own.clear();
                own.extend_from_slice(record.envelope.channel);
                let envelope = Envelope { channel: &own, ..record.envelope };
                outcome = outcome.and(self.deliver(envelope, class));
                records.advance(record.next);
                if records.count() % 32 == 31 {
                    show_life();
                }
            }
            outcome
        }

        /// Notes that the receivers of `channel` have missed this many messages.
        pub fn mark_gap(&self, channel: &[u8], class: Class, count: u64) {
            self.call.resolve(channel, |all| {
                for to in all.iter().filter(self.is_for(class)) {
                    self.call.count(0, count);
                    self.miss(&to, Gap::of(count));
                }
            });
        }

        /// Notes that any client of that class may have missed messages.
        pub fn mark_unknown_gap(&self, class: Class) {
            for client in self.call.broker.subscribed_clients().filter(|client| client.class() == class) {
                let any = client.holdings().lock().iter().next().cloned();
                any.inspect(|to| self.miss(to, Gap::UNKNOWN));
            }
        }

        fn miss(&self, to: &Subscription, gap: Gap) {
            self.call.broker.add_gap(&to.client, gap);
            if to.client.options().policy() == Overflow::Disconnect && to.client.check_open().is_ok() {
                self.call.cut_off(to);
            }
        }
    }
}
