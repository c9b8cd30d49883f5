//! Structs that start with their own size, and so can grow.
//!
//! A caller may be older or newer than this copy. What an older one lacks counts as 0, so 0 is the
//! default of every field that is ever added. A newer one's options are served if those that this copy
//! does not know are all 0. Those are found by their bytes, so no such struct has padding.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::args::FromC;
use crate::{Error, Result};

/// A `repr(C)` struct that starts with a `usize`. Zero is a valid value of all that it has gained.
pub(super) trait Growing: Copy {
    /// Its size in the first release that had it.
    const FIRST_SIZE: usize;
}

/// No struct will grow past this, so a larger size is a mistake.
const MAX_SIZE: usize = 4096;

/// A caller's struct.
pub(super) struct Stated<'a, T> {
    pointer: *mut u8,
    /// The size that it starts with, or 0 for NULL.
    size: usize,
    borrow: PhantomData<&'a mut T>,
}

impl<T> FromC<*const T> for Stated<'_, T> {
    unsafe fn from_c(pointer: *const T) -> Self {
        // SAFETY: it is null, or starts with its size.
        let size = unsafe { pointer.cast::<usize>().as_ref() }.map_or(0, |size| *size);
        Self { pointer: pointer.cast_mut().cast(), size, borrow: PhantomData }
    }
}

impl<T: Growing> Stated<'_, T> {
    /// The size of the whole fields that both sides know.
    fn shared_size(&self) -> Result<usize> {
        let is_valid = (T::FIRST_SIZE..=MAX_SIZE).contains(&self.size);
        is_valid.then(|| self.size.min(size_of::<T>()) & !(align_of::<T>() - 1)).ok_or(Error::Invalid)
    }

    /// The fields that this copy knows, and the bytes that it does not.
    pub fn split(&self) -> Result<(T, &[u8])> {
        let (shared, mut value) = (self.shared_size()?, MaybeUninit::<T>::zeroed());
        // SAFETY: the caller's struct has the size that it states, which covers the fields that may not be zero.
        unsafe {
            self.pointer.copy_to_nonoverlapping(value.as_mut_ptr().cast(), shared);
            Ok((value.assume_init(), std::slice::from_raw_parts(self.pointer.add(shared), self.size - shared)))
        }
    }

    /// Reads options, or `None` for NULL. One that this copy does not know is refused, and never ignored.
    pub fn options(&self) -> Result<Option<T>> {
        if self.pointer.is_null() {
            return Ok(None);
        }
        let (options, unknown) = self.split()?;
        if unknown.iter().all(|&byte| byte == 0) { Ok(Some(options)) } else { Err(Error::Unsupported) }
    }
}

/// A caller's struct that is to be filled in.
pub(super) struct Blank<'a, T>(Stated<'a, T>);

impl<T> FromC<*mut T> for Blank<'_, T> {
    unsafe fn from_c(pointer: *mut T) -> Self {
        // SAFETY: the contract is the same.
        Self(unsafe { Stated::from_c(pointer.cast_const()) })
    }
}

impl<T: Growing> Blank<'_, T> {
    /// Writes the fields that both sides know, and lowers the size to that of those.
    pub fn fill(self, value: impl Into<T>) -> Result<usize> {
        let (shared, value) = (self.0.shared_size()?, value.into());
        // SAFETY: the caller's struct is writable for the size that it states, and `T` starts with a size.
        unsafe {
            self.0.pointer.copy_from_nonoverlapping((&raw const value).cast(), shared);
            self.0.pointer.cast::<usize>().write(shared);
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It was released with two words, and has gained a third.
    impl Growing for [usize; 3] {
        const FIRST_SIZE: usize = 2 * WORD;
    }

    const WORD: usize = size_of::<usize>();

    fn stated(words: &mut [usize; 4]) -> Stated<'_, [usize; 3]> {
        Stated { size: words[0], pointer: words.as_mut_ptr().cast(), borrow: PhantomData }
    }

    #[test]
    fn options_of_any_age_are_read_and_what_is_missing_is_zero() {
        let read = |size, last| stated(&mut [size, 1, 2, last]).options().map(|options| options.unwrap()[1..].to_vec());
        assert_eq!(read(2 * WORD, 3), Ok(vec![1, 0]));
        assert_eq!(read(3 * WORD, 3), Ok(vec![1, 2]));
        assert_eq!(read(4 * WORD, 0), Ok(vec![1, 2]));
        assert_eq!(read(4 * WORD, 3), Err(Error::Unsupported));
        assert_eq!([0, 2 * WORD - 1, MAX_SIZE + 1].map(|size| read(size, 0).err()), [Some(Error::Invalid); 3]);
    }

    #[test]
    fn a_struct_of_any_age_is_filled_and_nothing_past_it_is_touched() {
        let filled = |size| {
            let mut words = [size, 9, 9, 9];
            Blank(stated(&mut words)).fill([3 * WORD, 1, 2]).map(|_| words)
        };
        assert_eq!(filled(2 * WORD), Ok([2 * WORD, 1, 9, 9]));
        assert_eq!(filled(2 * WORD + 1), Ok([2 * WORD, 1, 9, 9]));
        assert_eq!(filled(4 * WORD), Ok([3 * WORD, 1, 2, 9]));
        assert_eq!(filled(WORD), Err(Error::Invalid));
    }
}
