//! What waits for one client: places in the log, in order, and the gaps between them.
//!
//! Invariant: `queued` is the sum over the spans. Only the last span can be empty, and only while it is open.

use std::collections::VecDeque;
use std::sync::Arc;

use super::latest::Latest;
use super::{MailboxOptions, Queued, Receiver};
use crate::message::{Envelope, Gap, Records};

/// Consecutive records that all came to a client in the same way.
pub(crate) struct Span<R> {
    pub records: Records,
    /// The subscription, where the reader needs it: for its pattern, or to see whether a callback may still run.
    pub receiver: Option<Arc<R>>,
    /// The position of the last record, if it is alone in its chunk or was lent to a callback. Those before it count up
    /// to that. It is 0 for records that carry their own positions, or need none.
    pub(super) position: u64,
    /// The receiver's place among those of the same publish.
    pub(super) rank: u32,
    /// What the client has missed just before the first record.
    pub(super) gap: Gap,
}

impl<R: Receiver> Span<R> {
    #[inline(always)]
    pub fn pattern(&self) -> Option<&[u8]> {
        self.receiver.as_deref().and_then(R::pattern)
    }

    #[inline(always)]
    pub(super) fn queued(&self) -> Queued {
        let each = Queued::OVERHEAD + self.pattern().map_or(0, <[u8]>::len);
        Queued { messages: self.records.count(), bytes: self.records.bytes() + self.records.count() * each }
    }

    pub(super) fn receiver_address(&self) -> usize {
        self.receiver.as_ref().map_or(0, |receiver| Arc::as_ptr(receiver).addr())
    }
}

pub(super) struct Spans<R> {
    list: VecDeque<Span<R>>,
    pub queued: Queued,
    /// Whether the last span grows with its chunk.
    is_open: bool,
    /// What the client has missed after the last record.
    last_gap: Gap,
    /// With this, each span is one record, and none is open.
    latest: Option<Box<Latest>>,
}

impl<R: Receiver> Spans<R> {
    /// Empty spans for a client. A group's member does not apply `latest` here, because its group's lines do.
    pub fn of(options: &MailboxOptions) -> Self {
        Self::new(options.latest && options.group == 0)
    }

    fn new(keeps_latest: bool) -> Self {
        let (list, queued, is_open, last_gap) = Default::default();
        Self { list, queued, is_open, last_gap, latest: keeps_latest.then(Box::default) }
    }

    /// What waits, less the message that this one would replace.
    pub fn queued_beside(&self, envelope: &Envelope<'_>, receiver: usize) -> Queued {
        let replaced = self.latest.as_ref().and_then(|latest| latest.find(&self.list, envelope.channel, receiver));
        replaced.map_or(self.queued, |index| self.queued.minus(self.list[index].queued()))
    }

    /// Adds records at the end, where no span is open. Returns whether they replaced a message instead.
    pub fn push(&mut self, mut new: Span<R>) -> bool {
        self.queued = self.queued.plus(new.queued());
        if let Some(latest) = &mut self.latest {
            let channel = new.records.front().map_or(&[][..], |record| record.envelope.channel);
            if let Some(index) = latest.find(&self.list, channel, new.receiver_address()) {
                self.queued = self.queued.minus(self.list[index].queued());
                self.list[index].records = new.records;
                return true;
            }
            latest.push(channel, new.receiver_address());
        }
        new.gap = std::mem::take(&mut self.last_gap);
        let is_alike = |last: &&mut Span<R>| {
            (last.receiver_address(), last.rank, Gap::NONE) == (new.receiver_address(), new.rank, new.gap)
                && last.position == new.position.saturating_sub(new.records.count() as u64)
        };
        if let Some(last) = self.list.back_mut().filter(is_alike)
            && last.records.join(&new.records)
        {
            last.position = new.position;
        } else {
            // Most clients never have a second span.
            self.list.reserve_exact(usize::from(self.list.capacity() == 0));
            self.list.push_back(new);
        }
        false
    }

    /// Lets the last span, which ends at its chunk's committed mark, grow with that.
    pub fn open(&mut self) {
        self.is_open = true;
    }

    /// Takes in what has been committed to the open span. Returns how many messages that is.
    #[inline]
    pub fn follow(&mut self) -> usize {
        let Some(last) = self.list.back_mut().filter(|_| self.is_open) else { return 0 };
        let before = last.queued();
        last.records.follow();
        let new = last.queued().minus(before);
        self.queued = self.queued.plus(new);
        new.messages
    }

