//! Link arguments for the shared library, and whether it is built with ThreadSanitizer.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("sanitizer=thread")) {
        println!("cargo::rustc-cfg=pubsub_sanitized");
    }

    let is_elf = env::var_os("CARGO_CFG_UNIX").is_some()
        && env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor != "apple");
    if !is_elf {
        return;
    }

    // Handles, fork handlers and thread-local destructors point into this code, so `dlclose` must
    // leave it mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");

    // With a SONAME, an interpreter's module would be taken for the C library by the loader.
    let is_module = ["CARGO_FEATURE_PYO3", "CARGO_FEATURE_NAPI"].iter().any(|feature| env::var_os(feature).is_some());
    if !is_module {
        // Not the `-cdylib` form: Cargo passes that on to the libraries of dependent crates.
        let major = env!("CARGO_PKG_VERSION_MAJOR");
        println!("cargo::rustc-link-arg=-Wl,-soname,libpubsub.so.{major}");
    }
}
