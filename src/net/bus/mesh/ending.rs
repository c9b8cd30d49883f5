//! How a connection ends: the other member goes, this member gives up on it, or this member leaves the bus.

use super::Mesh;
use crate::net::bus::connection::Connection;
use crate::net::bus::directory::failure;
use crate::net::bus::member_file::{KNOCK, MISSED};
use crate::net::bus::protocol::{Fault, MemberId};
use crate::net::bus::state::State;
use crate::net::words::Standing;
use crate::{Error, Failure};

impl Mesh {
    /// The other has left, died, or given up on this member. What it wrote is still delivered.
    pub(super) fn see_off(&mut self, state: &State, connection: &Connection) {
        if connection.end() {
            if connection.has_said(Standing::GAVE_UP) {
                let text = format!("the member {} of {} has given up on this one", connection.file.label, state.url());
                state.lose(Error::Connection, text);
            } else if connection.control().is_none() {
                // The other member never answered. It may be alive, and only have been short of resources for a moment.
                self.dial_again(state, connection.id);
            }
            self.write_on_another(state, connection.id);
            if self.members().all(|other| other.id != connection.id) {
                self.departed.push(connection.id);
            }
        }
        state.note_members();
        state.ask_for_care();
    }

    /// Goes on with a member's other connection, if the one that was written to has ended alone.
    fn write_on_another(&mut self, state: &State, id: MemberId) {
        let mut left = self.connections.iter_mut().filter(|(it, _)| it.id == id && !it.has_ended());
        if let Some((next, is_written @ false)) = left.find(|(it, _)| !it.has_said(Standing::ENDED)) {
            *is_written = true;
            self.for_writer.push(next.clone());
            state.note_members();
            // The other member may have missed what was last written on the ended connection, so it is told to mark a
            // gap.
            let _ = [MISSED, KNOCK].map(|word| next.file.set_word(word, state.unique_word()));
            next.wake_thread();
        }
    }

    /// Ends the connections with one member, and says why. The others go on.
    pub fn give_up(&mut self, state: &State, connection: &Connection, fault: Fault) {
        if !connection.socket.is_ours() {
            return state.replace();
        }
        for its in self.members().filter(|other| other.id == connection.id) {
            its.own().standing.say(Standing::ENDED | Standing::GAVE_UP);
            its.wake_thread();
            its.end();
        }
        self.departed.push(connection.id);
        let (label, url) = (&connection.file.label, state.url());
        let what = format!("the connection with the member {label} of {url} has ended");
        let failure = match &fault {
            Fault::System(cause) => failure(what, cause),
            _ => Failure::new(Error::Connection, format!("{what}: {fault}")),
        };
        state.lose(failure.error(), failure.text().into());
        match fault {
            Fault::System(_) => self.dial_again(state, connection.id),
            _ => _ = self.shunned.insert(connection.id),
        }
        state.note_members();
        state.ask_for_care();
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        for connection in self.members() {
            connection.own().standing.say(Standing::ENDED);
            // Leases may keep the socket open.
            connection.wake_thread();
        }
        // The connections close before the listener, whose watch is slow to close.
        self.connections.clear();
    }
}
