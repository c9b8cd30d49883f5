//! The fuzzer's way to a member's presence file with no disk. It is compiled into `presence::files` under
//! `cfg(fuzzing)` only.

use super::format::{read_record, record_len, write_record};
use crate::{Presence, PresenceChange, PresenceEntry};

/// Reads records until one fails. They must be just the bytes that writing them again gives, which are returned.
fn read(file: &[u8]) -> Vec<u8> {
    let (mut rest, mut buffer, mut written, mut len) = (file, Vec::new(), Vec::new(), 0);
    while let Some((room, event)) = read_record(&mut rest, &mut buffer) {
        assert_eq!(32 + event.entry.key().len() + event.entry.value().len(), event.entry.as_bytes().len());
        write_record(&mut written, room, event.kind, &event.entry);
        len += record_len(room, &event.entry);
    }
    assert!(file.starts_with(&written) && len == written.len() as u64);
    written
}

impl Presence {
    /// Reads any bytes as a file, and as one record that has the right checksum. Then it reads a sound file that has
    /// been cut short, which must give every whole record.
    pub fn fuzz_file(bytes: &[u8]) {
        read(bytes);
        let Some((&cut, rest)) = bytes.split_first() else { return };
        let room_len = usize::from(cut % 8).min(rest.len());
        let lens = [room_len, rest.len() - room_len].map(|len| (len as u32).to_le_bytes());
        let checked = [lens.as_flattened(), rest].concat();
        read(&[&crc32fast::hash(&checked).to_le_bytes()[..], &checked].concat());

        let (mut file, mut ends) = (Vec::new(), vec![0]);
        for (id, part) in (0..).zip(rest.split(|&byte| byte == cut).take(8)) {
            let (key, value) = part.split_at(part.len().min(100) / 2);
            write_record(&mut file, key, PresenceChange::Join, &PresenceEntry::new(id, 1, 1, key, value));
            ends.push(file.len());
        }
        let len = file.len().saturating_sub(cut.into());
        assert_eq!(Some(read(&file[..len]).len()), ends.into_iter().rfind(|&end| end <= len));
    }
}
