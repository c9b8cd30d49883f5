//! The number by which a group is known in every process, and its name for reports.

use std::collections::BTreeMap;

use crate::sync::Lock;

/// The number of the empty name, which is refused.
pub(super) const UNNAMED: u64 = 1;

/// A program may make up new names without end, so only this many names are kept, and only the start of each.
const MOST_NAMES: usize = 1000;
const MOST_BYTES: usize = 80;

static NAMES: Lock<BTreeMap<u64, String>> = Lock::new(BTreeMap::new());

/// Hashes a group's name to its number, which is never 0, and remembers the name for reports.
pub(crate) fn group_number(name: &[u8]) -> u64 {
    if name.is_empty() {
        return UNNAMED;
    }
    // FNV-1a, with the high bits folded in, because the low ones choose a bucket.
    let hash = name
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let (number, mut names) = ((hash ^ hash >> 32).max(UNNAMED + 1), NAMES.lock());
    if names.len() < MOST_NAMES {
        names.entry(number).or_insert_with(|| String::from_utf8_lossy(&name[..name.len().min(MOST_BYTES)]).into());
    }
    number
}

/// The name, if this copy of the library has been told it.
pub(crate) fn known_group_name(number: u64) -> Option<String> {
    NAMES.lock().get(&number).cloned()
}

/// The name, or else the number.
pub(crate) fn group_name(number: u64) -> String {
    known_group_name(number).unwrap_or_else(|| format!("{number:016x}"))
}
