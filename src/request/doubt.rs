//! Finding the requests that a server on a bus had taken, but had not said so, when it was killed.
//!
//! A requester cannot tell such a request from one that still waits for a server. So a death starts a *doubt*, which
//! lasts until all the requests that are older than the death have left the group's lines. Those of which no server has
//! spoken a moment later are lost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::desk::Desk;
use super::roster::{Change, Roster};
use crate::log::group_number;
use crate::sync::primitives::tick;

/// The time between two looks at the lines, which is also how long a living server has to say that it took a request.
const PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Doubt {
    roster: Arc<Roster>,
    /// The version of the roster that showed the death.
    version: u64,
    /// When the death was seen, by the clock of the lines' stamps.
    seen_at: u64,
    look_at: Instant,
    /// Whether the older requests had all left the lines at the last look.
    were_taken: bool,
}

impl Doubt {
    pub fn new(roster: Arc<Roster>, version: u64) -> Self {
        // A request that was addressed just before may get its stamp a little later.
        let seen_at = tick() + PAUSE.as_millis() as u64 / 2;
        Self { roster, version, seen_at, look_at: Instant::now() + PAUSE, were_taken: false }
    }

    /// For the clerk: does what is due. Returns when to come back, or `None` if the doubt is over.
    pub fn attend(&mut self, desk: &Desk) -> Option<Instant> {
        if self.look_at <= Instant::now() {
            let broker = desk.broker().ok().filter(|_| !desk.busy_inboxes().is_empty())?;
            let are_taken = !broker.has_waiting_since(group_number(&self.roster.to_one), self.seen_at);
            if std::mem::replace(&mut self.were_taken, are_taken) && are_taken {
                desk.tell_of(Change::loss(&self.roster, self.version));
                return None;
            }
            self.look_at = Instant::now() + PAUSE;
        }
        Some(self.look_at)
    }
}
