//! What holds on every URL, between brokers of one process.

use super::*;

on!(memory, ipc if "ipc", redis if "redis" => [
    a_request_gets_its_reply_or_its_handlers_failure,
    there_are_no_responders_before_and_after_a_server_whoever_watches,
    a_late_reply_reaches_nobody_else,
    a_cancelled_request_leaves_nothing_behind,
    late_replies_do_not_pile_up_in_a_mailbox_that_nobody_reads,
    handlers_may_free_each_others_services,
    a_request_that_a_full_queue_drops_fails_at_once,
    handlers_may_ask_their_own_process_but_not_themselves,
    ten_thousand_requests_each_get_their_own_reply,
    a_busy_server_is_given_nothing_while_another_is_ready,
    a_closing_server_finishes_or_hands_back_each_request,
    a_request_that_the_last_server_left_does_not_wait_for_its_timeout,
    a_dropped_responder_fails_what_it_had_taken,
    a_gather_gives_the_replies_and_says_what_went_wrong,
    a_broker_can_leave_its_own_servers_out,
    requests_wait_their_turn_for_a_full_server,
    large_payloads_and_loans_arrive_whole,
    a_closing_broker_ends_its_requests_and_finishes_its_answers,
]);

fn a_request_gets_its_reply_or_its_handlers_failure(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let handler = |it: &pubsub::Message| match it.data() {
        b"fail" => Err("out of paper"),
        b"panic" => panic!("on fire"),
        data => Ok([it.channel(), data].concat()),
    };
    let _service = server.serve("print", MailboxOptions::new(), handler).unwrap();
    for broker in [&asker, &server] {
        assert_eq!(ask(broker, "print", " this").unwrap(), "print this");
        for (data, cause) in [("fail", "out of paper"), ("panic", "on fire")] {
            let failure = ask(broker, "print", data).unwrap_err();
            assert_eq!((failure.error(), failure.text()), (Error::Remote, cause));
        }
        assert_eq!(text(&start(broker.request_async("print", "", Duration::MAX)).finish().unwrap()), "print");
    }
    assert_eq!(error_of(asker.request([b'x'; 64 << 10], "", PATIENCE)), Error::ChannelTooLong);
}

fn there_are_no_responders_before_and_after_a_server_whoever_watches(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let watcher = server.mailbox(MailboxOptions::new());
    watcher.psubscribe("*").and(watcher.subscribe("job")).unwrap();
    watcher.flush(PATIENCE).unwrap();
    for _ in 0..3 {
        assert_eq!(error_of(ask(&asker, "job", "")), Error::NoResponders);
        assert_eq!(error_of(start(asker.request_async("job", "", PATIENCE)).finish()), Error::NoResponders);
        assert!(asker.gather("job", "", PATIENCE).into_result().unwrap().is_empty());
        let _service = echo(&server, "job", "done");
        assert_eq!(ask(&asker, "job", "").unwrap(), "done");
    }
    asker.publish("last", "").unwrap();
    assert_eq!(watcher.receive_timeout(PATIENCE).unwrap().channel(), b"last");
}

fn a_late_reply_reaches_nobody_else(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let server = ByHand::new(&server, "job", MailboxOptions::new());
    let first = start(asker.request_async("job", "first", PATIENCE));
    server.responder.reply(server.take().1, "").unwrap();
    first.finish().unwrap();

    let short = Duration::from_millis(20);
    assert_eq!(error_of(asker.request("job", "late", short)), Error::Timeout);
    assert_eq!(error_of(start(asker.request_async("job", "late", short)).finish()), Error::Timeout);
    std::thread::scope(|scope| {
        let (blocking, future) =
            (scope.spawn(|| ask(&asker, "job", "a")), start(asker.request_async("job", "b", PATIENCE)));
        let mut left = 2;
        while left > 0 {
            let (data, to) = server.take();
            server.responder.reply(to, &data).unwrap();
            assert_eq!(server.responder.reply(to, "again"), Err(Error::Invalid));
            left -= usize::from(data != "late");
        }
        assert_eq!((blocking.join().unwrap().unwrap(), text(&future.finish().unwrap())), ("a".into(), "b".into()));
    });
}

