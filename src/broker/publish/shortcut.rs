//! When a thread takes the broker's [shortcut](crate::message::shortcut), and when it asks for it.
//!
//! Asking for the shortcut costs about as much as one publish, and another thread pays microseconds to end a loan. So
//! each thread keeps a balance. Every publish adds to it, a publish through the shortcut adds more, and asking takes
//! from it. A thread that gains little from the shortcut therefore seldom asks. An ask that teaches the shortcut a new
//! channel is charged only when the shortcut forgets that channel.

use std::cell::Cell;
use std::sync::atomic::Ordering::Acquire;

use super::PublishCall;
use crate::message::Envelope;
use crate::message::shortcut::{LastLoan, Taken};
use crate::routes::{Class, Destination};
use crate::sync::Thread;

const GAIN: i32 = 4;
const COST: i32 = 16;
/// Each refusal in a row costs twice as much as the last, up to this.
const MOST_COST_OF_REFUSAL: i32 = 256;
const COST_OF_INTERRUPTION: i32 = 4096;
const MOST: i32 = 512;

/// What a lane keeps to decide whether to try the shortcut, and whether to ask for it.
pub(super) struct Standing {
    balance: Cell<i32>,
    /// Whether it is worth a try. The loan may have ended since.
    has_loan: Cell<bool>,
    cost_of_refusal: Cell<i32>,
}

impl Default for Standing {
    fn default() -> Self {
        Self { balance: Cell::new(-1024), has_loan: false.into(), cost_of_refusal: COST.into() }
    }
}

impl Standing {
    /// Call it after a publish that the shortcut might have served. Returns whether to ask for that.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.balance.set(self.balance.get() + 1);
        self.balance.get() > 0 && !cfg!(pubsub_model)
    }
}

impl PublishCall<'_> {
    /// Tries to publish a small message by the shortcut. It wakes readers itself, so it never gives [`Taken::MustWake`].
    #[inline(always)]
    pub(super) fn take_shortcut(&self, thread: &Thread, envelope: &Envelope<'_>) -> Taken {
        if !self.lane.shortcut.has_loan.get() || !envelope.extra.is_empty() || envelope.stored.is_some() {
            return Taken::Missed;
        }
        let broker = self.broker;
        let Some(shortcut) = broker.log.existing_shortcut() else { return Taken::Missed };
        match shortcut.publish(thread, broker.generation(), envelope.channel, envelope.data) {
            Taken::Sent(count) => {
                self.lane.count(1, count as u64);
                Taken::Sent(count)
            }
            // On a bus, room here is checked as part of sending.
            Taken::Unwanted if !self.must_check_room() => Taken::Unwanted,
            other => Self { ..*self }.leave_shortcut(thread, other == Taken::MustWake),
        }
    }

    #[cold]
    #[inline(never)]
    fn leave_shortcut(self, thread: &Thread, is_written: bool) -> Taken {
        self.lane.shortcut.has_loan.set(false);
        if !is_written {
            return Taken::Missed;
        }
        self.broker.transport().inspect(|transport| transport.end_shortcut(thread));
        self.lane.count(1, 0);
        Taken::Sent(0)
    }

    /// Asks for the chunk to which messages to `channel` go, if they go nowhere else. On a bus they may also go
    /// to no other member, which is worth knowing too.
    #[cold]
    pub(super) fn ask_for_shortcut(self, channel: &[u8]) {
        // It is loaded first, so a change of the routes that is not seen below ends the loan.
        let (thread, generation) = (Thread::current(), self.broker.generation().load(Acquire));
        let (destination, key, count, has_lossy) = self
            .resolve(channel, |all| (all.destination(), all.key(None), all.count(), all.key(Some(Class::Lossy)) != 0));
        let last = match self.broker.transport() {
            // An odd generation means that the routes are changing, so the shortcut's known channels may be out of
            // date.
            _ if generation % 2 == 1 => None,
            // A bus must see each publish to a lossy client here, since it may have put off older messages for it.
            Some(transport) if !has_lossy => transport.begin_shortcut(&thread, channel, generation, count > 0),
            None if destination == Destination::MAILBOX => {
                self.broker.log.write().begin_shortcut(&thread, key, channel, (generation, count))
            }
            _ => None,
        };
        let standing = &self.lane.shortcut;
        let refusal = standing.cost_of_refusal.get();
        standing.cost_of_refusal.set(if last.is_some() { COST } else { MOST_COST_OF_REFUSAL.min(2 * refusal) });
        let change = match last {
            None => -refusal,
            Some(LastLoan { messages, was_interrupted, has_learnt, forgotten }) => {
                let asks = forgotten + usize::from(!has_learnt);
                messages as i32 * GAIN - asks as i32 * COST - i32::from(was_interrupted) * COST_OF_INTERRUPTION
            }
        };
        standing.balance.set((standing.balance.get() + change).min(MOST));
        standing.has_loan.set(last.is_some());
    }
}
