//! The commands that keep a stream on a server, and their answers. docs/contributors/stream-formats.md describes
//! the entries.
//!
//! Each script is sent whole, so that a server that has restarted or been replaced needs no preparing.

use std::sync::Arc;
use std::time::Instant;

use crate::broker::hook::quoted;
use crate::broker::unique_word;
use crate::net::redis::commands::{Answered, Call, Destination, command, refusal};
use crate::net::redis::resp::{Frame, Value};
use crate::net::redis::setback::{NOT_RESP, code};
use crate::routes::OWN_PREFIX;
use crate::stream::reply::Outcome;
use crate::stream::store::{Item, Most, Page, Start};
use crate::{Entry, Error, Failure, MAX_CHANNEL_LEN, Position, StreamOptions};

const VERSION: u64 = 1;
/// The server does nothing else while it runs a script.
const LARGEST_PAGE: Most = Most { messages: 1024, bytes: 1 << 20 };
const NEEDS: &str = "streams need a Redis or Valkey server with keys, and a user who may run EVAL, XADD, XRANGE, \
    XREVRANGE, PEXPIRE, PERSIST, DEL, SCAN and PUBLISH on the key and the channel of the stream's name, and on the \
    channel __libpubsub__:stream:NAME";

fn script(text: &str, name: &[u8], arguments: &[String], payloads: &[&[u8]]) -> Outcome<Vec<u8>> {
    // The comments at its top are of no use to the server.
    let comments: usize = text.split_inclusive('\n').take_while(|line| line.starts_with("--")).map(str::len).sum();
    let mut words = vec![b"EVAL", &text.as_bytes()[comments..], b"1", name];
    words.extend(arguments.iter().map(String::as_bytes).chain(payloads.iter().copied()));
    command(&words)
}

/// A sharded script may publish only in its key's slot, so it gives no notices.
pub(super) fn notice_channel(name: &[u8], is_sharded: bool) -> Option<Vec<u8>> {
    let channel = [OWN_PREFIX.as_bytes(), b"stream:", name].concat();
    (!is_sharded && channel.len() <= MAX_CHANNEL_LEN).then_some(channel)
}

pub(super) fn append(name: &[u8], options: StreamOptions, payloads: &[&[u8]], is_sharded: bool) -> Outcome<Vec<u8>> {
    const PLAIN: &str = include_str!("append.lua");
    let text = if is_sharded { &PLAIN.replace("'PUBLISH'", "'SPUBLISH'") } else { PLAIN };
    let arguments = [options.keep as u64, options.ttl_ms(), unique_word(), unique_word() >> 32];
    let channel = notice_channel(name, is_sharded).unwrap_or_default();
    script(text, name, &arguments.map(|number| number.to_string()), &[&[&channel[..]], payloads].concat())
}

pub(super) fn read(name: &[u8], start: Start, most: Most) -> Outcome<Vec<u8>> {
    let (from, life) = match start {
        Start::Oldest => ("-".into(), 0),
        Start::Newest => ("+".into(), 0),
        Start::After(after) => (format!("({}-{}", after.time, after.place >> 32), after.life),
    };
    let (messages, bytes) = (most.messages.min(LARGEST_PAGE.messages), most.bytes.min(LARGEST_PAGE.bytes));
    script(include_str!("read.lua"), name, &[from, life.to_string(), messages.to_string(), bytes.to_string()], &[])
}

pub(super) fn delete(name: &[u8]) -> Outcome<Vec<u8>> {
    script(include_str!("delete.lua"), name, &[], &[])
}

/// A call whose refusal says what streams need.
pub(super) fn call(command: Vec<u8>, to: Destination, is_repeatable: bool, by: Instant, answered: Answered) -> Call {
    let explain = |error: &[u8]| match code(error) {
        b"WRONGTYPE" => Failure::new(Error::Refused, "the server has a key of that name which is no stream"),
        b"NOPERM" | b"ERR" => Failure::new(Error::Refused, format!("{}; {NEEDS}", refusal(error))),
        _ => refusal(error),
    };
    Call { explain, ..Call::new(command, to, is_repeatable, by, answered) }
}

