//! The C ABI, and the [`bridge`] that the bindings stand on.
//!
//! A process may hold several copies of this library, and two copies cannot share a lock. So every
//! handle starts with a pointer to the [`table`] of the copy that made it, and every call goes through
//! that. The module of each object holds all three sides of its calls:
//!
//! - the exported `pubsub_*` functions, whose comments are the header's;
//! - this copy's entries of the table, which are safe functions;
//! - the bridge's methods.
//!
//! # Safety
//! Every exported function and every entry of the table has this contract, *the call's contract*:
//!
//! 1. A handle is null, or was made by some copy and is not freed. No other thread frees it meanwhile.
//! 2. Any other pointer is null, or valid during the call: for the length that follows it, for the size
//!    that its struct starts with, up to its NUL if it is text with no length, or else for one value.
//! 3. A function that is given with data may be called with that data as its type's comment says, and
//!    on any thread if a destructor comes with it.
//!
//! An exported function only passes its arguments on, under the same contract, so it has no `unsafe`
//! block. They become Rust's values in [`args::FromC`].

#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(dead_code, reason = "some constants are only for C, and each binding uses a part of the bridge")]

mod args;
mod callbacks;
mod options;
mod ordering;
mod sized;
mod table;
mod totals;
mod types;

// The objects, in the header's order.
mod own;

mod broker;

mod client;

mod mailbox;

mod link;

mod server;

mod backlog;

#[cfg(any(test, feature = "pyo3", feature = "napi"))]
pub(crate) mod bridge;
#[cfg(test)]
mod tests;
