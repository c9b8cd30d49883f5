//! This member's subscriptions, and keeping its member file true to them.
//!
//! Each change appends an entry. Once most entries are out of date, the live ones are written afresh under a new epoch:
//! at the start of the file if there is room before the old ones, and else after them.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::group::GroupEntry;
use super::member_file::{
    Bounds, ENTRY_HEADER, EPOCH, Entry, FIRST_ENTRY, Header, KEY_BITS, MemberFile, Policy, START_BITS, place_in_file,
};
use super::protocol::mix;
use super::view::Shared;
use crate::Overflow;
use crate::broker::{ClientState, Subscription};
use crate::routes::Topic;
use crate::sync::inherited::CloseOnFork;

/// A file is rewritten once its outdated entries take this many bytes more than its live entries.
const SLACK: usize = 32 << 10;

pub(super) struct OwnFile {
    pub file: MemberFile,
    pub header: Shared<Header>,
    /// The place of the entry for the subscription that was made last.
    pub newest: AtomicU64,
}

/// A file that somebody reads, and where its entries are.
struct Written {
    file: Weak<OwnFile>,
    epoch: u64,
    end: usize,
    /// A write has failed, so it must be written afresh.
    is_behind: bool,
}

/// A topic with its clients here.
struct Subscribed {
    topic: Arc<Topic<Subscription>>,
    /// The sum of a hash of each client.
    sum: u32,
    /// How many clients have each set of bounds. Lossy ones have none.
    clients: Vec<(Option<Bounds>, u32)>,
}

impl Subscribed {
    fn key(&self) -> u32 {
        self.sum % (1 << KEY_BITS)
    }

    fn entry(&self, is_new: bool) -> Entry<'_> {
        let patient = self.clients.iter().filter_map(|&(bounds, _)| bounds).reduce(Bounds::with);
        let policy = Policy { patient, has_lossy: self.clients.iter().any(|(bounds, _)| bounds.is_none()) };
        Entry { kind: self.topic.kind(), name: self.topic.name(), is_new, is_grouped: false, key: self.key(), policy }
    }
}

#[derive(Default)]
pub(super) struct Journal {
    /// By the topic's address.
    topics: HashMap<usize, Subscribed>,
    /// The subscriptions of groups' members, by their addresses.
    grouped: HashMap<usize, GroupEntry>,
    /// The bytes that the entries of `topics` and `grouped` take in a file.
    live_bytes: usize,
    /// The member file that is in the directory now. If an earlier file was deleted, members that had opened it still
    /// read it, so `written` lists it too.
    current: Option<Arc<OwnFile>>,
    written: Vec<Written>,
    /// The keys of clients that have many topics, until the next change.
    keys: HashMap<usize, Vec<u32>>,
    pub changes: u64,
}

impl Journal {
    pub fn file(&self) -> &Arc<OwnFile> {
        self.current.as_ref().expect("a member has a file from the start")
    }

    pub fn knock(&self) -> Shared<AtomicU64> {
        self.file().header.part(|header| &header.knock)
    }

    /// Fills an empty file, and makes it the current one.
    pub fn adopt(&mut self, file: CloseOnFork<File>, name: &str) -> io::Result<()> {
        let file = MemberFile::create(file, name)?;
        let file = Arc::new(OwnFile { header: Shared::of_own_file(file.fd()?, false)?, file, newest: 0.into() });
        let mut written = Written { file: Arc::downgrade(&file), epoch: 0, end: FIRST_ENTRY, is_behind: false };
        written.rewrite(&file.file, entries(&self.topics, &self.grouped))?;
        self.written.push(written);
        self.current = Some(file);
        Ok(())
    }

    /// Notes that a subscription has begun or ended. Returns its topic's key before and after, and whether it was written.
    pub fn change(&mut self, subscription: &Subscription, has_begun: bool) -> ([u32; 2], io::Result<()>) {
        let (topic, options) = (&subscription.topic, subscription.client.options());
        let bounds = Bounds::of(options);
        let bounds = Some(bounds).filter(|_| options.policy() == Overflow::Block);
        let address = Arc::as_ptr(topic).addr();
        let new = || Subscribed { topic: topic.clone(), sum: 0, clients: Vec::with_capacity(1) };
        let subscribed = self.topics.entry(address).or_insert_with(new);
        let (old_key, is_new, step) =
            (subscribed.key(), subscribed.clients.is_empty(), if has_begun { 1 } else { u32::MAX });
        let hash = mix(Arc::as_ptr(&subscription.client).addr() as u64) as u32;
        subscribed.sum = subscribed.sum.wrapping_add(hash.wrapping_mul(step));
        match subscribed.clients.iter_mut().find(|(other, _)| *other == bounds) {
            Some((_, count)) => *count = count.wrapping_add(step),
            None => subscribed.clients.extend(has_begun.then_some((bounds, 1))),
        }
        subscribed.clients.retain(|&(_, count)| count > 0);

        let (entry, is_over) = (subscribed.entry(is_new), subscribed.clients.is_empty());
        for written in &mut self.written {
            let own = written.file.upgrade().filter(|_| has_begun);
            own.inspect(|own| own.newest.store(place_in_file(written.epoch, written.end), Relaxed));
            written.append(&entry);
        }
        let (new_key, len) = (entry.key, ENTRY_HEADER + entry.name.len());
        self.live_bytes = self.live_bytes + usize::from(is_new) * len - usize::from(is_over) * len;
        if is_over {
            self.topics.remove(&address);
            if self.topics.len() < self.topics.capacity() / 8 {
                self.topics.shrink_to(self.topics.len() * 2);
            }
        }
        (self.keys, self.changes) = (HashMap::new(), self.changes + 1);
        ([old_key, new_key], self.tidy())
    }

