//! Lending a log's or a line's chunk to one publisher, as a [shortcut](crate::message::shortcut).

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Acquire;

use super::routes::Found;
use super::state::State;
use super::writer::Writer;
use crate::message::shortcut::{LastLoan, Offer, Signals};
use crate::sync::Thread;

/// Whose chunk the shortcut has.
pub(super) enum Lent {
    Route(u32),
    /// The line of the only group that the writer found last.
    Line,
    /// No chunk. The shortcut only knows of channels that no other member wants.
    Nothing,
}

impl Writer {
    /// Lends the chunk of the channel's route or of its group, if a publish there would only write its record, with no fence.
    /// If the channel `is_heard` in this member too, it lends only the knowledge that no other member wants the channel.
    pub fn begin_shortcut(
        &mut self,
        state: &State,
        thread: &Thread,
        channel: &[u8],
        (generation, is_heard): (u32, bool),
    ) -> Option<LastLoan> {
        let (Found { route, hint }, is_for_groups) = (self.find(state, channel), self.is_for_groups(state, channel));
        let [news, has_parked] = state.control.doorbell.words().map(NonNull::from);
        let signals = Signals { steady: [(news, 0), (NonNull::from(&*self.knock.0), self.knock.1)], has_parked };
        let (lent, (offer, position)) = match (route, is_for_groups) {
            _ if state.is_replaced.load(Acquire) => return None,
            (None, false) => (Lent::Nothing, (Offer::for_nobody(self.routes.epoch, signals), hint)),
            _ if is_heard || !self.parkings.is_hasty => return None,
            (Some(place), false) => (Lent::Route(place), (self.offer(place, signals)?, hint)),
            (None, true) => (Lent::Line, self.groups.as_mut()?.offer(state, &self.parkings, signals)?),
            _ => return None,
        };
        // SAFETY: the writer keeps the chunk and the knock's word alive, and `state` keeps the doorbell. Whoever next
        // takes the writer's lock ends the loan, and so does a fork.
        let last = unsafe { state.shortcut.begin(thread, offer, (channel, position), (generation, 0)) }?;
        self.lent = Some(lent);
        Some(last)
    }

    fn offer(&self, place: u32, signals: Signals) -> Option<Offer> {
        let route = &self.routes.routes[place as usize];
        let log = &self.routes.logs[route.log as usize];
        let chunk =
            log.chunk.as_ref().filter(|_| log.parkings == self.parkings.count && log.followed_for == Some(place))?;
        Some(chunk.offer(route.credit.record_bytes(), (place.into(), self.routes.epoch), signals))
    }

    /// Takes in what the borrower has written, and wakes the readers who have parked meanwhile.
    #[cold]
    pub fn end_shortcut(&mut self, state: &State) {
        let Some((lent, end)) = self.lent.take().zip(state.shortcut.end()) else { return };
        let place = match lent {
            Lent::Route(place) => place,
            Lent::Line => {
                return self.groups.iter_mut().for_each(|groups| groups.end_loan(state, &mut self.parkings, end));
            }
            Lent::Nothing => return,
        };
        let route = &mut self.routes.routes[place as usize];
        let log = &self.routes.logs[route.log as usize];
        let before = log.chunk.as_ref().expect("nothing has changed since").move_end(end);
        route.credit.spend_on(end.messages - before.messages, (end.bytes - before.bytes) as usize);
        self.parkings.look(state);
        if end != before && log.parkings != self.parkings.count {
            self.wake_readers(state, place);
        }
    }
}
