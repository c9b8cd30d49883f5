//! Members in programs and sandboxes that take things away from them.

use super::access::can_change_user;
use super::child::Child;
use super::stream::{CHANNEL, Checker, numbered};
use super::*;

#[test]
fn a_member_works_where_fallocate_takes_no_flags() {
    let bus = Bus::new();
    let (here, mut child) = (bus.join(), Child::start());
    let checker = Checker::start(&here, BLOCKING);
    child.obey("refuse-keep-size");
    child.obey(&format!("join {}", bus.url()));
    child.obey("send 1 2000 1000");
    child.obey("send 2 5 1000000");
    checker.expect_all(1, 2000);
    checker.expect_all(2, 5);
}

#[test]
fn under_a_file_size_limit_what_fits_arrives_and_what_does_not_names_the_limit() {
    let bus = Bus::new();
    let (here, mut child) = (bus.join(), Child::start());
    let mailbox = here.subscribed(CHANNEL, BLOCKING);
    child.obey("limit-files 10000000");
    child.obey(&format!("join {}", bus.url()));
    child.obey("send 1 30 1000000");
    (0..30).for_each(|n| assert!(mailbox.receive_timeout(PATIENCE).unwrap().data() == numbered(1, n, 1_000_000)));
    assert!(child.ask("try 11000000").contains("file size limit (ulimit -f)"));
    child.obey("try 1000");
}

#[test]
fn a_subscription_that_cannot_be_written_is_reported_and_holds_once_it_can_be() {
    let bus = Bus::new();
    let (here, mut child) = (bus.join(), Child::joined(&bus));
    child.obey("limit-files 130");
    assert!(child.ask("try-subscribe x").contains("ulimit -f"));
    assert!(child.ask("failure").contains("a subscription does not hold"));
    child.obey("limit-files 1000000000");
    eventually(|| here.publish_confirmed("x", "", PATIENCE) == Ok(1));
    assert_eq!(child.number("gaps"), 1);
}

#[test]
fn a_member_whose_descriptors_are_closed_joins_again_and_leaves_the_programs_own_alone() {
    let bus = Bus::new();
    let (here, mut daemon) = (bus.join(), Child::joined(&bus));
    daemon.obey("subscribe x");
    assert_eq!((here.publish_confirmed("x", "", PATIENCE), daemon.number("queued")), (Ok(1), 1));
    std::thread::sleep(Duration::from_millis(150));
    daemon.obey("daemonize");
    eventually(|| here.publish("x", "").is_ok() && daemon.number("queued") > 1 && daemon.number("gaps") > 0);
    assert!(daemon.ask("failure").contains("the program has closed the descriptor"));
    here.expect_members(2);
    let queued = daemon.number("queued");
    assert_eq!((here.publish_confirmed("x", "", PATIENCE), daemon.number("queued")), (Ok(1), queued + 1));
    daemon.obey("part");
    assert_eq!(daemon.number("untouched"), 24);
}

#[test]
fn a_member_that_only_publishes_finds_out_too_that_its_descriptors_are_closed() {
    let bus = Bus::new();
    let (here, mut daemon) = (bus.join(), Child::joined(&bus));
    let mailbox = here.subscribed(CHANNEL, BLOCKING);
    daemon.obey("try 0");
    std::thread::sleep(Duration::from_millis(600));
    daemon.obey("daemonize");
    daemon.obey("try 0");
    // If that publish has joined again, the new member's report of being late may come first.
    assert!((0..2).any(|_| daemon.ask("failure").contains("the program has closed the descriptor")));
    daemon.obey("try 1000000");
    // The message that went out as it found out may be lost, and then lies under this gap.
    eventually(|| mailbox.gaps() > 0);
    let lens: Vec<_> = std::iter::from_fn(|| mailbox.try_receive().ok()).map(|it| it.data().len() - 16).collect();
    assert!(lens == [0, 1_000_000] || lens == [0, 0, 1_000_000], "{lens:?}");
    assert_eq!(daemon.number("untouched"), 24);
}

#[test]
fn a_full_mailbox_slows_a_run_of_short_programs() {
    let bus = Bus::new();
    let here = bus.join();
    let mailbox = here.subscribed("x", BLOCKING.max_messages(2));
    let sent = (0..10).filter(|_| bus.join().publish_confirmed("x", "", Duration::from_millis(50)).is_ok()).count();
    assert!(sent <= 2 && mailbox.queued().messages == 2, "{sent}");
}

#[test]
fn with_a_read_only_tmp_a_directory_serves_and_a_name_says_so() {
    if !can_change_user() {
        return;
    }
    let bus = Bus(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("bus-{:x}", fastrand::u64(..))));
    let here = bus.join();
    let checker = Checker::start(&here, BLOCKING);
    // Both mounts are the child's own. A checkout that lies in /tmp stays writable under a mount of its own.
    let mount = format!(
        "mount --bind '{0}' '{0}' && mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp && exec \"$0\"",
        bus.0.display()
    );
    let mut child = Child::start_under(&["unshare", "--mount", "sh", "-c", &mount]);
    let refusal = child.ask(&format!("join ipc://test-{:x}", fastrand::u64(..)));
    assert!(refusal.contains("Read-only file system") && refusal.contains("Name a directory"), "{refusal}");
    child.obey(&format!("join {}", bus.url()));
    child.obey("send 1 10 100000");
    checker.expect_all(1, 10);
}
