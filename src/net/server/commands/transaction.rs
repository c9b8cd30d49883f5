//! `MULTI`, `EXEC` and `DISCARD`.

use super::command::Outcome;
use super::handshake::ok;
use crate::net::server::peer::{Peer, Transaction};
use crate::net::server::request::Words;

pub(super) fn multi(peer: &mut Peer, _: Words<'_>) -> Outcome {
    match peer.transaction {
        Transaction::None => peer.transaction = Transaction::Open(0),
        Transaction::Open(_) | Transaction::Spoiled => return Err("ERR MULTI calls can not be nested".into()),
        // This one was answered when it came.
        Transaction::Running => return Ok(()),
    }
    ok(peer)
}

pub(super) fn discard(peer: &mut Peer, _: Words<'_>) -> Outcome {
    match std::mem::take(&mut peer.transaction) {
        Transaction::None => Err("ERR DISCARD without MULTI".into()),
        Transaction::Open(_) | Transaction::Spoiled | Transaction::Running => ok(peer),
    }
}

/// It runs twice: when it comes, and again after the commands that wait before it.
pub(super) fn exec(peer: &mut Peer, _: Words<'_>) -> Outcome {
    match std::mem::take(&mut peer.transaction) {
        Transaction::None => return Err("ERR EXEC without MULTI".into()),
        Transaction::Spoiled => return Err("EXECABORT Transaction discarded because of previous errors.".into()),
        Transaction::Open(commands) => {
            peer.transaction = Transaction::Running;
            peer.subscriptions.hold();
            peer.output.array(commands);
        }
        Transaction::Running => {
            if let Err(reason) = peer.subscriptions.release(&mut peer.output) {
                peer.lose_mailbox(reason);
            }
        }
    }
    Ok(())
}
