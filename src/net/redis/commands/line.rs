//! A connection to one server, made when a command needs it, and the commands that wait for it.
//!
//! Invariant: every call is answered once, by its deadline, and one that changes something is sent again only after
//! the server has said that it did not run it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::sleep;

use super::{Call, Destination, Router};
use crate::net::redis::backoff::Backoff;
use crate::net::redis::cluster::redirection;
use crate::net::redis::connection::Connection;
use crate::net::redis::endpoint::Opened;
use crate::net::redis::keyring::Renewal;
use crate::net::redis::locator::Locator;
use crate::net::redis::resp::{Frame, Value};
use crate::net::redis::setback::{REPLICA, Setback, code, words};
use crate::net::redis::target::Address;
use crate::net::runtime::{DISOWNED, Reactor, own_reactor, unless_disowned};
use crate::sync::Lock;
use crate::{Error, Failure};

/// While calls wait, their deadlines are looked at this often, and those that were put off are tried again.
const TICK: Duration = Duration::from_millis(100);
/// Nodes that disagree may send a call back and forth. After this many times it pauses between.
const QUICK_REDIRECTIONS: u32 = 4;
/// Longer commands are left to the network thread, since the caller may be an event loop.
const SHORT_COMMAND: usize = 16 << 10;

pub(super) struct Line {
    /// `None` is the server that the URL leads to.
    pub address: Option<Address>,
    calls: Lock<Calls>,
    /// The connection while it is up. Callers only try this lock, and it is taken before `calls`.
    socket: Mutex<Option<Socket>>,
    has_queued: Notify,
    has_work: Notify,
    has_closed: Notify,
}

struct Socket {
    connection: Connection,
    /// It is asked before each write whether the host has closed our descriptors.
    reactor: Arc<Reactor>,
}

/// Keeps a connection in a line's `socket`, and closes it when dropped.
struct Served<'a>(&'a Line);

impl<'a> Served<'a> {
    fn new(line: &'a Line, connection: Connection) -> Self {
        *line.socket() = Some(Socket { connection, reactor: own_reactor() });
        Self(line)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> T) -> T {
        work(&mut self.0.socket().as_mut().expect("it is being served").connection)
    }
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        *self.0.socket() = None;
    }
}

#[derive(Default)]
struct Calls {
    queued: VecDeque<Call>,
    sent: VecDeque<Call>,
    put_off: VecDeque<Call>,
    /// Ticks with a call out, since the server last showed life.
    silent_ticks: u32,
}

impl Calls {
    fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.sent.is_empty() && self.put_off.is_empty()
    }
}

impl Line {
    pub fn new(address: Option<Address>) -> Self {
        Self {
            address,
            calls: Lock::default(),
            socket: Mutex::default(),
            has_queued: Notify::new(),
            has_work: Notify::new(),
            has_closed: Notify::new(),
        }
    }

    fn socket(&self) -> MutexGuard<'_, Option<Socket>> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Follow it with [`dispatch`](Self::dispatch).
    pub fn push(&self, call: Call) {
        self.calls.lock().queued.push_back(call);
    }

    /// Has the queued calls sent. On an idle line the caller writes, which takes less time than waking the network
    /// thread. On a busy one calls gather for that thread's next write.
    pub fn dispatch(&self, router: &Router) {
        let is_lone = |calls: &Calls| {
            calls.sent.is_empty() && calls.queued.len() == 1 && calls.queued[0].command.len() <= SHORT_COMMAND
        };
        let write = |Socket { connection, reactor }: &mut Socket| {
            reactor.is_ours()
                && self.send_queued(router, connection).is_ok()
                && connection.write_now(&mut Context::from_waker(Waker::noop()))
        };
        // Other connections are written in ways that can raise SIGPIPE, which only our own threads block.
        let may_write = router.endpoint.is_plain_tcp() && is_lone(&self.calls.lock());
        if !(may_write && self.socket.try_lock().is_ok_and(|mut socket| socket.as_mut().is_some_and(write))) {
            self.has_queued.notify_one();
        }
        self.has_work.notify_one();
    }

    pub fn close(&self) {
        self.has_closed.notify_waiters();
        self.has_closed.notify_one();
    }

