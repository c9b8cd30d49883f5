use std::ffi::c_int;
use std::ptr::NonNull;

use crate::OwnedMessage;
use crate::ffi::table::{DROPPED, QUEUED_BYTES, QUEUED_MESSAGES, forward};
use crate::ffi::types::*;

fn nanoseconds(timeout_ms: c_int) -> i64 {
    if timeout_ms < 0 { timeout_ms.into() } else { i64::from(timeout_ms) * 1_000_000 }
}

/// Makes a client whose messages wait until it receives them. NULL options are
/// PUBSUB_MAILBOX_OPTIONS_INIT. Release it with pubsub_client_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_mailbox_new(
    broker: *mut pubsub_broker,
    options: *const pubsub_mailbox_options,
    out: *mut *mut pubsub_client,
) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(mailbox_new(broker, options, out)) as c_int }
}

/// Takes the next message, waiting up to `timeout_ms`: 0 does not wait, and -1 waits for ever. A
/// signal does not end the wait. Release the message with pubsub_message_free.
///
/// Returns 0 or PUBSUB_ERR_TIMEOUT. A mailbox that is closed or cut off gives what was queued, and
/// then PUBSUB_ERR_CLOSED or PUBSUB_ERR_OVERFLOW each time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_receive(
    client: *mut pubsub_client,
    timeout_ms: c_int,
    out: *mut *mut pubsub_message,
) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(receive(client, nanoseconds(timeout_ms), out, 1)).min(0) as c_int }
}

/// Like pubsub_receive, for up to `capacity` messages. It waits only for the first, and returns how
/// many it took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_receive_batch(
    client: *mut pubsub_client,
    timeout_ms: c_int,
    out: *mut *mut pubsub_message,
    capacity: usize,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(receive(client, nanoseconds(timeout_ms), out, capacity)) }
}

/// Releases a received message, which may outlive its mailbox and its broker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_message_free(message: *mut pubsub_message) {
    // SAFETY: by the header.
    unsafe { drop(NonNull::new(message).map(|message| OwnedMessage::from_view(message.cast()))) };
}

/// Returns a descriptor that polls as readable while pubsub_receive would not wait. The first call
/// makes it, and freeing the client closes it. Only poll it: do not read or close it.
/// In a forked child, a descriptor of the parent's gives PUBSUB_ERR_FORKED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_fd(client: *mut pubsub_client) -> c_int {
    // SAFETY: by the header.
    unsafe { forward!(client_fd(client)) as c_int }
}

/// Returns how many messages the client has lost to overflow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_dropped(client: *mut pubsub_client) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(client_count(client, DROPPED)) }
}

/// Returns how many messages wait for the client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_queued_messages(client: *mut pubsub_client) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(client_count(client, QUEUED_MESSAGES)) }
}

/// Returns the size of what waits for the client, as `max_bytes` counts it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_queued_bytes(client: *mut pubsub_client) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(client_count(client, QUEUED_BYTES)) }
}
