//! A callback client or a mailbox.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::args::{Bytes, duration, new_strs};
use super::bell::{Bell, Watchers};
use super::errors::OrRaise;
use super::listener::Listener;
use super::message::Format;
use super::object::Object;
use super::thread;
use crate::ffi::bridge::Client;
use crate::ground::Lock;
use crate::routes::Kind;
use crate::{Error, Freed, OwnedMessage};

/// An event loop takes this many messages in a row before it lets its other tasks run.
const TURN: u32 = 1024;

#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Member {
    client: Client,
    format: Format,
    /// What the client's callback holds, for the collector to see while the client is open.
    listener: Lock<Option<Arc<Listener>>>,
    watchers: Arc<Watchers>,
    taken_in_a_row: AtomicU32,
}

fn kind(name: &str) -> Kind {
    match name {
        "channel" => Kind::Channel,
        "pattern" => Kind::Pattern,
        _ => Kind::Path,
    }
}

/// Checks every name before any of them is acted on.
fn checked<'a>(py: Python<'_>, kind: Kind, names: &'a [Bound<'_, PyAny>]) -> PyResult<Vec<Bytes<'a>>> {
    let what = if kind == Kind::Channel { "channel" } else { "pattern" };
    let check = |name: Bytes<'a>| kind.limit().check(name.get().len()).or_raise(py).map(|()| name);
    names.iter().map(|name| check(Bytes::name(name, what)?)).collect()
}

impl Member {
    pub fn new(client: Client, decode: bool, listener: Option<Arc<Listener>>) -> Self {
        Self {
            client,
            format: Format::new(decode),
            listener: Lock::new(listener),
            watchers: Arc::default(),
            taken_in_a_row: 0.into(),
        }
    }

    #[inline]
    fn receive(&self, timeout: Duration) -> Option<crate::Result<OwnedMessage>> {
        Some(self.client.receive(Some(timeout))).filter(|received| !matches!(received, Err(Error::Timeout)))
    }

    /// What the mailbox has, unless the event loop is owed a turn.
    #[inline]
    pub fn take_in_turn(&self) -> Option<crate::Result<OwnedMessage>> {
        let taken = self.taken_in_a_row.load(Relaxed);
        let received = if taken < TURN { self.receive(Duration::ZERO) } else { None };
        if received.is_some() {
            self.taken_in_a_row.store(taken + 1, Relaxed);
        }
        received
    }

    #[inline]
    pub fn to_python(&self, py: Python<'_>, message: &OwnedMessage) -> PyResult<Object> {
        self.format.copy(py, message)
    }

    #[inline]
    fn convert(&self, py: Python<'_>, received: Option<crate::Result<OwnedMessage>>) -> PyResult<Option<Py<PyAny>>> {
        received.map(|received| Ok(self.to_python(py, &received.or_raise(py)?)?.into_py())).transpose()
    }
}

#[pymethods]
impl Member {
    fn subscribe(&self, py: Python<'_>, kind: &str, names: &Bound<'_, PyTuple>) -> PyResult<usize> {
        let (kind, names) = (self::kind(kind), Vec::from_iter(names));
        let names = checked(py, kind, &names)?;
        if kind == Kind::Path && names.len() > 1 {
            // Only subscribing parses a pattern, so they are tried where nobody will notice.
            let broker = crate::Broker::new();
            let trial = broker.mailbox(crate::MailboxOptions::new());
            names.iter().try_for_each(|name| trial.path_subscribe(name.get()).map(drop)).or_raise(py)?;
        }
        names.iter().try_fold(0, |_, name| self.client.subscribe(kind, name.get())).or_raise(py)
    }

    fn unsubscribe(&self, py: Python<'_>, kind: &str, names: &Bound<'_, PyTuple>) -> PyResult<usize> {
        let (kind, names) = (self::kind(kind), Vec::from_iter(names));
        if names.is_empty() {
            return self.client.unsubscribe_all(kind).or_raise(py);
        }
        checked(py, kind, &names)?.iter().try_fold(0, |_, name| self.client.unsubscribe(kind, name.get())).or_raise(py)
    }

    fn names(&self, py: Python<'_>, kind: &str) -> PyResult<Vec<Py<PyAny>>> {
        new_strs(py, self.client.names(self::kind(kind)))
    }

    fn dropped(&self, py: Python<'_>) -> PyResult<usize> {
        self.client.dropped().or_raise(py)
    }

    fn queued(&self, py: Python<'_>) -> PyResult<(usize, usize)> {
        self.client.queued().map(|queued| (queued.messages, queued.bytes)).or_raise(py)
    }

    fn close(&self) {
        self.client.close();
    }

    /// Closes the client and lets go of its callback. Returns whether that is no longer running.
    fn retire(&self, py: Python<'_>, wait: bool) -> bool {
        let _listener = self.listener.lock().take();
        Freed::Done == if wait { py.detach(|| self.client.retire(true)) } else { self.client.retire(false) }
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        self.client.fd().or_raise(py)
    }

    /// The next message, or `None` once `timeout` has passed.
    fn get(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<Py<PyAny>>> {
        let mut received = self.receive(Duration::ZERO);
        if received.is_none() && timeout > 0.0 {
            received = thread::wait(py, duration(timeout), |timeout| self.receive(timeout))?;
        }
        self.convert(py, received)
    }

    /// The next message, or `None` if there is none or the event loop is owed a turn.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let received = self.take_in_turn();
        if received.is_none() {
            self.taken_in_a_row.store(0, Relaxed);
        }
        self.convert(py, received)
    }

    /// Rings `bell` with `token`, once, as soon as `get` would not wait.
    fn watch(&self, py: Python<'_>, bell: &Bell, token: usize) -> PyResult<()> {
        self.watchers.add(bell, token);
        let watchers = self.watchers.clone();
        self.client.set_waker(move || watchers.ring()).or_raise(py)
    }

    fn unwatch(&self, bell: &Bell) {
        self.watchers.remove(bell);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.listener.lock().as_ref().map_or(Ok(()), |listener| listener.traverse(&visit))
    }

    fn __clear__(&self, py: Python<'_>) {
        self.retire(py, false);
    }
}
