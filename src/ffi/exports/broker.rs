use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::Broker;
use crate::ffi::table::{Handle, boundary, forward};
use crate::ffi::types::*;

/// Makes an empty broker. It starts no thread and opens no descriptor.
/// Release the handle with pubsub_broker_free.
#[unsafe(no_mangle)]
pub extern "C" fn pubsub_broker_new() -> *mut pubsub_broker {
    let mut broker = null_mut();
    boundary(|| {
        broker = Handle::create(Broker::new());
        Ok(0)
    });
    broker
}

/// Makes another owning handle to the same broker. Returns NULL for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_clone(broker: *mut pubsub_broker) -> *mut pubsub_broker {
    let mut clone = null_mut();
    // SAFETY: by the header.
    unsafe { forward!(broker_clone(broker, &mut clone)) };
    clone
}

/// Releases a handle. The broker closes with its last handle. Its clients must still be freed, and
/// until then report PUBSUB_ERR_CLOSED. Only a connected broker ever waits here: up to
/// `close_timeout_ms`, for publishes that its server has yet to acknowledge.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_free(broker: *mut pubsub_broker) {
    // SAFETY: by the header.
    unsafe { forward!(broker_free(broker)) };
}

/// Sends `data` to the subscribers of the channel, and then to those of each matching pattern.
/// Returns how many subscriptions matched.
///
/// Mailboxes are filled first. Then callbacks run, on this thread and with no copy of the data.
/// Called from a callback of the same broker, it fills mailboxes at once, and its callbacks run
/// after those of earlier messages, before the outermost publish returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_publish(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    data: *const c_void,
    data_len: usize,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(publish(broker, channel.cast(), channel_len, data.cast(), data_len)) }
}

/// Returns how many clients are subscribed to the channel. Patterns do not count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_numsub(broker: *mut pubsub_broker, channel: *const c_char, len: usize) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(numsub(broker, channel.cast(), len)) }
}

/// Returns how many distinct patterns, of both kinds, have a subscriber.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_numpat(broker: *mut pubsub_broker) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(numpat(broker)) }
}

/// Visits a snapshot of the channels that have a subscriber, in no order: those that match a Redis
/// pattern, or all of them if `pattern` is NULL. Returns how many it visited.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_channels(
    broker: *mut pubsub_broker,
    pattern: *const c_char,
    len: usize,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(channels(broker, pattern.cast(), len, visit, user_data)) }
}

/// Fills in the broker's counts. While others publish, they are not taken at one instant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_broker_totals(broker: *mut pubsub_broker, out: *mut pubsub_totals) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(totals(broker, out)) as c_int }
}
