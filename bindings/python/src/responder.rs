//! Taking requests and answering them. A request is `(ticket, message)`.
//!
//! Invariant: the core's responder is shared by the open [`Responder`] and the tickets that are unanswered. So a server
//! leaves with its last answer, whenever Python frees those objects.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::args::{Bytes, duration};
use super::backlog::Backlog;
use super::errors::OrRaise;
use super::handle::Handle;
use super::inbox::Inbox;
use super::link::Answer;
use super::message::Format;
use super::options;
use super::waker::LoopWaker;
use crate::ffi::bridge::{self, Lock, ReplyTo, opened};
use crate::{Error, OwnedMessage};

type Request = (Ticket, Py<PyAny>);

/// What one request is answered through. Only the first answer counts.
#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Ticket {
    responder: Lock<Option<Arc<bridge::Responder>>>,
    reply_to: ReplyTo,
}

#[pymethods]
impl Ticket {
    fn reply(&self, owner: &Bound<'_, PyAny>, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let data = Bytes::payload_for(owner, data)?;
        let responder = self.responder.lock().take();
        // The core tells the requester of a reply that it could not send.
        responder.map(|responder| data.send(owner.py(), |data| responder.reply(self.reply_to, data)));
        Ok(())
    }

    fn fail(&self, text: &Bound<'_, PyString>) {
        let responder = self.responder.lock().take();
        // It fails only if there is nobody left to tell.
        responder.map(|responder| responder.fail(self.reply_to, &text.to_string_lossy()));
    }
}

#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Responder {
    inner: Lock<Option<Arc<bridge::Responder>>>,
    inbox: Inbox,
    format: Format,
}

impl Responder {
    fn open(&self, py: Python<'_>) -> PyResult<Arc<bridge::Responder>> {
        let responder = self.inner.lock().clone();
        responder.ok_or(Error::Closed).or_raise(py)
    }

    /// The first request among the messages that `receive` gives.
    fn next(
        &self,
        py: Python<'_>,
        receive: impl Fn() -> crate::Result<Option<OwnedMessage>>,
    ) -> PyResult<Option<Request>> {
        let responder = self.open(py)?;
        while let Some(message) = receive().or_raise(py)? {
            if let Some(reply_to) = responder.accept(&message).map(|request| request.reply_to) {
                let message = self.format.take(py, opened(message));
                let message = message.inspect_err(|_| _ = responder.fail(reply_to, "the server is out of memory"))?;
                return Ok(Some((Ticket { responder: Lock::new(Some(responder)), reply_to }, message.into_py())));
            }
        }
        Ok(None)
    }
}

#[pymethods]
impl Responder {
    /// The `Broker` with the key `owner` is told of its losses.
    #[new]
    fn new(
        handle: &Handle,
        channel: &Bound<'_, PyAny>,
        bounds: &Bound<'_, PyDict>,
        decode: bool,
        backlog: &Backlog,
        owner: u64,
    ) -> PyResult<Self> {
        let (py, hook) = (channel.py(), backlog.hook_for(owner));
        let inbox = Inbox::new(py, handle, options::mailbox(bounds)?)?;
        inbox.client.on_loss(move |loss| hook(Some(loss)));
        let inner = inbox.client.serve(Bytes::name(channel, "channel")?.get()).or_raise(py)?;
        Ok(Self { inner: Lock::new(Some(Arc::new(inner))), inbox, format: Format::new(decode) })
    }

    /// The next request, or `None` at once.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Request>> {
        self.next(py, || self.inbox.take())
    }

    /// The next request, or `None` after a `moment` that is too short to need interrupting.
    fn linger(&self, py: Python<'_>, moment: f64) -> PyResult<Option<Request>> {
        self.next(py, || py.detach(|| self.inbox.receive(duration(moment))))
    }

    /// The next request, for a thread that has called `begin_callbacks`. It lets a fork by while it waits.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<Request>> {
        let receive = || {
            bridge::end_callbacks();
            let received = self.inbox.client.receive(None);
            bridge::begin_callbacks();
            received.map(Some)
        };
        self.next(py, || py.detach(receive))
    }

    /// It is answered once requesters everywhere see this server.
    fn when_seen(&self, py: Python<'_>, timeout: f64) -> PyResult<Answer> {
        let responder = self.open(py)?;
        Ok(Answer::of(|done| responder.flush_then(duration(timeout), done)))
    }

    /// Says that only this thread answers, so that a request which it would wait for in vain fails at once.
    fn bind_to_this_thread(&self, py: Python<'_>) -> PyResult<()> {
        self.open(py).map(|responder| responder.bind_to_this_thread())
    }

    /// Hands back the requests that it has not taken. The others can still be answered.
    fn stop(&self) {
        let responder = self.inner.lock().take();
        responder.inspect(|responder| responder.stop());
        self.inbox.client.close();
    }

    fn _watch(&self, py: Python<'_>, waker: &LoopWaker, token: usize) -> PyResult<()> {
        self.inbox.watch(py, waker, token)
    }

    fn _unwatch(&self, waker: &LoopWaker) {
        self.inbox.unwatch(waker);
    }
}
