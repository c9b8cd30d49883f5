//! How the one thread is shared, judged by the order of events and never by the clock.

use std::thread;

use super::*;

#[test]
fn pipelines_do_not_overflow_a_subscriber_whose_socket_has_room() {
    // All the messages fit in the system's buffers, and a fiftieth of them in the mailbox.
    let bus = Bus::with(ListenOptions::new().max_bytes(4 << 10));
    let mut subscriber = bus.subscriber("a");
    let mut publishers: Vec<_> = (0..8).map(|_| bus.connect()).collect();
    publishers.iter_mut().for_each(|publisher| publisher.send_raw(&encode(&["PUBLISH", "a", "b"]).repeat(400)));
    assert!((0..8 * 400).all(|_| subscriber.read() == message("a", "b")));
}

#[test]
#[ignore = "slow"]
fn eight_floods_do_not_cut_off_a_subscriber_that_reads() {
    const BATCHES: usize = 200;
    let (bus, data) = (Bus::new(), "x".repeat(64));
    let mut subscriber = bus.subscriber("a");
    let batch = encode(&["PUBLISH", "a", &data]).repeat(1000);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let mut publisher = bus.connect();
                publisher.send(&["CLIENT", "REPLY", "OFF"]);
                (0..BATCHES).for_each(|_| publisher.send_raw(&batch));
            });
        }
        let expected = message("a", &data);
        assert!((0..8 * BATCHES * 1000).all(|_| subscriber.read() == expected));
    });
}

#[test]
fn a_ping_and_a_lone_publish_overtake_a_pipeline_to_a_crowd() {
    const COUNT: u64 = 2000;
    let bus = Bus::new();
    let _crowd: Vec<_> = (0..100).map(|_| bus.subscriber("a")).collect();
    // A waker runs on the network thread, so what it sends is there before the pipeline's second command.
    struct Interrupt(std::sync::Mutex<Option<Connection>>, std::sync::mpsc::Sender<Connection>);
    impl std::task::Wake for Interrupt {
        fn wake(self: std::sync::Arc<Self>) {
            if let Some(mut connection) = self.0.lock().unwrap().take() {
                connection.send_raw(b"PING\nPUBLISH a lone\n");
                self.1.send(connection).unwrap();
            }
        }
    }
    let (mut bystander, (sent, interrupted)) = (bus.connect(), std::sync::mpsc::channel());
    bystander.call(&["PING"]);
    let mailbox = bus.broker.mailbox(pubsub::MailboxOptions::new());
    mailbox.subscribe("a").unwrap();
    mailbox.set_waker(Some(std::sync::Arc::new(Interrupt(Some(bystander).into(), sent)).into()));

    // Small enough to arrive in one read.
    let mut publisher = bus.connect();
    publisher.send_raw(&b"PUBLISH a b\n".repeat(COUNT as usize));
    assert_eq!(interrupted.recv_timeout(PATIENCE).unwrap().read(), status("PONG"));
    let place = (0..).find(|_| mailbox.receive_timeout(PATIENCE).unwrap().data() == b"lone").unwrap();
    assert!(place < COUNT * 3 / 4, "it came after {place} of the pipeline's messages");
}
