//! A connection's subscriptions, and the messages that they bring.
//!
//! Invariant: a message is written only between the acknowledgements that begin and end its
//! subscription. A RESP2 client would take a later one for the reply to its next command.

use std::task::Waker;
use std::time::Duration;

use hashbrown::HashSet;

use super::output::Output;
use super::service::Service;
use crate::delivery::Front;
use crate::routes::Kind;
use crate::{Error, Mailbox, MailboxOptions, Result};

const BATCH: usize = 64;

pub(super) struct Subscriptions {
    /// There is one only while something is held.
    mailbox: Option<Mailbox>,
    waker: Waker,
    channels: HashSet<Box<[u8]>>,
    patterns: HashSet<Box<[u8]>>,
    /// A publish that began before an unsubscribe can reach the mailbox after it.
    may_have_strays: bool,
}

impl Subscriptions {
    /// `waker` is woken when there is a message, once [`deliver`](Self::deliver) has found none.
    pub fn new(waker: Waker) -> Self {
        Self { mailbox: None, waker, channels: HashSet::new(), patterns: HashSet::new(), may_have_strays: false }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.channels.len() + self.patterns.len()
    }

    pub fn names(&self, kind: Kind) -> &HashSet<Box<[u8]>> {
        if kind == Kind::Channel { &self.channels } else { &self.patterns }
    }

    fn names_mut(&mut self, kind: Kind) -> &mut HashSet<Box<[u8]>> {
        if kind == Kind::Channel { &mut self.channels } else { &mut self.patterns }
    }

    /// It fails only if the mailbox has overflowed or the broker has closed.
    pub fn add(&mut self, service: &Service, kind: Kind, name: &[u8]) -> Result<()> {
        let mailbox = self.mailbox.get_or_insert_with(|| {
            let options = MailboxOptions::new().max_bytes(service.options.max_bytes);
            let mailbox = Mailbox::new(&service.broker, options);
            mailbox.set_waker(Some(self.waker.clone()));
            mailbox
        });
        mailbox.subscribe_to(kind, name)?;
        self.names_mut(kind).insert(name.into());
        Ok(())
    }

    /// Ends a subscription, and writes the last of its messages. It fails as [`add`](Self::add) does.
    pub fn remove(&mut self, kind: Kind, name: &[u8], output: &mut Output) -> Result<()> {
        let Some(mailbox) = self.mailbox.as_ref().filter(|_| self.names(kind).contains(name)) else { return Ok(()) };
        mailbox.unsubscribe_from(kind, name)?;
        self.catch_up(output)?;
        self.names_mut(kind).remove(name);
        self.may_have_strays = true;
        if self.len() == 0 {
            self.forget();
        }
        Ok(())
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
        *self = Self::new(self.waker.clone());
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
                Some(pattern) => self.patterns.contains(pattern),
                None => self.channels.contains(message.channel_and_data().0),
            }
    }
}
