//! Making requests: from a thread that waits, and from event loops and greenlets.
//!
//! Each gives `(replies, exception or None)`, where the replies are messages.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::args::{Bytes, duration};
use super::errors::{OrRaise, exception};
use super::handle::Handle;
use super::inbox::Inbox;
use super::link::Answer;
use super::message::Format;
use super::object::Object;
use super::thread;
use super::waker::LoopWaker;
use crate::ffi::bridge::{self, ForkGeneration, Gathered, Lock, REQUESTER_OPTIONS, Whom, opened};
use crate::{Error, Failure, OwnedMessage};

fn outcome(py: Python<'_>, Gathered { replies, failure }: Gathered) -> PyResult<Py<PyAny>> {
    static FORMAT: std::sync::LazyLock<Format> = std::sync::LazyLock::new(Format::default);
    let replies = replies.into_iter().map(|reply| FORMAT.take(py, reply).map(Object::into_py));
    let failure = failure.map(|failure| exception(py, &failure).map(Object::into_py)).transpose()?;
    (replies.collect::<PyResult<Vec<_>>>()?, failure).into_py_any(py)
}

fn whom(all: bool) -> Whom {
    if all { Whom::All } else { Whom::One }
}

/// Asks one server, or `all`, and waits on this thread. A signal handler's exception cancels the request.
#[pyfunction]
pub fn ask(
    owner: &Bound<'_, PyAny>,
    handle: &Handle,
    channel: &Bound<'_, PyAny>,
    data: &Bound<'_, PyAny>,
    all: bool,
    timeout: f64,
) -> PyResult<Py<PyAny>> {
    let py = owner.py();
    let (channel, data) = (Bytes::name(channel, "channel")?, Bytes::payload_for(owner, data)?);
    let (broker, name) = (handle.broker(py)?, channel.get());
    // The last handle to go closes the broker, which must not happen while the thread is attached.
    let call = data.send(py, |data| py.detach(move || broker.call(name, data, whom(all), duration(timeout))));
    let call = call.or_raise(py)?;
    let gathered = thread::wait(py, Duration::MAX, |slice| call.wait(Some(slice)))?;
    outcome(py, gathered.expect("the wait has no end"))
}

/// A request that has yet to end.
struct Pending {
    replies: Vec<OwnedMessage>,
    give: Box<dyn FnOnce(Result<Gathered, Failure>) + Send>,
}

#[derive(Default)]
struct Requests {
    pending: HashMap<u64, Pending>,
    last_id: u64,
    /// Whether a request has ended that a server may still answer.
    expects_late_replies: bool,
}

impl Requests {
    /// Whether replies may come, and nobody would take them out of the inbox. Once true, it stays so.
    fn is_spent(&self) -> bool {
        self.expects_late_replies && self.pending.is_empty()
    }
}

/// What all the event loops and greenlets of one `Broker` ask through. Any of them settles the others' requests too.
///
/// Only those who wait read its inbox, where a late reply would otherwise stay. So once it [is spent](Requests::is_spent)
/// it closes, and the package makes another.
#[pyclass(frozen, weakref, module = "libpubsub._native")]
pub(super) struct Requester {
    inner: bridge::Requester,
    inbox: Inbox,
    requests: Lock<Requests>,
    /// It is held from taking a message until that is settled, so that a gather's end overtakes none of its replies.
    /// Its holder never waits for the interpreter.
    settling: Mutex<()>,
    made_in: ForkGeneration,
}

impl Requester {
    fn remove(&self, id: u64, may_be_answered: bool) -> Option<Pending> {
        let mut requests = self.requests.lock();
        let pending = requests.pending.remove(&id)?;
        requests.expects_late_replies |= may_be_answered;
        let is_spent = requests.is_spent();
        drop(requests);
        if is_spent {
            self.close();
        }
        Some(pending)
    }

