//! The fuzzer's way to what the seats of a group say on Redis. It is compiled into `group::dealer` under
//! `cfg(fuzzing)` only.

use super::queue::{Queue, most_generous};
use super::table::Table;
use super::wire::{Address, Item, Letter, Marker, Note, Standing};
use crate::Broker;

/// The formats are mostly small numbers, so each byte below 128 stands for a whole one.
fn widen(bytes: &[u8]) -> Vec<u8> {
    bytes
        .iter()
        .flat_map(|&byte| if byte < 128 { u64::from(byte).to_le_bytes().to_vec() } else { vec![byte - 128] })
        .collect()
}

fn read_letter(bytes: &[u8]) -> Option<Letter> {
    let letter = Letter::from_bytes(bytes)?;
    let written = letter.to_bytes();
    assert_eq!(Letter::from_bytes(&written).unwrap().to_bytes(), written);
    Some(letter)
}

fn read_standing(bytes: &[u8]) -> Option<Standing> {
    let standing = Standing::from_bytes(bytes)?;
    let written = standing.to_bytes();
    assert_eq!(Standing::from_bytes(&written).unwrap().to_bytes(), written);
    Some(standing)
}

impl Broker {
    /// Reads any bytes as a marker, a seat's entry and a letter. Then it deals the letter's messages to the seat's
    /// members, and none may come twice or vanish. The entry ends at the first byte 255.
    pub fn fuzz_letter(bytes: &[u8]) {
        if let Some((marker, from, claim)) = Marker::from_bytes(bytes) {
            assert!(bytes.starts_with(&marker.to_bytes(from, claim)));
        }
        drop((read_letter(bytes), read_standing(bytes)));
        let mut halves = bytes.splitn(2, |&byte| byte == 255).map(widen);
        let members = read_standing(&halves.next().unwrap_or_default()).unwrap_or_default().members;
        let note = read_letter(&halves.next().unwrap_or_default()).map(|letter| letter.note);
        let Some(Note::Deal { items, .. } | Note::Return(items)) = note else { return };

        let (mut table, mut queue, seat) = (Table::default(), Queue::default(), Address { broker: 1, seat: 1 });
        table.seat(seat, &members);
        queue.options = most_generous(table.options()).unwrap_or_default();
        let weight = |item: &Item| if let Item::Gap(count) = item { *count } else { 1 };
        let queued: u64 = items.iter().filter(|item| queue.push((*item).clone(), |_| ())).map(weight).sum();
        table.make_all_ready();
        let dealt: Vec<_> = table.deal(&mut queue).into_iter().flat_map(|(_, batch)| batch).collect();
        assert_eq!(dealt.iter().chain(&queue.take_all()).map(weight).sum::<u64>(), queued);
    }
}
