//! A member's connections with all the others: finding them, letting them in, and seeing them go.
//!
//! Nobody waits for an answer. A newcomer sends its hello, knocks on the other's file, and then reads that file. A member
//! changes its file, and then looks for a knock. So a subscription is either read by the newcomer or announced to it.
//!
//! Invariant: a member writes to another on one connection, the oldest that has not ended. When both dial at once they keep
//! two, and each reads both.

mod accept;
mod dial;
mod ending;
mod subscriptions;

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use socket2::Socket;

use super::connection::{Connection, Heard, greet, hear};
use super::directory::{Listener, failure};
use super::holds::Holds;
use super::journal::Journal;
use super::member_file::MemberFile;
use super::memory::Memory;
use super::protocol::{Fault, Greeting, MemberId};
use super::state::State;
use super::view::View;
use crate::net::words::Standing;
use crate::sync::inherited::CloseOnFork;
use crate::{Error, Failure, Result};

const FIRST_RETRY: Duration = Duration::from_millis(1);
/// How long to wait after `accept` has failed. It is also the wait before deleted files are put back, so that `rm -r`
/// can finish.
const PAUSE: Duration = Duration::from_millis(100);
/// How often the files are looked for, where they cannot be watched.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const OUT_OF_TURN: Fault = Fault::Malformed("sent a greeting out of turn");

/// A socket whose other end has yet to say who it is.
struct Stranger {
    socket: CloseOnFork<Socket>,
    /// The member that we dialled and probed, or `None` if we accepted the socket.
    probed: Option<MemberId>,
}

pub(super) struct Mesh {
    pub journal: Journal,
    pub holds: Holds,
    control_fd: CloseOnFork<OwnedFd>,
    memory: Arc<Memory>,
    name: String,
    /// `None` while this member's files have been deleted and cannot be put back.
    listener: Option<Listener>,
    strangers: Vec<Stranger>,
    /// Each connection, and whether this member writes on it.
    connections: Vec<(Arc<Connection>, bool)>,
    /// New connections that the writer, and the readers, have yet to take up.
    pub for_writer: Vec<Arc<Connection>>,
    pub for_readers: Vec<(Arc<Connection>, View)>,
    /// Members whose last connection has ended, of which the readers have yet to tell the broker.
    pub departed: Vec<MemberId>,
    /// The members that accepted no connection when they were last dialled.
    pub busy: Vec<(MemberId, Arc<MemberFile>)>,
    /// The members that broke the protocol, and are not dialled again.
    shunned: HashSet<MemberId>,
    /// The members to dial again. `None` means all of them, after this member's files were missing from the directory.
    /// Otherwise a newcomer is left to dial us, since it has missed nothing.
    unreached: Option<HashSet<MemberId>>,
    /// The values that the member file's `knock` and `missed` had when they were last acted on.
    knock: u64,
    missed: u64,
    /// Whether a lack of resources, such as descriptors, has been reported since a connection was last made.
    is_lacking: bool,
    retry: Duration,
    dial_at: Option<Instant>,
    accept_at: Option<Instant>,
    look_at: Option<Instant>,
}

impl Mesh {
    /// Takes a place in the directory.
    pub fn new(
        state: &State,
        name: String,
        control_fd: CloseOnFork<OwnedFd>,
        memory: Arc<Memory>,
    ) -> Result<Self, Failure> {
        let mut journal = Journal::default();
        let listener = Some(state.directory.listen(state.id, &mut |file| journal.adopt(file, &name))?);
        let (holds, strangers, connections, for_writer, for_readers, shunned) = Default::default();
        let (knock, missed, is_lacking, dial_at, accept_at) = Default::default();
        let (retry, look_at) = (FIRST_RETRY, Some(Instant::now()));
        Ok(Self {
            journal,
            holds,
            control_fd,
            memory,
            name,
            listener,
            strangers,
            connections,
            for_writer,
            for_readers,
            departed: Vec::new(),
            busy: Vec::new(),
            shunned,
            unreached: None,
            knock,
            missed,
            is_lacking,
            retry,
            dial_at,
            accept_at,
            look_at,
        })
    }