    fn end(&self, id: u64, failure: Option<Failure>) {
        let may_be_answered = matches!(failure.as_ref().map(Failure::error), Some(Error::Timeout | Error::Connection));
        if let Some(Pending { replies, give }) = self.remove(id, may_be_answered) {
            give(Ok(Gathered { replies, failure }));
        }
    }

    /// A forked child skips this lock, since a thread of the parent may have held it at the fork.
    fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.made_in.is_current().then(|| self.settling.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Settles the next message, and returns whether one came within `timeout`. The caller has the turn.
    fn settle_next(&self, timeout: Duration) -> bool {
        match self.inbox.receive(timeout) {
            Ok(message) => message.map(|message| self.settle_one(message)).is_some(),
            Err(error) => {
                let ids: Vec<_> = self.requests.lock().pending.keys().copied().collect();
                ids.into_iter().for_each(|id| self.end(id, Some(error.into())));
                false
            }
        }
    }

    fn settle_one(&self, message: OwnedMessage) {
        let mut progresses = Vec::new();
        self.inner.settle(&message, |progress| progresses.push((progress.id, progress.reply.is_some(), progress.end)));
        let mut message = Some(message);
        for (id, is_reply, end) in progresses {
            if let Some(reply) = message.take_if(|_| is_reply).map(opened)
                && let Some(pending) = self.requests.lock().pending.get_mut(&id)
            {
                pending.replies.push(reply);
            }
            if let Some(end) = end {
                self.end(id, end.err());
            }
        }
    }
}

#[pymethods]
impl Requester {
    #[new]
    fn new(py: Python<'_>, handle: &Handle) -> PyResult<Self> {
        let inbox = Inbox::new(py, handle, REQUESTER_OPTIONS)?;
        let (inner, made_in) = (inbox.client.requester().or_raise(py)?, ForkGeneration::current());
        Ok(Self { inner, inbox, requests: Lock::default(), settling: Mutex::default(), made_in })
    }

    /// Sends a request, and gives its id and what `settle` will answer. If it is spent, it only gives `None`.
    fn start(
        &self,
        owner: &Bound<'_, PyAny>,
        channel: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        all: bool,
        timeout: f64,
    ) -> PyResult<Option<(u64, Answer)>> {
        let py = owner.py();
        let (channel, data) = (Bytes::name(channel, "channel")?, Bytes::payload_for(owner, data)?);
        let (answer, give) = Answer::converted_by(outcome);
        let mut requests = self.requests.lock();
        if requests.is_spent() {
            return Ok(None);
        }
        requests.last_id += 1;
        let id = requests.last_id;
        requests.pending.insert(id, Pending { replies: Vec::new(), give: Box::new(give) });
        drop(requests);
        let started = data.send(py, |data| self.inner.start(id, channel.get(), data, whom(all), duration(timeout)));
        started.inspect_err(|_| drop(self.remove(id, false))).or_raise(py).map(|()| Some((id, answer)))
    }

    fn cancel(&self, id: u64) {
        self.inner.cancel(id);
        self.remove(id, true);
        self.settle();
    }

    /// Answers the requests that have ended.
    fn settle(&self) {
        let _turn = self.take_turn();
        while self.settle_next(Duration::ZERO) {}
    }

    /// Waits for a request to end, for a `moment` that is too short to need interrupting. Returns whether it has.
    fn linger(&self, py: Python<'_>, id: u64, moment: f64) -> bool {
        let (start, has_ended) = (Instant::now(), || !self.requests.lock().pending.contains_key(&id));
        py.detach(|| {
            let _turn = self.take_turn();
            while !has_ended() && self.settle_next(duration(moment).saturating_sub(start.elapsed())) {}
            has_ended()
        })
    }

    /// Whoever waits is woken, and its `settle` fails what is left.
    fn close(&self) {
        self.inbox.client.close();
    }

    fn _watch(&self, py: Python<'_>, waker: &LoopWaker, token: usize) -> PyResult<()> {
        self.inbox.watch(py, waker, token)
    }

    fn _unwatch(&self, waker: &LoopWaker) {
        self.inbox.unwatch(waker);
    }
}
