//! A queue of bytes that holds no memory while its connection is idle.

use std::cell::RefCell;

/// The size of the allocations that the connections of one thread pass between them.
const SPARE_BYTES: usize = 256 << 10;
/// A connection's turn uses one for input and one for output, and the relay one for each of its logs.
const SPARES: usize = 4;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    /// The bytes before this have been consumed.
    start: usize,
}

impl Buffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// How much of its allocation is written to.
    pub fn used(&self) -> usize {
        self.bytes.len()
    }

    /// The vector to append to, with space for `room` more bytes, unless there is no memory for them.
    #[inline]
    pub fn with_room(&mut self, room: usize) -> Option<&mut Vec<u8>> {
        if self.bytes.capacity() - self.bytes.len() < room {
            self.grow(room)?;
        }
        Some(&mut self.bytes)
    }

    #[cold]
    fn grow(&mut self, room: usize) -> Option<()> {
        if self.bytes.capacity() < SPARE_BYTES {
            self.move_to(SPARE.with_borrow_mut(Vec::pop).unwrap_or_default(), SPARE_BYTES)?;
        } else if self.start >= self.bytes().len() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        self.bytes.try_reserve(room).ok()
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start += count;
        if self.start == self.bytes.len() {
            self.bytes.clear();
            self.start = 0;
        }
    }

    /// Gives up an allocation that is mostly unused.
    pub fn shrink(&mut self) {
        if self.bytes().len() < self.bytes.capacity() / 8 {
            self.move_to(Vec::new(), self.bytes().len());
        }
    }

    fn move_to(&mut self, mut new: Vec<u8>, capacity: usize) -> Option<()> {
        new.try_reserve_exact(capacity).ok()?;
        new.extend_from_slice(self.bytes());
        let mut old = std::mem::replace(self, Self { bytes: new, start: 0 }).bytes;
        SPARE.with_borrow_mut(|spare| {
            if old.capacity() == SPARE_BYTES && spare.len() < SPARES {
                old.clear();
                spare.push(old);
            }
        });
        Some(())
    }
}
