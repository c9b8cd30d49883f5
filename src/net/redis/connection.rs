//! An open socket with its two buffers, which says whether its peer lives and why it ended.
//!
//! Life is judged by bytes, not by replies: one large message can take longer than any heartbeat.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_rustls::client::TlsStream;

use super::reader::Reader;
use super::resp::{Frame, write_command};
use super::setback::Setback;
use super::verifier::explain;
use crate::sync::inherited::CloseOnFork;
use crate::{MAX_PAYLOAD_LEN, sys};

pub(super) const CLOSED: &str = "the server closed the connection";
/// Other publishers are not held to our limits, so there is room for a channel as long as the payload.
const MAX_PUSH: usize = 2 * MAX_PAYLOAD_LEN + (64 << 10);
/// Short commands gather in a chunk up to this size.
const CHUNK_BYTES: usize = 64 << 10;
/// A server is given up after this many whole heartbeats without a sign of life.
const SILENT_BEATS: u32 = 2;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {
    fn socket(&self) -> RawFd;
}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + AsRawFd> Stream for Pin<CloseOnFork<T>> {
    fn socket(&self) -> RawFd {
        T::as_raw_fd(self)
    }
}

impl<T: Stream> Stream for TlsStream<T> {
    fn socket(&self) -> RawFd {
        self.get_ref().0.socket()
    }
}

/// Commands that the socket has yet to take.
#[derive(Default)]
pub(super) struct Output {
    chunks: VecDeque<Vec<u8>>,
    /// How much of the first it has taken.
    written: usize,
}

impl Output {
    fn tail(&mut self) -> &mut Vec<u8> {
        if self.chunks.back().is_none_or(|last| last.len() >= CHUNK_BYTES) {
            self.chunks.push_back(Vec::new());
        }
        self.chunks.back_mut().expect("there is one")
    }

    pub fn command(&mut self, words: &[&[u8]]) {
        write_command(self.tail(), words);
    }

    pub fn copy(&mut self, commands: &[u8]) {
        self.tail().extend_from_slice(commands);
    }

    /// Like [`copy`](Self::copy), but it copies only what is short enough to be worth a shared write.
    pub fn give(&mut self, commands: Vec<u8>) {
        if commands.len() < CHUNK_BYTES / 4 && !self.chunks.is_empty() {
            self.copy(&commands);
        } else {
            self.chunks.push_back(commands);
        }
    }
}

pub(super) struct Connection {
    stream: Box<dyn Stream>,
    pub input: Reader,
    pub output: Output,
    has_progressed: bool,
    silent_beats: u32,
    was_blocked: bool,
    low_water: u16,
}

/// Why a socket, or the TLS on it, failed.
pub(super) fn setback_of(error: &io::Error) -> Setback {
    match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
        (Some(tls), _) => Setback { is_lasting: true, ..Setback::connection(explain(tls)) },
        (None, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => Setback::connection(CLOSED),
        (None, _) => Setback::connection(error),
    }
}

impl Connection {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            input: Reader::new(MAX_PUSH),
            output: Output::default(),
            has_progressed: false,
            silent_beats: 0,
            was_blocked: false,
            low_water: 1,
        }
    }

    /// Whether the peer has sent or taken anything since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Sleeps through arrivals of fewer bytes than this from now on.
    pub fn wake_for(&mut self, bytes: u16) {
        if std::mem::replace(&mut self.low_water, bytes) != bytes {
            sys::set_low_water(self.stream.socket(), bytes);
        }
    }

    /// Call it at each heartbeat. It fails if the peer has been silent for too many.
    pub fn beat(&mut self, heartbeat: Duration) -> Result<(), Setback> {
        self.input.trim();
        self.silent_beats = if self.take_progress() { 0 } else { self.silent_beats + 1 };
        if self.silent_beats < SILENT_BEATS {
            return Ok(());
        }
        let silence = heartbeat.saturating_mul(SILENT_BEATS);
        Err(Setback::connection(format_args!("no answer to a heartbeat within {silence:?}")))
    }

    /// Writes all that it can, until some bytes have been read. Returns how many. It can be cancelled.
    pub async fn exchange(&mut self) -> Result<usize, Setback> {
        poll_fn(|cx| self.poll_exchange(cx, false)).await
    }

    /// If it `has_frames` left from an earlier read, it only writes, and those count as a sign of life.
    pub fn poll_exchange(&mut self, cx: &mut Context<'_>, has_frames: bool) -> Poll<Result<usize, Setback>> {
        self.write_now(cx);
        if has_frames {
            self.has_progressed = true;
            return Poll::Ready(Ok(0));
        }
        let count = ready!(pin!(self.stream.read_buf(self.input.room()?)).poll(cx));
        self.has_progressed = true;
        Poll::Ready(match count {
            Ok(0) => Err(Setback::connection(CLOSED)),
            Ok(count) => Ok(count),
            Err(error) => Err(setback_of(&error)),
        })
    }

    /// Writes all that it can, and returns whether nothing is left.
    pub fn write_now(&mut self, cx: &mut Context<'_>) -> bool {
        // The reading side finds the end too, after the server's last words, which often give the cause.
        self.poll_write(cx).map_err(|_| self.output = Output::default()).is_ready()
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Output { chunks, written } = &mut self.output;
        while let Some(chunk) = chunks.front() {
            let outcome = Pin::new(&mut self.stream).poll_write(cx, &chunk[*written..]);
            // The kernel takes a write for a dead peer too, but only a live one makes room in a full buffer.
            self.has_progressed |= std::mem::replace(&mut self.was_blocked, outcome.is_pending()) && outcome.is_ready();
            match ready!(outcome)? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => *written += count,
            }
            if *written == chunk.len() {
                chunks.pop_front();
                *written = 0;
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Waits for the next frame, and shows it to `look`. It can be cancelled.
    pub async fn receive<T>(&mut self, look: impl FnOnce(Frame<'_>) -> T) -> Result<T, Setback> {
        loop {
            if let Some(received) = self.input.next()? {
                return Ok(look(received.frame));
            }
            self.exchange().await?;
        }
    }
}
