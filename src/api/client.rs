//! A client: its subscriptions, and its end.

use std::fmt;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use crate::broker::BrokerState;
use crate::broker::callback::{Callback, UserData};
use crate::broker::hook::ErrorFn;
use crate::broker::transport::{Completion, Request};
use crate::broker::{self, Backlog, ClientState, GapFn, Received};
use crate::message::{Envelope, Gap};
use crate::routes::{Kind, Subscriber};
use crate::sync::{Deadline, Lock};
use crate::{Error, Failure, Freed, MailboxOptions, Message, OwnedMessage, Queued, Result};

/// A set of subscriptions with one receiver. Dropping it is [`free`](Self::free).
///
/// Each change returns how many channels and patterns the client then holds. Subscribing twice, or
/// removing what is not held, changes nothing.
///
/// ```
/// let broker = pubsub::Broker::new();
/// let client = broker.client(|message| println!("{message:?}"));
/// assert_eq!(client.subscribe("foo")?, 1);
/// assert_eq!(client.psubscribe("f*")?, 2);
/// assert_eq!(broker.publish("foo", "once for each subscription")?, 2);
/// assert_eq!(client.punsubscribe_all()?, 1);
/// # Ok::<(), pubsub::Error>(())
/// ```
#[must_use = "dropping a client ends its subscriptions"]
pub struct Client {
    /// What the callback captured, until the client is freed.
    data: Lock<Option<UserData>>,
    state: Arc<ClientState>,
    broker: Arc<BrokerState>,
}

impl Client {
    /// Subscribes to a channel. Any publish that starts after this returns reaches the client.
    pub fn subscribe(&self, channel: impl AsRef<[u8]>) -> Result<usize> {
        self.subscribe_to(Kind::Channel, channel.as_ref())
    }

