//! Who publishes, which decides whose callbacks they may run and how they wait.

use std::time::Duration;

use super::Backlog;
use crate::ground::{Deadline, Parker};

/// A host gets its thread back this often while it waits for room, to answer signals.
const HOST_SLEEP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    /// The backlog whose host is publishing.
    pub backlog: Option<&'a Backlog>,
    /// The first value of the message's note.
    pub note: usize,
    /// The host is itself running a callback, out of our sight, so this publish is nested.
    pub nested: bool,
    /// A network thread runs no callback and never waits.
    pub network: bool,
    /// The network thread keeps a message that finds no room under `block`, and offers it again.
    pub holds: bool,
}

impl Origin<'_> {
    /// A program's own thread, on behalf of no host.
    pub const PLAIN: Self = Self { backlog: None, note: 0, nested: false, network: false, holds: false };

    /// Sleeps, perhaps for less than until `deadline`. Returns false if the host wants the wait to end.
    pub fn sleep(&self, parker: &Parker, deadline: Deadline) -> bool {
        match self.backlog.and_then(Backlog::host) {
            Some(host) => {
                let deadline = deadline.earlier(Deadline::after(Some(HOST_SLEEP)));
                host.sleep(&mut || parker.sleep(deadline))
            }
            None => {
                parker.sleep(deadline);
                true
            }
        }
    }
}
