//! Handles to brokers: new, shared by name between threads, or passed to and from native code.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Weak};

use napi::sys;

use super::js::{Function, Js, Result, Value, check, functions, output};
use super::options;
use crate::Error;
use crate::ffi::bridge::{Broker, Lock, Server};

pub const FUNCTIONS: &[Function] = functions! {
    c"newBroker" => |js, []| js.wrap(Handle::from(Broker::new())),
    c"sharedBroker" => shared,
    c"attachBroker" => attach,
    c"exportBroker" => export,
    c"brokerId" => |js, [handle]| js.string(js.unwrap::<Handle>(handle)?.broker.id().to_string()),
    c"release" => |js, [object]| js.release(object),
    c"listen" => |js, [handle, address, given]| {
        let (address, options) = (js.to_string(address)?, options::read(js, given, options::LISTEN)?);
        js.wrap(js.unwrap::<Handle>(handle)?.broker.listen(&address, &options)?)
    },
    c"closeServer" => |js, [server]| {
        js.unwrap::<Server>(server)?.close();
        js.undefined()
    },
};

/// `PUBSUB_NODE_TYPE_TAG` in pubsub_node.h.
const TAG: sys::napi_type_tag = sys::napi_type_tag { lower: 0x6c69_6270_7562_7362, upper: 0x9d3f_51c8_e47a_20b6 };

static SHARED: Lock<BTreeMap<Vec<u8>, Weak<Named>>> = Lock::new(BTreeMap::new());

/// A broker that has its name for as long as some thread has a handle by that name.
struct Named {
    name: Vec<u8>,
    broker: Broker,
}

impl Drop for Named {
    fn drop(&mut self) {
        let mut shared = SHARED.lock();
        if shared.get(&self.name).is_some_and(|named| named.strong_count() == 0) {
            shared.remove(&self.name);
        }
    }
}

/// What one `Broker` object of JavaScript holds.
pub struct Handle {
    pub broker: Broker,
    named: Option<Arc<Named>>,
}

impl From<Broker> for Handle {
    fn from(broker: Broker) -> Self {
        Self { broker, named: None }
    }
}

fn shared<'a>(js: Js<'a>, [name]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let name = js.to_name_vec(name)?;
    let fresh = Broker::new();
    let mut shared = SHARED.lock();
    let named = shared.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
        let named = Arc::new(Named { name: name.clone(), broker: fresh.clone() });
        shared.insert(name, Arc::downgrade(&named));
        named
    });
    drop(shared);
    js.wrap(Handle { broker: named.broker.clone(), named: Some(named) })
}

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
        broker => js.wrap(Handle::from(broker?)),
    }
}

/// The external owns a handle of its own, so its pointer is good for as long as it can be reached.
fn export<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    /// # Safety
    /// `owner` is the box made below, and this is its last use.
    unsafe extern "C" fn finalize(_: sys::napi_env, _: *mut c_void, owner: *mut c_void) {
        // SAFETY: nothing else frees the box.
        drop(unsafe { Box::from_raw(owner.cast::<Broker>()) });
    }
    let handle = js.unwrap::<Handle>(handle)?;
    // Native code may hold the broker out of our sight from now on, so it keeps its name for good.
    std::mem::forget(handle.named.clone());
    let owner = Box::new(handle.broker.clone());
    let (pointer, owner) = (owner.as_ptr(), Box::into_raw(owner).cast());
    // SAFETY: the external takes over the box if it is made, and its pointer is what the tag promises.
    unsafe {
        let made = js.make(|env, out| sys::napi_create_external(env, pointer, Some(finalize), owner, out));
        let external = made.inspect_err(|_| finalize(js.raw(), pointer, owner))?;
        check(sys::napi_type_tag_object(js.raw(), external.raw(), &TAG)).map(|()| external)
    }
}
