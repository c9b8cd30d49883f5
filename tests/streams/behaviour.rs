//! What holds on every URL. Each case gets two brokers that share their streams.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use pubsub::{After, Broker, ConnectOptions, Error, MailboxOptions, Position, StreamEvent, StreamOptions};

use crate::{PATIENCE, eventually, publish_all, read, show, stream, take, texts};

macro_rules! on_every_url {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            fn run(url: &str) {
                super::$case(crate::connect(url), crate::connect(url));
            }

            #[test]
            fn in_memory() {
                run(concat!("memory://", stringify!($case)));
            }

            #[cfg(feature = "ipc")]
            #[test]
            fn on_a_bus() {
                let scratch = crate::support::Scratch::new(&stringify!($case)[..20]);
                run(&format!("ipc://{}", scratch.path("bus")));
            }

            #[cfg(feature = "redis")]
            #[test]
            fn on_redis() {
                run(&crate::support::RedisServer::start(&[]).url());
            }
        }
    )*};
}

on_every_url! {
    the_newest_messages_are_kept,
    replay_runs_into_live_delivery_in_one_order,
    now_skips_what_is_kept,
    an_overtaken_reader_is_told_how_many_it_missed,
    with_keep_1_a_live_reader_skips_in_silence,
    a_position_of_an_earlier_life_is_a_gap,
    a_stream_expires_after_its_last_publish,
    each_message_also_goes_to_the_plain_channel,
    names_and_payloads_are_any_bytes,
    a_waker_hears_of_each_publish_and_of_the_end,
    a_closed_broker_ends_its_streams,
    a_handler_gets_everything_and_slows_no_publisher,
}

fn the_newest_messages_are_kept(one: Broker, other: Broker) {
    let (writer, reader) = (stream(&one, "s", 3), stream(&other, "s", 1000));
    assert!(reader.last().unwrap().is_none() && read(&reader, After::Start).is_empty());
    let positions = publish_all(&writer, 1..=5);
    assert_eq!(read(&reader, After::Start), ["3", "4", "5"]);
    assert_eq!(read(&reader, positions[0]), ["gap 1", "3", "4", "5"]);
    assert_eq!(read(&reader, positions[1]), ["3", "4", "5"]);
    assert_eq!(read(&reader, positions[3].to_string().parse::<Position>().unwrap()), ["5"]);
    assert!(read(&reader, positions[4]).is_empty() && read(&reader, After::Now).is_empty());
    assert_eq!(reader.read(After::Start, 2).unwrap().into_iter().map(show).collect::<Vec<_>>(), ["3", "4"]);
    assert!(reader.read(After::Start, 0).unwrap().is_empty());
    let last = reader.last().unwrap().unwrap();
    assert_eq!((last.position(), last.data()), (positions[4], &b"5"[..]));

    // Each publish trims by its own handle, and brings nothing back.
    publish_all(&reader, [6]);
    assert_eq!(read(&writer, After::Start), texts(3..=6));
    publish_all(&stream(&one, "s", 2), [7]);
    assert_eq!(read(&reader, After::Start), ["6", "7"]);
}

fn replay_runs_into_live_delivery_in_one_order(one: Broker, other: Broker) {
    const EACH: usize = 700;
    let publishers: Vec<_> = ([&one, &other, &one].into_iter().enumerate())
        .map(|(index, broker)| {
            let stream = stream(broker, "s", 3 * EACH);
            thread::spawn(move || publish_all(&stream, index * EACH..(index + 1) * EACH))
        })
        .collect();
    let stream = stream(&other, "s", 3 * EACH);
    eventually(|| stream.last().unwrap().is_some());
    let live = take(&stream.mailbox(After::Start).unwrap(), 3 * EACH);
    let positions: Vec<_> = publishers.into_iter().flat_map(|publisher| publisher.join().unwrap()).collect();
    assert_eq!(live, read(&stream, After::Start));
    let mut next = [0, EACH, 2 * EACH];
    for event in stream.read(After::Start, usize::MAX).unwrap() {
        let StreamEvent::Entry(entry) = event else { panic!("nothing was trimmed") };
        let number: usize = str::from_utf8(entry.data()).unwrap().parse().unwrap();
        assert_eq!((number, entry.position()), (next[number / EACH], positions[number]));
        next[number / EACH] += 1;
    }
}

