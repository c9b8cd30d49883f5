//! What a member asks of the lines, and which of their messages it may have.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::task::Waker;

use super::LineName;
use crate::broker::{BrokerState, ClientState, Origin, PublishCall, Subscription};
use crate::message::Envelope;
use crate::sync::Thread;
use crate::{MAX_CHANNEL_LEN, Queued};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Only to learn whether a message waits.
    Peek,
    /// To learn how many wait.
    Count,
    /// To tell publishers that it is working through what it holds.
    ShowProgress,
    /// To hear of losses.
    Settle,
    Take,
}

/// A cache of the last look-up: the subscription by which a channel reaches a member. A change of the routes voids it.
#[derive(Default)]
pub(super) struct LastMatch {
    /// The member's serial number, and the routes' generation.
    key: Option<(u64, u32)>,
    channel: Vec<u8>,
    subscription: Option<Arc<Subscription>>,
    /// The messages that have been [added](Want::add): how many came by each subscription, in their order.
    pub parts: Vec<(Arc<Subscription>, usize)>,
}

/// The first message of a line that a member could take.
#[derive(Clone, Copy)]
pub(crate) struct Head<T> {
    pub stamp: u64,
    /// Lines with the same publisher are taken from in the order of their stamps. A line with `None` keeps that order
    /// with every other line.
    pub publisher: Option<u64>,
    pub line: T,
}

impl<T: Copy> Head<T> {
    /// The line with the oldest first message, and the last stamp that may be taken from it before another line's turn.
    pub fn oldest(heads: &[Self]) -> Option<(T, u64)> {
        let (place, first) = heads.iter().enumerate().min_by_key(|(_, head)| head.stamp)?;
        let is_rival = |other: &Self| first.publisher.zip(other.publisher).is_none_or(|(own, other)| own == other);
        let rivals = heads.iter().enumerate().filter(|&(other, head)| other != place && is_rival(head));
        Some((first.line, rivals.map(|(_, head)| head.stamp).min().unwrap_or(u64::MAX)))
    }
}

/// One look of one member at the lines: what it asks for, and what the supply has found.
pub(crate) struct Want<'a> {
    broker: &'a BrokerState,
    client: &'a ClientState,
    last: &'a mut LastMatch,
    /// What may still be added.
    left: Queued,
    pub group: u64,
    pub purpose: Purpose,
    /// Whether a message waits that the member could take.
    pub has_found: bool,
    /// Whether what has been taken was all that its line had.
    pub has_emptied: bool,
    /// How many wait, if they were to be counted.
    pub waiting: usize,
    /// The broker that published what has been taken, and the stamp of the last.
    pub(super) origin: u64,
    pub(super) stamp: u64,
    /// How many messages the lines have lost, and whether any were lost outside this broker's own lines.
    pub lost: (u64, bool),
    /// Whether an unknown number of messages were lost with the processes that had them.
    pub has_gap: bool,
    /// When a line last overflowed under `disconnect`, in nanoseconds since 1970.
    pub cut_at: u64,
    /// The publishers that are to be woken, once no lock is held.
    pub publishers: Vec<Waker>,
}

impl<'a> Want<'a> {
    pub(super) fn new(
        broker: &'a BrokerState,
        client: &'a ClientState,
        last: &'a mut LastMatch,
        purpose: Purpose,
    ) -> Self {
        let (has_found, has_emptied, waiting, origin, stamp, lost, cut_at, publishers) = Default::default();
        let (group, left) = (client.group().unwrap_or(0), Queued::default());
        Self {
            broker,
            client,
            last,
            left,
            group,
            purpose,
            has_found,
            has_emptied,
            waiting,
            origin,
            stamp,
            lost,
            has_gap: false,
            cut_at,
            publishers,
        }
    }

    pub fn hears_of_losses(&self) -> bool {
        matches!(self.purpose, Purpose::Settle | Purpose::Take)
    }

    /// Whether the member takes from such a line. `own` is the id by which lines name its broker.
    pub fn suits(&self, name: LineName, own: u64) -> bool {
        name.group == self.group && (name.origin != own || self.client.options().echo)
    }

    /// Whether one of the member's subscriptions matches. Another process may be changing `channel`.
    #[inline]
    pub fn matches(&mut self, channel: &[u8]) -> bool {
        let key = self.client.member().map(|member| (member.serial, self.broker.generation().load(Acquire)));
        if self.last.key != key || self.last.channel != channel {
            self.last.key = key;
            self.look_up(channel);
        }
        self.last.subscription.is_some()
    }

    #[inline(never)]
    fn look_up(&mut self, channel: &[u8]) {
        let LastMatch { channel: own, subscription, .. } = self.last;
        own.clear();
        own.extend_from_slice(&channel[..channel.len().min(MAX_CHANNEL_LEN)]);
        *subscription = PublishCall::new(self.broker, &Thread::current(), &Origin::NETWORK).resolve(own, |all| {
            all.iter().find(|to| to.is_grouped() && std::ptr::eq(&*to.client, self.client)).map(|to| to.to_arc())
        });
    }

    /// Begins to list the messages that are to be taken from a line, and forgets any that were listed before.
    pub fn begin(&mut self, line: LineName) {
        /// More than this is taken in several steps, so that members that try at once waste little.
        const MOST_BYTES: usize = 64 << 10;
        self.last.parts.clear();
        self.origin = line.origin;
        self.left = Queued { messages: self.client.options().prefetch, bytes: MOST_BYTES };
    }

    /// Lists one more message to take. Returns false if the member has enough, or does not subscribe to the channel.
    #[inline(always)]
    pub fn add(&mut self, envelope: Envelope<'_>, stamp: u64) -> bool {
        if self.left.messages == 0 || self.left.bytes == 0 {
            return false;
        }
        let channel = envelope.channel;
        if let Some((_, count)) = self.last.parts.last_mut().filter(|_| self.last.channel == channel) {
            *count += 1;
        } else if !self.add_other(channel) {
            return false;
        }
        self.left = self.left.minus(Queued { messages: 1, bytes: envelope.len() });
        self.stamp = stamp;
        true
    }

    #[inline(never)]
    fn add_other(&mut self, channel: &[u8]) -> bool {
        self.matches(channel);
        let Some(subscription) = &self.last.subscription else { return false };
        match self.last.parts.last_mut() {
            Some((last, count)) if Arc::ptr_eq(last, subscription) => *count += 1,
            _ => self.last.parts.push((subscription.clone(), 1)),
        }
        true
    }
}
