//! `async for` over a mailbox, with no coroutine while messages are waiting.
//!
//! Invariant: a message is taken only by a step that returns it. So an awaitable that is cancelled,
//! or never awaited, has taken nothing. It is its own iterator, because the built-in `anext` with a
//! default asks for that again at every step, and to cancel.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pyo3::ffi::{self, PyObject, PySendResult};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::message::make_class;
use super::object::{Object, known_to_pyo3};
use super::subscriber::BaseSubscriber;

/// The asynchronous iterator, and also the awaitable of one message. A plain C type can return that
/// with no exception.
///
/// The functions below are its slots, which only Python calls: on an attached thread, with a live `Reader`.
#[repr(C)]
struct Reader {
    head: UnsafeCell<PyObject>,
    mailbox: *mut PyObject,
    /// Gives the iterator of an awaitable that waits for the next message, or ends the loop.
    wait: *mut PyObject,
    /// Null, or the awaitable that it gave out last, to be given again once nobody else has it.
    spare: AtomicPtr<PyObject>,
    /// Null, or the iterator that it stands for since it found no message. It is set once.
    waiting: AtomicPtr<PyObject>,
    /// Whether it has let the loop turn once, in the hope of a message by then.
    has_yielded: AtomicBool,
}

#[pyfunction]
pub(super) fn new_reader(mailbox: Bound<'_, BaseSubscriber>, wait: Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    Reader::create(mailbox, wait).map(Object::into_py)
}

impl Reader {
    fn create(mailbox: Bound<'_, BaseSubscriber>, wait: Bound<'_, PyAny>) -> PyResult<Object> {
        static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = wait.py();
        // SAFETY: the collector accepts null fields, and nothing else sees it before they are filled.
        unsafe {
            let new = Object::allocate(py, CLASS.get_or_try_init(py, || class(py))?)?;
            let reader = new.as_ptr().cast::<Self>();
            ((*reader).mailbox, (*reader).wait) = (mailbox.into_ptr(), wait.into_ptr());
            Ok(new)
        }
    }

    #[inline(always)]
    fn parts<'a>(&'a self, py: Python<'a>) -> (Borrowed<'a, 'a, BaseSubscriber>, Borrowed<'a, 'a, PyAny>) {
        // SAFETY: `create` stored them, and this owns them.
        unsafe { (Borrowed::from_ptr(py, self.mailbox).cast_unchecked(), Borrowed::from_ptr(py, self.wait)) }
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<Object> {
        if self.waiting.load(Acquire).is_null() {
            let new = Object::call(py, self.parts(py).1.as_unbound(), [])?;
            if self.waiting.compare_exchange(null_mut(), new.as_ptr(), AcqRel, Acquire).is_ok() {
                std::mem::forget(new);
            }
        }
        // SAFETY: it is set, and owns its reference.
        Ok(unsafe { Bound::from_borrowed_ptr(py, self.waiting.load(Acquire)) }.into())
    }

    /// What it owns, but for its class.
    fn references(&self) -> impl Iterator<Item = *mut PyObject> + use<> {
        let all = [self.waiting.load(Acquire), self.spare.load(Acquire), self.wait, self.mailbox];
        all.into_iter().filter(|object| !object.is_null())
    }
}

/// # Safety
/// It is `am_anext` of [`Reader`].
unsafe extern "C" fn awaitable(reader: *mut PyObject) -> *mut PyObject {
    // SAFETY: the thread is attached, and it is a `Reader`. So is its spare, whose reference the swap hands over.
    unsafe {
        let (py, reader) = (Python::assume_attached(), &*reader.cast::<Reader>());
        let take = |object| Bound::from_owned_ptr_or_opt(py, object).map(Object::from);
        let spare = take(reader.spare.swap(null_mut(), AcqRel)).filter(|spare| {
            let fields = &*spare.as_ptr().cast::<Reader>();
            ffi::Py_REFCNT(spare.as_ptr()) == 1 && fields.waiting.load(Acquire).is_null()
        });
        let (mailbox, wait) = reader.parts(py);
        match spare.map_or_else(|| Reader::create(mailbox.to_owned(), wait.to_owned()), Ok) {
            Ok(next) => {
                (*next.as_ptr().cast::<Reader>()).has_yielded.store(false, Relaxed);
                take(reader.spare.swap(next.clone_ref(py).into_ptr(), AcqRel));
                next.into_py().into_ptr()
            }
            Err(error) => raise(py, error),
        }
    }
}

/// Sets the exception, and gives the null that says so.
#[cold]
pub(super) fn raise(py: Python<'_>, error: PyErr) -> *mut PyObject {
    known_to_pyo3(py, || error.restore(py));
    null_mut()
}