fn now_skips_what_is_kept(one: Broker, other: Broker) {
    let (writer, reader) = (stream(&one, "s", 10), stream(&other, "s", 10));
    let before_its_life = reader.mailbox(After::Now).unwrap();
    publish_all(&writer, [1, 2]);
    let later = reader.mailbox(After::Now).unwrap();
    publish_all(&writer, [3]);
    assert_eq!(take(&before_its_life, 3), ["1", "2", "3"]);
    assert_eq!(take(&later, 1), ["3"]);
    assert_eq!(later.receive_timeout(Duration::from_millis(20)).unwrap_err().error(), Error::Timeout);
}

fn an_overtaken_reader_is_told_how_many_it_missed(one: Broker, other: Broker) {
    let writer = stream(&one, "s", 2);
    publish_all(&writer, [1]);
    let mailbox = stream(&other, "s", 2).mailbox(After::Start).unwrap();
    assert_eq!(take(&mailbox, 1), ["1"]);
    publish_all(&writer, 2..=500);
    let (mut next, mut gaps) = (2, 0);
    while next <= 500 {
        match mailbox.receive_timeout(PATIENCE).unwrap() {
            StreamEvent::Gap(missed) => (next, gaps) = (next + missed.unwrap(), gaps + 1),
            entry => {
                assert_eq!(show(entry), next.to_string());
                next += 1;
            }
        }
    }
    assert!(gaps > 0);
    assert_eq!(other.totals().dropped, 0);
}

fn with_keep_1_a_live_reader_skips_in_silence(one: Broker, other: Broker) {
    let (writer, reader) = (stream(&one, "flags", 1), stream(&other, "flags", 1));
    let positions = publish_all(&writer, 1..=3);
    let mailbox = reader.mailbox(After::Start).unwrap();
    assert_eq!(take(&mailbox, 1), ["3"]);
    publish_all(&writer, 4..=50);
    while take(&mailbox, 1)[0].parse::<usize>().unwrap() < 50 {}
    assert_eq!(take(&reader.mailbox(positions[0].into()).unwrap(), 2), ["gap 48", "50"]);
}

fn a_position_of_an_earlier_life_is_a_gap(one: Broker, other: Broker) {
    let (writer, reader) = (stream(&one, "s", 10), stream(&other, "s", 10));
    let old = publish_all(&writer, [1, 2]);
    let mailbox = reader.mailbox(After::Start).unwrap();
    assert_eq!(take(&mailbox, 2), ["1", "2"]);
    assert!(writer.delete().unwrap() && !reader.delete().unwrap());
    assert_eq!(read(&reader, old[0]), ["gap ?"]);
    assert_eq!(take(&mailbox, 1), ["gap ?"]);
    let new = publish_all(&writer, [3, 4, 5]);
    assert!(!old.iter().any(|position| new.contains(position)));
    assert_eq!(read(&reader, old[0]), ["gap ?", "3", "4", "5"]);
    assert_eq!(take(&mailbox, 3), ["3", "4", "5"]);
}

fn a_stream_expires_after_its_last_publish(one: Broker, other: Broker) {
    let with_ttl = |name, ms| one.stream(name, StreamOptions::new().ttl(Duration::from_millis(ms))).unwrap();
    publish_all(&with_ttl("renewed", 1000), [1]);
    publish_all(&with_ttl("renewed", 600_000), [2]);
    publish_all(&with_ttl("lasting", 1000), [1]);
    publish_all(&stream(&one, "lasting", 10), [2]);
    publish_all(&with_ttl("brief", 600_000), [1]);
    let old = publish_all(&with_ttl("brief", 1000), [2]);
    eventually(|| other.streams("*").unwrap() == [b"lasting", b"renewed"]);
    let brief = stream(&other, "brief", 10);
    assert!(brief.last().unwrap().is_none());
    publish_all(&brief, [3]);
    assert_eq!(read(&brief, old[0]), ["gap ?", "3"]);
}

