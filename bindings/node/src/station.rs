//! One thread's place in a broker: its backlog, and the way from there to its listeners.
//!
//! Invariant: a listener's callback, and the host's `report` and `sleep`, run only inside a call on
//! the backlog. Each such call is made through [`Visit::during`], so they find the call from
//! JavaScript that they belong to at the top of the thread's stack of visits.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::broker::Handle;
use super::client::bounds;
use super::js::{Js, Result, Value};
use super::port::Address;
use super::text::ROOM;
use crate::delivery::Host;
use crate::ffi::bridge::{Backlog, Client, ClientId};
use crate::ground::limits;
use crate::{Failure, Message};

/// The parts of a message that JavaScript has already, as bits of its note. `station.js` has them too.
const HAS_CHANNEL: usize = 1;
const HAS_TEXT: usize = 2;
const HAS_BYTES: usize = 4;
/// Beside those in the flags of `publish`.
const NESTED: usize = 8;

/// A turn of the event loop runs batches of this many listeners, until it has taken this long.
const BATCH: usize = 256;
const TURN: Duration = Duration::from_millis(1);
/// A loop that has caught up with a stream of this many lets the next batch gather. Taking messages
/// one at a time, it would contend with their publisher for each, and slow it severalfold.
const STREAM: usize = 64;
const PAUSE: Duration = Duration::from_micros(20);

struct Station {
    backlog: Backlog,
    /// Where JavaScript keeps each listener.
    slots: RefCell<HashMap<ClientId, usize>>,
}

/// A call from JavaScript during which the broker may call back.
struct Visit<'a> {
    js: Js<'a>,
    /// `deliver(slot, channel, data, pattern)`. An `undefined` channel or payload is the last one.
    deliver: Value<'a>,
    /// `report(error, again)`
    report: Option<Value<'a>>,
    last_channel: RefCell<Option<Vec<u8>>>,
    deliveries: Cell<usize>,
}

thread_local! {
    static VISIT: Cell<*const Visit<'static>> = const { Cell::new(ptr::null()) };
}

impl<'a> Visit<'a> {
    #[inline]
    fn new(js: Js<'a>, deliver: Value<'a>) -> Self {
        Self { js, deliver, report: None, last_channel: RefCell::default(), deliveries: Cell::new(0) }
    }

    /// `call` does not unwind: the function table stops panics.
    #[inline]
    fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        VISIT.with(|top| {
            let outer = top.replace(ptr::from_ref(self).cast());
            let result = call();
            top.set(outer);
            result
        })
    }

    /// A failure is dropped: the thread is stopping, or else the visit ends by throwing it.
    #[inline]
    fn current<T>(call: impl FnOnce(&Visit, Js) -> Result<T>) -> Option<T> {
        // SAFETY: a visit is at the top only while it is borrowed by `during`.
        let visit = unsafe { VISIT.get().as_ref() }?;
        visit.js.scope(|js| call(visit, js)).ok()
    }

    /// Whether JavaScript's last channel is another. It is this one afterwards.
    #[inline]
    fn change_channel(&self, channel: &[u8]) -> bool {
        let mut last = self.last_channel.borrow_mut();
        let changes = last.as_deref() != Some(channel);
        if changes {
            channel.clone_into(last.get_or_insert_default());
        }
        changes
    }

    #[inline]
    fn deliver(&self, js: Js, slot: usize, as_bytes: bool, message: &Message) -> Result<()> {
        let (note, form) = (message.note.load(Relaxed), if as_bytes { HAS_BYTES } else { HAS_TEXT });
        let same = js.undefined()?;
        let is_new = note & HAS_CHANNEL == 0 && self.change_channel(message.channel());
        let channel = if is_new { js.name(message.channel())? } else { same };
        let data = if note & form == 0 { js.payload(message.data(), as_bytes)? } else { same };
        let pattern = message.pattern().map_or(Ok(same), |pattern| js.name(pattern))?;
        message.note.store(note | HAS_CHANNEL | form, Relaxed);
        self.deliveries.update(|count| count + 1);
        js.call(self.deliver, &[js.number(slot)?, channel, data, pattern]).map(drop)
    }
}

struct EventLoop(Address);

impl Host for EventLoop {
    fn wake(&self) {
        self.0.wake();
    }

