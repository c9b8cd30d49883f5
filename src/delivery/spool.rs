//! Stores messages in order, packed into chunks, so that queueing a small one allocates nothing.
//!
//! Allocating on one thread and freeing on another costs several times the rest of a delivery.

use std::collections::LinkedList;

use super::chunk::Chunk;
use super::stored::{Front, Outgoing};
use crate::Queued;

const CHUNK_BYTES: usize = 16 << 10;
/// What an idle spool may keep for reuse.
const IDLE_BYTES: usize = 4 << 10;

/// A queue of messages, each with a tag.
pub(super) struct Spool<T: Copy> {
    /// None of them is empty.
    older: LinkedList<Filled<T>>,
    last: Chunk<T>,
    queued: Queued,
}

/// A chunk that takes no more. It is counted, so that it can be moved under a lock without being read.
struct Filled<T: Copy> {
    chunk: Chunk<T>,
    queued: Queued,
    /// A running total over the list of chunks, each as it was when it filled.
    total: Queued,
}

impl<T: Copy> Default for Spool<T> {
    fn default() -> Self {
        Self { older: LinkedList::new(), last: Chunk::new(0), queued: Queued::default() }
    }
}

impl<T: Copy> Spool<T> {
    #[inline]
    pub fn queued(&self) -> Queued {
        self.queued
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued.messages == 0
    }

    #[inline(always)]
    pub fn push(&mut self, tag: T, outgoing: &Outgoing<'_>, pattern: Option<&[u8]>) {
        let bytes = outgoing.charge(pattern);
        while !self.last.push(tag, outgoing, pattern) {
            self.make_room(Chunk::<T>::record_len(outgoing, pattern));
        }
        self.queued = self.queued.plus(Queued { messages: 1, bytes });
    }

    /// The first chunk grows from nothing, so that a quiet mailbox stays small.
    #[cold]
    fn make_room(&mut self, bytes: usize) {
        let capacity = self.last.capacity();
        if capacity < CHUNK_BYTES || self.last.is_empty() {
            self.last.reallocate((capacity * 2).min(CHUNK_BYTES).max(capacity + bytes));
        } else {
            let (in_older, total) = match self.older.front().zip(self.older.back()) {
                Some((front, back)) => (front.queued.plus(back.total.minus(front.total)), back.total),
                None => Default::default(),
            };
            let chunk = std::mem::replace(&mut self.last, Chunk::new(CHUNK_BYTES.max(bytes)));
            let queued = self.queued.minus(in_older);
            self.older.push_back(Filled { chunk, queued, total: total.plus(queued) });
        }
    }