    pub async fn run(self: Arc<Self>, router: Arc<Router>) {
        loop {
            let work = async {
                tokio::select! {
                    biased;
                    () = self.has_closed.notified() => {}
                    () = self.stay_connected(&router) => {}
                    () = self.keep_time(&router) => {}
                }
            };
            if unless_disowned(work).await.is_some() {
                break;
            }
            std::mem::forget(self.socket().take());
            // The waiters that were forgotten must not take the next notice.
            self.has_queued.notify_waiters();
            self.has_work.notify_waiters();
            self.break_off(&router, &Setback::connection(DISOWNED));
        }
        let Calls { queued, sent, put_off, .. } = std::mem::take(&mut *self.calls.lock());
        sent.into_iter().chain(put_off).chain(queued).for_each(|call| call.answer(Err(Error::Closed.into())));
    }

    async fn keep_time(&self, router: &Arc<Router>) {
        loop {
            while self.calls.lock().is_empty() {
                self.has_work.notified().await;
            }
            sleep(TICK).await;
            let put_off = std::mem::take(&mut self.calls.lock().put_off);
            self.expire(put_off).into_iter().for_each(|call| router.send(call));
        }
    }

    /// Fails the calls whose time is up, and gives back the rest of `put_off`.
    fn expire(&self, mut put_off: VecDeque<Call>) -> VecDeque<Call> {
        let (mut calls, now, mut late) = (self.calls.lock(), Instant::now(), Vec::new());
        let Calls { queued, sent, silent_ticks, .. } = &mut *calls;
        for call in queued.iter_mut().chain(&mut put_off).chain(&mut *sent).filter(|call| call.deadline <= now) {
            late.extend(call.answered.take().map(|answered| (answered, call.trouble.take())));
        }
        queued.retain(|call| call.answered.is_some());
        put_off.retain(|call| call.answered.is_some());
        if !sent.is_empty() {
            *silent_ticks += 1;
            self.has_queued.notify_one();
        }
        drop(calls);
        late.into_iter().for_each(|(answered, trouble)| answered(Err(super::timed_out(trouble))));
        put_off
    }

    async fn stay_connected(&self, router: &Arc<Router>) {
        let mut locator = self.address.is_none().then(|| Locator::new(router.endpoint.clone()));
        let mut backoff = Backoff::new(TICK / 2, TICK * 5);
        loop {
            while self.calls.lock().queued.is_empty() {
                self.has_queued.notified().await;
            }
            let started = Instant::now();
            let setback = match self.open(router, locator.as_mut()).await {
                Ok(opened) => self.serve(router, opened, locator.as_mut()).await,
                Err(setback) if setback.is_lasting => {
                    let queued = std::mem::take(&mut self.calls.lock().queued);
                    queued.into_iter().for_each(|call| call.answer(Err(setback.clone().into())));
                    setback
                }
                Err(setback) => setback,
            };
            self.break_off(router, &setback);
            backoff.reset_after(started.elapsed());
            sleep(backoff.pause()).await;
        }
    }

    async fn open(&self, router: &Router, locator: Option<&mut Locator>) -> Result<Opened, Setback> {
        let endpoint = &router.endpoint;
        let mut opened = match (locator, &self.address) {
            (_, Some(address)) => endpoint.open(address, endpoint.allowance()).await?,
            (locator, None) => locator.expect("a line has one or the other").open().await?.0,
        };
        opened.connection.input.allow_long_replies();
        if let Some(database) = &endpoint.target.database {
            opened.connection.output.command(&[b"SELECT", database.as_bytes()]);
            let selecting = opened.connection.receive(|answer| match answer.value {
                Value::Error(error) => Err(Setback::new(Error::Refused, words(error))),
                _ => Ok(()),
            });
            let selected = endpoint.allowance().limit(async { selecting.await? }).await;
            selected.map_err(|setback| setback.of("cannot SELECT the URL's database"))?;
        }
        Ok(opened)
    }

