//! What one thread keeps while it runs callbacks, and how a thread waits.
//!
//! Invariant: [`Local`] holds objects only during a [`run`](Local::run), and never points into the
//! stack, which a greenlet may swap out in any callback.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;

use super::errors::tell_owner;
use super::message::{Objects, Value};
use super::object::{Object, known_to_pyo3};
use super::waker::WakerState;
use crate::ffi::bridge::{Lock, ThreadId};
use crate::{Failure, Message};

/// The main thread looks for Ctrl-C this often while it waits.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

static MAIN: Lock<Option<ThreadId>> = Lock::new(None);

/// A message that has waited, while it is being delivered.
#[derive(Default)]
struct Queued {
    note: usize,
    /// That of the run that delivers it.
    depth: usize,
    objects: Objects,
    /// The publisher's, if it was a nested publish from Python.
    context: Option<Object>,
}

pub(super) struct Local {
    depth: Cell<usize>,
    /// Whether one of the next five fields may need attention when a run ends.
    untidy: Cell<bool>,
    /// What the innermost run raises once its callbacks are over.
    interrupt: Cell<Option<Object>>,
    queued: Cell<Option<Box<Queued>>>,
    /// The context and the value of each nested publish whose turn has not come, by its note.
    nested: RefCell<BTreeMap<usize, (Object, Option<Value>)>>,
    /// What the run has yet to [tell](tell_owner), each with its owner's key.
    untold: RefCell<Vec<(u64, Option<Failure>)>>,
    /// This thread's own event loop, which the publish under way has something for.
    due: Cell<Option<Arc<WakerState>>>,
    /// Whether a publish is under way and has yet to run Python code.
    filling: Cell<bool>,
    last_note: Cell<usize>,
    /// The context that a drain runs in, which was empty when it began.
    drain_context: RefCell<Option<Object>>,
    /// `collector(client, message, note)`, which is called in place of each callback.
    collector: RefCell<Option<Object>>,
}