fn a_cancelled_request_leaves_nothing_behind(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let (server, inbox) =
        (ByHand::new(&server, "job", MailboxOptions::new()), asker.mailbox(pubsub::Requester::OPTIONS));
    let requester = inbox.requester().unwrap();
    let start = |id, timeout| requester.start(id, b"job", "".into(), pubsub::Whom::One, timeout).unwrap();
    start(1, PATIENCE);
    let cancelled = server.take().1;
    requester.cancel(1);
    server.responder.reply(cancelled, "unwanted").unwrap();
    (2..=100).for_each(|id| start(id, Duration::from_millis(id)));
    let mut ended = Vec::new();
    while requester.pending() > 0 {
        requester
            .settle(&inbox.receive_timeout(PATIENCE).unwrap(), |it| ended.push((it.id, error_of(it.end.unwrap()))));
    }
    ended.sort_by_key(|(id, _)| *id);
    assert_eq!(ended, (2..=100).map(|id| (id, Error::Timeout)).collect::<Vec<_>>());
    assert_eq!(error_of(asker.mailbox(MailboxOptions::new()).requester()), Error::Invalid);
}

fn late_replies_do_not_pile_up_in_a_mailbox_that_nobody_reads(place: &Place) {
    let (broker, asker) = (place.connect(), place.connect());
    let (server, inbox) =
        (ByHand::new(&broker, "job", MailboxOptions::new()), asker.mailbox(pubsub::Requester::OPTIONS));
    let requester = inbox.requester().unwrap();
    let begin = |id| {
        requester.start(id, b"job", "".into(), pubsub::Whom::One, PATIENCE).unwrap();
        server.take().1
    };
    let answer = |to| {
        server.responder.reply(to, "reply").unwrap();
        broker.flush(PATIENCE).and_then(|()| asker.flush(PATIENCE)).unwrap();
    };
    let [early, late] = [1, 2].map(begin);
    answer(early);
    [1, 2].into_iter().for_each(|id| requester.cancel(id));
    answer(late);
    assert_eq!(inbox.queued().messages, 0);

    answer(begin(3));
    let mut replies = Vec::new();
    while requester.pending() > 0 {
        requester.settle(&inbox.receive_timeout(PATIENCE).unwrap(), |it| replies.push((it.id, it.reply.is_some())));
    }
    assert_eq!(replies, [(3, true)]);
}

fn handlers_may_free_each_others_services(place: &Place) {
    let (server, asker, both) = (place.connect(), place.connect(), Arc::new(std::sync::Barrier::new(2)));
    let [(to_one, one), (to_other, other)] = ["one", "other"].map(|channel| {
        let ((sender, victim), both) = (mpsc::channel::<Service>(), both.clone());
        let handler = move |_: &pubsub::Message| {
            both.wait();
            victim.recv().map(|_| "freed")
        };
        (sender, server.serve(channel, MailboxOptions::new(), handler).unwrap())
    });
    to_one.send(other).and(to_other.send(one)).unwrap();
    let requests = ["one", "other"].map(|channel| start(asker.request_async(channel, "", PATIENCE)));
    assert_eq!(requests.map(|request| text(&request.finish().unwrap())), ["freed"; 2]);
}

