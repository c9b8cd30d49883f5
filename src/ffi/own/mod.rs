//! This copy's entries of the table. Each only translates, and trusts what the header asks of C.

mod backlog;
mod broker;
mod client;
mod link;
#[cfg_attr(not(feature = "server"), path = "no_server.rs")]
mod server;

pub(super) use backlog::*;
pub(super) use broker::*;
pub(super) use client::*;
pub(super) use link::*;
pub(super) use server::*;
