//! A member's connections with all the others: finding them, letting them in, and seeing them go.
//!
//! Invariant: two members have at most one connection past its hello. When both dial at once, the one that the
//! lower id dialled is kept.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::connection::{Connection, Heard, Stage};
use super::directory::{Dialled, Directory, Listener, failure};
use super::inbound::{Inbound, Readers, Reading, lose};
use super::memory::{Fault, Memory};
use super::outbound::Outbound;
use super::protocol::{MAX_MEMBERS, MemberId, Nonsense};
use super::ring::{Reader, Writer};
use super::state::{MAX_INDEXES, Member, State};
use crate::sys::random_word;
use crate::{Error, Failure, Result};

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// How long a listener that cannot accept is left alone, and how long a deleted socket file is, so that
/// `rm -r` can finish.
const PAUSE: Duration = Duration::from_millis(100);
/// How often the socket file is looked for, where it cannot be watched.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Mesh {
    pub state: Arc<State>,
    pub readers: Arc<Readers>,
    pub memory: Arc<Memory>,
    id: MemberId,
    directory: Directory,
    max_buffered_bytes: usize,
    /// `None` while it cannot be put back.
    listener: Option<Listener>,
    connections: Vec<Connection>,
    /// Those who were there when this member came, and whose subscriptions it does not hold yet.
    pub awaited: HashSet<MemberId>,
    /// Those who made no sense, and are not dialled again.
    shunned: HashSet<MemberId>,
    /// The first thing that this process lacked, since it last let somebody in.
    pub lack: Option<Failure>,
    retry: Duration,
    dial_at: Option<Instant>,
    accept_at: Option<Instant>,
    look_at: Option<Instant>,
}

impl Mesh {
    /// Takes a place on the bus, and dials everybody there.
    pub fn join(
        directory: Directory,
        max_buffered_bytes: usize,
        state: Arc<State>,
        readers: Arc<Readers>,
        memory: Arc<Memory>,
    ) -> Result<Self, Failure> {
        let id = MemberId(random_word().map_err(|cause| Failure::new(Error::System, cause.to_string()))?);
        let mut mesh = Self {
            listener: Some(directory.listen(id)?),
            state,
            readers,
            memory,
            id,
            directory,
            max_buffered_bytes,
            connections: Vec::new(),
            awaited: HashSet::new(),
            shunned: HashSet::new(),
            lack: None,
            retry: FIRST_RETRY,
            dial_at: None,
            accept_at: None,
            look_at: Some(Instant::now()),
        };
        // Each lists the directory after it is in it, so of any two, one at least finds the other.
        mesh.awaited = mesh.dial(MAX_MEMBERS - 1)?;
        Ok(mesh)
    }

    pub fn with_reading<R>(&self, work: impl FnOnce(&mut Reading) -> R) -> R {
        work(self.readers.lock().as_mut().expect("it goes only with the mesh"))
    }

    /// Dials those in the directory with whom there is no connection, and returns all who are alive. If they are more
    /// than `most`, it fails before any of them has heard from us.
    fn dial(&mut self, most: usize) -> Result<HashSet<MemberId>, Failure> {
        let (mut alive, mut sockets) = (HashSet::new(), Vec::new());
        let known: HashSet<_> = self.connections.iter().filter_map(|connection| connection.other).collect();
        for (id, name) in self.directory.list()? {
            if id == self.id || alive.contains(&id) {
                continue;
            }
            if !known.contains(&id) && !self.shunned.contains(&id) {
                match self.directory.dial(&name)? {
                    Dialled::Connected(socket) => sockets.push((socket, id)),
                    Dialled::Busy => self.dial_later(),
                    Dialled::Gone => continue,
                }
            }
            alive.insert(id);
            if alive.len() > most {
                let text = format!("cannot join {}: it has {MAX_MEMBERS} members, which is the limit", self.state.name);
                return Err(Failure::new(Error::Refused, text));
            }
        }
        self.connections.extend(sockets.into_iter().map(|(socket, id)| Connection::dialled(socket, self.id, id)));
        self.shunned.retain(|id| alive.contains(id));
        Ok(alive)
    }

    fn dial_later(&mut self) {
        if self.dial_at.is_none() {
            self.dial_at = Some(Instant::now() + self.retry);
            self.retry = LAST_RETRY.min(self.retry * 2);
        }
    }

    /// A run of these is reported once. While this member is joining, its thread decides whom to tell.
    fn note_lack(&mut self, failure: Failure) {
        if self.lack.is_none() {
            if self.state.has_joined() {
                self.with_reading(|reading| reading.notices.failure(failure.clone()));
            }
            self.lack = Some(failure);
        }
    }

    /// When [`run_timers`](Self::run_timers) is next due.
    pub fn next_timer(&self) -> Option<Instant> {
        [self.dial_at, self.accept_at, self.look_at].into_iter().flatten().min()
    }

