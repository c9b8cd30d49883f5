//! The library's own rooms, and a live list of who is in one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::hub::Hub;
use super::rooms::{Name, Observer, Rooms, Task};
use super::store::Store;
use super::{MAX_ROOM_LEN, Presence, PresenceEntry};
use crate::Failure;
use crate::broker::BrokerState;
use crate::sync::Lock;

const PRIVATE: u8 = b'o';

type OnChange = dyn Fn(&[PresenceEntry]) + Send + Sync;

/// A live list of a room's entries. Dropping it ends the calls of `on_change`, except for a call that has begun.
pub(crate) struct Roster {
    hub: Arc<Hub>,
    id: u64,
    listener: Arc<Listener>,
}

pub(super) struct Listener {
    room: Name,
    on_change: Box<OnChange>,
    is_due: AtomicBool,
    /// They are kept only for a roster that has asked for them.
    leavers: Lock<Option<Vec<PresenceEntry>>>,
}

impl Listener {
    pub fn note_leaver(&self, entry: &PresenceEntry) {
        self.leavers.lock().iter_mut().for_each(|leavers| leavers.push(entry.clone()));
    }

    /// The task that makes the next call, unless one is waiting already.
    pub fn call(self: &Arc<Self>) -> Option<Task> {
        let this = Arc::downgrade(self);
        (!self.is_due.swap(true, SeqCst)).then(|| -> Task {
            Box::new(move |hub| {
                let Some(this) = this.upgrade() else { return };
                this.is_due.store(false, SeqCst);
                hub.loaded_entries(&this.room).inspect(|entries| (this.on_change)(entries));
            })
        })
    }
}

impl Presence {
    /// A room that users cannot name. A long name is shortened by a hash, which is 128 bits of FNV-1a.
    pub(crate) fn private(broker: &Arc<BrokerState>, name: &[u8]) -> Self {
        if name.len() < MAX_ROOM_LEN {
            return Self::named(broker, PRIVATE, name);
        }
        let step = |hash: u128, &byte: &u8| (hash ^ u128::from(byte)).wrapping_mul(1 << 88 | 0x13b);
        let hash = name.iter().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, step).to_le_bytes();
        Self::named(broker, PRIVATE, &[&name[..MAX_ROOM_LEN - hash.len()], &hash].concat())
    }

    /// Removes the entries that a roster shows of a broker that is thought dead, without waiting for them to expire.
    /// If it lives, they return as the youngest.
    #[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only on a server can an entry outlast its process"))]
    pub(crate) fn evict(&self, owner: u64) {
        let evict = |store: &mut dyn Store, rooms: &mut Rooms| {
            let entries = rooms.entries(&self.room).into_iter().filter(|entry| entry.owner() == owner);
            entries.for_each(|entry| store.evict(&self.room, entry.id()));
            Ok(())
        };
        // It fails only once the broker has closed.
        let _ = Hub::of(&self.broker).and_then(|hub| hub.with(evict));
    }

    pub(super) fn is_private(&self) -> bool {
        self.room[0] == PRIVATE
    }

    /// Keeps a list of the room's entries. `on_change` gets it, oldest first, once it is loaded and after each batch of
    /// changes. It runs on the hub's thread under no lock, and must not wait.
    pub(crate) fn roster(
        &self,
        on_change: impl Fn(&[PresenceEntry]) + Send + Sync + 'static,
    ) -> Result<Roster, Failure> {
        let (room, on_change) = (self.room.clone(), Box::new(on_change));
        let listener = Arc::new(Listener { room, on_change, is_due: false.into(), leavers: Lock::default() });
        let hub = Hub::of(&self.broker)?;
        let id = hub.new_id();
        hub.observe(&self.room, id, &Observer::Roster(listener.clone()))?;
        Ok(Roster { hub, id, listener })
    }
}

impl Roster {
    /// The entries, oldest first, as this broker knows them now. It is `None` until they have been loaded.
    pub fn entries(&self) -> Option<Vec<PresenceEntry>> {
        self.hub.loaded_entries(&self.listener.room)
    }

    /// The entries that have left since the last call, each with its last value. The first call gives none.
    pub fn take_leavers(&self) -> Vec<PresenceEntry> {
        self.listener.leavers.lock().replace(Vec::new()).unwrap_or_default()
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        self.hub.forget(&self.listener.room, self.id);
    }
}
