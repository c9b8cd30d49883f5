//! Waiting until the other members have taken what this one has published.
//!
//! A member that has been silent for a moment is passed over. Its messages are in shared memory, and it takes them
//! before it answers anything about its clients.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::room::SHORT_SILENCE;
use super::state::State;
use crate::broker::transport::Answer;
use crate::log::{Mode, Patience};
use crate::sync::{Deadline, Parker, Thread};
use crate::{Error, Failure};

/// A member that is looking at its feeds answers well within this, which is about what being woken costs.
const SPIN: Duration = Duration::from_micros(30);

/// A feed, and how many messages it had when the flush began.
struct Goal {
    peer: usize,
    connection: Weak<Connection>,
    class: usize,
    sent: u64,
}

pub(super) struct Flush {
    goals: Vec<Goal>,
    /// The answer to give.
    count: usize,
    deadline: Deadline,
}

impl Flush {
    /// A flush that has nothing to wait for.
    pub fn done(count: usize) -> Self {
        Self { goals: Vec::new(), count, deadline: Deadline::NEVER }
    }

    pub fn begin(state: &State, count: usize, deadline: Deadline) -> Self {
        let mut goals = Vec::new();
        for (place, peer) in
            state.lock_writer(&Thread::current()).iter().flat_map(|writer| writer.peers.iter().enumerate())
        {
            let Some(peer) = peer else { continue };
            for (class, feed) in peer.feeds.iter().enumerate().filter(|(_, feed)| feed.words.taken() < feed.sent()) {
                goals.push(Goal {
                    peer: place,
                    connection: Arc::downgrade(&peer.connection),
                    class,
                    sent: feed.sent(),
                });
            }
        }
        Self { goals, count, deadline }
    }

    /// The answer, or else when to ask again. With `is_woken`, the readers are to wake the bus's thread for it.
    pub fn poll(&mut self, state: &State, is_woken: bool) -> Result<Answer, Duration> {
        let thread = Thread::current();
        let mut writer = state.lock_writer(&thread);
        let Some(writer) = &mut *writer else { return Ok(Err(Error::Closed.into())) };
        let (mut pause, mut late) = (SHORT_SILENCE / 4, None);
        self.goals.retain(|&Goal { peer, ref connection, class, sent }| {
            let is_its = |peer: &&mut super::writer::Peer| Arc::as_ptr(&peer.connection) == connection.as_ptr();
            let Some(peer) = writer.peers[peer].as_mut().filter(is_its) else { return false };
            peer.look();
            peer.rouse(state);
            let feed = &mut peer.feeds[class];
            if peer.connection.has_ended() || feed.words.taken() >= sent || (is_woken && feed.words.wait_for(sent)) {
                return false;
            }
            let left = SHORT_SILENCE.saturating_sub(feed.silence());
            if !left.is_zero() {
                (pause, late) = (pause.min(left), Some(peer.connection.clone()));
            }
            !left.is_zero()
        });
        match late {
            None => Ok(Ok(self.count)),
            Some(late) if self.deadline.has_passed() => {
                let text =
                    format!("timed out: the member {} of {} is still taking messages", late.file.label, state.url());
                Ok(Err(Failure::new(Error::Timeout, text)))
            }
            Some(_) => Err(self.deadline.left().map_or(pause, |left| left.min(pause))),
        }
    }

    pub fn wait(mut self, state: &State) -> Answer {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            match self.poll(state, false) {
                Ok(answer) => return answer,
                Err(_) => std::thread::yield_now(),
            }
        }
        let parker = Parker::default();
        let waker = Waker::from(Arc::new(parker.clone()));
        loop {
            Patience { waker: Some(&waker), ..Patience::new(Mode::Waits) }.sign_up(&mut state.waiters.lock());
            match self.poll(state, true) {
                Ok(answer) => {
                    state.waiters.lock().retain(|other| !other.will_wake(&waker));
                    return answer;
                }
                Err(pause) => parker.sleep(Deadline::after(Some(pause))),
            }
        }
    }
}
