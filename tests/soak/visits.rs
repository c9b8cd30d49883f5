//! Visits: clients join and leave feeds that never pause, and are freed from anywhere.
//!
//! A visitor is owed every publish that starts after it has joined and ends before it leaves. Those
//! that overlap either moment may or may not reach it, and no others may.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use pubsub::{Broker, Client, Error, Freed, MailboxOptions, Overflow};

use crate::round::any_policy;
use crate::tally::{Tally, numbered};
use crate::{relay, subscribe, wait_until};

pub const FEEDS: usize = 2;
const PLACE: &str = "feed";

/// For each feed, twice the number of its finished publishes, plus one during a publish.
#[derive(Clone, Default)]
pub struct Feeds(Arc<[AtomicU64; FEEDS]>);

/// The feeds' clocks just before a call, and just after.
type Moment = [[u64; FEEDS]; 2];

impl Feeds {
    /// The first feed publishes directly, and the others from a callback.
    pub fn run(&self, feed: usize, broker: &Broker, over: &AtomicBool) {
        let channel = if feed == 0 { format!("{PLACE}/news") } else { format!("relay/{feed}") };
        let _relay = (feed > 0).then(|| relay(broker, &channel, PLACE));
        for number in (0..).take_while(|_| !over.load(Relaxed)) {
            self.0[feed].fetch_add(1, Acquire);
            broker.publish(&channel, numbered(feed, number)).unwrap();
            self.0[feed].fetch_add(1, Release);
            // Pauses, so that on few cores the others still run.
            if number % 64 == 0 {
                thread::sleep(Duration::from_micros(20));
            }
        }
    }

    /// Reading by a write orders it with the publisher's own, in both directions.
    fn clocks(&self) -> [u64; FEEDS] {
        self.0.each_ref().map(|clock| clock.fetch_add(0, AcqRel))
    }

    fn during(&self, call: impl FnOnce()) -> Moment {
        let before = self.clocks();
        call();
        [before, self.clocks()]
    }

    /// Waits for the publishes that are under way, and `more` of each feed.
    fn let_pass(&self, more: u64) {
        let then = self.clocks().map(|clock| clock.next_multiple_of(2) + 2 * more);
        wait_until("the feeds move on", || self.clocks().iter().zip(then).all(|(&now, then)| now >= then));
    }
}

fn check(tally: &Tally, dropped: u64, joined: Moment, left: Moment, was_cut_off: bool) {
    let case = || format!("{tally:?}, {dropped} dropped, joined {joined:?}, left {left:?}");
    let (mut least, mut most) = (0, 0);
    for feed in 0..FEEDS {
        let owed = joined[1][feed].div_ceil(2)..left[0][feed] / 2;
        let allowed = joined[0][feed] / 2..left[1][feed].div_ceil(2);
        let seen = tally.spans.get(&feed).cloned().unwrap_or(allowed.start..allowed.start);
        assert!(allowed.start <= seen.start && seen.end <= allowed.end, "{}", case());
        let has_all = owed.is_empty() || (seen.start <= owed.start && owed.end <= seen.end);
        assert!(has_all || dropped > 0, "{}", case());
        least += owed.end.saturating_sub(owed.start);
        most += allowed.end - allowed.start;
    }
    let (least, most_gaps) = if was_cut_off { (0, 0) } else { (least, dropped) };
    assert!((least..=most).contains(&(tally.received + dropped)) && tally.gaps() <= most_gaps, "{}", case());
}

pub fn pay(broker: &Broker, feeds: &Feeds, rng: &mut Rng) {
    let visit = if rng.bool() { with_callbacks } else { with_a_mailbox };
    if rng.u8(..4) == 0 {
        thread::scope(|scope| _ = scope.spawn(|| visit(broker, feeds, rng)));
    } else {
        visit(broker, feeds, rng);
    }
}

