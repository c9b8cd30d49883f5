//! One of tokio's runtimes with its thread, which stops for good when the host has closed its descriptors.
//!
//! Invariant: the witness is checked before each wait, each poll of a task, and each wake from another thread. Those
//! are all the times at which tokio or a task uses a descriptor. Once the check has failed nothing of the runtime is
//! used or dropped, because the numbers may be the host's by then.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::sync::inherited::Witness;
use crate::sync::{Deadline, Parker};
use crate::{Error, Failure, Result, sys};

/// No check covers a descriptor that is closed just after it. So in a forked child the thread keeps still for the
/// moment in which a daemon closes them, unless somebody waits for it.
const SETTLING: Duration = Duration::from_millis(50);
/// Closing a descriptor does not wake a thread that waits on it, so the thread looks by itself. It does so often at
/// first, because a daemon closes its descriptors just after the fork in which it has rejoined.
const FIRST_LOOK: Duration = Duration::from_millis(20);
const RAREST_LOOK: Duration = Duration::from_secs(5);

pub(crate) struct Reactor {
    handle: ManuallyDrop<Handle>,
    witness: Witness,
    /// Another has taken over its tasks.
    pub is_replaced: AtomicBool,
    /// The thread touches no descriptor until this is woken, or [`SETTLING`] has passed.
    pub gate: Parker,
    /// Has another reactor take over. It returns false if none could be started.
    revive: fn() -> bool,
}

thread_local! {
    /// Set on a reactor's own thread.
    static OWN: OnceCell<Arc<Reactor>> = const { OnceCell::new() };
}

/// The reactor whose thread this is.
pub(crate) fn own() -> Arc<Reactor> {
    OWN.with(|own| own.get().expect("this is the network thread").clone())
}

#[cfg(feature = "server")]
pub(crate) fn is_network_thread() -> bool {
    OWN.try_with(|own| own.get().is_some()).unwrap_or(false)
}

impl Reactor {
    /// The thread runs until the sender is dropped.
    pub fn start(revive: fn() -> bool) -> Result<(Arc<Self>, oneshot::Sender<()>), Failure> {
        let refused = |cause| Failure::new(Error::System, format!("cannot start the network thread: {cause}"));
        let above_stdio = sys::AboveStdio::enter();
        let runtime = Builder::new_current_thread().enable_all().on_thread_park(|| own().halt_if_disowned()).build();
        let runtime = runtime.map_err(refused)?;
        let witness = Witness::new().map_err(refused)?;
        drop(above_stdio);
        let reactor = Arc::new(Self {
            handle: ManuallyDrop::new(runtime.handle().clone()),
            witness,
            is_replaced: false.into(),
            gate: Parker::default(),
            revive,
        });
        let ((stop, stopped), own) = (oneshot::channel(), reactor.clone());
        let run = move || {
            OWN.with(|cell| drop(cell.set(own.clone())));
            own.gate.sleep(Deadline::after(Some(SETTLING)));
            // Tokio panics if a descriptor is closed between our check and its use.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                own.halt_if_disowned();
                runtime.spawn(guarded(look_now_and_then()));
                runtime.block_on(guarded(stopped))
            }));
            own.halt_if_disowned();
            runtime.shutdown_background();
        };
        sys::spawn("pubsub-network", run).map_err(refused)?;
        Ok((reactor, stop))
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    pub fn is_ours(&self) -> bool {
        self.witness.is_ours()
    }

    /// The thread can neither go on nor return through tokio, so it sleeps for ever.
    fn halt_if_disowned(&self) {
        if self.is_ours() {
            return;
        }
        while !(self.revive)() {
            std::thread::sleep(Duration::from_secs(1));
        }
        loop {
            std::thread::park();
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: the handle is not used again.
            unsafe { ManuallyDrop::drop(&mut self.handle) };
        }
    }
}

async fn look_now_and_then() {
    let mut pause = FIRST_LOOK;
    loop {
        tokio::time::sleep(pause).await;
        pause = RAREST_LOOK.min(pause * 3 / 2);
    }
}

/// Adds the checks to a future. Every task of tokio's must be one of these.
pub(crate) async fn guarded<T>(work: impl Future<Output = T>) -> T {
    let (reactor, mut work) = (own(), pin!(work));
    let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let waker = Waker::from(Arc::new(GuardedWaker { task, reactor: reactor.clone() }));
    poll_fn(|_| {
        reactor.halt_if_disowned();
        work.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await
}

struct GuardedWaker {
    task: Waker,
    reactor: Arc<Reactor>,
}

impl Wake for GuardedWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let is_own = |own: &OnceCell<_>| own.get().is_some_and(|own| Arc::ptr_eq(own, &self.reactor));
        if OWN.try_with(is_own).unwrap_or(false) || self.reactor.is_ours() {
            self.task.wake_by_ref();
        } else {
            // The new reactor polls every task.
            (self.reactor.revive)();
        }
    }
}

/// Runs `work`, unless the task moves to another reactor first. Then it forgets `work`, with all that it owns,
/// and gives `None`. What `work` only borrowed can be used again.
pub(crate) async fn unless_disowned<T>(work: impl Future<Output = T>) -> Option<T> {
    let (reactor, mut work) = (own(), Box::pin(work));
    let has_moved = || OWN.with(|own| own.get().is_some_and(|own| !Arc::ptr_eq(own, &reactor)));
    let outcome = poll_fn(|context| {
        if has_moved() {
            return Poll::Ready(None);
        }
        match catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(context))) {
            Ok(poll) => poll.map(Some),
            Err(panic) if reactor.is_ours() => resume_unwind(panic),
            // Tokio found a descriptor closed before we did. The thread's next check moves the task.
            Err(_) => Poll::Pending,
        }
    });
    let outcome = outcome.await;
    if outcome.is_none() {
        std::mem::forget(work);
    }
    outcome
}
