//! Request and reply: asking, `pubsub_service` and `pubsub_reply`.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "exports pass on the call's contract")]

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use super::args::{self, Batch, Borrowed, Bytes, Opaque, duration, export, export_explained, fill, free};
use super::calls::Broker;
use super::cross::Function;
use super::loan::{Loan, pubsub_loan};
use super::options::pubsub_mailbox_options;
use super::ordering::{self, Owned};
use super::request_calls::{Data, OwnCall, OwnReply, OwnService, Reply};
use super::types::*;
use crate::broker::callback::abort_on_unwind;
use crate::{Error, Failure, OwnedMessage, Result, Whom, limits};

/// A server of one channel's requests.
pub enum pubsub_service {}

/// The answer that is owed to one request.
pub enum pubsub_reply {}

/// A request that has been sent, and whose reply has not been taken.
pub enum pubsub_pending {}

/// Handles a request, whose message is valid until it returns. It may call anything, and must return.
///
/// It owns `reply`, and must end it with pubsub_reply_send, pubsub_reply_send_loan or pubsub_reply_fail: before it
/// returns, or later on any thread.
pub type pubsub_handler = Option<
    unsafe extern "C-unwind" fn(request: *const pubsub_message, reply: *mut pubsub_reply, user_data: *mut c_void),
>;

impl Opaque for pubsub_service {
    type Object = OwnService;
}

impl Opaque for pubsub_reply {
    type Object = OwnReply;
}

impl Opaque for pubsub_pending {
    type Object = OwnCall;
}

/// Asks one of the channel's servers, and waits up to `timeout_ms` for its reply; -1 waits for ever. A mere subscriber
/// is no server. Release the reply, whose channel is empty, with pubsub_message_free.
///
/// It gives PUBSUB_ERR_NO_RESPONDERS at once if nobody serves, PUBSUB_ERR_REMOTE if the handler failed,
/// PUBSUB_ERR_CONNECTION if the server died, or PUBSUB_ERR_TIMEOUT. Here and below, `error` is as in
/// pubsub_broker_connect. After PUBSUB_ERR_REMOTE it has the handler's text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_request(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    data: *const c_void,
    data_len: usize,
    timeout_ms: c_int,
    reply: *mut *mut pubsub_message,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    export_explained(broker, error, error_size, |broker| {
        request(broker, Bytes::new(channel, channel_len), bytes(data, data_len)?, timeout_ms, Batch::new(reply, 1))
    })
}

/// Like pubsub_request, for the first `used` bytes of a loan of the same broker. It frees the loan, also if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_request_loan(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    loan: *mut pubsub_loan,
    used: usize,
    timeout_ms: c_int,
    reply: *mut *mut pubsub_message,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    let code = export_explained(broker, error, error_size, |broker| {
        let (channel, loan) = (Bytes::new(channel, channel_len), Loan::borrow(loan.cast())?);
        request(broker, channel, Data::Loan(&loan, used), timeout_ms, Batch::new(reply, 1))
    });
    free(loan, false);
    code
}

/// Like pubsub_request, but it does not wait for the reply, so that one thread can have many requests under way.
/// Release the handle with pubsub_pending_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_request_start(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    data: *const c_void,
    data_len: usize,
    timeout_ms: c_int,
    out: *mut *mut pubsub_pending,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    export_explained(broker, error, error_size, |broker| {
        let channel = Bytes::new(channel, channel_len).within(limits::CHANNEL)?;
        fill(out, || broker.call(channel, bytes(data, data_len)?, Whom::One, duration(timeout_ms)?))
    })
}

/// Waits up to `wait_ms` for the request to end: 0 does not wait, and -1 waits as long as its timeout allows. Returns 1
/// with the reply, or 0 if the request is still under way, or else fails as pubsub_request does. The outcome is given
/// once, and after it PUBSUB_ERR_CLOSED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_pending_wait(
    pending: *mut pubsub_pending,
    wait_ms: c_int,
    reply: *mut *mut pubsub_message,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    export_explained(pending, error, error_size, |pending| {
        let (_, store) = Batch::new(reply, 1).open()?;
        let Some(ended) = pending.wait(args::timeout(wait_ms.into(), Duration::from_millis)?) else { return Ok(0) };
        ended.failure.map_or_else(|| Ok(ended.replies.into_iter().take(1).map(store).count()), Err)
    })
}

/// Releases the handle, and cancels the request if it is still under way. A handler that has begun is not stopped,
/// but its reply reaches nobody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_pending_free(pending: *mut pubsub_pending) {
    free(pending, false);
}

