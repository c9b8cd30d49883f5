//! Giving a message to a Python callback.
//!
//! Invariant: a callback is called only inside a [`Local::run`], on an attached thread. A message's
//! note is then 0, or an odd number from [`Local::new_note`], or the address of the [`Direct`]
//! that the publish under way on this stack holds.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;

use super::args::{Bytes, new_data};
use super::bell::PROGRESS;
use super::context::{self, Caller};
use super::decoder::Decoder;
use super::message::{self, Format, Objects, Shared, Value};
use super::object::{self, Kept, Object, known_to_pyo3};
use super::thread::Local;
use crate::Message;

/// Where [`Objects::shared`] has a topic's value.
const VALUE: usize = 2;

/// A publish from Python, whose callbacks can be given the caller's own objects.
pub(super) struct Direct<'a> {
    pub local: &'a Local,
    pub channel: &'a Bytes<'a>,
    pub data: &'a Bytes<'a>,
    pub objects: Objects,
    last: Cell<LastCall>,
}

impl<'a> Direct<'a> {
    #[inline(always)]
    pub fn new(channel: &'a Bytes<'a>, data: &'a Bytes<'a>, own: Option<Value>) -> Self {
        let last = Cell::new(LastCall { form: 0, pattern: 0, argument: std::ptr::null_mut() });
        Self { objects: Objects { own, ..Objects::default() }, local: Local::get(), channel, data, last }
    }
}

/// What a publish's last callback was given. The next is usually alike, and then needs nothing else.
#[derive(Clone, Copy)]
struct LastCall {
    /// That callback's [`form`](Callback::form), or 0 if none has been called.
    form: usize,
    /// The address of its pattern.
    pattern: usize,
    /// It is in [`Objects::shared`], which changes only for the next call.
    argument: *mut ffi::PyObject,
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

/// The core drops a closed client's callback as its last call returns, which `close` may be waiting for.
impl Drop for Callback {
    fn drop(&mut self) {
        PROGRESS.ring();
    }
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

    /// The same for callbacks that are given the same argument, if the pattern is the same too. It is never 0.
    #[inline(always)]
    fn form(&self) -> usize {
        self.decoder.as_ref().map_or(1 + usize::from(self.format.decode), |decoder| decoder.get().key())
    }

    /// The client's callback. It has its own copy of what a long fan-out reads, to save a cache line each.
    pub fn into_closure(self: Arc<Self>) -> impl Fn(&Message) + Send + Sync + use<> {
        let (function, form) = (self.function.as_ptr().expose_provenance(), self.form());
        // SAFETY: the thread is attached, `self` owns the function, and the publish's `objects` own the last argument.
        move |from| unsafe {
            match direct_of(from).map(|direct| direct.last.get()) {
                Some(last) if last.form == form && last.pattern == key(0, from) => {
                    match object::call(std::ptr::with_exposed_provenance_mut(function), [last.argument]) {
                        none if none == ffi::Py_None() => object::release(none),
                        result => self.settle_result(result, from, last.argument),
                    }
                }
                _ => self.deliver(from),
            }
        }
    }

    /// # Safety
    /// The thread is attached, and `argument` is live, and `result` is a new reference, or null with an exception set.
    #[inline(never)]
    unsafe fn settle_result(&self, result: *mut ffi::PyObject, from: &Message, argument: *mut ffi::PyObject) {
        // SAFETY: the contract is what these calls ask for.
        unsafe {
            let py = Python::assume_attached();
            let argument = Borrowed::from_ptr(py, argument);
            self.settle(Caller(py, None), Object::from_result(py, result), from, Some(argument.as_unbound()));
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
        if from.gap().is_some() {
            let tell = |count: Object| match local.is_collecting() {
                true => local.collect(py, &self.client, &count, from),
                false => message::tell_gap(self.client.bind(py), &count),
            };
            return message::missed(py, from).and_then(tell).unwrap_or_else(|error| local.interrupt(py, error));
        }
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
            Ok(argument) => {
                if let Some(direct) = call.direct {
                    direct.last.set(LastCall { form: self.form(), pattern: key(0, from), argument: argument.as_ptr() });
                }
                self.settle(caller, caller.call(&self.function, argument), from, Some(argument));
            }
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
            let shared = shared.insert(Shared { argument, key });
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
            *shared = Some(Shared { argument, key });
        }
        Ok(&shared.as_ref().expect("it was filled").argument)
    }

    #[inline(always)]
    fn value(&self, call: Call<'_>, decoder: &Decoder) -> PyResult<Object> {
        match &call.objects.own {
            Some(own) if own.decoder == decoder.key() => Ok(Object::share(call.caller.0, &own.object)),
            _ if decoder.takes_message => call.caller.call(&decoder.decode, &*self.message(call)?),
            _ => call.caller.call(&decoder.decode, self.data(call)?),
        }
    }

    #[inline(always)]
    fn data<'a>(&self, Call { caller, from, objects, direct }: Call<'a>) -> PyResult<&'a Py<PyAny>> {
        let own = direct.and_then(|Direct { data, .. }| match self.format.decode {
            true => data.as_str,
            false => data.as_bytes.or_else(|| data.copy.as_deref().filter(|_| data.memory(caller.0).is_none())),
        });
        let copy = &objects.data[usize::from(self.format.decode)];
        match own.or(copy.get().map(|copy| &**copy)) {
            Some(data) => Ok(data),
            None => new_data(caller.0, from.data(), self.format.decode).map(|data| &**copy.get_or_init(|| data)),
        }
    }

    #[inline(always)]
    fn message(&self, call: Call<'_>) -> PyResult<Object> {
        if self.format.is_to_be_held(call.from) && call.direct.is_none_or(|it| it.data.memory(call.caller.0).is_some())
        {
            return self.format.copy(call.caller.0, call.from);
        }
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
        known_to_pyo3(py, || {
            let made = self.decoder.as_ref().and_then(|_| self.format.copy(py, from).ok());
            let (none, argument) = (py.None(), argument.filter(|_| self.decoder.is_none()));
            let message = made.as_deref().or(argument).unwrap_or(&none);
            if let Err(error) = outcome.and_then(|value| caller.call_with_two(&self.returned, &value, message)) {
                self.fail(caller, error, message);
            }
        });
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
