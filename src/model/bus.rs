//! The words by which two members of a bus keep in step: taking chunks back, waking, and joining.
//!
//! Cells stand in for chunks, and plain atomics for the ring of spans and for the words of a member file.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;

use super::check::{check, check_both_fences, spawn};
use super::fixtures::Alarm;
use crate::net::words::{Attention, Doorbell, FeedWords, Standing, Wake};
use crate::sync::biased::BiasedLock;
use crate::sync::primitives::atomic::AtomicU64;
use crate::sync::primitives::{can_fence_all_threads, fence_all_threads};

/// A feed whose span 0 lies in the chunk at page 0.
#[derive(Default)]
struct Feed {
    words: FeedWords,
    chunk: UnsafeCell<u64>,
    /// The ring's first place, which holds the number of its span, and the same place in a second ring.
    rings: [AtomicU64; 2],
    committed: AtomicU64,
    writer: Doorbell,
    reader: Attention,
    socket: Alarm,
    futex: Alarm,
}

// SAFETY: loom checks each use of the cell.
unsafe impl Sync for Feed {}

impl Feed {
    fn fill(&self, value: u64) {
        // SAFETY: loom checks that no read races with this.
        self.chunk.with_mut(|chunk| unsafe { *chunk = value });
    }

    fn read(&self) -> u64 {
        // SAFETY: loom checks that no write races with this.
        self.chunk.with(|chunk| unsafe { *chunk })
    }

    /// Commits a message to the open span, and returns how it woke the reader, if it did.
    fn publish(&self, count: u64, is_hasty: bool) -> Option<Wake> {
        self.committed.store(count, Release);
        let wake = (self.writer.has_parked(is_hasty) && self.words.unpark()).then(|| self.reader.call(1));
        match wake {
            Some(Wake::Thread) => self.socket.0.wake(),
            Some(Wake::Receiver) => self.futex.0.wake(),
            Some(Wake::Nobody) | None => {}
        }
        wake
    }

    /// Parks the feed if it is watched or has become ready, and returns how many messages it has.
    fn park(&self, is_watched: &mut bool, taken: u64) -> u64 {
        *is_watched |= self.reader.take_ready() != 0;
        if !*is_watched {
            return taken;
        }
        self.words.park(&self.writer, || _ = fence_all_threads());
        let committed = self.committed.load(Acquire);
        *is_watched = committed > taken;
        committed
    }
}

fn watched_feed() -> Arc<Feed> {
    let feed = Arc::<Feed>::default();
    assert!(feed.words.unpark());
    feed
}

#[test]
fn a_chunk_that_is_taken_back_is_either_kept_for_its_reader_or_never_read() {
    check(3, &[(true, true), (true, false), (false, true), (false, false)], || {
        let feed = Arc::<Feed>::default();
        let own = feed.clone();
        let writer = spawn(move || (!own.words.take_back(1).contains(&1)).then(|| own.fill(1)).is_some());
        let is_read = feed.words.lease(0, 0, 0);
        if is_read {
            assert_eq!(feed.read(), 0, "the chunk was reused");
            feed.words.release(0);
        }
        (is_read, writer.join().unwrap())
    });
}

#[test]
fn a_span_is_seen_only_with_its_records() {
    check(3, &[false, true], || {
        let feed = Arc::<Feed>::default();
        let own = feed.clone();
        let writer = spawn(move || {
            own.fill(1);
            own.words.announce(1, false);
        });
        let is_seen = feed.words.progress_of(0).0;
        assert!(!is_seen || feed.read() == 1);
        writer.join().unwrap();
        is_seen
    });
}

#[test]
fn a_place_in_the_ring_that_has_been_reused_is_not_believed() {
    check(3, &[None, Some(0)], || {
        let feed = Arc::<Feed>::default();
        let own = feed.clone();
        let writer = spawn(move || {
            own.words.move_ring(1);
            own.rings[0].store(99, Relaxed);
            own.words.take_back(1);
            own.rings[1].store(128, Relaxed);
        });
        let span = feed.words.read_span(0, |ring| feed.rings[ring as usize].load(Relaxed));
        writer.join().unwrap();
        span
    });
}

