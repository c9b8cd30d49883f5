//! All that the Python and Node bindings import of the crate, besides its public items.
//!
//! A [`Broker`] here is either this copy's or another loaded copy's, and the bindings cannot tell which. Most of its
//! methods are in [`calls`](super::calls). Those here only put a call in handier terms.

#![allow(unused_imports, reason = "each binding uses a part")]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use super::args::Batch;
pub(crate) use super::calls::{Backlog, Broker, Client, Server};
use super::cross::{Function, Visitor};
pub(crate) use super::loan::Loan;
pub(crate) use super::presence_calls::{Joined, Presence};
pub(crate) use super::request_calls::{Call, Data, Requester, Responder};
pub(crate) use super::stream_calls::{Done, EventView, EventVisitor, Found, Stream, StreamMailbox};
use super::table::VERSION;
use super::values::AnyHost;
pub(crate) use super::values::{ClientId, LinkState};
use crate::broker::callback::Callback;
#[cfg(any(feature = "napi", feature = "pyo3"))]
pub(crate) use crate::net::notices::{Notice, NoticeQueue};
#[cfg(feature = "napi")]
pub(crate) use crate::sys::tick;
use crate::{ConnectOptions, Error, Failure, MailboxOptions, Message, OwnedMessage, Result, Status};
pub(crate) use crate::{
    broker::transport::Completion,
    broker::{Host, PublishOptions, Published, STOP_DRAIN},
    limits::{self, Limit},
    message::Gap,
    peers::TIMEOUT as PEERS_TIMEOUT,
    request::{Gathered, Progress, ReplyTo, Request, Whom, contents, opened},
    routes::Kind,
    sync::fork::ForkGeneration,
    sync::{Deadline, Lock, Locked, Parker, ThreadId},
    sys::{PollFlag, spawn, warn},
};
#[cfg(feature = "pyo3")]
pub(crate) use crate::{
    message::{LARGE, record::ALIGNED_FROM},
    sync::fork::{begin_callbacks, end_callbacks, hold_callbacks, is_waiting as is_fork_waiting, release_callbacks},
    sys::{at_fork, has_own_mask, symbol},
};

/// The options of the client that a [`Requester`] is made from.
pub(crate) const REQUESTER_OPTIONS: MailboxOptions = crate::Requester::OPTIONS;

impl Broker {
    pub fn new() -> Self {
        crate::Broker::new().into()
    }

    /// The broker of `memory://NAME` in this copy.
    pub fn shared(name: &str) -> Self {
        crate::Broker::shared(name).into()
    }

    /// As [`crate::Broker::connect_with`].
    pub fn connect(url: &str, options: ConnectOptions) -> Result<Self, Failure> {
        crate::Broker::connect_with(url, options).map(Self::from)
    }

    /// Makes another handle to the broker behind a `pubsub_broker *`.
    ///
    /// # Safety
    /// `handle` is null or a live broker handle of any version. As a courtesy, a pointer to a pointer to something
    /// other than a function table is refused.
    pub unsafe fn attach(handle: *mut c_void) -> Result<Self> {
        let table = handle.cast::<*const u64>();
        // SAFETY: a handle starts with a pointer to its table, which starts with a word.
        unsafe {
            if table.is_null() || !table.is_aligned() || table.read().as_ref() != Some(&VERSION.magic) {
                return Err(Error::Invalid);
            }
            Self::borrow(handle)?.try_clone()
        }
    }

    /// A word that changes after every change of the routes, before the change's call returns.
    pub fn generation(&self) -> &AtomicU32 {
        let word = self.generation_address().expect("taking an address cannot fail");
        // SAFETY: the word lives as long as the handle.
        unsafe { &*word.cast() }
    }

    /// The same for every handle of one broker, and distinct among the brokers in memory.
    pub fn id(&self) -> usize {
        self.generation().as_ptr().addr()
    }

    pub fn channels(&self, pattern: Option<&[u8]>) -> Result<Vec<Vec<u8>>> {
        collect(|visitor| self.visit_channels(pattern, visitor))
    }

    /// Sets the error hook of the whole broker, which hears what the server refused and what an outage
    /// lost. `hook` runs on the link's own thread, or the one that closes the broker, and must not panic.
    pub fn on_error(&self, hook: impl Fn(&Failure) + Send + Sync + 'static) {
        self.set_error_hook(Some(Function::new(move |(failure, _)| hook(&failure))))
            .expect("setting a hook cannot fail");
    }

    /// `hook` runs on the link's own thread, and must not panic. Any thread may drop it.
    pub fn on_status(&self, hook: impl Fn(Status, &str) + Send + Sync + 'static) {
        let hook = Function::new(move |(status, cause): (Status, String)| hook(status, &cause));
        self.set_status_hook(Some(hook)).expect("setting a hook cannot fail");
    }

    /// It may wait to resolve a host name.
    #[cfg(feature = "server")]
    pub fn listen(&self, address: &str, options: &crate::ListenOptions) -> Result<Server, Failure> {
        options.check()?;
        if address.contains('\0') {
            return Err(Failure::new(Error::Address, "the address has a NUL"));
        }
        self.listen_with(address, Some(options.into()))
    }
}

impl Clone for Broker {
    fn clone(&self) -> Self {
        self.try_clone().expect("cloning a live handle cannot fail")
    }
}

