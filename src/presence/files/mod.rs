//! The store of a member of a bus. Each member writes its [`own`] entries to one file in the bus's directory, and
//! keeps a [`mirror`] of the others' files.
//!
//! Invariant: the files are the truth, and a message only says that a file has changed. So no member needs another's
//! help, and after a lost message a member just reads every file.

#[cfg(fuzzing)]
#[path = "../../../tests/fuzz/presence_file_door.rs"]
mod door;
mod format;
mod mirror;
mod own;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use hashbrown::{HashMap, HashSet};

use self::mirror::Mirror;
use self::own::OwnFile;
use super::rooms::{Name, Rooms};
use super::store::{Change, Store};
use crate::broker::{GONE, Origin, publish};
use crate::message::Envelope;
use crate::routes::OWN_PREFIX;
use crate::stream::reply::Outcome;
use crate::sync::Deadline;
use crate::sys::AboveStdio;
use crate::{Error, Failure, Message};

/// A member that has entries looks this often whether its file is still there. What has failed is tried again then.
const TICK: Duration = Duration::from_secs(1);

pub(super) struct FileStore {
    directory: PathBuf,
    own: Option<OwnFile>,
    mirrors: HashMap<u64, Mirror>,
    /// The members whose files are said to have changed.
    stirred: HashSet<u64>,
    /// Whether any member's file may have.
    must_read_all: bool,
    /// The rooms of the changes that could not be written.
    unwritten: HashSet<Name>,
    next_tick: Option<Deadline>,
    /// Whether a failure has been reported, and nothing has gone well since.
    has_trouble: bool,
}

/// A missing directory is no failure, since the bus soon puts it back. Each member then writes its file anew.
fn unless_missing(cause: io::Error) -> io::Result<()> {
    if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) }
}

fn path_of(directory: &Path, member: u64) -> PathBuf {
    directory.join(format!("{member:016x}.presence"))
}

fn channel_of(room: &[u8]) -> Vec<u8> {
    [OWN_PREFIX.as_bytes(), b"presence:", room].concat()
}

/// Tells the room's watchers to read this member's file.
fn ring(rooms: &mut Rooms, room: &[u8]) {
    let (broker, channel, owner) = (rooms.broker.clone(), channel_of(room), rooms.owner.to_le_bytes());
    rooms.next.push(Box::new(move |_| {
        if publish(&broker, &Origin::NETWORK, Envelope::new(&channel, &owner)).is_err() {
            broker.transport().inspect(|bus| bus.mark_gap(Some(&channel), 1, false));
        }
    }));
}

impl FileStore {
    pub fn new(directory: PathBuf) -> Self {
        let (own, mirrors, stirred, unwritten, next_tick) = Default::default();
        Self { directory, own, mirrors, stirred, must_read_all: false, unwritten, next_tick, has_trouble: false }
    }

    fn cannot(&self, what: &str, cause: &io::Error) -> Failure {
        Failure::new(Error::Storage, format!("cannot {what} in {:?}: {cause}", self.directory))
    }

    fn needs_new_file(&self, rooms: &Rooms) -> bool {
        !self.unwritten.is_empty() || self.own.as_ref().is_none_or(|own| !own.is_sound(rooms.owner))
    }

    /// Writes a file in place of one that is missing or wrong, and tells everybody who may have been misled.
    fn restore(&mut self, rooms: &mut Rooms) -> io::Result<()> {
        self.own = Some(OwnFile::create(&self.directory, rooms)?);
        self.unwritten.extend(rooms.own.values().map(|(room, _)| room.clone()));
        std::mem::take(&mut self.unwritten).iter().for_each(|room| ring(rooms, room));
        Ok(())
    }

    fn write(&mut self, rooms: &mut Rooms, room: &Name, change: &Change) -> io::Result<()> {
        if self.needs_new_file(rooms) {
            return self.restore(rooms);
        }
        let own = self.own.as_mut().expect("it is sound");
        own.append(room, change)?;
        own.compact(&self.directory, rooms);
        Ok(())
    }

    fn read(&mut self, rooms: &mut Rooms, member: u64) -> io::Result<()> {
        if rooms.broker.transport().is_some_and(|bus| bus.has_member(member)) {
            return self.mirrors.entry(member).or_default().read_on(&path_of(&self.directory, member), member, rooms);
        }
        self.mirrors.remove(&member).into_iter().for_each(|mirror| mirror.end(member, rooms));
        Ok(())
    }

