//! Giving a message to a Python callback.
//!
//! Invariant: a callback is called only inside a [`Local::run`], on an attached thread. A message's
//! note is then 0, or an odd number from [`Local::with_queued`], or the address of the [`Direct`]
//! that the publish under way on this stack holds.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;

use super::args::{Bytes, new_data};
use super::message::{self, Format, Objects, Shared};
use super::object::{Kept, Object, Shortcut};
use super::thread::Local;
use crate::Message;

/// A tuple of arguments pays for itself in about this many calls.
const CALLS_BEFORE_TUPLE: usize = 3;

/// A publish from Python, whose callbacks can be given the caller's own objects.
pub(super) struct Direct<'a> {
    pub local: &'a Local,
    pub channel: &'a Bytes<'a>,
    pub data: &'a Bytes<'a>,
    pub objects: Objects,
}

fn pattern_key(from: &Message) -> usize {
    from.pattern().map_or(0, |pattern| pattern.as_ptr().addr())
}

/// A client's function, and what becomes of its outcome.
pub struct Callback {
    pub function: Kept,
    pub format: Format,
    /// `failed(exception, message)`. What it raises interrupts the publish.
    pub failed: Kept,
    /// `returned(value, message)`, for a value that may be awaitable.
    pub returned: Kept,
}

/// # Safety
/// The message is being delivered to a [`Callback`], and the result is used only until that returns.
#[inline(always)]
unsafe fn direct_of<'a>(from: &Message) -> Option<&'a Direct<'a>> {
    let note = from.note.load(Relaxed);
    // SAFETY: by the invariant, an even note is 0 or the address of a `Direct` that outlives the delivery.
    if note % 2 == 1 { None } else { unsafe { std::ptr::with_exposed_provenance::<Direct<'a>>(note).as_ref() } }
}

impl Callback {
    /// The client's callback. It has its own copy of what a long fan-out reads, to save a cache line each.
    pub fn into_closure(self: Arc<Self>, py: Python<'_>) -> impl Fn(&Message) + Send + Sync + use<> {
        let (shortcut, index) = (Shortcut::to(self.function.bind(py)), usize::from(self.format.decode));
        // SAFETY: the thread is attached, and `self` owns the shortcut's object. Only this publish's
        // callbacks use `objects`, and they run one after another.
        move |from| unsafe {
            match direct_of(from).and_then(|direct| (*direct.objects.shared[index & 1].get()).as_ref()) {
                Some(Shared { message, pattern, arguments: Some(arguments), .. }) if *pattern == pattern_key(from) => {
                    match shortcut.call(arguments) {
                        none if none == ffi::Py_None() => ffi::Py_DECREF(none),
                        result => self.settle_result(result, message),
                    }
                }
                _ => self.deliver(from),
            }
        }
    }

    /// # Safety
    /// The thread is attached, and `result` is a new reference, or null with an exception set.
    #[inline(never)]
    unsafe fn settle_result(&self, result: *mut ffi::PyObject, message: &Py<PyAny>) {
        // SAFETY: the contract is what both calls ask for.
        unsafe {
            let py = Python::assume_attached();
            self.settle(py, Object::from_result(py, result), message);
        }
    }

    #[inline(never)]
    fn deliver(&self, from: &Message) {
        // SAFETY: a callback is called on an attached thread, and `direct` does not outlive this delivery.
        let (py, direct) = unsafe { (Python::assume_attached(), direct_of(from)) };
        match direct {
            Some(direct) => self.deliver_from(py, from, &direct.objects, Some(direct)),
            None => Local::get().with_queued(&from.note, |objects| self.deliver_from(py, from, objects, None)),
        }
    }

    #[inline(always)]
    fn deliver_from(&self, py: Python<'_>, from: &Message, objects: &Objects, direct: Option<&Direct<'_>>) {
        // SAFETY: only this publish's callbacks use `objects`, and they run one after another.
        let shared = unsafe { &mut *objects.shared[usize::from(self.format.decode)].get() };
        match self.prepare(py, from, objects, direct, shared) {
            Ok(message) => self.settle(py, Object::call(py, &self.function, [message]), message),
            Err(error) => self.fail(py, error, &py.None()),
        }
    }

    #[inline(always)]
    fn prepare<'s>(
        &self,
        py: Python<'_>,
        from: &Message,
        objects: &Objects,
        direct: Option<&Direct<'_>>,
        shared: &'s mut Option<Shared>,
    ) -> PyResult<&'s Py<PyAny>> {
        let pattern = pattern_key(from);
        if shared.as_ref().is_none_or(|old| old.pattern != pattern) {
            *shared =
                Some(Shared { message: self.make(py, from, objects, direct)?, pattern, calls: 0, arguments: None });
        }
        let shared = shared.as_mut().expect("it was filled");
        shared.calls += 1;
        if shared.calls >= CALLS_BEFORE_TUPLE && direct.is_some() {
            shared.arguments = Some(shared.message.in_tuple(py)?);
        }
        Ok(&shared.message)
    }

    #[inline(always)]
    fn make(&self, py: Python<'_>, from: &Message, objects: &Objects, direct: Option<&Direct<'_>>) -> PyResult<Object> {
        direct.map_or_else(Local::get, |direct| direct.local).stop_deferring();
        let Format { decode, channel, pattern } = &self.format;
        let own_data = direct.and_then(|Direct { data, .. }| match decode {
            true => data.as_str,
            false => data.as_bytes.or(data.copy.as_deref()),
        });
        let copy = &objects.data[usize::from(*decode)];
        let data = match own_data.or(copy.get().map(|copy| &**copy)) {
            Some(data) => data,
            None => new_data(py, from.data(), *decode).map(|data| &**copy.get_or_init(|| data))?,
        };
        let pattern = from.pattern().map(|name| pattern.to_str(py, name)).transpose()?;
        match direct.and_then(|direct| direct.channel.as_str) {
            Some(own) => message::new(py, own, data, pattern.as_deref()),
            None => message::new(py, &*channel.to_str(py, from.channel())?, data, pattern.as_deref()),
        }
    }

    #[inline(always)]
    fn settle(&self, py: Python<'_>, outcome: PyResult<Object>, message: &Py<PyAny>) {
        match outcome {
            Ok(value) if value.is_none(py) => {}
            Ok(value) => self.take_value(py, value, message),
            Err(error) => self.fail(py, error, message),
        }
    }

    #[inline(never)]
    fn take_value(&self, py: Python<'_>, value: Object, message: &Py<PyAny>) {
        // SAFETY: the object is live. A generator objects by `types.coroutine` has no `__await__`.
        let may_be_awaitable = unsafe {
            let class = ffi::Py_TYPE(value.as_ptr());
            !ffi::PyType_GetSlot(class, ffi::Py_am_await).is_null() || ffi::PyIter_Check(value.as_ptr()) != 0
        };
        if may_be_awaitable && let Err(error) = Object::call(py, &self.returned, [&value, message]) {
            self.fail(py, error, message);
        }
    }

    #[cold]
    fn fail(&self, py: Python<'_>, error: PyErr, message: &Py<PyAny>) {
        let exception = Object::from(error.into_value(py).into_bound(py));
        if let Err(error) = Object::call(py, &self.failed, [&exception, message]) {
            Local::get().interrupt(py, error);
        }
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        [&self.function, &self.failed, &self.returned].into_iter().try_for_each(|object| visit.call(&**object))
    }
}
