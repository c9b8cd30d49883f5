//! Subscriptions, for listeners and mailboxes alike, and receiving from a mailbox.

use std::time::Duration;

use super::event_loop::{Callback, Waker};
use super::js::{Function, Js, Result, Value, functions};
use super::options;
use super::text::BUFFER;
use crate::Error;
use crate::ffi::bridge::{Broker, Client, Kind};

pub const FUNCTIONS: &[Function] = functions! {
    c"newMailbox" => new_mailbox,
    c"receive" => receive,
    c"moveUnread" => move_unread,
    c"closeClient" => |js, [client]| {
        js.unwrap::<Client>(client)?.close();
        js.undefined()
    },
    c"hasSuccessor" => |js, [client, leaving]| {
        js.boolean(js.unwrap::<Client>(client)?.has_successor(js.to_usize(leaving)?)?)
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
    // In the order of their numbers in `names.js`.
    Ok(*[Kind::Channel, Kind::Pattern, Kind::Path].get(js.to_whole(kind)?).ok_or(Error::Invalid)?)
}

fn new_mailbox<'a>(js: Js<'a>, [handle, bounds, event_loop, id, loss_id]: [Value<'a>; 5]) -> Result<Value<'a>> {
    let mailbox = js.unwrap::<Broker>(handle)?.mailbox(options::of_client(js, bounds)?)?;
    wake_loop(js, &mailbox, event_loop, id)?;
    let losses = Callback::new(js, event_loop, loss_id)?;
    mailbox.on_loss(move |failure| {
        let failure = failure.clone();
        losses.send(|_| Err(failure));
    });
    // This marks the thread as the reader, which must never wait for room in its own mailbox.
    let _ = mailbox.receive(Some(Duration::ZERO));
    js.wrap(mailbox)
}

/// Has a callback called when a mailbox that was found empty may have a message.
pub fn wake_loop(js: Js, mailbox: &Client, event_loop: Value, id: Value) -> Result<()> {
    let waker = Waker::new(Callback::new(js, event_loop, id)?);
    Ok(mailbox.set_waker(move || waker.wake())?)
}

/// Returns `make(channel, data, pattern)`, the count of a gap, or `undefined` if nothing waits.
fn receive<'a>(js: Js<'a>, [client, as_bytes, make]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let message = match js.unwrap::<Client>(client)?.receive(Some(Duration::ZERO)) {
        Err(Error::Timeout) => return js.undefined(),
        received => received?,
    };
    if let Some(gap) = message.gap() {
        return js.gap(gap);
    }
    // SAFETY: the message is ours, and only its names are read afterwards.
    let data = unsafe { js.take_payload(&message, js.to_bool(as_bytes)?) }?;
    js.call(make, &[js.name(message.channel())?, data, js.pattern(message.pattern())?])
}

/// Moves a closed mailbox's messages into a `Buffer`, laid out for `unread.js`. Returns how many there
/// were, how many bytes they took, the error that follows them, and each gap with the bytes before it.
fn move_unread<'a>(js: Js<'a>, [client, buffer]: [Value<'a>; 2]) -> Result<Value<'a>> {
    const HEADER: usize = 64;
    let (client, mut count, mut used, mut gaps) = (js.unwrap::<Client>(client)?, 0, 0, Vec::new());
    let end = js.fill(buffer, |buffer| {
        loop {
            let message = match client.receive(Some(Duration::ZERO)) {
                Ok(message) => message,
                Err(end) => return end,
            };
            if let Some(gap) = message.gap() {
                gaps.push((used, gap));
                continue;
            }
            let parts = [message.channel(), message.pattern().unwrap_or_default(), message.data()];
            let size = HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
            // It can only be of a publish that was under way as the mailbox closed.
            let Some(place) = buffer.get_mut(used..used + size) else { return Error::Closed };
            let mut at = HEADER;
            for (field, part) in parts.into_iter().enumerate() {
                place[4 * field..][..4].copy_from_slice(&(part.len() as u32).to_le_bytes());
                place[at..][..part.len()].copy_from_slice(part);
                at += part.len();
            }
            place[12] = message.pattern().is_some().into();
            (count, used) = (count + 1, used + size);
        }
    })?;
    let gaps = js.array(gaps.into_iter().map(|(at, gap)| js.array([js.number(at), js.gap(gap)])));
    js.array([js.number(count), js.number(used), js.error(&end.into()), gaps])
}
