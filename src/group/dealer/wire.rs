//! What the seats of a group on Redis say to each other. Each number is 8 bytes, little-endian, and a byte string
//! follows its length. Anybody can publish to our channels, so a message that cannot be decoded is skipped.

use std::rc::Rc;

use crate::message::Envelope;
use crate::routes::Kind;
use crate::{MAX_CHANNEL_LEN, MailboxOptions, Overflow, OwnedMessage};

pub(super) const PREFIX: &str = "__libpubsub__:group:";

/// The channel on which a broker gets its [`Note`]s.
pub(super) fn broker_channel(broker: u64) -> String {
    format!("{PREFIX}to:{broker:016x}")
}

/// The channel of a group's [`Marker`]s.
pub(super) fn marker_channel(group: u64) -> String {
    format!("{PREFIX}{group:016x}")
}

/// On a sharded link, the channel of a group's [`Marker::Own`] for the messages of one channel. Its hash tag puts it in
/// that channel's slot, and so keeps the two in order. A name that cannot be made a hash tag has no such channel.
pub(super) fn companion_channel(group: u64, channel: &[u8]) -> Option<Vec<u8>> {
    let after_brace = memchr::memchr(b'{', channel).map(|open| &channel[open + 1..]);
    let own_tag = after_brace.and_then(|rest| Some(&rest[..memchr::memchr(b'}', rest)?]));
    let tag = own_tag.filter(|tag| !tag.is_empty()).unwrap_or(channel);
    let name = [format!("{}:{:016x}:{{", marker_channel(group), hash(channel, b"")).as_bytes(), tag, b"}"].concat();
    (!tag.is_empty() && !tag.contains(&b'}') && name.len() <= MAX_CHANNEL_LEN).then_some(name)
}

/// The private room that has an entry for each of a group's seats.
pub(super) fn room(group: u64) -> String {
    format!("group:{group:016x}")
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn numbers<const N: usize>(&mut self, numbers: [u64; N]) -> &mut Self {
        numbers.iter().for_each(|number| self.0.extend(number.to_le_bytes()));
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.numbers([bytes.len() as u64]).0.extend_from_slice(bytes);
        self
    }

    fn items(&mut self, items: &[Item]) -> &mut Self {
        items.iter().fold(self, |writer, item| match item {
            Item::Job(job, origin) => writer.numbers([0, *origin]).bytes(job.channel()).bytes(job.data()),
            Item::Gap(count) => writer.numbers([*count]),
        })
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self) -> Option<u64> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*first))
    }

    fn size(&mut self) -> Option<usize> {
        self.number()?.try_into().ok()
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.size()?;
        let (first, rest) = self.0.split_at_checked(len)?;
        self.0 = rest;
        Some(first)
    }

    fn until_end<T>(&mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| read(self))).collect()
    }

    fn items(&mut self) -> Option<Vec<Item>> {
        self.until_end(|reader| match reader.number()? {
            0 => {
                let (origin, envelope) = (reader.number()?, Envelope::new(reader.bytes()?, reader.bytes()?));
                let is_valid = envelope.channel.len() <= MAX_CHANNEL_LEN;
                is_valid.then(|| Item::Job(Rc::new(OwnedMessage::new(&envelope, None)), origin))
            }
            // The cap keeps sums of gaps from overflowing.
            count => Some(Item::Gap(count.min(1 << 40))),
        })
    }
}

/// What waits for a group.
#[derive(Clone)]
pub(super) enum Item {
    /// A message, and the broker that has published it, or 0 if that is not known.
    Job(Rc<OwnedMessage>, u64),
    /// So many messages were lost here. It is never 0.
    Gap(u64),
}

impl Item {
    pub fn job(&self) -> Option<&OwnedMessage> {
        if let Self::Job(job, _) = self { Some(job) } else { None }
    }

    pub fn hash(&self) -> u64 {
        self.job().map_or(0, |job| hash(job.channel(), job.data()))
    }

    /// The bytes of its channel and payload.
    pub fn len(&self) -> usize {
        self.job().map_or(0, |job| job.channel().len() + job.data().len())
    }
}

pub(super) type Topic = (Kind, Box<[u8]>);

const KINDS: [Kind; 3] = [Kind::Channel, Kind::Pattern, Kind::Path];
/// The most generous comes first.
pub(super) const POLICIES: [Overflow; 4] =
    [Overflow::Block, Overflow::DropOldest, Overflow::DropNewest, Overflow::Disconnect];

/// One client of a group.
#[derive(Clone)]
pub(super) struct Member {
    /// It tells the members of one seat apart.
    pub number: u64,
    pub options: MailboxOptions,
    pub topics: Vec<Topic>,
}

/// The value of a seat's entry in the roster, whose key is the seat's number.
#[derive(Clone, Default)]
pub(super) struct Standing {
    /// It rises with each change of the members.
    pub version: u64,
    /// It has no members, and will never deal again.
    pub is_leaving: bool,
    /// It has claimed the group, so the next dealer is to wait for its handover.
    pub has_claimed: bool,
    pub members: Vec<Member>,
}

