//! A socket that says whether its peer lives, and why it ended.
//!
//! The heartbeat goes by bytes, not by replies: one large message can take longer than any heartbeat.

use std::io;
use std::os::fd::RawFd;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

#[derive(Default)]
pub(super) struct Vitals {
    progressed: AtomicBool,
    end: OnceLock<String>,
}

impl Vitals {
    /// Whether the peer has sent or taken anything since the last call.
    pub fn take_progress(&self) -> bool {
        self.progressed.swap(false, Relaxed)
    }

    /// The first cause stands.
    pub fn set_end(&self, cause: &str) {
        self.end.get_or_init(|| cause.into());
    }

    /// Why the socket ended, if it has.
    pub fn end(&self) -> Option<&str> {
        self.end.get().map(String::as_str)
    }
}

pub(super) struct Socket {
    stream: Box<dyn Stream>,
    fd: RawFd,
    vitals: Arc<Vitals>,
    was_blocked: bool,
}

impl Socket {
    /// `stream` owns `fd`.
    pub fn new(stream: Box<dyn Stream>, fd: RawFd, vitals: Arc<Vitals>) -> Self {
        Self { stream, fd, vitals, was_blocked: false }
    }

    fn note_end<T>(&self, outcome: &Poll<io::Result<T>>) {
        if let Poll::Ready(Err(error)) = outcome {
            self.vitals.end.get_or_init(|| match error.kind() {
                io::ErrorKind::UnexpectedEof => CLOSED.into(),
                _ => error.to_string(),
            });
        }
    }
}

const CLOSED: &str = "the server closed the connection";

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let outcome = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.note_end(&outcome);
        if buffer.remaining() < room {
            self.vitals.progressed.store(true, Relaxed);
        } else if outcome.is_ready() && room > 0 {
            self.vitals.set_end(CLOSED);
        }
        outcome
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.note_end(&outcome);
        // The kernel takes a write for a dead peer too, but only a live one makes room in a full buffer.
        if std::mem::replace(&mut self.was_blocked, outcome.is_pending()) && outcome.is_ready() {
            self.vitals.progressed.store(true, Relaxed);
        }
        outcome
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.stream).poll_flush(cx);
        self.note_end(&outcome);
        outcome
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Drop for Socket {
    /// Closing is not enough: a forked child's copy of the descriptor would keep us subscribed.
    fn drop(&mut self) {
        // SAFETY: the stream, which keeps the descriptor open, is dropped after this.
        let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(self.fd) };
        let _ = socket2::SockRef::from(&fd).shutdown(std::net::Shutdown::Both);
    }
}
