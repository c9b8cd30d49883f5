//! Another process, to kill or freeze. It is this same program, which runs only [`work`].

use super::child::Child;
use super::*;

crate::in_the_child!(work);

/// Returns once it is at work.
pub fn start_worker(url: &str, heartbeat: Duration, job: &str) -> Child {
    let mut worker = Child::start_with(&format!("{url} {} {job}", heartbeat.as_millis()));
    assert_eq!(worker.answer(), "ready");
    worker
}

fn until_told_to_end() {
    println!("ready");
    std::io::stdin().lines().for_each(drop);
}

fn work(orders: &str) {
    let [url, heartbeat, job] = orders.split(' ').collect::<Vec<_>>()[..] else { panic!("{orders}") };
    let broker = connect(url, Duration::from_millis(heartbeat.parse().unwrap()));
    broker.on_error(|_, _| ());
    match job {
        // It says what it begins, and never finishes.
        "hang" | "prefetch" => {
            let options = MailboxOptions::new().prefetch(if job == "hang" { 1 } else { 4 });
            let server = ByHand::new(&broker, "job", options);
            println!("ready");
            if job == "prefetch" {
                std::io::stdin().lines().next();
            }
            println!("{}", server.take().0);
            std::io::stdin().lines().for_each(drop);
        }
        // It receives a request, and stops before it has accepted it.
        "receive" => {
            let server = ByHand::new(&broker, "job", MailboxOptions::new());
            println!("ready");
            let _request = server.mailbox.receive_timeout(PATIENCE).unwrap();
            until_told_to_end();
        }
        "echo" => {
            let _service = echo(&broker, "job", "worker");
            until_told_to_end();
        }
        "ask" => {
            let requests: Vec<_> = (0..100).map(|_| start(broker.request_async("job", "", PATIENCE))).collect();
            println!("ready");
            let is_settled =
                |outcome: Result<_, Failure>| outcome.err().is_none_or(|it| it.error() == Error::Connection);
            println!("{}", requests.into_iter().all(|request| is_settled(request.finish())));
        }
        "member" => {
            let member = broker.client_with_options(MailboxOptions::new().group("g"), |it| {
                println!("{}", String::from_utf8_lossy(it.data()));
            });
            member.subscribe("jobs").and_then(|_| member.flush(PATIENCE).map_err(|it| it.error())).unwrap();
            until_told_to_end();
        }
        "leak" => use_and_close(broker),
        "fork" => fork_and_ask(&broker),
        _ => panic!("{job}"),
    }
}

/// Starts each kind of thread that requests have, which closing must end.
fn use_and_close(broker: Broker) {
    let (service, silent) = (echo(&broker, "job", ""), ByHand::new(&broker, "silent", MailboxOptions::new()));
    ask(&broker, "job", "").and(start(broker.request_async("job", "", PATIENCE)).finish()).unwrap();
    (0..20).for_each(|_| assert_eq!(error_of(broker.request("silent", "", Duration::from_millis(1))), Error::Timeout));
    drop((service, silent, broker));
    println!("ready");
    let names = || std::fs::read_dir("/proc/self/task").unwrap().flatten().map(|it| it.path().join("comm"));
    eventually(|| !names().flat_map(std::fs::read_to_string).any(|it| it.starts_with("pubsub-")));
    println!("none left");
}

/// A child must answer none of its parent's requests, and can make its own.
fn fork_and_ask(broker: &Broker) {
    let service = echo(broker, "job", "parent");
    assert_eq!(text(&start(broker.request_async("job", "", PATIENCE)).finish().unwrap()), "parent");
    assert_eq!(ask(broker, "job", "").unwrap(), "parent");
    // SAFETY: the library is made to be used after a fork, and the child leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_right = broker.rejoin().is_ok()
            && (0..10).all(|_| ask(broker, "job", "").is_ok_and(|reply| reply == "parent"))
            && start(broker.gather_async("job", "", PATIENCE)).finish().into_result().is_ok_and(|it| it.len() == 1);
        drop(service);
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(i32::from(!is_right)) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a status.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    println!("ready\n{status} {}", ask(broker, "job", "").unwrap());
}
