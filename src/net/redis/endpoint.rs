//! All that a link hands on to a forked child, and how it opens a connection to one address.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio_rustls::rustls::pki_types::ServerName;

use super::cluster::{Node, Nodes};
use super::commands::Router;
use super::connection::{CLOSED, Connection, Stream, setback_of};
use super::dial::{self, Allowance};
use super::echoes::Appends;
use super::hello::{Greeting, log_in};
use super::keyring::{Keyring, Renewal};
use super::setback::{REPLICA, Setback};
use super::target::{Address, Login, Target};
use super::tls::Tls;
use crate::net::runtime::Runtime;
use crate::sync::Lock;
use crate::sync::inherited::ThisProcess;
use crate::{ConnectOptions, Error, Failure, Result};

pub(super) struct Endpoint {
    pub target: Target,
    pub options: ConnectOptions,
    /// Those of its cluster, if the server is in one.
    pub nodes: Nodes,
    pub appends: Appends,
    /// A replica would do for subscribing, but this link publishes or follows sentinels.
    needs_a_primary: AtomicBool,
    tls: Option<Tls>,
    keyring: Option<Arc<Keyring>>,
    /// The URL's parameters that have no effect.
    ignored: Vec<String>,
    commands: Lock<Commands>,
}

enum Commands {
    Unused,
    Open(ThisProcess<Arc<Router>>),
    Closed,
}

/// A connection that has logged in.
pub(super) struct Opened {
    pub connection: Connection,
    pub address: Address,
    pub greeting: Greeting,
    pub renewal: Option<Renewal>,
}

impl Endpoint {
    pub fn new(url: &str, mut options: ConnectOptions) -> Result<Self, Failure> {
        let mut target = Target::parse(url)?;
        options.sharded |= target.parameters.take_switch("sharded")? == Some(true);
        let tls = Tls::new(&mut target, &options)?;
        let ignored = target.parameters.names();
        let needs_a_primary = target.service.is_some().into();
        let keyring = options.credentials.take().map(|it| Keyring::new(it, target.login.user.clone(), options.timeout));
        Ok(Self {
            keyring,
            target,
            options,
            nodes: Nodes::default(),
            appends: Appends::default(),
            needs_a_primary,
            tls,
            ignored,
            commands: Lock::new(Commands::Unused),
        })
    }

    pub fn is_plain_tcp(&self) -> bool {
        self.tls.is_none() && self.target.addresses.iter().all(|address| matches!(address, Address::Tcp(..)))
    }

    pub fn is_sharded(&self) -> bool {
        self.options.sharded
    }

    /// The way for commands with keys. Nothing is connected until one is sent, and a forked child begins anew.
    pub fn router(self: &Arc<Self>) -> Result<Arc<Router>, Failure> {
        let mut commands = self.commands.lock();
        match &*commands {
            Commands::Open(router) if router.get().is_ok() => return Ok(router.get()?.clone()),
            Commands::Closed => return Err(Error::Closed.into()),
            Commands::Unused | Commands::Open(_) => {}
        }
        let router = Router::new(self.clone(), Runtime::share()?);
        *commands = Commands::Open(ThisProcess::new(router.clone()));
        Ok(router)
    }

    /// Fails the commands that wait, and accepts no more. It lets go of the credentials callback.
    pub fn close(&self) {
        self.keyring.iter().for_each(|keyring| keyring.close());
        let commands = std::mem::replace(&mut *self.commands.lock(), Commands::Closed);
        if let Commands::Open(router) = commands {
            router.get().iter().for_each(|router| router.close());
        }
    }

    pub fn demand_a_primary(&self) {
        self.needs_a_primary.store(true, Relaxed);
    }

    pub fn needs_a_primary(&self) -> bool {
        self.needs_a_primary.load(Relaxed)
    }

    pub fn heartbeat(&self) -> Duration {
        self.options.heartbeat
    }

    pub fn allowance(&self) -> Allowance {
        Allowance::starting_now(self.options.timeout)
    }

    /// One of them may be just what the user counted on.
    pub fn name_ignored(&self, mut setback: Setback) -> Setback {
        if !self.ignored.is_empty() {
            setback.cause += &format!("; these parameters of the URL were ignored: {}", self.ignored.join(", "));
        }
        setback
    }

    pub async fn open(&self, address: &Address, time: Allowance) -> Result<Opened, Setback> {
        self.open_as(address, None, time).await
    }

    pub async fn open_sentinel(&self, address: &Address, time: Allowance) -> Result<Opened, Setback> {
        self.open_as(address, Some(&self.target.sentinel_logins), time).await
    }