    fn report(&self, failure: &Failure, again: bool) {
        Visit::current(|visit, js| match visit.report {
            Some(report) => js.call(report, &[js.error(failure)?, js.boolean(again)?]).map(drop),
            None => Ok(()),
        });
    }

    /// A worker that is told to stop gives up, since its parent may be waiting for that.
    fn sleep(&self, sleep: &mut (dyn FnMut() + Send)) -> bool {
        sleep();
        Visit::current(|_, js| Ok(js.can_run())).unwrap_or(false)
    }
}

pub fn new<'a>(js: Js<'a>, [handle, port, token]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let backlog = Backlog::new(&js.unwrap::<Handle>(handle)?.broker, EventLoop(Address::new(js, port, token)?))?;
    // This marks the thread as the one that drains, which must never wait for room in its own backlog.
    backlog.drain(1);
    js.wrap(Station { backlog, slots: RefCell::default() })
}

pub fn release<'a>(js: Js<'a>, [station]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.release(station)
}

pub fn new_listener<'a>(js: Js<'a>, [station, slot, as_bytes, options]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let (station, slot, as_bytes) = (js.unwrap::<Station>(station)?, js.to_usize(slot)?, js.to_bool(as_bytes)?);
    let client = station.backlog.client(bounds(js, options)?, move |message| {
        Visit::current(|visit, js| visit.deliver(js, slot, as_bytes, message));
    })?;
    station.slots.borrow_mut().extend(client.id().map(|id| (id, slot)));
    js.wrap(client)
}

pub fn release_listener<'a>(js: Js<'a>, [station, client]: [Value<'a>; 2]) -> Result<Value<'a>> {
    if let Some(id) = js.unwrap::<Client>(client)?.id() {
        js.unwrap::<Station>(station)?.slots.borrow_mut().remove(&id);
    }
    js.release(client)
}

#[inline]
pub fn publish<'a>(js: Js<'a>, [station, deliver, channel, data, flags]: [Value<'a>; 5]) -> Result<Value<'a>> {
    let (station, flags) = (js.unwrap::<Station>(station)?, js.to_usize(flags)?);
    let (mut channel_room, mut data_room) = (ROOM, ROOM);
    let channel = js.to_name(channel, &mut channel_room)?;
    let data = js.to_bytes(data, &mut data_room, limits::PAYLOAD)?;
    let publish = || station.backlog.publish(&channel, &data, flags & !NESTED, flags & NESTED != 0);
    js.number(Visit::new(js, deliver).during(publish)?)
}

pub fn run_nested<'a>(js: Js<'a>, [station, deliver]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let station = js.unwrap::<Station>(station)?;
    Visit::new(js, deliver).during(|| station.backlog.run_nested());
    js.undefined()
}

/// Returns whether more is waiting.
pub fn drain<'a>(js: Js<'a>, [station, deliver, report]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let (station, start) = (js.unwrap::<Station>(station)?, Instant::now());
    let visit = Visit { report: Some(report), ..Visit::new(js, deliver) };
    js.boolean(visit.during(|| {
        let mut before = 0;
        while station.backlog.drain(BATCH) {
            if start.elapsed() >= TURN {
                return true;
            }
            let so_far = visit.deliveries.get();
            if so_far >= STREAM && so_far - before < BATCH {
                thread::sleep(PAUSE);
            }
            before = so_far;
        }
        false
    }))
}

/// The slot and the pattern of each delivery in turn, or `undefined` if one is not to a listener here.
pub fn resolve<'a>(js: Js<'a>, [station, channel]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let station = js.unwrap::<Station>(station)?;
    let Some(route) = station.backlog.resolve(&js.to_name(channel, &mut { ROOM })?)? else { return js.undefined() };
    let slot = |id| station.slots.borrow()[id];
    js.array(route.iter().flat_map(|(id, pattern)| [js.number(slot(id)), js.pattern(pattern.as_deref())]))
}

pub fn count<'a>(js: Js<'a>, [station, published, matched]: [Value<'a>; 3]) -> Result<Value<'a>> {
    js.unwrap::<Station>(station)?.backlog.count(js.to_usize(published)? as u64, js.to_usize(matched)? as u64);
    js.undefined()
}
