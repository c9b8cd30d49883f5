//! Connecting to a server, and waiting for its answers.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::args::{Bytes, duration};
use super::errors::{OrRaise, error};
use super::handle::Handle;
use super::waker::LoopWaker;
use super::watchers::Watchers;
use super::{options, thread};
use crate::ffi::bridge::{Broker, Deadline, Lock, Parker, spawn};
use crate::{Error, Failure};

/// A result that another thread provides, for one thread or event loop to wait for.
struct OneShot<T> {
    result: Lock<Option<Result<T, Failure>>>,
    parker: Parker,
    watchers: Watchers,
}

impl<T: Send> OneShot<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self { result: Lock::default(), parker: Parker::default(), watchers: Watchers::default() })
    }

    fn fill(&self, result: Result<T, Failure>) {
        *self.result.lock() = Some(result);
        self.parker.wake();
        self.watchers.wake();
    }

    fn take(&self) -> Option<Result<T, Failure>> {
        self.result.lock().take()
    }

    /// Whoever fills it keeps the time.
    fn wait(&self, py: Python<'_>) -> PyResult<T> {
        loop {
            if let Some(result) = self.take() {
                return result.or_raise(py);
            }
            thread::wait(py, Duration::MAX, |timeout| {
                self.parker.sleep(Deadline::after(Some(timeout)));
                self.result.lock().is_some().then_some(())
            })?;
        }
    }
}

#[pyfunction]
pub(super) fn connect(py: Python<'_>, url: String, options: &Bound<'_, PyDict>) -> PyResult<Handle> {
    let options = options::connect(options)?;
    if url.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("memory")) {
        return Broker::connect(&url, options).map(Handle::from).or_raise(py);
    }
    // Another thread does the waiting, so that this one can answer Ctrl-C.
    let result = OneShot::new();
    let own = result.clone();
    let connect = move || own.fill(Broker::connect(&url, options));
    spawn("pubsub-connect", connect).map_err(|_| error(py, Error::System))?;
    result.wait(py).map(Handle::from)
}

/// What the server will say to one request.
#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Answer(Arc<OneShot<usize>>);

impl Answer {
    fn of(request: impl FnOnce(Box<dyn FnOnce(Result<usize, Failure>) + Send>)) -> Self {
        let answer = OneShot::new();
        let own = answer.clone();
        request(Box::new(move |result| own.fill(result)));
        Self(answer)
    }
}

#[pymethods]
impl Answer {
    #[staticmethod]
    fn to_flush(py: Python<'_>, handle: &Handle, timeout: f64) -> PyResult<Self> {
        let broker = handle.broker(py)?;
        Ok(Self::of(|done| broker.flush_then(duration(timeout), done)))
    }

    #[staticmethod]
    fn when_idle(py: Python<'_>, handle: &Handle, timeout: f64) -> PyResult<Self> {
        let broker = handle.broker(py)?;
        Ok(Self::of(|done| broker.when_idle(duration(timeout), done)))
    }

    #[staticmethod]
    fn to_publish(
        handle: &Handle,
        channel: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        timeout: f64,
    ) -> PyResult<Self> {
        let py = channel.py();
        let (channel, data, broker) = (Bytes::name(channel, "channel")?, Bytes::payload(data)?, handle.broker(py)?);
        Ok(Self::of(|done| broker.publish_confirmed_then(channel.get(), data.get(), duration(timeout), done)))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<usize> {
        self.0.wait(py)
    }

    fn poll(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.0.take().transpose().or_raise(py)
    }

    fn _watch(&self, waker: &LoopWaker, token: usize) {
        self.0.watchers.add(waker, token);
        if self.0.result.lock().is_some() {
            self.0.watchers.wake();
        }
    }

    fn _unwatch(&self, waker: &LoopWaker) {
        self.0.watchers.remove(waker);
    }
}
