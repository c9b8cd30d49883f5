//! The functions that cross the table: each kind as an entry receives it, and as the bridge passes it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::{mem, ptr, slice};

use super::args::{FromC, IntoC, error_of};
use super::sized::{Growing, Stated};
use super::table::{Answered, HostFunctions, Thunk, VisitReceiver};
use super::types::*;
use crate::delivery::Host;
use crate::delivery::callback::{CallFn, Callback, UserData, abort_on_unwind};
use crate::delivery::transport::Completion;
use crate::{Error, Failure, Message, Result, Status};

/// A function, its data, and the data's destructor.
type Triple<F> = (F, *mut c_void, pubsub_destroy);

/// A function that may be missing. Its data is taken over, and so destroyed if anything fails.
impl<F> FromC<Triple<Option<F>>> for Option<(F, UserData)> {
    unsafe fn from_c((function, data, destroy): Triple<Option<F>>) -> Self {
        // SAFETY: data that comes with a destructor may be used on any thread.
        function.zip(Some(unsafe { UserData::new(data, destroy) }))
    }
}

/// Makes a call that takes over `data`. With no handle it reaches no table, so this destroys the data.
///
/// # Safety
/// `data` and `destroy` keep the call's contract.
pub(super) unsafe fn handing_over<H>(
    handle: *mut H,
    data: *mut c_void,
    destroy: pubsub_destroy,
    call: impl FnOnce() -> i64,
) -> c_int {
    if handle.is_null() {
        // SAFETY: data that comes with a destructor may be destroyed on any thread.
        drop(unsafe { UserData::new(data, destroy) });
        return Error::Invalid.code();
    }
    call() as c_int
}

fn triple<F>(function: F, data: UserData) -> Triple<F> {
    let (data, destroy) = data.into_raw();
    (function, data, destroy)
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("it has no NUL")
}

fn failure(code: i64, text: &[u8]) -> Failure {
    Failure::new(error_of(code), String::from_utf8_lossy(text))
}

// A client's callback

impl FromC<Triple<pubsub_callback>> for Result<Callback> {
    unsafe fn from_c(c: Triple<pubsub_callback>) -> Self {
        // SAFETY: the contract is the same. The two function types differ only in what they call the message's view.
        unsafe {
            let (call, data) = Option::<(_, UserData)>::from_c(c).ok_or(Error::Invalid)?;
            Ok(Callback { call: mem::transmute::<pubsub_callback, CallFn>(Some(call)), data })
        }
    }
}

impl IntoC<Triple<pubsub_callback>> for Callback {
    fn into_c(self) -> Triple<pubsub_callback> {
        // SAFETY: the two function types differ only in what they call the message's view.
        triple(unsafe { mem::transmute::<CallFn, pubsub_callback>(self.call) }, self.data)
    }
}

// The error hook

pub(super) type ErrorHook = Arc<dyn Fn(&Failure, Option<&Message>) + Send + Sync>;

impl FromC<Triple<pubsub_error_hook>> for Option<ErrorHook> {
    unsafe fn from_c(c: Triple<pubsub_error_hook>) -> Self {
        // SAFETY: the contract is the same, and lets any thread call the hook with its data.
        unsafe {
            let (hook, data) = Option::<(_, UserData)>::from_c(c)?;
            Some(Arc::new(move |failure: &Failure, message: Option<&Message>| {
                let (text, message) = (c_text(failure.text()), message.map_or(ptr::null(), Message::as_view));
                abort_on_unwind(|| hook(failure.error().code(), text.as_ptr(), message.cast(), data.pointer()));
            }))
        }
    }
}

impl<F: Fn(&Failure) + Send + Sync + 'static> IntoC<Triple<pubsub_error_hook>> for F {
    fn into_c(self) -> Triple<pubsub_error_hook> {
        /// # Safety
        /// It is called as [`pubsub_error_hook`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn call<F: Fn(&Failure)>(
            code: c_int,
            text: *const c_char,
            _: *const pubsub_message,
            hook: *mut c_void,
        ) {
            // SAFETY: the data is the box made below, and the text ends in a NUL.
            unsafe { (*hook.cast::<F>())(&failure(code.into(), CStr::from_ptr(text).to_bytes())) }
        }
        triple(Some(call::<F>), UserData::boxed(self))
    }
}

// The status hook

pub(super) type StatusHook = Arc<dyn Fn(Status, &str) + Send + Sync>;

pub(super) fn c_status(status: Status) -> c_int {
    match status {
        Status::Connected => PUBSUB_STATUS_CONNECTED,
        Status::Disconnected => PUBSUB_STATUS_DISCONNECTED,
    }
}

