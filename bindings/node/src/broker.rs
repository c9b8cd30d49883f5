//! Handles to brokers: new, shared by name between threads, or passed to and from native code.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use napi::sys;

use super::event_loop::{Callback, in_background};
use super::js::{Function, Js, Result, Value, check, drop_box, functions, output};
use super::options;
use crate::Error;
use crate::ffi::bridge::{Broker, Done, PEERS_TIMEOUT, Server};

pub const FUNCTIONS: &[Function] = functions! {
    c"newBroker" => |js, []| js.wrap(Broker::new()),
    c"sharedBroker" => |js, [name]| js.wrap(Broker::shared(&js.to_string(name)?)),
    c"cloneBroker" => |js, [handle]| js.wrap(Broker::clone(&*js.unwrap(handle)?)),
    c"attachBroker" => attach,
    c"exportBroker" => export,
    c"brokerId" => |js, [handle]| js.string(js.unwrap::<Broker>(handle)?.id().to_string()),
    c"peers" => |js, [handle, timeout, event_loop, id]| {
        let callback = Callback::new(js, event_loop, id)?;
        let timeout = js.optional(timeout)?.map_or(Ok(PEERS_TIMEOUT), |timeout| js.to_duration(timeout))?;
        let done = Done::once(move |peers: Result<String>| callback.send(|js| js.string(peers?)));
        js.unwrap::<Broker>(handle)?.peers_then(timeout, done);
        js.undefined()
    },
    c"runCommand" => |js, [arguments]| {
        let arguments = js.items(arguments)?.map(|argument| js.to_vec(argument?).map(OsString::from_vec));
        js.number(crate::run_command(arguments.collect::<Result<Vec<_>>>()?))
    },
    c"release" => |js, [object]| js.release(object),
    c"listen" => |js, [handle, address, given]| {
        let (address, options) = (js.to_string(address)?, options::read(js, given, options::LISTEN)?);
        js.wrap(Arc::new(js.unwrap::<Broker>(handle)?.listen(&address, &options)?))
    },
    c"closeServer" => |js, [server]| {
        js.unwrap::<Arc<Server>>(server)?.close();
        js.undefined()
    },
    c"closeServerThen" => |js, [server, event_loop, id]| {
        let (server, done) = (Arc::clone(&*js.unwrap::<Arc<Server>>(server)?), Callback::new(js, event_loop, id)?);
        in_background(js, "pubsub-close", move || {
            server.close();
            done.send(|js| js.undefined());
        })
    },
    c"releaseBrokerThen" => |js, [handle, event_loop, id]| {
        let (broker, done) = (Broker::clone(&*js.unwrap(handle)?), Callback::new(js, event_loop, id)?);
        js.release(handle)?;
        in_background(js, "pubsub-close", move || {
            drop(broker);
            done.send(|js| js.undefined());
        })
    },
};

/// `PUBSUB_NODE_TYPE_TAG` in pubsub_node.h.
const TAG: sys::napi_type_tag = sys::napi_type_tag { lower: 0x6c69_6270_7562_7362, upper: 0x9d3f_51c8_e47a_20b6 };

/// `undefined` if the external is not a broker's.
fn attach<'a>(js: Js<'a>, [external]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let (env, external) = (js.raw(), external.raw());
    // SAFETY: an external with the tag holds a live broker handle, by pubsub_node.h.
    let broker = unsafe {
        if !output(|out| sys::napi_check_object_type_tag(env, external, &TAG, out))? {
            return js.undefined();
        }
        Broker::attach(output(|out| sys::napi_get_value_external(env, external, out))?)
    };
    match broker {
        Err(Error::Invalid) => js.undefined(),
        broker => js.wrap(broker?),
    }
}

/// The external owns a handle of its own, so its pointer is good for as long as it can be reached.
fn export<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let owner = Box::new(Broker::clone(&*js.unwrap(handle)?));
    let (pointer, owner) = (owner.as_ptr(), Box::into_raw(owner).cast());
    // SAFETY: the external takes over the box if it is made, and its pointer is what the tag promises.
    unsafe {
        let made = js.make(|env, out| sys::napi_create_external(env, pointer, Some(drop_box::<Broker>), owner, out));
        let external = made.inspect_err(|_| drop_box::<Broker>(js.raw(), pointer, owner))?;
        check(sys::napi_type_tag_object(js.raw(), external.raw(), &TAG)).map(|()| external)
    }
}
