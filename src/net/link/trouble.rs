//! Refusals and losses that their callers did not wait for: the error hook and a flush tell of them.

use redis::ServerError;

use super::outbox::{Outbox, Reply};
use crate::net::notices::Notices;
use crate::{Error, Failure};

pub(super) struct Trouble {
    notices: Notices,
    /// The first failure that no flush has told of, and how many have followed it.
    untold: Option<(Failure, usize)>,
    /// The last that was told, and the last flush that had been called by then. Those up to it may
    /// be other threads', with as much right to know.
    told: Option<(Failure, u64)>,
    /// Refused publishes that the hook has yet to hear of, and the reason for the first.
    refused: (usize, String),
    /// The hook has heard of some since the last heartbeat.
    is_hushed: bool,
}

/// The server's words, at any length.
pub(super) fn said(error: &ServerError) -> String {
    // A server that does not know a command repeats its arguments.
    let details = error.details().unwrap_or_default();
    let details = details.split_once(", with args").map_or(details, |(start, _)| start);
    format!("{} {details}", error.code())
}

/// The server's words, safe to put in a line of text.
pub(super) fn words(error: &ServerError) -> String {
    said(error).chars().take(200).map(|it| if it.is_control() { char::REPLACEMENT_CHARACTER } else { it }).collect()
}

impl Trouble {
    pub fn new(notices: Notices) -> Self {
        Self { notices, untold: None, told: None, refused: Default::default(), is_hushed: false }
    }

    pub fn report(&mut self, failure: Failure) {
        self.keep_for_flush(|| failure.clone());
        self.notices.failure(failure);
    }

    fn keep_for_flush(&mut self, failure: impl FnOnce() -> Failure) {
        match &mut self.untold {
            Some((_, more)) => *more += 1,
            None => self.untold = Some((failure(), 0)),
        }
    }

    pub fn refused_publish(error: &ServerError) -> Failure {
        Failure::new(Error::Refused, format!("the server refused a publish: {}", words(error)))
    }

    /// A stream of refused publishes reaches the hook once at its start, and then as a count at each heartbeat.
    pub fn report_refused_publish(&mut self, error: &ServerError) {
        self.keep_for_flush(|| Self::refused_publish(error));
        if !std::mem::replace(&mut self.is_hushed, true) {
            return self.notices.failure(Self::refused_publish(error));
        }
        if self.refused.0 == 0 {
            self.refused.1 = words(error);
        }
        self.refused.0 += 1;
    }

    pub fn beat(&mut self) {
        let (count, reason) = std::mem::take(&mut self.refused);
        self.is_hushed = count > 0;
        if count > 0 {
            let text = format!("the server refused more publishes: {count}, the first with {reason}");
            self.notices.failure(Failure::new(Error::Refused, text));
        }
    }

    pub fn answer_flush(&mut self, number: u64, reply: Reply, outbox: &Outbox) {
        if reply.is_closed() {
            return;
        }
        if let Some((first, more)) = self.untold.take() {
            let text = if more > 0 { format!("{first} (further failures: {more})") } else { first.to_string() };
            self.told = Some((Failure::new(first.error(), text), outbox.flushes()));
        }
        let failure = self.told.as_ref().filter(|(_, last)| number <= *last);
        let _ = reply.send(failure.map_or(Ok(0), |(failure, _)| Err(failure.clone())));
    }
}

impl Drop for Trouble {
    fn drop(&mut self) {
        self.beat();
    }
}
