//! The broker's calls that matter once its messages go through a server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::uplink::{Completion, Request};
use crate::{Broker, Error, Failure, Result, Status, limits};

/// How a broker connects to its server, and how it bears an outage.
///
/// ```
/// use std::time::Duration;
///
/// let options = pubsub::ConnectOptions::new().heartbeat(Duration::from_secs(1)).ca_file("ca.pem");
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only the link reads them"))]
pub struct ConnectOptions {
    pub(crate) timeout: Duration,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) heartbeat: Duration,
    pub(crate) max_buffered_bytes: usize,
    pub(crate) close_timeout: Duration,
}

impl ConnectOptions {
    /// Ten seconds to connect, a heartbeat of five, 64 MiB of publishes, and two seconds to close.
    pub const fn new() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            ca_file: None,
            heartbeat: Duration::from_secs(5),
            max_buffered_bytes: 64 << 20,
            close_timeout: Duration::from_secs(2),
        }
    }

    /// How long one attempt to connect may take, with its handshakes. Not zero.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// A PEM file of the authorities that a `rediss://` server may be certified by, in place of the system's.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// How often a quiet link is tested. A silent server is given up within three of these. Not zero.
    pub fn heartbeat(self, heartbeat: Duration) -> Self {
        Self { heartbeat, ..self }
    }

    /// The most bytes of publishes that may wait for the server's acknowledgement. Each counts its
    /// channel and payload, and 32 bytes more. An empty buffer accepts any one publish. Not zero.
    pub fn max_buffered_bytes(self, max_buffered_bytes: usize) -> Self {
        Self { max_buffered_bytes, ..self }
    }

    /// How long dropping the last handle waits for publishes that are not yet acknowledged.
    pub fn close_timeout(self, close_timeout: Duration) -> Self {
        Self { close_timeout, ..self }
    }

    fn check(&self) -> Result<(), Failure> {
        let zeros = [
            ("timeout", self.timeout.is_zero()),
            ("heartbeat", self.heartbeat.is_zero()),
            ("max_buffered_bytes", self.max_buffered_bytes == 0),
        ];
        match zeros.into_iter().find(|&(_, is_zero)| is_zero) {
            Some((name, _)) => Err(Failure::new(Error::Invalid, format!("{name} must be more than zero"))),
            None => Ok(()),
        }
    }
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Broker {
    /// Makes a broker whose messages go through a Redis or Valkey server, or for `memory://` an
    /// embedded one.
    ///
    /// The URL is `redis://[[user]:password@]host[:port]`, the same with `rediss://` for TLS, or
    /// `unix:///path[?user=...&pass=...]`. These need the `redis` feature. The first connection is
    /// made before this returns; after an outage the broker connects again by itself.
    ///
    /// On such a broker `publish` only queues, and callbacks run later, on one delivery thread.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let broker = pubsub::Broker::connect("memory://")?; // or "redis://host"
    /// let mailbox = broker.mailbox(Default::default());
    /// mailbox.subscribe("news")?;
    /// broker.publish("news", "hello")?;
    /// broker.flush(Duration::from_secs(5))?;
    /// assert_eq!(mailbox.receive()?.data(), b"hello");
    /// # Ok::<(), pubsub::Failure>(())
    /// ```
    pub fn connect(url: impl AsRef<str>) -> Result<Self, Failure> {
        Self::connect_with(url, ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options. An embedded broker has no use for them.
    pub fn connect_with(url: impl AsRef<str>, options: ConnectOptions) -> Result<Self, Failure> {
        options.check()?;
        match url.as_ref().split_once("://") {
            Some((scheme, "")) if scheme.eq_ignore_ascii_case("memory") => Ok(Self::new()),
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("memory") => {
                Err(Failure::new(Error::Address, "nothing may follow memory://: each such broker is a new one"))
            }
            #[cfg(feature = "redis")]
            _ => crate::link::connect(url.as_ref(), options),
            #[cfg(not(feature = "redis"))]
            _ => Err(Failure::new(Error::Unsupported, "without the redis feature, the only URL is memory://")),
        }
    }

    /// Waits until the server has acknowledged every earlier publish and change of subscription.
    /// By then this broker's own messages are in its mailboxes, or wait for its callbacks.
    ///
    /// It fails if anything was refused, or lost to an outage, that no earlier flush has told of.
    /// On an embedded broker it returns at once. `Duration::MAX` waits for ever.
    pub fn flush(&self, timeout: Duration) -> Result<(), Failure> {
        self.ask(Request::Flush, timeout).map(drop)
    }

    /// Publishes, waits for the server, and returns its count of the subscriptions that matched.
    ///
    /// After [`Error::Timeout`] the message may still be sent. On an embedded broker this is `publish`.
    pub fn publish_confirmed(
        &self,
        channel: impl AsRef<[u8]>,
        data: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<usize, Failure> {
        self.ask(Request::Publish { channel: channel.as_ref(), data: data.as_ref() }, timeout)
    }

    /// Sets the hook that hears when the link breaks and when it is back, with the cause.
    ///
    /// It runs on a thread of the link's own, and may call anything. With no hook, an outage goes to
    /// [the error hook](Self::on_error). An embedded broker never calls it.
    pub fn on_status(&self, hook: impl Fn(Status, &str) + Send + Sync + 'static) {
        self.hub.set_status_hook(Some(Arc::new(hook)));
    }

    pub(crate) fn ask(&self, request: Request<'_>, timeout: Duration) -> Result<usize, Failure> {
        match (self.hub.routes.uplink(), request) {
            (Some(uplink), _) => {
                check_limits(request)?;
                uplink.ask(request, timeout)
            }
            (None, Request::Publish { channel, data }) => Ok(self.publish(channel, data)?),
            (None, Request::Flush | Request::Idle) => Ok(0),
        }
    }

    /// Like [`ask`](Self::ask), without waiting. What needs no server is answered on this thread.
    pub(crate) fn ask_then(&self, request: Request<'_>, timeout: Duration, done: Completion) {
        match self.hub.routes.uplink().filter(|_| check_limits(request).is_ok()) {
            Some(uplink) => uplink.ask_then(request, timeout, done),
            None => done(self.ask(request, timeout)),
        }
    }
}

fn check_limits(request: Request<'_>) -> Result<()> {
    let Request::Publish { channel, data } = request else { return Ok(()) };
    limits::CHANNEL.check(channel.len()).and(limits::PAYLOAD.check(data.len()))
}
