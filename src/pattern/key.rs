//! The keys of the index's trie. Each names one edge, and says what a channel must have to take it.
//!
//! A reader keeps two cursors in the channel. The front one starts at its start and the back one at
//! its end, and each moves past what an edge has read.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::probe::Probe;

/// The most bytes in a piece of literal text, so that one fits a word.
pub(super) const PIECE_LEN: usize = 8;

/// Where an edge reads the channel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// Forwards from the front cursor.
    Front,
    /// Backwards from the back cursor.
    Back,
    /// Forwards from any place between the cursors, where the front one then goes on.
    Anywhere,
}

/// A set of the shapes of keys. A piece's shape is its place and its length, and a probe's its place.
#[derive(Clone, Copy)]
pub(super) struct Shapes(pub(super) u32);

impl Shapes {
    const FIRST_PROBE: u32 = 24;
    pub(super) const PROBES: Shapes = Shapes(7 << Self::FIRST_PROBE);
    pub(super) const SWITCH: Shapes = Shapes(1 << 27);
    pub(super) const REWIND: Shapes = Shapes(1 << 28);
    pub(super) const WIDTH: Shapes = Shapes(1 << 29);
    pub(super) const END: Shapes = Shapes(1 << 30);
    pub(super) const IDENTITY: Shapes = Shapes(1 << 31);

    /// The edges that depend on exactly where the front cursor is. For the others, the further
    /// left it is the better.
    pub(super) const EXACT: Shapes = Self::pieces(Place::Front).or(Self::probes(Place::Front)).or(Self::SWITCH);

    pub(super) const FLOATING: Shapes = Self::pieces(Place::Anywhere).or(Self::probes(Place::Anywhere));

    pub(super) const fn pieces(place: Place) -> Shapes {
        Shapes(0xFF << (8 * place as u32))
    }

    pub(super) const fn probes(place: Place) -> Shapes {
        Shapes(1 << (Self::FIRST_PROBE + place as u32))
    }

    pub(super) const fn or(self, other: Shapes) -> Shapes {
        Shapes(self.0 | other.0)
    }

    #[inline]
    pub(super) fn meets(self, other: Shapes) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub(super) fn exceeds(self, other: Shapes) -> bool {
        self.0 & !other.0 != 0
    }

    /// The lengths that pieces in this place have, up to `most`, shortest first.
    #[inline]
    pub(super) fn lengths(self, place: Place, most: usize) -> impl Iterator<Item = usize> {
        let bits = self.0 >> (8 * place as u32) & ((1 << most.min(PIECE_LEN)) - 1);
        ones(bits.into()).map(|bit| bit + 1)
    }
}

/// The places of the set bits, lowest first.
#[inline]
pub(super) fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

const SHAPE_BITS: u32 = 5;

/// The shape is in the lowest bits. Above it, a piece has its first byte, its last byte and a hash.
///
/// Two pieces of one shape may share a key. Their patterns then share a branch, and the matcher
/// tells them apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) u64);

impl Key {
    /// Leads from a node of pieces to one of probes, or back. A reader looks pieces up, but tries
    /// every probe of a node, so no node has both.
    pub(super) const SWITCH: Key = Key::new(Shapes::SWITCH, 0);
    /// Puts the front cursor back to the channel's start.
    pub(super) const REWIND: Key = Key::new(Shapes::REWIND, 0);
    /// Follows all that a pattern asks of a channel.
    pub(super) const END: Key = Key::new(Shapes::END, 0);

    const fn new(shape: Shapes, content: u64) -> Key {
        Key(content << SHAPE_BITS | shape.0.trailing_zeros() as u64)
    }

    /// Literal text. `bytes` holds it in little-endian order, and zeros above it.
    #[inline]
    pub(super) fn piece(hasher: &RandomState, place: Place, bytes: u64, len: usize) -> Key {
        let shape = 8 * place as u64 + len as u64 - 1;
        let (first, last) = (bytes & 0xFF, bytes >> (8 * (len - 1)));
        Key((hasher.hash_one((bytes, shape)) << 16 | last << 8 | first) << SHAPE_BITS | shape)
    }

    pub(super) fn probe(place: Place, probe: Probe) -> Key {
        Key::new(Shapes::probes(place), probe.0)
    }

    /// The channel has exactly this many symbols.
    pub(super) fn width(width: usize) -> Key {
        Key::new(Shapes::WIDTH, width as u64)
    }

    /// Follows `END`, as often as it takes to part patterns whose keys are all alike.
    pub(super) fn identity(hasher: &RandomState, identity: impl std::hash::Hash) -> Key {
        Key::new(Shapes::IDENTITY, hasher.hash_one(identity))
    }

    #[inline]
    pub(super) fn shape(self) -> Shapes {
        Shapes(1 << (self.0 % (1 << SHAPE_BITS)))
    }

    /// Of a piece.
    pub(super) fn first_and_last(self) -> (u8, u8) {
        ((self.0 >> SHAPE_BITS) as u8, (self.0 >> (SHAPE_BITS + 8)) as u8)
    }

    #[inline]
    pub(super) fn as_probe(self) -> Probe {
        Probe(self.0 >> SHAPE_BITS)
    }

    /// Not every key holds a hash.
    #[inline]
    fn mixed(self) -> u64 {
        self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    /// A byte that depends on the key, never zero.
    #[inline]
    pub(super) fn tag(self) -> u8 {
        ((self.mixed() >> 32) as u8).max(1)
    }

    /// A place in `0..count`.
    #[inline]
    pub(super) fn destination(self, count: usize) -> usize {
        (((self.mixed() >> 32) * count as u64) >> 32) as usize
    }
}
