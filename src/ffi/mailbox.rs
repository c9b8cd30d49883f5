//! The calls of a `pubsub_client` that is a mailbox.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "exports pass on the call's contract")]

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use super::args::{self, FromC, IntoC, Out, check, ms_to_ns, nanoseconds};
use super::broker::{Broker, OwnBroker};
use super::client::{Client, OwnClient};
use super::options::pubsub_mailbox_options;
use super::ordering::ordered;
use super::sized::Stated;
use super::table::{AnyHandle, dispatch, forward};
use super::types::*;
use crate::{Error, MailboxOptions, Overflow, OwnedMessage, Result};

/// Makes a client whose messages wait until it receives them. NULL options are
/// PUBSUB_MAILBOX_OPTIONS_INIT. Release it with pubsub_client_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_mailbox_new(
    broker: *mut pubsub_broker,
    options: *const pubsub_mailbox_options,
    out: *mut *mut pubsub_client,
) -> c_int {
    forward!(mailbox_new(broker, options, out)) as c_int
}

/// Takes the next message, waiting up to `timeout_ms`: 0 does not wait, and -1 waits for ever. A
/// signal does not end the wait. Release the message with pubsub_message_free.
///
/// Returns 0 or PUBSUB_ERR_TIMEOUT. A mailbox that is closed or cut off gives what was queued, and
/// then PUBSUB_ERR_CLOSED or PUBSUB_ERR_OVERFLOW each time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_receive(
    client: *mut pubsub_client,
    timeout_ms: c_int,
    out: *mut *mut pubsub_message,
) -> c_int {
    ordered!(receive(out), dispatch!(receive(client, ms_to_ns(timeout_ms), out, 1))).min(0) as c_int
}

/// Like pubsub_receive, for up to `capacity` messages. It waits only for the first, and returns how
/// many it took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_receive_batch(
    client: *mut pubsub_client,
    timeout_ms: c_int,
    out: *mut *mut pubsub_message,
    capacity: usize,
) -> i64 {
    ordered!(receive(out), dispatch!(receive(client, ms_to_ns(timeout_ms), out, capacity)))
}

/// Releases a received message, which may outlive its mailbox and its broker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_message_free(message: *mut pubsub_message) {
    ordered!(hide(), drop(NonNull::new(message).map(|message| OwnedMessage::from_view(message.cast()))));
}

/// Returns a descriptor that polls as readable while pubsub_receive would not wait. The first call
/// makes it, and freeing the client closes it. Only poll it: do not read or close it.
/// In a forked child, a descriptor of the parent's gives PUBSUB_ERR_FORKED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_fd(client: *mut pubsub_client) -> c_int {
    forward!(client_fd(client)) as c_int
}

// This copy's entries

/// A caller's array for messages, and its capacity.
pub(super) struct Batch<'a>(*mut *mut pubsub_message, usize, PhantomData<&'a ()>);

impl FromC<(*mut *mut pubsub_message, usize)> for Batch<'_> {
    unsafe fn from_c((out, capacity): (*mut *mut pubsub_message, usize)) -> Self {
        Self(out, capacity, PhantomData)
    }
}

pub(super) fn mailbox_new(
    broker: OwnBroker,
    options: Stated<pubsub_mailbox_options>,
    out: Out<*mut pubsub_client>,
) -> Result<usize> {
    out.fill(|| Ok(broker.create(broker.try_mailbox(options.read()?)?.into_client())))
}

pub(super) fn receive(client: OwnClient, timeout_ns: i64, Batch(mut out, capacity, _): Batch) -> Result<usize> {
    if out.is_null() || capacity == 0 {
        return Err(Error::Invalid);
    }
    let timeout = args::timeout(timeout_ns, Duration::from_nanos)?;
    // SAFETY: `out` has room for `capacity` pointers, and no more messages than that are taken.
    client.take_messages(timeout, capacity, move |message| unsafe {
        out.write(message.into_view().cast());
        out = out.add(1);
    })
}

pub(super) fn client_fd(client: OwnClient) -> Result<usize> {
    Ok(client.queue()?.fd()? as usize)
}

pub(super) fn client_set_waker(client: OwnClient, waker: Option<Waker>) -> Result<usize> {
    client.queue()?.set_waker(waker);
    Ok(0)
}

// The bridge

impl IntoC<(*mut *mut pubsub_message, usize)> for &mut [MaybeUninit<NonNull<pubsub_message>>] {
    fn into_c(self) -> (*mut *mut pubsub_message, usize) {
        (self.as_mut_ptr().cast(), self.len())
    }
}

impl Broker {
    pub fn mailbox(&self, options: MailboxOptions) -> Result<Client> {
        let options = pubsub_mailbox_options::new(options, Overflow::Disconnect);
        Ok(Client { handle: AnyHandle::made_by(|out| self.0.mailbox_new(&options, out))?, id: None })
    }
}

impl Client {
    /// Gives `take` the messages that a call stored in `out`.
    #[inline]
    fn receive_into(
        &self,
        timeout: Option<Duration>,
        out: &mut [MaybeUninit<NonNull<pubsub_message>>],
        take: impl FnMut(OwnedMessage),
    ) -> Result<usize> {
        let count = check(self.handle.receive(nanoseconds(timeout), &mut *out))?;
        // SAFETY: the call filled as many of `out` as it says, with messages that are now ours.
        out[..count].iter().map(|view| unsafe { OwnedMessage::from_view(view.assume_init().cast()) }).for_each(take);
        Ok(count)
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
        check(self.handle.client_fd()).map(|fd| fd as RawFd)
    }

    /// As [`Mailbox::set_waker`](crate::Mailbox::set_waker). Any thread calls `wake`, and drops it.
    /// It must not wait or panic. A forked child never calls the parent's.
    pub fn set_waker(&self, wake: impl Fn() + Send + Sync + 'static) -> Result<()> {
        check(self.handle.client_set_waker(wake)).map(drop)
    }
}
