//! One thread's backlog for a broker, and the way from there to its listeners.
//!
//! Invariant: a listener's callback, and the host's `report` and `sleep`, run only inside a call on
//! the backlog. Each such call is made through [`Call::during`], so they find the call from
//! JavaScript that they belong to at the top of the thread's stack of those.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::broker::Handle;
use super::event_loop::Callback;
use super::js::{Function, Js, Result, Value, functions};
use super::options;
use super::text::BUFFER;
use crate::ffi::bridge::{Backlog, Client, ClientId, Host, limits};
use crate::{Failure, Message};

pub const FUNCTIONS: &[Function] = functions! {
    c"newDispatcher" => new,
    c"newListener" => new_listener,
    c"forgetListener" => forget_listener,
    c"publish" => publish,
    c"runNested" => run_nested,
    c"drain" => drain,
    c"resolve" => resolve,
    c"count" => count,
};

/// The parts of a message that JavaScript has already, as bits of its note. `dispatcher.js` has them too.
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

struct Dispatcher {
    backlog: Backlog,
    /// Where JavaScript keeps each listener.
    indexes: RefCell<HashMap<ClientId, usize>>,
}

/// A call from JavaScript during which the broker may call back.
struct Call<'a> {
    js: Js<'a>,
    /// `deliver(index, channel, data, pattern)`. An `undefined` channel or payload is the last one.
    deliver: Value<'a>,
    /// `report(error, again)`
    report: Option<Value<'a>>,
    last_channel: RefCell<Option<Vec<u8>>>,
    deliveries: Cell<usize>,
}

thread_local! {
    static CALL: Cell<*const Call<'static>> = const { Cell::new(ptr::null()) };
}

impl<'a> Call<'a> {
    #[inline]
    fn new(js: Js<'a>, deliver: Value<'a>) -> Self {
        Self { js, deliver, report: None, last_channel: RefCell::default(), deliveries: Cell::new(0) }
    }

    /// `work` does not unwind: the function table stops panics.
    #[inline]
    fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        CALL.with(|top| {
            let outer = top.replace(ptr::from_ref(self).cast());
            let result = work();
            top.set(outer);
            result
        })
    }

    /// A failure is dropped: the thread is stopping, or else the call ends by throwing it.
    #[inline]
    fn current<T>(work: impl FnOnce(&Call, Js) -> Result<T>) -> Option<T> {
        // SAFETY: a call is at the top only while it is borrowed by `during`.
        let call = unsafe { CALL.get().as_ref() }?;
        call.js.scope(|js| work(call, js)).ok()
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
    fn deliver(&self, js: Js, index: usize, as_bytes: bool, message: &Message) -> Result<()> {
        let (note, form) = (message.note.load(Relaxed), if as_bytes { HAS_BYTES } else { HAS_TEXT });
        let same = js.undefined()?;
        let is_new = note & HAS_CHANNEL == 0 && self.change_channel(message.channel());
        let channel = if is_new { js.name(message.channel())? } else { same };
        let data = if note & form == 0 { js.payload(message.data(), as_bytes)? } else { same };
        let pattern = message.pattern().map_or(Ok(same), |pattern| js.name(pattern))?;
        message.note.store(note | HAS_CHANNEL | form, Relaxed);
        self.deliveries.update(|count| count + 1);
        js.call(self.deliver, &[js.number(index)?, channel, data, pattern]).map(drop)
    }
}

struct LoopHost(Callback);

impl Host for LoopHost {
    fn wake(&self) {
        self.0.wake();
    }

    fn report(&self, failure: &Failure, again: bool) {
        Call::current(|call, js| match call.report {
            Some(report) => js.call(report, &[js.error(failure)?, js.boolean(again)?]).map(drop),
            None => Ok(()),
        });
    }

    /// A worker that is told to stop gives up, since its parent may be waiting for that.
    fn sleep(&self, sleep: &mut (dyn FnMut() + Send)) -> bool {
        sleep();
        Call::current(|_, js| Ok(js.can_run())).unwrap_or(false)
    }
}

