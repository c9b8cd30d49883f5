//! The native objects that JavaScript holds, each by a number that is never used again.
//!
//! An external would do, but Node frees what it keeps for one only when the event loop turns, so a
//! program that opens and closes clients without yielding would grow.

use std::any::Any;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use hashbrown::HashMap;
use napi::sys::napi_env;

use super::js::{Js, Result, Value};
use crate::Error;

#[derive(Default)]
struct Objects {
    by_number: HashMap<usize, (napi_env, Rc<dyn Any>)>,
    last: usize,
}

thread_local! {
    /// It has no destructor, because `process.exit` would run that and wait for links to close.
    static OBJECTS: ManuallyDrop<RefCell<Objects>> = ManuallyDrop::default();
}

impl<'a> Js<'a> {
    /// Gives JavaScript an object, which is dropped when it is released or the thread ends.
    pub fn wrap<T: 'static>(self, object: T) -> Result<Value<'a>> {
        self.number(OBJECTS.with(|objects| {
            let Objects { by_number, last } = &mut *objects.borrow_mut();
            *last += 1;
            by_number.insert(*last, (self.raw(), Rc::new(object)));
            *last
        }))
    }

    /// What was wrapped, or [`Error::Closed`] once it has been released.
    #[inline]
    pub fn unwrap<T: 'static>(self, number: Value) -> Result<Rc<T>> {
        let number = self.to_whole(number)?;
        let object = OBJECTS.with(|objects| objects.borrow().by_number.get(&number).map(|(_, object)| object.clone()));
        Ok(object.ok_or(Error::Closed)?.downcast().map_err(|_| Error::Invalid)?)
    }

    /// Calls that are under way keep their share of the object.
    pub fn release(self, number: Value) -> Result<Value<'a>> {
        let number = self.to_whole(number)?;
        drop(OBJECTS.with(|objects| objects.borrow_mut().by_number.remove(&number)));
        self.undefined()
    }
}

/// Drops the objects of an engine that is ending.
pub fn release_all(env: napi_env) {
    let take =
        |objects: &RefCell<Objects>| objects.borrow_mut().by_number.extract_if(|_, (of, _)| *of == env).collect();
    drop::<Vec<_>>(OBJECTS.with(|objects| take(objects)));
}
