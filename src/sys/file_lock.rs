//! Locks on files, which end with their process.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens or makes a private file, never through a symbolic link, and locks it until it is closed.
/// `None` if somebody else has it locked.
pub(crate) fn open_and_try_lock(path: &Path) -> io::Result<Option<File>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).custom_flags(flags).open(path)?;
    // SAFETY: the call takes no pointer, and the descriptor is open.
    if unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } == 0 {
        return Ok(Some(file));
    }
    let cause = io::Error::last_os_error();
    if cause.kind() == ErrorKind::WouldBlock { Ok(None) } else { Err(cause) }
}
