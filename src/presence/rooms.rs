//! A broker's copy of the rooms, and those who watch it.
//!
//! Invariant: every change of a room's entries goes through [`Rooms::tell`], so no watcher can miss one.

use std::sync::Arc;

use hashbrown::HashMap;

use super::PresenceEntry;
use super::hub::Hub;
use super::roster::Listener;
use super::store::Change;
use super::watcher::Watcher;
use crate::broker::BrokerState;

/// A byte that says whether the room is a user's or the library's, and then the room's name.
pub(crate) type Name = Arc<[u8]>;
pub(super) type Task = Box<dyn FnOnce(&Arc<Hub>) + Send>;

pub(crate) struct Rooms {
    #[allow(dead_code, reason = "the store of an embedded broker has no use for it")]
    pub broker: Arc<BrokerState>,
    /// The broker's id.
    pub owner: u64,
    /// This broker's entries, by id.
    pub own: HashMap<u64, (Name, PresenceEntry)>,
    all: HashMap<Name, Room>,
    /// What the thread that has the lock is to do once it has let go.
    pub(super) next: Vec<Task>,
    /// What the hub's thread is to do, in this order.
    pub(super) later: Vec<Task>,
}

#[derive(Default)]
struct Room {
    entries: HashMap<u64, PresenceEntry>,
    observers: HashMap<u64, Observer>,
    is_loaded: bool,
}

#[derive(Clone)]
pub(super) enum Observer {
    Watcher(Arc<Watcher>),
    Roster(Arc<Listener>),
}

pub(crate) fn oldest_first(mut entries: Vec<PresenceEntry>) -> Vec<PresenceEntry> {
    entries.sort_by_cached_key(PresenceEntry::seniority);
    entries
}

impl Rooms {
    pub(super) fn new(broker: Arc<BrokerState>) -> Self {
        Self { broker, owner: 0, own: HashMap::new(), all: HashMap::new(), next: Vec::new(), later: Vec::new() }
    }

    /// Has the hub's thread run `task` under no lock, after earlier ones. It must not wait.
    pub fn later(&mut self, task: impl FnOnce(&Arc<Hub>) + Send + 'static) {
        self.later.push(Box::new(task));
    }

    /// A room's entries, in no order.
    pub fn entries(&self, room: &[u8]) -> Vec<PresenceEntry> {
        self.all.get(room).map(|room| room.entries.values().cloned().collect()).unwrap_or_default()
    }

    pub(super) fn loaded_entries(&self, room: &[u8]) -> Option<Vec<PresenceEntry>> {
        self.all.get(room)?.is_loaded.then(|| self.entries(room))
    }

    #[cfg(feature = "ipc")]
    pub(super) fn get(&self, room: &[u8], id: u64) -> Option<&PresenceEntry> {
        self.all.get(room)?.entries.get(&id)
    }

    pub(super) fn apply(&mut self, room: &Name, change: Change) {
        match change.new {
            Some(entry) => self.put(room, entry),
            None => self.remove(room, change.entry().id()),
        }
    }

    /// Adds an entry, or replaces the one that has its id.
    pub fn put(&mut self, name: &Name, entry: PresenceEntry) {
        let room = self.all.entry(name.clone()).or_default();
        let old = room.entries.insert(entry.id(), entry.clone());
        if old.as_ref() != Some(&entry) {
            self.tell(name, &Change { old, new: Some(entry) });
        }
    }

    pub fn remove(&mut self, name: &[u8], id: u64) {
        if let Some(old) = self.all.get_mut(name).and_then(|room| room.entries.remove(&id)) {
            self.tell(name, &Change { old: Some(old), new: None });
            self.tidy(name);
        }
    }

    /// Makes the room have just these entries.
    #[cfg(feature = "redis")]
    pub fn replace(&mut self, name: &Name, entries: Vec<PresenceEntry>) {
        let ids: hashbrown::HashSet<_> = entries.iter().map(PresenceEntry::id).collect();
        self.entries(name).iter().filter(|old| !ids.contains(&old.id())).for_each(|old| self.remove(name, old.id()));
        oldest_first(entries).into_iter().for_each(|entry| self.put(name, entry));
    }

    pub fn mark_loaded(&mut self, name: &[u8]) {
        let Some(room) = self.all.get_mut(name).filter(|room| !room.is_loaded) else { return };
        room.is_loaded = true;
        for observer in room.observers.values() {
            if let Observer::Roster(listener) = observer {
                self.later.extend(listener.call());
            }
        }
    }

    fn tell(&mut self, name: &[u8], change: &Change) {
        for observer in self.all.get(name).into_iter().flat_map(|room| room.observers.values()) {
            match observer {
                Observer::Watcher(watcher) => watcher.add(change.clone()),
                Observer::Roster(listener) => {
                    change.old.iter().filter(|_| change.new.is_none()).for_each(|old| listener.note_leaver(old));
                    self.later.extend(listener.call());
                }
            }
        }
    }

    /// Tells the observer of what is there. Returns whether it is the room's first.
    pub(super) fn add_observer(&mut self, name: &Name, id: u64, observer: Observer) -> bool {
        match &observer {
            Observer::Watcher(watcher) => {
                let joins = oldest_first(self.entries(name)).into_iter();
                joins.for_each(|entry| watcher.add(Change { old: None, new: Some(entry) }));
            }
            Observer::Roster(listener) => self.later.extend(listener.call()),
        }
        let observers = &mut self.all.entry(name.clone()).or_default().observers;
        observers.insert(id, observer);
        observers.len() == 1
    }

    /// Returns the observer, and whether it was the room's last.
    pub(super) fn remove_observer(&mut self, name: &[u8], id: u64) -> Option<(Observer, bool)> {
        let room = self.all.get_mut(name)?;
        let removed = (room.observers.remove(&id)?, room.observers.is_empty());
        room.is_loaded &= !removed.1;
        self.tidy(name);
        Some(removed)
    }

    /// Gives up the watchers of a parent's rooms. Each is to be told that the entries which it knows have left.
    pub(super) fn take_watchers(&mut self) -> Vec<Arc<Watcher>> {
        let mut watchers = Vec::new();
        for room in self.all.values_mut() {
            for (_, observer) in room.observers.extract_if(|_, observer| matches!(observer, Observer::Watcher(_))) {
                let Observer::Watcher(watcher) = observer else { continue };
                let entries = oldest_first(room.entries.values().cloned().collect());
                entries.into_iter().for_each(|entry| watcher.add(Change { old: Some(entry), new: None }));
                watchers.push(watcher);
            }
        }
        watchers
    }

    /// The observers, for the caller to drop once it holds no lock.
    pub(super) fn clear(&mut self) -> Vec<Observer> {
        std::mem::take(&mut self.all).into_values().flat_map(|room| room.observers.into_values()).collect()
    }

    fn tidy(&mut self, name: &[u8]) {
        let Some(room) = self.all.get_mut(name) else { return };
        if room.entries.is_empty() && room.observers.is_empty() {
            self.all.remove(name);
        } else if room.entries.capacity() > 64 + 8 * room.entries.len() {
            // A list walks the whole table, so its cost would stay that of the room at its fullest.
            room.entries.shrink_to(2 * room.entries.len());
        }
    }
}
