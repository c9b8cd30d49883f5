//! What one thread keeps while it runs callbacks, and how a thread waits.
//!
//! Invariant: [`Local`] holds objects only during a [`run`](Local::run), and never points into the
//! stack, which a greenlet may swap out in any callback.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use super::message::Objects;
use super::object::Object;
use super::waker::WakerState;
use crate::ffi::bridge::{Lock, ThreadId};

/// The main thread looks for Ctrl-C this often while it waits.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

static MAIN: Lock<Option<ThreadId>> = Lock::new(None);

pub(super) struct Local {
    depth: Cell<usize>,
    /// Whether one of the next three fields may need attention when a run ends.
    untidy: Cell<bool>,
    /// What the innermost run raises once its callbacks are over.
    interrupt: Cell<Option<Object>>,
    /// The objects of the queued message that is being delivered, under the note that it was given.
    queued: Cell<Option<Box<(usize, Objects)>>>,
    /// This thread's own event loop, which the publish under way has something for.
    due: Cell<Option<Arc<WakerState>>>,
    /// Whether a publish is under way and has yet to run Python code.
    filling: Cell<bool>,
    last_note: Cell<usize>,
}

thread_local! {
    static LOCAL: ManuallyDrop<Local> = const {
        ManuallyDrop::new(Local {
            depth: Cell::new(0),
            untidy: Cell::new(false),
            interrupt: Cell::new(None),
            queued: Cell::new(None),
            due: Cell::new(None),
            filling: Cell::new(false),
            last_note: Cell::new(1),
        })
    };
}

impl Local {
    #[inline(always)]
    pub fn get<'a>() -> &'a Self {
        // SAFETY: it has no destructor, so it lasts as long as the thread, and it is not `Sync`.
        unsafe { &*LOCAL.with(|local| std::ptr::from_ref::<Self>(local)) }
    }

    /// Makes a call that may run callbacks, and then raises what interrupted them, if anything did.
    #[inline(always)]
    pub fn run<R>(&self, py: Python<'_>, is_publish: bool, call: impl FnOnce() -> R) -> PyResult<R> {
        let outer = self.interrupt.take();
        self.depth.set(self.depth.get() + 1);
        self.filling.set(is_publish);
        let result = call();
        self.filling.set(false);
        self.depth.set(self.depth.get() - 1);
        if self.untidy.get() || outer.is_some() {
            self.tidy(py, outer)?;
        }
        Ok(result)
    }

    #[cold]
    fn tidy(&self, py: Python<'_>, outer: Option<Object>) -> PyResult<()> {
        self.untidy.set(self.depth.get() > 0);
        let interrupt = self.interrupt.replace(outer);
        self.queued.take();
        let answered = self.due.take().map_or(Ok(()), |waker| waker.answer_now(py));
        interrupt.map_or(answered, |interrupt| Err(PyErr::from_value(interrupt.bind(py).clone())))
    }

    /// Keeps an exception, such as `KeyboardInterrupt`, for the run to raise. The first one stands.
    #[cold]
    pub fn interrupt(&self, py: Python<'_>, error: PyErr) {
        let new = Object::from(error.into_value(py).into_bound(py));
        self.interrupt.set(self.interrupt.take().or(Some(new)));
        self.untidy.set(true);
    }

    /// Lends `call` the objects of the queued message that has `note`, which this may set. Such notes
    /// are odd. The objects are out of reach of any run inside the call.
    #[inline(never)]
    pub fn with_queued(&self, note: &AtomicUsize, call: impl FnOnce(&Objects)) {
        let mut queued = self.queued.take().unwrap_or_default();
        if note.load(Relaxed) != queued.0 || queued.0 == 0 {
            self.last_note.set(self.last_note.get().wrapping_add(2));
            *queued = (self.last_note.get(), Objects::default());
            note.store(queued.0, Relaxed);
        }
        call(&queued.1);
        self.queued.set(Some(queued));
        self.untidy.set(true);
    }

    /// Takes on telling this thread's event loop, if a publish will end before Python runs again.
    pub fn defer(&self, waker: &Arc<WakerState>) -> bool {
        if self.filling.get() {
            self.due
                .replace(Some(waker.clone()))
                .filter(|other| !Arc::ptr_eq(other, waker))
                .inspect(|other| other.raise());
            self.untidy.set(true);
        }
        self.filling.get()
    }

    /// Python code is about to run, and may run the event loop, so nothing can stay deferred.
    #[inline(always)]
    pub fn stop_deferring(&self) {
        self.filling.set(false);
        if self.untidy.get() {
            self.due.take().inspect(|waker| waker.raise());
        }
    }
}

/// Whether this thread is inside a callback.
#[pyfunction]
pub fn in_callback() -> bool {
    Local::get().depth.get() > 0
}

/// Says that the calling thread is the one that handles signals.
#[pyfunction]
pub fn set_main_thread() {
    *MAIN.lock() = Some(ThreadId::current());
}

/// Calls `attempt`, detached, until it gives a value or `timeout` passes. It waits for at most the
/// time that it is given. A signal handler's exception ends the wait.
pub fn wait<T: Send>(
    py: Python<'_>,
    timeout: Duration,
    attempt: impl Fn(Duration) -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    let start = Instant::now();
    let is_main = MAIN.lock().is_none_or(|main| main == ThreadId::current());
    loop {
        let left = timeout.saturating_sub(start.elapsed());
        let value = py.detach(|| attempt(if is_main { left.min(SIGNAL_INTERVAL) } else { left }));
        if value.is_some() || start.elapsed() >= timeout {
            return Ok(value);
        }
        py.check_signals()?;
    }
}
