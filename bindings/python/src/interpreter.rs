//! This module's statics hold one interpreter's objects, so no other may import it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);

/// Refuses a subinterpreter, and an interpreter that was initialised after the first was finalised.
pub fn claim(py: Python<'_>) -> PyResult<()> {
    // SAFETY: the thread is attached, and the call lends the interpreter's own dictionary, or gives null.
    let marks =
        unsafe { Bound::from_borrowed_ptr_or_err(py, ffi::PyInterpreterState_GetDict(ffi::PyInterpreterState_Get())) }?;
    let mark = format!("libpubsub at {:p}", &IS_CLAIMED);
    if !marks.contains(&mark)? && IS_CLAIMED.swap(true, Relaxed) {
        return Err(PyImportError::new_err(
            "libpubsub was already imported by another interpreter of this process, and works in only one",
        ));
    }
    marks.set_item(mark, true)
}
