//! The functions of the copy that made a handle.
//!
//! Copies of different ages call each other through this table, so entries are only ever appended,
//! and the types in it never change. Each entry returns a count, or a negative error code. A new query
//! needs no entry, but one more value of a `count`. A new option is one more field of a sized struct.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr::NonNull;

use super::args::{FromC, IntoC, check};
use super::options::{pubsub_listen_options, pubsub_mailbox_options};
use super::totals::{pubsub_link_totals, pubsub_server_totals, pubsub_totals};
use super::types::*;
use crate::{Error, Result};

/// The first word of every table: "libpubsb".
pub(super) const MAGIC: u64 = u64::from_be_bytes(*b"libpubsb");

/// Takes the answer to a request: a count, or an error's code and text.
pub(super) type Answered = unsafe extern "C-unwind" fn(asker: *mut c_void, code: i64, text: *const u8, len: usize);

/// A handle to a backlog and, through it, to the broker's memory. It keeps no broker open.
pub(super) enum pubsub_backlog {}

/// The host of a backlog: [`Host`](crate::delivery::Host) in C's terms. It may grow at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct HostFunctions {
    pub size: usize,
    pub wake: unsafe extern "C-unwind" fn(host: *mut c_void),
    pub report: unsafe extern "C-unwind" fn(host: *mut c_void, code: c_int, text: *const u8, len: usize, again: bool),
    pub sleep: unsafe extern "C-unwind" fn(host: *mut c_void, sleep: Thunk, argument: *mut c_void) -> bool,
    pub destroy: Thunk,
}

/// [`PublishOptions`](crate::delivery::PublishOptions) in C's terms. It may grow at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct HostPublishOptions {
    pub size: usize,
    pub note: usize,
    pub queued_note: usize,
    /// Any of those in `backlog.rs`.
    pub flags: usize,
    pub trying_for_ns: u64,
}

/// A function of its data alone.
pub(super) type Thunk = unsafe extern "C-unwind" fn(*mut c_void);

/// Sees one receiver: its callback's data, and the pattern that matched or null.
pub(super) type VisitReceiver =
    unsafe extern "C-unwind" fn(data: *mut c_void, pattern: *const u8, len: usize, visitor: *mut c_void);

