//! Fencing other threads, so that they need no fence of their own.

/// Whether [`fence_all_threads`] works here. The first call registers the process for it.
#[cfg(target_os = "linux")]
pub(crate) fn can_fence_all_threads() -> bool {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
}

/// Runs a full memory fence on every thread of the process.
#[cfg(target_os = "linux")]
pub(crate) fn fence_all_threads() {
    let fenced = membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    assert!(fenced, "membarrier was allowed when the broker was made, and is now refused");
}

#[cfg(target_os = "linux")]
fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: membarrier takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn can_fence_all_threads() -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn fence_all_threads() {}
