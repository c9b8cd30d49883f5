//! Getting a message to its receivers: mailboxes, callbacks, the backlog for those that cannot be called
//! from the publisher's thread, and a transport. Start reading at [`publish`].

#[cfg(feature = "redis")]
pub(crate) mod arrivals;
mod backlog;
pub(crate) mod broker;
mod call;
pub(crate) mod callback;
mod callbacks;
mod chunk;
mod client;
mod cut_off;
#[cfg(feature = "server")]
mod direct;
#[cfg(feature = "ipc")]
pub(crate) mod holding;
pub(crate) mod hook;
mod lane;
mod latest;
mod lent;
mod mailbox;
#[cfg(feature = "server")]
mod memory;
pub(crate) mod message;
mod offer;
mod offers;
pub(crate) mod options;
mod origin;
mod pending;
mod publish;
mod publish_with;
mod queue;
mod realtime;
pub(crate) mod ring;
mod select;
mod share;
mod spool;
pub(crate) mod stored;
#[cfg(any(feature = "ipc", feature = "redis", feature = "server"))]
mod thread;
pub(crate) mod transport;
mod waiting;

pub(crate) use backlog::{Backlog, ClientState, Host, Subscription, SubscriptionRef};
pub(crate) use call::PublishCall;
#[allow(unused_imports, reason = "only the bindings stop a drain")]
pub(crate) use callbacks::STOP_DRAIN;
pub(crate) use client::Inbox;
pub(crate) use mailbox::Queue;
pub(crate) use origin::{Origin, PublishOptions};
pub(crate) use publish::publish;
pub(crate) use publish_with::{Published, publish_with};
#[cfg(any(feature = "ipc", feature = "redis", feature = "server"))]
pub(crate) use thread::start_delivery_thread;
#[cfg(feature = "server")]
pub(crate) use {direct::post, direct::publish_through, memory::Memory, stored::Front};
#[cfg(feature = "ipc")]
pub(crate) use {
    select::{Receivers, Scratch, select},
    waiting::Source,
};
