//! Members that start together, come and go, are killed, freeze and fork.

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::child::Child;
use super::stream::{CHANNEL, Checker, Flood, numbered};
use super::*;

fn start_together(rounds: usize) {
    let bus = Bus::new();
    let mut children: Vec<_> = (0..32).map(|_| Child::start()).collect();
    let mut all = |line: &str| -> Vec<String> {
        children.iter_mut().for_each(|child| child.tell(line));
        children.iter_mut().map(Child::answer).collect()
    };
    for _ in 0..rounds {
        assert_eq!(all(&format!("join {}", bus.url())), ["ok"; 32]);
        // Each pair has met by the time that both have returned.
        assert_eq!(all("members"), ["32"; 32]);
        all("subscribe all");
        assert_eq!(all("confirm all"), ["32"; 32]);
        assert_eq!(all("queued"), ["32"; 32]);
        all("leave");
        assert_eq!(bus.files(), [] as [PathBuf; 0]);
    }
}

#[test]
fn members_that_start_at_the_same_instant_find_each_other() {
    start_together(2);
}

#[test]
#[ignore = "slow"]
fn members_that_start_at_the_same_instant_find_each_other_every_time() {
    start_together(40);
}

/// Two survivors stream to each other while others join, stream, and leave or are killed. Returns after each round.
fn churn(rounds: u64, mut after_round: impl FnMut(&Child)) {
    let bus = Bus::new();
    let mut oldest = Some(Child::joined(&bus));
    let (here, mut there) = (bus.join(), Child::joined(&bus));
    let checker = Checker::start(&here, BLOCKING);
    there.obey("check");
    let flood = Flood::start(&here, 0, 200);
    there.obey("flood 1 5000");
    for sender in 2..2 + rounds {
        let mut visitor = oldest.take().unwrap_or_else(|| Child::joined(&bus));
        visitor.obey("check");
        // With large messages, most of its time goes on writing them, so that is where it is killed.
        visitor.obey(&format!("flood {sender} {}", if sender % 2 == 0 { 3 << 20 } else { 100 }));
        eventually(|| checker.run(sender).count > 0);
        std::thread::sleep(Duration::from_micros(fastrand::u64(..10_000)));
        if sender % 3 == 0 {
            let count = visitor.number("stop");
            assert_eq!(visitor.number("faults"), 0);
            visitor.obey("leave");
            checker.expect_all(sender, count);
        }
        drop(visitor);
        after_round(&there);
    }
    let (sent_here, sent_there) = (flood.stop(), there.number("stop"));
    checker.expect_all(1, sent_there);
    eventually(|| there.number("received 0") == sent_here);
    assert_eq!((there.number("faults"), here.failures()), (0, vec![]));
    here.expect_members(2);
}

#[test]
fn survivors_lose_nothing_and_no_message_is_torn_when_others_are_killed() {
    churn(12, |_| ());
}

#[test]
#[ignore = "slow"]
fn memory_stays_flat_while_members_join_and_are_killed() {
    let mut sizes = Vec::new();
    let rounds = std::env::var("SOAK_SECONDS").map_or(150, |seconds| seconds.parse::<u64>().unwrap() * 15);
    churn(rounds, |survivor| sizes.push(survivor.status("VmRSS") >> 10));
    let (early, late) = sizes.split_at(sizes.len() / 2);
    let [early, late] = [early, late].map(|sizes| sizes.iter().sum::<u64>() / sizes.len() as u64);
    // Keeping anything of each visitor's would cost several MiB a round.
    assert!(late <= early + 16, "{early} MiB, and then {late}");
}

#[test]
fn what_a_killed_member_had_written_is_still_delivered() {
    let bus = Bus::new();
    let (here, mut child) = (bus.join(), Child::joined(&bus));
    let mailbox = here.subscribed(CHANNEL, BLOCKING);
    child.obey("send 7 300 5000");
    drop(child);
    here.expect_members(1);
    (0..300).for_each(|n| assert_eq!(mailbox.receive_timeout(PATIENCE).unwrap().data(), numbered(7, n, 5000)));
}

