use std::ffi::{c_char, c_int, c_void};

use super::handing_over;
use crate::ffi::table::{CHANNEL, PATH, PATTERN, forward};
use crate::ffi::types::*;

/// Makes a client that receives through `callback`. Release it with pubsub_client_free.
///
/// `destroy` may be NULL. It runs after the client is freed and its last callback has returned, or
/// before this call returns if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_new(
    broker: *mut pubsub_broker,
    callback: pubsub_callback,
    user_data: *mut c_void,
    destroy: pubsub_destroy,
    out: *mut *mut pubsub_client,
) -> c_int {
    // SAFETY: by the header.
    unsafe {
        handing_over(broker, user_data, destroy, || {
            forward!(client_new(broker, std::ptr::null(), callback, user_data, destroy, out))
        })
    }
}

/// Like pubsub_client_new, with bounds on the messages from the network that may wait for the
/// callback. NULL options are PUBSUB_CALLBACK_OPTIONS_INIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_new_with_options(
    broker: *mut pubsub_broker,
    options: *const pubsub_mailbox_options,
    callback: pubsub_callback,
    user_data: *mut c_void,
    destroy: pubsub_destroy,
    out: *mut *mut pubsub_client,
) -> c_int {
    // SAFETY: by the header.
    unsafe {
        handing_over(broker, user_data, destroy, || {
            forward!(client_new(broker, options, callback, user_data, destroy, out))
        })
    }
}

/// Ends every subscription for good, without waiting, and wakes whoever waits on the mailbox. What
/// is in the mailbox stays readable. The handle stays valid, and closing again does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_close(client: *mut pubsub_client) {
    // SAFETY: by the header.
    unsafe { forward!(client_close(client)) };
}

/// Closes a client, waits for its callback to end on other threads, and releases the handle.
///
/// Returns 0 when the callback is not running, never runs again, and `destroy` has run. Returns
/// PUBSUB_DEFERRED if the callback is on this thread's stack, or if waiting would complete a cycle
/// of threads that free each other's clients. Until `destroy`, the running callbacks may still use
/// the handle. No other thread may: close, join, and then free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_free(client: *mut pubsub_client) -> c_int {
    // SAFETY: by the header.
    unsafe { if client.is_null() { 0 } else { forward!(client_free(client, true)) as c_int } }
}

/// Like pubsub_client_free, without waiting: for a caller that holds a lock which the callback takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_free_nowait(client: *mut pubsub_client) {
    // SAFETY: by the header.
    unsafe { forward!(client_free(client, false)) };
}

/// Subscribes to a channel. Any publish that starts after this returns reaches the client.
///
/// Like every change of subscriptions, it returns how many channels and patterns the client then
/// holds. Subscribing twice, or leaving what is not held, changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_subscribe(client: *mut pubsub_client, channel: *const c_char, len: usize) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(subscribe(client, CHANNEL, channel.cast(), len)) }
}

/// Leaves a channel. No later publish reaches the client through it, and no further callback for it
/// starts on this thread. It never waits, so one may still be running on another thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_unsubscribe(client: *mut pubsub_client, channel: *const c_char, len: usize) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(unsubscribe(client, CHANNEL, channel.cast(), len)) }
}

/// Subscribes to a Redis pattern: `*`, `?`, `[abc]`, `[^abc]`, `[a-z]` and `\x`, on bytes.
/// No pattern is malformed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_psubscribe(client: *mut pubsub_client, pattern: *const c_char, len: usize) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(subscribe(client, PATTERN, pattern.cast(), len)) }
}

/// Leaves a Redis pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_punsubscribe(client: *mut pubsub_client, pattern: *const c_char, len: usize) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(unsubscribe(client, PATTERN, pattern.cast(), len)) }
}

/// Subscribes to a path pattern, which matches UTF-8 channels. `*`, `?` and classes stay inside one
/// `/` level, `**` as a whole level spans any number of levels, and `{a,b}` chooses. A malformed
/// one is refused with its cause. It is distinct from a Redis pattern of the same text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_path_subscribe(client: *mut pubsub_client, pattern: *const c_char, len: usize) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(subscribe(client, PATH, pattern.cast(), len)) }
}

/// Leaves a path pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_path_unsubscribe(
    client: *mut pubsub_client,
    pattern: *const c_char,
    len: usize,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(unsubscribe(client, PATH, pattern.cast(), len)) }
}

/// Leaves every channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_unsubscribe_all(client: *mut pubsub_client) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(unsubscribe_all(client, CHANNEL)) }
}

/// Leaves every pattern, of both kinds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_punsubscribe_all(client: *mut pubsub_client) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(unsubscribe_all(client, PATTERN)) }
}

/// Visits a snapshot of the client's channels, in no order. Returns how many it visited.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_channels(
    client: *mut pubsub_client,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(client_names(client, CHANNEL, visit, user_data)) }
}

/// Like pubsub_client_channels, for the client's Redis patterns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_patterns(
    client: *mut pubsub_client,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(client_names(client, PATTERN, visit, user_data)) }
}

/// Like pubsub_client_channels, for the client's path patterns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_path_patterns(
    client: *mut pubsub_client,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    // SAFETY: by the header.
    unsafe { forward!(client_names(client, PATH, visit, user_data)) }
}
