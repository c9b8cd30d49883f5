//! `pubsub_backlog`: an interpreter's place in a broker. Only the bindings use it, so nothing is exported.

use std::sync::Arc;

use super::args::{Bytes, Out, check};
use super::broker::{Broker, OwnBroker};
use super::callbacks::{ClientId, ForeignHost, OwnHost, Route, Visitor};
use super::client::Client;
use super::options::pubsub_mailbox_options;
use super::sized::Stated;
use super::table::{AnyHandle, Leaving, Object, OwnHandle, VisitReceiver, pubsub_backlog};
use super::types::pubsub_client;
use crate::api;
use crate::delivery::Host;
use crate::delivery::callback::Callback;
use crate::ground::limits;
use crate::{MailboxOptions, Message, Overflow, Result};

// This copy's entries

impl Object for pubsub_backlog {
    type Value = api::backlog::Backlog;
}

type OwnBacklog = OwnHandle<pubsub_backlog>;

pub(super) fn backlog_new(
    broker: OwnBroker,
    host: Result<ForeignHost>,
    out: Out<*mut pubsub_backlog>,
) -> Result<usize> {
    out.fill(|| Ok(broker.create(api::backlog::Backlog::new(&broker, Arc::new(host?)))))
}

pub(super) fn backlog_free(_: Leaving<pubsub_backlog>) -> Result<usize> {
    Ok(0)
}

pub(super) fn backlog_client_new(
    backlog: OwnBacklog,
    options: Stated<pubsub_mailbox_options>,
    callback: Result<Callback>,
    out: Out<*mut pubsub_client>,
) -> Result<usize> {
    out.fill(|| Ok(backlog.create(backlog.client(options.read()?, callback?))))
}

#[inline(always)]
pub(super) fn backlog_publish(
    backlog: OwnBacklog,
    channel: Bytes,
    data: Bytes,
    note: usize,
    nested: bool,
) -> Result<usize> {
    backlog.publish(channel.within(limits::CHANNEL)?, data.within(limits::PAYLOAD)?, note, nested)
}

pub(super) fn backlog_run_nested(backlog: OwnBacklog) -> Result<usize> {
    backlog.run_nested();
    Ok(0)
}

pub(super) fn backlog_drain(backlog: OwnBacklog, most: usize) -> Result<usize> {
    Ok(backlog.drain(most).into())
}

pub(super) fn backlog_resolve(backlog: OwnBacklog, channel: Bytes, visitor: Visitor<VisitReceiver>) -> Result<usize> {
    Ok(backlog.resolve(channel.within(limits::CHANNEL)?, |data, pattern| visitor.show(data, pattern)).into())
}

pub(super) fn backlog_count(backlog: OwnBacklog, published: u64, matched: u64) -> Result<usize> {
    backlog.count(published, matched);
    Ok(0)
}

// The bridge

/// An interpreter's place in a broker of any copy, as [`api::backlog::Backlog`] describes it.
pub(crate) struct Backlog(AnyHandle<pubsub_backlog>);

impl Backlog {
    /// Any thread may drop `host`. Its methods must not panic.
    pub fn new<H: Host + 'static>(broker: &Broker, host: H) -> Result<Self> {
        AnyHandle::made_by(|out| broker.0.backlog_new(OwnHost(host), out)).map(Self)
    }

    /// `options` bound its share of the backlog. Any thread may drop `callback`, which must capture
    /// something for the client's [`id`](Client::id) to be its own.
    pub fn client(
        &self,
        options: MailboxOptions,
        callback: impl Fn(&Message) + Send + Sync + 'static,
    ) -> Result<Client> {
        let options = pubsub_mailbox_options::new(options, Overflow::DropOldest);
        let callback = Callback::from_closure(callback);
        let id = Some(ClientId(callback.data.pointer().addr()));
        Ok(Client { handle: AnyHandle::made_by(|out| self.0.backlog_client_new(&options, callback, out))?, id })
    }

    /// Publishes, and runs this backlog's callbacks on this thread.
    ///
    /// Those that run at once find `note` in the message. It starts at 0 for a message that was
    /// queued, and callbacks may change it for those that follow. With `nested`, the publish is
    /// queued as if a callback had made it, until [`run_nested`](Self::run_nested).
    #[inline]
    pub fn publish(&self, channel: &[u8], data: &[u8], note: usize, nested: bool) -> Result<usize> {
        check(self.0.backlog_publish(channel, data, note, nested))
    }

    pub fn run_nested(&self) {
        self.0.backlog_run_nested();
    }

    /// Runs about `most` waiting callbacks, each message as an outermost publish. Returns whether to
    /// call again; if not, the host is woken when there is more.
    pub fn drain(&self, most: usize) -> bool {
        self.0.backlog_drain(most) > 0
    }

    /// Who a publish to `channel` would call, if all its receivers are this backlog's. It holds while
    /// the broker's generation is what it was before.
    pub fn resolve(&self, channel: &[u8]) -> Result<Option<Route>> {
        let mut route = Route::new();
        Ok((check(self.0.backlog_resolve(channel, &mut route))? > 0).then_some(route))
    }

    /// Adds publishes that the host delivered by itself, along a resolved route, to the totals.
    pub fn count(&self, published: u64, matched: u64) {
        self.0.backlog_count(published, matched);
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { self.0.backlog_free() };
    }
}
