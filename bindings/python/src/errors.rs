//! Turns the core's errors into the package's exceptions.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use super::object::Object;
use crate::Failure;

static FROM_CODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

pub fn init(py: Python<'_>) -> PyResult<()> {
    FROM_CODE.import(py, "libpubsub._errors", "from_code").map(drop)
}

#[cold]
pub fn exception(py: Python<'_>, failure: &Failure) -> PyResult<Object> {
    let code = failure.error().code().into_pyobject(py)?.into_any();
    let text = PyString::new(py, failure.text()).into_any();
    Object::call(py, FROM_CODE.get(py).expect("the module is loaded"), [code.as_unbound(), text.as_unbound()])
}

#[cold]
pub fn error(py: Python<'_>, failure: impl Into<Failure>) -> PyErr {
    exception(py, &failure.into()).map_or_else(|error| error, |value| PyErr::from_value(value.bind(py).clone()))
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Into<Failure>> OrRaise<T> for Result<T, E> {
    #[inline(always)]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|failure| error(py, failure))
    }
}
