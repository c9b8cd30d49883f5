//! Subscriptions, for listeners and mailboxes alike, and receiving from a mailbox.

use std::time::Duration;

use super::broker::Handle;
use super::js::{Js, Result, Value};
use super::port::Address;
use super::text::ROOM;
use crate::ffi::bridge::Client;
use crate::routes::Kind;
use crate::{Error, MailboxOptions, Overflow, Queued};

/// The numbers are those of `names.js`.
fn kind(js: Js, kind: Value) -> Result<Kind> {
    Ok(*[Kind::Channel, Kind::Pattern, Kind::Path].get(js.to_usize(kind)?).ok_or(Error::Invalid)?)
}

fn overflow(js: Js, name: Value) -> Result<Overflow> {
    match &*js.to_name(name, &mut { ROOM })? {
        b"disconnect" => Ok(Overflow::Disconnect),
        b"drop_oldest" => Ok(Overflow::DropOldest),
        b"drop_newest" => Ok(Overflow::DropNewest),
        b"block" => Ok(Overflow::Block),
        _ => Err(Error::Invalid.into()),
    }
}

pub fn bounds<'a>(js: Js<'a>, options: Value<'a>) -> Result<MailboxOptions> {
    let mut bounds = MailboxOptions::new();
    if let Some(options) = js.optional(options)? {
        bounds = js.option(options, c"maxMessages", bounds, |to, most| Ok(to.max_messages(js.to_usize(most)?)))?;
        bounds = js.option(options, c"maxBytes", bounds, |to, most| Ok(to.max_bytes(js.to_usize(most)?)))?;
        bounds = js.option(options, c"overflow", bounds, |to, name| Ok(to.overflow(overflow(js, name)?)))?;
        bounds = js.option(options, c"blockTimeout", bounds, |to, ms| Ok(to.block_timeout(js.to_duration(ms)?)))?;
    }
    Ok(bounds)
}

pub fn new_mailbox<'a>(js: Js<'a>, [handle, options, port, token]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let (bounds, address) = (bounds(js, options)?, Address::new(js, port, token)?);
    let mailbox = js.unwrap::<Handle>(handle)?.broker.mailbox(bounds)?;
    mailbox.set_waker(address.into_waker())?;
    // This marks the thread as the reader, which must never wait for room in its own mailbox.
    let _ = mailbox.receive(Some(Duration::ZERO));
    js.wrap(mailbox)
}

pub fn close<'a>(js: Js<'a>, [client]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.unwrap::<Client>(client)?.close();
    js.undefined()
}

/// Returns `make(channel, data, pattern)`, or `undefined` if nothing waits.
pub fn receive<'a>(js: Js<'a>, [client, as_bytes, make]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let message = match js.unwrap::<Client>(client)?.receive(Some(Duration::ZERO)) {
        Err(Error::Timeout) => return js.undefined(),
        received => received?,
    };
    let data = js.payload(message.data(), js.to_bool(as_bytes)?)?;
    js.call(make, &[js.name(message.channel())?, data, js.pattern(message.pattern())?])
}

pub fn subscribe<'a>(js: Js<'a>, [client, of_kind, name]: [Value<'a>; 3]) -> Result<Value<'a>> {
    js.number(js.unwrap::<Client>(client)?.subscribe(kind(js, of_kind)?, &js.to_name(name, &mut { ROOM })?)?)
}

pub fn unsubscribe<'a>(js: Js<'a>, [client, of_kind, name]: [Value<'a>; 3]) -> Result<Value<'a>> {
    js.number(js.unwrap::<Client>(client)?.unsubscribe(kind(js, of_kind)?, &js.to_name(name, &mut { ROOM })?)?)
}

pub fn unsubscribe_all<'a>(js: Js<'a>, [client, of_kind]: [Value<'a>; 2]) -> Result<Value<'a>> {
    js.number(js.unwrap::<Client>(client)?.unsubscribe_all(kind(js, of_kind)?)?)
}

pub fn names<'a>(js: Js<'a>, [client, of_kind]: [Value<'a>; 2]) -> Result<Value<'a>> {
    js.names(&js.unwrap::<Client>(client)?.names(kind(js, of_kind)?)?)
}

pub fn dropped<'a>(js: Js<'a>, [client]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.number(js.unwrap::<Client>(client)?.dropped()?)
}

pub fn queued<'a>(js: Js<'a>, [client]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let Queued { messages, bytes } = js.unwrap::<Client>(client)?.queued()?;
    js.record(&[(c"messages", messages as u64), (c"bytes", bytes as u64)])
}
