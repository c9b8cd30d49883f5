//! A mailbox: a cursor on the log, and those who wait for it.
//!
//! Invariant: whoever is going to wait first tells the [`watchers`], and then arms the mailbox, which fails if a
//! receive would not wait. Whoever disarms it wakes them. So no wake-up is lost.

mod realtime;
mod waiting;
mod watchers;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use realtime::Realtime;
pub(crate) use waiting::Source;
use watchers::Watchers;

use super::{BrokerState, ClientState, Lent};
use crate::log::Nothing;
use crate::message::{Envelope, Gap};
use crate::sync::rare;
use crate::{Error, MailboxOptions, Message, OwnedMessage, Queued, Result};

/// Each method is given the client that has this mailbox, and its broker.
pub(crate) struct Mailbox {
    /// The ring of a realtime mailbox. If there is one, messages wait there and not in the client's cursor.
    realtime: Option<Box<Realtime>>,
    watchers: Watchers,
}

pub(crate) enum Received {
    Messages(usize),
    /// It comes before the next message.
    Gap(Gap),
}

fn marks_gaps(client: &ClientState) -> bool {
    client.cursor.marks_gaps.load(Relaxed)
}

impl Mailbox {
    pub(super) fn new(options: &MailboxOptions) -> Result<Self> {
        options.check()?;
        let realtime = options.realtime.then(|| Realtime::new(options).map(Box::new)).transpose()?;
        Ok(Self { realtime, watchers: Watchers::default() })
    }

    /// Returns whether nobody has received from it, or waited for it, since the last call.
    #[cfg(feature = "ipc")]
    pub(super) fn mark_unread(&self) -> bool {
        !self.watchers.is_attended.swap(false, Relaxed)
    }

    /// Takes in what a bus has put off while nobody was reading.
    #[inline(always)]
    fn attend(&self, broker: &BrokerState) {
        if !self.watchers.is_attended.load(Relaxed) {
            rare();
            self.watchers.is_attended.store(true, Relaxed);
            broker.catch_up();
        }
    }

