//! Telling the other members of this member's subscriptions.

use std::io;

use super::Mesh;
use crate::broker::Subscription;
use crate::net::bus::directory::failure;
use crate::net::bus::state::State;
use crate::net::words::{Doorbell, Standing};
use crate::{Error, Failure, Result};

impl Mesh {
    /// Makes a subscription, or its end, hold for every member.
    pub fn change(&mut self, state: &State, subscription: &Subscription, has_begun: bool) {
        let was_behind = self.journal.is_behind();
        let written = if subscription.is_grouped() {
            state.change_group(subscription, has_begun);
            self.journal.change_group(subscription, has_begun)
        } else {
            let (keys, written) = self.journal.change(subscription, has_begun);
            self.holds.follow(&state.control, subscription, has_begun, keys);
            written
        };
        match written {
            Ok(()) => self.announce(state, was_behind),
            Err(_) if was_behind => {}
            Err(cause) => {
                state.report(unwritten(state, &cause));
                state.ask_for_care();
            }
        }
    }

    /// Tries again to write the subscriptions to the member file, if an earlier write failed.
    pub fn catch_up_journal(&mut self, state: &State) -> Result<(), Failure> {
        if self.journal.is_behind() {
            self.journal.tidy().map_err(|cause| unwritten(state, &cause))?;
            self.announce(state, true);
        }
        Ok(())
    }

    fn announce(&mut self, state: &State, is_late: bool) {
        Standing::note_changes(self.members().map(|connection| &connection.own().standing));
        self.catch_up(state);
        self.ring_all(Doorbell::SUBSCRIPTIONS);
        if is_late {
            state.lose(Error::Connection, format!("subscriptions to {} have come into force late", state.url()));
        }
    }
}

fn unwritten(state: &State, cause: &io::Error) -> Failure {
    let what = format!("a subscription does not hold for {}: cannot write in {:?}", state.url(), state.directory.path);
    failure(what, cause)
}
