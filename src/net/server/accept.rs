//! The task that owns a server's socket and connections.
//!
//! Invariant: the server is marked as over only once its socket and all its connections are gone.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::address::Listener;
use super::service::Service;
use super::{Life, connection};
use crate::Error;
use crate::net::runtime::Runtime;

/// How long a closing server goes on sending what its connections are owed.
const GRACE: Duration = Duration::from_secs(1);
/// With no descriptor to spare, newcomers are left in the system's queue this long.
const RETRY: Duration = Duration::from_millis(50);

pub(super) struct Acceptor {
    service: Arc<Service>,
    life: Arc<Life>,
    _runtime: Runtime,
}

impl Acceptor {
    pub fn new(service: Arc<Service>, life: Arc<Life>, runtime: Runtime) -> Self {
        Self { service, life, _runtime: runtime }
    }

    pub async fn run(self, listener: AsyncFd<Listener>) {
        let mut connections = JoinSet::new();
        // Of tokio's ways to tell every connection, this one is the smallest to wait on.
        let open = Arc::new(Semaphore::new(0));
        let mut closed = std::pin::pin!(self.closed());
        loop {
            tokio::select! {
                biased;
                () = &mut closed => break,
                Some(_) = connections.join_next() => {}
                socket = accept(&listener) => match self.service.admit() {
                    Some(seat) => drop(connections.spawn(connection::serve(socket, seat, open.clone()))),
                    None => drop(socket.send_with_flags(b"-ERR max number of clients reached\r\n", libc::MSG_NOSIGNAL)),
                },
            }
        }
        drop(listener);
        open.close();
        let _ = timeout(GRACE, async { while connections.join_next().await.is_some() {} }).await;
        connections.shutdown().await;
    }

    /// Ends when the server or its broker is closed.
    async fn closed(&self) {
        let sentinel = &self.life.sentinel;
        sentinel.set_waker(Some(poll_fn(|context| Poll::Ready(context.waker().clone())).await));
        poll_fn(|_| match sentinel.try_receive() {
            Err(Error::Timeout) => Poll::Pending,
            _ => Poll::Ready(()),
        })
        .await;
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.life.sentinel.set_waker(None);
        let _ = self.life.over.set(());
    }
}

async fn accept(listener: &AsyncFd<Listener>) -> Socket {
    let peer_gave_up = |cause: &io::Error| cause.kind() == ErrorKind::ConnectionAborted;
    loop {
        match listener.async_io(Interest::READABLE, Listener::accept).await {
            Ok(socket) => return socket,
            Err(cause) if peer_gave_up(&cause) => {}
            Err(_) => sleep(RETRY).await,
        }
    }
}
