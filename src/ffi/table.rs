//! The functions of the copy that made a handle.
//!
//! Copies of different ages call each other through this table, so entries are only ever appended,
//! and the types in it never change. Each entry returns a count, or a negative error code.

use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::own;
use super::types::*;
use crate::{Error, Result};

/// The first word of every table: "libpubsb".
pub(crate) const MAGIC: u64 = u64::from_be_bytes(*b"libpubsb");

/// The values of `kind`.
pub(crate) const CHANNEL: c_int = 0;
pub(crate) const PATTERN: c_int = 1;
pub(crate) const PATH: c_int = 2;

/// The values of `count` in `client_count`.
pub(crate) const DROPPED: c_int = 0;
pub(crate) const QUEUED_MESSAGES: c_int = 1;
pub(crate) const QUEUED_BYTES: c_int = 2;

/// The values of `kind` in `ask`: those of [`Request`](crate::delivery::transport::Request).
pub(crate) const FLUSH: c_int = 0;
pub(crate) const IDLE: c_int = 1;
pub(crate) const PUBLISH: c_int = 2;

/// Takes the answer to a request: a count, or an error's code and text.
pub(crate) type Answered = unsafe extern "C-unwind" fn(asker: *mut c_void, code: i64, text: *const u8, len: usize);

/// A handle to a backlog and, through it, to the broker's memory. It keeps no broker open.
pub(crate) enum pubsub_backlog {}

/// The host of a backlog: [`Host`](crate::delivery::Host) in C's terms. It may grow at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct HostFunctions {
    pub size: usize,
    pub wake: unsafe extern "C-unwind" fn(host: *mut c_void),
    pub report: unsafe extern "C-unwind" fn(host: *mut c_void, code: c_int, text: *const u8, len: usize, again: bool),
    pub sleep: unsafe extern "C-unwind" fn(host: *mut c_void, sleep: Thunk, argument: *mut c_void) -> bool,
    pub destroy: Thunk,
}

pub(crate) type Thunk = unsafe extern "C-unwind" fn(*mut c_void);

/// Sees one receiver: its callback's data, and the pattern that matched or null.
pub(crate) type VisitReceiver =
    unsafe extern "C-unwind" fn(data: *mut c_void, pattern: *const u8, len: usize, visitor: *mut c_void);

/// The one place where a panic is stopped, and a result becomes a code.
#[inline(always)]
pub(super) fn boundary(call: impl FnOnce() -> Result<usize>) -> i64 {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Error::Panic)) {
        Ok(count) => count as i64,
        Err(error) => error.code().into(),
    }
}

