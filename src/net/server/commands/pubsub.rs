//! Publishing, subscribing, and asking who is subscribed.

use hashbrown::HashSet;

use super::{Outcome, Peer, Refusal, Words};
use crate::delivery::{self, Origin};
use crate::ground::limits;
use crate::pattern::glob;
use crate::routes::Kind;

pub(super) fn publish(peer: &mut Peer, words: Words<'_>) -> Outcome {
    let origin = Origin { network: true, ..Origin::PLAIN };
    let count = delivery::publish(&peer.seat.service.broker, &origin, words.at(0), words.at(1))?;
    peer.output.count(count);
    Ok(())
}

/// Takes all the names, or none.
pub(super) fn subscribe(peer: &mut Peer, kind: Kind, names: Words<'_>) -> Outcome {
    names.iter().try_for_each(|name| kind.limit().check(name.len()))?;
    let most = peer.seat.service.options.max_subscriptions;
    let (room, held) = (most - peer.subscriptions.len(), peer.subscriptions.names(kind));
    if names.len() > room && names.iter().filter(|name| !held.contains(*name)).collect::<HashSet<_>>().len() > room {
        return Err(Refusal(format!("ERR max number of subscriptions reached: the limit is {most} for a connection")));
    }
    let command = if kind == Kind::Channel { "subscribe" } else { "psubscribe" };
    for name in names.iter() {
        if let Err(reason) = peer.subscriptions.add(&peer.seat.service, kind, name) {
            peer.lose_mailbox(reason);
            break;
        }
        peer.output.acknowledge(command, Some(name), peer.subscriptions.len());
    }
    Ok(())
}

pub(super) fn unsubscribe(peer: &mut Peer, kind: Kind, names: Words<'_>) -> Outcome {
    let command = if kind == Kind::Channel { "unsubscribe" } else { "punsubscribe" };
    let all = if names.len() == 0 { Vec::from_iter(peer.subscriptions.names(kind).iter().cloned()) } else { vec![] };
    if names.len() == 0 && all.is_empty() {
        peer.output.acknowledge(command, None, peer.subscriptions.len());
    }
    for name in names.iter().chain(all.iter().map(|name| &**name)) {
        if let Err(reason) = peer.subscriptions.remove(kind, name, &mut peer.output) {
            peer.lose_mailbox(reason);
            break;
        }
        peer.output.acknowledge(command, Some(name), peer.subscriptions.len());
    }
    Ok(())
}

pub(super) fn channels(peer: &mut Peer, words: Words<'_>) -> Outcome {
    if words.len() > 1 {
        return Err("ERR unknown subcommand or wrong number of arguments for 'channels'. Try PUBSUB HELP.".into());
    }
    let pattern = words.get(0);
    limits::PATTERN.check(pattern.map_or(0, <[u8]>::len))?;
    let mut topics = peer.seat.service.broker.routes.write().topics(Kind::Channel);
    topics.retain(|topic| pattern.is_none_or(|pattern| glob::matches(pattern, topic.name())));
    peer.output.array(topics.len());
    topics.iter().for_each(|topic| peer.output.bulk(topic.name()));
    Ok(())
}

pub(super) fn numsub(peer: &mut Peer, channels: Words<'_>) -> Outcome {
    peer.output.array(2 * channels.len());
    for channel in channels.iter() {
        let count = peer.seat.service.broker.routes.write().numsub(channel);
        peer.output.bulk(channel);
        peer.output.count(count);
    }
    Ok(())
}

pub(super) fn numpat(peer: &mut Peer, _: Words<'_>) -> Outcome {
    let count = peer.seat.service.broker.routes.write().count(Kind::Pattern);
    peer.output.count(count);
    Ok(())
}
