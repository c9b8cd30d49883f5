use std::ffi::{c_int, c_void};
use std::slice;

use super::{Broker, Client, ClientId, c_options, check, create};
use crate::delivery::Host;
use crate::delivery::callback::{CallFn, Callback, UserData};
use crate::ffi::table::{HostFunctions, Thunk, forward, pubsub_backlog};
use crate::ffi::types::pubsub_callback;
use crate::{Error, Failure, MailboxOptions, Message, Overflow, Result};

/// An interpreter's place in a broker.
///
/// The callbacks of its clients run only inside [`publish`](Self::publish),
/// [`run_nested`](Self::run_nested) and [`drain`](Self::drain), on the thread that calls those. What
/// anyone else publishes to them waits here until it is drained. It keeps no broker open.
pub(crate) struct Backlog(*mut pubsub_backlog);

// SAFETY: every call on a handle is thread-safe.
unsafe impl Send for Backlog {}
// SAFETY: as above.
unsafe impl Sync for Backlog {}

unsafe extern "C-unwind" fn wake<H: Host>(host: *mut c_void) {
    // SAFETY: it is the data made by `Backlog::new`.
    unsafe { &*host.cast::<H>() }.wake();
}

unsafe extern "C-unwind" fn report<H: Host>(host: *mut c_void, code: c_int, text: *const u8, len: usize, again: bool) {
    // SAFETY: it is the data made by `Backlog::new`, and the text is a slice.
    let (host, text) = unsafe { (&*host.cast::<H>(), String::from_utf8_lossy(slice::from_raw_parts(text, len))) };
    host.report(&Failure::new(Error::from_code(code.into()).unwrap_or(Error::Unsupported), text), again);
}

unsafe extern "C-unwind" fn sleep<H: Host>(host: *mut c_void, sleep: Thunk, argument: *mut c_void) -> bool {
    let argument = argument.expose_provenance();
    // SAFETY: it is the data made by `Backlog::new`, and the function was given with its argument.
    unsafe { (*host.cast::<H>()).sleep(&mut move || sleep(std::ptr::with_exposed_provenance_mut(argument))) }
}

impl Backlog {
    /// Any thread may drop `host`. Its methods must not panic.
    pub fn new<H: Host + 'static>(broker: &Broker, host: H) -> Result<Self> {
        let (host, destroy) = UserData::boxed(host).into_raw();
        let functions = HostFunctions {
            size: size_of::<HostFunctions>(),
            wake: wake::<H>,
            report: report::<H>,
            sleep: sleep::<H>,
            destroy: destroy.expect("a box has a destructor"),
        };
        // SAFETY: the handle is live, and the call takes over the host.
        create(|out| unsafe { forward!(backlog_new(broker.0, &functions, host, out)) }).map(Self)
    }

    /// `options` bound its share of the backlog. Any thread may drop `callback`, which must capture
    /// something for the client's [`id`](Client::id) to be its own.
    pub fn client(
        &self,
        options: MailboxOptions,
        callback: impl Fn(&Message) + Send + Sync + 'static,
    ) -> Result<Client> {
        let options = c_options(options, Overflow::DropOldest);
        let Callback { call, data } = Callback::from_closure(callback);
        let (data, destroy) = data.into_raw();
        // SAFETY: the handle is live, and the call takes over the data. The two function types differ
        // only in what they call the message's view.
        let handle = create(|out| unsafe {
            let call = std::mem::transmute::<CallFn, pubsub_callback>(call);
            forward!(backlog_client_new(self.0, &options, call, data, destroy, out))
        })?;
        Ok(Client::new(handle, Some(ClientId(data.addr()))))
    }

    /// Publishes, and runs this backlog's callbacks on this thread.
    ///
    /// Those that run at once find `note` in the message. It starts at 0 for a message that was
    /// queued, and callbacks may change it for those that follow. With `nested`, the publish is
    /// queued as if a callback had made it, until [`run_nested`](Self::run_nested).
    #[inline]
    pub fn publish(&self, channel: &[u8], data: &[u8], note: usize, nested: bool) -> Result<usize> {
        // SAFETY: the handle is live, and the pointers are slices.
        check(unsafe {
            forward!(backlog_publish(self.0, channel.as_ptr(), channel.len(), data.as_ptr(), data.len(), note, nested))
        })
    }

    pub fn run_nested(&self) {
        // SAFETY: the handle is live.
        unsafe { forward!(backlog_run_nested(self.0)) };
    }

    /// Runs about `most` waiting callbacks, each message as an outermost publish. Returns whether to
    /// call again; if not, the host is woken when there is more.
    pub fn drain(&self, most: usize) -> bool {
        // SAFETY: the handle is live.
        unsafe { forward!(backlog_drain(self.0, most)) > 0 }
    }

    /// Who a publish to `channel` would call, in order and with the pattern that matches, if all its
    /// receivers are this backlog's. It holds while the broker's generation is what it was before.
    pub fn resolve(&self, channel: &[u8]) -> Result<Option<Route>> {
        unsafe extern "C-unwind" fn push(data: *mut c_void, pattern: *const u8, len: usize, route: *mut c_void) {
            // SAFETY: the pattern is null or a slice, and `route` is the vector below.
            unsafe {
                let pattern = (!pattern.is_null()).then(|| slice::from_raw_parts(pattern, len).to_vec());
                (*route.cast::<Route>()).push((ClientId(data.addr()), pattern));
            }
        }
        let mut route = Route::new();
        // SAFETY: the handle is live, and the pointer is a slice.
        let all_own = check(unsafe {
            forward!(backlog_resolve(self.0, channel.as_ptr(), channel.len(), push, (&raw mut route).cast()))
        })?;
        Ok((all_own > 0).then_some(route))
    }

    /// Adds publishes that the host delivered by itself, along a resolved route, to the totals.
    pub fn count(&self, published: u64, matched: u64) {
        // SAFETY: the handle is live.
        unsafe { forward!(backlog_count(self.0, published, matched)) };
    }
}

pub(crate) type Route = Vec<(ClientId, Option<Vec<u8>>)>;

impl Drop for Backlog {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { forward!(backlog_free(self.0)) };
    }
}
