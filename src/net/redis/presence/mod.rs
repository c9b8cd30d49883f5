//! Presence on a Redis server.
//!
//! All rooms lie in one key, which one script changes. A broker's entries are held by its lease, which each call
//! renews, and any call removes the entries of leases that have ended. Calls wait in the [`queue`], and the [`store`]
//! sends them in batches. A watched room has a [`replica`], which follows what the script publishes.

#[cfg(fuzzing)]
#[path = "../../../../tests/fuzz/presence_record_door.rs"]
mod door;
mod format;
mod questions;
mod queue;
mod replica;
mod store;
mod subscriptions;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use self::store::RedisStore;
use super::endpoint::Endpoint;
use crate::presence::hub::{Hub, Layer};
use crate::sync::Lock;
use crate::{Broker, sys};

/// Each with its broker's `close_timeout`.
static HUBS: Lock<Vec<(Weak<Hub>, Duration)>> = Lock::new(Vec::new());

/// Nothing is started or sent until presence is used.
pub(super) fn install(broker: &Broker, endpoint: Arc<Endpoint>) {
    broker.state.layer(|| {
        Layer::new(move |hub| {
            let mut hubs = HUBS.lock();
            hubs.retain(|(hub, _)| hub.strong_count() > 0);
            hubs.push((Arc::downgrade(hub), endpoint.options.close_timeout));
            Box::new(RedisStore::new(endpoint.clone(), hub.parker().clone()))
        })
    });
}

/// Removes the entries of the brokers that are still open. Their timeouts all count from `start`.
pub(super) fn leave_at_exit(start: Instant) {
    let hubs = HUBS.lock().clone();
    for (hub, timeout) in hubs {
        // The error hook is not called, because what it uses may be gone by now.
        if let Some(Err(failure)) = hub.upgrade().map(|hub| hub.leave_all(timeout.saturating_sub(start.elapsed()))) {
            sys::warn(format_args!("the process is exiting, and {failure}"));
        }
    }
}
