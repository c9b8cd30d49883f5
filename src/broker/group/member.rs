//! A client that is in a group, and how it takes the group's messages.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::SystemTime;

use super::{Purpose, Want, made_once};
use crate::broker::hook::Hook;
use crate::broker::{BrokerState, ClientState, Origin, PublishCall, Subscription};
use crate::log::{Queued, group_name};
use crate::message::{Envelope, Gap, Records};
use crate::routes::Subscriber;
use crate::sync::primitives::tick;
use crate::sync::{Lock, Thread};
use crate::{Error, Failure, Overflow, Result};

/// While a member goes on hearing of losses in other processes, it says so this often, in milliseconds.
const REPORT_EVERY: u64 = 10_000;

/// Hears of each payload as it becomes a member's. It runs under a lock.
pub(crate) type TakenFn = dyn Fn(&[u8]) + Send + Sync;

pub(crate) struct Membership {
    /// It is 0 until the client joins, and then never changes.
    pub(super) group: AtomicU64,
    pub serial: u64,
    pub(super) this: Weak<ClientState>,
    made_at: u64,
    /// How many threads wait in its mailbox. Each is sure to come for a message.
    pub(super) waiting: AtomicU32,
    /// Whether the member is listed as idle. It changes under the groups' lock.
    pub(super) is_idle: AtomicBool,
    /// Whether the member's last take got several messages, and emptied their line.
    pub(super) has_caught_up: AtomicBool,
    /// The broker that published what it holds.
    pub(super) origin: AtomicU64,
    /// The stamp of the last message that the member has taken.
    pub(super) stamp: AtomicU64,
    /// While somebody waits for the callbacks up to a position: that position, and when the wait began.
    pub(super) awaited: Lock<Option<(u64, u64)>>,
    /// Its subscriptions that have ended, until what it holds for them has been handed back.
    pub(super) ended: Lock<Vec<Arc<Subscription>>>,
    /// How many messages it had yet to begin when it last took some, or showed its progress.
    held: AtomicUsize,
    next_report: AtomicU64,
    on_taken: (AtomicBool, Hook<TakenFn>),
}

/// Nanoseconds since 1970, which mean the same in every process.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

impl Membership {
    pub fn group(&self) -> u64 {
        self.group.load(Relaxed)
    }

    pub(super) fn client(&self) -> Arc<ClientState> {
        self.this.upgrade().expect("it is reached through its client")
    }

    fn tell_of_taking(&self, records: &Records) {
        if let Some(hook) = self.on_taken.0.load(Relaxed).then(|| self.on_taken.1.get()).flatten() {
            records.iter().for_each(|record| hook(record.envelope.data));
        }
    }

    pub(in crate::broker) fn forget_other_threads(&self) {
        self.waiting.store(0, Relaxed);
    }
}

impl ClientState {
    pub(super) fn membership(self: &Arc<Self>) -> &Membership {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        made_once(&self.membership, || {
            let (group, waiting, is_idle, has_caught_up, origin, stamp, awaited, ended, next_report) =
                Default::default();
            Membership {
                group,
                serial: SERIALS.fetch_add(1, Relaxed),
                this: Arc::downgrade(self),
                made_at: now(),
                waiting,
                is_idle,
                has_caught_up,
                origin,
                stamp,
                awaited,
                ended,
                held: 0.into(),
                next_report,
                on_taken: (false.into(), Hook::new()),
            }
        })
    }

    #[inline(always)]
    pub fn member(&self) -> Option<&Membership> {
        self.membership.get().map(|member| &**member).filter(|member| member.group() != 0)
    }

    pub fn group(&self) -> Option<u64> {
        self.member().map(Membership::group)
    }

    pub fn set_on_taken(self: &Arc<Self>, hook: Option<Arc<TakenFn>>) {
        let (is_set, own) = &self.membership().on_taken;
        is_set.store(hook.is_some(), Relaxed);
        own.set(hook);
    }
}

impl BrokerState {
    /// Fetches messages for a member whose reader has found its cursor empty. Returns whether the cursor has anything
    /// new.
    pub(in crate::broker) fn fetch_for(&self, member: &Membership) -> bool {
        match self.dealer() {
            Some(dealer) => dealer.ready(&member.client()),
            None => return self.ask_lines(member, Purpose::Take),
        }
        false
    }

    /// Brings a member's losses up to date.
    pub fn settle_member(&self, client: &ClientState) {
        client.member().inspect(|member| _ = self.ask_lines(member, Purpose::Settle));
    }

    /// How many of its group's messages wait that a member could take. It never waits.
    pub fn waiting_for_group(&self, client: &ClientState) -> usize {
        self.visit_lines(client, Purpose::Count)
    }

    /// Tells publishers which members have begun a message since the last call. A member with a large `prefetch` and
    /// long jobs takes nothing from the lines for a long time, although it has not stalled.
    pub fn show_progress(&self) {
        for client in self.clients() {
            let Some(member) = client.member() else { continue };
            let held = client.cursor.queued().messages;
            if member.held.swap(held, Relaxed) > held {
                self.visit_lines(&client, Purpose::ShowProgress);
            }
        }
    }

