//! Carries what a link tells its hooks to an event loop, however long that is busy.

use std::sync::Arc;

use super::event_loop::Callback;
use super::js::{Js, Result, Value};
use crate::Status;
use crate::ffi::bridge::{Broker, LinkState, Lock, Notice, NoticeQueue};

/// The callback is given an array of the news, and `undefined` once there can be no more.
pub struct Hooks {
    callback: Callback,
    news: Arc<Lock<News>>,
}

#[derive(Default)]
struct News {
    waiting: NoticeQueue,
    is_connected: bool,
}

impl Drop for Hooks {
    fn drop(&mut self) {
        self.callback.send(|js| js.undefined());
    }
}

impl Hooks {
    pub fn new(callback: Callback) -> Self {
        Self { callback, news: Arc::default() }
    }

    pub fn install(self, broker: &Broker, wants_status: bool, has_waited: bool) {
        let hooks = Arc::new(self);
        if wants_status {
            let shared = hooks.clone();
            broker.on_status(move |status, cause| shared.tell(Notice::Status(status, cause.to_owned())));
            // A connection that nobody waited for may have been made before there was a hook to hear of it.
            if !has_waited && broker.link_state() == LinkState::Connected {
                hooks.tell(Notice::Status(Status::Connected, "connected".to_owned()));
            }
        }
        broker.on_error(move |failure| hooks.tell(Notice::Failure(failure.clone())));
    }

    fn tell(&self, notice: Notice) {
        let mut news = self.news.lock();
        if let Notice::Status(status, _) = notice
            && std::mem::replace(&mut news.is_connected, status == Status::Connected)
            && news.is_connected
        {
            return;
        }
        let is_first = news.waiting.is_empty();
        news.waiting.add(notice);
        drop(news);
        if is_first {
            let news = self.news.clone();
            self.callback.send(move |js| {
                let mut waiting = std::mem::take(&mut news.lock().waiting);
                js.array(std::iter::from_fn(|| waiting.pop()).map(|notice| to_value(js, notice)))
            });
        }
    }
}

fn to_value(js: Js<'_>, notice: Notice) -> Result<Value<'_>> {
    match notice {
        Notice::Status(Status::Connected, cause) => js.array([js.string("connected"), js.string(cause)]),
        Notice::Status(Status::Disconnected, cause) => js.array([js.string("disconnected"), js.string(cause)]),
        Notice::Failure(failure) => js.error(&failure),
        Notice::Answer(..) => unreachable!("hooks are given no answers"),
    }
}