    /// Reads the files that are said to have changed. Those that fail stay to be read.
    fn read_stirred(&mut self, rooms: &mut Rooms) -> Outcome<()> {
        let mut outcome = Ok(());
        if std::mem::take(&mut self.must_read_all) {
            outcome = self.stir_all().or_else(unless_missing);
            self.must_read_all = outcome.is_err();
        }
        for member in
            std::mem::take(&mut self.stirred).into_iter().filter(|&member| member != rooms.owner).collect::<Vec<_>>()
        {
            if let Err(cause) = self.read(rooms, member) {
                self.stirred.insert(member);
                outcome = Err(cause);
            }
        }
        outcome.map_err(|cause| self.cannot("read the other members' presence entries", &cause))
    }

    fn stir_all(&mut self) -> io::Result<()> {
        self.stirred.extend(self.mirrors.keys());
        let _above_stdio = AboveStdio::enter();
        for file in fs::read_dir(&self.directory)? {
            let name = file?.file_name();
            let id = name.to_str().and_then(|name| name.strip_suffix(".presence"));
            self.stirred.extend(id.and_then(|id| u64::from_str_radix(id, 16).ok()));
        }
        Ok(())
    }
}

impl Store for FileStore {
    fn change(&mut self, rooms: &mut Rooms, room: &Name, change: Change) -> Outcome<()> {
        match self.write(rooms, room, &change) {
            Ok(()) => ring(rooms, room),
            Err(cause) if change.new.is_none() || cause.kind() == io::ErrorKind::NotFound => {
                self.unwritten.insert(room.clone());
            }
            Err(cause) => return Err(self.cannot("write this member's presence entries", &cause)),
        }
        if self.next_tick.is_none() {
            self.next_tick = Some(Deadline::after(Some(TICK)));
            rooms.later(|_| ());
        }
        rooms.apply(room, change);
        Ok(())
    }

    fn refresh(&mut self, rooms: &mut Rooms) -> Outcome<()> {
        self.must_read_all = true;
        self.read_stirred(rooms)
    }

    fn follow(&mut self, rooms: &mut Rooms, room: &Name) {
        rooms.mark_loaded(room);
        let channel = channel_of(room);
        rooms.later(move |hub| {
            // These fail only once the broker has closed.
            let _ = hub.mailbox().subscribe(GONE).and(hub.mailbox().subscribe(channel));
            // What changed before the subscription is found as after a gap.
            let _ = hub.with(|store, rooms| {
                store.hear(rooms, None);
                Ok(())
            });
            hub.parker().wake();
        });
    }

    fn unfollow(&mut self, rooms: &mut Rooms, room: &Name) {
        let channel = channel_of(room);
        rooms.later(move |hub| _ = hub.mailbox().unsubscribe(channel));
    }

    fn hear(&mut self, _: &mut Rooms, message: Option<&Message>) {
        match message.and_then(|message| message.data().try_into().ok()) {
            Some(member) => drop(self.stirred.insert(u64::from_le_bytes(member))),
            None => self.must_read_all = true,
        }
    }

    fn work(&mut self, rooms: &mut Rooms) -> Deadline {
        let mut outcome = self.read_stirred(rooms);
        let has_entries = !rooms.own.is_empty() || !self.unwritten.is_empty();
        let is_tick = self.next_tick.take_if(|tick| tick.has_passed()).is_some();
        if is_tick && has_entries && self.needs_new_file(rooms) {
            let restored = self.restore(rooms).or_else(unless_missing);
            outcome =
                outcome.and(restored.map_err(|cause| self.cannot("write this member's presence entries", &cause)));
        }
        if has_entries || outcome.is_err() {
            self.next_tick.get_or_insert_with(|| Deadline::after(Some(TICK)));
        }
        match outcome {
            Err(failure) if !std::mem::replace(&mut self.has_trouble, true) => rooms.later(|hub| hub.report(failure)),
            Err(_) => {}
            Ok(()) => self.has_trouble &= !is_tick,
        }
        self.next_tick.unwrap_or(Deadline::NEVER)
    }

    /// Removes this member's file. The others learn of that when the broker leaves the bus, which it does next.
    fn close(&mut self, _: &mut Rooms) {
        self.own.take().into_iter().for_each(OwnFile::remove);
    }
}
