//! The mailbox behind a service or a requester, whose messages only the core can make sense of.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use super::errors::OrRaise;
use super::handle::Handle;
use super::waker::LoopWaker;
use super::watchers::Watchers;
use crate::ffi::bridge::Client;
use crate::{Error, MailboxOptions, OwnedMessage};

pub(super) struct Inbox {
    pub client: Client,
    watchers: Arc<Watchers>,
}

impl Inbox {
    pub fn new(py: Python<'_>, handle: &Handle, options: MailboxOptions) -> PyResult<Self> {
        Ok(Self { client: handle.broker(py)?.mailbox(options).or_raise(py)?, watchers: Arc::default() })
    }

    /// The next message, or `None` if there is none yet.
    pub fn take(&self) -> crate::Result<Option<OwnedMessage>> {
        self.receive(Duration::ZERO)
    }

    /// The next message, or `None` once `timeout` has passed.
    pub fn receive(&self, timeout: Duration) -> crate::Result<Option<OwnedMessage>> {
        match self.client.receive(Some(timeout)) {
            Err(Error::Timeout) => Ok(None),
            received => received.map(Some),
        }
    }

    /// Gives `waker` the token, once, as soon as `take` may have something.
    pub fn watch(&self, py: Python<'_>, waker: &LoopWaker, token: usize) -> PyResult<()> {
        self.watchers.add(waker, token);
        let watchers = self.watchers.clone();
        self.client.set_waker(move || watchers.wake()).or_raise(py)
    }

    pub fn unwatch(&self, waker: &LoopWaker) {
        self.watchers.remove(waker);
    }
}
