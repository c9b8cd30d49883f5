//! What brokers, clients and servers can be asked. `queries.js` makes a method or a getter of each, so
//! a new query is one entry here and its declaration in `index.d.ts`.
//!
//! An entry's name is the signature: `numsub(channel)`, `channels(pattern?)`, or with no brackets a getter.

use std::sync::Arc;

use super::js::{Function, Js, Result, Value, functions};
use crate::ffi::bridge::{Broker, Client, LinkState, Server};

const BROKER: &[Function] = functions! {
    c"channels(pattern?)" => |js, [handle, pattern]| {
        let pattern = js.optional(pattern)?.map(|pattern| js.to_name_vec(pattern)).transpose()?;
        js.names(&js.unwrap::<Broker>(handle)?.channels(pattern.as_deref())?)
    },
    c"numsub(channel)" => |js, [handle, channel]| {
        js.number(js.unwrap::<Broker>(handle)?.numsub(&js.to_name_vec(channel)?)?)
    },
    c"numpat()" => |js, [handle]| js.number(js.unwrap::<Broker>(handle)?.numpat()?),
    c"totals()" => |js, [handle]| {
        let totals = js.unwrap::<Broker>(handle)?.totals()?;
        js.counts([
            (c"clients", totals.clients),
            (c"channels", totals.channels),
            (c"patterns", totals.patterns),
            (c"published", totals.published),
            (c"delivered", totals.delivered),
            (c"dropped", totals.dropped),
        ])
    },
    c"linkTotals()" => |js, [handle]| {
        let totals = js.unwrap::<Broker>(handle)?.link_totals()?;
        js.counts([
            (c"reconnects", totals.reconnects),
            (c"bufferedBytes", totals.buffered_bytes),
            (c"possiblyLost", totals.possibly_lost),
        ])
    },
    c"members" => |js, [handle]| {
        js.unwrap::<Broker>(handle)?.members()?.map_or_else(|| js.undefined(), |members| js.number(members))
    },
    c"status" => |js, [handle]| {
        js.string(match js.unwrap::<Broker>(handle)?.link_state() {
            LinkState::Embedded => "embedded",
            LinkState::Connected => "connected",
            LinkState::Disconnected => "disconnected",
        })
    },
};

/// These are all getters. A client that has been released keeps its last answers.
const CLIENT: &[Function] = functions! {
    c"dropped" => |js, [client]| js.number(js.unwrap::<Client>(client)?.dropped()?),
    c"gaps" => |js, [client]| js.number(js.unwrap::<Client>(client)?.gaps()?),
    c"overflowed" => |js, [client]| js.boolean(js.unwrap::<Client>(client)?.overflowed()?),
    c"queued" => |js, [client]| {
        let queued = js.unwrap::<Client>(client)?.queued()?;
        js.counts([(c"messages", queued.messages), (c"bytes", queued.bytes)])
    },
};

const SERVER: &[Function] = functions! {
    c"port" => |js, [server]| {
        js.unwrap::<Arc<Server>>(server)?.port().map_or_else(|| js.undefined(), |port| js.number(port))
    },
    c"totals()" => |js, [server]| {
        let totals = js.unwrap::<Arc<Server>>(server)?.totals()?;
        js.counts([
            (c"connections", totals.connections),
            (c"accepted", totals.accepted),
            (c"refused", totals.refused),
            (c"overflowed", totals.overflowed),
        ])
    },
};

pub fn export<'a>(js: Js<'a>, exports: Value<'a>) -> Result<()> {
    for (name, queries) in [(c"brokerQueries", BROKER), (c"clientQueries", CLIENT), (c"serverQueries", SERVER)] {
        let object = js.object([])?;
        js.define(object, queries)?;
        js.set(exports, name, object)?;
    }
    Ok(())
}
