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
