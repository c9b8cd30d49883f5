//! Members that die and freeze, and their files.

use std::fs;
use std::path::PathBuf;

use super::support::Scratch;
use super::worker::{entries, start_worker};
use super::*;

struct Bus {
    url: String,
    files: Scratch,
}

impl Bus {
    fn new(name: &str) -> Self {
        let files = Scratch::new(name);
        Self { url: format!("ipc://{}", files.path("")), files }
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.files.path("")).unwrap().map(|file| file.unwrap().path()).collect()
    }

    fn only_file_of_entries(&self) -> PathBuf {
        let found: Vec<_> = self.files().into_iter().filter(|it| it.extension().unwrap() == "presence").collect();
        assert_eq!(found.len(), 1);
        found[0].clone()
    }
}

#[test]
fn closing_and_exiting_leave_at_once_and_a_child_keeps_to_itself() {
    let bus = Bus::new("exits");
    worker::closing_and_exiting_leave_at_once_and_a_child_keeps_to_itself(&bus.url);
}

#[test]
fn a_frozen_members_entries_are_listed_until_it_is_killed_and_nothing_is_left() {
    let bus = Bus::new("killed");
    let mut worker = start_worker(&bus.url, NEVER);
    worker.obey("join 1000");
    worker.freeze();
    let broker = connect(&bus.url);
    let room = broker.presence("room").unwrap();
    assert_eq!(list(&room), entries(1000));
    let mut tally = Tally::new(&broker, "room");
    tally.reach(&entries(1000));
    drop(worker);
    tally.reach(NOBODY);
    assert_eq!((list(&room).len(), tally.events), (0, 2000));

    let _own = room.join("ann", "").unwrap();
    drop(connect(&bus.url));
    drop(broker);
    assert_eq!(bus.files(), [] as [PathBuf; 0]);
}

#[test]
fn a_frozen_watcher_slows_nobody_and_catches_up_and_the_file_stays_small() {
    let bus = Bus::new("frozen");
    let broker = Broker::connect_with(&bus.url, ConnectOptions::new().max_buffered_bytes(64 << 10)).unwrap();
    broker.on_error(|failure, _| panic!("{failure}"));
    let room = broker.presence("room").unwrap();
    let (busy, leaver) = (room.join("busy", "").unwrap(), room.join("leaver", "").unwrap());
    let mut worker = start_worker(&bus.url, NEVER);
    worker.obey("watch");
    worker.obey("reach busy= leaver=");
    worker.freeze();
    (0..20_000).for_each(|round| busy.update(format!("{round:100}")).unwrap());
    drop(leaver);
    (0..5000).for_each(|round| busy.update(format!("{round:100}")).unwrap());
    busy.update("done").unwrap();
    assert!(fs::metadata(bus.only_file_of_entries()).unwrap().len() < 300 << 10);
    worker.thaw();
    worker.obey("reach busy=done");
}

#[test]
fn a_file_that_a_cleaner_removes_comes_back() {
    let bus = Bus::new("cleaner");
    let (one, other) = (connect(&bus.url), connect(&bus.url));
    let _me = one.presence("room").unwrap().join("ann", "").unwrap();
    fs::remove_file(bus.only_file_of_entries()).unwrap();
    Tally::new(&other, "room").reach(&["ann="]);
}

#[test]
fn a_room_can_be_used_while_the_whole_directory_is_gone() {
    let bus = Bus::new("swept");
    let (one, other) = (connect(&bus.url), connect(&bus.url));
    let room = one.presence("room").unwrap();
    let me = room.join("ann", "").unwrap();
    for value in 0..20 {
        // The members may be putting their files back meanwhile.
        drop(fs::remove_dir_all(bus.files.path("")));
        me.update(value.to_string()).unwrap();
        assert_eq!(list(&room), [format!("ann={value}")]);
    }
    Tally::new(&other, "room").reach(&["ann=19"]);
}

#[test]
fn a_join_that_cannot_be_written_fails_and_a_leave_is_written_later() {
    let bus = Bus::new("full");
    let broker = connect(&bus.url);
    let (mut tally, mut worker) = (Tally::new(&broker, "room"), start_worker(&bus.url, NEVER));
    worker.obey("join 2");
    tally.reach(&entries(2));
    for order in ["limit 1", "fail", "leave", "fail", "limit 1000000000"] {
        worker.obey(order);
    }
    assert_eq!(tally.take(1), ["Leave 1="]);
    assert_eq!(list(&broker.presence("room").unwrap()), entries(1));
}

#[test]
fn a_damaged_file_gives_only_entries_that_were_written() {
    let bus = Bus::new("damaged");
    let mut worker = start_worker(&bus.url, NEVER);
    worker.obey("join 8");
    worker.freeze();
    let (path, broker) = (bus.only_file_of_entries(), connect(&bus.url));
    let (sound, room, mut tally) =
        (fs::read(&path).unwrap(), broker.presence("room").unwrap(), Tally::new(&broker, "room"));
    let mut check = |bytes: &[u8]| {
        fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).unwrap();
        let listed = list(&room);
        assert_eq!(listed, entries(listed.len()));
        tally.reach(&listed);
        listed.len()
    };
    let record_len = (sound.len() - 8) / 8;
    for place in 0..sound.len() {
        let (mut flipped, before) = (sound.clone(), place.saturating_sub(8) / record_len);
        flipped[place] ^= 1 << (place % 8);
        assert_eq!((check(&flipped), check(&sound[..place])), (before, before));
    }
    assert_eq!(check(&[&sound[..], &[0xff; 64]].concat()), 8);
}

#[test]
fn a_member_whose_descriptors_are_closed_keeps_its_entries_and_its_watch() {
    let bus = Bus::new("daemon");
    let broker = connect(&bus.url);
    let (room, mut worker) = (broker.presence("room").unwrap(), start_worker(&bus.url, NEVER));
    let (me, mut tally) = (room.join("ann", "1").unwrap(), Tally::new(&broker, "room"));
    for order in ["join 2", "watch", "reach ann=1 0= 1=", "daemonize", "update after"] {
        worker.obey(order);
    }
    tally.reach(&["ann=1", "0=after", "1="]);
    me.update("2").unwrap();
    worker.obey("reach ann=2 0=after 1=");
}
