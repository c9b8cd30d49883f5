//! The shortcut: one thread's right to append to one chunk, with no lock and no look at the routes.
//!
//! A stream of messages mostly goes to the same receivers, and so to the same chunk. The owner of that chunk, which is the
//! log or the bus's writer, lends its free end as an [`Offer`]. A publish to a channel that is known to lead there then only
//! writes its record. On a bus, one to a channel that is known to be wanted by no other member skips the bus's writer.
//! Anything else goes the usual way.
//!
//! Invariant: the owner [ends](Shortcut::end) the loan before it does anything else. Of the owner's state, a publish
//! changes only the chunk's committed word, so a fork in the middle of a publish leaves nothing half done.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};

use super::Envelope;
use super::known::{KnownChannels, SHORT};
use super::record::{self, ALIGNED_FROM, HEADER, Mark};
use crate::sync::Thread;
use crate::sync::biased::BiasedLock;
use crate::sync::fork::ForkGuard;

/// The free end of a chunk, and the terms on which it may be written.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    /// The chunk's records, as far as they may be written.
    pub records: NonNull<[u8]>,
    pub end: Mark,
    pub committed: NonNull<AtomicU64>,
    /// The bits of a packed mark that are stored in `committed`.
    pub committed_bits: u64,
    /// A number for the receivers of the chunk's messages. It keeps its meaning until `epoch` changes.
    pub audience: u64,
    pub epoch: u64,
    pub signals: Signals,
}

/// The audience of the channels that no other member of a bus wants.
const NOBODY: u64 = u64::MAX - 1;

#[cfg(feature = "ipc")]
impl Offer {
    /// An offer with no room, for a channel that no other member wants.
    pub fn for_nobody(epoch: u64, signals: Signals) -> Self {
        let (records, committed) = (NonNull::slice_from_raw_parts(NonNull::dangling(), 0), NonNull::dangling());
        Self { records, end: Mark::default(), committed, committed_bits: 0, audience: NOBODY, epoch, signals }
    }
}

/// Words that other processes write.
#[derive(Clone, Copy)]
pub(crate) struct Signals {
    /// The offer is valid while each of these words has the value that is paired with it.
    pub steady: [(NonNull<AtomicU64>, u64); 2],
    /// Not 0 after a message if a reader may have to be woken.
    pub has_parked: NonNull<AtomicU64>,
}

impl Signals {
    pub fn none() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        Self { steady: [((&ZERO).into(), 0); 2], has_parked: (&ZERO).into() }
    }
}

/// How many bytes of records can be written without passing either bound, `messages` or `bytes`. Towards `bytes`, a
/// message counts its channel, its payload and `overhead`.
pub(crate) fn record_bytes_within(messages: usize, bytes: usize, overhead: usize) -> usize {
    messages.min(bytes / overhead.max(HEADER)).saturating_mul(HEADER)
}

/// What a publish that tried the shortcut is to do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Taken {
    /// It is done, and has matched this many of the broker's subscriptions.
    Sent(usize),
    /// It is written, and readers in other processes are still to be woken.
    MustWake,
    /// Nothing has been done, and no other member of the bus wants the message.
    Unwanted,
    /// Nothing has been done. The shortcut does not know the channel, or has no room.
    Missed,
}

/// How the last loan went, and what has become of the known channels since.
#[derive(Clone, Copy, Default)]
pub(crate) struct LastLoan {
    pub messages: u32,
    /// Whether another thread ended the loan, which cost that thread some microseconds.
    pub was_interrupted: bool,
    pub has_learnt: bool,
    pub forgotten: usize,
}

struct Loan {
    offer: Offer,
    /// The packed mark after the last record.
    end: u64,
    /// The generation of the broker's routes, and how many of their subscriptions a message matches.
    generation: u32,
    count: usize,
    thread: usize,
    /// How many publishes have been told that they are unwanted.
    unwanted: u16,
}

impl Loan {
    /// What becomes of a message for `audience` that cannot be written in the chunk.
    #[inline(always)]
    fn pass_over(&mut self, audience: u64) -> Taken {
        if audience != NOBODY {
            return Taken::Missed;
        }
        self.unwanted = self.unwanted.saturating_add(1);
        Taken::Unwanted
    }
}

#[derive(Default)]
struct State {
    loan: Option<Loan>,
    channels: KnownChannels,
    /// The generation and the epoch for which the channels are known.
    known_for: (u32, u64),
    last: LastLoan,
}

// SAFETY: the chunk's owner keeps all that a loan points to until the loan has ended, whichever thread ends it.
unsafe impl Send for State {}

pub(crate) struct Shortcut(BiasedLock<State>);

impl Shortcut {
    pub fn new() -> Self {
        Self(BiasedLock::new(State::default()))
    }

