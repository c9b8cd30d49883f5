//! Requests, and their replies.
//!
//! The servers of a channel are a group. Each server also has an entry in a private room of presence, which is the
//! channel's [`roster`]. A [`Requester`] publishes a request to the group, and gets the reply on a channel of its own,
//! its *inbox*. The roster tells the requester whether anybody serves the channel, which servers a gather must wait
//! for, and which have died.
//!
//! [`Requester`] and [`Responder`] work with any client, so an event loop needs nothing else. The calls in [`call`],
//! [`future`] and [`service`] are made of those two and a mailbox. The formats are in [`wire`].

mod call;
mod desk;
#[cfg(fuzzing)]
#[path = "../../tests/fuzz/trailer_door.rs"]
mod door;
mod doubt;
mod future;
mod payload;
mod pending;
mod requester;
mod responder;
mod roster;
mod service;
mod wire;

#[allow(unused_imports, reason = "only the bindings wait in slices")]
pub(crate) use call::Call;
pub use call::Gathered;
pub use payload::Payload;
pub use pending::{Progress, Whom};
pub use requester::Requester;
pub use responder::{ReplyTo, Request, Responder};
pub use service::Service;
#[allow(unused_imports, reason = "only the bindings look into a message by themselves")]
pub(crate) use wire::{TO_ALL, contents, opened};
