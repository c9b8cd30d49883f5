//! What two members share: a socket, by which each wakes the other and sees it go, and the words of their feeds.
//!
//! Invariant: the socket stays open for as long as this member reads the other's memory, or has a lease on any of it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use socket2::Socket;

use super::journal::OwnFile;
use super::member_file::MemberFile;
use super::protocol::{ConnectionWords, Control, Fault, Greeting, MemberId, Side};
use super::state::State;
use super::view::Shared;
use crate::net::words::{FeedWords, Wake};
use crate::sync::fork::ForkGuard;
use crate::sync::inherited::CloseOnFork;
use crate::sys::local;

pub(super) struct Connection {
    pub id: MemberId,
    /// The other member's file.
    pub file: MemberFile,
    /// The file of ours that the other reads, which must be kept up to date while this lasts.
    pub own_file: Arc<OwnFile>,
    pub socket: CloseOnFork<Socket>,
    words: Shared<ConnectionWords>,
    pub made_at: Instant,
    has_dialled: bool,
    /// The other member's control memory. If this member dialled, it comes only with the answer.
    control: OnceLock<Shared<Control>>,
    has_ended: AtomicBool,
    is_gone: AtomicBool,
}

/// What a socket had to say.
pub(super) enum Heard {
    Nothing,
    Greeting(Greeting, Vec<CloseOnFork<OwnedFd>>),
    End,
}

/// Sends a greeting. It is no error if the other member has gone, because the next read of the socket shows that.
pub(super) fn greet(socket: &CloseOnFork<Socket>, greeting: Greeting, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    match local::send(socket.checked()?.as_fd(), &greeting.encode(), fds) {
        Err(cause) if matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(()),
        sent => sent,
    }
}

/// Reads a greeting, or with `is_greeting` false the bytes that only wake this member.
pub(super) fn hear(socket: &CloseOnFork<Socket>, is_greeting: bool) -> Result<Heard, Fault> {
    let mut bytes = [0; 256];
    let bytes = if is_greeting { &mut bytes[..Greeting::LEN] } else { &mut bytes };
    // A fork must not come between receiving a descriptor and listing it to be closed in the child.
    let _guard = ForkGuard::enter();
    match local::receive(socket.checked()?.as_fd(), bytes) {
        Ok((0, _)) => Ok(Heard::End),
        Ok((len, fds)) if is_greeting => {
            let fds = fds.into_iter().map(|fd| CloseOnFork::new(|| Ok(fd))).collect::<io::Result<_>>()?;
            Ok(Heard::Greeting(Greeting::decode(&bytes[..len])?, fds))
        }
        Ok(_) => Ok(Heard::Nothing),
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(Heard::Nothing),
        Err(cause) if cause.kind() == ErrorKind::ConnectionReset => Ok(Heard::End),
        Err(cause) => Err(cause.into()),
    }
}

impl Connection {
    pub fn new(
        (id, file): (MemberId, MemberFile),
        own_file: Arc<OwnFile>,
        socket: CloseOnFork<Socket>,
        words: Shared<ConnectionWords>,
        has_dialled: bool,
    ) -> Arc<Self> {
        let (control, has_ended, is_gone) = Default::default();
        Arc::new(Self {
            id,
            file,
            own_file,
            socket,
            words,
            made_at: Instant::now(),
            has_dialled,
            control,
            has_ended,
            is_gone,
        })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    #[inline]
    pub fn own(&self) -> &Side {
        &self.words.0[usize::from(!self.has_dialled)]
    }

    #[inline]
    pub fn theirs(&self) -> &Side {
        &self.words.0[usize::from(self.has_dialled)]
    }

    /// The other's leases on this member's lines, and this member's on the other's.
    pub fn line_leases(&self) -> [&FeedWords; 2] {
        [!self.has_dialled, self.has_dialled].map(|side| &self.words.1[usize::from(side)])
    }

    pub fn own_feed(&self, class: usize) -> Shared<FeedWords> {
        self.words.part(|words| &words.0[usize::from(!self.has_dialled)].feeds[class])
    }

    /// `None` until the other has answered.
    #[inline]
    pub fn control(&self) -> Option<&Control> {
        self.control.get().map(|control| &**control)
    }

    pub fn set_control(&self, control: Shared<Control>) {
        let _ = self.control.set(control);
    }

    pub fn has_said(&self, bit: u64) -> bool {
        self.theirs().standing.has_said(bit)
    }

    /// Whether the other no longer counts as a member. What it wrote before is still read.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire)
    }

    /// Returns whether it had not ended before.
    pub fn end(&self) -> bool {
        !self.has_ended.swap(true, SeqCst)
    }

    /// Whether the other has closed its socket, and so has no leases.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Acquire)
    }

    pub fn set_gone(&self) {
        self.is_gone.store(true, Release);
    }

    /// Wakes the other member's bus thread. A full socket is no failure, since its bytes wake the thread anyway.
    /// Returns false if the program has closed this member's socket.
    pub fn wake_thread(&self) -> bool {
        self.socket.checked().map(|socket| local::send(socket.as_fd(), &[0], &[])).is_ok()
    }

    /// Wakes the other's bus thread if it waits for a hold to be lifted, or for a lease to end.
    pub fn wake_if_waiting(&self) {
        if self.theirs().waits.load(SeqCst) != 0 && self.theirs().waits.swap(0, SeqCst) != 0 {
            self.wake_thread();
        }
    }

    /// Tells the other that a feed which it had parked has news.
    pub fn wake_reader(&self, state: &State) {
        match self.control().map(|control| (control.attention.call(state.id.bit()), &control.attention.futex)) {
            Some((Wake::Nobody, _)) => {}
            Some((Wake::Receiver, futex)) => state.waits.wake_all(futex),
            Some((Wake::Thread, _)) | None if self.wake_thread() => {}
            Some((Wake::Thread, _)) | None => state.replace(),
        }
    }
}
