//! The C ABI.
//!
//! A process may hold several copies of this library, and two copies cannot share a lock. So every
//! handle starts with a pointer to the [`table`] of the copy that made it. The `exports` only
//! forward through that table, and `own` fills this copy's table with translations to the Rust API.

#![allow(non_camel_case_types, reason = "the names are C's")]

mod args;
#[cfg(any(test, feature = "pyo3", feature = "napi"))]
pub(crate) mod bridge;
mod exports;
mod own;
pub(crate) mod table;
pub(crate) mod types;
