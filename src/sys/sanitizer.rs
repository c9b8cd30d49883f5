//! ThreadSanitizer's interface, in a program that was built with it.
//!
//! The sanitizer sees none of this library's atomics, and so none of its ordering. But it does see its
//! calls of `malloc`, `memcpy` and `free`. So those are hidden from it, and it is told instead of the
//! order that a program may rely on.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};

type Mark = Option<unsafe extern "C" fn(address: *const c_void)>;
type Switch = Option<unsafe extern "C" fn(file: *const c_char, line: c_int)>;

/// The sanitizer's functions. Without it each is `None`.
#[repr(C)]
struct Runtime {
    acquire: Mark,
    release: Mark,
    begin_ignoring: Switch,
    end_ignoring: Switch,
}

/// The linker or the loader fills in weak references, which only assembly can make.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"), not(pubsub_sanitized)))]
#[inline(always)]
fn runtime() -> &'static Runtime {
    unsafe extern "C" {
        safe static pubsub_tsan_runtime: Runtime;
    }
    &pubsub_tsan_runtime
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"), not(pubsub_sanitized)))]
std::arch::global_asm!(
    ".weak __tsan_acquire, __tsan_release, AnnotateIgnoreWritesBegin, AnnotateIgnoreWritesEnd",
    ".pushsection .data.rel.ro.pubsub_tsan_runtime, \"aw\"",
    ".weak pubsub_tsan_runtime",
    ".hidden pubsub_tsan_runtime",
    ".balign 8",
    "pubsub_tsan_runtime:",
    ".quad __tsan_acquire, __tsan_release, AnnotateIgnoreWritesBegin, AnnotateIgnoreWritesEnd",
    ".popsection",
);

/// A library that is itself built with the sanitizer has nothing to hide or to tell.
#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"), not(pubsub_sanitized))))]
#[inline(always)]
fn runtime() -> &'static Runtime {
    &Runtime { acquire: None, release: None, begin_ignoring: None, end_ignoring: None }
}

thread_local! {
    static IS_HIDDEN: Cell<bool> = const { Cell::new(false) };
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

#[inline(always)]
pub(crate) fn is_present() -> bool {
    runtime().acquire.is_some()
}

/// What a thread did before its `release` of a token happens before what another does after its `acquire`.
#[repr(align(8))]
pub(crate) struct Token(#[expect(dead_code, reason = "it gives each token an address of its own")] Cell<u8>);

// SAFETY: only its address is used.
unsafe impl Sync for Token {}

impl Token {
    pub const fn new() -> Self {
        Self(Cell::new(0))
    }

    pub fn acquire(&self) {
        self.mark(runtime().acquire);
    }

    pub fn release(&self) {
        self.mark(runtime().release);
    }

    fn mark(&self, mark: Mark) {
        if let Some(mark) = mark {
            // SAFETY: both functions take any address, and do not read it.
            unsafe { mark(std::ptr::from_ref(self).cast()) };
        }
    }
}

/// Whether this thread's reads and writes are hidden, until this is dropped.
pub(crate) struct Hidden {
    before: bool,
}

impl Hidden {
    pub fn set(is_hidden: bool) -> Self {
        Self { before: switch(is_hidden) }
    }

    /// For the whole life of a thread that the library started.
    pub(super) fn own_thread() -> Self {
        IS_OURS.set(true);
        Self::set(true)
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        switch(self.before);
    }
}

/// Returns the state before.
fn switch(is_hidden: bool) -> bool {
    let before = IS_HIDDEN.replace(is_hidden);
    let function = if is_hidden { runtime().begin_ignoring } else { runtime().end_ignoring };
    if let Some(function) = function.filter(|_| before != is_hidden) {
        // SAFETY: both take a file's name and a line, and an end follows only a beginning.
        unsafe { function(c"libpubsub".as_ptr(), 0) };
    }
    before
}

/// Whether the library started this thread.
pub(crate) fn is_own_thread() -> bool {
    IS_OURS.get()
}