fn a_request_that_a_full_queue_drops_fails_at_once(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    [&server, &asker].into_iter().for_each(|broker| broker.on_error(|_, _| ()));
    let bounded = MailboxOptions::new().max_messages(1);
    for (channel, options, len, kept) in [
        ("oldest", bounded.overflow(pubsub::Overflow::DropOldest), 100_000, "b"),
        ("newest", bounded.overflow(pubsub::Overflow::DropNewest), 1, "a"),
        ("stalled", bounded.block_timeout(Duration::from_millis(1)), 1, "b"),
    ] {
        let (server, payloads) = (ByHand::new(&server, channel, options), ["a", "b"].map(|it| it.repeat(len)));
        let [a, b] = payloads.each_ref().map(|data| start(asker.request_async(channel, data, PATIENCE)));
        let (dropped, answered) = if kept == "a" { (b, a) } else { (a, b) };
        assert_eq!(error_of(dropped.finish()), Error::Connection, "{channel}");
        let (data, to) = server.take();
        server.responder.reply(to, &data[..1]).unwrap();
        assert_eq!(text(&answered.finish().unwrap()), kept);
    }
}

fn handlers_may_ask_their_own_process_but_not_themselves(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let (_inner, own) = (echo(&server, "inner", "inner "), server.clone());
    let forward = move |it: &pubsub::Message| ask(&own, std::str::from_utf8(it.data()).unwrap(), "inner");
    let _outer = server.serve("outer", MailboxOptions::new(), forward.clone()).unwrap();
    assert_eq!(ask(&asker, "outer", "inner").unwrap(), "inner inner");
    let failure = ask(&asker, "outer", "outer").unwrap_err();
    assert!(failure.text().contains("would have to answer too"), "{failure}");

    let _second = server.serve("outer", MailboxOptions::new(), forward).unwrap();
    assert_eq!(ask(&asker, "outer", "outer").unwrap(), "inner inner");
}

fn ten_thousand_requests_each_get_their_own_reply(place: &Place) {
    let (one, other, asker) = (place.connect(), place.connect(), place.connect());
    let options = MailboxOptions::new().prefetch(64);
    let _services =
        [&one, &other].map(|it| it.serve("job", options, |it| Ok::<_, String>(it.data().to_vec())).unwrap());
    let texts: Vec<_> = (0..10_000).map(|number| number.to_string()).collect();
    let started: Vec<_> = texts.iter().map(|text| start(asker.request_async("job", text, 4 * PATIENCE))).collect();
    assert!(started.into_iter().map(|request| text(&request.finish().unwrap())).eq(texts.iter().cloned()));
}

fn a_busy_server_is_given_nothing_while_another_is_ready(place: &Place) {
    let (one, other, first, second) = (place.connect(), place.connect(), place.connect(), place.connect());
    let busy = ByHand::new(&one, "job", MailboxOptions::new());
    let long = start(first.request_async("job", "long", PATIENCE));
    let (_, to) = busy.take();
    let _ready = echo(&other, "job", "ready");
    (0..20).for_each(|_| assert_eq!(ask(&second, "job", "").unwrap(), "ready"));
    busy.responder.reply(to, "at last").unwrap();
    assert_eq!(text(&long.finish().unwrap()), "at last");
}

fn a_closing_server_finishes_or_hands_back_each_request(place: &Place) {
    let (old, new, asker) = (place.connect(), place.connect(), place.connect());
    let closing = ByHand::new(&old, "job", MailboxOptions::new().prefetch(4));
    let texts: Vec<_> = (0..10).map(|number| number.to_string()).collect();
    let started: Vec<_> = texts.iter().map(|text| start(asker.request_async("job", text, PATIENCE))).collect();
    let (_, begun) = closing.take();
    let staying = ByHand::new(&new, "job", MailboxOptions::new());
    closing.responder.stop();
    closing.responder.reply(begun, "0").unwrap();
    drop((closing, old));
    for _ in 1..10 {
        let (data, to) = staying.take();
        staying.responder.reply(to, &data).unwrap();
    }
    assert!(started.into_iter().map(|request| text(&request.finish().unwrap())).eq(texts.iter().cloned()));

    let untaken = start(asker.request_async("job", "", PATIENCE));
    drop(staying);
    assert_eq!(error_of(untaken.finish()), Error::NoResponders);
    if !place.url.starts_with("redis") {
        let next = ByHand::new(&new, "job", MailboxOptions::new());
        let _retry = start(asker.request_async("job", "again", PATIENCE));
        assert_eq!(next.take().0, "again", "one that found no responders is not run later");
    }
}

