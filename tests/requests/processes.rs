//! Servers and requesters that are killed, frozen or forked.

use super::worker::start_worker;
use super::*;

on!(ipc if "ipc", redis if "redis" => [
    a_killed_server_fails_its_request_and_is_then_no_responder,
    a_killed_server_fails_only_what_it_had_taken,
    a_killed_server_fails_what_it_had_prefetched,
    a_server_that_is_killed_just_as_it_takes_a_request_fails_only_that,
    a_gather_goes_on_without_a_killed_server,
    a_frozen_server_gives_a_timeout_and_answers_again_later,
    a_frozen_requester_holds_up_no_server,
    a_forked_child_asks_but_does_not_serve,
]);

fn a_killed_server_fails_its_request_and_is_then_no_responder(place: &Place) {
    let (mut worker, asker) = (start_worker(&place.url, PATIENCE, "hang"), place.connect());
    std::thread::scope(|scope| {
        let request = scope.spawn(|| ask(&asker, "job", "last words"));
        assert_eq!(worker.answer(), "last words");
        drop(worker);
        assert_eq!(error_of(request.join().unwrap()), Error::Connection);
    });
    assert_eq!(error_of(ask(&asker, "job", "")), Error::NoResponders);
    let _restarted = start_worker(&place.url, PATIENCE, "echo");
    eventually(|| ask(&asker, "job", "").is_ok());
}

fn a_killed_server_fails_only_what_it_had_taken(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let (survivor, mut worker) =
        (ByHand::new(&server, "job", MailboxOptions::new()), start_worker(&place.url, PATIENCE, "hang"));
    let [doomed, waiting] = ["doomed", "waiting"].map(|data| start(asker.request_async("job", data, PATIENCE)));
    assert_eq!(worker.answer(), "doomed");
    drop(worker);
    assert_eq!(error_of(doomed.finish()), Error::Connection);
    survivor.responder.reply(survivor.take().1, "done").unwrap();
    assert_eq!(text(&waiting.finish().unwrap()), "done");
}

fn a_killed_server_fails_what_it_had_prefetched(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let survivor = ByHand::new(&server, "job", MailboxOptions::new());
    let mut worker = start_worker(&place.url, PATIENCE, "prefetch");
    let started = ["0", "1", "2", "3", "4"].map(|data| start(asker.request_async("job", data, PATIENCE)));
    worker.tell("");
    assert_eq!(worker.answer(), "0");
    drop(worker);
    let _next = echo(&server, "job", "");
    drop(survivor);
    let outcomes = started.map(|request| request.finish().map(drop).map_err(|failure| failure.error()));
    let lost = outcomes.iter().take_while(|outcome| **outcome == Err(Error::Connection)).count();
    assert!(outcomes[lost..].iter().all(Result::is_ok), "{outcomes:?}");
    // On Redis the later ones may have been on their way still.
    assert!(if place.url.starts_with("ipc") { lost == 4 } else { (1..=4).contains(&lost) }, "{outcomes:?}");
}

fn a_server_that_is_killed_just_as_it_takes_a_request_fails_only_that(place: &Place) {
    let (server, asker) = (place.connect(), place.connect());
    let (survivor, mut worker) =
        (ByHand::new(&server, "job", MailboxOptions::new()), start_worker(&place.url, PATIENCE, "receive"));
    let doomed = start(asker.request_async("job", "doomed", PATIENCE));
    assert_eq!(worker.answer(), "ready");
    let waiting = start(asker.request_async("job", "waiting", PATIENCE));
    drop(worker);
    let (_, to) = survivor.take();
    assert_eq!(error_of(doomed.finish()), Error::Connection);
    survivor.responder.reply(to, "done").unwrap();
    assert_eq!(text(&waiting.finish().unwrap()), "done");
}

fn a_gather_goes_on_without_a_killed_server(place: &Place) {
    let (mut worker, asker) = (start_worker(&place.url, PATIENCE, "hang"), place.connect());
    let _other = start_worker(&place.url, PATIENCE, "echo");
    let gather = start(asker.gather_async("job", "!", PATIENCE));
    assert_eq!(worker.answer(), "!");
    drop(worker);
    assert_eq!(sorted(&gather.finish().into_result().unwrap()), ["worker!"]);
}

fn a_frozen_server_gives_a_timeout_and_answers_again_later(place: &Place) {
    let (worker, asker) = (start_worker(&place.url, PATIENCE, "echo"), place.connect());
    assert_eq!(ask(&asker, "job", " 1").unwrap(), "worker 1");
    worker.freeze();
    assert_eq!(error_of(asker.request("job", " 2", Duration::from_millis(300))), Error::Timeout);
    worker.thaw();
    assert_eq!(ask(&asker, "job", " 3").unwrap(), "worker 3");
}

fn a_frozen_requester_holds_up_no_server(place: &Place) {
    let (broker, asker) = (place.connect(), place.connect());
    let (reports, reported) = mpsc::channel();
    broker.on_error(move |failure, _| _ = reports.send(failure.clone()));
    let server = ByHand::new(&broker, "job", MailboxOptions::new());
    let mut worker = start_worker(&place.url, PATIENCE, "ask");
    let taken: Vec<_> = (0..100).map(|_| server.take().1).collect();
    worker.freeze();
    let reply = vec![0; 512 << 10];
    taken.into_iter().for_each(|to| server.responder.reply(to, &reply).unwrap());
    let request = start(asker.request_async("job", "", PATIENCE));
    server.responder.reply(server.take().1, "still here").unwrap();
    assert_eq!(text(&request.finish().unwrap()), "still here");
    let is_held_up = |failure: &Failure| failure.error() == Error::HeldUp && !failure.text().contains("for the server");
    assert_eq!(reported.try_iter().find(is_held_up), None);
    worker.thaw();
    assert_eq!(worker.answer(), "true", "each has its reply, or has heard that it was lost");
}

fn a_forked_child_asks_but_does_not_serve(place: &Place) {
    assert_eq!(start_worker(&place.url, PATIENCE, "fork").answer(), "0 parent");
}

/// Only Linux lists a process's threads.
#[cfg(target_os = "linux")]
mod threads {
    use super::*;

    on!(ipc if "ipc", redis if "redis" => [a_closed_broker_leaves_none]);

    fn a_closed_broker_leaves_none(place: &Place) {
        assert_eq!(start_worker(&place.url, PATIENCE, "leak").answer(), "none left");
    }
}
