//! What the fuzz targets share.

#[path = "../../../src/pattern/tests/oracle.rs"]
pub mod oracle;

/// Whether a channel or a pattern is the library's own. Queries leave those out.
pub fn is_own(name: &[u8]) -> bool {
    name.starts_with(b"__libpubsub__:")
}

/// Users' patterns get nothing of the library's own channels.
pub fn may_see(pattern: &[u8], channel: &[u8]) -> bool {
    is_own(pattern) || !is_own(channel)
}

/// Lets a short input stand for a long, repetitive one, of at most `most` bytes.
///
/// A byte from 1 to 4 and a count repeat that many of the last bytes, the count's square times.
pub fn stretch(mut input: &[u8], most: usize) -> Vec<u8> {
    let mut text = Vec::new();
    while text.len() < most {
        match *input {
            [] => break,
            [width @ 1..=4, count, ..] if text.len() >= width.into() => {
                let unit = text[text.len() - usize::from(width)..].to_vec();
                text.extend(unit.repeat(usize::from(count).pow(2).min(most / unit.len())));
                input = &input[2..];
            }
            [byte, ..] => {
                text.push(byte);
                input = &input[1..];
            }
        }
    }
    text.truncate(most);
    text
}

/// The first line is a pattern and the rest is a channel. Either may be long, but the oracles take
/// the product of their lengths.
pub fn pattern_and_channel(input: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let mut halves = input.splitn(2, |&byte| byte == b'\n');
    let pattern = stretch(halves.next().unwrap_or_default(), pubsub::MAX_PATTERN_LEN);
    let channel = stretch(halves.next().unwrap_or_default(), ((1 << 18) / (pattern.len() + 1)).min(10_000));
    (pattern, channel)
}
