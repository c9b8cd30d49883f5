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

type Vectorcall =
    unsafe extern "C-unwind" fn(*mut PyObject, *const *mut PyObject, usize, *mut PyObject) -> *mut PyObject;
type FindVectorcall = unsafe extern "C" fn(*mut PyObject) -> Option<Vectorcall>;
type CallWithList = unsafe extern "C-unwind" fn(*mut PyObject, ...) -> *mut PyObject;
type Allocate = unsafe extern "C-unwind" fn(*mut ffi::PyTypeObject, ffi::Py_ssize_t) -> *mut PyObject;
type Resume = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut *mut PyObject) -> ffi::PySendResult;
type Release = unsafe extern "C-unwind" fn(*mut PyObject);

/// Whether one thread runs at a time, and an object starts with its count of references. The stable ABI promises that
/// of an object of two words, and a free-threaded one is larger.
pub const HAS_GIL: bool = size_of::<PyObject>() == 2 * size_of::<usize>();

/// An immortal object has a larger count than this, which only the interpreter should touch.
const MOST_MORTAL: usize = 1 << 29;

/// `PY_VECTORCALL_ARGUMENTS_OFFSET`: a bound method may put its `self` in the word before the arguments.
const HAS_SPARE_WORD: usize = 1 << (usize::BITS - 1);

/// `PyVectorcall_Function`, which finds the quickest way to call. It is null in Python 3.10, which exports none.
static FIND_VECTORCALL: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

pub fn init() {
    let found = symbol(c"PyVectorcall_Function");
    FIND_VECTORCALL.store(found.map_or(ptr::null_mut(), |found| found.as_ptr().cast()), Relaxed);
}

/// Calls `function` with up to four arguments. Gives a new reference, or null with an exception set.
///
/// # Safety
/// The thread is attached, and the objects are live.
#[inline(always)]
pub unsafe fn call<const N: usize>(function: *mut PyObject, arguments: [*mut PyObject; N]) -> *mut PyObject {
    const { assert!(N <= 4) };
    let (find, end) = (FIND_VECTORCALL.load(Relaxed), ptr::null_mut::<PyObject>());
    let mut words = [end; 5];
    words[1..=N].copy_from_slice(&arguments);
    // SAFETY: the symbol has that type. One call is given the count, and the other a list that ends in a null.
    sleep_on_unwind(|| unsafe {
        match std::mem::transmute::<*mut (), Option<FindVectorcall>>(find).and_then(|find| find(function)) {
            Some(vectorcall) => vectorcall(function, words.as_mut_ptr().add(1), N | HAS_SPARE_WORD, end),
            None => {
                let call = unwinding::<CallWithList>(ffi::PyObject_CallFunctionObjArgs as _);
                call(function, words[1], words[2], words[3], words[4], end)
            }
        }
    })
}

/// `Py_INCREF`, which for PyO3 is always a call.
///
/// # Safety
/// The thread is attached, and the object is live.
#[inline(always)]
pub unsafe fn retain(object: *mut PyObject) {
    let count = object.cast::<usize>();
    // SAFETY: with the GIL, the count is the first word and no other thread uses it.
    unsafe { if HAS_GIL && *count < MOST_MORTAL { *count += 1 } else { ffi::Py_INCREF(object) } }
}

/// `Py_DECREF`, likewise. It may run anyone's destructor.
///
/// # Safety
/// The thread is attached, and the caller gives up a reference.
#[inline(always)]
pub unsafe fn release(object: *mut PyObject) {
    let count = object.cast::<usize>();
    // SAFETY: with the GIL, the count is the first word and no other thread uses it.
    unsafe {
        if HAS_GIL && (2..MOST_MORTAL).contains(&*count) {
            *count -= 1;
        } else {
            let release = unwinding::<Release>(ffi::Py_DecRef as _);
            sleep_on_unwind(|| release(object));
        }
    }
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

/// Runs `work`, and has PyO3 know meanwhile that the thread is attached.
///
/// A plain C entry, such as the usual `publish`, has not told it so. PyO3 would then keep each `Py` and `PyErr` that is
/// dropped until its own next entry, which may never come. This also lets go of those.
#[inline(always)]
pub fn known_to_pyo3<R>(_: Python<'_>, work: impl FnOnce() -> R) -> R {
    // SAFETY: the thread is attached, also during finalisation.
    unsafe { Python::attach_unchecked(|_| work()) }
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
        // SAFETY: the thread is attached, the objects are live, and the result is a new reference or null.
        unsafe { Self::from_result(py, call(function.as_ptr(), arguments.map(Py::as_ptr))) }
    }

    /// Another reference to `object`.
    #[inline(always)]
    pub fn share(_: Python<'_>, object: &Py<PyAny>) -> Self {
        // SAFETY: the thread is attached, and the object is live, so it is not null.
        unsafe {
            retain(object.as_ptr());
            Self(NonNull::new_unchecked(object.as_ptr()))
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
        unsafe { release(self.0.as_ptr()) }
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
