//! While patterns of both kinds come and go, a publish reaches exactly those that a scan finds.
//!
//! Each line of the input is one step. Its first byte says which, and the rest is its text.

#![no_main]

use std::collections::BTreeMap;
use std::sync::mpsc;

use libpubsub_fuzz::{is_own, may_see, oracle, stretch};
use pubsub::{Broker, Client};

/// A client, and by text and kind the patterns that it should hold.
struct Subscriber {
    client: Client,
    held: BTreeMap<(Vec<u8>, bool), Option<oracle::Path>>,
}

impl Subscriber {
    fn add(&mut self, text: &[u8], is_path: bool) {
        let count = if is_path { self.client.path_subscribe(text) } else { self.client.psubscribe(text) };
        if let Ok(count) = count {
            self.held.insert((text.to_vec(), is_path), is_path.then(|| oracle::Path::new(text).unwrap()));
            assert_eq!(count, self.held.len());
        }
    }

    fn remove(&mut self, place: usize) {
        let Some(key) = self.held.keys().nth(place % self.held.len().max(1)).cloned() else { return };
        self.held.remove(&key);
        let (text, is_path) = key;
        let count = if is_path { self.client.path_unsubscribe(text) } else { self.client.punsubscribe(text) };
        assert_eq!(count, Ok(self.held.len()));
    }

    /// In order of text.
    fn scan(&self, channel: &[u8]) -> Vec<Vec<u8>> {
        let matching = self.held.iter().filter(|((text, _), path)| match path {
            Some(path) => path.matches(channel),
            None => oracle::redis(text, channel),
        });
        matching.map(|((text, _), _)| text.clone()).filter(|text| may_see(text, channel)).collect()
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let broker = Broker::new();
    let (sender, delivered) = mpsc::channel();
    let client = broker.client(move |message| sender.send(message.pattern().unwrap().to_vec()).unwrap());
    let mut subscriber = Subscriber { client, held: BTreeMap::new() };
    let mut channel = Vec::new();

    for line in input.split(|&byte| byte == b'\n').take(32) {
        let Some((step, text)) = line.split_first() else { continue };
        let (is_path, text) = (step & 8 != 0, stretch(text, 300));
        match step % 8 {
            0 | 1 => subscriber.add(&text, is_path),
            // A family of patterns that differ at each `#`, so that nodes grow wide.
            2 if text.len() <= 24 => {
                for other in (b'0'..).take(4 << (step >> 4 & 3)) {
                    let text: Vec<_> = text.iter().map(|&byte| if byte == b'#' { other } else { byte }).collect();
                    subscriber.add(&text, is_path);
                }
            }
            // A family that differs in a class or a gap at each `#`, so that nodes fill with probes.
            5 if text.len() <= 24 => {
                let parts: Vec<_> = text.split(|&byte| byte == b'#').collect();
                for other in ["[0a]", "[Aa]", "[^a]", "[a-c]", "[0-9a-f]", "[^0b]", "[a-é]", "?", "??", "?a", "a?"] {
                    subscriber.add(&parts.join(other.as_bytes()), is_path);
                }
            }
            3 | 4 => text.iter().for_each(|&place| subscriber.remove(place.into())),
            _ => channel = text,
        }

        // The latest channel is tried after every change, so few steps are wasted.
        let count = broker.publish(&channel, "").unwrap();
        let mut found: Vec<_> = delivered.try_iter().collect();
        found.sort();
        assert_eq!(found, subscriber.scan(&channel), "{}", channel.escape_ascii());
        let listed = subscriber.held.keys().filter(|(text, _)| !is_own(text)).count();
        assert_eq!((count, broker.numpat()), (found.len(), listed));
    }

    assert_eq!(subscriber.client.punsubscribe_all(), Ok(0));
    assert_eq!(broker.publish(&channel, ""), Ok(0));
});
