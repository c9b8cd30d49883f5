//! The listener's entries in a copy that was built without it. The table is the same in every build.

use std::ffi::c_char;

use crate::ffi::args::ErrorText;
use crate::ffi::types::*;
use crate::{Error, Result};

pub unsafe fn listen(
    _: *mut pubsub_broker,
    _: *const c_char,
    _: *const pubsub_listen_options,
    _: *mut *mut pubsub_server,
    error: *mut c_char,
    error_size: usize,
) -> Result<usize> {
    // SAFETY: by the header.
    Err(unsafe { ErrorText::new(error, error_size) }.tell(&Error::Unsupported.into()))
}

pub unsafe fn server_port(_: *mut pubsub_server) -> Result<usize> {
    Err(Error::Unsupported)
}

pub unsafe fn server_totals(_: *mut pubsub_server, _: *mut pubsub_server_totals) -> Result<usize> {
    Err(Error::Unsupported)
}

pub use {server_port as server_close, server_port as server_free};
