//! The fuzzer's way to what presence reads from Redis. It is compiled into `redis::presence` under `cfg(fuzzing)` only.

use super::format::{What, answer, news};
use crate::net::redis::resp::Frame;
use crate::{Presence, PresenceEntry};

fn check(entry: &PresenceEntry) {
    assert_eq!(32 + entry.key().len() + entry.value().len(), entry.as_bytes().len());
}

impl Presence {
    /// Reads any bytes as a published change and as a member of the sorted set, alone and after a start that is sound.
    pub fn fuzz_record(bytes: &[u8]) {
        let digits = |count| "1".repeat(count);
        for start in [String::new(), digits(48), format!("{}P{}", digits(48), digits(32))] {
            if let Some(What::Put(entry, _)) = news(&[start.as_bytes(), bytes].concat()).map(|news| news.what) {
                check(&entry);
            }
        }
        for start in [String::new(), format!("r1:ae{}:{}", digits(16), digits(40))] {
            let head = format!("*6\r\n$4\r\ndone\r\n:1\r\n:1\r\n:1\r\n:1\r\n${}\r\n{start}", start.len() + bytes.len());
            let frame = [head.as_bytes(), bytes, b"\r\n"].concat();
            let readings = answer(Frame::new(&frame)).map(|answer| answer.readings).unwrap_or_default();
            readings.iter().flat_map(|reading| &reading.entries).for_each(check);
        }
    }
}
