//! Names and payloads, between Python's objects and bytes.

use std::mem::ManuallyDrop;
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyMemoryView, PyString};

use super::errors::OrRaise;
use super::memory::Memory;
use super::object::Object;
use crate::ffi::bridge::{Data, LARGE, limits};

/// An argument's bytes. Nobody can change them, but for the writer of a loan.
pub struct Bytes<'a> {
    bytes: &'a [u8],
    /// The argument itself, if it is exactly the `str` that the bytes decode to.
    pub as_str: Option<&'a Py<PyAny>>,
    /// The argument itself, if it is exactly `bytes`.
    pub as_bytes: Option<&'a Py<PyAny>>,
    /// The `bytes` that had to be made for it, or the loan that they lie in.
    pub copy: Option<Object>,
}

impl<'a> Bytes<'a> {
    pub const EMPTY: Self = Self { bytes: &[], as_str: None, as_bytes: None, copy: None };

    /// `text` is exactly the `str` that `bytes` decode to.
    #[inline(always)]
    pub fn of_str(bytes: &'a [u8], text: &'a Py<PyAny>) -> Self {
        Self { bytes, as_str: Some(text), as_bytes: None, copy: None }
    }

    /// A channel or a pattern. `what` is the argument's name.
    #[inline(always)]
    pub fn name(value: &'a Bound<'_, PyAny>, what: &str) -> PyResult<Self> {
        match Self::exact_str(value) {
            Some(name) => Ok(ManuallyDrop::into_inner(name)),
            None => Self::other_text(value)?.ok_or_else(|| wrong_type(value, what, "str or bytes")),
        }
    }

    #[inline(always)]
    pub fn payload(value: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        match Self::exact(value) {
            Some(payload) => Ok(ManuallyDrop::into_inner(payload)),
            None => Self::other_text(value)?.map_or_else(|| Self::buffer(value.py(), &checked_view(value)?.0), Ok),
        }
    }

    /// A payload for `broker`, which may also be a loan or a list of parts. A large buffer is copied to a loan.
    #[inline(always)]
    pub fn payload_for(broker: &Bound<'_, PyAny>, value: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        match Self::exact(value) {
            Some(payload) => Ok(ManuallyDrop::into_inner(payload)),
            None => Self::other_text(value)?.map_or_else(|| Self::gathered(broker, value), Ok),
        }
    }

    fn gathered(broker: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = value.py();
        let join =
            |parts: &Bound<'_, PyAny>| Object::call(py, broker.getattr("_join")?.as_unbound(), [parts.as_unbound()]);
        let whole = if Memory::of(py, value.as_unbound()).is_some_and(|memory| memory.loan().is_some()) {
            value.clone().into()
        } else if value.is_instance_of::<PyList>() {
            join(value)?
        } else {
            match checked_view(value)? {
                (view, size) if size <= LARGE => return Self::buffer(py, &view),
                (view, _) => join(PyList::new(py, [&*view])?.as_any())?,
            }
        };
        let Some(memory) = Memory::of(py, &whole) else { return Self::buffer(py, &whole) };
        memory.check_unpublished()?;
        // SAFETY: the bytes live as long as `copy`, and `get` lends them no longer. They are only ever copied.
        Ok(Self { bytes: unsafe { memory.bytes().as_ref() }, as_str: None, as_bytes: None, copy: Some(whole) })
    }

    /// The loan that they lie in.
    #[inline(always)]
    pub fn memory(&self, py: Python<'_>) -> Option<&Memory> {
        Memory::of(py, self.copy.as_deref()?)
    }

    /// Sends them as a request or a reply. If they lie in a loan, success ends it.
    pub fn send<T, E>(&self, py: Python<'_>, send: impl FnOnce(Data<'_>) -> Result<T, E>) -> Result<T, E> {
        match self.memory(py).and_then(|memory| Some((memory, memory.loan()?))) {
            Some((memory, loan)) => send(Data::Loan(loan, self.bytes.len())).inspect(|_| memory.end()),
            None => send(Data::Bytes(self.bytes)),
        }
    }

    #[inline(always)]
    pub fn get(&self) -> &[u8] {
        self.bytes
    }

    /// A payload that needs no conversion. It owns nothing, and with no destructor it stays in registers.
    #[inline(always)]
    pub fn exact(value: &'a Bound<'_, PyAny>) -> Option<ManuallyDrop<Self>> {
        if !value.is_exact_instance_of::<PyBytes>() {
            return Self::exact_str(value);
        }
        let (mut start, mut len) = (std::ptr::null_mut(), 0);
        // SAFETY: it is a `bytes`, so the call lends its contents. PyO3 would make two calls.
        let bytes = unsafe {
            ffi::PyBytes_AsStringAndSize(value.as_ptr(), &mut start, &mut len);
            std::slice::from_raw_parts(start.cast(), len as usize)
        };
        Some(ManuallyDrop::new(Self { bytes, as_str: None, as_bytes: Some(value.as_unbound()), copy: None }))
    }

    #[inline(always)]
    pub fn exact_str(value: &'a Bound<'_, PyAny>) -> Option<ManuallyDrop<Self>> {
        let (text, mut len) = (value.cast_exact::<PyString>().ok()?, 0);
        // SAFETY: it is a `str`, so the call lends its encoding, or gives null with an exception set.
        let bytes = unsafe {
            let start = ffi::PyUnicode_AsUTF8AndSize(text.as_ptr(), &mut len);
            if start.is_null() {
                ffi::PyErr_Clear();
                return None;
            }
            std::slice::from_raw_parts(start.cast(), len as usize)
        };
        Some(ManuallyDrop::new(Self::of_str(bytes, value.as_unbound())))
    }

    /// Bytes, a subclass of `str`, or a `str` with escaped bytes in it.
    fn other_text(value: &'a Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if let Ok(bytes) = value.cast::<PyBytes>() {
            return Ok(Some(Self { bytes: bytes.as_bytes(), as_str: None, as_bytes: None, copy: None }));
        }
        if !value.is_instance_of::<PyString>() {
            return Ok(None);
        }
        // SAFETY: the thread is attached, and the call returns new bytes or null.
        unsafe {
            let encoded = ffi::PyUnicode_AsEncodedString(value.as_ptr(), c"utf-8".as_ptr(), ESCAPE.as_ptr());
            Self::copied(value.py(), encoded).map(Some)
        }
    }

    /// A buffer is copied: a callback could change it, and a message may outlive it.
    fn buffer(py: Python<'_>, view: &Py<PyAny>) -> PyResult<Self> {
        // SAFETY: the thread is attached, and the call returns new bytes or null.
        unsafe { Self::copied(py, ffi::PyBytes_FromObject(view.as_ptr())) }
    }

    /// # Safety
    /// `result` is a new reference to a `bytes`, or null with an exception set.
    unsafe fn copied(py: Python<'_>, result: *mut ffi::PyObject) -> PyResult<Self> {
        // SAFETY: the contract makes it a `bytes`. Its bytes live as long as `copy`, and `get` lends them no longer.
        unsafe {
            let copy = Object::from_result(py, result)?;
            let bytes = &*std::ptr::from_ref(copy.bind(py).cast_unchecked::<PyBytes>().as_bytes());
            Ok(Self { bytes, as_str: None, as_bytes: None, copy: Some(copy) })
        }
    }
}