fn with_a_mailbox(broker: &Broker, feeds: &Feeds, rng: &mut Rng) {
    let policy = any_policy(rng);
    // Under `Block`, leaving is what lets the publishers go on.
    let options = MailboxOptions::new().max_messages(rng.usize(1..200)).overflow(policy).block_timeout(Duration::MAX);
    let is_realtime = matches!(policy, Overflow::DropOldest | Overflow::DropNewest) && rng.bool();
    let mailbox = broker.mailbox(if is_realtime { options.realtime(true).max_bytes(30_000) } else { options });
    let joined = feeds.during(|| subscribe(&mailbox, PLACE, rng));
    let mut tally = Tally::default();
    let messages = std::iter::from_fn(|| mailbox.receive().ok());
    messages.take(rng.usize(..100)).for_each(|message| tally.add(message.data()));

    let left = feeds.during(|| {
        if rng.bool() {
            // Each fails only if the mailbox has been cut off, which is checked below.
            let _ = (mailbox.unsubscribe_all(), mailbox.punsubscribe_all());
        }
        mailbox.close();
    });
    feeds.let_pass(0);
    std::iter::from_fn(|| mailbox.try_receive().ok()).for_each(|message| tally.add(message.data()));
    let was_cut_off = policy == Overflow::Disconnect && mailbox.dropped() > 0;
    assert_eq!(mailbox.try_receive().err(), Some(if was_cut_off { Error::Overflow } else { Error::Closed }));
    check(&tally, mailbox.dropped(), joined, left, was_cut_off);
}

#[derive(Default)]
struct Visitor {
    client: Mutex<Option<Client>>,
    tally: Mutex<Tally>,
    left: OnceLock<Moment>,
    is_destroyed: AtomicBool,
}

/// What a callback captures.
struct Captured(Arc<Visitor>);

impl Drop for Captured {
    fn drop(&mut self) {
        assert!(!self.0.is_destroyed.swap(true, Release), "a callback was destroyed twice");
    }
}

impl Visitor {
    /// Returns what freeing gave, if this call took the client and waited.
    fn leave(&self, feeds: &Feeds, wait: bool) -> Option<Freed> {
        let client = self.client.lock().unwrap().take()?;
        let mut freed = None;
        let left = feeds.during(|| if wait { freed = Some(client.free()) } else { client.free_nowait() });
        assert!(freed != Some(Freed::Done) || self.is_destroyed.load(Acquire), "free returned before destroying");
        self.left.set(left).unwrap();
        freed
    }
}

/// Each callback frees one of the party, perhaps itself. This thread frees those that are left.
fn with_callbacks(broker: &Broker, feeds: &Feeds, rng: &mut Rng) {
    let party: Vec<Arc<Visitor>> = (0..rng.u8(1..=3)).map(|_| Arc::default()).collect();
    let mut moments = Vec::new();
    for visitor in &party {
        let (own, victim, clocks) = (Captured(visitor.clone()), rng.choice(&party).unwrap().clone(), feeds.clone());
        let (after, wait, dawdles) = (rng.u64(1..150), rng.u8(..4) > 0, rng.bool());
        let client = broker.client(move |message| {
            let mut tally = own.0.tally.lock().unwrap();
            tally.add(message.data());
            let received = tally.received;
            drop(tally);
            if dawdles && received % 16 == 0 {
                thread::sleep(Duration::from_micros(20));
            }
            if received >= after {
                let freed = victim.leave(&clocks, wait);
                assert!(freed != Some(Freed::Done) || !Arc::ptr_eq(&victim, &own.0), "a running callback was freed");
            }
            assert!(!own.0.is_destroyed.load(Acquire), "a callback outlived its captures");
        });
        moments.push(feeds.during(|| subscribe(&client, PLACE, rng)));
        *visitor.client.lock().unwrap() = Some(client);
    }

    feeds.let_pass(rng.u64(..50));
    for visitor in &party {
        assert_ne!(visitor.leave(feeds, rng.u8(..4) > 0), Some(Freed::Deferred), "nothing stood in the way");
    }
    for (visitor, joined) in party.iter().zip(moments) {
        wait_until("the callback is destroyed", || visitor.is_destroyed.load(Acquire));
        let left = *visitor.left.wait();
        check(&visitor.tally.lock().unwrap(), 0, joined, left, false);
    }
}
