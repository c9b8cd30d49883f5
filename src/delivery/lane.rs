//! The part of a lane that only its own thread sees.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::backlog::DrainGoals;
use super::pending::Pending;
use super::select::Scratch;
use super::{ClientState, Subscription};

/// The broker itself, if a callback dropped the caller's handle. Drop it after the last borrow.
pub(crate) type KeepAlive = Option<Arc<dyn Send + Sync>>;

/// Nested publishes are queued here, so a lane runs at most one callback at a time.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LaneState {
    /// Whether an outermost publish is running callbacks, so that a new publish is nested.
    pub(super) busy: Cell<bool>,
    pub(super) goals: RefCell<DrainGoals>,
    pub(super) scratch: Scratch<ClientState>,
    pub(super) nested: RefCell<Pending<Subscription>>,
    pub(super) nested_count: Cell<usize>,
    pub(super) nested_bytes: Cell<usize>,
    pub(super) keep_alive: Cell<KeepAlive>,
}
