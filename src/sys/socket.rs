//! What the system knows of a socket.

use std::os::fd::AsRawFd;

/// Whether a TCP peer has yet to acknowledge something that was written to `socket`.
pub(crate) fn has_unsent_bytes(socket: &impl AsRawFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer, to a live one.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes > 0
}