#[test]
fn the_thread_of_a_member_that_parks_gets_each_message() {
    check(3, &[0, 1, 2], || {
        let feed = watched_feed();
        let own = feed.clone();
        let reader = spawn(move || {
            let (mut is_watched, mut taken) = (true, 0);
            while taken < 2 {
                taken = own.park(&mut is_watched, taken);
                if !is_watched {
                    own.socket.wait();
                }
            }
        });
        let wake_ups = (1..=2).filter_map(|count| feed.publish(count, false)).count();
        reader.join().unwrap();
        wake_ups
    });
}

#[test]
fn a_reader_that_parks_while_its_writer_becomes_hasty_gets_the_message() {
    check(3, &[None, Some(Wake::Thread)], || {
        let (feed, mut is_watched) = (watched_feed(), can_fence_all_threads());
        let own = feed.clone();
        let reader = spawn(move || {
            while own.park(&mut is_watched, 0) == 0 {
                own.socket.wait();
            }
        });
        feed.writer.set_hasty(true);
        let wake = feed.publish(1, true);
        reader.join().unwrap();
        wake
    });
}

#[test]
fn the_writers_lock_keeps_its_favourite_and_another_thread_apart() {
    fn add_one(lock: &BiasedLock<UnsafeCell<u64>>, thread: usize) -> u64 {
        // SAFETY: each thread has its own index, and loom checks each use of the cell.
        unsafe { lock.lock(thread).with_mut(|count| std::mem::replace(&mut *count, *count + 1)) }
    }
    check_both_fences(3, &[2, 3], || {
        let lock = Arc::new(BiasedLock::new(UnsafeCell::new(0)));
        (0..2).for_each(|_| _ = add_one(&lock, 0));
        let own = lock.clone();
        let other = spawn(move || add_one(&own, 1));
        let before = add_one(&lock, 0);
        assert_eq!(before + other.join().unwrap(), 5);
        before
    });
}

#[test]
fn a_shortcut_is_not_taken_while_or_after_another_thread_ends_it() {
    check(3, &[0, 1], || {
        // Whether it is lent, and how many messages it has had.
        let lock = Arc::new(BiasedLock::new(UnsafeCell::new((false, 0))));
        let own = lock.clone();
        // SAFETY: each thread has its own index, and loom checks each use of the cell.
        unsafe {
            lock.lock_and_favour(0).expect("threads can be fenced").with_mut(|loan| (*loan).0 = true);
            let other = spawn(move || own.lock(1).with_mut(|loan| std::mem::take(&mut *loan).1));
            let publish = |loan: *mut (bool, u64)| (*loan).0.then(|| (*loan).1 += 1);
            let is_sent = lock.lock_if_favoured(0).and_then(|loan| loan.with_mut(publish)).is_some();
            assert_eq!(other.join().unwrap(), u64::from(is_sent));
            u64::from(is_sent)
        }
    });
}

#[test]
fn a_receiver_that_stops_looking_and_sleeps_is_woken() {
    check(3, &[Some(Wake::Nobody), Some(Wake::Receiver)], || {
        let (feed, mut is_watched) = (watched_feed(), true);
        feed.park(&mut is_watched, 0);
        feed.reader.attend(0, Attention::RECEIVER_LOOKS);
        let own = feed.clone();
        let receiver = spawn(move || {
            own.reader.attend(Attention::RECEIVER_LOOKS, Attention::RECEIVER_SLEEPS);
            while own.park(&mut is_watched, 0) == 0 {
                own.futex.wait();
            }
        });
        let wake = feed.publish(1, false);
        receiver.join().unwrap();
        wake
    });
}

