//! Noticing, at almost no cost to other programs, that a callback might switch greenlets.
//!
//! The core keeps a publish's state with its thread, so a switch must not happen inside it. Such a
//! publish goes to `_green/collected.py`, which runs the callbacks once the core has returned.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::object::Object;

struct Hooks {
    modules: Py<PyDict>,
    may_switch: Py<PyAny>,
    publish: Py<PyAny>,
}

static HOOKS: PyOnceLock<Hooks> = PyOnceLock::new();
static GET_CURRENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// How many modules there were when `greenlet` was last seen not to be one of them.
static MODULES_WITHOUT_GREENLET: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// How many modules there were, and the address of the current greenlet, when `may_switch` last said no.
    static LAST_REFUSAL: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// `may_switch()` answers for the calling greenlet, and `publish(target, *arguments)` stands in for
/// `target.publish(*arguments)` when it says yes.
#[pyfunction]
pub fn watch_greenlets(modules: Bound<'_, PyDict>, may_switch: Py<PyAny>, publish: Py<PyAny>) {
    HOOKS.get_or_init(modules.py(), || Hooks { modules: modules.clone().unbind(), may_switch, publish });
}

/// The function to publish with instead, if there is one.
#[inline(always)]
pub fn stand_in(py: Python<'_>) -> PyResult<Option<&'static Py<PyAny>>> {
    HOOKS.get(py).filter(|_| !is_absent(py)).map_or(Ok(None), |hooks| look(py, hooks))
}

/// Whether `greenlet` is known not to have been imported. After any import it is not, until [`stand_in`] has looked.
#[inline(always)]
pub fn is_absent(py: Python<'_>) -> bool {
    HOOKS.get(py).is_some_and(|hooks| hooks.modules.bind(py).len() == MODULES_WITHOUT_GREENLET.load(Relaxed))
}

/// Whether no greenlet could run while this thread waits.
pub fn may_block(py: Python<'_>) -> bool {
    let is_imported = |hooks: &Hooks| hooks.modules.bind(py).contains(pyo3::intern!(py, "greenlet")).unwrap_or(true);
    !HOOKS.get(py).is_none_or(is_imported)
}

#[cold]
fn look<'a>(py: Python<'_>, hooks: &'a Hooks) -> PyResult<Option<&'a Py<PyAny>>> {
    let (modules, count) = (hooks.modules.bind(py), hooks.modules.bind(py).len());
    let get_current = match GET_CURRENT.get(py) {
        Some(function) => function,
        None => {
            let Some(module) = modules.get_item(pyo3::intern!(py, "greenlet"))?.filter(|found| !found.is_none()) else {
                MODULES_WITHOUT_GREENLET.store(count, Relaxed);
                return Ok(None);
            };
            // Another thread may be in the middle of importing it.
            let Some(function) = module.getattr_opt("getcurrent")? else { return Ok(None) };
            MODULES_WITHOUT_GREENLET.store(0, Relaxed);
            GET_CURRENT.get_or_init(py, || function.unbind())
        }
    };
    let now = (count, Object::call(py, get_current, [])?.as_ptr().addr());
    if LAST_REFUSAL.get() != now && Object::call(py, &hooks.may_switch, [])?.is_truthy(py)? {
        return Ok(Some(&hooks.publish));
    }
    LAST_REFUSAL.set(now);
    Ok(None)
}