    /// Subscribes to a Redis pattern: `*`, `?`, `[abc]`, `[^abc]`, `[a-z]` and `\x`, on bytes.
    pub fn psubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.subscribe_to(Kind::Pattern, pattern.as_ref())
    }

    /// Subscribes to a path pattern, such as `sensors/*/temp`, `logs/**/error` or `*.{png,jpg}`.
    /// A malformed one is refused with its cause.
    pub fn path_subscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.subscribe_to(Kind::Path, pattern.as_ref())
    }

    /// Leaves a channel. It never waits, so a callback may still be running on another thread.
    pub fn unsubscribe(&self, channel: impl AsRef<[u8]>) -> Result<usize> {
        self.unsubscribe_from(Kind::Channel, channel.as_ref())
    }

    /// Leaves a Redis pattern.
    pub fn punsubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.unsubscribe_from(Kind::Pattern, pattern.as_ref())
    }

    /// Leaves a path pattern.
    pub fn path_unsubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<usize> {
        self.unsubscribe_from(Kind::Path, pattern.as_ref())
    }

    /// Leaves every channel.
    pub fn unsubscribe_all(&self) -> Result<usize> {
        self.unsubscribe_from_all(Kind::Channel)
    }

    /// Leaves every pattern, of both kinds.
    pub fn punsubscribe_all(&self) -> Result<usize> {
        self.unsubscribe_from_all(Kind::Pattern)
    }

    /// The client's channels, in no order.
    pub fn channels(&self) -> Vec<Vec<u8>> {
        self.names(Kind::Channel)
    }

    /// The client's Redis patterns, in no order.
    pub fn patterns(&self) -> Vec<Vec<u8>> {
        self.names(Kind::Pattern)
    }

    /// The client's path patterns, in no order.
    pub fn path_patterns(&self) -> Vec<Vec<u8>> {
        self.names(Kind::Path)
    }

    /// What waits in the client's mailbox, or in its share of the backlog.
    pub fn queued(&self) -> Queued {
        self.broker.queued(&self.state)
    }

    /// How many messages the client has lost to overflow, had replaced by a later one, or left waiting for its
    /// callback when it unsubscribed or closed.
    pub fn dropped(&self) -> u64 {
        self.broker.dropped(&self.state)
    }

    /// Sets the hook that hears of each loss at its place: after every older message, and before any newer one. It is
    /// given how many messages were missed, if that is known. After an outage it is called once the subscriptions hold
    /// again, so a cache that it clears misses no invalidation.
    ///
    /// It runs on the thread that receives, or that runs the client's callback.
    ///
    /// ```
    /// use pubsub::{Broker, MailboxOptions, Overflow};
    ///
    /// let broker = Broker::new();
    /// let mailbox = broker.mailbox(MailboxOptions::new().max_messages(1).overflow(Overflow::DropOldest));
    /// mailbox.on_gap(|missed| assert_eq!(missed, Some(1)));
    /// mailbox.subscribe("news")?;
    /// broker.publish("news", "lost").and(broker.publish("news", "kept"))?;
    /// assert_eq!(mailbox.receive()?.data(), b"kept");
    /// # Ok::<(), pubsub::Error>(())
    /// ```
    pub fn on_gap(&self, hook: impl Fn(Option<u64>) + Send + Sync + 'static) {
        self.set_gap_hook(Some(Arc::new(hook)));
    }

    /// Whether the client has been cut off by [`Overflow::Disconnect`](crate::Overflow). It turns true at once,
    /// while what was queued is still to be read, and [the error hook](crate::Broker::on_error) is told.
    pub fn overflowed(&self) -> bool {
        self.broker.catch_up();
        self.broker.settle_member(&self.state);
        self.state.has_overflowed()
    }

    /// How many times the client may have missed messages that [`dropped`](Self::dropped) cannot count, as in an
    /// outage. On an embedded broker it stays 0.
    pub fn gaps(&self) -> u64 {
        self.broker.catch_up();
        self.state.gaps.load(Relaxed)
    }

    /// Waits until this client's subscriptions hold for publishers everywhere. Unlike
    /// [`Broker::flush`](crate::Broker::flush), it does not fail because a publish was lost. On an embedded broker it
    /// returns at once. `Duration::MAX` waits for ever.
    pub fn flush(&self, timeout: Duration) -> Result<(), Failure> {
        self.state.check_open()?;
        if let Some(dealer) = self.dealer() {
            return dealer.flush(self.state.group(), timeout).map(drop);
        }
        let request = Request::Subscriptions(&self.state);
        self.broker.transport().map_or(Ok(()), |transport| transport.ask(request, timeout).map(drop))
    }

    /// Ends every subscription for good, without waiting. What is in a mailbox stays readable. A group's member hands
    /// back the messages that it has not begun, unless it is the group's last member.
    /// On Redis the last member waits briefly, for its dealer's queue.
    pub fn close(&self) {
        if !self.state.is_closed() {
            self.broker.catch_up();
        }
        self.broker.dismiss(&self.state, Error::Closed);
    }

    /// Closes the client, waits for its callback to end on other threads, and drops the callback.
    ///
    /// It gives [`Freed::Deferred`] if the callback is on this thread's stack, or if waiting would
    /// complete a cycle of threads that free each other's clients.
    pub fn free(self) -> Freed {
        if self.state.mailbox().is_ok() { Freed::Done } else { self.retire(true) }
    }

    /// Like [`free`](Self::free), for a caller that holds a lock which the callback takes.
    pub fn free_nowait(self) {
        self.retire(false);
    }
}

impl Client {
    pub(super) fn with_callback(
        broker: &Arc<BrokerState>,
        callback: Callback,
        backlog: Option<Arc<Backlog>>,
        options: MailboxOptions,
    ) -> Self {
        let state = broker.admit(ClientState::with_callback(broker, &callback, backlog, options));
        Self { data: Lock::new(Some(callback.data)), state, broker: broker.clone() }
    }

    pub(super) fn with_mailbox(broker: &Arc<BrokerState>, options: MailboxOptions) -> Result<Self> {
        Ok(Self {
            data: Lock::default(),
            state: broker.admit(ClientState::with_mailbox(broker, options)?),
            broker: broker.clone(),
        })
    }

    #[allow(dead_code, reason = "only higher layers ask")]
    pub(crate) fn state(&self) -> &Arc<ClientState> {
        &self.state
    }

    #[allow(dead_code, reason = "only higher layers ask")]
    pub(crate) fn broker(&self) -> &Arc<BrokerState> {
        &self.broker
    }

