//! Redis's publish/subscribe inside your own process.

mod error;
mod limits;
mod os;
mod reclaim;
mod sync;
mod table;

pub use error::{Error, Failure, Result};
pub use limits::{MAX_CHANNEL_LEN, MAX_PATTERN_LEN, MAX_PAYLOAD_LEN};