fn each_message_also_goes_to_the_plain_channel(one: Broker, other: Broker) {
    let plain = other.mailbox(MailboxOptions::new());
    plain.subscribe("s").unwrap();
    other.flush(PATIENCE).unwrap();
    publish_all(&stream(&one, "s", 1), [1, 2]);
    assert_eq!([(); 2].map(|()| plain.receive_timeout(PATIENCE).unwrap().data().to_vec()), [b"1", b"2"]);
    one.publish("s", "not kept").unwrap();
    assert_eq!(read(&stream(&other, "s", 1), After::Start), ["2"]);
}

fn names_and_payloads_are_any_bytes(one: Broker, other: Broker) {
    let long = vec![b'n'; pubsub::MAX_CHANNEL_LEN];
    let mut names = [&b""[..], b"../../up", b"/etc", b".", b"A", b"a", b"nul\0\xff\r\n", &long];
    let large: Vec<u8> = (0..17 << 20).map(|index: u32| (index >> 3) as u8).collect();
    for (index, name) in names.iter().enumerate() {
        let data = if index == 1 { &large } else { *name };
        one.stream(name, StreamOptions::new()).unwrap().publish(data).unwrap();
        assert!(other.stream(name, StreamOptions::new()).unwrap().last().unwrap().unwrap().data() == data);
    }
    names.sort_unstable();
    assert!(other.streams("*").unwrap() == names);
    assert_eq!(other.streams("[Aa]").unwrap(), [b"A", b"a"]);
}

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn a_waker_hears_of_each_publish_and_of_the_end(one: Broker, other: Broker) {
    let (mailbox, (bell, rings)) = (stream(&other, "s", 10).mailbox(After::Start).unwrap(), mpsc::channel());
    mailbox.set_waker(Some(Waker::from(Arc::new(Bell(bell)))));
    let next = || loop {
        match mailbox.try_receive() {
            Err(failure) if failure.error() == Error::Timeout => rings.recv_timeout(PATIENCE).unwrap(),
            outcome => return outcome.map(show).map_err(|failure| failure.error()),
        }
    };
    for number in 0..20 {
        thread::scope(|scope| {
            scope.spawn(|| publish_all(&stream(&one, "s", 10), [number]));
            assert_eq!(next(), Ok(number.to_string()));
        });
    }
    thread::scope(|scope| {
        scope.spawn(|| mailbox.close());
        assert_eq!(next(), Err(Error::Closed));
    });
}

fn a_closed_broker_ends_its_streams(one: Broker, other: Broker) {
    let stream = stream(&one, "s", 10);
    let mailbox = stream.mailbox(After::Start).unwrap();
    let waiting = thread::spawn(move || mailbox.receive().unwrap_err().error());
    drop((one, other));
    assert_eq!(waiting.join().unwrap(), Error::Closed);
    let failures =
        [stream.publish("").err(), stream.last().err(), stream.delete().err(), stream.mailbox(After::Now).err()];
    assert_eq!(failures.map(|failure| failure.unwrap().error()), [Error::Closed; 4]);
}

