//! The fuzzer's way to a member with no thread. It is compiled into `bus` under `cfg(fuzzing)` only.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::directory::Directory;
use super::member_file::{Bounds, Entry, FIRST_ENTRY, Policy, START_BITS};
use super::memory::Memory;
use super::mesh::Mesh;
use super::protocol::{ConnectionWords, Control, Greeting, MAGIC, MemberId, PAGE, VERSION};
use super::reading::Reading;
use super::state::State;
use super::view::Shared;
use super::writer::Writer;
use crate::broker::group::Supply;
use crate::log::{Mode, Patience};
use crate::message::Envelope;
use crate::net::notices::Notices;
use crate::routes::Kind;
use crate::sync::Thread;
use crate::{Broker, Client, sys};

const EPOCH: u64 = 1 << START_BITS | FIRST_ENTRY as u64;

/// A member of a bus that does nothing by itself.
pub struct FuzzedMember {
    state: Arc<State>,
    reading: Reading,
}

/// Another member, which is played by the fuzzer.
pub struct FuzzedVisitor<'a> {
    member: &'a mut FuzzedMember,
    /// Its control memory, its messages, its member file, and the connection's words.
    parts: [File; 4],
    file_len: u64,
    _socket: UnixStream,
}

impl Broker {
    /// Makes this broker a member in an empty directory.
    pub fn fuzzed_member(&self, directory: &str) -> FuzzedMember {
        let ((control, control_fd), memory) = (Shared::create().unwrap(), Memory::new().unwrap());
        let (directory, notices) = (Directory::parse(directory).unwrap(), Notices::start(&self.state).unwrap());
        let state = State::new(MemberId(1), directory, control, notices, self.state.log.shortcut().clone()).unwrap();
        let mesh = Mesh::new(&state, "fuzzed".into(), control_fd, memory.clone()).unwrap();
        let reading = Reading::new(state.clone(), self.state.clone(), mesh.journal.knock());
        *state.lock_writer(&Thread::current()) = Some(Writer::new(0, mesh.journal.knock(), memory, 10_000));
        *state.mesh.lock() = Some(mesh);
        FuzzedMember { state, reading }
    }
}

impl FuzzedMember {
    /// Sends a hello that `noise` has been laid over, with the first `descriptors` of the four.
    pub fn visit(&mut self, noise: &[u8], descriptors: usize) -> FuzzedVisitor<'_> {
        let lens = [size_of::<Control>(), 4 * PAGE, PAGE, size_of::<ConnectionWords>()];
        let parts = lens.map(|len| File::from(sys::shared::create_fixed(len).unwrap()));
        parts[2].write_all_at([MAGIC, VERSION, 1, 1, EPOCH].map(u64::to_ne_bytes).as_flattened(), 0).unwrap();
        let file = self.state.with_mesh(|mesh| mesh.journal.file().file.serial).unwrap();
        let mut hello = Greeting::Hello { from: MemberId(2), file }.encode();
        hello.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise);
        hello.extend(noise.iter().skip(Greeting::LEN));

        let socket = UnixStream::connect(self.state.directory.path.join(format!("{}.sock", self.state.id))).unwrap();
        sys::local::send(socket.as_fd(), &hello, &parts.each_ref().map(File::as_fd)[..descriptors]).unwrap();
        self.state.with_mesh(|mesh| mesh.meet(&self.state));
        FuzzedVisitor { member: self, parts, file_len: FIRST_ENTRY as u64, _socket: socket }
    }

    /// Sees the last visitor off, which must leave nothing behind.
    pub fn tidy(&mut self, worker: &Client) {
        let (state, mut fds) = (&self.state, Vec::new());
        for _ in 0..3 {
            state.with_mesh(|mesh| {
                mesh.list_descriptors(&mut fds, true);
                fds.drain(..).for_each(|fd| _ = mesh.hear(state, fd));
                mesh.run_timers(state, Instant::now());
            });
            self.reading.catch_up();
        }
        // This skips the time for which lines are kept after their publisher, or their group's last member, has gone.
        state.serve_groups(&mut None, Instant::now() + Duration::from_secs(1));
        state.drop_unwanted(worker.state().group().unwrap());
        let thread = Thread::current();
        let mut writer = state.lock_writer(&thread);
        let writer = writer.as_mut().unwrap();
        // The first care only notes that a line is no longer written to.
        (0..2).for_each(|_| drop(writer.care(state)));
        assert_eq!((state.with_mesh(|mesh| mesh.member_count()), writer.memory.used()), (Some(0), 0));
    }
}

impl FuzzedVisitor<'_> {
    /// Writes in one of its four parts, as far as the bytes fit. Part 4 is where its control memory has the groups' words.
    pub fn write(&self, part: usize, offset: u64, bytes: &[u8]) {
        let start = if part == 4 { std::mem::offset_of!(Control, groups) } else { 0 };
        let _ = self.parts[part % 4].write_all_at(bytes, start as u64 + offset);
    }

    /// The number of a client's group.
    pub fn group_of(&self, worker: &Client) -> u64 {
        worker.state().group().unwrap()
    }

    /// Has a member of a group take from its lines. Returns the bytes of the channels and payloads.
    pub fn be_taken_from(&mut self, worker: &Client) -> Vec<u8> {
        self.be_read();
        worker.fuzzed_take(&*self.member.state)
    }

    /// Adds an entry to its file, with the right check. A group's entry has the group's number, and a key.
    pub fn subscribe(&mut self, choices: u8, name: &[u8], group: Option<(u64, u8)>) {
        let start = group.map(|(group, key)| [group, key.into()].map(u64::to_ne_bytes).concat()).unwrap_or_default();
        let (name, key) = (&[&start[..], name].concat()[..], group.map_or(0, |(_, key)| key.into()));
        let bit = |bit: u8| choices >> bit & 1 == 1;
        let kind = [Kind::Channel, Kind::Pattern, Kind::Path][usize::from(choices) % 3];
        let bound = |is_large| if is_large { u32::MAX } else { 0 };
        let bounds = Bounds { max_messages: bound(bit(2)), max_bytes: bound(bit(3)), timeout: bound(bit(4)) };
        let (policy, mut bytes) = (Policy { patient: bit(5).then_some(bounds), has_lossy: bit(6) }, Vec::new());
        Entry { kind, name, is_new: bit(7), is_grouped: group.is_some(), key, policy }.encode(EPOCH, &mut bytes);
        self.write(2, self.file_len, &bytes);
        self.file_len += bytes.len() as u64;
        self.member.state.with_mesh(|mesh| {
            crate::net::words::Standing::note_changes(mesh.members().map(|connection| &connection.theirs().standing));
        });
    }

    /// Has the member read. Returns how many messages it passed.
    pub fn be_read(&mut self) -> u64 {
        self.member.state.control.attention.set_ready(u64::MAX);
        self.member.reading.read().messages
    }

    /// Has the member publish, and then care for its feeds.
    pub fn be_written(&mut self, channel: &[u8], len: usize, mode_waits: bool) {
        let (state, data) = (&self.member.state, vec![0; len]);
        state.control.doorbell.ring(u64::MAX);
        let thread = Thread::current();
        let mut writer = state.lock_writer(&thread);
        let (writer, mode) = (writer.as_mut().unwrap(), if mode_waits { Mode::Tries } else { Mode::Never });
        writer.publish(state, &Envelope::new(channel, &data), &Patience::new(mode)).unwrap();
        if state.needs_care.swap(false, Relaxed) {
            writer.care(state);
        }
    }
}
