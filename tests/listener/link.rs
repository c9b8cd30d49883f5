//! `Broker::connect` as the listener's client.
#![cfg(feature = "redis")]

use std::sync::mpsc;

use pubsub::{Error, Mailbox, MailboxOptions, Status};

use super::*;

fn url(bus: &Bus) -> String {
    format!("redis://127.0.0.1:{}", bus.port())
}

fn mailbox(broker: &Broker, pattern: &str) -> Mailbox {
    let mailbox = broker.mailbox(MailboxOptions::new());
    mailbox.psubscribe(pattern).unwrap();
    broker.flush(PATIENCE).unwrap();
    mailbox
}

fn next(mailbox: &Mailbox) -> String {
    String::from_utf8(mailbox.receive_timeout(PATIENCE).unwrap().data().to_vec()).unwrap()
}

#[test]
fn connected_brokers_and_the_listening_one_are_one_bus() {
    let bus = Bus::new();
    let brokers = [bus.broker.clone(), Broker::connect(url(&bus)).unwrap(), Broker::connect(url(&bus)).unwrap()];
    let mailboxes = brokers.each_ref().map(|broker| mailbox(broker, "news.*"));
    for broker in &brokers {
        (0..2000).for_each(|number| assert_eq!(broker.publish("news.1", number.to_string()).err(), None));
        assert_eq!(broker.publish_confirmed("news.2", "end", PATIENCE), Ok(3));
        for mailbox in &mailboxes {
            (0..2000).for_each(|number| assert_eq!(next(mailbox), number.to_string()));
            assert_eq!(next(mailbox), "end");
        }
    }
}

#[test]
fn a_connected_broker_gives_the_password_in_its_url() {
    let bus = Bus::with(ListenOptions::new().password("sesame"));
    let connect = |login: &str| Broker::connect(format!("redis://{login}127.0.0.1:{}/1", bus.port()));
    assert_eq!(connect(":wrong@").unwrap_err().error(), Error::Auth);
    assert_eq!(connect("").unwrap_err().error(), Error::Auth);
    assert_eq!(connect(":sesame@").unwrap().publish_confirmed("a", "b", PATIENCE), Ok(0));
}

#[test]
fn a_connected_broker_subscribes_again_when_the_server_is_back() {
    let (broker, path) = (Broker::new(), socket_path("link"));
    let listen = || broker.listen(&format!("unix:{}", path.display())).unwrap();
    let server = listen();
    let remote = Broker::connect(format!("unix://{}", path.display())).unwrap();
    let (changed, changes) = mpsc::channel();
    remote.on_status(move |status, _| changed.send(status).unwrap_or_default());
    let mailbox = mailbox(&remote, "*");

    drop(server);
    while changes.recv_timeout(PATIENCE).unwrap() != Status::Disconnected {}
    let _server = listen();
    eventually(|| broker.numpat() == 1);
    assert_eq!(broker.publish("a", "back"), Ok(1));
    assert_eq!(next(&mailbox), "back");
}

#[test]
fn a_connected_broker_cannot_listen() {
    let bus = Bus::new();
    let failure = Broker::connect(url(&bus)).unwrap().listen("0").unwrap_err();
    assert!(failure.text().contains("connected"), "{failure}");
}
