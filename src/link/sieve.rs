//! Takes messages out of the incoming bytes before the `redis` crate reads them.
//!
//! The crate's general parser spends about a microsecond and six allocations on a message, which is
//! most of what receiving one costs. Here a message is read in place. Everything else goes on to the
//! crate unchanged, and from the first frame of a shape not known here, so do messages.
//!
//! Invariant: while sifting, the unread bytes that are not owed to the crate start at a frame. No
//! message is taken until the crate has read the acknowledgements before it, and asked for more.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::Vitals;

const BUFFER_BYTES: usize = 64 << 10;
/// A longer line is left to the crate, so that none is searched again and again.
const MAX_LINE: usize = 4 << 10;

const TORN: &str = "the server sent a torn message, as Valkey 9.0 to 9.1.0 do to a publisher that subscribes to \
    its own message of 16 KiB or more; upgrade it, or set its min-string-size-avoid-copy-reply to 0";

pub(super) struct Message<'a> {
    pub pattern: Option<&'a [u8]>,
    pub channel: &'a [u8],
    pub data: &'a [u8],
}

/// Takes the messages of one read. It must exhaust them.
pub(super) type Hear = Box<dyn for<'a> FnMut(&mut dyn Iterator<Item = Message<'a>>) + Send>;

enum Frame<'a> {
    Message(Message<'a>),
    /// A number, a status or an error.
    Reply,
    /// Of a change of subscription.
    Acknowledgement,
}

enum Unread {
    Partial,
    Unknown,
    /// A string outside any push, which answers no command of ours. Reading on would pair later
    /// payloads with the wrong channels.
    Torn,
}

/// The bytes that are still to be read.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Unread> {
        let (taken, rest) = self.0.split_at_checked(len).ok_or(Unread::Partial)?;
        self.0 = match rest {
            [b'\r', b'\n', rest @ ..] => rest,
            [] | [b'\r'] => return Err(Unread::Partial),
            _ => return Err(Unread::Unknown),
        };
        Ok(taken)
    }

    fn line(&mut self) -> Result<&'a [u8], Unread> {
        match self.0.iter().take(MAX_LINE).position(|&byte| byte == b'\r') {
            Some(len) => self.take(len),
            None if self.0.len() < MAX_LINE => Err(Unread::Partial),
            None => Err(Unread::Unknown),
        }
    }

    fn string(&mut self) -> Result<&'a [u8], Unread> {
        match self.line()? {
            [b'$', digits @ ..] if (1..=9).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit) => {
                self.take(digits.iter().fold(0, |len, digit| len * 10 + usize::from(digit - b'0')))
            }
            _ => Err(Unread::Unknown),
        }
    }

    fn frame(&mut self) -> Result<Frame<'a>, Unread> {
        let header = match self.line()? {
            [b':' | b'+' | b'-', ..] => return Ok(Frame::Reply),
            [b'$', ..] => return Err(Unread::Torn),
            header @ (b">3" | b">4") => header,
            _ => return Err(Unread::Unknown),
        };
        let pattern = match (header, self.string()?) {
            (b">3", b"message") => None,
            (b">4", b"pmessage") => Some(self.string()?),
            (b">3", b"subscribe" | b"psubscribe" | b"unsubscribe" | b"punsubscribe") => {
                self.string()?;
                return if self.line()?.starts_with(b":") { Ok(Frame::Acknowledgement) } else { Err(Unread::Unknown) };
            }
            _ => return Err(Unread::Unknown),
        };
        Ok(Frame::Message(Message { pattern, channel: self.string()?, data: self.string()? }))
    }
}

pub(super) struct Sieve<S> {
    stream: S,
    hear: Hear,
    is_sifting: Arc<AtomicBool>,
    vitals: Arc<Vitals>,
    buffer: Vec<u8>,
    /// The buffer is read up to here.
    start: usize,
    /// How many of the unread bytes are the crate's, whatever they hold.
    owed: usize,
}

impl<S> Sieve<S> {
    /// Set `is_sifting` once the crate has read all of the handshake.
    pub fn new(stream: S, hear: Hear, is_sifting: Arc<AtomicBool>, vitals: Arc<Vitals>) -> Self {
        Self { stream, hear, is_sifting, vitals, buffer: Vec::new(), start: 0, owed: 0 }
    }

    /// Hands on messages, and copies replies to `out`, until something is partial or owed.
    fn sift(&mut self, out: &mut ReadBuf<'_>) {
        let Self { hear, is_sifting, vitals, buffer, start, owed, .. } = self;
        let buffer = &buffer[..];
        hear(&mut std::iter::from_fn(|| {
            while *owed == 0 {
                let mut cursor = Cursor(&buffer[*start..]);
                let frame = cursor.frame();
                let end = buffer.len() - cursor.0.len();
                match frame {
                    Ok(Frame::Message(message)) => {
                        *start = end;
                        return Some(message);
                    }
                    Ok(Frame::Reply) if end - *start <= out.remaining() => {
                        out.put_slice(&buffer[std::mem::replace(start, end)..end]);
                    }
                    Ok(Frame::Reply | Frame::Acknowledgement) => *owed = end - *start,
                    Err(Unread::Partial) => break,
                    Err(Unread::Torn) => {
                        vitals.set_end(TORN);
                        break;
                    }
                    Err(Unread::Unknown) => {
                        is_sifting.store(false, Relaxed);
                        *owed = buffer.len() - *start;
                    }
                }
            }
            None
        }));
    }

