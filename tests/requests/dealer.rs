//! Groups on Redis.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use pubsub::Overflow;

use super::support::{RedisServer, Reply, Scratch};
use super::worker::start_worker;
use super::*;

const SHORT_HEARTBEAT: Duration = Duration::from_secs(1);

fn options() -> MailboxOptions {
    MailboxOptions::new().group("g")
}

fn member(broker: &Broker, options: MailboxOptions) -> Mailbox {
    let mailbox = broker.mailbox(options);
    mailbox.subscribe("jobs").unwrap();
    mailbox.flush(PATIENCE).unwrap();
    mailbox
}

fn take(mailbox: &Mailbox, count: usize) -> Vec<String> {
    (0..count).map(|_| text(&mailbox.receive_timeout(PATIENCE).unwrap())).collect()
}

/// The first flush has the broker get what has been published, and the second has its dealer take that in.
fn settle(broker: &Broker) {
    (0..2).for_each(|_| broker.flush(PATIENCE).unwrap());
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// As `redis-cli` does.
fn publish(server: &RedisServer, channel: &str, payloads: &[String]) {
    let mut connection = server.connect();
    payloads.iter().for_each(|payload| drop(connection.call(&["PUBLISH", channel, payload])));
}

/// What the members of a group have been given, all in one list.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<String>>>);

impl Seen {
    fn member(&self, broker: &Broker, options: MailboxOptions) -> pubsub::Client {
        let (messages, gaps) = (self.clone(), self.clone());
        let client =
            broker.client_with_options(options, move |it| messages.add(String::from_utf8_lossy(it.data()).into()));
        client.on_gap(move |_| gaps.add("gap".into()));
        client.subscribe("jobs").unwrap();
        client.flush(PATIENCE).unwrap();
        client
    }

    fn add(&self, text: String) {
        self.0.lock().unwrap().push(text);
    }

    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    fn wait_for(&self, text: &str) {
        eventually(|| self.0.lock().unwrap().iter().any(|seen| seen == text));
    }

    #[track_caller]
    fn assert_once_each(&self, count: usize) {
        eventually(|| self.0.lock().unwrap().len() >= count || self.all().contains(&"gap".into()));
        let mut seen: Vec<usize> = self.all().iter().map(|text| text.parse().expect(text)).collect();
        seen.sort_unstable();
        assert!(seen.iter().copied().eq(0..count), "{} for {count}", seen.len());
    }
}

/// Publishes the numbers from 0 on, while `work` runs. Returns how many.
fn flood(server: &RedisServer, work: impl FnOnce()) -> usize {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_over, mut connection) = (AtomicBool::new(false), server.connect());
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| {
            let publish = |number: usize| {
                std::thread::sleep(Duration::from_micros(500));
                connection.call(&["PUBLISH", "jobs", &number.to_string()]);
            };
            (0..).take_while(|_| !is_over.load(Ordering::Relaxed)).map(publish).count()
        });
        let stop = Stop(&is_over);
        work();
        drop(stop);
        publisher.join().unwrap()
    })
}

#[test]
fn a_plain_publisher_reaches_a_group_once_through_one_subscriber() {
    let (server, seen) = (RedisServer::start(&[]), Seen::default());
    let brokers = [(); 3].map(|()| connect(&server.url(), PATIENCE));
    let _members = [0, 1, 1, 2].map(|index| seen.member(&brokers[index], options().prefetch(1 + 8 * index)));
    let others = member(&brokers[2], MailboxOptions::new().group("other"));
    assert_eq!(server.connect().call(&["PUBLISH", "jobs", "0"]), Reply::Integer(2), "each group has one subscriber");
    publish(&server, "jobs", &numbers(1..1000));
    seen.assert_once_each(1000);
    assert_eq!(take(&others, 1000), numbers(0..1000));
    assert_eq!(server.connect().call(&["PUBSUB", "NUMPAT"]), Reply::Integer(0));
}

#[test]
fn a_groups_first_member_gets_what_its_broker_publishes_next() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url(), PATIENCE);
    let mailbox = broker.mailbox(options());
    mailbox.subscribe("jobs").unwrap();
    broker.publish("jobs", "at once").unwrap();
    assert_eq!(take(&mailbox, 1), ["at once"]);
}

#[test]
fn a_member_may_have_waited_before_it_subscribes() {
    let server = RedisServer::start(&[]);
    let broker = connect(&server.url(), PATIENCE);
    let (_first, second) = (member(&broker, options()), broker.mailbox(options()));
    let receiving = start(second.receive_async());
    second.subscribe("jobs").unwrap();
    broker.publish("jobs", "for the second").unwrap();
    assert_eq!(text(&receiving.finish().unwrap()), "for the second");
}