#[test]
fn a_frozen_member_stalls_and_both_sides_are_told_what_it_lost() {
    let bus = Bus::new();
    let (here, healthy) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(100_000)), bus.join());
    let (mut frozen, checker) = (Child::joined(&bus), Checker::start(&healthy, BLOCKING));
    frozen.obey(&format!("subscribe {CHANNEL} impatient"));
    frozen.freeze();
    let start = Instant::now();
    (0..5000).for_each(|n| _ = here.publish(CHANNEL, numbered(0, n, 100)).unwrap());
    assert!(start.elapsed() >= Duration::from_secs(1));
    here.flush(PATIENCE).unwrap();
    checker.expect_all(0, 5000);
    let mut reported = 0;
    eventually(|| {
        let drops = here.failures().into_iter().filter(|failure| failure.error() == Error::Dropped);
        reported += drops.map(|failure| count_in(failure.text())).sum::<u64>();
        let totals = here.link_totals();
        totals.buffered_bytes <= 100_000 && reported == totals.possibly_lost && reported > 4000
    });

    frozen.thaw();
    assert_eq!((frozen.number("queued"), frozen.number("dropped")), (5000 - reported, reported));
    eventually(|| frozen.number("reported") == reported);
    assert_eq!(frozen.ask("read"), format!("gap {reported}, {reported} to 4999"));
    assert_eq!(here.publish_confirmed(CHANNEL, numbered(0, 5000, 0), PATIENCE), Ok(2));
    assert_eq!((frozen.number("queued"), here.link_totals().reconnects), (1, 1));
}

#[test]
fn a_member_that_freezes_briefly_loses_nothing_of_many_publishers() {
    let bus = Bus::new();
    let (publishers, mut frozen) = ([(); 16].map(|()| bus.join()), Child::joined(&bus));
    frozen.obey(&format!("subscribe {CHANNEL} endless"));
    frozen.freeze();
    let message = numbered(0, 0, 28 << 20);
    publishers.iter().for_each(|publisher| _ = publisher.publish(CHANNEL, &message).unwrap());
    frozen.thaw();
    eventually(|| frozen.number("queued") + frozen.number("dropped") == 16);
    assert_eq!(frozen.number("dropped"), 0);
}

#[test]
fn a_frozen_members_impatient_client_costs_its_patient_one_nothing() {
    let bus = Bus::new();
    let (here, mut frozen) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(100_000)), Child::joined(&bus));
    frozen.obey("subscribe other impatient");
    frozen.obey(&format!("subscribe {CHANNEL} patient"));
    frozen.freeze();
    here.publish(CHANNEL, numbered(0, 0, 100)).unwrap();
    eventually(|| here.try_publish("other", [0; 1000]).is_err());
    std::thread::sleep(Duration::from_millis(1200));
    (0..500).for_each(|_| _ = here.try_publish("other", [0; 1000]));
    frozen.thaw();
    assert_eq!((frozen.number("queued"), frozen.number("gaps"), frozen.number("dropped")), (1, 0, 0));
}

#[test]
fn a_frozen_member_whose_client_chose_to_lose_holds_nobody_up_and_finds_the_gap_at_its_place() {
    let bus = Bus::new();
    let (here, mut frozen) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(1 << 20)), Child::joined(&bus));
    frozen.obey(&format!("subscribe {CHANNEL} lossy"));
    (0..10).for_each(|n| _ = here.publish(CHANNEL, numbered(0, n, 1000)).unwrap());
    assert_eq!(frozen.number("queued"), 10);
    frozen.freeze();
    (10..10_000).for_each(|n| _ = here.publish(CHANNEL, numbered(0, n, 1000)).unwrap());
    assert!(here.link_totals().buffered_bytes < 2 << 20);
    frozen.thaw();
    let lost = frozen.number("dropped");
    assert_eq!(frozen.ask("read"), format!("0 to 9, gap {lost}, {} to 9999", 10 + lost));
    assert_eq!((here.failures(), frozen.number("reported")), (vec![], 0));
}