    /// Subscribes as a member of a group, which is the client's only one. Its other subscriptions stay plain.
    #[allow(dead_code, reason = "only requests ask")]
    pub(crate) fn subscribe_in_group(&self, group: &[u8], kind: Kind, name: &[u8]) -> Result<usize> {
        self.broker.subscribe_in_group(&self.state, crate::log::group_number(group), kind, name)
    }

    /// Has `hook` hear of this client's losses and cut-off, in place of the broker's hook or the backlog's host.
    pub(crate) fn set_loss_hook(&self, hook: Option<Arc<ErrorFn>>) {
        self.state.on_loss.set(hook);
    }

    pub(crate) fn set_gap_hook(&self, hook: Option<Arc<GapFn>>) {
        self.state.cursor.marks_gaps.store(hook.is_some() || self.state.options().gaps_as_messages, Relaxed);
        self.state.on_gap.set(hook);
    }

    pub(crate) fn count_dropped(&self, count: u64) {
        self.state.cursor.count_dropped(count);
    }

    pub(crate) fn subscribe_to(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        self.broker.subscribe(&self.state, kind, name)
    }

    pub(crate) fn unsubscribe_from(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        self.broker.unsubscribe(&self.state, kind, name)
    }

    /// Leaves every channel, or else every pattern of both kinds.
    pub(crate) fn unsubscribe_from_all(&self, kind: Kind) -> Result<usize> {
        self.broker.unsubscribe_all(&self.state, kind)
    }

    /// Tells the broker's error hook that the client's owner could not handle `message`.
    pub(crate) fn report(&self, failure: &crate::Failure, message: &crate::Message) {
        self.broker.clone().on_error.report(failure, Some(message));
    }

    pub(crate) fn names(&self, kind: Kind) -> Vec<Vec<u8>> {
        self.state.holdings().lock().names(kind)
    }

    #[inline(always)]
    fn owner(&self) -> (&BrokerState, &ClientState) {
        (&self.broker, &self.state)
    }

    /// Hands `take` between one and `most` of a mailbox's messages, waiting up to `timeout` for the first.
    /// `take` runs under a lock, and only stores them.
    #[inline(always)]
    pub(crate) fn take_messages(
        &self,
        timeout: Option<Duration>,
        most: usize,
        mut take: impl FnMut(OwnedMessage),
    ) -> Result<usize> {
        if most == 1
            && let Some(message) = self.state.cursor.take_in_streak()
        {
            take(message);
            return Ok(1);
        }
        self.take_under_lock(timeout, most, take)
    }

    #[inline(never)]
    fn take_under_lock(
        &self,
        timeout: Option<Duration>,
        most: usize,
        mut take: impl FnMut(OwnedMessage),
    ) -> Result<usize> {
        let mailbox = self.state.mailbox()?;
        let received = mailbox.receive(
            self.owner(),
            timeout,
            most,
            #[inline(always)]
            |envelope, pattern| take(OwnedMessage::new(envelope, pattern)),
        );
        match received? {
            Received::Messages(count) => Ok(count),
            Received::Gap(gap) if self.state.options().gaps_as_messages => {
                take(OwnedMessage::of_gap(gap));
                Ok(1)
            }
            Received::Gap(gap) => {
                let (broker, state) = (self.broker.clone(), self.state.clone());
                past_gaps(&state, gap, timeout, &mut |left| {
                    let copy =
                        |envelope: &Envelope<'_>, pattern: Option<&[u8]>| take(OwnedMessage::new(envelope, pattern));
                    state.mailbox()?.receive((&broker, &state), left, most, copy)
                })
            }
        }
    }

