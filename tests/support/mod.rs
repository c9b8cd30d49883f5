//! A real Redis server to test against, and a raw connection to anything that speaks its protocol.

// Every test file compiles its own copy of this module and uses a different part of it.
#![allow(dead_code, unused_imports)]

mod resp;
mod scratch;
mod server;

pub use resp::{Connection, Reply};
pub use scratch::Scratch;
pub use server::RedisServer;