    /// `generation` is that of the routes. The message is small, and has no extra bytes.
    #[inline(always)]
    pub fn publish(&self, thread: &Thread, generation: &AtomicU32, channel: &[u8], data: &[u8]) -> Taken {
        // Most messages get a copy of the code that has fewer cases.
        if channel.len() <= SHORT && data.len() < ALIGNED_FROM {
            self.append(thread.index(), generation, channel, data)
        } else {
            self.append_any(thread.index(), generation, channel, data)
        }
    }

    #[inline(never)]
    fn append_any(&self, thread: usize, generation: &AtomicU32, channel: &[u8], data: &[u8]) -> Taken {
        self.append(thread, generation, channel, data)
    }

    #[inline(always)]
    fn append(&self, thread: usize, generation: &AtomicU32, channel: &[u8], data: &[u8]) -> Taken {
        // SAFETY: the index is this thread's, and nothing that runs under this lock takes it again.
        let Some(mut state) = (unsafe { self.0.lock_if_favoured(thread) }) else { return Taken::Missed };
        let State { loan: Some(loan), channels, .. } = &mut *state else { return Taken::Missed };
        let Offer { records, committed, committed_bits, audience, signals, .. } = &loan.offer;
        // SAFETY: the owner keeps its words and its chunk while the loan lasts, and writes neither.
        unsafe {
            let [first, second] = signals.steady.map(|(word, value)| word.as_ref().load(Acquire) ^ value);
            if first | second | u64::from(generation.load(Acquire) ^ loan.generation) != 0 {
                return Taken::Missed;
            }
            let Some((wanted_by, position)) = channels.find(channel) else { return Taken::Missed };
            if wanted_by != *audience {
                return loan.pass_over(wanted_by);
            }
            let at = Mark { offset: Mark::unpack(loan.end).offset, ..Mark::default() };
            let Some(after) = record::write(*records, at, &Envelope::new(channel, data), position) else {
                return loan.pass_over(wanted_by);
            };
            loan.end += Mark { offset: after.offset - at.offset, ..after }.pack();
            committed.as_ref().store(loan.end & committed_bits, Release);
            // A reader that parks has the system fence this thread.
            compiler_fence(SeqCst);
            if signals.has_parked.as_ref().load(Relaxed) == 0 { Taken::Sent(loan.count) } else { Taken::MustWake }
        }
    }

    /// Lends a chunk to this thread for `channel`, and for the other known channels with the same audience. The records
    /// of `channel` get `position`. Each message matches `count` subscriptions in the routes of `generation`. Returns
    /// how the previous loan went, or `None` if the new loan is refused.
    ///
    /// # Safety
    /// Unless the loan is refused, the caller keeps all that the offer points to, and does not touch the chunk, until
    /// it has called [`end`](Self::end).
    pub unsafe fn begin(
        &self,
        thread: &Thread,
        offer: Offer,
        (channel, position): (&[u8], u64),
        (generation, count): (u32, usize),
    ) -> Option<LastLoan> {
        let _no_fork = ForkGuard::enter();
        // SAFETY: as in `append`.
        let mut state = unsafe { self.0.lock_and_favour(thread.index()) }.filter(|state| state.loan.is_none())?;
        let known = state.channels.len();
        if std::mem::replace(&mut state.known_for, (generation, offer.epoch)) != (generation, offer.epoch) {
            state.channels.clear();
        }
        let has_learnt = state.channels.add(channel, offer.audience, position);
        let forgotten = known + usize::from(has_learnt) - state.channels.len();
        state.loan =
            Some(Loan { offer, end: offer.end.pack(), generation, count, thread: thread.index(), unwanted: 0 });
        Some(LastLoan { has_learnt, forgotten, ..state.last })
    }

    /// Ends the loan, once its thread is out of the chunk. Returns the mark after its last record.
    pub fn end(&self) -> Option<Mark> {
        let (_no_fork, thread) = (ForkGuard::enter(), Thread::current());
        // SAFETY: as in `append`.
        let mut state = unsafe { self.0.lock(thread.index()) };
        let loan = state.loan.take()?;
        let end = Mark::unpack(loan.end);
        let messages = end.messages - loan.offer.end.messages + u32::from(loan.unwanted);
        state.last = LastLoan { messages, was_interrupted: loan.thread != thread.index(), ..LastLoan::default() };
        Some(end)
    }

    /// Ends the loan in a forked child, which may have lost its thread, and has none of a bus's memory.
    ///
    /// # Safety
    /// This is the process's only thread.
    pub unsafe fn forget_other_threads(&self) {
        // SAFETY: the contract is the same. The mutex is free, since it is taken only under a `ForkGuard`.
        unsafe { self.0.forget_favourite() };
        self.end();
    }
}
