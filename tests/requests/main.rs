//! Request and reply on every URL that this build has, and groups on Redis.

#[cfg(any(feature = "ipc", feature = "redis"))]
#[path = "../support/child.rs"]
mod child;
#[cfg(feature = "redis")]
#[path = "../support/cluster.rs"]
mod cluster;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/wait.rs"]
mod wait;

mod behaviour;
#[cfg(feature = "redis")]
mod dealer;
#[cfg(any(feature = "ipc", feature = "redis"))]
mod processes;
#[cfg(any(feature = "ipc", feature = "redis"))]
mod worker;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use pubsub::{
    Broker, ConnectOptions, Error, Failure, Mailbox, MailboxOptions, OwnedMessage, ReplyTo, Responder, Service,
};
use wait::eventually;

const PATIENCE: Duration = Duration::from_secs(30);

/// A URL of one test's own.
struct Place {
    url: String,
    _directory: Option<support::Scratch>,
    _server: Option<support::RedisServer>,
}

fn unique_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("r{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

impl Place {
    fn memory() -> Self {
        Self { url: format!("memory://{}", unique_name()), _directory: None, _server: None }
    }

    #[cfg(feature = "ipc")]
    fn ipc() -> Self {
        let directory = support::Scratch::new(&unique_name());
        Self { url: format!("ipc://{}", directory.path("bus")), _directory: Some(directory), _server: None }
    }

    #[cfg(feature = "redis")]
    fn redis() -> Self {
        let server = support::RedisServer::start(&[]);
        Self { url: server.url(), _directory: None, _server: Some(server) }
    }

    fn is_memory(&self) -> bool {
        self.url.starts_with("memory")
    }

    fn connect(&self) -> Broker {
        connect(&self.url, PATIENCE)
    }
}

/// A long heartbeat keeps a slow machine from being taken for a frozen process, and shows what is found without one.
fn connect(url: &str, heartbeat: Duration) -> Broker {
    Broker::connect_with(url, ConnectOptions::new().heartbeat(heartbeat).close_timeout(PATIENCE)).unwrap()
}

/// Makes a test of each function for each of the URLs.
macro_rules! on {
    ($($url:ident $(if $feature:literal)?),* => $tests:tt) => {
        $($(#[cfg(feature = $feature)])? mod $url { crate::on!(@each $url $tests); })*
    };
    (@each $url:ident [$($test:ident),* $(,)?]) => {
        $(#[test] fn $test() { super::$test(&crate::Place::$url()) })*
    };
}
use on;

fn text(message: &OwnedMessage) -> String {
    String::from_utf8_lossy(message.data()).into()
}

fn ask(broker: &Broker, channel: &str, data: &str) -> Result<String, Failure> {
    broker.request(channel, data, PATIENCE).map(|reply| text(&reply))
}

fn error_of<T: std::fmt::Debug>(outcome: Result<T, Failure>) -> Error {
    outcome.unwrap_err().error()
}

fn sorted(replies: &[OwnedMessage]) -> Vec<String> {
    let mut texts: Vec<_> = replies.iter().map(text).collect();
    texts.sort();
    texts
}

/// A server that replies with `name` and then the request.
fn echo(broker: &Broker, channel: &str, name: &'static str) -> Service {
    broker
        .serve(channel, MailboxOptions::new(), move |it| Ok::<_, String>([name.as_bytes(), it.data()].concat()))
        .unwrap()
}

/// A server that the test itself reads and answers for.
struct ByHand {
    responder: Responder,
    mailbox: Mailbox,
}

impl ByHand {
    fn new(broker: &Broker, channel: &str, options: MailboxOptions) -> Self {
        let mailbox = broker.mailbox(options);
        let responder = mailbox.serve(channel).unwrap();
        responder.flush(PATIENCE).unwrap();
        Self { responder, mailbox }
    }

    fn take(&self) -> (String, ReplyTo) {
        let message = self.mailbox.receive_timeout(PATIENCE).unwrap();
        let request = self.responder.accept(&message).unwrap();
        (String::from_utf8_lossy(request.data).into(), request.reply_to)
    }
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A future that has been polled once, so that its request is on its way.
struct Started<'a, T>(std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>, Poll<T>);

fn start<'a, T>(future: impl Future<Output = T> + Send + 'a) -> Started<'a, T> {
    let mut future = Box::pin(future);
    let polled = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    Started(future, polled)
}

impl<T> Started<'_, T> {
    /// It polls again only when it is woken, so a lost wake-up fails the test.
    fn finish(self) -> T {
        let (Self(mut future, mut polled), waker) = (self, Waker::from(Arc::new(Unpark(std::thread::current()))));
        loop {
            if polled.is_pending() {
                polled = future.as_mut().poll(&mut Context::from_waker(&waker));
            }
            if let Poll::Ready(output) = polled {
                return output;
            }
            let since = Instant::now();
            std::thread::park_timeout(2 * PATIENCE);
            assert!(since.elapsed() < 2 * PATIENCE, "the future was never woken");
        }
    }
}
