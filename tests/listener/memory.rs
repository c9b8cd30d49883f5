//! `max_total_bytes`.

use pubsub::MAX_PAYLOAD_LEN;

use super::program::{Running, program};
use super::*;

const MIB: usize = 1 << 20;

/// Only the total can cut anybody off.
fn bus_with_total(bytes: usize) -> Bus {
    Bus::with(ListenOptions::new().max_bytes(usize::MAX).max_total_bytes(bytes))
}

#[test]
fn the_subscriber_that_is_furthest_behind_is_closed_and_the_others_lose_nothing() {
    for size in [500, 5000, 100_000] {
        let (bus, data) = (bus_with_total(24 * MIB), vec![b'x'; size]);
        let (mut behind, _furthest) = (bus.subscriber("a"), bus.subscriber("b"));
        let count = 8 * MIB / size;
        (0..count).for_each(|_| assert_eq!(bus.broker.publish("a", &data), Ok(1)));
        eventually(|| (0..MIB / size).any(|_| bus.broker.publish("b", &data) == Ok(0)));
        assert_eq!(behind.drain().len(), count);
        assert_eq!(bus.server.totals().overflowed, 1);
    }
}

#[test]
fn a_payload_that_many_wait_for_counts_once() {
    let bus = bus_with_total(16 * MIB);
    let mut crowd: Vec<_> = (0..10).map(|_| bus.subscriber("a")).collect();
    (0..12).for_each(|_| assert_eq!(bus.broker.publish("a", vec![0; MIB]), Ok(10)));
    // Long enough for a check, which nothing shows when it closes nobody.
    std::thread::sleep(Duration::from_millis(100));
    crowd.iter_mut().for_each(|subscriber| assert_eq!(subscriber.drain().len(), 12));
}

#[test]
fn unfinished_commands_open_transactions_unread_replies_and_names_count() {
    let word = "x".repeat(10_000);
    let inputs = [
        [b"*2\r\n$4\r\nECHO\r\n$9000000\r\n", &[b'x'; 3 * MIB][..]].concat(),
        [encode(&["MULTI"]), encode(&["PUBLISH", "a", &word]).repeat(300)].concat(),
        encode(&["ECHO", &word]).repeat(1600),
        (0..300).flat_map(|number| encode(&["SUBSCRIBE", &format!("{number}{word}")])).collect(),
    ];
    for input in inputs {
        let bus = bus_with_total(4 * MIB);
        let hoarders = [(); 3].map(|()| std::net::TcpStream::connect(("127.0.0.1", bus.port())).unwrap());
        for mut hoarder in &hoarders {
            hoarder.set_write_timeout(Some(PATIENCE)).unwrap();
            // It may be closed before it has sent everything.
            let _ = std::io::Write::write_all(&mut hoarder, &input);
        }
        eventually(|| bus.server.totals().overflowed > 0);
        assert_eq!(bus.connect().call(&["PING"]), status("PONG"));
    }
}

fn one_message_goes_through(bus: &Bus, size: usize) {
    let (mut publisher, subscribers) = (bus.connect(), [bus.subscriber("a"), bus.subscriber("a")]);
    let data = vec![b'x'; size];
    assert_eq!(publisher.call(&[&b"PUBLISH"[..], b"a", &data]), Reply::Integer(2));
    for mut subscriber in subscribers {
        assert!(subscriber.read().items()[2].bytes() == data);
    }
    assert!(publisher.call(&[&b"ECHO"[..], &data]).bytes() == data);
}

#[test]
fn one_message_larger_than_the_total_goes_through() {
    one_message_goes_through(&bus_with_total(MIB), 30 * MIB);
}

#[test]
#[ignore = "slow"]
fn the_largest_message_goes_through_by_default() {
    one_message_goes_through(&Bus::new(), MAX_PAYLOAD_LEN);
}

#[test]
#[cfg(target_os = "linux")]
fn the_program_stays_near_its_total_while_subscribers_do_not_read() {
    let mut server = Running::start(&mut program(&["--max-total-bytes", "16000000", "0"]));
    let port = server.port();
    let mut stuck: Vec<_> = (0..12).map(|_| Connection::open(port)).collect();
    stuck.iter_mut().for_each(|subscriber| drop(subscriber.call(&["SUBSCRIBE", "a"])));
    let (mut publisher, batch) = (Connection::open(port), encode(&["PUBLISH", "a", &"x".repeat(1000)]).repeat(500));
    eventually(|| {
        publisher.send_raw(&batch);
        publisher.drain().last() == Some(&Reply::Integer(0))
    });
    // Without the total they would hold 32 MiB each.
    assert!(server.mebibytes("VmHWM:") < 64, "it took {} MiB", server.mebibytes("VmHWM:"));
}

#[test]
#[ignore = "slow"]
#[cfg(target_os = "linux")]
fn a_thousand_subscribers_that_stop_reading_leave_a_publishing_host_in_bounds() {
    if !super::lifetime::is_alone() {
        return;
    }
    for (resource, most) in [(libc::RLIMIT_DATA, 1536 * MIB as u64), (libc::RLIMIT_NOFILE, 2048)] {
        // SAFETY: the pointer is to a live value, and this process runs no other test.
        assert_eq!(unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: most, rlim_max: most }) }, 0);
    }
    // A Unix socket's own buffer is small.
    let (broker, path) = (Broker::new(), socket_path("thousand"));
    let server = broker.listen(&format!("unix:{}", path.display())).unwrap();
    let stuck: Vec<_> = (0..1000).map(|_| std::os::unix::net::UnixStream::connect(&path).unwrap()).collect();
    stuck.iter().for_each(|mut subscriber| std::io::Write::write_all(&mut subscriber, b"SUBSCRIBE a\n").unwrap());
    eventually(|| broker.numsub("a") == Ok(1000));
    while broker.publish("a", [0; 1000]).unwrap() > 0 {}
    eventually(|| server.totals().overflowed == 1000);

    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak: usize = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap().parse().unwrap();
    assert!(peak < 1 << 20, "it took {peak} KiB");
}
