//! Rust's channels, as peers of the native benchmarks. Their loops are here, so no message crosses the C ABI.

mod broadcast;
mod crossbeam;

/// A payload travels by value, so nothing is allocated.
type Payload = [u8; 64];
