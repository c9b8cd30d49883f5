//! Finding out that a group's messages were lost with the last process that could reach them.
//!
//! Lines lie in memory, which vanishes without a sign. So a member that has lines for a group keeps a *trace* in the
//! directory, which is a second name for its member file. The trace is removed once those lines are empty and gone.
//!
//! Invariant: whoever can reach a member's memory has a shared lock on that member's file, and the system ends the lock
//! with its process. So a trace that nobody has locked stands for messages that are lost.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashMap;
use rustix::fs::{FlockOperation, flock};

use crate::broker::group::{Purpose, Want};
use crate::net::bus::member_file::MemberFile;
use crate::net::bus::protocol::MemberId;
use crate::net::bus::state::State;
use crate::sys::{AboveStdio, file};

/// The end of a lock wakes nobody, so the locked trace of a member that has gone is looked at this often.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A group may never have a member again, so the trace of a loss is removed after this long.
const KEEP: Duration = Duration::from_secs(7 * 24 * 3600);

fn path_of(state: &State, holder: MemberId, group: u64) -> PathBuf {
    state.directory.path.join(format!("{holder}-{group:016x}.waiting"))
}

/// The member and the group that a trace's name has.
fn parse(path: &Path) -> Option<(MemberId, u64)> {
    let (holder, group) = path.file_name()?.to_str()?.strip_suffix(".waiting")?.split_once('-')?;
    Some((MemberId(u64::from_str_radix(holder, 16).ok()?), u64::from_str_radix(group, 16).ok()?))
}

/// Says that this process can reach the memory of the file's member, for as long as the file is open.
pub(super) fn lock(file: &MemberFile) -> bool {
    file.fd().is_ok_and(|fd| flock(fd, FlockOperation::NonBlockingLockShared).is_ok())
}

/// Removes the trace of a member that has gone, and has left nothing for the group.
pub(super) fn remove(state: &State, holder: MemberId, group: u64) {
    let _ = fs::remove_file(path_of(state, holder, group));
}

/// This member's own traces. Each group has the count of its lines, and the path of its trace.
#[derive(Default)]
pub(super) struct OwnTraces(HashMap<u64, (usize, PathBuf)>);

impl OwnTraces {
    pub fn add_line(&mut self, state: &State, group: u64) {
        let (lines, path) = self.0.entry(group).or_insert_with(|| (0, path_of(state, state.id, group)));
        *lines += 1;
        // A hello carries this descriptor, and so the lock, even to a member that is too frozen to receive it.
        if *lines == 1 && state.with_mesh(|mesh| lock(&mesh.journal.file().file)) == Some(true) {
            // A member that may no longer write in the directory still publishes.
            let _ = fs::hard_link(state.directory.path.join(format!("{}.member", state.id)), path);
        }
    }

    pub fn remove_line(&mut self, group: u64) {
        let (lines, path) = self.0.get_mut(&group).expect("the line was added");
        *lines -= 1;
        if *lines == 0 {
            let _ = fs::remove_file(path);
            self.0.remove(&group);
        }
    }
}

/// What this member knows of the other members' traces.
#[derive(Default)]
pub(super) struct Traces {
    /// Whether the directory has been read since a member last came or went.
    pub is_current: bool,
    /// When it is to be read again all the same.
    pub look_at: Option<Instant>,
    /// The traces that stand for losses, each with its group.
    lost: Vec<(u64, PathBuf)>,
}

impl Traces {
    /// Reads the directory. It passes over the traces of the members that are known to be on the bus.
    #[cold]
    pub fn look(&mut self, state: &State, is_on_bus: impl Fn(MemberId) -> bool) {
        (self.is_current, self.lost) = (true, Vec::new());
        let _above_stdio = AboveStdio::enter();
        for path in fs::read_dir(&state.directory.path).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let Some((_, group)) = parse(&path).filter(|&(holder, _)| !is_on_bus(holder)) else { continue };
            let Ok(trace) = file::options().open(&path) else { continue };
            // The file's status last changed when its first name was removed, which was after its member had gone.
            let gone_at = |status: fs::Metadata| SystemTime::UNIX_EPOCH + Duration::from_secs(status.ctime() as u64);
            if flock(&trace, FlockOperation::NonBlockingLockExclusive).is_err() {
                self.look_at.get_or_insert(Instant::now() + LOOK_EVERY);
            } else if trace.metadata().is_ok_and(|status| gone_at(status).elapsed().is_ok_and(|age| age > KEEP)) {
                let _ = fs::remove_file(path);
            } else {
                self.lost.push((group, path));
            }
        }
        if self.look_at.is_some() {
            state.groups.has_orphans.store(true, Relaxed);
            state.wake_thread();
        }
    }

    /// Tells a member of its group's losses. Whoever removes a trace is the one member that hears of it. Returns true
    /// if the member only peeks, and must be woken for a loss.
    #[inline]
    pub fn tell(&mut self, want: &mut Want<'_>) -> bool {
        let wanted = want.group;
        if want.hears_of_losses() {
            for (_, path) in self.lost.extract_if(.., |(group, _)| *group == wanted) {
                want.has_gap |= fs::remove_file(path).is_ok();
            }
        }
        want.has_found = want.purpose == Purpose::Peek && self.lost.iter().any(|(group, _)| *group == wanted);
        want.has_found
    }
}
