//! Starting and stopping: addresses, closing, and `fork`.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::task::Wake;
use std::thread;

use pubsub::{Error, Failure, MailboxOptions};

use super::*;

fn listen_on(broker: &Broker, path: &Path) -> Result<Server, Failure> {
    broker.listen(&format!("unix:{}", path.display()))
}

/// Sends `input`, stops sending, and returns all that the server says.
fn converse(path: &Path, input: &str) -> String {
    let (mut stream, mut said) = (UnixStream::connect(path).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(input.as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut said).unwrap();
    said
}

#[test]
fn a_port_in_use_is_refused_and_is_free_once_close_returns() {
    let bus = Bus::new();
    let address = bus.port().to_string();
    let failure = bus.broker.listen(&address).unwrap_err();
    assert_eq!(failure.error(), Error::Listen);
    assert!(failure.text().starts_with(&format!("cannot listen on 127.0.0.1:{address}: Address")), "{failure}");

    let mut subscriber = bus.subscriber("a");
    bus.server.close();
    let again = bus.broker.listen(&address).unwrap();
    assert_eq!((bus.broker.numsub("a"), bus.server.totals().connections), (Ok(0), 0));
    assert_eq!(subscriber.read_until_closed(), b"");
    bus.server.close();
    assert_eq!(Connection::open(again.port().unwrap()).call(&["PING"]), status("PONG"));
}

#[test]
fn what_was_published_before_close_arrives() {
    let bus = Bus::new();
    let mut subscriber = bus.subscriber("a");
    (0..100).for_each(|number| assert_eq!(bus.broker.publish("a", number.to_string()), Ok(1)));
    drop(bus);
    (0..100).for_each(|number| assert_eq!(subscriber.read(), message("a", number.to_string())));
    assert_eq!(subscriber.read_until_closed(), b"");
}

#[test]
fn what_was_published_before_close_reaches_a_subscriber_that_is_still_sending() {
    let bus = Bus::new();
    let mut subscriber = bus.subscriber("a");
    // The system takes all of this from the server at once, and the subscriber's side holds only some.
    let data = vec![b'x'; 512 << 10];
    bus.broker.publish("a", &data).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| bus.server.close());
        eventually(|| bus.broker.numsub("a") == Ok(0));
        subscriber.send(&["PING"]);
        assert!(subscriber.read() == message("a", &data));
    });
}

#[test]
fn a_subscriber_that_does_not_read_cannot_keep_a_server_open() {
    let bus = Bus::new();
    let _stuck = bus.subscriber("a");
    bus.broker.publish("a", vec![0; 64 << 20]).unwrap();
    bus.server.close();
    assert_eq!(bus.server.totals().connections, 0);
}

#[test]
fn a_server_stops_when_its_broker_closes() {
    let bus = Bus::new();
    let (mut subscriber, mut idle) = (bus.subscriber("a"), bus.connect());
    idle.call(&["PING"]);
    bus.broker.publish("a", "last").unwrap();
    drop(bus.broker);
    assert_eq!(subscriber.read(), message("a", "last"));
    assert_eq!((subscriber.read_until_closed(), idle.read_until_closed()), (vec![], vec![]));
    assert_eq!(bus.server.totals().connections, 0);
}

#[test]
fn a_server_can_be_closed_by_what_it_delivers_to() {
    struct Closer(Arc<Bus>, mpsc::Sender<()>);
    impl Wake for Closer {
        fn wake(self: Arc<Self>) {
            self.0.server.close();
            let _ = self.1.send(());
        }
    }
    let bus = Arc::new(Bus::new());
    let (closed, returns) = mpsc::channel();
    let closer = Arc::new(Closer(bus.clone(), closed));
    let mailbox = bus.broker.mailbox(MailboxOptions::new());
    mailbox.set_waker(Some(closer.clone().into()));
    let client = bus.broker.client(move |_| closer.wake_by_ref());
    assert_eq!((mailbox.subscribe("stop"), client.subscribe("stop")), (Ok(1), Ok(1)));

    let mut connection = bus.connect();
    connection.send(&["PUBLISH", "stop", "now"]);
    assert_eq!(connection.read_until_closed(), b":2\r\n");
    (0..2).for_each(|_| returns.recv_timeout(PATIENCE).unwrap());
}

#[test]
fn many_threads_can_close_at_once() {
    for _ in 0..20 {
        let bus = Bus::new();
        let _subscriber = bus.subscriber("a");
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    bus.server.close();
                    assert_eq!(bus.server.totals().connections, 0);
                });
            }
        });
    }
}