    /// Looks at the lines for a purpose that takes nothing. Returns how many messages wait, if they were to be counted.
    fn visit_lines(&self, client: &ClientState, purpose: Purpose) -> usize {
        let Some(supply) = self.supply().filter(|_| client.member().is_some()) else { return 0 };
        let mut state = self.groups.members().state.lock();
        let mut want = Want::new(self, client, &mut state.last_match, purpose);
        supply.take(&mut want);
        want.waiting
    }

    /// Takes messages or losses from the lines, and cuts the member off if they say so. Returns whether it has news.
    fn ask_lines(&self, member: &Membership, purpose: Purpose) -> bool {
        let client = member.client();
        let (has_news, cut_at) = self.take_once(&client, member, purpose);
        let is_cut_off = cut_at > member.made_at && client.options().policy() == Overflow::Disconnect;
        if is_cut_off && client.check_open().is_ok() {
            self.take_all(&client, member);
            let any = client.holdings().lock().iter().next().cloned();
            any.inspect(|to| PublishCall::new(self, &Thread::current(), &Origin::NETWORK).cut_off(to));
            return true;
        }
        has_news
    }

    /// Takes the messages that wait for a member, whatever its `prefetch`. This is for a member that is ending, and
    /// would otherwise leave them with nobody to take them.
    pub(super) fn take_all(&self, client: &Arc<ClientState>, member: &Membership) {
        // Publishers may go on meanwhile, so this stops at four times the member's bound.
        let is_flooded = |held: Queued| held.bytes / 4 > client.options().max_bytes;
        while self.take_once(client, member, Purpose::Take).0 && !is_flooded(client.cursor.queued()) {}
    }

    /// Returns whether the cursor has anything new, and when a line last cut its members off.
    fn take_once(&self, client: &Arc<ClientState>, member: &Membership, purpose: Purpose) -> (bool, u64) {
        let Some(supply) = self.supply() else { return (false, 0) };
        let mut state = self.groups.members().state.lock();
        let mut want = Want::new(self, client, &mut state.last_match, purpose);
        let taken = supply.take(&mut want);
        let Want { has_emptied, origin, stamp, lost: (lost, is_from_afar), has_gap, cut_at, publishers, .. } = want;
        if taken.is_none() && lost == 0 && !has_gap {
            return (false, cut_at);
        }
        let count = taken.as_ref().map_or(0, Records::count);
        let (mut log, mut is_readable) = (self.log.write(), false);
        if lost > 0 {
            client.cursor.count_dropped(lost);
            log.add_gap(&client.cursor, Gap::of(lost), |_| is_readable = true);
        }
        if has_gap {
            client.gaps.fetch_add(1, Relaxed);
            log.add_gap(&client.cursor, Gap::UNKNOWN, |_| is_readable = true);
        }
        if let Some(mut records) = taken {
            member.origin.store(origin, Relaxed);
            member.held.store(count - 1, Relaxed);
            member.stamp.store(stamp, Relaxed);
            member.has_caught_up.store(has_emptied && count > 1, Relaxed);
            member.tell_of_taking(&records);
            let parts =
                state.last_match.parts.drain(..).map(|(to, count)| (to, records.split_first(count, usize::MAX)));
            log.put(&client.cursor, parts, |_| is_readable = true);
        }
        if is_readable {
            self.backlog_of(client).inspect(|backlog| backlog.enlist(client, log.position()));
        }
        drop(log);
        if is_readable {
            self.end_idleness(&mut state, client, member);
        }
        drop(state);
        publishers.into_iter().for_each(Waker::wake);
        if is_readable {
            self.announce(client);
        }
        let thread = Thread::current();
        let call = PublishCall::new(self, &thread, &Origin::NETWORK);
        call.count(0, count as u64 + lost);
        if is_from_afar && client.options().policy() == Overflow::Block && member.next_report.load(Relaxed) <= tick() {
            member.next_report.store(tick() + REPORT_EVERY, Relaxed);
            let text = format!("the group {:?} has not kept up; messages dropped: {lost}", group_name(member.group()));
            call.report_for(client, Failure::new(Error::Dropped, text));
        }
        if has_gap {
            let name = group_name(member.group());
            let text = format!("the group {name:?} may have lost messages: each process that had them has gone");
            call.report_for(client, Failure::new(Error::Dropped, text));
        }
        (true, cut_at)
    }

    /// Gives a message to one member, whatever its bounds. Returns false if that subscription has ended.
    #[allow(dead_code, reason = "only Redis has a dealer")]
    pub fn deal(&self, to: &Arc<Subscription>, envelope: Envelope<'_>) -> Result<bool> {
        let (client, mut place) = (&to.client, None);
        let records = Records::only(&envelope.store(&mut place)?);
        let mut is_dealt = false;
        // `take_back` holds the log's lock too, so a message that is dealt as its subscription ends is not missed.
        self.change_cursor(client, |log, tell| {
            is_dealt = to.is_live();
            if is_dealt {
                client.member().inspect(|member| member.tell_of_taking(&records));
                log.put(&client.cursor, [(to.clone(), records)], tell);
            }
        });
        PublishCall::new(self, &Thread::current(), &Origin::NETWORK).count(0, is_dealt.into());
        Ok(is_dealt)
    }
}
