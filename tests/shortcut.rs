//! A long stream to one audience takes a shortcut, and its reader gets a streak. Whatever else happens in mid stream must hold at once.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use pubsub::{Broker, Error, Mailbox, MailboxOptions, Overflow};

const PATIENCE: Duration = Duration::from_secs(60);
/// Far more than it takes for the shortcut to be given.
const STREAM: u64 = 20_000;
const PATIENT: MailboxOptions = MailboxOptions::new().block_timeout(Duration::MAX);

/// Runs `test` with a broker that publishes and one that receives: once in one process's memory, and once on a bus.
fn on_each(test: impl Fn(&Broker, &Broker)) {
    let broker = Broker::new();
    test(&broker, &broker);
    if cfg!(feature = "ipc") {
        let path = std::env::temp_dir().join(format!("pubsub-test-{:x}", fastrand::u64(..)));
        let [near, far] = [(); 2].map(|()| Broker::connect(format!("ipc://{}", path.display())).unwrap());
        test(&near, &far);
        drop((near, far));
        std::fs::remove_dir_all(path).unwrap();
    }
}

/// Names of every length that has a code path, some of which differ only in the middle.
fn channel(number: u64) -> String {
    let (side, middle) = ("c".repeat(number as usize % 7 * 2), number % 5);
    format!("{side}{middle}{side}")
}

fn publish(broker: &Broker, numbers: std::ops::Range<u64>) {
    for number in numbers {
        broker.publish(channel(number), number.to_le_bytes().repeat(1 + number as usize / 64 % 12)).unwrap();
    }
}

fn next(mailbox: &Mailbox) -> u64 {
    let message = mailbox.receive_timeout(PATIENCE).unwrap();
    let number = u64::from_le_bytes(*message.data().first_chunk().unwrap());
    assert_eq!(message.channel(), channel(number).as_bytes());
    assert_eq!(message.data(), number.to_le_bytes().repeat(1 + number as usize / 64 % 12));
    number
}

fn mailbox_of_all(broker: &Broker, options: MailboxOptions) -> Mailbox {
    let mailbox = broker.mailbox(options);
    mailbox.psubscribe("*").unwrap();
    mailbox
}

fn expect(mailbox: &Mailbox, numbers: impl Iterator<Item = u64>) {
    numbers.for_each(|number| assert_eq!(next(mailbox), number));
    assert_eq!(mailbox.try_receive().unwrap_err(), Error::Timeout);
}

#[test]
fn a_subscription_holds_from_the_next_message_and_ends_there_too() {
    on_each(|near, far| {
        let all = mailbox_of_all(far, PATIENT);
        for (round, broker) in (0..).zip([far, near, far]) {
            let (late, start) = (broker.mailbox(PATIENT), round * 3 * STREAM);
            publish(near, start..start + STREAM);
            late.subscribe(channel(3)).unwrap();
            publish(near, start + STREAM..start + 2 * STREAM);
            late.unsubscribe(channel(3)).unwrap();
            publish(near, start + 2 * STREAM..start + 3 * STREAM);
            expect(&late, (start + STREAM..start + 2 * STREAM).filter(|&number| channel(number) == channel(3)));
            expect(&all, start..start + 3 * STREAM);
        }
        assert_eq!(near.totals().published, 9 * STREAM);
    });
}

#[test]
fn a_reader_that_falls_asleep_in_mid_stream_is_woken_by_the_next_message() {
    on_each(|near, far| {
        let all = mailbox_of_all(far, PATIENT);
        let (sender, has_read) = std::sync::mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| (0..5 * STREAM).for_each(|_| sender.send(next(&all)).unwrap()));
            for start in (0..5).map(|round| round * STREAM) {
                for part in [start..start + STREAM - 1, start + STREAM - 1..start + STREAM] {
                    publish(near, part.clone());
                    part.for_each(|number| assert_eq!(has_read.recv_timeout(PATIENCE), Ok(number)));
                    thread::sleep(Duration::from_millis(10));
                }
            }
        });
    });
}

#[test]
fn a_stream_fills_a_mailbox_exactly_to_its_bound() {
    for options in [PATIENT.max_messages(STREAM as usize), PATIENT.max_bytes(STREAM as usize * (64 + 2))] {
        let broker = Broker::new();
        let mailbox = broker.mailbox(options);
        mailbox.subscribe("a").unwrap();
        let taken = std::iter::repeat_with(|| broker.try_publish("a", "b")).take_while(|sent| *sent == Ok(1));
        assert_eq!(taken.take(2 * STREAM as usize).count() as u64, STREAM);
    }
}