    fn iter(&self) -> impl Iterator<Item = Front<'_, T>> {
        self.older.iter().map(|filled| &filled.chunk).chain([&self.last]).flat_map(Chunk::iter)
    }

    #[inline(always)]
    fn first_chunk(&self) -> &Chunk<T> {
        self.older.front().map_or(&self.last, |filled| &filled.chunk)
    }

    #[inline(always)]
    pub fn front(&self) -> Option<Front<'_, T>> {
        self.first_chunk().iter().next()
    }

    /// The tag of the message after the front one.
    #[inline]
    pub fn second_tag(&self) -> Option<T> {
        let in_first_chunk = self.first_chunk().iter().nth(1);
        in_first_chunk.or_else(|| self.iter().nth(1)).map(|message| message.tag)
    }

    /// Drops the oldest message. Returns false if there is none.
    #[inline(always)]
    pub fn pop(&mut self) -> bool {
        let chunk = self.older.front_mut().map_or(&mut self.last, |filled| &mut filled.chunk);
        let Some(bytes) = chunk.pop() else { return false };
        let popped = Queued { messages: 1, bytes };
        if chunk.is_empty() {
            self.drop_oldest_chunk();
        } else if let Some(filled) = self.older.front_mut() {
            filled.queued = filled.queued.minus(popped);
        }
        self.queued = self.queued.minus(popped);
        true
    }

    /// The last one stays.
    #[cold]
    fn drop_oldest_chunk(&mut self) {
        self.older.pop_front();
    }

    /// Moves the oldest chunks, uncopied, to a spool that is empty, for as long as they fit in `limit`.
    pub fn move_chunks(&mut self, to: &mut Self, limit: Queued) {
        let fits = |queued: Queued| queued.messages <= limit.messages && queued.bytes <= limit.bytes;
        if fits(self.queued) {
            return std::mem::swap(self, to);
        }
        while let Some(moving) = self.older.front().map(|filled| filled.queued) {
            if !fits(to.queued.plus(moving)) {
                return;
            }
            to.older.extend(self.older.pop_front());
            to.queued = to.queued.plus(moving);
            self.queued = self.queued.minus(moving);
        }
    }

    /// It reads the last chunk, and those that count for more than they hold, because their payloads are shared.
    #[cfg(feature = "server")]
    pub fn memory(&self) -> super::memory::Memory {
        use super::memory::Memory;
        use super::stored::OVERHEAD;
        let read = |chunk: &Chunk<T>| {
            chunk.iter().fold(Memory::default(), |memory, message| match message.shared {
                Some(shared) => memory.plus(Memory::of(message.charge() - shared.len())).plus(Memory::share_of(shared)),
                None => memory.plus(Memory::of(message.charge())),
            })
        };
        self.older.iter().fold(read(&self.last), |memory, Filled { chunk, queued, .. }| {
            let holds_it_all = queued.bytes <= chunk.capacity() + OVERHEAD * queued.messages;
            memory.plus(if holds_it_all { Memory { bytes: queued.bytes, largest: 0 } } else { read(chunk) })
        })
    }

    /// Gives back what an empty spool kept from a burst.
    pub fn trim(&mut self) {
        if self.is_empty() && self.last.capacity() > IDLE_BYTES {
            *self = Self::default();
        }
    }
}

#[cfg(all(test, not(pubsub_model)))]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Arc;

    use super::*;

    #[test]
    fn it_behaves_as_a_queue_of_copies_and_lets_go_of_what_it_shares() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut spool, mut expected, mut shared) = (Spool::default(), VecDeque::new(), Vec::new());
        let copy = |front: Front<'_, u32>| (front.tag, front.pattern.map(<[u8]>::to_vec), front.body.to_vec());
        for tag in 0..20_000 {
            // It fills and drains in turn.
            if random.u32(..10) < if tag / 2000 % 2 == 0 { 7 } else { 2 } {
                let longest = [0, 9, 100, 100, 2000, 40_000][random.usize(..6)];
                let (channel, data) = (vec![b'c'; random.usize(..4)], vec![tag as u8; random.usize(..=longest)]);
                let (outgoing, pattern) = (Outgoing::new(&channel, &data), random.bool().then(|| channel.repeat(3)));
                if random.bool() {
                    outgoing.store().unwrap();
                    shared.extend(outgoing.shared().cloned());
                }
                spool.push(tag, &outgoing, pattern.as_deref());
                expected.push_back((tag, pattern, [channel, data].concat()));
            } else if random.u32(..100) == 0 {
                let (mut moved, limit) = (Spool::default(), Queued { messages: random.usize(..200), bytes: 100_000 });
                spool.move_chunks(&mut moved, limit);
                assert!(moved.queued().messages <= limit.messages && moved.queued().bytes <= limit.bytes);
                assert_eq!(moved.queued().bytes, moved.iter().map(|message| message.charge()).sum::<usize>());
                assert!(moved.iter().map(copy).eq(expected.drain(..moved.queued().messages)));
            } else {
                assert_eq!(spool.second_tag(), expected.get(1).map(|message| message.0));
                assert_eq!(spool.front().map(copy), expected.front().cloned());
                assert_eq!(spool.pop(), expected.pop_front().is_some());
            }
            assert_eq!(spool.queued().messages, expected.len());
        }
        spool.push(0, &Outgoing::new(b"", b""), None);
        assert_eq!(spool.queued().bytes, spool.iter().map(|message| message.charge()).sum::<usize>());
        drop(spool);
        assert!(shared.iter().all(|bytes| Arc::strong_count(bytes) == 1));
    }
}
