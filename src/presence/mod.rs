//! Presence: who is in a room.
//!
//! A broker keeps a copy of the [`rooms`] that it uses. A [`store`] keeps the copy up to date: trivially in one
//! process, from [`files`] on a bus, or from a Redis server. Events are the changes of the copy, so applying them
//! always gives the copy, even if messages were lost on the way. Each [`watcher`] gets the events at its own pace. The
//! [`hub`] holds these parts and their thread.
//!
//! docs/contributors/presence.md has the formats.

mod entry;
#[cfg(feature = "ipc")]
mod files;
mod handle;
pub(crate) mod hub;
pub(crate) mod rooms;
mod roster;
pub(crate) mod store;
mod watcher;

pub use entry::{
    MAX_PRESENCE_KEY_LEN, MAX_PRESENCE_VALUE_LEN, MAX_ROOM_LEN, PresenceChange, PresenceEntry, PresenceEvent,
};
pub use handle::{Joined, Presence, PresenceWatch};
pub(crate) use roster::Roster;
