//! What members say to each other, and how their shared memory is laid out, as docs/contributors/bus-protocol.md has it.

use std::io;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::group::GroupWords;
use crate::net::words::{Attention, Doorbell, FeedWords, Standing};

pub(super) const VERSION: u64 = 2;
pub(super) const MAX_MEMBERS: usize = 256;
/// More than there can be members, because one that has died may still be counted when its successor comes.
pub(super) const MAX_PEERS: usize = 2 * MAX_MEMBERS;

/// Why a connection cannot go on.
#[derive(Debug)]
pub(super) enum Fault {
    /// What the other member has said or written makes no sense. The text completes "it ...".
    Malformed(&'static str),
    /// The other member speaks this version of the protocol.
    Version(u64),
    /// This process lacks something, such as a descriptor or address space.
    System(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Malformed(what) => write!(f, "it {what}"),
            Self::Version(version) => write!(
                f,
                "it speaks version {version} of the bus's protocol, and this library speaks version {VERSION}. \
                 Run all the members on one release of libpubsub, or give each release a bus of its own"
            ),
            Self::System(cause) => cause.fmt(f),
        }
    }
}

/// Names a member. It is random, because processes in different containers share process ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MemberId(pub u64);

impl MemberId {
    /// Its bit in another member's [`Attention`].
    pub fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

impl std::fmt::Display for MemberId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The first word of greetings and member files. Version 1 used [`FIRST_MAGIC`], and reports a member that sends this
/// word.
pub(super) const MAGIC: u64 = u64::from_ne_bytes(*b"pubsub:/");
const FIRST_MAGIC: u64 = u64::from_ne_bytes(*b"pubsubus");

/// What opens a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Greeting {
    /// It comes with the sender's control memory, its messages, its member file and the connection's words. `file`
    /// is the serial number of the receiver's member file, as the sender found it.
    Hello { from: MemberId, file: u64 },
    /// It comes with the sender's control memory and its messages.
    Answer { from: MemberId },
    /// A hello as version 1 says it, for a socket that has no member file. It finds out who listens there.
    Probe { from: MemberId },
}

impl Greeting {
    pub const LEN: usize = 32;

    pub fn encode(self) -> Vec<u8> {
        let words = match self {
            Self::Hello { from, file } => [MAGIC, VERSION, from.0, file],
            Self::Answer { from } => [MAGIC, VERSION, from.0, 0],
            Self::Probe { from } => [FIRST_MAGIC, VERSION, from.0, 0],
        };
        words.map(u64::to_ne_bytes).concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let (&[magic, version, from, file], []) = bytes.as_chunks() else {
            return Err(Fault::Malformed("sent a greeting of the wrong length"));
        };
        let [magic, version, from, file] = [magic, version, from, file].map(u64::from_ne_bytes);
        let from = MemberId(from);
        match (magic, version, file) {
            (MAGIC, VERSION, 0) => Ok(Self::Answer { from }),
            (MAGIC, VERSION, _) => Ok(Self::Hello { from, file }),
            (FIRST_MAGIC, VERSION, _) => Ok(Self::Probe { from }),
            (MAGIC | FIRST_MAGIC, ..) => Err(Fault::Version(version)),
            _ => Err(Fault::Malformed("does not speak the bus's protocol")),
        }
    }
}

/// How many bytes [`Control::holds`] has.
pub(super) const HOLD_SLOTS: usize = 1 << 15;

/// A member's control memory, which every other member maps for writing.
#[repr(C)]
pub(super) struct Control {
    pub doorbell: Doorbell,
    pub attention: Attention,
    /// It changes several times a second while the member holds a key or is slow to deliver, to show that it is not frozen.
    pub pulse: AtomicU64,
    /// How many keys it holds.
    pub held: AtomicU64,
    /// Not 0 while it is short of memory, and its readers are to copy rather than keep its chunks.
    pub is_short: AtomicU64,
    pub holds: [AtomicU8; HOLD_SLOTS],
    /// The most that it keeps for a feed that is not read.
    pub max_buffered_bytes: AtomicU64,
    pub groups: GroupWords,
}

/// The shared memory of one connection. The first side belongs to the member that dialled. The two `FeedWords` after
/// the sides are used only for leases on the large messages in each member's lines.
#[repr(C)]
pub(super) struct ConnectionWords(pub [Side; 2], pub [FeedWords; 2]);

/// What one member writes to the other, and says of itself.
#[repr(C)]
pub(super) struct Side {
    /// For patient clients, and for lossy ones.
    pub feeds: [FeedWords; 2],
    pub standing: Standing,
    /// Not 0 while it waits for the other to lift a hold.
    pub waits: AtomicU64,
    /// How many of the other's messages its stalled clients have lost. The other takes the count, and leaves 0.
    pub lost: AtomicU64,
    /// The number of its latest question. The other takes it, and answers with a description of itself.
    pub question: AtomicU64,
}

/// Blocks start on multiples of this, and have such sizes.
pub(super) const PAGE: usize = 4 << 10;
/// A chunk starts with a word that says where its last record ends. Its records start here, and count from here.
pub(super) const CHUNK_HEADER: usize = 64;
/// A record that is larger than this has a chunk of its own.
pub(super) const MAX_SHARED_RECORD: usize = 32 << 10;
/// The size of the largest chunk that holds several records.
pub(super) const MAX_SHARED_CHUNK: usize = 256 << 10;

/// Consecutive records of one chunk, as a feed's ring lists them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    /// Where the chunk is, and its size. A span with no pages only counts the messages before it.
    pub page: u32,
    pub pages: u32,
    /// The chunk has one record, and will have no other.
    pub is_single: bool,
    pub start: u32,
    /// It means nothing until the span has ended.
    pub end: u32,
    /// How many messages the feed had before it.
    pub before: u64,
    /// From this message to the span's first, all were for the same clients.
    pub same_since: u64,
}

/// A [`Span`] in shared memory.
pub(super) type SpanWords = [AtomicU64; 4];

impl Span {
    #[inline]
    pub fn encode(self) -> [u64; 4] {
        let pair = |low, high| u64::from(low) | u64::from(high) << 32;
        [
            pair(self.page, self.pages) | u64::from(self.is_single) << 63,
            pair(self.start, self.end),
            self.before,
            self.same_since,
        ]
    }

    #[inline]
    pub fn decode([chunk, range, before, same_since]: [u64; 4]) -> Self {
        let (page, pages, start, end) = (chunk as u32, (chunk << 1 >> 33) as u32, range as u32, (range >> 32) as u32);
        Self { page, pages, is_single: chunk >> 63 == 1, start, end, before, same_since }
    }
}

/// Names a feed's ring: its page, the logarithm of how many spans it holds, and how many rings there were before it.
#[derive(Clone, Copy, Default)]
pub(super) struct RingWord(pub u64);

impl RingWord {
    pub fn next(self, page: u32, capacity: usize) -> Self {
        Self(((self.0 >> 37) + 1) << 37 | u64::from(capacity.ilog2()) << 32 | u64::from(page))
    }

    /// Where a span's words are in the writer's memory.
    #[inline]
    pub fn offset_of(self, span: u64) -> usize {
        let place = span & ((1 << (self.0 >> 32 & 31)) - 1);
        self.0 as u32 as usize * PAGE + place as usize * size_of::<SpanWords>()
    }
}

/// Spreads the bits of a number over a word.
pub(super) fn mix(number: u64) -> u64 {
    let product = u128::from(number ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
