//! Several messages for one listener as one string, which `deliveries.js` slices. A call into JavaScript costs several
//! times as much as a slice.
//!
//! A message is three ASCII characters, its channel and its payload. The first character is 0 if the channel is that of
//! the last message and is left out, and otherwise 1 more than its length. The other two hold the payload's length.

use crate::Message;

/// A slice that a listener keeps holds on to the whole string, so that is short.
const MOST_BYTES: usize = 2 << 10;
const HEADER: usize = 3;

/// Packs the first messages, as UTF-8 or with `as_bytes` as Latin-1. Returns how many, and whether they are Latin-1.
pub fn pack(messages: &[Message], as_bytes: bool, packed: &mut Vec<u8>) -> (usize, bool) {
    packed.clear();
    packed.reserve(MOST_BYTES);
    let (mut count, mut is_latin1, mut last) = (0, true, messages.first().map_or(&[][..], Message::channel));
    for message in messages {
        let is_same = std::mem::replace(&mut last, message.channel()) == last;
        let (channel, data) = (if is_same { &[] } else { last }, message.data());
        if packed.len() + HEADER + channel.len() + data.len() > MOST_BYTES || channel.len() > 126 || !channel.is_ascii()
        {
            break;
        }
        let mut push = |data: &[u8], len: usize| {
            packed.extend_from_slice(&[channel.len() as u8 + u8::from(!is_same), (len >> 7) as u8, len as u8 & 0x7f]);
            if !is_same {
                packed.extend_from_slice(channel);
            }
            packed.extend_from_slice(data);
        };
        if as_bytes || data.is_ascii() {
            push(data, data.len());
        } else {
            // Another member could change the original while it is decoded.
            let copy = data.to_vec();
            let text = String::from_utf8_lossy(&copy);
            push(text.as_bytes(), text.encode_utf16().count());
            is_latin1 = false;
        }
        count += 1;
    }
    (count, is_latin1)
}
