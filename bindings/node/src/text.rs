//! Names and payloads, between bytes and JavaScript's strings.
//!
//! A byte of a name that is not UTF-8 is the lone surrogate U+DC00 plus that byte, as in Python's
//! `surrogateescape`, so that a name that comes out can be passed in again.
//!
//! Received bytes may lie in the memory of another member, which could change them. A decoder of UTF-8 trusts what it has
//! seen once, so it is given a copy.

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::slice;

use napi::sys;

use super::js::{Js, Result, Value, check, output};
use crate::Error;
use crate::ffi::bridge::{Gap, Limit, limits};

/// A `Buffer` made here costs ten short strings. JavaScript makes small ones from its pool.
const POOLED: usize = 4 << 10;
/// Past this a string may be too long for the engine, and JavaScript has the better error.
const SURELY_A_STRING: usize = 128 << 20;
/// From this size a `Buffer` comes from JavaScript, which throws when there is no memory. Node-API aborts.
const LARGE: usize = 1 << 20;
const ESCAPE: u16 = 0xDC00;
const SHORT: usize = 1024;

/// Room on the stack for a usual name or payload.
pub type Buffer = MaybeUninit<[u8; SHORT]>;
pub const BUFFER: Buffer = MaybeUninit::uninit();

/// An empty vector with a capacity that the user's input decides.
fn try_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(capacity).map_err(|_| Error::OutOfMemory)?;
    Ok(vector)
}

