//! The native half of the Node.js package.
//!
//! It is private to the JavaScript in `../lib`, which checks users' arguments and declares these
//! functions in `internal.d.ts`. Nothing here holds on to a JavaScript value between calls, except the
//! port's one function, so the collector sees every cycle.

mod broker;
mod client;
mod js;
mod link;
mod port;
#[cfg(feature = "server")]
mod server;
mod station;
mod text;

use napi::bindgen_prelude::{Env, JsValue, Object};
use napi_derive::napi;

use js::{Js, function};

#[napi(module_exports)]
#[cfg_attr(test, allow(dead_code, reason = "only a library registers it"))]
fn export_functions(exports: Object, env: Env) -> napi::Result<()> {
    let functions = [
        function!(c"newPort", port::new),
        function!(c"hold", port::hold),
        function!(c"post", port::post),
        function!(c"canonicalName", text::canonical_name),
        function!(c"newBroker", broker::new),
        function!(c"sharedBroker", broker::shared),
        function!(c"attachBroker", broker::attach),
        function!(c"exportBroker", broker::export),
        function!(c"releaseBroker", broker::release),
        function!(c"brokerId", broker::id),
        function!(c"channels", broker::channels),
        function!(c"numsub", broker::numsub),
        function!(c"numpat", broker::numpat),
        function!(c"totals", broker::totals),
        function!(c"newStation", station::new),
        function!(c"releaseStation", station::release),
        function!(c"newListener", station::new_listener),
        function!(c"releaseListener", station::release_listener),
        function!(c"publish", station::publish),
        function!(c"runNested", station::run_nested),
        function!(c"drain", station::drain),
        function!(c"resolve", station::resolve),
        function!(c"count", station::count),
        function!(c"newMailbox", client::new_mailbox),
        function!(c"closeMailbox", client::close),
        function!(c"receive", client::receive),
        function!(c"subscribe", client::subscribe),
        function!(c"unsubscribe", client::unsubscribe),
        function!(c"unsubscribeAll", client::unsubscribe_all),
        function!(c"names", client::names),
        function!(c"dropped", client::dropped),
        function!(c"queued", client::queued),
        function!(c"connect", link::connect),
        function!(c"isLinked", link::is_linked),
        function!(c"flush", link::flush),
        function!(c"whenIdle", link::when_idle),
        function!(c"publishConfirmed", link::publish_confirmed),
        #[cfg(feature = "server")]
        function!(c"listen", server::listen),
        #[cfg(feature = "server")]
        function!(c"serverPort", server::port),
        #[cfg(feature = "server")]
        function!(c"serverTotals", server::totals),
        #[cfg(feature = "server")]
        function!(c"closeServer", server::close),
    ];
    // SAFETY: Node is loading the module on this thread, and the object is of this call.
    let exported = unsafe { Js::new(env.raw()).export(exports.raw(), &functions) };
    exported.map_err(|failure| napi::Error::from_reason(failure.text()))
}
