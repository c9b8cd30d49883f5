//! How the writer learns that members have come or gone, and that their subscriptions have changed.

use std::sync::atomic::Ordering::Acquire;

use super::{Peer, Writer};
use crate::net::bus::group::Outgoing;
use crate::net::bus::member_file::{Change, Policy};
use crate::net::bus::state::State;
use crate::net::words::Doorbell;

impl Writer {
    #[inline(always)]
    pub fn heed_news(&mut self, state: &State) {
        if state.control.doorbell.has_rung() | (self.knock.0.load(Acquire) != self.knock.1) {
            self.take_in_news(state);
        }
    }

    /// Lets newcomers in, and reads what has changed in the other members' files.
    #[cold]
    pub fn take_in_news(&mut self, state: &State) {
        let knock = self.knock.0.load(Acquire);
        if std::mem::replace(&mut self.knock.1, knock) != knock {
            state.with_mesh(|mesh| mesh.catch_up(state));
        }
        let news = state.control.doorbell.answer();
        if news & Doorbell::MEMBERS != 0 {
            self.review_members(state);
        }
        if news & (Doorbell::MEMBERS | Doorbell::HOLDS) != 0 {
            self.withdraw_credit();
        }
        if news & (Doorbell::MEMBERS | Doorbell::SUBSCRIPTIONS) != 0 {
            self.read_subscriptions(state);
        }
        if self.knock.1 == 0 && self.knock.0.load(Acquire) != 0 {
            // This member's file has just been replaced, and somebody has knocked on the new one.
            self.take_in_news(state);
        }
    }

    pub(super) fn review_members(&mut self, state: &State) {
        let Some((newcomers, knock)) = state.with_mesh(|mesh| {
            mesh.hear_answers(state);
            (std::mem::take(&mut mesh.for_writer), mesh.journal.knock())
        }) else {
            return;
        };
        if !std::ptr::eq(&*knock, &*self.knock.0) {
            self.knock = (knock, 0);
        }
        for place in 0..self.peers.len() {
            if self.peers[place].as_ref().is_some_and(|peer| peer.connection.has_ended()) {
                self.forget_routes();
                self.wanted.forget(place as u16);
                let mut peer = self.peers[place].take().expect("it was just seen");
                self.groups.iter_mut().for_each(|groups| groups.forget(state, peer.connection.id));
                peer.feeds.iter_mut().for_each(|feed| _ = feed.take_back_all());
                self.leavers.push(peer);
            }
        }
        for peer in newcomers.into_iter().filter(|connection| !connection.has_ended()).map(Peer::new) {
            match self.peers.iter_mut().find(|place| place.is_none()) {
                Some(place) => *place = Some(peer),
                None => self.peers.push(Some(peer)),
            }
        }
    }

    fn read_subscriptions(&mut self, state: &State) {
        self.read_own_groups(state);
        for (place, peer) in (0..).zip(&mut self.peers) {
            let Some(peer) = peer else { continue };
            let changes = Some(peer.connection.theirs().standing.changes());
            if std::mem::replace(&mut peer.changes, changes) == changes {
                continue;
            }
            self.routes.forget_channels();
            let mut may_want_more = false;
            let read = peer.connection.file.read_on(&mut peer.bookmark, |change| match change {
                Change::Entry(entry) if entry.is_grouped => {
                    Outgoing::apply((&mut self.groups, &self.memory), state, &peer.connection, &entry)
                }
                Change::Entry(entry) => {
                    may_want_more |= entry.policy != Policy::default();
                    self.wanted.apply(place, entry)
                }
                Change::Reset => {
                    self.wanted.forget(place);
                    self.groups.iter_mut().for_each(|groups| groups.forget(state, peer.connection.id));
                    Ok(())
                }
            });
            if let Err(fault) = read {
                state.give_up(&peer.connection, fault);
            }
            for feed in peer.feeds.iter_mut().filter(|_| may_want_more) {
                feed.open_log.inspect(|&log| self.routes.logs[log as usize].followed_for = None);
                feed.note_learnt(peer.bookmark.place());
            }
        }
    }
}
