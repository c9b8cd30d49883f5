//! One thread's backlog for a broker, and the way from there to its listeners.
//!
//! Invariant: a listener's callback, and the host's `report` and `sleep`, run only inside a call on
//! the backlog. Each such call is made through [`Call::during`], so they find the call from
//! JavaScript that they belong to at the top of the thread's stack of those.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::event_loop::{Callback, Waker};
use super::js::{Function, Js, Result, Value, functions};
use super::loans::Filled;
use super::options;
use super::run;
use super::text::BUFFER;
use crate::ffi::bridge::{
    Backlog, Broker, Client, ClientId, Host, PublishOptions, Published, STOP_DRAIN, limits, tick,
};
use crate::{Failure, Message};

pub const FUNCTIONS: &[Function] = functions! {
    c"newDispatcher" => new,
    c"newListener" => new_listener,
    c"forgetListener" => forget_listener,
    c"publish" => publish,
    c"runNested" => run_nested,
    c"drain" => drain,
    c"isLate" => |js, []| js.boolean(Call::current(0, |call, _| Ok(call.is_late_at_tick())) == Some(true)),
    c"wake" => |js, [dispatcher]| {
        js.unwrap::<Dispatcher>(dispatcher)?.waker.post(false);
        js.undefined()
    },
    c"position" => |js, [dispatcher]| js.number(js.unwrap::<Dispatcher>(dispatcher)?.backlog.position()?),
    c"hasRun" => |js, [dispatcher, position]| {
        js.boolean(js.unwrap::<Dispatcher>(dispatcher)?.backlog.has_run(js.to_usize(position)? as u64))
    },
    c"resolve" => resolve,
    c"count" => count,
};

/// The parts of a message that JavaScript has already, as bits of its note. `dispatcher.js` has them too.
const HAS_CHANNEL: usize = 1;
const HAS_TEXT: usize = 2;
const HAS_BYTES: usize = 4;
/// Beside those in the flags of `publish`. Above them, there and in a note, is the number of a nested publish.
const NESTED: usize = 8;
const OWN_ONLY: usize = 16;
const NO_WAIT: usize = 32;
const SAME_CHANNEL: usize = 64;
const IS_READER: usize = 128;
const IS_LOAN: usize = 256;
const FLAG_BITS: u32 = 9;

/// How many listeners' messages leave the backlog at a time.
const BATCH: usize = 256;
/// A loop that has caught up with a stream of this many lets the next batch gather. Taking messages
/// one at a time, it would contend with their publisher for each, and slow it severalfold.
const STREAM: usize = 64;
const PAUSE: Duration = Duration::from_micros(20);
/// A handle scope costs an allocation, so deliveries share one until their values take about this many bytes.
const SCOPE_BYTES: usize = 256 << 10;
/// What a delivery's values take beside the message's bytes.
const HANDLE_BYTES: usize = 128;

pub struct Dispatcher {
    pub backlog: Backlog,
    waker: Arc<Waker>,
    /// Where JavaScript keeps each listener, and whether it takes bytes.
    listeners: RefCell<HashMap<ClientId, (usize, bool)>>,
    /// That of the last publish that was not nested, which is lent to it while it lasts.
    last_channel: RefCell<Vec<u8>>,
}

impl Dispatcher {
    /// As [`Js::unwrap`], but quicker for the dispatcher that this thread last published with.
    #[inline(always)]
    fn of_publisher(js: Js, value: Value) -> Result<Rc<Self>> {
        let number = js.to_whole(value)?;
        let known = LAST_PUBLISHER.try_with(|last| Some(last.borrow()).filter(|last| last.0 == number)?.1.upgrade());
        if let Ok(Some(dispatcher)) = known {
            return Ok(dispatcher);
        }
        js.unwrap(value)
            .inspect(|found| _ = LAST_PUBLISHER.try_with(|last| last.replace((number, Rc::downgrade(found)))))
    }
}

/// A call from JavaScript during which the broker may call back.
struct Call<'a> {
    js: Js<'a>,
    /// `Deliver` in `internal.d.ts`.
    deliver: Value<'a>,
    /// `Report` there.
    report: Option<Value<'a>>,
    /// When a drain's turn is over.
    deadline: Option<Instant>,
    tick: Cell<u64>,
    last_channel: RefCell<Option<Vec<u8>>>,
    deliveries: Cell<usize>,
    /// What is left of [`SCOPE_BYTES`] in the scope that is open.
    room_in_scope: Cell<usize>,
}

