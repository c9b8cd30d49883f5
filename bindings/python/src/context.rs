//! The `contextvars` context that a callback runs in, when that is not simply the current one.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::object::Object;

/// `Context`, `Context.run` and `copy_context`. The stable ABI has no C function for them.
static FUNCTIONS: PyOnceLock<[Py<PyAny>; 3]> = PyOnceLock::new();

pub fn init(py: Python<'_>) -> PyResult<()> {
    let module = py.import("contextvars")?;
    let class = module.getattr("Context")?;
    let functions = [class.clone(), class.getattr("run")?, module.getattr("copy_context")?];
    FUNCTIONS.get_or_init(py, || functions.map(Bound::unbind));
    Ok(())
}

fn functions(py: Python<'_>) -> &[Py<PyAny>; 3] {
    FUNCTIONS.get(py).expect("the module is loaded")
}

pub fn empty(py: Python<'_>) -> PyResult<Object> {
    Object::call(py, &functions(py)[0], [])
}

pub fn copy_current(py: Python<'_>) -> PyResult<Object> {
    Object::call(py, &functions(py)[2], [])
}

/// Makes calls in a context, or with `None` in the current one.
#[derive(Clone, Copy)]
pub struct Caller<'a>(pub Python<'a>, pub Option<&'a Py<PyAny>>);

impl Caller<'_> {
    #[inline(always)]
    pub fn call(self, function: &Py<PyAny>, argument: &Py<PyAny>) -> PyResult<Object> {
        match self {
            Self(py, None) => Object::call(py, function, [argument]),
            Self(py, Some(context)) => Object::call(py, &functions(py)[1], [context, function, argument]),
        }
    }

    pub fn call_with_two(self, function: &Py<PyAny>, first: &Py<PyAny>, second: &Py<PyAny>) -> PyResult<Object> {
        match self {
            Self(py, None) => Object::call(py, function, [first, second]),
            Self(py, Some(context)) => Object::call(py, &functions(py)[1], [context, function, first, second]),
        }
    }
}
