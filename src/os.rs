//! The calls that differ between systems: Linux's own, each beside its portable alternative.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::LazyLock;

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

/// Has this thread call `last` when it ends, unless it ends by `exit`. A second call replaces the first.
pub(crate) fn at_thread_end(last: fn()) {
    unsafe extern "C" fn call(last: *mut libc::c_void) {
        // SAFETY: the key's value is the function stored below.
        unsafe { std::mem::transmute::<*mut libc::c_void, fn()>(last)() }
    }
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the pointer is to a key, and the library is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(call)) } == 0).then_some(key)
    });
    if let Some(key) = *KEY {
        // SAFETY: the key is never deleted.
        unsafe { libc::pthread_setspecific(key, last as *const libc::c_void) };
    }
}

/// A descriptor that polls as readable between [`raise`](Self::raise) and [`lower`](Self::lower).
/// Neither call blocks.
pub(crate) struct PollFlag {
    reader: File,
    /// The write end of a pipe. An eventfd is both ends.
    writer: Option<File>,
    raised: bool,
}

impl PollFlag {
    #[cfg(target_os = "linux")]
    pub fn new() -> io::Result<Self> {
        use std::os::fd::FromRawFd;
        // SAFETY: eventfd takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self { reader: unsafe { File::from_raw_fd(fd) }, writer: None, raised: false })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn new() -> io::Result<Self> {
        Self::on_pipe()
    }

    #[cfg(any(test, not(target_os = "linux")))]
    fn on_pipe() -> io::Result<Self> {
        use std::os::fd::OwnedFd;
        let (reader, writer) = io::pipe()?;
        // SAFETY: the descriptor is open, and F_SETFL takes no pointer.
        if unsafe { libc::fcntl(reader.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
        Ok(Self { reader: reader.into(), writer: Some(writer.into()), raised: false })
    }

    pub fn fd(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub fn raise(&mut self) {
        if !self.raised {
            let mut writer = self.writer.as_ref().unwrap_or(&self.reader);
            self.raised = writer.write(&1u64.to_ne_bytes()).is_ok();
        }
    }

    pub fn lower(&mut self) {
        if self.raised {
            // The read fails only if the user has read the descriptor, which lowers it too.
            let _ = self.reader.read(&mut [0; 8]);
            self.raised = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readable(flag: &PollFlag) -> bool {
        let mut poll = libc::pollfd { fd: flag.fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one pollfd.
        unsafe { libc::poll(&mut poll, 1, 0) == 1 }
    }

    #[test]
    fn both_kinds_of_flag_are_readable_only_while_raised() {
        for mut flag in [PollFlag::new().unwrap(), PollFlag::on_pipe().unwrap()] {
            assert!(!readable(&flag));
            flag.raise();
            flag.raise();
            assert!(readable(&flag));
            flag.lower();
            assert!(!readable(&flag));
        }
    }
}