fn a_request_that_the_last_server_left_does_not_wait_for_its_timeout(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    asker.on_error(|_, _| ());
    let old = ByHand::new(&server, "job", MailboxOptions::new());
    let [begun, left] = ["begun", "left"].map(|data| start(asker.request_async("job", data, PATIENCE)));
    let (_, to) = old.take();
    old.responder.stop();
    eventually(|| asker.gather("job", "", Duration::from_millis(100)).failure.is_none());
    let _new = echo(&server, "job", "");
    old.responder.reply(to, "done").unwrap();
    drop(old);
    assert_eq!(text(&begun.finish().unwrap()), "done");
    assert_ne!(left.finish().err().map(|failure| failure.error()), Some(Error::Timeout));
}

fn a_dropped_responder_fails_what_it_had_taken(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let server = ByHand::new(&server, "job", MailboxOptions::new());
    let request = start(asker.request_async("job", "", PATIENCE));
    let (_, to) = server.take();
    let other = ByHand::new(&asker, "other", MailboxOptions::new());
    let _request = start(asker.request_async("other", "", PATIENCE));
    other.take();
    assert_eq!((other.responder.reply(to, "not mine"), server.responder.unanswered()), (Err(Error::Invalid), 1));
    drop(server);
    assert_eq!(error_of(request.finish()), Error::Connection);
}

fn a_gather_gives_the_replies_and_says_what_went_wrong(place: &Place) {
    let (one, other, asker) = (place.connect(), place.connect(), place.connect());
    let _services = [echo(&one, "who", "a"), echo(&one, "who", "b"), echo(&asker, "who", "c")];
    assert_eq!(sorted(&asker.gather("who", "!", PATIENCE).into_result().unwrap()), ["a!", "b!", "c!"]);

    let fourth = ByHand::new(&other, "who", MailboxOptions::new());
    let gather = start(asker.gather_async("who", "", PATIENCE));
    fourth.responder.fail(fourth.take().1, "not me").unwrap();
    let gathered = gather.finish();
    assert_eq!(sorted(&gathered.replies), ["a", "b", "c"]);
    assert_eq!(gathered.failure.map(|it| (it.error(), it.to_string())), Some((Error::Remote, "not me".into())));

    let mut timeout = Duration::from_millis(10);
    eventually(|| {
        timeout *= 2;
        let gathered = asker.gather("who", "", timeout);
        let failure = gathered.failure.unwrap();
        assert_eq!(failure.error(), Error::Timeout);
        gathered.replies.len() == 3 && failure.text().ends_with("had not answered: 1")
    });

    let gather = start(asker.gather_async("who", "", PATIENCE));
    drop(fourth);
    assert_eq!(sorted(&gather.finish().into_result().unwrap()), ["a", "b", "c"]);
}

fn a_broker_can_leave_its_own_servers_out(place: &Place) {
    let (one, other) = (place.connect(), place.connect());
    let serve =
        |broker: &Broker, name| broker.serve("who", MailboxOptions::new().echo(false), move |_| Ok::<_, String>(name));
    let _one = serve(&one, "one").unwrap();
    assert_eq!(error_of(ask(&one, "who", "")), Error::NoResponders);
    assert!(one.gather("who", "", PATIENCE).into_result().unwrap().is_empty());
    if !place.is_memory() {
        let _other = serve(&other, "other").unwrap();
        for (broker, answer) in [(&one, "other"), (&other, "one")] {
            (0..10).for_each(|_| assert_eq!(ask(broker, "who", "").unwrap(), answer));
            assert_eq!(sorted(&broker.gather("who", "", PATIENCE).into_result().unwrap()), [answer]);
        }
    }
}

