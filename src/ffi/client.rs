//! `pubsub_client`: what a callback client and a mailbox have in common.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "exports pass on the call's contract")]

use std::ffi::{CStr, c_char, c_int, c_void};

use super::args::{Bytes, FromC, Out, check};
use super::broker::OwnBroker;
use super::callbacks::{ClientId, ErrorHook, Visitor, collect, handing_over};
use super::options::pubsub_mailbox_options;
use super::ordering::{self, ordered};
use super::sized::Stated;
use super::table::{AnyHandle, Leaving, Object, OwnHandle, forward};
use super::types::*;
use crate::delivery::callback::Callback;
use crate::routes::Kind;
use crate::{Error, Failure, Freed, Message, Queued, Result};

/// The values of `kind`.
const CHANNEL: c_int = 0;
const PATTERN: c_int = 1;
const PATH: c_int = 2;

/// The values of `count` in `client_count`.
const DROPPED: c_int = 0;
const QUEUED_MESSAGES: c_int = 1;
const QUEUED_BYTES: c_int = 2;
const GAPS: c_int = 3;
const OVERFLOWED: c_int = 4;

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
    new_client(broker, std::ptr::null(), callback, user_data, destroy, out)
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
    new_client(broker, options, callback, user_data, destroy, out)
}

/// # Safety
/// The call's contract holds.
unsafe fn new_client(
    broker: *mut pubsub_broker,
    options: *const pubsub_mailbox_options,
    callback: pubsub_callback,
    data: *mut c_void,
    destroy: pubsub_destroy,
    out: *mut *mut pubsub_client,
) -> c_int {
    let (callback, data, destroy) = ordering::callback(callback, data, destroy);
    handing_over(broker, data, destroy, || forward!(client_new(broker, options, callback, data, destroy, out)))
}

/// From inside a callback, tells the broker's error hook that it failed on `message`. The hook gets
/// PUBSUB_ERR_CALLBACK and `text`, which is NUL-terminated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_report_error(message: *const pubsub_message, text: *const c_char) -> c_int {
    if message.is_null() || text.is_null() {
        return Error::Invalid.code();
    }
    ordered!(hide(), (*Message::around(message.cast())).report(CStr::from_ptr(text).to_bytes()))
}

/// Like pubsub_report_error, for a message that was received from the client's mailbox.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_report_error(
    client: *mut pubsub_client,
    message: *const pubsub_message,
    text: *const c_char,
) -> c_int {
    forward!(client_report(client, message, text)) as c_int
}

/// Ends every subscription for good, without waiting, and wakes whoever waits on the mailbox. What
/// is in the mailbox stays readable. The handle stays valid, and closing again does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_close(client: *mut pubsub_client) {
    forward!(client_close(client));
}

/// Closes a client, waits for its callback to end on other threads, and releases the handle.
///
/// Returns 0 when the callback is not running, never runs again, and `destroy` has run. Returns
/// PUBSUB_DEFERRED if the callback is on this thread's stack, or if waiting would complete a cycle
/// of threads that free each other's clients. Until `destroy`, the running callbacks may still use
/// the handle. No other thread may: close, join, and then free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_free(client: *mut pubsub_client) -> c_int {
    if client.is_null() { 0 } else { forward!(client_free(client, true)) as c_int }
}

/// Like pubsub_client_free, without waiting: for a caller that holds a lock which the callback takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_free_nowait(client: *mut pubsub_client) {
    forward!(client_free(client, false));
}

/// Subscribes to a channel. Any publish that starts after this returns reaches the client.
///
/// Like every change of subscriptions, it returns how many channels and patterns the client then
/// holds. Subscribing twice, or leaving what is not held, changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_subscribe(client: *mut pubsub_client, channel: *const c_char, len: usize) -> i64 {
    forward!(subscribe(client, CHANNEL, channel.cast(), len))
}

/// Leaves a channel. No later publish reaches the client through it, and no further callback for it
/// starts on this thread. It never waits, so one may still be running on another thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_unsubscribe(client: *mut pubsub_client, channel: *const c_char, len: usize) -> i64 {
    forward!(unsubscribe(client, CHANNEL, channel.cast(), len))
}

/// Subscribes to a Redis pattern: `*`, `?`, `[abc]`, `[^abc]`, `[a-z]` and `\x`, on bytes.
/// No pattern is malformed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_psubscribe(client: *mut pubsub_client, pattern: *const c_char, len: usize) -> i64 {
    forward!(subscribe(client, PATTERN, pattern.cast(), len))
}