    pub fn run_timers(&mut self, now: Instant) {
        self.accept_at.take_if(|at| *at <= now);
        if self.look_at.take_if(|at| *at <= now).is_some() {
            self.put_socket_back();
        }
        if self.dial_at.take_if(|at| *at <= now).is_some() {
            match self.dial(usize::MAX) {
                Ok(alive) => self.awaited.retain(|id| alive.contains(id)),
                Err(failure) => {
                    self.note_lack(failure);
                    self.dial_later();
                }
            }
        }
    }

    fn put_socket_back(&mut self) {
        if !self.listener.as_ref().is_some_and(Listener::is_in_place) {
            self.listener = None;
            match self.directory.listen(self.id) {
                Ok(listener) => {
                    self.listener = Some(listener);
                    // Whoever came meanwhile has not found us. And the file may have gone again, before it was watched.
                    (self.dial_at, self.look_at) = (Some(Instant::now()), Some(Instant::now() + PAUSE));
                    return;
                }
                Err(failure) => self.note_lack(failure),
            }
        }
        if self.listener.as_ref().and_then(Listener::watch).is_none() {
            self.look_at = Some(Instant::now() + LOOK_EVERY);
        }
    }

    /// Appends the descriptors to wait on.
    pub fn list_descriptors(&self, fds: &mut Vec<RawFd>) {
        fds.extend(self.connections.iter().map(Connection::fd));
        if let Some(listener) = &self.listener {
            fds.extend(listener.watch());
            fds.extend(self.accept_at.is_none().then(|| listener.socket.as_raw_fd()));
        }
    }

    /// Acts on those of the listed descriptors that are readable.
    pub fn hear(&mut self, readable: &[bool]) {
        let (connections, rest) = readable.split_at(self.connections.len());
        // From the end, because a connection that is over gives its place to the last.
        for place in (0..connections.len()).rev().filter(|&place| connections[place]) {
            match self.connections[place].hear(self.id, &self.memory) {
                Ok(Heard::Nothing) => {}
                Ok(Heard::Rings(rings)) => self.admit(place, *rings),
                Ok(Heard::GivenUp) => {
                    self.report(self.connections[place].other, Error::Connection, "has given up on this one")
                }
                Ok(Heard::End) => self.remove(place),
                Err(fault) => self.give_up(place, fault),
            }
        }
        if let Some(listener) = self.listener.as_mut().filter(|_| rest.contains(&true)) {
            if listener.watch().is_some() && rest[0] {
                listener.clear_watch();
                self.look_at.get_or_insert(Instant::now() + PAUSE);
            }
            self.accept();
        }
        if readable.contains(&true) {
            self.answer_hellos();
        }
    }

