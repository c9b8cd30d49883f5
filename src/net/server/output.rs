//! What a connection is owed, encoded in its version of the protocol.

use std::collections::VecDeque;
use std::io::IoSlice;

use super::buffer::Buffer;
use crate::OwnedMessage;
use crate::delivery::Front;

/// A larger payload is sent from where it lies, so it stays stored once for all its subscribers.
const MAX_COPIED: usize = 8 << 10;
/// A type, a number of 64 bits, and the line's end.
const HEADER_BYTES: usize = 23;

#[derive(Default)]
pub(super) struct Output {
    pub resp3: bool,
    buffer: Buffer,
    large: VecDeque<Large>,
    /// How many of the buffer's bytes go before the last large payload.
    before_large: usize,
    /// The unsent bytes of the large payloads.
    large_bytes: usize,
    /// Whether something was left out, for want of memory.
    is_torn: bool,
}

struct Large {
    /// How many of the buffer's bytes go between the previous payload and this one.
    gap: usize,
    message: OwnedMessage,
    sent: usize,
}

#[inline(always)]
fn put_header(bytes: &mut Vec<u8>, kind: u8, number: usize) {
    let digit = |number: usize| b'0' + (number % 10) as u8;
    match number {
        // Copies of a known size need no call.
        0..10 => bytes.extend_from_slice(&[kind, digit(number), b'\r', b'\n']),
        10..100 => bytes.extend_from_slice(&[kind, digit(number / 10), digit(number), b'\r', b'\n']),
        _ => {
            bytes.push(kind);
            bytes.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            bytes.extend_from_slice(b"\r\n");
        }
    }
}

impl Output {
    #[inline]
    pub fn len(&self) -> usize {
        self.buffer.bytes().len() + self.large_bytes
    }

    /// Fills `slices` with what is to be sent next.
    pub fn slices<'s, 'a>(&'a self, slices: &'s mut [IoSlice<'a>]) -> &'s [IoSlice<'a>] {
        let (mut rest, mut large, mut count) = (self.buffer.bytes(), self.large.iter(), 0);
        for pair in slices.chunks_exact_mut(2) {
            let Some(next) = large.next() else {
                pair[0] = IoSlice::new(rest);
                count += 1;
                break;
            };
            pair[0] = IoSlice::new(&rest[..next.gap]);
            pair[1] = IoSlice::new(&next.message.data()[next.sent..]);
            rest = &rest[next.gap..];
            count += 2;
        }
        &slices[..count]
    }

    /// Forgets bytes that have been sent.
    pub fn consume(&mut self, mut count: usize) {
        while let Some(next) = self.large.front_mut() {
            let of_gap = count.min(next.gap);
            let of_payload = (count - of_gap).min(next.message.data().len() - next.sent);
            self.buffer.consume(of_gap);
            next.gap -= of_gap;
            self.before_large -= of_gap;
            next.sent += of_payload;
            self.large_bytes -= of_payload;
            count -= of_gap + of_payload;
            if next.sent < next.message.data().len() {
                return;
            }
            self.large.pop_front();
        }
        self.buffer.consume(count);
    }

    pub fn shrink(&mut self) {
        self.buffer.shrink();
        if self.large.is_empty() {
            self.large.shrink_to_fit();
        }
    }

    /// Empties an output that lacks a part, and says whether it did. Call this before sending.
    pub fn discard_if_torn(&mut self) -> bool {
        self.is_torn && std::mem::take(self).is_torn
    }

    #[inline(always)]
    fn append(&mut self, room: usize, write: impl FnOnce(&mut Vec<u8>)) {
        self.buffer.with_room(room).map_or_else(|| self.is_torn = true, write);
    }

    #[inline]
    fn raw(&mut self, part: &[u8]) {
        self.append(part.len(), |bytes| bytes.extend_from_slice(part));
    }

    #[inline]
    fn header(&mut self, kind: u8, number: usize) {
        self.append(HEADER_BYTES, |bytes| put_header(bytes, kind, number));
    }

    pub fn status(&mut self, text: &str) {
        self.line("+", text);
    }

    /// `text` may quote the peer, so nothing in it can end the line or steer a terminal.
    pub fn error(&mut self, text: &str) {
        self.line("-", &text.replace(char::is_control, " "));
    }

    fn line(&mut self, kind: &str, text: &str) {
        [kind, text, "\r\n"].iter().for_each(|part| self.raw(part.as_bytes()));
    }

    #[inline]
    pub fn count(&mut self, count: usize) {
        self.header(b':', count);
    }

    pub fn integer(&mut self, number: i64) {
        self.line(":", itoa::Buffer::new().format(number));
    }

    #[inline]
    pub fn bulk(&mut self, data: impl AsRef<[u8]>) {
        let data = data.as_ref();
        self.append(HEADER_BYTES + data.len() + 2, |bytes| {
            put_header(bytes, b'$', data.len());
            bytes.extend_from_slice(data);
            bytes.extend_from_slice(b"\r\n");
        });
    }

    pub fn bulk_or_null(&mut self, data: Option<&[u8]>) {
        match data {
            Some(data) => self.bulk(data),
            None => self.raw(if self.resp3 { b"_\r\n" } else { b"$-1\r\n" }),
        }
    }

    /// Text for a person to read.
    pub fn verbatim(&mut self, text: &str) {
        if self.resp3 {
            self.header(b'=', "txt:".len() + text.len());
            self.line("txt:", text);
        } else {
            self.bulk(text);
        }
    }

    pub fn array(&mut self, items: usize) {
        self.header(b'*', items);
    }

    pub fn set(&mut self, items: usize) {
        self.header(if self.resp3 { b'~' } else { b'*' }, items);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.resp3 { self.header(b'%', pairs) } else { self.array(2 * pairs) }
    }

    /// The answer for one name of a command that subscribes or unsubscribes.
    pub fn acknowledge(&mut self, command: &str, name: Option<&[u8]>, held: usize) {
        self.raw(if self.resp3 { b">3\r\n" } else { b"*3\r\n" });
        self.bulk(command);
        self.bulk_or_null(name);
        self.count(held);
    }

    #[inline]
    pub fn message(&mut self, message: &Front<'_, ()>) {
        let (channel, data) = message.channel_and_data();
        if let Some(pattern) = message.pattern {
            self.raw(if self.resp3 { b">4\r\n$8\r\npmessage\r\n" } else { b"*4\r\n$8\r\npmessage\r\n" });
            self.bulk(pattern);
        } else {
            self.raw(if self.resp3 { b">3\r\n$7\r\nmessage\r\n" } else { b"*3\r\n$7\r\nmessage\r\n" });
        }
        self.bulk(channel);
        let len = data.len();
        if len <= MAX_COPIED {
            return self.bulk(data);
        }
        self.header(b'$', len);
        let gap = self.buffer.bytes().len() - self.before_large;
        self.large.push_back(Large { gap, message: message.to_owned(), sent: 0 });
        self.before_large += gap;
        self.large_bytes += len;
        self.raw(b"\r\n");
    }
}
