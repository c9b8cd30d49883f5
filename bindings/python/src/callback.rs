//! Giving a message to a Python callback.
//!
//! Invariant: a callback is called only inside a [`Local::run`], on an attached thread. A message's
//! note is then 0, or an odd number from [`Local::new_note`], or the address of the [`Direct`]
//! that the publish under way on this stack holds.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;

use super::args::{Bytes, new_data};
use super::context::{self, Caller};
use super::decoder::Decoder;
use super::message::{self, Format, Objects, Shared};
use super::object::{Kept, Object, Shortcut};
use super::thread::Local;
use crate::Message;

/// A tuple of arguments pays for itself in about this many calls.
const CALLS_BEFORE_TUPLE: usize = 3;

/// Where [`Objects::shared`] has a topic's value.
const VALUE: usize = 2;

/// A publish from Python, whose callbacks can be given the caller's own objects.
pub(super) struct Direct<'a> {
    pub local: &'a Local,
    pub channel: &'a Bytes<'a>,
    pub data: &'a Bytes<'a>,
    pub objects: Objects,
}

/// A client's function, and what becomes of its outcome.
pub(super) struct Callback {
    pub function: Kept,
    pub format: Format,
    /// A topic's handler has one, and is called with a value in place of the message.
    pub decoder: Option<Py<Decoder>>,
    /// `failed(exception, message)`. What it raises interrupts the publish.
    pub failed: Kept,
    /// `returned(value, message)`, for a value that may be awaitable.
    pub returned: Kept,
    /// The `Client`, for a collector.
    pub client: Kept,
}

/// One call of a callback.
#[derive(Clone, Copy)]
struct Call<'a> {
    caller: Caller<'a>,
    from: &'a Message,
    objects: &'a Objects,
    direct: Option<&'a Direct<'a>>,
}

