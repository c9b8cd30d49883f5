//! The channels of requests and replies, and the trailer that follows each payload. They are the same on every URL.

use crate::message::View;
use crate::{Error, MAX_CHANNEL_LEN, Message, OwnedMessage, Result};

/// The prefix of the channel for requests that one server takes. The served channel's name follows it, and the whole is
/// also the name of the servers' group.
pub(super) const TO_ONE: &[u8] = crate::routes::REQUESTS_PREFIX;
/// The prefix of the channel for requests that every server takes.
pub(crate) const TO_ALL: &[u8] = b"__libpubsub__:request:all:";
const INBOX: &[u8; 20] = b"__libpubsub__:reply:";

/// The channel on which a served channel's requests travel.
pub(super) fn channel_of(prefix: &[u8], served: &[u8]) -> Result<Vec<u8>> {
    let channel = [prefix, served].concat();
    if channel.len() <= MAX_CHANNEL_LEN { Ok(channel) } else { Err(Error::ChannelTooLong) }
}

/// The name of the private room that has an entry for each server of a channel.
pub(super) fn room_of(served: &[u8]) -> Vec<u8> {
    [b"request:", served].concat()
}

/// The channel that only the requester with this number subscribes to.
pub(super) fn inbox_channel(number: u64) -> [u8; INBOX.len() + 16] {
    std::array::from_fn(|at| match at.checked_sub(INBOX.len()) {
        None => INBOX[at],
        Some(digit) => b"0123456789abcdef"[(number >> (60 - 4 * digit)) as usize & 15],
    })
}

/// What a message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    /// A request for one server.
    Request = 1,
    /// A request for every server.
    Gather,
    /// A server has prefetched the request, and may yet hand it back.
    Held,
    /// A server has begun the request.
    Taken,
    Reply,
    /// The handler failed, and the payload is its text.
    Failed,
    /// No reply will come, though the server may have begun.
    Lost,
    /// The requester's own process has left an event for it.
    Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Trailer {
    /// The requester's broker.
    pub origin: u64,
    pub inbox: u64,
    /// The request's id in that inbox.
    pub id: u64,
    /// In a server's message, that server's number. In a request, the number of a server that need not send `Taken`, or
    /// 0.
    pub server: u64,
    pub word: Word,
}

impl Trailer {
    pub const LEN: usize = 33;

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [self.word as u8; Self::LEN];
        for (place, number) in bytes.chunks_exact_mut(8).zip([self.origin, self.inbox, self.id, self.server]) {
            place.copy_from_slice(&number.to_le_bytes());
        }
        bytes
    }

    /// A payload without its trailer, and the trailer. Anybody can publish to our channels, so there may be none.
    pub fn split(payload: &[u8]) -> Option<(&[u8], Self)> {
        use Word::*;
        let (data, bytes) = payload.split_last_chunk::<{ Self::LEN }>()?;
        let words = [Request, Gather, Held, Taken, Reply, Failed, Lost, Event];
        let word = *words.get(usize::from(bytes[Self::LEN - 1]).checked_sub(1)?)?;
        let number = |index: usize| u64::from_le_bytes(std::array::from_fn(|byte| bytes[8 * index + byte]));
        Some((data, Self { origin: number(0), inbox: number(1), id: number(2), server: number(3), word }))
    }
}

/// How far a server has got with closing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Standing {
    /// It takes no more requests, and has said `Taken` of each that it has yet to answer.
    pub is_stopped: bool,
    /// Whether it takes the requests of its own broker.
    pub echoes: bool,
    /// It changes when requests that waited for the group may have been lost.
    pub losses: u8,
}

impl Standing {
    /// The value of the server's entry, whose key is the server's number.
    pub fn to_bytes(self) -> [u8; 3] {
        [self.is_stopped.into(), self.echoes.into(), self.losses]
    }

    pub fn from_bytes(value: &[u8]) -> Option<Self> {
        let &[is_stopped, echoes, losses] = value.first_chunk()?;
        Some(Self { is_stopped: is_stopped != 0, echoes: echoes != 0, losses })
    }
}

/// The channel and the payload that a user sees of a request. Of a reply, the channel is empty.
pub(crate) fn contents(message: &Message) -> (&[u8], &[u8]) {
    let channel = [TO_ONE, TO_ALL].into_iter().find_map(|prefix| message.channel().strip_prefix(prefix));
    (channel.unwrap_or_default(), &message.data()[..message.data().len().saturating_sub(Trailer::LEN)])
}

/// Has a request or a reply show its [`contents`], and nothing else.
pub(crate) fn opened(message: OwnedMessage) -> OwnedMessage {
    let (channel, data) = contents(&message);
    let narrowed = View::new(channel, data);
    let view = std::ptr::NonNull::new(message.into_view()).expect("it points into the message");
    // SAFETY: the message is ours alone, its new view shows a part of the same bytes, and freeing it reads no view.
    unsafe {
        view.write(narrowed);
        OwnedMessage::from_view(view)
    }
}
