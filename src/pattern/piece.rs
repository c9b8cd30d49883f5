//! Cuts a pattern's literal text into the pieces that the index is keyed by.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::token::{Token, Tokens};

/// The most bytes in a piece, so that one fits a word.
pub(super) const PIECE_LEN: usize = 8;

/// Where a piece must lie in the part of the channel that earlier pieces have left.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Front = 0,
    Back = 8,
    Anywhere = 16,
}

/// A set of the shapes of keys. A piece's shape is its place and its length.
#[derive(Clone, Copy)]
pub(super) struct Shapes(pub(super) u32);

impl Shapes {
    const END: u32 = 24;
    const IDENTITY: u32 = 25;

    /// The lengths that pieces in this place have, up to `most`, shortest first.
    #[inline]
    pub(super) fn lengths(self, place: Place, most: usize) -> impl Iterator<Item = usize> {
        let bits = self.0 >> place as u32 & ((1 << most.min(PIECE_LEN)) - 1);
        ones(bits.into()).map(|bit| bit + 1)
    }

    pub(super) fn has(self, place: Place) -> bool {
        self.0 >> place as u32 & 0xFF != 0
    }

    pub(super) fn has_end(self) -> bool {
        self.0 >> Self::END & 1 != 0
    }

    pub(super) fn has_identity(self) -> bool {
        self.0 >> Self::IDENTITY & 1 != 0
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

/// Names one edge of the trie. From the top: 35 bits of hash, a piece's last and first byte, the
/// shape in 5 bits, and a byte of flags.
///
/// Two pieces of one shape may share a key. Their patterns then share a branch, and the matcher
/// tells them apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) u64);

impl Key {
    /// Follows a pattern's last piece.
    pub(super) const END: Key = Key(1 << 29 | (Shapes::END as u64) << 8);

    /// `bytes` holds the piece in little-endian order, and zeros above it.
    #[inline]
    pub(super) fn piece(hasher: &RandomState, place: Place, bytes: u64, len: usize) -> Key {
        let shape = place as u64 + len as u64 - 1;
        let (first, last) = (bytes & 0xFF, bytes >> (8 * (len - 1)));
        Key(hasher.hash_one((bytes, shape)) & !0 << 29 | last << 21 | first << 13 | shape << 8)
    }

    /// Follows `END`, as often as it takes to part patterns whose pieces are all alike.
    pub(super) fn identity(hasher: &RandomState, identity: impl std::hash::Hash) -> Key {
        Key(hasher.hash_one(identity) & !0 << 13 | u64::from(Shapes::IDENTITY) << 8)
    }

    /// Marks a piece of a literal that is neither a prefix nor a suffix.
    fn floating(self) -> Key {
        Key(self.0 | 1)
    }

    pub(super) fn is_floating(self) -> bool {
        self.0 & 1 != 0
    }

    /// Compares without the flags, which a reader does not know.
    #[inline]
    pub(super) fn names_same_edge(self, other: Key) -> bool {
        self.0 ^ other.0 <= 0xFF
    }

    pub(super) fn shape(self) -> Shapes {
        Shapes(1 << (self.0 >> 8 & 31))
    }

    pub(super) fn first_and_last(self) -> (u8, u8) {
        ((self.0 >> 13) as u8, (self.0 >> 21) as u8)
    }

    /// A byte of the hash, never zero.
    #[inline]
    pub(super) fn tag(self) -> u8 {
        ((self.0 >> 29) as u8).max(1)
    }

    /// The top of the hash, scaled to `0..count`.
    #[inline]
    pub(super) fn destination(self, count: usize) -> usize {
        (((self.0 >> 32) * count as u64) >> 32) as usize
    }
}

/// The keys of a Redis pattern: its prefix, its suffix from the end inwards, then the literals
/// between from left to right.
pub(super) fn glob_keys(hasher: &RandomState, pattern: &[u8]) -> Vec<Key> {
    keys(hasher, pattern, b"")
}

/// The keys of one alternative of a path pattern, for a channel with a `/` added at each end.
///
/// The added slashes let `**/17/**` ask for `/17/`, and not for every level that contains `17`.
/// Since `**` may span no level, two neighbouring literals may share one slash of the channel.
pub(super) fn path_keys(hasher: &RandomState, alternative: &[u8]) -> Vec<Key> {
    keys(hasher, &[b"/", alternative, b"/"].concat(), b"/")
}

/// A literal that is just `uninformative` gets no key.
fn keys(hasher: &RandomState, pattern: &[u8], uninformative: &[u8]) -> Vec<Key> {
    let mut tokens = Tokens(pattern);
    let mut literal = Vec::with_capacity(pattern.len());
    let mut keys = Vec::with_capacity(pattern.len() / 4 + 2);
    let mut between = Vec::new();
    let mut is_prefix = true;
    loop {
        let token = tokens.next();
        if let Some(Token::Byte(byte)) = token {
            literal.push(byte);
            continue;
        }
        let mut rest = if literal == uninformative { &[] } else { &literal[..] };
        let mut place = match (is_prefix, token) {
            (true, _) => Place::Front,
            (false, None) => Place::Back,
            (false, Some(_)) => Place::Anywhere,
        };
        while !rest.is_empty() {
            let piece = cut(&mut rest, place);
            let bytes = piece.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            let key = Key::piece(hasher, place, bytes, piece.len());
            if is_prefix || token.is_none() {
                keys.push(key);
            } else {
                between.push(key.floating());
                place = Place::Front;
            }
        }
        if token.is_none() {
            keys.append(&mut between);
            keys.push(Key::END);
            return keys;
        }
        literal.clear();
        is_prefix = false;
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
