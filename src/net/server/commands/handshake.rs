//! The commands about the connection itself: opening, naming, testing and ending it.

use super::about::REDIS_VERSION;
use super::command::{EXCERPT_BYTES, Outcome, Refusal, excerpt, is, wrong_arity};
use crate::net::server::peer::{Ending, Peer, Replies, Transaction};
use crate::net::server::request::{Words, integer};

/// Channels belong to no database, so `SELECT` only checks its number, against Redis's default.
const DATABASES: i64 = 16;
const MAX_NAME_LEN: usize = 4 << 10;

pub(super) fn ok(peer: &mut Peer) -> Outcome {
    peer.output.status("OK");
    Ok(())
}

pub(super) fn ping(peer: &mut Peer, words: Words<'_>) -> Outcome {
    match words.get(0) {
        _ if words.len() > 1 => return Err(wrong_arity("ping")),
        text if peer.in_subscribed_mode() => {
            peer.output.array(2);
            peer.output.bulk("pong");
            peer.output.bulk(text.unwrap_or_default());
        }
        Some(text) => peer.output.bulk(text),
        None => peer.output.status("PONG"),
    }
    Ok(())
}

pub(super) fn echo(peer: &mut Peer, words: Words<'_>) -> Outcome {
    peer.output.bulk(words.at(0));
    Ok(())
}

pub(super) fn auth(peer: &mut Peer, words: Words<'_>) -> Outcome {
    match words.len() {
        1 if peer.server.options.password.is_none() => {
            return Err("ERR AUTH <password> called without any password configured for the default user. \
                        Are you sure your configuration is correct?"
                .into());
        }
        1 => log_in(peer, b"default", words.at(0))?,
        2 => log_in(peer, words.at(0), words.at(1))?,
        _ => return Err("ERR syntax error".into()),
    }
    ok(peer)
}

fn log_in(peer: &mut Peer, user: &[u8], guess: &[u8]) -> Outcome {
    let is_right = peer.server.options.password.as_ref().is_none_or(|password| password.is(guess));
    if !is_right || user != b"default" {
        return Err("WRONGPASS invalid username-password pair or user is disabled.".into());
    }
    peer.authenticated = true;
    Ok(())
}

pub(super) fn hello(peer: &mut Peer, words: Words<'_>) -> Outcome {
    let resp3 = match words.get(0).map(integer) {
        None => peer.output.resp3,
        Some(Some(version @ (2 | 3))) => version == 3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
    };
    let (mut login, mut name, mut at) = (None, None, 1);
    while let Some(option) = words.get(at) {
        if is(option, "auth") && at + 2 < words.len() {
            login = Some((words.at(at + 1), words.at(at + 2)));
            at += 3;
        } else if is(option, "setname") && at + 1 < words.len() {
            name = Some(checked_name(words.at(at + 1))?);
            at += 2;
        } else {
            return Err(Refusal(format!("ERR Syntax error in HELLO option '{}'", excerpt(option, EXCERPT_BYTES))));
        }
    }
    if let Some((user, guess)) = login {
        log_in(peer, user, guess)?;
    }
    if !peer.authenticated {
        return Err("NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> \
                    AUTH <user> <pass> option can be used to authenticate the client and select the RESP protocol \
                    version at the same time"
            .into());
    }
    if let Some(name) = name {
        peer.name = name;
    }

    let output = &mut peer.output;
    output.resp3 = resp3;
    output.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|word| output.bulk(word));
    output.count(if resp3 { 3 } else { 2 });
    output.bulk("id");
    output.integer(peer.id as i64);
    ["mode", "standalone", "role", "master", "modules"].iter().for_each(|word| output.bulk(word));
    output.array(0);
    Ok(())
}

pub(super) fn select(peer: &mut Peer, words: Words<'_>) -> Outcome {
    match integer(words.at(0)) {
        Some(0..DATABASES) => ok(peer),
        Some(_) => Err("ERR DB index is out of range".into()),
        None => Err("ERR value is not an integer or out of range".into()),
    }
}

pub(super) fn reset(peer: &mut Peer, _: Words<'_>) -> Outcome {
    if let Err(reason) = peer.subscriptions.clear(&mut peer.output) {
        peer.lose_mailbox(reason);
        return Ok(());
    }
    peer.authenticated = peer.server.options.password.is_none();
    peer.name = Box::default();
    peer.transaction = Transaction::None;
    peer.output.is_muted &= std::mem::replace(&mut peer.replies, Replies::On) != Replies::Off;
    peer.output.resp3 = false;
    peer.output.status("RESET");
    Ok(())
}

pub(super) fn quit(peer: &mut Peer, _: Words<'_>) -> Outcome {
    peer.end(Ending::Done);
    ok(peer)
}

pub(super) fn id(peer: &mut Peer, _: Words<'_>) -> Outcome {
    peer.output.integer(peer.id as i64);
    Ok(())
}

pub(super) fn get_name(peer: &mut Peer, _: Words<'_>) -> Outcome {
    peer.output.bulk_or_null(Some(&*peer.name).filter(|name| !name.is_empty()));
    Ok(())
}

pub(super) fn set_name(peer: &mut Peer, words: Words<'_>) -> Outcome {
    peer.name = checked_name(words.at(0))?;
    ok(peer)
}

pub(super) fn reply(peer: &mut Peer, words: Words<'_>) -> Outcome {
    match words.at(0) {
        mode if is(mode, "on") => {
            (peer.replies, peer.output.is_muted) = (Replies::On, false);
            return ok(peer);
        }
        mode if is(mode, "off") => peer.replies = Replies::Off,
        mode if !is(mode, "skip") => return Err("ERR syntax error".into()),
        _ if peer.replies == Replies::Off => {}
        _ => peer.replies = Replies::Skip,
    }
    Ok(())
}

/// No command shows what a library says of itself, so it is checked and not kept.
pub(super) fn set_info(peer: &mut Peer, words: Words<'_>) -> Outcome {
    let attribute = excerpt(words.at(0), EXCERPT_BYTES);
    if !is(words.at(0), "lib-name") && !is(words.at(0), "lib-ver") {
        return Err(Refusal(format!("ERR Unrecognized option '{attribute}'")));
    }
    check_printable(&attribute, words.at(1))?;
    ok(peer)
}

fn checked_name(name: &[u8]) -> Result<Box<[u8]>, Refusal> {
    if name.len() > MAX_NAME_LEN {
        return Err("ERR the client name is longer than 4 KiB".into());
    }
    check_printable("Client names", name).map(|()| name.into())
}

fn check_printable(what: &str, text: &[u8]) -> Outcome {
    if text.iter().all(u8::is_ascii_graphic) {
        Ok(())
    } else {
        Err(Refusal(format!("ERR {what} cannot contain spaces, newlines or special characters.")))
    }
}
