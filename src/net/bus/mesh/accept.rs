//! The side of a connection that is dialled: it accepts a socket, reads the hello, and answers.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use socket2::Socket;

use super::{Mesh, OUT_OF_TURN, PAUSE, Stranger, turn_away};
use crate::net::bus::connection::{Connection, Heard, greet, hear};
use crate::net::bus::member_file::MemberFile;
use crate::net::bus::protocol::{Control, Fault, Greeting, MAX_MEMBERS, MAX_PEERS};
use crate::net::bus::state::State;
use crate::net::bus::view::{Shared, View};
use crate::net::words::Standing;
use crate::sync::inherited::CloseOnFork;
use crate::{Error, Result};

/// The most sockets that may be open with nothing heard from them.
const MOST_STRANGERS: usize = MAX_PEERS;

impl Mesh {
    pub(super) fn answer_knock(&mut self, state: &State) {
        if self.journal.file().header.knock.load(Acquire) != self.knock {
            self.meet(state);
        }
    }

    /// Lets in all whose hellos have been sent.
    pub fn meet(&mut self, state: &State) {
        let own = self.journal.file().clone();
        self.knock = own.header.knock.load(Acquire);
        for stranger in std::mem::take(&mut self.strangers) {
            self.hear_stranger(state, stranger);
        }
        self.accept(state);
        let missed = own.header.missed.load(Relaxed);
        if std::mem::replace(&mut self.missed, missed) != missed {
            state.lose(
                Error::Dropped,
                format!("this member of {} has stalled, and others could not reach it", state.url()),
            );
        }
    }

    fn accept(&mut self, state: &State) {
        while let Some(listener) = &self.listener {
            match listener.accept() {
                Ok(socket) => {
                    self.hear_stranger(state, Stranger { socket, probed: None });
                    state.wake_thread();
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                // macOS gives this for a dialler that has closed its socket again.
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    self.accept_at = Some(Instant::now() + PAUSE);
                    return self.refuse(state, None, &cause.into());
                }
            }
        }
    }

    fn hear_stranger(&mut self, state: &State, stranger: Stranger) {
        match hear(&stranger.socket, true) {
            Ok(Heard::Nothing) => {
                self.strangers.drain(..(self.strangers.len() + 1).saturating_sub(MOST_STRANGERS));
                self.strangers.push(stranger);
            }
            Ok(Heard::End) => {}
            Ok(Heard::Greeting(Greeting::Probe { .. }, _)) => _ = self.look_at.get_or_insert(Instant::now()),
            Ok(Heard::Greeting(greeting, fds)) => {
                if let Err(fault) = self.answer(state, stranger.socket, greeting, fds) {
                    self.refuse(state, None, &fault);
                }
            }
            Err(fault) => {
                if matches!(fault, Fault::Version(_)) {
                    turn_away(state, &stranger.socket);
                }
                self.refuse(state, stranger.probed, &fault);
            }
        }
    }

    fn answer(
        &mut self,
        state: &State,
        socket: CloseOnFork<Socket>,
        hello: Greeting,
        fds: Vec<CloseOnFork<OwnedFd>>,
    ) -> Result<(), Fault> {
        let (Greeting::Hello { from, file: serial }, Ok([control, memory, file, words])) =
            (hello, <[_; 4]>::try_from(fds))
        else {
            return Err(OUT_OF_TURN);
        };
        let own = self.journal.file().clone();
        if from == state.id || self.member_count() >= MAX_MEMBERS + MAX_MEMBERS / 2 {
            return Err(Fault::Malformed("gave this member's id as its own, or is one too many"));
        } else if serial != own.file.serial {
            // The dialler has opened a member file that we have replaced since. It dials again when this socket closes.
            return Ok(());
        }
        let (control, words) = (Shared::<Control>::open(control.as_fd())?, Shared::open(words.as_fd())?);
        let file = MemberFile::open(file.map(|fd| Ok(File::from(fd)))?)?;
        let connection = Connection::new((from, file), own, socket, words, false);
        let fds = [self.control_fd.checked()?.as_fd(), self.memory.read_only()?];
        greet(&connection.socket, Greeting::Answer { from: state.id }, &fds)?;
        connection.own().standing.answer(&control.doorbell);
        connection.set_control(control);
        self.for_readers.push((connection.clone(), View::new(memory)));
        self.add(state, connection.clone());
        if connection.has_said(Standing::LATE) {
            self.note_late(state, &connection);
        }
        Ok(())
    }
}
