//! Serving a broker over Redis's protocol.

use super::broker::Handle;
use super::js::{Js, Result, Value};
use crate::ffi::bridge::Server;
use crate::{ListenOptions, ServerTotals};

pub fn listen<'a>(js: Js<'a>, [handle, address, options]: [Value<'a>; 3]) -> Result<Value<'a>> {
    let mut all = ListenOptions::new();
    all = js.option(options, c"password", all, |to, password| Ok(to.password(js.to_vec(password)?)))?;
    all = js.option(options, c"maxConnections", all, |to, most| Ok(to.max_connections(js.to_usize(most)?)))?;
    all = js.option(options, c"maxBytes", all, |to, most| Ok(to.max_bytes(js.to_usize(most)?)))?;
    all = js.option(options, c"maxFrameBytes", all, |to, most| Ok(to.max_frame_bytes(js.to_usize(most)?)))?;
    all = js.option(options, c"maxSubscriptions", all, |to, most| Ok(to.max_subscriptions(js.to_usize(most)?)))?;
    all = js.option(options, c"authTimeout", all, |to, ms| Ok(to.auth_timeout(js.to_duration(ms)?)))?;
    js.wrap(js.unwrap::<Handle>(handle)?.broker.listen(&js.to_string(address)?, &all)?)
}

pub fn port<'a>(js: Js<'a>, [server]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.unwrap::<Server>(server)?.port().map_or_else(|| js.undefined(), |port| js.number(port))
}

pub fn totals<'a>(js: Js<'a>, [server]: [Value<'a>; 1]) -> Result<Value<'a>> {
    let ServerTotals { connections, accepted, refused, overflowed } = js.unwrap::<Server>(server)?.totals()?;
    js.record(&[
        (c"connections", connections),
        (c"accepted", accepted),
        (c"refused", refused),
        (c"overflowed", overflowed),
    ])
}

pub fn close<'a>(js: Js<'a>, [server]: [Value<'a>; 1]) -> Result<Value<'a>> {
    js.unwrap::<Server>(server)?.close();
    js.undefined()
}
