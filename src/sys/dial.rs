//! A client's sockets. Opening one does not wait, so it can be done while `fork` is held off.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

/// The stream turns writable when the attempt has ended. The system probes it whenever it has been quiet for
/// `keepalive`, to the nearest that it allows.
pub(crate) fn dial_tcp(address: SocketAddr, keepalive: Duration) -> io::Result<TcpStream> {
    // The options come first: macOS takes none once the attempt has failed, and that error would hide the cause.
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    let period = keepalive.clamp(Duration::from_secs(1), Duration::from_secs(i16::MAX as u64));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(period).with_interval(period))?;
    socket.set_tcp_nodelay(true)?;
    Ok(dial(socket, &address.into())?.into())
}

pub(crate) fn dial_unix(path: &Path) -> io::Result<UnixStream> {
    let address = SockAddr::unix(path)?;
    Ok(OwnedFd::from(dial(Socket::new(Domain::UNIX, Type::STREAM, None)?, &address)?).into())
}

fn dial(socket: Socket, address: &SockAddr) -> io::Result<Socket> {
    socket.set_nonblocking(true)?;
    match socket.connect(address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        Ok(()) | Err(_) => Ok(socket),
    }
}

/// Has a TCP socket count as readable only once it holds `bytes`, or has ended. Others take no notice.
pub(crate) fn set_low_water(socket: RawFd, bytes: u16) {
    // macOS would refuse a shorter read too, and wake nobody when the mark is lowered again.
    if cfg!(pubsub_portable) {
        return;
    }
    let (value, size) = (libc::c_int::from(bytes), size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the pointer is to a live integer of that size.
    unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const value).cast(), size) };
}
