//! Loom's atomics, which here also fail the model if they are used after being dropped.
//!
//! Every table, list, topic and subscription holds one, so this finds a use after free of any of them.

use std::sync::atomic::Ordering::{self, Relaxed};

use loom::sync::atomic as loom_atomic;
pub(crate) use loom_atomic::fence;

pub(crate) use super::membarrier::compiler_fence;

/// It is read after its owner is freed, which the quarantine allows.
#[derive(Default)]
struct Dropped(std::sync::atomic::AtomicBool);

impl Dropped {
    #[track_caller]
    fn deny(&self) {
        assert!(!self.0.load(Relaxed), "use after free");
    }
}

/// Makes loom try steps in both orders, and orders no memory.
///
/// Loom remembers only the last access to an atomic. So when the writer loads and then stores, its
/// own load hides a publisher's, and without this the race is never run the other way round.
#[derive(Default)]
struct Conflict(loom::sync::Condvar);

impl Conflict {
    fn join(&self) {
        self.0.notify_one();
    }
}

macro_rules! atomic {
    ($name:ident $(<$pointee:ident>)?, $value:ty) => {
        pub(crate) struct $name$(<$pointee>)? {
            atomic: loom_atomic::$name$(<$pointee>)?,
            loads: Conflict,
            dropped: Dropped,
        }

        impl$(<$pointee>)? $name$(<$pointee>)? {
            pub fn new(value: $value) -> Self {
                Self { atomic: loom_atomic::$name::new(value), loads: Conflict::default(), dropped: Dropped::default() }
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                self.loads.join();
                // Other threads run inside these calls, so the check comes after it.
                let value = self.atomic.load(order);
                self.dropped.deny();
                value
            }
        }

        impl$(<$pointee>)? std::ops::Deref for $name$(<$pointee>)? {
            type Target = loom_atomic::$name$(<$pointee>)?;

            #[track_caller]
            fn deref(&self) -> &Self::Target {
                self.dropped.deny();
                &self.atomic
            }
        }

        impl$(<$pointee>)? Drop for $name$(<$pointee>)? {
            fn drop(&mut self) {
                // The store makes loom try this drop before each load that races with it.
                self.atomic.store(Default::default(), Relaxed);
                self.dropped.0.store(true, Relaxed);
            }
        }

        impl$(<$pointee>)? From<$value> for $name$(<$pointee>)? {
            fn from(value: $value) -> Self {
                Self::new(value)
            }
        }

        impl$(<$pointee>)? Default for $name$(<$pointee>)? {
            fn default() -> Self {
                Self::new(Default::default())
            }
        }
    };
}

atomic!(AtomicBool, bool);
atomic!(AtomicU8, u8);
atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);
atomic!(AtomicUsize, usize);
atomic!(AtomicPtr<T>, *mut T);

impl<T> AtomicPtr<T> {
    /// Loom can lend no reference to its value, and the library only reads through this one.
    pub fn get_mut(&mut self) -> Box<*mut T> {
        // An update sees the newest value, as an owner would, where a load may not.
        Box::new(self.atomic.fetch_update(Relaxed, Relaxed, Some).unwrap())
    }
}
