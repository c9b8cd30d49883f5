//! Programs that exit, or close descriptors that are not theirs.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::*;

fn exit_in_child(url: &str, options: ConnectOptions, count: usize) {
    in_child(|| {
        let broker = Broker::connect_with(url, options).unwrap();
        (0..count).for_each(|_| _ = broker.publish("a", "x").unwrap());
        std::process::exit(0)
    });
}

#[test]
fn an_exit_sends_what_is_pending_and_waits_no_longer_than_close_timeout() {
    alone(&[], || {
        let server = RedisServer::start(&[]);
        let mut admin = server.connect();
        admin.call(&["CLIENT", "PAUSE", "300", "WRITE"]);
        exit_in_child(&server.url(), ConnectOptions::new().close_timeout(PATIENCE), 50_000);
        assert_eq!(calls(&mut admin, "publish"), 50_000);

        admin.call(&["CLIENT", "PAUSE", "60000", "WRITE"]);
        let start = Instant::now();
        exit_in_child(&server.url(), ConnectOptions::new().close_timeout(Duration::from_millis(100)), 1);
        assert!(start.elapsed() < PATIENCE);
    });
}

/// Closes every descriptor but the standard streams, and gives their numbers to sockets of the program's own.
/// Each has one byte to read. Returns what tells whether they are still as they were.
fn become_a_daemon() -> impl Fn() -> bool {
    // SAFETY: the child that calls this drops nothing that it had opened.
    (3..256).for_each(|fd| _ = unsafe { libc::close(fd) });
    let pairs: Vec<_> = (0..20).map(|_| UnixStream::pair().unwrap()).collect();
    let sockets: Vec<_> = pairs.into_iter().flat_map(<[_; 2]>::from).collect();
    sockets.iter().for_each(|mut socket| std::io::Write::write_all(&mut socket, b"x").unwrap());
    move || {
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
        // SAFETY: the buffer has room for that many bytes.
        sockets
            .iter()
            .all(|socket| unsafe { libc::recv(socket.as_raw_fd(), [0u8; 8].as_mut_ptr().cast(), 8, flags) } == 1)
    }
}

#[test]
fn a_daemon_keeps_its_subscriptions_and_its_own_descriptors() {
    alone(&[], || {
        let server = RedisServer::start(&[]);
        // A program that only waits, and one that publishes at once.
        for is_passive in [true, false] {
            in_child(|| {
                let broker = Watched::connect_with(&server.url(), ConnectOptions::new().heartbeat(Duration::MAX));
                let mailbox = subscribed(&broker, "a");
                broker.flush(PATIENCE).unwrap();
                // The network thread must be asleep, since no check can cover a close in the midst of its work.
                std::thread::sleep(Duration::from_millis(5));
                let is_untouched = become_a_daemon();
                if is_passive {
                    assert!(broker.expect_status(Status::Disconnected).contains("closed the library's descriptors"));
                }
                broker.publish("a", "1").unwrap();
                assert_eq!((received(&broker, &mailbox), mailbox.gaps()), (vec!["a=1".into()], 1));
                assert_works(&broker);
                in_child(&is_untouched);
                drop((mailbox, broker));
                std::thread::sleep(Duration::from_millis(100));
                is_untouched()
            });
        }
    });
}

#[test]
fn a_daemon_appends_to_its_stream_and_not_to_its_own_descriptors() {
    alone(&[], || {
        let server = RedisServer::start(&[]);
        in_child(|| {
            let broker = Watched::connect_with(&server.url(), ConnectOptions::new().heartbeat(Duration::MAX));
            let stream = broker.stream("a", pubsub::StreamOptions::new()).unwrap();
            stream.publish("1").unwrap();
            broker.flush(PATIENCE).unwrap();
            std::thread::sleep(Duration::from_millis(5));
            let is_untouched = become_a_daemon();
            stream.publish("2").unwrap();
            assert_eq!(stream.read(pubsub::After::Start, 10).unwrap().len(), 2);
            is_untouched()
        });
    });
}

#[test]
#[cfg(feature = "server")]
fn a_server_whose_descriptors_are_closed_says_so_and_another_can_be_started() {
    alone(&[], || {
        in_child(|| {
            let broker = Watched::connect("memory://");
            let server = broker.listen("0").unwrap();
            let mut peer = std::mem::ManuallyDrop::new(Connection::open(server.port().unwrap()));
            peer.call(&["PING"]);
            std::thread::sleep(Duration::from_millis(5));
            let is_untouched = become_a_daemon();
            broker.expect_failure(Error::Listen, "closed the library's descriptors");
            drop(server);
            let server = broker.listen("0").unwrap();
            assert_eq!(Connection::open(server.port().unwrap()).call(&["PUBLISH", "a", ""]).integer(), 0);
            drop(server);
            is_untouched()
        });
    });
}

#[test]
#[cfg(all(feature = "ipc", feature = "server"))]
fn no_descriptor_takes_the_number_of_a_closed_standard_stream() {
    alone(&[], || {
        let (server, files) = (RedisServer::start(&[]), Scratch::new("streams"));
        in_child(|| {
            // SAFETY: nothing owns the standard streams.
            (0..3).for_each(|fd| _ = unsafe { libc::close(fd) });
            let bus = format!("ipc://{}", files.path("bus"));
            let brokers = [&server.url(), &bus, &bus].map(|url| Broker::connect(url).unwrap());
            let listening = brokers[1].listen("").unwrap();
            let peer = Broker::connect(format!("unix://{}", listening.path().unwrap().display())).unwrap();
            let mailbox = subscribed(&brokers[2], "a");
            assert!(mailbox.fd().is_ok() && mailbox.flush(PATIENCE).is_ok() && peer.publish("a", "").is_ok());
            assert!(mailbox.receive_timeout(PATIENCE).is_ok());
            // SAFETY: it takes no pointer.
            eventually(|| (0..3).all(|fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0));
            true
        });
    });
}
