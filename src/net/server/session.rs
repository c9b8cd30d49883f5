//! One connection's side of the protocol: bytes in, replies and messages out. It does no I/O.

use std::sync::Arc;
use std::time::Duration;

use super::buffer::Buffer;
use super::commands;
use super::peer::{Ending, Peer};
use super::request::{Limits, Parser, Violation};
use super::state::ServerState;

/// Messages stay in the mailbox, under its bound, while this much is waiting to be sent.
const SEND_BYTES: usize = 96 << 10;

pub(super) struct Session {
    /// What the peer has sent.
    pub input: Buffer,
    parser: Parser,
    /// Whether the input may hold whole commands, which wait for the peer to read.
    is_paused: bool,
    pub peer: Peer,
}

impl Session {
    /// A new connection's session, unless the server has no place for it.
    pub fn admit(server: &Arc<ServerState>) -> Option<Self> {
        Some(Self { peer: Peer::admit(server)?, input: Buffer::default(), parser: Parser::default(), is_paused: false })
    }

    pub fn wants_input(&self) -> bool {
        !self.is_paused && self.peer.ending.is_none()
    }

    /// Runs the commands that have arrived, and takes messages from the mailbox. Returns whether it
    /// is to be called again once the output has been sent.
    pub fn advance(&mut self) -> bool {
        self.is_paused = false;
        self.run_commands();
        let Peer { subscriptions, output, .. } = &mut self.peer;
        let more = subscriptions.deliver(output, usize::MAX, SEND_BYTES);
        if output.discard_if_torn() {
            self.peer.end(Ending::Overflowed);
        }
        more.map_err(|reason| self.peer.lose_mailbox(reason)).is_ok_and(|more| more || self.is_paused)
    }

    fn run_commands(&mut self) {
        let peer = &mut self.peer;
        while peer.ending.is_none() {
            // Many clients send a whole pipeline before they read, so replies get a bound as large as a mailbox's.
            let owed = peer.output.len();
            if owed >= SEND_BYTES && (!peer.authenticated || owed >= peer.server.options.max_bytes) {
                self.is_paused = true;
                return;
            }
            let max_frame_bytes = peer.server.options.max_frame_bytes;
            match self.parser.next(self.input.bytes(), Limits { max_frame_bytes, authenticated: peer.authenticated }) {
                Ok(None) => return,
                Ok(Some((words, size))) => {
                    commands::run(peer, words);
                    self.input.consume(size);
                }
                Err(violation) => return self.refuse(violation),
            }
        }
        (self.input, self.parser) = Default::default();
    }

    /// Ends the connection over its input, and tells it why.
    pub fn refuse(&mut self, violation: Violation) {
        (self.input, self.parser) = Default::default();
        if violation == Violation::Http {
            return self.peer.end(Ending::Refused);
        }
        self.peer.end(Ending::Malformed);
        self.peer.output.error(&format!("ERR Protocol error: {violation}"));
    }

    /// How long the peer may go without giving the password, if it has yet to.
    pub fn time_to_authenticate(&self) -> Option<Duration> {
        (!self.peer.authenticated).then_some(self.peer.server.options.auth_timeout)
    }

    /// Whether it has ended, and is owed nothing more.
    pub fn is_over(&self) -> bool {
        match self.peer.ending {
            None => false,
            Some(Ending::Done | Ending::Malformed) => self.peer.output.len() == 0,
            Some(Ending::Refused | Ending::Overflowed) => true,
        }
    }

    /// Gives up the memory that an idle connection does not need.
    pub fn shrink(&mut self) {
        self.input.shrink();
        self.parser.shrink();
        self.peer.output.shrink();
    }
}
