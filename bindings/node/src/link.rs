//! A broker on a server: connecting, its hooks, and asking for acknowledgements.

use std::sync::Arc;

use super::broker::Handle;
use super::js::{Js, Result, Value};
use super::port::Address;
use super::text::ROOM;
use crate::ffi::bridge::{Broker, LinkState};
use crate::ground::limits;
use crate::{ConnectOptions, Error, Failure, Status};

/// Where a link's hooks send their news. It sends `undefined` once there can be no more.
struct Hooks(Address);

impl Drop for Hooks {
    fn drop(&mut self) {
        self.0.wake();
    }
}

impl Hooks {
    fn install(self, broker: &Broker, wants_status: bool) {
        let hooks = Arc::new(self);
        if wants_status {
            let hooks = hooks.clone();
            broker.on_status(move |status, cause| {
                let (status, cause) =
                    (if status == Status::Connected { "connected" } else { "disconnected" }, cause.to_owned());
                hooks.0.send(move |js| js.array([js.string(status.as_bytes()), js.string(cause.as_bytes())]));
            });
        }
        broker.on_error(move |failure| {
            let failure = failure.clone();
            hooks.0.send(|_| Err(failure));
        });
    }
}

fn connect_options<'a>(js: Js<'a>, options: Value<'a>) -> Result<ConnectOptions> {
    let mut all = ConnectOptions::new();
    all = js.option(options, c"timeout", all, |to, ms| Ok(to.timeout(js.to_duration(ms)?)))?;
    all = js.option(options, c"caFile", all, |to, path| Ok(to.ca_file(js.to_string(path)?)))?;
    all = js.option(options, c"heartbeat", all, |to, ms| Ok(to.heartbeat(js.to_duration(ms)?)))?;
    all = js.option(options, c"maxBufferedBytes", all, |to, most| Ok(to.max_buffered_bytes(js.to_usize(most)?)))?;
    js.option(options, c"closeTimeout", all, |to, ms| Ok(to.close_timeout(js.to_duration(ms)?)))
}

/// Waits on a thread of its own: one of libuv's four would hold up files and DNS, and a worker's exit.
pub fn connect<'a>(js: Js<'a>, [url, options, port, token, hooks]: [Value<'a>; 5]) -> Result<Value<'a>> {
    let (answer, hooks) = (Address::new(js, port, token)?, Hooks(Address::new(js, port, hooks)?));
    let wants_status = js.option(options, c"onStatus", false, |_, _| Ok(true))?;
    let (url, options) = (js.to_string(url)?, connect_options(js, options)?);
    let is_embedded = url.starts_with("memory:");
    let connect = move || {
        let broker = Broker::connect(&url, options);
        if let Some(broker) = broker.as_ref().ok().filter(|broker| broker.link_state() != LinkState::Embedded) {
            hooks.install(broker, wants_status);
        }
        answer.send(|js| js.wrap(Handle::from(broker?)));
    };
    if is_embedded {
        connect();
    } else {
        let spawned = crate::sys::spawn("pubsub-connect", connect);
        spawned.map_err(|error| Failure::new(Error::System, format!("cannot start a thread: {error}")))?;
    }
    js.undefined()
}

pub fn is_linked<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.boolean(js.unwrap::<Handle>(handle)?.broker.link_state() != LinkState::Embedded)
}

fn answer_to(address: Address) -> impl FnOnce(Result<usize>) + Send + 'static {
    move |answer| address.send(|js| js.number(answer?))
}

pub fn flush<'a>(js: Js<'a>, [handle, timeout, port, token]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let done = answer_to(Address::new(js, port, token)?);
    js.unwrap::<Handle>(handle)?.broker.flush_then(js.to_duration(timeout)?, done);
    js.undefined()
}

pub fn when_idle<'a>(js: Js<'a>, [handle, timeout, port, token]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let done = answer_to(Address::new(js, port, token)?);
    js.unwrap::<Handle>(handle)?.broker.when_idle(js.to_duration(timeout)?, done);
    js.undefined()
}

pub fn publish_confirmed<'a>(
    js: Js<'a>,
    [handle, channel, data, timeout, port, token]: [Value<'a>; 6],
) -> Result<Value<'a>> {
    let (mut channel_room, mut data_room) = (ROOM, ROOM);
    let channel = js.to_name(channel, &mut channel_room)?;
    let data = js.to_bytes(data, &mut data_room, limits::PAYLOAD)?;
    let done = answer_to(Address::new(js, port, token)?);
    js.unwrap::<Handle>(handle)?.broker.publish_confirmed_then(&channel, &data, js.to_duration(timeout)?, done);
    js.undefined()
}
