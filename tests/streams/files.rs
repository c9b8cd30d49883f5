//! The files that keep a bus's streams, and what may befall them.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use pubsub::{After, Broker, ConnectOptions, Error, StreamOptions};

use crate::support::Scratch;
use crate::{eventually, publish_all, read, stream, take, texts};

/// The length of a record with a payload of one byte, and of a header with a name of one.
const RECORD: u64 = 58;
const HEADER: u64 = 69;

pub struct Bus(Scratch);

impl Bus {
    pub fn new(name: &str) -> Self {
        Self(Scratch::new(name))
    }

    pub fn url(&self) -> String {
        format!("ipc://{}", self.0.path("bus"))
    }

    pub fn join(&self) -> Broker {
        Broker::connect(self.url()).unwrap()
    }

    pub fn directory(&self) -> PathBuf {
        self.0.path("bus/streams").into()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.directory()).into_iter().flatten().map(|entry| entry.unwrap().path());
        paths.filter(|path| !path.ends_with("usage")).collect()
    }

    fn only_file(&self) -> fs::File {
        let [path] = &self.files()[..] else { panic!("there are {:?}", self.files()) };
        fs::File::options().read(true).write(true).open(path).unwrap()
    }
}

#[test]
fn streams_outlive_every_member() {
    let bus = Bus::new("outlive");
    let positions = publish_all(&stream(&bus.join(), "s", 10), 1..=3);
    assert_eq!(read(&stream(&bus.join(), "s", 10), positions[0]), ["2", "3"]);
    stream(&bus.join(), "s", 10).delete().unwrap();
    assert!(!bus.directory().exists());
}

#[test]
fn trimmed_messages_leave_the_disk_and_positions_still_hold() {
    let bus = Bus::new("compact");
    let (one, other) = (bus.join(), bus.join());
    let (writer, reader) = (stream(&one, "s", 300), stream(&other, "s", 300));
    let payload = |number: usize| format!("{number:1000}");
    let mut positions = Vec::new();
    for number in 0..10_000 {
        positions.push(writer.publish(payload(number)).unwrap());
        if number % 97 == 0 && number > 300 {
            assert_eq!(
                read(&reader, positions[number - 300]),
                (number - 299..=number).map(payload).collect::<Vec<_>>()
            );
        }
    }
    assert_eq!(read(&reader, positions[0])[..2], ["gap 9699".into(), payload(9700)]);
    eventually(|| bus.files().iter().flat_map(fs::metadata).map(|file| file.len()).sum::<u64>() < 700_000);
    assert_eq!(read(&reader, After::Start), (9700..10_000).map(payload).collect::<Vec<_>>());
}

#[test]
fn a_member_that_uses_no_stream_removes_expired_ones() {
    for joins_first in [true, false] {
        let bus = Bus::new("expire");
        let (early, publisher) = (joins_first.then(|| bus.join()), bus.join());
        eventually(|| early.as_ref().is_none_or(|early| early.members() == Some(2)));
        publisher.stream("s", StreamOptions::new().ttl(Duration::from_millis(300))).unwrap().publish("").unwrap();
        drop(publisher);
        let _idle = early.unwrap_or_else(|| bus.join());
        eventually(|| bus.files().is_empty());
    }
}

/// `compacted` also has a torn record, and a seal that does not hold. `sealed` was in mid compaction, and its copy
/// is missing.
#[test]
fn the_samples_of_version_1_are_read_and_appended_to() {
    let (bus, samples) = (Bus::new("samples"), PathBuf::from("tests/data/streams/1"));
    fs::create_dir_all(bus.directory()).unwrap();
    for sample in fs::read_dir(samples.join("files")).unwrap().map(Result::unwrap) {
        fs::write(bus.directory().join(sample.file_name()), fs::read(sample.path()).unwrap()).unwrap();
    }
    crate::check_samples(&bus.join(), &fs::read_to_string(samples.join("files.txt")).unwrap());
}

#[test]
fn only_growth_fails_at_the_limit() {
    let bus = Bus::new("limit");
    let join = || Broker::connect_with(bus.url(), ConnectOptions::new().max_kept_bytes(1 << 20)).unwrap();
    crate::behaviour::only_growth_fails_at_the_limit(&join(), &join());
}

