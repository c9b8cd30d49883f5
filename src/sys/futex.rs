//! Sleeping until woken by a thread that must take no lock.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

/// Counts wake-ups. A sleeper reads the count, checks its condition, and sleeps only if the count is still the same.
#[derive(Default)]
pub(crate) struct Futex(AtomicU32);

impl Futex {
    pub fn count(&self) -> u32 {
        self.0.load(Acquire)
    }

    pub fn wake_all(&self) {
        self.0.fetch_add(1, Release);
        #[cfg(target_os = "linux")]
        self.call(libc::FUTEX_WAKE, i32::MAX as u32, None);
    }

    /// It may return early.
    #[cfg(target_os = "linux")]
    pub fn sleep(&self, count: u32, timeout: Option<Duration>) {
        let timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: timeout.subsec_nanos() as _,
        });
        self.call(libc::FUTEX_WAIT, count, timeout.as_ref());
    }

    #[cfg(target_os = "linux")]
    fn call(&self, operation: libc::c_int, value: u32, timeout: Option<&libc::timespec>) {
        let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the first pointer is to a word, and the second is null or to a timespec.
        unsafe {
            libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, timeout)
        };
    }

    /// Nothing wakes a sleeper here, so it looks again after a millisecond.
    #[cfg(not(target_os = "linux"))]
    pub fn sleep(&self, count: u32, timeout: Option<Duration>) {
        if self.count() == count {
            std::thread::sleep(timeout.unwrap_or(Duration::MAX).min(Duration::from_millis(1)));
        }
    }
}
