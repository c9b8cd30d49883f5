//! This interpreter's place in a broker, and what its delivery thread waits on.
//!
//! Invariant: other threads only add to [`HostState`] and wake those who wait for it. They never touch Python.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use super::errors::{OrRaise, exception};
use super::handle::Handle;
use super::object::{Kept, Object};
use super::thread::Local;
use super::waker::LoopWaker;
use super::watchers::Watchers;
use crate::ffi::bridge::{self, Deadline, Host, Lock, Parker, warn};
use crate::{Error, Failure, Status};

/// How many callbacks run between two looks at the backlog.
const BATCH: usize = 1024;

/// How much news may wait for a delivery thread that is stuck in a callback.
const MAX_NEWS: usize = 4096;

/// What a link, or a publisher that is not Python, has to tell.
enum News {
    Failure(Failure),
    Status(Status, String),
    /// For the `Broker` with this key alone.
    CutOff(u64, Failure),
}

impl News {
    /// What a broker with no hook does. Others may go on using one after Python has let go of it.
    fn warn(self) {
        match self {
            Self::Failure(failure) | Self::CutOff(_, failure) => warn(format_args!("{failure}")),
            Self::Status(Status::Connected, _) => {}
            Self::Status(_, cause) => warn(format_args!("disconnected: {cause}")),
        }
    }
}

#[derive(Default)]
struct Untold {
    /// Each with how many times in a row it came.
    items: VecDeque<(News, usize)>,
    /// How many older items were dropped for them.
    dropped: usize,
    /// Whether nobody is left to take them.
    is_deserted: bool,
}

#[derive(Default)]
struct HostState {
    news: Lock<Untold>,
    parker: Lock<Parker>,
    watchers: Watchers,
    wakes: AtomicU64,
    /// Who hears of losses, while a drain lasts.
    report: Lock<Option<Arc<Kept>>>,
}

fn tell(host: &Arc<HostState>, item: News) {
    let mut news = host.news.lock();
    if news.is_deserted {
        drop(news);
        return item.warn();
    }
    match (news.items.back_mut(), &item) {
        (Some((News::Failure(last), times)), News::Failure(new)) if last.text() == new.text() => *times += 1,
        _ => news.items.push_back((item, 1)),
    }
    if news.items.len() > MAX_NEWS {
        news.dropped += news.items.pop_front().map_or(0, |(_, times)| times);
    }
    drop(news);
    host.wake();
}

impl Host for Arc<HostState> {
    fn wake(&self) {
        self.wakes.fetch_add(1, SeqCst);
        let parker = self.parker.lock().clone();
        parker.wake();
        self.watchers.wake();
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

impl Backlog {
    /// What tells the `Broker` with the key `owner` that one of its clients has been cut off.
    pub fn cut_off_hook(&self, owner: u64) -> impl Fn(&Failure) + Send + Sync + use<> {
        let host = self.host.clone();
        move |failure| {
            if !Local::get().take_on_cut_off(owner, failure) {
                tell(&host, News::CutOff(owner, failure.clone()));
            }
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let deserted = Untold { is_deserted: true, ..Untold::default() };
        let untold = std::mem::replace(&mut *self.host.news.lock(), deserted);
        untold.items.into_iter().for_each(|(item, _)| item.warn());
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

    /// Runs or collects a batch of callbacks, after `report(error, again)` for any loss. It is called in
    /// `context`, which is empty. Returns whether it had any, and whether more wait.
    fn drain(
        &self,
        context: Bound<'_, PyAny>,
        report: Py<PyAny>,
        collector: Option<Bound<'_, PyAny>>,
    ) -> PyResult<(bool, bool)> {
        let (py, local) = (context.py(), Local::get());
        let last_note = local.last_note();
        let stale = self.host.report.lock().replace(Arc::new(report.into()));
        let drain =
            || local.draining(context.clone().into(), || local.collecting(collector, || self.inner.drain(BATCH)));
        let more = local.run(py, false, drain);
        let report = self.host.report.lock().take();
        drop((stale, report));
        Ok((local.last_note() != last_note, more?))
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

    /// The oldest item: an exception, `(owner, exception)` or `(status, cause)`.
    fn take_news(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let mut news = self.host.news.lock();
        let item = match std::mem::take(&mut news.dropped) {
            0 => news.items.pop_front().map(|repeated| match repeated {
                (News::Failure(failure), times @ 2..) => {
                    News::Failure(Failure::new(failure.error(), format!("{} ({times} times)", failure.text())))
                }
                (item, _) => item,
            }),
            dropped => {
                let text = format!("the hooks fell behind; reports dropped: {dropped}");
                Some(News::Failure(Failure::new(Error::Dropped, text)))
            }
        };
        drop(news);
        let convert = |item| match item {
            News::Failure(failure) => exception(py, &failure).map(Object::into_py),
            News::CutOff(owner, failure) => (owner, exception(py, &failure)?.into_py()).into_py_any(py),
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

    /// How many times it has been woken.
    fn wakes(&self) -> u64 {
        self.host.wakes.load(SeqCst)
    }

    /// Gives `waker` the token, once, as soon as `wakes` is not `seen`.
    fn watch(&self, waker: &LoopWaker, token: usize, seen: u64) {
        self.host.watchers.add(waker, token);
        if self.wakes() != seen {
            self.host.watchers.wake();
        }
    }

    fn unwatch(&self, waker: &LoopWaker) {
        self.host.watchers.remove(waker);
    }

    /// Prepares for a new delivery thread, which after a fork cannot use the old one's parker.
    fn reset(&self) {
        *self.host.parker.lock() = Parker::default();
    }
}
