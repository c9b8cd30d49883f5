//! Inline commands: one line of words, as typed into `nc`.

use std::ops::Range;

/// Whether the line belongs to an HTTP request. A web page can make a browser send one to loopback,
/// with commands for a body.
pub(super) fn is_http(line: &[u8], is_first: bool) -> bool {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let first = words.next().unwrap_or_default();
    first.eq_ignore_ascii_case(b"POST")
        || first.eq_ignore_ascii_case(b"Host:")
        || (is_first && words.nth(1).is_some_and(|version| version.starts_with(b"HTTP/")))
}

/// Appends the line's words to `bytes`, and their places to `spans`. `None` if a quote is not
/// closed, or is closed in mid word.
pub(super) fn split(mut line: &[u8], bytes: &mut Vec<u8>, spans: &mut Vec<Range<usize>>) -> Option<()> {
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Some(());
        }
        let start = bytes.len();
        let plain = line.iter().take_while(|byte| !byte.is_ascii_whitespace() && !b"\"'".contains(byte)).count();
        bytes.extend_from_slice(&line[..plain]);
        line = match &line[plain..] {
            [quote @ (b'"' | b'\''), rest @ ..] => unquote(*quote, rest, bytes)?,
            rest => rest,
        };
        if !line.first().is_none_or(u8::is_ascii_whitespace) {
            return None;
        }
        spans.push(start..bytes.len());
    }
}

/// Appends the text up to the closing quote, and returns what follows that.
fn unquote<'a>(quote: u8, mut text: &'a [u8], bytes: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match text {
            [] => return None,
            [first, rest @ ..] if *first == quote => return Some(rest),
            [b'\\', escaped, rest @ ..] if quote == b'"' || *escaped == quote => unescape(*escaped, rest),
            [first, rest @ ..] => (*first, rest),
        };
        bytes.push(byte);
        text = rest;
    }
}

fn unescape(escaped: u8, rest: &[u8]) -> (u8, &[u8]) {
    let digit = |index: usize| char::from(*rest.get(index)?).to_digit(16);
    match (escaped, digit(0).zip(digit(1))) {
        (b'x', Some((high, low))) => ((high * 16 + low) as u8, &rest[2..]),
        (b'a', _) => (0x07, rest),
        (b'b', _) => (0x08, rest),
        (b't', _) => (b'\t', rest),
        (b'n', _) => (b'\n', rest),
        (b'r', _) => (b'\r', rest),
        _ => (escaped, rest),
    }
}