#[test]
fn a_loss_of_messages_for_different_clients_is_a_gap_of_unknown_size() {
    let bus = Bus::new();
    let (here, mut frozen) = (bus.join_with(ConnectOptions::new().max_buffered_bytes(100_000)), Child::joined(&bus));
    frozen.obey("subscribe other lossy");
    frozen.obey(&format!("subscribe {CHANNEL} lossy"));
    frozen.freeze();
    for n in 0..2000 {
        here.publish(if n == 500 { "other" } else { CHANNEL }, numbered(0, n, 1000)).unwrap();
    }
    frozen.thaw();
    let read = frozen.ask("read");
    assert!(read.starts_with("gap ?, ") && read.ends_with(" to 1999") && frozen.number("gaps") == 1, "{read}");
}

#[test]
fn what_frozen_members_pin_is_bounded_for_the_whole_process() {
    let bus = Bus::new();
    let here = bus.join();
    let frozen: Vec<_> = (0..6).map(|_| Child::joined(&bus)).collect();
    let subscribe = |(channel, mut child): (usize, Child)| {
        child.obey(&format!("subscribe {channel} lossy"));
        child.freeze();
        child
    };
    let _frozen: Vec<_> = frozen.into_iter().enumerate().map(subscribe).collect();
    let data = vec![0; 1 << 20];
    (0..300).for_each(|n| _ = here.publish((n % 6).to_string(), &data).unwrap());
    assert!((100 << 20..140 << 20).contains(&here.link_totals().buffered_bytes), "{:?}", here.link_totals());
}

#[test]
fn what_departed_publishers_leave_for_a_frozen_member_is_bounded_and_the_rest_is_a_gap() {
    let bus = Bus::new();
    let mut frozen = Child::joined(&bus);
    frozen.obey(&format!("subscribe {CHANNEL} large"));
    frozen.freeze();
    let data = numbered(0, 0, 4 << 20);
    for _ in 0..8 {
        let script = bus.join();
        (0..12).for_each(|_| _ = script.publish(CHANNEL, &data).unwrap());
    }
    frozen.thaw();
    let queued = frozen.number("queued");
    assert!((48..=64).contains(&queued), "{queued}");
    eventually(|| frozen.number("reported") == 96 - queued);
    assert!(frozen.number("gaps") > 0);
}

#[test]
fn what_publishers_that_had_met_a_frozen_member_keep_for_it_is_bounded_too() {
    let bus = Bus::new();
    let mut frozen = Child::joined(&bus);
    let publishers = [(); 7].map(|()| bus.join());
    frozen.obey(&format!("subscribe {CHANNEL} lossy"));
    frozen.freeze();
    let data = numbered(0, 0, 4 << 20);
    publishers.iter().for_each(|publisher| (0..12).for_each(|_| _ = publisher.publish(CHANNEL, &data).unwrap()));
    let kept: u64 = publishers.iter().map(|publisher| publisher.link_totals().buffered_bytes).sum();
    assert!((200 << 20..300 << 20).contains(&kept), "{kept}");
}

#[test]
fn a_frozen_member_gets_what_newcomers_publish_before_they_leave() {
    let bus = Bus::new();
    let mut frozen = Child::joined(&bus);
    frozen.obey("subscribe x");
    frozen.freeze();
    for _ in 0..3 {
        let newcomer = bus.join();
        assert_eq!((newcomer.members(), newcomer.publish_confirmed("x", "", PATIENCE)), (Some(2), Ok(1)));
    }
    frozen.thaw();
    assert_eq!((frozen.number("queued"), frozen.number("gaps"), frozen.number("reported")), (3, 0, 0));
}

#[test]
fn a_frozen_member_that_too_many_newcomers_wait_for_finds_a_gap() {
    let bus = Bus::new();
    let mut frozen = Child::joined(&bus);
    frozen.obey("subscribe x");
    frozen.freeze();
    let waiting = (0..200).map(|_| {
        rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
            None,
        )
        .unwrap()
    });
    let socket = bus.files().into_iter().find(|file| file.extension().unwrap() == "sock").unwrap();
    let address = rustix::net::SocketAddrUnix::new(socket).unwrap();
    assert!(waiting.take_while(|socket| rustix::net::connect(socket, &address).is_ok()).count() < 200);
    bus.join().publish("x", "").unwrap();
    frozen.thaw();
    assert!(frozen.ask("failure").contains("others could not reach it"));
    assert_eq!((frozen.number("queued"), frozen.number("gaps")), (0, 1));
}

