//! What one reader has received and been told that it missed, held against what was published.
//!
//! A gap does not say whose messages it stands for. So those that are missing between two messages of a source are
//! charged to the gaps that came between those two, oldest first, which finds an assignment if there is any.

use crate::message::Selection;

/// Messages are counted among those that the reader selects.
#[derive(Clone, Copy, Default)]
struct Source {
    next: u64,
    /// Those before this were published while the reader subscribed, so it may begin with any of them. Once it has
    /// had one, all that follow are its own.
    owed_from: u64,
    /// How many gaps had come before the last message.
    gaps_before: usize,
}

#[derive(Clone)]
pub struct Ledger {
    selection: Selection,
    sources: Vec<Source>,
    /// What each gap has yet to be charged with. One of unknown size covers anything.
    gaps: Vec<Option<u64>>,
    /// Missing messages that were charged to no count, though one may include them.
    uncharged: u64,
    pub received: u64,
    pub counted_lost: u64,
    pub unknown_gaps: u64,
}

impl Ledger {
    /// The clocks were read before the reader subscribed, and after.
    pub fn new(selection: Selection, before: &[u64], after: &[u64]) -> Self {
        let source = |(index, after): (usize, &u64)| Source {
            next: selection.among(before.get(index).map_or(0, |before| before / 2)),
            owed_from: selection.among(after.div_ceil(2)),
            gaps_before: 0,
        };
        let sources = after.iter().enumerate().map(source).collect();
        Self { selection, sources, gaps: Vec::new(), uncharged: 0, received: 0, counted_lost: 0, unknown_gaps: 0 }
    }

    pub fn add_gap(&mut self, missed: Option<u64>) -> Result<(), String> {
        self.gaps.push(missed);
        self.counted_lost += missed.unwrap_or(0);
        self.unknown_gaps += u64::from(missed.is_none());
        if missed == Some(0) { Err("a gap is empty".into()) } else { Ok(()) }
    }

    pub fn add_message(&mut self, source: usize, number: u64) -> Result<(), String> {
        let place = self.selection.among(number);
        if self.selection.among(number + 1) == place {
            return Err(format!("message {number} of source {source} was not subscribed to"));
        }
        self.skip_to(source, place)?;
        self.sources[source] = Source { next: place + 1, owed_from: 0, gaps_before: self.gaps.len() };
        self.received += 1;
        Ok(())
    }

    /// Charges the source's messages before `place` that have not come.
    fn skip_to(&mut self, source: usize, place: u64) -> Result<(), String> {
        if source >= self.sources.len() {
            self.sources.resize(source + 1, Source::default());
        }
        let Source { next, owed_from, gaps_before } = self.sources[source];
        if place < next {
            return Err(format!("source {source} is repeated or out of order: {place} came where {next} was due"));
        }
        let gaps = &mut self.gaps[gaps_before..];
        let mut missing = place.saturating_sub(next.max(owed_from));
        if missing > 0 && gaps.contains(&None) {
            missing = 0;
        }
        self.uncharged += place - next - missing;
        for room in gaps.iter_mut().flatten() {
            let charged = missing.min(*room);
            (missing, *room) = (missing - charged, *room - charged);
        }
        if missing > 0 {
            return Err(format!(
                "no gap covers {missing} of {next}..{place} of source {source}, owed from {owed_from}"
            ));
        }
        Ok(())
    }

    /// Checks that all that the `clocks` show is accounted for, and that the gaps count nothing more.
    pub fn audit(mut self, clocks: &[u64]) -> Result<(), String> {
        for (source, clock) in clocks.iter().enumerate() {
            let [finished, begun] = [clock / 2, clock.div_ceil(2)].map(|count| self.selection.among(count));
            // A publish in which its process was killed may or may not have been made.
            let is_last_received = self.sources.get(source).is_some_and(|known| known.next == begun);
            let end = if is_last_received { begun } else { finished };
            self.skip_to(source, end)?;
            self.uncharged += begun - end;
        }
        match self.gaps.iter().flatten().sum::<u64>().saturating_sub(self.uncharged) {
            0 => Ok(()),
            excess => Err(format!("the gaps count {excess} more than are missing")),
        }
    }
}

#[test]
fn a_ledger_accepts_only_gaps_of_the_right_size_and_place() {
    // Of four messages, a number is one that came, `g` a gap of one, and `?` one of unknown size.
    let is_accepted = |events: &str| {
        let mut ledger = Ledger::new(Selection::All, &[], &[]);
        let added = events.bytes().try_for_each(|event| match event {
            b'g' => ledger.add_gap(Some(1)),
            b'?' => ledger.add_gap(None),
            digit => ledger.add_message(0, u64::from(digit - b'0')),
        });
        added.and_then(|()| ledger.audit(&[8])).is_ok()
    };
    assert!(["0123", "0g23", "g1gg", "0?3", "01?"].into_iter().all(is_accepted));
    assert!(!["023", "g023", "02g3", "0g3", "0gg23", "01123", "0213", "012", "?012"].into_iter().any(is_accepted));
}