    /// Without `logins` it uses the servers' own.
    async fn open_as(&self, address: &Address, logins: Option<&[Login]>, time: Allowance) -> Result<Opened, Setback> {
        let opened = match address {
            Address::Tcp(host, port) => {
                // A node that announces a host name has its certificate for that name, which may not resolve here.
                let node = self.nodes.lock().iter().find(|node| node.is_at(host, *port)).cloned();
                let name = if let Some(Node { address: Address::Tcp(name, _), .. }) = &node { name } else { host };
                let announced = node.as_ref().and_then(|node| node.ip);
                match time
                    .limit(dial::resolve(host, *port))
                    .await
                    .or_else(|cause| announced.map(|ip| vec![ip]).ok_or(cause))
                {
                    Ok(found) => self.open_any(&found, name, address, logins, time).await,
                    Err(setback) => Err(setback),
                }
            }
            Address::Unix(path) => {
                let opening = async {
                    let stream = dial::unix(path).map_err(|error| setback_of(&error))?;
                    self.greet(Box::new(stream), address, logins, time).await
                };
                time.limit(opening).await
            }
        };
        opened.map_err(|setback| setback.of(format_args!("cannot connect to {address}")))
    }

    /// The race includes the handshakes, because a frozen server's system still accepts connections.
    async fn open_any(
        &self,
        found: &[SocketAddr],
        host: &str,
        address: &Address,
        logins: Option<&[Login]>,
        time: Allowance,
    ) -> Result<Opened, Setback> {
        let open_one = async |one: SocketAddr| {
            let stream = dial::tcp(one, self.heartbeat()).await.map_err(|error| setback_of(&error))?;
            let Some(tls) = &self.tls else {
                let opened = self.greet(Box::new(stream), address, logins, time).await;
                return opened.map_err(|setback| if_closed(setback, "if it speaks TLS on this port, use rediss://"));
            };
            let name = ServerName::try_from(host.to_owned()).map_err(Setback::connection)?;
            let stream = tls.connector().connect(name, stream).await.map_err(|error| {
                if_closed(setback_of(&error), "a server at its maxclients does so before the TLS handshake")
            })?;
            self.greet(Box::new(stream), address, logins, time).await
        };
        let mut attempts = Vec::new();
        for &one in found {
            attempts.push(time.limit(open_one(one)));
        }
        time.race(attempts).await
    }

    async fn greet(
        &self,
        stream: Box<dyn Stream>,
        address: &Address,
        logins: Option<&[Login]>,
        time: Allowance,
    ) -> Result<Opened, Setback> {
        let mut connection = Connection::new(stream);
        // The callback is asked only now, so that it is left in peace while the server is down.
        let (login, renewal) = match self.keyring.as_ref().filter(|_| logins.is_none()) {
            Some(keyring) => {
                let grant = keyring.grant(false, time).await?;
                (grant.login.clone(), Some(Renewal::new(keyring.clone(), &grant)))
            }
            None => (self.target.login.clone(), None),
        };
        let logins = logins.unwrap_or(std::slice::from_ref(&login));
        let greeting = log_in(&mut connection, logins).await?;
        if greeting.is_lone_replica() && self.needs_a_primary() {
            // Sentinels will soon name another server, but a host's name may stay as it is.
            return Err(Setback { is_lasting: self.target.service.is_none(), ..Setback::connection(REPLICA) });
        }
        Ok(Opened { connection, address: address.clone(), greeting, renewal })
    }
}

fn if_closed(setback: Setback, advice: &str) -> Setback {
    if setback.cause == CLOSED { Setback::connection(format_args!("{CLOSED}; {advice}")) } else { setback }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use super::*;

    /// No name can be given two addresses without changing the machine, so this starts after the lookup.
    #[test]
    fn a_silent_first_address_does_not_hold_up_the_next() {
        let [silent, sound] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let found = [&silent, &sound].map(|listener| listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            let mut stream = sound.accept().unwrap().0;
            stream.write_all(b"%1\r\n+role\r\n+replica\r\n").unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        let endpoint = Endpoint::new("redis://twice", ConnectOptions::new().timeout(Duration::MAX)).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let greeting = runtime.block_on(async {
            let opening = endpoint.open_any(&found, "twice", &endpoint.target.addresses[0], None, endpoint.allowance());
            Allowance::starting_now(Duration::from_secs(30)).limit(opening).await.unwrap().greeting
        });
        assert!(greeting.is_replica);
        server.join().unwrap();
    }
}
