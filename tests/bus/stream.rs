//! Numbered messages that show whether any was lost, repeated, reordered or torn.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::*;

pub const CHANNEL: &str = "stream";

/// The sender, the number, and then `len` bytes that depend on both.
pub fn numbered(sender: u64, number: u64, len: usize) -> Vec<u8> {
    [&sender.to_le_bytes()[..], &number.to_le_bytes(), &vec![(sender * 31 + number) as u8; len]].concat()
}

/// A thread that publishes until it is stopped. It flushes now and then, which bounds its memory and the readers'.
pub struct Flood(Arc<AtomicBool>, JoinHandle<u64>);

impl Flood {
    /// The lengths go up to `longest`.
    pub fn start(broker: &Broker, sender: u64, longest: usize) -> Self {
        let (broker, stop) = (broker.clone(), Arc::new(AtomicBool::new(false)));
        let stopped = stop.clone();
        let work = move || {
            let (mut sent, start) = (0, Instant::now());
            while !stopped.load(Relaxed) && start.elapsed() < 2 * PATIENCE {
                broker.publish(CHANNEL, numbered(sender, sent, fastrand::usize(..=longest))).unwrap();
                sent += 1;
                if sent % 64 == 0 {
                    broker.flush(PATIENCE).unwrap();
                }
            }
            broker.flush(PATIENCE).unwrap();
            sent
        };
        Self(stop, std::thread::spawn(work))
    }

    /// Returns how many it sent.
    pub fn stop(self) -> u64 {
        self.0.store(true, Relaxed);
        self.1.join().unwrap()
    }
}

/// What has come from one sender.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Run {
    pub first: u64,
    pub count: u64,
    /// How often a message was torn, or was not the one after the last.
    pub faults: u64,
}

/// A reader that checks every message.
pub struct Checker {
    mailbox: Arc<Mailbox>,
    runs: Arc<Mutex<BTreeMap<u64, Run>>>,
}

impl Checker {
    pub fn start(member: &Member, options: MailboxOptions) -> Self {
        let this = Self { mailbox: Arc::new(member.subscribed(CHANNEL, options)), runs: Arc::default() };
        let (mailbox, runs) = (this.mailbox.clone(), this.runs.clone());
        std::thread::spawn(move || {
            while let Ok(message) = mailbox.receive() {
                let word = |at: usize| u64::from_le_bytes(message.data()[at..at + 8].try_into().unwrap());
                let is_whole = message.data() == numbered(word(0), word(8), message.data().len() - 16);
                let mut runs = runs.lock().unwrap();
                let run = runs.entry(word(0)).or_insert(Run { first: word(8), ..Run::default() });
                run.faults += u64::from(!is_whole || word(8) != run.first + run.count);
                run.count += 1;
            }
        });
        this
    }

    pub fn run(&self, sender: u64) -> Run {
        self.runs.lock().unwrap().get(&sender).copied().unwrap_or_default()
    }

    pub fn faults(&self) -> u64 {
        self.runs.lock().unwrap().values().map(|run| run.faults).sum::<u64>()
            + self.mailbox.dropped()
            + self.mailbox.gaps()
    }

    /// Waits for exactly the first `count` of a sender's messages.
    #[track_caller]
    pub fn expect_all(&self, sender: u64, count: u64) {
        eventually(|| self.run(sender).count >= count || self.faults() > 0);
        assert_eq!((self.run(sender), self.faults()), (Run { first: 0, count, faults: 0 }, 0));
    }
}

impl Drop for Checker {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}