    /// Returns why the connection ended.
    async fn serve(&self, router: &Arc<Router>, opened: Opened, locator: Option<&mut Locator>) -> Setback {
        let Opened { connection, address, mut renewal, .. } = opened;
        let served = Served::new(self, connection);
        let failover = async {
            match locator {
                Some(locator) => locator.failover().await,
                None => std::future::pending().await,
            }
        };
        let conversation = async {
            loop {
                served.with(|connection| self.send_queued(router, connection))?;
                tokio::select! {
                    biased;
                    renewed = poll_fn(|cx| Renewal::poll(&mut renewal, cx)) => {
                        // The link's own connection tells of failures.
                        if let Ok(command) = renewed {
                            let (here, now) = (Destination::Server(None), Instant::now());
                            let login = Call::new(Vec::new(), here, false, now, Box::new(|_| ()));
                            served.with(|connection| {
                                connection.output.give(command);
                                self.calls.lock().sent.push_back(Call { is_login: true, ..login });
                            });
                        }
                        continue;
                    }
                    read = poll_fn(|cx| served.with(|it| it.poll_exchange(cx, false))) => read.map(drop)?,
                    () = self.has_queued.notified() => continue,
                }
                served.with(|connection| {
                    while let Some(received) = connection.input.next()? {
                        self.settle(router, received.frame, &address, &mut renewal)?;
                    }
                    Ok::<_, Setback>(())
                })?;
            }
        };
        let setback = tokio::select! {
            biased;
            ended = conversation => {
                let Err::<std::convert::Infallible, Setback>(setback) = ended;
                setback
            }
            setback = failover => setback,
        };
        setback.of(format_args!("the connection to {address} broke"))
    }

    fn send_queued(&self, router: &Router, connection: &mut Connection) -> Result<(), Setback> {
        let mut calls = self.calls.lock();
        if connection.take_progress() || calls.sent.is_empty() {
            calls.silent_ticks = 0;
        } else if TICK * calls.silent_ticks > router.endpoint.heartbeat().saturating_mul(3) {
            return Err(Setback::connection("the server has been silent for three heartbeats"));
        }
        while let Some(call) = calls.queued.pop_front() {
            if call.is_asking {
                connection.output.command(&[b"ASKING"]);
            }
            connection.output.copy(&call.command);
            calls.sent.push_back(call);
        }
        Ok(())
    }

    /// Gives an answer to the oldest call that is out.
    fn settle(
        &self,
        router: &Arc<Router>,
        answer: Frame<'_>,
        server: &Address,
        renewal: &mut Option<Renewal>,
    ) -> Result<(), Setback> {
        let mut calls = self.calls.lock();
        if answer.value == Value::Push
            || std::mem::take(&mut calls.sent.front_mut().ok_or_else(Setback::not_resp)?.is_asking)
        {
            return Ok(());
        }
        let mut call = calls.sent.pop_front().expect("there is a front");
        drop(calls);
        if call.is_login {
            Renewal::settle(renewal, answer.value);
            return Ok(());
        }
        let Value::Error(error) = answer.value else {
            call.answer(Ok(answer));
            return Ok(());
        };
        if call.answered.is_none() {
            return Ok(());
        }
        call.trouble = Some(format!("{server} answered {}", words(error)));
        match (code(error), redirection(error, server)) {
            (kind @ (b"MOVED" | b"ASK"), Some((slot, address))) => {
                (call.is_asking, call.redirections) = (kind == b"ASK", call.redirections + 1);
                if !call.is_asking {
                    router.learn(slot, address.clone());
                }
                match call.redirections % QUICK_REDIRECTIONS {
                    0 => self.calls.lock().put_off.push_back(call),
                    _ => router.send_to(Some(address), call),
                }
            }
            (b"READONLY", _) => {
                self.calls.lock().put_off.push_back(call);
                return Err(Setback::connection(REPLICA));
            }
            (b"LOADING" | b"TRYAGAIN" | b"CLUSTERDOWN" | b"MASTERDOWN" | b"BUSY", _) => {
                self.calls.lock().put_off.push_back(call)
            }
            _ => {
                let failure = (call.explain)(error);
                call.answer(Err(failure));
            }
        }
        Ok(())
    }

    /// Puts off every call that can be sent again, for the router to place anew, and fails the others.
    fn break_off(&self, router: &Router, setback: &Setback) {
        self.address.iter().for_each(|address| router.forget(address));
        let mut calls = self.calls.lock();
        let (again, lost): (Vec<_>, Vec<_>) = calls.sent.drain(..).partition(|call| call.is_repeatable);
        let Calls { queued, put_off, .. } = &mut *calls;
        let (again, impatient): (Vec<_>, Vec<_>) =
            again.into_iter().chain(queued.drain(..)).partition(|call| call.is_patient);
        put_off.extend(again);
        put_off.iter_mut().for_each(|call| call.trouble = Some(setback.to_string()));
        drop(calls);
        impatient.into_iter().for_each(|call| call.answer(Err(setback.clone().into())));
        let failure = Failure::new(Error::Connection, format!("{setback}; the server may have made the change"));
        lost.into_iter().for_each(|call| call.answer(Err(failure.clone())));
    }
}
