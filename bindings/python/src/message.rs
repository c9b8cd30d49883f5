//! `libpubsub.Message`.
//!
//! One is made for every publish, so it is a plain C type: that halves its cost. It holds only exact
//! `str` and `bytes` objects, so it can be in no cycle, and freeing it runs nobody's code.

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyString, PyTuple};

use super::args::{new_data, new_str, wrong_type};
use super::object::Object;

#[repr(C)]
struct Layout {
    head: PyObject,
    /// The channel, the payload, and the pattern or `None`.
    fields: [*mut PyObject; 3],
}

static CLASS: AtomicPtr<PyTypeObject> = AtomicPtr::new(null_mut());

/// The arguments are exact `str` or `bytes` objects.
#[inline(always)]
pub fn new(py: Python<'_>, channel: &Py<PyAny>, data: &Py<PyAny>, pattern: Option<&Py<PyAny>>) -> PyResult<Object> {
    // SAFETY: the thread is attached and the class exists. Every field is filled before anyone sees it.
    unsafe {
        let message = ffi::PyObject_Init(ffi::PyObject_Malloc(size_of::<Layout>()).cast(), CLASS.load(Relaxed));
        if !message.is_null() {
            let fields = [channel.as_ptr(), data.as_ptr(), pattern.map_or_else(|| ffi::Py_None(), Py::as_ptr)];
            fields.iter().for_each(|&field| ffi::Py_INCREF(field));
            (&raw mut (*message.cast::<Layout>()).fields).write(fields);
        }
        Object::from_result(py, message)
    }
}

/// The first channel, or pattern, that a subscriber heard. Most never hear another.
#[derive(Default)]
pub struct UsualName(OnceLock<(Box<[u8]>, Py<PyAny>)>);

impl UsualName {
    #[inline]
    pub fn to_str(&self, py: Python<'_>, name: &[u8]) -> PyResult<Object> {
        match self.0.get() {
            Some((usual, text)) if **usual == *name => Ok(text.bind(py).clone().into()),
            Some(_) => new_str(py, name),
            None => new_str(py, name).inspect(|text| drop(self.0.set((name.into(), text.clone_ref(py))))),
        }
    }
}

/// How one subscriber's messages are made.
#[derive(Default)]
pub struct Format {
    pub decode: bool,
    pub channel: UsualName,
    pub pattern: UsualName,
}

impl Format {
    pub fn new(decode: bool) -> Self {
        Self { decode, ..Self::default() }
    }

    #[inline]
    pub fn copy(&self, py: Python<'_>, from: &crate::Message) -> PyResult<Object> {
        let pattern = from.pattern().map(|pattern| self.pattern.to_str(py, pattern)).transpose()?;
        let (channel, data) = (self.channel.to_str(py, from.channel())?, new_data(py, from.data(), self.decode)?);
        new(py, &channel, &data, pattern.as_deref())
    }
}

unsafe extern "C" fn dealloc(message: *mut PyObject) {
    // SAFETY: it is a message that `new` made, and it owns its fields and a reference to its class.
    unsafe {
        (*message.cast::<Layout>()).fields.iter().for_each(|&field| ffi::Py_DECREF(field));
        ffi::PyObject_Free(message.cast());
        ffi::Py_DECREF(CLASS.load(Relaxed).cast());
    }
}

