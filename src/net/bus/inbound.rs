//! The reader's side of a feed: following its spans, and finding what has been taken back.
//!
//! Invariant: every number that is read from the writer's memory is read once, and checked before it is used. Records are
//! read only under a lease.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use super::connection::Connection;
use super::lease::{Leased, Leases};
use super::protocol::{CHUNK_HEADER, Fault, MAX_SHARED_CHUNK, PAGE, RingWord, Span};
use super::view::View;
use crate::MAX_PAYLOAD_LEN;
use crate::message::record::Mark;
use crate::sync::prepare_to_read;

/// How many chunks stay leased for the sake of later spans. A feed that several logs write goes back and forth.
const MOST_RECENT: usize = 4;
/// How often one look may find that the writer has moved on, before it leaves that to the next.
const MOST_ATTEMPTS: usize = 64;

/// Messages that were taken back before they were read.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    pub count: u64,
    /// Whether they were all for the same clients as the next message.
    pub is_exact: bool,
}

/// What a look at a feed finds.
pub(super) enum Next {
    Nothing,
    /// Look again.
    Moved,
    /// Records from [`Inbound::at`] up to this offset.
    Records(Leased, u32),
    /// This process cannot map a message of about this size, and has passed it.
    TooLarge(usize),
}

pub(super) struct Inbound {
    pub leases: Arc<Leases>,
    /// The number of the span that is being read, or is to come.
    number: u64,
    /// That span, and whether its end is final.
    span: Option<(Span, bool)>,
    pub at: Mark,
    /// How many messages have been delivered or lost, and how many the writer has been told of.
    pub taken: u64,
    told: u64,
    /// A loss that has yet to be marked as a gap for the clients.
    pub loss: Option<Loss>,
    /// Whether the last span that began has no chunk. If so, no record will show which clients the loss was for.
    pub is_in_empty_span: bool,
    recent: Vec<Leased>,
}

