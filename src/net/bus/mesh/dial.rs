//! The side of a connection that dials: it finds the other members, sends each a hello, and takes their answers.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use rustix::io::Errno;
use socket2::Socket;

use super::{FIRST_RETRY, Mesh, OUT_OF_TURN, Stranger, turn_away};
use crate::net::bus::connection::{Connection, greet, hear};
use crate::net::bus::directory::{Dialled, failure};
use crate::net::bus::member_file::{KNOCK, MISSED, MemberFile};
use crate::net::bus::protocol::{Fault, Greeting, MAX_MEMBERS, MemberId};
use crate::net::bus::state::State;
use crate::net::bus::view::{Shared, View};
use crate::net::words::Standing;
use crate::sync::inherited::CloseOnFork;
use crate::sys::local;
use crate::{Error, Failure, Result};

const LAST_RETRY: Duration = Duration::from_secs(2);

impl Mesh {
    /// Dials everybody. Each member lists the directory after it is in it, so of any two, one at least finds the other.
    pub fn join(&mut self, state: &State, is_late: bool) -> Result<(), Failure> {
        self.dial_all(state, is_late)
    }

    /// Dials those with whom there is no connection. With `is_late`, this member has been using the bus without them.
    pub(super) fn dial_all(&mut self, state: &State, is_late: bool) -> Result<(), Failure> {
        let known: HashSet<_> =
            self.members().map(|it| it.id).chain(self.strangers.iter().filter_map(|it| it.probed)).collect();
        let mut listed = state.directory.list()?;
        self.shunned.retain(|id| listed.iter().any(|(other, _)| other == id));
        listed.retain(|(id, _)| *id != state.id && !known.contains(id) && !self.shunned.contains(id));
        listed.retain(|(id, _)| self.unreached.as_ref().is_none_or(|unreached| unreached.contains(id)));
        let may_be_full = !is_late && listed.len() >= MAX_MEMBERS;
        let dial = |(id, name): (MemberId, String)| state.directory.dial(&name).map(|dialled| (id, dialled));
        let mut alive = listed.into_iter().map(dial).filter(|it| !matches!(it, Ok((_, Dialled::Gone))));
        // Each hello follows its dial at once, so that the member wakes once. Only a full bus is counted first.
        let counted: Vec<_> =
            alive.by_ref().take(if may_be_full { MAX_MEMBERS } else { 0 }).collect::<Result<_, _>>()?;
        if counted.len() == MAX_MEMBERS {
            let text = format!("cannot join {}: it has {MAX_MEMBERS} members, which is the limit", state.url());
            return Err(Failure::new(Error::Refused, text));
        }
        self.busy.clear();
        let mut tried = HashSet::new();
        for dialled in counted.into_iter().map(Ok).chain(alive) {
            let (id, dialled) = dialled?;
            tried.insert(id);
            let outcome = match dialled {
                Dialled::Connected(socket, Some(file)) => self.say_hello(state, (id, socket, file), is_late),
                Dialled::Connected(socket, None) => self.probe(state, id, socket, is_late),
                Dialled::Busy(file) => {
                    file.map(MemberFile::open).transpose().map(|file| self.miss(state, id, file, is_late))
                }
                Dialled::Gone => Ok(()),
            };
            match outcome {
                Ok(()) => {}
                Err(Fault::System(cause)) => return Err(failure(format_args!("cannot join {}", state.url()), &cause)),
                Err(fault @ Fault::Version(_)) if !is_late => {
                    return Err(Failure::new(
                        Error::Refused,
                        format!("cannot join {}, because of a member: {fault}", state.url()),
                    ));
                }
                Err(fault) => self.refuse(state, Some(id), &fault),
            }
        }
        tried.retain(|id| self.members().all(|member| member.id != *id));
        self.unreached = Some(tried);
        Ok(())
    }

