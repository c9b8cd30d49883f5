//! `async for` over a mailbox, with no coroutine while messages are waiting.
//!
//! Invariant: a message is taken only by a step that returns it. So an awaitable that is cancelled,
//! or never awaited, has taken nothing. It is its own iterator, because the built-in `anext` with a
//! default asks for that again at every step, and to cancel.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use pyo3::ffi::{self, PyObject, PySendResult};
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::member::Member;
use super::message::{make_class, slot};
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
        NEXT.get_or_try_init(py, || next_class(py))?;
        Ok(Self { member, wait: wait.into() })
    }

    fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __anext__(this: Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let py = this.py();
        // SAFETY: the collector accepts null fields, and nothing else sees it before it has its reader.
        unsafe {
            let next = Object::allocate(py, NEXT.get(py).expect("a reader exists"))?;
            (&raw mut (*next.as_ptr().cast::<Next>()).reader).write(this.into_ptr());
            Ok(next.into_py())
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.member)?;
        visit.call(&*self.wait)
    }
}

/// The awaitable of one message. A plain C type can return that with no exception.
#[repr(C)]
struct Next {
    head: PyObject,
    reader: *mut PyObject,
    /// Null, or the iterator that it stands for since it found no message. It is set once.
    waiting: AtomicPtr<PyObject>,
}

static NEXT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// # Safety
/// `next` is a [`Next`] that `__anext__` made, and it outlives the result.
#[inline(always)]
unsafe fn parts(py: Python<'_>, next: *mut PyObject) -> (Borrowed<'_, '_, Reader>, &AtomicPtr<PyObject>) {
    let next = next.cast::<Next>();
    // SAFETY: by the caller.
    unsafe { (Borrowed::from_ptr(py, (*next).reader).cast_unchecked(), &(*next).waiting) }
}

/// # Safety
/// As [`parts`].
unsafe fn waiting(py: Python<'_>, next: *mut PyObject) -> PyResult<Object> {
    // SAFETY: by the caller.
    let (reader, waiting) = unsafe { parts(py, next) };
    if waiting.load(Acquire).is_null() {
        let new = Object::call(py, &reader.get().wait, [])?;
        if waiting.compare_exchange(null_mut(), new.as_ptr(), AcqRel, Acquire).is_ok() {
            std::mem::forget(new);
        }
    }
    // SAFETY: it is set, and owns its reference.
    Ok(unsafe { Bound::from_borrowed_ptr(py, waiting.load(Acquire)) }.into())
}

unsafe extern "C" fn send(next: *mut PyObject, value: *mut PyObject, result: *mut *mut PyObject) -> PySendResult {
    // SAFETY: the thread is attached, it is a `Next`, and the result is a new reference or null.
    unsafe {
        let py = Python::assume_attached();
        let (reader, started) = parts(py, next);
        let member = reader.get().member.get();
        let error = match started.load(Acquire).is_null().then(|| member.take_in_turn()) {
            Some(Some(Ok(message))) => match member.to_python(py, &message) {
                Ok(message) => {
                    result.write(message.into_py().into_ptr());
                    return PySendResult::PYGEN_RETURN;
                }
                Err(error) => error,
            },
            // An ended mailbox gives the same error again.
            _ => match waiting(py, next) {
                Ok(waiting) => return waiting.resume(value, result),
                Err(error) => error,
            },
        };
        result.write(null_mut());
        slot(PySendResult::PYGEN_ERROR, |_| Err(error))
    }
}

unsafe extern "C" fn step(next: *mut PyObject) -> *mut PyObject {
    let mut result = null_mut();
    // SAFETY: it is a `Next`. A message is neither a tuple nor an exception, so it becomes the value.
    unsafe {
        if send(next, ffi::Py_None(), &mut result) != PySendResult::PYGEN_RETURN {
            return result;
        }
        ffi::PyErr_SetObject(ffi::PyExc_StopIteration, result);
        ffi::Py_DECREF(result);
    }
    null_mut()
}

unsafe extern "C" fn method_of_waiting(next: *mut PyObject, name: *mut c_void) -> *mut PyObject {
    // SAFETY: it is a `Next`, and the name is a C string.
    slot(null_mut(), |py| unsafe { Ok(ffi::PyObject_GetAttrString(waiting(py, next)?.as_ptr(), name.cast())) })
}

/// # Safety
/// `next` is a [`Next`].
unsafe fn references(next: *mut PyObject) -> impl Iterator<Item = *mut PyObject> {
    // SAFETY: by the caller.
    let (class, next) = (unsafe { ffi::Py_TYPE(next) }.cast(), next.cast::<Next>());
    // SAFETY: as above.
    unsafe { [(*next).waiting.load(Acquire), (*next).reader, class] }.into_iter().filter(|object| !object.is_null())
}

unsafe extern "C" fn traverse(next: *mut PyObject, visit: ffi::visitproc, argument: *mut c_void) -> c_int {
    // SAFETY: it is a `Next`, and the function came with its argument.
    unsafe { references(next).map(|object| visit(object, argument)).find(|&stop| stop != 0).unwrap_or(0) }
}

unsafe extern "C" fn dealloc(next: *mut PyObject) {
    // SAFETY: the thread is attached, and it is a `Next`, which owns its references.
    unsafe {
        ffi::PyObject_GC_UnTrack(next.cast());
        let references = references(next);
        ffi::PyObject_GC_Del(next.cast());
        references.for_each(|object| drop(Object::from(Bound::from_owned_ptr(Python::assume_attached(), object))));
    }
}

fn next_class(py: Python<'_>) -> PyResult<Py<PyAny>> {
    let method = |name: &'static CStr| ffi::PyGetSetDef {
        name: name.as_ptr(),
        get: Some(method_of_waiting),
        set: None,
        doc: null(),
        closure: name.as_ptr().cast_mut().cast(),
    };
    let methods = Box::leak(Box::new([method(c"send"), method(c"throw"), method(c"close"), Default::default()]));
    let slots = [
        (ffi::Py_am_await, ffi::PyObject_SelfIter as _),
        (ffi::Py_am_send, send as _),
        (ffi::Py_tp_iter, ffi::PyObject_SelfIter as _),
        (ffi::Py_tp_iternext, step as _),
        (ffi::Py_tp_getset, methods.as_mut_ptr().cast()),
        (ffi::Py_tp_traverse, traverse as _),
        (ffi::Py_tp_dealloc, dealloc as _),
    ];
    let flags = ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION | ffi::Py_TPFLAGS_IMMUTABLETYPE | ffi::Py_TPFLAGS_HAVE_GC;
    // SAFETY: each slot has the type that Python expects of it, and what the class keeps is never freed.
    unsafe { make_class::<Next>(py, c"libpubsub._native.Next", flags as _, &slots) }.map(Bound::unbind)
}
