use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use crate::delivery::callback::{UserData, abort_on_unwind};
use crate::delivery::transport::{Completion, Request, StatusHook};
use crate::ffi::args::{self, own};
use crate::ffi::table::{self, Answered};
use crate::ffi::types::*;
use crate::ground::limits;
use crate::{Broker, Error, Result, Status};

unsafe fn request<'a>(
    kind: c_int,
    channel: *const u8,
    channel_len: usize,
    data: *const u8,
    data_len: usize,
) -> Result<Request<'a>> {
    match kind {
        table::FLUSH => Ok(Request::Flush),
        table::IDLE => Ok(Request::Idle),
        // SAFETY: by the table.
        table::PUBLISH => unsafe {
            let channel = args::bytes(channel, channel_len, limits::CHANNEL)?;
            Ok(Request::Publish { channel, data: args::bytes(data, data_len, limits::PAYLOAD)? })
        },
        _ => Err(Error::Unsupported),
    }
}

#[allow(clippy::too_many_arguments, reason = "it is C's")]
pub unsafe fn ask(
    broker: *mut pubsub_broker,
    kind: c_int,
    channel: *const u8,
    channel_len: usize,
    data: *const u8,
    data_len: usize,
    timeout_ns: i64,
    waits: bool,
    answered: Answered,
    asker: *mut c_void,
) -> Result<usize> {
    // SAFETY: by the table. A callback may free the handle, so this works on another.
    let (broker, request, asker) = unsafe {
        (
            own::<Broker>(broker).clone(),
            request(kind, channel, channel_len, data, data_len)?,
            UserData::new(asker, None),
        )
    };
    let timeout = args::timeout(timeout_ns, Duration::from_nanos)?.unwrap_or(Duration::MAX);
    let done: Completion = Box::new(move |answer| {
        let (code, text) = match &answer {
            Ok(count) => (*count as i64, ""),
            Err(failure) => (failure.error().code().into(), failure.text()),
        };
        // SAFETY: the function was given with this pointer.
        abort_on_unwind(|| unsafe { answered(asker.pointer(), code, text.as_ptr(), text.len()) });
    });
    if waits {
        done(broker.ask(request, timeout));
    } else {
        broker.ask_then(request, timeout, done);
    }
    Ok(0)
}

pub unsafe fn link_status(broker: *mut pubsub_broker) -> Result<usize> {
    // SAFETY: by the header.
    let transport = unsafe { own::<Broker>(broker) }.state.routes.transport();
    Ok(transport.map_or(PUBSUB_STATUS_EMBEDDED, |transport| c_status(transport.status())) as usize)
}

pub unsafe fn link_pending(broker: *mut pubsub_broker) -> Result<usize> {
    // SAFETY: by the header.
    Ok(unsafe { own::<Broker>(broker) }.state.routes.transport().map_or(0, |transport| transport.pending()))
}

fn c_status(status: Status) -> c_int {
    match status {
        Status::Connected => PUBSUB_STATUS_CONNECTED,
        Status::Disconnected => PUBSUB_STATUS_DISCONNECTED,
    }
}

pub unsafe fn on_status(
    broker: *mut pubsub_broker,
    hook: pubsub_status_hook,
    data: *mut c_void,
    destroy: pubsub_destroy,
) -> Result<usize> {
    // SAFETY: by the header.
    let (broker, data) = unsafe { (own::<Broker>(broker).state.clone(), UserData::new(data, destroy)) };
    broker.set_status_hook(hook.map(|hook| -> StatusHook {
        Arc::new(move |status, cause: &str| {
            let cause = args::c_text(cause);
            // SAFETY: by the header.
            abort_on_unwind(|| unsafe { hook(c_status(status), cause.as_ptr(), data.pointer()) });
        })
    }));
    Ok(0)
}
