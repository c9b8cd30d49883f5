//! What all the connections of one server share.

use std::sync::Arc;
use std::time::Instant;

use super::ListenOptions;
use crate::delivery::broker::BrokerState;
use crate::ground::Lock;

/// A server's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerTotals {
    /// Connections that are open.
    pub connections: u64,
    /// Connections that were let in, since the start.
    pub accepted: u64,
    /// Connections that were turned away at the limit, or closed because they spoke HTTP, broke the
    /// protocol or did not authenticate in time.
    pub refused: u64,
    /// Connections that were closed because they fell behind.
    pub overflowed: u64,
}

pub(super) struct Service {
    /// Not a handle, so the broker can close.
    pub broker: Arc<BrokerState>,
    pub options: ListenOptions,
    pub port: Option<u16>,
    pub started: Instant,
    totals: Lock<ServerTotals>,
}

impl Service {
    pub fn new(broker: Arc<BrokerState>, options: ListenOptions, port: Option<u16>) -> Self {
        Self { broker, options, port, started: Instant::now(), totals: Lock::default() }
    }

    pub fn totals(&self) -> ServerTotals {
        *self.totals.lock()
    }

    /// Takes one of the places for a connection, if any is left.
    pub fn admit(self: &Arc<Self>) -> Option<Seat> {
        let mut totals = self.totals.lock();
        if totals.connections >= self.options.max_connections as u64 {
            totals.refused += 1;
            return None;
        }
        totals.connections += 1;
        totals.accepted += 1;
        Some(Seat { service: self.clone(), id: totals.accepted, ending: None })
    }
}

/// Why a connection takes no more commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// It has quit or stopped sending, or the server is closing. It still gets what it is owed.
    Done,
    /// It broke the protocol, and is owed an error that says how.
    Malformed,
    /// It spoke HTTP, or did not authenticate in time.
    Unwelcome,
    Overflowed,
}

/// One connection's place in the counts.
pub(super) struct Seat {
    pub service: Arc<Service>,
    pub id: u64,
    ending: Option<Ending>,
}

impl Seat {
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// Only the first reason is counted.
    pub fn end(&mut self, ending: Ending) {
        if self.ending.replace(ending).is_none() {
            let mut totals = self.service.totals.lock();
            totals.refused += u64::from(matches!(ending, Ending::Malformed | Ending::Unwelcome));
            totals.overflowed += u64::from(ending == Ending::Overflowed);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.service.totals.lock().connections -= 1;
    }
}
