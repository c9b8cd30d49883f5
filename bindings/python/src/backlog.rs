//! This interpreter's place in a broker, and what its delivery thread waits on.
//!
//! Invariant: other threads only add to [`HostState`] and wake those who wait for it. They never touch Python.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::bell::{Bell, PROGRESS};
use super::errors::{OrRaise, exception, tell_owner};
use super::handle::Handle;
use super::link::Answer;
use super::object::known_to_pyo3;
use super::thread::Local;
use crate::ffi::bridge::{self, Deadline, Host, LinkState, Lock, Notice, NoticeQueue, warn};
use crate::{Failure, Status};

/// How many callbacks run between two looks at the backlog.
const BATCH: usize = 1024;

/// How many losses may wait with their owner's key. Later ones are told to every `Broker`, and folded.
const MAX_OWNED_LOSSES: usize = 1024;

/// What a link, or a publisher that is not Python, has to tell.
#[derive(Default)]
struct News {
    notices: NoticeQueue,
    /// Each is for the object with that key alone: a loss, or with `None` that its mailbox has become readable.
    owned: VecDeque<(u64, Option<Failure>)>,
    /// Whether nobody is left to take them.
    is_deserted: bool,
}

/// What a broker with no hook does. Others may go on using one after Python has let go of it.
fn warn_of(notice: Notice) {
    match notice {
        Notice::Failure(failure) => warn(format_args!("{failure}")),
        Notice::Status(Status::Disconnected, cause) => warn(format_args!("disconnected: {cause}")),
        Notice::Status(Status::Connected, _) | Notice::Answer(..) => {}
    }
}

struct HostState {
    /// That of the package's `Delivery`, which hears of the callbacks' losses.
    key: u64,
    backlog: OnceLock<Weak<bridge::Backlog>>,
    news: Lock<News>,
    /// It rings when there is something to drain.
    work: Bell,
}

impl HostState {
    fn tell(&self, notice: Notice) {
        let mut news = self.news.lock();
        if news.is_deserted {
            drop(news);
            return warn_of(notice);
        }
        news.notices.add(notice);
        drop(news);
        self.work.ring();
    }

    fn tell_owner(&self, owner: u64, loss: Option<Failure>) {
        let mut news = self.news.lock();
        match loss {
            Some(loss) if news.is_deserted || news.owned.len() >= MAX_OWNED_LOSSES => {
                drop(news);
                return self.tell(Notice::Failure(loss));
            }
            loss => news.owned.push_back((owner, loss)),
        }
        drop(news);
        self.work.ring();
    }
}

impl Host for Arc<HostState> {
    fn wake(&self) {
        self.work.ring();
    }

    fn retry(&self) {
        PROGRESS.ring();
    }

    fn report(&self, failure: &Failure) {
        // SAFETY: only `drain` and `tell_host` lead here, on an attached thread.
        let (py, local) = (unsafe { Python::assume_attached() }, Local::get());
        local.stop_deferring();
        // A hook may switch greenlets, which must not happen inside the core.
        if local.is_collecting() {
            self.tell_owner(self.key, Some(failure.clone()));
        } else if let Err(error) = known_to_pyo3(py, || tell_owner(py, self.key, Some(failure))) {
            local.interrupt(py, error);
        }
    }

    fn sleep(&self, sleep: &mut (dyn FnMut() + Send)) -> bool {
        // SAFETY: only `publish` and `drain` lead here, on an attached thread.
        let (py, local) = (unsafe { Python::assume_attached() }, Local::get());
        local.stop_deferring();
        self.backlog.get().and_then(Weak::upgrade).inspect(|backlog| backlog.tell_host());
        let slept = local.tell_owners(py).and_then(|()| {
            py.detach(sleep);
            py.check_signals()
        });
        slept.map_err(|error| local.interrupt(py, error)).is_ok()
    }
}

#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Backlog {
    pub inner: Arc<bridge::Backlog>,
    host: Arc<HostState>,
}

impl Backlog {
    /// What wakes its drainer, from any thread.
    pub fn waker(&self) -> impl Fn() + Send + Sync + use<> {
        let host = self.host.clone();
        move || host.wake()
    }

    /// As [`hook_for`](Self::hook_for), but only the drainer does the telling, and never a publisher.
    pub fn drainers_hook_for(&self, owner: u64) -> impl Fn() + Send + Sync + use<> {
        let host = self.host.clone();
        move || host.tell_owner(owner, None)
    }

