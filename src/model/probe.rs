//! A callback that fails the model if it is destroyed too early.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use loom::cell::UnsafeCell;

use crate::{Broker, Client, Message};

/// What became of one callback. These atomics are hidden from loom, so they order nothing.
#[derive(Default)]
pub struct Probe {
    calls: AtomicUsize,
    running: AtomicUsize,
    destroyed: AtomicBool,
    /// Loom requires that each call's read of this happens before the destructor's write.
    captures: UnsafeCell<()>,
}

// SAFETY: the cell holds nothing.
unsafe impl Sync for Probe {}

struct Captured(Arc<Probe>);

impl Drop for Captured {
    fn drop(&mut self) {
        assert_eq!(self.0.running.load(Relaxed), 0, "a callback was destroyed while it ran");
        assert!(!self.0.destroyed.swap(true, Relaxed), "a callback was destroyed twice");
        self.0.captures.with_mut(|_| ());
    }
}

impl Probe {
    /// A callback that runs `body`, and its probe.
    pub fn around(body: impl Fn(&Message) + Send + Sync) -> (impl Fn(&Message) + Send + Sync, Arc<Self>) {
        let probe = Arc::<Self>::default();
        let captured = Captured(probe.clone());
        let callback = move |message: &Message| {
            let probe = &captured.0;
            assert!(!probe.is_destroyed(), "a callback ran after it was destroyed");
            probe.calls.fetch_add(1, Relaxed);
            probe.running.fetch_add(1, Relaxed);
            body(message);
            probe.captures.with(|_| ());
            probe.running.fetch_sub(1, Relaxed);
        };
        (callback, probe)
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    pub fn is_destroyed(&self) -> bool {
        self.destroyed.load(Relaxed)
    }

    /// Frees the probe's client from outside any callback, which must finish the job.
    pub fn free(&self, client: Client) {
        assert_eq!(client.free(), crate::Freed::Done);
        assert!(self.is_destroyed(), "free returned before the callback was destroyed");
    }
}

/// A client of `channel` whose callback runs `body`.
pub fn subscriber_with(
    broker: &Broker,
    channel: &str,
    body: impl Fn(&Message) + Send + Sync + 'static,
) -> (Client, Arc<Probe>) {
    let (callback, probe) = Probe::around(body);
    let client = broker.client(callback);
    client.subscribe(channel).unwrap();
    (client, probe)
}

pub fn subscriber(broker: &Broker, channel: &str) -> (Client, Arc<Probe>) {
    subscriber_with(broker, channel, |_| ())
}
