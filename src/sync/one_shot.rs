//! A result that one thread gives once, and others wait for.
//!
//! The standard library's channels and `OnceLock::wait` do not serve. On macOS they sleep on a semaphore that their
//! thread keeps, and that a forked child cannot use.

use super::lock::Lock;
use super::parker::{Deadline, Parker};

pub(crate) struct OneShot<T>(Lock<(Option<T>, Vec<Parker>)>);

impl<T: Clone> OneShot<T> {
    pub fn new() -> Self {
        Self(Lock::default())
    }

    pub fn set(&self, value: T) {
        let mut state = self.0.lock();
        state.0 = Some(value);
        let sleepers = std::mem::take(&mut state.1);
        drop(state);
        sleepers.iter().for_each(Parker::wake);
    }

    /// Returns `None` if the deadline comes first.
    pub fn wait(&self, deadline: Deadline) -> Option<T> {
        let parker = Parker::default();
        let mut state = self.0.lock();
        if state.0.is_none() {
            state.1.push(parker.clone());
            drop(state);
            parker.sleep_for_answer(deadline);
            state = self.0.lock();
        }
        state.0.clone()
    }
}