    /// What any thread may call to have the object with the key `owner` hear of a loss, or of a readable mailbox.
    pub fn hook_for(&self, owner: u64) -> impl Fn(Option<&Failure>) + Send + Sync + use<> {
        let host = self.host.clone();
        move |loss| {
            if !Local::get().take_on_telling(owner, loss) {
                host.tell_owner(owner, loss.cloned());
            }
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let deserted = News { is_deserted: true, ..News::default() };
        let News { mut notices, owned, .. } = std::mem::replace(&mut *self.host.news.lock(), deserted);
        let losses = owned.into_iter().filter_map(|(_, loss)| loss.map(Notice::Failure));
        losses.chain(std::iter::from_fn(|| notices.pop())).for_each(warn_of);
    }
}

#[pymethods]
impl Backlog {
    #[new]
    fn new(py: Python<'_>, handle: &Handle, key: u64) -> PyResult<Self> {
        let host = Arc::new(HostState { key, backlog: OnceLock::new(), news: Lock::default(), work: Bell::default() });
        let inner = Arc::new(bridge::Backlog::new(&*handle.broker(py)?, host.clone()).or_raise(py)?);
        host.backlog.get_or_init(|| Arc::downgrade(&inner));
        Ok(Self { inner, host })
    }

    /// Runs or collects a batch of callbacks. It is called in `context`, which is empty. Returns whether it had any,
    /// and whether more wait.
    fn drain(&self, context: Bound<'_, PyAny>, collector: Option<Bound<'_, PyAny>>) -> PyResult<(bool, bool)> {
        let (py, local) = (context.py(), Local::get());
        let last_note = local.last_note();
        let drain =
            || local.draining(context.clone().into(), || local.collecting(collector, || self.inner.drain(BATCH)));
        let more = local.run(py, false, drain)?;
        Ok((local.last_note() != last_note, more))
    }

    /// That of the last message that has come to the broker.
    fn position(&self, py: Python<'_>) -> PyResult<u64> {
        self.inner.position().or_raise(py)
    }

    fn has_run(&self, position: u64) -> bool {
        self.inner.has_run(position)
    }

    /// Has a link's failures, and with `status` its outages, wait for `take_news`. If `connect` has not `waited`,
    /// the first connection is news too, though it may have been made already.
    fn hear_link(&self, py: Python<'_>, handle: &Handle, status: bool, waited: bool) -> PyResult<()> {
        let (broker, host) = (handle.broker(py)?, self.host.clone());
        broker.on_error(move |failure| host.tell(Notice::Failure(failure.clone())));
        if status {
            let (host, was_connected) = (self.host.clone(), AtomicBool::new(false));
            let hook = Arc::new(move |status, cause: &str| {
                let is_connected = status == Status::Connected;
                if !(was_connected.swap(is_connected, SeqCst) && is_connected) {
                    host.tell(Notice::Status(status, cause.into()));
                }
            });
            let own = hook.clone();
            broker.on_status(move |status, cause| own(status, cause));
            if !waited && broker.link_state() == LinkState::Connected {
                hook(Status::Connected, "connected");
            }
        }
        Ok(())
    }

    /// An item of news: `(owner, exception or None)`, an exception, or `(status, cause)`.
    fn take_news(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let owned = self.host.news.lock().owned.pop_front();
        if let Some((owner, loss)) = owned {
            let loss = loss.map(|loss| exception(py, &loss).map(|loss| loss.into_py())).transpose()?;
            return (owner, loss).into_py_any(py).map(Some);
        }
        let notice = self.host.news.lock().notices.pop();
        match notice {
            Some(Notice::Failure(failure)) => Ok(Some(exception(py, &failure)?.into_py())),
            Some(Notice::Status(Status::Connected, cause)) => ("connected", cause).into_py_any(py).map(Some),
            Some(Notice::Status(Status::Disconnected, cause)) => ("disconnected", cause).into_py_any(py).map(Some),
            Some(Notice::Answer(..)) | None => Ok(None),
        }
    }

    /// What is answered when there may be something to drain, or at `wake`.
    fn next_work(&self) -> Answer {
        self.host.work.listen()
    }

    fn wake(&self) {
        self.host.wake();
    }

    /// What a delivery thread does between batches. It lets a fork by, and sleeps until there is `work`, if given.
    #[staticmethod]
    fn pause(py: Python<'_>, work: Option<&Answer>) {
        if work.is_some() || bridge::is_fork_waiting() {
            py.detach(|| {
                bridge::end_callbacks();
                work.inspect(|work| work.0.parker.sleep(Deadline::NEVER));
                bridge::begin_callbacks();
            });
        }
    }
}
