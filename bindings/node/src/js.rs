//! The part of Node-API that the binding uses, as safe calls.
//!
//! A `#[napi]` function costs three times a raw one, and a publish between threads is little else.
//!
//! Invariant: a [`Js`] is this thread's engine and a [`Value`] is live, each for its lifetime. So a
//! call that takes nothing else is sound: Node-API checks types itself, and answers with a status.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::time::Duration;

use napi::sys::{self, napi_callback_info, napi_env, napi_status, napi_value};

use crate::{Error, Failure};

pub type Result<T> = std::result::Result<T, Failure>;
pub type Function = (&'static CStr, unsafe extern "C" fn(napi_env, napi_callback_info) -> napi_value);

/// A thread's JavaScript engine, during one call from it.
#[derive(Clone, Copy)]
pub struct Js<'a>(napi_env, PhantomData<&'a ()>);

/// A JavaScript value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Value<'a>(napi_value, PhantomData<&'a ()>);

/// Names each `fn(Js, [Value; N]) -> Result<Value>` for [`Js::define`].
macro_rules! functions {
    ($($name:literal => $body:expr,)*) => {
        &[$({
            /// # Safety
            /// Node calls it, as a function's callback.
            unsafe extern "C" fn entry(
                env: napi::sys::napi_env,
                info: napi::sys::napi_callback_info,
            ) -> napi::sys::napi_value {
                // SAFETY: Node passes its engine and the call, and has opened a scope.
                unsafe { Js::enter(env, info, $body) }
            }
            ($name, entry as _)
        }),*]
    };
}
pub(super) use functions;

#[inline]
pub fn check(status: napi_status) -> Result<()> {
    #[cold]
    fn failure(status: napi_status) -> Failure {
        Failure::new(Error::Invalid, format!("Node-API refused a call: {}", napi::Status::from(status)))
    }
    if status == sys::Status::napi_ok { Ok(()) } else { Err(failure(status)) }
}

/// Makes a call that has an out-parameter.
///
/// # Safety
/// `call` stores a valid `T` there whenever it returns `napi_ok`.
#[inline]
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> napi_status) -> Result<T> {
    let mut out = MaybeUninit::uninit();
    // SAFETY: the call succeeded, so it has stored the value.
    check(call(out.as_mut_ptr())).map(|()| unsafe { out.assume_init() })
}