#[test]
fn a_member_that_is_not_ready_holds_no_more_than_its_prefetch() {
    let server = RedisServer::start(&[]);
    let brokers = [(); 2].map(|()| connect(&server.url(), PATIENCE));
    let (fast, slow) = (member(&brokers[0], options()), member(&brokers[1], options().prefetch(3)));
    publish(&server, "jobs", &numbers(0..20));
    settle(&brokers[0]);
    assert_eq!(take(&slow, 1), ["0"]);
    eventually(|| slow.queued().messages == 2);
    assert_eq!(take(&fast, 17), numbers(3..20));
    slow.close();
    assert_eq!(take(&fast, 2), ["1", "2"]);
}

#[test]
fn members_get_only_their_own_channels_and_each_publish_once() {
    let server = RedisServer::start(&[]);
    let brokers = [(); 2].map(|()| connect(&server.url(), PATIENCE));
    let (exact, wide) = (member(&brokers[0], options()), brokers[1].mailbox(options()));
    wide.psubscribe("job*").and(wide.path_subscribe("job*")).and(wide.psubscribe("*s")).unwrap();
    brokers[1].flush(PATIENCE).unwrap();
    for (channel, payload) in [("jobless", "a"), ("jobs", "same"), ("jobs", "same"), ("jobs", "end"), ("news", "b")] {
        publish(&server, channel, &[payload.into()]);
    }
    assert_eq!(take(&exact, 3), ["same", "same", "end"]);
    let first = wide.receive_timeout(PATIENCE).unwrap();
    assert_eq!((first.channel(), first.data(), first.pattern().is_some()), (&b"jobless"[..], &b"a"[..], true));
    assert_eq!(take(&wide, 1), ["b"]);
}

#[test]
fn jobs_that_no_member_is_left_for_are_reported() {
    let server = RedisServer::start(&[]);
    let (broker, (reports, reported)) = (connect(&server.url(), PATIENCE), mpsc::channel());
    broker.on_error(move |failure, _| _ = reports.send(failure.to_string()));
    let (leaving, staying) = (member(&broker, options()), broker.mailbox(options()));
    staying.subscribe("other").unwrap();
    publish(&server, "jobs", &numbers(0..3));
    settle(&broker);
    drop(leaving);
    assert_eq!(
        reported.recv_timeout(PATIENCE).unwrap(),
        "a group has no member left for \"jobs\"; messages dropped: 3"
    );
}

/// Each of the two brokers publishes, and so does a third, with the same payload.
fn check_members_without_echo(brokers: [&Broker; 2], third: &Broker, channel: &str) {
    let members = brokers.map(|broker| {
        let mailbox = broker.mailbox(MailboxOptions::new().group(channel).echo(false).prefetch(8));
        mailbox.subscribe(channel).unwrap();
        mailbox.flush(PATIENCE).map(|()| mailbox).unwrap()
    });
    for (own, other) in [(0, 1), (1, 0)] {
        brokers[own].publish(channel, "plain").unwrap();
        brokers[own].publish_confirmed(channel, "confirmed", PATIENCE).unwrap();
        third.publish(channel, "plain").unwrap();
        assert_eq!(take(&members[own], 1), ["plain"]);
        assert_eq!(take(&members[other], 2), ["plain", "confirmed"]);
    }
}

#[test]
fn a_member_without_echo_leaves_its_brokers_messages_to_the_others() {
    let server = RedisServer::start(&[]);
    let [one, other, third] = [(); 3].map(|()| connect(&server.url(), PATIENCE));
    check_members_without_echo([&one, &other], &third, "jobs");
}

#[test]
fn each_overflow_policy_holds_for_the_groups_queue() {
    let server = RedisServer::start(&[]);
    let (broker, (reports, reported)) = (connect(&server.url(), PATIENCE), mpsc::channel());
    broker.on_error(move |failure, _| _ = reports.send(failure.error()));
    let bounded = MailboxOptions::new().max_messages(3);
    for (name, options, kept, report) in [
        ("oldest", bounded.overflow(Overflow::DropOldest), 7..10, None),
        ("newest", bounded.overflow(Overflow::DropNewest), 0..3, None),
        ("latest", bounded.latest(true), 9..10, None),
        ("block", bounded, 7..10, Some(Error::Dropped)),
        ("cut", bounded.overflow(Overflow::Disconnect), 0..3, Some(Error::Overflow)),
    ] {
        let (mailbox, missed) = (member(&broker, options.group(name)), Arc::new(AtomicUsize::new(0)));
        let sum = missed.clone();
        mailbox.on_gap(move |count| _ = sum.fetch_add(count.unwrap() as usize, Ordering::Relaxed));
        publish(&server, "jobs", &numbers(0..10));
        settle(&broker);
        assert_eq!(take(&mailbox, kept.len()), numbers(kept.clone()), "{name}");
        if name == "cut" {
            assert_eq!(mailbox.receive_timeout(PATIENCE).err(), Some(Error::Overflow));
        } else {
            eventually(|| mailbox.try_receive().is_err() && missed.load(Ordering::Relaxed) == 10 - kept.len());
            assert_eq!(mailbox.dropped(), 10 - kept.len() as u64);
        }
        report.inspect(|report| assert_eq!(reported.recv_timeout(PATIENCE).unwrap(), *report));
    }
}

