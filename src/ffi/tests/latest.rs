//! Backlogs whose clients want only the latest messages.

use super::*;

const LATEST: MailboxOptions = ANY.latest(true);

#[test]
fn a_replacement_has_the_old_ones_turn_and_changes_nothing_for_others() {
    on_both_copies(|f| {
        let clients = [f.client("a", ANY), f.client("l", LATEST), f.client("b", ANY)];
        clients[0].subscribe(Kind::Pattern, b"c*").unwrap();
        clients[1].subscribe(Kind::Channel, b"rare").unwrap();
        f.publish_elsewhere(&["1"]);
        f.broker.publish(b"rare", b"R").unwrap();
        f.publish_elsewhere(&["2"]);
        assert_eq!((clients[1].queued().unwrap().messages, clients[1].dropped()), (2, Ok(1)));
        assert!(!f.backlog.drain(100));
        assert_eq!(f.log.take().join(" "), "a1 l2 b1 a1 lR a2 b2 a2");
    });
}

#[test]
fn a_message_can_be_replaced_until_its_callback_is_next() {
    on_both_copies(|f| {
        let broker = f.broker.clone();
        let slow = f.backlog.client(ANY, move |_| {
            std::thread::scope(|scope| _ = scope.spawn(|| broker.publish(b"c", b"new")));
        });
        slow.as_ref().unwrap().subscribe(Kind::Channel, b"slow").unwrap();
        let _client = f.client("", LATEST);
        f.broker.publish(b"slow", b"").unwrap();
        f.publish_elsewhere(&["old"]);
        assert!(!f.backlog.drain(100));
        assert_eq!(f.log.take(), ["new"]);
    });
}

#[test]
fn a_new_subscription_does_not_replace_what_waits_for_an_ended_one() {
    on_both_copies(|f| {
        let client = f.client("", LATEST);
        f.publish_elsewhere(&["1"]);
        client.unsubscribe(Kind::Channel, b"c").unwrap();
        client.subscribe(Kind::Channel, b"c").unwrap();
        f.publish_elsewhere(&["2"]);
        assert_eq!(f.drain(), ["2"]);
    });
}

#[test]
fn each_callback_gets_its_own_messages_however_shares_and_batches_mix() {
    on_both_copies(|f| {
        let mut random = fastrand::Rng::with_seed(2);
        let clients = [f.client("a", ANY), f.client("l", LATEST), f.client("m", LATEST), f.client("b", ANY)];
        clients.iter().for_each(|client| _ = client.subscribe(Kind::Pattern, b"*").unwrap());
        let (mut all, mut newest) = (Vec::new(), [0; 3]);
        for number in 0..3000 {
            let channel = random.usize(..3);
            newest[channel] = number;
            f.broker.publish(&b"cde"[channel..][..1], number.to_string().as_bytes()).unwrap();
            all.extend(std::iter::repeat_n(number, 1 + usize::from(channel == 0)));
            if random.usize(..6) == 0 {
                f.backlog.drain(random.usize(1..30));
            }
        }
        let lines = f.drain();
        let of =
            |name| -> Vec<usize> { lines.iter().filter_map(|line| line.strip_prefix(name)?.parse().ok()).collect() };
        assert!(of("a") == all && of("b") == all);
        for (name, client) in [("l", &clients[1]), ("m", &clients[2])] {
            assert_eq!(of(name).len() + client.dropped().unwrap(), all.len());
            assert!(client.dropped().unwrap() > 0 && newest.iter().all(|number| of(name).contains(number)));
        }
    });
}
