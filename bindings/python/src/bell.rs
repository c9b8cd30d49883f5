//! Waking an event loop from any thread, through one descriptor however much it waits for.
//!
//! Invariant: while there are tokens, the descriptor is readable, or the loop's own thread is in a
//! publish that will answer them or make it so before any other Python code runs there.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::object::Object;
use super::thread::Local;
use crate::ground::fork::ForkGeneration;
use crate::ground::{Lock, ThreadId};
use crate::sys::PollFlag;

static ANSWER_NOW: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

pub struct Ringer {
    /// `None` only while it is dropped.
    flag: Lock<Option<PollFlag>>,
    tokens: Lock<Vec<usize>>,
    thread: ThreadId,
    epoch: ForkGeneration,
}

impl Ringer {
    fn ring(self: &Arc<Self>, token: usize) {
        self.tokens.lock().push(token);
        if self.thread != ThreadId::current() || !Local::get().defer(self) {
            self.raise();
        }
    }

    fn with_flag(&self, change: fn(&mut PollFlag)) {
        if self.epoch.is_current() {
            self.flag.lock().as_mut().map(change);
        }
    }

    pub fn raise(&self) {
        self.with_flag(PollFlag::raise);
    }

    /// Saves the loop a turn and two system calls, if the publisher is one of its tasks.
    pub fn answer_now(&self, py: Python<'_>) -> PyResult<()> {
        let answered = ANSWER_NOW.get(py).map(|answer| Object::call(py, answer, [])).transpose();
        if !self.tokens.lock().is_empty() {
            self.raise();
        }
        answered.map(drop)
    }
}

impl Drop for Ringer {
    fn drop(&mut self) {
        // A forked child may have closed the descriptor and reused its number.
        if !self.epoch.is_current() {
            std::mem::forget(self.flag.lock().take());
        }
    }
}

#[pyclass(frozen, module = "libpubsub._native")]
pub struct Bell(Arc<Ringer>);

#[pymethods]
impl Bell {
    /// `answer_now()` takes the tokens of the calling task's loop, if there is one.
    #[new]
    fn new(py: Python<'_>, answer_now: Py<PyAny>) -> PyResult<Self> {
        ANSWER_NOW.get_or_init(py, || answer_now);
        let (flag, tokens) = (Lock::new(Some(PollFlag::new()?)), Lock::default());
        Ok(Self(Arc::new(Ringer { flag, tokens, thread: ThreadId::current(), epoch: ForkGeneration::current() })))
    }

    fn fileno(&self) -> Option<i32> {
        self.0.flag.lock().as_ref().map(PollFlag::fd)
    }

    /// The tokens that it was rung with since the last call.
    fn take(&self) -> Vec<usize> {
        self.0.with_flag(PollFlag::lower);
        std::mem::take(&mut self.0.tokens.lock())
    }
}

/// The event loops that wait for one thing. Each is told once.
#[derive(Default)]
pub struct Watchers(Lock<Vec<(Arc<Ringer>, usize)>>);

impl Watchers {
    pub fn add(&self, bell: &Bell, token: usize) {
        self.remove(bell);
        self.0.lock().push((bell.0.clone(), token));
    }

    pub fn remove(&self, bell: &Bell) {
        self.0.lock().retain(|(ringer, _)| !Arc::ptr_eq(ringer, &bell.0));
    }

    pub fn ring(&self) {
        let watchers = std::mem::take(&mut *self.0.lock());
        watchers.iter().for_each(|(ringer, token)| ringer.ring(*token));
    }
}
