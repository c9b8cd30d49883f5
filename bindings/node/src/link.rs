//! A broker on a server: connecting, its hooks, and asking for acknowledgements.

use std::sync::Arc;

use super::broker::Handle;
use super::event_loop::Callback;
use super::js::{Function, Js, Result, Value, functions};
use super::options;
use super::text::BUFFER;
use crate::ffi::bridge::{Broker, LinkState, limits, spawn};
use crate::{Error, Failure, Status};

pub const FUNCTIONS: &[Function] = functions! {
    c"connect" => connect,
    c"isLinked" => |js, [handle]| js.boolean(js.unwrap::<Handle>(handle)?.broker.link_state() != LinkState::Embedded),
    c"flush" => |js, [handle, timeout, event_loop, id]| {
        js.unwrap::<Handle>(handle)?.broker.flush_then(js.to_duration(timeout)?, answer_to(js, event_loop, id)?);
        js.undefined()
    },
    c"whenIdle" => |js, [handle, timeout, event_loop, id]| {
        js.unwrap::<Handle>(handle)?.broker.when_idle(js.to_duration(timeout)?, answer_to(js, event_loop, id)?);
        js.undefined()
    },
    c"publishConfirmed" => publish_confirmed,
};

/// Where a link's hooks send their news. It sends `undefined` once there can be no more.
struct Hooks(Callback);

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
                hooks.0.send(move |js| js.array([js.string(status), js.string(cause)]));
            });
        }
        broker.on_error(move |failure| {
            let failure = failure.clone();
            hooks.0.send(|_| Err(failure));
        });
    }
}

/// Waits on a thread of its own: one of libuv's four would hold up files and DNS, and a worker's exit.
fn connect<'a>(js: Js<'a>, [url, given, event_loop, id, hooks]: [Value<'a>; 5]) -> Result<Value<'a>> {
    let (answer, hooks) = (Callback::new(js, event_loop, id)?, Hooks(Callback::new(js, event_loop, hooks)?));
    let wants_status = js.optional(js.get(given, c"onStatus")?)?.is_some();
    let (url, options) = (js.to_string(url)?, options::read(js, given, options::CONNECT)?);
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
        let spawned = spawn("pubsub-connect", connect);
        spawned.map_err(|error| Failure::new(Error::System, format!("cannot start a thread: {error}")))?;
    }
    js.undefined()
}

fn answer_to(js: Js, event_loop: Value, id: Value) -> Result<impl FnOnce(Result<usize>) + Send + use<>> {
    let callback = Callback::new(js, event_loop, id)?;
    Ok(move |answer: Result<usize>| callback.send(|js| js.number(answer?)))
}

fn publish_confirmed<'a>(
    js: Js<'a>,
    [handle, channel, data, timeout, event_loop, id]: [Value<'a>; 6],
) -> Result<Value<'a>> {
    let (mut channel_buffer, mut data_buffer) = (BUFFER, BUFFER);
    let channel = js.to_name(channel, &mut channel_buffer)?;
    let data = js.to_bytes(data, &mut data_buffer, limits::PAYLOAD)?;
    let done = answer_to(js, event_loop, id)?;
    js.unwrap::<Handle>(handle)?.broker.publish_confirmed_then(&channel, &data, js.to_duration(timeout)?, done);
    js.undefined()
}
