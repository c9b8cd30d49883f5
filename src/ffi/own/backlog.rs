use std::ffi::c_void;
use std::sync::Arc;

use crate::api::backlog::Backlog;
use crate::delivery::Host;
use crate::delivery::callback::{UserData, abort_on_unwind};
use crate::ffi::args::{self, own};
use crate::ffi::table::{Handle, HostFunctions, VisitReceiver, pubsub_backlog};
use crate::ffi::types::*;
use crate::ground::limits;
use crate::{Failure, Result};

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
        let host = Arc::new(ForeignHost(*functions, UserData::new(host, Some((*functions).destroy))));
        args::fill(out, || Ok(Handle::create(Backlog::new(own(broker), host))))
    }
}

pub unsafe fn backlog_free(backlog: *mut pubsub_backlog) -> Result<usize> {
    // SAFETY: the handle is not used again.
    drop(unsafe { Box::from_raw(backlog.cast::<Handle<Backlog>>()) });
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
        args::fill(out, || Ok(Handle::create(own::<Backlog>(backlog).client(options, callback))))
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
    let (backlog, channel, data) = unsafe {
        (
            own::<Backlog>(backlog),
            args::bytes(channel, channel_len, limits::CHANNEL)?,
            args::bytes(data, data_len, limits::PAYLOAD)?,
        )
    };
    backlog.publish(channel, data, note, nested)
}

pub unsafe fn backlog_run_nested(backlog: *mut pubsub_backlog) -> Result<usize> {
    // SAFETY: by the table.
    unsafe { own::<Backlog>(backlog) }.run_nested();
    Ok(0)
}

pub unsafe fn backlog_drain(backlog: *mut pubsub_backlog, most: usize) -> Result<usize> {
    // SAFETY: by the table.
    Ok(unsafe { own::<Backlog>(backlog) }.drain(most).into())
}

pub unsafe fn backlog_resolve(
    backlog: *mut pubsub_backlog,
    channel: *const u8,
    len: usize,
    visit: VisitReceiver,
    visitor: *mut c_void,
) -> Result<usize> {
    // SAFETY: by the table.
    let (backlog, channel) = unsafe { (own::<Backlog>(backlog), args::bytes(channel, len, limits::CHANNEL)?) };
    let all_own = backlog.resolve(channel, |data, pattern| {
        let (pattern, len) = pattern.map_or((std::ptr::null(), 0), |pattern| (pattern.as_ptr(), pattern.len()));
        // SAFETY: by the table.
        abort_on_unwind(|| unsafe { visit(data, pattern, len, visitor) });
    });
    Ok(all_own.into())
}

pub unsafe fn backlog_count(backlog: *mut pubsub_backlog, published: u64, matched: u64) -> Result<usize> {
    // SAFETY: by the table.
    unsafe { own::<Backlog>(backlog) }.count(published, matched);
    Ok(0)
}
