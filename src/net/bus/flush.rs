//! Waiting until the other members have taken what this one has written.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::outbound::Outbound;
use super::send::pause_after;
use super::state::{Member, State};
use crate::delivery::transport::Answer;
use crate::{Error, Failure};

pub(super) struct Flush {
    /// Whether messages count, or only changes of subscription.
    covers_messages: bool,
    /// What to answer.
    count: usize,
    /// Each member with the position that it must pass, once that is known. `None` until this member has joined.
    awaited: Option<Vec<(Arc<Member>, Option<u64>)>>,
    start: Instant,
    timeout: Duration,
}

impl Flush {
    pub fn new(covers_messages: bool, count: usize, timeout: Duration) -> Self {
        Self { covers_messages, count, awaited: None, start: Instant::now(), timeout }
    }

    /// Gives the answer, or else how long to leave before asking again.
    pub fn poll(&mut self, state: &State) -> Result<Answer, Duration> {
        if state.is_closed.load(Relaxed) {
            return Ok(Err(Error::Closed.into()));
        }
        if state.has_joined() {
            let everyone = || state.members().into_iter().map(|member| (member, None)).collect();
            let awaited = self.awaited.get_or_insert_with(everyone);
            awaited.retain_mut(|(member, goal)| {
                let is_behind = |outbound: &mut Outbound| {
                    outbound.look();
                    if goal.is_none() && !outbound.has_untold_changes() {
                        *goal = Some(if self.covers_messages { outbound.ring.written() } else { outbound.changed_at });
                    }
                    goal.is_none_or(|goal| outbound.ring.taken() < goal) && !outbound.is_stalled()
                };
                state.with_outbound(member, is_behind) == Some(true)
            });
            if awaited.is_empty() {
                return Ok(Ok(self.count));
            }
        }
        let waited = self.start.elapsed();
        if waited < self.timeout {
            return Err(pause_after(waited).min(self.timeout - waited));
        }
        let cause = match &self.awaited {
            Some(awaited) => format!("members of {} that are still behind: {}", state.name, awaited.len()),
            None => format!("this member is still joining {}", state.name),
        };
        Ok(Err(Failure::new(Error::Timeout, format!("timed out after {:?}: {cause}", self.timeout))))
    }

    pub fn wait(mut self, state: &State) -> Answer {
        loop {
            match self.poll(state) {
                Ok(answer) => return answer,
                Err(pause) => std::thread::sleep(pause),
            }
        }
    }
}
