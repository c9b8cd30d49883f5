use std::ffi::{CStr, c_char};
use std::time::Duration;

use crate::ffi::args::{self, ErrorText, own};
use crate::ffi::table::Handle;
use crate::ffi::types::*;
use crate::ground::limits;
use crate::{Broker, Error, Failure, ListenOptions, Result, Server, ServerTotals};

unsafe fn listen_options(options: *const pubsub_listen_options) -> Result<ListenOptions> {
    if options.is_null() {
        return Ok(ListenOptions::new());
    }
    // SAFETY: by the header.
    let options = unsafe { args::read_sized(options) }?;
    let auth_timeout = args::timeout(options.auth_timeout_ms, Duration::from_millis)?;
    let limits = ListenOptions::new()
        .max_connections(options.max_connections)
        .max_bytes(options.max_bytes)
        .max_frame_bytes(options.max_frame_bytes)
        .max_subscriptions(options.max_subscriptions)
        .auth_timeout(auth_timeout.unwrap_or(Duration::MAX));
    if options.password.is_null() && options.password_len == 0 {
        return Ok(limits);
    }
    // SAFETY: by the header.
    Ok(limits.password(unsafe { args::bytes(options.password.cast(), options.password_len, limits::PASSWORD) }?))
}

pub unsafe fn listen(
    broker: *mut pubsub_broker,
    address: *const c_char,
    options: *const pubsub_listen_options,
    out: *mut *mut pubsub_server,
    error: *mut c_char,
    error_size: usize,
) -> Result<usize> {
    // SAFETY: by the header.
    let listen = || unsafe {
        if address.is_null() || out.is_null() {
            return Err(Error::Invalid.into());
        }
        let address = CStr::from_ptr(address).to_str();
        let address = address.map_err(|_| Failure::new(Error::Address, "the address is not UTF-8"))?;
        out.write(Handle::create(own::<Broker>(broker).listen_with(address, listen_options(options)?)?));
        Ok(0)
    };
    // SAFETY: by the header.
    listen().map_err(|failure| unsafe { ErrorText::new(error, error_size) }.tell(&failure))
}

pub unsafe fn server_port(server: *mut pubsub_server) -> Result<usize> {
    // SAFETY: by the header.
    Ok(unsafe { own::<Server>(server) }.port().unwrap_or(0).into())
}

pub unsafe fn server_totals(server: *mut pubsub_server, out: *mut pubsub_server_totals) -> Result<usize> {
    // SAFETY: by the header.
    unsafe {
        let ServerTotals { connections, accepted, refused, overflowed } = own::<Server>(server).totals();
        let size = size_of::<pubsub_server_totals>();
        args::write_sized(out, pubsub_server_totals { size, connections, accepted, refused, overflowed })
    }
}

pub unsafe fn server_close(server: *mut pubsub_server) -> Result<usize> {
    // SAFETY: by the header.
    unsafe { own::<Server>(server) }.close();
    Ok(0)
}

pub unsafe fn server_free(server: *mut pubsub_server) -> Result<usize> {
    // SAFETY: by the header, the handle is not used again.
    drop(unsafe { Box::from_raw(server.cast::<Handle<Server>>()) });
    Ok(0)
}
