//! What callers have asked of the server and the session has yet to take, in call order.
//!
//! Invariant: `pending` covers every publish from its call until the session settles it, and stays
//! within the bound unless it is a single publish. However slow or absent the server, sweeping
//! keeps the other entries in proportion to the subscriptions held and the callers who wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;
use tokio::sync::{Notify, oneshot};

use super::mirror::Name;
use crate::delivery::Subscription;
use crate::delivery::transport::Answer;
use crate::delivery::transport::Request;
use crate::ground::{Lock, Locked};
use crate::{Error, Failure, Result, Status};

/// What a command is charged beside its arguments: about what frames it on the wire.
pub(super) const OVERHEAD: usize = 32;
/// A run is closed at this charge, and a batch too.
pub(super) const RUN_BYTES: usize = 64 << 10;
/// A queue of fewer entries than this is not worth sweeping.
const SWEEP_FROM: usize = 1024;

pub(super) type Reply = oneshot::Sender<Answer>;

pub(super) enum Entry {
    Publishes(Run),
    /// One publish, whose caller waits for the count.
    Confirm(Run, Reply),
    Join(Arc<Subscription>),
    Leave(Arc<Subscription>),
    /// With its place among the flushes of this link.
    Flush(u64, Reply),
    Idle(Reply),
    /// The session's own, for a new connection: a name that the last one held, and the end of the outage.
    Restore(Name),
    Restored,
}

/// How many publishes, and what they count towards the bound.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub publishes: usize,
    pub bytes: usize,
}

impl Load {
    fn of(channel: &[u8], data: &[u8]) -> Self {
        Self { publishes: 1, bytes: OVERHEAD + channel.len() + data.len() }
    }

    pub fn add(&mut self, other: Self) {
        self.publishes += other.publishes;
        self.bytes += other.bytes;
    }
}

/// Publishes in a row, packed so that queueing one seldom allocates.
#[derive(Default)]
pub(super) struct Run {
    /// Each is its two lengths, its channel and its payload.
    packed: Vec<u8>,
    pub load: Load,
}

impl Run {
    fn of(channel: &[u8], data: &[u8]) -> Self {
        let mut run = Self::default();
        run.push(channel, data);
        run
    }

    #[inline]
    fn push(&mut self, channel: &[u8], data: &[u8]) {
        self.packed.reserve(8 + channel.len() + data.len());
        self.packed.extend_from_slice(&(channel.len() as u32).to_ne_bytes());
        self.packed.extend_from_slice(&(data.len() as u32).to_ne_bytes());
        self.packed.extend_from_slice(channel);
        self.packed.extend_from_slice(data);
        self.load.add(Load::of(channel, data));
    }

    /// Each channel, with its payload.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.packed[..];
        std::iter::from_fn(move || {
            let (channel_len, after) = rest.split_first_chunk()?;
            let (data_len, after) = after.split_first_chunk()?;
            let (channel, after) = after.split_at(u32::from_ne_bytes(*channel_len) as usize);
            let (data, after) = after.split_at(u32::from_ne_bytes(*data_len) as usize);
            rest = after;
            Some((channel, data))
        })
    }
}

/// What the session wants to be woken for.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Interest {
    #[default]
    Nothing,
    /// It will look again soon by itself, so publishes may gather until their run is full.
    Urgent,
    Anything,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    pending: Load,
    interest: Interest,
    /// How many entries the last sweep left.
    swept: usize,
    flushes: u64,
    /// Why the link is down, while it is.
    outage: Option<String>,
    closed: bool,
}

pub(super) struct Outbox {
    state: Lock<State>,
    stirred: Notify,
    max_bytes: usize,
}

impl Outbox {
    pub fn new(max_bytes: usize) -> Self {
        Self { state: Lock::default(), stirred: Notify::new(), max_bytes }
    }

