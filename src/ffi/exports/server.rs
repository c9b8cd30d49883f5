use std::ffi::{c_char, c_int};

use crate::Error;
use crate::ffi::args::ErrorText;
use crate::ffi::table::{forward, table_with};
use crate::ffi::types::*;

/// Serves an embedded broker over Redis's protocol, so that any Redis client can join it. `address`
/// is NUL-terminated: a port on loopback ("0" picks a free one), "host:port", "[::1]:port" or
/// "unix:PATH". Any interface but loopback needs a password. `options` may be NULL.
///
/// Callbacks get the messages of connections on one delivery thread. The server stops when the broker
/// closes, and must still be freed. `error` is as in pubsub_broker_connect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_listen(
    broker: *mut pubsub_broker,
    address: *const c_char,
    options: *const pubsub_listen_options,
    out: *mut *mut pubsub_server,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    // SAFETY: by the header.
    unsafe {
        match table_with(broker, std::mem::offset_of!(crate::ffi::table::Table, listen)) {
            Ok(table) => ((*table).listen)(broker, address, options, out, error, error_size) as c_int,
            Err(cause) => Error::code(ErrorText::new(error, error_size).tell(&cause.into())),
        }
    }
}

/// Returns the server's TCP port, or 0 on a Unix socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_server_port(server: *mut pubsub_server) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(server_port(server)) as c_int }
}

/// Fills in the server's counts, which stay readable once it has closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_server_get_totals(server: *mut pubsub_server, out: *mut pubsub_server_totals) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(server_totals(server, out)) as c_int }
}

/// Stops listening and ends every connection, and returns once the address is free. Connections first
/// get what was published to them; one that does not read is waited for one second. It may be called
/// again, and the handle stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_server_close(server: *mut pubsub_server) {
    // SAFETY: by the header.
    unsafe { forward!(server_close(server)) };
}

/// Closes the server and frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_server_free(server: *mut pubsub_server) {
    // SAFETY: by the header.
    unsafe { forward!(server_free(server)) };
}
