//! The fuzzer's way to the formats of requests. It is compiled into `request` under `cfg(fuzzing)` only.

use super::wire::{Standing, Trailer};
use crate::Broker;

impl Broker {
    /// Reads any bytes as a payload with a trailer, and as a server's entry. What is read is written back the same.
    pub fn fuzz_trailer(bytes: &[u8]) {
        if let Some((data, trailer)) = Trailer::split(bytes) {
            assert_eq!([data, &trailer.to_bytes()].concat(), bytes);
        }
        if let Some(standing) = Standing::from_bytes(bytes) {
            assert_eq!(Standing::from_bytes(&standing.to_bytes()), Some(standing));
        }
    }
}
