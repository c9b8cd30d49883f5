//! The store of a broker on Redis: each stream is a Redis stream, under the key of its name.
//!
//! A call takes its [`turns`], and then goes to the router of [`commands`](super::commands).

mod format;
mod listing;
mod turns;

use std::sync::Arc;
use std::time::Duration;

pub(super) use self::turns::Turns;
use self::turns::{Append, Job};
use super::commands::Answered;
use super::endpoint::Endpoint;
use super::resp::Frame;
use crate::broker::hook::quoted;
use crate::stream::reply::{Done, Outcome, Reply};
use crate::stream::store::{Most, Name, Page, Start, Store};
use crate::sync::Lock;
use crate::sync::inherited::ThisProcess;
use crate::{Error, Failure, Position, StreamOptions};

pub(super) struct RedisStore {
    endpoint: Arc<Endpoint>,
    state: Lock<State>,
}

enum State {
    Unused,
    Open(ThisProcess<Arc<Turns>>),
    Closed,
}

impl RedisStore {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, state: Lock::new(State::Unused) }
    }

    /// Nothing is connected until a stream is used, and a forked child begins anew.
    fn turns(&self) -> Outcome<Arc<Turns>> {
        let mut state = self.state.lock();
        match &*state {
            State::Open(turns) if turns.get().is_ok() => return Ok(turns.get()?.clone()),
            State::Closed => return Err(Error::Closed.into()),
            State::Unused | State::Open(_) => {}
        }
        let turns = Turns::new(self.endpoint.router()?);
        super::exit::finish_at_exit(&turns);
        *state = State::Open(ThisProcess::new(turns.clone()));
        Ok(turns)
    }

    /// `job` makes the job that gives its argument the outcome.
    fn submit<T: Send + 'static>(
        &self,
        action: &'static str,
        name: &Name,
        job: impl FnOnce(Done<T>) -> Job + Send + 'static,
    ) -> Reply<T> {
        let name = name.clone();
        Reply::Ready(self.turns()).and_then(move |turns| {
            Reply::later(move |done| {
                let shown = name.clone();
                let explain = move |failure: Failure| {
                    Failure::new(failure.error(), format!("cannot {action} the stream {}: {failure}", quoted(&shown)))
                };
                turns.submit(&name, job(Box::new(move |outcome| done(outcome.map_err(explain)))));
            })
        })
    }
}

fn reading<T: 'static>(done: Done<T>, read: impl FnOnce(Frame<'_>) -> Outcome<T> + Send + 'static) -> Answered {
    Box::new(move |answer| done(answer.and_then(read)))
}

impl Store for RedisStore {
    fn append(&self, name: &Name, options: StreamOptions, data: &[u8]) -> Reply<Position> {
        self.endpoint.demand_a_primary();
        let mut copy = Vec::new();
        if copy.try_reserve_exact(data.len()).is_err() {
            return Reply::Ready(Err(Error::OutOfMemory.into()));
        }
        copy.extend_from_slice(data);
        self.submit("append to", name, move |done| Job::Append(Append { options, data: copy, done }))
    }

    fn read(&self, name: &Name, start: Start, most: Most) -> Reply<Page> {
        let command = match format::read(name, start, most) {
            Ok(command) => command,
            Err(failure) => return Reply::Ready(Err(failure)),
        };
        self.submit("read", name, move |done| {
            let answered = reading(done, move |answer| format::page(answer, start, most));
            // Where "now" is must be settled before this broker's next publish.
            match most.messages {
                0 => Job::Alone { command, is_repeatable: true, answered },
                _ => Job::Read { command, answered },
            }
        })
    }

    fn delete(&self, name: &Name) -> Reply<bool> {
        self.endpoint.demand_a_primary();
        let command = match format::delete(name) {
            Ok(command) => command,
            Err(failure) => return Reply::Ready(Err(failure)),
        };
        self.submit("delete", name, move |done| {
            let answered = reading(done, |answer| Ok(!format::positions(answer)?.is_empty()));
            Job::Alone { command, is_repeatable: false, answered }
        })
    }

    fn names(&self, pattern: &[u8]) -> Reply<Vec<Vec<u8>>> {
        let pattern = pattern.to_vec();
        Reply::Ready(self.turns()).and_then(|turns| listing::names(turns.router.clone(), pattern))
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn notice_channel(&self, name: &[u8]) -> Option<Vec<u8>> {
        format::notice_channel(name, self.endpoint.is_sharded())
    }

    fn page_in_notice(&self, notice: &[u8], after: Position) -> Option<Page> {
        format::page_in_notice(notice, after)
    }

    fn check_interval(&self) -> Duration {
        self.endpoint.heartbeat()
    }

    fn close(&self) {
        let state = std::mem::replace(&mut *self.state.lock(), State::Closed);
        if let State::Open(turns) = state {
            turns.get().iter().for_each(|turns| turns.close());
        }
    }
}
