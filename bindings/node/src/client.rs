//! Subscriptions, for listeners and mailboxes alike, and receiving from a mailbox.

use std::time::Duration;

use super::broker::Handle;
use super::event_loop::Callback;
use super::js::{Function, Js, Result, Value, functions};
use super::options;
use super::text::BUFFER;
use crate::Error;
use crate::ffi::bridge::{Client, Kind};

pub const FUNCTIONS: &[Function] = functions! {
    c"newMailbox" => new_mailbox,
    c"receive" => receive,
    c"closeClient" => |js, [client]| {
        js.unwrap::<Client>(client)?.close();
        js.undefined()
    },
    c"subscribe" => |js, [client, kind, name]| {
        js.number(js.unwrap::<Client>(client)?.subscribe(to_kind(js, kind)?, &js.to_name(name, &mut { BUFFER })?)?)
    },
    c"unsubscribe" => |js, [client, kind, name]| {
        js.number(js.unwrap::<Client>(client)?.unsubscribe(to_kind(js, kind)?, &js.to_name(name, &mut { BUFFER })?)?)
    },
    c"unsubscribeAll" => |js, [client, kind]| js.number(js.unwrap::<Client>(client)?.unsubscribe_all(to_kind(js, kind)?)?),
    c"names" => |js, [client, kind]| js.names(&js.unwrap::<Client>(client)?.names(to_kind(js, kind)?)?),
    c"canonicalName" => |js, [name]| js.name(&js.to_name_vec(name)?),
};

fn to_kind(js: Js, kind: Value) -> Result<Kind> {
    // As `names.js` numbers them.
    let number = |kind: &Kind| match kind {
        Kind::Channel => 0,
        Kind::Pattern => 1,
        Kind::Path => 2,
    };
    let wanted = js.to_usize(kind)?;
    Ok([Kind::Channel, Kind::Pattern, Kind::Path]
        .into_iter()
        .find(|kind| number(kind) == wanted)
        .ok_or(Error::Invalid)?)
}

fn new_mailbox<'a>(js: Js<'a>, [handle, bounds, event_loop, id]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let mailbox = js.unwrap::<Handle>(handle)?.broker.mailbox(options::read(js, bounds, options::BOUNDS)?)?;
    mailbox.set_waker(Callback::new(js, event_loop, id)?.into_waker())?;
    // This marks the thread as the reader, which must never wait for room in its own mailbox.
    let _ = mailbox.receive(Some(Duration::ZERO));
    js.wrap(mailbox)
}

/// Returns `make(channel, data, pattern)`, or `undefined` if nothing waits.
fn receive<'a>(js: Js<'a>, [client, as_bytes, make]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let message = match js.unwrap::<Client>(client)?.receive(Some(Duration::ZERO)) {
        Err(Error::Timeout) => return js.undefined(),
        received => received?,
    };
    let data = js.payload(message.data(), js.to_bool(as_bytes)?)?;
    js.call(make, &[js.name(message.channel())?, data, js.pattern(message.pattern())?])
}
