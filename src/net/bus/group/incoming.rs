//! Taking from the lines of every publisher.
//!
//! Invariant: what has been read from a line is trusted only if the line's head has not moved since, because the
//! publisher may have reused the memory. So malformed data counts as a fault only after that check.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::time::Instant;

use super::LINES;
use super::queue::{IS_REFERENCE, Reference, decode_name};
use super::traces::{self, Traces};
use crate::MAX_PAYLOAD_LEN;
use crate::broker::group::{Head, LineName, Purpose, Want, bucket_of};
use crate::message::Records;
use crate::message::record::{Mark, Record};
use crate::net::bus::connection::Connection;
use crate::net::bus::lease::{Leases, OF_LINES};
use crate::net::bus::protocol::{CHUNK_HEADER, Control, Fault, PAGE, Span};
use crate::net::bus::reading::fence_writers;
use crate::net::bus::state::State;
use crate::net::bus::view::View;
use crate::net::line_words::{LineWords, Place};

/// A member that loses the race for a line this many times in a row returns to its caller.
const MOST_ATTEMPTS: usize = 64;
const TORN: Fault = Fault::Malformed("has a group's message that does not fit its chunk");

/// A member whose lines can be taken from.
pub(super) struct Publisher {
    /// `None` if the publisher is this member, which needs no leases on its own memory.
    pub leases: Option<Arc<Leases>>,
    view: View,
    /// How many lines it had opened when `lines` was last filled.
    opened: u64,
    /// The group and the slot of each of its lines, sorted.
    pub lines: Vec<(u64, usize)>,
    /// When what it has left is to be taken over, once it has gone.
    pub adopt_at: Option<Instant>,
}

/// The first message of a line. It is to be trusted only if the line's head has not moved since it was read.
#[derive(Clone, Copy)]
struct Front {
    /// Where the message lies. If the line's head is at the end of a chunk, this is the start of the next chunk.
    place: Place,
    /// The records of its chunk, which stay mapped until the view is used again, and where they end.
    records: NonNull<u8>,
    end: u32,
    /// Whether no chunk comes after its own.
    is_last: bool,
}

impl Front {
    /// The record at `at`. It is valid only until the view is next used.
    fn record_at<'a>(&self, at: Mark) -> Option<Record<'a>> {
        // SAFETY: the range has been mapped, and starts on a multiple of 64. Offsets are multiples of 8.
        unsafe { Record::at(self.records, at, self.end as usize) }
    }

    fn start(&self) -> Mark {
        Mark { offset: self.place.offset(), ..Mark::default() }
    }
}

/// What came of trying to take messages.
pub(super) enum Claim {
    Taken(Read),
    Nothing,
    /// Somebody else has moved the head.
    Beaten,
}

fn control_of<'a>(leases: &'a Option<Arc<Leases>>, state: &'a State) -> &'a Control {
    leases.as_ref().map_or(&state.control, |leases| leases.connection.control().expect("it has answered"))
}

/// The mark after a chunk's last record, and the next chunk. Once there is a next chunk, the mark no longer moves.
fn header_of(view: &mut View, place: Place) -> Result<(Mark, Option<Place>), Fault> {
    let [end, next] = view.words(place.page() as usize * PAGE)?;
    let next = next.load(Relaxed);
    fence(Acquire);
    let end = Mark::unpack(end.load(Relaxed));
    fence(Acquire);
    Ok((end, (next != 0).then_some(Place(next))))
}

/// The first message at or after `head`, or `None` if the line is empty.
fn front_of(view: &mut View, head: Place) -> Result<Option<Front>, Fault> {
    let (place, (Mark { offset: end, .. }, next)) = match header_of(view, head)? {
        header if header.0.offset > head.offset() => (head, header),
        (_, Some(next)) => (next.at(0), header_of(view, next)?),
        (_, None) => return Ok(None),
    };
    let chunk = view.range(place.page() as usize * PAGE, CHUNK_HEADER + end as usize)?;
    // SAFETY: the mapped range has at least `CHUNK_HEADER` bytes.
    let front = Front { place, records: unsafe { chunk.add(CHUNK_HEADER) }, end, is_last: next.is_none() };
    if end < Place::MOST_OFFSET && front.record_at(front.start()).is_some() { Ok(Some(front)) } else { Err(TORN) }
}

