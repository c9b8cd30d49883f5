//! Groups on a bus.
//!
//! A publisher keeps each line as a [`queue`] of chunks in its own memory, and lists the line in its control memory.
//! Its [`outgoing`] side learns of each group member from an [`entry`] in a member file, and [`calling`] wakes the idle
//! ones. A member's [`incoming`] side takes from the lines of every publisher, itself included. When a publisher has
//! gone, [`adoption`] moves the messages that it left to other members' lines, where newcomers can reach them. If
//! nobody is left to do that, [`traces`] tell a later member of the loss. [`bounds`] limits what frozen groups pin.
//!
//! Invariant: the writer's lock comes before the groups', and that before the incoming side's.

mod adoption;
mod bounds;
mod calling;
mod entry;
mod incoming;
mod outgoing;
mod queue;
mod traces;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

pub(super) use bounds::MOST_RESERVED;
pub(super) use entry::GroupEntry;
use incoming::Incoming;
pub(super) use outgoing::Outgoing;

use super::connection::Connection;
use super::state::State;
use super::view::View;
use crate::broker::Subscription;
use crate::broker::group::{BUCKETS, Sender, Supply, Taker, Want};
use crate::message::{Envelope, Records};
use crate::net::line_words::{LineWords, Readiness};
use crate::net::words::Doorbell;
use crate::routes::Kind;
use crate::sync::{Lock, Thread};

/// How many lines a publisher can have.
const LINES: usize = 1024;

/// The part of a member's control memory that is for groups.
#[repr(C, align(128))]
pub(super) struct GroupWords {
    /// How many lines it has opened so far, and how many places in `lines` it has used for them.
    opened: AtomicU64,
    used: AtomicU64,
    _apart: [u64; 14],
    /// A bit for each bucket for which a publisher has called.
    called: AtomicU64,
    /// Not 0 if a publisher asks this broker to show the progress of its groups' members.
    asked: AtomicU64,
    _also_apart: [u64; 14],
    /// For each bucket: whether a member is idle, and whether one is looking.
    idle: [Readiness; BUCKETS],
    looking: [Readiness; BUCKETS],
    lines: [LineWords; LINES],
}

impl GroupWords {
    #[inline]
    pub fn take_calls(&self) -> u64 {
        if self.called.load(Relaxed) == 0 { 0 } else { self.called.swap(0, SeqCst) }
    }

    pub fn take_question(&self) -> bool {
        self.asked.load(Relaxed) != 0 && self.asked.swap(0, SeqCst) != 0
    }
}

/// A subscription of one of this broker's own members, and whether it has begun.
type Change = (Taker, Kind, Box<[u8]>, bool);

/// What a member's threads share for groups.
#[derive(Default)]
pub(super) struct Groups {
    incoming: Lock<Incoming>,
    /// The changes that the writer has yet to take in.
    changes: Lock<Vec<Change>>,
    has_had_members: AtomicBool,
    /// Whether the bus's thread has to see to idle members that were passed over.
    must_recall: AtomicBool,
    /// Whether it has to see to publishers that have gone, or to their traces.
    has_orphans: AtomicBool,
    /// Whether the bus's thread has to wake this member's own publishers, because its clients have made room.
    has_made_room: AtomicBool,
}

impl State {
    /// Tells this member's own writer of a group's subscription.
    pub fn change_group(&self, subscription: &Subscription, has_begun: bool) {
        const MANY: usize = 256;
        let (topic, mut changes) = (&subscription.topic, self.groups.changes.lock());
        changes.push((Taker::of(&subscription.client, self.id.0), topic.kind(), topic.name().into(), has_begun));
        let are_many = changes.len() > MANY;
        drop(changes);
        self.groups.has_had_members.store(true, Relaxed);
        self.control.doorbell.ring(Doorbell::SUBSCRIPTIONS);
        if are_many {
            self.ask_for_care();
        }
    }

    /// Lets members take from a publisher: another member of the bus, or with no connection this one.
    pub fn add_publisher(&self, connection: Option<Arc<Connection>>, view: View) {
        connection.as_ref().inspect(|connection| _ = traces::lock(&connection.file));
        self.groups.incoming.lock().add(connection, view);
    }

    /// Has the bus's thread wake this member's publishers that wait for room. The caller cannot do it, because no waker
    /// may run under the locks that a take holds.
    fn wake_own_publishers(&self) {
        self.groups.has_made_room.store(true, SeqCst);
        self.wake_thread();
    }

    /// Lets go of the other members' memory.
    pub fn forget_publishers(&self) {
        let old = std::mem::take(&mut *self.groups.incoming.lock());
        drop(old);
    }
}

impl Supply for State {
    fn take(&self, want: &mut Want<'_>) -> Option<Records> {
        let mut incoming = self.groups.incoming.lock();
        let taken = incoming.take(self, want);
        let faults = std::mem::take(&mut incoming.faults);
        drop(incoming);
        faults.into_iter().for_each(|(connection, fault)| self.give_up(&connection, fault));
        taken
    }

    fn set_idle(&self, bucket: usize, is_idle: bool) {
        self.control.groups.idle[bucket].set(is_idle);
        if is_idle {
            fence(SeqCst);
            self.groups.incoming.lock().park(self, bucket);
        }
    }

    fn set_looking(&self, bucket: usize, is_looking: bool) {
        self.control.groups.looking[bucket].set(is_looking);
    }

    fn hand_back(&self, sender: Sender, envelope: &Envelope<'_>) -> bool {
        let thread = Thread::current();
        self.lock_writer(&thread).as_mut().is_some_and(|writer| {
            writer.take_in_news(self);
            writer.pass_on(self, sender, envelope, (0, 0))
        })
    }

    fn drop_unwanted(&self, group: u64) -> u64 {
        self.adopt_all();
        self.groups.incoming.lock().wake_publishers(self);
        let thread = Thread::current();
        let unwanted = self.lock_writer(&thread).as_mut().and_then(|writer| {
            writer.take_in_news(self);
            Some(writer.groups.as_mut()?.sorter.drop_unwanted(Some(group), Duration::ZERO).count)
        });
        unwanted.unwrap_or(0)
    }

    fn take_dropped(&self) -> Vec<Box<[u8]>> {
        let thread = Thread::current();
        let mut writer = self.lock_writer(&thread);
        let groups = writer.as_mut().and_then(|writer| writer.groups.as_mut());
        groups.map(|groups| std::mem::take(&mut groups.sorter.dropped)).unwrap_or_default()
    }

    fn has_waiting_before(&self, group: u64, stamp: u64) -> bool {
        self.groups.incoming.lock().has_waiting_before(self, group, stamp)
    }

    fn visit_takers(&self, channel: Option<&[u8]>, visit: &mut dyn FnMut(&Taker)) {
        if let Some(writer) = &mut *self.lock_writer(&Thread::current()) {
            writer.heed_news(self);
            writer.groups.iter_mut().for_each(|groups| groups.sorter.visit_takers(channel, self.id.0, visit));
        }
    }
}
