//! A publisher's side of groups: which of them a message is for, and in which lines it is left.
//!
//! A publish calls [`find`](Sorter::find), [`open`](Sorter::open), [`admit`](Sorter::admit) and [`put`](Sorter::put), with
//! nothing between them that changes the sorter. Only the last gives the message to anybody, and it cannot fail.

#![cfg_attr(not(feature = "ipc"), allow(dead_code, reason = "an embedded broker uses a part"))]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hashbrown::HashMap;

use super::line::{COUNT_BITS, Line, LineName, Policy, Queue, Room, Terms, end_of};
use crate::broker::ClientState;
use crate::broker::hook::quoted;
use crate::broker::select::{Scratch, select};
use crate::log::{Holdup, Mode, Patience, Readers, known_group_name};
use crate::message::Envelope;
use crate::routes::{Destination, Holdings, Kind, REQUESTS_PREFIX, Routes, Subscriber, is_own};
use crate::sync::lane::Lanes;
use crate::sync::primitives::tick;
use crate::sync::{Lock, Thread};
use crate::{Error, Failure, Queued, Result};

/// Whether any sorter of this process has dropped one of the library's own messages. Until then, nobody asks for them.
pub(super) static HAS_DROPPED_OWN: AtomicBool = AtomicBool::new(false);
/// A sorter remembers no more of those than this, in case nobody asks.
const MOST_DROPPED: usize = 1 << 16;

/// A member, as publishers know it.
#[derive(Clone)]
pub(crate) struct Taker {
    /// The id of its broker, or 0 on an embedded one.
    pub broker: u64,
    /// It tells that broker's members apart.
    pub serial: u64,
    pub group: u64,
    pub terms: Terms,
    pub echoes: bool,
    /// Whether it can hold messages that it has not begun.
    pub prefetches: bool,
    /// Who reads for it, if it is in this process.
    pub readers: Option<Arc<Readers>>,
}

impl Taker {
    pub fn of(client: &ClientState, broker: u64) -> Self {
        let (member, options) = (client.member().expect("it has a group's subscription"), client.options());
        let (terms, readers) = (Terms::of(options), Some(client.cursor.readers.clone()));
        Self {
            broker,
            serial: member.serial,
            group: member.group(),
            terms,
            echoes: options.echo,
            prefetches: options.prefetch > 1,
            readers,
        }
    }
}

/// A member as the sorter's routes hold it, with its subscriptions.
struct Listed(Taker, Lock<Holdings<Self>>);

impl Subscriber for Listed {
    fn destination(&self) -> Destination {
        Destination::MAILBOX
    }

    fn holdings(&self) -> &Lock<Holdings<Self>> {
        &self.1
    }
}

/// Where a message comes from.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Sender {
    /// The id of the broker that published it.
    pub origin: u64,
    /// The only group that the message is for, if it is being handed back to that group.
    pub group: Option<u64>,
}

/// A group that the channel at hand leads to.
struct Target {
    name: LineName,
    topics: u64,
    terms: Terms,
    /// Its part of the sorter's `matched`.
    takers: Range<usize>,
    /// The place of its line, once that is known.
    line: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Unwanted {
    /// How many messages have been dropped, and a group that had some.
    pub count: u64,
    pub example: Option<String>,
    pub are_any_kept: bool,
}

pub(crate) struct Sorter<Q: Queue> {
    routes: Routes<Listed>,
    lanes: Box<Lanes<()>>,
    scratch: Scratch<Listed>,
    /// By broker and serial number.
    takers: HashMap<(u64, u64), Arc<Listed>>,
    pub lines: Vec<Line<Q>>,
    places: HashMap<(LineName, u64), usize>,
    most_lines: usize,
    /// How many lines there were after the last sweep.
    swept: usize,
    /// The last channel and sender that were looked up. `targets` and `matched` are the result.
    channel: Vec<u8>,
    sender: Option<Sender>,
    targets: Vec<Target>,
    /// Each member that the channel matched, with a hash of the matching topic. They are sorted by group, broker and
    /// serial number.
    matched: Vec<(Arc<Listed>, u64)>,
    stamp: u64,
    /// It changes with each new look-up, and whenever lines are opened.
    pub epoch: u64,
    /// Whether the members that were found are to be asked to [show progress](crate::broker::BrokerState::show_progress).
    pub must_ask: bool,
    /// What the error hook is to hear.
    pub reports: Vec<Failure>,
    /// For [`Supply::take_dropped`](super::Supply::take_dropped).
    pub dropped: Vec<Box<[u8]>>,
}

impl<Q: Queue> Sorter<Q> {
    pub fn new(most_lines: usize) -> Self {
        let (scratch, takers, lines, places, swept, channel, sender, targets, matched, stamp, reports) =
            Default::default();
        let (routes, lanes) = (Routes::new(), Box::new(Lanes::new()));
        Self {
            routes,
            lanes,
            scratch,
            takers,
            lines,
            places,
            most_lines,
            swept,
            channel,
            sender,
            targets,
            matched,
            stamp,
            epoch: 0,
            must_ask: false,
            reports,
            dropped: Vec::new(),
        }
    }

