//! The channels that a [shortcut](super::shortcut) knows, each with its audience.
//!
//! It is a table with open addressing, at most a quarter full, so that most lookups are one multiplication and one comparison.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

/// The table is emptied once it reaches either of these limits.
const MOST_CHANNELS: usize = 8192;
const MOST_NAME_BYTES: usize = 1 << 20;
/// A name of up to this length is all in its [`Ends`].
pub(super) const SHORT: usize = 16;

/// A name's first bytes, and its last. They overlap if it is short.
type Ends = [u64; 2];

#[derive(Clone, Copy, Default)]
struct Slot {
    ends: Ends,
    /// One more than the name's length, so 0 in a free slot.
    size: u32,
    /// Where a long name lies in `names`.
    at: u32,
    audience: u64,
    position: u64,
}

#[derive(Default)]
pub(super) struct KnownChannels {
    hasher: RandomState,
    /// The number of slots is 0 or a power of two.
    slots: Box<[Slot]>,
    len: usize,
    names: Vec<u8>,
}

#[inline(always)]
fn ends(name: &[u8]) -> Ends {
    fn part<const N: usize>(name: &[u8], at: usize) -> [u8; N] {
        name[at..at + N].try_into().expect("that is its length")
    }
    match name.len() {
        len @ 8.. => [u64::from_ne_bytes(part(name, 0)), u64::from_ne_bytes(part(name, len - 8))],
        len @ 4.. => [u32::from_ne_bytes(part(name, 0)).into(), u32::from_ne_bytes(part(name, len - 4)).into()],
        len @ 1.. => [name[0].into(), u16::from_ne_bytes([name[len / 2], name[len - 1]]).into()],
        0 => [0, 0],
    }
}

impl KnownChannels {
    /// The channel's audience, and the position to write in its records.
    #[inline(always)]
    pub fn find(&self, channel: &[u8]) -> Option<(u64, u64)> {
        self.get(channel).map(|known| (known.audience, known.position))
    }

    #[inline(always)]
    fn get(&self, channel: &[u8]) -> Option<&Slot> {
        let (ends, is_long) = (ends(channel), channel.len() > SHORT);
        let mut place = if is_long { self.hasher.hash_one(channel) } else { self.hash_of_short(ends) } as usize;
        loop {
            let slot = self.slots.get(place & self.slots.len().wrapping_sub(1))?;
            let is_alike =
                slot.ends[0] == ends[0] && slot.ends[1] == ends[1] && slot.size as usize == channel.len() + 1;
            if is_alike && (!is_long || self.long_name(slot) == channel) {
                return Some(slot);
            } else if slot.size == 0 {
                return None;
            }
            place = place.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn hash_of_short(&self, [first, last]: Ends) -> u64 {
        let hash = self.hasher.hash_one((first, last));
        hash ^ hash >> 32
    }

    fn long_name(&self, slot: &Slot) -> &[u8] {
        &self.names[slot.at as usize..][..slot.size as usize - 1]
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Records a channel's audience and position. Returns false if the table had them already.
    pub fn add(&mut self, channel: &[u8], audience: u64, position: u64) -> bool {
        match self.get(channel) {
            Some(known) if (known.audience, known.position) == (audience, position) => return false,
            None if self.len < MOST_CHANNELS && self.names.len() < MOST_NAME_BYTES => {}
            _ => self.clear(),
        }
        self.len += 1;
        if self.len * 4 > self.slots.len() {
            let larger = vec![Slot::default(); (self.len * 4).next_power_of_two()].into();
            std::mem::replace(&mut self.slots, larger)
                .iter()
                .filter(|it| it.size > 0)
                .for_each(|old| self.insert(*old));
        }
        let (size, at) = (channel.len() as u32 + 1, self.names.len() as u32);
        if channel.len() > SHORT {
            self.names.extend(channel);
        }
        self.insert(Slot { ends: ends(channel), size, at, audience, position });
        true
    }

    fn insert(&mut self, new: Slot) {
        let is_long = new.size as usize - 1 > SHORT;
        let hash = if is_long { self.hasher.hash_one(self.long_name(&new)) } else { self.hash_of_short(new.ends) };
        let mut places = (0..).map(|step| (hash as usize).wrapping_add(step) % self.slots.len());
        let free = places.find(|&place| self.slots[place].size == 0).expect("it is never full");
        self.slots[free] = new;
    }

    pub fn clear(&mut self) {
        (self.slots, self.len, self.names) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_in_one_byte_or_only_in_length_are_told_apart() {
        let mut names = Vec::new();
        for len in 0..40 {
            names.push(vec![0; len]);
            names.extend((0..len).map(|odd| (0..len).map(|place| u8::from(place == odd)).collect::<Vec<_>>()));
        }
        let mut known = KnownChannels::default();
        for (position, name) in (0..).zip(&names) {
            assert_eq!(known.find(name), None, "{name:?}");
            known.add(name, 1, position);
        }
        for (position, name) in (0..).zip(&names) {
            assert_eq!(known.find(name), Some((1, position)), "{name:?}");
        }
    }
}
