//! A message that a mailbox has handed over.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, mem, slice};

use super::{Chunk, Envelope, Gap, Lender, Message, MessageFunctions, View, record};
use crate::Error;
use crate::sync::blocks;

static OWNED: MessageFunctions = MessageFunctions { free, report: refuse_report, hold };

/// A [`Message`] taken from a mailbox. It outlives its mailbox and its broker.
pub struct OwnedMessage(pub(super) NonNull<Message>);

// SAFETY: it owns its message, which is `Send` and `Sync`.
unsafe impl Send for OwnedMessage {}
// SAFETY: as above.
unsafe impl Sync for OwnedMessage {}

/// The start of an owned message's one allocation. The bytes that are copied follow it.
#[repr(C)]
struct Block {
    message: Message,
    /// Where a large payload lies.
    chunk: Option<Arc<Chunk>>,
    size: usize,
}

impl OwnedMessage {
    /// Copies the channel and the pattern, and the payload too unless it is stored in a chunk of its own.
    #[inline(always)]
    pub(crate) fn new(envelope: &Envelope<'_>, pattern: Option<&[u8]>) -> Self {
        let copied = if envelope.stored.is_some() { &[] } else { envelope.data };
        let slack = if copied.len() >= record::ALIGNED_FROM { 64 } else { 0 };
        let size = size_of::<Block>() + slack + copied.len() + envelope.channel.len() + pattern.map_or(0, <[u8]>::len);
        // SAFETY: the allocation holds a block and all the copies, and the view points into it or into the chunk that
        // it keeps.
        unsafe {
            let block = blocks::allocate(size).cast::<Block>();
            let mut next = block.add(1).cast::<u8>().as_ptr();
            if slack > 0 {
                next = next.add(next.align_offset(slack));
            }
            let data = if envelope.stored.is_some() { envelope.data } else { append(copied, &mut next) };
            let mut view = View::new(append(envelope.channel, &mut next), data);
            if let Some(pattern) = pattern {
                view.set_pattern(Some(append(pattern, &mut next)));
            }
            let message = Message::new(view, &OWNED, ptr::null(), 0);
            block.write(Block { message, chunk: None, size });
            if let Some(chunk) = envelope.stored {
                (*block.as_ptr()).message.stored = (*block.as_ptr()).chunk.insert(chunk.clone());
            }
            Self(block.cast())
        }
    }

    /// A stand-in message that tells a binding of a gap.
    pub(crate) fn of_gap(gap: Gap) -> Self {
        let message = Message::new(View::of_gap(gap), &OWNED, ptr::null(), 0);
        let block = blocks::allocate(size_of::<Block>()).cast::<Block>();
        // SAFETY: the memory has just been allocated with the size of a `Block`.
        unsafe { block.write(Block { message, chunk: None, size: size_of::<Block>() }) };
        Self(block.cast())
    }

    pub(crate) fn into_view(self) -> *mut View {
        mem::ManuallyDrop::new(self).0.as_ptr().wrapping_byte_add(Message::VIEW_AT).cast()
    }

    /// # Safety
    /// `view` came from [`into_view`](Self::into_view), in any copy of the library, and is used once.
    pub(crate) unsafe fn from_view(view: NonNull<View>) -> Self {
        // SAFETY: `into_view` gave the address of a field of a message.
        Self(unsafe { view.byte_sub(Message::VIEW_AT) }.cast())
    }
}

/// Copies `bytes` to `next`, moves that past them, and returns the copy.
///
/// # Safety
/// There is room for them, which stays as it is while the result is used.
#[inline(always)]
unsafe fn append<'a>(bytes: &[u8], next: &mut *mut u8) -> &'a [u8] {
    // SAFETY: the contract is the same.
    unsafe {
        record::copy(bytes, *next);
        *next = next.add(bytes.len());
        slice::from_raw_parts(next.sub(bytes.len()), bytes.len())
    }
}

/// # Safety
/// `message` is an [`OwnedMessage`]'s, and is not used again.
unsafe extern "C" fn free(message: NonNull<Message>) {
    let block = message.cast::<Block>();
    // SAFETY: only this module names this function, for a block of the size that it holds.
    unsafe {
        let Block { chunk, size, .. } = block.read();
        blocks::free(block.cast(), size);
        drop(chunk);
    }
}

/// A chunk's bytes, mapped a second time. The chunk keeps them from being reused.
struct Private {
    _mapping: Box<dyn Send + Sync>,
    _original: Arc<Chunk>,
}

impl Lender for Private {}

/// # Safety
/// `message` was made by this copy of the library. With `is_to_be_written`, its payload is not read again.
pub(crate) unsafe extern "C" fn hold(message: &Message, is_to_be_written: bool) -> *mut Message {
    // SAFETY: the pointer is to a reference that lasts as long as the message.
    let stored = unsafe { message.stored.as_ref() };
    let (mut envelope, mut place) = (Envelope { stored, ..Envelope::new(message.channel(), message.data()) }, None);
    let private;
    if let Some(chunk) = stored.filter(|chunk| is_to_be_written && chunk.has_other_readers()) {
        envelope.stored = None;
        if let Some((start, _mapping)) = chunk.lender().and_then(Lender::map_privately) {
            let data_at = envelope.data.as_ptr().addr() - chunk.start().addr().get();
            let lender = Box::new(Private { _mapping, _original: chunk.clone() });
            // SAFETY: the mapping is of the chunk's bytes, and the new chunk keeps it.
            unsafe {
                private = Chunk::lent(NonNull::slice_from_raw_parts(start, chunk.len()), true, lender);
                envelope.data = slice::from_raw_parts(start.add(data_at).as_ptr(), envelope.data.len());
            }
            envelope.stored = Some(&private);
        }
    }
    let owned = envelope.store(&mut place).map(|envelope| OwnedMessage::new(&envelope, message.pattern()));
    owned.map_or(ptr::null_mut(), |owned| mem::ManuallyDrop::new(owned).0.as_ptr())
}

extern "C" fn refuse_report(_: &Message, _: *const u8, _: usize) -> c_int {
    Error::Invalid.code()
}

impl Drop for OwnedMessage {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the function is the message's own, and the message is not used again.
        unsafe { (self.functions.free)(self.0) }
    }
}

impl std::ops::Deref for OwnedMessage {
    type Target = Message;

    #[inline]
    fn deref(&self) -> &Message {
        // SAFETY: the message lives until `drop`.
        unsafe { self.0.as_ref() }
    }
}

impl fmt::Debug for OwnedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