/// Declares the entries. Arguments that make one Rust value are a group, and `;` ends a group.
///
/// Each entry becomes a field of [`Table`] and a method of [`AnyHandle`]. `own_table!` fills the fields
/// with the functions of their names.
macro_rules! table {
    ($(
        $(#[$doc:meta])*
        $(unsafe $($frees:lifetime)?)? fn $name:ident(
            $handle:ident: *mut $object:ty $(; $first:ident: $first_type:ty $(, $more:ident: $more_type:ty)*)*
        );
    )*) => {
        #[repr(C)]
        pub(super) struct Table {
            pub magic: u64,
            /// The size of this struct in the copy that filled it. Entries past that do not exist.
            pub size: usize,
            $($(#[$doc])* pub $name: unsafe extern "C" fn(*mut $object $(, $first_type $(, $more_type)*)*) -> i64,)*
        }

        $(#[allow(unused_parens, clippy::double_parens, clippy::too_many_arguments)]
        impl AnyHandle<$object> {
            $(#[doc = "# Safety\nThe handle is not used again."] $($frees)?)?
            #[inline(always)]
            pub $(unsafe $($frees)?)? fn $name(&self $(, $first: impl IntoC<($first_type $(, $more_type)*)>)*) -> i64 {
                // SAFETY: the handle is live, and `IntoC` keeps the call's contract.
                unsafe {
                    match table_with(self.as_ptr(), offset_of!(Table, $name)) {
                        Ok(table) => {
                            $(let ($first $(, $more)*) = $first.into_c();)*
                            ((*table).$name)(self.as_ptr() $(, $first $(, $more)*)*)
                        }
                        Err(error) => error.code().into(),
                    }
                }
            }
        })*

        macro_rules! own_table {
            () => {
                Table {
                    magic: MAGIC,
                    size: size_of::<Table>(),
                    $($name: {
                        /// # Safety
                        /// The call's contract holds, and the handle is one of this copy's.
                        #[allow(unused_parens, clippy::double_parens)]
                        unsafe extern "C" fn $name($handle: *mut $object $(, $first: $first_type $(, $more: $more_type)*)*) -> i64 {
                            // SAFETY: that is what `from_c` asks, and no entry can keep a borrow.
                            boundary(|| unsafe { self::$name(FromC::from_c($handle) $(, FromC::from_c(($first $(, $more)*)))*) })
                        }
                        $name
                    },)*
                }
            };
        }
        pub(super) use own_table;
    };
}

table! {
    fn broker_clone(broker: *mut pubsub_broker; out: *mut *mut pubsub_broker);
    unsafe fn broker_free(broker: *mut pubsub_broker);
    fn publish(broker: *mut pubsub_broker; channel: *const u8, channel_len: usize; data: *const u8, data_len: usize);
    fn numsub(broker: *mut pubsub_broker; channel: *const u8, len: usize);
    fn numpat(broker: *mut pubsub_broker);
    fn channels(broker: *mut pubsub_broker; pattern: *const u8, len: usize; visit: pubsub_visit, data: *mut c_void);
    fn totals(broker: *mut pubsub_broker; out: *mut pubsub_totals);
    fn on_error(broker: *mut pubsub_broker; hook: pubsub_error_hook, data: *mut c_void, destroy: pubsub_destroy);
    /// The address of an atomic word that changes after every change of the routes. It is the same
    /// for every handle of one broker, and lives as long as any handle, client or backlog of it.
    fn generation(broker: *mut pubsub_broker; out: *mut *const u32);

    fn client_new(
        broker: *mut pubsub_broker;
        options: *const pubsub_mailbox_options;
        callback: pubsub_callback, data: *mut c_void, destroy: pubsub_destroy;
        out: *mut *mut pubsub_client
    );
    fn mailbox_new(broker: *mut pubsub_broker; options: *const pubsub_mailbox_options; out: *mut *mut pubsub_client);
    fn client_close(client: *mut pubsub_client);
    unsafe fn client_free(client: *mut pubsub_client; wait: bool);
    /// All that `client_free` does for a callback, but the handle stays valid until that call.
    fn client_retire(client: *mut pubsub_client; wait: bool);
    fn subscribe(client: *mut pubsub_client; kind: c_int; name: *const u8, len: usize);
    fn unsubscribe(client: *mut pubsub_client; kind: c_int; name: *const u8, len: usize);
    fn unsubscribe_all(client: *mut pubsub_client; kind: c_int);
    fn client_names(client: *mut pubsub_client; kind: c_int; visit: pubsub_visit, data: *mut c_void);
    fn client_count(client: *mut pubsub_client; count: c_int);
    /// A timeout of -1 waits for ever.
    fn receive(client: *mut pubsub_client; timeout_ns: i64; out: *mut *mut pubsub_message, capacity: usize);
    fn client_fd(client: *mut pubsub_client);
    /// As [`Mailbox::set_waker`](crate::Mailbox::set_waker).
    fn client_set_waker(client: *mut pubsub_client; wake: Option<Thunk>, data: *mut c_void, destroy: pubsub_destroy);

    fn backlog_new(
        broker: *mut pubsub_broker;
        functions: *const HostFunctions, host: *mut c_void;
        out: *mut *mut pubsub_backlog
    );
    unsafe fn backlog_free(backlog: *mut pubsub_backlog);
    /// A client whose callback runs only inside this backlog's own calls, below.
    fn backlog_client_new(
        backlog: *mut pubsub_backlog;
        options: *const pubsub_mailbox_options;
        callback: pubsub_callback, data: *mut c_void, destroy: pubsub_destroy;
        out: *mut *mut pubsub_client
    );
    /// A publish by the backlog's host. `note` and `nested` are those of [`Origin`](crate::delivery::Origin).
    fn backlog_publish(
        backlog: *mut pubsub_backlog;
        channel: *const u8, channel_len: usize;
        data: *const u8, data_len: usize;
        note: usize;
        nested: bool
    );
    /// Runs the callbacks of the publishes that were made with `nested`.
    fn backlog_run_nested(backlog: *mut pubsub_backlog);
    /// Runs about `most` callbacks. Returns 1 if more are waiting.
    fn backlog_drain(backlog: *mut pubsub_backlog; most: usize);
    /// Visits the channel's receivers that are this backlog's. Returns 1 if all of them are.
    fn backlog_resolve(
        backlog: *mut pubsub_backlog;
        channel: *const u8, len: usize;
        visit: VisitReceiver, visitor: *mut c_void
    );
    /// Adds publishes that the host delivered by itself to the totals.
    fn backlog_count(backlog: *mut pubsub_backlog; published: u64; matched: u64);

    /// Unless this fails, `answered` is called exactly once. With `waits` that is on this thread,
    /// before this returns. A timeout of -1 is for ever.
    fn ask(
        broker: *mut pubsub_broker;
        kind: c_int;
        channel: *const u8, channel_len: usize;
        data: *const u8, data_len: usize;
        timeout_ns: i64;
        waits: bool, answered: Answered, asker: *mut c_void
    );
    fn on_status(broker: *mut pubsub_broker; hook: pubsub_status_hook, data: *mut c_void, destroy: pubsub_destroy);
    fn link_status(broker: *mut pubsub_broker);
    /// How many publishes the server has yet to acknowledge.
    fn link_pending(broker: *mut pubsub_broker);

    fn listen(
        broker: *mut pubsub_broker;
        address: *const c_char;
        options: *const pubsub_listen_options;
        out: *mut *mut pubsub_server;
        error: *mut c_char, error_size: usize
    );
    fn server_port(server: *mut pubsub_server);
    fn server_totals(server: *mut pubsub_server; out: *mut pubsub_server_totals);
    fn server_close(server: *mut pubsub_server);
    unsafe fn server_free(server: *mut pubsub_server);

    fn client_report(client: *mut pubsub_client; message: *const pubsub_message; text: *const c_char);
    fn broker_count(broker: *mut pubsub_broker; count: c_int);
    fn link_totals(broker: *mut pubsub_broker; out: *mut pubsub_link_totals);
    fn rejoin(broker: *mut pubsub_broker; error: *mut c_char, error_size: usize);
    /// Like `ask`, for a request that is one client's own.
    fn client_ask(
        client: *mut pubsub_client;
        kind: c_int;
        timeout_ns: i64;
        waits: bool, answered: Answered, asker: *mut c_void
    );
    /// Like `backlog_publish`. It returns a count times four, plus one of the outcomes in `backlog.rs`.
    fn backlog_publish_with(
        backlog: *mut pubsub_backlog;
        channel: *const u8, channel_len: usize;
        data: *const u8, data_len: usize;
        options: *const HostPublishOptions
    );
    /// Sets a hook that hears of this client's cut-off, in place of the broker's hook or the backlog's host.
    fn client_on_cut_off(client: *mut pubsub_client; hook: pubsub_error_hook, data: *mut c_void, destroy: pubsub_destroy);
    fn try_publish(broker: *mut pubsub_broker; channel: *const u8, channel_len: usize; data: *const u8, data_len: usize);
}

/// One of C's opaque types.
pub(super) trait Object {
    /// What this copy's handles of it hold.
    type Value: Send + Sync;
}

/// What a handle of this copy points to. Other copies read only the first field.
#[repr(C)]
pub(super) struct Handle<H: Object> {
    table: &'static Table,
    value: H::Value,
}

impl<H: Object> Handle<H> {
    /// `table` is this copy's.
    pub fn create(table: &'static Table, value: H::Value) -> *mut H {
        Box::into_raw(Box::new(Self { table, value })).cast()
    }
}

/// The handle that an entry is called on. It is no reference, because a callback may free the handle.
pub(super) struct OwnHandle<H: Object>(*mut Handle<H>);

impl<H: Object> FromC<*mut H> for OwnHandle<H> {
    #[inline(always)]
    unsafe fn from_c(handle: *mut H) -> Self {
        Self(handle.cast())
    }
}

impl<H: Object> OwnHandle<H> {
    #[inline(always)]
    fn get(&self) -> &Handle<H> {
        // SAFETY: a live handle led to this copy's table, so this copy made it.
        unsafe { &*self.0 }
    }

    /// Makes another handle of this copy.
    pub fn create<N: Object>(&self, value: N::Value) -> *mut N {
        Handle::create(self.get().table, value)
    }
}

impl<H: Object> std::ops::Deref for OwnHandle<H> {
    type Target = H::Value;

    #[inline(always)]
    fn deref(&self) -> &H::Value {
        &self.get().value
    }
}

/// The handle that an entry is to free, which dropping this does. Until then, running callbacks may
/// still use it, which a `Box` would forbid.
pub(super) struct Leaving<H: Object>(OwnHandle<H>);

// SAFETY: it owns a value that is `Send`.
unsafe impl<H: Object> Send for Leaving<H> {}

impl<H: Object> FromC<*mut H> for Leaving<H> {
    unsafe fn from_c(handle: *mut H) -> Self {
        Self(OwnHandle(handle.cast()))
    }
}

impl<H: Object> AsRef<H::Value> for Leaving<H> {
    fn as_ref(&self) -> &H::Value {
        &self.0
    }
}

impl<H: Object> Drop for Leaving<H> {
    fn drop(&mut self) {
        // SAFETY: `Handle::create` made the box, and the caller has given it up.
        drop(unsafe { Box::from_raw(self.0.0) });
    }
}

/// A live handle of any copy. Its methods are the table's entries, and its owner frees it.
#[repr(transparent)]
pub(super) struct AnyHandle<H>(NonNull<H>);

// SAFETY: every call on a handle is thread-safe.
unsafe impl<H> Send for AnyHandle<H> {}
// SAFETY: as above.
unsafe impl<H> Sync for AnyHandle<H> {}

impl<H> AnyHandle<H> {
    /// # Safety
    /// `handle` is null, or stays live for as long as the result is used.
    pub unsafe fn new(handle: *mut H) -> Result<Self> {
        NonNull::new(handle).map(Self).ok_or(Error::Invalid)
    }

    /// Makes a call that gives a new handle.
    pub fn made_by(call: impl FnOnce(&mut Option<Self>) -> i64) -> Result<Self> {
        let mut out = None;
        check(call(&mut out)).and_then(|_| out.ok_or(Error::Invalid))
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut H {
        self.0.as_ptr()
    }
}

impl<H> IntoC<*mut *mut H> for &mut Option<AnyHandle<H>> {
    fn into_c(self) -> *mut *mut H {
        std::ptr::from_mut(self).cast()
    }
}

/// The table of the copy that made `handle`, if it has an entry at `offset`.
///
/// # Safety
/// `handle` is null or a live handle of any copy.
#[inline(always)]
pub(super) unsafe fn table_with<H>(handle: *mut H, offset: usize) -> Result<*const Table> {
    if handle.is_null() {
        return Err(Error::Invalid);
    }
    // SAFETY: a handle starts with its table, and a table with its magic and size.
    unsafe {
        let table = handle.cast::<*const Table>().read();
        if offset < (*table).size { Ok(table) } else { Err(Error::Unsupported) }
    }
}

/// Calls an entry of the table that the first argument leads to, and gives its code. It needs the call's contract.
macro_rules! dispatch {
    ($name:ident($handle:expr $(, $argument:expr)* $(,)?)) => {
        match $crate::ffi::table::table_with($handle, std::mem::offset_of!($crate::ffi::table::Table, $name)) {
            Ok(table) => ((*table).$name)($handle $(, $argument)*),
            Err(error) => i64::from(error.code()),
        }
    };
}
pub(super) use dispatch;

/// Like `dispatch!`, for an exported call that is neither a publish nor a receive.
macro_rules! forward {
    ($($call:tt)*) => {
        $crate::ffi::ordering::ordered!(call(), $crate::ffi::table::dispatch!($($call)*))
    };
}
pub(super) use forward;
