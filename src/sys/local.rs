//! Unix sockets between the processes of one machine: their files, passing descriptors, and waiting on them.

use std::fs::{File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags, inotify};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use socket2::SockAddr;

pub(crate) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn through_proc(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Gives `bind_or_connect` an address for the socket file `name`, however long the directory's path is.
pub(crate) fn with_address<T>(
    directory: &Path,
    name: &str,
    bind_or_connect: impl FnOnce(&SockAddr) -> io::Result<T>,
) -> io::Result<T> {
    match SockAddr::unix(directory.join(name)) {
        Ok(address) => bind_or_connect(&address),
        Err(_) => {
            let directory = File::open(directory)?;
            bind_or_connect(&SockAddr::unix(through_proc(&directory).join(name))?)
        }
    }
}

/// Lets whoever can reach a socket file connect to it. It follows no link that another user has put in its place.
pub(crate) fn open_to_all(socket: &Path) -> io::Result<()> {
    let file = File::from(rustix::fs::open(socket, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
    if !file.metadata()?.file_type().is_socket() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    std::fs::set_permissions(through_proc(&file), Permissions::from_mode(0o666))
}

/// Sends a few bytes whole, and perhaps a descriptor with them. It neither waits nor raises a signal.
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives what is there, without waiting. It fails if a descriptor came and this process had no room for it.
pub(crate) fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    if fd.is_none() && received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    Ok((received.bytes, fd))
}

/// Waits until some of `fds` are readable or have ended, and says which. `None` waits for ever.
pub(crate) fn wait_for_input(fds: &[RawFd], timeout: Option<Duration>) -> Vec<bool> {
    // SAFETY: poll only looks at a descriptor, and tells of one that is not open.
    let watch = |&fd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN);
    let mut watched: Vec<_> = fds.iter().map(watch).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    if rustix::event::poll(&mut watched, timeout.as_ref()).is_err() {
        // As when the limit on descriptors has been lowered below their number. The caller then tries each.
        std::thread::sleep(Duration::from_millis(1));
        return vec![true; fds.len()];
    }
    watched.iter().map(|fd| !fd.revents().is_empty()).collect()
}

/// A descriptor that becomes readable when the file may have been deleted or moved. A user has few of these.
pub(crate) fn watch_file(path: &Path) -> io::Result<File> {
    let watch = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(watch.as_fd(), path, inotify::WatchFlags::ATTRIB | inotify::WatchFlags::MOVE_SELF)?;
    Ok(watch.into())
}
