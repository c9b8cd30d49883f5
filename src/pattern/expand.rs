//! Checks a path pattern and expands its braces into alternatives.
//!
//! An alternative is written in a part of the syntax of Redis patterns: only punctuation is escaped,
//! a class is negated by `^`, a range has plain ends, every `/` separates levels, and two stars meet
//! only as a whole level.

use std::str::Chars;

use super::token::{Token, Tokens};
use crate::Error;

/// The most alternatives that a pattern may expand to.
pub(super) const MAX_EXPANSIONS: usize = 256;

/// The braces and commas of an outline. UTF-8 never contains these bytes.
pub(super) const OPEN: u8 = 0xFC;
pub(super) const COMMA: u8 = 0xFD;
pub(super) const CLOSE: u8 = 0xFE;

/// Calls `emit` with each alternative of `pattern`, from left to right.
///
/// Returns its outline, if there are several: the pattern in the syntax of an alternative, but with
/// all its stars, and with those braces that hold a choice.
pub(super) fn expand(pattern: &str, mut emit: impl FnMut(&[u8])) -> Result<Option<Vec<u8>>, Error> {
    let parts = parse(pattern)?;
    let mut text = String::new();
    // Each choice not yet followed: where it starts, and how much of `text` leads up to it.
    let mut untried = vec![(0, 0)];
    for _ in 0..MAX_EXPANSIONS {
        let Some((mut at, kept)) = untried.pop() else {
            break;
        };
        text.truncate(kept);
        while let Some(part) = parts.get(at) {
            at += 1;
            match part {
                Part::Text(more) => text.push_str(more),
                Part::Open { others } => untried.extend(others.iter().rev().map(|&other| (other, text.len()))),
                Part::Comma { after_close } => at = *after_close,
                Part::Close => {}
            }
        }
        emit(&without_spare_stars(text.as_bytes()));
    }
    if !untried.is_empty() {
        return Err(Error::TooManyExpansions);
    }
    Ok(parts.iter().any(|part| matches!(part, Part::Comma { .. })).then(|| outline(&parts)))
}

fn outline(parts: &[Part]) -> Vec<u8> {
    let (mut outline, mut closers) = (Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Text(text) => outline.extend_from_slice(text.as_bytes()),
            Part::Open { others } => {
                let chooses = !others.is_empty();
                outline.extend(chooses.then_some(OPEN));
                closers.push(chooses.then_some(CLOSE));
            }
            Part::Comma { .. } => outline.push(COMMA),
            Part::Close => outline.extend(closers.pop().flatten()),
        }
    }
    outline
}

/// The numbers are places in the list of parts.
enum Part {
    Text(String),
    /// `others` are the starts of every choice but the first.
    Open {
        others: Vec<usize>,
    },
    Comma {
        after_close: usize,
    },
    Close,
}

fn parse(pattern: &str) -> Result<Vec<Part>, Error> {
    let mut parts = Vec::new();
    let mut open: Vec<(usize, Vec<usize>)> = Vec::new();
    let mut chars = pattern.chars();
    while let Some(next) = chars.next() {
        match (next, open.last_mut()) {
            ('{', _) => {
                open.push((parts.len(), Vec::new()));
                parts.push(Part::Open { others: Vec::new() });
            }
            (',', Some((_, others))) => {
                parts.push(Part::Comma { after_close: 0 });
                others.push(parts.len());
            }
            ('}', _) => {
                let (start, others) = open.pop().ok_or(Error::PatternUnopenedBrace)?;
                parts.push(Part::Close);
                for other in &others {
                    parts[other - 1] = Part::Comma { after_close: parts.len() };
                }
                parts[start] = Part::Open { others };
            }
            _ => {
                let mut text = match parts.pop_if(|part| matches!(part, Part::Text(_))) {
                    Some(Part::Text(text)) => text,
                    _ => String::new(),
                };
                match next {
                    '*' | '?' => text.push(next),
                    '[' => push_class(&mut text, &mut chars)?,
                    _ => push_escaped(&mut text, unescaped(next, &mut chars)?, "*?[\\{!"),
                }
                let rest = chars.as_str();
                let plain = rest.bytes().take_while(|&byte| byte.is_ascii_alphanumeric() || byte == b'/').count();
                text.push_str(&rest[..plain]);
                chars = rest[plain..].chars();
                parts.push(Part::Text(text));
            }
        }
    }
    if open.is_empty() { Ok(parts) } else { Err(Error::PatternUnclosedBrace) }
}

fn unescaped(next: char, chars: &mut Chars<'_>) -> Result<char, Error> {
    match next {
        '\\' => chars.next().ok_or(Error::PatternDanglingEscape),
        _ => Ok(next),
    }
}

fn push_escaped(text: &mut String, literal: char, special: &str) {
    if special.contains(literal) {
        text.push('\\');
    }
    text.push(literal);
}

/// Rewrites the class that follows a `[`. A `]` that comes first is a member, as is a `-` at either end.
fn push_class(text: &mut String, chars: &mut Chars<'_>) -> Result<(), Error> {
    let negated = chars.as_str().starts_with(['!', '^']);
    if negated {
        chars.next();
    }
    let mut members = String::new();
    let mut next = chars.next();
    loop {
        let low = unescaped(next.ok_or(Error::PatternUnclosedClass)?, chars)?;
        let mut high = low;
        let mut ahead = chars.clone();
        if let (Some('-'), Some(end)) = (ahead.next(), ahead.next())
            && end != ']'
        {
            high = unescaped(end, &mut ahead)?;
            *chars = ahead;
        }
        if high < low {
            return Err(Error::PatternReversedRange);
        }
        push_range(&mut members, low, high);
        next = chars.next();
        if next == Some(']') {
            break;
        }
    }
    match (members.is_empty(), negated) {
        // The only member was `/`, which no level contains.
        (true, true) => text.push('?'),
        (true, false) => text.push_str("[^\0-\u{10FFFF}]"),
        (false, true) => text.extend(["[^", &members, "]"]),
        (false, false) => text.extend(["[", &members, "]"]),
    }
    Ok(())
}

/// Ends that would need an escape are split off as members of their own, and `/` is left out.
fn push_range(members: &mut String, low: char, high: char) {
    const SPECIAL: &str = "\\]-^!/";
    let mut range = low..=high;
    let mut is_plain = |end: &char| {
        let special = SPECIAL.contains(*end);
        if special && *end != '/' {
            push_escaped(members, *end, SPECIAL);
        }
        !special
    };
    match (range.find(&mut is_plain), range.rfind(&mut is_plain)) {
        (Some(low), Some(high)) => members.extend([low, '-', high]),
        (only, _) => members.extend(only),
    }
}

/// Reduces `**/**` to `**`, and any other run of stars to one star.
fn without_spare_stars(text: &[u8]) -> Vec<u8> {
    let mut reduced = Vec::with_capacity(text.len() + 1);
    let mut after_globstar = false;
    for level in text.split(|&byte| byte == b'/') {
        let globstar = level == b"**";
        if std::mem::replace(&mut after_globstar, globstar) && globstar {
            continue;
        }
        let mut tokens = Tokens(level);
        let mut after_star = false;
        while let (before, Some(token)) = (tokens.0, tokens.next()) {
            let star = matches!(token, Token::Star);
            if globstar || !(star && after_star) {
                reduced.extend_from_slice(&before[..before.len() - tokens.0.len()]);
            }
            after_star = star;
        }
        reduced.push(b'/');
    }
    reduced.pop();
    reduced
}