impl Inbound {
    pub fn new(connection: Arc<Connection>, class: usize) -> Self {
        let (number, span, at, taken, told, loss, is_in_empty_span, recent) = Default::default();
        Self { leases: Leases::new(connection, class), number, span, at, taken, told, loss, is_in_empty_span, recent }
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn is_in_open_span(&self) -> bool {
        matches!(self.span, Some((_, false)))
    }

    /// Whether there is certainly nothing new.
    #[inline]
    pub fn is_quiet(&self, view: &mut View) -> bool {
        let Some((span, is_final)) = &self.span else { return !self.leases.words().progress_of(self.number).0 };
        let Ok([end]) = view.words::<1>(span.page as usize * PAGE) else { return false };
        // The next record's cache lines then come together with the word that commits it, and not one after another.
        let next = std::ptr::from_ref(end).wrapping_byte_add(CHUNK_HEADER + self.at.offset as usize);
        let fetch_next = || (0..3).for_each(|line| prepare_to_read(next.wrapping_byte_add(64 * line)));
        fetch_next();
        if end.load(Relaxed) != u64::from(self.at.offset) {
            fetch_next();
            return false;
        }
        fence(Acquire);
        !is_final && !self.leases.words().progress_of(self.number).1
    }

    /// The span as the ring has it now, unless it has been taken back.
    #[inline]
    fn entry(&self, view: &mut View) -> Result<Option<Span>, Fault> {
        let words = self.leases.words();
        for _ in 0..MOST_ATTEMPTS {
            let mut read = |ring| {
                view.words(RingWord(ring).offset_of(self.number)).map(|it| it.each_ref().map(|word| word.load(Relaxed)))
            };
            match words.read_span(self.number, &mut read) {
                Some(entry) => return Ok(Some(Span::decode(entry?))),
                None if words.first() > self.number => return Ok(None),
                None => {}
            }
        }
        Err(Fault::Malformed("keeps moving its ring"))
    }

    fn skip_to(&mut self, number: u64) -> Next {
        (self.number, self.span) = (number, None);
        Next::Moved
    }

    fn skip_taken_back(&mut self) -> Next {
        self.skip_to(self.leases.words().first())
    }

    fn begin(&mut self, span: Span, has_ended: bool) -> Result<(), Fault> {
        let most = if span.is_single { MAX_PAYLOAD_LEN + MAX_PAYLOAD_LEN / 4 } else { MAX_SHARED_CHUNK };
        if span.pages as usize * PAGE > most || !span.start.is_multiple_of(8) {
            return Err(Fault::Malformed("listed a chunk that cannot be"));
        }
        let count = span.before.checked_sub(self.taken).filter(|_| span.before < 1 << 63);
        let count = count.ok_or(Fault::Malformed("miscounted its messages"))?;
        if count > 0 {
            let earlier = self.loss.map_or(0, |loss| loss.count);
            // An absurdly large count is taken as inexact, which keeps it out of the clients' totals.
            let is_exact = span.same_since <= self.taken - earlier && earlier + count <= u32::MAX.into();
            self.loss = Some(Loss { count: earlier + count, is_exact });
        }
        self.is_in_empty_span = span.pages == 0;
        (self.span, self.at, self.taken) =
            (Some((span, has_ended)), Mark { offset: span.start, ..Mark::default() }, span.before);
        Ok(())
    }

    #[inline]
    pub fn next(&mut self, view: &mut View) -> Result<Next, Fault> {
        let Some((mut span, is_final)) = self.span else {
            let (true, has_ended) = self.leases.words().progress_of(self.number) else { return Ok(Next::Nothing) };
            let Some(span) = self.entry(view)? else { return Ok(self.skip_taken_back()) };
            return self.begin(span, has_ended).map(|()| Next::Moved);
        };
        if !is_final {
            // In this order: what the chunk has committed belongs to the span only if that is open afterwards.
            let committed = view.words::<1>(span.page as usize * PAGE)?[0].load(Relaxed);
            fence(Acquire);
            if self.leases.words().progress_of(self.number).1 {
                let Some(Span { end, .. }) = self.entry(view)? else { return Ok(self.skip_taken_back()) };
                self.span = Some((Span { end, ..span }, true));
                return Ok(Next::Moved);
            }
            span.end = committed.try_into().unwrap_or(u32::MAX);
        }
        let room = (span.pages as usize * PAGE).saturating_sub(CHUNK_HEADER);
        if span.end < self.at.offset || span.end as usize > room || (span.is_single && !is_final) {
            return Err(Fault::Malformed("listed records that lie outside their chunk"));
        } else if span.end > self.at.offset {
            return self.lease(view, &span);
        } else if !is_final {
            return Ok(Next::Nothing);
        } else if span.end == span.start && self.leases.words().progress_of(self.number.saturating_add(1)).0 {
            // Otherwise a ring of such spans could be read round and round.
            return Err(Fault::Malformed("listed more after a span with no records"));
        }
        if span.end as usize > room - room / 8 {
            self.recent.retain(|leased| leased.page != span.page);
        }
        Ok(self.skip_to(self.number.saturating_add(1)))
    }

    fn lease(&mut self, view: &mut View, span: &Span) -> Result<Next, Fault> {
        let is_its = |it: &&Leased| it.page == span.page && span.end as usize <= it.chunk.len() && !span.is_single;
        if let Some(leased) = self.recent.iter().find(is_its) {
            return Ok(Next::Records(leased.clone(), span.end));
        }
        let leased = match self.leases.take(view, span, self.number) {
            Ok(Some(leased)) => leased,
            Ok(None) => return Ok(self.skip_taken_back()),
            Err(Fault::System(_)) if span.is_single => {
                (self.at.offset, self.taken) = (span.end, self.taken + 1);
                return Ok(Next::TooLarge(span.end as usize));
            }
            Err(fault) => return Err(fault),
        };
        if leased.may_be_kept && !span.is_single {
            self.recent.truncate(MOST_RECENT - 1);
            self.recent.insert(0, leased.clone());
        }
        Ok(Next::Records(leased, span.end))
    }

    /// Tells the writer how far this has come.
    #[inline]
    pub fn acknowledge(&mut self) {
        if std::mem::replace(&mut self.told, self.taken) != self.taken && self.leases.words().set_taken(self.taken) {
            self.leases.connection.wake_thread();
        }
    }

    /// Lets go of the chunks that are leased only in case more comes.
    pub fn rest(&mut self) {
        self.recent.clear();
    }
}
