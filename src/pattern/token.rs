//! The syntax of a Redis pattern. Every byte string is a valid one.

/// One element of a pattern. All but `Star` match exactly one byte.
#[derive(Clone, Copy)]
pub(super) enum Token<'a> {
    Star,
    Any,
    Byte(u8),
    Class(Class<'a>),
}

impl Token<'_> {
    #[inline(always)]
    pub(super) fn accepts(self, byte: u8) -> bool {
        match self {
            Token::Star | Token::Any => true,
            Token::Byte(expected) => byte == expected,
            Token::Class(class) => class.accepts(byte),
        }
    }
}

/// A bracketed set of bytes.
#[derive(Clone, Copy)]
pub(super) struct Class<'a> {
    pub(super) negated: bool,
    /// The text between the brackets, less the `^`.
    pub(super) members: &'a [u8],
}

impl<'a> Class<'a> {
    /// Reads the class that follows a `[`, and returns what comes after it.
    /// One that is never closed runs to the end of the pattern.
    #[inline(never)]
    fn parse(text: &'a [u8]) -> (Self, &'a [u8]) {
        let negated = text.first() == Some(&b'^');
        let text = &text[usize::from(negated)..];
        let mut rest = text;
        while next_range(&mut rest).is_some() {}
        let members = &text[..text.len() - rest.len()];
        (Class { negated, members }, rest.get(1..).unwrap_or_default())
    }

    #[inline(never)]
    fn accepts(self, byte: u8) -> bool {
        self.ranges().any(|(low, high)| low <= byte && byte <= high) != self.negated
    }

    /// The members, as inclusive ranges.
    pub(super) fn ranges(self) -> impl Iterator<Item = (u8, u8)> {
        let mut rest = self.members;
        std::iter::from_fn(move || next_range(&mut rest))
    }

    /// The same for a class of a path pattern, as [`expand`](super::expand) writes it.
    pub(super) fn char_ranges(self) -> impl Iterator<Item = (char, char)> {
        let mut chars = str::from_utf8(self.members).unwrap_or_default().chars();
        std::iter::from_fn(move || {
            let low = chars.next().and_then(|next| if next == '\\' { chars.next() } else { Some(next) })?;
            let high = if chars.as_str().starts_with('-') { chars.nth(1)? } else { low };
            Some((low, high))
        })
    }
}

/// An escaped byte never starts a range, and any byte, even `]` or `\`, can end one.
#[inline]
fn next_range(text: &mut &[u8]) -> Option<(u8, u8)> {
    let (range, rest) = match *text {
        [] | [b']', ..] => return None,
        [b'\\', byte, rest @ ..] => ((*byte, *byte), rest),
        [from, b'-', to, rest @ ..] => ((*from.min(to), *from.max(to)), rest),
        [byte, rest @ ..] => ((*byte, *byte), rest),
    };
    *text = rest;
    Some(range)
}

/// Whether a byte outside a class means something other than itself.
#[inline]
pub(super) fn is_special(byte: u8) -> bool {
    static SPECIAL: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = 0;
        while byte < 256 {
            table[byte] = matches!(byte as u8, b'*' | b'?' | b'[' | b'\\');
            byte += 1;
        }
        table
    };
    SPECIAL[usize::from(byte)]
}

/// The tokens of the pattern text that has not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a>(pub(super) &'a [u8]);

impl<'a> Tokens<'a> {
    /// Reads all the bytes that stand for themselves, up to the next that does not.
    #[inline]
    pub(super) fn plain_text(&mut self) -> &'a [u8] {
        let len = self.0.iter().take_while(|&&byte| !is_special(byte)).count();
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Reads the rest of the UTF-8 character whose `first` byte was the last token.
    #[inline]
    pub(super) fn finish_char(&mut self, first: u8) -> char {
        if first.is_ascii() {
            return first.into();
        }
        let len = first.leading_ones();
        let tail = self.0.split_off(..len as usize - 1).unwrap_or_default();
        let code = tail.iter().fold(u32::from(first) & 0x7F >> len, |code, &byte| code << 6 | u32::from(byte & 0x3F));
        char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Token<'a>> {
        let (&first, mut rest) = self.0.split_first()?;
        if !is_special(first) {
            self.0 = rest;
            return Some(Token::Byte(first));
        }
        let token = match first {
            b'*' => Token::Star,
            b'?' => Token::Any,
            b'[' => {
                let (class, after) = Class::parse(rest);
                rest = after;
                Token::Class(class)
            }
            _ => Token::Byte(*rest.split_off_first().unwrap_or(&first)),
        };
        self.0 = rest;
        Some(token)
    }
}
