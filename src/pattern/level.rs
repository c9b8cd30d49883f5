//! Matches one level of a path pattern, in the form that [`expand`](super::expand) writes.

use super::glob;
use super::token::{Token, Tokens, is_special};

/// The most steps, pattern length times level length, that `glob-match` is left to backtrack through.
const BACKTRACKING_LIMIT: usize = 1 << 14;

/// Both arguments are UTF-8 and hold no `/`.
#[inline]
pub(super) fn matches(pattern: &[u8], level: &[u8]) -> bool {
    if pattern == b"*" {
        true
    } else if pattern.iter().any(|&byte| is_special(byte)) {
        matches_wildcards(pattern, level)
    } else {
        pattern == level
    }
}

fn matches_wildcards(pattern: &[u8], level: &[u8]) -> bool {
    // `*.png` needs no search if the level ends otherwise.
    let plain_end = pattern.iter().rev().take_while(|&&byte| !is_special(byte) && byte != b']').count();
    if !level.ends_with(&pattern[pattern.len() - plain_end..]) {
        return false;
    }
    let (Ok(pattern_text), Ok(level_text)) = (str::from_utf8(pattern), str::from_utf8(level)) else {
        return false;
    };
    if !level.is_ascii() && pattern_text.contains(['?', '[']) {
        // `glob-match` would give `?` or a class one byte of a longer character.
        matches_characters(pattern_text, level_text)
    } else if pattern.len() * level.len() > BACKTRACKING_LIMIT {
        glob::matches(pattern, level)
    } else {
        glob_match::glob_match(pattern_text, level_text)
    }
}

/// Only the latest star is ever retried: it can absorb whatever an earlier one might have.
fn matches_characters(pattern: &str, level: &str) -> bool {
    let mut tokens = Tokens(pattern.as_bytes());
    let mut rest = level;
    let mut retry = None;
    loop {
        let mut chars = rest.chars();
        let after = match tokens.next() {
            None if rest.is_empty() => return true,
            None => None,
            Some(Token::Star) => {
                retry = Some((tokens, chars));
                continue;
            }
            Some(Token::Any) => chars.next().map(|_| chars.as_str()),
            Some(Token::Class(class)) => {
                chars.next().filter(|&next| lists(class.members, next) != class.negated).map(|_| chars.as_str())
            }
            Some(Token::Byte(first)) => chars.next().and_then(|next| {
                let (same, tail) = rest.as_bytes()[..next.len_utf8()].split_first()?;
                tokens.0 = tokens.0.strip_prefix(tail).filter(|_| *same == first)?;
                Some(chars.as_str())
            }),
        };
        rest = match (after, &mut retry) {
            (Some(after), _) => after,
            (None, None) => return false,
            (None, Some((after_star, unabsorbed))) => {
                if unabsorbed.next().is_none() {
                    return false;
                }
                tokens = *after_star;
                unabsorbed.as_str()
            }
        };
    }
}

/// Whether the members of a class include `wanted`.
fn lists(members: &[u8], wanted: char) -> bool {
    let mut chars = str::from_utf8(members).unwrap_or_default().chars();
    let mut previous = '\0';
    while let Some(next) = chars.next() {
        let member = if matches!(next, '\\' | '-') { chars.next().unwrap_or(next) } else { next };
        let low = if next == '-' { previous } else { member };
        if (low..=member).contains(&wanted) {
            return true;
        }
        previous = member;
    }
    false
}