/// Asks every server of the channel, and waits until each has replied, failed or gone. It then calls `callback`, on
/// this thread, for each reply, and returns how many there were. With no server that is 0.
///
/// If a handler failed, or the time ran out, it still calls back for the replies that came, and then gives
/// PUBSUB_ERR_REMOTE or PUBSUB_ERR_TIMEOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_gather(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    data: *const c_void,
    data_len: usize,
    timeout_ms: c_int,
    callback: pubsub_callback,
    user_data: *mut c_void,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    export_explained(broker, error, error_size, |broker| {
        let callback = Borrowed::new(callback, user_data).ok_or(Error::Invalid)?;
        let channel = Bytes::new(channel, channel_len).within(limits::CHANNEL)?;
        let call = broker.call(channel, bytes(data, data_len)?, Whom::All, duration(timeout_ms)?)?;
        let gathered = call.wait(None).ok_or(Error::Timeout)?;
        gathered.replies.iter().for_each(|reply| ordering::hook(|| callback.call(reply)));
        gathered.failure.map_or(Ok(gathered.replies.len()), Err)
    })
}

/// Answers the channel's requests. The servers of one channel share its requests, as a group does. It returns once
/// requesters everywhere can see the server, which on Redis takes up to 10 seconds.
///
/// `handler` runs on a thread of this server's own, for one request at a time. `options` may be NULL, and has no
/// `group`, `latest` or `realtime`. `destroy` is as in pubsub_client_new. Release it with pubsub_service_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_serve(
    broker: *mut pubsub_broker,
    channel: *const c_char,
    channel_len: usize,
    options: *const pubsub_mailbox_options,
    handler: pubsub_handler,
    user_data: *mut c_void,
    destroy: pubsub_destroy,
    out: *mut *mut pubsub_service,
    error: *mut c_char,
    error_size: usize,
) -> c_int {
    let data = Owned::new(user_data, destroy);
    export_explained(broker, error, error_size, |broker| {
        let handler = handler.ok_or(Error::Invalid)?;
        let handler = Function::new(move |(request, reply): (OwnedMessage, Reply)| {
            let reply = reply.into_raw();
            abort_on_unwind(|| ordering::hook(|| handler(request.as_view().cast(), reply, data.pointer())));
        });
        let channel = Bytes::new(channel, channel_len).within(limits::CHANNEL)?;
        fill(out, || broker.serve_with(channel, pubsub_mailbox_options::read(options)?, handler))
    })
}

/// Takes no more requests, without waiting, and hands those that it has not begun to the channel's other servers. Those
/// that it has begun can still be answered. The handle stays valid, and closing again does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_service_close(service: *mut pubsub_service) {
    export(service, |service| {
        service.close();
        Ok(())
    });
}

/// Closes the server, waits for its handler to return and for `destroy`, and releases the handle. Called from that
/// handler, or while that handler waits to free the caller's own service or client, it does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_service_free(service: *mut pubsub_service) {
    free(service, true);
}

/// Like pubsub_service_free, without waiting: for a caller that holds a lock which the handler takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_service_free_nowait(service: *mut pubsub_service) {
    free(service, false);
}

/// Answers a request, and frees `reply`. It does not wait for the requester, who may have given up. If it fails, `reply`
/// is freed all the same, and the requester gets PUBSUB_ERR_REMOTE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_reply_send(reply: *mut pubsub_reply, data: *const c_void, data_len: usize) -> c_int {
    answer(reply, |reply| reply.send(bytes(data, data_len)?))
}

/// Like pubsub_reply_send, for the first `used` bytes of a loan of the same broker. It frees the loan, also if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_reply_send_loan(
    reply: *mut pubsub_reply,
    loan: *mut pubsub_loan,
    used: usize,
) -> c_int {
    let code = answer(reply, |reply| reply.send(Data::Loan(&*Loan::borrow(loan.cast())?, used)));
    free(loan, false);
    code
}

/// Gives the requester PUBSUB_ERR_REMOTE and `text`, which is NUL-terminated, and frees `reply`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pubsub_reply_fail(reply: *mut pubsub_reply, text: *const c_char) -> c_int {
    answer(reply, |reply| reply.fail(&args::text(text).ok_or(Error::Invalid)?.to_string_lossy()))
}

/// # Safety
/// The arguments keep the call's contract.
unsafe fn bytes<'a>(data: *const c_void, len: usize) -> Result<Data<'a>> {
    Bytes::new(data, len).within(limits::PAYLOAD).map(Data::Bytes)
}

fn request(broker: &Broker, channel: Bytes, data: Data, timeout_ms: c_int, reply: Batch) -> Result<(), Failure> {
    let (_, store) = reply.open()?;
    broker.request(channel.within(limits::CHANNEL)?, data, duration(timeout_ms)?).map(store)
}

/// Ends a reply. If `send` fails, the requester is told why instead of being left to time out.
///
/// # Safety
/// `reply` keeps the call's contract, and the caller gives it up.
unsafe fn answer(reply: *mut pubsub_reply, send: impl FnOnce(&Reply) -> Result<()>) -> c_int {
    let code = export(reply, |reply| send(reply).inspect_err(|error| _ = reply.fail(&error.to_string())));
    free(reply, false);
    code as c_int
}
