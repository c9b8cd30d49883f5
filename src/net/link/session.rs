//! The task that keeps a link up: it connects, sends the outbox, settles the replies, and starts over.
//!
//! Invariant: commands reach the connection in the outbox's order, after the subscriptions that a
//! new connection needs. A publish is handed to a connection once; if that breaks first, the publish
//! is reported as possibly lost and never sent again.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{PushInfo, RedisResult, Value};
use tokio::time::{Instant, sleep};

use super::batch::{Batch, Ledger, Purpose};
use super::endpoint::{Connection, Endpoint, NOT_RESP};
use super::mirror::Mirror;
use super::outbox::{Entry, Load, Outbox};
use super::trouble::{Trouble, words};
use crate::delivery::broker::BrokerState;
use crate::delivery::hook::quoted;
use crate::delivery::transport::Completion;
use crate::net::notices::Notices;
use crate::{Error, Failure, Result, Status};

/// How much may be sent and unacknowledged. An outage can cost that much, and the server's output
/// buffer must hold what comes back for it.
const WINDOW_BYTES: usize = 2 << 20;
const WINDOW_BATCHES: usize = 256;
/// While a batch is on its way, later publishes gather until its reply, or for this long.
const LINGER: Duration = Duration::from_millis(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

const TORN: &str = "the server sent a torn message, as Valkey 9.0 to 9.1.0 do to a publisher that subscribes to \
    its own message of 16 KiB or more; upgrade it, or set its min-string-size-avoid-copy-reply to 0";

const PANICKED: &str = "the network thread panicked";

type Replies = Pin<Box<dyn Future<Output = RedisResult<Vec<Value>>> + Send>>;

pub(super) struct Session {
    endpoint: Endpoint,
    heartbeat: Duration,
    outbox: Arc<Outbox>,
    notices: Notices,
    trouble: Trouble,
    /// The connection's driver shares it, on this same task.
    mirror: Arc<Mutex<Mirror>>,
    /// Taken from the outbox, and not yet sent.
    taken: VecDeque<Entry>,
    in_flight: VecDeque<(Replies, Ledger)>,
    bytes_in_flight: usize,
    /// When the link broke, while it is down.
    down_since: Option<Instant>,
}

fn lock(mirror: &Mutex<Mirror>) -> MutexGuard<'_, Mirror> {
    mirror.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    pub fn new(
        endpoint: Endpoint,
        heartbeat: Duration,
        broker: Arc<BrokerState>,
        outbox: Arc<Outbox>,
        notices: Notices,
    ) -> Self {
        Self {
            endpoint,
            heartbeat,
            outbox,
            trouble: Trouble::new(notices.clone()),
            notices,
            mirror: Arc::new(Mutex::new(Mirror::new(broker))),
            taken: VecDeque::new(),
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            down_since: None,
        }
    }

    /// Tells `connected` how the first attempt went. If it went well, this never ends.
    pub async fn run(mut self, connected: Completion) {
        let mut connection = match self.open().await {
            Ok(connection) => connection,
            Err(failure) => return connected(Err(failure)),
        };
        connected(Ok(0));
        let mut backoff = FIRST_BACKOFF;
        loop {
            let opened = Instant::now();
            let cause = self.serve(connection).await;
            self.break_off(&cause);
            if opened.elapsed() > MAX_BACKOFF {
                backoff = FIRST_BACKOFF;
            }
            connection = self.reconnect(&mut backoff).await;
            self.restore();
        }
    }

    async fn open(&mut self) -> Result<Connection, Failure> {
        let mirror = self.mirror.clone();
        let pushes = move |push: PushInfo| {
            lock(&mirror).hear(push);
            Ok::<(), std::convert::Infallible>(())
        };
        let connection = unless_it_panics(self.endpoint.open(pushes, WINDOW_BATCHES)).await;
        let panicked = || Failure::new(Error::Connection, format!("cannot connect to {}: {PANICKED}", self.endpoint));
        let connection = connection.ok_or_else(panicked)??;
        let (mirror, vitals, mut driver) = (self.mirror.clone(), connection.vitals.clone(), connection.driver);
        let driver = Box::pin(std::future::poll_fn(move |cx| {
            let outcome = driver.as_mut().poll(cx);
            let mut mirror = lock(&mirror);
            mirror.deliver_burst();
            if std::mem::take(&mut mirror.is_torn) {
                vitals.set_end(TORN);
                return Poll::Ready(());
            }
            outcome
        }));
        Ok(Connection { driver, ..connection })
    }

    async fn reconnect(&mut self, backoff: &mut Duration) -> Connection {
        let mut was_turned_away = false;
        loop {
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            *backoff = MAX_BACKOFF.min(*backoff * 2);
            self.outbox.sweep();
            let failure = match self.open().await {
                Ok(connection) => return connection,
                Err(failure) => failure,
            };
            self.outbox.set_outage(Some(failure.to_string()));
            // Waiting may not cure this, so somebody should know.
            if matches!(failure.error(), Error::Auth | Error::Refused) && !std::mem::replace(&mut was_turned_away, true)
            {
                self.notices.failure(failure);
            }
        }
    }

    /// Puts the subscriptions that the last connection held first. The link counts as back once the
    /// server has those, and the ones that were made since.
    fn restore(&mut self) {
        self.taken.retain(|entry| !matches!(entry, Entry::Restore(_) | Entry::Restored));
        self.taken.append(&mut self.outbox.take());
        let last_join = self.taken.iter().rposition(|entry| matches!(entry, Entry::Join(_)));
        self.taken.insert(last_join.map_or(0, |index| index + 1), Entry::Restored);
        lock(&self.mirror).restart().into_iter().for_each(|name| self.taken.push_front(Entry::Restore(name)));
    }

    /// Returns why the connection ended.
    async fn serve(&mut self, connection: Connection) -> String {
        let Connection { commands, mut driver, vitals } = connection;
        let ended = || vitals.end().unwrap_or(NOT_RESP).to_owned();
        let mut beat = std::pin::pin!(sleep(self.heartbeat));
        let mut is_testing = false;
        loop {
            let must_look_again = self.send(&commands);
            let oldest = std::future::poll_fn(|cx| {
                self.in_flight.front_mut().map_or(Poll::Pending, |(replies, _)| replies.as_mut().poll(cx))
            });
            tokio::select! {
                biased;
                () = &mut beat => {
                    // Bytes may have come while this thread was held up.
                    if has_ended(&mut driver).await {
                        return ended();
                    }
                    let is_quiet = !vitals.take_progress();
                    if is_quiet && is_testing {
                        return format!("no answer to a heartbeat within {:?}", self.heartbeat);
                    }
                    is_testing = is_quiet;
                    if is_quiet && self.in_flight.is_empty() {
                        let mut batch = Batch::default();
                        batch.ping(Purpose::Ping);
                        self.launch(batch, &commands);
                    }
                    self.trouble.beat();
                    beat.set(sleep(self.heartbeat));
                }
                replies = oldest => match replies {
                    Ok(replies) => self.settle(&replies),
                    Err(_) => {
                        self.in_flight[0].0 = Box::pin(std::future::pending());
                        return ended();
                    }
                },
                // Ahead of the driver: in a flood that spends the task's budget, and then no timer fires.
                () = sleep(LINGER), if must_look_again => {}
                () = &mut driver => return ended(),
                () = self.outbox.stirred() => {}
            }
        }
    }

    /// Sends what the window has room for. Returns whether publishes may gather without a wake.
    fn send(&mut self, commands: &MultiplexedConnection) -> bool {
        if !self.in_flight.is_empty() {
            self.outbox.sweep();
        }
        let mut has_taken = false;
        while self.bytes_in_flight < WINDOW_BYTES && self.in_flight.len() < WINDOW_BATCHES {
            if self.taken.is_empty() {
                if has_taken {
                    return true;
                }
                self.taken = self.outbox.take();
                if self.taken.is_empty() {
                    return false;
                }
                has_taken = true;
            }
            let batch = self.fill();
            if !batch.commands.is_empty() {
                self.launch(batch, commands);
            }
        }
        false
    }

    fn fill(&mut self) -> Batch {
        let (mut batch, mut mirror) = (Batch::default(), lock(&self.mirror));
        while !batch.is_full()
            && let Some(entry) = self.taken.pop_front()
        {
            batch.add(entry, &mut mirror);
        }
        batch
    }

    fn launch(&mut self, Batch { commands, ledger }: Batch, connection: &MultiplexedConnection) {
        let mut connection = connection.clone();
        let request = async move { connection.send_packed_commands(&commands, 0, commands.len()).await };
        // The first poll queues the request. It is made here, with no budget to run out of, so that
        // no later request can get ahead.
        let mut replies: Replies = Box::pin(tokio::task::unconstrained(request));
        if let Poll::Ready(outcome) = replies.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            replies = Box::pin(std::future::ready(outcome));
        }
        self.bytes_in_flight += ledger.bytes;
        self.in_flight.push_back((replies, ledger));
    }

    /// Acts on the replies to the oldest batch.
    fn settle(&mut self, replies: &[Value]) {
        let (_, ledger) = self.in_flight.pop_front().expect("it was answered");
        self.bytes_in_flight -= ledger.bytes;
        self.outbox.settle(ledger.load);
        let mut replies = replies.iter();
        for purpose in ledger.purposes {
            match (purpose, replies.next()) {
                (Purpose::Publishes(count), first) => {
                    for reply in first.into_iter().chain(replies.by_ref().take(count - 1)) {
                        if let Value::ServerError(error) = reply {
                            self.trouble.report_refused_publish(error);
                        }
                    }
                }
                (Purpose::Confirm(caller), Some(Value::ServerError(error))) => {
                    if caller.send(Err(Trouble::refused_publish(error))).is_err() {
                        self.trouble.report_refused_publish(error);
                    }
                }
                (Purpose::Confirm(caller), reply) => {
                    let count = if let Some(&Value::Int(count)) = reply { usize::try_from(count).ok() } else { None };
                    let _ = caller.send(count.ok_or_else(|| Failure::new(Error::Connection, NOT_RESP)));
                }
                (Purpose::Subscribe(name, ticket), reply) => {
                    lock(&self.mirror).answered(ticket);
                    if let Some(Value::ServerError(error)) = reply {
                        let (kind, name) = (if name.is_pattern { "pattern" } else { "channel" }, quoted(&name.text));
                        let text = format!("the server refused a subscription to the {kind} {name}: {}", words(error));
                        self.trouble.report(Failure::new(Error::Refused, text));
                    }
                }
                (Purpose::Flush(number, caller), _) => self.trouble.answer_flush(number, caller, &self.outbox),
                (Purpose::Idle(caller), _) => drop(caller.send(Ok(0))),
                (Purpose::Restored, _) => {
                    let outage = self.down_since.take().map_or(Duration::ZERO, |since| since.elapsed());
                    self.outbox.set_outage(None);
                    let cause = format!("connected to {} again after {outage:.1?}", self.endpoint);
                    self.notices.status(Status::Connected, cause);
                }
                // If the server refuses to unsubscribe, what it goes on sending reaches nobody.
                (Purpose::Unsubscribe | Purpose::Ping, _) => {}
            }
        }
    }

    /// Accounts for a connection that has ended.
    fn break_off(&mut self, cause: &str) {
        let mut cx = Context::from_waker(Waker::noop());
        while let Some(Poll::Ready(Ok(replies))) = self.in_flight.front_mut().map(|(it, _)| it.as_mut().poll(&mut cx)) {
            self.settle(&replies);
        }
        let broke = format!("the link to {} broke: {cause}", self.endpoint);
        self.outbox.set_outage(Some(broke.clone()));
        if self.down_since.is_none() {
            self.down_since = Some(Instant::now());
            self.notices.status(Status::Disconnected, broke.clone());
        }

        let (mut load, mut lost, mut waiting) = (Load::default(), 0, Vec::new());
        for (_, ledger) in std::mem::take(&mut self.in_flight) {
            load.add(ledger.load);
            waiting.extend(ledger.purposes);
        }
        self.bytes_in_flight = 0;
        self.outbox.settle(load);
        let mut flushes = Vec::new();
        for purpose in waiting {
            match purpose {
                Purpose::Publishes(count) => lost += count,
                Purpose::Confirm(caller) => {
                    let failure = Failure::new(Error::Connection, format!("{broke}; the publish may be lost"));
                    lost += usize::from(caller.send(Err(failure)).is_err());
                }
                Purpose::Flush(number, caller) => flushes.push(Entry::Flush(number, caller)),
                Purpose::Idle(caller) => flushes.push(Entry::Idle(caller)),
                Purpose::Subscribe(..) | Purpose::Unsubscribe | Purpose::Restored | Purpose::Ping => {}
            }
        }
        if lost > 0 {
            self.trouble
                .report(Failure::new(Error::Connection, format!("{broke}; publishes that may be lost: {lost}")));
        }
        // A flush has its answer if something was lost. If not, the next connection can still give it.
        for entry in flushes.into_iter().rev() {
            match entry {
                Entry::Flush(number, caller) if lost > 0 => self.trouble.answer_flush(number, caller, &self.outbox),
                Entry::Idle(caller) if lost > 0 => drop(caller.send(Ok(0))),
                entry => self.taken.push_front(entry),
            }
        }
    }
}

impl Drop for Session {
    /// After a panic nothing more will be sent, so no caller may go on queueing or waiting.
    fn drop(&mut self) {
        if std::thread::panicking() {
            let cause = format!("the link to {} has ended for good: {PANICKED}", self.endpoint);
            self.outbox.set_outage(Some(cause.clone()));
            self.outbox.close();
            self.notices.status(Status::Disconnected, cause);
        }
    }
}

/// Tokio panics if it cannot start the thread that resolves a host's name. A later attempt may do better.
async fn unless_it_panics<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = std::pin::pin!(future);
    let mut poll = |cx: &mut Context<'_>| catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx)));
    std::future::poll_fn(|cx| poll(cx).map_or(Poll::Ready(None), |outcome| outcome.map(Some))).await
}

/// Polls the driver once.
async fn has_ended(driver: &mut (impl Future<Output = ()> + Unpin)) -> bool {
    std::future::poll_fn(|cx| Poll::Ready(Pin::new(&mut *driver).poll(cx).is_ready())).await
}
