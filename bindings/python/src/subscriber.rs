//! The base class of `libpubsub.Client` and `libpubsub.Mailbox`.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::args::{Bytes, duration, new_strs};
use super::backlog::Backlog;
use super::callback::Callback;
use super::decoder::Decoder;
use super::errors::OrRaise;
use super::handle::Handle;
use super::message::{self, Format};
use super::object::Object;
use super::waker::LoopWaker;
use super::watchers::Watchers;
use super::{options, thread};
use crate::ffi::bridge::{Client, Kind, Lock};
use crate::{Error, Freed, OwnedMessage};

/// An event loop takes this many messages in a row before it lets its other tasks run.
const TURN: u32 = 1024;

/// After giving its loop one turn in vain, a reader goes straight to sleep this many times.
const SLEEPS_AFTER_A_MISS: u32 = 16;

/// Grows after each subscribe of a Python callback, before that returns. It is never 0.
pub static SUBSCRIBES: AtomicU64 = AtomicU64::new(1);

type Names<'a, 'py> = &'a Bound<'py, PyTuple>;

#[pyclass(frozen, subclass, module = "libpubsub._native")]
#[derive(Default)]
pub(super) struct BaseSubscriber {
    opened: OnceLock<(Client, Format)>,
    /// What the client's callback holds, for the collector to see while the client is open.
    callback: Lock<Option<Arc<Callback>>>,
    /// What tells the package that a client's own mailbox is readable. The core's waker holds it weakly.
    doorbell: Lock<Option<Arc<dyn Fn() + Send + Sync>>>,
    watchers: Arc<Watchers>,
    taken_in_a_row: AtomicU32,
    sleeps_left: AtomicU32,
    unsubscribes: AtomicU32,
}

impl BaseSubscriber {
    #[inline]
    pub fn client(&self) -> crate::Result<&Client> {
        self.opened.get().map(|(client, _)| client).ok_or(Error::Closed)
    }

    fn open(&self, client: Client, decode: bool) -> PyResult<()> {
        self.opened.set((client, Format::new(decode))).map_err(|_| PyRuntimeError::new_err("it is already set up"))
    }

