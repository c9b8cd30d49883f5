//! A test of one symbol of a channel, small enough to be a key. Classes and `?` are indexed by these.
//!
//! With the symbols laid out in eight rows of 32, a probe picks some rows and some columns, and
//! accepts what lies in both, or else all the rest. One probe is enough for `[Aa]`, `[3-7]`,
//! `[a-fA-F]` or `[^x]`, and a few for any class.

use super::symbol::Symbols;

const ROWS: u32 = 32;
const NEGATED: u32 = 40;
const SKIP: u32 = 41;

/// From the lowest bit: the columns, the rows, whether it is negated, and its skip.
#[derive(Clone, Copy)]
pub(super) struct Probe(pub(super) u64);

impl Probe {
    /// Probes that together accept just `set`, the first of them `skip` symbols from the cursor.
    pub(super) fn for_set(set: Symbols, skip: isize) -> impl Iterator<Item = Probe> {
        let columns = set.0.iter().fold(0, |all, row| all | row);
        let rows = rows_where(set.0, |row| row != 0);
        let mut excess = set.0.map(|row| if row == 0 { 0 } else { columns & !row });
        let is_vacuous = (columns, rows) == (!0, !0) && excess != [0; 8];
        let cover = (!is_vacuous).then_some((columns, rows, false));
        let exclusions = std::iter::from_fn(move || {
            let columns = *excess.iter().find(|&&row| row != 0)?;
            let rows = rows_where(excess, |row| row == columns);
            excess = excess.map(|row| if row == columns { 0 } else { row });
            Some((columns, rows, true))
        });
        // Each later one steps back over the symbol that was just read.
        let skips = std::iter::once(skip).chain(std::iter::repeat(-1));
        cover.into_iter().chain(exclusions).zip(skips).map(|((columns, rows, negated), skip)| {
            let skip = u64::from(skip as i16 as u16);
            Probe(u64::from(columns) | u64::from(rows) << ROWS | u64::from(negated) << NEGATED | skip << SKIP)
        })
    }

    /// One that accepts all that several do, if none is negated and their skips agree. The arguments
    /// have the bits that are set in any of them, and those that are clear in any.
    #[inline]
    pub(super) fn covering(set: Probe, clear: Probe) -> Option<Probe> {
        ((set.0 & clear.0) >> SKIP == 0 && set.0 >> NEGATED & 1 == 0).then_some(set)
    }

    /// How many symbols lie between the cursor and the one to test. Less than none goes back.
    #[inline]
    pub(super) fn skip(self) -> isize {
        ((self.0 >> SKIP) as i16).into()
    }

    #[inline]
    pub(super) fn accepts(self, symbol: u8) -> bool {
        let picked = self.0 >> (symbol % 32) & self.0 >> (ROWS + u32::from(symbol / 32));
        (picked ^ self.0 >> NEGATED) & 1 == 1
    }

    #[inline]
    pub(super) fn accepts_any(self, set: Symbols) -> bool {
        let flip = if self.0 >> NEGATED & 1 == 1 { !0 } else { 0 };
        let picked = |row: u32| if self.0 >> (ROWS + row) & 1 == 1 { self.0 as u32 } else { 0 };
        set.0.iter().zip(0..).fold(0, |any, (symbols, row)| any | symbols & (picked(row) ^ flip)) != 0
    }
}

fn rows_where(rows: [u32; 8], test: impl Fn(u32) -> bool) -> u8 {
    rows.iter().rfold(0, |found, &row| found << 1 | u8::from(test(row)))
}
