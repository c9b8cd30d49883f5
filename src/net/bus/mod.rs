//! The machine bus: `ipc://`.
//!
//! Members meet through the socket files of a [`directory`], and each two keep a [`connection`]. Over it they
//! pass the descriptors of their [`memory`], in which each writes a [`ring`] for the other: its messages, and its
//! changes of subscription. Publishers write the rings themselves, in [`send`]. The bus's [`thread`] keeps the
//! [`mesh`] of connections, and it and waiting readers take from the rings, in [`inbound`].
//!
//! Invariant: a member writes only its own memory, and trusts nothing that it reads in another's.

mod connection;
mod directory;
#[cfg(fuzzing)]
#[path = "../../../fuzz/bus_door.rs"]
mod door;
mod flush;
mod inbound;
mod memory;
mod mesh;
mod outbound;
mod protocol;
mod ring;
mod send;
mod state;
mod thread;
mod transport;

pub(super) use transport::connect;
