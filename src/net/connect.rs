//! The broker's calls that matter once its messages go through a server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::broker::transport::{Completion, Request, StatusFn, Transport};
use crate::limits;
use crate::{Broker, ConnectOptions, Failure, LinkTotals, Result, Status};

impl Broker {
    /// Makes a broker whose messages go through a Redis or Valkey server, or for `memory://` an
    /// embedded one. All who connect to `memory://NAME` share one.
    ///
    /// The URL is `redis://[[user]:password@]host[:port]`, the same with `rediss://` for TLS, or
    /// `unix:///path[?user=...&pass=...]`, or `redis+sentinel://host:port,host:port/service`. These need the `redis` feature. The first connection is
    /// made before this returns; after an outage the broker connects again by itself.
    ///
    /// `ipc://NAME` and `ipc:///some/directory` need the `ipc` feature. They join the bus of all the processes
    /// on this machine that connect to the same one, with no server.
    ///
    /// On a server `publish` only queues, and callbacks run later, on one delivery thread.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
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

    /// Like [`connect`](Self::connect), with options. Those about TLS are an error with a URL that has none.
    pub fn connect_with(url: impl AsRef<str>, options: ConnectOptions) -> Result<Self, Failure> {
        options.check()?;
        let url = url.as_ref().trim();
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if scheme == "memory" || scheme == "ipc" {
            options.refuse_tls()?;
        }
        let (close_timeout, names) = (options.close_timeout, options.names.clone());
        let patience = options.wait.then_some(options.timeout);
        let broker = match (&*scheme, rest.trim_end_matches('/')) {
            ("memory", "") => Ok(Self::new().with_streams_in_memory(options.max_kept_bytes)),
            ("memory", name) => Ok(Self::shared(name).with_streams_in_memory(options.max_kept_bytes)),
            #[cfg(feature = "ipc")]
            ("ipc", place) => {
                Ok(crate::net::bus::connect(place, &options)?.with_streams_in_files(options.max_kept_bytes))
            }
            #[cfg(not(feature = "ipc"))]
            ("ipc", _) => {
                Err(Failure::new(crate::Error::Unsupported, "ipc:// needs the ipc feature, which this build lacks"))
            }
            #[cfg(feature = "redis")]
            _ => crate::net::redis::connect(url, options),
            #[cfg(not(feature = "redis"))]
            _ => {
                Err(Failure::new(crate::Error::Unsupported, "this URL needs the redis feature, which this build lacks"))
            }
        }?;
        broker.state.identity.set(&names);
        crate::peers::announce(&broker.state, patience);
        // One who shares a broker must not cut short the time that another's callbacks were given.
        let mut longest = broker.state.close_timeout.lock();
        *longest = longest.max(Some(close_timeout));
        drop(longest);
        Ok(broker)
    }

    /// In a forked child, connects anew in the background. Clients keep the subscriptions that they inherited,
    /// with nothing waiting for them, and what is published meanwhile waits.
    ///
    /// It does nothing to an embedded broker, or to one that this process has connected or rejoined.
    pub fn rejoin(&self) -> Result<(), Failure> {
        self.state.rejoin()
    }

    /// How many members the bus has, this one included. An embedded broker is alone, and on a server it is not known.
    pub fn members(&self) -> Option<usize> {
        self.state.transport().map_or(Some(1), Transport::members)
    }

    /// The link's counts. On an embedded broker they stay 0.
    pub fn link_totals(&self) -> LinkTotals {
        self.state.transport().map(Transport::totals).unwrap_or_default()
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
    /// While a connected server is behind, it waits its turn, however full the buffer is.
    /// After [`Error::Timeout`](crate::Error::Timeout) the message may still be sent. On an embedded broker this is `publish`.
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
        self.set_status_hook(Some(Arc::new(hook)));
    }

    pub(crate) fn set_status_hook(&self, hook: Option<Arc<StatusFn>>) {
        self.state.on_status.set(hook);
    }

    /// Whether the link is up. It is `None` for an embedded broker.
    pub fn status(&self) -> Option<Status> {
        self.state.transport().map(Transport::status)
    }

    /// How many publishes the server has yet to acknowledge.
    pub(crate) fn pending(&self) -> usize {
        self.state.transport().map_or(0, Transport::pending)
    }

    pub(crate) fn ask(&self, request: Request<'_>, timeout: Duration) -> Result<usize, Failure> {
        self.state.join_if_forked()?;
        self.state.pass_on_realtime();
        match (self.state.transport(), request) {
            (Some(transport), _) => {
                check_limits(request)?;
                let (dealer, start) =
                    (self.state.dealer().filter(|_| matches!(request, Request::Flush)), Instant::now());
                let groups = dealer.map_or(Ok(0), |dealer| dealer.flush(None, timeout));
                transport.ask(request, timeout.saturating_sub(start.elapsed())).and_then(|count| groups.map(|_| count))
            }
            (None, Request::Publish { channel, data }) => Ok(self.publish(channel, data)?),
            (None, Request::Count(_)) => Err(crate::Error::Unsupported.into()),
            (None, Request::Flush | Request::Idle | Request::Subscriptions(_)) => Ok(0),
        }
    }

    /// Like [`ask`](Self::ask), without waiting. What needs no server is answered on this thread.
    pub(crate) fn ask_then(&self, request: Request<'_>, timeout: Duration, done: Completion) {
        if let Err(failure) = self.state.join_if_forked() {
            return done(Err(failure));
        }
        self.state.pass_on_realtime();
        if let (Some(dealer), Request::Flush) = (self.state.dealer(), request) {
            let (broker, start) = (self.state.clone(), Instant::now());
            let then = move |groups: Result<usize, Failure>| {
                let (link, left) =
                    (broker.transport().expect("only a link has a dealer"), timeout.saturating_sub(start.elapsed()));
                link.ask_then(Request::Flush, left, Box::new(|answer| done(answer.and(groups))));
            };
            return dealer.flush_then(None, timeout, Box::new(then));
        }
        match self.state.transport().filter(|_| check_limits(request).is_ok()) {
            Some(transport) => transport.ask_then(request, timeout, done),
            None => done(self.ask(request, timeout)),
        }
    }
}

fn check_limits(request: Request<'_>) -> Result<()> {
    let Request::Publish { channel, data } = request else { return Ok(()) };
    limits::CHANNEL.check(channel.len()).and(limits::PAYLOAD.check(data.len()))
}
