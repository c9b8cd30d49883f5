//! Redis's publish/subscribe inside your own process.
