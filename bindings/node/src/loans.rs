//! `Buffer`s over the core's own memory: loans, and large payloads that are received with no copy.
//!
//! Invariant: such memory is freed only once the `Buffer` that has it has been collected.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ptr::{NonNull, null_mut};
use std::rc::{Rc, Weak};

use napi::sys;

use super::dispatcher::Dispatcher;
use super::js::{Function, Js, Result, Value, check, drop_box, functions, output};
use crate::ffi::bridge::{Broker, Loan};
use crate::{Error, Message, OwnedMessage};

pub const FUNCTIONS: &[Function] = functions! {
    c"newLoan" => new,
    c"endLoan" => end,
    c"newEndedLoans" => |js, []| js.wrap(Ended::default()),
    c"joinInLoan" => join,
};

/// A smaller payload is cheaper to copy than to lend. `loans.js` has it too.
const LARGE: usize = 64 << 10;
/// Finalizers run only when the event loop turns, so past this much a thread's payloads are copies, which need none.
const MOST_HELD: usize = 256 << 20;

thread_local! {
    static HELD: Cell<usize> = const { Cell::new(0) };
}

/// A loan that JavaScript may write, until it is taken out.
type Open = Rc<Cell<Option<Loan>>>;
/// A loan that JavaScript can no longer reach, and how much of it is to be published.
pub type Filled = (Loan, usize);

/// What the *keeper* of an ended loan owns. That is a second `Buffer` over its memory, which no script can reach.
type Kept = Cell<Option<Rc<Filled>>>;

/// A weak reference to each keeper, oldest first. Finalizers run only when the event loop turns, so a loop that never
/// yields gets its memory back through these.
#[derive(Default)]
struct Ended(RefCell<VecDeque<(sys::napi_ref, Weak<Kept>)>>);

impl Ended {
    /// Frees the loans whose keepers have been collected, up to the first that has not. That one goes to the back.
    fn sweep(&self, js: Js) -> Result<()> {
        let mut all = self.0.borrow_mut();
        while let Some((keeper, kept)) = all.pop_front() {
            // SAFETY: the reference is this engine's, and is deleted only here.
            unsafe {
                if !output(|out| sys::napi_get_reference_value(js.raw(), keeper, out))?.is_null() {
                    all.push_back((keeper, kept));
                    break;
                }
                check(sys::napi_delete_reference(js.raw(), keeper))?;
            }
            drop(kept.upgrade().map(|kept| kept.take()));
        }
        Ok(())
    }
}

struct Held(OwnedMessage);

impl Drop for Held {
    fn drop(&mut self) {
        HELD.set(HELD.get() - self.0.data().len());
    }
}

impl<'a> Js<'a> {
    /// # Safety
    /// `bytes` are the script's alone to read and write, until `owner` is dropped or the `Buffer` is detached.
    unsafe fn external_buffer<T>(self, bytes: NonNull<[u8]>, owner: T) -> Result<Value<'a>> {
        let (start, owner) = (bytes.as_ptr().cast(), Box::into_raw(Box::new(owner)).cast());
        // SAFETY: the buffer takes over the box if it is made.
        unsafe {
            // V8 looks whether young buffers are worth collecting only when it allocates one itself.
            let _ = self.make(|env, out| sys::napi_create_arraybuffer(env, 1, null_mut(), out));
            let create = sys::napi_create_external_buffer;
            let made = self.make(|env, out| create(env, bytes.len(), start, Some(drop_box::<T>), owner, out));
            made.inspect_err(|_| drop_box::<T>(self.raw(), start, owner))
        }
    }

    /// As [`payload`](Self::payload), but large bytes are not copied.
    ///
    /// # Safety
    /// It is an owned message or one that a drain has lent, and its payload is not read again.
    #[inline]
    pub unsafe fn take_payload(self, message: &Message, as_bytes: bool) -> Result<Value<'a>> {
        let len = message.data().len();
        if as_bytes
            && len >= LARGE
            && message.shares_payload()
            && HELD.get() < MOST_HELD
            // SAFETY: the contract is the same.
            && let Ok(message) = unsafe { message.take_writable() }
        {
            HELD.set(HELD.get() + len);
            // SAFETY: the payload is writable, and nobody else sees it.
            return unsafe { self.external_buffer(message.data().into(), Held(message)) };
        }
        self.payload(message.data(), as_bytes)
    }
}

/// The `Buffer`, and the number by which it is ended.
fn new<'a>(js: Js<'a>, [handle, size, ended]: [Value<'a>; 3]) -> Result<Value<'a>> {
    js.unwrap::<Ended>(ended)?.sweep(js)?;
    let loan = js.unwrap::<Broker>(handle)?.loan(js.to_usize(size)?)?;
    let (bytes, open) = (loan.bytes(), Open::new(Some(loan).into()));
    // SAFETY: the bytes last as long as the loan, which leaves `open` only in `end`.
    js.array([unsafe { js.external_buffer(bytes, open.clone()) }, js.wrap(open)])
}

/// Detaches a loan's `ArrayBuffer`, and gives the number of a [`Filled`] and its keeper.
fn end<'a>(js: Js<'a>, [open, array_buffer, used, ended]: [Value<'a>; 4]) -> Result<Value<'a>> {
    // SAFETY: both calls take only a value.
    unsafe {
        // Its memory has been transferred to another buffer, which goes on using it.
        if output(|out| sys::napi_is_detached_arraybuffer(js.raw(), array_buffer.raw(), out))? {
            return Err(Error::Invalid.into());
        }
        check(sys::napi_detach_arraybuffer(js.raw(), array_buffer.raw()))?;
    }
    let loan = js.unwrap::<Open>(open)?.take().ok_or(Error::Invalid)?;
    let (bytes, filled) = (loan.bytes(), js.wrap::<Filled>((loan, js.to_usize(used)?))?);
    let kept = Rc::new(Kept::new(Some(js.unwrap(filled)?)));
    // SAFETY: the bytes last as long as the keeper, which JavaScript neither reads nor writes.
    let (keeper, weak) = unsafe {
        let keeper = js.external_buffer(bytes, kept.clone())?;
        (keeper, output(|out| sys::napi_create_reference(js.raw(), keeper.raw(), 0, out))?)
    };
    js.unwrap::<Ended>(ended)?.0.borrow_mut().push_back((weak, Rc::downgrade(&kept)));
    js.array([Ok(filled), Ok(keeper)])
}

/// Copies `Uint8Array`s of `size` bytes in all, and gives the number of a [`Filled`].
fn join<'a>(js: Js<'a>, [dispatcher, parts, size]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let loan = js.unwrap::<Dispatcher>(dispatcher)?.backlog.loan(js.to_usize(size)?)?;
    // SAFETY: the loan is new, so nobody else has its bytes.
    let mut rest = unsafe { loan.bytes().as_mut() };
    for part in js.items(parts)? {
        js.fill(part?, |part| rest.split_off_mut(..part.len()).map(|place| place.copy_from_slice(part)))?
            .ok_or(Error::Invalid)?;
    }
    let used = loan.bytes().len() - rest.len();
    js.wrap::<Filled>((loan, used))
}
