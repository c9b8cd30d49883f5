//! What socket files need, by means of `/proc` and inotify.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, inotify};

fn through_proc(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Gives `work` a short path that leads to `directory` while it runs.
pub(super) fn with_short_path<T>(directory: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(directory)?;
    work(&through_proc(&directory))
}

/// Lets whoever can reach a socket file connect to it. It follows no link that another user has put in its place.
pub(crate) fn open_to_all(socket: &Path) -> io::Result<()> {
    let file = File::from(rustix::fs::open(socket, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
    if !file.metadata()?.file_type().is_socket() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    std::fs::set_permissions(through_proc(&file), Permissions::from_mode(0o666))
}

/// A descriptor that becomes readable when the file may have been deleted or moved. A user has few of these.
pub(crate) fn watch_file(path: &Path) -> io::Result<File> {
    let watch = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(watch.as_fd(), path, inotify::WatchFlags::ATTRIB | inotify::WatchFlags::MOVE_SELF)?;
    Ok(watch.into())
}