    /// Notes that a member's subscription has begun or ended. It fails for a malformed pattern.
    pub fn change(&mut self, taker: Taker, (kind, name): (Kind, &[u8]), has_begun: bool) -> Result<()> {
        let (key, mut routes) = ((taker.broker, taker.serial), self.routes.write(&self.lanes.all));
        let listed = self.takers.entry(key).or_insert_with(|| Arc::new(Listed(taker, Lock::default())));
        let outcome = match has_begun {
            true => routes.subscribe(listed, kind, name, |_| ()),
            false => Ok(routes.unsubscribe(listed, kind, name, |_| ())),
        };
        if listed.1.lock().len() == 0 {
            self.takers.remove(&key);
        }
        self.sender = None;
        outcome.map(drop)
    }

    /// Forgets the members whose broker `is_gone`.
    pub fn forget(&mut self, is_gone: impl Fn(u64) -> bool) {
        let mut routes = self.routes.write(&self.lanes.all);
        for (_, listed) in self.takers.extract_if(|&(broker, _), _| is_gone(broker)) {
            for kind in [Kind::Channel, Kind::Pattern] {
                routes.unsubscribe_all(&listed, kind, false, |_| ());
            }
        }
        self.sender = None;
    }

    pub fn takers(&self) -> impl Iterator<Item = &Taker> {
        self.takers.values().map(|listed| &listed.0)
    }

    /// As [`Supply::visit_takers`](super::Supply::visit_takers), for the broker with the id `origin`.
    pub fn visit_takers(&mut self, channel: Option<&[u8]>, origin: u64, visit: &mut dyn FnMut(&Taker)) {
        match channel.map(|channel| self.find(channel, Sender { origin, group: None })) {
            Some(_) => self.found().for_each(visit),
            None => self.takers().for_each(visit),
        }
    }

    /// Looks up a channel, and returns how many groups it leads to.
    #[inline(always)]
    pub fn find(&mut self, channel: &[u8], sender: Sender) -> usize {
        if self.sender != Some(sender) || self.channel != channel {
            self.look_up(channel, sender);
        }
        self.targets.len()
    }

    #[inline(never)]
    fn look_up(&mut self, channel: &[u8], sender: Sender) {
        (self.sender, self.epoch) = (Some(sender), self.epoch + 1);
        self.channel.clear();
        self.channel.extend_from_slice(channel);
        self.matched.clear();
        self.targets.clear();
        let thread = Thread::current();
        let pin = self.lanes.own(&thread).pin();
        for to in select::<_, true>(&self.routes, channel, &pin, &self.scratch).iter() {
            let taker = &to.client.0;
            if sender.group.is_none_or(|only| only == taker.group) && (taker.echoes || taker.broker != sender.origin) {
                let topic = self.routes.hash_of(to.topic.name()).wrapping_add(to.topic.kind() as u64);
                self.matched.push((to.client.clone(), topic));
            }
        }
        self.matched.sort_by_key(|(listed, _)| listed.0.group);
        let mut first = 0;
        for all in self.matched.chunk_by_mut(|one, other| one.0.0.group == other.0.0.group) {
            // The sort has kept the subscribers of each topic together.
            let topics = all.chunk_by(|one, other| one.1 == other.1).fold(0u64, |sum, it| sum.wrapping_add(it[0].1));
            all.sort_unstable_by_key(|(listed, _)| (listed.0.broker, listed.0.serial));
            let terms = all.iter().map(|(listed, _)| listed.0.terms).max().expect("a group has a member");
            let topics = if terms.policy == Policy::Latest { !self.routes.hash_of(channel) } else { topics };
            let name =
                LineName { group: all[0].0.0.group, origin: sender.origin, is_second_hand: sender.group.is_some() };
            self.targets.push(Target { name, topics, terms, takers: first..first + all.len(), line: None });
            first += all.len();
        }
    }

