//! Redis's publish/subscribe inside your own process.
//!
//! A [`Broker`] maps channels and patterns to clients. A [`Client`] receives through a callback, on
//! the publishing thread; a [`Mailbox`] receives from a bounded queue, on any thread. Channels,
//! patterns and payloads are arbitrary bytes.
//!
//! ```
//! use pubsub::{Broker, MailboxOptions};
//!
//! let broker = Broker::new();
//! let logger = broker.client(|message| println!("{message:?}"));
//! logger.psubscribe("hello_*")?;
//! let mailbox = broker.mailbox(MailboxOptions::new());
//! mailbox.subscribe("hello_1")?;
//!
//! assert_eq!(broker.publish("hello_1", "hi")?, 2);
//! assert_eq!(mailbox.receive()?.data(), b"hi");
//! # Ok::<(), pubsub::Error>(())
//! ```

// The layers, from the bottom. Each imports only those before it.
#[cfg_attr(
    pubsub_model,
    allow(dead_code, unused_imports, reason = "the models stand in for its fence and its thread key")
)]
mod sys;

mod ground;

mod pattern;

mod routes;

mod delivery;

mod api;

mod net;

mod ffi;

#[cfg(feature = "napi")]
#[path = "../bindings/node/src/mod.rs"]
mod node;
#[cfg(feature = "pyo3")]
#[path = "../bindings/python/src/mod.rs"]
mod python;

#[cfg(pubsub_model)]
mod model;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

pub use api::broker::Broker;
pub use api::client::Client;
pub use api::mailbox::Mailbox;
pub use delivery::broker::Totals;
pub use delivery::message::{Message, OwnedMessage};
pub use delivery::options::{MailboxOptions, Overflow, Queued};
pub use delivery::transport::{LinkTotals, Status};
pub use ground::error::{Error, Failure, Result};
pub use ground::limits::{MAX_CHANNEL_LEN, MAX_PATTERN_LEN, MAX_PAYLOAD_LEN};
pub use ground::teardown::Freed;
pub use net::options::ConnectOptions;
#[cfg(feature = "server")]
pub use net::server::{ListenOptions, Server, ServerTotals};