    /// The connections that have not ended. A member can have two.
    pub fn members(&self) -> impl Iterator<Item = &Arc<Connection>> {
        self.connections.iter().map(|(connection, _)| connection).filter(|connection| !connection.has_ended())
    }

    /// The connections on which large messages of this member's lines are leased. They may have ended.
    pub fn lessees(&self) -> impl Iterator<Item = &Arc<Connection>> {
        let all = self.connections.iter().map(|(connection, _)| connection);
        all.filter(|connection| !connection.is_gone() && connection.line_leases()[0].has_leases())
    }

    pub fn member_count(&self) -> usize {
        self.connections.iter().filter(|(connection, is_written)| *is_written && !connection.has_ended()).count()
    }

    pub fn ring_all(&self, news: u64) {
        self.members().filter_map(|connection| connection.control()).for_each(|control| control.doorbell.ring(news));
    }

    /// Takes in those who have knocked or answered. It makes no system call if nobody has.
    pub fn catch_up(&mut self, state: &State) {
        self.answer_knock(state);
        self.hear_answers(state);
    }

    fn add(&mut self, state: &State, connection: Arc<Connection>) {
        let is_written = self.members().all(|other| other.id != connection.id);
        self.busy.retain(|(id, _)| *id != connection.id);
        self.for_writer.extend(is_written.then(|| connection.clone()));
        self.connections.push((connection, is_written));
        self.is_lacking = false;
        state.note_members();
    }

    /// Reports that both members may have missed messages, because they connected late. The dialler calls this only
    /// once it has its answer, because a member that is dying can still be dialled.
    fn note_late(&self, state: &State, connection: &Arc<Connection>) {
        if self.connections.iter().any(|(other, is_written)| *is_written && Arc::ptr_eq(other, connection)) {
            let (label, url) = (&connection.file.label, state.url());
            let text = format!(
                "the member {label} of {url} has joined up with this one late: each may have missed the other's messages"
            );
            state.lose(Error::Connection, text);
        }
    }

    fn hear_member(&mut self, state: &State, connection: &Arc<Connection>) {
        let is_greeting = connection.control().is_none() && !connection.has_ended();
        let heard = hear(&connection.socket, is_greeting).and_then(|heard| match heard {
            Heard::Greeting(greeting, fds) => self.take_answer(state, connection, greeting, fds).map(|()| false),
            Heard::Nothing => Ok(false),
            Heard::End => Ok(true),
        });
        match heard {
            Ok(is_gone) if is_gone || (connection.control().is_some() && connection.has_said(Standing::ENDED)) => {
                if is_gone {
                    connection.set_gone();
                }
                self.see_off(state, connection);
            }
            Ok(_) => {}
            Err(fault) => self.give_up(state, connection, fault),
        }
    }

    /// Reports why a connection could not be made. A lack of resources is reported once, until a connection succeeds.
    fn refuse(&mut self, state: &State, id: Option<MemberId>, fault: &Fault) {
        let what = format_args!("cannot connect with a member of {}", state.url()).to_string();
        match fault {
            Fault::System(_) if std::mem::replace(&mut self.is_lacking, true) => {}
            Fault::System(cause) => state.report(failure(what, cause)),
            Fault::Malformed(_) | Fault::Version(_) => {
                self.shunned.extend(id);
                state.report(Failure::new(Error::Refused, format!("{what}: {fault}")));
            }
        }
    }

