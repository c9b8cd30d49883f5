//! Stands in for the standard mutex. Unlike loom's, it can be a `static` that outlives a run.

use std::cell::{RefCell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::rc::{Rc, Weak};

type Gate = loom::sync::Mutex<()>;

loom::lazy_static! {
    /// Loom drops these as a run ends, so each run starts with new ones.
    static ref GATES: RefCell<Vec<Rc<Gate>>> = RefCell::default();
}

#[derive(Default)]
pub(crate) struct Mutex<T> {
    gate: RefCell<Weak<Gate>>,
    value: UnsafeCell<T>,
}

// SAFETY: all of a model's threads run on one real thread, and models take turns.
unsafe impl<T: Send> Send for Mutex<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub(crate) struct MutexGuard<'a, T> {
    value: &'a mut T,
    _held: loom::sync::MutexGuard<'a, ()>,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { gate: RefCell::new(Weak::new()), value: UnsafeCell::new(value) }
    }

    #[track_caller]
    pub fn lock(&self) -> std::sync::LockResult<MutexGuard<'_, T>> {
        if self.gate.borrow().strong_count() == 0 {
            let gate = Rc::default();
            self.gate.replace(Rc::downgrade(&gate));
            GATES.borrow_mut().push(gate);
        }
        // SAFETY: the gate lives until the run ends.
        let gate = unsafe { &*self.gate.borrow().as_ptr() };
        let _held = gate.lock().unwrap();
        // SAFETY: the gate is held.
        Ok(MutexGuard { value: unsafe { &mut *self.value.get() }, _held })
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}
