//! What carries a broker's messages beyond its process.

#[cfg(feature = "ipc")]
mod bus;
mod connect;
#[cfg(feature = "redis")]
mod link;
mod memory;
#[cfg(any(feature = "ipc", feature = "redis"))]
pub(crate) mod notices;
pub(crate) mod options;
#[cfg(any(feature = "ipc", pubsub_model))]
pub(crate) mod positions;
#[cfg(any(feature = "redis", feature = "server"))]
mod runtime;
#[cfg(feature = "server")]
pub(crate) mod server;
