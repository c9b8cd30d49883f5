use std::ffi::{CStr, c_char, c_int, c_void};

use super::handing_over;
use crate::ffi::table::forward;
use crate::ffi::types::*;
use crate::{Error, Message};

/// Sets the broker's error hook. With none, or NULL, each failure is a line on standard error.
/// `destroy` may be NULL. It runs once the hook is replaced or the broker closes, and the hook's
/// last call has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_on_error(
    broker: *mut pubsub_broker,
    hook: pubsub_error_hook,
    user_data: *mut c_void,
    destroy: pubsub_destroy,
) -> c_int {
    // SAFETY: by the header.
    unsafe { handing_over(broker, user_data, destroy, || forward!(on_error(broker, hook, user_data, destroy))) }
}

/// From inside a callback, tells the broker's error hook that it failed on `message`. The hook gets
/// PUBSUB_ERR_CALLBACK and `text`, which is NUL-terminated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_report_error(message: *const pubsub_message, text: *const c_char) -> c_int {
    if message.is_null() || text.is_null() {
        return Error::Invalid.code();
    }
    // SAFETY: by the header.
    unsafe { (*Message::around(message.cast())).report(CStr::from_ptr(text).to_bytes()) }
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
