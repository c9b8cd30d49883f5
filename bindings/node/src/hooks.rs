//! Carries what a link tells its hooks to an event loop, however long that is busy.

use std::collections::VecDeque;
use std::sync::Arc;

use super::event_loop::Callback;
use super::js::{Js, Result, Value};
use crate::ffi::bridge::{Broker, LinkState, Lock};
use crate::{Failure, Status};

const MOST_WAITING: usize = 64;

/// The callback is given an array of the news, and `undefined` once there can be no more.
pub struct Hooks {
    callback: Callback,
    news: Arc<Lock<News>>,
}

#[derive(Default)]
struct News {
    /// Each with its text, and how many earlier ones it also stands for.
    waiting: VecDeque<(Report, String, u64)>,
    last_status: Option<Status>,
}

type Report = std::result::Result<Status, crate::Error>;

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
            broker.on_status(move |status, cause| shared.tell(Ok(status), cause));
            // A connection that nobody waited for may have been made before there was a hook to hear of it.
            if !has_waited && broker.link_state() == LinkState::Connected {
                hooks.tell(Ok(Status::Connected), "connected");
            }
        }
        broker.on_error(move |failure| hooks.tell(Err(failure.error()), failure.text()));
    }

    /// Past the bound, a report replaces the last of its kind.
    fn tell(&self, report: Report, text: &str) {
        let mut news = self.news.lock();
        if report.is_ok_and(|status| news.last_status.replace(status) == Some(status) && status == Status::Connected) {
            return;
        }
        let (is_first, is_full) = (news.waiting.is_empty(), news.waiting.len() >= MOST_WAITING);
        let alike = news.waiting.iter().rposition(|(old, ..)| is_full && *old == report);
        let more = alike.and_then(|place| news.waiting.remove(place)).map_or(0, |(.., more)| more + 1);
        news.waiting.push_back((report, text.to_owned(), more));
        drop(news);
        if is_first {
            let news = self.news.clone();
            self.callback.send(move |js| {
                let waiting = std::mem::take(&mut news.lock().waiting);
                js.array(waiting.into_iter().map(|(report, text, more)| to_value(js, report, text, more)))
            });
        }
    }
}

fn to_value(js: Js<'_>, report: Report, mut text: String, more: u64) -> Result<Value<'_>> {
    if more > 0 {
        text += &format!(" (earlier reports like it, which the hook was too slow for: {more})");
    }
    match report {
        Ok(Status::Connected) => js.array([js.string("connected"), js.string(text)]),
        Ok(_) => js.array([js.string("disconnected"), js.string(text)]),
        Err(error) => js.error(&Failure::new(error, text)),
    }
}