    /// Shows `take` between one and `most` messages, each with its pattern, waiting up to `timeout` for the first.
    /// `take` runs under a lock, and only stores them.
    #[inline(always)]
    pub fn receive(
        &self,
        owner @ (_, client): (&BrokerState, &ClientState),
        timeout: Option<Duration>,
        most: usize,
        mut take: impl FnMut(&Envelope<'_>, Option<&[u8]>),
    ) -> Result<Received> {
        self.read_with(
            owner,
            timeout,
            #[inline(always)]
            |gathers| {
                if let Some(realtime) = &self.realtime {
                    return realtime.take(most, marks_gaps(client), &mut take).inspect(|_| self.after_taking(owner));
                }
                let (count, seems_empty) = client.cursor.take((most, gathers), &mut take)?;
                if seems_empty {
                    self.after_taking(owner);
                }
                Ok(count)
            },
        )
    }

    /// Calls `visit` for between one and `most` messages where they lie, waiting up to `timeout` for the first.
    /// It runs under no lock.
    #[inline(always)]
    pub fn poll(
        &self,
        owner @ (broker, client): (&BrokerState, &ClientState),
        timeout: Option<Duration>,
        most: usize,
        mut visit: impl FnMut(&Message),
    ) -> Result<Received> {
        if self.realtime.is_some() || most == 0 {
            return self.poll_copies(owner, timeout, most, &mut visit);
        }
        let mut next = None;
        let received = self.read_with(owner, timeout, |gathers| {
            let mut reading = client.cursor.read();
            reading.look(gathers).map(|()| next.insert(reading.take_span(most)).records.count())
        });
        let (mut count, readers) = (0, &*client.cursor.readers);
        while let Some(span) = next.take() {
            let (pattern, mut records) = (span.receiver.as_ref().and_then(|it| it.topic.as_pattern()), span.records);
            count += records.count();
            while let Some(record) = records.front() {
                let mut message = Lent::new(record.envelope, &broker.on_error, 0).with_pattern(pattern);
                visit(&message);
                readers.beat();
                let next = records.pass_alike(
                    &record,
                    usize::MAX,
                    #[inline(always)]
                    |alike| {
                        // SAFETY: the records outlive the message, and this one has the same lengths.
                        unsafe { message.move_to(alike) };
                        visit(&message);
                        readers.beat();
                    },
                );
                records.advance(next);
            }
            // Only a member that breaks the protocol leaves records that cannot be read.
            client.cursor.count_dropped(records.count() as u64);
            count -= records.count();
            let mut reading = client.cursor.read();
            if count < most && reading.is_next_a_message() {
                next = Some(reading.take_span(most - count));
            } else if reading.seems_empty() {
                drop(reading);
                self.after_taking(owner);
            }
        }
        received.map(|received| if let Received::Gap(_) = received { received } else { Received::Messages(count) })
    }

    /// A publisher may overwrite a ring at any time, so each of its messages is copied out first.
    #[inline(never)]
    fn poll_copies(
        &self,
        owner @ (broker, _): (&BrokerState, &ClientState),
        timeout: Option<Duration>,
        most: usize,
        visit: &mut dyn FnMut(&Message),
    ) -> Result<Received> {
        let mut copies = [const { None }; 32];
        let (most, mut places) = (most.min(copies.len()), copies.iter_mut());
        let received = self.receive(owner, timeout, most, |it, pattern| {
            places.next().into_iter().for_each(|place| *place = Some(OwnedMessage::new(it, pattern)));
        });
        for message in copies.iter().flatten() {
            let envelope = Envelope::new(message.channel(), message.data());
            visit(&Lent::new(envelope, &broker.on_error, 0).with_pattern(message.pattern()));
        }
        received
    }

    #[inline(always)]
    fn read_with(
        &self,
        owner @ (broker, client): (&BrokerState, &ClientState),
        timeout: Option<Duration>,
        mut attempt: impl FnMut(bool) -> Result<usize, Nothing>,
    ) -> Result<Received> {
        if client.cursor.readers.note_thread() {
            rare();
            broker.note_reader();
        }
        self.attend(broker);
        match attempt(timeout != Some(Duration::ZERO)) {
            Ok(count) => Ok(Received::Messages(count)),
            Err(nothing) => self.wait(owner, nothing, timeout, &mut attempt),
        }
    }

    /// Call it when the last message may have been taken. Arming an empty mailbox lowers its descriptor, and in a
    /// broker with many audiences lets its chunk be freed.
    #[inline(always)]
    fn after_taking(&self, (broker, client): (&BrokerState, &ClientState)) {
        if (self.watchers.has_flag() || broker.log.has_many_audiences()) && !self.is_readable(client) {
            self.rest(broker, client);
        }
    }

    fn is_readable(&self, client: &ClientState) -> bool {
        match &self.realtime {
            Some(realtime) => realtime.is_readable(marks_gaps(client)),
            None => client.cursor.read().is_readable(),
        }
    }

    /// Has the next message wake the watchers. Returns false if a receive would not wait.
    fn rest(&self, broker: &BrokerState, client: &ClientState) -> bool {
        self.watchers.set_flag(false);
        let is_armed = match &self.realtime {
            Some(realtime) => realtime.arm(marks_gaps(client)),
            // One that is armed already needs nothing of the log.
            None => client.cursor.read().is_idle() || broker.log.write().arm(&client.cursor),
        };
        self.attend(broker);
        if let Some(member) = client.member().filter(|_| is_armed) {
            return broker.rest_member(member);
        }
        if !is_armed {
            // Another thread may take the waiting message, and the other watchers would then sleep on an unarmed
            // mailbox.
            self.announce(client);
        }
        is_armed
    }

    /// Whether anybody may be waiting for it.
    pub(super) fn is_watched(&self) -> bool {
        self.watchers.are_any()
    }

    /// Tells the watchers that a receive would not wait.
    pub(super) fn announce(&self, client: &ClientState) {
        if self.realtime.is_some() {
            self.watchers.set_flag(true);
        } else if self.watchers.has_flag() {
            // Under the lock, so that it is not raised for a message that has been taken already.
            let mut reading = client.cursor.read();
            let is_roused = client.member().is_some() && !client.cursor.is_armed();
            self.watchers.set_flag(reading.is_readable() || is_roused);
        }
        self.watchers.wake(self.realtime.is_some());
    }

    /// Leaves a message in a realtime mailbox, with no lock and no allocation.
    #[inline(never)]
    pub(super) fn push_realtime(&self, client: &ClientState, envelope: &Envelope<'_>, pattern: Option<&[u8]>) {
        let realtime = self.realtime.as_ref().expect("its destination says so");
        let mut dropped = 0;
        let is_stored = realtime.ring.push(envelope.channel, envelope.data, pattern, &mut dropped);
        client.cursor.count_dropped(dropped);
        if (is_stored || marks_gaps(client)) && realtime.disarm() {
            self.announce(client);
        }
    }

    /// Notes a gap in a realtime mailbox. For any other mailbox it does nothing, and returns false.
    pub(super) fn add_realtime_gap(&self, gap: Gap) -> bool {
        let Some(realtime) = &self.realtime else { return false };
        realtime.ring.add_gap(gap);
        if realtime.disarm() {
            self.watchers.set_flag(true);
            self.watchers.wake(true);
        }
        true
    }

    pub fn queued(&self, client: &ClientState) -> Queued {
        self.realtime.as_ref().map_or_else(|| client.cursor.queued(), |realtime| realtime.ring.queued())
    }

    /// Has `waker` woken now if a receive would not wait, and otherwise when the mailbox becomes readable. With
    /// `is_lasting` it is also woken each later time that the mailbox becomes readable, after a receive has found it
    /// empty.
    pub fn add_waker(&self, (broker, client): (&BrokerState, &ClientState), waker: &Waker, is_lasting: bool) {
        client.cursor.is_on_loop.store(true, Relaxed);
        self.watchers.add(waker, is_lasting);
        self.rest(broker, client);
    }

    pub fn remove_wakers(&self) {
        self.watchers.remove_wakers();
    }

    pub fn remove_waker(&self, waker: &Waker) {
        self.watchers.remove_waker(waker);
    }

    pub fn fd(&self, (broker, client): (&BrokerState, &ClientState)) -> Result<RawFd> {
        let (fd, is_new) = (client.cursor.read(), self.watchers.fd()).1?;
        if is_new {
            client.cursor.is_on_loop.store(true, Relaxed);
            self.rest(broker, client);
        }
        Ok(fd)
    }

    /// Accepts nothing more, and wakes every reader and publisher. The first reason stands.
    pub(super) fn end(&self, broker: &BrokerState, client: &ClientState, reason: Error) {
        self.realtime.as_ref().inspect(|realtime| realtime.end(reason));
        let mut is_news = false;
        let publishers = broker.log.write().end(&client.cursor, reason, |_| is_news = true);
        if self.realtime.as_ref().map_or(is_news, |realtime| realtime.disarm()) {
            self.announce(client);
        }
        match reason {
            // They are the parent's, and waking them could run user code.
            Error::Forked => std::mem::forget(publishers),
            _ => publishers.into_iter().for_each(Waker::wake),
        }
    }

    /// Lets go of the messages, the wakers and the descriptor of an ended mailbox. A ring stays, since a publisher may
    /// still be in it.
    pub fn clear(&self, (broker, client): (&BrokerState, &ClientState)) {
        let forgotten = broker.log.write().retain(&client.cursor, |_| false);
        drop(forgotten);
        self.watchers.clear();
        crate::sync::blocks::release_own();
    }

    /// In a forked child that rejoins, empties the mailbox and undoes the end that the fork gave it.
    pub(super) fn reopen(&self, broker: &BrokerState, client: &ClientState) {
        let is_reopened = broker.log.write().reopen(&client.cursor);
        if self.realtime.as_ref().map_or(is_reopened, |realtime| realtime.reopen()) {
            self.watchers.forget_parents_flag();
            self.rest(broker, client);
        }
    }

    /// In a forked child, forgets the publishers and readers that were left behind.
    ///
    /// # Safety
    /// This is the process's only thread, and it did not fork from a signal handler in mid publish.
    pub(super) unsafe fn forget_other_threads(&self, client: &ClientState) {
        self.watchers.forget_other_threads();
        client.cursor.forget_streak();
        client.member().inspect(|member| member.forget_other_threads());
        if let Some(realtime) = &self.realtime {
            // SAFETY: the contract is the same.
            client.cursor.count_dropped(unsafe { realtime.ring.forget_other_threads() } as u64);
        }
    }
}
