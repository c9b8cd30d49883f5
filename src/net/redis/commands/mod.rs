//! Commands with keys, as streams and presence send. They have connections of their own, because a key lives on one
//! node of a cluster and in one database.
//!
//! The [`Router`] puts each [`Call`] on the [`line`] to its server. Outside a cluster there is one server. In a
//! cluster, each redirection teaches a slot's.

mod line;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::line::Line;
use super::cluster::slot_of;
use super::endpoint::Endpoint;
use super::resp::{Frame, WORD_OVERHEAD, write_command};
use super::setback::{code, words};
use super::target::Address;
use crate::net::runtime::Runtime;
use crate::stream::reply::Outcome;
use crate::sync::Lock;
use crate::{Error, Failure};

/// How long a call usually waits for the server.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

/// The bytes of a command. It fails if there is no memory for them.
pub(super) fn command(words: &[&[u8]]) -> Outcome<Vec<u8>> {
    let mut command = Vec::new();
    let most = words.iter().map(|word| word.len() + WORD_OVERHEAD).sum::<usize>() + WORD_OVERHEAD;
    command.try_reserve_exact(most).map_err(Error::from)?;
    write_command(&mut command, words);
    Ok(command)
}

pub(super) fn timed_out(trouble: Option<String>) -> Failure {
    let cause = trouble.map(|trouble| format!(": {trouble}")).unwrap_or_default();
    Failure::new(Error::Timeout, format!("the server did not answer in time{cause}"))
}

/// What a server's error means for the caller.
pub(super) fn refusal(error: &[u8]) -> Failure {
    let said = words(error);
    let said = said.split_once(" script: ").map_or(&*said, |(start, _)| start);
    match code(error) {
        b"OOM" => Failure::new(Error::Limit, format!("the server has reached its maxmemory: {said}")),
        b"MISCONF" => Failure::new(Error::Storage, format!("the server cannot write to its disk: {said}")),
        _ => Failure::new(Error::Refused, format!("the server answered {said}")),
    }
}

/// Takes a server's answer, which is no error, on the network thread.
pub(super) type Answered = Box<dyn FnOnce(Outcome<Frame<'_>>) + Send>;

#[derive(Clone)]
pub(super) enum Destination {
    Slot(u16),
    /// `None` is the server that the URL leads to.
    Server(Option<Address>),
}

impl Destination {
    pub fn of_key(key: &[u8]) -> Self {
        Self::Slot(slot_of(key))
    }
}

pub(super) struct Call {
    pub command: Vec<u8>,
    pub destination: Destination,
    /// It changes nothing, so it may be sent again when its answer is lost.
    pub is_repeatable: bool,
    /// It waits out a broken connection, until its deadline. If not, it fails with that connection.
    pub is_patient: bool,
    /// It is the `AUTH` that renews its connection's login.
    pub is_login: bool,
    pub deadline: Instant,
    /// Its slot is moving, and it must be sent after `ASKING`.
    pub is_asking: bool,
    pub redirections: u32,
    /// Why it has not been answered so far.
    pub trouble: Option<String>,
    /// Turns the server's error into the caller's. It is [`refusal`] at first.
    pub explain: fn(&[u8]) -> Failure,
    /// `None` once it has been answered.
    pub answered: Option<Answered>,
}

impl Call {
    pub fn new(
        command: Vec<u8>,
        destination: Destination,
        is_repeatable: bool,
        deadline: Instant,
        answered: Answered,
    ) -> Self {
        let answered = Some(answered);
        Self {
            command,
            destination,
            is_repeatable,
            is_patient: true,
            is_login: false,
            deadline,
            is_asking: false,
            redirections: 0,
            trouble: None,
            explain: refusal,
            answered,
        }
    }

    pub fn answer(mut self, answer: Outcome<Frame<'_>>) {
        if let Some(answered) = self.answered.take() {
            answered(answer);
        }
    }
}

pub(super) struct Router {
    pub endpoint: Arc<Endpoint>,
    /// `None` once it has closed.
    state: Lock<Option<State>>,
}

struct State {
    runtime: Runtime,
    lines: Vec<Arc<Line>>,
    slots: HashMap<u16, Address>,
}

impl Router {
    pub fn new(endpoint: Arc<Endpoint>, runtime: Runtime) -> Arc<Self> {
        Arc::new(Self { endpoint, state: Lock::new(Some(State { runtime, lines: Vec::new(), slots: HashMap::new() })) })
    }

    pub fn send(self: &Arc<Self>, mut call: Call) {
        let address = match &call.destination {
            Destination::Slot(slot) => self.state.lock().as_ref().and_then(|state| state.slots.get(slot).cloned()),
            Destination::Server(address) => address.clone(),
        };
        call.is_asking = false;
        self.send_to(address, call);
    }

    pub fn send_to(self: &Arc<Self>, address: Option<Address>, call: Call) {
        let mut guard = self.state.lock();
        let Some(state) = &mut *guard else {
            drop(guard);
            return call.answer(Err(Error::Closed.into()));
        };
        let index = state.lines.iter().position(|line| line.address == address).unwrap_or_else(|| {
            let line = Arc::new(Line::new(address));
            state.runtime.spawn(line.clone().run(self.clone())).expect("a router is one process's");
            state.lines.push(line);
            state.lines.len() - 1
        });
        let line = state.lines[index].clone();
        line.push(call);
        drop(guard);
        line.dispatch(self);
    }

    pub fn learn(&self, slot: u16, address: Address) {
        self.state.lock().iter_mut().for_each(|state| _ = state.slots.insert(slot, address.clone()));
    }

    /// Another node will say who has this one's slots now.
    pub fn forget(&self, address: &Address) {
        self.state.lock().iter_mut().for_each(|state| state.slots.retain(|_, known| known != address));
    }

    pub fn close(&self) {
        let state = self.state.lock().take();
        state.iter().flat_map(|state| &state.lines).for_each(|line| line.close());
    }
}
