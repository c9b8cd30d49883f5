use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::delivery::callback::{UserData, abort_on_unwind};
use crate::delivery::hook::Hook;
use crate::ffi::args::{self, own};
use crate::ffi::table::Handle;
use crate::ffi::types::*;
use crate::ground::limits;
use crate::{Broker, Failure, Message, Result, Totals};

pub unsafe fn broker_clone(broker: *mut pubsub_broker, out: *mut *mut pubsub_broker) -> Result<usize> {
    // SAFETY: by the header.
    unsafe { args::fill(out, || Ok(Handle::create(own::<Broker>(broker).clone()))) }
}

pub unsafe fn broker_free(broker: *mut pubsub_broker) -> Result<usize> {
    // SAFETY: by the header, the handle is not used again.
    drop(unsafe { Box::from_raw(broker.cast::<Handle<Broker>>()) });
    Ok(0)
}

#[inline(always)]
pub unsafe fn publish(
    broker: *mut pubsub_broker,
    channel: *const u8,
    channel_len: usize,
    data: *const u8,
    data_len: usize,
) -> Result<usize> {
    // SAFETY: by the header. A callback may free the handle, so this works on a copy of it, and the
    // broker outlives a publish that is under way on the thread that drops it.
    unsafe {
        let broker = ManuallyDrop::new(std::ptr::read(own::<Broker>(broker)));
        broker.publish_inline(
            args::bytes(channel, channel_len, limits::CHANNEL)?,
            args::bytes(data, data_len, limits::PAYLOAD)?,
        )
    }
}

pub unsafe fn numsub(broker: *mut pubsub_broker, channel: *const u8, len: usize) -> Result<usize> {
    // SAFETY: by the header.
    unsafe { own::<Broker>(broker).numsub(args::bytes(channel, len, limits::CHANNEL)?) }
}

pub unsafe fn numpat(broker: *mut pubsub_broker) -> Result<usize> {
    // SAFETY: by the header.
    Ok(unsafe { own::<Broker>(broker) }.numpat())
}

pub unsafe fn channels(
    broker: *mut pubsub_broker,
    pattern: *const u8,
    len: usize,
    visit: pubsub_visit,
    data: *mut c_void,
) -> Result<usize> {
    // SAFETY: by the header.
    unsafe {
        let names = if pattern.is_null() && len == 0 {
            own::<Broker>(broker).channels()
        } else {
            own::<Broker>(broker).channels_matching(args::bytes(pattern, len, limits::PATTERN)?)?
        };
        args::list(&names, visit, data)
    }
}

pub unsafe fn totals(broker: *mut pubsub_broker, out: *mut pubsub_totals) -> Result<usize> {
    // SAFETY: by the header.
    unsafe {
        let Totals { clients, channels, patterns, published, delivered, dropped } = own::<Broker>(broker).totals();
        let size = size_of::<pubsub_totals>();
        args::write_sized(out, pubsub_totals { size, clients, channels, patterns, published, delivered, dropped })
    }
}

pub unsafe fn on_error(
    broker: *mut pubsub_broker,
    hook: pubsub_error_hook,
    data: *mut c_void,
    destroy: pubsub_destroy,
) -> Result<usize> {
    // SAFETY: by the header.
    let (broker, data) = unsafe { (own::<Broker>(broker).state.clone(), UserData::new(data, destroy)) };
    broker.on_error.set(hook.map(|hook| -> Hook {
        Arc::new(move |failure: &Failure, message: Option<&Message>| {
            let text = args::c_text(failure.text());
            let message = message.map_or(std::ptr::null(), Message::as_view).cast();
            // SAFETY: by the header.
            abort_on_unwind(|| unsafe { hook(failure.error().code(), text.as_ptr(), message, data.pointer()) });
        })
    }));
    Ok(0)
}

pub unsafe fn generation(broker: *mut pubsub_broker, out: *mut *const u32) -> Result<usize> {
    // SAFETY: by the table.
    unsafe { args::fill(out, || Ok(own::<Broker>(broker).generation().as_ptr().cast_const())) }
}
