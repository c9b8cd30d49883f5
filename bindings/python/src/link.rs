//! Connecting to a server, and waiting for its answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use super::args::{Bytes, duration};
use super::bell::{Bell, Watchers};
use super::errors::{OrRaise, error};
use super::handle::Handle;
use super::thread;
use crate::ffi::bridge::Broker;
use crate::ground::{Deadline, Lock, Parker};
use crate::{ConnectOptions, Error, Failure};

/// A result that another thread provides, for one thread or event loop to wait for.
struct Slot<T> {
    result: Lock<Option<Result<T, Failure>>>,
    parker: Parker,
    watchers: Watchers,
}

impl<T: Send> Slot<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self { result: Lock::default(), parker: Parker::default(), watchers: Watchers::default() })
    }

    fn fill(&self, result: Result<T, Failure>) {
        *self.result.lock() = Some(result);
        self.parker.wake();
        self.watchers.ring();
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
pub(super) fn connect(
    py: Python<'_>,
    url: String,
    timeout: f64,
    ca_file: Option<PathBuf>,
    heartbeat: f64,
    max_buffered_bytes: usize,
    close_timeout: f64,
) -> PyResult<Handle> {
    let options = ca_file.into_iter().fold(ConnectOptions::new(), ConnectOptions::ca_file);
    let options = options.timeout(duration(timeout)).heartbeat(duration(heartbeat));
    let options = options.max_buffered_bytes(max_buffered_bytes).close_timeout(duration(close_timeout));
    if url.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("memory")) {
        return Broker::connect(&url, options).map(Handle::from).or_raise(py);
    }
    // Another thread does the waiting, so that this one can answer Ctrl-C.
    let slot = Slot::new();
    let own = slot.clone();
    let connect = move || own.fill(Broker::connect(&url, options));
    crate::sys::spawn("pubsub-connect", connect).map_err(|_| error(py, Error::System))?;
    slot.wait(py).map(Handle::from)
}

/// What the server will say to one request.
#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Answer(Arc<Slot<usize>>);

impl Answer {
    fn of(request: impl FnOnce(Box<dyn FnOnce(Result<usize, Failure>) + Send>)) -> Self {
        let slot = Slot::new();
        let own = slot.clone();
        request(Box::new(move |result| own.fill(result)));
        Self(slot)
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

    fn watch(&self, bell: &Bell, token: usize) {
        self.0.watchers.add(bell, token);
        if self.0.result.lock().is_some() {
            self.0.watchers.ring();
        }
    }

    fn unwatch(&self, bell: &Bell) {
        self.0.watchers.remove(bell);
    }
}
