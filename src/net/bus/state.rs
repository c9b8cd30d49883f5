//! What a member's publishers, its readers and its thread share.
//!
//! Invariant: the writer's and the readers' locks come before the mesh's, and nobody waits for either under a [`Lock`].
//! They are not `Lock`s themselves, because a forked child never takes them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::Waker;

use super::connection::Connection;
use super::directory::Directory;
use super::group::Groups;
use super::mesh::Mesh;
use super::protocol::{Control, Fault, MemberId, mix};
use super::view::Shared;
use super::writer::Writer;
use crate::message::shortcut::Shortcut;
use crate::net::notices::Notices;
use crate::net::words::Doorbell;
use crate::sync::biased::{BiasedGuard, BiasedLock};
use crate::sync::fork::{ForkGeneration, ForkGuard};
use crate::sync::inherited::CloseOnFork;
use crate::sync::{CachePadded, Lock, Thread};
use crate::sys::{AboveStdio, Waits, local};
use crate::{Error, Failure};

/// Wakes the bus's thread. It is a pair of sockets, because we can check that a socket is still ours, and not a
/// descriptor that the program has opened with the same number.
struct Alarm {
    ends: [CloseOnFork<UnixStream>; 2],
    is_raised: bool,
    /// While the thread is awake it needs no system call: it looks at `is_raised` before it sleeps.
    is_awake: bool,
}

/// Each `Option` is `None` once this member has left.
pub(super) struct State {
    pub id: MemberId,
    pub directory: Directory,
    pub control: Shared<Control>,
    pub waits: Waits,
    writer: CachePadded<BiasedLock<Option<Writer>>>,
    pub shortcut: Arc<Shortcut>,
    pub mesh: CachePadded<Lock<Option<Mesh>>>,
    pub groups: Groups,
    /// The publishers and flushes that wait for another member.
    pub waiters: Lock<Vec<Waker>>,
    pub notices: Lock<Option<Notices>>,
    alarm: Lock<Option<Alarm>>,
    /// For the readers: members have come or gone, and every client may have missed messages.
    pub have_members_changed: AtomicBool,
    pub has_gap: AtomicBool,
    /// Whether a feed is [dormant](super::dormant). Clearing it asks the next thread that reads to rouse the feed.
    pub has_dormant_feed: AtomicBool,
    /// The address of the subscription that was made last.
    pub newest_subscription: AtomicUsize,
    pub needs_care: AtomicBool,
    /// The writer is sending a stream, and wants to leave out its fences. The bus's thread sets `may_hasten` once it
    /// has arranged for readers to fence this process, which takes the system some milliseconds.
    pub wants_haste: AtomicBool,
    pub may_hasten: AtomicBool,
    pub has_published: AtomicBool,
    pub is_closed: AtomicBool,
    /// This member has left because the host closed its descriptors, and another is to take its place.
    pub is_replaced: AtomicBool,
    words_given: AtomicU64,
    made_in: ForkGeneration,
}

impl State {
    pub fn new(
        id: MemberId,
        directory: Directory,
        control: Shared<Control>,
        notices: Notices,
        shortcut: Arc<Shortcut>,
    ) -> io::Result<Arc<Self>> {
        let waits = Waits::new(true);
        let _guards = (ForkGuard::enter(), AboveStdio::enter());
        let [heard, raised] =
            <[_; 2]>::from(UnixStream::pair()?).map(|end| CloseOnFork::new(|| end.set_nonblocking(true).map(|()| end)));
        let (alarm, notices) = (
            Lock::new(Some(Alarm { ends: [heard?, raised?], is_raised: false, is_awake: true })),
            Lock::new(Some(notices)),
        );
        let writer = CachePadded(BiasedLock::new(None));
        let (mesh, waiters, words_given, made_in) = Default::default();
        let [have_members_changed, has_gap, needs_care, is_closed, is_replaced, wants_haste, may_hasten, has_published] =
            Default::default();
        Ok(Arc::new(Self {
            id,
            directory,
            control,
            waits,
            writer,
            shortcut,
            mesh,
            groups: Groups::default(),
            waiters,
            notices,
            alarm,
            have_members_changed,
            has_gap,
            has_dormant_feed: false.into(),
            newest_subscription: 0.into(),
            needs_care,
            is_closed,
            is_replaced,
            wants_haste,
            may_hasten,
            has_published,
            words_given,
            made_in,
        }))
    }

    /// The bus's URL, for reports.
    pub fn url(&self) -> &str {
        &self.directory.url
    }

