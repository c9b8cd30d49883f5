//! The base class of `libpubsub.Broker`: `publish`, which cannot afford a Python frame, and the plain queries.

use std::ffi::CString;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyTuple, PyType};

use super::args::{Bytes, duration, new_strs};
use super::backlog::Backlog;
use super::callback::Direct;
use super::decoder::Decoder;
use super::errors::OrRaise;
use super::handle::Handle;
use super::message::Value;
use super::object::Object;
use super::reader::raise;
use super::{context, greenlets};
use crate::Error;
use crate::ffi::bridge::{self, LinkState, PublishOptions, Published};

/// The timers of event loops and hubs do not all take any length.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[pyclass(frozen, subclass, module = "libpubsub._native")]
#[derive(Default)]
pub(super) struct BaseBroker {
    parts: OnceLock<(Arc<bridge::Backlog>, Py<Handle>)>,
    closed: AtomicBool,
}

impl BaseBroker {
    fn broker(&self, py: Python<'_>) -> PyResult<Arc<bridge::Broker>> {
        self.parts.get().ok_or(Error::Closed).or_raise(py)?.1.get().broker(py)
    }

    #[inline(always)]
    pub fn backlog(&self, py: Python<'_>) -> PyResult<&bridge::Backlog> {
        let parts = self.parts.get().filter(|_| !self.closed.load(Relaxed));
        parts.map(|(backlog, _)| &**backlog).ok_or(Error::Closed).or_raise(py)
    }

    #[inline(always)]
    pub fn send(
        &self,
        py: Python<'_>,
        channel: &Bytes<'_>,
        data: &Bytes<'_>,
        own: Option<Value>,
    ) -> PyResult<Published> {
        let own_only = own.as_ref().is_some_and(|own| !own.is_encoded);
        let direct = Direct::new(channel, data, own);
        let (backlog, local) = (self.backlog(py)?, direct.local);
        if own_only {
            return send_with(py, backlog, &direct, None, None);
        }
        if local.is_running() || data.memory(py).is_some() {
            return send_in_general(py, backlog, &direct);
        }
        let note = std::ptr::from_ref(&direct).expose_provenance();
        let count = local
            .run(
                py,
                true,
                #[inline(always)]
                || backlog.publish(channel.get(), data.get(), note, false),
            )?
            .or_raise(py)?;
        Ok(Published::Sent(count))
    }
}

/// PyO3's entry to [`BaseBroker::publish`].
static GENERAL_PUBLISH: OnceLock<ffi::PyCFunctionFastWithKeywords> = OnceLock::new();

/// `publish` for its usual arguments, which need none of PyO3's parsing and bookkeeping. Its rare paths
/// are [`known_to_pyo3`](super::object::known_to_pyo3).
///
/// # Safety
/// It is a method of a subclass of [`BaseBroker`], with `METH_FASTCALL` and `METH_KEYWORDS`.
unsafe extern "C" fn usual_publish(
    this: *mut PyObject,
    arguments: *const *mut PyObject,
    given: ffi::Py_ssize_t,
    keywords: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: the thread is attached, `this` is a `BaseBroker`, and Python lends the `given` arguments.
    unsafe {
        let py = Python::assume_attached();
        if given == 2 && keywords.is_null() && greenlets::is_absent(py) {
            let argument = |index| Borrowed::from_ptr(py, *arguments.add(index));
            let (broker, channel, data) = (Borrowed::from_ptr(py, this), argument(0), argument(1));
            if let (Some(channel), Some(data)) = (Bytes::exact_str(&channel), Bytes::exact(&data)) {
                return match broker.cast_unchecked::<BaseBroker>().get().send(py, &channel, &data, None) {
                    Ok(published) => ffi::PyLong_FromSize_t(count(published).unwrap_or_default()),
                    Err(error) => raise(py, error),
                };
            }
        }
        GENERAL_PUBLISH.get().expect("it was set first")(this, arguments, given, keywords)
    }
}

