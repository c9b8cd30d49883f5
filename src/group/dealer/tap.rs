//! The plain subscriptions through which a dealer gets its group's messages, each one once, with the markers among them.

use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashSet;

use super::echo::{Announced, companion_of};
use super::wire::{self, Address, Item, Marker, Topic};
use crate::pattern::{PathPattern, glob};
use crate::routes::Kind;
use crate::{Mailbox, OwnedMessage, Result};

type Pattern = Option<Box<[u8]>>;

pub(super) enum Tapped {
    Job(Item),
    /// With its sender and its claim.
    Marker(Marker, Address, u64),
    /// Messages have been missed, and perhaps markers.
    Gap,
}

pub(super) struct Tap {
    pub mailbox: Arc<Mailbox>,
    group: u64,
    topics: HashSet<Topic>,
    announced: Announced,
    has_had_patterns: bool,
    /// The last message, and the patterns by which it has come.
    last: Option<(Rc<OwnedMessage>, Vec<Pattern>)>,
}

/// Subscribes a tap's mailbox to one of its group's topics. The companion comes first, so that no message is heard
/// without its marker.
pub(super) fn subscribe(mailbox: &Mailbox, group: u64, kind: Kind, name: &[u8]) -> Result<()> {
    companion_of(mailbox.broker(), group, name).map(|companion| mailbox.subscribe(companion)).transpose()?;
    mailbox.subscribe_to(kind, name).map(drop)
}

impl Tap {
    /// `mailbox` must be subscribed to the group's markers.
    pub fn new(mailbox: Arc<Mailbox>, group: u64) -> Self {
        let (topics, announced) = Default::default();
        Self { mailbox, group, topics, announced, has_had_patterns: false, last: None }
    }

    pub fn add(&mut self, topic: Topic) {
        self.has_had_patterns |= topic.0 != Kind::Channel;
        // It fails only for a closed broker, or for a topic that this link cannot carry but another member's can.
        let _ = subscribe(&self.mailbox, self.group, topic.0, &topic.1);
        self.topics.insert(topic);
    }

    pub fn add_all(&mut self, topics: &HashSet<&Topic>) {
        let new: Vec<_> =
            topics.iter().filter(|topic| !self.topics.contains(**topic)).map(|it| (*it).clone()).collect();
        new.into_iter().for_each(|topic| self.add(topic));
    }

    pub fn leave_all_but(&mut self, topics: &HashSet<&Topic>) {
        for (kind, name) in self.topics.extract_if(|topic| !topics.contains(topic)) {
            // These fail only for a closed broker.
            let _ = self.mailbox.unsubscribe_from(kind, &name);
            let _ = companion_of(self.mailbox.broker(), self.group, &name).map(|it| self.mailbox.unsubscribe(it));
        }
    }

    pub fn next(&mut self) -> Option<Tapped> {
        loop {
            let message = self.mailbox.try_receive().ok()?;
            if message.gap().is_some() {
                return Some(Tapped::Gap);
            }
            if message.channel().starts_with(wire::PREFIX.as_bytes()) {
                match Marker::from_bytes(message.data()).filter(|_| message.pattern().is_none()) {
                    Some((Marker::Own, from, hash)) => self.announced.add(hash, from.broker),
                    Some((marker, from, claim)) => return Some(Tapped::Marker(marker, from, claim)),
                    None => {}
                }
                continue;
            }
            let message = Rc::new(message);
            if !self.has_had_patterns || !self.is_another_copy(&message) {
                let origin = self.announced.take_origin(&message);
                return Some(Tapped::Job(Item::Job(message, origin)));
            }
        }
    }

    /// A server sends a publish once for each subscription that matches, with nothing between. So an equal message is
    /// the same publish, unless it has come by that subscription already.
    fn is_another_copy(&mut self, message: &Rc<OwnedMessage>) -> bool {
        let (pattern, ways) = (message.pattern().map(Box::from), self.ways_of(message));
        if let Some((last, patterns)) = &mut self.last
            && (last.channel(), last.data()) == (message.channel(), message.data())
            && patterns.iter().filter(|seen| **seen == pattern).count() < ways
        {
            patterns.push(pattern);
            return true;
        }
        self.last = Some((message.clone(), vec![pattern]));
        false
    }

    /// How many subscriptions bring a message with this pattern. A Redis pattern and a path pattern can be the same text.
    fn ways_of(&self, message: &OwnedMessage) -> usize {
        let is_both = |text: &[u8]| {
            [Kind::Path, Kind::Pattern].into_iter().all(|kind| self.topics.contains(&(kind, Box::from(text))))
                && glob::matches(text, message.channel())
                && PathPattern::new(text).is_ok_and(|path| path.matches(message.channel()))
        };
        1 + usize::from(message.pattern().is_some_and(is_both))
    }
}
