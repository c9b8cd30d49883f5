//! `MULTI` and `CLIENT REPLY`, where comparing single replies with Redis's cannot show it.

use std::thread;

use pubsub::MailboxOptions;

use super::*;

fn transaction(command: &[&str], times: usize) -> Vec<u8> {
    [encode(&["MULTI"]), encode(command).repeat(times), encode(&["EXEC"])].concat()
}

#[test]
fn nothing_is_published_before_exec_or_after_a_disconnect() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    assert_eq!(connection.call(&["MULTI"]), status("OK"));
    assert_eq!(connection.call(&["PUBLISH", "a", "b"]), status("QUEUED"));
    drop(connection);
    eventually(|| bus.server.totals().connections == 0);
    assert_eq!(bus.broker.totals().published, 0);
}

#[test]
fn no_other_connection_publishes_in_the_middle_of_a_long_transaction() {
    const COUNT: usize = 5000;
    let bus = Bus::new();
    let mailbox = bus.broker.mailbox(MailboxOptions::new());
    mailbox.subscribe("a").unwrap();
    thread::scope(|scope| {
        for name in ["x", "y", "z"] {
            let mut connection = bus.connect();
            scope.spawn(move || {
                connection.send_raw(&transaction(&["PUBLISH", "a", name], COUNT).repeat(2));
                assert_eq!(connection.drain().last(), Some(&Reply::Array(vec![Reply::Integer(1); COUNT])));
            });
        }
    });
    let heard: Vec<_> = std::iter::from_fn(|| Some(mailbox.try_receive().ok()?.data()[0])).collect();
    assert_eq!(heard.len(), 6 * COUNT);
    assert!(heard.chunks(COUNT).all(|run| run.iter().all(|name| *name == run[0])));
}

#[test]
fn a_transaction_that_has_begun_runs_to_its_end_though_its_sender_leaves() {
    const COUNT: usize = 20_000;
    let bus = Bus::new();
    let mut connection = bus.connect();
    connection.send_raw(&transaction(&["PUBLISH", "a", "b"], COUNT));
    (0..=COUNT).for_each(|_| drop(connection.read()));
    eventually(|| bus.broker.totals().published > 0);
    drop(connection);
    assert_eq!(bus.connect().call(&["PUBLISH", "a", "b"]), Reply::Integer(0));
    assert_eq!(bus.broker.totals().published, COUNT as u64 + 1);
}

#[test]
fn a_transactions_own_messages_follow_its_reply() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    connection.call(&["HELLO", "3"]);
    connection.call(&["SUBSCRIBE", "a"]);
    connection.send_raw(b"MULTI\nPUBLISH a 1\nPUBLISH a 2\nUNSUBSCRIBE a\nEXEC\n");
    let push = |reply: Reply| Reply::Push(reply.items().to_vec());
    let replies = vec![Reply::Integer(1), Reply::Integer(1), push(acknowledgement("unsubscribe", "a", 0))];
    assert_eq!(connection.drain()[4..], [Reply::Array(replies), push(message("a", "1")), push(message("a", "2"))]);
}

#[test]
fn what_cannot_be_queued_dooms_the_transaction_and_not_the_connection() {
    let bus = Bus::with(ListenOptions::new().max_bytes(100).max_frame_bytes(150));
    let (mut connection, data) = (bus.connect(), "x".repeat(50));
    let cases = [
        (["PUBLISH", "a", &data], "ERR the transaction is too large: the limit is 150 bytes"),
        (["CLIENT", "REPLY", "OFF"], "ERR Command not allowed inside a transaction"),
    ];
    for (command, cause) in cases {
        assert_eq!(connection.call(&["MULTI"]), status("OK"));
        assert_eq!(connection.call(&["PUBLISH", "a", &data]), status("QUEUED"));
        assert_eq!(connection.call(&command), error(cause));
        assert_eq!(connection.call(&["EXEC"]), error("EXECABORT Transaction discarded because of previous errors."));
    }
    assert_eq!(bus.broker.totals().published, 0);
}

#[test]
fn empty_commands_count_towards_a_transactions_limit() {
    let bus = Bus::with(ListenOptions::new().max_bytes(100).max_frame_bytes(150));
    let mut connection = bus.connect();
    let aborted = error("EXECABORT Transaction discarded because of previous errors.");
    for empty in ["\r\n", "*0\r\n", "*-1\r\n"] {
        for (times, reply) in [(10, &Reply::Array(vec![])), (100, &aborted)] {
            assert_eq!(connection.call(&["MULTI"]), status("OK"));
            connection.send_raw(empty.repeat(times).as_bytes());
            assert_eq!(connection.call(&["EXEC"]), *reply);
        }
    }
}

#[test]
fn a_publisher_that_wants_no_replies_can_send_and_leave() {
    let bus = Bus::new();
    let commands = [encode(&["CLIENT", "REPLY", "OFF"]), encode(&["PUBLISH", "a", "b"]).repeat(20_000)];
    bus.connect().send_raw(&commands.concat());
    eventually(|| bus.broker.totals().published == 20_000);
}
