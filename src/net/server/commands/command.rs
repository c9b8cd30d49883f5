//! What a command is, and how it refuses.

use crate::Error;
use crate::net::server::peer::Peer;
use crate::net::server::request::Words;

/// The text of an error reply. A command that gives one has changed nothing.
pub(super) struct Refusal(pub String);

impl From<&str> for Refusal {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(format!("ERR {error}"))
    }
}

pub(super) type Outcome = Result<(), Refusal>;

pub(super) struct Command {
    /// A subcommand's is `parent|own`.
    pub name: &'static str,
    /// The number of words, names included. A negative one is a minimum.
    pub arity: i64,
    /// It gets the words after the names.
    pub run: fn(&mut Peer, Words<'_>) -> Outcome,
    pub before_auth: bool,
    pub while_subscribed: bool,
    pub subcommands: &'static [Command],
}

pub(super) const fn command(name: &'static str, arity: i64, run: fn(&mut Peer, Words<'_>) -> Outcome) -> Command {
    Command { name, arity, run, before_auth: false, while_subscribed: false, subcommands: &[] }
}

impl Command {
    pub const fn before_auth(self) -> Self {
        Self { before_auth: true, ..self }
    }

    pub const fn while_subscribed(self) -> Self {
        Self { while_subscribed: true, ..self }
    }

    pub const fn with(self, subcommands: &'static [Self]) -> Self {
        Self { subcommands, ..self }
    }

    pub fn own_name(&self) -> &'static str {
        self.name.split_once('|').map_or(self.name, |(_, own)| own)
    }
}

#[inline]
pub(super) fn is(word: &[u8], name: &str) -> bool {
    word.eq_ignore_ascii_case(name.as_bytes())
}

/// How much of the peer's own words an error repeats.
pub(super) const EXCERPT_BYTES: usize = 128;

pub(super) fn excerpt(word: &[u8], most: usize) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(&word[..word.len().min(most)])
}

pub(super) fn wrong_arity(name: &str) -> Refusal {
    Refusal(format!("ERR wrong number of arguments for '{name}' command"))
}
