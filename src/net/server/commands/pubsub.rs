//! Publishing, subscribing, and asking who is subscribed.

use hashbrown::HashSet;

use super::command::{Outcome, Refusal};
use crate::delivery::{self, Origin};
use crate::ground::limits;
use crate::net::server::{peer::Peer, request::Words};
use crate::pattern::glob;
use crate::routes::Kind;

pub(super) fn publish(peer: &mut Peer, words: Words<'_>) -> Outcome {
    let origin = Origin { network: true, ..Origin::PLAIN };
    let count = delivery::publish(&peer.server.broker, &origin, words.at(0), words.at(1))?;
    peer.output.count(count);
    Ok(())
}

/// Takes all the names, or none.
pub(super) fn subscribe(peer: &mut Peer, command: &str, kind: Kind, names: Words<'_>) -> Outcome {
    names.iter().try_for_each(|name| kind.limit().check(name.len()))?;
    let most = peer.server.options.max_subscriptions;
    let (room, held) = (most - peer.subscriptions.len(), peer.subscriptions.names(kind));
    let mut new = HashSet::new();
    for name in names.iter().filter(|name| names.len() > room && !held.contains(*name)) {
        new.try_reserve(1).map_err(|_| "ERR the server has no memory for this command")?;
        if new.insert(name) && new.len() > room {
            return Err(Refusal(format!(
                "ERR max number of subscriptions reached: the limit is {most} for a connection"
            )));
        }
    }
    for name in names.iter() {
        if let Err(reason) = peer.subscriptions.add(&peer.server, kind, name) {
            peer.lose_mailbox(reason);
            break;
        }
        peer.output.acknowledge(command, Some(name), peer.subscriptions.len());
    }
    Ok(())
}

pub(super) fn unsubscribe(peer: &mut Peer, command: &str, kind: Kind, names: Words<'_>) -> Outcome {
    for name in names.iter().map(Some).chain((names.len() == 0).then_some(None)) {
        let ended = peer.subscriptions.remove(kind, name, &mut peer.output);
        let Ok(ended) = ended.map_err(|reason| peer.lose_mailbox(reason)) else { break };
        if ended.is_empty() {
            peer.output.acknowledge(command, name, peer.subscriptions.len());
        }
        for (left, name) in (0..ended.len()).rev().zip(&ended) {
            peer.output.acknowledge(command, Some(name), peer.subscriptions.len() + left);
        }
    }
    Ok(())
}

pub(super) fn channels(peer: &mut Peer, words: Words<'_>) -> Outcome {
    if words.len() > 1 {
        return Err("ERR unknown subcommand or wrong number of arguments for 'channels'. Try PUBSUB HELP.".into());
    }
    let pattern = words.get(0);
    limits::PATTERN.check(pattern.map_or(0, <[u8]>::len))?;
    let mut topics = peer.server.broker.topics(Kind::Channel);
    topics.retain(|topic| pattern.is_none_or(|pattern| glob::matches(pattern, topic.name())));
    peer.output.array(topics.len());
    topics.iter().for_each(|topic| peer.output.bulk(topic.name()));
    Ok(())
}

pub(super) fn numsub(peer: &mut Peer, channels: Words<'_>) -> Outcome {
    peer.output.array(2 * channels.len());
    for channel in channels.iter() {
        let count = peer.server.broker.numsub(channel);
        peer.output.bulk(channel);
        peer.output.count(count);
    }
    Ok(())
}

pub(super) fn numpat(peer: &mut Peer, _: Words<'_>) -> Outcome {
    let count = peer.server.broker.count(Kind::Pattern);
    peer.output.count(count);
    Ok(())
}
