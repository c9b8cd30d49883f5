//! Publishers and readers in processes of their own, which are frozen and killed at random.
//!
//! Each is this test program, running [`member`]. It writes a line to its own log for all that it publishes or reads.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pubsub::{After, Broker, Error, Position, StreamEvent};

use crate::support::Scratch;
use crate::{PATIENCE, eventually, publish_all, read, stream};

const KEEP: usize = 200;
const PUBLISHERS: usize = 4;
const READERS: usize = 8;
const ORDERS: &str = "PUBSUB_TEST_MEMBER";

struct Member(Child);

impl Member {
    fn start(role: &str, url: &str, log: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "chaos::member"]).env(ORDERS, [role, url, log].join("\n")).stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    fn signal(&self, signal: i32) {
        // SAFETY: kill takes no pointer, and the child has not been waited for.
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
    }

    fn succeeds(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A payload whose every byte follows from its first word. Some are long, so that a kill can tear them.
fn payload(word: u64) -> Vec<u8> {
    word.to_le_bytes().repeat(if word.is_multiple_of(16) { 8000 } else { 1 + word as usize % 50 })
}

/// Whole lines only, since a kill can cut the last one short.
fn lines(log: &str) -> Vec<String> {
    let text = fs::read_to_string(log).unwrap_or_default();
    text[..text.rfind('\n').unwrap_or(0)].lines().map(String::from).collect()
}

/// What a member does. In the test run itself it has no orders, and is what the other tests here start.
#[test]
fn member() {
    let Ok(orders) = std::env::var(ORDERS) else { return };
    let [role, url, log] = orders.split('\n').collect::<Vec<_>>()[..] else { panic!("{orders}") };
    let broker = Broker::connect(url).unwrap();
    match role {
        "publish" => publish_until_killed(&broker, log),
        "read" => read_until_killed(&broker, log),
        "fill" => fill_the_disk(&broker),
        "count" => count_descriptors(&broker),
        "exit" => exit_in_mid_publish(url),
        _ => panic!("{role}"),
    }
}

fn publish_until_killed(broker: &Broker, log: &str) {
    let (stream, mut log, start) = (stream(broker, "s", KEEP), File::create(log).unwrap(), Instant::now());
    while start.elapsed() < PATIENCE {
        let word = fastrand::u64(..);
        let position = stream.publish(payload(word)).unwrap();
        log.write_all(format!("{position} {word}\n").as_bytes()).unwrap();
        if word % 8 == 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// It resumes from where the last reader with this log left off.
fn read_until_killed(broker: &Broker, log: &str) {
    let mut earlier = lines(log);
    earlier.truncate(earlier.iter().rposition(|line| !line.starts_with("gap")).map_or(0, |last| last + 1));
    let after = earlier.last().map(|line| line.split(' ').next().unwrap().parse::<Position>().unwrap());
    let mut log = File::options().create(true).append(true).open(log).unwrap();
    log.set_len(earlier.iter().map(|line| line.len() as u64 + 1).sum()).unwrap();
    let mailbox = stream(broker, "s", KEEP).mailbox(after.map_or(After::Start, After::Position)).unwrap();
    while let Ok(event) = mailbox.receive_timeout(PATIENCE) {
        let line = match event {
            StreamEvent::Gap(missed) => format!("gap {missed:?}\n"),
            StreamEvent::Entry(entry) => {
                let word = u64::from_le_bytes(*entry.data().first_chunk().unwrap());
                format!("{} {}\n", entry.position(), if entry.data() == payload(word) { word } else { 0 })
            }
        };
        log.write_all(line.as_bytes()).unwrap();
    }
}

/// A position's second word counts the messages.
fn number_of(line: &str) -> u64 {
    u64::from_str_radix(line.split('-').nth(1).unwrap(), 36).unwrap()
}

fn every_reader_sees_one_order(url: &str, logs: &Scratch) {
    let mut publisher_logs = Vec::new();
    let reader_log = |index: usize| logs.path(&format!("reader{index}"));
    let mut start = |index: usize| {
        if index < READERS {
            return Member::start("read", url, &reader_log(index));
        }
        publisher_logs.push(logs.path(&format!("publisher{}", publisher_logs.len())));
        Member::start("publish", url, publisher_logs.last().unwrap())
    };
    let mut members: Vec<_> = (0..READERS + PUBLISHERS).map(|index| Some(start(index))).collect();
    let broker = Broker::connect(url).unwrap();
    let stream = stream(&broker, "s", KEEP);
    let published = || stream.last().unwrap().map_or(0, |last| number_of(&last.position().to_string()));
    let mut rounds = 0;
    while rounds < 150 || published() < 20 * KEEP as u64 {
        let index = fastrand::usize(..members.len());
        match (&members[index], fastrand::u8(..5)) {
            (None, _) => members[index] = Some(start(index)),
            (Some(_), 0) => members[index] = None,
            (Some(member), 1) => member.signal(libc::SIGSTOP),
            (Some(member), _) => member.signal(libc::SIGCONT),
        }
        std::thread::sleep(Duration::from_millis(fastrand::u64(..25)));
        rounds += 1;
        assert!(rounds < 5000, "the publishers make no progress");
    }

    // Wherever the publishers are frozen, another goes on.
    members[READERS..].iter().flatten().for_each(|publisher| publisher.signal(libc::SIGSTOP));
    (0..5 * KEEP).for_each(|_| _ = stream.publish(payload(2)).unwrap());
    members.truncate(READERS);
    let last = stream.publish(payload(1)).unwrap();
    for (index, reader) in members.iter_mut().enumerate() {
        reader.get_or_insert_with(|| start(index)).signal(libc::SIGCONT);
        eventually(|| lines(&reader_log(index)).contains(&format!("{last} 1")));
    }
    drop(members);

    let mut known = HashMap::new();
    let mut agree = |line: &String| assert_eq!(known.entry(number_of(line)).or_insert_with(|| line.clone()), line);
    publisher_logs.iter().flat_map(|log| lines(log)).for_each(|line| agree(&line));
    for index in 0..READERS {
        let mut next = None;
        for line in lines(&reader_log(index)) {
            if let Some(gap) = line.strip_prefix("gap ") {
                let missed: u64 =
                    gap.trim_matches(|it: char| !it.is_ascii_digit()).parse().expect("nothing is damaged");
                next = next.map(|next| next + missed);
            } else {
                assert!(!line.ends_with(" 0"), "a payload is torn");
                assert_eq!(next.unwrap_or(number_of(&line)), number_of(&line), "reader {index} was not told of a hole");
                next = Some(number_of(&line) + 1);
                agree(&line);
            }
        }
    }
}

#[cfg(feature = "ipc")]
#[test]
fn every_reader_sees_one_order_on_a_bus() {
    every_reader_sees_one_order(&crate::files::Bus::new("chaos").url(), &Scratch::new("chaos-logs"));
}

#[cfg(feature = "redis")]
#[test]
fn every_reader_sees_one_order_on_redis() {
    every_reader_sees_one_order(&crate::support::RedisServer::start(&[]).url(), &Scratch::new("chaos-redis"));
}

/// A limit on a file's length stands in for a full disk, which only root could arrange.
fn fill_the_disk(broker: &Broker) {
    let stream = stream(broker, "s", 1000);
    let limit = libc::rlimit { rlim_cur: 2 << 20, rlim_max: 2 << 20 };
    // SAFETY: the pointer is to a limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
    let kept = (0..).take_while(|_| stream.publish([b'x'; 10_000]).is_ok()).count();
    let failure = stream.publish([b'x'; 10_000]).unwrap_err();
    assert!(failure.error() == Error::Storage && failure.text().starts_with(r#"cannot append to the stream "s""#));
    assert!(kept > 200 && read(&stream, After::Start) == vec!["x".repeat(10_000); kept]);
    assert!(stream.delete().unwrap());
    publish_all(&stream, [1]);
}

#[cfg(feature = "ipc")]
#[test]
fn a_file_that_cannot_grow_is_an_error_and_loses_nothing() {
    let bus = crate::files::Bus::new("full");
    Member::start("fill", &bus.url(), "").succeeds();
}

fn count_descriptors(broker: &Broker) {
    let mut mailboxes = Vec::new();
    let mut least_with = |streams| {
        for index in mailboxes.len()..streams {
            let stream = stream(broker, &index.to_string(), 10);
            publish_all(&stream, [index]);
            mailboxes.push(stream.mailbox(After::Start).unwrap());
        }
        // A sweep holds two or three for a moment.
        let count = |_| {
            std::thread::sleep(Duration::from_millis(20));
            fs::read_dir("/dev/fd").unwrap().count()
        };
        (0..10).map(count).min().unwrap()
    };
    assert_eq!(least_with(10), least_with(1000));
}

#[cfg(feature = "ipc")]
#[test]
fn many_streams_need_no_more_descriptors_than_ten() {
    let bus = crate::files::Bus::new("descriptors");
    Member::start("count", &bus.url(), "").succeeds();
}

fn exit_in_mid_publish(url: &str) {
    let broker = Broker::connect_with(url, pubsub::ConnectOptions::new().close_timeout(PATIENCE)).unwrap();
    let (stream, begun) = (stream(&broker, "s", KEEP), std::sync::Barrier::new(4));
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| (begun.wait(), stream.publish("last"))));
        begun.wait();
        std::thread::sleep(Duration::from_millis(500));
        std::process::exit(0)
    })
}

#[cfg(feature = "redis")]
#[test]
fn an_exit_waits_for_publishes_that_redis_has_not_answered() {
    let server = crate::support::RedisServer::start(&[]);
    server.connect().call(&["CLIENT", "PAUSE", "1500", "WRITE"]);
    Member::start("exit", &server.url(), "").succeeds();
    assert_eq!(read(&stream(&crate::connect(&server.url()), "s", KEEP), After::Start), ["last"; 3]);
}