impl Publisher {
    pub fn connection(&self) -> Option<&Arc<Connection>> {
        self.leases.as_ref().map(|leases| &leases.connection)
    }

    pub fn words<'a>(&'a self, state: &'a State, slot: usize) -> &'a LineWords {
        &control_of(&self.leases, state).groups.lines[slot]
    }

    /// Takes in the lines that it has opened.
    #[inline]
    pub fn refresh(&mut self, state: &State) {
        let words = &control_of(&self.leases, state).groups;
        if std::mem::replace(&mut self.opened, words.opened.load(Acquire)) != self.opened {
            let used = words.lines[..LINES.min(words.used.load(Relaxed) as usize)].iter().enumerate();
            self.lines =
                used.filter(|(_, line)| line.head().0 != 0).map(|(slot, line)| (line.name()[0], slot)).collect();
            self.lines.sort_unstable();
        }
    }

    /// The stamp of a line's first message, or `None` if it is empty. A line that cannot be read gives 0.
    fn first_stamp(&mut self, state: &State, slot: usize) -> Option<u64> {
        let words = &control_of(&self.leases, state).groups.lines[slot];
        let head = Some(words.head()).filter(|head| head.0 != 0)?;
        let stamp = front_of(&mut self.view, head).map(|front| {
            front.and_then(|front| front.record_at(front.start())).map(|record| record.position & !IS_REFERENCE)
        });
        stamp.ok().filter(|_| words.is_still_at(head)).unwrap_or(Some(0))
    }

    /// Whether one of its lines has messages, and is past its bounds.
    fn is_in_reserve(&mut self, state: &State) -> bool {
        (0..self.lines.len()).any(|index| {
            let (_, slot) = self.lines[index];
            self.words(state, slot).is_in_reserve() && self.first_stamp(state, slot).is_some()
        })
    }

    /// For a publisher that has gone: removes its trace for each group to which it has left neither messages nor losses.
    pub fn remove_spent_traces(&mut self, state: &State) {
        let Some(holder) = self.connection().map(|connection| connection.id) else { return };
        // Adoption has emptied the list of lines.
        self.opened = 0;
        self.refresh(state);
        for lines in std::mem::take(&mut self.lines).chunk_by(|one, other| one.0 == other.0) {
            let mut is_spent =
                |slot| self.first_stamp(state, slot).is_none() && self.words(state, slot).lost.load(Relaxed) == 0;
            if lines.iter().all(|&(_, slot)| is_spent(slot)) {
                traces::remove(state, holder, lines[0].0);
            }
        }
    }

    /// The stamp of a line's first message, if the line has one that `want` can take. It also does what the purpose of
    /// `want` asks for, such as taking the count of the line's losses.
    fn peek(&mut self, state: &State, slot: usize, want: &mut Want<'_>) -> Result<Option<(u64, LineName)>, Fault> {
        let words = &control_of(&self.leases, state).groups.lines[slot];
        for _ in 0..MOST_ATTEMPTS {
            let (head, name) = (words.head(), decode_name(words.name()));
            if head.0 == 0 || !want.suits(name, state.id.0) {
                return Ok(None);
            }
            let front = front_of(&mut self.view, head);
            let first = front.as_ref().ok().copied().flatten().and_then(|front| front.record_at(front.start()));
            let first = first.map(|record| (want.matches(record.envelope.channel), record.position & !IS_REFERENCE));
            if !words.is_still_at(head) {
                continue;
            } else if first.is_some_and(|(matches, _)| !matches) {
                return Ok(None);
            }
            if let (Purpose::Count, Ok(Some(front))) = (want.purpose, &front) {
                want.waiting += count_from(&mut self.view, *front);
            } else if want.purpose == Purpose::ShowProgress {
                words.pulse.fetch_add(1, Relaxed);
            } else if want.hears_of_losses() {
                let lost = words.take_lost();
                want.lost = (want.lost.0 + lost, want.lost.1 || (lost > 0 && self.leases.is_some()));
                want.cut_at = want.cut_at.max(words.cut_at.load(Relaxed));
            }
            return front.map(|_| first.map(|(_, stamp)| (stamp, name)));
        }
        // The head keeps moving, so the line is busy and may well have more messages.
        Ok(Some((u64::MAX, decode_name(words.name()))))
    }

