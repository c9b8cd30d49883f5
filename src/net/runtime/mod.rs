//! The one network thread, which links and servers share.
//!
//! Invariant: the thread runs exactly while some [`Runtime`] of this process exists, and it never
//! runs user code. In a forked child the thread is gone: nothing may be sent to its tasks, and none
//! of tokio's values may be dropped, because either would write to an inherited descriptor.
//!
//! The same holds once the host has closed our descriptors, as a program does that becomes a daemon. Then the tasks
//! move to a new [`reactor`], and each forgets what it had on the old one: see [`unless_disowned`].

mod reactor;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Poll;

use tokio::sync::oneshot;

#[cfg(not(feature = "redis"))]
use self::reactor::Reactor;
#[cfg(feature = "server")]
pub(crate) use self::reactor::is_network_thread;
#[cfg(feature = "redis")]
pub(crate) use self::reactor::{Reactor, own as own_reactor};
pub(crate) use self::reactor::{guarded, unless_disowned};
use crate::sync::Lock;
use crate::sync::inherited::ThisProcess;
use crate::{Error, Failure, Result};

/// Why the work that [`unless_disowned`] was given has ended.
pub(crate) const DISOWNED: &str = "the program has closed the library's descriptors, as one does that becomes a daemon";

/// A share in the network thread.
#[derive(Clone)]
pub(crate) struct Runtime(Arc<ThisProcess<Lock<Shared>>>);

struct Shared {
    reactor: Arc<Reactor>,
    /// Dropping it ends the thread.
    _stop: oneshot::Sender<()>,
    tasks: Vec<Weak<Task>>,
}

/// A future that is kept outside tokio, so that it can move to another reactor. It is `None` once it has ended.
type Task = Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>;

static CURRENT: Lock<Weak<ThisProcess<Lock<Shared>>>> = Lock::new(Weak::new());

impl Runtime {
    /// Starts the thread, unless it runs already.
    pub fn share() -> Result<Self, Failure> {
        Self::share_after_fork().inspect(Self::hurry)
    }

    /// Has the thread begin now, if it is still waiting after a fork.
    pub fn hurry(&self) {
        if let Ok(shared) = self.0.get() {
            shared.lock().reactor.gate.wake();
        }
    }

    /// Like [`share`](Self::share), but a new thread waits a moment, in case this child is about to become a daemon.
    pub fn share_after_fork() -> Result<Self, Failure> {
        let mut current = CURRENT.lock();
        if let Some(shared) = current.upgrade().filter(|shared| shared.get().is_ok()) {
            return Ok(Self(shared));
        }
        let (reactor, _stop) = Reactor::start(revive)?;
        let shared = Arc::new(ThisProcess::new(Lock::new(Shared { reactor, _stop, tasks: Vec::new() })));
        *current = Arc::downgrade(&shared);
        Ok(Self(shared))
    }

    /// A handle whose descriptors are ours.
    #[cfg(feature = "server")]
    pub fn handle(&self) -> Result<tokio::runtime::Handle, Failure> {
        self.with_live_reactor(|shared| shared.reactor.handle().clone())
    }

    /// Runs `work` to its end. Whatever it does with a socket or a timer must be inside [`unless_disowned`].
    ///
    /// If the descriptors are gone and no new ones can be had, the work waits until they can.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let share = self.clone();
        let task: Arc<Task> = Arc::new(Mutex::new(Some(Box::pin(async move {
            work.await;
            drop(share);
        }))));
        let mut shared = self.0.get()?.lock();
        let is_live = shared.revive().is_ok();
        if shared.tasks.len() == shared.tasks.capacity() {
            shared.tasks.retain(|task| task.strong_count() > 0);
        }
        shared.tasks.push(Arc::downgrade(&task));
        if is_live {
            shared.drive(task);
        } else {
            // The old thread goes on trying, and takes the task along.
            std::mem::forget(task);
        }
        Ok(())
    }

    fn with_live_reactor<T>(&self, look: impl FnOnce(&Shared) -> T) -> Result<T, Failure> {
        let mut shared = self.0.get()?.lock();
        shared.revive().map(|()| look(&shared))
    }
}

impl Shared {
    /// Moves the tasks to a new reactor, if this one's descriptors are gone.
    fn revive(&mut self) -> Result<(), Failure> {
        if !self.reactor.is_ours() {
            let (reactor, stop) = Reactor::start(revive)?;
            reactor.gate.wake();
            // Dropping it would wake the old thread, which ends up here.
            std::mem::forget(std::mem::replace(&mut self._stop, stop));
            std::mem::replace(&mut self.reactor, reactor).is_replaced.store(true, SeqCst);
            self.tasks.iter().filter_map(Weak::upgrade).for_each(|task| self.drive(task));
        }
        Ok(())
    }

    fn drive(&self, task: Arc<Task>) {
        let reactor = self.reactor.clone();
        self.reactor.handle().spawn(guarded(poll_fn(move |context| {
            let mut work = task.lock().unwrap_or_else(PoisonError::into_inner);
            // The task may have moved since this thread's last check.
            if reactor.is_replaced.load(SeqCst)
                || work.as_mut().is_some_and(|work| work.as_mut().poll(context).is_pending())
            {
                return Poll::Pending;
            }
            *work = None;
            Poll::Ready(())
        })));
    }
}

/// What a reactor calls when it finds its descriptors gone. It returns false if it must be called again.
fn revive() -> bool {
    let runtime = CURRENT.lock().upgrade().map(Runtime);
    runtime.is_none_or(|runtime| !runtime.with_live_reactor(|_| ()).is_err_and(|cause| cause.error() == Error::System))
}
