//! Checks C's arguments and turns them into Rust's. Every function trusts a pointer that is not null.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::time::Duration;

use super::table::{self, Handle};
use super::types::*;
use crate::delivery::callback::{CallFn, Callback, UserData, abort_on_unwind};
use crate::ground::limits::Limit;
use crate::ground::rare;
use crate::routes::Kind;
use crate::{Error, Failure, MailboxOptions, Overflow, Result};

/// What a handle holds. The table that led here says that it is this copy's, and not null.
#[inline(always)]
pub(super) unsafe fn own<'a, T>(handle: *mut impl Sized) -> &'a T {
    // SAFETY: by the caller.
    unsafe { &(*handle.cast::<Handle<T>>()).value }
}

/// The length is checked first, so an absurd one is never made into a slice.
#[inline(always)]
pub(super) unsafe fn bytes<'a>(pointer: *const u8, len: usize, limit: Limit) -> Result<&'a [u8]> {
    if pointer.is_null() {
        rare();
        return if len == 0 { Ok(c"".to_bytes()) } else { Err(Error::Invalid) };
    }
    limit.check(len)?;
    // SAFETY: by the caller.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// Fills an out-parameter, making the value only if there is somewhere to put it.
pub(super) unsafe fn fill<T>(out: *mut T, value: impl FnOnce() -> Result<T>) -> Result<usize> {
    let out = NonNull::new(out).ok_or(Error::Invalid)?;
    // SAFETY: by the caller.
    unsafe { out.write(value()?) };
    Ok(0)
}

/// No struct of the header will grow past this, so a larger size is a mistake.
const MAX_STRUCT_SIZE: usize = 4096;

/// The size that a struct starts with, which must cover all the fields of `T`.
pub(super) unsafe fn stated_size<T>(sized: *const T) -> Result<usize> {
    // SAFETY: by the caller.
    let size = unsafe { sized.cast::<usize>().as_ref() }.copied();
    size.filter(|size| (size_of::<T>()..=MAX_STRUCT_SIZE).contains(size)).ok_or(Error::Invalid)
}

/// Reads options. Those of a newer header are not silently ignored: 0 is the default of every field
/// that is ever added, and anything else is refused.
pub(super) unsafe fn read_sized<T: Copy>(sized: *const T) -> Result<T> {
    // SAFETY: by the caller, the struct has the size that it states.
    unsafe {
        let unknown = stated_size(sized)? - size_of::<T>();
        let unknown = std::slice::from_raw_parts(sized.add(1).cast::<u8>(), unknown);
        if unknown.iter().all(|&byte| byte == 0) { Ok(*sized) } else { Err(Error::Unsupported) }
    }
}

/// Fills in a struct. `value` starts with this copy's size, which tells a newer caller what is filled.
pub(super) unsafe fn write_sized<T>(sized: *mut T, value: T) -> Result<usize> {
    // SAFETY: by the caller, and it is large enough.
    unsafe { stated_size(sized).map(|_| sized.write(value)) }.map(|()| 0)
}

pub(super) fn kind(kind: c_int) -> Result<Kind> {
    match kind {
        table::CHANNEL => Ok(Kind::Channel),
        table::PATTERN => Ok(Kind::Pattern),
        table::PATH => Ok(Kind::Path),
        _ => Err(Error::Unsupported),
    }
}

/// -1 is no limit.
pub(super) fn timeout(amount: i64, unit: fn(u64) -> Duration) -> Result<Option<Duration>> {
    if amount == -1 { Ok(None) } else { amount.try_into().map(unit).map(Some).map_err(|_| Error::Invalid) }
}

pub(super) unsafe fn options(options: *const pubsub_mailbox_options) -> Result<MailboxOptions> {
    if options.is_null() {
        return Ok(MailboxOptions::new());
    }
    // SAFETY: by the caller.
    let options = unsafe { read_sized(options) }?;
    let overflow = match options.overflow {
        PUBSUB_OVERFLOW_DISCONNECT => Overflow::Disconnect,
        PUBSUB_OVERFLOW_DROP_OLDEST => Overflow::DropOldest,
        PUBSUB_OVERFLOW_DROP_NEWEST => Overflow::DropNewest,
        PUBSUB_OVERFLOW_BLOCK => Overflow::Block,
        _ => return Err(Error::Invalid),
    };
    if options.max_bytes == 0 {
        return Err(Error::Invalid);
    }
    let block_timeout = timeout(options.block_timeout_ms.into(), Duration::from_millis)?.unwrap_or(Duration::MAX);
    let bounds = MailboxOptions::new().max_messages(options.max_messages).max_bytes(options.max_bytes);
    Ok(bounds.overflow(overflow).block_timeout(block_timeout))
}

/// Takes over `data`, so it is destroyed if this or anything later fails.
pub(super) unsafe fn callback(call: pubsub_callback, data: *mut c_void, destroy: pubsub_destroy) -> Result<Callback> {
    // SAFETY: the header asks this of the data. The two function types differ only in what they
    // call the message's view.
    unsafe {
        let data = UserData::new(data, destroy);
        let call = std::mem::transmute::<pubsub_callback, Option<CallFn>>(call).ok_or(Error::Invalid)?;
        Ok(Callback { call, data })
    }
}

/// Shows `visit` each name until it says to stop, and returns how many it saw.
pub(super) unsafe fn list(names: &[Vec<u8>], visit: pubsub_visit, data: *mut c_void) -> Result<usize> {
    let visit = visit.ok_or(Error::Invalid)?;
    // SAFETY: by the caller.
    let stops = |name: &Vec<u8>| abort_on_unwind(|| unsafe { visit(name.as_ptr().cast(), name.len(), data) }) != 0;
    Ok(names.iter().position(stops).map_or(names.len(), |last| last + 1))
}

pub(super) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("it has no NUL")
}

/// A caller's buffer for the text of an error. It may be null.
pub(super) struct ErrorText(*mut c_char, usize);

impl ErrorText {
    pub unsafe fn new(buffer: *mut c_char, size: usize) -> Self {
        Self(buffer, if buffer.is_null() { 0 } else { size })
    }

    /// Writes the whole characters that fit, and a NUL.
    pub fn write(&self, text: &str) {
        let Some(room) = self.1.checked_sub(1) else { return };
        let len = (0..=room.min(text.len())).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        // SAFETY: `new` was given a buffer of more than `len` bytes.
        unsafe {
            self.0.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), len);
            self.0.add(len).write(0);
        }
    }

    /// Writes the failure's text, and returns its kind.
    pub fn tell(&self, failure: &Failure) -> Error {
        self.write(failure.text());
        failure.error()
    }
}