    /// Ends the open span where it was last followed.
    pub fn close(&mut self) {
        self.is_open = false;
        if let Some(empty) = self.list.back().filter(|last| last.records.count() == 0) {
            self.last_gap.add(empty.gap);
            self.list.pop_back();
        }
    }

    /// Notes a loss after all that waits. No span is open.
    pub fn add_gap(&mut self, gap: Gap) {
        self.last_gap.add(gap);
    }

    /// The gap that comes before the next message.
    #[inline(always)]
    pub fn first_gap(&mut self) -> &mut Gap {
        self.list.front_mut().map_or(&mut self.last_gap, |first| &mut first.gap)
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&Span<R>> {
        self.list.front().filter(|first| first.records.count() > 0)
    }

    /// Shows `take` between one and `most` messages, each with its pattern, and moves past them. Returns how many. That is
    /// 0 if there is none, a gap comes first, or the first cannot be read.
    #[inline(always)]
    pub fn take_first(&mut self, most: usize, take: &mut impl FnMut(&Envelope<'_>, Option<&[u8]>)) -> usize {
        let Some(first) = self.list.front_mut().filter(|first| first.gap == Gap::NONE) else { return 0 };
        let Some(record) = first.records.front() else { return 0 };
        let (pattern, mut next) = (first.pattern(), record.next);
        take(&record.envelope, pattern);
        if most > 1 {
            next = first.records.pass_alike(
                &record,
                most - 1,
                #[inline(always)]
                |alike| take(alike, pattern),
            );
        }
        let count = 1 + (next.messages - record.next.messages) as usize;
        self.queued.messages -= count;
        self.queued.bytes -= count * Queued::one(&record.envelope, pattern).bytes;
        first.records.advance(next);
        if first.records.count() == 0 && !(self.is_open && self.list.len() == 1) {
            self.remove_first();
        }
        count
    }

    /// Lets `take` remove records from the start of the first span, which has some.
    #[inline(always)]
    pub fn take_with<T>(&mut self, take: impl FnOnce(&mut Span<R>) -> T) -> T {
        let is_open = self.is_open && self.list.len() == 1;
        let first = self.list.front_mut().expect("a message waits");
        let before = first.queued();
        let taken = take(first);
        self.queued = self.queued.minus(before.minus(first.queued()));
        if first.records.count() == 0 && !is_open {
            self.remove_first();
        }
        taken
    }

    #[inline(never)]
    fn remove_first(&mut self) {
        let Some(first) = self.list.pop_front() else { return };
        // Bytes are left only if another process has shortened its records.
        self.queued = self.queued.minus(first.queued());
        self.first_gap().add(first.gap);
        if let Some(latest) = &mut self.latest {
            latest.pop();
        }
        if self.list.len() * 4 <= self.list.capacity() && self.list.capacity() > 2 {
            self.list.shrink_to((self.list.len() * 2).max(2));
        }
    }

    /// Drops the oldest message, or with `whole_span` all that lie with it. Returns how many.
    pub fn drop_first(&mut self, whole_span: bool) -> u64 {
        self.take_with(|first| {
            let before = first.records.count();
            match first.records.front().filter(|_| !whole_span) {
                Some(record) => first.records.advance(record.next),
                None => drop(first.records.split_first(usize::MAX, usize::MAX)),
            }
            let count = (before - first.records.count()) as u64;
            first.gap.add(Gap::of(count));
            count
        })
    }

    /// Forgets the spans that fail `keep`, and returns how many messages they had. No span is open.
    pub fn retain(&mut self, keep: impl Fn(&Span<R>) -> bool) -> u64 {
        let old = std::mem::replace(self, Self::new(self.latest.is_some()));
        for span in old.list {
            self.add_gap(span.gap);
            if keep(&span) {
                self.push(span);
            }
        }
        self.add_gap(old.last_gap);
        (old.queued.messages - self.queued.messages) as u64
    }

    #[cfg(any(feature = "ipc", feature = "server"))]
    pub fn records(&mut self) -> impl Iterator<Item = &mut Records> {
        self.list.iter_mut().map(|span| &mut span.records)
    }
}
