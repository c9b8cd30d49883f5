//! What the server knows of one connection, which is what commands act on.

use std::sync::Arc;

use super::output::Output;
use super::state::ServerState;
use super::subscriptions::Subscriptions;
use crate::Error;

/// Why a connection takes no more commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// It has quit or stopped sending, or the server is closing. It still gets what it is owed.
    Done,
    /// It broke the protocol or sent more than there is memory for, and is owed an error that says so.
    Malformed,
    /// It spoke HTTP, or did not authenticate in time.
    Refused,
    /// It fell behind, or there is no memory for what it is owed.
    Overflowed,
}

pub(super) struct Peer {
    pub server: Arc<ServerState>,
    pub id: u64,
    pub output: Output,
    pub subscriptions: Subscriptions,
    pub authenticated: bool,
    pub name: Box<[u8]>,
    pub ending: Option<Ending>,
}

impl Peer {
    pub fn admit(server: &Arc<ServerState>) -> Option<Self> {
        let (id, authenticated) = (server.admit()?, server.options.password.is_none());
        let (output, subscriptions, name, ending) = Default::default();
        Some(Self { server: server.clone(), id, output, subscriptions, authenticated, name, ending })
    }

    /// Whether it is in RESP2's subscribed mode, where a reply must not be mistaken for a message.
    #[inline]
    pub fn in_subscribed_mode(&self) -> bool {
        !self.output.resp3 && self.subscriptions.len() > 0
    }

    /// Takes no more commands, and ends the subscriptions. Only the first reason is counted.
    pub fn end(&mut self, mut ending: Ending) {
        if matches!(ending, Ending::Done | Ending::Malformed) && self.subscriptions.clear(&mut self.output).is_err() {
            ending = Ending::Overflowed;
        }
        self.subscriptions.forget();
        if self.ending.replace(ending).is_none() {
            match ending {
                Ending::Done => {}
                Ending::Malformed | Ending::Refused => self.server.totals.lock().refused += 1,
                Ending::Overflowed => self.server.totals.lock().overflowed += 1,
            }
        }
    }

    /// Ends a connection whose mailbox has failed, or whose broker has closed.
    pub fn lose_mailbox(&mut self, reason: Error) {
        self.end(if reason == Error::Closed { Ending::Done } else { Ending::Overflowed });
    }
}

impl Drop for Peer {
    /// A connection is counted for as long as it holds a subscription.
    fn drop(&mut self) {
        self.subscriptions.forget();
        self.server.totals.lock().connections -= 1;
    }
}
