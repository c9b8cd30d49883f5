//! What members say to each other, as docs/bus.md describes it. Every later release must still speak version 1.

use crate::routes::Kind;

pub(super) const VERSION: u32 = 1;
pub(super) const MAX_MEMBERS: usize = 256;

/// What another member has said or written makes no sense. It completes "it ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Nonsense(pub &'static str);

/// Names a member. It is random, because processes in different containers share process ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct MemberId(pub u64);

impl std::fmt::Display for MemberId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// What opens a connection. The one who dialled says hello, and then each makes its offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    pub from: MemberId,
    /// In an offer, which comes with the sender's memory: where its first block for this connection is.
    pub first_block: Option<u64>,
}

const MAGIC: u64 = u64::from_ne_bytes(*b"pubsubus");

impl Greeting {
    pub const LEN: usize = 32;

    pub fn encode(self) -> Vec<u8> {
        [MAGIC, VERSION.into(), self.from.0, self.first_block.unwrap_or(0)].map(u64::to_ne_bytes).concat()
    }

    /// Each side states its highest version, and both speak the lower of the two.
    pub fn decode(bytes: &[u8]) -> Result<Self, Nonsense> {
        let (&[magic, version, from, first_block], []) = bytes.as_chunks() else {
            return Err(Nonsense("sent a greeting of the wrong length"));
        };
        let [magic, version, from, first_block] = [magic, version, from, first_block].map(u64::from_ne_bytes);
        if magic != MAGIC || version == 0 {
            return Err(Nonsense("does not speak the bus's protocol"));
        }
        Ok(Self { from: MemberId(from), first_block: (first_block != 0).then_some(first_block) })
    }
}

/// After the greetings, this byte on the socket wakes its reader.
pub(super) const WAKE: u8 = 0;
/// And this one says that the sender has given up on the connection, though it stays on the bus.
pub(super) const GIVEN_UP: u8 = 1;

/// The size of a first block. It holds the sender's positions, and then the first segment of its ring.
pub(super) const FIRST_BLOCK: usize = 4 << 10;
pub(super) const FIRST_SEGMENT_AT: usize = 256;
/// A record's name and data lie in the ring if they are no larger than this together, and else in a block.
pub(super) const MAX_INLINE: usize = 4 << 10;
/// What a record adds to a position beside its name and data.
pub(super) const OVERHEAD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Message,
    Subscribe(Kind),
    Unsubscribe(Kind),
    /// All the subscriptions that the writer had when the two met come before this. It has a name, of any one
    /// byte, if the writer had been using the bus before then.
    Met,
    /// The ring goes on in another segment. It adds nothing to a position.
    Segment,
}

/// Each tag's code is its place here, from 1.
const TAGS: [Tag; 9] = [
    Tag::Message,
    Tag::Segment,
    Tag::Met,
    Tag::Subscribe(Kind::Channel),
    Tag::Subscribe(Kind::Pattern),
    Tag::Subscribe(Kind::Path),
    Tag::Unsubscribe(Kind::Channel),
    Tag::Unsubscribe(Kind::Pattern),
    Tag::Unsubscribe(Kind::Path),
];

/// The first word of a record.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub tag: Tag,
    pub name_len: usize,
    pub data_len: usize,
}

impl Header {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        let code = TAGS.iter().position(|&tag| tag == self.tag).expect("every tag is listed") + 1;
        code as u64 | (self.name_len as u64) << 8 | (self.data_len as u64) << 32
    }

    #[inline(always)]
    pub fn decode(word: u64) -> Result<Self, Nonsense> {
        let tag = *TAGS.get(usize::from(word as u8).wrapping_sub(1)).ok_or(Nonsense("wrote an unknown record"))?;
        let (name_len, data_len) = ((word as u32 >> 8) as usize, (word >> 32) as usize);
        if name_len > crate::MAX_CHANNEL_LEN || data_len > crate::MAX_PAYLOAD_LEN {
            return Err(Nonsense("wrote a length that is past the limits"));
        }
        Ok(Self { tag, name_len, data_len })
    }

    #[inline(always)]
    pub fn body_len(self) -> usize {
        self.name_len + self.data_len
    }

    /// What the record takes in its segment: this word, and then its body or the body's offset.
    #[inline(always)]
    pub fn len_in_ring(self) -> usize {
        8 + if self.body_len() > MAX_INLINE { 8 } else { self.body_len().next_multiple_of(8) }
    }

    /// What the record adds to a position, and counts towards `max_buffered_bytes`.
    #[inline(always)]
    pub fn charge(self) -> u64 {
        (OVERHEAD + self.body_len()) as u64
    }
}