#[test]
fn a_unix_socket_is_its_owners_alone_and_goes_with_its_server() {
    let (broker, path) = (Broker::new(), socket_path("own"));
    let server = listen_on(&broker, &path).unwrap();
    assert_eq!(server.port(), None);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(listen_on(&broker, &path).unwrap_err().error(), Error::Listen);
    assert_eq!(converse(&path, "PING\nECHO 'half closed'\nunfinished"), "+PONG\r\n$11\r\nhalf closed\r\n");
    drop(server);
    assert!(!path.exists());
}

#[test]
fn an_abandoned_socket_is_replaced_and_no_other_file_is() {
    let (broker, path) = (Broker::new(), socket_path("abandoned"));
    drop(UnixListener::bind(&path).unwrap());
    // A child of another test holds the descriptor between its fork and its exec.
    eventually(|| UnixStream::connect(&path).is_err());
    let server = listen_on(&broker, &path).unwrap();
    assert_eq!(converse(&path, "PING\n"), "+PONG\r\n");

    fs::remove_file(&path).unwrap();
    fs::write(&path, "precious").unwrap();
    drop(server);
    assert_eq!(listen_on(&broker, &path).unwrap_err().error(), Error::Listen);
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
    fs::remove_file(&path).unwrap();
}

#[test]
fn of_those_who_find_the_same_abandoned_socket_only_one_takes_it() {
    if !is_alone() {
        return;
    }
    let (broker, path) = (Broker::new(), socket_path("race"));
    let lock = PathBuf::from(format!("{}.pubsub-lock", path.display()));
    // As a process leaves it that is killed while it starts.
    fs::write(&lock, "").unwrap();
    for _ in 0..200 {
        drop(UnixListener::bind(&path).unwrap());
        let start = std::sync::Barrier::new(4);
        let listen = || (start.wait(), listen_on(&broker, &path)).1;
        let outcomes = thread::scope(|scope| [(); 4].map(|()| scope.spawn(listen)).map(|rival| rival.join().unwrap()));
        assert_eq!(outcomes.iter().flatten().count(), 1, "{outcomes:?}");
        assert_eq!(converse(&path, "PING\n"), "+PONG\r\n");
        assert!(!lock.exists());
    }
}

#[test]
#[ignore = "slow"]
fn a_socket_waits_for_one_that_is_being_made_and_says_if_that_never_ends() {
    use std::os::fd::AsRawFd;
    let path = socket_path("locked");
    let lock = format!("{}.pubsub-lock", path.display());
    let held = fs::File::create(&lock).unwrap();
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::flock(held.as_raw_fd(), libc::LOCK_EX) }, 0);
    let failure = listen_on(&Broker::new(), &path).unwrap_err();
    assert!(failure.text().ends_with(&format!("another process keeps {lock:?} locked")), "{failure}");
    fs::remove_file(lock).unwrap();
}

/// A forked child, which lives until [`wait`](Self::wait) and then fails if `work` did.
struct Child {
    pid: libc::pid_t,
    leash: UnixStream,
}

impl Child {
    /// Returns once `work` is done.
    fn fork(work: impl FnOnce()) -> Self {
        let (mut leash, mut collar) = UnixStream::pair().unwrap();
        // SAFETY: the child never returns to the test harness, and an alarm ends it if it hangs.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            // SAFETY: neither call takes a pointer.
            unsafe {
                libc::alarm(PATIENCE.as_secs() as u32);
                let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err();
                let _ = (collar.write(b"."), collar.read(&mut [0]));
                libc::_exit(failed.into());
            }
        }
        drop(collar);
        leash.read_exact(&mut [0]).expect("the child finishes its work");
        Self { pid, leash }
    }

    fn wait(mut self) {
        self.leash.write_all(b".").unwrap();
        let mut status = -1;
        // SAFETY: the pointer is to a live value.
        unsafe { libc::waitpid(self.pid, &mut status, 0) };
        assert_eq!(status, 0, "the child failed");
    }
}

/// Runs the calling test again in a process of its own, and returns whether this is that process.
/// A fork among other tests would inherit their locks, and hold their sockets open.
pub fn is_alone() -> bool {
    if std::env::var_os("PUBSUB_TEST_ALONE").is_some() {
        return true;
    }
    let mut test = std::process::Command::new(std::env::current_exe().unwrap());
    let output = test
        .args(["--include-ignored", "--exact", thread::current().name().unwrap()])
        .env("PUBSUB_TEST_ALONE", "1")
        .output();
    let printed = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(printed.contains("ok. 1 passed"), "{printed}");
    false
}

