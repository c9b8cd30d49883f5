//! Following a stream: reading what is kept, and reading again whenever there may be more.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::cursor::Cursor;
use super::reply::{Outcome, Reply};
use super::store::{Most, Page, Start};
use super::{Position, Stream, StreamEvent};
use crate::sync::fork::ForkGeneration;
use crate::sync::inherited::CloseOnFork;
use crate::sync::{Deadline, Lock, Locked, Parker};
use crate::sys::PollFlag;
use crate::{Error, Failure, Mailbox, MailboxOptions, Message, Result};

/// What a reader holds in memory.
const PAGE: Most = Most { messages: 1024, bytes: 128 << 10 };
/// The keeper cannot wake a thread that sleeps on the doorbell, so that thread looks up this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

/// A reader of a stream. It has no queue that could fill, since its messages wait in the stream.
#[must_use = "dropping a mailbox ends it"]
pub struct StreamMailbox(Arc<Reader>, OnceLock<Arc<Flag>>);

/// A descriptor that stands in for a waker. A forked child has closed it.
struct Flag(CloseOnFork<PollFlag>, ForkGeneration);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        if self.1.is_current() {
            self.0.raise_shared();
        }
    }
}

pub(super) struct Reader {
    stream: Stream,
    /// Hears the store's notices, or else the plain channel. It holds one message at most, and makes no publisher wait.
    doorbell: Mailbox,
    generation: ForkGeneration,
    state: Lock<State>,
}

/// Each is the number of the newest [mark](StreamMailbox::mark) that has come so far.
#[derive(Default)]
struct Marks {
    made: usize,
    /// It was made before the latest fetch began.
    asked: usize,
    /// The store has given all that lies before it, or has failed to.
    fetched: usize,
    /// All of that has been received.
    passed: usize,
}

struct State {
    cursor: Cursor,
    events: VecDeque<StreamEvent>,
    /// What the next receive gives, once the events are taken.
    failure: Option<Failure>,
    /// The store may have more than the cursor has passed.
    is_due: bool,
    is_fetching: bool,
    /// A server has yet to confirm the doorbell's subscription.
    is_subscribing: bool,
    is_closed: bool,
    /// The newest message that the store last told of, or how its first answer failed. `None` before that answer.
    newest: Option<Outcome<Option<Position>>>,
    /// The doorbell's gaps that have been made up for.
    outages: u64,
    marks: Marks,
    when_ready: Vec<Box<dyn FnOnce(Outcome<()>) + Send>>,
    waker: Option<Waker>,
    sleepers: Vec<Parker>,
}

impl StreamMailbox {
    pub(super) fn new(stream: &Stream, cursor: Cursor) -> Result<Self, Failure> {
        let (broker, is_remote) = (stream.broker()?, stream.streams.store.is_remote());
        if stream.is_shared() {
            stream.streams.start_keeper()?;
        }
        let doorbell =
            broker.try_mailbox(MailboxOptions { is_counted: false, ..MailboxOptions::new().latest(true) })?;
        doorbell.subscribe(stream.streams.store.notice_channel(&stream.name).as_deref().unwrap_or(&stream.name))?;
        let state = Lock::new(State {
            cursor,
            events: VecDeque::new(),
            failure: None,
            is_due: true,
            is_fetching: false,
            is_subscribing: is_remote,
            is_closed: false,
            newest: None,
            outages: 0,
            marks: Marks::default(),
            when_ready: Vec::new(),
            waker: None,
            sleepers: Vec::new(),
        });
        let reader =
            Arc::new(Reader { stream: stream.clone(), doorbell, generation: ForkGeneration::current(), state });
        stream.streams.add_reader(&stream.name, &reader);
        reader.fetch(reader.state.lock());
        if is_remote {
            reader.await_subscription();
        }
        Ok(Self(reader, OnceLock::new()))
    }

    /// Waits for the next message or gap.
    pub fn receive(&self) -> Result<StreamEvent, Failure> {
        self.receive_one(None)
    }

    /// Waits for the next message or gap, or gives [`Error::Timeout`].
    pub fn receive_timeout(&self, timeout: Duration) -> Result<StreamEvent, Failure> {
        self.receive_one(Some(timeout))
    }

    /// Takes the next message or gap, or gives [`Error::Timeout`] at once. It never waits for a server.
    pub fn try_receive(&self) -> Result<StreamEvent, Failure> {
        self.receive_one(Some(Duration::ZERO))
    }

    fn receive_one(&self, timeout: Option<Duration>) -> Result<StreamEvent, Failure> {
        Ok(self.wait_for_events(timeout)?.events.pop_front().expect("there are events"))
    }

