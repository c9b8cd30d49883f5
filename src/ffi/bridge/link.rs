use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::mpsc;
use std::time::Duration;

use super::{Broker, check, nanoseconds};
use crate::delivery::callback::UserData;
use crate::ffi::table::{self, forward};
use crate::ffi::types::*;
use crate::{ConnectOptions, Error, Failure, Result, Status};

type Answer = Result<usize, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkState {
    Embedded,
    Connected,
    Disconnected,
}

fn failure(code: i64, text: &[u8]) -> Failure {
    Failure::new(Error::from_code(code).unwrap_or(Error::Unsupported), String::from_utf8_lossy(text))
}

impl Broker {
    /// Waits for the first connection.
    pub fn connect(url: &str, options: ConnectOptions) -> Result<Self, Failure> {
        crate::Broker::connect_with(url, options).map(Self::from)
    }

    fn ask<F: FnOnce(Answer) + Send + 'static>(
        &self,
        (kind, channel, data): (c_int, &[u8], &[u8]),
        timeout: Duration,
        waits: bool,
        done: F,
    ) {
        unsafe extern "C-unwind" fn call<F: FnOnce(Answer)>(done: *mut c_void, code: i64, text: *const u8, len: usize) {
            // SAFETY: it is the box made below, this is the one call, and the text is a slice.
            let (done, text) = unsafe { (Box::from_raw(done.cast::<F>()), std::slice::from_raw_parts(text, len)) };
            done(usize::try_from(code).map_err(|_| failure(code, text)));
        }
        let (done, timeout) = (Box::into_raw(Box::new(done)), nanoseconds(Some(timeout)));
        let (channel, channel_len, data, data_len) = (channel.as_ptr(), channel.len(), data.as_ptr(), data.len());
        // SAFETY: the handle is live, and the pointers are slices. A call that fails leaves the box to us.
        unsafe {
            let code = forward!(ask(
                self.0,
                kind,
                channel,
                channel_len,
                data,
                data_len,
                timeout,
                waits,
                call::<F>,
                done.cast()
            ));
            if let Err(error) = check(code) {
                Box::from_raw(done)(Err(error.into()));
            }
        }
    }

    fn wait_for(&self, request: (c_int, &[u8], &[u8]), timeout: Duration) -> Answer {
        let (sender, answer) = mpsc::channel();
        self.ask(request, timeout, true, move |answer| drop(sender.send(answer)));
        answer.try_recv().expect("a call that waits answers before it returns")
    }

    pub fn flush(&self, timeout: Duration) -> Result<(), Failure> {
        self.wait_for((table::FLUSH, b"", b""), timeout).map(drop)
    }

    /// On an embedded broker it is a publish by no backlog's host.
    pub fn publish_confirmed(&self, channel: &[u8], data: &[u8], timeout: Duration) -> Answer {
        self.wait_for((table::PUBLISH, channel, data), timeout)
    }

    /// Flushes without waiting. `done` runs exactly once: on the link's own thread, where it may
    /// wait, or on this one if no server is needed. It must not panic, and keeps no broker open.
    pub fn flush_then(&self, timeout: Duration, done: impl FnOnce(Answer) + Send + 'static) {
        self.ask((table::FLUSH, b"", b""), timeout, false, done);
    }

    /// `done` is as in [`flush_then`](Self::flush_then).
    pub fn publish_confirmed_then(
        &self,
        channel: &[u8],
        data: &[u8],
        timeout: Duration,
        done: impl FnOnce(Answer) + Send + 'static,
    ) {
        self.ask((table::PUBLISH, channel, data), timeout, false, done);
    }

    /// Like [`flush_then`](Self::flush_then), but refusals and losses are left for a flush to tell.
    pub fn when_idle(&self, timeout: Duration, done: impl FnOnce(Answer) + Send + 'static) {
        self.ask((table::IDLE, b"", b""), timeout, false, done);
    }

    pub fn link_state(&self) -> LinkState {
        // SAFETY: the handle is live.
        match unsafe { forward!(link_status(self.0)) } as c_int {
            PUBSUB_STATUS_CONNECTED => LinkState::Connected,
            PUBSUB_STATUS_DISCONNECTED => LinkState::Disconnected,
            _ => LinkState::Embedded,
        }
    }

    /// How many publishes the server has yet to acknowledge.
    pub fn pending(&self) -> usize {
        // SAFETY: the handle is live.
        check(unsafe { forward!(link_pending(self.0)) }).unwrap_or(0)
    }

    /// `hook` runs on the link's own thread, and must not panic. Any thread may drop it.
    pub fn on_status<F: Fn(Status, &str) + Send + Sync + 'static>(&self, hook: F) {
        unsafe extern "C-unwind" fn call<F: Fn(Status, &str)>(status: c_int, cause: *const c_char, hook: *mut c_void) {
            let status = match status {
                PUBSUB_STATUS_CONNECTED => Status::Connected,
                PUBSUB_STATUS_DISCONNECTED => Status::Disconnected,
                _ => return,
            };
            // SAFETY: it is the data made below, and the cause ends in a NUL.
            unsafe { (*hook.cast::<F>())(status, &CStr::from_ptr(cause).to_string_lossy()) }
        }
        let (data, destroy) = UserData::boxed(hook).into_raw();
        // SAFETY: the handle is live, and the call takes over the data.
        unsafe { forward!(on_status(self.0, Some(call::<F>), data, destroy)) };
    }

    /// Sets the error hook of the whole broker, which hears what the server refused and what an outage
    /// lost. `hook` runs on the link's own thread, or the one that closes the broker, and must not panic.
    pub fn on_error<F: Fn(&Failure) + Send + Sync + 'static>(&self, hook: F) {
        unsafe extern "C-unwind" fn call<F: Fn(&Failure)>(
            code: c_int,
            text: *const c_char,
            _: *const pubsub_message,
            hook: *mut c_void,
        ) {
            // SAFETY: it is the data made below, and the text ends in a NUL.
            unsafe { (*hook.cast::<F>())(&failure(code.into(), CStr::from_ptr(text).to_bytes())) }
        }
        let (data, destroy) = UserData::boxed(hook).into_raw();
        // SAFETY: the handle is live, and the call takes over the data.
        unsafe { forward!(on_error(self.0, Some(call::<F>), data, destroy)) };
    }
}
