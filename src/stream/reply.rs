//! An answer that is there at once, or that a network thread gives later.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::Failure;
use crate::sync::{Deadline, Lock, Parker};

pub(crate) type Outcome<T> = Result<T, Failure>;
pub(crate) type Done<T> = Box<dyn FnOnce(Outcome<T>) + Send>;

#[must_use]
pub(crate) enum Reply<T> {
    Ready(Outcome<T>),
    /// Starts the work, and calls its argument exactly once, within a bounded time.
    Later(Box<dyn FnOnce(Done<T>) + Send>),
}

impl<T: Send + 'static> Reply<T> {
    pub fn later(start: impl FnOnce(Done<T>) + Send + 'static) -> Self {
        Self::Later(Box::new(start))
    }

    /// `done` runs on this thread or on the network's, so it must not wait.
    pub fn then(self, done: impl FnOnce(Outcome<T>) + Send + 'static) {
        match self {
            Self::Ready(outcome) => done(outcome),
            Self::Later(start) => start(Box::new(done)),
        }
    }

    pub fn and_then<U: Send + 'static>(self, next: impl FnOnce(T) -> Reply<U> + Send + 'static) -> Reply<U> {
        match self {
            Self::Ready(outcome) => outcome.map_or_else(|failure| Reply::Ready(Err(failure)), next),
            later => Reply::later(|done| {
                // `done` is handed on as it is, so that a long chain of steps nests no boxes.
                later.then(|outcome| match Reply::Ready(outcome).and_then(next) {
                    Reply::Ready(outcome) => done(outcome),
                    Reply::Later(start) => start(done),
                });
            }),
        }
    }

    /// Starts them all at once, and gives their results in no order, or one of their failures.
    #[cfg(feature = "redis")]
    pub fn all(replies: Vec<Self>) -> Reply<Vec<T>> {
        let count = replies.len();
        if count == 0 {
            return Reply::Ready(Ok(Vec::new()));
        }
        Reply::later(move |done| {
            let gathered = Arc::new(Lock::new((Vec::new(), Some(done))));
            for reply in replies {
                let gathered = gathered.clone();
                reply.then(move |outcome| {
                    let mut guard = gathered.lock();
                    guard.0.push(outcome);
                    if guard.0.len() == count {
                        let (outcomes, done) = std::mem::take(&mut *guard);
                        drop(guard);
                        done.expect("only the last takes it")(outcomes.into_iter().collect());
                    }
                });
            }
        })
    }

    pub fn map<U: Send + 'static>(self, convert: impl FnOnce(T) -> U + Send + 'static) -> Reply<U> {
        self.and_then(|value| Reply::Ready(Ok(convert(value))))
    }

    pub fn wait(self) -> Outcome<T> {
        if let Self::Ready(outcome) = self {
            return outcome;
        }
        let shared = Arc::new((Lock::new(None), Parker::default()));
        let answerer = shared.clone();
        self.then(move |outcome| {
            *answerer.0.lock() = Some(outcome);
            answerer.1.wake();
        });
        shared.1.sleep_for_answer(Deadline::NEVER);
        shared.0.lock().take().expect("the answer comes before the wake-up")
    }
}

impl<T: Send + 'static> IntoFuture for Reply<T> {
    type Output = Outcome<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Outcome<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        match self {
            Self::Ready(outcome) => Box::pin(std::future::ready(outcome)),
            Self::Later(start) => Box::pin(answer_to(start, drop)),
        }
    }
}

/// Where an answer waits for its future.
struct Slot<T, U: FnMut(Failure)> {
    state: Lock<(Option<Outcome<T>>, Option<Waker>)>,
    unheard: U,
}

impl<T, U: FnMut(Failure)> Drop for Slot<T, U> {
    fn drop(&mut self) {
        let outcome = self.state.lock().0.take();
        outcome.and_then(Result::err).into_iter().for_each(&mut self.unheard);
    }
}

/// Calls `start` now, and gives the future of its answer. A failure that the future never gives goes to `unheard`.
pub(crate) fn answer_to<T: Send + 'static, S: FnOnce(Done<T>), U: FnMut(Failure) + Send + Sync + 'static>(
    start: S,
    unheard: U,
) -> impl Future<Output = Outcome<T>> + Send + use<T, S, U> {
    let slot = Arc::new(Slot { state: Lock::default(), unheard });
    let answerer = slot.clone();
    start(Box::new(move |outcome| {
        let (_, waker) = std::mem::replace(&mut *answerer.state.lock(), (Some(outcome), None));
        waker.into_iter().for_each(Waker::wake);
    }));
    std::future::poll_fn(move |context| {
        let waiting = (None, Some(context.waker().clone()));
        let (outcome, _) = std::mem::replace(&mut *slot.state.lock(), waiting);
        outcome.map_or(Poll::Pending, Poll::Ready)
    })
}