    /// Gives `change` all the names, unless one of them is of a wrong type.
    fn change(
        &self,
        kind: Kind,
        (first, rest): (Option<Bound<'_, PyAny>>, Names<'_, '_>),
        change: fn(&Client, Kind, &[&[u8]]) -> crate::Result<usize>,
    ) -> PyResult<usize> {
        let what = match kind {
            Kind::Channel => "channel",
            Kind::Pattern | Kind::Path => "pattern",
        };
        let objects: Vec<_> = first.into_iter().chain(rest).collect();
        let names = objects.iter().map(|name| Bytes::name(name, what)).collect::<PyResult<Vec<_>>>()?;
        let names: Vec<_> = names.iter().map(Bytes::get).collect();
        let client = self.client().or_raise(rest.py())?;
        let count = change(client, kind, &names);
        if client.id().is_some() {
            SUBSCRIBES.fetch_add(1, Release);
        }
        count.or_raise(rest.py())
    }

    fn leave(&self, kind: Kind, names: (Option<Bound<'_, PyAny>>, Names<'_, '_>)) -> PyResult<usize> {
        self.change(kind, names, leave).inspect(|_| _ = self.unsubscribes.fetch_add(1, Relaxed))
    }

    /// Lets go of the callback. It must come before the core does, and may give its id to another.
    fn take_callback(&self) -> Option<Arc<Callback>> {
        let callback = self.callback.lock().take()?;
        if let Some((decoder, id)) = callback.decoder.as_ref().zip(self.client().ok().and_then(Client::id)) {
            decoder.get().clients.lock().remove(&id);
        }
        Some(callback)
    }

    fn names(&self, py: Python<'_>, kind: Kind) -> PyResult<Vec<Py<PyAny>>> {
        new_strs(py, self.client().and_then(|client| client.names(kind)))
    }

    #[inline]
    fn receive(&self, timeout: Duration) -> Option<crate::Result<OwnedMessage>> {
        let received = self.client().and_then(|client| client.receive(Some(timeout)));
        Some(received).filter(|received| !matches!(received, Err(Error::Timeout)))
    }

    #[inline]
    pub fn take(&self) -> Option<crate::Result<OwnedMessage>> {
        self.receive(Duration::ZERO)
    }

    #[inline(never)]
    pub fn wait(&self, py: Python<'_>, timeout: Duration) -> PyResult<Option<crate::Result<OwnedMessage>>> {
        thread::wait(py, timeout, |slice| self.receive(slice))
    }

    /// What the mailbox has, unless the event loop is owed a turn.
    #[inline]
    pub fn take_in_turn(&self) -> Option<crate::Result<OwnedMessage>> {
        let taken = self.taken_in_a_row.load(Relaxed);
        let received = if taken < TURN { self.take() } else { None };
        if received.is_some() {
            self.taken_in_a_row.store(taken + 1, Relaxed);
        }
        received
    }

    /// Whether a reader that took nothing should just let its loop turn once, which is far cheaper than sleeping.
    pub fn should_look_again(&self) -> bool {
        let is_owed = self.taken_in_a_row.load(Relaxed) == TURN;
        let left = self.sleeps_left.load(Relaxed);
        self.taken_in_a_row.store(0, Relaxed);
        self.sleeps_left.store(left.checked_sub(1).unwrap_or(SLEEPS_AFTER_A_MISS), Relaxed);
        is_owed || left == 0
    }

    /// Looking again found a message.
    pub fn reward_looking_again(&self) {
        self.sleeps_left.store(0, Relaxed);
    }

    /// The first message that `receive` gives. The gaps before it go to `on_gap`.
    #[inline(always)]
    pub fn next(
        this: &Bound<'_, Self>,
        mut receive: impl FnMut(&Self) -> PyResult<Option<crate::Result<OwnedMessage>>>,
    ) -> PyResult<Option<crate::Result<Object>>> {
        let (py, mailbox) = (this.py(), this.get());
        loop {
            match receive(mailbox)? {
                Some(Ok(gap)) if gap.gap().is_some() => message::tell_gap(this, &*message::missed(py, &gap)?)?,
                Some(Ok(message)) => {
                    return Ok(Some(Ok(mailbox.opened.get().expect("it has received").1.take(py, message)?)));
                }
                Some(Err(error)) => return Ok(Some(Err(error))),
                None => return Ok(None),
            }
        }
    }
}

impl Drop for BaseSubscriber {
    fn drop(&mut self) {
        self.take_callback();
    }
}

fn join(client: &Client, kind: Kind, names: &[&[u8]]) -> crate::Result<usize> {
    names.iter().try_for_each(|name| kind.limit().check(name.len()))?;
    match kind {
        Kind::Path if names.len() > 1 => {
            // Only subscribing parses a pattern, so they are tried where nobody will notice.
            let broker = crate::Broker::new();
            let trial = broker.mailbox(crate::MailboxOptions::new());
            names.iter().try_for_each(|name| trial.path_subscribe(name).map(drop))?;
        }
        Kind::Channel | Kind::Pattern | Kind::Path => {}
    }
    names.iter().try_fold(0, |_, name| client.subscribe(kind, name))
}

fn leave(client: &Client, kind: Kind, names: &[&[u8]]) -> crate::Result<usize> {
    if names.is_empty() {
        return client.unsubscribe_all(kind);
    }
    names.iter().try_for_each(|name| kind.limit().check(name.len()))?;
    names.iter().try_fold(0, |_, name| client.unsubscribe(kind, name))
}

#[pymethods]
impl BaseSubscriber {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    fn _open_mailbox(&self, handle: &Handle, bounds: &Bound<'_, PyDict>, decode: bool) -> PyResult<()> {
        let py = bounds.py();
        self.open(handle.broker(py)?.mailbox(options::mailbox(bounds)?).or_raise(py)?, decode)
    }

    /// `objects` are the function, `failed`, `returned` and the client of a [`Callback`].
    fn _open_client(
        &self,
        backlog: &Backlog,
        bounds: &Bound<'_, PyDict>,
        decode: bool,
        decoder: Option<Py<Decoder>>,
        objects: [Py<PyAny>; 4],
    ) -> PyResult<()> {
        let (py, [function, failed, returned, client]) = (bounds.py(), objects.map(Into::into));
        let callback = Arc::new(Callback { function, format: Format::new(decode), decoder, failed, returned, client });
        let client = backlog.inner.client(options::mailbox(bounds)?, callback.clone().into_closure()).or_raise(py)?;
        let id = client.id();
        self.open(client, decode)?;
        callback.decoder.as_ref().inspect(|decoder| decoder.get().clients.lock().extend(id));
        *self.callback.lock() = Some(callback);
        Ok(())
    }

    /// Has the `Broker` with the key `owner` told of its losses and its cut-off.
    fn _report_losses(&self, py: Python<'_>, backlog: &Backlog, owner: u64) -> PyResult<()> {
        let hook = backlog.hook_for(owner);
        self.client().map(|client| client.on_loss(move |loss| hook(Some(loss)))).or_raise(py)
    }

    /// Has the object with the key `owner` told whenever the mailbox has something, after it was found empty.
    fn _ring(&self, py: Python<'_>, backlog: &Backlog, owner: u64, only_drainer: bool) -> PyResult<()> {
        let (hook, drainers_hook) = (backlog.hook_for(owner), backlog.drainers_hook_for(owner));
        let ring = move || if only_drainer { drainers_hook() } else { hook(None) };
        let doorbell = Arc::downgrade(self.doorbell.lock().insert(Arc::new(ring)));
        self.client().and_then(|client| client.set_waker(move || _ = doorbell.upgrade().map(|it| it()))).or_raise(py)
    }

    /// Counts messages that were taken for it and never delivered, and if it has a mailbox those that wait there.
    fn _discard(&self, taken: u64, is_mailbox: bool) {
        let waiting = std::iter::from_fn(|| is_mailbox.then(|| self.take()?.ok())?).filter(|it| it.gap().is_none());
        _ = self.client().map(|client| client.count_dropped(taken + waiting.count() as u64));
    }

    /// How often it has left a channel or a pattern.
    #[getter]
    fn _unsubscribes(&self) -> u32 {
        self.unsubscribes.load(Relaxed)
    }

    /// Whether it is a member whose work would go on if that many of its group's members in this broker left.
    fn _has_successor(&self, leaving: usize) -> bool {
        self.client().and_then(|client| client.has_successor(leaving)) == Ok(true)
    }

    /// Subscribe to channels. A publish that starts after this returns is received.
    #[pyo3(signature = (channel, /, *channels))]
    fn subscribe(&self, channel: Bound<'_, PyAny>, channels: Names<'_, '_>) -> PyResult<usize> {
        self.change(Kind::Channel, (Some(channel), channels), join)
    }

    /// Subscribe to Redis patterns, such as `news.*` and `user:[0-9]`.
    #[pyo3(signature = (pattern, /, *patterns))]
    fn psubscribe(&self, pattern: Bound<'_, PyAny>, patterns: Names<'_, '_>) -> PyResult<usize> {
        self.change(Kind::Pattern, (Some(pattern), patterns), join)
    }

    /// Subscribe to path patterns, such as `sensors/*/temp` and `logs/**/*.{err,warn}`.
    #[pyo3(signature = (pattern, /, *patterns))]
    fn path_subscribe(&self, pattern: Bound<'_, PyAny>, patterns: Names<'_, '_>) -> PyResult<usize> {
        self.change(Kind::Path, (Some(pattern), patterns), join)
    }

    /// Leave these channels, or with no names every channel.
    #[pyo3(signature = (*channels))]
    fn unsubscribe(&self, channels: Names<'_, '_>) -> PyResult<usize> {
        self.leave(Kind::Channel, (None, channels))
    }

    /// Leave these Redis patterns, or with no names every pattern of both kinds.
    #[pyo3(signature = (*patterns))]
    fn punsubscribe(&self, patterns: Names<'_, '_>) -> PyResult<usize> {
        self.leave(Kind::Pattern, (None, patterns))
    }

    /// Leave these path patterns.
    #[pyo3(signature = (pattern, /, *patterns))]
    fn path_unsubscribe(&self, pattern: Bound<'_, PyAny>, patterns: Names<'_, '_>) -> PyResult<usize> {
        self.leave(Kind::Path, (Some(pattern), patterns))
    }

    /// The channels that it is subscribed to, in no particular order.
    fn channels(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.names(py, Kind::Channel)
    }

    /// Its Redis patterns, in no particular order.
    fn patterns(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.names(py, Kind::Pattern)
    }

    /// Its path patterns, in no particular order.
    fn path_patterns(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.names(py, Kind::Path)
    }

    /// How many messages it has lost by falling behind.
    #[getter]
    fn dropped(&self, py: Python<'_>) -> PyResult<usize> {
        self.client().and_then(Client::dropped).or_raise(py)
    }

    /// Whether overflow="disconnect" has ended its subscriptions. What was queued may still be waiting.
    #[getter]
    fn overflowed(&self, py: Python<'_>) -> PyResult<bool> {
        self.client().and_then(Client::overflowed).or_raise(py)
    }

    /// How many times it may have missed messages that dropped cannot count, as in an outage.
    #[getter]
    fn gaps(&self, py: Python<'_>) -> PyResult<usize> {
        self.client().and_then(Client::gaps).or_raise(py)
    }

    /// How many messages wait for it.
    #[getter]
    fn queued_messages(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.client().and_then(Client::queued).or_raise(py)?.messages)
    }

    /// The size of the messages that wait for it, as max_bytes counts it.
    #[getter]
    fn queued_bytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.client().and_then(Client::queued).or_raise(py)?.bytes)
    }

    /// Closes the client and lets go of its callback. Returns whether that is no longer running.
    /// What is in a mailbox stays readable.
    fn _retire(&self, py: Python<'_>, wait: bool) -> bool {
        let _parts = (self.take_callback(), self.doorbell.lock().take());
        let Ok(client) = self.client() else { return true };
        Freed::Done == if wait { py.detach(|| client.retire(true)) } else { client.retire(false) }
    }

    fn _close(&self, py: Python<'_>) -> PyResult<()> {
        self.client().map(Client::close).or_raise(py)
    }

    fn _fileno(&self, py: Python<'_>) -> PyResult<i32> {
        self.client().and_then(Client::fd).or_raise(py)
    }

    /// The next message, or `None` once `timeout` has passed.
    fn _get(this: &Bound<'_, Self>, timeout: f64) -> PyResult<Option<Py<PyAny>>> {
        let (py, mut start) = (this.py(), None);
        let next = Self::next(this, |mailbox| match mailbox.take() {
            None if timeout > 0.0 => {
                let left = duration(timeout).saturating_sub(start.get_or_insert_with(Instant::now).elapsed());
                mailbox.wait(py, left)
            }
            received => Ok(received),
        });
        Ok(next?.transpose().or_raise(py)?.map(Object::into_py))
    }

    /// The next message, or `None` if there is none or the event loop is owed a turn.
    fn _poll(this: &Bound<'_, Self>) -> PyResult<Option<Py<PyAny>>> {
        let next = Self::next(this, |mailbox| Ok(mailbox.take_in_turn()))?;
        if next.is_none() {
            this.get().taken_in_a_row.store(0, Relaxed);
        }
        Ok(next.transpose().or_raise(this.py())?.map(Object::into_py))
    }

    /// Gives `waker` the token, once, as soon as `get` would not wait.
    fn _watch(&self, py: Python<'_>, waker: &LoopWaker, token: usize) -> PyResult<()> {
        self.watchers.add(waker, token);
        let watchers = self.watchers.clone();
        self.client().and_then(|client| client.set_waker(move || watchers.wake())).or_raise(py)
    }

    fn _unwatch(&self, waker: &LoopWaker) {
        self.watchers.remove(waker);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.callback.lock().as_ref().map_or(Ok(()), |callback| callback.traverse(&visit))
    }

    fn __clear__(&self, py: Python<'_>) {
        self._retire(py, false);
    }
}
