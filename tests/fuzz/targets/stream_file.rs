//! Whatever is in a stream's file, reading it ends without a panic. If its publishers were only killed, it gives
//! exactly what was kept, whether it was followed as it grew or opened at the end. The same input is tried as a
//! member's presence file.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    pubsub::Stream::fuzz_file(script);
    pubsub::Presence::fuzz_file(script);
});
