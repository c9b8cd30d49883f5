//! This copy of the library: its table, and the calls that start from no handle.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "exports pass on the call's contract")]

use std::ffi::{c_char, c_int, c_void};
use std::panic::catch_unwind;

use super::args::{self, ErrorText, FromC, Out, boundary};
use super::backlog::*;
use super::broker::*;
use super::client::*;
use super::link::*;
use super::mailbox::*;
use super::options::*;
use super::ordering::ordered;
use super::server::*;
use super::sized::Stated;
use super::table::*;
use super::totals::*;
use super::types::*;
use crate::{ConnectOptions, Error, Failure};

/// The entries are private functions: the loader could rebind exported ones to another copy.
const ENTRIES: Table = own_table!();
pub(super) static OWN: Table = ENTRIES;
static WITHOUT_LISTENER: Table = without_listener(ENTRIES);

/// Makes an empty broker. It starts no thread and opens no descriptor.
/// Release the handle with pubsub_broker_free.
#[unsafe(no_mangle)]
pub extern "C" fn pubsub_broker_new() -> *mut pubsub_broker {
    ordered!(call(), new_broker(&OWN))
}

/// Makes an empty broker that cannot listen. A static link then leaves out the listener's code.
/// It is what pubsub_broker_new means if PUBSUB_NO_LISTENER is defined.
#[unsafe(no_mangle)]
pub extern "C" fn pubsub_broker_new_without_listener() -> *mut pubsub_broker {
    ordered!(call(), new_broker(&WITHOUT_LISTENER))
}

fn new_broker(table: &'static Table) -> *mut pubsub_broker {
    catch_unwind(|| Handle::create(table, crate::Broker::new())).unwrap_or(std::ptr::null_mut())
}

/// Makes a broker whose messages go through a Redis or Valkey server, or one that needs none. `url` is
/// NUL-terminated, and `options` may be NULL.
///
/// - memory:// is a new embedded broker. All who connect to memory://NAME share one.
/// - ipc://NAME or ipc:///directory is a member of a bus of this machine's processes.
/// - redis://[[user]:password@]host[:port], the same with rediss:// for TLS, unix:///path and
///   redis+sentinel://host:port,host:port/service are a server's.
///
/// Unless `no_wait` is set, the first connection is made before this returns. After an outage the broker
/// connects again by itself. On a server pubsub_publish only queues, and callbacks run on one delivery thread.
///
/// On failure, `error` gets the cause: NUL-terminated, cut to `error_size`, and never with the
/// password. `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_connect(
    url: *const c_char,
    options: *const pubsub_connect_options,
    out: *mut *mut pubsub_broker,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    let (url, options) = (FromC::from_c(url), Stated::from_c(options));
    let (out, error) = (Out::from_c(out), ErrorText::from_c((error, error_size)));
    let connect =
        || Ok(Handle::create(&OWN, crate::Broker::connect_with(args::address(url, "URL")?, options.read()?)?));
    ordered!(call(), boundary(|| out.fill(connect).map_err(|failure| error.tell(&failure)))) as c_int
}

/// Describes a return code. The text is static, and never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pubsub_strerror(code: i64) -> *const c_char {
    let other = if code < 0 { c"unknown error code" } else { c"success" };
    Error::from_code(code).map_or(other, Error::text).as_ptr()
}

/// The version of this copy of the library, such as "0.1.0". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn pubsub_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

impl From<crate::Broker> for Broker {
    fn from(own: crate::Broker) -> Self {
        // SAFETY: the handle is new, and lives until the result frees it.
        Self(unsafe { AnyHandle::new(Handle::create(&OWN, own)) }.expect("a box is not null"))
    }
}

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
}