/// # Safety
/// It is `am_send` of [`Reader`].
unsafe extern "C" fn send(next: *mut PyObject, value: *mut PyObject, result: *mut *mut PyObject) -> PySendResult {
    // SAFETY: the thread is attached, it is a `Reader`, and the result is a new reference or null.
    unsafe {
        let (py, next) = (Python::assume_attached(), &*next.cast::<Reader>());
        let (object, is_own_turn) = (next.parts(py).0, next.waiting.load(Acquire).is_null());
        let mailbox = object.get();
        let error = match is_own_turn.then(|| BaseSubscriber::next(&object, |mailbox| Ok(mailbox.take_in_turn()))) {
            Some(Ok(Some(Ok(message)))) => {
                if next.has_yielded.load(Relaxed) {
                    mailbox.reward_looking_again();
                }
                result.write(message.into_py().into_ptr());
                return PySendResult::PYGEN_RETURN;
            }
            Some(Err(error)) => error,
            Some(Ok(None)) if !next.has_yielded.load(Relaxed) && mailbox.should_look_again() => {
                next.has_yielded.store(true, Relaxed);
                result.write(py.None().into_ptr());
                return PySendResult::PYGEN_NEXT;
            }
            // An ended mailbox gives the same error again.
            _ => match next.waiting(py) {
                Ok(waiting) => return waiting.resume(value, result),
                Err(error) => error,
            },
        };
        result.write(raise(py, error));
        PySendResult::PYGEN_ERROR
    }
}

/// # Safety
/// It is `tp_iternext` of [`Reader`].
unsafe extern "C" fn step(next: *mut PyObject) -> *mut PyObject {
    let mut result = null_mut();
    // SAFETY: it is a `Reader`. A message is neither a tuple nor an exception, so it becomes the value.
    unsafe {
        if send(next, ffi::Py_None(), &mut result) != PySendResult::PYGEN_RETURN {
            return result;
        }
        ffi::PyErr_SetObject(ffi::PyExc_StopIteration, result);
        ffi::Py_DECREF(result);
    }
    null_mut()
}

/// # Safety
/// It is a getter of [`Reader`], whose closure is the attribute's name.
unsafe extern "C" fn method_of_waiting(next: *mut PyObject, name: *mut c_void) -> *mut PyObject {
    // SAFETY: the thread is attached, it is a `Reader`, and the name is a C string.
    unsafe {
        let py = Python::assume_attached();
        let method = |waiting: Object| ffi::PyObject_GetAttrString(waiting.as_ptr(), name.cast());
        (*next.cast::<Reader>()).waiting(py).map_or_else(|error| raise(py, error), method)
    }
}

/// # Safety
/// It is `tp_traverse` of [`Reader`].
unsafe extern "C" fn traverse(next: *mut PyObject, visit: ffi::visitproc, argument: *mut c_void) -> c_int {
    // SAFETY: it is a `Reader`, and the function came with its argument.
    unsafe {
        let references = (*next.cast::<Reader>()).references().chain([ffi::Py_TYPE(next).cast()]);
        references.map(|object| visit(object, argument)).find(|&stop| stop != 0).unwrap_or(0)
    }
}

/// # Safety
/// It is `tp_dealloc` of [`Reader`].
unsafe extern "C" fn dealloc(next: *mut PyObject) {
    // SAFETY: the thread is attached, and it is a `Reader`, which owns its references and its class.
    unsafe {
        ffi::PyObject_GC_UnTrack(next.cast());
        let references = (*next.cast::<Reader>()).references().chain([ffi::Py_TYPE(next).cast()]);
        ffi::PyObject_GC_Del(next.cast());
        references.for_each(|object| drop(Object::from(Bound::from_owned_ptr(Python::assume_attached(), object))));
    }
}

fn class(py: Python<'_>) -> PyResult<Py<PyAny>> {
    let method = |name: &'static CStr| ffi::PyGetSetDef {
        name: name.as_ptr(),
        get: Some(method_of_waiting),
        set: None,
        doc: null(),
        closure: name.as_ptr().cast_mut().cast(),
    };
    let methods = Box::leak(Box::new([method(c"send"), method(c"throw"), method(c"close"), Default::default()]));
    let slots = [
        (ffi::Py_am_aiter, ffi::PyObject_SelfIter as _),
        (ffi::Py_am_anext, awaitable as _),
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
    unsafe { make_class::<Reader>(py, c"libpubsub._native.Reader", flags as _, &slots) }.map(Bound::unbind)
}