thread_local! {
    static LOCAL: ManuallyDrop<Local> = const {
        ManuallyDrop::new(Local {
            depth: Cell::new(0),
            untidy: Cell::new(false),
            interrupt: Cell::new(None),
            queued: Cell::new(None),
            untold: RefCell::new(Vec::new()),
            due: Cell::new(None),
            filling: Cell::new(false),
            nested: RefCell::new(BTreeMap::new()),
            last_note: Cell::new(1),
            drain_context: RefCell::new(None),
            collector: RefCell::new(None),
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
        known_to_pyo3(py, || {
            self.untidy.set(self.is_running());
            let interrupt = self.interrupt.replace(outer);
            if !self.is_running() {
                self.queued.take();
                self.nested.take();
            }
            let answered = self.due.take().map_or(Ok(()), |waker| waker.answer_now(py));
            let reported = self.tell_owners(py);
            interrupt.map_or(answered.and(reported), |interrupt| Err(PyErr::from_value(interrupt.bind(py).clone())))
        })
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.depth.get() > 0
    }

    /// Keeps an exception for the run to raise. The first one stands, unless a later one asks the program to stop.
    #[cold]
    pub fn interrupt(&self, py: Python<'_>, error: PyErr) {
        let is_stop = |exception: &Object| {
            exception.bind(py).is_instance_of::<PyKeyboardInterrupt>()
                || exception.bind(py).is_instance_of::<PySystemExit>()
        };
        let new = Object::from(error.into_value(py).into_bound(py));
        self.interrupt.set(self.interrupt.take().filter(|old| is_stop(old) || !is_stop(&new)).or(Some(new)));
        self.untidy.set(true);
    }

    pub fn tell_owners(&self, py: Python<'_>) -> PyResult<()> {
        self.untold.take().iter().map(|(owner, loss)| tell_owner(py, *owner, loss.as_ref())).fold(Ok(()), Result::and)
    }

    /// Takes on telling an owner when the run ends or waits, if there is a run.
    pub fn take_on_telling(&self, owner: u64, loss: Option<&Failure>) -> bool {
        if self.is_running() {
            self.untold.borrow_mut().push((owner, loss.cloned()));
            self.untidy.set(true);
        }
        self.is_running()
    }

    /// An odd number that no other message on this thread has.
    #[inline(always)]
    pub fn new_note(&self) -> usize {
        self.last_note.set(self.last_note.get().wrapping_add(2));
        self.last_note.get()
    }

    /// It differs after each queued message.
    pub fn last_note(&self) -> usize {
        self.last_note.get()
    }

    /// Keeps what the callbacks of a nested publish will need.
    pub fn keep_nested(&self, note: usize, context: Object, value: Option<Value>) {
        self.nested.borrow_mut().insert(note, (context, value));
        self.untidy.set(true);
    }

    /// Lends `call` the objects and the context of the queued message that has `note`, which this may set.
    /// They are out of reach of any run inside the call.
    #[inline(always)]
    pub fn with_queued(&self, note: &AtomicUsize, call: impl FnOnce(&Objects, Option<&Py<PyAny>>)) {
        let mut queued = self.queued.take().unwrap_or_default();
        if note.load(Relaxed) == 0 && queued.context.is_none() {
            // The next of a stream, for which nothing was kept.
            (queued.note, queued.depth, queued.objects) = (self.new_note(), self.depth.get(), Objects::default());
            note.store(queued.note, Relaxed);
        } else if note.load(Relaxed) != queued.note || queued.note == 0 {
            let (context, own) = self.nested.borrow_mut().remove(&note.load(Relaxed)).unzip();
            let objects = Objects { own: own.flatten(), ..Objects::default() };
            let new = Queued { note: self.new_note(), depth: self.depth.get(), objects, context };
            let mut old = std::mem::replace(&mut *queued, new);
            note.store(queued.note, Relaxed);
            // This run began between two callbacks of an outer run's message, which the later ones still need.
            if let Some(context) = old.context.take().filter(|_| old.depth < queued.depth) {
                self.keep_nested(old.note, context, old.objects.own.take());
            }
        }
        call(&queued.objects, queued.context.as_deref());
        self.queued.set(Some(queued));
        self.untidy.set(true);
    }

    /// Makes the call of a drain that runs in `context`, which is empty.
    pub fn draining<R>(&self, context: Object, call: impl FnOnce() -> R) -> R {
        let outer = self.drain_context.replace(Some(context));
        let result = call();
        self.drain_context.replace(outer);
        result
    }

    /// Whether the innermost run is a drain, none of whose callbacks has left a variable set.
    #[inline(always)]
    pub fn is_in_empty_context(&self, py: Python<'_>) -> bool {
        let context = self.drain_context.borrow();
        self.depth.get() == 1 && context.as_ref().is_some_and(|context| matches!(context.bind(py).len(), Ok(0)))
    }

    /// Makes a call whose callbacks are not run but given to `collector`, if there is one.
    #[inline(always)]
    pub fn collecting<R>(&self, collector: Option<Bound<'_, PyAny>>, call: impl FnOnce() -> R) -> R {
        let Some(collector) = collector else { return call() };
        let outer = self.collector.replace(Some(collector.into()));
        let result = call();
        self.collector.replace(outer);
        result
    }

    #[inline(always)]
    pub fn is_collecting(&self) -> bool {
        self.collector.borrow().is_some()
    }

    pub fn collect(&self, py: Python<'_>, client: &Py<PyAny>, message: &Py<PyAny>, from: &Message) -> PyResult<()> {
        let collector = self.collector.borrow().as_ref().map(|collector| Object::from(collector.bind(py).clone()));
        let note = from.note.load(Relaxed).into_pyobject(py)?.into_any();
        collector
            .map_or(Ok(()), |collector| Object::call(py, &collector, [client, message, note.as_unbound()]).map(drop))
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
    Local::get().is_running()
}

/// Names the calling thread among those that are running, whoever has patched `threading`.
#[pyfunction]
pub fn thread_key() -> usize {
    std::ptr::from_ref(Local::get()).addr()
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
        let slice = if is_main { left.min(SIGNAL_INTERVAL) } else { left };
        let value = py.detach(|| attempt(slice));
        // The time can pass between two attempts, as when the process is stopped. The last word is still an attempt's.
        if value.is_some() || slice == left {
            return Ok(value);
        }
        py.check_signals()?;
    }
}