    /// Appends up to `most` events to `batch`, and returns how many. It waits only for the first:
    /// up to `timeout`, or for ever with `None`. A gap comes alone.
    pub fn receive_batch(
        &self,
        batch: &mut Vec<StreamEvent>,
        most: usize,
        timeout: Option<Duration>,
    ) -> Result<usize, Failure> {
        let events = &mut self.wait_for_events(timeout)?.events;
        let is_entry = |event: &&StreamEvent| matches!(event, StreamEvent::Entry(_));
        let count = events.iter().take(most).take_while(is_entry).count().max(1).min(most);
        batch.extend(events.drain(..count));
        Ok(count)
    }

    fn wait_for_events(&self, timeout: Option<Duration>) -> Outcome<Locked<'_, State>> {
        match (self.0.wait_for_events(timeout), self.1.get()) {
            (Err(failure), Some(flag)) if failure.error() == Error::Timeout && flag.1.is_current() => {
                // What came just before the flag was lowered would otherwise go unnoticed.
                flag.0.lower_shared();
                self.0.wait_for_events(Some(Duration::ZERO)).inspect(|_| flag.wake_by_ref())
            }
            (outcome, _) => outcome,
        }
    }

    /// A descriptor that polls as readable while there may be more: receive until [`Error::Timeout`] then. The first
    /// call makes it, in place of any waker. Only poll it: do not read it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        if self.1.get().is_none() {
            let flag = Arc::new(Flag(CloseOnFork::flag().map_err(|_| Error::System)?, ForkGeneration::current()));
            if self.1.set(flag.clone()).is_ok() {
                self.set_waker(Some(flag.into()));
            }
        }
        let flag = self.1.get().filter(|flag| flag.1.is_current()).ok_or(Error::Forked)?;
        // SAFETY: the descriptor is closed only when the mailbox is dropped.
        Ok(unsafe { BorrowedFd::borrow_raw(flag.0.fd()) })
    }

    /// Sets or removes the waker. It is woken now, and then whenever there may be more after a receive has given
    /// [`Error::Timeout`]. Any thread wakes it, also one in mid publish, so it must not block or publish.
    pub fn set_waker(&self, waker: Option<Waker>) {
        let old = std::mem::replace(&mut self.0.state.lock().waker, waker.clone());
        drop(old);
        self.0.doorbell.set_waker(waker.clone());
        waker.inspect(Waker::wake_by_ref);
    }

    pub(super) fn will_wake(&self, waker: &Waker) -> bool {
        self.0.state.lock().waker.as_ref().is_some_and(|own| own.will_wake(waker))
    }

    /// Ends the reader. Every receive then gives [`Error::Closed`], also one that is waiting.
    pub fn close(&self) {
        self.0.stream.streams.remove_reader(&self.0.stream.name, &self.0);
        self.0.close();
    }

    /// Marks the end of what has been published so far, and returns the mark's number. They count from 1.
    pub(crate) fn mark(&self) -> usize {
        let mut state = self.0.state.lock();
        (state.marks.made, state.is_due) = (state.marks.made + 1, true);
        let mark = state.marks.made;
        self.0.wake(state);
        mark
    }

    /// The newest mark before which nothing is left to receive.
    pub(crate) fn passed_mark(&self) -> usize {
        let state = self.0.state.lock();
        if state.events.is_empty() { state.marks.fetched } else { state.marks.passed }
    }

    /// Answers once the store has said where the reader begins, which matters for [`After::Now`](super::After).
    pub(crate) fn ready(&self) -> Reply<()> {
        let reader = self.0.clone();
        Reply::later(move |done| {
            let mut state = reader.state.lock();
            let Some(outcome) = state.newest.clone() else { return state.when_ready.push(done) };
            drop(state);
            done(outcome.map(drop));
        })
    }
}

impl Drop for StreamMailbox {
    fn drop(&mut self) {
        self.close();
        // A fetch that is under way keeps the reader for a while, but need not keep the caller's waker.
        self.set_waker(None);
    }
}

impl fmt::Debug for StreamMailbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamMailbox").field(&self.0.stream).finish()
    }
}

/// Whether asking again is the remedy.
fn is_outage(failure: &Failure) -> bool {
    matches!(failure.error(), Error::Timeout | Error::Connection)
}

