use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;
use std::time::Duration;

use super::handing_over;
use crate::ffi::args::{self, ErrorText};
use crate::ffi::table::{self, Handle, boundary, forward};
use crate::ffi::types::*;
use crate::{Broker, ConnectOptions, Error, Failure, Result};

unsafe fn connect_options(options: *const pubsub_connect_options) -> Result<ConnectOptions> {
    if options.is_null() {
        return Ok(ConnectOptions::new());
    }
    // SAFETY: by the header.
    let options = unsafe { args::read_sized(options) }?;
    if options.reserved != 0 {
        return Err(Error::Unsupported);
    }
    let time = |ms: c_int| args::timeout(ms.into(), Duration::from_millis).map(|time| time.unwrap_or(Duration::MAX));
    // SAFETY: by the header.
    let ca_file = (!options.ca_file.is_null()).then(|| unsafe { CStr::from_ptr(options.ca_file) });
    Ok(ConnectOptions {
        timeout: time(options.timeout_ms)?,
        ca_file: ca_file.map(|path| OsStr::from_bytes(path.to_bytes()).into()),
        heartbeat: time(options.heartbeat_ms)?,
        max_buffered_bytes: options.max_buffered_bytes,
        close_timeout: time(options.close_timeout_ms)?,
    })
}

/// Makes a broker whose messages go through a Redis or Valkey server, or for "memory://" an embedded
/// one. `url` is NUL-terminated: redis://[[user]:password@]host[:port], the same with rediss:// for
/// TLS, or unix:///path[?user=...&pass=...]. `options` may be NULL.
///
/// The first connection is made before this returns; after an outage the broker connects again by
/// itself. On such a broker pubsub_publish only queues, and callbacks run on one delivery thread.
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
    // SAFETY: by the header.
    let connect = || unsafe {
        if url.is_null() || out.is_null() {
            return Err(Error::Invalid.into());
        }
        let url = CStr::from_ptr(url).to_str().map_err(|_| Failure::new(Error::Address, "the URL is not UTF-8"))?;
        out.write(Handle::create(Broker::connect_with(url, connect_options(options)?)?));
        Ok(0)
    };
    // SAFETY: by the header.
    let error = unsafe { ErrorText::new(error, error_size) };
    boundary(|| connect().map_err(|failure| error.tell(&failure))) as c_int
}

/// Makes a request and waits for its answer.
unsafe fn ask(
    broker: *mut pubsub_broker,
    kind: c_int,
    (channel, channel_len): (*const u8, usize),
    (data, data_len): (*const u8, usize),
    timeout_ms: c_int,
    error: ErrorText,
) -> i64 {
    unsafe extern "C-unwind" fn keep(answer: *mut c_void, code: i64, text: *const u8, len: usize) {
        // SAFETY: it is the pair below, and the text is a slice.
        let ((kept, error), text) =
            unsafe { (&mut *answer.cast::<(i64, ErrorText)>(), std::slice::from_raw_parts(text, len)) };
        *kept = code;
        if code < 0 {
            error.write(&String::from_utf8_lossy(text));
        }
    }
    let timeout_ns = i64::from(timeout_ms) * if timeout_ms > 0 { 1_000_000 } else { 1 };
    let mut answer = (0, error);
    let asker = (&raw mut answer).cast();
    // SAFETY: by the header, and the answer comes before the call returns.
    match unsafe { forward!(ask(broker, kind, channel, channel_len, data, data_len, timeout_ns, true, keep, asker)) } {
        0 => answer.0,
        code => {
            answer.1.tell(&Error::from_code(code).unwrap_or(Error::Unsupported).into());
            code
        }
    }
}

/// Waits until the server has acknowledged every earlier publish and change of subscription. By then
/// the broker's own messages are in its mailboxes, or wait for its callbacks. -1 waits for ever.
///
/// It fails if anything was refused, or lost to an outage, that no earlier flush has told of. `error`
/// is as in pubsub_broker_connect. On an embedded broker it returns 0 at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_flush(
    broker: *mut pubsub_broker,
    timeout_ms: c_int,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    // SAFETY: by the header.
    unsafe {
        ask(broker, table::FLUSH, (null(), 0), (null(), 0), timeout_ms, ErrorText::new(error, error_size)) as c_int
    }
}

/// Publishes, waits for the server, and returns its count of the subscriptions that matched. After
/// PUBSUB_ERR_TIMEOUT the message may still be sent. On an embedded broker this is pubsub_publish.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_publish_confirmed(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    data: *const c_void,
    data_len: usize,
    timeout_ms: c_int,
    error: *mut c_char,
    error_size: usize,
) -> i64 {
    let (channel, data) = ((channel.cast(), channel_len), (data.cast(), data_len));
    // SAFETY: by the header.
    unsafe { ask(broker, table::PUBLISH, channel, data, timeout_ms, ErrorText::new(error, error_size)) }
}

/// Sets the hook that hears when the link breaks and when it is back. With none, or NULL, an outage
/// goes to the error hook. `destroy` is as in pubsub_broker_on_error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_on_status(
    broker: *mut pubsub_broker,
    hook: pubsub_status_hook,
    user_data: *mut c_void,
    destroy: pubsub_destroy,
) -> c_int {
    // SAFETY: by the header.
    unsafe { handing_over(broker, user_data, destroy, || forward!(on_status(broker, hook, user_data, destroy))) }
}

/// Returns the broker's PUBSUB_STATUS_*.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_status(broker: *mut pubsub_broker) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(link_status(broker)) as c_int }
}
