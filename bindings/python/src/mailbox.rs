//! A base class of `libpubsub.Mailbox`, which takes a message, and mostly waits for one, with no Python frame.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyNone, PyString, PyTuple};

use super::greenlets;
use super::object::Object;
use super::subscriber::BaseSubscriber;

#[pyclass(frozen, subclass, extends = BaseSubscriber, module = "libpubsub._native")]
pub(super) struct BaseMailbox;

/// Takes the next message, and waits here if there is no timeout and no greenlet. Any other wait is left to the Python
/// method that `wait` names.
#[inline(always)]
fn take_or(this: &Bound<'_, BaseMailbox>, wait: &Bound<'_, PyString>, timeout: &Py<PyAny>) -> PyResult<Py<PyAny>> {
    let py = this.py();
    let receive = |mailbox: &BaseSubscriber| match timeout.is_none(py).then(|| mailbox.take()) {
        Some(None) if greenlets::may_block(py) => mailbox.wait(py, Duration::MAX),
        taken => Ok(taken.flatten()),
    };
    // An ended mailbox gives the method the same error again.
    match BaseSubscriber::next(this.as_super(), receive)? {
        Some(Ok(message)) => Ok(message),
        _ => Object::call(py, this.get_type().getattr(wait)?.as_unbound(), [this.as_any().as_unbound(), timeout]),
    }
    .map(Object::into_py)
}

#[pymethods]
impl BaseMailbox {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> PyClassInitializer<Self> {
        PyClassInitializer::from(BaseSubscriber::default()).add_subclass(Self)
    }

    /// Take the next message. Return None only once timeout seconds have passed.
    ///
    /// When none is left, raise ClosedError if the mailbox is closed, and OverflowError if it was cut off.
    #[pyo3(signature = (timeout=None))]
    fn get(this: &Bound<'_, Self>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        let none = PyNone::get(this.py());
        take_or(this, pyo3::intern!(this.py(), "_wait_for_get"), timeout.unwrap_or(none.as_any()).as_unbound())
    }

    fn __next__(this: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        take_or(this, pyo3::intern!(this.py(), "_wait_for_next"), PyNone::get(this.py()).as_any().as_unbound())
    }
}