    /// The buffer grows with the bytes that have come, not with the length that a frame claims.
    fn make_room(&mut self) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.len() < BUFFER_BYTES / 2 {
            self.buffer.shrink_to(BUFFER_BYTES);
        }
        self.buffer.reserve((BUFFER_BYTES / 2).max(BUFFER_BYTES.saturating_sub(self.buffer.len())));
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Sieve<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (this, room) = (self.get_mut(), out.remaining());
        loop {
            if this.owed == 0 && !this.is_sifting.load(Relaxed) {
                return Pin::new(&mut this.stream).poll_read(cx, out);
            }
            if this.owed == 0 && this.start < this.buffer.len() {
                this.sift(out);
            }
            let paid = this.owed.min(out.remaining());
            out.put_slice(&this.buffer[this.start..][..paid]);
            this.start += paid;
            this.owed -= paid;
            if out.remaining() < room || room == 0 || this.vitals.end() == Some(TORN) {
                return Poll::Ready(Ok(()));
            }
            this.make_room();
            let read = std::pin::pin!(tokio::io::AsyncReadExt::read_buf(&mut this.stream, &mut this.buffer));
            if ready!(read.poll(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Sieve<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::task::Waker;

    use super::*;

    /// Gives its bytes a few at a time.
    struct Trickle<'a>(&'a [u8], usize);

    impl AsyncRead for Trickle<'_> {
        fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
            let (given, rest) = self.0.split_at(self.0.len().min(self.1).min(out.remaining()));
            out.put_slice(given);
            self.0 = rest;
            Poll::Ready(Ok(()))
        }
    }

    /// What the crate reads, and each message with how much the crate had read before it.
    fn sifted(input: &[u8], step: usize, room: usize) -> (Vec<u8>, Vec<(usize, String)>) {
        let seen = Arc::new(Mutex::new((Vec::new(), Vec::new())));
        let heard = seen.clone();
        let hear: Hear = Box::new(move |messages| {
            let (passed, taken) = &mut *heard.lock().unwrap();
            for Message { pattern, channel, data } in messages {
                let text = [pattern.unwrap_or(b"-"), channel, data].join(&b' ');
                taken.push((passed.len(), String::from_utf8_lossy(&text).into_owned()));
            }
        });
        let (mut sieve, mut space) =
            (Sieve::new(Trickle(input, step), hear, Arc::new(true.into()), Arc::default()), vec![0; room]);
        loop {
            let mut out = ReadBuf::new(&mut space);
            let outcome = Pin::new(&mut sieve).poll_read(&mut Context::from_waker(Waker::noop()), &mut out);
            assert!(matches!(outcome, Poll::Ready(Ok(()))));
            if out.filled().is_empty() {
                return std::mem::take(&mut seen.lock().unwrap());
            }
            seen.lock().unwrap().0.extend_from_slice(out.filled());
        }
    }

    const ACK: &str = ">3\r\n$9\r\nsubscribe\r\n$1\r\na\r\n:1\r\n";
    const MESSAGE: &str = ">3\r\n$7\r\nmessage\r\n$1\r\na\r\n$4\r\n:1\r\n\r\n";
    const PMESSAGE: &str = ">4\r\n$8\r\npmessage\r\n$1\r\n*\r\n$0\r\n\r\n$0\r\n\r\n";

    #[test]
    fn messages_are_taken_in_their_turn_however_the_bytes_are_cut() {
        let input = [MESSAGE, ACK, PMESSAGE, ":12\r\n", "-NOPERM no\r\n", MESSAGE, "+PONG\r\n"].concat();
        for (step, room) in (1..=input.len()).flat_map(|step| [1, 4, 7, 999].map(|room| (step, room))) {
            let (passed, taken) = sifted(input.as_bytes(), step, room);
            assert_eq!(passed, [ACK, ":12\r\n-NOPERM no\r\n+PONG\r\n"].concat().as_bytes());
            assert_eq!(taken[..2], [(0, "- a :1\r\n".into()), (ACK.len(), "*  ".into())]);
            assert_eq!(taken.len(), 3);
        }
    }

    #[test]
    fn a_torn_message_ends_the_stream() {
        let input = [MESSAGE, ":1\r\n$1\r\nx\r\n:1\r\n>3\r\n$7\r\nmessage\r\n$1\r\na\r\n$1\r\ny\r\n"].concat();
        for step in [1, 5, 9999] {
            let (passed, taken) = sifted(input.as_bytes(), step, 16);
            assert_eq!((&passed[..], taken.len()), (&b":1\r\n"[..], 1));
        }
    }

    #[test]
    fn from_an_unknown_frame_on_everything_is_the_crates() {
        let long_line = format!("-{}\r\n", "x".repeat(MAX_LINE));
        let wrong_length = MESSAGE.replace("$4", "$3");
        for odd in ["*1\r\n", ">3\r\n$8\r\nsmessage\r\n", ">3\r\n$-1\r\n", ">4\r\n$99999999999999999999\r\n"]
            .into_iter()
            .chain([&*long_line, &*wrong_length])
        {
            for step in [1, 5, 9999] {
                let (passed, taken) = sifted([MESSAGE, odd, MESSAGE].concat().as_bytes(), step, 16);
                assert_eq!((passed, taken.len()), ([odd, MESSAGE].concat().into_bytes(), 1));
            }
        }
    }
}
