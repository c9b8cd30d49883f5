//! Matches one level of a path pattern, in the form that [`expand`](super::expand) writes.

use super::glob;
use super::token::{Token, Tokens, is_special};

/// Both arguments are UTF-8 and hold no `/`.
#[inline]
pub(super) fn matches(pattern: &[u8], level: &[u8]) -> bool {
    let same =
        pattern.iter().zip(level).take_while(|&(&wanted, &given)| wanted == given && !is_special(wanted)).count();
    match pattern[same..] {
        [] => level.len() == same,
        [b'*'] => true,
        [next, ..] => is_special(next) && matches_wildcards(&pattern[same..], &level[same..]),
    }
}

fn matches_wildcards(pattern: &[u8], level: &[u8]) -> bool {
    // `*.png` needs no search if the level ends otherwise.
    let plain_end = pattern.iter().rev().take_while(|&&byte| !is_special(byte) && byte != b']').count();
    if !level.ends_with(&pattern[pattern.len() - plain_end..]) {
        return false;
    }
    if level.is_ascii() || !pattern.iter().any(|byte| matches!(byte, b'?' | b'[')) {
        glob::matches(pattern, level)
    } else {
        // A Redis pattern would give `?` or a class one byte of a longer character.
        str::from_utf8(level).is_ok_and(|level| matches_characters(pattern, level))
    }
}

/// Only the latest star is ever retried: it can absorb whatever an earlier one might have.
fn matches_characters(pattern: &[u8], level: &str) -> bool {
    let (mut tokens, mut chars) = (Tokens(pattern), level.chars());
    let mut retry = None;
    loop {
        let fits = match tokens.next() {
            None if chars.as_str().is_empty() => return true,
            None => false,
            Some(Token::Star) => {
                retry = Some((tokens, chars.clone()));
                true
            }
            Some(Token::Any) => chars.next().is_some(),
            Some(Token::Class(class)) => chars.next().is_some_and(|next| {
                class.char_ranges().any(|(low, high)| (low..=high).contains(&next)) != class.negated
            }),
            Some(Token::Byte(first)) => chars.next() == Some(tokens.finish_char(first)),
        };
        if !fits {
            let Some((after_star, unabsorbed)) = &mut retry else { return false };
            if unabsorbed.next().is_none() {
                return false;
            }
            (tokens, chars) = (*after_star, unabsorbed.clone());
        }
    }
}
