//! The base class of `libpubsub.Broker`: `publish`, which cannot afford a Python frame, and the plain queries.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::args::{Bytes, new_strs};
use super::backlog::Backlog;
use super::callback::Direct;
use super::errors::{OrRaise, error};
use super::handle::Handle;
use super::message::Objects;
use super::thread::Local;
use crate::Error;
use crate::ffi::bridge::{self, LinkState};

#[pyclass(frozen, subclass, module = "libpubsub._native")]
#[derive(Default)]
pub(super) struct BaseBroker {
    parts: OnceLock<(Arc<bridge::Backlog>, Py<Handle>)>,
    closed: AtomicBool,
}

impl BaseBroker {
    fn broker(&self, py: Python<'_>) -> PyResult<Arc<bridge::Broker>> {
        self.parts.get().ok_or(Error::Closed).or_raise(py)?.1.get().broker(py)
    }
}

#[pymethods]
impl BaseBroker {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    fn _start(&self, backlog: &Backlog, handle: Py<Handle>) -> PyResult<()> {
        let parts = (backlog.inner.clone(), handle);
        self.parts.set(parts).map_err(|_| PyRuntimeError::new_err("the broker is already set up"))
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
        let Some((backlog, _)) = self.parts.get().filter(|_| !self.closed.load(Relaxed)) else {
            return Err(error(py, Error::Closed));
        };
        let direct = Direct { local: Local::get(), channel, data, objects: Objects::default() };
        let note = std::ptr::from_ref(&direct).expose_provenance();
        direct.local.run(py, true, || backlog.publish(channel.get(), data.get(), note, false))?.or_raise(py)
    }

    /// The channels that have a subscriber, or those of them that match a Redis pattern.
    #[pyo3(signature = (pattern=None))]
    fn channels(&self, py: Python<'_>, pattern: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Py<PyAny>>> {
        let pattern = pattern.map(|pattern| Bytes::name(pattern, "pattern")).transpose()?;
        new_strs(py, self.broker(py)?.channels(pattern.as_ref().map(Bytes::get)))
    }

    /// How many clients are subscribed to the channel itself.
    fn numsub(&self, py: Python<'_>, channel: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.broker(py)?.numsub(Bytes::name(channel, "channel")?.get()).or_raise(py)
    }

    /// How many distinct patterns have a subscriber.
    fn numpat(&self, py: Python<'_>) -> PyResult<usize> {
        self.broker(py)?.numpat().or_raise(py)
    }

    /// "embedded", or for a broker that goes through a server, "connected" or "disconnected".
    #[getter]
    fn status(&self, py: Python<'_>) -> PyResult<&'static str> {
        Ok(match self.broker(py)?.link_state() {
            LinkState::Embedded => "embedded",
            LinkState::Connected => "connected",
            LinkState::Disconnected => "disconnected",
        })
    }
}
