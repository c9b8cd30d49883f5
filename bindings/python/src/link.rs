//! Connecting to a server, and waiting for its answers.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::args::{Bytes, duration};
use super::bell::PROGRESS;
use super::errors::{OrRaise, error};
use super::handle::Handle;
use super::subscriber::BaseSubscriber;
use super::waker::LoopWaker;
use super::watchers::Watchers;
use super::{options, thread};
use crate::ffi::bridge::{Broker, Deadline, Done, Lock, Parker, spawn};
use crate::{Error, Failure};

type Conversion = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub(super) enum Outcome {
    Count(usize),
    Broker(Broker),
    Other(Conversion),
}

/// A result that another thread provides, for one thread or event loop to wait for.
#[derive(Default)]
pub(super) struct OneShot {
    result: Lock<Option<Result<Outcome, Failure>>>,
    pub parker: Parker,
    watchers: Watchers,
}

impl OneShot {
    pub fn fill(&self, result: Result<Outcome, Failure>) {
        *self.result.lock() = Some(result);
        self.parker.wake();
        self.watchers.wake();
    }
}

/// What will come of one request: a count, a `Handle`, or what a stream has. Whoever answers it keeps the time.
#[pyclass(frozen, module = "libpubsub._native")]
#[derive(Default)]
pub(super) struct Answer(pub Arc<OneShot>);

impl Answer {
    /// An answer, and the function that gives it. `convert` runs on the thread that takes it, and never gives `None`.
    pub fn converted_by<T: Send + 'static>(
        convert: fn(Python<'_>, T) -> PyResult<Py<PyAny>>,
    ) -> (Self, impl FnOnce(Result<T, Failure>) + Send + 'static) {
        let own = Arc::<OneShot>::default();
        let later = move |value| Outcome::Other(Box::new(move |py| convert(py, value)));
        (Self(own.clone()), move |result| own.fill(result.map(later)))
    }

    pub fn of(request: impl FnOnce(Box<dyn FnOnce(Result<usize, Failure>) + Send>)) -> Self {
        let answer = Self::default();
        let own = answer.0.clone();
        request(Box::new(move |result| own.fill(result.map(Outcome::Count))));
        answer
    }
}

#[pymethods]
impl Answer {
    #[staticmethod]
    fn to_connect(py: Python<'_>, url: String, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (answer, options) = (Self::default(), options::connect(options)?);
        let is_embedded = url.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("memory"));
        let own = answer.0.clone();
        let connect = move || own.fill(Broker::connect(&url, options).map(Outcome::Broker));
        if is_embedded {
            connect();
        } else {
            // Another thread does the waiting, so that this one can answer Ctrl-C or run its loop.
            spawn("pubsub-connect", connect).map_err(|_| error(py, Error::System))?;
        }
        Ok(answer)
    }

    #[staticmethod]
    fn to_flush(py: Python<'_>, handle: &Handle, timeout: f64) -> PyResult<Self> {
        let broker = handle.broker(py)?;
        Ok(Self::of(|done| broker.flush_then(duration(timeout), done)))
    }

    #[staticmethod]
    fn to_flush_client(py: Python<'_>, subscriber: &BaseSubscriber, timeout: f64) -> PyResult<Self> {
        let client = subscriber.client().or_raise(py)?;
        Ok(Self::of(|done| client.flush_then(duration(timeout), done)))
    }

    #[staticmethod]
    fn when_idle(py: Python<'_>, handle: &Handle, timeout: f64) -> PyResult<Self> {
        let broker = handle.broker(py)?;
        Ok(Self::of(|done| broker.when_idle(duration(timeout), done)))
    }

    #[staticmethod]
    fn to_count(py: Python<'_>, handle: &Handle, channel: &Bound<'_, PyAny>, timeout: f64) -> PyResult<Self> {
        let (channel, broker) = (Bytes::name(channel, "channel")?, handle.broker(py)?);
        Ok(Self::of(|done| broker.count_then(channel.get(), duration(timeout), done)))
    }

    #[staticmethod]
    fn to_publish(
        owner: &Bound<'_, PyAny>,
        handle: &Handle,
        channel: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        timeout: f64,
    ) -> PyResult<Self> {
        let py = channel.py();
        let (channel, data, broker) =
            (Bytes::name(channel, "channel")?, Bytes::payload_for(owner, data)?, handle.broker(py)?);
        data.memory(py).inspect(|memory| memory.end());
        Ok(Self::of(|done| broker.publish_confirmed_then(channel.get(), data.get(), duration(timeout), done)))
    }

    /// The peers, as JSON.
    #[staticmethod]
    fn to_list_peers(py: Python<'_>, handle: &Handle, timeout: f64) -> PyResult<Self> {
        let (answer, give) = Self::converted_by(|py, json: String| json.into_py_any(py));
        handle.broker(py)?.peers_then(duration(timeout), Done::once(give));
        Ok(answer)
    }

    #[staticmethod]
    fn to_progress() -> Self {
        PROGRESS.listen()
    }

    /// Waits on this thread until `poll` has something to give, or `timeout` has passed.
    fn sleep(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let attempt = |timeout| {
            self.0.parker.sleep_for_answer(Deadline::after(Some(timeout)));
            self.0.result.lock().is_some().then_some(())
        };
        thread::wait(py, duration(timeout), attempt).map(drop)
    }

    fn poll(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let result = self.0.result.lock().take();
        let convert = |outcome| match outcome {
            Outcome::Count(count) => count.into_py_any(py),
            Outcome::Broker(broker) => Handle::from(broker).into_py_any(py),
            Outcome::Other(convert) => convert(py),
        };
        result.transpose().or_raise(py)?.map(convert).transpose()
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