impl FromC<Triple<pubsub_status_hook>> for Option<StatusHook> {
    unsafe fn from_c(c: Triple<pubsub_status_hook>) -> Self {
        // SAFETY: the contract is the same, and lets any thread call the hook with its data.
        unsafe {
            let (hook, data) = Option::<(_, UserData)>::from_c(c)?;
            Some(Arc::new(move |status, cause: &str| {
                let cause = c_text(cause);
                abort_on_unwind(|| hook(c_status(status), cause.as_ptr(), data.pointer()));
            }))
        }
    }
}

impl<F: Fn(Status, &str) + Send + Sync + 'static> IntoC<Triple<pubsub_status_hook>> for F {
    fn into_c(self) -> Triple<pubsub_status_hook> {
        /// # Safety
        /// It is called as [`pubsub_status_hook`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn call<F: Fn(Status, &str)>(status: c_int, cause: *const c_char, hook: *mut c_void) {
            let status = match status {
                PUBSUB_STATUS_CONNECTED => Status::Connected,
                PUBSUB_STATUS_DISCONNECTED => Status::Disconnected,
                _ => return,
            };
            // SAFETY: the data is the box made below, and the cause ends in a NUL.
            unsafe { (*hook.cast::<F>())(status, &CStr::from_ptr(cause).to_string_lossy()) }
        }
        triple(Some(call::<F>), UserData::boxed(self))
    }
}

// A mailbox's waker

struct ForeignWaker(Thunk, UserData);

impl Wake for ForeignWaker {
    fn wake(self: Arc<Self>) {
        // SAFETY: the function was given with this data, for any thread.
        abort_on_unwind(|| unsafe { (self.0)(self.1.pointer()) });
    }
}

impl FromC<Triple<Option<Thunk>>> for Option<Waker> {
    unsafe fn from_c(c: Triple<Option<Thunk>>) -> Self {
        // SAFETY: the contract is the same.
        let (wake, data) = unsafe { Option::<(_, UserData)>::from_c(c) }?;
        Some(Arc::new(ForeignWaker(wake, data)).into())
    }
}

impl<F: Fn() + Send + Sync + 'static> IntoC<Triple<Option<Thunk>>> for F {
    fn into_c(self) -> Triple<Option<Thunk>> {
        /// # Safety
        /// It is called as [`Thunk`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn call<F: Fn()>(wake: *mut c_void) {
            // SAFETY: the data is the box made below.
            unsafe { (*wake.cast::<F>())() }
        }
        triple(Some(call::<F>), UserData::boxed(self))
    }
}

// Visitors

/// A caller's function and data, for the length of the call.
pub(super) struct Visitor<'a, F>(F, *mut c_void, PhantomData<&'a ()>);

impl<F> FromC<(F, *mut c_void)> for Visitor<'_, F> {
    unsafe fn from_c((visit, data): (F, *mut c_void)) -> Self {
        Self(visit, data, PhantomData)
    }
}

impl Visitor<'_, pubsub_visit> {
    /// Shows it each name until it says to stop, and returns how many it saw.
    pub fn list(&self, names: &[Vec<u8>]) -> Result<usize> {
        let visit = self.0.ok_or(Error::Invalid)?;
        // SAFETY: the function was given with this data.
        let stops =
            |name: &Vec<u8>| abort_on_unwind(|| unsafe { visit(name.as_ptr().cast(), name.len(), self.1) }) != 0;
        Ok(names.iter().position(stops).map_or(names.len(), |last| last + 1))
    }
}

/// Copies of the names that were visited, unless memory ran out.
pub(super) type Names = Result<Vec<Vec<u8>>>;

/// Makes a call that visits names.
pub(super) fn collect(call: impl FnOnce(&mut Names) -> i64) -> Names {
    let mut names = Ok(Vec::new());
    super::args::check(call(&mut names)).and(names)
}

impl IntoC<(pubsub_visit, *mut c_void)> for &mut Names {
    fn into_c(self) -> (pubsub_visit, *mut c_void) {
        /// # Safety
        /// It is called as [`pubsub_visit`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn push(name: *const c_char, len: usize, names: *mut c_void) -> c_int {
            // SAFETY: the data is the borrow passed below, and the name is valid for its length.
            let (all, name) = unsafe { (&mut *names.cast::<Names>(), slice::from_raw_parts(name.cast(), len)) };
            let (Ok(names), mut copy) = (&mut *all, Vec::new()) else { return 1 };
            if copy.try_reserve_exact(len).and(names.try_reserve(1)).is_ok() {
                copy.extend_from_slice(name);
                names.push(copy);
            } else {
                *all = Err(Error::OutOfMemory);
            }
            0
        }
        (Some(push), ptr::from_mut(self).cast())
    }
}

