//! Turns a pattern into the keys that lead to it in the index.
//!
//! Stars cut a pattern into segments of fixed width: the head, the tail, and those that float
//! between them. Each literal and each class is a demand on one place of its segment. The keys make
//! these demands in rounds, so as to rule out the most channels soonest: the literals, the narrow
//! classes, the wide ones, and last the `?` that only ask for room.

use std::ops::Range;

use foldhash::fast::RandomState;

use super::key::{Key, PIECE_LEN, Place};
use super::path::PathPattern;
use super::probe::Probe;
use super::symbol::{Symbols, Unit};
use super::token::{Token, Tokens};

/// The numbers of segments. Floating ones follow, from left to right.
const HEAD: usize = 0;
const TAIL: usize = 1;

/// The most symbols in a narrow class.
const NARROW: u32 = 16;

/// How many bytes of its alternatives, together, a path pattern is keyed by. Adding one pattern can
/// take the keys of 256 others.
const MAX_KEYED_LEN: usize = 32 << 10;

/// The keys of a Redis pattern.
pub(super) fn glob_keys(hasher: &RandomState, pattern: &[u8]) -> Vec<Key> {
    keys(hasher, pattern, Unit::Byte)
}

/// The keys of each alternative of a path pattern, for a channel with a `/` added at each end.
///
/// The added slashes let `**/17/**` ask for `/17/`, and not for every level that contains `17`.
/// Since `**` may span no level, two neighbouring segments may share one slash of the channel.
pub(super) fn path_keys(hasher: &RandomState, pattern: &PathPattern) -> impl Iterator<Item = Vec<Key>> {
    let is_short = pattern.expanded_len() <= MAX_KEYED_LEN;
    let share = if is_short { MAX_KEYED_LEN } else { MAX_KEYED_LEN / pattern.alternatives().count() };
    pattern.alternatives().map(move |text| {
        if text.len() <= share {
            return keys(hasher, &[b"/", text, b"/"].concat(), Unit::Character);
        }
        // A star stands in for the levels in the middle.
        let head = memchr::memrchr(b'/', &text[..share / 2]).map_or(&[][..], |slash| &text[..=slash]);
        let tail = &text[text.len() - share / 2..];
        let tail = memchr::memchr(b'/', tail).map_or(&[][..], |slash| &tail[slash..]);
        keys(hasher, &[b"/", head, b"*", tail, b"/"].concat(), Unit::Character)
    })
}

fn keys(hasher: &RandomState, pattern: &[u8], unit: Unit) -> Vec<Key> {
    let (mut list, width) = demands(pattern, unit);
    list.sort_unstable_by_key(|demand| (demand.segment, demand.rank, demand.span.start));
    let keys = Vec::with_capacity(pattern.len() / 4 + 4);
    let mut route = Route { hasher, unit, keys, probing: false, segment: HEAD, front: Some(0), back: 0 };
    for round in 0..=list.iter().map(|demand| demand.rank.0).max().unwrap_or(0) {
        for segment in list.chunk_by(|a, b| a.segment == b.segment) {
            let (earlier, rest) = segment.split_at(segment.partition_point(|demand| demand.rank.0 < round));
            let due = &rest[..rest.partition_point(|demand| demand.rank.0 == round)];
            // A reader that has left a floating segment finds it again by all that it asked before.
            let is_lost = due.first().is_some_and(|demand| demand.segment > TAIL && !route.is_in(demand.segment));
            for demand in earlier.iter().filter(|_| is_lost).chain(due) {
                let (place, skip) = route.approach(demand);
                match demand.wanted {
                    Wanted::Literal(text) => route.literal(place, skip, text),
                    Wanted::OneOf(set) => route.probe(place, skip, set),
                }
            }
        }
    }
    route.keys.extend(width.map(Key::width));
    route.keys.push(Key::END);
    route.keys
}

enum Wanted<'a> {
    Literal(&'a [u8]),
    OneOf(Symbols),
}

struct Demand<'a> {
    segment: usize,
    /// Counted in symbols from the segment's start, or in the tail from its end.
    span: Range<usize>,
    wanted: Wanted<'a>,
    /// Its round, and its turn in that round among those of its segment.
    rank: (u8, u32),
}

impl<'a> Demand<'a> {
    fn new(segment: usize, span: Range<usize>, wanted: Wanted<'a>) -> Self {
        let rank = match wanted {
            Wanted::Literal(_) => (0, 0),
            Wanted::OneOf(set) => match set.len() {
                len @ ..=NARROW => (1, len),
                len @ ..256 => (2, len.ilog2()),
                _ => (3, 0),
            },
        };
        Demand { segment, span, wanted, rank }
    }
}

/// All that a pattern asks of the places of a channel, and the channel's width if it has no star.
fn demands(pattern: &[u8], unit: Unit) -> (Vec<Demand<'_>>, Option<usize>) {
    let mut list = Vec::with_capacity(4);
    let mut tokens = Tokens(pattern);
    let mut segment = HEAD;
    loop {
        let first = list.len();
        let (width, is_last) = read_segment(&mut tokens, unit, segment, &mut list);
        // Every channel has slashes.
        if unit == Unit::Character && width == 1 && matches!(list[first].wanted, Wanted::Literal(b"/")) {
            list.pop();
        }
        match (is_last, segment) {
            (false, _) => segment = segment.max(TAIL) + 1,
            (true, HEAD) => return (list, Some(width)),
            (true, _) => {
                for demand in &mut list[first..] {
                    (demand.segment, demand.span) = (TAIL, width - demand.span.end..width - demand.span.start);
                }
                return (list, None);
            }
        }
    }
}