thread_local! {
    static CALL: Cell<*const Call<'static>> = const { Cell::new(ptr::null()) };
    static LAST_PUBLISHER: RefCell<(usize, Weak<Dispatcher>)> = const { RefCell::new((0, Weak::new())) };
}

impl<'a> Call<'a> {
    #[inline]
    fn new(js: Js<'a>, deliver: Value<'a>) -> Self {
        Self {
            js,
            deliver,
            report: None,
            deadline: None,
            tick: Cell::new(0),
            last_channel: RefCell::default(),
            deliveries: Cell::new(0),
            room_in_scope: Cell::new(SCOPE_BYTES),
        }
    }

    /// `work` does not unwind: the function table stops panics.
    #[inline(always)]
    fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CALL.replace(ptr::from_ref(self).cast());
        let result = work();
        CALL.set(outer);
        result
    }

    /// `work` makes values of about `bytes`. A failure is dropped: the thread is stopping, or else the call ends by
    /// throwing it.
    #[inline]
    fn current<T>(bytes: usize, work: impl FnOnce(&Call, Js) -> Result<T>) -> Option<T> {
        // SAFETY: a call is at the top only while it is borrowed by `during`.
        let call = unsafe { CALL.get().as_ref() }?;
        match call.room_in_scope.get().checked_sub(bytes) {
            Some(room) => {
                call.room_in_scope.set(room);
                work(call, call.js).ok()
            }
            None => call.js.scope(|js| work(call, js)).ok(),
        }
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
        if let Some((gap, report)) = message.gap().zip(self.report) {
            return js.call(report, &[js.gap(gap)?, js.number(index)?]).map(drop);
        }
        let (note, form) = (message.note.load(Relaxed), if as_bytes { HAS_BYTES } else { HAS_TEXT });
        let same = js.undefined()?;
        let is_first = note & HAS_CHANNEL == 0;
        let channel =
            if is_first && self.change_channel(message.channel()) { js.name(message.channel())? } else { same };
        let data = match note & form {
            // SAFETY: only a drain has a deadline, and any other listener has a share of the payload for itself.
            0 if self.deadline.is_some() => unsafe { js.take_payload(message, as_bytes) }?,
            0 => js.payload(message.data(), as_bytes)?,
            _ => same,
        };
        let pattern = message.pattern().map_or(Ok(same), |pattern| js.name(pattern))?;
        self.deliveries.update(|count| count + 1);
        let number = if is_first && note >> FLAG_BITS > 0 { js.number(note >> FLAG_BITS)? } else { same };
        let called =
            js.call(self.deliver, &[js.number(2 * index + usize::from(is_first))?, channel, data, pattern, number]);
        message.note.store(note | HAS_CHANNEL | form | if self.is_late_at_tick() { STOP_DRAIN } else { 0 }, Relaxed);
        called.map(drop)
    }

    /// Hands the first of `messages` to `deliver_run`, a string at a time, and returns how many it has delivered.
    fn deliver_run(&self, deliver_run: Value, (index, as_bytes): (usize, bool), messages: &[Message]) -> usize {
        let (mut delivered, mut packed) = (0, Vec::new());
        while let (count @ 2.., is_latin1) = run::pack(&messages[delivered..], as_bytes, &mut packed) {
            let first = &messages[delivered];
            let stopped_after = self.js.scope(|js| {
                let (channel, pattern) = (js.name(first.channel())?, js.pattern(first.pattern())?);
                js.to_whole(
                    js.call(deliver_run, &[js.number(index)?, js.decode(&packed, is_latin1)?, channel, pattern])?,
                )
            });
            // After a failure none is given again.
            let (stopped_after, is_late) = (stopped_after.unwrap_or(count), self.is_late());
            delivered += if stopped_after == 0 { count } else { stopped_after.min(count) };
            if stopped_after > 0 || is_late {
                messages[0].note.store(if is_late { STOP_DRAIN } else { 0 }, Relaxed);
                break;
            }
        }
        self.deliveries.update(|count| count + delivered);
        delivered
    }

    #[inline]
    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Reads the exact time only if the kernel's clock has ticked, which is several times cheaper to find out.
    #[inline]
    fn is_late_at_tick(&self) -> bool {
        self.deadline.is_some() && self.tick.replace(tick()) != self.tick.get() && self.is_late()
    }
}