/// Leaves a Redis pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_punsubscribe(client: *mut pubsub_client, pattern: *const c_char, len: usize) -> i64 {
    forward!(unsubscribe(client, PATTERN, pattern.cast(), len))
}

/// Subscribes to a path pattern, which matches UTF-8 channels. `*`, `?` and classes stay inside one
/// `/` level, `**` as a whole level spans any number of levels, and `{a,b}` chooses. A malformed
/// one is refused with its cause. It is distinct from a Redis pattern of the same text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_path_subscribe(client: *mut pubsub_client, pattern: *const c_char, len: usize) -> i64 {
    forward!(subscribe(client, PATH, pattern.cast(), len))
}

/// Leaves a path pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_path_unsubscribe(
    client: *mut pubsub_client,
    pattern: *const c_char,
    len: usize,
) -> i64 {
    forward!(unsubscribe(client, PATH, pattern.cast(), len))
}

/// Leaves every channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_unsubscribe_all(client: *mut pubsub_client) -> i64 {
    forward!(unsubscribe_all(client, CHANNEL))
}

/// Leaves every pattern, of both kinds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_punsubscribe_all(client: *mut pubsub_client) -> i64 {
    forward!(unsubscribe_all(client, PATTERN))
}

/// Visits a snapshot of the client's channels, in no order. Returns how many it visited.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_channels(
    client: *mut pubsub_client,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    forward!(client_names(client, CHANNEL, visit, user_data))
}

/// Like pubsub_client_channels, for the client's Redis patterns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_patterns(
    client: *mut pubsub_client,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    forward!(client_names(client, PATTERN, visit, user_data))
}

/// Like pubsub_client_channels, for the client's path patterns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_path_patterns(
    client: *mut pubsub_client,
    visit: pubsub_visit,
    user_data: *mut c_void,
) -> i64 {
    forward!(client_names(client, PATH, visit, user_data))
}

/// Returns how many messages the client has lost to overflow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_dropped(client: *mut pubsub_client) -> i64 {
    forward!(client_count(client, DROPPED))
}

/// Returns 1 if the client has been cut off by PUBSUB_OVERFLOW_DISCONNECT, and otherwise 0. It turns 1 at
/// once, while what was queued is still to be read, and the broker's error hook hears PUBSUB_ERR_OVERFLOW.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_overflowed(client: *mut pubsub_client) -> c_int {
    forward!(client_count(client, OVERFLOWED)) as c_int
}

/// Returns how many times the client may have missed messages that pubsub_client_dropped cannot count,
/// as in an outage. On an embedded broker it stays 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_gaps(client: *mut pubsub_client) -> i64 {
    forward!(client_count(client, GAPS))
}

/// Returns how many messages wait for the client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_queued_messages(client: *mut pubsub_client) -> i64 {
    forward!(client_count(client, QUEUED_MESSAGES))
}

/// Returns the size of what waits for the client, as `max_bytes` counts it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_client_queued_bytes(client: *mut pubsub_client) -> i64 {
    forward!(client_count(client, QUEUED_BYTES))
}

// This copy's entries

impl Object for pubsub_client {
    type Value = crate::Client;
}

pub(super) type OwnClient = OwnHandle<pubsub_client>;

pub(super) fn client_new(
    broker: OwnBroker,
    options: Stated<pubsub_mailbox_options>,
    callback: Result<Callback>,
    out: Out<*mut pubsub_client>,
) -> Result<usize> {
    let (callback, options) = (callback?, options.read()?.for_callback()?);
    out.fill(|| Ok(broker.create(broker.client_with_callback(options, callback))))
}

pub(super) fn client_close(client: OwnClient) -> Result<usize> {
    client.close();
    Ok(0)
}

pub(super) fn client_free(client: Leaving<pubsub_client>, wait: bool) -> Result<usize> {
    Ok(c_freed(crate::Client::free_owner(client, wait)))
}

pub(super) fn client_retire(client: OwnClient, wait: bool) -> Result<usize> {
    Ok(c_freed(client.retire(wait)))
}

pub(super) fn subscribe(client: OwnClient, kind: c_int, name: Bytes) -> Result<usize> {
    kind_of(kind).and_then(|kind| client.subscribe_to(kind, name.within(kind.limit())?))
}

pub(super) fn unsubscribe(client: OwnClient, kind: c_int, name: Bytes) -> Result<usize> {
    kind_of(kind).and_then(|kind| client.unsubscribe_from(kind, name.within(kind.limit())?))
}

pub(super) fn unsubscribe_all(client: OwnClient, kind: c_int) -> Result<usize> {
    client.unsubscribe_from_all(kind_of(kind)?)
}

