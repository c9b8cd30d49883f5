use std::ffi::{CStr, CString};

use super::{Broker, check, create};
use crate::ffi::table::forward;
use crate::ffi::types::*;
use crate::{Error, Failure, ListenOptions, Result, ServerTotals};

/// A listening server of any copy. Dropping it is [`close`](Self::close).
pub(crate) struct Server(*mut pubsub_server);

// SAFETY: every call on a handle is thread-safe.
unsafe impl Send for Server {}
// SAFETY: as above.
unsafe impl Sync for Server {}

impl Broker {
    /// It may wait to resolve a host name.
    pub fn listen(&self, address: &str, options: &ListenOptions) -> Result<Server, Failure> {
        options.check()?;
        let address = CString::new(address).map_err(|_| Failure::new(Error::Address, "the address has a NUL"))?;
        let password = options.password.as_ref().map(|password| &*password.0);
        let options = pubsub_listen_options {
            size: size_of::<pubsub_listen_options>(),
            password: password.map_or(std::ptr::null(), |password| password.as_ptr().cast()),
            password_len: password.map_or(0, <[u8]>::len),
            max_connections: options.max_connections,
            max_bytes: options.max_bytes,
            max_frame_bytes: options.max_frame_bytes,
            max_subscriptions: options.max_subscriptions,
            auth_timeout_ms: options.auth_timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(-1),
        };
        let mut text = [0u8; 1024];
        let (error, error_size) = (text.as_mut_ptr().cast(), text.len());
        // SAFETY: the handle is live, and the pointers are to the values above.
        let made =
            create(|out| unsafe { forward!(listen(self.0, address.as_ptr(), &options, out, error, error_size)) });
        made.map(Server).map_err(|error| match CStr::from_bytes_until_nul(&text) {
            Ok(text) if !text.is_empty() => Failure::new(error, text.to_string_lossy()),
            _ => error.into(),
        })
    }
}

impl Server {
    /// `None` on a Unix socket.
    pub fn port(&self) -> Option<u16> {
        // SAFETY: the handle is live.
        unsafe { forward!(server_port(self.0)) }.try_into().ok().filter(|&port| port != 0)
    }

    pub fn totals(&self) -> Result<ServerTotals> {
        let mut totals = pubsub_server_totals { size: size_of::<pubsub_server_totals>(), ..Default::default() };
        // SAFETY: the handle is live.
        check(unsafe { forward!(server_totals(self.0, &mut totals)) })?;
        let pubsub_server_totals { size: _, connections, accepted, refused, overflowed } = totals;
        Ok(ServerTotals { connections, accepted, refused, overflowed })
    }

    /// Waits, as [`crate::Server::close`] does.
    pub fn close(&self) {
        // SAFETY: the handle is live.
        unsafe { forward!(server_close(self.0)) };
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { forward!(server_free(self.0)) };
    }
}
