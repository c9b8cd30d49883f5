//! The thread that runs a link's hooks and completions.
//!
//! It is apart from the delivery thread so that a slow callback delays no news of an outage.
//!
//! Invariant: notices run in the order given, and the thread ends when it has run the last.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use crate::delivery::broker::BrokerState;
use crate::delivery::transport::Answer;
use crate::delivery::transport::Completion;
use crate::{Error, Failure, Result, Status};

enum Notice {
    Status(Status, String),
    Failure(Failure),
    Answer(Completion, Answer),
}

#[derive(Clone)]
pub(super) struct Notices(mpsc::Sender<Notice>);

impl Notices {
    pub fn start(broker: &Arc<BrokerState>) -> Result<Self, Failure> {
        let (sender, notices) = mpsc::channel();
        let broker = broker.clone();
        // A panic has been printed, and there is nobody further to tell.
        let run =
            move || notices.iter().for_each(|notice| drop(catch_unwind(AssertUnwindSafe(|| tell(&broker, notice)))));
        match crate::sys::spawn("pubsub-hooks", run) {
            Ok(_) => Ok(Self(sender)),
            Err(cause) => Err(Failure::new(Error::System, format!("cannot start the link's thread: {cause}"))),
        }
    }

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
        self.0.send(notice).expect("the thread outlives every sender");
    }
}

fn tell(broker: &BrokerState, notice: Notice) {
    match notice {
        Notice::Status(status, cause) => match broker.on_status.get() {
            Some(hook) => hook(status, &cause),
            None if status == Status::Disconnected && !broker.is_closed() => {
                broker.on_error.report(&Failure::new(Error::Connection, cause), None);
            }
            None => {}
        },
        Notice::Failure(failure) => broker.on_error.report(&failure, None),
        Notice::Answer(done, answer) => done(answer),
    }
}
