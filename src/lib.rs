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

mod broker;
mod callback;
mod client;
mod connect;
mod delivery;
mod error;
mod ffi;
mod hook;
mod hub;
mod limits;
#[cfg(feature = "redis")]
mod link;
mod mailbox;
mod membership;
mod message;
#[cfg(pubsub_model)]
mod model;
#[cfg(feature = "napi")]
#[path = "../bindings/node/src/mod.rs"]
mod node;
mod options;
#[cfg_attr(pubsub_model, expect(dead_code, reason = "the models stand in for its fence and its thread key"))]
mod os;
mod pattern;
#[cfg(feature = "pyo3")]
#[path = "../bindings/python/src/mod.rs"]
mod python;
mod reclaim;
mod routes;
#[cfg(any(feature = "redis", feature = "server"))]
mod runtime;
#[cfg(feature = "server")]
mod server;
mod sync;
mod table;
mod uplink;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

pub use broker::{Broker, Totals};
pub use client::Client;
pub use connect::ConnectOptions;
pub use delivery::teardown::Freed;
pub use error::{Error, Failure, Result};
pub use limits::{MAX_CHANNEL_LEN, MAX_PATTERN_LEN, MAX_PAYLOAD_LEN};
pub use mailbox::Mailbox;
pub use message::{Message, OwnedMessage};
pub use options::{MailboxOptions, Overflow, Queued};
#[cfg(feature = "server")]
pub use server::{ListenOptions, Server, ServerTotals};
pub use uplink::Status;
