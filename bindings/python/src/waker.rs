//! Waking an event loop from any thread, through one descriptor however much it waits for.
//!
//! Invariant: while there are tokens, the descriptor is readable, or the loop's own thread is in a
//! publish that will answer them or make it so before any other Python code runs there.

use std::sync::Arc;

use pyo3::prelude::*;

use super::object::Object;
use crate::ffi::bridge::{ForkGeneration, Lock, PollFlag, ThreadId};

/// What a [`LoopWaker`] shares with those who wake it.
pub(super) struct WakerState {
    /// `None` only while it is dropped.
    flag: Lock<Option<PollFlag>>,
    /// Each stands for something that the loop waits for, and that may be ready.
    pub tokens: Lock<Vec<usize>>,
    /// The thread of an asyncio loop, and the function that takes its tokens there.
    answer_now: Option<(ThreadId, Py<PyAny>)>,
    made_in: ForkGeneration,
}

impl WakerState {
    fn with_flag(&self, change: fn(&mut PollFlag)) {
        if self.made_in.is_current() {
            self.flag.lock().as_mut().map(change);
        }
    }

    pub fn raise(&self) {
        self.with_flag(PollFlag::raise);
    }

    pub fn can_answer_now(&self) -> bool {
        self.answer_now.as_ref().is_some_and(|(thread, _)| *thread == ThreadId::current())
    }

    /// Saves the loop a turn and two system calls, if the publisher is one of its tasks.
    pub fn answer_now(&self, py: Python<'_>) -> PyResult<()> {
        let answered = self.answer_now.as_ref().map(|(_, answer)| Object::call(py, answer, [])).transpose();
        if !self.tokens.lock().is_empty() {
            self.raise();
        }
        answered.map(drop)
    }
}

impl Drop for WakerState {
    fn drop(&mut self) {
        // A forked child may have closed the descriptor and reused its number.
        if !self.made_in.is_current() {
            std::mem::forget(self.flag.lock().take());
        }
    }
}

#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct LoopWaker(pub Arc<WakerState>);

#[pymethods]
impl LoopWaker {
    /// `answer_now()` takes the tokens of the calling task's loop, if there is one.
    #[new]
    fn new(answer_now: Option<Py<PyAny>>) -> PyResult<Self> {
        let answer_now = answer_now.map(|answer| (ThreadId::current(), answer));
        let (flag, tokens) = (Lock::new(Some(PollFlag::new()?)), Lock::default());
        Ok(Self(Arc::new(WakerState { flag, tokens, answer_now, made_in: ForkGeneration::current() })))
    }

    fn fileno(&self) -> Option<i32> {
        self.0.flag.lock().as_ref().map(PollFlag::fd)
    }

    /// The tokens that it was woken with since the last call.
    fn take(&self) -> Vec<usize> {
        self.0.with_flag(PollFlag::lower);
        std::mem::take(&mut self.0.tokens.lock())
    }
}
