//! What a member knows of the others without their help.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use hashbrown::HashSet;

use super::group::GroupEntry;
use super::member_file::{Bookmark, Change, MemberFile, Policy};
use super::protocol::MemberId;
use super::state::State;
use crate::broker::transport::Member;
use crate::routes::Kind;
use crate::sync::Thread;

impl State {
    pub fn has_member(&self, id: MemberId) -> bool {
        let is_known = |mesh: &super::mesh::Mesh| mesh.members().any(|connection| connection.id == id);
        let look = self.with_mesh(|mesh| {
            is_known(mesh) || {
                mesh.catch_up(self);
                is_known(mesh)
            }
        });
        look.unwrap_or(false)
    }

    pub fn other_members(&self, with_topics: bool) -> Vec<Member> {
        let mut members = Vec::new();
        if let Some(writer) = &mut *self.lock_writer(&Thread::current()) {
            writer.take_in_news(self);
            for peer in writer.peers.iter_mut().flatten() {
                peer.shed(self, usize::MAX, false);
                let (connection, feeds) = (peer.connection.clone(), &peer.feeds);
                let member = Member {
                    is_stalled: feeds[0].is_stalled,
                    holds_up: !feeds[0].is_stalled && peer.holds_up_until.is_some_and(|until| until > Instant::now()),
                    dropped: feeds.iter().map(|feed| feed.dropped).sum(),
                    lag_messages: feeds.iter().map(|feed| feed.sent() - feed.passed).sum(),
                    lag_bytes: feeds.iter().map(|feed| feed.backlog() as u64).sum(),
                    ..named(connection.id, &connection.file)
                };
                members.push((member, connection));
            }
        }
        // The files are read with no lock, so that publishers go on meanwhile.
        let topics = |file| if with_topics { topics_in(file) } else { Vec::new() };
        let busy = self.with_mesh(|mesh| mesh.busy.clone()).unwrap_or_default();
        let busy = busy.iter().map(|(id, file)| Member { is_stalled: true, topics: topics(file), ..named(*id, file) });
        members.iter().map(|(member, it)| Member { topics: topics(&it.file), ..member.clone() }).chain(busy).collect()
    }

    pub fn ask_members(&self, question: u64) {
        self.with_mesh(|mesh| {
            mesh.catch_up(self);
            for connection in mesh.members() {
                connection.own().question.store(question, SeqCst);
                connection.wake_thread();
            }
        });
    }

    /// Takes the question, if any, of the member at the other end of this socket.
    pub fn take_question(&self, fd: RawFd) -> Option<(MemberId, u64)> {
        let connection = self.with_mesh(|mesh| mesh.members().find(|it| it.fd() == fd).cloned())??;
        let question = &connection.theirs().question;
        (question.load(SeqCst) != 0).then(|| (connection.id, question.swap(0, SeqCst)))
    }
}

fn named(id: MemberId, file: &MemberFile) -> Member {
    Member { id: id.0, pid: file.pid, name: file.name.clone(), ..Member::default() }
}

fn topics_in(file: &MemberFile) -> Vec<(Kind, Vec<u8>)> {
    let mut topics = HashSet::new();
    // The writer reports a file that makes no sense.
    let _ = file.read_on(&mut Bookmark::default(), |change| {
        match change {
            Change::Reset => topics.clear(),
            Change::Entry(it) => {
                let member = it.is_grouped.then(|| GroupEntry::read(MemberId(0), &it)).transpose()?;
                let (serial, name) = member.map_or((None, it.name), |(taker, name)| (Some(taker.serial), name));
                let topic = (serial, it.kind, name.to_vec());
                _ = if it.policy == Policy::default() { topics.remove(&topic) } else { topics.insert(topic) };
            }
        }
        Ok(())
    });
    let topics: HashSet<_> = topics.into_iter().map(|(_, kind, name)| (kind, name)).collect();
    topics.into_iter().collect()
}