#[cfg(feature = "server")]
impl Server {
    pub fn totals(&self) -> Result<crate::ServerTotals> {
        self.totals_for_c().map(Into::into)
    }
}

impl Client {
    pub fn names(&self, kind: Kind) -> Result<Vec<Vec<u8>>> {
        collect(|visitor| self.visit_names(kind, visitor))
    }

    /// Has `hook` hear of this client's losses and cut-off, in place of the broker's hook or the backlog's host. It runs on the
    /// publishing thread as the publish ends, or on a thread of the broker's. Any thread drops it. It must not panic.
    pub fn on_loss(&self, hook: impl Fn(&Failure) + Send + Sync + 'static) {
        self.set_loss_hook(Function::new(move |(failure, _)| hook(&failure)));
    }

    /// As [`Mailbox::set_waker`](crate::Mailbox::set_waker). Any thread calls `wake`, and drops it.
    /// It must not wait or panic. A forked child never calls the parent's.
    pub fn set_waker(&self, wake: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.wake_with(Function::new(move |()| wake()))
    }

    /// A timeout of `None` waits for ever.
    #[inline]
    pub fn receive(&self, timeout: Option<Duration>) -> Result<OwnedMessage> {
        let timeout_ns = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(-1);
        let mut view = std::ptr::null_mut();
        // SAFETY: the batch has room for one message, and a message that the call stores is ours.
        unsafe {
            let code = self.receive_for_c(timeout_ns, Batch::new(&raw mut view, 1));
            let message = NonNull::new(view).map(|view| OwnedMessage::from_view(view.cast()));
            message.ok_or_else(|| Error::from_code(code).unwrap_or(Error::Panic))
        }
    }
}

/// The receivers of a channel, in order, each with the pattern that matches.
pub(crate) type Route = Vec<(ClientId, Option<Vec<u8>>)>;

impl Backlog {
    /// Any thread may drop `host`. Its methods must not panic.
    pub fn new(broker: &Broker, host: impl Host + 'static) -> Result<Self> {
        broker.backlog(AnyHost::new(host))
    }

    /// `options` bound its share of the backlog. Any thread may drop `callback`, which must capture
    /// something for the client's id to be its own.
    pub fn client(
        &self,
        options: MailboxOptions,
        callback: impl Fn(&Message) + Send + Sync + 'static,
    ) -> Result<Client> {
        self.client_with_callback(options, Callback::from_closure(callback))
    }

    /// Publishes, and runs this backlog's callbacks on this thread.
    ///
    /// Those that run at once find `note` in the message. It starts at 0 for a message that was
    /// queued, and callbacks may change it for those that follow. With `nested`, the publish is
    /// queued as if a callback had made it, until `run_nested`.
    #[inline(always)]
    pub fn publish(&self, channel: &[u8], data: &[u8], note: usize, nested: bool) -> Result<usize> {
        let code = self.publish_for_code(channel, data, note, nested);
        code.try_into().map_err(|_| Error::from_code(code).unwrap_or(Error::Panic))
    }

    /// As `drain`, but `run` is offered the messages that follow each other for one subscription, and returns how many
    /// it has run. It stops after one that publishes or ends a subscription, and must not panic.
    pub fn drain_in_runs(&self, most: usize, mut run: impl FnMut(ClientId, &[Message]) -> usize) -> bool {
        let mut run = |(id, (start, len)): (usize, (*const c_void, usize))| {
            // SAFETY: the drain passes a slice of messages, whose layout C fixes.
            run(ClientId(id), unsafe { std::slice::from_raw_parts(start.cast(), len) })
        };
        // SAFETY: the drain calls it on this thread, one call at a time, and does not keep it.
        self.drain_with(most, unsafe { Function::borrowed(&mut run) })
    }

    /// This backlog's receivers of `channel`, and whether a publish would call only those and overtake nothing that this
    /// thread published. It holds while the broker's generation is what it was before.
    pub fn own_receivers(&self, channel: &[u8]) -> Result<(Route, bool)> {
        let mut route = Route::new();
        let is_whole = self.visit_receivers(
            channel,
            Visitor::new(&mut |(pattern, id)| {
                route.push((ClientId(id), pattern.map(<[u8]>::to_vec)));
                true
            }),
        )?;
        Ok((route, is_whole))
    }
}

/// Copies the names that a call visits.
fn collect(call: impl FnOnce(Visitor<'_>) -> Result<usize>) -> Result<Vec<Vec<u8>>> {
    let (mut names, mut has_memory) = (Vec::new(), true);
    call(Visitor::new(&mut |(name, _)| {
        let (name, mut copy) = (name.unwrap_or_default(), Vec::new());
        has_memory = copy.try_reserve_exact(name.len()).and(names.try_reserve(1)).is_ok();
        if has_memory {
            copy.extend_from_slice(name);
            names.push(copy);
        }
        has_memory
    }))?;
    if has_memory { Ok(names) } else { Err(Error::OutOfMemory) }
}

impl StreamMailbox {
    /// As [`crate::StreamMailbox::set_waker`]. Any thread calls `wake`, and drops it. It must not wait or panic.
    pub fn set_waker(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.wake_with(Function::new(move |()| wake()));
    }
}
