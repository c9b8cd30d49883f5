//! Hints to the processor and the optimiser.

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct CachePadded<T>(pub T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Marks the branch that calls it as rare. Left to guess, the optimiser takes the usual publish, which
/// lies behind many tests, for cold code.
#[cold]
#[inline(always)]
pub(crate) fn rare() {}

/// How far a stream's writer prepares ahead. Its reader has last had those bytes in its cache, and the fence or the
/// unlocking after a write would wait for them to come back.
pub(crate) const LOOK_AHEAD: usize = 512;

/// Asks the processor to fetch two cache lines from `start`, which are soon to be written.
#[inline(always)]
pub(crate) fn prepare_to_write(start: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) start, options(nostack, readonly, preserves_flags));
    }
    let _ = start;
}

/// Asks the processor to fetch `value`, and does not wait for it.
#[inline(always)]
pub(crate) fn prepare_to_read<T>(value: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prefetcht0 [{0}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
    let _ = value;
}
