//! The bus's thread. It keeps the mesh, reads the feeds when no receiver does, and gives memory back.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::flush::Flush;
use super::readers::Readers;
use super::state::State;
use crate::broker::BrokerState;
use crate::broker::transport::{Answer, Completion};
use crate::sync::{Lock, Thread};
use crate::{Error, Failure, sys};

const CARE_EVERY: Duration = Duration::from_millis(250);
/// A wait costs some time for each socket, and a newcomer's hello comes just after its dial. So the thread waits this
/// long for the hello alone, before it waits for the members too.
const HELLO_WAIT: Duration = Duration::from_millis(1);
/// A program that becomes a daemon closes descriptors just after it forks. A descriptor that is closed between our
/// check and our use of it could be the program's own by then. So the thread does nothing for this long after a fork,
/// and after finding its descriptors closed.
pub(super) const KEEP_STILL: Duration = Duration::from_millis(50);

/// Flushes whose callers do not wait. `None` once the thread has ended.
pub(super) type Flushes = Lock<Option<Vec<(Flush, Completion)>>>;

pub(super) struct BusThread {
    pub state: Arc<State>,
    pub readers: Arc<Readers>,
    pub flushes: Arc<Flushes>,
    pub broker: Weak<BrokerState>,
}

impl BusThread {
    pub fn run(self, pause: Duration) {
        std::thread::sleep(pause);
        if self.serve().is_some() {
            return;
        }
        let (state, broker) = (self.state.clone(), self.broker.clone());
        let text = format!("the program has closed the descriptors of {}, so it joins that again", state.url());
        state.report(Failure::new(Error::Connection, text));
        state.is_replaced.store(true, Release);
        drop(self);
        std::thread::sleep(KEEP_STILL);
        if let Some(broker) = broker.upgrade().filter(|broker| broker.add_handle_if_open()) {
            if let Err(failure) = broker.rejoin() {
                broker.on_error.report(&failure, None);
            }
            broker.drop_handle();
        }
    }

    /// Runs until this member is closed. Returns `None` if the host has closed its descriptors.
    fn serve(&self) -> Option<()> {
        let (state, mut fds) = (&self.state, Vec::new());
        let (alarm, mut watch_until, mut care_at) = (state.alarm_fd()?, None, None);
        let (mut recall_at, mut had_strangers) = (None, false);
        loop {
            state.begin_round();
            if state.is_closed.load(Acquire) {
                return Some(());
            } else if state.is_replaced.load(Acquire) {
                return None;
            }
            let now = Instant::now();
            let pause = self.readers.serve(&mut watch_until, now);
            if care_at.take_if(|at| *at <= now).is_some() {
                self.care();
            }
            if state.needs_care.load(Relaxed) {
                care_at.get_or_insert(now + CARE_EVERY);
            }
            if state.wants_haste.load(Relaxed) && state.wants_haste.swap(false, Relaxed) {
                state.may_hasten.store(sys::let_other_processes_fence(), Release);
            }
            state.review_holds(now);
            if state.control.groups.take_question() {
                self.broker.upgrade().inspect(|broker| broker.show_progress());
            }
            let for_groups = state.serve_groups(&mut recall_at, now);
            fds.clear();
            fds.push(alarm);
            let (timer, awaits_hello) = state.with_mesh(|mesh| {
                let timer = mesh.run_timers(state, now);
                let awaits_hello = !std::mem::replace(&mut had_strangers, mesh.has_strangers()) && had_strangers;
                mesh.list_descriptors(&mut fds, !awaits_hello);
                (timer, awaits_hello)
            })?;
            let pauses = timer.into_iter().chain(care_at).chain(for_groups).map(|at| at.saturating_duration_since(now));
            let timeout =
                pauses.chain(pause).chain(self.answer_flushes()).chain(awaits_hello.then_some(HELLO_WAIT)).min();
            let timeout = if state.end_round() { timeout } else { Some(Duration::ZERO) };
            let readable = sys::local::wait_for_input(&fds, timeout);
            if !state.wake_up(readable[0]) {
                return None;
            }
            fds.iter()
                .zip(readable)
                .skip(1)
                .filter(|&(_, is_readable)| is_readable)
                .try_for_each(|(&fd, _)| self.hear(fd))?;
        }
    }

    fn hear(&self, fd: RawFd) -> Option<()> {
        let state = &self.state;
        let bit = state.with_mesh(|mesh| (!mesh.has_lost(fd)).then(|| mesh.hear(state, fd)))??;
        if bit != 0 {
            // A byte on the socket does not say why it was sent. A writer that we have not answered has no other way to
            // announce messages.
            state.control.attention.set_ready(bit);
            state.needs_care.store(true, Relaxed);
            if let Some(((asker, question), broker)) = state.take_question(fd).zip(self.broker.upgrade()) {
                crate::peers::answer(&broker, asker.0, question);
            }
        }
        state.wake_waiters();
        Some(())
    }

    fn care(&self) {
        let state = &self.state;
        state.needs_care.store(false, Relaxed);
        // A member that has left may have left streams to expire.
        self.broker.upgrade().inspect(|broker| crate::stream::look_after_streams(broker));
        let cared =
            state.lock_writer(&Thread::current()).as_mut().map(|writer| (writer.care(state), writer.memory.clone()));
        let Some((reports, memory)) = cared else { return };
        reports.into_iter().for_each(|failure| state.report(failure));
        if memory.trim() | state.with_mesh(|mesh| mesh.catch_up_journal(state).is_err()).unwrap_or(false) {
            state.needs_care.store(true, Relaxed);
        }
    }

    /// Says how long the flushes that are not answered yet can be left.
    fn answer_flushes(&self) -> Option<Duration> {
        let mut waiting = std::mem::take(self.flushes.lock().as_mut()?).into_iter().peekable();
        waiting.peek()?;
        let (mut pause, mut unanswered) = (None::<Duration>, Vec::new());
        for (mut flush, done) in waiting {
            match flush.poll(&self.state, true) {
                Ok(answer) => self.answer(done, answer),
                Err(own) => {
                    pause = Some(pause.map_or(own, |pause| pause.min(own)));
                    unanswered.push((flush, done));
                }
            }
        }
        self.flushes.lock().as_mut()?.splice(..0, unanswered);
        pause
    }

    fn answer(&self, done: Completion, answer: Answer) {
        let notices = self.state.notices.lock().clone();
        notices.expect("they go only with this thread").answer(done, answer);
    }
}

impl Drop for BusThread {
    /// Leaves the bus, and lets go of every descriptor. Also after a panic, nobody is left waiting.
    fn drop(&mut self) {
        let state = &self.state;
        if std::thread::panicking() {
            let text = format!("this member has left {} for good: its thread panicked", state.url());
            state.report(Failure::new(Error::Panic, text));
        }
        state.is_closed.store(true, Release);
        let writer = state.lock_writer(&Thread::current()).take();
        writer.and_then(|writer| writer.leave(state)).into_iter().for_each(|failure| state.report(failure));
        self.readers.close();
        state.forget_publishers();
        let mesh = state.mesh.lock().take();
        drop(mesh);
        let flushes = self.flushes.lock().take();
        flushes.into_iter().flatten().for_each(|(_, done)| self.answer(done, Err(Error::Closed.into())));
        state.wake_waiters();
        state.close_alarm();
        let notices = state.notices.lock().take();
        drop(notices);
    }
}
