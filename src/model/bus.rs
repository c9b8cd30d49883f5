//! One of the bus's rings: its writer against a reader that sleeps. Two cells stand in for its segments.

use std::sync::Arc;

use loom::cell::UnsafeCell;

use super::check::{check, spawn};
use super::fixtures::Alarm;
use crate::net::positions::{Positions, Sleeps};

#[derive(Default)]
struct Ring {
    writer: Positions,
    reader: Positions,
    sleeps: Sleeps,
    socket: Alarm,
    /// The record at each position is that position, in the cell of its parity.
    cells: [UnsafeCell<u64>; 2],
}

// SAFETY: loom checks each use of the cells.
unsafe impl Sync for Ring {}

impl Ring {
    /// Returns whether it woke the reader.
    fn write(&self, position: u64, woken_from: &mut u64) -> bool {
        // SAFETY: loom checks that no read races with this.
        self.cells[position as usize % 2].with_mut(|cell| unsafe { *cell = position });
        let must_wake = self.writer.announce(position + 1, &self.sleeps, woken_from);
        must_wake.then(|| self.socket.0.wake()).is_some()
    }

    /// Returns how far it has taken.
    fn read(&self, taken: u64) -> u64 {
        let written = self.writer.written().max(taken);
        for position in taken..written {
            // SAFETY: loom checks that no write races with this.
            assert_eq!(self.cells[position as usize % 2].with(|cell| unsafe { *cell }), position);
            self.reader.set_taken(position + 1);
        }
        written
    }

    /// As the bus's thread does.
    fn read_until(&self, end: u64) {
        let mut taken = 0;
        loop {
            self.sleeps.add();
            taken = self.read(taken);
            if taken == end {
                return;
            }
            self.socket.wait();
        }
    }
}

#[test]
fn a_sleeping_reader_gets_each_record_and_is_woken_once_for_each_sleep() {
    check(3, &[0, 1, 2], || {
        let ring = Arc::<Ring>::default();
        let own = ring.clone();
        let reader = spawn(move || own.read_until(2));
        let mut woken_from = 0;
        let wake_ups = (0..2).filter(|&position| ring.write(position, &mut woken_from)).count();
        reader.join().unwrap();
        wake_ups
    });
}

#[test]
fn a_segment_is_reused_only_after_its_reader_has_left_it() {
    check(3, &[false, true], || {
        let ring = Arc::<Ring>::default();
        (0..2).for_each(|position| _ = ring.write(position, &mut 0));
        let own = ring.clone();
        let writer = spawn(move || (own.reader.taken() > 0).then(|| own.write(2, &mut 0)).is_some());
        ring.read(0);
        writer.join().unwrap()
    });
}
