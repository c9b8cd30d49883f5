//! The event loops that wait for one thing.

use std::sync::Arc;

use super::thread::Local;
use super::waker::{LoopWaker, WakerState};
use crate::ffi::bridge::Lock;

/// Each loop is woken once, with the token that it gave.
#[derive(Default)]
pub(super) struct Watchers(Lock<Vec<(Arc<WakerState>, usize)>>);

impl Watchers {
    pub fn add(&self, waker: &LoopWaker, token: usize) {
        self.remove(waker);
        self.0.lock().push((waker.0.clone(), token));
    }

    pub fn remove(&self, waker: &LoopWaker) {
        self.0.lock().retain(|(other, _)| !Arc::ptr_eq(other, &waker.0));
    }

    pub fn wake(&self) {
        let watchers = std::mem::take(&mut *self.0.lock());
        for (waker, token) in watchers {
            waker.tokens.lock().push(token);
            if !waker.can_answer_now() || !Local::get().defer(&waker) {
                waker.raise();
            }
        }
    }
}