pub(super) fn client_names(client: OwnClient, kind: c_int, visitor: Visitor<pubsub_visit>) -> Result<usize> {
    visitor.list(&client.names(kind_of(kind)?))
}

pub(super) fn client_count(client: OwnClient, count: c_int) -> Result<usize> {
    match count {
        DROPPED => Ok(client.dropped().try_into().unwrap_or(usize::MAX)),
        OVERFLOWED => Ok(client.overflowed().into()),
        GAPS => Ok(client.gaps().try_into().unwrap_or(usize::MAX)),
        QUEUED_MESSAGES => Ok(client.queued().messages),
        QUEUED_BYTES => Ok(client.queued().bytes),
        _ => Err(Error::Unsupported),
    }
}

impl FromC<*const pubsub_message> for Option<&Message> {
    unsafe fn from_c(view: *const pubsub_message) -> Self {
        // SAFETY: only the library makes a `pubsub_message`, and a message lies around each.
        (!view.is_null()).then(|| unsafe { &*Message::around(view.cast()) })
    }
}

pub(super) fn client_report(client: OwnClient, message: Option<&Message>, text: Option<&CStr>) -> Result<usize> {
    let (message, text) = message.zip(text).ok_or(Error::Invalid)?;
    client.report(&Failure::new(Error::Callback, text.to_string_lossy()), message);
    Ok(0)
}

pub(super) fn client_on_cut_off(client: OwnClient, hook: Option<ErrorHook>) -> Result<usize> {
    client.set_cut_off_hook(hook);
    Ok(0)
}

fn c_freed(freed: Freed) -> usize {
    if freed == Freed::Done { 0 } else { PUBSUB_DEFERRED as usize }
}

fn kind_of(kind: c_int) -> Result<Kind> {
    match kind {
        CHANNEL => Ok(Kind::Channel),
        PATTERN => Ok(Kind::Pattern),
        PATH => Ok(Kind::Path),
        _ => Err(Error::Unsupported),
    }
}

// The bridge

fn c_kind(kind: Kind) -> c_int {
    match kind {
        Kind::Channel => CHANNEL,
        Kind::Pattern => PATTERN,
        Kind::Path => PATH,
    }
}

/// A callback client or a mailbox. Dropping it never waits: [`retire`](Self::retire) can.
pub(crate) struct Client {
    pub(super) handle: AnyHandle<pubsub_client>,
    pub(super) id: Option<ClientId>,
}

impl Client {
    /// `None` for a mailbox.
    pub fn id(&self) -> Option<ClientId> {
        self.id
    }

    pub fn subscribe(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        check(self.handle.subscribe(c_kind(kind), name))
    }

    pub fn unsubscribe(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        check(self.handle.unsubscribe(c_kind(kind), name))
    }

    /// Leaves every channel, or else every pattern of both kinds.
    pub fn unsubscribe_all(&self, kind: Kind) -> Result<usize> {
        check(self.handle.unsubscribe_all(c_kind(kind)))
    }

    pub fn names(&self, kind: Kind) -> Result<Vec<Vec<u8>>> {
        collect(|names| self.handle.client_names(c_kind(kind), names))
    }

    pub fn dropped(&self) -> Result<usize> {
        check(self.handle.client_count(DROPPED))
    }

    pub fn overflowed(&self) -> Result<bool> {
        check(self.handle.client_count(OVERFLOWED)).map(|answer| answer > 0)
    }

    /// Has `hook` hear of this client's cut-off, in place of the broker's hook or the backlog's host. It runs on the
    /// publishing thread as the publish ends, or on a thread of the broker's. Any thread drops it. It must not panic.
    pub fn on_cut_off(&self, hook: impl Fn(&Failure) + Send + Sync + 'static) -> Result<()> {
        check(self.handle.client_on_cut_off(hook)).map(drop)
    }

    pub fn gaps(&self) -> Result<usize> {
        check(self.handle.client_count(GAPS))
    }

    pub fn queued(&self) -> Result<Queued> {
        let count = |count: c_int| check(self.handle.client_count(count));
        Ok(Queued { messages: count(QUEUED_MESSAGES)?, bytes: count(QUEUED_BYTES)? })
    }

    /// Never waits. What is in a mailbox stays readable.
    pub fn close(&self) {
        self.handle.client_close();
    }

    /// Closes the client and drops its callback, as [`Client::free`](crate::Client::free) does, or
    /// without `wait` as `free_nowait` does. It may be called again, and from several threads.
    pub fn retire(&self, wait: bool) -> Freed {
        if self.handle.client_retire(wait) == 0 { Freed::Done } else { Freed::Deferred }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { self.handle.client_free(false) };
    }
}
