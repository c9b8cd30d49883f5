//! Starting our own threads, and hearing of the end of anybody's.

use std::io;
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::thread::JoinHandle;

/// Starts a thread that takes none of the host's signals. Every thread of ours starts here.
///
/// That includes SIGPIPE, so a write to a broken socket on such a thread only fails. Faults stay
/// unblocked: they belong to the thread that causes them, and the host's handlers expect them.
#[allow(dead_code, reason = "an embedded broker starts no thread")]
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: sigfillset initialises the first set, and pthread_sigmask the second.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        // The thread inherits the mask, so there is no moment at which it lacks it.
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let started = std::thread::Builder::new().name(name.into()).spawn(|| {
        let _hidden = super::sanitizer::Hidden::own_thread();
        work()
    });
    // SAFETY: the set was filled in above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    started
}

/// Has this thread call `last` when it ends, unless it ends by `exit`. A second call replaces the first.
pub(crate) fn at_thread_end(last: fn()) {
    /// # Safety
    /// `last` is a `fn()`.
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
