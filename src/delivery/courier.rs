//! The delivery thread, which runs the plain callbacks of messages that came from the network.

use std::sync::{Arc, Weak};

use super::{Host, Origin, Publisher};
use crate::hub::Hub;
use crate::sync::{Deadline, Parker, Thread};
use crate::{Error, Failure, Result};

const BATCH: usize = 1024;

struct Courier {
    hub: Weak<Hub>,
    parker: Parker,
}

impl Host for Courier {
    fn wake(&self) {
        self.parker.wake();
    }

    fn report(&self, failure: &Failure, again: bool) {
        if let Some(hub) = self.hub.upgrade().filter(|hub| !again || hub.on_error.is_set()) {
            hub.on_error.report(failure, None);
        }
    }

    fn sleep(&self, sleep: &mut (dyn FnMut() + Send)) -> bool {
        sleep();
        true
    }
}

impl Drop for Courier {
    /// The backlog has closed, so the thread is to end.
    fn drop(&mut self) {
        self.parker.wake();
    }
}

/// Starts the broker's delivery thread, unless it runs already. It ends when the broker closes.
pub(crate) fn start_courier(hub: &Arc<Hub>) -> Result<()> {
    let parker = Parker::default();
    if !hub.courier.open(Arc::new(Courier { hub: Arc::downgrade(hub), parker: parker.clone() })) {
        return Ok(());
    }
    let own = hub.clone();
    let started = std::thread::Builder::new().name("pubsub-delivery".into()).spawn(move || {
        let thread = Thread::current();
        let origin = Origin { backlog: Some(&own.courier), ..Origin::PLAIN };
        let publisher = Publisher::new(&own, &thread, &origin);
        while own.courier.host().is_some() {
            if !publisher.drain(BATCH) {
                parker.sleep(Deadline::NEVER);
            }
        }
    });
    started.map(drop).map_err(|_| {
        hub.courier.close();
        Error::System
    })
}
