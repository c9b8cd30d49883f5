//! What the system knows of a socket.

use std::os::fd::AsRawFd;

/// Whether a TCP peer has yet to acknowledge something that was written to `socket`.
pub(crate) fn has_unsent_bytes(socket: &impl AsRawFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // On macOS that request is for terminals only.
    #[cfg(not(target_vendor = "apple"))]
    // SAFETY: the request writes one integer, to a live one.
    unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes)
    };
    #[cfg(target_vendor = "apple")]
    // SAFETY: the pointers are to a live integer, and to its size.
    unsafe {
        let mut size = size_of_val(&bytes) as libc::socklen_t;
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_NWRITE, (&raw mut bytes).cast(), &mut size)
    };
    bytes > 0
}