#[test]
fn a_rolling_restart_loses_nothing_and_repeats_nothing() {
    let (server, seen) = (RedisServer::start(&[]), Seen::default());
    let start = |index: usize| {
        let broker = connect(&server.url(), PATIENCE);
        (seen.member(&broker, options().prefetch(1 + 4 * (index % 3))), broker)
    };
    let mut running: Vec<_> = (0..3).map(start).collect();
    // The dealer is replaced three times.
    let count = flood(&server, || {
        for (index, place) in [0, 0, 1, 0].into_iter().enumerate() {
            drop(running.remove(place));
            running.push(start(index));
        }
    });
    seen.assert_once_each(count);
}

/// Passes a queue of jobs from a dealer on each node to one on the next. A handover is exact only for jobs that the
/// nodes pass on in time, so each waits until every node has had those that were published.
fn hand_over_from_node_to_node(nodes: &[RedisServer; 3]) {
    let watchers = nodes.each_ref().map(|node| connect(&node.url(), PATIENCE));
    let watchers = watchers.each_ref().map(|broker| member(broker, MailboxOptions::new()));
    let join = |node: &RedisServer| {
        let broker = connect(&node.url(), PATIENCE);
        (member(&broker, options().prefetch(4)), broker)
    };
    let (mut dealer, mut seen) = (join(&nodes[0]), Vec::new());
    for round in 0..3 {
        for (node, first) in nodes.iter().zip((30 * round..).step_by(10)) {
            publish(node, "jobs", &numbers(first..first + 10));
        }
        watchers.iter().for_each(|watcher| drop(take(watcher, 30)));
        seen.extend(take(&dealer.0, 1));
        dealer = join(&nodes[(round + 1) % 3]);
    }
    seen.extend(take(&dealer.0, 87));
    seen.sort_by_key(|text| text.parse::<usize>().unwrap());
    assert_eq!(seen, numbers(0..90));
}

#[test]
fn groups_and_requests_work_across_a_clusters_nodes() {
    let files = Scratch::new(&unique_name());
    let nodes = ["a", "b", "c"].map(|name| cluster::node(&files, name, &[]));
    cluster::share_slots(&nodes);
    cluster::form(&nodes);
    hand_over_from_node_to_node(&nodes);

    let [one, other, asker] = nodes.each_ref().map(|node| connect(&format!("{}?sharded=true", node.url()), PATIENCE));
    let _services = [echo(&one, "job", "done"), echo(&other, "job", "done")];
    (0..10).for_each(|_| assert_eq!(ask(&asker, "job", "").unwrap(), "done"));
    assert_eq!(sorted(&asker.gather("job", "", PATIENCE).into_result().unwrap()), ["done", "done"]);
    // The first three are on one node each.
    for channel in ["a", "b", "c", "x{b}y", "x{y"] {
        check_members_without_echo([&one, &other], &asker, channel);
    }
    assert_eq!(one.mailbox(options().echo(false)).subscribe("x}y"), Err(Error::Unsupported));
}

#[test]
fn a_killed_dealer_is_a_gap_and_the_group_goes_on() {
    let (server, seen) = (RedisServer::start(&[]), Seen::default());
    let (dealer, broker) = (start_worker(&server.url(), PATIENCE, "member"), connect(&server.url(), PATIENCE));
    let (reports, reported) = mpsc::channel();
    broker.on_error(move |failure, _| _ = reports.send(failure.error()));
    let _member = seen.member(&broker, options());
    drop(dealer);
    seen.wait_for("gap");
    publish(&server, "jobs", &["after".into()]);
    seen.wait_for("after");
    assert_eq!((seen.all(), reported.recv_timeout(PATIENCE)), (vec!["gap".into(), "after".into()], Ok(Error::Dropped)));
}