impl Visitor<'_, VisitReceiver> {
    /// Shows it one receiver: its callback's data, and the pattern that matched.
    pub fn show(&self, data: *mut c_void, pattern: Option<&[u8]>) {
        let (pattern, len) = pattern.into_c();
        // SAFETY: the function was given with this data.
        abort_on_unwind(|| unsafe { (self.0)(data, pattern, len, self.1) });
    }
}

/// Names a callback client among those whose callback has not been dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ClientId(pub(super) usize);

/// The receivers of a channel, in order, each with the pattern that matches.
pub(crate) type Route = Vec<(ClientId, Option<Vec<u8>>)>;

impl IntoC<(VisitReceiver, *mut c_void)> for &mut Route {
    fn into_c(self) -> (VisitReceiver, *mut c_void) {
        /// # Safety
        /// It is called as [`VisitReceiver`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn push(data: *mut c_void, pattern: *const u8, len: usize, route: *mut c_void) {
            // SAFETY: the visitor is the borrow passed below, and the pattern is null or valid for its length.
            unsafe {
                let pattern = (!pattern.is_null()).then(|| slice::from_raw_parts(pattern, len).to_vec());
                (*route.cast::<Route>()).push((ClientId(data.addr()), pattern));
            }
        }
        (push, ptr::from_mut(self).cast())
    }
}

// Whoever waits for an answer

/// Whether an entry is to wait for the answer, and what takes it.
pub(super) struct Asker(bool, Answered, *mut c_void);

impl FromC<(bool, Answered, *mut c_void)> for Asker {
    unsafe fn from_c((waits, answered, asker): (bool, Answered, *mut c_void)) -> Self {
        Self(waits, answered, asker)
    }
}

impl IntoC<(bool, Answered, *mut c_void)> for Asker {
    fn into_c(self) -> (bool, Answered, *mut c_void) {
        (self.0, self.1, self.2)
    }
}

impl Asker {
    /// Answers with `wait` if the caller waits, and else leaves that to `start`.
    pub fn answer(
        self,
        wait: impl FnOnce() -> Result<usize, Failure>,
        start: impl FnOnce(Completion),
    ) -> Result<usize> {
        let Self(waits, answered, asker) = self;
        // SAFETY: the function was given with this pointer, for one call: on any thread, unless the caller waits.
        let done = unsafe {
            let asker = UserData::new(asker, None);
            move |answer: Result<usize, Failure>| {
                let (code, text) = match &answer {
                    Ok(count) => (*count as i64, ""),
                    Err(failure) => (failure.error().code().into(), failure.text()),
                };
                abort_on_unwind(|| answered(asker.pointer(), code, text.as_ptr(), text.len()));
            }
        };
        if waits {
            done(wait())
        } else {
            start(Box::new(done))
        }
        Ok(0)
    }

    /// Makes a call that gives `done` a code and a text exactly once. One that fails leaves that to us.
    fn call<F: FnOnce(i64, &[u8])>(waits: bool, call: impl FnOnce(Self) -> i64, done: F) {
        /// # Safety
        /// It is called as [`Answered`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn answered<F: FnOnce(i64, &[u8])>(
            done: *mut c_void,
            code: i64,
            text: *const u8,
            len: usize,
        ) {
            // SAFETY: the data is the box made below, this is the one call, and the text is valid for its length.
            unsafe { Box::from_raw(done.cast::<F>())(code, slice::from_raw_parts(text, len)) }
        }
        let done = Box::into_raw(Box::new(done));
        let code = call(Self(waits, answered::<F>, done.cast()));
        if code < 0 {
            // SAFETY: a call that fails never answers, so the box is still ours.
            let done = unsafe { Box::from_raw(done) };
            done(code, error_of(code).text().to_bytes());
        }
    }

    /// Makes a call that waits, and gives its code and text.
    pub fn wait_for_code(call: impl FnOnce(Self) -> i64) -> (i64, String) {
        let mut answer = (0, String::new());
        Self::call(true, call, |code, text| answer = (code, String::from_utf8_lossy(text).into_owned()));
        answer
    }

    pub fn wait(call: impl FnOnce(Self) -> i64) -> Answer {
        let (code, text) = Self::wait_for_code(call);
        answer(code, text.as_bytes())
    }

    /// Makes a call that does not wait.
    pub fn then(call: impl FnOnce(Self) -> i64, done: impl FnOnce(Answer) + Send + 'static) {
        Self::call(false, call, move |code, text| done(answer(code, text)));
    }
}

