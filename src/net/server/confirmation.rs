//! On a bus, the wait between a subscription and its acknowledgement.
//!
//! A Redis client takes an acknowledgement to mean that it gets all that is published from then on,
//! so none is sent until the other members hold the subscription.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Timeout, timeout};

use crate::Client;

/// The bus passes over a frozen member sooner. This is for an answer that waits behind a slow hook.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Confirmation(Pin<Box<Timeout<oneshot::Receiver<()>>>>);

impl Confirmation {
    pub fn ask(client: &Client) -> Self {
        let (answered, answer) = oneshot::channel();
        client.flush_then(PATIENCE, Box::new(move |_| drop(answered)));
        Self(Box::pin(timeout(PATIENCE, answer)))
    }

    /// If it is, `context` is woken when that changes.
    pub fn is_awaited(&mut self, context: &mut Context<'_>) -> bool {
        self.0.as_mut().poll(context).is_pending()
    }
}
