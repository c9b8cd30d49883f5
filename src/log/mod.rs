//! The log: the one structure in which messages wait.
//!
//! A message is stored once, in a chunk of its *audience*, which is the set of subscriptions that it matched. A client
//! is a [`Cursor`]: a list of spans of those chunks. While a client keeps getting one audience's messages and has room,
//! it *follows* that audience, and its last span grows with the chunk. So a publish appends one record, whatever the
//! number of readers, and they read it in place. Everybody is visited only when a chunk ends or their room runs out.
//!
//! Invariant: publishers hold the log's lock, so there is one order for all its cursors. A reader takes only its
//! cursor's lock, unless it is going to sleep. Nothing here waits, or runs user code.

mod append;
mod audience;
mod cursor;
mod group_names;
mod latest;
mod options;
mod overflow;
mod patience;
mod ring;
mod shortcut;
mod spans;
mod stall;
mod streak;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

pub(crate) use append::Appended;
use audience::{Audience, CHUNK};
pub(crate) use cursor::{Cursor, Nothing};
use cursor::{Following, State};
pub(crate) use group_names::{group_name, group_number, known_group_name};
use hashbrown::HashTable;
pub use options::{MailboxOptions, Overflow, Queued};
pub(crate) use overflow::News;
#[cfg(feature = "ipc")]
pub(crate) use overflow::Pressure;
pub(crate) use patience::{Holdup, Mode, Patience};
pub(crate) use ring::Ring;
pub(crate) use spans::Span;
pub(crate) use stall::{Readers, ReportPace, note_waiting};

use crate::Error;
use crate::message::shortcut::Shortcut;
use crate::message::{Gap, Records};
use crate::sync::primitives::atomic::{AtomicBool, AtomicU64};
use crate::sync::{CachePadded, Lock, Locked};

/// How many audiences that nobody follows keep their chunks.
const MOST_RESTING: usize = 8;
/// With more audiences than this, an idle reader gives up its chunk even if it does not sleep.
const MANY_AUDIENCES: usize = 64;

/// What the log needs of a subscription. Dropping one runs no user code.
pub(crate) trait Receiver: Sized + Send + Sync + 'static {
    fn cursor(&self) -> &Cursor<Self>;

    fn pattern(&self) -> Option<&[u8]>;

    /// Whether the reader needs to know that a message came by this subscription.
    fn is_named_in_span(&self) -> bool;

    /// A random-looking number, which is the same for subscriptions whose messages the reader need not tell apart.
    /// An audience's key is the sum of its members'.
    fn key(&self) -> u64;

    /// The client, as the subject of a sentence.
    fn describe(&self) -> String;
}

pub(crate) struct Log<R> {
    audiences: CachePadded<Lock<Audiences<R>>>,
    has_many_audiences: CachePadded<AtomicBool>,
    dropped: Arc<AtomicU64>,
    /// The broker's one shortcut. On a bus the transport lends chunks through it, and otherwise the log does.
    shortcut: OnceLock<Arc<Shortcut>>,
}

struct Audiences<R> {
    /// The position of the last message. The first has 1.
    position: u64,
    /// The audiences that have a follower.
    followed: HashTable<Box<Audience<R>>>,
    /// The last few audiences that lost their followers. They keep their chunks, but not their members.
    resting: VecDeque<Box<Audience<R>>>,
    /// The key of the audience whose chunk is lent to the shortcut.
    lent: Option<u64>,
}

/// The log, locked.
pub(crate) struct Writer<'a, R> {
    log: &'a Log<R>,
    audiences: Locked<'a, Audiences<R>>,
}

impl<R: Receiver> Log<R> {
    pub fn new() -> Self {
        let audiences = Audiences { position: 0, followed: HashTable::new(), resting: VecDeque::new(), lent: None };
        let (has_many_audiences, dropped) = Default::default();
        Self { audiences: CachePadded(Lock::new(audiences)), has_many_audiences, dropped, shortcut: OnceLock::new() }
    }

    /// A new cursor, which is armed.
    pub fn cursor(&self, options: MailboxOptions, readers: Arc<Readers>) -> Cursor<R> {
        Cursor::new(options, readers, self.dropped.clone())
    }

    #[inline(always)]
    pub fn write(&self) -> Writer<'_, R> {
        let mut writer = Writer { log: self, audiences: self.audiences.lock() };
        if writer.audiences.lent.is_some() {
            writer.end_shortcut();
        }
        writer
    }

    /// Whether the chunks of idle readers would add up to much.
    #[inline]
    pub fn has_many_audiences(&self) -> bool {
        self.has_many_audiences.load(Relaxed)
    }

    /// How many messages all the cursors have lost, as of the last time that each was read.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}