pub(super) fn not_understood() -> Failure {
    Failure::new(Error::Refused, NOT_RESP)
}

/// An entry's position, and the tag of the entry before it.
struct Label(Position, u32);

fn numbers<const N: usize>(text: &[u8], separator: char) -> Option<[u64; N]> {
    let mut words = str::from_utf8(text).ok()?.split(separator);
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = words.next()?.parse().ok()?;
    }
    words.next().is_none().then_some(numbers)
}

/// Takes an id and a label from an answer, unless that has ended.
fn next_label(answer: &mut Frame<'_>) -> Outcome<Option<Label>> {
    let Some(id) = answer.next() else { return Ok(None) };
    let (id, label) = id.text().zip(answer.next().and_then(Value::text)).ok_or_else(not_understood)?;
    label_of(id, label).map(Some)
}

fn label_of(id: &[u8], label: &[u8]) -> Outcome<Label> {
    let [time, sequence] = numbers(id, '-').ok_or_else(not_understood)?;
    let version = label.split(|&byte| byte == b' ').next().and_then(|first| numbers(first, ' '));
    match (numbers(label, ' '), version) {
        (Some([VERSION, life, number @ 1..0x8000_0000_0000_0000, tag, previous]), _) if sequence < 1 << 31 => {
            let place = sequence << 32 | tag & u64::from(u32::MAX);
            Ok(Label(Position { life, number, time, place }, previous as u32))
        }
        (_, Some([newer])) if newer > VERSION => Err(Failure::new(
            Error::Unsupported,
            format!("its format is version {newer}, and this libpubsub knows only version {VERSION}: upgrade it"),
        )),
        _ => {
            let id = quoted(id);
            Err(Failure::new(Error::Invalid, format!("its entry {id} on the server was not written by libpubsub")))
        }
    }
}

/// A notice has an entry's id, label and payload, with a newline after the first two. Or else it is empty.
pub(super) fn page_in_notice(notice: &[u8], after: Position) -> Option<Page> {
    let mut parts = notice.splitn(3, |&byte| byte == b'\n');
    let Label(position, previous) = label_of(parts.next()?, parts.next()?).ok()?;
    let items = if position == after {
        Vec::new()
    } else if (position.life, position.number - 1, previous) == (after.life, after.number, after.place as u32) {
        vec![Item::Message(Entry::new(position, parts.next()?.to_vec()))]
    } else {
        return None;
    };
    Some(Page { items, newest: Some(position), is_last: true })
}

/// The answer to an append or a delete.
pub(super) fn positions(mut answer: Frame<'_>) -> Outcome<Vec<Position>> {
    std::iter::from_fn(|| next_label(&mut answer).transpose()).map(|label| Ok(label?.0)).collect()
}

pub(super) fn page(mut answer: Frame<'_>, start: Start, most: Most) -> Outcome<Page> {
    let Some(Label(newest, _)) = next_label(&mut answer)? else { return Ok(Page::of_no_stream()) };
    let mut after = match start {
        Start::After(after) if after.life == newest.life && most.messages > 0 => Some(after),
        _ => None,
    };
    let (mut found, mut block, mut items) = (Vec::new(), Vec::new(), Vec::new());
    block.try_reserve_exact(answer.rest().len()).map_err(Error::from)?;
    while let Some(Label(position, previous)) = next_label(&mut answer)? {
        // After a failover, a number that the reader has had may belong to another message.
        let is_forked = |after: Position| position.number <= after.number + 1 && previous != after.place as u32;
        items.extend(after.take().is_some_and(is_forked).then_some(Item::Loss(None)));
        let data = answer.next().and_then(Value::text).ok_or_else(not_understood)?;
        found.push((position, block.len()..block.len() + data.len()));
        block.extend_from_slice(data);
    }
    items.extend(after.filter(|&after| after != newest).map(|_| Item::Loss(Some(newest))));
    let is_last = most.messages > 0 && found.last().is_none_or(|(last, _)| *last == newest);
    let block = Arc::new(block);
    items.extend(
        found.into_iter().map(|(position, range)| Item::Message(Entry { position, block: block.clone(), range })),
    );
    Ok(Page { items, newest: Some(newest), is_last })
}
