//! `async for` over a mailbox, with no coroutine while messages are waiting.
//!
//! Invariant: a message is taken only by `__await__`, whose result the interpreter finishes at once.
//! So an awaitable that is cancelled, or never awaited, has taken nothing.

use std::ptr::null_mut;

use pyo3::ffi::{self, PyObject};
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::member::Member;
use super::message::make_class;
use super::object::{Kept, Object};

#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Reader {
    member: Py<Member>,
    /// Gives the iterator of an awaitable that waits for the next message, or ends the loop.
    wait: Kept,
}

#[pymethods]
impl Reader {
    #[new]
    fn new(py: Python<'_>, member: Py<Member>, wait: Py<PyAny>) -> PyResult<Self> {
        READY.get_or_try_init(py, || ready_class(py))?;
        Ok(Self { member, wait: wait.into() })
    }

    fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __anext__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __await__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.member.get().take_in_turn() {
            Some(Ok(message)) => ready(py, self.member.get().to_python(py, &message)?),
            // An ended mailbox gives the same error again.
            _ => Object::call(py, &self.wait, []),
        }
        .map(Object::into_py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.member)?;
        visit.call(&*self.wait)
    }
}

/// An iterator that returns a message at its first step. A plain C type can do so with no exception.
#[repr(C)]
struct Ready {
    head: PyObject,
    message: *mut PyObject,
}

static READY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

fn ready(py: Python<'_>, message: Object) -> PyResult<Object> {
    let class = READY.get(py).expect("a reader exists").as_ptr();
    // SAFETY: the thread is attached, and the field is filled before anyone sees it.
    unsafe {
        let ready =
            Object::from_result(py, ffi::PyObject_Init(ffi::PyObject_Malloc(size_of::<Ready>()).cast(), class.cast()))?;
        (&raw mut (*ready.as_ptr().cast::<Ready>()).message).write(message.into_py().into_ptr());
        Ok(ready)
    }
}

unsafe extern "C" fn send(ready: *mut PyObject, _: *mut PyObject, result: *mut *mut PyObject) -> ffi::PySendResult {
    // SAFETY: it is a `Ready`, and the result is a new reference.
    unsafe { result.write(ffi::Py_NewRef((*ready.cast::<Ready>()).message)) };
    ffi::PySendResult::PYGEN_RETURN
}

unsafe extern "C" fn next(ready: *mut PyObject) -> *mut PyObject {
    // SAFETY: it is a `Ready`. A message is neither a tuple nor an exception, so it becomes the value.
    unsafe { ffi::PyErr_SetObject(ffi::PyExc_StopIteration, (*ready.cast::<Ready>()).message) };
    null_mut()
}

unsafe extern "C" fn dealloc(ready: *mut PyObject) {
    // SAFETY: it is a `Ready`, which owns its message and a reference to its class.
    unsafe {
        let class = ffi::Py_TYPE(ready);
        ffi::Py_DECREF((*ready.cast::<Ready>()).message);
        ffi::PyObject_Free(ready.cast());
        ffi::Py_DECREF(class.cast());
    }
}

fn ready_class(py: Python<'_>) -> PyResult<Py<PyAny>> {
    let slots = [
        (ffi::Py_am_send, send as _),
        (ffi::Py_tp_iter, ffi::PyObject_SelfIter as _),
        (ffi::Py_tp_iternext, next as _),
        (ffi::Py_tp_dealloc, dealloc as _),
    ];
    let flags = ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION;
    // SAFETY: each slot has the type that Python expects of it.
    unsafe { make_class::<Ready>(py, c"libpubsub._native.Ready", flags as _, &slots) }.map(Bound::unbind)
}