fn new<'a>(js: Js<'a>, [handle, event_loop, id]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let backlog = Backlog::new(&js.unwrap::<Handle>(handle)?.broker, LoopHost(Callback::new(js, event_loop, id)?))?;
    // This marks the thread as the one that drains, which must never wait for room in its own backlog.
    backlog.drain(1);
    js.wrap(Dispatcher { backlog, indexes: RefCell::default() })
}

fn new_listener<'a>(js: Js<'a>, [dispatcher, index, as_bytes, bounds]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let (dispatcher, index, as_bytes) =
        (js.unwrap::<Dispatcher>(dispatcher)?, js.to_usize(index)?, js.to_bool(as_bytes)?);
    let client = dispatcher.backlog.client(options::read(js, bounds, options::BOUNDS)?, move |message| {
        Call::current(|call, js| call.deliver(js, index, as_bytes, message));
    })?;
    dispatcher.indexes.borrow_mut().extend(client.id().map(|id| (id, index)));
    js.wrap(client)
}

fn forget_listener<'a>(js: Js<'a>, [dispatcher, client]: [Value<'a>; 2]) -> Result<Value<'a>> {
    if let Some(id) = js.unwrap::<Client>(client)?.id() {
        js.unwrap::<Dispatcher>(dispatcher)?.indexes.borrow_mut().remove(&id);
    }
    js.undefined()
}

#[inline]
fn publish<'a>(js: Js<'a>, [dispatcher, deliver, channel, data, flags]: [Value<'a>; 5]) -> Result<Value<'a>> {
    let (dispatcher, flags) = (js.unwrap::<Dispatcher>(dispatcher)?, js.to_usize(flags)?);
    let (mut channel_buffer, mut data_buffer) = (BUFFER, BUFFER);
    let channel = js.to_name(channel, &mut channel_buffer)?;
    let data = js.to_bytes(data, &mut data_buffer, limits::PAYLOAD)?;
    let publish = || dispatcher.backlog.publish(&channel, &data, flags & !NESTED, flags & NESTED != 0);
    js.number(Call::new(js, deliver).during(publish)?)
}

fn run_nested<'a>(js: Js<'a>, [dispatcher, deliver]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let dispatcher = js.unwrap::<Dispatcher>(dispatcher)?;
    Call::new(js, deliver).during(|| dispatcher.backlog.run_nested());
    js.undefined()
}

/// Returns whether more is waiting.
fn drain<'a>(js: Js<'a>, [dispatcher, deliver, report]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let (dispatcher, start) = (js.unwrap::<Dispatcher>(dispatcher)?, Instant::now());
    let call = Call { report: Some(report), ..Call::new(js, deliver) };
    js.boolean(call.during(|| {
        let mut before = 0;
        while dispatcher.backlog.drain(BATCH) {
            if start.elapsed() >= TURN {
                return true;
            }
            let so_far = call.deliveries.get();
            if so_far >= STREAM && so_far - before < BATCH {
                thread::sleep(PAUSE);
            }
            before = so_far;
        }
        false
    }))
}

/// The index and the pattern of each delivery in turn, or `undefined` if one is not to a listener here.
fn resolve<'a>(js: Js<'a>, [dispatcher, channel]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let dispatcher = js.unwrap::<Dispatcher>(dispatcher)?;
    let Some(route) = dispatcher.backlog.resolve(&js.to_name(channel, &mut { BUFFER })?)? else {
        return js.undefined();
    };
    let index = |id| dispatcher.indexes.borrow()[id];
    js.array(route.iter().flat_map(|(id, pattern)| [js.number(index(id)), js.pattern(pattern.as_deref())]))
}

fn count<'a>(js: Js<'a>, [dispatcher, published, matched]: [Value<'a>; 3]) -> Result<Value<'a>> {
    js.unwrap::<Dispatcher>(dispatcher)?.backlog.count(js.to_usize(published)? as u64, js.to_usize(matched)? as u64);
    js.undefined()
}
