//! The broker's subscriptions as the server has been told of them, and who gets each push.
//!
//! Every new subscription sends a SUBSCRIBE, even for a name that the server holds already: the
//! acknowledgement marks the place in the stream from which the subscription may hear pushes.
//!
//! Invariant: tickets rise in the order of sending, and a subscription hears a push exactly if it
//! is live and its ticket is at most `heard`. Only the network thread uses this.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use redis::Value::BulkString as Bytes;
use redis::{PushInfo, PushKind, Value};

use crate::delivery::arrivals::Arrivals;
use crate::delivery::broker::BrokerState;
use crate::delivery::{Subscription, SubscriptionRef};
use crate::ground::Thread;
use crate::pattern::path::literal_prefix;
use crate::routes::{Kind, Topic};

/// Messages that were read together are delivered together, up to this many. Given one at a time, at
/// the parser's pace, a reader would be woken for each.
const BURST: usize = 256;

/// A channel or a Redis pattern, as the server knows it.
#[derive(Clone, PartialEq)]
pub(super) struct Name {
    pub is_pattern: bool,
    pub text: Arc<[u8]>,
}

impl Name {
    /// A path pattern goes as a Redis pattern that covers it.
    fn of(topic: &Topic<Subscription>) -> Self {
        let text = if topic.kind() == Kind::Path {
            let escaped = |byte| b"*?[]\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
            literal_prefix(topic.name()).into_iter().flat_map(escaped).chain([b'*']).collect()
        } else {
            topic.name().into()
        };
        Self { is_pattern: topic.kind() != Kind::Channel, text }
    }
}

type Ticketed = (u64, Arc<Subscription>);

/// The subscriptions that share one name.
#[derive(Default)]
struct Sharers {
    /// Those to the name itself, oldest first. `left` of them have left, and go when that is half.
    exact: Vec<Ticketed>,
    left: usize,
    /// The path patterns that it covers, by address.
    paths: HashMap<usize, Ticketed>,
}

pub(super) struct Mirror {
    broker: Arc<BrokerState>,
    /// Channels, then patterns.
    names: [HashMap<Arc<[u8]>, Sharers>; 2],
    /// The subscribe commands that the server has yet to answer.
    awaited: VecDeque<(u64, Name)>,
    issued: u64,
    heard: u64,
    burst: Vec<Vec<Value>>,
    /// A message came with something other than bytes in it, so nothing after it can be trusted.
    pub is_torn: bool,
}

impl Mirror {
    pub fn new(broker: Arc<BrokerState>) -> Self {
        Self {
            broker,
            names: Default::default(),
            awaited: VecDeque::new(),
            issued: 0,
            heard: 0,
            burst: Vec::new(),
            is_torn: false,
        }
    }

    /// Returns the name to subscribe to, and the command's ticket.
    pub fn join(&mut self, new: Arc<Subscription>) -> (Name, u64) {
        let name = Name::of(&new.topic);
        let ticket = self.expect(name.clone());
        let sharers = self.names[usize::from(name.is_pattern)].entry(name.text.clone()).or_default();
        if new.topic.kind() == Kind::Path {
            sharers.paths.insert(Arc::as_ptr(&new).addr(), (ticket, new));
        } else {
            sharers.exact.push((ticket, new));
        }
        (name, ticket)
    }

    /// Returns the name to unsubscribe from, if this was the last to hold it.
    pub fn leave(&mut self, old: &Arc<Subscription>) -> Option<Name> {
        let name = Name::of(&old.topic);
        let names = &mut self.names[usize::from(name.is_pattern)];
        let sharers = names.get_mut(&name.text)?;
        if old.topic.kind() == Kind::Path {
            sharers.paths.remove(&Arc::as_ptr(old).addr());
        } else {
            // This also takes those whose own call is still to come, which then finds less to do.
            sharers.left += 1;
            if sharers.left * 2 >= sharers.exact.len() {
                sharers.exact.retain(|(_, subscription)| subscription.is_live());
                sharers.left = 0;
            }
        }
        if !sharers.exact.is_empty() || !sharers.paths.is_empty() {
            return None;
        }
        names.remove(&name.text);
        if names.len() < names.capacity() / 8 {
            names.shrink_to(names.len() * 2);
        }
        Some(name)
    }

    /// Notes that a subscribe command is being sent, and returns its ticket.
    pub fn expect(&mut self, name: Name) -> u64 {
        self.issued += 1;
        self.awaited.push_back((self.issued, name));
        self.issued
    }

    /// The server has answered every subscribe command up to this one.
    pub fn answered(&mut self, ticket: u64) {
        self.heard = self.heard.max(ticket);
        while self.awaited.front().is_some_and(|(awaited, _)| *awaited <= ticket) {
            self.awaited.pop_front();
        }
    }

    /// Starts over on a new connection, and returns the names that are still held.
    pub fn restart(&mut self) -> Vec<Name> {
        self.answered(self.issued);
        let is_held =
            |sharers: &Sharers| sharers.exact.iter().chain(sharers.paths.values()).any(|(_, it)| it.is_live());
        let mut held = Vec::new();
        for (names, is_pattern) in self.names.iter().zip([false, true]) {
            let names = names.iter().filter(|(_, sharers)| is_held(sharers));
            held.extend(names.map(|(text, _)| Name { is_pattern, text: text.clone() }));
        }
        held
    }

    /// Takes a push. Call [`deliver_burst`](Self::deliver_burst) after the last, before anything else.
    pub fn hear(&mut self, push: PushInfo) {
        match (&push.kind, &push.data[..]) {
            _ if self.is_torn => {}
            (PushKind::Message | PushKind::PMessage, parts) if !parts.iter().all(|part| matches!(part, Bytes(_))) => {
                self.is_torn = true;
            }
            (PushKind::Message | PushKind::PMessage, _) => {
                self.burst.push(push.data);
                if self.burst.len() == BURST {
                    self.deliver_burst();
                }
            }
            (PushKind::Subscribe | PushKind::PSubscribe, [Bytes(text), ..]) => {
                self.deliver_burst();
                // A refusal is not a push, so those before this one were refused.
                let is_pattern = push.kind == PushKind::PSubscribe;
                let is_it = |(_, name): &&(u64, Name)| name.is_pattern == is_pattern && *name.text == **text;
                if let Some(&(ticket, _)) = self.awaited.iter().find(is_it) {
                    self.answered(ticket);
                }
            }
            _ => {}
        }
    }

    pub fn deliver_burst(&mut self) {
        if self.burst.is_empty() {
            return;
        }
        let thread = Thread::current();
        let (mut arrivals, mut paths) = (Arrivals::new(&self.broker, &thread), Vec::new());
        for message in &self.burst {
            let (sharers, channel, data) = match &message[..] {
                [Bytes(channel), Bytes(data)] => (self.names[0].get(&channel[..]), channel, data),
                [Bytes(pattern), Bytes(channel), Bytes(data)] => (self.names[1].get(&pattern[..]), channel, data),
                _ => continue,
            };
            let Some(sharers) = sharers else { continue };
            if !sharers.paths.is_empty() {
                // The broker's index finds the few that match among any number that share a prefix.
                arrivals.resolve(channel, |receiver| {
                    paths.extend(sharers.paths.get(&std::ptr::from_ref(receiver.get()).addr()));
                });
            }
            let all = sharers.exact.iter().chain(paths.drain(..));
            let hearing = all.filter(|(ticket, subscription)| *ticket <= self.heard && subscription.is_live());
            _ = arrivals.deliver(channel, data, hearing.map(|(_, subscription)| SubscriptionRef::of(subscription)));
        }
        self.burst.clear();
    }
}
