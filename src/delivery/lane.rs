//! The part of a lane that only its own thread sees.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::backlog::DrainGoals;
use super::cut_off::CutOff;
use super::pending::Pending;
use super::select::Scratch;
use super::{ClientState, Subscription};

/// The broker itself, if a callback dropped the caller's handle. Drop it after the last borrow.
pub(crate) type KeepAlive = Option<Arc<dyn Send + Sync>>;

/// Whether an outermost publish is running callbacks, so that a new publish is nested, and if so whose it is.
#[derive(Default)]
pub(super) struct Busy(Cell<usize>);

impl Busy {
    #[inline(always)]
    pub fn get(&self) -> bool {
        self.0.get() != 0
    }

    /// `host` is an even number, as `Origin::host` gives.
    #[inline(always)]
    pub fn begin(&self, host: usize) {
        self.0.set(host + 1);
    }

    #[inline(always)]
    pub fn end(&self) {
        self.0.set(0);
    }

    pub fn is_with(&self, host: usize) -> bool {
        self.0.get() == host + 1
    }
}

/// What a nested publish keeps of its origin until its turn.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// Only this host's callbacks may find the note.
    pub host: usize,
    pub note: usize,
    pub may_wait: bool,
}

pub(super) type Nested = Pending<Subscription, Turn>;

/// Nested publishes are queued here, so a lane runs at most one callback at a time.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LaneState {
    pub(super) busy: Busy,
    pub(super) has_cut_offs: Cell<bool>,
    /// Whether `scratch` has been made as large as a realtime publisher needs.
    pub(super) has_reserved: Cell<bool>,
    pub(super) goals: RefCell<DrainGoals>,
    pub(super) scratch: Scratch<ClientState>,
    pub(super) nested: RefCell<Nested>,
    pub(super) nested_count: Cell<usize>,
    pub(super) nested_bytes: Cell<usize>,
    /// Those that the outermost publish is to report as it ends.
    pub(super) cut_offs: RefCell<Vec<CutOff>>,
    pub(super) keep_alive: Cell<KeepAlive>,
}