    pub fn is_in_this_process(&self) -> bool {
        self.made_in.is_current()
    }

    /// A word that nobody has written before.
    pub fn unique_word(&self) -> u64 {
        mix(self.id.0.wrapping_add(self.words_given.fetch_add(1, Relaxed))) | 1
    }

    /// Nothing that runs under the writer's lock takes it again.
    #[inline(always)]
    pub fn lock_writer<'a>(&'a self, thread: &'a Thread) -> BiasedGuard<'a, Option<Writer>> {
        // SAFETY: the guard borrows the thread's index, and the writer calls no user code.
        let mut guard = unsafe { self.writer.lock(thread.index()) };
        if let Some(writer) = guard.as_mut().filter(|writer| writer.lent.is_some()) {
            writer.end_shortcut(self);
        }
        guard
    }

    pub fn with_mesh<R>(&self, work: impl FnOnce(&mut Mesh) -> R) -> Option<R> {
        self.mesh.lock().as_mut().map(work)
    }

    pub fn give_up(&self, connection: &Connection, fault: Fault) {
        self.with_mesh(|mesh| mesh.give_up(self, connection, fault));
    }

    /// Tells the writer, the readers and the thread that the connections have changed.
    pub fn note_members(&self) {
        self.control.doorbell.ring(Doorbell::MEMBERS);
        self.have_members_changed.store(true, Release);
        self.wake_thread();
    }

    pub fn report(&self, failure: Failure) {
        self.notices.lock().as_ref().inspect(|notices| notices.failure(failure));
    }

    /// Tells every client and the error hook of messages that nobody here can count.
    pub fn lose(&self, error: Error, text: String) {
        self.has_gap.store(true, SeqCst);
        self.note_members();
        self.report(Failure::new(error, text));
    }

    /// Has the thread see to the writer and its memory before long.
    #[inline]
    pub fn ask_for_care(&self) {
        if !self.needs_care.load(Relaxed) && !self.needs_care.swap(true, AcqRel) {
            self.wake_thread();
        }
    }

    /// Notes that the host has closed this member's descriptors. The next call, or the thread, joins again.
    #[cold]
    pub fn replace(&self) {
        self.is_replaced.store(true, Release);
        // Ringing the doorbell stops the shortcut.
        self.control.doorbell.ring(Doorbell::MEMBERS);
        self.wake_thread();
    }

    /// Returns whether the thread is sure to wake.
    pub fn wake_thread(&self) -> bool {
        let mut alarm = self.alarm.lock();
        let Some(Alarm { ends: [_, end], is_raised, is_awake }) = &mut *alarm else { return true };
        *is_raised =
            *is_raised || *is_awake || end.checked().and_then(|end| local::send(end.as_fd(), &[0], &[])).is_ok();
        // If the program has closed the alarm, dialling our own listener still wakes the thread: the system keeps that
        // socket open while the thread waits on it.
        *is_raised || self.directory.ring(self.id)
    }

    /// What the thread waits on, unless the host has closed it.
    pub fn alarm_fd(&self) -> Option<RawFd> {
        self.alarm.lock().as_ref().filter(|alarm| alarm.ends[0].is_ours()).map(|alarm| alarm.ends[0].as_raw_fd())
    }

    /// The thread is about to look at everything, so that earlier calls to wake it are answered.
    pub fn begin_round(&self) {
        self.alarm.lock().iter_mut().for_each(|alarm| (alarm.is_raised, alarm.is_awake) = (false, true));
    }

    /// Returns false if the thread has been woken during its round, and must not sleep.
    pub fn end_round(&self) -> bool {
        self.alarm.lock().as_mut().is_some_and(|alarm| {
            alarm.is_awake = alarm.is_raised;
            !alarm.is_raised
        })
    }

    /// Notes that the thread is awake, and takes what has woken it. Returns false if the host has closed either end.
    pub fn wake_up(&self, is_readable: bool) -> bool {
        let mut alarm = self.alarm.lock();
        let Some(Alarm { ends: [end, _], is_awake, .. }) = &mut *alarm else { return false };
        *is_awake = true;
        !is_readable || !matches!(end.checked().map(|end| io::Read::read(&mut &*end, &mut [0; 8])), Err(_) | Ok(Ok(0)))
    }

    pub fn close_alarm(&self) {
        self.alarm.lock().take();
    }

    pub fn wake_waiters(&self) {
        let waiters = std::mem::take(&mut *self.waiters.lock());
        waiters.into_iter().for_each(Waker::wake);
    }
}
