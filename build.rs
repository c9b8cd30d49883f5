//! Link arguments for the shared library, and which variant of `src/sys` is built.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("sanitizer=thread")) {
        println!("cargo::rustc-cfg=pubsub_sanitized");
    }

    // The switch is no flag of the compiler's, so that the dependencies need not be built again.
    println!("cargo::rerun-if-env-changed=PUBSUB_PORTABLE");
    let is_linux = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if !is_linux || env::var("PUBSUB_PORTABLE").is_ok_and(|switch| switch == "1") {
        println!("cargo::rustc-cfg=pubsub_portable");
    }

    // Under the C library's name, an interpreter's module would be taken for it by the loader. The name is not
    // given in the `-cdylib` form, which Cargo passes on to the libraries of dependent crates.
    let is_module = ["CARGO_FEATURE_PYO3", "CARGO_FEATURE_NAPI"].iter().any(|feature| env::var_os(feature).is_some());
    let major = env!("CARGO_PKG_VERSION_MAJOR");

    // Handles, fork handlers and thread-local destructors point into this code, so `dlclose` must leave it mapped.
    // Apple's loader does that for any library that has thread-local variables.
    if env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple") {
        if is_module {
            // The interpreter's functions are found when it loads the module.
            println!("cargo::rustc-link-arg-cdylib=-Wl,-undefined,dynamic_lookup");
        } else {
            println!("cargo::rustc-link-arg=-Wl,-install_name,@rpath/libpubsub.{major}.dylib");
        }
    } else if env::var_os("CARGO_CFG_UNIX").is_some() {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
        if !is_module {
            println!("cargo::rustc-link-arg=-Wl,-soname,libpubsub.so.{major}");
        }
    }
}