    /// Does what is due, and says when something next will be.
    pub fn run_timers(&mut self, state: &State, now: Instant) -> Option<Instant> {
        self.accept_at.take_if(|at| *at <= now);
        if self.look_at.take_if(|at| *at <= now).is_some() {
            self.put_files_back(state);
        }
        if self.dial_at.take_if(|at| *at <= now).is_some()
            && let Err(failure) = self.dial_all(state, true)
        {
            self.note_lack(state, failure);
            self.dial_later(state);
        }
        // An ended connection is watched only while something of this member's refers to it.
        self.connections.retain(|(it, _)| {
            !it.is_gone() && (!it.has_ended() || Arc::strong_count(it) > 1 || it.line_leases()[0].has_leases())
        });
        [self.dial_at, self.accept_at, self.look_at, self.holds.review_at].into_iter().flatten().min()
    }

    fn note_lack(&mut self, state: &State, failure: Failure) {
        if !std::mem::replace(&mut self.is_lacking, true) {
            state.report(failure);
        }
    }

    fn put_files_back(&mut self, state: &State) {
        if !self.listener.as_ref().is_some_and(Listener::is_in_place) {
            self.meet(state);
            self.listener = None;
            match state.directory.listen(state.id, &mut |file| self.journal.adopt(file, &self.name)) {
                Ok(listener) => {
                    (self.listener, self.knock, self.missed, self.unreached) = (Some(listener), 0, 0, None);
                    // Whoever came meanwhile has not found us. And a file may have gone again, before it was watched.
                    (self.dial_at, self.look_at) = (Some(Instant::now()), Some(Instant::now() + PAUSE));
                    return state.note_members();
                }
                Err(failure) => self.note_lack(state, failure),
            }
        }
        if self.listener.as_ref().and_then(Listener::watch).is_none() {
            self.look_at = Some(Instant::now() + LOOK_EVERY);
        }
    }

    /// Whether somebody has dialled, and has yet to say hello.
    pub fn has_strangers(&self) -> bool {
        !self.strangers.is_empty()
    }

    /// Appends the descriptors to wait on. Those of the other members are listed only `with_members`.
    pub fn list_descriptors(&self, fds: &mut Vec<RawFd>, with_members: bool) {
        if with_members {
            fds.extend(self.connections.iter().map(|(connection, _)| connection.fd()));
        }
        fds.extend(self.strangers.iter().map(|stranger| stranger.socket.as_raw_fd()));
        if let Some(listener) = &self.listener {
            fds.extend(listener.watch());
            fds.extend(self.accept_at.is_none().then(|| listener.socket.as_raw_fd()));
        }
    }

    /// Acts on a descriptor that was listed, and is readable. Returns the bit of the member whose socket it is, if any.
    pub fn hear(&mut self, state: &State, fd: RawFd) -> u64 {
        if let Some((connection, _)) = self.connections.iter().find(|(connection, _)| connection.fd() == fd).cloned() {
            self.hear_member(state, &connection);
            self.answer_knock(state);
            return connection.id.bit();
        }
        match &mut self.listener {
            Some(listener) if listener.watch() == Some(fd) => {
                listener.clear_watch();
                self.look_at.get_or_insert(Instant::now() + PAUSE);
            }
            _ => self.meet(state),
        }
        0
    }

    /// Whether the program has closed a descriptor that was listed, as one does that becomes a daemon.
    pub fn has_lost(&self, fd: RawFd) -> bool {
        let listener = self.listener.iter().map(|listener| &listener.socket);
        let sockets =
            self.connections.iter().map(|(it, _)| &it.socket).chain(self.strangers.iter().map(|it| &it.socket));
        let is_watch = self.listener.as_ref().and_then(Listener::watch) == Some(fd);
        // There is no way to check that a watch is still ours, so the socket that was opened with it is checked
        // instead.
        listener.clone().any(|socket| is_watch && !socket.is_ours())
            || sockets.chain(listener).any(|socket| socket.as_raw_fd() == fd && !socket.is_ours())
    }
}

/// Sends a member of another version a greeting that it cannot take, so that it reports this one too.
fn turn_away(state: &State, socket: &CloseOnFork<Socket>) {
    let _ = greet(socket, Greeting::Answer { from: state.id }, &[]);
}