fn requests_wait_their_turn_for_a_full_server(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    // A publisher on Redis cannot be slowed.
    let bound = if place.url.starts_with("redis") { 100 } else { 2 };
    let server = ByHand::new(&server, "job", MailboxOptions::new().max_messages(bound).block_timeout(Duration::MAX));
    asker.on_error(|_, _| ());
    let texts: Vec<_> = (0..50).map(|number| number.to_string()).collect();
    let started: Vec<_> = texts.iter().map(|text| start(asker.request_async("job", text, PATIENCE))).collect();
    for (request, expected) in started.into_iter().zip(&texts) {
        let (data, to) = server.take();
        server.responder.reply(to, &data).unwrap();
        assert_eq!((&data, &text(&request.finish().unwrap())), (expected, expected));
    }
}

fn large_payloads_and_loans_arrive_whole(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let (own, (sender, addresses)) = (server.clone(), mpsc::channel());
    let handler = move |responder: &Arc<Responder>, request: OwnedMessage, to| {
        let mut loan = own.loan(request.data().len()).unwrap();
        loan.copy_from_slice(request.data());
        sender.send((request.data().as_ptr().addr(), loan.as_ptr().addr())).unwrap();
        responder.reply(to, &mut loan).unwrap();
    };
    let _service = server.serve_with("copy", MailboxOptions::new(), handler).unwrap();
    for size in [0, 223, 224, 4096, 8159, 8160, 40_000, 1 << 20] {
        let data: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
        assert!(asker.request("copy", &data, PATIENCE).unwrap().data() == data, "{size}");
        addresses.recv().unwrap();
    }
    let mut loan = asker.loan(1 << 20).unwrap();
    loan.fill(7);
    let written = loan.as_ptr().addr();
    let reply = asker.request("copy", &mut loan, PATIENCE).unwrap();
    assert!(loan.is_empty() && reply.data() == vec![7; 1 << 20] && reply.data().as_ptr().addr() % 64 == 0);
    if place.is_memory() {
        assert_eq!(addresses.recv().unwrap(), (written, reply.data().as_ptr().addr()));
    }
}

fn a_closing_broker_ends_its_requests_and_finishes_its_answers(place: &Place) {
    let (server, (begun, has_begun), (release, released)) = (place.connect(), mpsc::channel(), mpsc::channel());
    let handler = move |_: &pubsub::Message| begun.send(()).ok().and(released.recv().ok()).map(|()| "done").ok_or("");
    let _service = server.serve("job", MailboxOptions::new(), handler).unwrap();
    let inbox = server.mailbox(pubsub::Requester::OPTIONS);
    let (requester, _silent) = (inbox.requester().unwrap(), ByHand::new(&server, "silent", MailboxOptions::new()));
    let asker = (!place.is_memory()).then(|| place.connect());
    let request = asker.as_ref().map(|asker| start(asker.request_async("job", "", PATIENCE)));
    request.iter().for_each(|_| has_begun.recv_timeout(PATIENCE).unwrap());
    requester.start(1, b"silent", "".into(), pubsub::Whom::All, PATIENCE).unwrap();
    let closing = std::thread::spawn(|| drop(server));
    if let Some((asker, request)) = asker.as_ref().zip(request) {
        eventually(|| asker.gather("job", "", Duration::from_millis(100)).failure.is_none());
        release.send(()).unwrap();
        drop(release);
        assert_eq!(text(&request.finish().unwrap()), "done");
    }
    closing.join().unwrap();
    while let Ok(message) = inbox.receive() {
        requester.settle(&message, |progress| assert!(progress.end.is_some()));
    }
    assert_eq!(requester.pending(), 0);
    assert_eq!(error_of(requester.start(2, b"job", "".into(), pubsub::Whom::One, PATIENCE)), Error::Closed);
}
