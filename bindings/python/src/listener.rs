//! Giving a message to a Python callback.
//!
//! Invariant: a listener is called only inside a [`Local::run`], on an attached thread. A message's
//! note is then 0, or an odd number from [`Local::with_queued`], or the address of the [`Direct`]
//! that the publish under way on this stack holds.

use std::cell::{Cell, OnceCell, UnsafeCell};
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;

use super::args::{Bytes, new_data, new_str};
use super::message;
use super::object::{Kept, Object};
use super::thread::Local;
use crate::Message;

/// The objects made so far for one publish, which its callbacks share. Each pair is by `decode`.
#[derive(Default)]
pub struct Made {
    channel: OnceCell<Object>,
    data: [OnceCell<Object>; 2],
    message: [UnsafeCell<Option<Object>>; 2],
    /// The address of each message's pattern, which names it while the publish lasts.
    pattern: [Cell<usize>; 2],
}

/// A publish from Python, whose callbacks can be given the caller's own objects.
pub struct Direct<'a> {
    pub local: &'a Local,
    pub channel: &'a Bytes<'a>,
    pub data: &'a Bytes<'a>,
    pub made: Made,
}

#[inline(always)]
fn get_or_make(cell: &OnceCell<Object>, make: impl FnOnce() -> PyResult<Object>) -> PyResult<&Py<PyAny>> {
    match cell.get() {
        Some(object) => Ok(object),
        None => make().map(|object| &**cell.get_or_init(|| object)),
    }
}

impl Made {
    /// The message, which lasts until the next call.
    #[inline(always)]
    fn message(&self, py: Python<'_>, from: &Message, decode: bool, direct: Option<&Direct<'_>>) -> PyResult<&Object> {
        let pattern = from.pattern().map_or(0, |pattern| pattern.as_ptr().addr());
        let slot = self.message[usize::from(decode)].get();
        // SAFETY: one publish's callbacks run one after another, so nobody still uses the last result.
        unsafe {
            if let Some(message) = &*slot
                && self.pattern[usize::from(decode)].get() == pattern
            {
                return Ok(message);
            }
            let message = self.make(py, from, decode, direct)?;
            self.pattern[usize::from(decode)].set(pattern);
            Ok((*slot).insert(message))
        }
    }

    #[inline(never)]
    fn make(&self, py: Python<'_>, from: &Message, decode: bool, direct: Option<&Direct<'_>>) -> PyResult<Object> {
        direct.map_or_else(Local::get, |direct| direct.local).stop_deferring();
        let channel = match direct.and_then(|direct| direct.channel.as_str) {
            Some(own) => own,
            None => get_or_make(&self.channel, || new_str(py, from.channel()))?,
        };
        let own_data = direct.and_then(|Direct { data, .. }| match decode {
            true => data.as_str,
            false => data.as_bytes.or(data.copy.as_deref()),
        });
        let data = match own_data {
            Some(own) => own,
            None => get_or_make(&self.data[usize::from(decode)], || new_data(py, from.data(), decode))?,
        };
        let pattern = from.pattern().map(|pattern| new_str(py, pattern)).transpose()?;
        message::new(py, channel, data, pattern.as_deref())
    }
}

pub struct Listener {
    pub callback: Kept,
    pub decode: bool,
    /// `failed(exception, message)`. What it raises interrupts the publish.
    pub failed: Kept,
    /// `returned(value, message)`, for a value that may be awaitable.
    pub returned: Kept,
}

impl Listener {
    #[inline(always)]
    pub fn deliver(&self, from: &Message) {
        // SAFETY: by the invariant.
        let py = unsafe { Python::assume_attached() };
        let note = from.note.load(Relaxed);
        if note == 0 || note % 2 == 1 {
            return self.deliver_queued(py, from, note);
        }
        // SAFETY: by the invariant.
        let direct = unsafe { &*std::ptr::with_exposed_provenance::<Direct<'_>>(note) };
        match direct.made.message(py, from, self.decode, Some(direct)) {
            Ok(message) => self.call(py, message),
            Err(error) => self.fail(py, error, &py.None()),
        }
    }

    #[inline(never)]
    fn deliver_queued(&self, py: Python<'_>, from: &Message, mut note: usize) {
        // The callback gets a reference of its own, because a publish inside it clears the thread's.
        let message = Local::get().with_queued(&mut note, |made| {
            made.message(py, from, self.decode, None).map(|message| Object::from(message.bind(py).clone()))
        });
        from.note.store(note, Relaxed);
        match message {
            Ok(message) => self.call(py, &message),
            Err(error) => self.fail(py, error, &py.None()),
        }
    }

    #[inline(always)]
    fn call(&self, py: Python<'_>, message: &Py<PyAny>) {
        match Object::call(py, &self.callback, [message]) {
            Ok(value) if value.is_none(py) => {}
            Ok(value) => self.take_value(py, value, message),
            Err(error) => self.fail(py, error, message),
        }
    }

    #[inline(never)]
    fn take_value(&self, py: Python<'_>, value: Object, message: &Py<PyAny>) {
        // SAFETY: the object is live. A generator made by `types.coroutine` has no `__await__`.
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
        [&self.callback, &self.failed, &self.returned].into_iter().try_for_each(|object| visit.call(&**object))
    }
}