    #[inline]
    fn admit(&self, load: Load) -> Result<Locked<'_, State>> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(Error::Closed);
        }
        if state.pending.publishes > 0 && state.pending.bytes + load.bytes > self.max_bytes {
            return Err(Error::BufferFull);
        }
        state.pending.add(load);
        Ok(state)
    }

    pub fn publish(&self, channel: &[u8], data: &[u8]) -> Result<()> {
        let load = Load::of(channel, data);
        if load.bytes >= RUN_BYTES {
            // It is copied outside the lock.
            let run = Run::of(channel, data);
            self.push(self.admit(load)?, Entry::Publishes(run));
            return Ok(());
        }
        let mut state = self.admit(load)?;
        let needs = match state.entries.back_mut() {
            Some(Entry::Publishes(run)) if run.load.bytes < RUN_BYTES => {
                run.push(channel, data);
                if run.load.bytes < RUN_BYTES { Interest::Anything } else { Interest::Urgent }
            }
            _ => {
                state.entries.push_back(Entry::Publishes(Run::of(channel, data)));
                Interest::Anything
            }
        };
        self.stir(state, needs);
        Ok(())
    }

    pub fn join(&self, subscription: Arc<Subscription>) {
        self.push(self.state.lock(), Entry::Join(subscription));
    }

    pub fn leave(&self, subscription: Arc<Subscription>) {
        self.push(self.state.lock(), Entry::Leave(subscription));
    }

    /// If the link closes first, `reply` is dropped.
    pub fn request(&self, request: Request<'_>, reply: Reply) -> Result<()> {
        match request {
            Request::Publish { channel, data } => {
                let run = Run::of(channel, data);
                self.push(self.admit(run.load)?, Entry::Confirm(run, reply));
            }
            Request::Flush => {
                let mut state = self.state.lock();
                state.flushes += 1;
                let entry = Entry::Flush(state.flushes, reply);
                self.push(state, entry);
            }
            Request::Idle | Request::Subscriptions(_) => self.push(self.state.lock(), Entry::Idle(reply)),
        }
        Ok(())
    }

    fn push(&self, mut state: Locked<'_, State>, entry: Entry) {
        if state.closed {
            return drop(state);
        }
        state.entries.push_back(entry);
        self.stir(state, Interest::Urgent);
    }

    #[inline]
    fn stir(&self, mut state: Locked<'_, State>, needs: Interest) {
        if state.interest >= needs {
            state.interest = Interest::Nothing;
            drop(state);
            self.stirred.notify_one();
        }
    }

    /// Forgets subscriptions that came and went unsent, and callers who have stopped waiting.
    /// The session calls this between its attempts to connect, and while the server is behind.
    pub fn sweep(&self) {
        let mut state = self.state.lock();
        if state.entries.len() < SWEEP_FROM.max(2 * state.swept) {
            return;
        }
        let (mut joined, mut gone) = (HashSet::new(), HashSet::new());
        for entry in &state.entries {
            match entry {
                Entry::Join(new) => drop(joined.insert(Arc::as_ptr(new))),
                Entry::Leave(old) if joined.contains(&Arc::as_ptr(old)) => drop(gone.insert(Arc::as_ptr(old))),
                _ => {}
            }
        }
        let (kept, forgotten): (VecDeque<_>, VecDeque<_>) = state.entries.drain(..).partition(|entry| match entry {
            Entry::Join(either) | Entry::Leave(either) => !gone.contains(&Arc::as_ptr(either)),
            Entry::Flush(_, reply) | Entry::Idle(reply) => !reply.is_closed(),
            _ => true,
        });
        (state.swept, state.entries) = (kept.len(), kept);
        drop(state);
        drop(forgotten);
    }

    /// Takes every entry. If there are any, the session must look again soon without being woken.
    pub fn take(&self) -> VecDeque<Entry> {
        let mut state = self.state.lock();
        state.interest = if state.entries.is_empty() { Interest::Anything } else { Interest::Urgent };
        state.swept = 0;
        std::mem::take(&mut state.entries)
    }

    /// Waits until there may be something to take.
    pub async fn stirred(&self) {
        self.stirred.notified().await;
    }

    /// These publishes are acknowledged, refused or lost.
    pub fn settle(&self, load: Load) {
        let pending = &mut self.state.lock().pending;
        pending.publishes -= load.publishes;
        pending.bytes -= load.bytes;
    }

    pub fn pending(&self) -> usize {
        self.state.lock().pending.publishes
    }

    /// How many flushes have been called for.
    pub fn flushes(&self) -> u64 {
        self.state.lock().flushes
    }

    pub fn set_outage(&self, cause: Option<String>) {
        self.state.lock().outage = cause;
    }

    pub fn status(&self) -> Status {
        if self.state.lock().outage.is_some() { Status::Disconnected } else { Status::Connected }
    }

    pub fn timed_out(&self, timeout: Duration) -> Failure {
        let state = self.state.lock();
        let cause = state.outage.as_deref().unwrap_or("the server has not answered");
        let pending = state.pending.publishes;
        Failure::new(Error::Timeout, format!("timed out after {timeout:?}: {cause}; publishes waiting: {pending}"))
    }

    /// Accepts nothing more. Returns how many publishes were not acknowledged.
    pub fn close(&self) -> usize {
        let mut state = self.state.lock();
        state.closed = true;
        let (entries, unacknowledged) = (std::mem::take(&mut state.entries), state.pending.publishes);
        drop(state);
        drop(entries);
        unacknowledged
    }
}
