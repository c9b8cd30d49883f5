//! Running Python code from Rust, on a thread that the interpreter may end at any moment.
//!
//! Before Python 3.14, finalisation ends a daemon thread with `pthread_exit` when it next asks for
//! the GIL. That unwinds, which aborts the process in Rust frames. So whatever can run Python code,
//! as a call or a destructor can, goes through here, and a thread that unwinds out of it sleeps for
//! ever instead, as it does from 3.14 on.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use crate::ffi::bridge::symbol;

type Call = unsafe extern "C-unwind" fn(*mut PyObject, ...) -> *mut PyObject;
type CallWithTuple = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;
type Vectorcall =
    unsafe extern "C-unwind" fn(*mut PyObject, *const *mut PyObject, usize, *mut PyObject) -> *mut PyObject;
type Pack = unsafe extern "C-unwind" fn(ffi::Py_ssize_t, ...) -> *mut PyObject;
type Allocate = unsafe extern "C-unwind" fn(*mut ffi::PyTypeObject, ffi::Py_ssize_t) -> *mut PyObject;
type Resume = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut *mut PyObject) -> ffi::PySendResult;
type Release = unsafe extern "C-unwind" fn(*mut PyObject);

/// `PyObject_Vectorcall`, the quickest way to make one call. It is null in Python 3.10, which exports none.
static VECTORCALL: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

pub fn init() {
    VECTORCALL.store(symbol(c"PyObject_Vectorcall").map_or(ptr::null_mut(), |found| found.as_ptr().cast()), Relaxed);
}

/// A function of Python's, with a type that may unwind. PyO3 declares that none does, and the optimiser
/// would believe that of any call that it can see through.
///
/// # Safety
/// `F` is the function's own type, but for the unwinding.
#[inline(always)]
unsafe fn unwinding<F: Copy>(function: *const ()) -> F {
    // SAFETY: `F` is a function pointer, so it has the size of `function`.
    unsafe { (&raw const function).cast::<F>().read_volatile() }
}

#[inline(always)]
fn sleep_on_unwind<R>(python: impl FnOnce() -> R) -> R {
    struct Sleep;
    impl Drop for Sleep {
        #[cold]
        fn drop(&mut self) {
            loop {
                std::thread::sleep(std::time::Duration::from_secs(3600));
            }
        }
    }
    let sleep = Sleep;
    let result = python();
    std::mem::forget(sleep);
    result
}

/// A strong reference that stays on its attached thread, and whose destructor may be anyone's code.
pub struct Object(NonNull<PyObject>);

impl Object {
    /// # Safety
    /// The thread is attached, and `result` is a new reference, or null with an exception set.
    #[inline(always)]
    pub unsafe fn from_result(py: Python<'_>, result: *mut PyObject) -> PyResult<Self> {
        NonNull::new(result).map(Self).ok_or_else(|| PyErr::fetch(py))
    }

    /// Calls `function` with up to four arguments.
    #[inline(always)]
    pub fn call<const N: usize>(py: Python<'_>, function: &Py<PyAny>, arguments: [&Py<PyAny>; N]) -> PyResult<Self> {
        const { assert!(N <= 4) };
        let argument = |index: usize| arguments.get(index).map_or(ptr::null_mut(), |argument| argument.as_ptr());
        let (function, end) = (function.as_ptr(), ptr::null_mut::<PyObject>());
        let vectorcall = VECTORCALL.load(Relaxed);
        // SAFETY: the thread is attached and the objects are live. One call is told how many there are, and the
        // other's list ends in a null.
        unsafe {
            let result = sleep_on_unwind(|| match vectorcall.is_null() {
                false => unwinding::<Vectorcall>(vectorcall)(function, arguments.map(Py::as_ptr).as_ptr(), N, end),
                true => {
                    let call = unwinding::<Call>(ffi::PyObject_CallFunctionObjArgs as _);
                    call(function, argument(0), argument(1), argument(2), argument(3), end)
                }
            });
            Self::from_result(py, result)
        }
    }

    /// A tuple of this alone. Making one can start the collector, and so run anyone's destructor.
    pub fn in_tuple(&self, py: Python<'_>) -> PyResult<Self> {
        // SAFETY: the thread is attached, and one object follows the count.
        unsafe {
            let pack = unwinding::<Pack>(ffi::PyTuple_Pack as _);
            Self::from_result(py, sleep_on_unwind(|| pack(1, self.as_ptr())))
        }
    }

