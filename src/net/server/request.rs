//! Finds the commands in a connection's input.
//!
//! The RESP crates decode whole values from the start on every call, and most know no inline
//! commands. This parser resumes where it stopped, borrows the words, and judges a declared size at
//! once, against limits that change with `AUTH`. How the input was cut never changes its verdict.

use std::fmt;
use std::ops::Range;

use super::inline;

/// The most words in one command.
const MAX_WORDS: usize = 1 << 20;
const MAX_INLINE_BYTES: usize = 64 << 10;
const MAX_WORDS_BEFORE_AUTH: usize = 10;
const MAX_FRAME_BYTES_BEFORE_AUTH: usize = 16 << 10;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub max_frame_bytes: usize,
    pub authenticated: bool,
}

impl Limits {
    fn check_frame(self, bytes: usize) -> Result<(), Violation> {
        if !self.authenticated && bytes > MAX_FRAME_BYTES_BEFORE_AUTH {
            Err(Violation::FrameBeforeAuth)
        } else if bytes > self.max_frame_bytes {
            Err(Violation::Frame(self.max_frame_bytes))
        } else {
            Ok(())
        }
    }

    fn check_words(self, words: usize) -> Result<(), Violation> {
        if words > MAX_WORDS {
            Err(Violation::Words)
        } else if !self.authenticated && words > MAX_WORDS_BEFORE_AUTH {
            Err(Violation::WordsBeforeAuth)
        } else {
            Ok(())
        }
    }
}

/// Input after which the start of the next command cannot be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Violation {
    Http,
    Count,
    Length,
    NotBulk(u8),
    Unterminated,
    Quotes,
    LongInline,
    Words,
    WordsBeforeAuth,
    Frame(usize),
    FrameBeforeAuth,
    OutOfMemory,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http => write!(f, "this is not an HTTP server"),
            Self::Count => write!(f, "invalid multibulk length"),
            Self::Length => write!(f, "invalid bulk length"),
            Self::NotBulk(byte) => write!(f, "expected '$', got '{}'", char::from(*byte)),
            Self::Unterminated => write!(f, "expected CRLF after a bulk string"),
            Self::Quotes => write!(f, "unbalanced quotes in request"),
            Self::LongInline => write!(f, "too big inline request"),
            Self::Words => write!(f, "invalid multibulk length: the limit is {MAX_WORDS} words"),
            Self::WordsBeforeAuth => write!(f, "unauthenticated multibulk length"),
            Self::Frame(limit) => write!(f, "invalid bulk length: the limit is {limit} bytes for a command"),
            Self::FrameBeforeAuth => write!(f, "unauthenticated bulk length"),
            Self::OutOfMemory => write!(f, "the server has no memory for this command"),
        }
    }
}

/// A command's name and arguments, or some of them.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    bytes: &'a [u8],
    spans: &'a [Range<usize>],
}

impl<'a> Words<'a> {
    pub fn len(self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|span| &self.bytes[span.clone()])
    }

    /// For a word that the command's arity guarantees.
    #[inline]
    pub fn at(self, index: usize) -> &'a [u8] {
        &self.bytes[self.spans[index].clone()]
    }

    pub fn skip(self, count: usize) -> Self {
        Self { spans: &self.spans[count..], ..self }
    }

    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        self.spans.iter().map(move |span| &self.bytes[span.clone()])
    }
}

#[derive(Default)]
pub(super) struct Parser {
    /// How much of the current command has been understood; zero between commands.
    at: usize,
    /// How many words its header promised.
    expected: usize,
    spans: Vec<Range<usize>>,
    /// The words of an inline command, without their quotes and escapes.
    unquoted: Vec<u8>,
    has_begun: bool,
}