/// # Safety
/// `message` is a live message.
unsafe fn fields(py: Python<'_>, message: *mut PyObject) -> PyResult<Bound<'_, PyTuple>> {
    // SAFETY: by the caller.
    unsafe { PyTuple::new(py, (*message.cast::<Layout>()).fields.map(|field| Bound::from_borrowed_ptr(py, field))) }
}

pub fn slot<R>(failed: R, body: impl FnOnce(Python<'_>) -> PyResult<R>) -> R {
    // SAFETY: Python calls a slot on an attached thread, even while it finalises.
    unsafe { Python::attach_unchecked(|py| body(py).map_err(|error| error.restore(py)).unwrap_or(failed)) }
}

unsafe extern "C" fn construct(_: *mut PyTypeObject, args: *mut PyObject, keywords: *mut PyObject) -> *mut PyObject {
    slot(null_mut(), |py| {
        let mut names = [c"channel".as_ptr(), c"data".as_ptr(), c"pattern".as_ptr(), std::ptr::null()];
        // SAFETY: the format has one pointer for each name, and fills it with a borrowed object.
        let [channel, data, pattern] = unsafe {
            let (mut channel, mut data, mut pattern) = (null_mut(), null_mut(), ffi::Py_None());
            let (format, names) = (c"OO|O:Message".as_ptr(), names.as_mut_ptr().cast());
            if ffi::PyArg_ParseTupleAndKeywords(args, keywords, format, names, &mut channel, &mut data, &mut pattern)
                == 0
            {
                return Err(PyErr::fetch(py));
            }
            [channel, data, pattern].map(|field| Bound::from_borrowed_ptr(py, field))
        };
        let is_str = |value: &Bound<'_, PyAny>| value.is_exact_instance_of::<PyString>();
        if !is_str(&channel) {
            Err(wrong_type(&channel, "channel", "str"))
        } else if !is_str(&data) && !data.is_exact_instance_of::<PyBytes>() {
            Err(wrong_type(&data, "data", "bytes or str"))
        } else if !is_str(&pattern) && !pattern.is_none() {
            Err(wrong_type(&pattern, "pattern", "str or None"))
        } else {
            Ok(new(py, channel.as_unbound(), data.as_unbound(), Some(pattern.as_unbound()))?.into_py().into_ptr())
        }
    })
}

unsafe extern "C" fn repr(message: *mut PyObject) -> *mut PyObject {
    // SAFETY: it is a message, and the format has one object for each `%R`.
    unsafe {
        let [channel, data, pattern] = (*message.cast::<Layout>()).fields;
        ffi::PyUnicode_FromFormat(c"Message(channel=%R, data=%R, pattern=%R)".as_ptr(), channel, data, pattern)
    }
}

unsafe extern "C" fn hash(message: *mut PyObject) -> ffi::Py_hash_t {
    // SAFETY: it is a message.
    slot(-1, |py| unsafe { fields(py, message) }?.hash())
}

unsafe extern "C" fn compare(message: *mut PyObject, other: *mut PyObject, operator: c_int) -> *mut PyObject {
    // SAFETY: the first is a message, and so is the second once its class is checked.
    slot(null_mut(), |py| unsafe {
        if ffi::Py_TYPE(other) != CLASS.load(Relaxed) || ![ffi::Py_EQ, ffi::Py_NE].contains(&operator) {
            return Ok(py.NotImplemented().into_ptr());
        }
        let equal = fields(py, message)?.eq(fields(py, other)?)?;
        Ok(ffi::PyBool_FromLong((equal == (operator == ffi::Py_EQ)).into()))
    })
}

unsafe extern "C" fn arguments(message: *mut PyObject, _: *mut PyObject) -> *mut PyObject {
    // SAFETY: it is a message.
    slot(null_mut(), |py| Ok(unsafe { fields(py, message) }?.into_ptr()))
}

const DOC: &CStr = c"Message(channel, data, pattern=None)\n--\n\n\
One delivery. It never changes, so the callbacks of one publish may be given the same one.";

const FIELDS: [(&CStr, &CStr); 3] = [
    (c"channel", c"The channel that it was published to."),
    (c"data", c"The payload: bytes, or str for a subscriber made with decode=True."),
    (c"pattern", c"The pattern that matched, or None for a subscription to the channel itself."),
];

pub fn class(py: Python<'_>) -> PyResult<&Py<PyAny>> {
    static MADE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    MADE.get_or_try_init(py, || {
        let class = message_class(py)?;
        class.setattr("__match_args__", ("channel", "data", "pattern"))?;
        CLASS.store(class.as_ptr().cast(), Relaxed);
        Ok(class.unbind())
    })
}

fn message_class(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let members = FIELDS.iter().enumerate().map(|(index, (name, doc))| ffi::PyMemberDef {
        name: name.as_ptr(),
        type_code: ffi::Py_T_OBJECT_EX,
        offset: (offset_of!(Layout, fields) + index * size_of::<*mut PyObject>()) as _,
        flags: ffi::Py_READONLY,
        doc: doc.as_ptr(),
    });
    let members = members.chain([ffi::PyMemberDef::default()]).collect::<Vec<_>>().leak();
    let method = |name: &'static CStr, function: ffi::PyCFunction, ml_flags| ffi::PyMethodDef {
        ml_name: name.as_ptr(),
        ml_meth: ffi::PyMethodDefPointer { PyCFunction: function },
        ml_flags,
        ml_doc: std::ptr::null(),
    };
    let methods = Box::leak(Box::new([
        method(c"__getnewargs__", arguments, ffi::METH_NOARGS),
        method(c"__class_getitem__", ffi::Py_GenericAlias, ffi::METH_O | ffi::METH_CLASS),
        ffi::PyMethodDef::zeroed(),
    ]));
    let slots = [
        (ffi::Py_tp_doc, DOC.as_ptr() as *mut c_void),
        (ffi::Py_tp_new, construct as _),
        (ffi::Py_tp_dealloc, dealloc as _),
        (ffi::Py_tp_repr, repr as _),
        (ffi::Py_tp_hash, hash as _),
        (ffi::Py_tp_richcompare, compare as _),
        (ffi::Py_tp_members, members.as_mut_ptr().cast()),
        (ffi::Py_tp_methods, methods.as_mut_ptr().cast()),
    ];
    // SAFETY: each slot has the type that Python expects of it, and what the class keeps is never freed.
    unsafe { make_class::<Layout>(py, c"libpubsub.Message", 0, &slots) }
}

/// # Safety
/// `T` starts with a `PyObject`, and the slots are right for it.
pub unsafe fn make_class<'py, T>(
    py: Python<'py>,
    name: &'static CStr,
    flags: u32,
    slots: &[(c_int, *mut c_void)],
) -> PyResult<Bound<'py, PyAny>> {
    let slots = slots.iter().copied().chain([(0, null_mut())]).map(|(slot, pfunc)| ffi::PyType_Slot { slot, pfunc });
    let mut slots: Vec<_> = slots.collect();
    let (name, basicsize, flags) = (name.as_ptr(), size_of::<T>() as _, ffi::Py_TPFLAGS_DEFAULT as u32 | flags);
    let mut spec = ffi::PyType_Spec { name, basicsize, itemsize: 0, flags, slots: slots.as_mut_ptr() };
    // SAFETY: by the caller.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&mut spec)) }
}
