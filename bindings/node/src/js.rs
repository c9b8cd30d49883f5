//! The part of Node-API that the binding uses, as safe calls.
//!
//! A `#[napi]` function costs three times a raw one, and a publish between threads is little else.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, null_mut};
use std::rc::Rc;
use std::time::Duration;

use napi::sys::{self, napi_callback_info, napi_env, napi_status, napi_value};

use crate::{Error, Failure};

pub type Result<T> = std::result::Result<T, Failure>;
pub type Function = (&'static CStr, unsafe extern "C" fn(napi_env, napi_callback_info) -> napi_value);

/// A thread's JavaScript engine, during one call from it.
#[derive(Clone, Copy)]
pub struct Js<'a>(napi_env, PhantomData<&'a ()>);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Value<'a>(napi_value, PhantomData<&'a ()>);

/// What an external points to. Releasing empties it, and calls that are under way keep their share.
type Slot = RefCell<Option<Rc<dyn Any>>>;

/// Names a `fn(Js, [Value; N]) -> Result<Value>` for [`Js::export`].
macro_rules! function {
    ($name:literal, $body:path) => {{
        unsafe extern "C" fn entry(
            env: napi::sys::napi_env,
            info: napi::sys::napi_callback_info,
        ) -> napi::sys::napi_value {
            // SAFETY: Node calls this with both.
            unsafe { Js::new(env).enter(info, $body) }
        }
        ($name, entry as _)
    }};
}
pub(super) use function;

#[inline]
pub fn check(status: napi_status) -> Result<()> {
    #[cold]
    fn failure(status: napi_status) -> Failure {
        Failure::new(Error::Invalid, format!("Node-API refused a call: {}", napi::Status::from(status)))
    }
    if status == sys::Status::napi_ok { Ok(()) } else { Err(failure(status)) }
}

/// Makes a call that fills an out-parameter.
///
/// # Safety
/// The call does so if it succeeds.
#[inline]
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> napi_status) -> Result<T> {
    let mut out = MaybeUninit::uninit();
    // SAFETY: by the caller.
    check(call(out.as_mut_ptr())).map(|()| unsafe { out.assume_init() })
}

/// `ChannelTooLong` is `ERR_PUBSUB_CHANNEL_TOO_LONG`.
fn code(error: Error) -> String {
    let mut code = String::from("ERR_PUBSUB");
    for letter in format!("{error:?}").chars() {
        code.extend(letter.is_uppercase().then_some('_'));
        code.push(letter.to_ascii_uppercase());
    }
    code
}

impl Value<'_> {
    pub fn raw(self) -> napi_value {
        self.0
    }
}

impl<'a> Js<'a> {
    /// # Safety
    /// `env` is this thread's, and a handle scope stays open for `'a`.
    pub unsafe fn new(env: napi_env) -> Self {
        Self(env, PhantomData)
    }

    pub fn raw(self) -> napi_env {
        self.0
    }

