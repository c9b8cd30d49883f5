//! The state that a broker's handles and clients share.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::Error;
use crate::delivery::hook::ErrorHook;
use crate::delivery::transport::StatusHook;
use crate::delivery::{Backlog, ClientState, Inbox, Lanes, teardown};
use crate::ground::primitives::atomic::{AtomicU64, AtomicUsize};
use crate::ground::{CachePadded, Lock, Thread, fork};
use crate::routes::Routes;

/// It closes with the last broker handle, and stays in memory for as long as a client does.
pub(crate) struct BrokerState {
    pub routes: Routes,
    pub lanes: Lanes,
    pub on_error: ErrorHook,
    on_status: Lock<Option<StatusHook>>,
    /// Where plain callbacks wait when the publisher is a network thread.
    pub backlog: CachePadded<Backlog>,
    pub dropped: CachePadded<AtomicU64>,
    handles: CachePadded<AtomicUsize>,
}

/// The address of every broker, for a forked child to repair.
static HUBS: Lock<BTreeSet<usize>> = Lock::new(BTreeSet::new());

impl BrokerState {
    /// A broker with one handle.
    pub fn new() -> Arc<Self> {
        fork::install(repair_after_fork);
        let broker = Arc::new(Self {
            routes: Routes::new(),
            lanes: Lanes::new(),
            on_error: ErrorHook::default(),
            on_status: Lock::default(),
            backlog: CachePadded::default(),
            dropped: CachePadded::default(),
            handles: CachePadded(AtomicUsize::new(1)),
        });
        HUBS.lock().insert(Arc::as_ptr(&broker).expose_provenance());
        broker
    }

    pub fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    pub fn drop_handle(self: &Arc<Self>) {
        self.lanes.outlive_publish(self);
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            if let Some(Err(failure)) = self.routes.transport().map(|transport| transport.close()) {
                self.on_error.report(&failure, None);
            }
            let clients = self.routes.write().close();
            clients.iter().for_each(|client| self.dismiss(client, Error::Closed));
            self.backlog.close();
            self.on_error.set(None);
            self.set_status_hook(None);
        }
    }

    /// The old hook is dropped once its running call has returned.
    pub fn set_status_hook(&self, hook: Option<StatusHook>) {
        let old = std::mem::replace(&mut *self.on_status.lock(), hook);
        drop(old);
    }

    #[cfg(feature = "redis")]
    pub fn status_hook(&self) -> Option<StatusHook> {
        self.on_status.lock().clone()
    }

    pub fn is_closed(&self) -> bool {
        self.handles.load(Relaxed) == 0
    }

    /// A client that joins a closed broker is closed from the start.
    pub fn join(&self, client: ClientState) -> Arc<ClientState> {
        let client = Arc::new(client);
        self.routes.write().admit(&client);
        if let (true, Inbox::Mailbox(queue)) = (client.is_closed(), &client.inbox) {
            queue.end(Error::Closed);
        }
        self.end_if_orphaned(&client);
        client
    }

    /// In a forked child a connected broker hears nothing more, so no receive may wait for it.
    fn end_if_orphaned(&self, client: &ClientState) {
        if let (Some(Err(error)), Inbox::Mailbox(queue)) = (self.routes.transport().map(|it| it.check()), &client.inbox)
        {
            queue.end(error);
        }
    }

    /// Ends a client, because it is [`Error::Closed`] or had an [`Error::Overflow`]. It never waits.
    pub fn dismiss(&self, client: &ClientState, reason: Error) {
        self.routes.write().dismiss(client, reason);
        if let Inbox::Mailbox(queue) = &client.inbox {
            queue.end(reason);
        } else if let Some(backlog) = self.backlog_of(client).filter(|_| reason == Error::Closed) {
            backlog.remove(client);
        }
    }

    /// Where messages wait for a callback client.
    #[inline]
    pub fn backlog_of<'a>(&'a self, client: &'a ClientState) -> Option<&'a Backlog> {
        match &client.inbox {
            Inbox::Callback => Some(&self.backlog),
            Inbox::Hosted(backlog) => Some(backlog),
            Inbox::Mailbox(_) => None,
        }
    }
}

impl Drop for BrokerState {
    fn drop(&mut self) {
        HUBS.lock().remove(&std::ptr::from_ref(self).addr());
    }
}

fn repair_after_fork() {
    let thread = Thread::current();
    teardown::forget_other_threads(&thread);
    for &address in HUBS.lock().iter() {
        // SAFETY: a broker leaves the set before any of it is dropped.
        let broker = unsafe { &*std::ptr::with_exposed_provenance::<BrokerState>(address) };
        if broker.lanes.forget_other_threads(&thread) {
            // SAFETY: a child has one thread, and its lane is not in a publish.
            unsafe { broker.routes.reclaimer.forget_pins() };
        }
        if broker.routes.transport().is_some() {
            let clients = broker.routes.write().clients();
            clients.iter().for_each(|client| broker.end_if_orphaned(client));
        }
    }
}
