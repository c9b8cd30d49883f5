//! The requests that one requester has yet to see the end of, and what ends them. Nothing here waits or publishes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::roster::{Change, Roster, View};
use super::wire::Word;
use crate::broker::hook::quoted;
use crate::{Error, Failure};

/// Who is to answer a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whom {
    /// Whichever server is ready first.
    One,
    /// Every server.
    All,
}

/// News of one request. A request to [one server](Whom::One) gets one `Progress`, with its reply or its failure. A
/// request to every server gets one for each reply, and perhaps a last one that has only the end.
#[derive(Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The id that the request was started with.
    pub id: u64,
    /// A server's reply.
    pub reply: Option<&'a [u8]>,
    /// How the request has ended, if it has. Nothing follows that.
    pub end: Option<Result<(), Failure>>,
}

pub(super) type End = Result<(), Failure>;

/// Whose answer a request waits for.
pub(super) enum Awaited {
    /// It has not been sent.
    Unsent(Whom),
    /// No server has said that it has begun.
    Anybody,
    /// This server probably has the request, unless it stops. It has prefetched the request, or it was the only server
    /// and so sends no `Taken`.
    Presumed(u64),
    Taker(u64),
    /// Every server has stopped, so the group has dropped the request, unless a server had just begun it.
    Stranded,
    /// Those that have neither answered nor gone, and the first failure of a handler.
    Each(Vec<u64>, Option<Failure>),
}

pub(super) struct Pending {
    pub roster: Arc<Roster>,
    pub awaited: Awaited,
    pub timeout: Duration,
    pub started: Instant,
    /// The roster's version, and how many losses the inbox had had, when it was sent.
    pub sent_under: (u64, u64),
}

impl Awaited {
    /// Decides whose answer a request that is sent now waits for. If nobody serves, it fails with the request's end.
    /// With `is_alone` the requester has no other request, and a sole server need not send `Taken`, which saves a
    /// wake-up.
    pub fn choose(whom: Whom, roster: &Roster, view: &View, is_alone: bool) -> Result<Self, End> {
        let mut open = view.open().map(|server| server.number);
        match (whom, open.clone().next()) {
            (Whom::One, None) => Err(Err(no_responders(roster, "nobody serves"))),
            (Whom::All, None) => Err(Ok(())),
            (Whom::One, Some(only)) if is_alone && open.nth(1).is_none() => Ok(Self::Presumed(only)),
            (Whom::One, Some(_)) => Ok(Self::Anybody),
            (Whom::All, Some(_)) => Ok(Self::Each(open.collect(), None)),
        }
    }
}

fn no_responders(roster: &Roster, cause: &str) -> Failure {
    Failure::new(Error::NoResponders, format!("no responders: {cause} {}", quoted(&roster.served)))
}

impl Pending {
    pub fn deadline(&self) -> Option<Instant> {
        self.started.checked_add(self.timeout)
    }

    pub fn is_sent(&self) -> bool {
        !matches!(self.awaited, Awaited::Unsent(_))
    }

    fn failure(&self, error: Error, what: impl std::fmt::Display) -> Option<End> {
        Some(Err(Failure::new(error, format!("a request to {} {what}", quoted(&self.roster.served)))))
    }

    /// Takes in what a server has said. Returns whether `data` is a reply to hand over, and the end if this is it.
    pub fn hear(&mut self, server: u64, word: Word, data: &[u8]) -> (bool, Option<End>) {
        let remote = || Failure::new(Error::Remote, String::from_utf8_lossy(data));
        match (&mut self.awaited, word) {
            (Awaited::Unsent(_), _) | (Awaited::Each(..), Word::Taken) => (false, None),
            (Awaited::Each(..) | Awaited::Taker(_), Word::Held) => (false, None),
            (_, Word::Request | Word::Gather | Word::Event) => (false, None),
            (Awaited::Each(servers, failure), _) => {
                // A server that came after the gather began is not waited for, so its reply is ignored.
                let Some(place) = servers.iter().position(|&awaited| awaited == server) else { return (false, None) };
                servers.swap_remove(place);
                if word == Word::Failed {
                    failure.get_or_insert_with(remote);
                }
                (word == Word::Reply, self.end_of_gather())
            }
            (awaited, Word::Held | Word::Taken) => {
                *awaited = if word == Word::Held { Awaited::Presumed(server) } else { Awaited::Taker(server) };
                (false, None)
            }
            (_, Word::Reply) => (true, Some(Ok(()))),
            (_, Word::Failed) => (false, Some(Err(remote()))),
            (_, Word::Lost) => (
                false,
                self.failure(
                    Error::Connection,
                    "got no reply: its server has gone, or the servers' full queue has dropped it",
                ),
            ),
        }
    }

    fn end_of_gather(&mut self) -> Option<End> {
        let Awaited::Each(servers, failure) = &mut self.awaited else { return None };
        servers.is_empty().then(|| failure.take().map_or(Ok(()), Err))
    }

    /// Takes in that servers have stopped or left. All that they had said has been heard.
    pub fn review(&mut self, change: &Change) -> Option<End> {
        if change.roster != self.roster.address() {
            return None;
        }
        if matches!(self.awaited, Awaited::Presumed(server) if change.stopped.contains(&server)) {
            self.awaited = Awaited::Anybody;
        }
        let is_older = self.sent_under.0 < change.version;
        if matches!(self.awaited, Awaited::Anybody) && is_older && !change.has_open {
            self.awaited = Awaited::Stranded;
        }
        match &mut self.awaited {
            Awaited::Each(servers, _) => {
                servers.retain(|server| !change.left.contains(server));
                self.end_of_gather()
            }
            Awaited::Presumed(server) | Awaited::Taker(server) if change.left.contains(server) => {
                self.failure(Error::Connection, "got no reply: its server has died")
            }
            Awaited::Stranded if change.has_stopping => None,
            Awaited::Stranded if !change.has_open && !change.has_death() => {
                Some(Err(no_responders(&self.roster, "the last server closed before it took a request to")))
            }
            Awaited::Stranded => self.failure(Error::Connection, "got no reply: all its servers have died or closed"),
            Awaited::Anybody if is_older && change.has_loss => {
                self.failure(Error::Connection, "got no reply: the server that held it has died or lost its link")
            }
            _ => None,
        }
    }

    /// Takes in that the inbox has now had so many losses.
    pub fn review_losses(&self, losses: u64) -> Option<End> {
        let cause = "may have lost its reply, because the link broke or this process fell behind";
        (self.is_sent() && self.sent_under.1 != losses).then(|| self.failure(Error::Connection, cause))?
    }

    pub fn expire(&self, now: Instant) -> Option<End> {
        self.deadline().filter(|deadline| *deadline <= now)?;
        let cause = match &self.awaited {
            Awaited::Unsent(_) => "it could not be sent, because its servers are full or cannot be reached".into(),
            Awaited::Anybody | Awaited::Stranded => "no server had begun it".into(),
            Awaited::Presumed(_) | Awaited::Taker(_) => "its server had not replied".into(),
            Awaited::Each(servers, _) => format!("servers that had not answered: {}", servers.len()),
        };
        self.failure(Error::Timeout, format_args!("timed out after {:?}: {cause}", self.timeout))
    }
}
