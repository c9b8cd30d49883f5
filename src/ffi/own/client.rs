use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use crate::delivery::callback::{UserData, abort_on_unwind};
use crate::ffi::args::{self, own};
use crate::ffi::table::{self, Handle, Thunk};
use crate::ffi::types::*;
use crate::{Broker, Client, Error, Freed, Result};

pub unsafe fn client_new(
    broker: *mut pubsub_broker,
    options: *const pubsub_mailbox_options,
    callback: pubsub_callback,
    data: *mut c_void,
    destroy: pubsub_destroy,
    out: *mut *mut pubsub_client,
) -> Result<usize> {
    // SAFETY: by the header.
    unsafe {
        let (callback, options) = (args::callback(callback, data, destroy)?, args::options(options)?);
        args::fill(out, || Ok(Handle::create(own::<Broker>(broker).client_with_callback(options, callback))))
    }
}

pub unsafe fn mailbox_new(
    broker: *mut pubsub_broker,
    options: *const pubsub_mailbox_options,
    out: *mut *mut pubsub_client,
) -> Result<usize> {
    // SAFETY: by the header.
    unsafe {
        args::fill(out, || Ok(Handle::create(own::<Broker>(broker).mailbox(args::options(options)?).into_client())))
    }
}

pub unsafe fn client_close(client: *mut pubsub_client) -> Result<usize> {
    // SAFETY: by the header.
    unsafe { own::<Client>(client) }.close();
    Ok(0)
}

/// Owns a handle that running callbacks may still use, which a `Box` would forbid.
struct Leaving(*mut pubsub_client);

// SAFETY: a client is `Send`.
unsafe impl Send for Leaving {}

impl AsRef<Client> for Leaving {
    fn as_ref(&self) -> &Client {
        // SAFETY: the handle lives until `drop`.
        unsafe { own(self.0) }
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        // SAFETY: the handle was freed, and its last callback is over.
        drop(unsafe { Box::from_raw(self.0.cast::<Handle<Client>>()) });
    }
}

pub unsafe fn client_free(client: *mut pubsub_client, wait: bool) -> Result<usize> {
    Ok(code(Client::free_owner(Leaving(client), wait)))
}

pub unsafe fn client_retire(client: *mut pubsub_client, wait: bool) -> Result<usize> {
    // SAFETY: by the table.
    Ok(code(unsafe { own::<Client>(client) }.retire(wait)))
}

fn code(freed: Freed) -> usize {
    if freed == Freed::Done { 0 } else { PUBSUB_DEFERRED as usize }
}

pub unsafe fn subscribe(client: *mut pubsub_client, kind: c_int, name: *const u8, len: usize) -> Result<usize> {
    let kind = args::kind(kind)?;
    // SAFETY: by the header.
    unsafe { own::<Client>(client).subscribe_to(kind, args::bytes(name, len, kind.limit())?) }
}

pub unsafe fn unsubscribe(client: *mut pubsub_client, kind: c_int, name: *const u8, len: usize) -> Result<usize> {
    let kind = args::kind(kind)?;
    // SAFETY: by the header.
    unsafe { own::<Client>(client).unsubscribe_from(kind, args::bytes(name, len, kind.limit())?) }
}

pub unsafe fn unsubscribe_all(client: *mut pubsub_client, kind: c_int) -> Result<usize> {
    // SAFETY: by the header.
    unsafe { own::<Client>(client) }.unsubscribe_from_all(args::kind(kind)?)
}

pub unsafe fn client_names(
    client: *mut pubsub_client,
    kind: c_int,
    visit: pubsub_visit,
    data: *mut c_void,
) -> Result<usize> {
    // SAFETY: by the header.
    unsafe { args::list(&own::<Client>(client).names(args::kind(kind)?), visit, data) }
}

pub unsafe fn client_count(client: *mut pubsub_client, count: c_int) -> Result<usize> {
    // SAFETY: by the header.
    let client = unsafe { own::<Client>(client) };
    match count {
        table::DROPPED => Ok(client.dropped().try_into().unwrap_or(usize::MAX)),
        table::QUEUED_MESSAGES => Ok(client.queued().messages),
        table::QUEUED_BYTES => Ok(client.queued().bytes),
        _ => Err(Error::Unsupported),
    }
}

pub unsafe fn receive(
    client: *mut pubsub_client,
    timeout_ns: i64,
    mut out: *mut *mut pubsub_message,
    capacity: usize,
) -> Result<usize> {
    if out.is_null() || capacity == 0 {
        return Err(Error::Invalid);
    }
    let timeout = args::timeout(timeout_ns, Duration::from_nanos)?;
    // SAFETY: by the header, `out` has room for `capacity` pointers.
    unsafe {
        own::<Client>(client).queue()?.receive(timeout, capacity, |message| {
            out.write(message.into_view().cast());
            out = out.add(1);
        })
    }
}

pub unsafe fn client_fd(client: *mut pubsub_client) -> Result<usize> {
    // SAFETY: by the header.
    Ok(unsafe { own::<Client>(client) }.queue()?.fd()? as usize)
}

struct ForeignWaker(Thunk, UserData);

impl Wake for ForeignWaker {
    fn wake(self: Arc<Self>) {
        // SAFETY: the function was given with this data.
        abort_on_unwind(|| unsafe { (self.0)(self.1.pointer()) });
    }
}

pub unsafe fn client_set_waker(
    client: *mut pubsub_client,
    wake: Option<Thunk>,
    data: *mut c_void,
    destroy: pubsub_destroy,
) -> Result<usize> {
    // SAFETY: by the table.
    let (client, data) = unsafe { (own::<Client>(client), UserData::new(data, destroy)) };
    client.queue()?.set_waker(wake.map(|wake| Waker::from(Arc::new(ForeignWaker(wake, data)))));
    Ok(0)
}
