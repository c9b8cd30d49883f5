//! From a URL to a connection that has said HELLO.
//!
//! No text made here holds the URL, because the URL holds the password.

use std::fmt::Display;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ErrorKind, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo,
    RedisError, ServerError,
};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::socket::{Socket, Vitals};
use super::trouble::{said, words};
use crate::{ConnectOptions, Error, Failure, Result};

pub(super) struct Endpoint {
    address: ConnectionAddr,
    login: RedisConnectionInfo,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    timeout: Duration,
}

pub(super) struct Connection {
    pub commands: MultiplexedConnection,
    /// Moves the bytes while it is polled, and ends when the connection does.
    pub driver: Pin<Box<dyn Future<Output = ()> + Send>>,
    pub vitals: Arc<Vitals>,
}

fn malformed(cause: impl Display) -> Failure {
    Failure::new(Error::Address, format!("the URL is malformed: {cause}"))
}

impl Endpoint {
    pub fn new(url: &str, options: &ConnectOptions) -> Result<Self, Failure> {
        let mut url = redis::parse_redis_url(url).ok_or_else(|| {
            malformed("expected memory://, redis://[[user]:password@]host[:port], rediss://... or unix:///path")
        })?;
        // Otherwise the start of such a password would be taken for the host and port, and be shown.
        let after_host = [url.path(), url.query().unwrap_or_default()];
        let is_tcp = !url.scheme().ends_with("unix");
        if url.fragment().is_some() || (is_tcp && after_host.iter().any(|part| part.contains('@'))) {
            return Err(malformed("a '/', '?' or '#' in a password must be percent-encoded"));
        }
        // TLS is ours, so that it needs no provider for the whole process.
        let is_tls = matches!(url.scheme(), "rediss" | "valkeys");
        if is_tls {
            url.set_scheme("redis").expect("neither scheme is special");
        } else if options.ca_file.is_some() {
            return Err(Failure::new(Error::Invalid, "a CA file was given, but the URL is not rediss://"));
        }
        let info = url.into_connection_info().map_err(malformed)?;

        // Channels belong to no database.
        let login = info.redis_settings().clone().set_db(0).set_protocol(ProtocolVersion::RESP3);
        let mut login = login.set_lib_name("libpubsub", env!("CARGO_PKG_VERSION"));
        if login.username().is_some() && login.password().is_none() {
            // HELLO names the user only beside a password. A user who needs none accepts any.
            login = login.set_password("");
        }
        let tls = match info.addr() {
            ConnectionAddr::Tcp(host, _) if is_tls => {
                Some((connector(options.ca_file.as_deref())?, ServerName::try_from(host.clone()).map_err(malformed)?))
            }
            _ => None,
        };
        Ok(Self { address: info.addr().clone(), login, tls, timeout: options.timeout })
    }

    /// `most_requests` can be sent without waiting for room.
    pub async fn open(&self, pushes: impl AsyncPushSender, most_requests: usize) -> Result<Connection, Failure> {
        let vitals = Arc::new(Vitals::default());
        // With a response timeout, a request that waits its turn could be abandoned unsent.
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let config = config.set_pipeline_buffer_size(most_requests).set_push_sender(pushes);
        let opening = async {
            let socket = self.dial(vitals.clone()).await.map_err(|cause| self.failure(Error::Connection, cause))?;
            let opened = MultiplexedConnection::new_with_config(&self.login, socket, config).await;
            opened.map_err(|error| self.explain(error, &vitals))
        };
        let silence = |_| self.failure(Error::Timeout, format_args!("no answer within {:?}", self.timeout));
        let (commands, driver) = tokio::time::timeout(self.timeout, opening).await.map_err(silence)??;
        Ok(Connection { commands, driver: Box::pin(driver), vitals })
    }

    async fn dial(&self, vitals: Arc<Vitals>) -> io::Result<Socket> {
        let stream = match &self.address {
            ConnectionAddr::Tcp(host, port) => TcpStream::connect((&**host, *port)).await?,
            ConnectionAddr::Unix(path) => {
                let stream = UnixStream::connect(path).await?;
                let fd = stream.as_raw_fd();
                return Ok(Socket::new(Box::new(stream), fd, vitals));
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        stream.set_nodelay(true)?;
        let fd = stream.as_raw_fd();
        Ok(match &self.tls {
            Some((tls, name)) => Socket::new(Box::new(tls.connect(name.clone(), stream).await?), fd, vitals),
            None => Socket::new(Box::new(stream), fd, vitals),
        })
    }

    fn failure(&self, error: Error, cause: impl Display) -> Failure {
        Failure::new(error, format!("cannot connect to {self}: {cause}"))
    }

    fn explain(&self, error: RedisError, vitals: &Vitals) -> Failure {
        let kind = error.kind();
        let answer = error.into_server_errors().and_then(|errors| errors.first().map(|(_, first)| first.clone()));
        match answer {
            Some(answer) if answer.code() == "WRONGPASS" => self.failure(Error::Auth, Error::Auth),
            Some(answer) if answer.code() == "NOAUTH" => self.failure(Error::Auth, "the server requires a password"),
            Some(answer) => {
                let is_telling = self.login.password().is_some_and(|password| repeats(&answer, password));
                let shown = if is_telling { "an error that repeats the password".into() } else { words(&answer) };
                self.failure(Error::Refused, format_args!("the server answered HELLO 3 with {shown}"))
            }
            None if kind == ErrorKind::RESP3NotSupported => self.failure(Error::Refused, "it needs Redis 6 or later"),
            None => self.failure(Error::Connection, vitals.end().unwrap_or(NOT_RESP)),
        }
    }
}

/// It looks for the password's start, because a server may cut short what it repeats.
fn repeats(answer: &ServerError, password: &str) -> bool {
    let start: String = password.chars().take(8).collect();
    !start.is_empty() && said(answer).contains(&start)
}

pub(super) const NOT_RESP: &str = "the server's answer is not in Redis's protocol";

impl Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.address {
            ConnectionAddr::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            other => write!(f, "{}", other.to_string().escape_debug()),
        }
    }
}

fn connector(ca_file: Option<&Path>) -> Result<TlsConnector, Failure> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let unusable = |cause: &dyn Display| Failure::new(Error::Invalid, format!("the CA file {path:?}: {cause}"));
        for certificate in CertificateDer::pem_file_iter(path).map_err(|cause| unusable(&cause))? {
            roots.add(certificate.map_err(|cause| unusable(&cause))?).map_err(|cause| unusable(&cause))?;
        }
        if roots.is_empty() {
            return Err(unusable(&"it holds no PEM certificate"));
        }
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is small and builds anywhere")]
    let config = ClientConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()));
    let config = config.with_safe_default_protocol_versions().expect("ring supports them");
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}