#[test]
fn a_writer_that_waits_for_room_is_woken() {
    check(3, &[false, true], || {
        let feed = Arc::<Feed>::default();
        let own = feed.clone();
        let reader = spawn(move || own.words.set_taken(1).then(|| own.socket.0.wake()));
        let has_room = feed.words.wait_for(1);
        if !has_room {
            feed.socket.wait();
        }
        reader.join().unwrap();
        has_room
    });
}

#[test]
fn a_new_subscription_gets_exactly_the_spans_that_were_written_once_it_was_known() {
    check(3, &[false, true], || {
        let feed = Arc::<Feed>::default();
        feed.words.announce(1, false);
        let own = feed.clone();
        let writer = spawn(move || {
            own.words.note_learnt(200, 1);
            own.words.announce(2, false);
        });
        assert!(!feed.words.had_learnt(128, 0), "an older span is delivered");
        let is_seen = feed.words.progress_of(1).0;
        assert!(!is_seen || feed.words.had_learnt(128, 1), "a newer span is passed over");
        writer.join().unwrap();
        is_seen
    });
}

#[test]
fn a_reader_that_is_woken_for_a_dormant_feed_finds_it_roused() {
    check(3, &[false, true], || {
        let feed = watched_feed();
        let own = feed.clone();
        let writer = spawn(move || own.words.rouse().then(|| own.reader.call(1)).is_some());
        feed.words.make_dormant(1, 0);
        let is_called = feed.reader.take_ready() != 0;
        assert!(!is_called || feed.words.dormant_bounds().is_none(), "the feed stays dormant");
        writer.join().unwrap()
    });
}

/// A subscriber and a publisher who are meeting.
#[derive(Default)]
struct Meeting {
    /// The subscriber's file: how many subscriptions it lists, and its knock.
    subscriptions: AtomicU64,
    knock: AtomicU64,
    subscriber: Standing,
    publisher: Standing,
    doorbells: [Doorbell; 2],
}

impl Meeting {
    /// What the publisher has read of the file: the count of changes then, and the subscriptions.
    fn read_file(&self) -> (u64, u64) {
        (self.subscriber.changes(), self.subscriptions.load(Relaxed))
    }

    /// The next publish must know of the subscription. Returns whether the first reading did.
    fn publish(&self, (changes, first): (u64, u64)) -> bool {
        let has_news = self.doorbells[1].has_rung() && self.subscriber.changes() != changes;
        assert!(first == 1 || (has_news && self.read_file().1 == 1), "the subscription was missed");
        first == 1
    }
}

#[test]
fn a_newcomer_learns_of_a_subscription_that_is_made_while_it_knocks() {
    check(3, &[false, true], || {
        let meeting = Arc::<Meeting>::default();
        let own = meeting.clone();
        let subscriber = spawn(move || {
            own.subscriptions.store(1, Relaxed);
            Standing::note_changes(std::iter::empty());
            if own.knock.load(Acquire) != 0 {
                own.subscriber.answer(&own.doorbells[1]);
            }
        });
        meeting.knock.store(1, Relaxed);
        let first = meeting.read_file();
        subscriber.join().unwrap();
        meeting.publish(first)
    });
}

#[test]
fn a_member_learns_of_a_newcomers_subscription_that_is_made_while_it_answers() {
    check(3, &[false, true], || {
        let meeting = Arc::<Meeting>::default();
        let own = meeting.clone();
        let subscriber = spawn(move || {
            own.subscriptions.store(1, Relaxed);
            Standing::note_changes([&own.subscriber].into_iter());
            if own.publisher.has_said(Standing::ANSWERED) {
                own.doorbells[1].ring(Doorbell::SUBSCRIPTIONS);
            }
        });
        meeting.publisher.answer(&meeting.doorbells[0]);
        let first = meeting.read_file();
        subscriber.join().unwrap();
        meeting.publish(first)
    });
}