#[inline(never)]
fn send_in_general(py: Python<'_>, backlog: &bridge::Backlog, direct: &Direct<'_>) -> PyResult<Published> {
    send_with(py, backlog, direct, None, None)
}

/// A publish that may be nested, or may turn out not to be made.
#[inline(always)]
fn send_with(
    py: Python<'_>,
    backlog: &bridge::Backlog,
    direct: &Direct<'_>,
    trying: Option<(f64, bool)>,
    collector: Option<Bound<'_, PyAny>>,
) -> PyResult<Published> {
    let Direct { local, channel, data, objects, .. } = direct;
    let (note, queued_note) = (std::ptr::from_ref(direct).expose_provenance(), local.new_note());
    let own_only = objects.own.as_ref().is_some_and(|own| !own.is_encoded);
    let (trying_for, is_reader) = (trying.map(|it| duration(it.0)), trying.is_some_and(|it| it.1));
    let options = PublishOptions { is_reader, note, queued_note, nested: false, own_only, trying_for };
    let publish = || match data.memory(py).and_then(|memory| Some((memory, memory.loan()?))) {
        Some((memory, loan)) => {
            let published = backlog.publish_loan(channel.get(), loan, data.get().len(), options);
            published.inspect(|&published| _ = count(published).inspect(|_| memory.end()))
        }
        None => backlog.publish_with(channel.get(), data.get(), options),
    };
    let is_inside_a_run = local.is_running();
    // The note is kept before the run ends, since that may raise.
    local.run(py, true, || {
        let published = local.collecting(collector, publish).or_raise(py)?;
        if matches!(published, Published::Queued(_)) && is_inside_a_run {
            local.stop_deferring();
            let own = objects.own.as_ref().map(|own| own.clone_ref(py));
            local.keep_nested(queued_note, context::copy_current(py)?, own);
        } else if matches!(published, Published::NoRoom(_)) {
            backlog.tell_host();
        }
        Ok(published)
    })?
}

/// How many subscriptions a publish matched, or `None` if it was not made.
#[inline(always)]
pub(super) fn count(published: Published) -> Option<usize> {
    match published {
        Published::Sent(count) | Published::Queued(count) => Some(count),
        Published::NotOwn | Published::NoRoom(_) => None,
    }
}

