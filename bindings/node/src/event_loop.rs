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

use super::js::{Function, Js, Result, Value, functions, output};
use super::objects;
use crate::ffi::bridge::{Lock, ThreadId};

pub const FUNCTIONS: &[Function] = functions! {
    c"newLoop" => new,
    c"hold" => |js, [event_loop, more]| {
        js.unwrap::<Arc<EventLoop>>(event_loop)?.hold(js.to_bool(more)?);
        js.undefined()
    },
    c"post" => |js, [event_loop, id]| {
        Callback::new(js, event_loop, id)?.post(false, Box::new(|js| js.undefined()));
        js.undefined()
    },
};

struct EventLoop {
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
    id: usize,
    holds_loop: bool,
    value: MakeValue,
}

/// A function that JavaScript has registered with its event loop, which any thread can have called.
#[derive(Clone)]
pub struct Callback {
    event_loop: Arc<EventLoop>,
    id: usize,
}

impl Callback {
    pub fn new(js: Js, event_loop: Value, id: Value) -> Result<Self> {
        Ok(Self { event_loop: Arc::clone(&*js.unwrap::<Arc<EventLoop>>(event_loop)?), id: js.to_usize(id)? })
    }

    /// Never waits. A loop does not end before it has had what its own thread sent.
    pub fn send(&self, value: impl for<'a> FnOnce(Js<'a>) -> Result<Value<'a>> + Send + 'static) {
        self.post(self.event_loop.thread == ThreadId::current(), Box::new(value));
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
            let holds_loop = self.event_loop.thread == ThreadId::current();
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
        let event = Box::into_raw(Box::new(Event { id: self.id, holds_loop, value }));
        let mut state = self.event_loop.state.lock();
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

impl EventLoop {
    fn hold(&self, more: bool) {
        if let Some(open) = &mut *self.state.lock() {
            open.hold(more);
        }
    }
}

/// Calls `dispatch(id, error, value)`.
///
/// # Safety
/// Node calls it for the thread-safe function of [`new`], once for each box that `post` queued.
unsafe extern "C" fn arrive(env: napi_env, dispatch: napi_value, event_loop: *mut c_void, event: *mut c_void) {
    // SAFETY: `post` gave up the box, and each comes here once.
    let Event { id, holds_loop, value } = *unsafe { Box::from_raw(event.cast()) };
    if env.is_null() {
        return;
    }
    // SAFETY: Node has opened a scope, and the event_loop lives until `finalize`, after which `env` is null.
    let ((js, dispatch), event_loop) = unsafe { (Js::with_value(env, dispatch), &*event_loop.cast::<EventLoop>()) };
    if holds_loop {
        event_loop.hold(false);
    }
    let call = || {
        let (error, value) = match value(js) {
            Ok(value) => (js.undefined()?, value),
            Err(failure) => (js.error(&failure)?, js.undefined()?),
        };
        js.call(dispatch, &[js.number(id)?, error, value])
    };
    // It fails only on a thread that is stopping.
    let _ = call();
}

/// # Safety
/// Node calls it once, on the loop's thread as that ends, with the reference that [`new`] gave away.
unsafe extern "C" fn finalize(env: napi_env, event_loop: *mut c_void, _: *mut c_void) {
    // SAFETY: nothing else takes that reference back.
    *unsafe { Arc::from_raw(event_loop.cast::<EventLoop>()) }.state.lock() = None;
    objects::release_all(env);
}

fn new<'a>(js: Js<'a>, [dispatch]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let event_loop = Arc::new(EventLoop { thread: ThreadId::current(), state: Lock::new(None) });
    let (env, name) = (js.raw(), js.string("libpubsub")?.raw());
    let shared = Arc::into_raw(event_loop.clone()).cast_mut().cast();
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
    *event_loop.state.lock() = Some(Open { env, function, holds: 1 });
    event_loop.hold(false);
    js.wrap(event_loop)
}
