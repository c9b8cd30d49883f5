//! A server with a thread of its own.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::responder::{ReplyTo, Responder};
use super::wire;
use crate::sync::inherited::ThisProcess;
use crate::sync::{Deadline, Lock, Parker, Thread, teardown};
use crate::{Broker, Error, Failure, Freed, Mailbox, MailboxOptions, Message, OwnedMessage};

/// How long `serve` waits for a Redis server.
const TIME_TO_JOIN: Duration = Duration::from_secs(10);

/// One server of one channel, whose handler runs on a thread of its own.
///
/// Dropping it [closes](Self::close) it, and waits for the handler to return. It does not wait in that handler, nor if
/// that handler is itself waiting to free the caller's service or client.
#[must_use = "dropping a service stops it"]
pub struct Service {
    responder: Arc<Responder>,
    mailbox: Arc<Mailbox>,
    thread: ThisProcess<Lock<Option<JoinHandle<()>>>>,
    life: Arc<Life>,
}

/// How far a service's thread has come.
#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Starting,
    /// It has this thread index.
    Running(usize),
    /// It has dropped the handler.
    Ended,
}

/// The stage of a service's thread, and who waits for that to change.
#[derive(Default)]
struct Life(Lock<(Stage, Option<Parker>)>);

impl Life {
    fn enter(&self, stage: Stage) {
        let (_, waiter) = std::mem::replace(&mut *self.0.lock(), (stage, None));
        waiter.inspect(Parker::wake);
    }

    /// Waits until the thread has ended, unless that thread is waiting for this one.
    fn wait_for_end(&self) -> Freed {
        loop {
            let (parker, mut state) = (Parker::default(), self.0.lock());
            state.1 = Some(parker.clone());
            let stage = state.0;
            drop(state);
            match stage {
                Stage::Starting => parker.sleep(Deadline::NEVER),
                Stage::Running(thread) => return teardown::wait_for_thread(thread, &parker),
                Stage::Ended => return Freed::Done,
            }
        }
    }
}

/// Marks the end of a service's thread, even after a panic.
struct Ending(Arc<Life>);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.enter(Stage::Ended);
    }
}

impl Broker {
    /// Answers the requests to `channel` with what `handler` returns. Its error, or its panic, is the requester's
    /// [`Error::Remote`]. Requesters everywhere can see the server when this returns.
    ///
    /// The servers of a channel share its requests as a group does, in any process. Each handler runs on a thread of
    /// its own, so it may make requests too. With [`echo(false)`](MailboxOptions::echo), the server gets none of this
    /// broker's own requests.
    pub fn serve<R: AsRef<[u8]>, E: Display>(
        &self,
        channel: impl AsRef<[u8]>,
        options: MailboxOptions,
        mut handler: impl FnMut(&Message) -> Result<R, E> + Send + 'static,
    ) -> Result<Service, Failure> {
        self.serve_with(channel, options, move |responder, message, to| {
            // If it cannot be sent, the requester is told why or has gone.
            let _ = match handler(&message) {
                Ok(reply) => responder.reply(to, reply.as_ref()),
                Err(error) => responder.fail(to, &error.to_string()),
            };
        })
    }

    /// Like [`serve`](Self::serve), but the handler answers by itself, at once or later and from any thread. It can
    /// answer with a loan.
    pub fn serve_with(
        &self,
        channel: impl AsRef<[u8]>,
        options: MailboxOptions,
        handler: impl FnMut(&Arc<Responder>, OwnedMessage, ReplyTo) + Send + 'static,
    ) -> Result<Service, Failure> {
        if let Some(problem) = options.problem() {
            return Err(Failure::new(Error::Invalid, problem));
        }
        let mailbox = Arc::new(self.try_mailbox(options)?);
        let responder = Arc::new(mailbox.serve(channel)?);
        responder.0.promise_to_finish();
        let life = Arc::<Life>::default();
        let (own, ending) = ((responder.clone(), mailbox.clone()), Ending(life.clone()));
        let thread = crate::sys::spawn("pubsub-serve", move || {
            ending.0.enter(Stage::Running(Thread::current().index()));
            work(&own.0, &own.1, handler);
            drop(ending);
        });
        let thread = ThisProcess::new(Lock::new(Some(thread.map_err(|_| Error::System)?)));
        let service = Service { responder, mailbox, thread, life };
        service.responder.flush(TIME_TO_JOIN).map(|()| service)
    }
}

fn work(
    responder: &Arc<Responder>,
    mailbox: &Mailbox,
    mut handler: impl FnMut(&Arc<Responder>, OwnedMessage, ReplyTo),
) {
    responder.bind_to_this_thread();
    while let Ok(message) = mailbox.receive() {
        let Some(to) = responder.accept(&message).map(|request| request.reply_to) else { continue };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| handler(responder, wire::opened(message), to))) {
            let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            // It may have answered first.
            let _ = responder.fail(to, text.unwrap_or("the handler panicked"));
        }
    }
    responder.0.finish();
}

impl Service {
    /// Takes no more requests, and does not wait. It finishes those that it has begun, and hands the rest back to the
    /// other servers.
    pub fn close(&self) {
        self.responder.stop();
        self.mailbox.close();
    }

    /// What answers this server's requests.
    pub fn responder(&self) -> &Arc<Responder> {
        &self.responder
    }

    /// Closes it, and leaves its thread to end by itself. It is for a caller who holds a lock that the handler takes.
    pub fn free_nowait(self) {
        drop(self.take_thread());
    }

    fn take_thread(&self) -> Option<JoinHandle<()>> {
        self.thread.get().ok()?.lock().take()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.close();
        let other = self.take_thread().filter(|thread| thread.thread().id() != std::thread::current().id());
        if let Some(thread) = other.filter(|_| self.life.wait_for_end() == Freed::Done) {
            // A handler's panic has been caught, and any other has been printed.
            drop(thread.join());
        }
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Service").field(&self.responder).finish()
    }
}
