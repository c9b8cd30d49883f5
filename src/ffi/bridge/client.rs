use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::time::Duration;

use super::{check, collect, nanoseconds};
use crate::delivery::callback::UserData;
use crate::ffi::table::{self, forward};
use crate::ffi::types::*;
use crate::routes::Kind;
use crate::{Freed, OwnedMessage, Queued, Result};

/// Names a callback client among those whose callback has not been dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ClientId(pub(super) usize);

/// A callback client or a mailbox. Dropping it never waits: [`retire`](Self::retire) can.
pub(crate) struct Client {
    handle: *mut pubsub_client,
    id: Option<ClientId>,
}

// SAFETY: every call on a handle is thread-safe.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

fn c_kind(kind: Kind) -> c_int {
    match kind {
        Kind::Channel => table::CHANNEL,
        Kind::Pattern => table::PATTERN,
        Kind::Path => table::PATH,
    }
}

impl Client {
    pub(super) fn new(handle: *mut pubsub_client, id: Option<ClientId>) -> Self {
        Self { handle, id }
    }

    /// `None` for a mailbox.
    pub fn id(&self) -> Option<ClientId> {
        self.id
    }

    pub fn subscribe(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        // SAFETY: the handle is live, and the pointer is a slice.
        check(unsafe { forward!(subscribe(self.handle, c_kind(kind), name.as_ptr(), name.len())) })
    }

    pub fn unsubscribe(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        // SAFETY: the handle is live, and the pointer is a slice.
        check(unsafe { forward!(unsubscribe(self.handle, c_kind(kind), name.as_ptr(), name.len())) })
    }

    /// Leaves every channel, or else every pattern of both kinds.
    pub fn unsubscribe_all(&self, kind: Kind) -> Result<usize> {
        // SAFETY: the handle is live.
        check(unsafe { forward!(unsubscribe_all(self.handle, c_kind(kind))) })
    }

    pub fn names(&self, kind: Kind) -> Result<Vec<Vec<u8>>> {
        // SAFETY: the handle is live.
        collect(|visit, names| unsafe { forward!(client_names(self.handle, c_kind(kind), visit, names)) })
    }

    fn count(&self, count: c_int) -> Result<usize> {
        // SAFETY: the handle is live.
        check(unsafe { forward!(client_count(self.handle, count)) })
    }

    pub fn dropped(&self) -> Result<usize> {
        self.count(table::DROPPED)
    }

    pub fn queued(&self) -> Result<Queued> {
        Ok(Queued { messages: self.count(table::QUEUED_MESSAGES)?, bytes: self.count(table::QUEUED_BYTES)? })
    }

    /// Never waits. What is in a mailbox stays readable.
    pub fn close(&self) {
        // SAFETY: the handle is live.
        unsafe { forward!(client_close(self.handle)) };
    }

    /// Closes the client and drops its callback, as [`Client::free`](crate::Client::free) does, or
    /// without `wait` as `free_nowait` does. It may be called again, and from several threads.
    pub fn retire(&self, wait: bool) -> Freed {
        // SAFETY: the handle is live.
        if unsafe { forward!(client_retire(self.handle, wait)) } == 0 { Freed::Done } else { Freed::Deferred }
    }

    /// Gives `take` the messages that a call stored in `out`.
    #[inline]
    fn receive_into(
        &self,
        timeout: Option<Duration>,
        out: &mut [MaybeUninit<*mut pubsub_message>],
        take: impl FnMut(OwnedMessage),
    ) -> Result<usize> {
        // SAFETY: the handle is live, and the call fills as many of `out` as it says, with messages.
        unsafe {
            let count =
                check(forward!(receive(self.handle, nanoseconds(timeout), out.as_mut_ptr().cast(), out.len())))?;
            let views = out[..count].iter().map(|view| NonNull::new_unchecked(view.assume_init()));
            views.map(|view| OwnedMessage::from_view(view.cast())).for_each(take);
            Ok(count)
        }
    }

    /// A timeout of `None` waits for ever.
    #[inline]
    pub fn receive(&self, timeout: Option<Duration>) -> Result<OwnedMessage> {
        let mut received = None;
        self.receive_into(timeout, &mut [MaybeUninit::uninit()], |message| received = Some(message))?;
        Ok(received.expect("a receive that succeeds takes a message"))
    }

    /// Appends between one and `most` messages, and no more than 4,096, waiting only for the first.
    pub fn receive_batch(
        &self,
        batch: &mut Vec<OwnedMessage>,
        most: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.receive_into(timeout, &mut Box::new_uninit_slice(most.min(4096)), |message| batch.push(message))
    }

    pub fn fd(&self) -> Result<RawFd> {
        // SAFETY: the handle is live.
        check(unsafe { forward!(client_fd(self.handle)) }).map(|fd| fd as RawFd)
    }

    /// As [`Mailbox::set_waker`](crate::Mailbox::set_waker). Any thread calls `wake`, and drops it.
    /// It must not wait or panic. A forked child never calls the parent's.
    pub fn set_waker<F: Fn() + Send + Sync + 'static>(&self, wake: F) -> Result<()> {
        unsafe extern "C-unwind" fn call<F: Fn()>(wake: *mut c_void) {
            // SAFETY: it is the data made below.
            unsafe { (*wake.cast::<F>())() }
        }
        let (data, destroy) = UserData::boxed(wake).into_raw();
        // SAFETY: the handle is live, and the call takes over the data.
        check(unsafe { forward!(client_set_waker(self.handle, Some(call::<F>), data, destroy)) }).map(drop)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { forward!(client_free(self.handle, false)) };
    }
}
