//! The link to a Redis or Valkey server.
//!
//! Callers put publishes and changes of subscription in the [`outbox`], in call order. One task on
//! the network thread, the [`session`], sends them as pipelines, and gives each push to the
//! subscriptions that its [`mirror`] names. What users must be told goes to the [`notices`] thread.
//!
//! Invariant: no caller waits for the network unless it asked to, the network thread waits for no
//! user, and a forked child touches none of this.

mod batch;
mod endpoint;
mod mirror;
mod outbox;
mod session;
mod socket;
mod trouble;

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::oneshot;

use self::endpoint::Endpoint;
use self::outbox::Outbox;
use self::session::Session;
use crate::delivery::broker::BrokerState;
use crate::delivery::transport::{Answer, Completion, Request, Transport};
use crate::delivery::{Origin, PublishCall, Subscription, start_delivery_thread};
use crate::ground::inherited::ThisProcess;
use crate::ground::{Deadline, Lock, Parker};
use crate::net::notices::Notices;
use crate::net::runtime::Runtime;
use crate::{Broker, ConnectOptions, Error, Failure, Result, Status};

/// How long past its timeout a caller waits for the network thread to say that the time is up.
const GRACE: Duration = Duration::from_secs(1);

struct Link(ThisProcess<Handles>);

struct Handles {
    broker: Weak<BrokerState>,
    outbox: Arc<Outbox>,
    close_timeout: Duration,
    /// Gone once the link has closed, because a client can keep the rest in memory for long.
    threads: Lock<Option<Threads>>,
}

struct Threads {
    runtime: Runtime,
    notices: Notices,
    /// Dropping it ends the session.
    _stop: oneshot::Sender<()>,
}

pub(crate) fn connect(url: &str, options: ConnectOptions) -> Result<Broker, Failure> {
    let endpoint = Endpoint::new(url, &options)?;
    let broker = Broker::new();
    let (runtime, notices) = (Runtime::share()?, Notices::start(&broker.state)?);
    start_delivery_thread(&broker.state)?;
    let outbox = Arc::new(Outbox::new(options.max_buffered_bytes));
    let (_stop, stopped) = oneshot::channel();

    wait(options.timeout, |connected| {
        let session = Session::new(endpoint, options.heartbeat, broker.state.clone(), outbox.clone(), notices.clone());
        let share = runtime.clone();
        runtime.handle()?.spawn(async move {
            tokio::select! {
                _ = stopped => {}
                () = session.run(connected) => {}
            }
            drop(share);
        });
        Ok(())
    })?;

    let threads = Lock::new(Some(Threads { runtime, notices, _stop }));
    let handles =
        Handles { broker: Arc::downgrade(&broker.state), outbox, close_timeout: options.close_timeout, threads };
    broker.state.set_transport(Box::new(Link(ThisProcess::new(handles))));
    Ok(broker)
}

/// Starts something that answers within `timeout`, and sleeps until it has.
fn wait(timeout: Duration, start: impl FnOnce(Completion) -> Result<()>) -> Answer {
    let (slot, parker) = (Arc::new(Lock::new(None)), Parker::default());
    let (filled, waker) = (slot.clone(), parker.clone());
    start(Box::new(move |answer| {
        *filled.lock() = Some(answer);
        waker.wake();
    }))?;
    parker.sleep(Deadline::after(timeout.checked_add(GRACE)));
    slot.lock().take().unwrap_or_else(|| Err(Error::Timeout.into()))
}

impl Handles {
    fn threads(&self) -> Result<(Runtime, Notices)> {
        let threads = self.threads.lock();
        threads.as_ref().map(|threads| (threads.runtime.clone(), threads.notices.clone())).ok_or(Error::Closed)
    }

    /// Queues the request. The future gives its answer, and must run on the network thread.
    fn request(&self, request: Request<'_>, timeout: Duration) -> Result<impl Future<Output = Answer> + use<>> {
        let (reply, answer) = oneshot::channel();
        self.outbox.request(request, reply)?;
        if let (Request::Publish { .. }, Some(broker)) = (request, self.broker.upgrade()) {
            PublishCall::new(&broker, &crate::ground::Thread::current(), &Origin::PLAIN).count(1, 0);
        }
        let outbox = self.outbox.clone();
        Ok(async move {
            match tokio::time::timeout(timeout, answer).await {
                Ok(answer) => answer.unwrap_or_else(|_| Err(Error::Closed.into())),
                Err(_) => Err(outbox.timed_out(timeout)),
            }
        })
    }

    /// The task holds a share in the thread, so `done` runs even if the link closes first.
    fn spawn(runtime: Runtime, answer: impl Future<Output = Answer> + Send + 'static, done: Completion) {
        let handle = runtime.handle().expect("the link is this process's").clone();
        handle.spawn(async move {
            done(answer.await);
            drop(runtime);
        });
    }
}

impl Transport for Link {
    fn check(&self) -> Result<()> {
        self.0.get().map(drop)
    }

    fn echoes(&self) -> bool {
        true
    }

    fn totals(&self) -> crate::LinkTotals {
        Default::default()
    }

    fn rejoin(&self) -> Result<Box<dyn Transport>, Failure> {
        Err(Error::Unsupported.into())
    }

    fn publish(&self, _: &crate::ground::Thread, _: &Origin<'_>, channel: &[u8], data: &[u8]) -> Result<()> {
        self.0.get()?.outbox.publish(channel, data)
    }

    fn subscribed(&self, subscription: &Arc<Subscription>) {
        if let Ok(handles) = self.0.get() {
            handles.outbox.join(subscription.clone());
        }
    }

    fn unsubscribed(&self, subscription: &Arc<Subscription>) {
        if let Ok(handles) = self.0.get() {
            handles.outbox.leave(subscription.clone());
        }
    }

    fn ask(&self, request: Request<'_>, timeout: Duration) -> Answer {
        let handles = self.0.get()?;
        let (runtime, _) = handles.threads()?;
        wait(timeout, |done| handles.request(request, timeout).map(|answer| Handles::spawn(runtime, answer, done)))
    }

    fn ask_then(&self, request: Request<'_>, timeout: Duration, done: Completion) {
        match self.0.get().and_then(|handles| Ok((handles.threads()?, handles.request(request, timeout)?))) {
            Ok(((runtime, notices), answer)) => {
                Handles::spawn(runtime, answer, Box::new(move |answer| notices.answer(done, answer)));
            }
            Err(error) => done(Err(error.into())),
        }
    }

    fn status(&self) -> Status {
        self.0.get().map_or(Status::Disconnected, |handles| handles.outbox.status())
    }

    fn pending(&self) -> usize {
        self.0.get().map_or(0, |handles| handles.outbox.pending())
    }

    fn close(&self) -> Result<(), Failure> {
        let Ok(handles) = self.0.get() else { return Ok(()) };
        // The hook that hears of a loss may take a handle, and so close again.
        if handles.threads.lock().is_none() {
            return Ok(());
        }
        let flushed = if self.pending() == 0 { Ok(0) } else { self.ask(Request::Flush, handles.close_timeout) };
        let unacknowledged = handles.outbox.close();
        let threads = handles.threads.lock().take();
        drop(threads);
        match flushed {
            Err(failure) if failure.error() != Error::Timeout || unacknowledged > 0 => {
                Err(Failure::new(failure.error(), format!("the closing broker's last flush failed: {failure}")))
            }
            _ => Ok(()),
        }
    }
}
