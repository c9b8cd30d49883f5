//! This interpreter's place in a broker, and what its delivery thread waits on.
//!
//! Invariant: other threads only add to [`HostState`] and wake its parker. They never touch Python.

use std::collections::VecDeque;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use super::errors::{OrRaise, exception};
use super::handle::Handle;
use super::object::{Kept, Object};
use super::thread::Local;
use crate::ffi::bridge::{self, Deadline, Host, Lock, Parker, warn};
use crate::{Error, Failure, Status};

/// How many callbacks run between two looks at the backlog.
const BATCH: usize = 1024;

/// How much news may wait for a delivery thread that is stuck in a callback.
const MAX_NEWS: usize = 4096;

/// What a link has to tell.
enum News {
    Failure(Failure),
    Status(Status, String),
}

impl News {
    /// What a broker with no hook does. Others may go on using one after Python has let go of it.
    fn warn(self) {
        match self {
            Self::Failure(failure) => warn(format_args!("{failure}")),
            Self::Status(Status::Connected, _) => {}
            Self::Status(_, cause) => warn(format_args!("disconnected: {cause}")),
        }
    }
}

#[derive(Default)]
struct Untold {
    items: VecDeque<News>,
    /// How many older items were dropped for them.
    dropped: usize,
    /// Whether nobody is left to take them.
    is_deserted: bool,
}

#[derive(Default)]
struct HostState {
    news: Lock<Untold>,
    parker: Lock<Parker>,
    /// Who hears of losses, while a drain lasts.
    report: Lock<Option<Arc<Kept>>>,
}

fn tell(host: &Arc<HostState>, item: News) {
    let mut news = host.news.lock();
    if news.is_deserted {
        drop(news);
        return item.warn();
    }
    if news.items.len() == MAX_NEWS {
        news.items.pop_front();
        news.dropped += 1;
    }
    news.items.push_back(item);
    drop(news);
    host.wake();
}

impl Host for Arc<HostState> {
    fn wake(&self) {
        let parker = self.parker.lock().clone();
        parker.wake();
    }

    fn report(&self, failure: &Failure, again: bool) {
        // SAFETY: only `drain` leads here, on an attached thread.
        let py = unsafe { Python::assume_attached() };
        let Some(report) = self.report.lock().clone() else { return };
        let again = PyBool::new(py, again).to_owned().into_any();
        let reported = exception(py, failure).and_then(|loss| Object::call(py, &report, [&loss, again.as_unbound()]));
        if let Err(error) = reported {
            Local::get().interrupt(py, error);
        }
    }

    fn sleep(&self, sleep: &mut (dyn FnMut() + Send)) -> bool {
        // SAFETY: only `publish` and `drain` lead here, on an attached thread.
        let py = unsafe { Python::assume_attached() };
        Local::get().stop_deferring();
        py.detach(sleep);
        py.check_signals().map_err(|error| Local::get().interrupt(py, error)).is_ok()
    }
}

#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Backlog {
    pub inner: Arc<bridge::Backlog>,
    host: Arc<HostState>,
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let deserted = Untold { is_deserted: true, ..Untold::default() };
        let untold = std::mem::replace(&mut *self.host.news.lock(), deserted);
        untold.items.into_iter().for_each(News::warn);
    }
}

#[pymethods]
impl Backlog {
    #[new]
    fn new(py: Python<'_>, handle: &Handle) -> PyResult<Self> {
        let host = Arc::<HostState>::default();
        let inner = Arc::new(bridge::Backlog::new(&*handle.broker(py)?, host.clone()).or_raise(py)?);
        Ok(Self { inner, host })
    }

    /// Runs a batch of callbacks, after `report(error, again)` for any loss. Returns whether more wait.
    fn drain(&self, py: Python<'_>, report: Py<PyAny>) -> PyResult<bool> {
        let stale = self.host.report.lock().replace(Arc::new(report.into()));
        let more = Local::get().run(py, false, || self.inner.drain(BATCH));
        let report = self.host.report.lock().take();
        drop((stale, report));
        more
    }

    /// Has a link's failures, and with `status` its outages, wait for `take_news`.
    fn hear_link(&self, py: Python<'_>, handle: &Handle, status: bool) -> PyResult<()> {
        let (broker, host) = (handle.broker(py)?, self.host.clone());
        broker.on_error(move |failure| tell(&host, News::Failure(failure.clone())));
        if status {
            let host = self.host.clone();
            broker.on_status(move |status, cause| tell(&host, News::Status(status, cause.into())));
        }
        Ok(())
    }

    /// The oldest item: an exception, or `(status, cause)`.
    fn take_news(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let mut news = self.host.news.lock();
        let item = match std::mem::take(&mut news.dropped) {
            0 => news.items.pop_front(),
            dropped => {
                let text = format!("the hooks fell behind; reports dropped: {dropped}");
                Some(News::Failure(Failure::new(Error::Dropped, text)))
            }
        };
        drop(news);
        let convert = |item| match item {
            News::Failure(failure) => exception(py, &failure).map(Object::into_py),
            News::Status(Status::Connected, cause) => ("connected", cause).into_py_any(py),
            News::Status(_, cause) => ("disconnected", cause).into_py_any(py),
        };
        item.map(convert).transpose()
    }

    /// Sleeps until there may be something to drain, or until `wake`.
    fn wait(&self, py: Python<'_>) {
        let parker = self.host.parker.lock().clone();
        py.detach(|| parker.sleep(Deadline::NEVER));
    }

    fn wake(&self) {
        self.host.wake();
    }

    /// Prepares for a new delivery thread, which after a fork cannot use the old one's parker.
    fn reset(&self) {
        *self.host.parker.lock() = Parker::default();
    }
}
