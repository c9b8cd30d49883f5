//! Putting a message in the log for its receivers.

use std::sync::Arc;

use super::audience::Audience;
use super::cursor::Cursor;
use super::overflow::{News, Verdict, span_for};
use super::{Holdup, Mode, Overflow, Patience, Receiver, Writer, stop_following};
use crate::message::{Envelope, LARGE, Records};
use crate::sync::ArcRef;
use crate::{Error, Result};

/// What is left to do after an append.
pub(crate) struct Appended<R> {
    pub position: u64,
    pub news: Vec<(Arc<R>, News)>,
    /// The receivers that had no room for the message. `holdup` says when to try again.
    pub waiting: Vec<Arc<R>>,
    pub holdup: Option<Holdup>,
}

impl<R> Default for Appended<R> {
    fn default() -> Self {
        Self { position: 0, news: Vec::new(), waiting: Vec::new(), holdup: None }
    }
}

impl<R: Receiver> Writer<'_, R> {
    /// The usual case, in which all the receivers follow their audience and have room. Returns false, having done
    /// nothing, in any other.
    #[inline(always)]
    pub fn append_to_followers(&mut self, key: u64, envelope: &Envelope<'_>) -> bool {
        let all = &mut *self.audiences;
        let Some(audience) = all.followed.find_mut(key, |audience| audience.key == key) else { return false };
        let is_appended = audience.apart.is_empty()
            && envelope.len() <= LARGE
            && audience.has_room(envelope)
            && audience.push(envelope, all.position + 1);
        all.position += u64::from(is_appended);
        is_appended
    }

    /// Gives the message to each of `receivers` that does not make the publisher wait. `key` is the sum of their keys,
    /// and the iterator is used only if no audience with that key is followed. A large message must have been stored
    /// already.
    pub fn append<'r>(
        &mut self,
        (key, receivers): (u64, impl Iterator<Item = ArcRef<'r, R>>),
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
        appended: &mut Appended<R>,
    ) {
        let mut audience = self.take_audience(key, receivers);
        self.audiences.position += 1;
        let position = self.position();
        let everybody = !audience.fits(envelope) || !audience.has_room(envelope) || !audience.has_followers();
        self.set_members_apart(&mut audience, everybody);

        debug_assert!(envelope.len() <= LARGE || envelope.stored.is_some());
        let own_chunk = envelope.stored.map(|_| Records::only(envelope));
        // The record is written only once a receiver takes it. Otherwise each attempt of a waiting publisher would
        // leave a copy.
        let mut records = if audience.has_followers() { Some(audience.write(envelope, position)) } else { own_chunk };
        let (is_alone, is_crowd) = (envelope.stored.is_some(), audience.is_crowd());

        let mut apart = std::mem::take(&mut audience.apart);
        apart.sort_unstable();
        apart.retain(|&index| {
            let member = audience.members[index as usize].clone();
            let (cursor, mut tell) = (member.cursor(), |news| appended.news.push((member.clone(), news)));
            let state = &mut *cursor.lock_to_add();
            // A client that matched twice has just begun to follow for its first subscription.
            if let Some((_, earlier)) = stop_following(cursor, state) {
                audience.apart.push(earlier);
            }
            let is_behind_own = state.held_at == position;
            let verdict = cursor.judge(state, envelope, &member, patience);
            if is_behind_own || matches!(verdict, Verdict::Wait(_)) {
                if let Verdict::Wait(retry_in) = verdict {
                    Cursor::hold_up(state, &member, patience, retry_in).add_to(&mut appended.holdup);
                }
                state.held_at = position;
                appended.waiting.push(member.clone());
                return true;
            }
            let wants_copy = !is_alone && wants_copies(cursor, state);
            let span = || match wants_copy {
                true => span_for(&member, Records::only(envelope), position, index),
                false => {
                    let records = records.get_or_insert_with(|| audience.write(envelope, position));
                    span_for(&member, records.clone(), if is_alone { position } else { 0 }, index)
                }
            };
            let is_queued = cursor.apply(state, verdict, is_crowd, span, &mut tell);
            if patience.mode == Mode::Paced {
                cursor.tell_if_full(state, &mut tell);
            }
            !(is_queued && !wants_copy && audience.fits(envelope) && audience.try_follow(index, state, verdict))
        });
        apart.append(&mut audience.apart);
        audience.apart = apart;
        self.put_back(audience);
    }

    /// Takes the audience out of the log, or makes it.
    fn take_audience<'r>(&mut self, key: u64, receivers: impl Iterator<Item = ArcRef<'r, R>>) -> Box<Audience<R>> {
        let all = &mut *self.audiences;
        let mut take = |key| all.followed.find_entry(key, |it| it.key == key).ok().map(|entry| entry.remove().0);
        if let Some(known) = take(key) {
            return known;
        }
        let resting = all.resting.iter().position(|it| it.key == key).and_then(|index| all.resting.remove(index));
        let mut audience = resting.unwrap_or_else(|| Box::new(Audience::new(key)));
        audience.members.extend(receivers.map(ArcRef::to_arc));
        audience.set_all_apart();
        // Subscriptions may have changed since the caller summed their keys.
        audience.key = audience.members.iter().fold(0, |sum, member| sum.wrapping_add(member.key()));
        take(audience.key).unwrap_or(audience)
    }

    /// Makes each member in `apart` stop following any audience. With `everybody`, all members are first put in
    /// `apart`.
    fn set_members_apart(&mut self, audience: &mut Audience<R>, everybody: bool) {
        if everybody {
            audience.set_all_apart();
        }
        let mut next = 0;
        while let Some(&index) = audience.apart.get(next) {
            let cursor = audience.members[index as usize].cursor();
            let state = &mut *cursor.lock_to_add();
            match stop_following(cursor, state) {
                Some((key, index)) if key != audience.key => self.note_apart(key, index),
                Some((_, index)) if !everybody => audience.apart.push(index),
                _ => {}
            }
            next += 1;
        }
    }

    /// The positions for this many records that are about to be lent.
    #[cfg(feature = "ipc")]
    pub fn take_positions(&mut self, count: usize) -> std::ops::RangeInclusive<u64> {
        self.audiences.position += count as u64;
        self.position() + 1 - count as u64..=self.position()
    }

    /// Hands a client records that lie in another member's memory, with no copy and no wait. Its policy is `block` or
    /// `drop_oldest`, which can be applied to many messages at once. `position` and `rank` are those of the span.
    #[cfg(feature = "ipc")]
    pub fn lend(
        &mut self,
        receiver: ArcRef<'_, R>,
        records: &Records,
        (position, rank): (u64, u32),
        appended: &mut Appended<R>,
    ) {
        let (receiver, paced) = (receiver.to_arc(), Patience::new(Mode::Paced));
        let (cursor, mut tell) = (receiver.cursor(), |news| appended.news.push((receiver.clone(), news)));
        let state = &mut *self.set_apart(cursor);
        let span = span_for(&receiver, records.clone(), position, rank);
        // These records alone may exceed the bounds, so the stall timer starts before they are judged.
        if state.spans.queued.messages == 0 {
            state.progress.start_waiting();
        }
        cursor.end_streak_unless_room(state, span.queued());
        let verdict = cursor.judge_total(state, state.spans.queued.plus(span.queued()), &paced);
        cursor.apply(state, verdict, false, || span, &mut tell);
        cursor.tell_if_full(state, &mut tell);
    }

    /// Checks for room before any receiver is given the message. Returns a holdup if a publisher in [`Mode::Tries`]
    /// must come back later, and fails with `BufferFull` if the publisher would wait for its own thread.
    pub fn check<'r>(
        &self,
        (key, receivers): (u64, impl Iterator<Item = ArcRef<'r, R>>),
        envelope: &Envelope<'_>,
        patience: &Patience<'_>,
    ) -> Result<Option<Holdup>> {
        let mut holdup = None;
        let mut check = |receiver: &R| {
            let cursor = receiver.cursor();
            if cursor.options.policy() != Overflow::Block {
                return Ok(());
            }
            let state = &mut *cursor.lock_to_add();
            cursor.catch_up(state);
            match cursor.judge(state, envelope, receiver, patience) {
                Verdict::CannotWait => return Err(Error::BufferFull),
                Verdict::Wait(retry_in) if patience.mode == Mode::Tries => {
                    Cursor::hold_up(state, receiver, patience, retry_in).add_to(&mut holdup);
                }
                _ => {}
            }
            Ok(())
        };
        match self.audiences.followed.find(key, |known| known.key == key).filter(|known| known.has_room(envelope)) {
            Some(known) => known.apart.iter().try_for_each(|&index| check(&known.members[index as usize]))?,
            None => { receivers }.try_for_each(|receiver| check(&receiver))?,
        }
        Ok(holdup)
    }
}

/// Whether the client gets a copy of each message. A client that skips most of an audience's messages would otherwise
/// keep a whole chunk alive for each message that it does take.
fn wants_copies<R: Receiver>(cursor: &Cursor<R>, state: &super::State<R>) -> bool {
    cursor.options.latest || (cursor.options.policy() == Overflow::DropNewest && state.progress.has_been_full())
}
