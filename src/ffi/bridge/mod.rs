//! The safe types that the Python and Node bindings stand on.
//!
//! A [`Broker`] here is either this copy's or another loaded copy's, and the bindings cannot tell
//! which: every call goes through the function table of the copy that made it.

#![allow(dead_code, reason = "each binding uses a part")]

mod backlog;
mod broker;
mod client;
mod link;
#[cfg(feature = "server")]
mod server;
#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

pub(crate) use backlog::Backlog;
pub(crate) use broker::Broker;
pub(crate) use client::{Client, ClientId};
#[allow(unused_imports, reason = "each binding uses a part")]
pub(crate) use link::LinkState;
#[cfg(feature = "server")]
#[allow(unused_imports, reason = "only the bindings name it")]
pub(crate) use server::Server;

// The bindings import nothing else of the crate but its public items.
#[allow(unused_imports, reason = "each binding uses a part")]
pub(crate) use crate::{
    delivery::Host,
    ground::fork::ForkGeneration,
    ground::limits::{self, Limit},
    ground::{Deadline, Lock, Locked, Parker, ThreadId},
    routes::Kind,
    sys::{PollFlag, spawn, warn},
};

use super::types::*;
use crate::{Error, MailboxOptions, Overflow, Result};

/// A newer copy may have codes that this one has no name for.
#[inline]
fn check(code: i64) -> Result<usize> {
    usize::try_from(code).map_err(|_| Error::from_code(code).unwrap_or(Error::Unsupported))
}

/// Makes a call that fills an out-parameter.
fn create<T>(call: impl FnOnce(*mut *mut T) -> i64) -> Result<*mut T> {
    let mut out = std::ptr::null_mut();
    check(call(&mut out)).map(|_| out)
}

/// Makes a call that visits names.
fn collect(call: impl FnOnce(pubsub_visit, *mut c_void) -> i64) -> Result<Vec<Vec<u8>>> {
    unsafe extern "C-unwind" fn push(name: *const c_char, len: usize, names: *mut c_void) -> c_int {
        // SAFETY: the name is a slice, and `names` is the vector below.
        unsafe { (*names.cast::<Vec<Vec<u8>>>()).push(std::slice::from_raw_parts(name.cast(), len).to_vec()) };
        0
    }
    let mut names = Vec::new();
    check(call(Some(push), (&raw mut names).cast())).map(|_| names)
}

/// `None`, and what is too long to count, are for ever.
fn nanoseconds(timeout: Option<Duration>) -> i64 {
    timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(-1)
}

fn c_options(options: MailboxOptions, default: Overflow) -> pubsub_mailbox_options {
    pubsub_mailbox_options {
        size: size_of::<pubsub_mailbox_options>(),
        max_messages: options.max_messages,
        max_bytes: options.max_bytes,
        overflow: match options.overflow.unwrap_or(default) {
            Overflow::Disconnect => PUBSUB_OVERFLOW_DISCONNECT,
            Overflow::DropOldest => PUBSUB_OVERFLOW_DROP_OLDEST,
            Overflow::DropNewest => PUBSUB_OVERFLOW_DROP_NEWEST,
            Overflow::Block => PUBSUB_OVERFLOW_BLOCK,
        },
        block_timeout_ms: options.block_timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(-1),
    }
}