fn a_handler_gets_everything_and_slows_no_publisher(one: Broker, other: Broker) {
    let (writer, (sender, seen), (failures, failed)) =
        (stream(&one, "s", 1000), mpsc::sync_channel(0), mpsc::channel());
    other.on_error(move |failure, _| failures.send(failure.error()).unwrap());
    publish_all(&writer, [0]);
    let handler = move |event| match show(event) {
        text if text == "300" => panic!("this test means to"),
        text => sender.send(text).unwrap(),
    };
    let subscription = stream(&other, "s", 1000).subscribe(After::Start, handler).unwrap();
    publish_all(&writer, 1..=301);
    assert_eq!(seen.iter().take(301).collect::<Vec<_>>(), texts((0..300).chain([301])));
    assert_eq!(failed.recv_timeout(PATIENCE), Ok(Error::Callback));
    assert_eq!(subscription.free(), pubsub::Freed::Done);
    assert_eq!(seen.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_handler_and_a_clients_callback_can_free_each_other_at_once() {
    use pubsub::{Client, Freed, StreamSubscription};
    use std::sync::{Barrier, Mutex};

    for late in 0..2 {
        let (broker, (sender, outcomes), barrier) = (Broker::new(), mpsc::channel(), Arc::new(Barrier::new(2)));
        let meet_and = move |who: usize, free: &dyn Fn() -> Freed| {
            barrier.wait();
            thread::sleep(Duration::from_millis(if who == late { 50 } else { 0 }));
            sender.send(free()).unwrap();
        };
        let subscription: Arc<Mutex<Option<StreamSubscription>>> = Arc::default();
        let (meet, other) = (meet_and.clone(), subscription.clone());
        let client: Client = broker.client(move |_| meet(0, &|| other.lock().unwrap().take().unwrap().free()));
        client.subscribe("a").unwrap();
        let (stream, client) = (stream(&broker, "s", 1), Mutex::new(Some(client)));
        let handler = move |_| meet_and(1, &|| client.lock().unwrap().take().unwrap().free());
        *subscription.lock().unwrap() = Some(stream.subscribe(After::Start, handler).unwrap());
        stream.publish("").unwrap();
        let publisher = thread::spawn(move || broker.publish("a", ""));
        let freed = [(); 2].map(|()| outcomes.recv_timeout(PATIENCE).expect("they wait for each other"));
        assert_eq!((freed, publisher.join().unwrap()), ([Freed::Deferred, Freed::Done], Ok(1)));
    }
}

#[test]
fn closing_first_lets_handlers_catch_up() {
    let broker = Broker::connect_with("memory://", ConnectOptions::new().close_timeout(PATIENCE)).unwrap();
    let (stream, (sender, seen)) = (stream(&broker, "s", 1000), mpsc::channel());
    let _subscription = stream.subscribe(After::Start, move |event| sender.send(show(event)).unwrap()).unwrap();
    publish_all(&stream, 0..1000);
    drop(broker);
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), texts(0..1000));
}

#[test]
fn bad_input_is_named() {
    for text in [
        "",
        "now",
        "1",
        "1-1-0",
        "1-1-0-0-0",
        "1-0-0-0",
        "A-1-0-0",
        "1-01-0-0",
        "1-+1-0-0",
        "1-1-0-0\n",
        "zzzzzzzzzzzzzz-1-0-0",
    ] {
        let failure = text.parse::<Position>().unwrap_err();
        assert!(failure.error() == Error::Invalid && failure.text().ends_with("is no position in a stream"), "{text}");
    }
    for (options, name) in [(StreamOptions::new().keep(0), "keep"), (StreamOptions::new().ttl(Duration::ZERO), "ttl")] {
        assert!(Broker::new().stream("s", options).unwrap_err().text().contains(name));
    }
}

/// The brokers may keep a mebibyte.
pub fn only_growth_fails_at_the_limit(one: &Broker, other: &Broker) {
    let (flags, small, large) = (stream(one, "flags", 1), stream(one, "small", 1000), stream(one, "large", 1000));
    flags.publish("on").unwrap();
    small.publish([0; 50_000]).unwrap();
    let kept = (0..100).take_while(|_| large.publish([0; 30_000]).is_ok()).count();
    assert!((25..40).contains(&kept), "{kept}");
    let failure = stream(other, "new", 10).publish([0; 100_000]).unwrap_err();
    assert_eq!(failure.error(), Error::Limit);
    assert!(
        failure.text().contains(r#"the largest are "large" ("#) && failure.text().contains(r#", "small" ("#),
        "{failure}"
    );
    assert_eq!(read(&large, After::Start).len(), kept);
    for _ in 0..100 {
        stream(other, "large", kept).publish([0; 30_000]).unwrap();
        flags.publish("no").unwrap();
    }
    large.delete().unwrap();
    stream(other, "new", 10).publish([0; 100_000]).unwrap();
}

#[test]
fn only_growth_fails_at_the_limit_in_memory() {
    let broker = Broker::connect_with("memory://", ConnectOptions::new().max_kept_bytes(1 << 20)).unwrap();
    only_growth_fails_at_the_limit(&broker, &broker);
}
