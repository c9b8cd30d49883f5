//! Requests that wait on the calling thread, which reads its replies from a mailbox of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::desk::Desk;
use super::payload::Payload;
use super::pending::{Progress, Whom};
use super::requester::Requester;
use super::roster::Roster;
use super::wire;
use crate::broker::BrokerState;
use crate::broker::hook::quoted;
use crate::{Broker, Error, Failure, Mailbox, MailboxOptions, OwnedMessage};

/// A broker keeps this many mailboxes for its next blocking requests.
const MOST_IDLE: usize = 64;

/// What has come of [`Broker::gather`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Gathered {
    /// The replies, in the order of their arrival. They are here even if there is a failure.
    pub replies: Vec<OwnedMessage>,
    /// [`Error::Remote`] for the first handler that failed, [`Error::Timeout`] if the time ran out, or why nobody could be
    /// asked. A server that has died or closed is no failure.
    pub failure: Option<Failure>,
}

impl Gathered {
    /// The replies, unless there is a failure.
    pub fn into_result(self) -> Result<Vec<OwnedMessage>, Failure> {
        self.failure.map_or(Ok(self.replies), Err)
    }

    pub(super) fn failed(failure: impl Into<Failure>) -> Self {
        Self { replies: Vec::new(), failure: Some(failure.into()) }
    }

    /// The outcome of a request to one server.
    pub(crate) fn into_reply(self) -> Result<OwnedMessage, Failure> {
        Ok(self.into_result()?.pop().expect("a request ends with a reply or a failure"))
    }
}

/// A requester with a mailbox.
pub(super) struct Caller {
    pub requester: Requester,
    pub mailbox: Mailbox,
    last_id: u64,
}

impl Caller {
    pub fn new(broker: &Arc<BrokerState>) -> Result<Self, Failure> {
        let mailbox = Mailbox::new(broker, MailboxOptions { is_own: true, ..Requester::OPTIONS })?;
        Ok(Self { requester: mailbox.requester()?, mailbox, last_id: 0 })
    }
}

/// A request that has been started. Dropping it cancels it.
pub(crate) struct Call {
    /// `None` once it has ended.
    caller: Option<Caller>,
    deadline: Option<Instant>,
    replies: Vec<OwnedMessage>,
}

impl Broker {
    /// Asks one server of `channel`, whichever is ready first, and waits for its reply. `Duration::MAX` waits for ever.
    ///
    /// | Error | Cause |
    /// |---|---|
    /// | [`NoResponders`](Error::NoResponders) | Nobody serves the channel, or only the calling thread does. No handler has run. |
    /// | [`Remote`](Error::Remote) | The handler failed. The failure's text is the handler's. |
    /// | [`Connection`](Error::Connection) | The server died, its full queue dropped the request, or the reply may have been lost. |
    /// | [`Timeout`](Error::Timeout) | The time ran out. A server may still run the request. |
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let broker = pubsub::Broker::new();
    /// let _service = broker.serve("shout", Default::default(), |it| Ok::<_, String>(it.data().to_ascii_uppercase()))?;
    /// assert_eq!(broker.request("shout", "hello", Duration::from_secs(10))?.data(), b"HELLO");
    /// # Ok::<(), pubsub::Failure>(())
    /// ```
    pub fn request<'a>(
        &self,
        channel: impl AsRef<[u8]>,
        data: impl Into<Payload<'a>>,
        timeout: Duration,
    ) -> Result<OwnedMessage, Failure> {
        self.call(channel.as_ref(), data.into(), Whom::One, timeout)?.finish().into_reply()
    }

    /// Asks every server of `channel`, and waits until each has answered, closed or died. With no server there are no
    /// replies, and no failure.
    pub fn gather<'a>(&self, channel: impl AsRef<[u8]>, data: impl Into<Payload<'a>>, timeout: Duration) -> Gathered {
        self.call(channel.as_ref(), data.into(), Whom::All, timeout).map_or_else(Gathered::failed, Call::finish)
    }

    /// Starts a request that the calling thread is going to wait for.
    pub(crate) fn call(
        &self,
        channel: &[u8],
        data: Payload<'_>,
        whom: Whom,
        timeout: Duration,
    ) -> Result<Call, Failure> {
        let desk = Desk::of(&self.state)?;
        desk.check()?;
        let roster = desk.roster(channel)?;
        check_for_deadlock(&desk, &roster, whom)?;
        let idle = desk.callers.lock().pop();
        let mut caller = idle.map_or_else(|| Caller::new(&self.state), Ok)?;
        caller.last_id += 1;
        match caller.requester.0.start(caller.last_id, roster, data, whom, timeout) {
            Ok(deadline) => Ok(Call { caller: Some(caller), deadline, replies: Vec::new() }),
            Err(failure) => {
                give_back(caller, Some(&failure));
                Err(failure)
            }
        }
    }
}

/// Refuses a request whose answer would have to come from the thread that waits for it.
fn check_for_deadlock(desk: &Desk, roster: &Arc<Roster>, whom: Whom) -> Result<(), Failure> {
    let mut stuck = desk.posts_of(&roster.served);
    stuck.retain(|post| post.needs_this_thread());
    let has_other = || roster.view.lock().open().any(|server| stuck.iter().all(|post| post.number != server.number));
    if stuck.is_empty() || (whom == Whom::One && roster.look_and_wait().is_ok() && has_other()) {
        return Ok(());
    }
    let text = format!(
        "no responders: the thread that asks {} would have to answer too; ask without blocking, or from another thread",
        quoted(&roster.served)
    );
    Err(Failure::new(Error::NoResponders, text))
}

/// Keeps a mailbox for the next request, unless a late reply could come to it and take up memory.
fn give_back(caller: Caller, failure: Option<&Failure>) {
    let desk = caller.requester.0.desk.clone();
    let is_over = failure.is_none_or(|failure| matches!(failure.error(), Error::Remote | Error::NoResponders));
    let mut idle = desk.callers.lock();
    if is_over && idle.len() < MOST_IDLE && desk.check().is_ok() {
        idle.push(caller);
    }
}

impl Call {
    fn finish(mut self) -> Gathered {
        self.wait(None).expect("it waits to the end")
    }

    /// Waits for the end. It gives `None` if `slice` passes first, and can then be called again.
    pub fn wait(&mut self, slice: Option<Duration>) -> Option<Gathered> {
        let Some(Caller { requester, mailbox, .. }) = &self.caller else {
            return Some(Gathered::failed(Error::Closed));
        };
        let until = self.deadline.into_iter().chain(slice.and_then(|slice| Instant::now().checked_add(slice))).min();
        let mut end = requester.0.desk.check().err().filter(|error| *error == Error::Forked).map(|it| Err(it.into()));
        while end.is_none() {
            let left = until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
            let mut has_reply = false;
            let mut note = |progress: Progress<'_>| (has_reply, end) = (progress.reply.is_some(), progress.end);
            match mailbox.receive_timeout(left) {
                Ok(message) => {
                    requester.settle(&message, note);
                    self.replies.extend(has_reply.then(|| wire::opened(message)));
                }
                Err(Error::Timeout) if until == self.deadline => requester.0.expire(&mut note),
                Err(Error::Timeout) => return None,
                Err(error) => end = Some(Err(error.into())),
            }
        }
        let failure = end.and_then(Result::err);
        give_back(self.caller.take()?, failure.as_ref());
        Some(Gathered { replies: std::mem::take(&mut self.replies), failure })
    }
}