#[test]
fn a_record_torn_at_any_byte_is_passed_over() {
    let bus = Bus::new("torn");
    for written in 1..RECORD + 9 {
        let broker = bus.join();
        let writer = stream(&broker, "s", 10);
        writer.delete().unwrap();
        publish_all(&writer, [1, 1_000_000_000]);
        drop(broker);
        bus.only_file().set_len(HEADER + RECORD + written).unwrap();
        let broker = bus.join();
        let stream = stream(&broker, "s", 10);
        assert_eq!(read(&stream, After::Start), ["1"], "{written}");
        publish_all(&stream, [2, 3]);
        assert_eq!(read(&crate::stream(&bus.join(), "s", 10), After::Start), ["1", "2", "3"], "{written}");
    }
}

#[test]
fn damage_to_any_byte_is_a_gap() {
    let bus = Bus::new("damage");
    let broker = bus.join();
    publish_all(&stream(&broker, "s", 10), 1..=3);
    let (path, sound) = (bus.files().remove(0), fs::read(&bus.files()[0]).unwrap());
    for offset in 0..sound.len() {
        let mut damaged = sound.clone();
        damaged[offset] ^= 0x10;
        fs::remove_file(&path).unwrap();
        fs::write(&path, damaged).unwrap();
        let mut expected = texts(1..=3);
        match (offset as u64).checked_sub(HEADER) {
            Some(offset) => expected[(offset / RECORD) as usize] = "gap ?".into(),
            None => expected = vec!["gap ?".into()],
        }
        let stream = stream(&broker, "s", 10);
        assert_eq!(read(&stream, After::Start), expected, "{offset}");
        publish_all(&stream, [4]);
        assert_eq!(read(&stream, After::Start).last().unwrap(), "4", "{offset}");
    }
}

#[test]
fn a_file_that_is_cut_short_or_deleted_is_a_gap() {
    let bus = Bus::new("cut");
    let (one, other) = (bus.join(), bus.join());
    let (writer, reader) = (stream(&one, "s", 10), stream(&other, "s", 10));
    let old = publish_all(&writer, 1..=4);
    let mailbox = reader.mailbox(After::Start).unwrap();
    assert_eq!(take(&mailbox, 4), texts(1..=4));

    bus.only_file().set_len(HEADER + 2 * RECORD).unwrap();
    let new = publish_all(&writer, 5..=7);
    assert!(!old.iter().any(|position| new.contains(position)));
    assert_eq!(take(&mailbox, 4), ["gap ?", "5", "6", "7"]);
    assert_eq!(read(&reader, old[3]), ["gap ?", "5", "6", "7"]);

    bus.only_file().set_len(0).unwrap();
    publish_all(&writer, [8]);
    assert_eq!(take(&mailbox, 2), ["gap ?", "8"]);

    fs::remove_dir_all(bus.directory()).unwrap();
    assert_eq!(take(&mailbox, 1), ["gap ?"]);
    publish_all(&writer, [9]);
    assert_eq!(take(&mailbox, 1), ["9"]);

    fs::rename(bus.0.path("bus"), bus.0.path("swept")).unwrap();
    fs::remove_dir_all(bus.0.path("swept")).unwrap();
    publish_all(&writer, [10]);
    assert_eq!(take(&mailbox, 2), ["gap ?", "10"]);
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let bus = Bus::new("newer");
    publish_all(&stream(&bus.join(), "s", 10), [1]);
    let prefix = b"PUBSUBST\x02\0\0\0";
    bus.only_file().write_all_at(&[&prefix[..], &crc32fast::hash(prefix).to_le_bytes()].concat(), 0).unwrap();
    let broker = bus.join();
    let stream = stream(&broker, "s", 10);
    for failure in [stream.publish("").unwrap_err(), stream.last().unwrap_err(), stream.delete().unwrap_err()] {
        assert!(failure.error() == Error::Unsupported && failure.text().contains("version 2"), "{failure}");
    }
    assert_eq!(bus.only_file().metadata().unwrap().len(), HEADER + RECORD);
}

#[test]
fn only_who_may_write_in_the_directory_can_reach_the_files() {
    for (directory, streams, file) in [(0o755, 0o700, 0o600), (0o775, 0o770, 0o660), (0o1777, 0o777, 0o666)] {
        let bus = Bus::new("private");
        fs::create_dir(bus.0.path("bus")).unwrap();
        fs::set_permissions(bus.0.path("bus"), fs::Permissions::from_mode(directory)).unwrap();
        publish_all(&stream(&bus.join(), "s", 10), [1]);
        let mode = |path| fs::metadata(path).unwrap().mode() & 0o7777;
        assert_eq!((mode(bus.directory()), mode(bus.files().remove(0))), (streams, file));
    }
}
