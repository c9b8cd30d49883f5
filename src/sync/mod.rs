//! Locks and waits that survive `fork`, and the means to read without a lock.

pub(crate) mod alarm;
mod arc_ref;
pub(crate) mod arena;
pub(crate) mod biased;
pub(crate) mod blocks;
pub(crate) mod fork;
mod hints;
#[allow(dead_code, reason = "an embedded broker has no use for most of it")]
pub(crate) mod inherited;
pub(crate) mod lane;
mod lasting;
mod lock;
#[cfg(any(feature = "redis", feature = "server"))]
mod one_shot;
mod parker;
pub(crate) mod primitives;
pub(crate) mod reclaim;
mod replaceable;
pub(crate) mod table;
pub(crate) mod teardown;
mod thread;

pub(crate) use arc_ref::ArcRef;
#[cfg(feature = "ipc")]
pub(crate) use hints::prepare_to_read;
pub(crate) use hints::{CachePadded, LOOK_AHEAD, prepare_to_write, rare};
pub(crate) use lasting::Lasting;
pub(crate) use lock::{Lock, Locked};
#[cfg(any(feature = "redis", feature = "server"))]
pub(crate) use one_shot::OneShot;
pub(crate) use parker::{Deadline, Parker};
pub(crate) use replaceable::Replaceable;
pub(crate) use thread::{SpareIndex, Thread, ThreadId};