fn try_copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = try_vec(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

impl<'a> Js<'a> {
    /// What is not UTF-8 becomes U+FFFD.
    #[inline]
    pub fn string(self, text: impl AsRef<[u8]>) -> Result<Value<'a>> {
        match text.as_ref() {
            ascii if ascii.is_ascii() => self.decode(ascii, true),
            other => self.decode(&try_copy(other)?, false),
        }
    }

    pub fn name(self, bytes: &[u8]) -> Result<Value<'a>> {
        if bytes.is_ascii() {
            return self.decode(bytes, true);
        }
        let bytes = try_copy(bytes)?;
        let mut units = try_vec(bytes.len())?;
        for chunk in bytes.utf8_chunks() {
            units.extend(chunk.valid().encode_utf16());
            units.extend(chunk.invalid().iter().map(|&byte| ESCAPE + u16::from(byte)));
        }
        // SAFETY: the pointer and the length are a slice's.
        unsafe { self.make(|env, out| sys::napi_create_string_utf16(env, units.as_ptr(), units.len() as _, out)) }
    }

    #[inline]
    pub fn pattern(self, pattern: Option<&[u8]>) -> Result<Value<'a>> {
        pattern.map_or_else(|| self.undefined(), |pattern| self.name(pattern))
    }

    /// How many messages were missed, or `null` if that is not known.
    pub fn gap(self, gap: Gap) -> Result<Value<'a>> {
        gap.count().map_or_else(|| self.null(), |count| self.number(count))
    }

    pub fn names(self, names: &[Vec<u8>]) -> Result<Value<'a>> {
        self.array(names.iter().map(|name| self.name(name)))
    }

    /// A string or a `Buffer`, whichever is the cheaper way to what `payload.js` makes of it. It is `null` if there
    /// is no memory for it.
    #[inline]
    pub fn payload(self, data: &[u8], as_bytes: bool) -> Result<Value<'a>> {
        match (as_bytes, data.len()) {
            (true, ..POOLED) => self.decode(data, true),
            (false, ..SURELY_A_STRING) => self.string(data).or_else(|_| self.null()),
            (_, LARGE..) => self.large_buffer(data),
            // SAFETY: the pointer and the length are a slice's.
            (_, len) => unsafe {
                self.make(|env, out| sys::napi_create_buffer_copy(env, len, data.as_ptr().cast(), null_mut(), out))
            },
        }
    }

    /// A copy of `data`, or `null` if there is no memory for one.
    #[cold]
    fn large_buffer(self, data: &[u8]) -> Result<Value<'a>> {
        // SAFETY: it takes only the engine.
        let global = unsafe { self.make(|env, out| sys::napi_get_global(env, out)) };
        let allocate = self.get(self.get(global?, c"Buffer")?, c"alloc")?;
        let Ok(buffer) = self.call(allocate, &[self.number(data.len())?]) else {
            // SAFETY: it takes only the engine.
            return unsafe { self.make(|env, out| sys::napi_get_and_clear_last_exception(env, out)) }.and(self.null());
        };
        self.fill(buffer, |bytes| bytes.copy_from_slice(data)).map(|()| buffer)
    }

    /// Lends `write` the memory of a `Uint8Array`. It must run no JavaScript.
    pub fn fill<T>(self, buffer: Value, write: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut len = 0;
        // SAFETY: the call gives the buffer's memory and its length, which stay as they are while no JavaScript runs.
        unsafe {
            let start = output(|out| sys::napi_get_buffer_info(self.raw(), buffer.raw(), out, &mut len))?;
            Ok(write(if len == 0 { &mut [] } else { slice::from_raw_parts_mut(start.cast(), len) }))
        }
    }

    /// The bytes of a short string of ASCII. V8 copies a string's units several times faster than it encodes them.
    #[inline(always)]
    pub fn to_short_ascii<'r>(self, value: Value, buffer: &'r mut Buffer) -> Option<&'r [u8]> {
        let mut units = MaybeUninit::<[u16; SHORT]>::uninit();
        // SAFETY: the call is given the size of the array, and says how much of it was written.
        let units = unsafe {
            let (start, mut len) = (units.as_mut_ptr().cast::<u16>(), 0);
            let status = sys::napi_get_value_string_utf16(self.raw(), value.raw(), start, SHORT, &mut len);
            // With room for one more unit and a NUL, nothing was cut off.
            (status == sys::Status::napi_ok && len + 2 <= SHORT).then(|| slice::from_raw_parts(start, len))?
        };
        let (start, mut all) = (buffer.as_mut_ptr().cast::<u8>(), 0);
        // SAFETY: the buffer has a byte for each unit, and all of those are written before they are lent.
        unsafe {
            for (at, &unit) in units.iter().enumerate() {
                start.add(at).write(unit as u8);
                all |= unit;
            }
            (all < 0x80).then(|| slice::from_raw_parts(start, units.len()))
        }
    }

    /// The bytes of a string or a `Uint8Array`. They are a copy, which no listener can change or free.
    #[inline]
    pub fn to_bytes<'r>(self, value: Value, buffer: &'r mut Buffer, limit: Limit) -> Result<Cow<'r, [u8]>> {
        if let Some(len) = self.to_short_ascii(value, buffer).map(<[u8]>::len) {
            // SAFETY: that many bytes were written.
            return Ok(Cow::Borrowed(unsafe { slice::from_raw_parts(buffer.as_ptr().cast(), len) }));
        }
        self.to_any_bytes(value, buffer, limit)
    }

    /// As [`to_bytes`](Self::to_bytes), for a value that is unlikely to be a short string of ASCII.
    #[inline(never)]
    pub fn to_any_bytes<'r>(self, value: Value, buffer: &'r mut Buffer, limit: Limit) -> Result<Cow<'r, [u8]>> {
        let (env, value, start) = (self.raw(), value.raw(), buffer.as_mut_ptr().cast::<u8>());
        let mut len = 0;
        // SAFETY: each call is given the size of its buffer, and says how much of it was written.
        // No JavaScript runs while the array's memory is borrowed.
        unsafe {
            let status = sys::napi_get_value_string_utf8(env, value, start.cast(), SHORT, &mut len);
            if status == sys::Status::napi_string_expected {
                let none = null_mut();
                let data = output(|out| {
                    sys::napi_get_typedarray_info(env, value, null_mut(), &mut len, out, none, null_mut())
                })?;
                limit.check(len)?;
                let bytes = if len == 0 { &[] } else { slice::from_raw_parts(data.cast::<u8>(), len) };
                if len > SHORT {
                    return try_copy(bytes).map(Cow::Owned);
                }
                start.copy_from_nonoverlapping(bytes.as_ptr(), len);
                return Ok(Cow::Borrowed(slice::from_raw_parts(start, len)));
            }
            check(status)?;
            // With room for one more character and a NUL, nothing was cut off.
            if len + 5 <= SHORT {
                return Ok(Cow::Borrowed(slice::from_raw_parts(start, len)));
            }
            check(sys::napi_get_value_string_utf8(env, value, null_mut(), 0, &mut len))?;
            limit.check(len)?;
            let mut bytes = try_vec::<u8>(len + 1)?;
            check(sys::napi_get_value_string_utf8(env, value, bytes.as_mut_ptr().cast(), len + 1, &mut len))?;
            bytes.set_len(len);
            Ok(Cow::Owned(bytes))
        }
    }

    /// Like [`to_bytes`](Self::to_bytes), but escaped bytes are restored.
    #[inline]
    pub fn to_name<'r>(self, value: Value, buffer: &'r mut Buffer) -> Result<Cow<'r, [u8]>> {
        // An escaped byte reads as the three of U+FFFD. The broker applies the name's own limit.
        let bytes = self.to_bytes(value, buffer, limits::PAYLOAD)?;
        Ok(if bytes.is_ascii() { bytes } else { self.unescape(value, bytes.len())?.map_or(bytes, Cow::Owned) })
    }

    pub fn to_name_vec(self, value: Value) -> Result<Vec<u8>> {
        Ok(self.to_name(value, &mut { BUFFER })?.into_owned())
    }

    pub fn to_vec(self, value: Value) -> Result<Vec<u8>> {
        Ok(self.to_bytes(value, &mut { BUFFER }, limits::PAYLOAD)?.into_owned())
    }

    pub fn to_string(self, value: Value) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.to_vec(value)?).into_owned())
    }

    /// `None` if the value is not a string. Its UTF-8 takes `most` bytes, which bounds its units and the result.
    fn unescape(self, value: Value, most: usize) -> Result<Option<Vec<u8>>> {
        let (mut units, mut bytes) = (try_vec(most + 1)?, try_vec(most)?);
        // SAFETY: the call is given the size of the vector's memory, and says how much of it was written.
        unsafe {
            let read =
                |out| sys::napi_get_value_string_utf16(self.raw(), value.raw(), units.as_mut_ptr(), most + 1, out);
            let Ok(len) = output(read) else { return Ok(None) };
            units.set_len(len);
        }
        for decoded in char::decode_utf16(units) {
            match decoded.map_err(|lone| lone.unpaired_surrogate().wrapping_sub(ESCAPE)) {
                Err(byte @ 0x80..=0xFF) => bytes.push(byte as u8),
                other => bytes.extend(other.unwrap_or(char::REPLACEMENT_CHARACTER).encode_utf8(&mut [0; 4]).bytes()),
            }
        }
        Ok(Some(bytes))
    }
}
