//! Whatever a server sends, the link's reader gives the same frames however the bytes are cut, they are the frames that
//! a plain recursive parser finds, and its buffer stays small. What the link writes, it reads back.
//! The same bytes are read as what arrives in those frames: a group's letters, a request's trailer, and presence's records.
//!
//! The input's first byte chooses the limit on a push, and its second how the rest is cut.

#![no_main]

#[allow(dead_code)]
#[path = "../../../src/net/redis/reader.rs"]
mod reader;
#[allow(dead_code)]
#[path = "../../../src/net/redis/resp.rs"]
mod resp;

use reader::{READ_BYTES, Reader, Unreadable};
use resp::{Frame, Value};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let &[limit, cut, ref sent @ ..] = input else { return };
    let max_push = if limit < 128 { usize::from(limit) } else { 1 << 16 };
    pubsub::Broker::fuzz_letter(sent);
    pubsub::Broker::fuzz_trailer(sent);
    pubsub::Presence::fuzz_record(sent);
    let whole = read(sent, max_push, usize::MAX);
    assert_eq!(whole, read(sent, max_push, usize::from(cut % 16) + 1), "{}", sent.escape_ascii());

    let mut rest = sent;
    for (shown, _) in whole.0.iter().take_while(|(_, left_out)| left_out.is_none()) {
        let (value, items) = parse(&mut rest).unwrap_or_else(|| panic!("not a frame: {}", rest.escape_ascii()));
        assert_eq!(*shown, format!("{value:?}{items:?}"));
    }
    if whole.0.iter().all(|(_, left_out)| left_out.is_none()) && !matches!(whole.1, Some(Unreadable::TooLarge(_))) {
        assert_eq!(parse(&mut rest), None, "a frame was missed");
    }

    let words: Vec<_> = sent.split(|&byte| byte == cut).collect();
    let mut command = Vec::new();
    resp::write_command(&mut command, &words);
    assert!(Frame::new(&command).eq(words.into_iter().map(Value::Bytes)));
});

fn read(sent: &[u8], max_push: usize, piece: usize) -> (Vec<(String, Option<usize>)>, Option<Unreadable>) {
    let (mut reader, mut frames) = (Reader::new(max_push), Vec::new());
    let outcome = sent.chunks(piece).try_for_each(|piece| {
        let room = reader.room()?;
        assert!(room.capacity() > room.len() && room.capacity() <= (16 << 20) + 2 * READ_BYTES);
        room.extend_from_slice(piece);
        while let Some(received) = reader.next()? {
            let items: Vec<_> = received.frame.collect();
            frames.push((format!("{:?}{items:?}", received.frame.value), received.left_out));
        }
        reader.trim();
        Ok(())
    });
    (frames, outcome.err())
}

/// A value and its own items.
fn parse<'a>(rest: &mut &'a [u8]) -> Option<(Value<'a>, Vec<Value<'a>>)> {
    let line = rest.split_off(..=rest.iter().position(|&byte| byte == b'\n')?)?;
    let (&kind, text) = line.strip_suffix(b"\r\n")?.split_first()?;
    let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    let count = number.and_then(|number| usize::try_from(number).ok());
    let string = |rest: &mut &'a [u8]| rest.split_off(..count? + 2)?.strip_suffix(b"\r\n");
    let items = |rest: &mut &'a [u8], each: usize| -> Option<Vec<_>> {
        (0..count?.checked_mul(each)?).map(|_| Some(parse(rest)?.0)).collect()
    };
    Some(match kind {
        b'$' | b'*' if number == Some(-1) => (Value::Null, vec![]),
        b'_' => (Value::Null, vec![]),
        b'+' => (Value::Status(text), vec![]),
        b'-' => (Value::Error(text), vec![]),
        b':' => (Value::Integer(number?), vec![]),
        b'#' | b',' | b'(' => (Value::Other, vec![]),
        b'$' => (Value::Bytes(string(rest)?), vec![]),
        b'=' => (Value::Bytes(string(rest)?.get(4..)?), vec![]),
        b'!' => (Value::Error(string(rest)?), vec![]),
        b'*' | b'~' => (Value::Array, items(rest, 1)?),
        b'>' => (Value::Push, items(rest, 1)?),
        b'%' => (Value::Map, items(rest, 2)?),
        b'|' => items(rest, 2).and_then(|_| parse(rest))?,
        _ => return None,
    })
}
