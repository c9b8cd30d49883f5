//! Streams, on every URL that this build has.

#[cfg(feature = "redis")]
#[path = "../support/cluster.rs"]
mod cluster;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/wait.rs"]
mod wait;

mod behaviour;
#[cfg(any(feature = "ipc", feature = "redis"))]
#[cfg_attr(not(feature = "ipc"), allow(dead_code))]
mod chaos;
#[cfg(feature = "ipc")]
mod files;
#[cfg(feature = "redis")]
mod redis;

use std::time::Duration;

use pubsub::{After, Broker, Stream, StreamEvent, StreamMailbox, StreamOptions};
use wait::eventually;

const PATIENCE: Duration = Duration::from_secs(30);

/// On Redis, a reader hears of a deletion within a heartbeat.
fn connect(url: &str) -> Broker {
    Broker::connect_with(url, pubsub::ConnectOptions::new().heartbeat(Duration::from_secs(2))).unwrap()
}

fn stream(broker: &Broker, name: &str, keep: usize) -> Stream {
    broker.stream(name, StreamOptions::new().keep(keep)).unwrap()
}

/// A payload as it is, and a gap as `gap 3` or `gap ?`.
fn show(event: StreamEvent) -> String {
    match event {
        StreamEvent::Entry(entry) => String::from_utf8_lossy(entry.data()).into(),
        StreamEvent::Gap(Some(missed)) => format!("gap {missed}"),
        StreamEvent::Gap(None) => "gap ?".into(),
    }
}

fn read(stream: &Stream, after: impl Into<After>) -> Vec<String> {
    stream.read(after.into(), usize::MAX).unwrap().into_iter().map(show).collect()
}

fn take(mailbox: &StreamMailbox, count: usize) -> Vec<String> {
    (0..count).map(|_| show(mailbox.receive_timeout(PATIENCE).unwrap())).collect()
}

/// Publishes each number as text.
fn publish_all(stream: &Stream, numbers: impl IntoIterator<Item = usize>) -> Vec<pubsub::Position> {
    numbers.into_iter().map(|number| stream.publish(number.to_string()).unwrap()).collect()
}

fn texts(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

/// Each line of `expected` has a stream's name, and the position and payload of a message that it keeps.
#[cfg(any(feature = "ipc", feature = "redis"))]
fn check_samples(broker: &Broker, expected: &str) {
    let lines: Vec<Vec<_>> = expected.lines().map(|line| line.split(' ').collect()).collect();
    let streams: Vec<_> = lines.chunk_by(|one, other| one[0] == other[0]).collect();
    assert_eq!(broker.streams("*").unwrap(), streams.iter().map(|kept| kept[0][0].as_bytes()).collect::<Vec<_>>());
    for kept in streams {
        let (stream, payloads): (_, Vec<_>) =
            (stream(broker, kept[0][0], 100), kept.iter().map(|line| line[2]).collect());
        assert_eq!(read(&stream, After::Start), payloads);
        assert_eq!(stream.last().unwrap().unwrap().position().to_string(), kept[kept.len() - 1][1]);
        stream.publish("new").unwrap();
        for (index, line) in kept.iter().enumerate() {
            let after: pubsub::Position = line[1].parse().unwrap();
            assert_eq!(read(&stream, after), [&payloads[index + 1..], &["new"]].concat());
        }
    }
}
