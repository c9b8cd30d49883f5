//! Moves bytes between one socket and its session.
//!
//! Invariant: a turn reads and writes a bounded amount, and then lets other tasks run. A connection
//! sleeps only when its socket, its mailbox or a timer is sure to wake it for whatever is left.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::Socket;
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use tokio::time::{Sleep, sleep, timeout};

use super::peer::Ending;
use super::request::Violation;
use super::session::Session;

/// The most that one turn reads.
const READ_BYTES: usize = 64 << 10;
/// A mailbox that is not being read wakes nobody when it overflows, so it is looked at this often.
const OVERFLOW_CHECK: Duration = Duration::from_millis(200);
/// How long a peer that broke the protocol may go on sending. Closing on unread bytes resets the
/// connection, which could cost the peer the error that says what it did.
const LINGER: Duration = Duration::from_secs(5);
/// Nothing signals that a peer has taken the last byte, so a closing server looks this often.
const TAKEN_CHECK: Duration = Duration::from_millis(5);

/// Serves a connection to its end. `open` has no permits, and closes with the server.
pub(super) async fn serve(socket: Socket, mut session: Session, open: Arc<Semaphore>) {
    // SAFETY: the socket owns its one descriptor.
    let Ok(socket) = (unsafe { AsyncFd::register(socket) }) else { return };
    session.peer.subscriptions.waker = Some(poll_fn(|context| Poll::Ready(context.waker().clone())).await);
    let mut connection = Connection { session, socket: Stream(socket), auth: Timer(None), check: Timer(None) };
    tokio::select! {
        biased;
        () = connection.run() => return,
        _ = open.acquire() => connection.session.peer.end(Ending::Done),
    }
    connection.run().await;
    Box::pin(connection.socket.wait_until_taken()).await;
}

struct Connection {
    /// Dropped first, so that a peer that sees the end finds its subscriptions and its place gone.
    session: Session,
    socket: Stream,
    auth: Timer,
    check: Timer,
}

impl Connection {
    async fn run(&mut self) {
        while let Ok(true) = poll_fn(|context| self.turn(context)).await {
            yield_now().await;
        }
        if self.session.peer.ending == Some(Ending::Malformed) {
            // Boxed, so that its timer takes no room in every idle connection.
            let _ = Box::pin(timeout(LINGER, self.socket.linger())).await;
        }
    }

    /// Ready with whether the connection goes on.
    fn turn(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        let wanted_input = self.session.wants_input();
        let mut again = wanted_input && self.read(context)?;
        let held_back = self.session.advance();
        again |= !wanted_input && self.session.wants_input();
        let is_stuck = !self.write(context)?;
        again |= held_back && !is_stuck;

        if self.auth.has_passed(self.session.time_to_authenticate(), context) {
            self.session.peer.end(Ending::Refused);
        }
        again |= self
            .check
            .has_passed((is_stuck && self.session.peer.subscriptions.len() > 0).then_some(OVERFLOW_CHECK), context);
        if again || self.session.is_over() {
            return Poll::Ready(Ok(!self.session.is_over()));
        }
        self.session.shrink();
        Poll::Pending
    }

    /// Reads once. Returns whether there may be more; if not, the socket wakes the task.
    fn read(&mut self, context: &mut Context<'_>) -> io::Result<bool> {
        let Poll::Ready(mut ready) = self.socket.0.poll_read_ready(context)? else { return Ok(false) };
        let Some(input) = self.session.input.with_room(READ_BYTES) else {
            self.session.refuse(Violation::OutOfMemory);
            return Ok(false);
        };
        let Ok(count) = ready.try_io(|socket| socket.get_ref().recv(&mut input.spare_capacity_mut()[..READ_BYTES]))
        else {
            return Ok(true);
        };
        let count = count?;
        // SAFETY: `recv` has filled that much of the spare capacity.
        unsafe { input.set_len(input.len() + count) };
        if count == 0 {
            self.session.peer.end(Ending::Done);
        } else if count < READ_BYTES {
            // A short read has emptied the socket, which saves the call that would say so.
            ready.clear_ready_matching(Ready::READABLE);
        }
        Ok(self.socket.0.poll_read_ready(context).is_ready())
    }

    /// Returns whether everything went; if not, the socket wakes the task.
    fn write(&mut self, context: &mut Context<'_>) -> io::Result<bool> {
        let output = &mut self.session.peer.output;
        while output.len() > 0 {
            let Poll::Ready(mut ready) = self.socket.0.poll_write_ready(context)? else { return Ok(false) };
            let mut slices = [IoSlice::new(&[]); 32];
            let slices = output.slices(&mut slices);
            if let Ok(sent) = ready.try_io(|socket| socket.get_ref().send_vectored(slices)) {
                output.consume(sent?);
            }
        }
        Ok(true)
    }
}

struct Stream(AsyncFd<Socket>);

impl Stream {
    /// Says that nothing more comes, and discards what the peer sends until it says the same.
    async fn linger(&self) -> io::Result<()> {
        self.0.get_ref().shutdown(Shutdown::Write)?;
        let discard = |socket: &Socket| socket.recv(&mut [MaybeUninit::uninit(); READ_BYTES]);
        while self.0.async_io(Interest::READABLE, discard).await? > 0 {
            yield_now().await;
        }
        Ok(())
    }

    /// Waits until a TCP peer has all that was written. Once the socket is closed, any byte from the
    /// peer resets the connection, and the system discards what it had yet to send.
    async fn wait_until_taken(&self) {
        let socket = self.0.get_ref();
        while crate::sys::has_unsent_bytes(socket) && socket.peer_addr().is_ok_and(|peer| !peer.is_unix()) {
            sleep(TAKEN_CHECK).await;
        }
    }
}

impl Drop for Stream {
    /// Closing is not enough while a forked child holds the descriptor too.
    fn drop(&mut self) {
        let _ = self.0.get_ref().shutdown(Shutdown::Both);
    }
}

/// Measures how long a condition has held, and takes no memory while it does not.
struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    /// Whether `limit` has been given on every call for that long. It then starts over.
    fn has_passed(&mut self, limit: Option<Duration>, context: &mut Context<'_>) -> bool {
        let passed = limit.is_some_and(|limit| {
            self.0.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(context).is_ready()
        });
        if passed || limit.is_none() {
            self.0 = None;
        }
        passed
    }
}
