//! What the index sees of one place in a channel, and the sets of them that classes accept.
//!
//! For a Redis pattern a symbol is a byte. For a path pattern it stands for a character: ASCII for
//! itself, and any other for its lowest seven bits with the eighth set.

use super::token::Class;

/// How the patterns of one trie read a channel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Byte,
    /// The channel is UTF-8.
    Character,
}

impl Unit {
    /// The cheapest that will do for path patterns. None of them matches what is not UTF-8.
    pub(super) fn for_paths(channel: &[u8]) -> Unit {
        if !channel.is_ascii() && str::from_utf8(channel).is_ok() { Unit::Character } else { Unit::Byte }
    }

    /// Whether a symbol begins with this byte.
    #[inline]
    fn begins(self, byte: u8) -> bool {
        self == Unit::Byte || byte & 0xC0 != 0x80
    }

    /// How many symbols `text` has.
    #[inline]
    pub(super) fn count(self, text: &[u8]) -> usize {
        if self == Unit::Byte { text.len() } else { text.iter().filter(|&&byte| self.begins(byte)).count() }
    }

    /// The place `symbols` after `at`, or before it, if `text` reaches so far. It may be the end.
    #[inline]
    pub(super) fn shift(self, text: &[u8], at: usize, symbols: isize) -> Option<usize> {
        if self == Unit::Byte {
            return at.checked_add_signed(symbols);
        }
        let begins = |&at: &usize| text.get(at).is_none_or(|&byte| self.begins(byte));
        match usize::try_from(symbols) {
            Ok(ahead) => (at..=text.len()).filter(begins).nth(ahead),
            Err(_) => (0..at).filter(begins).nth_back(symbols.unsigned_abs() - 1),
        }
    }

    /// The symbol at `at`, and the place after it.
    #[inline]
    pub(super) fn read(self, text: &[u8], at: usize) -> Option<(u8, usize)> {
        let first = *text.get(at)?;
        if self == Unit::Byte || first < 0xC0 {
            return Some((first, at + 1));
        }
        let after = at + first.leading_ones() as usize;
        let [high, low] = *text.get(..after)?.last_chunk()?;
        Some((0x80 | high << 6 | low & 0x3F, after))
    }
}

/// A set of symbols, in eight rows of 32.
#[derive(Clone, Copy)]
pub(super) struct Symbols(pub(super) [u32; 8]);

impl Symbols {
    pub(super) const ALL: Symbols = Symbols([!0; 8]);

    /// The symbols of all that `class` accepts.
    pub(super) fn of(class: Class<'_>, unit: Unit) -> Symbols {
        let mut listed = Symbols([0; 8]);
        match unit {
            Unit::Byte => class.ranges().for_each(|(low, high)| listed.add_range(low.into(), high.into())),
            Unit::Character => {
                for (low, high) in class.char_ranges().map(|(low, high)| (u32::from(low), u32::from(high))) {
                    listed.add_range(low, high.min(0x7F));
                    // Other characters share the symbols of those that a class refuses.
                    if !class.negated && high >= 0x80 {
                        let (first, more) = (low.max(0x80) % 0x80 + 0x80, high - low.max(0x80));
                        listed.add_range(first, (first + more).min(0xFF));
                        listed.add_range(0x80, (first + more - 0x80).min(0xFF));
                    }
                }
            }
        }
        if class.negated { Symbols(listed.0.map(|row| !row)) } else { listed }
    }

    /// Adds nothing if `low` is above `high`, which is a symbol.
    fn add_range(&mut self, low: u32, high: u32) {
        if low <= high {
            for row in low / 32..=high / 32 {
                let (from, to) = (low.saturating_sub(32 * row), (high - 32 * row).min(31));
                self.0[row as usize] |= !0 << from & !0 >> (31 - to);
            }
        }
    }

    pub(super) fn len(self) -> u32 {
        self.0.iter().map(|row| row.count_ones()).sum()
    }
}

impl FromIterator<u8> for Symbols {
    fn from_iter<I: IntoIterator<Item = u8>>(symbols: I) -> Symbols {
        let mut set = Symbols([0; 8]);
        symbols.into_iter().for_each(|symbol| set.0[usize::from(symbol / 32)] |= 1 << (symbol % 32));
        set
    }
}
