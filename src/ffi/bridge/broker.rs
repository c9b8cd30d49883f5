use std::ffi::c_void;
use std::sync::atomic::AtomicU32;

use super::{Client, c_options, check, collect, create};
use crate::ffi::table::{Handle, MAGIC, forward, table_with};
use crate::ffi::types::*;
use crate::{Error, MailboxOptions, Overflow, Result, Totals};

/// An owning handle to a broker of any copy: C's `pubsub_broker *`.
pub(crate) struct Broker(pub(super) *mut pubsub_broker);

// SAFETY: every call on a handle is thread-safe.
unsafe impl Send for Broker {}
// SAFETY: as above.
unsafe impl Sync for Broker {}

impl From<crate::Broker> for Broker {
    fn from(own: crate::Broker) -> Self {
        Self(Handle::create(own))
    }
}

impl Broker {
    pub fn new() -> Self {
        crate::Broker::new().into()
    }

    /// Makes another handle to the broker behind a `pubsub_broker *`.
    ///
    /// # Safety
    /// `handle` is null or a live broker handle. As a courtesy, a pointer to a pointer to something
    /// other than a function table is refused.
    pub unsafe fn attach(handle: *mut c_void) -> Result<Self> {
        let handle = handle.cast::<pubsub_broker>();
        if !handle.cast::<usize>().is_aligned() {
            return Err(Error::Invalid);
        }
        // SAFETY: by the caller.
        unsafe {
            if handle.is_null() || handle.cast::<*const u64>().read().as_ref() != Some(&MAGIC) {
                return Err(Error::Invalid);
            }
            // Everything up to here was in the first table, and is used without a check.
            table_with(handle, std::mem::offset_of!(crate::ffi::table::Table, backlog_count))?;
            create(|out| forward!(broker_clone(handle, out))).map(Self)
        }
    }

    /// The `pubsub_broker *`, borrowed.
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.cast()
    }

    /// A word that changes after every change of the routes, before the change's call returns.
    pub fn generation(&self) -> &AtomicU32 {
        let mut word = std::ptr::null();
        // SAFETY: the handle is live, and the word lives as long.
        unsafe {
            forward!(generation(self.0, &mut word));
            AtomicU32::from_ptr(word.cast_mut())
        }
    }

    /// The same for every handle of one broker, and distinct among the brokers in memory.
    pub fn id(&self) -> usize {
        self.generation().as_ptr().addr()
    }

    /// A publish by no backlog's host: every hosted callback gets it through its backlog.
    pub fn publish(&self, channel: &[u8], data: &[u8]) -> Result<usize> {
        // SAFETY: the handle is live, and the pointers are slices.
        check(unsafe { forward!(publish(self.0, channel.as_ptr(), channel.len(), data.as_ptr(), data.len())) })
    }

    pub fn mailbox(&self, options: MailboxOptions) -> Result<Client> {
        let options = c_options(options, Overflow::Disconnect);
        // SAFETY: the handle is live.
        create(|out| unsafe { forward!(mailbox_new(self.0, &options, out)) }).map(|handle| Client::new(handle, None))
    }

    pub fn numsub(&self, channel: &[u8]) -> Result<usize> {
        // SAFETY: the handle is live, and the pointer is a slice.
        check(unsafe { forward!(numsub(self.0, channel.as_ptr(), channel.len())) })
    }

    pub fn numpat(&self) -> Result<usize> {
        // SAFETY: the handle is live.
        check(unsafe { forward!(numpat(self.0)) })
    }

    pub fn channels(&self, pattern: Option<&[u8]>) -> Result<Vec<Vec<u8>>> {
        let (pattern, len) = pattern.map_or((std::ptr::null(), 0), |pattern| (pattern.as_ptr(), pattern.len()));
        // SAFETY: the handle is live, and the pointer is null or a slice.
        collect(|visit, names| unsafe { forward!(channels(self.0, pattern, len, visit, names)) })
    }

    pub fn totals(&self) -> Result<Totals> {
        let mut totals = pubsub_totals { size: size_of::<pubsub_totals>(), ..Default::default() };
        // SAFETY: the handle is live.
        check(unsafe { forward!(totals(self.0, &mut totals)) })?;
        let pubsub_totals { size: _, clients, channels, patterns, published, delivered, dropped } = totals;
        Ok(Totals { clients, channels, patterns, published, delivered, dropped })
    }
}

impl Clone for Broker {
    fn clone(&self) -> Self {
        // SAFETY: the handle is live.
        Self(create(|out| unsafe { forward!(broker_clone(self.0, out)) }).expect("cloning a live handle cannot fail"))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { forward!(broker_free(self.0)) };
    }
}
