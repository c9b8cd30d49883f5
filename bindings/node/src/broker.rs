//! Handles to brokers: new, shared by name between threads, or passed to and from native code.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use napi::sys;

use super::js::{Js, Result, Value, check, output};
use super::text::ROOM;
use crate::ffi::bridge::Broker;
use crate::ground::Lock;
use crate::{Error, Totals};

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

pub struct Handle {
    pub broker: Broker,
    named: Option<Arc<Named>>,
}

impl From<Broker> for Handle {
    fn from(broker: Broker) -> Self {
        Self { broker, named: None }
    }
}

pub fn new<'a>(js: Js<'a>, []: [Value<'a>; 0]) -> Result<Value<'a>> {
    js.wrap(Handle::from(Broker::new()))
}

pub fn shared<'a>(js: Js<'a>, [name]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let name = js.to_name(name, &mut { ROOM })?.into_owned();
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
pub fn attach<'a>(js: Js<'a>, [external]: [Value<'a>; 1]) -> Result<Value<'a>> {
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
pub fn export<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let handle = js.unwrap::<Handle>(handle)?;
    // Native code may hold the broker out of our sight from now on, so it keeps its name for good.
    std::mem::forget(handle.named.clone());
    // SAFETY: the tag promises the pointer that it is given.
    unsafe {
        let external = js.external(handle.broker.clone(), Broker::as_ptr)?;
        check(sys::napi_type_tag_object(js.raw(), external.raw(), &TAG))?;
        Ok(external)
    }
}

pub fn release<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.release(handle)
}

pub fn id<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.string(js.unwrap::<Handle>(handle)?.broker.id().to_string().as_bytes())
}

pub fn channels<'a>(js: Js<'a>, [handle, pattern]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let mut room = ROOM;
    let pattern = js.optional(pattern)?.map(|pattern| js.to_name(pattern, &mut room)).transpose()?;
    js.names(&js.unwrap::<Handle>(handle)?.broker.channels(pattern.as_deref())?)
}

pub fn numsub<'a>(js: Js<'a>, [handle, channel]: [Value<'a>; 2]) -> Result<Value<'a>> {
    js.number(js.unwrap::<Handle>(handle)?.broker.numsub(&js.to_name(channel, &mut { ROOM })?)?)
}

pub fn numpat<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.number(js.unwrap::<Handle>(handle)?.broker.numpat()?)
}

pub fn totals<'a>(js: Js<'a>, [handle]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let Totals { clients, channels, patterns, published, delivered, dropped } =
        js.unwrap::<Handle>(handle)?.broker.totals()?;
    js.record(&[
        (c"clients", clients),
        (c"channels", channels),
        (c"patterns", patterns),
        (c"published", published),
        (c"delivered", delivered),
        (c"dropped", dropped),
    ])
}