/// A `memoryview` of a buffer that may be published, and its size.
fn checked_view(value: &Bound<'_, PyAny>) -> PyResult<(Object, usize)> {
    let py = value.py();
    let view = match Object::call(py, py.get_type::<PyMemoryView>().as_any().as_unbound(), [value.as_unbound()]) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            return Err(wrong_type(value, "data", "bytes, str or a buffer"));
        }
        view => view?,
    };
    if holds_addresses(view.bind(py).getattr(pyo3::intern!(py, "format"))?.extract()?) {
        let class = value.get_type().name()?;
        return Err(PyTypeError::new_err(format!("data must hold values, and this {class} holds memory addresses")));
    }
    let size = view.bind(py).getattr(pyo3::intern!(py, "nbytes"))?.extract()?;
    limits::PAYLOAD.check(size).or_raise(py).map(|()| (view, size))
}

/// A `memoryview` of one part of a payload.
#[pyfunction]
pub fn view_of(part: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    let encoded =
        if part.is_instance_of::<PyString>() { Bytes::other_text(part)?.and_then(|it| it.copy) } else { None };
    Ok(checked_view(encoded.as_ref().map_or(part, |encoded| encoded.bind(part.py())))?.0.into_py())
}

/// Whether the items of a buffer with this format (PEP 3118, and ctypes' additions) have pointers in them.
fn holds_addresses(format: &str) -> bool {
    // Colons enclose the name of a field. `Z` before a floating type makes it complex.
    format.split(':').step_by(2).any(|codes| {
        codes.contains(['O', 'P', 'X', 'z', '&'])
            || codes.split('Z').skip(1).any(|rest| !rest.starts_with(['e', 'f', 'd', 'g']))
    })
}

const ESCAPE: &std::ffi::CStr = c"surrogateescape";

#[inline]
pub fn new_str(py: Python<'_>, bytes: &[u8]) -> PyResult<Object> {
    // SAFETY: the thread is attached, the pointer is a slice, and the call returns a new object or null.
    unsafe {
        Object::from_result(py, ffi::PyUnicode_DecodeUTF8(bytes.as_ptr().cast(), bytes.len() as _, ESCAPE.as_ptr()))
    }
}

/// A payload as a subscriber asked for it.
#[inline]
pub fn new_data(py: Python<'_>, bytes: &[u8], decode: bool) -> PyResult<Object> {
    if decode {
        return new_str(py, bytes);
    }
    // SAFETY: the thread is attached, the pointer is a slice, and the call returns a new object or null.
    unsafe { Object::from_result(py, ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as _)) }
}

pub fn new_strs(py: Python<'_>, names: crate::Result<Vec<Vec<u8>>>) -> PyResult<Vec<Py<PyAny>>> {
    names.or_raise(py)?.iter().map(|name| Ok(new_str(py, name)?.into_py())).collect()
}

#[cold]
pub fn wrong_type(value: &Bound<'_, PyAny>, what: &str, expected: &str) -> PyErr {
    match value.get_type().name() {
        Ok(found) => PyTypeError::new_err(format!("{what} must be {expected}, not {found}")),
        Err(error) => error,
    }
}

/// Seconds that the package has checked. What is too long to count is for ever.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
