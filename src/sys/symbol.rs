//! Finding a function that only some hosts have.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

/// The address of what the process exports under `name`, if anything.
pub(crate) fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name ends in a NUL, and the call only looks it up.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}
