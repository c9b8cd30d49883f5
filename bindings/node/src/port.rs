//! How any thread gets the attention of one event loop, and what keeps that loop alive.
//!
//! Invariant: the thread-safe function is used only under the lock, and leaves it before Node frees
//! it, so a post to a thread that has ended does nothing. Only the loop's own thread changes `holds`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;

use napi::sys::{self, napi_env, napi_threadsafe_function, napi_value};

use super::js::{Js, Result, Value, output};
use crate::ground::{Lock, ThreadId};

pub struct Port {
    thread: ThreadId,
    state: Lock<Option<Open>>,
}

struct Open {
    env: napi_env,
    function: napi_threadsafe_function,
    holds: usize,
}

// SAFETY: any thread may call the function, and only the loop's own uses the rest.
unsafe impl Send for Open {}

impl Open {
    fn hold(&mut self, more: bool) {
        self.holds = if more { self.holds + 1 } else { self.holds - 1 };
        // SAFETY: this is the loop's thread, and the function has not been freed.
        unsafe {
            match self.holds {
                0 => sys::napi_unref_threadsafe_function(self.env, self.function),
                _ => sys::napi_ref_threadsafe_function(self.env, self.function),
            };
        }
    }
}

type MakeValue = Box<dyn for<'a> FnOnce(Js<'a>) -> Result<Value<'a>> + Send>;

struct Event {
    token: usize,
    holds_loop: bool,
    value: MakeValue,
}

/// Whatever JavaScript has registered under a token.
#[derive(Clone)]
pub struct Address {
    port: Arc<Port>,
    token: usize,
}

impl Address {
    pub fn new<'a>(js: Js<'a>, port: Value<'a>, token: Value<'a>) -> Result<Self> {
        Ok(Self { port: Arc::clone(&*js.unwrap::<Arc<Port>>(port)?), token: js.to_usize(token)? })
    }

    /// Never waits. A loop does not end before it has had what its own thread sent.
    pub fn send(&self, value: impl for<'a> FnOnce(Js<'a>) -> Result<Value<'a>> + Send + 'static) {
        self.post(self.port.thread == ThreadId::current(), Box::new(value));
    }

    pub fn wake(&self) {
        self.send(|js| js.undefined());
    }

    /// Like [`wake`](Self::wake), but a wake-up that is on its way stands for later ones. Otherwise
    /// they would pile up for a thread that polls and never returns to its loop.
    pub fn into_waker(self) -> impl Fn() + Send + Sync {
        // One that does not hold the loop cannot stand for one that does.
        let on_its_way = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        move || {
            let holds_loop = self.port.thread == ThreadId::current();
            let on_its_way = &on_its_way[usize::from(holds_loop)];
            if !on_its_way.swap(true, AcqRel) {
                let on_its_way = on_its_way.clone();
                self.send(move |js| {
                    on_its_way.swap(false, AcqRel);
                    js.undefined()
                });
            }
        }
    }

    fn post(&self, holds_loop: bool, value: MakeValue) {
        let event = Box::into_raw(Box::new(Event { token: self.token, holds_loop, value }));
        let mut state = self.port.state.lock();
        if let Some(open) = &mut *state {
            let mode = sys::ThreadsafeFunctionCallMode::nonblocking;
            // SAFETY: the function has not been freed, and its queue has no bound to wait for.
            if unsafe { sys::napi_call_threadsafe_function(open.function, event.cast(), mode) } == sys::Status::napi_ok
            {
                if holds_loop {
                    open.hold(true);
                }
                return;
            }
            // The thread is ending, and a function that has said so must not be called again.
            *state = None;
        }
        drop(state);
        // SAFETY: nobody took the box.
        drop(unsafe { Box::from_raw(event) });
    }
}

impl Port {
    fn hold(&self, more: bool) {
        if let Some(open) = &mut *self.state.lock() {
            open.hold(more);
        }
    }
}

/// Calls `dispatch(token, error, value)`.
unsafe extern "C" fn arrive(env: napi_env, dispatch: napi_value, port: *mut c_void, event: *mut c_void) {
    // SAFETY: it is the box from `post`.
    let Event { token, holds_loop, value } = *unsafe { Box::from_raw(event.cast()) };
    if env.is_null() {
        return;
    }
    // SAFETY: Node has opened a scope, and the port lives until `finalize`, after which `env` is null.
    let (js, port) = unsafe { (Js::new(env), &*port.cast::<Port>()) };
    if holds_loop {
        port.hold(false);
    }
    let call = || {
        let (error, value) = match value(js) {
            Ok(value) => (js.undefined()?, value),
            Err(failure) => (js.error(&failure)?, js.undefined()?),
        };
        // SAFETY: the function is live in this scope.
        js.call(unsafe { js.adopt(dispatch) }, &[js.number(token)?, error, value])
    };
    // It fails only on a thread that is stopping.
    let _ = call();
}

unsafe extern "C" fn finalize(_: napi_env, port: *mut c_void, _: *mut c_void) {
    // SAFETY: it is the reference that `new` gave away.
    *unsafe { Arc::from_raw(port.cast::<Port>()) }.state.lock() = None;
}

pub fn new<'a>(js: Js<'a>, [dispatch]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let port = Arc::new(Port { thread: ThreadId::current(), state: Lock::new(None) });
    let (env, name) = (js.raw(), js.string(b"libpubsub")?.raw());
    let shared = Arc::into_raw(port.clone()).cast_mut().cast();
    // SAFETY: the values are live, and `finalize` takes back the reference.
    let function = unsafe {
        output(|out| {
            let (dispatch, finalize, arrive) = (dispatch.raw(), Some(finalize as _), Some(arrive as _));
            sys::napi_create_threadsafe_function(
                env,
                dispatch,
                null_mut(),
                name,
                0,
                1,
                shared,
                finalize,
                shared,
                arrive,
                out,
            )
        })?
    };
    *port.state.lock() = Some(Open { env, function, holds: 1 });
    port.hold(false);
    js.wrap(port)
}

/// Adds a reason to keep the loop alive, or takes one away.
pub fn hold<'a>(js: Js<'a>, [port, more]: [Value<'a>; 2]) -> Result<Value<'a>> {
    js.unwrap::<Arc<Port>>(port)?.hold(js.to_bool(more)?);
    js.undefined()
}

/// Wakes a token on the loop's next turn, if it has one.
pub fn post<'a>(js: Js<'a>, [port, token]: [Value<'a>; 2]) -> Result<Value<'a>> {
    Address::new(js, port, token)?.post(false, Box::new(|js| js.undefined()));
    js.undefined()
}