#[pymethods]
impl BaseBroker {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    /// Gives a subclass `publish` as a method of its own. The interpreter has a quicker way to call one of those.
    #[classmethod]
    fn _adopt_publish(class: &Bound<'_, PyType>) -> PyResult<()> {
        let py = class.py();
        let method = Bound::new(py, Self::default())?.into_any().getattr("publish")?.cast_into::<PyCFunction>()?;
        let doc = format!("publish{}\n--\n\n{}", method.getattr("__text_signature__")?, method.getattr("__doc__")?);
        let ml_flags = ffi::METH_FASTCALL | ffi::METH_KEYWORDS;
        // SAFETY: both functions have the type that the flags say, and take any instance of the base class. The
        // definition is never freed.
        let own = unsafe {
            assert_eq!(ffi::PyCFunction_GetFlags(method.as_ptr()), ml_flags);
            let function = ffi::PyCFunction_GetFunction(method.as_ptr()).expect("it is a built-in method");
            GENERAL_PUBLISH
                .get_or_init(|| ffi::PyMethodDefPointer { PyCFunction: function }.PyCFunctionFastWithKeywords);
            let definition = Box::leak(Box::new(ffi::PyMethodDef {
                ml_name: c"publish".as_ptr(),
                ml_meth: ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: usual_publish },
                ml_flags,
                ml_doc: CString::new(doc)?.into_raw(),
            }));
            Bound::from_owned_ptr_or_err(py, ffi::PyDescr_NewMethod(class.as_type_ptr(), definition))?
        };
        class.setattr("publish", own)
    }

    fn _start(&self, backlog: &Backlog, handle: Py<Handle>) -> PyResult<()> {
        let parts = (backlog.inner.clone(), handle);
        self.parts.set(parts).map_err(|_| PyRuntimeError::new_err("the broker is already set up"))
    }

    fn _stop_publishing(&self) {
        self.closed.store(true, Relaxed);
    }

    /// Publish `data` (bytes, str, any buffer, a list of those, or a loan), and return how many subscriptions matched.
    ///
    /// On an embedded broker, the callbacks have run on this thread by the time it returns. Inside
    /// a callback, they run once the earlier messages have been delivered.
    fn publish(this: &Bound<'_, Self>, channel: &Bound<'_, PyAny>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let py = this.py();
        if let Some(publish) = greenlets::stand_in(py)? {
            return Object::call(py, publish, [this.as_any(), channel, data].map(Bound::as_unbound))?.extract(py);
        }
        let (channel, data) = (&Bytes::name(channel, "channel")?, &Bytes::payload_for(this, data)?);
        Ok(count(this.get().send(py, channel, data, None)?).unwrap_or_default())
    }

    /// Publishes, and gives the count. Having done nothing, it gives `None` if `own` has no bytes and somebody needs
    /// them, or as a float the seconds after which one who is `trying` should try again at the latest.
    ///
    /// `trying` is for how long the caller has tried, and whether it is itself a reader.
    /// `own` is a topic's decoder, its value, and whether `data` encodes that.
    fn _offer(
        this: &Bound<'_, Self>,
        channel: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        own: Option<(Bound<'_, Decoder>, Bound<'_, PyAny>, bool)>,
        trying: Option<(f64, bool)>,
        collector: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let (py, channel, data) = (channel.py(), &Bytes::name(channel, "channel")?, &Bytes::payload_for(this, data)?);
        let own = own.map(|(decoder, value, is_encoded)| decoder.get().value(&value, is_encoded));
        let direct = Direct::new(channel, data, own);
        match send_with(py, this.get().backlog(py)?, &direct, trying, collector)? {
            Published::NoRoom(retry_in) => retry_in.min(LONGEST_WAIT).as_secs_f64().into_py_any(py),
            published => count(published).into_py_any(py),
        }
    }

    /// What a publish would make of `data`, so that one that is tried several times copies it once.
    fn _settled(this: &Bound<'_, Self>, data: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        Ok(Bytes::payload_for(this, data)?.copy.map_or_else(|| data.clone().unbind(), Object::into_py))
    }

    /// The channels that have a subscriber, or those of them that match a Redis pattern.
    #[pyo3(signature = (pattern=None))]
    fn channels(&self, py: Python<'_>, pattern: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Py<PyAny>>> {
        let pattern = pattern.map(|pattern| Bytes::name(pattern, "pattern")).transpose()?;
        new_strs(py, self.broker(py)?.channels(pattern.as_ref().map(Bytes::get)))
    }

    /// How many clients are subscribed to the channel itself.
    fn numsub(&self, py: Python<'_>, channel: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.broker(py)?.numsub(Bytes::name(channel, "channel")?.get()).or_raise(py)
    }

    /// How many distinct patterns have a subscriber.
    fn numpat(&self, py: Python<'_>) -> PyResult<usize> {
        self.broker(py)?.numpat().or_raise(py)
    }

    /// How many members its bus has, itself included. That is 1 for an embedded broker, and None on Redis.
    #[getter]
    fn members(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.broker(py)?.members().or_raise(py)
    }

    /// "embedded", or for a broker that is on a bus or a server, "connected" or "disconnected".
    #[getter]
    fn status(&self, py: Python<'_>) -> PyResult<&'static str> {
        Ok(match self.broker(py)?.link_state() {
            LinkState::Embedded => "embedded",
            LinkState::Connected => "connected",
            LinkState::Disconnected => "disconnected",
        })
    }
}