impl Reader {
    /// Returns the state with at least one event in it.
    fn wait_for_events(self: &Arc<Self>, timeout: Option<Duration>) -> Outcome<Locked<'_, State>> {
        let mut deadline = None;
        let (mut is_out_of_time, mut late_rings) = (false, 0);
        loop {
            let mut state = self.state.lock();
            if state.is_closed {
                return Err(Error::Closed.into());
            } else if !self.generation.is_current() && self.stream.is_shared() {
                return Err(Error::Forked.into());
            } else if !state.events.is_empty() {
                return Ok(state);
            } else if let Some(failure) = state.failure.take() {
                return Err(failure);
            } else if state.is_due && !state.is_fetching {
                self.fetch(state);
                continue;
            } else if is_out_of_time {
                return Err(Error::Timeout.into());
            }
            let deadline = *deadline.get_or_insert_with(|| Deadline::after(timeout));
            let left = deadline.left().unwrap_or(Duration::MAX);
            if state.is_fetching || state.is_subscribing {
                // The answer wakes us, and the doorbell is looked at after that.
                if left.is_zero() {
                    return Err(Error::Timeout.into());
                }
                let parker = Parker::default();
                state.sleepers.push(parker.clone());
                drop(state);
                parker.sleep(deadline);
                self.state.lock().sleepers.retain(|other| !other.is(&parker));
                continue;
            }
            drop(state);
            match self.doorbell.receive_timeout(left.min(LONGEST_SLEEP)) {
                Ok(ring) => {
                    let mut state = self.state.lock();
                    match self.page_in(&ring, &state) {
                        Some(page) => state.accept(Ok(page)),
                        None => state.is_due = true,
                    }
                    late_rings += usize::from(left.is_zero());
                    if late_rings > 2 && state.events.is_empty() {
                        // A flood on the plain channel alone must not keep the caller past its time.
                        self.wake(state);
                        return Err(Error::Timeout.into());
                    }
                }
                Err(Error::Timeout) => is_out_of_time = left <= LONGEST_SLEEP,
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// A reader that has kept up finds the next message in its notice, and need not ask the store.
    fn page_in(&self, ring: &Message, state: &State) -> Option<Page> {
        let (Start::After(after), _) = state.cursor.request(PAGE) else { return None };
        if state.is_due || state.is_fetching || ring.channel() == &*self.stream.name {
            return None;
        }
        self.stream.streams.store.page_in_notice(ring.data(), after)
    }

    /// Asks the store for the next page. One fetch is under way at a time.
    fn fetch(self: &Arc<Self>, mut state: Locked<'_, State>) {
        state.is_due = false;
        (state.marks.asked, state.marks.passed) = (state.marks.made, state.marks.fetched);
        let (start, most) = state.cursor.request(PAGE);
        if !self.stream.streams.store.is_remote() {
            return state.accept(self.stream.page(start, most).wait());
        }
        state.is_fetching = true;
        drop(state);
        let reader = self.clone();
        self.stream.page(start, most).then(move |page| {
            let mut state = reader.state.lock();
            state.is_fetching = false;
            state.is_due |= page.as_ref().is_err_and(is_outage);
            let outcome = page.as_ref().map(drop).map_err(Failure::clone);
            state.accept(page);
            let when_ready = std::mem::take(&mut state.when_ready);
            reader.wake(state);
            when_ready.into_iter().for_each(|done| done(outcome.clone()));
        });
    }

    /// What is published before the server has the subscription rings no doorbell, so the reader reads again then.
    fn await_subscription(self: &Arc<Self>) {
        let reader = Arc::downgrade(self);
        let done = move |answer: Outcome<usize>| {
            let Some(reader) = reader.upgrade() else { return };
            let mut state = reader.state.lock();
            (state.is_subscribing, state.is_due) = (false, true);
            state.failure = state.failure.take().or(answer.err().filter(|failure| !is_outage(failure)));
            reader.wake(state);
        };
        self.doorbell.flush_then(Duration::MAX, Box::new(done));
    }

    /// Reads again if the store's newest message is not the one that it last told of.
    pub fn compare(&self, newest: Option<Position>) {
        let mut state = self.state.lock();
        if state.newest != Some(Ok(newest)) && !state.is_due {
            state.is_due = true;
            self.wake(state);
        }
    }

    /// Reads again if the doorbell may have missed something.
    pub fn recover_from_outage(self: &Arc<Self>) {
        let outages = self.doorbell.gaps();
        if std::mem::replace(&mut self.state.lock().outages, outages) != outages {
            self.await_subscription();
        }
    }

    pub fn close(&self) {
        self.doorbell.close();
        let mut state = self.state.lock();
        state.events = VecDeque::new();
        if !std::mem::replace(&mut state.is_closed, true) {
            self.wake(state);
        }
    }

    fn wake(&self, mut state: Locked<'_, State>) {
        let (sleepers, waker) =
            (std::mem::take(&mut state.sleepers), state.waker.clone().filter(|_| self.generation.is_current()));
        drop(state);
        sleepers.iter().for_each(Parker::wake);
        waker.inspect(Waker::wake_by_ref);
    }
}

impl State {
    fn accept(&mut self, page: Outcome<Page>) {
        self.newest = Some(page.as_ref().map(|page| page.newest).map_err(Failure::clone));
        if page.as_ref().map_or(true, |page| page.is_last) {
            self.marks.fetched = self.marks.asked;
        }
        match page {
            Ok(page) => {
                self.is_due |= !page.is_last;
                self.cursor.advance(page, &mut self.events);
            }
            Err(failure) if is_outage(&failure) => {}
            Err(failure) => self.failure = Some(failure),
        }
    }
}