impl Parser {
    /// Returns the first command of `input`, which may have no words, and its size. After `None`,
    /// call again with the same input and more.
    #[inline]
    pub fn next<'a>(&'a mut self, input: &'a [u8], limits: Limits) -> Result<Option<(Words<'a>, usize)>, Violation> {
        let Some(&first) = input.first() else { return Ok(None) };
        if self.at == 0 {
            self.spans.clear();
        }
        let is_array = first == b'*';
        if !if is_array { self.array(input, limits)? } else { self.inline(input, limits)? } {
            return Ok(None);
        }
        self.has_begun |= !self.spans.is_empty();
        let bytes = if is_array { input } else { &self.unquoted };
        Ok(Some((Words { bytes, spans: &self.spans }, std::mem::take(&mut self.at))))
    }

    #[inline(always)]
    fn array(&mut self, input: &[u8], limits: Limits) -> Result<bool, Violation> {
        if self.at == 0 {
            let Some((count, size)) = header(input, Violation::Count)? else { return Ok(false) };
            self.expected = usize::try_from(count.max(0)).map_err(|_| Violation::Words)?;
            limits.check_words(self.expected)?;
            self.at = size;
        }
        while self.spans.len() < self.expected {
            match input.get(self.at) {
                None => return Ok(false),
                Some(b'$') => {}
                Some(&other) => return Err(Violation::NotBulk(other)),
            }
            let Some((length, size)) = header(&input[self.at..], Violation::Length)? else { return Ok(false) };
            let start = self.at + size;
            let length = usize::try_from(length).map_err(|_| Violation::Length)?;
            let next = length.checked_add(start + 2).ok_or(Violation::Length)?;
            limits.check_frame(next)?;
            self.spans.try_reserve(1).map_err(|_| Violation::OutOfMemory)?;
            match input.get(next - 2..next) {
                None => return Ok(false),
                Some(b"\r\n") => self.spans.push(start..next - 2),
                Some(_) => return Err(Violation::Unterminated),
            }
            self.at = next;
        }
        Ok(true)
    }

    fn inline(&mut self, input: &[u8], limits: Limits) -> Result<bool, Violation> {
        let end = memchr::memchr(b'\n', &input[self.at..]).map(|found| self.at + found + 1);
        self.at = end.unwrap_or(input.len());
        if self.at > MAX_INLINE_BYTES || limits.check_frame(self.at).is_err() {
            return Err(Violation::LongInline);
        }
        let Some(end) = end else { return Ok(false) };
        if inline::is_http(&input[..end], !self.has_begun) {
            return Err(Violation::Http);
        }
        self.unquoted.clear();
        inline::split(&input[..end], &mut self.unquoted, &mut self.spans).ok_or(Violation::Quotes)?;
        limits.check_words(self.spans.len())?;
        Ok(true)
    }

    /// The memory that it takes to know where an unfinished command's words are.
    pub fn used(&self) -> usize {
        size_of_val(&*self.spans)
    }

    /// Gives up the memory that no unfinished command needs.
    pub fn shrink(&mut self) {
        self.unquoted = Vec::new();
        if self.at == 0 {
            self.spans = Vec::new();
        }
    }
}

/// The number after a type byte, and the size of their line.
#[inline(always)]
fn header(input: &[u8], invalid: Violation) -> Result<Option<(i64, usize)>, Violation> {
    let digit = |byte: u8| i64::from(byte - b'0');
    match *input {
        [_, ones @ b'0'..=b'9', b'\r', b'\n', ..] => Ok(Some((digit(ones), 4))),
        [_, tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => Ok(Some((10 * digit(tens) + digit(ones), 5))),
        _ => header_of_any_length(input, invalid),
    }
}

fn header_of_any_length(input: &[u8], invalid: Violation) -> Result<Option<(i64, usize)>, Violation> {
    const LONGEST: usize = "*-9223372036854775808".len();
    let Some(end) = input.iter().take(LONGEST + 1).position(|&byte| byte == b'\r' || byte == b'\n') else {
        return if input.len() > LONGEST { Err(invalid) } else { Ok(None) };
    };
    match input[end..] {
        [b'\r'] => Ok(None),
        [b'\r', b'\n', ..] => Ok(Some((integer(&input[1..end]).ok_or(invalid)?, end + 2))),
        _ => Err(invalid),
    }
}

/// A number in its one usual spelling: no plus sign, and no leading zero.
#[inline]
pub(super) fn integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = match text {
        b"0" => return Some(0),
        [b'1'..=b'9', ..] => (1, text),
        [b'-', b'1'..=b'9', ..] => (-1, &text[1..]),
        _ => return None,
    };
    digits.iter().try_fold(0i64, |number, &byte| {
        number.checked_mul(10)?.checked_add(sign * i64::from(char::from(byte).to_digit(10)?))
    })
}