    fn say_hello(
        &mut self,
        state: &State,
        (id, socket, file): (MemberId, CloseOnFork<Socket>, CloseOnFork<File>),
        is_late: bool,
    ) -> Result<(), Fault> {
        let (file, (words, words_fd)) = (MemberFile::open(file)?, Shared::create()?);
        let hello = Greeting::Hello { from: state.id, file: file.serial };
        let own = self.journal.file().clone();
        let connection = Connection::new((id, file), own.clone(), socket, words, true);
        connection.own().standing.say(if is_late { Standing::LATE } else { 0 });
        let fds = [self.control_fd.checked()?.as_fd(), self.memory.read_only()?, own.file.fd()?, words_fd.as_fd()];
        // The system limits how many descriptors a user has in transit. Those sent to other members arrive within
        // moments, so a short wait helps.
        let mut pauses = (0..if is_late { 0 } else { 7 }).map(|step| FIRST_RETRY * (1 << step));
        while let Err(cause) = greet(&connection.socket, hello, &fds) {
            match (Errno::from_io_error(&cause), pauses.next()) {
                (Some(Errno::TOOMANYREFS), Some(pause)) => std::thread::sleep(pause),
                (Some(Errno::TOOMANYREFS), None) => {
                    self.miss(state, id, Arc::into_inner(connection).map(|connection| connection.file), is_late);
                    return Ok(());
                }
                _ => return Err(cause.into()),
            }
        }
        connection.file.set_word(KNOCK, state.unique_word())?;
        self.add(state, connection);
        Ok(())
    }

    /// Tells a member that cannot be reached that it may miss messages, and tries again later.
    fn miss(&mut self, state: &State, id: MemberId, file: Option<MemberFile>, has_been_told: bool) {
        if let Some(file) = file.as_ref().filter(|_| !has_been_told) {
            let _ = file.set_word(MISSED, state.unique_word());
            let text = format!(
                "the member {} of {} has stalled, and gets nothing from this one until it runs",
                file.label,
                state.url()
            );
            state.report(Failure::new(Error::Dropped, text));
        }
        self.busy.extend(file.map(|file| (id, Arc::new(file))));
        self.dial_later(state);
    }

    /// Finds out who listens on a socket that has no member file. It may be a member of version 1, a member that is
    /// leaving, or a member whose file has been deleted.
    fn probe(&mut self, state: &State, id: MemberId, socket: CloseOnFork<Socket>, is_late: bool) -> Result<(), Fault> {
        const PATIENCE: Duration = Duration::from_secs(1);
        greet(&socket, Greeting::Probe { from: state.id }, &[])?;
        if is_late || !local::wait_for_input(&[socket.as_raw_fd()], Some(PATIENCE))[0] {
            self.strangers.push(Stranger { socket, probed: Some(id) });
            return Ok(());
        }
        hear(&socket, true).map(drop).inspect_err(|_| turn_away(state, &socket))
    }

    pub(super) fn dial_again(&mut self, state: &State, id: MemberId) {
        self.unreached.iter_mut().for_each(|unreached| _ = unreached.insert(id));
        self.dial_later(state);
    }

    pub(super) fn dial_later(&mut self, state: &State) {
        if self.dial_at.is_none() {
            self.dial_at = Some(Instant::now() + self.retry);
            self.retry = LAST_RETRY.min(self.retry * 2);
            state.wake_thread();
        }
    }

    /// Takes the answers that have been sent.
    pub fn hear_answers(&mut self, state: &State) {
        let has_answer = |it: &&Arc<Connection>| it.control().is_none() && it.has_said(Standing::ANSWERED);
        for connection in self.members().filter(has_answer).cloned().collect::<Vec<_>>() {
            self.hear_member(state, &connection);
        }
    }

    pub(super) fn take_answer(
        &mut self,
        state: &State,
        connection: &Arc<Connection>,
        answer: Greeting,
        fds: Vec<CloseOnFork<OwnedFd>>,
    ) -> Result<(), Fault> {
        let (true, Ok([control, memory])) =
            (answer == Greeting::Answer { from: connection.id }, <[_; 2]>::try_from(fds))
        else {
            return Err(OUT_OF_TURN);
        };
        connection.set_control(Shared::open(control.as_fd())?);
        self.for_readers.push((connection.clone(), View::new(memory)));
        self.retry = FIRST_RETRY;
        if connection.own().standing.has_said(Standing::LATE) {
            self.note_late(state, connection);
        }
        state.note_members();
        Ok(())
    }
}