    /// Likewise for a subscription of a group's member, which has no key.
    pub fn change_group(&mut self, subscription: &Subscription, has_begun: bool) -> io::Result<()> {
        let (address, own) = (std::ptr::from_ref(subscription).addr(), GroupEntry::of(subscription));
        let entry = own.entry(has_begun);
        self.written.iter_mut().for_each(|written| written.append(&entry));
        let len = ENTRY_HEADER + entry.name.len();
        if has_begun {
            self.grouped.insert(address, own);
            self.live_bytes += len;
        } else if self.grouped.remove(&address).is_some() {
            self.live_bytes -= len;
        }
        self.tidy()
    }

    pub fn is_behind(&self) -> bool {
        self.written.iter().any(|written| written.is_behind)
    }

    /// Writes afresh the files that need it.
    pub fn tidy(&mut self) -> io::Result<()> {
        self.written.retain(|written| written.file.strong_count() > 0);
        for written in &mut self.written {
            let is_due = written.is_behind || written.end - written.start() > 2 * self.live_bytes + SLACK;
            if let Some(own) = written.file.upgrade().filter(|_| is_due) {
                // Without room for a second copy, the old entries serve for as long as more can be added to them.
                written
                    .rewrite(&own.file, entries(&self.topics, &self.grouped))
                    .or_else(|cause| if written.is_behind { Err(cause) } else { Ok(()) })?;
            }
        }
        Ok(())
    }

    pub fn known_keys(&self, client: &ClientState) -> Option<Vec<u32>> {
        self.keys.get(&std::ptr::from_ref(client).addr()).cloned()
    }

    /// The keys of a client's topics, given their addresses. `is_current` says that nothing has changed since those were listed.
    pub fn keys_of(&mut self, client: &ClientState, topics: &[usize], is_current: bool) -> Vec<u32> {
        const MANY: usize = 16;
        let mut keys: Vec<_> = topics.iter().filter_map(|topic| Some(self.topics.get(topic)?.key())).collect();
        keys.sort_unstable();
        keys.dedup();
        self.keys
            .extend((is_current && topics.len() > MANY).then(|| (std::ptr::from_ref(client).addr(), keys.clone())));
        keys
    }
}

fn entries<'a>(
    topics: &'a HashMap<usize, Subscribed>,
    grouped: &'a HashMap<usize, GroupEntry>,
) -> impl Iterator<Item = Entry<'a>> + Clone {
    topics.values().map(|subscribed| subscribed.entry(true)).chain(grouped.values().map(|own| own.entry(true)))
}

impl Written {
    fn start(&self) -> usize {
        (self.epoch % (1 << START_BITS)) as usize
    }

    fn append(&mut self, entry: &Entry<'_>) {
        if let Some(own) = self.file.upgrade().filter(|_| !self.is_behind) {
            let mut bytes = Vec::with_capacity(ENTRY_HEADER + entry.name.len());
            entry.encode(self.epoch, &mut bytes);
            self.is_behind = own.file.write(self.end, &bytes).is_err();
            self.end += if self.is_behind { 0 } else { bytes.len() };
        }
    }

    fn rewrite<'a>(&mut self, file: &MemberFile, entries: impl Iterator<Item = Entry<'a>> + Clone) -> io::Result<()> {
        let len: usize = entries.clone().map(|entry| ENTRY_HEADER + entry.name.len()).sum();
        let start = if FIRST_ENTRY + len <= self.start() { FIRST_ENTRY } else { self.end };
        let epoch = ((self.epoch >> START_BITS) + 1) << START_BITS | start as u64;
        let mut bytes = Vec::with_capacity(len);
        entries.for_each(|entry| entry.encode(epoch, &mut bytes));
        file.write(start, &bytes)?;
        file.set_word(EPOCH, epoch)?;
        (self.epoch, self.end, self.is_behind) = (epoch, start + len, false);
        file.truncate(self.end)
    }
}