    /// A zeroed instance, whose making can start the collector too.
    ///
    /// # Safety
    /// `class` is a class, whose slots accept such an instance.
    #[inline(always)]
    pub unsafe fn allocate(py: Python<'_>, class: &Py<PyAny>) -> PyResult<Self> {
        // SAFETY: the thread is attached, and it is a class, so this gives a new instance or null.
        unsafe {
            let allocate = unwinding::<Allocate>(ffi::PyType_GenericAlloc as _);
            Self::from_result(py, sleep_on_unwind(|| allocate(class.as_ptr().cast(), 0)))
        }
    }

    /// A generator that `types.coroutine` made has no `__await__`, so any iterator may be.
    pub fn may_be_awaitable(&self) -> bool {
        // SAFETY: the object is live, and its thread is attached.
        unsafe {
            !ffi::PyType_GetSlot(ffi::Py_TYPE(self.as_ptr()), ffi::Py_am_await).is_null()
                || ffi::PyIter_Check(self.as_ptr()) != 0
        }
    }

    /// Sends `value` into this iterator.
    ///
    /// # Safety
    /// `value` is a live object, and `result` may be written. It gets a new reference, or null.
    pub unsafe fn resume(&self, value: *mut PyObject, result: *mut *mut PyObject) -> ffi::PySendResult {
        // SAFETY: an `Object` stays on an attached thread, and the contract covers both pointers.
        unsafe {
            let resume = unwinding::<Resume>(ffi::PyIter_Send as _);
            sleep_on_unwind(|| resume(self.as_ptr(), value, result))
        }
    }

    #[inline(always)]
    pub fn into_py(self) -> Py<PyAny> {
        // SAFETY: the reference moves to the copy.
        unsafe { ptr::read(&**ManuallyDrop::new(self)) }
    }
}

impl std::ops::Deref for Object {
    type Target = Py<PyAny>;

    #[inline(always)]
    fn deref(&self) -> &Py<PyAny> {
        // SAFETY: `Py` is a transparent, non-null pointer to an object.
        unsafe { &*ptr::from_ref(&self.0).cast() }
    }
}

impl<T> From<Bound<'_, T>> for Object {
    #[inline(always)]
    fn from(object: Bound<'_, T>) -> Self {
        Self(NonNull::new(object.into_ptr()).expect("an object is not null"))
    }
}

impl Drop for Object {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: an `Object` is made and dropped on an attached thread, and owns its reference.
        unsafe {
            let release = unwinding::<Release>(ffi::Py_DecRef as _);
            sleep_on_unwind(|| release(self.0.as_ptr()));
        }
    }
}

/// A reference to a user's object that any of Python's threads may drop, attached or not.
pub struct Kept(ManuallyDrop<Py<PyAny>>);

impl From<Py<PyAny>> for Kept {
    fn from(object: Py<PyAny>) -> Self {
        Self(ManuallyDrop::new(object))
    }
}

impl std::ops::Deref for Kept {
    type Target = Py<PyAny>;

    #[inline(always)]
    fn deref(&self) -> &Py<PyAny> {
        &self.0
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        Python::try_attach(|py| drop(Object::from(unsafe { ManuallyDrop::take(&mut self.0) }.into_bound(py))));
    }
}

/// The quickest way that the stable ABI has to call one object many times. It does not own the object.
#[derive(Clone, Copy)]
pub struct Shortcut {
    object: *mut PyObject,
    call: CallWithTuple,
}

// SAFETY: only attached threads use the pointer.
unsafe impl Send for Shortcut {}
// SAFETY: it never changes, and attached threads may share an object.
unsafe impl Sync for Shortcut {}

impl Shortcut {
    pub fn to(object: &Bound<'_, PyAny>) -> Self {
        // SAFETY: the object is live. One of a static class never changes class, nor the class its slot.
        // Both functions have the type of `tp_call`.
        let call = unsafe {
            let class = ffi::Py_TYPE(object.as_ptr());
            let is_static = ffi::PyType_GetFlags(class) & ffi::Py_TPFLAGS_HEAPTYPE == 0;
            let slot = Some(ffi::PyType_GetSlot(class, ffi::Py_tp_call)).filter(|slot| is_static && !slot.is_null());
            std::mem::transmute::<*mut std::ffi::c_void, CallWithTuple>(slot.unwrap_or(ffi::PyObject_Call as _))
        };
        Self { object: object.as_ptr(), call }
    }

    /// Gives a new reference, or null with an exception set.
    ///
    /// # Safety
    /// The thread is attached, the object is live, and `arguments` is a tuple.
    #[inline(always)]
    pub unsafe fn call(self, arguments: &Object) -> *mut PyObject {
        // SAFETY: the function is the object's own `tp_call`, which asks for what the contract gives.
        sleep_on_unwind(|| unsafe { (self.call)(self.object, arguments.as_ptr(), ptr::null_mut()) })
    }
}
