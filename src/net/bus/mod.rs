//! The machine bus: `ipc://`. Its protocol is in docs/contributors/bus-protocol.md.
//!
//! Members meet through the files of a [`directory`], and the [`mesh`] keeps a [`connection`] between each two. A member
//! lists its subscriptions in a [`journal`], in its [`member_file`], from which the others learn what is [`wanted`].
//!
//! A publish goes through the [`writer`]. The writer finds the channel's [`routes`], checks that there is [`room`], and
//! writes the message once, in a chunk of its own [`memory`]. Each [`feed`] lists the spans of such chunks that one
//! other member is to read. That member follows the feed in [`inbound`], takes a [`lease`] on each chunk, and delivers
//! the records in place, in [`reading`]. Its [`readers`] are the threads that wait in a receive, and the bus's
//! [`thread`]. While a client is full, its member [`holds`] publishers up. A feed that nobody reads may lie
//! [`dormant`]. The messages of a [`group`] do not use feeds.
//!
//! Invariant: no member waits for another to finish a step, and none trusts what it reads in another's memory.

#[cfg(feature = "server")]
pub(crate) mod buses;
mod connection;
mod directory;
#[cfg(fuzzing)]
#[path = "../../../tests/fuzz/bus_door.rs"]
mod door;
mod dormant;
mod feed;
mod flush;
mod gap;
mod group;
mod holds;
mod inbound;
mod journal;
mod lease;
mod loan;
mod member_file;
mod members;
mod memory;
mod mesh;
mod parkings;
mod protocol;
mod readers;
mod reading;
mod room;
mod routes;
mod shortcut;
mod state;
mod thread;
mod transport;
mod view;
mod wanted;
mod writer;

pub(super) use transport::connect;
