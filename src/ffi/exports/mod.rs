//! The exported functions, in the header's order. Their comments are the header's.
//!
//! Each passes its arguments, unchecked, to the copy of the library that made the handle.

mod broker;
mod client;
mod link;
mod mailbox;
mod report;
mod server;

use std::ffi::{c_int, c_void};

use super::types::pubsub_destroy;
use crate::Error;
use crate::delivery::callback::UserData;

/// Makes a call that takes over `data`. With no handle it reaches no table, so this destroys the data.
unsafe fn handing_over<H>(
    handle: *mut H,
    data: *mut c_void,
    destroy: pubsub_destroy,
    call: impl FnOnce() -> i64,
) -> c_int {
    if handle.is_null() {
        // SAFETY: by the header.
        drop(unsafe { UserData::new(data, destroy) });
        return Error::Invalid.code();
    }
    call() as c_int
}