impl<'a, R: Receiver> Writer<'a, R> {
    /// The position of the last message.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.audiences.position
    }

    /// Locks a cursor, which then follows no audience and has caught up.
    fn set_apart<'c>(&mut self, cursor: &'c Cursor<R>) -> Locked<'c, State<R>> {
        let mut state = cursor.lock_to_add();
        if let Some((key, index)) = stop_following(cursor, &mut state) {
            self.note_apart(key, index);
        }
        state
    }

    fn note_apart(&mut self, key: u64, index: u32) {
        let found = self.audiences.followed.find_entry(key, |audience| audience.key == key);
        let mut entry = found.unwrap_or_else(|_| unreachable!("an audience stays while it is followed"));
        entry.get_mut().apart.push(index);
        if !entry.get().has_followers() {
            let (audience, _) = entry.remove();
            self.put_back(audience);
        }
    }

    fn put_back(&mut self, mut audience: Box<Audience<R>>) {
        let Audiences { followed, resting, .. } = &mut *self.audiences;
        if audience.has_followers() {
            followed.insert_unique(audience.key, audience, |audience| audience.key);
        } else if !audience.is_crowd() && audience.tail.as_ref().is_none_or(|tail| tail.capacity() <= CHUNK) {
            audience.members.clear();
            resting.truncate(MOST_RESTING - 1);
            resting.push_front(audience);
        }
        if followed.len() * 8 < followed.capacity() && followed.capacity() > MANY_AUDIENCES {
            followed.shrink_to(followed.len() * 2, |audience| audience.key);
        }
        if self.log.has_many_audiences() != (followed.len() > MANY_AUDIENCES) {
            self.log.has_many_audiences.store(followed.len() > MANY_AUDIENCES, Relaxed);
        }
    }

    /// Arms the cursor, so that its next message brings [`News::Readable`]. Returns false, having done nothing, if a
    /// receive would not wait.
    pub fn arm(&mut self, cursor: &Cursor<R>) -> bool {
        if cursor.read().is_readable() {
            return false;
        }
        drop(self.set_apart(cursor));
        cursor.is_armed.store(true, Relaxed);
        true
    }

    /// Disarms an armed cursor and tells [`News::Readable`], although no message has come.
    pub fn disarm(&mut self, cursor: &Cursor<R>, mut tell: impl FnMut(News)) {
        if cursor.is_armed() {
            cursor.is_armed.store(false, Relaxed);
            tell(News::Readable);
        }
    }

    /// Gives one client records that are stored elsewhere, whatever its bounds. Each part begins at the next position.
    pub fn put(
        &mut self,
        cursor: &Cursor<R>,
        parts: impl IntoIterator<Item = (Arc<R>, Records)>,
        mut tell: impl FnMut(News),
    ) {
        let (before, state) = (self.position(), &mut *self.set_apart(cursor));
        if std::mem::take(&mut state.owes_gap) {
            state.spans.add_gap(Gap::UNKNOWN);
        }
        if state.spans.queued.messages == 0 {
            state.progress.start_waiting();
        }
        for (receiver, records) in parts {
            let position = before + records.count() as u64;
            self.audiences.position = self.position().max(position);
            state.spans.push(Span { records, receiver: Some(receiver), position, rank: 0, gap: Gap::NONE });
        }
        cursor.announce(state, &mut tell);
    }

    /// Notes that the client has missed messages after those that wait.
    pub fn add_gap(&mut self, cursor: &Cursor<R>, gap: Gap, mut tell: impl FnMut(News)) {
        let state = &mut *self.set_apart(cursor);
        if state.ended.is_none() {
            state.owes_gap &= gap != Gap::UNKNOWN;
            state.spans.add_gap(gap);
            cursor.announce(state, &mut tell);
        }
    }

    /// Notes that the client's subscriptions are not in force. Its next message then comes after a gap.
    pub fn owe_gap(&mut self, cursor: &Cursor<R>) {
        self.set_apart(cursor).owes_gap = true;
    }

    /// Forgets the spans that fail `keep`. Returns how many messages they had, and the publishers to wake.
    #[must_use]
    pub fn retain(&mut self, cursor: &Cursor<R>, keep: impl Fn(&Span<R>) -> bool) -> (u64, Vec<Waker>) {
        let state = &mut *self.set_apart(cursor);
        cursor.end_streak(state);
        cursor.trim(state);
        (state.spans.retain(keep), cursor.make_room(state))
    }

    /// Makes the cursor accept no more messages. Those that wait can still be read, and the first `reason` stands.
    /// Returns the publishers to wake.
    #[must_use]
    pub fn end(&mut self, cursor: &Cursor<R>, reason: Error, mut tell: impl FnMut(News)) -> Vec<Waker> {
        let state = &mut *self.set_apart(cursor);
        cursor.trim(state);
        state.ended.get_or_insert(reason);
        cursor.announce(state, &mut tell);
        std::mem::take(&mut state.publishers)
    }

    /// In a forked child, empties a cursor that the fork has ended, and lets it receive again. Returns whether it did.
    pub fn reopen(&mut self, cursor: &Cursor<R>) -> bool {
        let state = &mut *self.set_apart(cursor);
        let is_reopened = state.ended.take_if(|reason| *reason == Error::Forked).is_some();
        if is_reopened {
            cursor.end_streak(state);
            (state.spans, state.progress) = (spans::Spans::of(&cursor.options), Default::default());
        }
        is_reopened
    }
}

/// Ends the open span. Returns the audience's key, and the cursor's place among its members.
fn stop_following<R: Receiver>(cursor: &Cursor<R>, state: &mut State<R>) -> Option<(u64, u32)> {
    cursor.catch_up(state);
    state.spans.close();
    state.following.take().map(|Following(key, index)| (key, index))
}
