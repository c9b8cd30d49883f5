//! What carries a broker's messages beyond its process.

mod connect;
#[cfg(feature = "redis")]
mod link;
mod memory;
#[cfg(feature = "redis")]
mod notices;
pub(crate) mod options;
#[cfg(any(feature = "redis", feature = "server"))]
mod runtime;
#[cfg(feature = "server")]
pub(crate) mod server;
