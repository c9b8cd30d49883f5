//! Whatever another member says or writes, a member neither crashes, nor delivers a message that was not written, nor
//! keeps anything of that member's once it has gone.

#![no_main]

use std::cell::RefCell;

use pubsub::{Broker, MailboxOptions, Overflow};

const MESSAGES: usize = 1;
const WORDS: usize = 3;
/// The part of the control memory that is for groups.
const GROUPS: usize = 4;
const PAGE: u64 = 4096;

/// Where the words that mean something start: in the control memory, the ring, two chunks, the file and the four feeds.
const PLACES: [(usize, u64); 16] = [
    (0, 256),
    (0, 280 + (1 << 14)),
    (MESSAGES, 0),
    (MESSAGES, PAGE),
    (MESSAGES, PAGE + 64),
    (MESSAGES, 2 * PAGE),
    (2, 32),
    (2, 128),
    (WORDS, 0),
    (WORDS, 384),
    (WORDS, 768),
    (WORDS, 896),
    (WORDS, 896 + 128),
    (WORDS, 896 + 256),
    (WORDS, 896 + 384 + 128),
    (WORDS, 896 + 384 + 256),
];

/// Likewise for groups: the counts of lines, the offers, two lines, a line's chunk and its record, and the leases.
const PLACES_OF_GROUPS: [(usize, u64); 8] = [
    (GROUPS, 768),
    (GROUPS, 768 + 64),
    (GROUPS, 0),
    (GROUPS, 256),
    (MESSAGES, 3 * PAGE),
    (MESSAGES, 3 * PAGE + 64),
    (WORDS, 2048),
    (WORDS, 2432),
];

fn words<const N: usize>(words: [u64; N]) -> Vec<u8> {
    words.map(u64::to_ne_bytes).concat()
}

type Target = Box<dyn FnMut(&[u8])>;

thread_local! {
    static TARGET: RefCell<Target> = RefCell::new(target());
}

fn target() -> Target {
    let directory = format!("{}/target/bus-{}", env!("CARGO_MANIFEST_DIR"), std::process::id());
    std::fs::create_dir_all(&directory).unwrap();
    let broker = Broker::new();
    broker.on_error(|_, _| ());
    let mut member = broker.fuzzed_member(&directory);
    // The first two read in place, and the last gets copies.
    let mailboxes = [Overflow::Block, Overflow::DropOldest, Overflow::DropNewest]
        .map(|overflow| broker.mailbox(MailboxOptions::new().max_messages(8).overflow(overflow)));
    mailboxes[0].psubscribe("*").and(mailboxes[1].subscribe("a")).and(mailboxes[2].path_subscribe("**/b")).unwrap();
    let worker = broker.mailbox(MailboxOptions::new().group("g").prefetch(4));
    worker.psubscribe("*").unwrap();

    Box::new(move |input| {
        let is_written = |byte: &u8| [0, 1, 32, b'a'].contains(byte) || input.contains(byte);
        let Some((&[choices, cut], rest)) = input.split_first_chunk() else { return };
        let is_noisy = choices % 8 == 0;
        let (noise, mut steps) = rest.split_at(if is_noisy { rest.len().min(usize::from(cut % 40)) } else { 0 });
        let mut visitor = member.visit(noise, if is_noisy { usize::from(choices / 8) % 5 } else { 4 });
        // Both feeds start with an open span, of one message.
        visitor.write(MESSAGES, 0, &words([1 | 1 << 32, 0, 0, 0]));
        visitor.write(MESSAGES, PAGE, &words([32, 0, 0, 0, 0, 0, 0, 0, 1 | 1 << 32, 1, b'a'.into(), 1]));
        [0, 384].into_iter().for_each(|feed| visitor.write(WORDS, feed, &words([1, 0, 7 << 32])));
        // So does one line, on the last page.
        visitor.write(MESSAGES, 3 * PAGE, &words([32, 0, 0, 0, 0, 0, 0, 0, 1 | 1 << 32, 1, b'a'.into(), 1]));
        visitor.write(GROUPS, 768, &words([1 << 39 | 3, 0, 0, 0, visitor.group_of(&worker), 2]));
        visitor.write(GROUPS, 0, &words([1, 1]));

        while let Some((&[step, place, len], rest)) = steps.split_first_chunk() {
            let (bytes, rest) = rest.split_at(rest.len().min(usize::from(len % 32)));
            steps = rest;
            match step {
                0..128 => {
                    let places = if step < 96 { &PLACES[..] } else { &PLACES_OF_GROUPS };
                    let (part, start) = places[usize::from(step) % places.len()];
                    visitor.write(part, start + u64::from(place), bytes);
                }
                128..144 => visitor.subscribe(place, bytes, None),
                144..160 => visitor.subscribe(place, bytes, Some((visitor.group_of(&worker), step - 144))),
                160..208 => visitor.be_written(bytes, usize::from(place) * 16, step % 2 == 0),
                208..232 => assert!(visitor.be_taken_from(&worker).iter().all(is_written)),
                _ => drop(visitor.be_read()),
            }
        }
        visitor.be_read();
        drop(visitor);
        member.tidy(&worker);

        for message in mailboxes.iter().flat_map(|mailbox| std::iter::from_fn(|| mailbox.try_receive().ok())) {
            let mut bytes = message.channel().iter().chain(message.data());
            assert!(bytes.all(is_written), "{message:?}");
        }
        // The member lives as long as its broker has a handle.
        let _ = &broker;
    })
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET.with_borrow_mut(|target| target(input)));
