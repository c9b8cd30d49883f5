//! The part of a client that the routes and the publishers share.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Backlog, Queue};
use crate::delivery::callback::{CallFn, Callback, abort_on_unwind};
use crate::ground::Lock;
use crate::ground::primitives::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::routes::Holdings;
use crate::{Error, MailboxOptions, Message, Overflow, Result};

/// Where a client's deliveries happen, in one word, so that a list of subscribers can say that
/// they all agree. Any other value is the address of a backlog.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Destination(pub usize);

impl Destination {
    /// A callback that any publisher may run.
    pub const ANY_THREAD: Self = Self(0);
    pub const MAILBOX: Self = Self(1);
    pub const MIXED: Self = Self(2);

    #[inline]
    pub fn of(backlog: &Backlog) -> Self {
        Self(std::ptr::from_ref(backlog).addr())
    }
}

pub(crate) enum Inbox {
    Callback,
    /// A callback that only this backlog's host may run.
    Hosted(Arc<Backlog>),
    Mailbox(Box<Queue>),
}

/// Dropping one runs no user code: the client's handle owns the callback's data.
#[repr(C)]
pub(crate) struct ClientState {
    // What a publisher reads comes first, on one cache line.
    call: CallFn,
    data: *mut c_void,
    destination: Destination,
    pub inbox: Inbox,
    closed: AtomicBool,
    overflowed: AtomicBool,
    pub options: MailboxOptions,
    pub dropped: AtomicU64,
    /// Its place in the roster.
    pub seat: AtomicUsize,
    pub holdings: Lock<Holdings>,
}

// SAFETY: `data` is a `UserData`'s pointer, which any thread may use.
unsafe impl Send for ClientState {}
// SAFETY: as above.
unsafe impl Sync for ClientState {}

impl ClientState {
    pub fn with_callback(callback: &Callback, backlog: Option<Arc<Backlog>>, options: MailboxOptions) -> Self {
        let options = options.overflow(options.overflow.unwrap_or(Overflow::DropOldest));
        let destination = backlog.as_deref().map_or(Destination::ANY_THREAD, Destination::of);
        Self::new(
            callback.call,
            callback.data.pointer(),
            destination,
            backlog.map_or(Inbox::Callback, Inbox::Hosted),
            options,
        )
    }

    pub fn with_mailbox(options: MailboxOptions) -> Self {
        extern "C-unwind" fn never_called(_: *const crate::delivery::message::View, _: *mut c_void) {}
        Self::new(never_called, std::ptr::null_mut(), Destination::MAILBOX, Inbox::Mailbox(Box::default()), options)
    }

    fn new(call: CallFn, data: *mut c_void, destination: Destination, inbox: Inbox, options: MailboxOptions) -> Self {
        Self {
            call,
            data,
            destination,
            inbox,
            closed: false.into(),
            overflowed: false.into(),
            options,
            dropped: 0.into(),
            seat: 0.into(),
            holdings: Lock::default(),
        }
    }

    #[inline]
    pub fn destination(&self) -> Destination {
        self.destination
    }

    /// The pointer that its callback gets.
    pub fn data(&self) -> *mut c_void {
        self.data
    }

    /// # Safety
    /// The calling thread's lane is marked as running this client, and after marking it the
    /// caller saw that a subscription of the client may be called.
    #[inline(always)]
    pub(super) unsafe fn call(&self, message: &Message) {
        // SAFETY: teardown waits for such a lane before it destroys the data.
        abort_on_unwind(|| unsafe { (self.call)(message.as_view(), self.data) });
    }

    pub fn set_ended(&self, reason: Error) {
        if reason == Error::Overflow { &self.overflowed } else { &self.closed }.store(true, Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_closed() {
            Err(Error::Closed)
        } else if self.overflowed.load(Relaxed) {
            Err(Error::Overflow)
        } else {
            Ok(())
        }
    }
}