    /// Takes the first messages of a line that has this name, for as long as `accept` returns true.
    pub fn claim(
        &mut self,
        state: &State,
        (slot, name): (usize, LineName),
        mut accept: impl FnMut(&Record<'_>, u64) -> bool,
    ) -> Result<Claim, Fault> {
        let words = &control_of(&self.leases, state).groups.lines[slot];
        let head = words.head();
        if head.0 == 0 || decode_name(words.name()) != name {
            return Ok(Claim::Nothing);
        }
        let read = front_of(&mut self.view, head).and_then(|front| {
            front.map_or(Ok(None), |front| read_from((&mut self.view, &self.leases), front, &mut accept))
        });
        match read {
            Ok(Some(read)) if words.claim(head, read.end) => {
                if words.must_wake(read.end) {
                    self.wake(state);
                }
                Ok(Claim::Taken(read))
            }
            _ if !words.is_still_at(head) => Ok(Claim::Beaten),
            other => other.map(|_| Claim::Nothing),
        }
    }

    /// Wakes the publisher's thread, which sees to those who wait for room and to memory.
    fn wake(&self, state: &State) {
        match self.connection() {
            Some(connection) => _ = connection.wake_thread(),
            None => state.wake_own_publishers(),
        }
    }
}

/// The first messages of a line.
pub(super) struct Read {
    /// The messages, or their count if there was no memory for them.
    pub records: Result<Records, u64>,
    /// The stamp of the first message.
    pub stamp: u64,
    end: Place,
    are_all: bool,
}

/// Copies the messages that are accepted. A large one is leased, and comes alone.
fn read_from(
    (view, leases): (&mut View, &Option<Arc<Leases>>),
    front: Front,
    accept: &mut impl FnMut(&Record<'_>, u64) -> bool,
) -> Result<Option<Read>, Fault> {
    let from = front.start();
    let first = front.record_at(from).ok_or(TORN)?;
    let (stamp, mut to) = (first.position & !IS_REFERENCE, first.next);
    if !accept(&first, stamp) {
        return Ok(None);
    } else if first.position & IS_REFERENCE != 0 {
        let reference = Reference::try_from(first.envelope.data.as_chunks().0).map_err(|_| TORN)?;
        let large = read_large(view, leases, reference.map(u32::from_ne_bytes))?;
        return Ok(Some(Read { records: large.ok_or(1), stamp, end: front.place.at(to.offset), are_all: false }));
    }
    while let Some(record) = front.record_at(to).filter(|it| it.position & IS_REFERENCE == 0 && accept(it, it.position))
    {
        to = record.next;
    }
    // SAFETY: both marks were reached by reading records, in a range that is mapped.
    let copy = unsafe { Records::copied(front.records, (from, to), false) };
    let (records, end) = (copy.ok_or(to.messages.into()), front.place.at(to.offset));
    Ok(Some(Read { records, stamp, end, are_all: front.is_last && to.offset == front.end }))
}

/// Leases or copies the large message that a reference points to. It gives `None` if this process has no memory for it.
fn read_large(
    view: &mut View,
    leases: &Option<Arc<Leases>>,
    [page, pages, start, end]: [u32; 4],
) -> Result<Option<Records>, Fault> {
    let (len, from) = (pages as usize * PAGE, Mark { offset: start, ..Mark::default() });
    if len > MAX_PAYLOAD_LEN + MAX_PAYLOAD_LEN / 4 || CHUNK_HEADER + end as usize > len || !start.is_multiple_of(8) {
        return Err(TORN);
    }
    let chunk = match view.range(page as usize * PAGE, len) {
        Err(Fault::System(_)) => return Ok(None),
        chunk => chunk?,
    };
    // SAFETY: the chunk is mapped, and longer than its header and `end`. The marks are those around a record.
    unsafe {
        let records = chunk.add(CHUNK_HEADER);
        let to = Record::at(records, from, end as usize).ok_or(TORN)?.next;
        let span = Span { page, pages, is_single: true, ..Span::default() };
        // The lease needs no check of its own: moving the head succeeds only if the lease came in time.
        let leased = leases.as_ref().map(|leases| leases.take(view, &span, u64::MAX)).transpose()?.flatten();
        Ok(match leased.filter(|leased| leased.may_be_kept) {
            Some(leased) => Some(Records::between(leased.chunk, from, to)),
            None => Records::copied(records, (from, to), true),
        })
    }
}

/// About how many messages a line has, since members may take them meanwhile.
fn count_from(view: &mut View, front: Front) -> usize {
    const MOST_CHUNKS: usize = 1 << 16;
    let own = std::iter::successors(front.record_at(front.start()), |record| front.record_at(record.next)).count();
    let first = header_of(view, front.place).ok();
    let headers = std::iter::successors(first, |(_, next)| header_of(view, (*next)?).ok());
    own + headers.skip(1).take(MOST_CHUNKS).map(|(end, _)| end.messages as usize).sum::<usize>()
}

#[derive(Default)]
pub(super) struct Incoming {
    pub publishers: Vec<Publisher>,
    /// Each line's publisher, place and name.
    heads: Vec<Head<(usize, usize, LineName)>>,
    /// How often the reserves have been preferred since the other lines had a turn.
    preferences: u32,
    /// Publishers that have been forgotten, and are yet to be given up on.
    pub faults: Vec<(Arc<Connection>, Fault)>,
    pub traces: Traces,
}

impl Incoming {
    pub fn add(&mut self, connection: Option<Arc<Connection>>, view: View) {
        // A newcomer cannot reach what others have left until it has been taken over.
        let now = Instant::now();
        self.publishers.iter_mut().for_each(|publisher| publisher.adopt_at = publisher.adopt_at.map(|_| now));
        let leases = connection.map(|connection| Leases::new(connection, OF_LINES));
        self.publishers.push(Publisher { leases, view, opened: 0, lines: Vec::new(), adopt_at: None });
    }

    /// Stops taking from a publisher. This member's own lines are kept, since they fail only for a passing lack of
    /// resources.
    pub fn give_up(&mut self, place: usize, fault: Fault) {
        if let Some(connection) = self.publishers[place].connection().cloned() {
            self.publishers.swap_remove(place);
            self.faults.push((connection, fault));
        }
    }

    /// Lists the first message of each line that `want` can take from. It fails with the place of a publisher.
    fn find_heads(&mut self, state: &State, want: &mut Want<'_>) -> Result<(), (usize, Fault)> {
        self.heads.clear();
        for (place, publisher) in self.publishers.iter_mut().enumerate() {
            publisher.refresh(state);
            let mut next = publisher.lines.partition_point(|&(group, _)| group < want.group);
            while let Some(&(_, slot)) = publisher.lines.get(next).filter(|(group, _)| *group == want.group) {
                next += 1;
                match publisher.peek(state, slot, want) {
                    Ok(Some((stamp, name))) => {
                        let publisher = (!name.is_second_hand).then_some(name.origin);
                        self.heads.push(Head { stamp, publisher, line: (place, slot, name) });
                    }
                    Err(fault) if publisher.leases.is_some() => return Err((place, fault)),
                    Ok(None) | Err(_) => {}
                }
            }
        }
        Ok(())
    }

    /// While this member's own publishes are using a reserve, it prefers the publishers that are too.
    /// Workers that feed each other would otherwise go on taking in new work, until all of them waited for room.
    fn prefer_reserves(&mut self, state: &State) {
        /// The others still get one turn in this many, or a pipeline that stays full would starve them.
        const TURNS: u32 = 32;
        let (publishers, heads) = (&mut self.publishers, &mut self.heads);
        let is_in_reserve =
            |head: &&Head<(usize, usize, LineName)>| publishers[head.line.0].words(state, head.line.1).is_in_reserve();
        let origins: Vec<_> = heads.iter().filter(is_in_reserve).map(|head| head.line.2.origin).collect();
        if origins.is_empty() || !publishers.iter_mut().any(|it| it.leases.is_none() && it.is_in_reserve(state)) {
            return;
        }
        self.preferences = (self.preferences + 1) % TURNS;
        if self.preferences == 0 {
            return;
        }
        // The publishers that are passed over must not take the group for stalled.
        for Head { line: (place, slot, _), .. } in heads.extract_if(.., |head| !origins.contains(&head.line.2.origin)) {
            publishers[place].words(state, slot).pulse.fetch_add(1, Relaxed);
        }
    }

    /// As [`Supply::take`](crate::broker::group::Supply::take).
    pub fn take(&mut self, state: &State, want: &mut Want<'_>) -> Option<Records> {
        if !self.traces.is_current {
            let living = self.publishers.iter().filter(|publisher| publisher.adopt_at.is_none());
            let ids = living.map(|publisher| publisher.connection().map_or(state.id, |connection| connection.id));
            self.traces.look(state, |holder| ids.clone().any(|id| id == holder));
        }
        if self.traces.tell(want) {
            return None;
        }
        for _ in 0..MOST_ATTEMPTS {
            if let Err((place, fault)) = self.find_heads(state, want) {
                self.give_up(place, fault);
                continue;
            }
            want.has_found = !self.heads.is_empty();
            if self.heads.len() > 1 && want.purpose == Purpose::Take {
                self.prefer_reserves(state);
            }
            let ((place, slot, name), last) = Head::oldest(&self.heads).filter(|_| want.purpose == Purpose::Take)?;
            want.begin(name);
            let accept = |record: &Record<'_>, stamp| stamp <= last && want.add(record.envelope, stamp);
            match self.publishers[place].claim(state, (slot, name), accept) {
                Ok(Claim::Taken(Read { records: Ok(records), are_all, .. })) => {
                    want.has_emptied = are_all;
                    return Some(records);
                }
                Ok(Claim::Taken(Read { records: Err(lost), .. })) => want.lost = (want.lost.0 + lost, true),
                Ok(Claim::Nothing | Claim::Beaten) => {}
                Err(fault) => self.give_up(place, fault),
            }
        }
        None
    }

    /// As [`Supply::has_waiting_before`](crate::broker::group::Supply::has_waiting_before).
    pub fn has_waiting_before(&mut self, state: &State, group: u64, stamp: u64) -> bool {
        self.publishers.iter_mut().any(|publisher| {
            publisher.refresh(state);
            publisher.lines.clone().into_iter().any(|(_, slot)| {
                let name = decode_name(publisher.words(state, slot).name());
                (name.group, name.origin) == (group, state.id.0)
                    && publisher.first_stamp(state, slot).is_some_and(|first| first < stamp)
            })
        })
    }

    /// Tells those who have lines for a bucket that a member has become idle.
    pub fn park(&mut self, state: &State, bucket: usize) {
        for publisher in &mut self.publishers {
            publisher.refresh(state);
            if publisher.adopt_at.is_none() && publisher.lines.iter().any(|&(group, _)| bucket_of(group) == bucket) {
                control_of(&publisher.leases, state).doorbell.note_parking(fence_writers);
            }
        }
    }

    /// Wakes the publishers that wait for room. A member that has left may have been the last one that they waited for.
    pub fn wake_publishers(&mut self, state: &State) {
        for publisher in &mut self.publishers {
            publisher.refresh(state);
            if publisher.lines.iter().filter(|&&(_, slot)| publisher.words(state, slot).take_wish()).count() > 0 {
                publisher.wake(state);
            }
        }
    }
}
