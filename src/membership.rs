//! One client's standing in a broker: what the Rust and the C handle both own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::callback::{Callback, UserData};
use crate::delivery::{Backlog, Inbox, Member, Queue, teardown};
use crate::hub::Hub;
use crate::routes::Kind;
use crate::sync::Lock;
use crate::{Error, Freed, MailboxOptions, Queued, Result};

/// It must be given to [`free`](Self::free), which drops it once that is safe.
pub(crate) struct Membership {
    /// Dropped first, so that the user's destructor still finds the rest.
    data: Lock<Option<UserData>>,
    member: Arc<Member>,
    hub: Arc<Hub>,
}

impl Membership {
    pub fn with_callback(
        hub: &Arc<Hub>,
        callback: Callback,
        backlog: Option<Arc<Backlog>>,
        options: MailboxOptions,
    ) -> Self {
        let member = hub.join(Member::with_callback(&callback, backlog, options));
        Self { data: Lock::new(Some(callback.data)), member, hub: hub.clone() }
    }

    pub fn with_mailbox(hub: &Arc<Hub>, options: MailboxOptions) -> Self {
        Self { data: Lock::default(), member: hub.join(Member::with_mailbox(options)), hub: hub.clone() }
    }

    pub fn subscribe(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        kind.limit().check(name.len())?;
        self.hub.routes.write().subscribe(&self.member, kind, name)
    }

    pub fn unsubscribe(&self, kind: Kind, name: &[u8]) -> Result<usize> {
        kind.limit().check(name.len())?;
        self.hub.routes.write().unsubscribe(&self.member, kind, name)
    }

    pub fn unsubscribe_all(&self, kind: Kind) -> Result<usize> {
        self.hub.routes.write().unsubscribe_all(&self.member, kind)
    }

    pub fn names(&self, kind: Kind) -> Vec<Vec<u8>> {
        self.member.holdings.lock().names(kind)
    }

    pub fn dropped(&self) -> u64 {
        self.member.dropped.load(Relaxed)
    }

    pub fn queued(&self) -> Queued {
        match self.hub.backlog_of(&self.member) {
            Some(backlog) => backlog.queued(&self.member),
            None => self.queue().map(Queue::queued).unwrap_or_default(),
        }
    }

    #[inline]
    pub fn queue(&self) -> Result<&Queue> {
        match &self.member.inbox {
            Inbox::Mailbox(queue) => Ok(queue),
            _ => Err(Error::NotMailbox),
        }
    }

    pub fn close(&self) {
        self.hub.dismiss(&self.member, Error::Closed);
    }

    /// Closes the client, and drops its callback once that is over. The membership stays usable.
    pub fn retire(&self, wait: bool) -> Freed {
        self.close();
        let data = self.data.lock().take();
        teardown::free(&self.hub.lanes, &self.member, data, wait)
    }

    /// Closes the client, and drops `owner` once its callback is over. Until then the callback may
    /// go on using the membership.
    pub fn free(owner: impl AsRef<Self> + Send + 'static, wait: bool) -> Freed {
        let this = owner.as_ref();
        this.close();
        if let Ok(queue) = this.queue() {
            queue.clear();
            return Freed::Done;
        }
        let (hub, member) = (this.hub.clone(), this.member.clone());
        teardown::free(&hub.lanes, &member, owner, wait)
    }
}

impl AsRef<Self> for Membership {
    fn as_ref(&self) -> &Self {
        self
    }
}
