//! Linux's unnamed memory, which its maker can seal against changes of size.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};

pub(super) fn open() -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("libpubsub", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

/// Forbids shrinking, further seals, and `more`.
pub(super) fn seal(fd: &OwnedFd, more: SealFlags) -> io::Result<()> {
    Ok(rustix::fs::fcntl_add_seals(fd, SealFlags::SHRINK | SealFlags::SEAL | more)?)
}

pub(super) fn can_shrink(fd: BorrowedFd<'_>) -> bool {
    !rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}
