//! The thread that runs a transport's hooks and completions.
//!
//! It is apart from the delivery thread so that a slow callback delays no news of an outage.
//!
//! Invariant: notices run in the order given, and the thread ends when it has run the last. Past
//! [`MOST_WAITING`], news is folded into what waits already, so a slow hook costs no memory.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::delivery::broker::BrokerState;
use crate::delivery::transport::{Answer, Completion};
use crate::ground::{Deadline, Lock, Parker};
use crate::{Error, Failure, Result, Status, sys};

const MOST_WAITING: usize = 64;

enum Notice {
    Status(Status, String),
    Failure(Failure),
    Answer(Completion, Answer),
}

#[derive(Default)]
struct Waiting {
    /// Each with how many later ones it also stands for.
    notices: VecDeque<(Notice, u64)>,
    is_over: bool,
}

#[derive(Clone)]
pub(super) struct Notices(Arc<Sender>);

struct Sender {
    waiting: Arc<Lock<Waiting>>,
    parker: Parker,
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.waiting.lock().is_over = true;
        self.parker.wake();
    }
}

impl Notices {
    pub fn start(broker: &Arc<BrokerState>) -> Result<Self, Failure> {
        let sender = Sender { waiting: Arc::default(), parker: Parker::default() };
        let (broker, waiting, parker) = (broker.clone(), sender.waiting.clone(), sender.parker.clone());
        let run = move || {
            loop {
                let mut locked = waiting.lock();
                let (next, is_over) = (locked.notices.pop_front(), locked.is_over);
                drop(locked);
                match next {
                    // A panic has been printed, and there is nobody further to tell.
                    Some((notice, more)) => drop(catch_unwind(AssertUnwindSafe(|| tell(&broker, notice, more)))),
                    None if is_over => return,
                    None => parker.sleep(Deadline::NEVER),
                }
            }
        };
        match sys::spawn("pubsub-hooks", run) {
            Ok(_) => Ok(Self(Arc::new(sender))),
            Err(cause) => Err(Failure::new(Error::System, format!("cannot start the hooks' thread: {cause}"))),
        }
    }

    #[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "a bus has no outages"))]
    pub fn status(&self, status: Status, cause: String) {
        self.give(Notice::Status(status, cause));
    }

    pub fn failure(&self, failure: Failure) {
        self.give(Notice::Failure(failure));
    }

    pub fn answer(&self, done: Completion, answer: Answer) {
        self.give(Notice::Answer(done, answer));
    }

    fn give(&self, notice: Notice) {
        self.0.waiting.lock().add(notice);
        self.0.parker.wake();
    }
}

impl Waiting {
    /// A notice that is folded takes the place of the last of its kind, at the end, so the last word is the latest.
    fn add(&mut self, new: Notice) {
        let is_alike = |(old, _): &(Notice, u64)| match (old, &new) {
            (Notice::Status(old, _), Notice::Status(new, _)) => old == new,
            (Notice::Failure(old), Notice::Failure(new)) => old.error() == new.error(),
            _ => false,
        };
        let may_fold = self.notices.len() >= MOST_WAITING && !matches!(new, Notice::Answer(..));
        let alike = may_fold.then(|| self.notices.iter().rposition(is_alike)).flatten();
        let more = alike.and_then(|place| self.notices.remove(place)).map_or(0, |(_, more)| more + 1);
        self.notices.push_back((new, more));
    }
}

fn tell(broker: &BrokerState, notice: Notice, more: u64) {
    let counted = |text: &str| match more {
        0 => text.to_owned(),
        _ => format!("{text} (earlier reports like it, which the hook was too slow for: {more})"),
    };
    match notice {
        Notice::Status(status, cause) => match (broker.on_status.get(), status) {
            (Some(hook), _) => hook(status, &counted(&cause)),
            (None, _) if broker.is_closed() => {}
            (None, Status::Disconnected) => {
                broker.on_error.report(&Failure::new(Error::Connection, counted(&cause)), None)
            }
            // The loss went to standard error, so the recovery does too. It is no failure for an error hook.
            (None, Status::Connected) if broker.on_error.get().is_none() => {
                sys::warn(format_args!("{}", counted(&cause)))
            }
            (None, Status::Connected) => {}
        },
        Notice::Failure(failure) => {
            broker.on_error.report(&Failure::new(failure.error(), counted(failure.text())), None)
        }
        Notice::Answer(done, answer) => done(answer),
    }
}
