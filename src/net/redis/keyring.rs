//! Logins that the program's callback gives, and renewing them on an open connection before they run out.
//!
//! Invariant: the callback runs only on threads of its own, and the network thread never drops it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::backoff::Backoff;
use super::dial::Allowance;
use super::resp::{Value, write_command};
use super::setback::{Setback, code, words};
use super::target::Login;
use crate::net::options::CredentialsCallback;
use crate::sync::inherited::ThisProcess;
use crate::sync::{Lock, fork};
use crate::{Credentials, Error, Failure, sys};

/// Credentials that are about to expire are not asked for again sooner than this.
const LEAST_LIFE: Duration = Duration::from_millis(100);
/// The most calls that may be running, when those that outlast the timeout do not return.
const MOST_CALLS: usize = 8;

#[derive(Clone)]
pub(super) struct Grant {
    pub login: Login,
    renew_at: Option<Instant>,
}

type Granted = Result<Grant, Setback>;
/// It holds `None` while the callback runs.
type Outcome = watch::Receiver<Option<Granted>>;

pub(super) struct Keyring {
    /// The URL's.
    user: Option<String>,
    timeout: Duration,
    state: Lock<State>,
}

struct State {
    /// `None` once the link has closed. Each running call has a share of it.
    callback: Option<Arc<CredentialsCallback>>,
    /// The latest call, and when it began.
    latest: Option<ThisProcess<(Outcome, Instant)>>,
}

impl Keyring {
    pub fn new(callback: CredentialsCallback, user: Option<String>, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { user, timeout, state: Lock::new(State { callback: Some(Arc::new(callback)), latest: None }) })
    }

    pub fn close(&self) {
        let callback = self.state.lock().callback.take();
        drop(callback);
    }

    /// Calls the callback, or shares a call that is running. With `may_reuse`, the last call's credentials serve if
    /// they are still young.
    pub async fn grant(&self, may_reuse: bool, time: Allowance) -> Granted {
        let mut outcome = self.call(may_reuse)?;
        let waiting = async { Ok(outcome.wait_for(Option::is_some).await.ok().and_then(|granted| granted.clone())) };
        match time.limit(waiting).await {
            Ok(granted) => {
                granted.unwrap_or_else(|| Err(Setback::new(Error::Auth, "the credentials callback panicked")))
            }
            Err(late) => Err(Setback { is_lasting: true, ..late.of("the credentials callback") }),
        }
    }

    fn call(&self, may_reuse: bool) -> Result<Outcome, Setback> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some((outcome, began)) = state.latest.as_ref().and_then(|latest| latest.get().ok()) {
            let serves = match &*outcome.borrow() {
                None => outcome.has_changed().is_ok() && now - *began < self.timeout,
                Some(Ok(grant)) => may_reuse && grant.renew_at.is_none_or(|time| time > now),
                Some(Err(_)) => false,
            };
            if serves {
                return Ok(outcome.clone());
            }
        }
        let callback = state.callback.as_ref().ok_or_else(|| Setback::new(Error::Closed, Error::Closed))?;
        if Arc::strong_count(callback) > MOST_CALLS {
            let cause = format!("{MOST_CALLS} calls of the credentials callback have not returned");
            return Err(Setback::new(Error::Auth, cause));
        }
        let ((give, outcome), callback, user) = (watch::channel(None), callback.clone(), self.user.clone());
        let call = move || {
            fork::begin_callbacks();
            let given = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (callback.0)()));
            fork::end_callbacks();
            let failed = |cause| Setback::new(Error::Auth, format_args!("the credentials callback failed: {cause}"));
            give.send_replace(given.ok().map(|given| given.map(|given| Grant::new(given, user)).map_err(failed)));
        };
        sys::spawn("pubsub-login", call)
            .map_err(|cause| Setback::connection(format_args!("cannot start a thread to get credentials: {cause}")))?;
        state.latest = Some(ThisProcess::new((outcome.clone(), now)));
        Ok(outcome)
    }
}

impl Grant {
    fn new(given: Credentials, user: Option<String>) -> Self {
        let renew_at = given.expires_in.and_then(|life| Instant::now().checked_add(LEAST_LIFE.max(life / 3 * 2)));
        let user = given.username.filter(|name| !name.is_empty()).or(user);
        Self { login: Login { user, password: Some(given.password) }, renew_at }
    }
}

/// Keeps one connection logged in.
pub(super) struct Renewal {
    keyring: Arc<Keyring>,
    next: Option<Pin<Box<dyn Future<Output = Granted> + Send>>>,
    /// When to renew the credentials that the server has yet to accept.
    offered: Option<Instant>,
    backoff: Backoff,
    is_failing: bool,
}

impl Renewal {
    pub fn new(keyring: Arc<Keyring>, grant: &Grant) -> Self {
        let backoff = Backoff::new(LEAST_LIFE, Duration::from_secs(10));
        let mut renewal = Self { keyring, next: None, offered: None, backoff, is_failing: false };
        renewal.plan(grant.renew_at, true);
        renewal
    }

    fn plan(&mut self, time: Option<Instant>, may_reuse: bool) {
        let keyring = self.keyring.clone();
        self.next = time.map(|time| {
            Box::pin(async move {
                sleep_until(time).await;
                keyring.grant(may_reuse, Allowance::starting_now(keyring.timeout)).await
            }) as _
        });
    }

    /// Plans another try. Only the first failure of a series is worth telling.
    fn fail(&mut self, setback: Setback, may_reuse: bool) -> Option<Failure> {
        let pause = self.backoff.pause();
        self.plan(Some(Instant::now() + pause), may_reuse);
        (!std::mem::replace(&mut self.is_failing, true)).then(|| setback.of("cannot renew the login").into())
    }

    /// Gives a command to send now, whose answer is for [`settle`](Self::settle), or a failure to tell.
    pub fn poll(renewal: &mut Option<Self>, cx: &mut Context<'_>) -> Poll<Result<Vec<u8>, Failure>> {
        let Some(this) = renewal else { return Poll::Pending };
        while let Some(next) = &mut this.next {
            match ready!(next.as_mut().poll(cx)) {
                Ok(Grant { login, renew_at }) => {
                    (this.next, this.offered) = (None, renew_at);
                    let (login, mut command) = (login.user.iter().chain(&login.password), Vec::new());
                    let words: Vec<_> = [&b"AUTH"[..]].into_iter().chain(login.map(String::as_bytes)).collect();
                    write_command(&mut command, &words);
                    return Poll::Ready(Ok(command));
                }
                Err(setback) => {
                    if let Some(failure) = this.fail(setback, true) {
                        return Poll::Ready(Err(failure));
                    }
                }
            }
        }
        Poll::Pending
    }

    /// Takes the server's answer to `AUTH`, and may give a failure to tell. A refusal leaves the old login in force.
    pub fn settle(renewal: &mut Option<Self>, answer: Value<'_>) -> Option<Failure> {
        let this = renewal.as_mut()?;
        if let Value::Error(error) = answer {
            // The rest of the error could repeat the password.
            return this
                .fail(Setback::new(Error::Auth, format_args!("the server answered {}", words(code(error)))), false);
        }
        this.is_failing = false;
        this.backoff.reset();
        this.plan(this.offered, true);
        None
    }
}