#[test]
fn a_subscription_holds_at_once_for_a_publisher_that_is_frozen() {
    let bus = Bus::new();
    let (early, mut frozen) = (bus.join(), Child::joined(&bus));
    frozen.obey("send 0 1 0");
    frozen.freeze();
    let late = bus.join();
    let mailboxes = [&early, &late].map(|member| member.mailbox(BLOCKING));
    for mailbox in &mailboxes {
        (0..3000).for_each(|n| _ = mailbox.subscribe(n.to_string()).unwrap());
        mailbox.subscribe(CHANNEL).unwrap();
    }
    frozen.tell("send 1 100 0");
    frozen.thaw();
    assert_eq!(frozen.answer(), "ok");
    assert_eq!(mailboxes.each_ref().map(|mailbox| mailbox.queued().messages), [100, 100]);
}

#[test]
fn a_forked_child_keeps_nothing_of_its_parent_alive_and_can_rejoin() {
    let bus = Bus::new();
    let (here, mut child) = (bus.join(), Child::start());
    let before = child.ask("holdings");
    child.obey(&format!("join {}", bus.url()));
    child.obey("subscribe x");
    assert_eq!(here.publish_confirmed("x", "for the parent", PATIENCE), Ok(1));
    child.obey("fork");
    assert_eq!(child.ask("holdings"), before);
    child.kill_parent();
    here.expect_members(1);

    let checker = Checker::start(&here, BLOCKING);
    child.obey("rejoin");
    child.obey("send 1 10 0");
    checker.expect_all(1, 10);
    assert_eq!(child.number("queued"), 0);
    assert_eq!(here.publish_confirmed("x", "for the child", PATIENCE), Ok(1));
    assert_eq!((child.number("queued"), child.number("gaps")), (1, 1));
}

#[test]
fn closing_leaves_no_descriptor_mapping_thread_or_file() {
    let bus = Bus::new();
    let mut children = [Child::start(), Child::start()];
    let before = children[0].ask("holdings");
    for child in &mut children {
        child.obey(&format!("join {}", bus.url()));
        child.obey("check");
    }
    children[0].obey("send 0 20 1000000");
    children[1].obey("send 1 20 1000000");
    assert_ne!(children[0].ask("holdings"), before);
    for child in &mut children {
        child.obey("leave");
        eventually(|| child.ask("holdings") == before);
    }
    assert_eq!(bus.files(), [] as [PathBuf; 0]);
}

#[test]
fn the_next_member_clears_the_files_of_those_that_were_killed() {
    let bus = Bus::new();
    drop([(); 3].map(|()| Child::joined(&bus)));
    assert!(bus.files().len() >= 2);
    let member = bus.join();
    assert_eq!((member.members(), bus.files().len()), (Some(1), 2));
}

#[test]
fn a_member_puts_its_socket_back_and_finds_those_who_came_meanwhile() {
    let bus = Bus::new();
    let mut old = Child::joined(&bus);
    old.obey("subscribe x");
    old.freeze();
    std::fs::remove_dir_all(&bus.0).unwrap();
    let new = bus.join();
    old.thaw();
    eventually(|| new.publish_confirmed("x", "", PATIENCE) == Ok(1));
    assert_eq!((bus.files().len(), bus.join().members()), (4, Some(3)));
}

#[test]
#[ignore = "slow"]
fn a_member_gives_back_the_memory_of_a_burst_and_is_then_never_woken() {
    let bus = Bus::new();
    let (here, mut child) = (bus.join(), Child::joined(&bus));
    let mailbox = here.subscribed(CHANNEL, BLOCKING);
    child.obey("send 0 2000 2000");
    child.obey("send 0 3 1000000");
    assert!(child.status("RssShmem") > 3 << 10);
    (0..2003).for_each(|_| drop(mailbox.receive_timeout(PATIENCE).unwrap()));
    eventually(|| child.status("RssShmem") < 100);
    std::thread::sleep(Duration::from_secs(1));
    let before = child.wake_ups();
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(child.wake_ups(), before);
}