    /// The members that were found, each once, by group and broker.
    pub fn found(&self) -> impl Iterator<Item = &Taker> + Clone {
        let is_first = |&at: &usize| at == 0 || !Arc::ptr_eq(&self.matched[at - 1].0, &self.matched[at].0);
        (0..self.matched.len()).filter(is_first).map(|at| &self.matched[at].0.0)
    }

    /// The groups that were found.
    pub fn groups(&self) -> impl Iterator<Item = u64> {
        self.targets.iter().map(|target| target.name.group)
    }

    /// The usual case: one group has been found, and its line is open. Returns that line's queue, and how much it is sure
    /// to have room for.
    #[inline(always)]
    pub fn only_queue(&mut self) -> Option<(&mut Q, Queued)> {
        let [Target { line: Some(place), .. }] = self.targets[..] else { return None };
        let Line { queue, terms, .. } = &mut self.lines[place];
        let room = Queued { messages: terms.max_messages, bytes: terms.max_bytes }.minus(queue.at_most());
        (terms.policy != Policy::Latest).then_some((queue, room))
    }

    #[inline(always)]
    pub fn next_stamp(&mut self) -> u64 {
        self.stamp = (tick() << COUNT_BITS).max(self.stamp + 1);
        self.stamp
    }

    /// Sees to it that each group that was found has a line. `open` makes the queue of a new one.
    #[inline(always)]
    pub fn open(&mut self, mut open: impl FnMut(LineName) -> Result<Q>) -> Result<()> {
        if self.targets.iter().any(|target| target.line.is_none()) { self.open_lines(&mut open) } else { Ok(()) }
    }

    /// The place of the line, and the members' terms, of one of the groups that were found and opened.
    #[inline(always)]
    pub fn found_line(&self, index: usize) -> Option<(usize, Terms)> {
        self.targets.get(index).and_then(|target| Some((target.line?, target.terms)))
    }

    /// A group and the channel that was looked up, as the subject of a sentence.
    pub fn describe(&self, group: u64) -> String {
        describe(group, &self.channel)
    }

