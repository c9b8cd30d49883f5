//! The library's own channels, which users' patterns do not match and users' queries do not list.

/// Every channel and Redis key of the library's own starts with this.
pub(crate) const OWN_PREFIX: &str = "__libpubsub__:";

/// The prefix of the channel for requests that one server takes.
pub(crate) const REQUESTS_PREFIX: &[u8] = b"__libpubsub__:request:one:";

#[inline]
pub(crate) fn is_own(name: &[u8]) -> bool {
    name.starts_with(OWN_PREFIX.as_bytes())
}

/// Whether a pattern that matches `channel` is to get its messages.
#[inline]
pub(crate) fn may_see(pattern: &[u8], channel: &[u8]) -> bool {
    !is_own(channel) || is_own(pattern)
}