    /// # Safety
    /// `value` is live for `'a`.
    pub unsafe fn adopt(self, value: napi_value) -> Value<'a> {
        Value(value, PhantomData)
    }

    /// # Safety
    /// The call stores a value if it succeeds.
    #[inline]
    pub unsafe fn make(self, call: impl FnOnce(napi_env, *mut napi_value) -> napi_status) -> Result<Value<'a>> {
        // SAFETY: by the caller.
        unsafe { output(|out| call(self.0, out)) }.map(|value| Value(value, PhantomData))
    }

    /// # Safety
    /// `exports` is a live object.
    pub unsafe fn export(self, exports: napi_value, functions: &[Function]) -> Result<()> {
        // SAFETY: the names end in a NUL, and the functions take no data.
        functions.iter().try_for_each(|&(name, entry)| unsafe {
            let len = name.count_bytes() as isize;
            let function =
                self.make(|env, out| sys::napi_create_function(env, name.as_ptr(), len, Some(entry), null_mut(), out))?;
            check(sys::napi_set_named_property(self.0, exports, name.as_ptr(), function.0))
        })
    }

    /// Runs a function's body, and throws its failure or its panic.
    ///
    /// # Safety
    /// `info` describes the call that is under way.
    #[inline(always)]
    pub unsafe fn enter<const N: usize>(
        self,
        info: napi_callback_info,
        body: impl FnOnce(Self, [Value<'a>; N]) -> Result<Value<'a>>,
    ) -> napi_value {
        let run = || {
            let mut count = N;
            // SAFETY: Node fills all the arguments, the missing ones with `undefined`.
            let arguments = unsafe {
                output::<[Value; N]>(|out| {
                    sys::napi_get_cb_info(self.0, info, &mut count, out.cast(), null_mut(), null_mut())
                })
            };
            body(self, arguments?)
        };
        match catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(Error::Panic.into())) {
            Ok(value) => value.0,
            Err(failure) => {
                // SAFETY: the error is live. An exception that is already pending stays.
                let _ = self.error(&failure).map(|error| unsafe { sys::napi_throw(self.0, error.0) });
                null_mut()
            }
        }
    }

    /// Runs `body`, and lets go of the values that it made.
    #[inline]
    pub fn scope<T>(self, body: impl FnOnce(Js<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: the scope is closed in order, and no value outlives it.
        unsafe {
            let scope = output(|out| sys::napi_open_handle_scope(self.0, out))?;
            let result = body(self);
            sys::napi_close_handle_scope(self.0, scope);
            result
        }
    }

    /// If `function` throws, so does the call from JavaScript that is under way.
    #[inline]
    pub fn call(self, function: Value, arguments: &[Value]) -> Result<Value<'a>> {
        let (count, arguments) = (arguments.len(), arguments.as_ptr().cast());
        // SAFETY: the values are live.
        unsafe { self.make(|env, out| sys::napi_call_function(env, function.0, function.0, count, arguments, out)) }
    }

    /// False once the thread has been told to stop.
    pub fn can_run(self) -> bool {
        // SAFETY: the value is live. Coercion is among the calls that a stopping thread refuses.
        let coerce = |value: Value| unsafe { self.make(|env, out| sys::napi_coerce_to_bool(env, value.0, out)) };
        self.undefined().and_then(coerce).is_ok()
    }

    #[inline]
    pub fn undefined(self) -> Result<Value<'a>> {
        // SAFETY: the call stores a value.
        unsafe { self.make(|env, out| sys::napi_get_undefined(env, out)) }
    }

    #[inline]
    pub fn boolean(self, value: bool) -> Result<Value<'a>> {
        // SAFETY: the call stores a value.
        unsafe { self.make(|env, out| sys::napi_get_boolean(env, value, out)) }
    }

    #[inline]
    pub fn number(self, value: impl TryInto<i64>) -> Result<Value<'a>> {
        // SAFETY: the call stores a value.
        unsafe {
            match value.try_into().unwrap_or(i64::MAX) {
                small @ 0..=0x7fff_ffff => self.make(|env, out| sys::napi_create_int32(env, small as i32, out)),
                large => self.make(|env, out| sys::napi_create_int64(env, large, out)),
            }
        }
    }

    pub fn array(self, items: impl IntoIterator<Item = Result<Value<'a>>>) -> Result<Value<'a>> {
        // SAFETY: the values are live.
        unsafe {
            let array = self.make(|env, out| sys::napi_create_array(env, out))?;
            for (index, item) in (0..).zip(items) {
                check(sys::napi_set_element(self.0, array.0, index, item?.0))?;
            }
            Ok(array)
        }
    }

    /// An object of counts.
    pub fn record(self, fields: &[(&CStr, u64)]) -> Result<Value<'a>> {
        // SAFETY: the values are live, and the names end in a NUL.
        unsafe {
            let object = self.make(|env, out| sys::napi_create_object(env, out))?;
            for &(name, count) in fields {
                check(sys::napi_set_named_property(self.0, object.0, name.as_ptr(), self.number(count)?.0))?;
            }
            Ok(object)
        }
    }

    pub fn error(self, failure: &Failure) -> Result<Value<'a>> {
        let (code, text) = (self.string(code(failure.error()).as_bytes())?, self.string(failure.text().as_bytes())?);
        // SAFETY: both are live strings.
        unsafe { self.make(|env, out| sys::napi_create_error(env, code.0, text.0, out)) }
    }

    /// `None` for `undefined`.
    pub fn optional(self, value: Value<'a>) -> Result<Option<Value<'a>>> {
        // SAFETY: the value is live.
        let kind = unsafe { output(|out| sys::napi_typeof(self.0, value.0, out)) }?;
        Ok((kind != sys::ValueType::napi_undefined).then_some(value))
    }

    /// Gives `set` a property of `options`, unless it is `undefined`.
    pub fn option<T>(
        self,
        options: Value,
        name: &CStr,
        target: T,
        set: impl FnOnce(T, Value<'a>) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the object is live, and the name ends in a NUL.
        let value = unsafe { self.make(|env, out| sys::napi_get_named_property(env, options.0, name.as_ptr(), out)) }?;
        match self.optional(value)? {
            Some(value) => set(target, value),
            None => Ok(target),
        }
    }

    #[inline]
    fn to_f64(self, value: Value) -> Result<f64> {
        // SAFETY: the value is live.
        unsafe { output(|out| sys::napi_get_value_double(self.0, value.0, out)) }
    }

    /// `Infinity` is the largest.
    #[inline]
    pub fn to_usize(self, value: Value) -> Result<usize> {
        self.to_f64(value).map(|number| number as usize)
    }

    /// From milliseconds. `Infinity` is the longest.
    pub fn to_duration(self, value: Value) -> Result<Duration> {
        self.to_f64(value).map(|ms| Duration::try_from_secs_f64(ms / 1000.0).unwrap_or(Duration::MAX))
    }

    pub fn to_bool(self, value: Value) -> Result<bool> {
        // SAFETY: the value is live.
        unsafe { output(|out| sys::napi_get_value_bool(self.0, value.0, out)) }
    }

    /// Gives JavaScript a value that is dropped when it is released or collected, or the thread ends.
    pub fn wrap<T: 'static>(self, value: T) -> Result<Value<'a>> {
        // SAFETY: the pointer is used only as the slot that it is.
        unsafe {
            self.external::<Slot>(RefCell::new(Some(Rc::new(value))), |slot| ptr::from_ref(slot).cast_mut().cast())
        }
    }

    /// An external that owns `owner`, and whose pointer is the one that `pointer` finds in it.
    ///
    /// # Safety
    /// Those who are given the external expect that pointer.
    pub unsafe fn external<T: 'static>(self, owner: T, pointer: fn(&T) -> *mut c_void) -> Result<Value<'a>> {
        unsafe extern "C" fn finalize<T>(_: napi_env, _: *mut c_void, owner: *mut c_void) {
            // SAFETY: it is the box below.
            drop(unsafe { Box::from_raw(owner.cast::<T>()) });
        }
        let owner = Box::into_raw(Box::new(owner));
        // SAFETY: the call takes over the box if it succeeds.
        unsafe {
            self.make(|env, out| {
                sys::napi_create_external(env, pointer(&*owner), Some(finalize::<T>), owner.cast(), out)
            })
            .inspect_err(|_| drop(Box::from_raw(owner)))
        }
    }

    #[inline]
    fn slot(self, value: Value<'a>) -> Result<&'a Slot> {
        // SAFETY: the package passes only externals from `wrap`, and the live value keeps its slot.
        unsafe { output(|out| sys::napi_get_value_external(self.0, value.0, out)).map(|slot| &*slot.cast()) }
    }

    /// What was wrapped, or [`Error::Closed`] once it has been released.
    #[inline]
    pub fn unwrap<T: 'static>(self, value: Value<'a>) -> Result<Rc<T>> {
        let wrapped = self.slot(value)?.borrow().clone().ok_or(Error::Closed)?;
        Ok(wrapped.downcast().map_err(|_| Error::Invalid)?)
    }

    pub fn release(self, value: Value<'a>) -> Result<Value<'a>> {
        drop(self.slot(value)?.take());
        self.undefined()
    }
}
