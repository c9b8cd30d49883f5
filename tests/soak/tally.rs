//! Numbered messages, and what one reader has seen of them.

use std::collections::BTreeMap;
use std::ops::Range;

/// The payload of a publisher's `number`th message. Sizes lie on both sides of those at which a
/// mailbox and the listener stop copying.
pub fn numbered(publisher: usize, number: u64) -> Vec<u8> {
    let len = match number % 64 {
        0 => 9000,
        1..=3 => 1500,
        other => 9 + other as usize,
    };
    let mut data = vec![number as u8; len];
    data[0] = publisher as u8;
    data[1..9].copy_from_slice(&number.to_le_bytes());
    data
}

#[derive(Debug, Default)]
pub struct Tally {
    pub received: u64,
    /// For each publisher, from the first number seen to the last.
    pub spans: BTreeMap<usize, Range<u64>>,
}

impl Tally {
    /// Checks that the message is whole, and later than its publisher's last.
    pub fn add(&mut self, data: &[u8]) {
        let (publisher, number) = (data[0].into(), u64::from_le_bytes(data[1..9].try_into().unwrap()));
        assert!(data == numbered(publisher, number), "message {number} of publisher {publisher} is damaged");
        let span = self.spans.entry(publisher).or_insert(number..number);
        assert!(number >= span.end, "message {number} of publisher {publisher} came after {}", span.end - 1);
        span.end = number + 1;
        self.received += 1;
    }

    /// How many messages are missing between those that came.
    pub fn gaps(&self) -> u64 {
        self.spans.values().map(|span| span.end - span.start).sum::<u64>() - self.received
    }
}
