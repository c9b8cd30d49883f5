//! A broker in a process of its own, which can be frozen and killed. It is this test program, running [`work`].

use super::child::Child;
use super::*;

crate::in_the_child!(work);

pub fn start_worker(url: &str, heartbeat: Duration) -> Child {
    Child::start_with(&format!("{} {url}", heartbeat.as_millis()))
}

/// The entries of `join COUNT`.
pub fn entries(count: usize) -> Vec<String> {
    (0..count).map(|key| format!("{key}=")).collect()
}

/// Returns once a forked child has done `work` and has exited.
fn in_child(work: impl FnOnce()) {
    // SAFETY: the child runs only the library, which is made for that, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // A panic would end only this thread, and the status would not show it.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        std::process::exit(i32::from(outcome.is_err()));
    }
    let mut status = 1;
    // SAFETY: the pointer is to a status.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

/// Forks a child that tries the entries it has inherited, joins for itself, and exits.
fn fork(room: &Presence, inherited: &mut Vec<pubsub::Joined>) {
    in_child(|| {
        assert_fails(inherited[0].update("child"), Error::Forked, "forked");
        inherited.clear();
        std::mem::forget(room.join("child", "").unwrap());
        assert_eq!(list(room), ["0=", "1=", "child="]);
    });
}

/// Forks a child that has a mailbox's watch, a handler's, and one that it drops. The room has the entry `0`.
fn fork_with_watches(broker: &Broker, room: &Presence, is_embedded: bool) {
    let (sender, heard) = std::sync::mpsc::channel();
    let tell = move |event: &PresenceEvent| sender.send(format!("{:?} {}", event.kind, show(&event.entry))).unwrap();
    let _watch = room.watch(tell).unwrap();
    let hear = |count| (0..count).map(|_| heard.recv_timeout(PATIENCE).unwrap()).collect::<Vec<_>>();
    let [mut kept, mut dropped] = [(); 2].map(|()| Tally::new(broker, "room"));
    assert_eq!([hear(1), kept.take(1), dropped.take(1)], [["Join 0="]; 3]);
    in_child(|| {
        drop(dropped.watch);
        let me = room.join("child", "").unwrap();
        let mut expected = vec!["Leave 0=", "Join child="];
        if !is_embedded {
            room.flush(PATIENCE).unwrap();
            assert_eq!((kept.mailbox.try_receive().err(), heard.try_recv().ok()), (Some(Error::Forked), None));
            broker.rejoin().and_then(|()| broker.rejoin()).unwrap();
            room.flush(PATIENCE).unwrap();
            expected.insert(1, "Join 0=");
        }
        drop(me);
        expected.push("Leave child=");
        assert_eq!(hear(expected.len()), expected);
        assert_eq!(kept.take(expected.len()), expected);
        assert_eq!(dropped.mailbox.try_receive().err(), Some(Error::Timeout));
    });
}

fn limit_files(bytes: u64) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
}

/// What a worker does. When its input ends, it exits with its broker open.
fn work(orders: &str) {
    let (heartbeat, url) = orders.split_once(' ').unwrap();
    let broker = connect_beating(url, Duration::from_millis(heartbeat.parse().unwrap()));
    broker.on_error(|_, _| ());
    let (room, mut joined, mut tally) = (broker.presence("room").unwrap(), Vec::new(), None);
    for line in std::io::stdin().lines() {
        match line.unwrap().split(' ').collect::<Vec<_>>()[..] {
            ["join", count] => {
                joined.extend((0..count.parse().unwrap()).map(|key: u32| room.join(key.to_string(), "").unwrap()))
            }
            ["update", value] => joined[0].update(value).unwrap(),
            ["leave"] => drop(joined.pop()),
            ["watch"] => tally = Some(Tally::new(&broker, "room")),
            ["reach", ref expected @ ..] => tally.as_mut().unwrap().reach(expected),
            ["fork"] => fork(&room, &mut joined),
            ["fork", "watching"] => fork_with_watches(&broker, &room, url.starts_with("memory:")),
            // SAFETY: the program has no descriptor of its own among them.
            ["daemonize"] => (3..1024).for_each(|descriptor| _ = unsafe { libc::close(descriptor) }),
            ["limit", bytes] => limit_files(bytes.parse().unwrap()),
            ["fail"] => assert_fails(room.join("more", ""), Error::Storage, "ulimit -f"),
            ref order => panic!("{order:?}"),
        }
        room.flush(PATIENCE).unwrap();
        println!("ok");
    }
    std::process::exit(0);
}

/// What holds for processes on a bus and on Redis alike, with no heartbeat to help.
pub fn closing_and_exiting_leave_at_once_and_a_child_keeps_to_itself(url: &str) {
    let (broker, closing) = (connect(url), connect(url));
    let (room, mut tally) = (broker.presence("room").unwrap(), Tally::new(&broker, "room"));
    let kept = closing.presence("room").unwrap().join("ann", "").unwrap();
    assert_eq!(tally.take(1), ["Join ann="]);
    kept.update("bye").unwrap();
    drop(closing);
    assert_eq!(list(&room), NOBODY);
    assert_eq!(tally.take(2), ["Update ann=bye", "Leave ann=bye"]);

    let mut worker = start_worker(url, NEVER);
    worker.obey("join 2");
    worker.obey("fork");
    worker.obey("update parent");
    tally.reach(&["0=parent", "1="]);
    eventually(|| list(&room) == ["0=parent", "1="]);
    worker.obey("join 2500");
    worker.finish();
    tally.reach(NOBODY);
}
