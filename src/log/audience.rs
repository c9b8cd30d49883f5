//! The receivers that messages have in common, and the chunk in which those are stored for all of them.
//!
//! Invariant: each member either follows the audience or is listed in `apart`. Every follower has `room` for more.

use std::sync::Arc;

use super::cursor::{Following, State};
use super::overflow::Verdict;
use super::{Overflow, Queued, Receiver};
use crate::message::record::{self, Mark};
use crate::message::shortcut::{Offer, record_bytes_within};
use crate::message::{Envelope, Records, Tail};

/// Chunks grow to this size, or more for a crowd. Opening one costs a visit to each member.
pub(super) const CHUNK: usize = 64 << 10;
/// Once this many bytes wait for a member, chunks grow to an eighth of this size. Nearly all of such a chunk is whole
/// pages, which can go back to the system.
const FAR_BEHIND: usize = 4 << 20;
/// More members than this are a crowd.
const CROWD: usize = 64;

const ANY: Queued = Queued { messages: usize::MAX, bytes: usize::MAX };

pub(super) struct Audience<R> {
    pub key: u64,
    pub members: Vec<Arc<R>>,
    /// The members that are handed each message one by one: those that are asleep, nearly full, or busy elsewhere.
    pub apart: Vec<u32>,
    pub tail: Option<Tail>,
    /// What may be appended before the followers have to be looked at again.
    room: Queued,
    /// The most that a message counts towards a follower's `max_bytes`, beside its channel and payload.
    overhead: usize,
    /// Whether a member has been found far behind since the chunk was opened.
    has_laggard: bool,
}

impl<R: Receiver> Audience<R> {
    pub fn new(key: u64) -> Self {
        Self { key, members: Vec::new(), apart: Vec::new(), tail: None, room: ANY, overhead: 0, has_laggard: false }
    }

    pub fn has_followers(&self) -> bool {
        self.apart.len() < self.members.len()
    }

    pub fn is_crowd(&self) -> bool {
        self.members.len() > CROWD
    }

    /// Lists every member as apart, so that the audience has no followers.
    pub fn set_all_apart(&mut self) {
        self.apart.clear();
        self.apart.extend(0..self.members.len() as u32);
        (self.room, self.overhead) = (ANY, 0);
    }

    #[inline(always)]
    pub fn has_room(&self, envelope: &Envelope<'_>) -> bool {
        self.room.messages > 0 && self.room.bytes >= self.overhead + envelope.len()
    }

    /// Appends a message for the followers, who have room. Returns false if the chunk has none.
    #[inline(always)]
    pub fn push(&mut self, envelope: &Envelope<'_>, position: u64) -> bool {
        let is_pushed = self.tail.as_mut().is_some_and(
            #[inline(always)]
            |tail| tail.push(envelope, position),
        );
        if is_pushed {
            self.room = self.room.minus(Queued { messages: 1, bytes: self.overhead + envelope.len() });
        }
        is_pushed
    }

    /// As much of the chunk as the members have room for, if all of them follow.
    pub fn offer(&self) -> Option<Offer> {
        let most = record_bytes_within(self.room.messages, self.room.bytes, self.overhead);
        self.tail.as_ref().filter(|_| self.apart.is_empty()).map(|tail| tail.offer(most, self.key))
    }

    /// Counts the messages that a shortcut has written, and returns how many they are.
    pub fn take_in_borrowed(&mut self) -> u64 {
        let (messages, bytes) = self.tail.as_mut().map(Tail::take_in_borrowed).unwrap_or_default();
        self.room = self.room.minus(Queued { messages, bytes: bytes + messages * self.overhead });
        messages as u64
    }

    /// Whether the message would go in the chunk that is open.
    pub fn fits(&self, envelope: &Envelope<'_>) -> bool {
        envelope.stored.is_none() && self.tail.as_ref().is_some_and(|tail| tail.has_room(envelope))
    }

    /// Appends a message, and returns its record. If the message does not [fit](Self::fits), the audience must have no
    /// followers.
    pub fn write(&mut self, envelope: &Envelope<'_>, position: u64) -> Records {
        if !self.fits(envelope) {
            self.open_chunk(envelope);
        }
        let mut records = self.tail.as_ref().expect("a chunk is open").next_records();
        self.push(envelope, position);
        records.follow();
        records
    }

    /// Chunks grow only by being filled, since an audience may never have another message.
    fn open_chunk(&mut self, envelope: &Envelope<'_>) {
        // A cursor can keep a chunk at each end for a single record, so chunks are small beside the bounds.
        let bounds = self.members.iter().map(|member| member.cursor().options.max_bytes / 4);
        let usual = if std::mem::take(&mut self.has_laggard) { FAR_BEHIND / 8 } else { CHUNK };
        let largest =
            bounds.fold(0, usize::saturating_add).min(usual.max(64 * self.members.len())).min(Mark::MAX_PACKED);
        // A crowd's audience is dropped once it has no followers, and following needs room for one more message.
        let least = if self.is_crowd() { 2 * record::size(envelope) } else { 0 };
        let wanted = self.tail.as_ref().map_or(0, |old| 2 * old.capacity()).max(least);
        let tail = self.tail.insert(Tail::new(wanted.min(largest).max(record::size(envelope))));
        if tail.capacity() == CHUNK && record::size(envelope) < CHUNK / 32 {
            tail.clear();
        }
    }

    /// Lets a member follow, if it has room for many messages. Its last span ends with the chunk's last record.
    pub fn try_follow(&mut self, index: u32, state: &mut State<R>, verdict: Verdict) -> bool {
        self.has_laggard |= state.spans.queued.bytes > FAR_BEHIND;
        let member = &self.members[index as usize];
        let (options, overhead) = (&member.cursor().options, Queued::one(&Envelope::new(&[], &[]), member.pattern()));
        // A stalled member loses its oldest messages until it is half empty, so it has room for half of its bounds.
        let is_stalled = verdict == Verdict::DropOldest && state.progress.is_stalled && self.is_crowd();
        let room = if is_stalled { options.bounds().divided_by(2) } else { options.bounds().minus(state.spans.queued) };
        let room = room.minus(Queued { messages: 0, bytes: state.claimed as usize });
        // When room runs out every member is visited, so it must last for longer the more of them there are.
        let least = (self.members.len() / 16).clamp(1, 64);
        let is_ample = room.messages >= least && room.bytes >= least * 4 * overhead.bytes;
        if options.policy() == Overflow::DropOldest && !(is_ample && options.is_half_empty(state.spans.queued)) {
            state.is_untrimmed = true;
        } else if is_ample {
            state.is_untrimmed = is_stalled;
            self.room = self.room.least(room);
            self.overhead = self.overhead.max(overhead.bytes);
        } else {
            return false;
        }
        state.following = Some(Following(self.key, index));
        state.spans.open();
        true
    }
}