    fn accept(&mut self) {
        while let Some(listener) = &self.listener {
            match listener.accept() {
                Ok(socket) => self.connections.push(Connection::accepted(socket)),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                // On macOS, one that has left again.
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    self.accept_at = Some(Instant::now() + PAUSE);
                    return self
                        .note_lack(failure(format_args!("cannot let a member of {} in", self.state.name), &cause));
                }
            }
        }
    }

    /// A hello that is not answered waits, until its sender closes that connection or the rival one ends.
    fn answer_hellos(&mut self) {
        for place in 0..self.connections.len() {
            let Connection { stage: Stage::Greeted, other, .. } = self.connections[place] else { continue };
            let is_rival = |rival: &Connection| {
                rival.other == other && !matches!(rival.stage, Stage::Greeted | Stage::GivenUp { .. })
            };
            match self.connections.iter_mut().find(|rival| is_rival(rival)) {
                Some(rival @ Connection { stage: Stage::Dialled, .. }) if other < Some(self.id) => rival.give_up(None),
                Some(_) => continue,
                None => {}
            }
            if let Err(cause) = self.connections[place].offer(self.id, &self.memory) {
                self.give_up(place, cause.into());
            }
        }
    }

    fn admit(&mut self, place: usize, (writer, reader): (Writer, Reader)) {
        if self.state.member_count() == MAX_INDEXES {
            return self.give_up(place, Nonsense("is one too many").into());
        }
        let connection = &mut self.connections[place];
        let (id, socket) = (connection.other.expect("it has greeted"), connection.socket.clone());
        let (member, told) = self.state.admit(id, Outbound::new(writer, socket.clone(), self.max_buffered_bytes));
        connection.stage = Stage::Joined(member.clone());
        self.with_reading(|reading| {
            reading.inbounds.push(Inbound::new(member, reader, socket, self.state.has_joined()))
        });
        match told {
            Ok(()) if self.state.has_joined() => self.lack = None,
            Ok(()) => {}
            Err(cause) => self.give_up(place, cause.into()),
        }
    }

    /// Takes note of what reading has found: members that are met, that are over, or that make no sense.
    pub fn review_inbounds(&mut self) {
        let mut faults = Vec::new();
        let readers = self.readers.clone();
        readers.lock().as_mut().expect("it goes only with the mesh").inbounds.retain_mut(|inbound| {
            if inbound.has_met && !self.awaited.is_empty() {
                self.awaited.remove(&inbound.member.id);
            }
            let fault = inbound.fault.take().map(|fault| faults.push((inbound.member.clone(), fault)));
            fault.is_none() && !inbound.is_over()
        });
        faults.into_iter().for_each(|(member, fault)| self.give_up_on(&member, fault));
    }

    pub fn give_up_on(&mut self, member: &Arc<Member>, fault: Fault) {
        let is_its = |it: &Connection| matches!(&it.stage, Stage::Joined(other) if Arc::ptr_eq(other, member));
        match self.connections.iter().position(is_its) {
            Some(place) => self.give_up(place, fault),
            None => self.report_fault(Some(member.id), &fault),
        }
    }

    /// Ends one connection, and says why. The others go on.
    fn give_up(&mut self, place: usize, fault: Fault) {
        let (other, mut outbound) = (self.connections[place].other, None);
        match &self.connections[place].stage {
            Stage::Joined(member) => {
                self.with_reading(|reading| reading.inbounds.retain(|inbound| !Arc::ptr_eq(&inbound.member, member)));
                outbound = self.dismiss(member);
            }
            Stage::GivenUp { .. } => return,
            Stage::Dialled | Stage::Accepted | Stage::Greeted | Stage::Offered => {}
        }
        match &fault {
            Fault::System(cause) if outbound.is_none() || !self.state.has_joined() => {
                self.note_lack(failure(format_args!("cannot connect with a member of {}", self.state.name), cause));
            }
            Fault::System(_) | Fault::Nonsense(_) => self.report_fault(other, &fault),
        }
        if let (Fault::Nonsense(_), Some(other)) = (fault, other) {
            self.shunned.insert(other);
            self.awaited.remove(&other);
        }
        self.connections[place].give_up(outbound);
    }

    fn report_fault(&self, other: Option<MemberId>, fault: &Fault) {
        match fault {
            Fault::Nonsense(Nonsense(what)) => self.report(other, Error::Connection, what),
            Fault::System(cause) => self.report(other, Error::OutOfMemory, &format!("cannot be kept up with: {cause}")),
        }
    }

    fn report(&self, other: Option<MemberId>, error: Error, what: &str) {
        let who = other.map_or("a stranger".into(), |id| format!("member {id}"));
        let failure =
            Failure::new(error, format!("the connection with {who} of {} has ended: it {what}", self.state.name));
        self.with_reading(|reading| match other {
            Some(_) => lose(&reading.broker, &reading.notices, failure),
            None => reading.notices.failure(failure),
        });
    }

    /// The other end has closed, so it reads no more. What it wrote is still delivered.
    fn remove(&mut self, place: usize) {
        let Connection { stage, other, .. } = self.connections.swap_remove(place);
        let mut has_met = false;
        if let Stage::Joined(member) = &stage {
            self.with_reading(|reading| {
                for inbound in reading.inbounds.iter_mut().filter(|inbound| Arc::ptr_eq(&inbound.member, member)) {
                    (inbound.has_left, has_met) = (true, inbound.has_met);
                }
            });
            self.dismiss(member);
            self.limit_leavers();
        }
        self.state.needs_care.store(true, Relaxed);
        // It may be alive, and only have lacked something for a moment.
        let is_replaced = self.connections.iter().any(|connection| connection.other == other);
        if other.is_some() && !has_met && !is_replaced {
            self.dial_later();
        } else if has_met {
            self.retry = FIRST_RETRY;
        }
    }

    /// A `block` client cannot slow publishers that each send a little and leave, so what they left is bounded here.
    fn limit_leavers(&self) {
        let oldest = self.with_reading(|Reading { inbounds, .. }| {
            inbounds.retain_mut(|inbound| !inbound.is_over());
            let mut leavers = inbounds.iter().enumerate().filter(|(_, inbound)| inbound.has_left);
            let (place, _) = leavers.next().filter(|_| leavers.count() >= MAX_MEMBERS)?;
            Some(inbounds.remove(place).member.id)
        });
        if oldest.is_some() {
            self.report(oldest, Error::Dropped, "has left, as have too many others, with messages that were not taken");
        }
    }

    fn dismiss(&self, member: &Arc<Member>) -> Option<Outbound> {
        let mut outbound = self.state.dismiss(member)?;
        self.report_drops(member, std::mem::take(&mut outbound.news).dropped);
        self.state.past_recoveries.fetch_add(outbound.recoveries, Relaxed);
        self.state.past_drops.fetch_add(outbound.dropped, Relaxed);
        Some(outbound)
    }

    pub fn report_drops(&self, member: &Member, count: u64) {
        if count > 0 {
            self.with_reading(|reading| {
                reading.notices.failure(self.state.drops(&format!("member {}", member.id), count))
            });
        }
    }
}

impl Drop for Mesh {
    /// Leaves the bus, and lets go of every descriptor and mapping.
    fn drop(&mut self) {
        self.state.is_closed.store(true, Relaxed);
        self.state.set_joined(false);
        self.memory.close();
        let reading = self.readers.lock().take();
        drop(reading);
        self.state.members().iter().for_each(|member| drop(self.state.dismiss(member)));
        self.state.alarm.lock().take();
        // Before the listener, whose watch is slow to close.
        self.connections.clear();
    }
}
