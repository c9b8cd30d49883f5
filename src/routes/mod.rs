//! Who is subscribed to what: from each topic to its clients, and from each client to its topics.
//!
//! The client is a parameter: this layer knows nothing of how one is delivered to.
//!
//! Invariant: both sides change together, under one lock, whose holder is "the writer". Publishers read
//! under a pin and write nothing. A topic is in the tables exactly while it has a subscription, and a
//! subscription is retired only after it is unlinked, which keeps its topic and its client alive for
//! every reader that could have seen it.

mod holdings;
mod own;
mod subscribers;
mod subscription;
mod tables;
mod topic;
mod writer;

pub(crate) use holdings::{Holdings, Subscriber};
#[allow(unused_imports, reason = "only higher layers make such names")]
pub(crate) use own::{OWN_PREFIX, REQUESTS_PREFIX, is_own, may_see};
pub(crate) use subscribers::{Class, Destination, Entry, Snapshot};
pub(crate) use subscription::Subscription;
pub(crate) use tables::Routes;
pub(crate) use topic::{Kind, Topic};
pub(crate) use writer::Writer;
