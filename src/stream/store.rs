//! What a place that keeps streams has to do.

use std::sync::Arc;
use std::time::Duration;

use super::reply::Reply;
use super::{Entry, Position, StreamOptions};
use crate::broker::hook::quoted;
use crate::{Error, Failure};

/// A stream's name, which is any bytes.
pub(crate) type Name = Arc<[u8]>;

pub(crate) trait Store: Send + Sync {
    /// Gives the message the next number, and trims the stream.
    fn append(&self, name: &Name, options: StreamOptions, data: &[u8]) -> Reply<Position>;

    fn read(&self, name: &Name, start: Start, most: Most) -> Reply<Page>;

    /// Says whether there was such a stream.
    fn delete(&self, name: &Name) -> Reply<bool>;

    /// The streams whose names match a Redis pattern, in no order.
    fn names(&self, pattern: &[u8]) -> Reply<Vec<Vec<u8>>>;

    /// Removes expired streams. The keeper's thread calls it about once a second.
    fn tidy(&self) {}

    /// Whether a server keeps the streams. It then also publishes the plain copy, in the same step as the append.
    fn is_remote(&self) -> bool {
        false
    }

    /// The channel on which the store gives a notice of each append. Without one, readers listen for the plain copies.
    fn notice_channel(&self, _name: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// What a read after that position would have given when the notice was sent, if the notice has all of it.
    fn page_in_notice(&self, _notice: &[u8], _after: Position) -> Option<Page> {
        None
    }

    /// How often to look for a change that no plain copy told of: a deletion, or a publisher that died in between.
    fn check_interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn close(&self);
}

/// Where a page begins.
#[derive(Clone, Copy)]
pub(crate) enum Start {
    Oldest,
    Newest,
    /// With the oldest kept message that follows. A position of another life is before them all.
    After(Position),
}

/// The bounds of a page. A store may give less, and gives one message whatever its size.
#[derive(Clone, Copy)]
pub(crate) struct Most {
    pub messages: usize,
    pub bytes: usize,
}

impl Most {
    pub const NOTHING: Self = Self { messages: 0, bytes: 0 };
}

#[derive(Default)]
pub(crate) struct Page {
    pub items: Vec<Item>,
    /// `None` if there is no such stream.
    pub newest: Option<Position>,
    /// Whether the items reach the stream's end.
    pub is_last: bool,
}

impl Page {
    pub fn of_no_stream() -> Self {
        Self { is_last: true, ..Self::default() }
    }
}

pub(crate) enum Item {
    Message(Entry),
    /// The store has lost something here, to damage or a failover. Reading goes on after the position, if there is one.
    Loss(Option<Position>),
}

/// As in Redis's `KEYS`, a lone `*` also matches the empty name.
pub(super) fn matches(pattern: &[u8], name: &[u8]) -> bool {
    pattern == b"*" || crate::pattern::glob::matches(pattern, name)
}

/// The failure of a publish past `max_kept_bytes`. `sizes` has at least the largest streams.
pub(super) fn over_limit(name: &[u8], limit: u64, mut sizes: Vec<(u64, Name)>) -> Failure {
    sizes.sort_unstable_by(|one, other| other.cmp(one));
    let largest: Vec<_> =
        sizes.iter().take(3).map(|(bytes, name)| format!("{} ({bytes} bytes)", quoted(name))).collect();
    let cause = format!("the stream {} cannot grow, because max_kept_bytes is {limit}", quoted(name));
    let text = if largest.is_empty() { cause } else { format!("{cause}; the largest are {}", largest.join(", ")) };
    Failure::new(Error::Limit, text)
}
