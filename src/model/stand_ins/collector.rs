//! Stands in for seize. It frees each value at the first moment that seize would be allowed to: when
//! the last of the guards that were active at its retirement has gone.

use std::rc::Rc;

use loom::sync::Mutex;

/// The lock orders guards and retirements only among themselves. A fence, as in seize, would also
/// do the work of the teardown's own fences, and hide the loss of one.
pub(crate) struct Collector(Mutex<Guards>);

/// For each guard ever made, what it holds up, or `None` once it has gone.
type Guards = Vec<Option<Vec<Rc<Retired>>>>;

type Free<T> = unsafe fn(*mut T, &Collector);

struct Retired(Box<dyn FnOnce(&Collector)>);

impl Collector {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn batch_size(self, _: usize) -> Self {
        self
    }

    pub fn enter(&self) -> LocalGuard<'_> {
        let mut guards = self.0.lock().unwrap();
        guards.push(Some(Vec::new()));
        LocalGuard { collector: self, number: guards.len() - 1 }
    }

    pub fn enter_owned(&self) -> OwnedGuard<'_> {
        self.enter()
    }

    pub unsafe fn retire<T>(&self, value: *mut T, free: Free<T>) {
        // SAFETY: by the caller, and `release` runs this only once no guard holds it up.
        let free: Box<dyn FnOnce(&Self) + '_> = Box::new(move |collector| unsafe { free(value, collector) });
        // SAFETY: only the lifetime changes, and the library retires nothing that borrows.
        let retired = Rc::new(unsafe { std::mem::transmute::<Box<dyn FnOnce(&Self) + '_>, Retired>(free) });
        self.0.lock().unwrap().iter_mut().flatten().for_each(|held| held.push(retired.clone()));
        self.release(retired);
    }

    fn release(&self, retired: Rc<Retired>) {
        if let Some(Retired(free)) = Rc::into_inner(retired) {
            free(self);
        }
    }
}

pub(crate) struct LocalGuard<'a> {
    collector: &'a Collector,
    number: usize,
}

pub(crate) type OwnedGuard<'a> = LocalGuard<'a>;

impl Drop for LocalGuard<'_> {
    fn drop(&mut self) {
        let held = self.collector.0.lock().unwrap()[self.number].take();
        held.into_iter().flatten().for_each(|retired| self.collector.release(retired));
    }
}

pub(crate) trait Guard {
    unsafe fn defer_retire<T>(&self, value: *mut T, free: Free<T>);

    fn flush(&self) {}
}

impl Guard for LocalGuard<'_> {
    unsafe fn defer_retire<T>(&self, value: *mut T, free: Free<T>) {
        // SAFETY: by the caller.
        unsafe { self.collector.retire(value, free) }
    }
}

pub(crate) unsafe fn boxed<T>(value: *mut T, _: &Collector) {
    // SAFETY: by the caller.
    drop(unsafe { Box::from_raw(value) });
}
