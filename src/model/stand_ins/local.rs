//! Thread-local values for the model's threads. Loom's own all vanish before any of their destructors
//! runs, whereas a thread's exit hook needs the values that came before it.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;

loom::thread_local! {
    /// By the address of the key, oldest first.
    static VALUES: RefCell<Vec<(usize, Rc<dyn Any>)>> = RefCell::default();
}

pub(crate) struct LocalKey<T>(pub fn() -> T);

impl<T: 'static> LocalKey<T> {
    pub fn with<R>(&'static self, with: impl FnOnce(&T) -> R) -> R {
        let key = std::ptr::from_ref(self).addr();
        let value = VALUES.with(|values| {
            let mut values = values.borrow_mut();
            let place = values.iter().position(|(other, _)| *other == key).unwrap_or_else(|| {
                values.push((key, Rc::new(self.0())));
                values.len() - 1
            });
            values[place].1.clone()
        });
        with(value.downcast_ref().expect("a key has one type"))
    }
}

/// Stands in for a pthread key: `end` runs after the destructors of the values made from now on.
pub(crate) fn at_thread_end(end: fn(usize), choose: impl FnOnce() -> usize) -> usize {
    struct End(fn(usize), usize);
    impl Drop for End {
        fn drop(&mut self) {
            self.0(self.1);
        }
    }
    let number = choose();
    VALUES.with(|values| values.borrow_mut().push((0, Rc::new(End(end, number)))));
    number
}

/// Drops the calling thread's values, newest first, as the C library does.
pub(crate) fn run_thread_destructors() {
    while let Some(value) = VALUES.with(|values| values.borrow_mut().pop()) {
        drop(value);
    }
}

macro_rules! model_local {
    ($(static $name:ident: $type:ty = $value:expr;)*) => {
        $(static $name: crate::model::stand_ins::LocalKey<$type> = crate::model::stand_ins::LocalKey(|| $value);)*
    };
}
pub(crate) use model_local;