impl Standing {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer::default();
        writer.numbers([self.version, self.is_leaving.into(), self.has_claimed.into()]);
        for Member { number, options, topics } in &self.members {
            let policy = POLICIES.iter().position(|policy| *policy == options.policy()).unwrap_or_default();
            writer.numbers([*number, options.latest.into(), options.echo.into()]);
            writer.numbers([policy, options.prefetch, options.max_messages, options.max_bytes].map(|it| it as u64));
            writer.numbers([topics.len() as u64]);
            for (kind, name) in topics {
                writer.numbers([KINDS.iter().position(|it| it == kind).unwrap_or_default() as u64]).bytes(name);
            }
        }
        writer.0
    }

    pub fn from_bytes(value: &[u8]) -> Option<Self> {
        let mut reader = Reader(value);
        let (version, is_leaving, has_claimed) = (reader.number()?, reader.number()? != 0, reader.number()? != 0);
        let members = reader.until_end(|reader| {
            let number = reader.number()?;
            let options = MailboxOptions::new().latest(reader.number()? != 0).echo(reader.number()? != 0);
            let options = options.overflow(*POLICIES.get(reader.size()?)?).prefetch(reader.size()?);
            let options = options.max_messages(reader.size()?).max_bytes(reader.size()?);
            let topics = (0..reader.number()?).map(|_| Some((*KINDS.get(reader.size()?)?, reader.bytes()?.into())));
            Some(Member { number, options, topics: topics.collect::<Option<_>>()? })
        })?;
        Some(Self { version, is_leaving, has_claimed, members })
    }
}

/// A place among a group's messages, which each seat that taps them sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Marker {
    /// A new seat has begun to tap. If it finds no other in the roster, what follows is for it to deal.
    Hello,
    /// The messages after this marker are for its sender to deal.
    Claim,
    /// The old dealer and the claimer have both seen the messages around the claim by now.
    Settle,
    /// The dealer takes no more, and knows of no successor.
    End,
    /// This broker is about to publish a message, whose hash stands in place of the claim.
    Own,
}

const MARKERS: [Marker; 5] = [Marker::Hello, Marker::Claim, Marker::Settle, Marker::End, Marker::Own];

/// A seat, and the broker that has it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub broker: u64,
    pub seat: u64,
}

impl Marker {
    /// `claim` tells one claim from another.
    pub fn to_bytes(self, from: Address, claim: u64) -> Vec<u8> {
        std::mem::take(&mut Writer::default().numbers([self as u64, from.broker, from.seat, claim]).0)
    }

    pub fn from_bytes(payload: &[u8]) -> Option<(Self, Address, u64)> {
        let mut reader = Reader(payload);
        let marker = *MARKERS.get(reader.size()?)?;
        Some((marker, Address { broker: reader.number()?, seat: reader.number()? }, reader.number()?))
    }
}

/// For the hash of a message: how many the old dealer took shortly before a claim, and how many it saw after it.
pub(super) type Tally = (u64, [u64; 2]);

/// What one seat tells another.
pub(super) enum Note {
    /// This member holds nothing, and waits. Each serial number is dealt to once.
    Want {
        member: u64,
        serial: u64,
    },
    Deal {
        member: u64,
        items: Vec<Item>,
    },
    /// These have not been begun, and are the group's again.
    Return(Vec<Item>),
    /// The dealer confirms this version of the seat's members. It has subscribed to their topics, unless `refusal` says
    /// why not.
    InForce {
        version: u64,
        has_gap: bool,
        refusal: String,
    },
    /// The old dealer's last word, after it has returned its queue.
    Handover {
        claim: u64,
        tallies: Vec<Tally>,
    },
    /// The group has overflowed under `disconnect`.
    CutOff,
}

/// A note with its addresses.
pub(super) struct Letter {
    pub group: u64,
    pub from: Address,
    /// The seat in the broker that gets it.
    pub to: u64,
    pub note: Note,
}

impl Letter {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer::default();
        writer.numbers([self.group, self.from.broker, self.from.seat, self.to]);
        match &self.note {
            Note::Want { member, serial } => writer.numbers([0, *member, *serial]),
            Note::Deal { member, items } => writer.numbers([1, *member]).items(items),
            Note::Return(items) => writer.numbers([2]).items(items),
            Note::InForce { version, has_gap, refusal } => {
                writer.numbers([3, *version, (*has_gap).into()]).bytes(refusal.as_bytes())
            }
            Note::Handover { claim, tallies } => {
                tallies.iter().fold(writer.numbers([4, *claim]), |writer, &(hash, [taken, seen])| {
                    writer.numbers([hash, taken, seen])
                })
            }
            Note::CutOff => writer.numbers([5]),
        };
        writer.0
    }

    pub fn from_bytes(payload: &[u8]) -> Option<Self> {
        let mut reader = Reader(payload);
        let (group, from) = (reader.number()?, Address { broker: reader.number()?, seat: reader.number()? });
        let to = reader.number()?;
        let note = match reader.number()? {
            0 => Note::Want { member: reader.number()?, serial: reader.number()? },
            1 => Note::Deal { member: reader.number()?, items: reader.items()? },
            2 => Note::Return(reader.items()?),
            3 => Note::InForce {
                version: reader.number()?,
                has_gap: reader.number()? != 0,
                refusal: String::from_utf8_lossy(reader.bytes()?).into(),
            },
            4 => Note::Handover {
                claim: reader.number()?,
                tallies: reader.until_end(|reader| Some((reader.number()?, [reader.number()?, reader.number()?])))?,
            },
            5 => Note::CutOff,
            _ => return None,
        };
        Some(Self { group, from, to, note })
    }
}

/// The same in every process: 64 bits of FNV-1a over the channel's length, the channel and the payload.
pub(super) fn hash(channel: &[u8], data: &[u8]) -> u64 {
    let len = (channel.len() as u64).to_le_bytes();
    let bytes = len.iter().chain(channel).chain(data);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