/// # Safety
/// The message is being delivered to a [`Callback`], and the result is used only until that returns.
#[inline(always)]
unsafe fn direct_of<'a>(from: &Message) -> Option<&'a Direct<'a>> {
    let note = from.note.load(Relaxed);
    // SAFETY: by the invariant, an even note is 0 or the address of a `Direct` that outlives the delivery.
    if note % 2 == 1 { None } else { unsafe { std::ptr::with_exposed_provenance::<Direct<'a>>(note).as_ref() } }
}

/// The [`Shared::key`] of what a callback is given. `decoder` is 0 if it has none.
#[inline(always)]
fn key(decoder: usize, from: &Message) -> usize {
    if decoder == 0 { from.pattern().map_or(0, |pattern| pattern.as_ptr().addr()) } else { decoder }
}

impl Callback {
    /// Its index in [`Objects::shared`], and the key of its decoder or 0.
    #[inline(always)]
    fn place(&self) -> (usize, usize) {
        self.decoder.as_ref().map_or((self.format.decode.into(), 0), |decoder| (VALUE, decoder.get().key()))
    }

    /// The client's callback. It has its own copy of what a long fan-out reads, to save a cache line each.
    pub fn into_closure(self: Arc<Self>, py: Python<'_>) -> impl Fn(&Message) + Send + Sync + use<> {
        let (shortcut, (index, decoder)) = (Shortcut::to(self.function.bind(py)), self.place());
        // SAFETY: the thread is attached, and `self` owns the shortcut's object. Only this publish's
        // callbacks use `objects`, and they run one after another.
        move |from| unsafe {
            match direct_of(from).and_then(|direct| (*direct.objects.shared.get(index)?.get()).as_ref()) {
                Some(shared @ Shared { in_tuple: Some(arguments), .. }) if shared.key == key(decoder, from) => {
                    match shortcut.call(arguments) {
                        none if none == ffi::Py_None() => ffi::Py_DECREF(none),
                        result => self.settle_result(result, from, &shared.argument),
                    }
                }
                _ => self.deliver(from),
            }
        }
    }

    /// # Safety
    /// The thread is attached, and `result` is a new reference, or null with an exception set.
    #[inline(never)]
    unsafe fn settle_result(&self, result: *mut ffi::PyObject, from: &Message, argument: &Py<PyAny>) {
        // SAFETY: the contract is what both calls ask for.
        unsafe {
            let py = Python::assume_attached();
            self.settle(Caller(py, None), Object::from_result(py, result), from, Some(argument));
        }
    }

    #[inline(never)]
    fn deliver(&self, from: &Message) {
        // SAFETY: a callback is called on an attached thread, and `direct` does not outlive this delivery.
        let (py, direct) = unsafe { (Python::assume_attached(), direct_of(from)) };
        match direct {
            Some(to) => self.call(to.local, Call { caller: Caller(py, None), from, objects: &to.objects, direct }),
            None => self.deliver_queued(py, from),
        }
    }

    /// A nested publish has its publisher's context. Any other message that has waited gets an empty one.
    #[inline(never)]
    fn deliver_queued(&self, py: Python<'_>, from: &Message) {
        let local = Local::get();
        local.with_queued(&from.note, |objects, context| {
            let empty = (context.is_none() && !local.is_in_empty_context(py)).then(|| context::empty(py));
            match empty.transpose() {
                Ok(empty) => {
                    let caller = Caller(py, context.or(empty.as_deref()));
                    self.call(local, Call { caller, from, objects, direct: None });
                }
                Err(error) => self.fail(Caller(py, None), error, &py.None()),
            }
        });
    }

    #[inline(always)]
    fn call(&self, local: &Local, call: Call<'_>) {
        let (index, decoder) = self.place();
        // Whoever needs bytes that were never made is still inside `subscribe`, and is owed nothing.
        if call.objects.own.as_ref().is_some_and(|own| !own.is_encoded && own.decoder != decoder) {
            return;
        }
        local.stop_deferring();
        let is_collecting = local.is_collecting();
        let index = if is_collecting { self.format.decode.into() } else { index };
        // SAFETY: only this publish's callbacks use `objects`, and they run one after another.
        let shared = unsafe { &mut *call.objects.shared[index].get() };
        if is_collecting {
            return self.collect(local, call, shared);
        }
        let Call { caller, from, .. } = call;
        match self.prepare(call, key(decoder, from), shared) {
            Ok(argument) => self.settle(caller, caller.call(&self.function, argument), from, Some(argument)),
            Err(error) => self.settle(caller, Err(error), from, None),
        }
    }

    /// A collector is given the message even for a topic's handler, since `decode` may switch greenlets too.
    #[cold]
    fn collect(&self, local: &Local, call: Call<'_>, shared: &mut Option<Shared>) {
        let (py, key) = (call.caller.0, key(0, call.from));
        let made =
            shared.take().filter(|old| old.key == key).map_or_else(|| self.message(call), |old| Ok(old.argument));
        let collected = made.and_then(|argument| {
            let shared = shared.insert(Shared { argument, key, calls: 0, in_tuple: None });
            local.collect(py, &self.client, &shared.argument, call.from)
        });
        if let Err(error) = collected {
            self.fail(call.caller, error, &py.None());
        }
    }

    #[inline(always)]
    fn prepare<'s>(&self, call: Call<'_>, key: usize, shared: &'s mut Option<Shared>) -> PyResult<&'s Py<PyAny>> {
        if shared.as_ref().is_none_or(|old| old.key != key) {
            let argument = match &self.decoder {
                Some(decoder) => self.value(call, decoder.get())?,
                None => self.message(call)?,
            };
            *shared = Some(Shared { argument, key, calls: 0, in_tuple: None });
        }
        let shared = shared.as_mut().expect("it was filled");
        shared.calls += 1;
        if shared.calls >= CALLS_BEFORE_TUPLE && call.direct.is_some() {
            shared.in_tuple = Some(shared.argument.in_tuple(call.caller.0)?);
        }
        Ok(&shared.argument)
    }

    #[inline(always)]
    fn value(&self, call: Call<'_>, decoder: &Decoder) -> PyResult<Object> {
        match &call.objects.own {
            Some(own) if own.decoder == decoder.key() => Ok(own.object.bind(call.caller.0).clone().into()),
            _ => call.caller.call(&decoder.decode, self.data(call)?),
        }
    }

    #[inline(always)]
    fn data<'a>(&self, Call { caller, from, objects, direct }: Call<'a>) -> PyResult<&'a Py<PyAny>> {
        let own = direct.and_then(|Direct { data, .. }| match self.format.decode {
            true => data.as_str,
            false => data.as_bytes.or(data.copy.as_deref()),
        });
        let copy = &objects.data[usize::from(self.format.decode)];
        match own.or(copy.get().map(|copy| &**copy)) {
            Some(data) => Ok(data),
            None => new_data(caller.0, from.data(), self.format.decode).map(|data| &**copy.get_or_init(|| data)),
        }
    }

    #[inline(always)]
    fn message(&self, call: Call<'_>) -> PyResult<Object> {
        let (py, data, Format { channel, pattern, .. }) = (call.caller.0, self.data(call)?, &self.format);
        let pattern = call.from.pattern().map(|name| pattern.to_str(py, name)).transpose()?;
        match call.direct.and_then(|direct| direct.channel.as_str) {
            Some(own) => message::new(py, own, data, pattern.as_deref()),
            None => message::new(py, &*channel.to_str(py, call.from.channel())?, data, pattern.as_deref()),
        }
    }

    /// `argument` is what the function was called with, if it came to that.
    #[inline(always)]
    fn settle(&self, caller: Caller<'_>, outcome: PyResult<Object>, from: &Message, argument: Option<&Py<PyAny>>) {
        match outcome {
            Ok(value) if value.is_none(caller.0) => {}
            outcome => self.pass_on(caller, outcome, from, argument),
        }
    }

    #[inline(never)]
    fn pass_on(&self, caller: Caller<'_>, outcome: PyResult<Object>, from: &Message, argument: Option<&Py<PyAny>>) {
        let py = caller.0;
        if outcome.as_ref().is_ok_and(|value| !value.may_be_awaitable()) {
            return;
        }
        let made = self.decoder.as_ref().and_then(|_| self.format.copy(py, from).ok());
        let (none, argument) = (py.None(), argument.filter(|_| self.decoder.is_none()));
        let message = made.as_deref().or(argument).unwrap_or(&none);
        if let Err(error) = outcome.and_then(|value| caller.call_with_two(&self.returned, &value, message)) {
            self.fail(caller, error, message);
        }
    }

    #[cold]
    fn fail(&self, caller: Caller<'_>, error: PyErr, message: &Py<PyAny>) {
        let exception = Object::from(error.into_value(caller.0).into_bound(caller.0));
        if let Err(error) = caller.call_with_two(&self.failed, &exception, message) {
            Local::get().interrupt(caller.0, error);
        }
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.decoder)?;
        let objects = [&self.function, &self.failed, &self.returned, &self.client];
        objects.into_iter().try_for_each(|object| visit.call(&**object))
    }
}
