//! One connection's side of the protocol: bytes in, replies and messages out. It does no I/O.

use std::task::Waker;
use std::time::Duration;

use super::buffer::Buffer;
use super::commands;
use super::output::Output;
use super::request::{Limits, Parser, Violation};
use super::service::{Ending, Seat};
use super::subscriptions::Subscriptions;
use crate::Error;

/// Messages stay in the mailbox, under its bound, while this much is waiting to be sent.
const SEND_BYTES: usize = 96 << 10;

pub(super) struct Session {
    input: Buffer,
    parser: Parser,
    /// Whether the input may hold whole commands, which wait for the peer to read.
    is_paused: bool,
    peer: Peer,
}

/// What commands act on.
pub(super) struct Peer {
    pub output: Output,
    pub subscriptions: Subscriptions,
    pub authenticated: bool,
    pub name: Box<[u8]>,
    /// Dropped last, so that a connection is counted for as long as it holds a subscription.
    pub seat: Seat,
}

impl Peer {
    /// Whether it is in RESP2's subscribed mode, where a reply must not be mistaken for a message.
    #[inline]
    pub fn only_listens(&self) -> bool {
        !self.output.resp3 && self.subscriptions.len() > 0
    }

    /// Takes no more commands, and ends the subscriptions.
    pub fn end(&mut self, mut ending: Ending) {
        if matches!(ending, Ending::Done | Ending::Malformed) && self.subscriptions.clear(&mut self.output).is_err() {
            ending = Ending::Overflowed;
        }
        self.subscriptions.forget();
        self.seat.end(ending);
    }

    /// Ends a connection whose mailbox has overflowed, or whose broker has closed.
    pub fn lose_mailbox(&mut self, reason: Error) {
        self.end(if reason == Error::Overflow { Ending::Overflowed } else { Ending::Done });
    }

    /// Many clients send a whole pipeline before they read, so replies get a bound as large as a
    /// mailbox's. Past it, commands wait.
    #[inline]
    fn has_room_for_replies(&self) -> bool {
        let len = self.output.len();
        len < SEND_BYTES || (self.authenticated && len < self.seat.service.options.max_bytes)
    }
}

impl Session {
    /// `waker` is woken when a message comes, after [`advance`](Self::advance) has held nothing back.
    pub fn new(seat: Seat, waker: Waker) -> Self {
        let peer = Peer {
            output: Output::default(),
            subscriptions: Subscriptions::new(waker),
            authenticated: seat.service.options.password.is_none(),
            name: Box::default(),
            seat,
        };
        Self { input: Buffer::default(), parser: Parser::default(), is_paused: false, peer }
    }

    pub fn wants_input(&self) -> bool {
        !self.is_paused && self.ending().is_none()
    }

    /// Where to append what the peer sends.
    pub fn input(&mut self) -> &mut Buffer {
        &mut self.input
    }

    /// What to send to the peer.
    pub fn output(&mut self) -> &mut Output {
        &mut self.peer.output
    }

    /// Runs the commands that have arrived, and takes messages from the mailbox. Returns whether it
    /// is to be called again once the output has been sent.
    pub fn advance(&mut self) -> bool {
        self.is_paused = false;
        self.run_commands();
        let Peer { subscriptions, output, .. } = &mut self.peer;
        match subscriptions.deliver(output, usize::MAX, SEND_BYTES) {
            Ok(more) => more || self.is_paused,
            Err(reason) => {
                self.peer.lose_mailbox(reason);
                false
            }
        }
    }

    fn run_commands(&mut self) {
        let peer = &mut self.peer;
        while peer.seat.ending().is_none() {
            if !peer.has_room_for_replies() {
                self.is_paused = true;
                return;
            }
            let max_frame_bytes = peer.seat.service.options.max_frame_bytes;
            match self.parser.next(self.input.bytes(), Limits { max_frame_bytes, authenticated: peer.authenticated }) {
                Ok(None) => return,
                Ok(Some((words, size))) => {
                    commands::run(peer, words);
                    self.input.consume(size);
                }
                Err(Violation::Http) => peer.end(Ending::Unwelcome),
                Err(violation) => {
                    peer.end(Ending::Malformed);
                    peer.output.error(&format!("ERR Protocol error: {violation}"));
                }
            }
        }
        (self.input, self.parser) = Default::default();
    }

    pub fn is_subscribed(&self) -> bool {
        self.peer.subscriptions.len() > 0
    }

    /// How long the peer may go without giving the password, if it has yet to.
    pub fn time_to_authenticate(&self) -> Option<Duration> {
        (!self.peer.authenticated).then_some(self.peer.seat.service.options.auth_timeout)
    }

    pub fn end(&mut self, ending: Ending) {
        self.peer.end(ending);
    }

    pub fn ending(&self) -> Option<Ending> {
        self.peer.seat.ending()
    }

    /// Whether it has ended, and is owed nothing more.
    pub fn is_over(&self) -> bool {
        match self.ending() {
            None => false,
            Some(Ending::Done | Ending::Malformed) => self.peer.output.len() == 0,
            Some(Ending::Unwelcome | Ending::Overflowed) => true,
        }
    }

    /// Gives up the memory that an idle connection does not need.
    pub fn rest(&mut self) {
        self.input.rest();
        self.parser.rest();
        self.peer.output.rest();
    }
}
