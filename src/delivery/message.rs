//! Messages, as callbacks borrow them and as mailboxes hand them over.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::{fmt, mem, slice};

use crate::Error;

/// The public part of a message: C's `pubsub_message`. It may grow at the end.
#[repr(C)]
pub(crate) struct View {
    channel: *const u8,
    channel_len: usize,
    pattern: *const u8,
    pattern_len: usize,
    data: *const u8,
    data_len: usize,
}

/// What the copy of the library that made a message does with it. It may grow at the end.
#[repr(C)]
pub(crate) struct MessageFunctions {
    size: usize,
    free: unsafe extern "C" fn(NonNull<Message>),
    report: unsafe extern "C" fn(&Message, *const u8, usize) -> c_int,
}

type FreeFn = unsafe extern "C" fn(NonNull<Message>);
type ReportFn = unsafe extern "C" fn(&Message, *const u8, usize) -> c_int;

/// One delivery: a payload, the channel it was published to, and the pattern that matched.
// Other copies of the library find these fields by counting back from the view, and pass the struct's
// address to its functions. So it grows only inside the view: a private field goes in `Lent` or `Block`.
#[repr(C)]
pub struct Message {
    /// A word that the callbacks of one backlog share for one publish.
    pub(crate) note: AtomicUsize,
    /// The broker's error hook, while the message is lent to a callback.
    pub(super) hook: *const c_void,
    pub(super) functions: &'static MessageFunctions,
    pub(super) view: View,
}

// SAFETY: the bytes are never written, and the hook is thread-safe.
unsafe impl Send for Message {}
// SAFETY: as above.
unsafe impl Sync for Message {}

static OWNED: MessageFunctions = MessageFunctions::new(free, refuse_report);

impl MessageFunctions {
    pub(super) const fn new(free: FreeFn, report: ReportFn) -> Self {
        Self { size: size_of::<Self>(), free, report }
    }
}

extern "C" fn refuse_report(_: &Message, _: *const u8, _: usize) -> c_int {
    Error::Invalid.code()
}

impl Message {
    /// The channel that the message was published to.
    pub fn channel(&self) -> &[u8] {
        // SAFETY: a message does not outlive its bytes.
        unsafe { slice::from_raw_parts(self.view.channel, self.view.channel_len) }
    }

    /// The pattern that matched, or `None` for a subscription to the channel itself.
    pub fn pattern(&self) -> Option<&[u8]> {
        // SAFETY: a message does not outlive its bytes.
        (!self.view.pattern.is_null())
            .then(|| unsafe { slice::from_raw_parts(self.view.pattern, self.view.pattern_len) })
    }

    /// The payload.
    pub fn data(&self) -> &[u8] {
        // SAFETY: a message does not outlive its bytes.
        unsafe { slice::from_raw_parts(self.view.data, self.view.data_len) }
    }

    /// Tells the broker's error hook that a callback failed on this message. Returns a C code.
    pub(crate) fn report(&self, text: &[u8]) -> c_int {
        // SAFETY: the function is the message's own.
        unsafe { (self.functions.report)(self, text.as_ptr(), text.len()) }
    }

    #[inline]
    pub(crate) fn as_view(&self) -> *const View {
        ptr::from_ref(self).wrapping_byte_add(mem::offset_of!(Self, view)).cast()
    }

    /// The message around a view that some copy of the library made.
    #[inline]
    pub(crate) fn around(view: *const View) -> *const Self {
        view.wrapping_byte_sub(mem::offset_of!(Self, view)).cast()
    }
}

impl View {
    #[inline]
    pub(super) fn set_pattern(&mut self, pattern: Option<&[u8]>) {
        self.pattern = pattern.map_or(ptr::null(), <[u8]>::as_ptr);
        self.pattern_len = pattern.map_or(0, <[u8]>::len);
    }

    #[inline]
    pub(super) fn new(channel: &[u8], data: &[u8]) -> Self {
        Self {
            channel: channel.as_ptr(),
            channel_len: channel.len(),
            pattern: ptr::null(),
            pattern_len: 0,
            data: data.as_ptr(),
            data_len: data.len(),
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("channel", &String::from_utf8_lossy(self.channel()))
            .field("pattern", &self.pattern().map(String::from_utf8_lossy))
            .field("data", &String::from_utf8_lossy(self.data()))
            .finish()
    }
}

/// A large message's channel and payload, end to end, stored once for all who queue it.
pub(crate) type SharedBytes = Arc<Box<[u8]>>;

/// A [`Message`] taken from a mailbox. It outlives its mailbox and its broker.
pub struct OwnedMessage(NonNull<Message>);

// SAFETY: it owns its message, which is `Send` and `Sync`.
unsafe impl Send for OwnedMessage {}
// SAFETY: as above.
unsafe impl Sync for OwnedMessage {}

/// The start of an owned message's one allocation. The bytes that are not shared follow it.
#[repr(C)]
struct Block {
    message: Message,
    shared: Option<SharedBytes>,
    layout: Layout,
}

impl OwnedMessage {
    /// Copies `pattern`, and also `body` (a channel, then a payload) unless it lies in `shared`.
    #[inline(always)]
    pub(crate) fn new(pattern: Option<&[u8]>, body: &[u8], channel_len: usize, shared: Option<&SharedBytes>) -> Self {
        let pattern_bytes = pattern.unwrap_or_default();
        let copied = if shared.is_some() { &[] } else { body };
        let size = size_of::<Block>() + pattern_bytes.len() + copied.len();
        let layout = Layout::from_size_align(size, align_of::<Block>()).expect("messages are bounded");
        // SAFETY: the allocation holds a block and both copies, and the views point into it or
        // into the shared bytes that it keeps.
        unsafe {
            let Some(block) = NonNull::new(alloc::alloc(layout).cast::<Block>()) else {
                alloc::handle_alloc_error(layout)
            };
            let copy = |from: &[u8], offset: usize| {
                let to = block.add(1).cast::<u8>().add(offset).as_ptr();
                ptr::copy_nonoverlapping(from.as_ptr(), to, from.len());
                slice::from_raw_parts(to.cast_const(), from.len())
            };
            let body = if shared.is_some() { body } else { copy(body, 0) };
            let (channel, data) = body.split_at(channel_len);
            let view = View::new(channel, data);
            let mut message = Message { note: 0.into(), hook: ptr::null(), functions: &OWNED, view };
            message.view.set_pattern(pattern.map(|pattern| copy(pattern, copied.len())));
            block.write(Block { message, shared: shared.cloned(), layout });
            Self(block.cast())
        }
    }

    pub(crate) fn into_view(self) -> *mut View {
        mem::ManuallyDrop::new(self).0.as_ptr().wrapping_byte_add(mem::offset_of!(Message, view)).cast()
    }

    /// # Safety
    /// `view` came from [`into_view`](Self::into_view), in any copy of the library, and is used once.
    pub(crate) unsafe fn from_view(view: NonNull<View>) -> Self {
        // SAFETY: `into_view` gave the address of a field of a message.
        Self(unsafe { view.byte_sub(mem::offset_of!(Message, view)) }.cast())
    }
}

/// # Safety
/// `message` is an [`OwnedMessage`]'s, and is not used again.
unsafe extern "C" fn free(message: NonNull<Message>) {
    // SAFETY: only `OwnedMessage::new` names this function, and it made a block.
    unsafe {
        let block = message.cast::<Block>();
        let layout = block.read().layout;
        alloc::dealloc(block.as_ptr().cast(), layout);
    }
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
