//! In Rust, one subscriber's panic is its own.

use std::sync::{Arc, mpsc};
use std::task::Wake;

use pubsub::{Broker, Error, Mailbox, MailboxOptions};

fn mailbox_on(broker: &Broker, channel: &str) -> Mailbox {
    let mailbox = broker.mailbox(MailboxOptions::new());
    mailbox.subscribe(channel).unwrap();
    mailbox
}

#[test]
fn a_callbacks_panic_goes_to_the_hook_and_the_fan_out_goes_on() {
    let broker = Broker::new();
    let (sender, events) = mpsc::channel();
    let failures = sender.clone();
    broker.on_error(move |failure, message| {
        assert_eq!((failure.error(), message.unwrap().data()), (Error::Callback, &b"1"[..]));
        failures.send(failure.text().to_owned()).unwrap();
    });
    let clients = [broker.client(|_| panic!("broken")), broker.client(move |_| sender.send("next".into()).unwrap())];
    clients.iter().for_each(|client| assert_eq!(client.subscribe("news"), Ok(1)));

    assert_eq!(broker.publish("news", "1"), Ok(2));
    assert_eq!(events.try_iter().collect::<Vec<_>>(), ["broken", "next"]);
}

#[test]
fn a_wakers_panic_costs_nobody_the_message() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("broken");
        }
    }
    let broker = Broker::new();
    let mailboxes = [mailbox_on(&broker, "news"), mailbox_on(&broker, "news")];
    mailboxes[0].set_waker(Some(Arc::new(Broken).into()));

    assert_eq!(broker.publish("news", "1"), Ok(2));
    mailboxes.iter().for_each(|mailbox| assert_eq!(mailbox.try_receive().unwrap().data(), b"1"));
}
