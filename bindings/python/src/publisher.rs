//! The base class of `libpubsub.Broker`, which holds the one method that cannot afford a Python frame.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::args::Bytes;
use super::backlog::Backlog;
use super::errors::{OrRaise, error};
use super::listener::{Direct, Made};
use super::thread::Local;
use crate::Error;
use crate::ffi::bridge;

#[pyclass(frozen, subclass, module = "libpubsub._native")]
#[derive(Default)]
pub struct Publisher {
    backlog: OnceLock<Arc<bridge::Backlog>>,
    closed: AtomicBool,
}

#[pymethods]
impl Publisher {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    fn _start_publishing(&self, backlog: &Backlog) -> PyResult<()> {
        self.backlog.set(backlog.inner.clone()).map_err(|_| PyRuntimeError::new_err("the broker is already set up"))
    }

    fn _stop_publishing(&self) {
        self.closed.store(true, Relaxed);
    }

    /// Publish `data` (bytes, str or any buffer), and return how many subscriptions matched.
    ///
    /// On an embedded broker, the callbacks have run on this thread by the time it returns. Inside
    /// a callback, they run once the earlier messages have been delivered.
    fn publish(&self, py: Python<'_>, channel: &Bound<'_, PyAny>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let (channel, data) = (&Bytes::name(channel, "channel")?, &Bytes::payload(data)?);
        let Some(backlog) = self.backlog.get().filter(|_| !self.closed.load(Relaxed)) else {
            return Err(error(py, Error::Closed));
        };
        let direct = Direct { local: Local::get(), channel, data, made: Made::default() };
        let note = std::ptr::from_ref(&direct).expose_provenance();
        direct.local.run(py, true, || backlog.publish(channel.get(), data.get(), note, false))?.or_raise(py)
    }
}
