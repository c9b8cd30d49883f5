//! A connection's subscriptions, and the messages that they bring.
//!
//! Invariant: a message is written only between the acknowledgements that begin and end its
//! subscription. A RESP2 client would take a later one for the reply to its next command.

use std::task::Waker;
use std::time::Duration;

use hashbrown::HashSet;

use super::output::Output;
use super::state::ServerState;
use crate::delivery::Front;
use crate::routes::Kind;
use crate::{Error, Mailbox, MailboxOptions, Result};

const BATCH: usize = 64;

#[derive(Default)]
pub(super) struct Subscriptions {
    /// There is one only while something is held.
    mailbox: Option<Mailbox>,
    /// Woken when there is a message, once [`deliver`](Self::deliver) has found none.
    pub waker: Option<Waker>,
    /// The channels, and the patterns.
    names: [HashSet<Box<[u8]>>; 2],
    /// A publish that began before an unsubscribe can reach the mailbox after it.
    may_have_strays: bool,
}

fn index(kind: Kind) -> usize {
    match kind {
        Kind::Channel => 0,
        Kind::Pattern | Kind::Path => 1,
    }
}

impl Subscriptions {
    #[inline]
    pub fn len(&self) -> usize {
        self.names.iter().map(HashSet::len).sum()
    }

    pub fn names(&self, kind: Kind) -> &HashSet<Box<[u8]>> {
        &self.names[index(kind)]
    }

    /// It fails only if the mailbox has overflowed, the broker has closed or memory has run out.
    pub fn add(&mut self, server: &ServerState, kind: Kind, name: &[u8]) -> Result<()> {
        let mailbox = self.mailbox.get_or_insert_with(|| {
            let options = MailboxOptions::new().max_bytes(server.options.max_bytes);
            let mailbox = Mailbox::new(&server.broker, options);
            mailbox.set_waker(self.waker.clone());
            mailbox
        });
        self.names[index(kind)].try_reserve(1).map_err(|_| Error::Overflow)?;
        mailbox.subscribe_to(kind, name)?;
        self.names[index(kind)].insert(name.into());
        Ok(())
    }

    /// Ends the subscription to `name`, or all of that kind, and writes the last of their messages.
    /// Returns the names that are no longer held. It fails as [`add`](Self::add) does.
    pub fn remove(&mut self, kind: Kind, name: Option<&[u8]>, output: &mut Output) -> Result<HashSet<Box<[u8]>>> {
        let Some(mailbox) = &self.mailbox else { return Ok(HashSet::new()) };
        match name {
            Some(name) if !self.names(kind).contains(name) => return Ok(HashSet::new()),
            Some(name) => drop(mailbox.unsubscribe_from(kind, name)?),
            None => self.names(kind).iter().try_for_each(|name| mailbox.unsubscribe_from(kind, name).map(drop))?,
        }
        self.catch_up(output)?;
        let held = &mut self.names[index(kind)];
        let ended = if let Some(name) = name { held.take(name).into_iter().collect() } else { std::mem::take(held) };
        self.may_have_strays = true;
        if self.len() == 0 {
            self.forget();
        }
        Ok(ended)
    }

    /// Ends every subscription, and writes the last of their messages.
    pub fn clear(&mut self, output: &mut Output) -> Result<()> {
        self.mailbox.as_ref().inspect(|mailbox| mailbox.close());
        self.catch_up(output)?;
        self.forget();
        Ok(())
    }

    /// Ends every subscription, and discards their messages.
    pub fn forget(&mut self) {
        *self = Self { waker: self.waker.take(), ..Self::default() };
    }

    /// Writes all that has been published so far, so that no reply overtakes it.
    #[inline]
    pub fn catch_up(&self, output: &mut Output) -> Result<()> {
        let Some(mailbox) = &self.mailbox else { return Ok(()) };
        self.deliver(output, mailbox.queued().messages, usize::MAX).map(drop)
    }

    /// Writes up to `most` messages, while the output is smaller than `enough`. Returns whether any
    /// may be left. It fails only with [`Error::Overflow`].
    pub fn deliver(&self, output: &mut Output, mut most: usize, enough: usize) -> Result<bool> {
        let Some(mailbox) = &self.mailbox else { return Ok(false) };
        if mailbox.dropped() > 0 {
            return Err(Error::Overflow);
        }
        let queue = mailbox.queue()?;
        while most > 0 && output.len() < enough {
            let write = |message: &Front<'_, ()>| {
                if !self.is_stray(message) {
                    output.message(message);
                }
            };
            match queue.receive_in_place(Some(Duration::ZERO), most.min(BATCH), write) {
                Ok(count) => most -= count,
                Err(Error::Overflow) => return Err(Error::Overflow),
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    #[inline]
    fn is_stray(&self, message: &Front<'_, ()>) -> bool {
        self.may_have_strays
            && !match message.pattern {
                Some(pattern) => self.names(Kind::Pattern).contains(pattern),
                None => self.names(Kind::Channel).contains(message.channel_and_data().0),
            }
    }
}