#[test]
fn a_lossy_mailbox_keeps_the_newest_and_counts_the_rest() {
    on_each(|near, far| {
        let newest = mailbox_of_all(far, MailboxOptions::new().overflow(Overflow::DropOldest).max_messages(1000));
        publish(near, 0..2 * STREAM);
        assert_eq!(newest.dropped(), 2 * STREAM - 1000);
        expect(&newest, 2 * STREAM - 1000..2 * STREAM);
    });
}

#[test]
fn publishers_that_take_turns_or_run_at_once_each_keep_their_order() {
    on_each(|near, far| {
        let (all, is_over) = (mailbox_of_all(far, PATIENT.max_messages(5000)), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| publish(near, 0..10 * STREAM));
            scope.spawn(|| {
                for start in (0..20).map(|step| (1 << 32) + step * 3000) {
                    thread::sleep(Duration::from_millis(fastrand::u64(..20)));
                    publish(near, start..start + 3000);
                }
            });
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    far.mailbox(PATIENT).subscribe("other").unwrap();
                    thread::sleep(Duration::from_millis(20));
                }
            });
            let mut due = [0, 1 << 32];
            let is_in_order = (0..10 * STREAM + 60_000).fold(true, |is_in_order, _| {
                let number = next(&all);
                is_in_order & (std::mem::replace(&mut due[number as usize >> 32], number + 1) == number)
            });
            is_over.store(true, Relaxed);
            assert!(is_in_order);
        });
    });
}

#[test]
fn a_reader_in_a_streak_shares_with_other_readers_and_is_counted_exactly() {
    on_each(|near, far| {
        let all = mailbox_of_all(far, PATIENT);
        publish(near, 0..2 * STREAM);
        for start in (0..STREAM).step_by(2000) {
            (start..start + 1999).for_each(|number| assert_eq!(next(&all), number));
            thread::scope(|scope| {
                if start % 4000 == 0 {
                    scope.spawn(|| assert_eq!(all.queued().messages as u64, 2 * STREAM - start - 1999)).join().unwrap();
                }
                scope.spawn(|| assert_eq!(next(&all), start + 1999));
            });
        }
        let mut taken = thread::scope(|scope| {
            let other = scope.spawn(|| Vec::from_iter((0..100).map(|_| (thread::yield_now(), next(&all)).1)));
            [Vec::from_iter((100..STREAM).map(|_| next(&all))), other.join().unwrap()].concat()
        });
        taken.sort_unstable();
        assert!(taken.into_iter().eq(STREAM..2 * STREAM));
    });
}

#[test]
fn the_room_that_a_reader_makes_in_a_streak_is_used_and_no_more() {
    let broker = Broker::new();
    let mailbox = mailbox_of_all(&broker, PATIENT.max_messages(STREAM as usize));
    let fill = || std::iter::repeat_with(|| broker.try_publish("a", "b")).take_while(|sent| *sent == Ok(1)).count();
    // On a thread of its own, since a thread that reads has a reserve.
    let fill = || thread::scope(|scope| scope.spawn(fill).join().unwrap());
    assert_eq!(fill() as u64, STREAM);
    for count in [1500, 1, 3000, 15_000] {
        (0..count).for_each(|_| drop(mailbox.try_receive().unwrap()));
        assert_eq!(fill(), count);
    }
}

#[test]
fn a_reader_that_stalls_in_a_streak_loses_exactly_its_oldest_messages() {
    let broker = Broker::new();
    broker.on_error(|_, _| ());
    let options = MailboxOptions::new().max_messages(STREAM as usize).block_timeout(Duration::from_millis(50));
    let mailbox = mailbox_of_all(&broker, options);
    publish(&broker, 0..STREAM);
    (0..2000).for_each(|number| assert_eq!(next(&mailbox), number));
    thread::scope(|scope| drop(scope.spawn(|| publish(&broker, STREAM..2 * STREAM))));
    assert_eq!(mailbox.dropped(), STREAM - 2000);
    expect(&mailbox, STREAM..2 * STREAM);
}
