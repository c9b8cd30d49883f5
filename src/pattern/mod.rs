//! Redis patterns, path patterns, and the index that finds those which match a channel.

mod expand;
pub(crate) mod glob;
mod index;
mod key;
mod level;
mod node;
pub(crate) mod path;
mod probe;
mod route;
mod search;
mod sieve;
mod sweep;
mod symbol;
#[cfg(test)]
mod tests;
mod token;

pub(crate) use index::{Index, Indexed, Scratch};
pub(crate) use path::PathPattern;

/// A pattern of either kind.
#[derive(Clone, Copy)]
pub(crate) enum Pattern<'a> {
    Glob(&'a [u8]),
    Path(&'a PathPattern),
}

impl Pattern<'_> {
    pub(crate) fn matches(self, channel: &[u8]) -> bool {
        match self {
            Pattern::Glob(pattern) => glob::matches(pattern, channel),
            Pattern::Path(pattern) => pattern.matches(channel),
        }
    }
}