#[test]
fn a_frozen_dealer_is_a_gap_and_repeats_nothing_when_it_thaws() {
    let (server, seen) = (RedisServer::start(&[]), Seen::default());
    let (dealer, broker) =
        (start_worker(&server.url(), SHORT_HEARTBEAT, "member"), connect(&server.url(), SHORT_HEARTBEAT));
    broker.on_error(|_, _| ());
    let _member = seen.member(&broker, options());
    let more = || {
        let count = seen.all().len();
        eventually(|| seen.all().len() > count + 100);
    };
    flood(&server, || {
        dealer.freeze();
        seen.wait_for("gap");
        more();
        dealer.thaw();
        more();
    });
    let mut all = [dealer.finish(), seen.all()].concat();
    all.retain(|text| text != "gap");
    all.sort();
    assert_eq!(all.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn a_frozen_server_fails_its_request_when_its_heartbeats_are_missed() {
    let server = RedisServer::start(&[]);
    let (mut worker, asker) =
        (start_worker(&server.url(), SHORT_HEARTBEAT, "hang"), connect(&server.url(), SHORT_HEARTBEAT));
    asker.on_error(|_, _| ());
    let request = start(asker.request_async("job", "taken", PATIENCE));
    assert_eq!(worker.answer(), "taken");
    worker.freeze();
    assert_eq!(error_of(request.finish()), Error::Connection);
}

#[test]
fn a_server_that_refuses_scripts_fails_each_call_with_that_cause() {
    let server = RedisServer::start(&["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-@scripting"]);
    let broker = connect(&server.url(), PATIENCE);
    broker.on_error(|_, _| ());
    let mailbox = broker.mailbox(options());
    mailbox.subscribe("jobs").unwrap();
    assert_eq!(error_of(mailbox.flush(PATIENCE)), Error::Refused);
    assert_eq!(error_of(broker.serve("job", MailboxOptions::new(), |_| Ok::<_, String>(""))), Error::Refused);
    assert_eq!(error_of(ask(&broker, "job", "")), Error::Refused);
}

#[test]
fn a_group_goes_on_after_its_server_has_restarted() {
    let (mut server, seen) = (RedisServer::start(&[]), Seen::default());
    let brokers = [(); 2].map(|()| connect(&server.url(), PATIENCE));
    brokers.iter().for_each(|broker| broker.on_error(|_, _| ()));
    let _members = brokers.each_ref().map(|broker| seen.member(broker, options()));
    let _service = echo(&brokers[0], "job", "back");
    assert_eq!(ask(&brokers[1], "job", "").unwrap(), "back");
    server.restart();
    seen.wait_for("gap");
    let mut count = 0;
    eventually(|| {
        count += 1;
        publish(&server, "jobs", &[count.to_string()]);
        seen.all().iter().any(|text| text != "gap")
    });
    eventually(|| brokers[1].request("job", "", Duration::from_millis(500)).is_ok());
}

#[test]
fn what_others_publish_to_the_librarys_channels_is_skipped() {
    let (server, seen) = (RedisServer::start(&[]), Seen::default());
    let broker = connect(&server.url(), PATIENCE);
    let (_member, _service) = (seen.member(&broker, options()), echo(&broker, "job", "fine"));
    assert_eq!(ask(&broker, "job", "").unwrap(), "fine");
    let Reply::Array(channels) = server.connect().call(&["PUBSUB", "CHANNELS", "__libpubsub__:[gr]*"]) else {
        panic!()
    };
    assert!(channels.len() >= 5);
    for channel in channels {
        let Reply::Bulk(channel) = channel else { panic!() };
        publish(&server, std::str::from_utf8(&channel).unwrap(), &["".into(), "hello".into(), "x".repeat(100)]);
    }
    assert_eq!(ask(&broker, "job", "").unwrap(), "fine");
    publish(&server, "jobs", &numbers(0..3));
    seen.assert_once_each(3);
}

#[test]
fn the_last_member_is_given_what_waits_as_it_closes() {
    let server = RedisServer::start(&[]);
    let broker = Broker::connect(server.url()).unwrap();
    let last = member(&broker, options());
    numbers(0..1000).iter().for_each(|job| _ = broker.publish("jobs", job).unwrap());
    settle(&broker);
    last.close();
    assert_eq!((take(&last, 1000), last.dropped()), (numbers(0..1000), 0));
}

#[test]
fn a_broker_that_closes_first_delivers_what_waits_for_its_group() {
    let (server, seen) = (RedisServer::start(&[]), Seen::default());
    let broker = Broker::connect_with(server.url(), ConnectOptions::new().close_timeout(PATIENCE)).unwrap();
    let _last = seen.member(&broker, options());
    numbers(0..1000).iter().for_each(|job| _ = broker.publish("jobs", job).unwrap());
    drop(broker);
    assert_eq!(seen.all(), numbers(0..1000));
}