/// The finalizer of a value that owns a box.
///
/// # Safety
/// `owner` comes from `Box::<T>::into_raw`, and this is its last use.
pub unsafe extern "C" fn drop_box<T>(_: napi_env, _: *mut c_void, owner: *mut c_void) {
    // SAFETY: nothing else frees the box.
    drop(unsafe { Box::from_raw(owner.cast::<T>()) });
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
    /// `env` is this thread's, and `value` belongs to a handle scope that stays open for `'a`.
    pub unsafe fn with_value(env: napi_env, value: napi_value) -> (Self, Value<'a>) {
        (Self(env, PhantomData), Value(value, PhantomData))
    }

    pub fn raw(self) -> napi_env {
        self.0
    }

    /// Makes a call that creates a value.
    ///
    /// # Safety
    /// `call` stores a value of the current scope whenever it returns `napi_ok`.
    #[inline]
    pub unsafe fn make(self, call: impl FnOnce(napi_env, *mut napi_value) -> napi_status) -> Result<Value<'a>> {
        // SAFETY: this function's contract includes that of `output`.
        unsafe { output(|out| call(self.0, out)) }.map(|value| Value(value, PhantomData))
    }

    /// Runs a function's body, and throws its failure or its panic.
    ///
    /// # Safety
    /// `env` and `info` are those of the callback that is under way, which `'a` does not outlast.
    #[inline(always)]
    pub unsafe fn enter<const N: usize>(
        env: napi_env,
        info: napi_callback_info,
        body: impl FnOnce(Self, [Value<'a>; N]) -> Result<Value<'a>>,
    ) -> napi_value {
        let js = Self(env, PhantomData);
        let call = || {
            let (mut given, mut count) = ([null_mut(); N], N);
            if N > 0 {
                // SAFETY: the array has `count` places, and Node fills those that lack an argument with `undefined`.
                check(unsafe {
                    sys::napi_get_cb_info(env, info, &mut count, given.as_mut_ptr(), null_mut(), null_mut())
                })?;
            }
            // Node has stored them one by one. Loading two at once, as a plain copy does, would stall for 10 ns.
            // SAFETY: each pointer comes from a reference.
            body(js, std::array::from_fn(|at| Value(unsafe { (&raw const given[at]).read_volatile() }, PhantomData)))
        };
        match catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(Error::Panic.into())) {
            Ok(value) => value.0,
            Err(failure) => {
                // SAFETY: it takes only a value. An exception that is already pending stays.
                let _ = js.error(&failure).map(|error| unsafe { sys::napi_throw(env, error.0) });
                null_mut()
            }
        }
    }

    /// Adds functions to an object.
    pub fn define(self, object: Value, functions: &[Function]) -> Result<()> {
        functions.iter().try_for_each(|&(name, entry)| {
            let (text, len) = (name.as_ptr(), name.count_bytes() as isize);
            // SAFETY: the name has that length, and the function takes no data.
            let function = unsafe {
                self.make(|env, out| sys::napi_create_function(env, text, len, Some(entry), null_mut(), out))
            };
            self.set(object, name, function?)
        })
    }

    /// Runs `body`, and lets go of the values that it made.
    #[inline]
    pub fn scope<T>(self, body: impl FnOnce(Js<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: the scope is closed in order, and the closure's lifetime keeps its values inside it.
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
        // SAFETY: the pointer is a slice of values, which have the layout of `napi_value`.
        unsafe { self.make(|env, out| sys::napi_call_function(env, function.0, function.0, count, arguments, out)) }
    }

    /// Like [`call`](Self::call), but outside every `AsyncLocalStorage` store: a callback that names no
    /// async context runs in an empty one, whose resource is its receiver.
    pub fn call_without_context(self, function: Value, arguments: &[Value]) -> Result<Value<'a>> {
        let (receiver, count, arguments) = (self.object([])?.0, arguments.len(), arguments.as_ptr().cast());
        // SAFETY: the pointer is a slice of values, and the context may be null.
        unsafe {
            self.make(|env, out| sys::napi_make_callback(env, null_mut(), receiver, function.0, count, arguments, out))
        }
    }

    /// False once the thread has been told to stop, when it refuses whatever could run a getter.
    pub fn can_run(self) -> bool {
        self.object([]).and_then(|object| self.get(object, c"constructor")).is_ok()
    }

    #[inline]
    pub fn undefined(self) -> Result<Value<'a>> {
        // SAFETY: it takes only the engine.
        unsafe { self.make(|env, out| sys::napi_get_undefined(env, out)) }
    }

    pub fn null(self) -> Result<Value<'a>> {
        // SAFETY: it takes only the engine.
        unsafe { self.make(|env, out| sys::napi_get_null(env, out)) }
    }

    #[inline]
    pub fn boolean(self, value: bool) -> Result<Value<'a>> {
        // SAFETY: it takes no pointer.
        unsafe { self.make(|env, out| sys::napi_get_boolean(env, value, out)) }
    }

    #[inline]
    pub fn number(self, value: impl TryInto<i64>) -> Result<Value<'a>> {
        // SAFETY: neither takes a pointer.
        unsafe {
            match value.try_into().unwrap_or(i64::MAX) {
                small @ 0..=0x7fff_ffff => self.make(|env, out| sys::napi_create_int32(env, small as i32, out)),
                large => self.make(|env, out| sys::napi_create_int64(env, large, out)),
            }
        }
    }

    pub fn array(self, items: impl IntoIterator<Item = Result<Value<'a>>>) -> Result<Value<'a>> {
        // SAFETY: both take only values.
        unsafe {
            let array = self.make(|env, out| sys::napi_create_array(env, out))?;
            for (index, item) in (0..).zip(items) {
                check(sys::napi_set_element(self.0, array.0, index, item?.0))?;
            }
            Ok(array)
        }
    }

    /// The elements of an array.
    pub fn items(self, array: Value<'a>) -> Result<impl Iterator<Item = Result<Value<'a>>>> {
        // SAFETY: it takes only a value.
        let item = move |index| unsafe { self.make(|env, out| sys::napi_get_element(env, array.0, index, out)) };
        Ok((0..).take(self.to_usize(self.get(array, c"length")?)?).map(item))
    }

    pub fn object(self, fields: impl IntoIterator<Item = (&'static CStr, Result<Value<'a>>)>) -> Result<Value<'a>> {
        // SAFETY: it takes only the engine.
        let object = unsafe { self.make(|env, out| sys::napi_create_object(env, out)) }?;
        fields.into_iter().try_for_each(|(name, value)| self.set(object, name, value?)).map(|()| object)
    }

    pub fn counts<const N: usize>(self, fields: [(&'static CStr, impl TryInto<i64>); N]) -> Result<Value<'a>> {
        self.object(fields.map(|(name, count)| (name, self.number(count))))
    }

    pub fn get(self, object: Value, name: &CStr) -> Result<Value<'a>> {
        // SAFETY: the name ends in a NUL.
        unsafe { self.make(|env, out| sys::napi_get_named_property(env, object.0, name.as_ptr(), out)) }
    }

    pub fn set(self, object: Value, name: &CStr, value: Value) -> Result<()> {
        // SAFETY: the name ends in a NUL.
        check(unsafe { sys::napi_set_named_property(self.0, object.0, name.as_ptr(), value.0) })
    }

    #[inline]
    pub fn decode(self, bytes: &[u8], as_latin1: bool) -> Result<Value<'a>> {
        let create = if as_latin1 { sys::napi_create_string_latin1 } else { sys::napi_create_string_utf8 };
        // SAFETY: the pointer and the length are a slice's.
        unsafe { self.make(|env, out| create(env, bytes.as_ptr().cast(), bytes.len() as _, out)) }
    }

    pub fn error(self, failure: &Failure) -> Result<Value<'a>> {
        let (code, text) = (self.string(code(failure.error()))?, self.string(failure.text())?);
        // SAFETY: it takes only values.
        unsafe { self.make(|env, out| sys::napi_create_error(env, code.0, text.0, out)) }
    }

    /// `None` for `undefined`.
    pub fn optional(self, value: Value<'a>) -> Result<Option<Value<'a>>> {
        // SAFETY: it takes only a value.
        let kind = unsafe { output(|out| sys::napi_typeof(self.0, value.0, out)) }?;
        Ok((kind != sys::ValueType::napi_undefined).then_some(value))
    }

    #[inline]
    fn to_f64(self, value: Value) -> Result<f64> {
        // SAFETY: it takes only a value.
        unsafe { output(|out| sys::napi_get_value_double(self.0, value.0, out)) }
    }

    /// `Infinity` is the largest.
    #[inline]
    pub fn to_usize(self, value: Value) -> Result<usize> {
        self.to_f64(value).map(|number| number as usize)
    }

    /// For the package's own whole numbers. It is quicker than [`to_usize`](Self::to_usize).
    #[inline(always)]
    pub fn to_whole(self, value: Value) -> Result<usize> {
        // SAFETY: it takes only a value.
        unsafe { output(|out| sys::napi_get_value_int64(self.0, value.0, out)) }.map(|number| number as usize)
    }

    /// From milliseconds. `Infinity` is the longest.
    pub fn to_duration(self, value: Value) -> Result<Duration> {
        self.to_f64(value).map(|ms| Duration::try_from_secs_f64(ms / 1000.0).unwrap_or(Duration::MAX))
    }

    pub fn to_bool(self, value: Value) -> Result<bool> {
        // SAFETY: it takes only a value.
        unsafe { output(|out| sys::napi_get_value_bool(self.0, value.0, out)) }
    }
}
