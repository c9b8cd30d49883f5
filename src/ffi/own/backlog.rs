use std::ffi::c_void;
use std::sync::Arc;

use crate::callback::{UserData, abort_on_unwind};
use crate::delivery::{self, Backlog, Home, Host, Origin, Publisher};
use crate::ffi::args::{self, own};
use crate::ffi::table::{Handle, HostFunctions, VisitReceiver, pubsub_backlog};
use crate::ffi::types::*;
use crate::hub::Hub;
use crate::membership::Membership;
use crate::routes::Receiver;
use crate::sync::Thread;
use crate::{Broker, Error, Failure, Result, limits};

/// What a backlog's handle holds. The handle must outlive each call on it, callbacks included.
struct Hosting {
    hub: Arc<Hub>,
    backlog: Arc<Backlog>,
}

impl Hosting {
    fn with_publisher<R>(&self, call: impl FnOnce(Publisher<'_>, &Thread) -> R) -> R {
        let (thread, origin) = (Thread::current(), Origin { backlog: Some(&self.backlog), ..Origin::PLAIN });
        call(Publisher::new(&self.hub, &thread, &origin), &thread)
    }
}

struct ForeignHost(HostFunctions, UserData);

impl Host for ForeignHost {
    fn wake(&self) {
        // SAFETY: the functions were given with this data.
        abort_on_unwind(|| unsafe { (self.0.wake)(self.1.pointer()) });
    }

    fn report(&self, failure: &Failure, again: bool) {
        let (code, text) = (failure.error().code(), failure.text());
        // SAFETY: the functions were given with this data.
        abort_on_unwind(|| unsafe { (self.0.report)(self.1.pointer(), code, text.as_ptr(), text.len(), again) });
    }

    fn sleep(&self, mut sleep: &mut (dyn FnMut() + Send)) -> bool {
        unsafe extern "C-unwind" fn call(sleep: *mut c_void) {
            // SAFETY: it is the reference below.
            unsafe { (*sleep.cast::<&mut dyn FnMut()>())() }
        }
        let mut sleep: &mut dyn FnMut() = &mut sleep;
        // SAFETY: the functions were given with this data.
        abort_on_unwind(|| unsafe { (self.0.sleep)(self.1.pointer(), call, (&raw mut sleep).cast()) })
    }
}

pub unsafe fn backlog_new(
    broker: *mut pubsub_broker,
    functions: *const HostFunctions,
    host: *mut c_void,
    out: *mut *mut pubsub_backlog,
) -> Result<usize> {
    // SAFETY: by the table.
    unsafe {
        args::stated_size(functions)?;
        let backlog = Arc::new(Backlog::default());
        backlog.open(Arc::new(ForeignHost(*functions, UserData::new(host, Some((*functions).destroy)))));
        args::fill(out, || Ok(Handle::create(Hosting { hub: own::<Broker>(broker).hub.clone(), backlog })))
    }
}

pub unsafe fn backlog_free(backlog: *mut pubsub_backlog) -> Result<usize> {
    // SAFETY: the handle is not used again.
    unsafe { Box::from_raw(backlog.cast::<Handle<Hosting>>()) }.value.backlog.close();
    Ok(0)
}

pub unsafe fn backlog_client_new(
    backlog: *mut pubsub_backlog,
    options: *const pubsub_mailbox_options,
    callback: pubsub_callback,
    data: *mut c_void,
    destroy: pubsub_destroy,
    out: *mut *mut pubsub_client,
) -> Result<usize> {
    // SAFETY: by the table.
    unsafe {
        let (callback, options) = (args::callback(callback, data, destroy)?, args::options(options)?);
        let Hosting { hub, backlog } = own(backlog);
        args::fill(out, || Ok(Handle::create(Membership::with_callback(hub, callback, Some(backlog.clone()), options))))
    }
}

#[inline(always)]
pub unsafe fn backlog_publish(
    backlog: *mut pubsub_backlog,
    channel: *const u8,
    channel_len: usize,
    data: *const u8,
    data_len: usize,
    note: usize,
    nested: bool,
) -> Result<usize> {
    // SAFETY: by the table.
    let (hosting, channel, data) = unsafe {
        (
            own::<Hosting>(backlog),
            args::bytes(channel, channel_len, limits::CHANNEL)?,
            args::bytes(data, data_len, limits::PAYLOAD)?,
        )
    };
    if hosting.hub.is_closed() {
        return Err(Error::Closed);
    }
    delivery::publish(
        &hosting.hub,
        &Origin { backlog: Some(&hosting.backlog), note, nested, ..Origin::PLAIN },
        channel,
        data,
    )
}

pub unsafe fn backlog_run_nested(backlog: *mut pubsub_backlog) -> Result<usize> {
    // SAFETY: by the table.
    unsafe { own::<Hosting>(backlog) }.with_publisher(|publisher, _| publisher.finish_for_host());
    Ok(0)
}

pub unsafe fn backlog_drain(backlog: *mut pubsub_backlog, most: usize) -> Result<usize> {
    // SAFETY: by the table.
    Ok(unsafe { own::<Hosting>(backlog) }.with_publisher(|publisher, _| publisher.drain(most)).into())
}

pub unsafe fn backlog_resolve(
    backlog: *mut pubsub_backlog,
    channel: *const u8,
    len: usize,
    visit: VisitReceiver,
    visitor: *mut c_void,
) -> Result<usize> {
    // SAFETY: by the table.
    let (hosting, channel) = unsafe { (own::<Hosting>(backlog), args::bytes(channel, len, limits::CHANNEL)?) };
    let mut all_own = hosting.hub.routes.uplink().is_none();
    let visit = |receiver: Receiver<'_>| {
        all_own &= receiver.member.home() == Home::of(&hosting.backlog);
        if all_own {
            let pattern = receiver.topic.as_pattern();
            let (pattern, len) = pattern.map_or((std::ptr::null(), 0), |pattern| (pattern.as_ptr(), pattern.len()));
            // SAFETY: by the table.
            abort_on_unwind(|| unsafe { visit(receiver.member.data(), pattern, len, visitor) });
        }
    };
    hosting.with_publisher(|publisher, thread| publisher.resolve(thread, channel, visit));
    Ok(all_own.into())
}

pub unsafe fn backlog_count(backlog: *mut pubsub_backlog, published: u64, matched: u64) -> Result<usize> {
    // SAFETY: by the table.
    unsafe { own::<Hosting>(backlog) }.with_publisher(|publisher, _| publisher.count(published, matched));
    Ok(0)
}