#[test]
fn a_forked_child_leaves_the_parents_server_alone_and_can_have_its_own() {
    if !is_alone() {
        return;
    }
    let (bus, path) = (Bus::new(), socket_path("fork"));
    let mut subscriber = bus.subscriber("a");
    let mut unix = Some(listen_on(&bus.broker, &path).unwrap());
    let child = Child::fork(|| {
        bus.broker.publish("a", "private").unwrap();
        bus.server.close();
        drop(unix.take());

        let own = bus.broker.listen("0").unwrap();
        let (seen, calls) = mpsc::channel();
        let client = bus.broker.client(move |_| seen.send(()).unwrap());
        client.subscribe("b").unwrap();
        assert_eq!(Connection::open(own.port().unwrap()).call(&["PUBLISH", "b", "x"]), Reply::Integer(1));
        calls.recv_timeout(PATIENCE).unwrap();
    });
    child.wait();
    assert_eq!(converse(&path, "PUBLISH a public\n"), ":1\r\n");
    assert_eq!(subscriber.drain(), [message("a", "public")]);
    assert_eq!(bus.connect().call(&["PING"]), status("PONG"));
}

#[test]
fn a_forked_child_keeps_neither_the_port_nor_a_connection_open() {
    if !is_alone() {
        return;
    }
    let bus = Bus::new();
    let mut subscriber = bus.subscriber("a");
    let child = Child::fork(|| {});
    bus.server.close();
    assert_eq!(subscriber.read_until_closed(), b"");
    drop(bus.broker.listen(&bus.port().to_string()).unwrap());
    child.wait();
}

#[test]
fn a_server_that_dies_can_be_restarted_while_its_forked_child_lives() {
    if !is_alone() {
        return;
    }
    let path = socket_path("orphan");
    let (mut here, mut there) = UnixStream::pair().unwrap();
    let doomed = Child::fork(|| {
        let bus = Bus::new();
        let unix = listen_on(&bus.broker, &path).unwrap();
        there.write_all(&bus.port().to_be_bytes()).unwrap();
        std::mem::forget((bus, unix));
        thread::spawn(move || {
            there.read_exact(&mut [0]).unwrap();
            // SAFETY: the child only writes, reads and exits, and an alarm ends it if it hangs.
            unsafe {
                if libc::fork() == 0 {
                    libc::alarm(2 * PATIENCE.as_secs() as u32);
                    let _ = (there.write(b"."), there.read(&mut [0]));
                    libc::_exit(0);
                }
            }
        });
    });
    let mut port = [0; 2];
    here.read_exact(&mut port).unwrap();
    let port = u16::from_be_bytes(port);
    let mut connection = Connection::open(port);
    assert_eq!(connection.call(&["PING"]), status("PONG"));
    here.write_all(b".").unwrap();
    here.read_exact(&mut [0]).unwrap();
    // It exits without closing anything.
    doomed.wait();

    assert_eq!(connection.read_until_closed(), b"");
    let broker = Broker::new();
    drop((broker.listen(&port.to_string()).unwrap(), listen_on(&broker, &path).unwrap()));
    here.write_all(b".").expect("the child still lives");
}

#[test]
#[cfg(target_os = "linux")]
fn no_thread_or_descriptor_outlives_the_server_and_its_broker() {
    if !is_alone() {
        return;
    }
    let census = || ["/proc/self/task", "/proc/self/fd"].map(|list| fs::read_dir(list).unwrap().count());
    let before = census();
    let bus = Bus::new();
    let subscriber = bus.subscriber("a");
    assert_ne!(census(), before);
    drop((bus, subscriber));
    eventually(|| census() == before);
}

#[test]
fn a_peer_that_vanishes_raises_no_sigpipe() {
    if !is_alone() {
        return;
    }
    // SAFETY: the default action needs no handler, and this process runs no other test.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (broker, path) = (Broker::new(), socket_path("sigpipe"));
    let server = listen_on(&broker, &path).unwrap();
    let mut stream = UnixStream::connect(&path).unwrap();
    stream.shutdown(Shutdown::Read).unwrap();
    stream.write_all(b"PING\n").unwrap();
    eventually(|| matches!(server.totals(), totals if totals.accepted == 1 && totals.connections == 0));
}
