//! Redis patterns, matched straight from their text.
//!
//! Stars cut a pattern into segments of fixed width. The first must match at the channel's start
//! and the last at its end. Each one between may take its leftmost place, which leaves the most
//! for the others, so no choice is ever revisited.

use super::token::{Token, Tokens};

/// How many bytes of pattern a search may read in false starts before it turns bit-parallel.
const PATIENCE: usize = 4096;

/// How many starting places the bit-parallel search tries at a time.
const WINDOW: usize = 4096;

/// Whether a Redis server would deliver `channel` to a subscriber of `pattern`.
pub(crate) fn matches(pattern: &[u8], channel: &[u8]) -> bool {
    // On the server not even `*` matches the empty channel.
    if channel.is_empty() {
        return pattern.is_empty();
    }
    let mut tokens = Tokens(pattern);
    let mut rest = channel;
    loop {
        match tokens.next() {
            None => return rest.is_empty(),
            Some(Token::Star) => break,
            Some(token) => match rest.split_off_first() {
                Some(&byte) if token.accepts(byte) => {}
                _ => return false,
            },
        }
    }
    loop {
        let (segment, is_last) = Segment::take(&mut tokens);
        let Some(latest) = rest.len().checked_sub(segment.width) else {
            return false;
        };
        if is_last {
            return segment.compare(&rest[latest..]).is_ok();
        }
        match segment.find(rest) {
            Some(start) => rest = &rest[start + segment.width..],
            None => return false,
        }
    }
}

/// A stretch of pattern with no star, which matches exactly `width` bytes.
#[derive(Clone, Copy)]
struct Segment<'a> {
    text: &'a [u8],
    width: usize,
}

impl<'a> Segment<'a> {
    /// Reads through the next star, and tells whether the pattern ended instead.
    #[inline]
    fn take(tokens: &mut Tokens<'a>) -> (Self, bool) {
        let all = tokens.0;
        let mut width = 0;
        loop {
            let text = &all[..all.len() - tokens.0.len()];
            match tokens.next() {
                None => return (Segment { text, width }, true),
                Some(Token::Star) => return (Segment { text, width }, false),
                Some(_) => width += 1,
            }
        }
    }

    /// Compares with the start of `bytes`. The error is how much pattern was read in vain.
    #[inline]
    fn compare(self, bytes: &[u8]) -> Result<(), usize> {
        let mut tokens = Tokens(self.text);
        for &byte in &bytes[..self.width] {
            if !tokens.next().is_some_and(|token| token.accepts(byte)) {
                return Err(self.text.len() - tokens.0.len());
            }
        }
        Ok(())
    }

    /// The leftmost match in `bytes`, which is at least as wide as the segment.
    fn find(self, bytes: &[u8]) -> Option<usize> {
        let starts = bytes.len() - self.width + 1;
        let first = Tokens(self.text).next();
        let (mut start, mut wasted) = (0, 0);
        while start < starts {
            if let Some(Token::Byte(first)) = first {
                start += memchr::memchr(first, &bytes[start..starts])?;
            }
            match self.compare(&bytes[start..]) {
                Ok(()) => return Some(start),
                Err(read) => wasted += read,
            }
            if wasted > PATIENCE + start {
                return (start..starts).step_by(WINDOW).find_map(|from| {
                    let found = self.find_among(&bytes[from..], WINDOW.min(starts - from))?;
                    Some(from + found)
                });
            }
            start += 1;
        }
        None
    }

    /// The leftmost match among the first `starts` places, by shift-and on 64 tokens at a time.
    #[cold]
    fn find_among(self, bytes: &[u8], starts: usize) -> Option<usize> {
        let mut alive = [true; WINDOW];
        let alive = &mut alive[..starts];
        let mut tokens = Tokens(self.text);
        for offset in (0..self.width).step_by(64) {
            let last = (self.width - offset).min(64) - 1;
            let accepted = accepting_tokens(&mut tokens);
            let step = |state: u64, byte: &u8| (state << 1 | 1) & accepted[usize::from(*byte)];
            let (lead, ends) = bytes[offset..].split_at(last);
            let mut state = lead.iter().fold(0, step);
            for (alive, byte) in alive.iter_mut().zip(ends) {
                state = step(state, byte);
                *alive &= state >> last & 1 == 1;
            }
            if !alive.contains(&true) {
                return None;
            }
        }
        alive.iter().position(|&alive| alive)
    }
}

/// For each byte, which of the next 64 tokens accept it.
fn accepting_tokens(tokens: &mut Tokens<'_>) -> [u64; 256] {
    let mut named = [0; 256];
    let mut inverted = 0;
    for (place, token) in tokens.take(64).enumerate() {
        let bit = 1 << place;
        match token {
            Token::Star | Token::Any => inverted |= bit,
            Token::Byte(byte) => named[usize::from(byte)] |= bit,
            Token::Class(class) => {
                inverted |= u64::from(class.negated) << place;
                for (low, high) in class.ranges() {
                    for entry in &mut named[usize::from(low)..=usize::from(high)] {
                        *entry |= bit;
                    }
                }
            }
        }
    }
    named.map(|entry| entry ^ inverted)
}