    /// Shows `take` up to `most` of the messages that wait in a mailbox. It runs under a lock, and only copies them.
    #[cfg(feature = "server")]
    #[inline]
    pub(crate) fn take_in_place(&self, most: usize, take: impl FnMut(&Envelope<'_>, Option<&[u8]>)) -> Result<usize> {
        match self.state.mailbox()?.receive(self.owner(), Some(Duration::ZERO), most, take)? {
            Received::Messages(count) => Ok(count),
            Received::Gap(_) => Ok(0),
        }
    }

    /// Calls `visit` for between one and `most` of a mailbox's messages where they lie, waiting up to `timeout` for the
    /// first. It may free the client.
    #[inline(always)]
    pub(crate) fn poll_with(
        &self,
        timeout: Option<Duration>,
        most: usize,
        mut visit: impl FnMut(&Message),
    ) -> Result<usize> {
        let (broker, state) = (self.broker.clone(), self.state.clone());
        let mut poll = |timeout| state.mailbox()?.poll((&broker, &state), timeout, most, &mut visit);
        match poll(timeout)? {
            Received::Messages(count) => Ok(count),
            Received::Gap(gap) => past_gaps(&state, gap, timeout, &mut poll),
        }
    }

    /// As [`broker::Mailbox::add_waker`]. `None` removes them all.
    pub(crate) fn add_waker(&self, waker: Option<&Waker>, is_lasting: bool) -> Result<()> {
        let mailbox: &broker::Mailbox = self.state.mailbox()?;
        match waker {
            Some(waker) => mailbox.add_waker(self.owner(), waker, is_lasting),
            None => mailbox.remove_wakers(),
        }
        Ok(())
    }

    /// Forgets a waker that was to be woken once.
    pub(crate) fn remove_waker(&self, waker: &Waker) {
        self.state.mailbox().iter().for_each(|mailbox| mailbox.remove_waker(waker));
    }

    pub(crate) fn raw_fd(&self) -> Result<RawFd> {
        self.state.mailbox()?.fd(self.owner())
    }

    /// The dealer, if it and not the transport knows whether this client's subscriptions hold.
    fn dealer(&self) -> Option<&dyn broker::Dealer> {
        self.broker.dealer().filter(|_| self.state.options().group != 0)
    }

    /// Like [`flush`](Self::flush), without waiting. What needs no transport is answered on this thread.
    pub(crate) fn flush_then(&self, timeout: Duration, done: Completion) {
        if let Some(dealer) = self.dealer().filter(|_| self.state.check_open().is_ok()) {
            return dealer.flush_then(self.state.group(), timeout, done);
        }
        match self.broker.transport().filter(|_| self.state.check_open().is_ok()) {
            Some(transport) => transport.ask_then(Request::Subscriptions(&self.state), timeout, done),
            None => done(self.flush(timeout).map(|()| 0)),
        }
    }

    /// All that [`free`](Self::free) does, or without `wait` all that `free_nowait` does, except that
    /// the handle stays usable. It may be called again, and from several threads.
    pub(crate) fn retire(&self, wait: bool) -> Freed {
        self.close();
        let data = self.data.lock().take();
        self.broker.after_callback(&self.state, data, wait)
    }

    /// Frees the client that `owner` holds, and drops `owner` once the callback is over. Until then
    /// the callback may go on using the client.
    pub(crate) fn free_owner(owner: impl AsRef<Self> + Send + 'static, wait: bool) -> Freed {
        let this = owner.as_ref();
        if this.state.mailbox().is_ok() {
            return Freed::Done;
        }
        this.close();
        let (broker, state, data) = (this.broker.clone(), this.state.clone(), this.data.lock().take());
        broker.after_callback(&state, (data, owner), wait)
    }
}

/// Tells the client's hook of a gap, and goes on receiving. The hook may free the client.
#[cold]
fn past_gaps(
    client: &ClientState,
    mut gap: Gap,
    timeout: Option<Duration>,
    receive: &mut dyn FnMut(Option<Duration>) -> Result<Received>,
) -> Result<usize> {
    let deadline = Deadline::after(timeout);
    loop {
        if let Some(hook) = client.on_gap.get() {
            // The panic has been printed, and there is nobody further to tell.
            drop(catch_unwind(AssertUnwindSafe(move || hook(gap.count()))));
        }
        match receive(deadline.left())? {
            Received::Messages(count) => return Ok(count),
            Received::Gap(next) => gap = next,
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Ok(mailbox) = self.state.mailbox() {
            self.close();
            mailbox.clear(self.owner());
            self.broker.release(&self.state);
        } else if self.data.lock().is_some() {
            self.retire(true);
        }
        self.set_loss_hook(None);
        self.set_gap_hook(None);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("queued", &self.queued())
            .field("dropped", &self.dropped())
            .finish_non_exhaustive()
    }
}