struct LoopHost {
    wake: Arc<Waker>,
    retry: Waker,
}

impl Host for LoopHost {
    fn wake(&self) {
        self.wake.wake();
    }

    fn retry(&self) {
        self.retry.wake();
    }

    fn report(&self, failure: &Failure) {
        Call::current(usize::MAX, |call, js| match call.report {
            Some(report) => js.call(report, &[js.error(failure)?]).map(drop),
            None => Ok(()),
        });
    }

    /// A worker that is told to stop gives up, since its parent may be waiting for that.
    fn sleep(&self, sleep: &mut (dyn FnMut() + Send)) -> bool {
        sleep();
        Call::current(usize::MAX, |_, js| Ok(js.can_run())).unwrap_or(false)
    }
}

fn new<'a>(js: Js<'a>, [handle, event_loop, id, retry_id]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let waker = Arc::new(Waker::new(Callback::new(js, event_loop, id)?));
    let host = LoopHost { wake: waker.clone(), retry: Waker::new(Callback::new(js, event_loop, retry_id)?) };
    let backlog = Backlog::new(&*js.unwrap::<Broker>(handle)?, host)?;
    // This marks the thread as the one that drains, which must never wait for room in its own backlog.
    backlog.drain(1);
    js.wrap(Dispatcher { backlog, waker, listeners: RefCell::default(), last_channel: RefCell::default() })
}

fn new_listener<'a>(js: Js<'a>, [dispatcher, index, as_bytes, bounds]: [Value<'a>; 4]) -> Result<Value<'a>> {
    let (dispatcher, index, as_bytes) =
        (js.unwrap::<Dispatcher>(dispatcher)?, js.to_usize(index)?, js.to_bool(as_bytes)?);
    let bounds = js.optional(bounds)?.map(|bounds| options::of_client(js, bounds)).transpose()?;
    let client = dispatcher.backlog.client(bounds.unwrap_or_default(), move |message| {
        let bytes = message.channel().len() + message.data().len() + message.pattern().map_or(0, <[u8]>::len);
        Call::current(HANDLE_BYTES + bytes, |call, js| call.deliver(js, index, as_bytes, message));
    })?;
    dispatcher.listeners.borrow_mut().extend(client.id().map(|id| (id, (index, as_bytes))));
    js.wrap(client)
}

fn forget_listener<'a>(js: Js<'a>, [dispatcher, client]: [Value<'a>; 2]) -> Result<Value<'a>> {
    if let Some(id) = js.unwrap::<Client>(client)?.id() {
        js.unwrap::<Dispatcher>(dispatcher)?.listeners.borrow_mut().remove(&id);
    }
    js.undefined()
}

#[inline(always)]
fn publish<'a>(
    js: Js<'a>,
    [dispatcher, deliver, channel, data, flags, trying_for]: [Value<'a>; 6],
) -> Result<Value<'a>> {
    let (dispatcher, flags) = (Dispatcher::of_publisher(js, dispatcher)?, js.to_whole(flags)?);
    let mut channel_buffer = BUFFER;
    let mut data_buffer = BUFFER;
    let (given, last, copied);
    let channel: &[u8] = if flags & SAME_CHANNEL == 0 {
        given = js.to_name(channel, &mut channel_buffer)?;
        if flags & NESTED == 0 {
            limits::CHANNEL.check(given.len())?;
            (*given).clone_into(&mut dispatcher.last_channel.borrow_mut());
        }
        &given
    } else {
        last = dispatcher.last_channel.borrow();
        &last
    };
    let flags = flags & !SAME_CHANNEL;
    if flags >= NESTED {
        return publish_with(js, &dispatcher.backlog, channel, [deliver, data, trying_for], flags);
    }
    let data = match if flags & HAS_TEXT != 0 { js.to_short_ascii(data, &mut data_buffer) } else { None } {
        Some(data) => data,
        None => {
            copied = js.to_any_bytes(data, &mut data_buffer, limits::PAYLOAD)?;
            &copied
        }
    };
    js.number(2 * Call::new(js, deliver).during(|| dispatcher.backlog.publish(channel, data, flags, false))?)
}

/// The rest of a publish that has unusual flags.
#[inline(never)]
fn publish_with<'a>(
    js: Js<'a>,
    backlog: &Backlog,
    channel: &[u8],
    [deliver, data, trying_for]: [Value<'a>; 3],
    flags: usize,
) -> Result<Value<'a>> {
    let call = Call::new(js, deliver);
    let mut buffer = BUFFER;
    let options = PublishOptions {
        note: flags & (HAS_CHANNEL | HAS_TEXT),
        queued_note: flags >> FLAG_BITS << FLAG_BITS,
        nested: flags & NESTED != 0,
        own_only: flags & OWN_ONLY != 0,
        is_reader: flags & IS_READER != 0,
        trying_for: (flags & NO_WAIT != 0).then(|| js.to_duration(trying_for)).transpose()?,
    };
    let published = if flags & IS_LOAN == 0 {
        let data = js.to_bytes(data, &mut buffer, limits::PAYLOAD)?;
        call.during(|| backlog.publish_with(channel, &data, options))
    } else {
        let (loan, used) = &*js.unwrap::<Filled>(data)?;
        call.during(|| backlog.publish_loan(channel, loan, *used, options))
    };
    js.number(match published? {
        Published::Sent(count) => 2 * count as i64,
        Published::Queued(count) => 2 * count as i64 + 1,
        Published::NotOwn => -1,
        Published::NoRoom(retry_in) => -2 - retry_in.as_micros().div_ceil(1000).min(1 << 29) as i64,
    })
}