    /// Says whether a message of size `one` must wait. `sign_up` has the publisher woken when there may be room, and
    /// `reserve` gets a queue the memory for the message.
    #[inline(always)]
    pub fn admit(
        &mut self,
        (one, patience): (Queued, &Patience<'_>),
        mut sign_up: impl FnMut(),
        mut reserve: impl FnMut(&mut Q) -> Result<()>,
    ) -> Result<Option<Holdup>> {
        let mut holdup = None;
        for target in &self.targets {
            let line = &mut self.lines[target.line.expect("it has been opened")];
            let terms = Terms { max_bytes: target.terms.max_bytes.min(line.most_bytes), ..target.terms };
            line.terms = terms;
            let may_wait = terms.policy == Policy::Block && matches!(patience.mode, Mode::Waits | Mode::Tries);
            let is_full = |queued: Queued| !terms.holds(queued.plus(one));
            if may_wait && is_full(line.queue.at_most()) && is_full(line.look()) {
                sign_up();
                let is_ours = |(listed, _): &(Arc<Listed>, u64)| {
                    listed.0.readers.as_ref().is_some_and(|readers| readers.is_only_this_thread(target.terms.timeout))
                };
                let takers = &self.matched[target.takers.clone()];
                let prefetches = takers.iter().any(|(listed, _)| listed.0.prefetches);
                match line.room_for(one, patience, prefetches, || takers.iter().all(is_ours)) {
                    Room::GoOn => {}
                    Room::CannotWait => return Err(Error::BufferFull),
                    Room::Wait(retry_in, must_ask) => {
                        self.must_ask |= must_ask;
                        let name = || describe(target.name.group, &self.channel);
                        Holdup::new(patience, retry_in, &mut line.has_been_named, name).add_to(&mut holdup);
                    }
                }
            }
            reserve(&mut line.queue)?;
        }
        Ok(holdup)
    }

    #[inline(never)]
    fn open_lines(&mut self, open: &mut dyn FnMut(LineName) -> Result<Q>) -> Result<()> {
        const FEW: usize = 64;
        self.epoch += 1;
        let is_new = |target: &Target| !self.places.contains_key(&(target.name, target.topics));
        let is_crowded = self.lines.len() + self.targets.len() > self.most_lines.min(2 * self.swept + FEW);
        if is_crowded && self.targets.iter().any(is_new) {
            self.sweep(|_| true);
        }
        for target in &mut self.targets {
            let is_short = self.lines.len() >= self.most_lines / 2;
            // Once lines are scarce, a group's topics share one.
            if is_short && !self.places.contains_key(&(target.name, target.topics)) {
                target.topics = 0;
                if target.terms.policy == Policy::Latest {
                    target.terms.policy = Policy::DropOldest;
                }
            }
            let key = (target.name, target.topics);
            if !self.places.contains_key(&key) {
                self.lines.push(Line::new(target.name, target.topics, target.terms, open(target.name)?));
                self.places.insert(key, self.lines.len() - 1);
            }
            let place = *target.line.insert(self.places[&key]);
            self.lines[place].terms = target.terms;
        }
        Ok(())
    }

    /// Has `push` add the message to each line that takes it. The message gets a new stamp, unless `stamp` gives one.
    #[inline(always)]
    pub fn put(
        &mut self,
        (envelope, mode): (&Envelope<'_>, Mode),
        stamp: Option<u64>,
        mut push: impl FnMut(&mut Q, u64),
    ) {
        let (one, stamp) = (Queued::one(envelope, None), stamp.unwrap_or_else(|| self.next_stamp()));
        for index in 0..self.targets.len() {
            let place = self.targets[index].line.expect("it has been admitted");
            let line = &self.lines[place];
            let has_room = line.terms.policy != Policy::Latest && line.terms.holds(line.queue.at_most().plus(one));
            if let Some(stamp) = if has_room { Some(stamp) } else { self.make_room(place, envelope, mode, stamp) } {
                push(&mut self.lines[place].queue, stamp);
            }
        }
    }

    /// Notes in each line that has admitted the message that `count` messages were lost before it.
    pub fn note_lost(&mut self, count: u64) {
        for place in self.targets.iter().filter_map(|target| target.line).filter(|_| count > 0) {
            self.lines[place].queue.note_lost(count);
        }
    }

    /// Applies the policy of a full line. Returns the stamp that the message gets there, unless it is dropped.
    #[cold]
    fn make_room(&mut self, place: usize, envelope: &Envelope<'_>, mode: Mode, stamp: u64) -> Option<u64> {
        let (line, one) = (&mut self.lines[place], Queued::one(envelope, None));
        if line.terms.policy == Policy::Latest {
            // Second-hand messages can come in any order, and an older one must not replace a newer one.
            if line.name.is_second_hand
                && line.look().messages > 0
                && line.queue.front().is_some_and(|(newer, _)| newer > stamp)
            {
                line.queue.note_lost(1);
                return None;
            }
            return Some(self.replace(place, one).unwrap_or(stamp));
        }
        let is_noted = is_own(&self.channel) && !line.name.is_second_hand && self.dropped.len() < MOST_DROPPED;
        let dropped = line.make_room(one, mode, is_noted.then_some(&mut self.dropped));
        if is_noted && dropped != Some(0) {
            self.dropped.extend(dropped.is_none().then(|| end_of(envelope.data)));
            HAS_DROPPED_OWN.store(true, Relaxed);
        }
        let is_unchosen = dropped? > 0 && line.terms.policy == Policy::Block;
        if let Some(dropped) = is_unchosen.then(|| line.loss_to_report()).flatten() {
            let cause = match line.is_stalled {
                true => format!("has stalled: it has not kept up for {:?}", line.terms.timeout),
                false => "is full, and its publisher cannot be slowed".into(),
            };
            let group = describe(line.name.group, &self.channel);
            let text = format!("{group} {cause}; its oldest messages are being dropped, so far {dropped}");
            self.reports.push(Failure::new(Error::Dropped, text));
        }
        Some(stamp)
    }

    /// Under `latest`, empties the line of one channel, and returns the stamp of the message that it had. The bounds
    /// apply to all the group's channels together, so this may also drop the oldest messages of other lines.
    fn replace(&mut self, place: usize, one: Queued) -> Option<u64> {
        let (line, mut replaced) = (&mut self.lines[place], None);
        while line.queue.look().messages > 0 {
            let stamp = line.queue.front().map(|(stamp, _)| stamp);
            replaced = stamp.filter(|_| line.drop_front(true));
        }
        let (name, terms) = (line.name, line.terms);
        let is_sibling = |line: &&mut Line<Q>| line.name == name && line.terms.policy == Policy::Latest;
        let mut sum = |size: fn(&mut Q) -> Queued| {
            self.lines.iter_mut().filter(is_sibling).fold(one, |sum, line| sum.plus(size(&mut line.queue)))
        };
        let mut after = if terms.holds(sum(|queue| queue.at_most())) { one } else { sum(Q::look) };
        while !terms.holds(after) {
            let stamp = |line: &&mut Line<Q>| line.queue.front().map_or(u64::MAX, |(stamp, _)| stamp);
            let oldest = self.lines.iter_mut().filter(is_sibling).min_by_key(stamp).expect("its own line is one");
            let before = oldest.queue.at_most();
            oldest.drop_front(true);
            after = after.minus(before.minus(oldest.queue.at_most()));
        }
        replaced
    }

    /// Looks up the first message of a line, for that line's group. Returns false if it has none.
    pub fn find_front(&mut self, place: usize) -> bool {
        let line = &mut self.lines[place];
        line.queue.look();
        let sender = Sender { origin: line.name.origin, group: Some(line.name.group) };
        line.queue.front().map(|(_, channel)| channel.to_vec()).map(|channel| self.find(&channel, sender)).is_some()
    }

    /// Drops the messages that no member wants any more, of one group or of all. Users' messages are first kept for `grace`,
    /// in case a member that was killed is replaced.
    pub fn drop_unwanted(&mut self, group: Option<u64>, grace: Duration) -> Unwanted {
        let mut unwanted = Unwanted::default();
        for place in 0..self.lines.len() {
            let mut since = None;
            if group.is_some_and(|group| group != self.lines[place].name.group) {
                continue;
            }
            while self.find_front(place) && self.targets.is_empty() {
                let line = &mut self.lines[place];
                let age = tick().saturating_sub(*since.get_or_insert(line.unwanted_at.unwrap_or_else(tick)));
                if Duration::from_millis(age) < grace && !is_own(&self.channel) {
                    unwanted.are_any_kept = true;
                    break;
                }
                // Whoever uses one of the library's own channels tells of its losses.
                if line.drop_front(false) && !is_own(&self.channel) {
                    unwanted.count += 1;
                    unwanted.example.get_or_insert_with(|| describe(line.name.group, &self.channel));
                }
            }
            self.lines[place].unwanted_at =
                since.filter(|_| self.lines[place].queue.at_most().messages > 0 && self.targets.is_empty());
        }
        unwanted
    }

    /// Removes each empty line that passes `may_go`, unless the line has a loss to tell and its group still has a
    /// member.
    pub fn sweep(&mut self, mut may_go: impl FnMut(&mut Q) -> bool) {
        let takers = &self.takers;
        let is_abandoned = |line: &Line<Q>| takers.values().all(|listed| listed.0.group != line.name.group);
        self.lines.retain_mut(|line| {
            let is_over = line.is_spent() || (line.queue.at_most().messages == 0 && is_abandoned(line));
            !(may_go(&mut line.queue) && is_over)
        });
        self.places = self.lines.iter().enumerate().map(|(place, line)| ((line.name, line.topics), place)).collect();
        self.swept = self.lines.len();
        self.targets.iter_mut().for_each(|target| target.line = None);
    }
}

impl<Q: Queue> Drop for Sorter<Q> {
    /// A member and its subscriptions refer to each other, so the cycle must be broken here.
    fn drop(&mut self) {
        self.forget(|_| true);
    }
}

/// A group, as the subject of a sentence.
fn describe(group: u64, channel: &[u8]) -> String {
    match (channel.strip_prefix(REQUESTS_PREFIX), known_group_name(group)) {
        (Some(served), _) => format!("the queue of requests to {}", quoted(served)),
        (None, Some(name)) => format!("the group {} for {}", quoted(name.as_bytes()), quoted(channel)),
        (None, None) => format!("a group for {}", quoted(channel)),
    }
}