pub(super) type Answer = Result<usize, Failure>;

fn answer(code: i64, text: &[u8]) -> Answer {
    usize::try_from(code).map_err(|_| failure(code, text))
}

// The host of a backlog

impl Growing for HostFunctions {
    const FIRST_SIZE: usize = mem::offset_of!(Self, destroy) + size_of::<Thunk>();
}

/// A host's functions, and the data that they take.
pub(super) struct ForeignHost(HostFunctions, UserData);

impl FromC<(*const HostFunctions, *mut c_void)> for Result<ForeignHost> {
    unsafe fn from_c((functions, host): (*const HostFunctions, *mut c_void)) -> Self {
        // SAFETY: the contract is the same, and the data comes with a destructor.
        unsafe {
            // A newer host's further functions are offers, which this copy may pass over.
            let (functions, _) = Stated::from_c(functions).split()?;
            Ok(ForeignHost(functions, UserData::new(host, Some(functions.destroy))))
        }
    }
}

impl Host for ForeignHost {
    fn wake(&self) {
        // SAFETY: the functions were given with this data, for any thread.
        abort_on_unwind(|| unsafe { (self.0.wake)(self.1.pointer()) });
    }

    fn report(&self, failure: &Failure, again: bool) {
        let (code, text) = (failure.error().code(), failure.text());
        // SAFETY: the functions were given with this data, for any thread.
        abort_on_unwind(|| unsafe { (self.0.report)(self.1.pointer(), code, text.as_ptr(), text.len(), again) });
    }

    fn sleep(&self, mut sleep: &mut (dyn FnMut() + Send)) -> bool {
        /// # Safety
        /// It is called as [`Thunk`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn call(sleep: *mut c_void) {
            // SAFETY: the data is the borrow passed below.
            unsafe { (*sleep.cast::<&mut dyn FnMut()>())() }
        }
        let mut sleep: &mut dyn FnMut() = &mut sleep;
        // SAFETY: the functions were given with this data, for any thread.
        abort_on_unwind(|| unsafe { (self.0.sleep)(self.1.pointer(), call, (&raw mut sleep).cast()) })
    }
}

/// A host of this copy, on its way to a backlog of any copy.
pub(super) struct OwnHost<H>(pub H);

impl<H: Host + 'static> IntoC<(*const HostFunctions, *mut c_void)> for OwnHost<H> {
    fn into_c(self) -> (*const HostFunctions, *mut c_void) {
        /// # Safety
        /// It is called as [`HostFunctions`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn wake<H: Host>(host: *mut c_void) {
            // SAFETY: the data is the box made below.
            unsafe { &*host.cast::<H>() }.wake();
        }
        /// # Safety
        /// It is called as [`HostFunctions`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn report<H: Host>(
            host: *mut c_void,
            code: c_int,
            text: *const u8,
            len: usize,
            again: bool,
        ) {
            // SAFETY: the data is the box made below, and the text is valid for its length.
            unsafe { (*host.cast::<H>()).report(&failure(code.into(), slice::from_raw_parts(text, len)), again) }
        }
        /// # Safety
        /// It is called as [`HostFunctions`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn sleep<H: Host>(host: *mut c_void, sleep: Thunk, argument: *mut c_void) -> bool {
            let argument = argument.expose_provenance();
            // SAFETY: the data is the box made below, and the function was given with its argument.
            unsafe { (*host.cast::<H>()).sleep(&mut move || sleep(ptr::with_exposed_provenance_mut(argument))) }
        }
        /// # Safety
        /// It is called as [`HostFunctions`] says, with the data passed below, while that lives.
        unsafe extern "C-unwind" fn destroy<H>(host: *mut c_void) {
            // SAFETY: the data is the box made below, and this is the last call.
            let host = unsafe { Box::from_raw(host.cast::<H>()) };
            // A destructor's panic has been printed, and must not unwind into another copy.
            drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(host))));
        }
        let functions: &'static HostFunctions = &const {
            let size = size_of::<HostFunctions>();
            HostFunctions { size, wake: wake::<H>, report: report::<H>, sleep: sleep::<H>, destroy: destroy::<H> }
        };
        (functions, Box::into_raw(Box::new(self.0)).cast())
    }
}
