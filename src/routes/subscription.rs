//! One client's hold on one topic.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Topic;
use crate::delivery::ClientState;
use crate::ground::primitives::atomic::{AtomicU8, AtomicU32};

const LIVE: u8 = 0;
/// Ended by an overflow: what was queued before that is still owed.
const CUT_OFF: u8 = 1;
const ENDED: u8 = 2;

/// Subscribing again after unsubscribing makes a new one, so an ended subscription stays ended.
pub(crate) struct Subscription {
    pub client: Arc<ClientState>,
    pub topic: Arc<Topic>,
    /// Its slot in the topic's list. Only the writer uses it.
    pub(super) position: AtomicU32,
    state: AtomicU8,
}

impl Subscription {
    pub(super) fn new(client: Arc<ClientState>, topic: Arc<Topic>) -> Self {
        Self { client, topic, position: AtomicU32::new(0), state: AtomicU8::new(LIVE) }
    }

    pub(super) fn end(&self, by_overflow: bool) {
        self.state.store(if by_overflow { CUT_OFF } else { ENDED }, Relaxed);
    }

    #[cfg(feature = "redis")]
    pub fn is_live(&self) -> bool {
        self.state.load(Relaxed) == LIVE
    }

    /// Whether a callback may start for a message that was routed here.
    #[inline]
    pub fn may_call(&self) -> bool {
        let state = self.state.load(Relaxed);
        state == LIVE || (state == CUT_OFF && !self.client.is_closed())
    }
}

/// A borrowed subscription that can be turned into an owned one.
#[derive(Clone, Copy)]
pub(crate) struct SubscriptionRef<'a>(NonNull<Subscription>, PhantomData<&'a Subscription>);

impl<'a> SubscriptionRef<'a> {
    /// # Safety
    /// `pointer` came from `Arc::as_ptr`, and some reference keeps it alive for `'a`.
    #[inline]
    pub(super) unsafe fn from_ptr(pointer: *mut Subscription) -> Option<Self> {
        Some(Self(NonNull::new(pointer)?, PhantomData))
    }

    #[inline]
    pub fn of(subscription: &'a Arc<Subscription>) -> Self {
        // SAFETY: an `Arc`'s pointer is not null.
        Self(unsafe { NonNull::new_unchecked(Arc::as_ptr(subscription).cast_mut()) }, PhantomData)
    }

    #[inline]
    pub fn get(self) -> &'a Subscription {
        // SAFETY: it is alive for `'a`.
        unsafe { self.0.as_ref() }
    }

    pub fn to_arc(self) -> Arc<Subscription> {
        // SAFETY: the pointer is a live `Arc`'s, and the new reference is counted first.
        unsafe {
            Arc::increment_strong_count(self.0.as_ptr());
            Arc::from_raw(self.0.as_ptr())
        }
    }

    pub(super) fn as_ptr(self) -> *mut Subscription {
        self.0.as_ptr()
    }
}

impl std::ops::Deref for SubscriptionRef<'_> {
    type Target = Subscription;

    #[inline]
    fn deref(&self) -> &Subscription {
        self.get()
    }
}