/// Reads through the next star. Returns the segment's width, and whether the pattern ended instead.
fn read_segment<'a>(tokens: &mut Tokens<'a>, unit: Unit, segment: usize, list: &mut Vec<Demand<'a>>) -> (usize, bool) {
    let mut width = 0;
    loop {
        let unread = tokens.0;
        let (wanted, len) = match tokens.next() {
            None => return (width, true),
            Some(Token::Star) => return (width, false),
            Some(Token::Byte(_)) => {
                let from = unread.len() - tokens.0.len() - 1;
                let text = &unread[from..=from + tokens.plain_text().len()];
                (Some(Wanted::Literal(text)), unit.count(text))
            }
            Some(Token::Class(class)) => (Some(Wanted::OneOf(Symbols::of(class, unit))), 1),
            // A `?` within the segment only parts its neighbours. At an end, it asks for room.
            Some(Token::Any) => {
                let is_at_end = width == 0 || matches!(tokens.0, [] | [b'*', ..]);
                (is_at_end.then_some(Wanted::OneOf(Symbols::ALL)), 1)
            }
        };
        if let Some(wanted) = wanted {
            list.push(Demand::new(segment, width..width + len, wanted));
        }
        width += len;
    }
}

/// Some keys, and where they leave a reader.
struct Route<'a> {
    hasher: &'a RandomState,
    unit: Unit,
    keys: Vec<Key>,
    /// Whether in a node of probes.
    probing: bool,
    /// The segment that the front cursor is in, and its place there if the reader knows it exactly.
    segment: usize,
    front: Option<usize>,
    /// The back cursor's place in the tail.
    back: usize,
}

impl Route<'_> {
    fn is_in(&self, segment: usize) -> bool {
        self.segment == segment && self.front.is_some()
    }

    /// Where the reader finds `demand`, and how many symbols it skips. The cursor ends up past it.
    fn approach(&mut self, demand: &Demand<'_>) -> (Place, isize) {
        let skip = |cursor: usize| demand.span.start as isize - cursor as isize;
        if demand.segment == TAIL {
            // Of the places where a floating segment may be, the reader now keeps only the first.
            self.front = self.front.filter(|_| self.segment == HEAD);
            return (Place::Back, skip(std::mem::replace(&mut self.back, demand.span.end)));
        }
        let front = self.front.replace(demand.span.end);
        let previous = std::mem::replace(&mut self.segment, demand.segment);
        if let Some(front) = front.filter(|_| previous == demand.segment) {
            return (Place::Front, skip(front));
        }
        if previous >= demand.segment {
            self.keys.push(Key::REWIND);
        }
        if demand.segment == HEAD { (Place::Front, skip(0)) } else { (Place::Anywhere, 0) }
    }

    fn literal(&mut self, mut place: Place, mut skip: isize, mut text: &[u8]) {
        const WORTH_A_SWITCH: usize = 3;
        // Pieces cannot skip, so a probe takes the cursor there.
        while skip != 0 || (self.probing && place != Place::Anywhere && text.len() < WORTH_A_SWITCH) {
            let mut rest = text;
            let next = if place == Place::Back { rest.split_off_last() } else { rest.split_off_first() };
            match next {
                Some(&byte) if self.unit == Unit::Byte || byte.is_ascii() => {
                    self.probe(place, skip, Symbols::from_iter([byte]));
                    text = rest;
                }
                // Its symbol would not tell this character from others.
                Some(_) if skip != 0 => self.probe(place, skip - 1, Symbols::ALL),
                _ => break,
            }
            skip = 0;
        }
        while !text.is_empty() {
            let piece = cut(&mut text, place);
            let bytes = piece.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            self.push(Key::piece(self.hasher, place, bytes, piece.len()), false, &mut place);
        }
    }

    fn probe(&mut self, mut place: Place, skip: isize, set: Symbols) {
        for probe in Probe::for_set(set, skip) {
            self.push(Key::probe(place, probe), true, &mut place);
        }
    }

    /// Adds the key of a piece or a probe, and leaves in `place` that of what continues it.
    fn push(&mut self, key: Key, is_probe: bool, place: &mut Place) {
        if std::mem::replace(&mut self.probing, is_probe) != is_probe {
            self.keys.push(Key::SWITCH);
        }
        self.keys.push(key);
        if *place == Place::Anywhere {
            *place = Place::Front;
        }
    }
}

/// Takes the next piece off a literal. Where it can, the piece stops at punctuation: one that ended
/// in the middle of `s.12345.` would send every `s.12345x` to that pattern.
fn cut<'a>(literal: &mut &'a [u8], place: Place) -> &'a [u8] {
    const SHORTEST: usize = 3;
    let all = *literal;
    if all.len() <= PIECE_LEN {
        return std::mem::take(literal);
    }
    let from_back = matches!(place, Place::Back);
    let edge = |len: usize| all[if from_back { all.len() - len } else { len - 1 }];
    let len = (SHORTEST..=PIECE_LEN).rfind(|&len| edge(len).is_ascii_punctuation()).unwrap_or(PIECE_LEN);
    let (piece, rest) = if from_back { (&all[all.len() - len..], &all[..all.len() - len]) } else { all.split_at(len) };
    *literal = rest;
    piece
}
