//! The one kind of lock in the core.

use std::ops::{Deref, DerefMut};

use super::fork::ForkGuard;
use super::primitives::{Mutex, MutexGuard};

/// A mutex that is never held across a `fork`. Its holder must not wait for anything but
/// another `Lock`, nor run or drop user code.
#[derive(Default)]
pub(crate) struct Lock<T>(Mutex<T>);

pub(crate) struct Locked<'a, T> {
    // Fields drop in order: unlock, then let `fork` go on.
    guard: MutexGuard<'a, T>,
    _guard: ForkGuard,
}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_, T> {
        let _guard = ForkGuard::enter();
        Locked { guard: self.0.lock(), _guard }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