fn run_nested<'a>(js: Js<'a>, [dispatcher, deliver]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let dispatcher = js.unwrap::<Dispatcher>(dispatcher)?;
    Call::new(js, deliver).during(|| dispatcher.backlog.run_nested());
    js.undefined()
}

fn drain<'a>(js: Js<'a>, [dispatcher, deliver, deliver_run, report, time]: [Value<'a>; 5]) -> Result<Value<'a>> {
    let (dispatcher, time) = (js.unwrap::<Dispatcher>(dispatcher)?, js.to_duration(time)?);
    let call = Call { report: Some(report), deadline: Instant::now().checked_add(time), ..Call::new(js, deliver) };
    let run_batch = |_: Js| {
        call.room_in_scope.set(SCOPE_BYTES);
        Ok(dispatcher.backlog.drain_in_runs(BATCH, |id, messages| {
            let listener = dispatcher.listeners.borrow().get(&id).copied();
            listener.map_or(0, |listener| call.deliver_run(deliver_run, listener, messages))
        }))
    };
    call.during(|| {
        let mut before = 0;
        while js.scope(run_batch)? {
            if call.is_late() {
                return js.boolean(true);
            }
            let so_far = call.deliveries.get();
            if so_far >= STREAM && so_far - before < BATCH {
                thread::sleep(PAUSE);
            }
            before = so_far;
        }
        js.boolean(false)
    })
}

/// Whether only this thread's listeners receive the channel, and then the index and the pattern of each of those.
fn resolve<'a>(js: Js<'a>, [dispatcher, channel]: [Value<'a>; 2]) -> Result<Value<'a>> {
    let dispatcher = js.unwrap::<Dispatcher>(dispatcher)?;
    let (route, all_own) = dispatcher.backlog.own_receivers(&js.to_name(channel, &mut { BUFFER })?)?;
    let index = |id| dispatcher.listeners.borrow()[id].0;
    let own = route.iter().flat_map(|(id, pattern)| [js.number(index(id)), js.pattern(pattern.as_deref())]);
    js.array([js.boolean(all_own)].into_iter().chain(own))
}

fn count<'a>(js: Js<'a>, [dispatcher, published, matched]: [Value<'a>; 3]) -> Result<Value<'a>> {
    js.unwrap::<Dispatcher>(dispatcher)?.backlog.count(js.to_usize(published)? as u64, js.to_usize(matched)? as u64);
    js.undefined()
}
