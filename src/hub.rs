//! The state that a broker's handles and clients share.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::Error;
use crate::delivery::{Backlog, Inbox, Lanes, Member, teardown};
use crate::hook::ErrorHook;
use crate::routes::Routes;
use crate::sync::primitives::atomic::{AtomicU64, AtomicUsize};
use crate::sync::{Apart, Lock, Thread, fork};
use crate::uplink::StatusHook;

/// It closes with the last broker handle, and stays in memory for as long as a client does.
pub(crate) struct Hub {
    pub routes: Routes,
    pub lanes: Lanes,
    pub on_error: ErrorHook,
    on_status: Lock<Option<StatusHook>>,
    /// Where plain callbacks wait when the publisher is a network thread.
    pub courier: Apart<Backlog>,
    pub dropped: Apart<AtomicU64>,
    handles: Apart<AtomicUsize>,
}

/// The address of every hub, for a forked child to repair.
static HUBS: Lock<BTreeSet<usize>> = Lock::new(BTreeSet::new());

impl Hub {
    /// A hub with one handle.
    pub fn new() -> Arc<Self> {
        fork::install(repair_after_fork);
        let hub = Arc::new(Self {
            routes: Routes::new(),
            lanes: Lanes::new(),
            on_error: ErrorHook::default(),
            on_status: Lock::default(),
            courier: Apart::default(),
            dropped: Apart::default(),
            handles: Apart(AtomicUsize::new(1)),
        });
        HUBS.lock().insert(Arc::as_ptr(&hub).expose_provenance());
        hub
    }

    pub fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    pub fn drop_handle(self: &Arc<Self>) {
        self.lanes.outlive_publish(self);
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            if let Some(Err(failure)) = self.routes.uplink().map(|uplink| uplink.close()) {
                self.on_error.report(&failure, None);
            }
            let members = self.routes.write().close();
            members.iter().for_each(|member| self.dismiss(member, Error::Closed));
            self.courier.close();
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
    pub fn join(&self, member: Member) -> Arc<Member> {
        let member = Arc::new(member);
        self.routes.write().admit(&member);
        if let (true, Inbox::Mailbox(queue)) = (member.is_closed(), &member.inbox) {
            queue.end(Error::Closed);
        }
        self.end_if_orphaned(&member);
        member
    }

    /// In a forked child a connected broker hears nothing more, so no receive may wait for it.
    fn end_if_orphaned(&self, member: &Member) {
        if let (Some(Err(error)), Inbox::Mailbox(queue)) = (self.routes.uplink().map(|it| it.check()), &member.inbox) {
            queue.end(error);
        }
    }

    /// Ends a client, because it is [`Error::Closed`] or had an [`Error::Overflow`]. It never waits.
    pub fn dismiss(&self, member: &Member, reason: Error) {
        self.routes.write().dismiss(member, reason);
        if let Inbox::Mailbox(queue) = &member.inbox {
            queue.end(reason);
        } else if let Some(backlog) = self.backlog_of(member).filter(|_| reason == Error::Closed) {
            backlog.remove(member);
        }
    }

    /// Where messages wait for a callback client.
    #[inline]
    pub fn backlog_of<'a>(&'a self, member: &'a Member) -> Option<&'a Backlog> {
        match &member.inbox {
            Inbox::Callback => Some(&self.courier),
            Inbox::Hosted(backlog) => Some(backlog),
            Inbox::Mailbox(_) => None,
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        HUBS.lock().remove(&std::ptr::from_ref(self).addr());
    }
}

fn repair_after_fork() {
    let thread = Thread::current();
    teardown::forget_other_threads(&thread);
    for &address in HUBS.lock().iter() {
        // SAFETY: a hub leaves the set before any of it is dropped.
        let hub = unsafe { &*std::ptr::with_exposed_provenance::<Hub>(address) };
        if hub.lanes.forget_other_threads(&thread) {
            // SAFETY: a child has one thread, and its lane is not in a publish.
            unsafe { hub.routes.reclaimer.forget_pins() };
        }
        if hub.routes.uplink().is_some() {
            let members = hub.routes.write().members();
            members.iter().for_each(|member| hub.end_if_orphaned(member));
        }
    }
}