macro_rules! table {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        #[repr(C)]
        pub(crate) struct Table {
            pub magic: u64,
            /// The size of this struct in the copy that filled it. Entries past that do not exist.
            pub size: usize,
            $($(#[$doc])* pub $name: unsafe extern "C" fn($($type),*) -> i64,)*
        }

        /// The entries are private functions: the loader could rebind exported ones to another copy.
        pub(crate) static OWN: Table = Table {
            magic: MAGIC,
            size: size_of::<Table>(),
            $($name: {
                unsafe extern "C" fn $name($($argument: $type),*) -> i64 {
                    // SAFETY: the caller keeps the contract in the header.
                    boundary(|| unsafe { own::$name($($argument),*) })
                }
                $name
            },)*
        };
    };
}

table! {
    fn broker_clone(broker: *mut pubsub_broker, out: *mut *mut pubsub_broker);
    fn broker_free(broker: *mut pubsub_broker);
    fn publish(broker: *mut pubsub_broker, channel: *const u8, channel_len: usize, data: *const u8, data_len: usize);
    fn numsub(broker: *mut pubsub_broker, channel: *const u8, len: usize);
    fn numpat(broker: *mut pubsub_broker);
    fn channels(broker: *mut pubsub_broker, pattern: *const u8, len: usize, visit: pubsub_visit, data: *mut c_void);
    fn totals(broker: *mut pubsub_broker, out: *mut pubsub_totals);
    fn on_error(broker: *mut pubsub_broker, hook: pubsub_error_hook, data: *mut c_void, destroy: pubsub_destroy);
    /// The address of an atomic word that changes after every change of the routes. It is the same
    /// for every handle of one broker, and lives as long as any handle, client or backlog of it.
    fn generation(broker: *mut pubsub_broker, out: *mut *const u32);

    fn client_new(
        broker: *mut pubsub_broker,
        options: *const pubsub_mailbox_options,
        callback: pubsub_callback,
        data: *mut c_void,
        destroy: pubsub_destroy,
        out: *mut *mut pubsub_client,
    );
    fn mailbox_new(broker: *mut pubsub_broker, options: *const pubsub_mailbox_options, out: *mut *mut pubsub_client);
    fn client_close(client: *mut pubsub_client);
    fn client_free(client: *mut pubsub_client, wait: bool);
    /// All that `client_free` does for a callback, but the handle stays valid until that call.
    fn client_retire(client: *mut pubsub_client, wait: bool);
    fn subscribe(client: *mut pubsub_client, kind: c_int, name: *const u8, len: usize);
    fn unsubscribe(client: *mut pubsub_client, kind: c_int, name: *const u8, len: usize);
    fn unsubscribe_all(client: *mut pubsub_client, kind: c_int);
    fn client_names(client: *mut pubsub_client, kind: c_int, visit: pubsub_visit, data: *mut c_void);
    fn client_count(client: *mut pubsub_client, count: c_int);
    /// A timeout of -1 waits for ever.
    fn receive(client: *mut pubsub_client, timeout_ns: i64, out: *mut *mut pubsub_message, capacity: usize);
    fn client_fd(client: *mut pubsub_client);
    /// As [`Mailbox::set_waker`](crate::Mailbox::set_waker).
    fn client_set_waker(client: *mut pubsub_client, wake: Option<Thunk>, data: *mut c_void, destroy: pubsub_destroy);

    fn backlog_new(broker: *mut pubsub_broker, functions: *const HostFunctions, host: *mut c_void, out: *mut *mut pubsub_backlog);
    fn backlog_free(backlog: *mut pubsub_backlog);
    /// A client whose callback runs only inside this backlog's own calls, below.
    fn backlog_client_new(
        backlog: *mut pubsub_backlog,
        options: *const pubsub_mailbox_options,
        callback: pubsub_callback,
        data: *mut c_void,
        destroy: pubsub_destroy,
        out: *mut *mut pubsub_client,
    );
    /// A publish by the backlog's host. `note` and `nested` are those of [`Origin`](crate::delivery::Origin).
    fn backlog_publish(
        backlog: *mut pubsub_backlog,
        channel: *const u8,
        channel_len: usize,
        data: *const u8,
        data_len: usize,
        note: usize,
        nested: bool,
    );
    /// Runs the callbacks of the publishes that were made with `nested`.
    fn backlog_run_nested(backlog: *mut pubsub_backlog);
    /// Runs about `most` callbacks. Returns 1 if more are waiting.
    fn backlog_drain(backlog: *mut pubsub_backlog, most: usize);
    /// Visits the channel's receivers while they are this backlog's. Returns 1 if all of them are.
    fn backlog_resolve(backlog: *mut pubsub_backlog, channel: *const u8, len: usize, visit: VisitReceiver, visitor: *mut c_void);
    /// Adds publishes that the host delivered by itself to the totals.
    fn backlog_count(backlog: *mut pubsub_backlog, published: u64, matched: u64);

    /// Unless this fails, `answered` is called exactly once. With `waits` that is on this thread,
    /// before this returns. A timeout of -1 is for ever.
    fn ask(
        broker: *mut pubsub_broker,
        kind: c_int,
        channel: *const u8,
        channel_len: usize,
        data: *const u8,
        data_len: usize,
        timeout_ns: i64,
        waits: bool,
        answered: Answered,
        asker: *mut c_void,
    );
    fn on_status(broker: *mut pubsub_broker, hook: pubsub_status_hook, data: *mut c_void, destroy: pubsub_destroy);
    fn link_status(broker: *mut pubsub_broker);
    /// How many publishes the server has yet to acknowledge.
    fn link_pending(broker: *mut pubsub_broker);

    fn listen(
        broker: *mut pubsub_broker,
        address: *const c_char,
        options: *const pubsub_listen_options,
        out: *mut *mut pubsub_server,
        error: *mut c_char,
        error_size: usize,
    );
    fn server_port(server: *mut pubsub_server);
    fn server_totals(server: *mut pubsub_server, out: *mut pubsub_server_totals);
    fn server_close(server: *mut pubsub_server);
    fn server_free(server: *mut pubsub_server);
}

/// What a handle of this copy points to. Other copies read only the first field.
#[repr(C)]
pub(super) struct Handle<T> {
    table: &'static Table,
    pub value: T,
}

impl<T> Handle<T> {
    pub fn create<H>(value: T) -> *mut H {
        Box::into_raw(Box::new(Self { table: &OWN, value })).cast()
    }
}

/// The table of the copy that made `handle`, if it has an entry at `offset`.
///
/// # Safety
/// `handle` is null or a live handle of any copy.
#[inline(always)]
pub(crate) unsafe fn table_with<H>(handle: *mut H, offset: usize) -> Result<*const Table> {
    if handle.is_null() {
        return Err(Error::Invalid);
    }
    // SAFETY: a handle starts with its table, and a table with its magic and size.
    unsafe {
        let table = handle.cast::<*const Table>().read();
        if offset < (*table).size { Ok(table) } else { Err(Error::Unsupported) }
    }
}

/// Calls an entry of the table that the first argument leads to, and gives its code.
macro_rules! forward {
    ($name:ident($handle:expr $(, $argument:expr)* $(,)?)) => {
        match $crate::ffi::table::table_with($handle, std::mem::offset_of!($crate::ffi::table::Table, $name)) {
            Ok(table) => ((*table).$name)($handle $(, $argument)*),
            Err(error) => i64::from(error.code()),
        }
    };
}
pub(crate) use forward;
