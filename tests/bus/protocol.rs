//! A member written from docs/bus.md alone. It holds version 1 of the protocol in place, and then breaks it.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};

use super::*;

const MESSAGE: u64 = 1;
const SEGMENT: u64 = 2;
const MET: u64 = 3;
const SUBSCRIBE: u64 = 4;
const PATH_SUBSCRIBE: u64 = 6;
const OWN_BLOCK: u64 = 4096;

fn greeting(version: u64, first_block: u64) -> Vec<u8> {
    [*b"pubsubus", version.to_ne_bytes(), 42u64.to_ne_bytes(), first_block.to_ne_bytes()].concat()
}

fn header(tag: u64, name_len: usize, data_len: usize) -> [u8; 8] {
    (tag | (name_len as u64) << 8 | (data_len as u64) << 32).to_ne_bytes()
}

fn word(memory: &File, at: u64) -> u64 {
    let mut bytes = [0; 8];
    memory.read_exact_at(&mut bytes, at).unwrap();
    u64::from_ne_bytes(bytes)
}

struct Other {
    socket: UnixStream,
    own: File,
    theirs: File,
    their_block: u64,
    at: u64,
    written: u64,
}

impl Other {
    /// Dials a socket, as a member of a later version would.
    fn dial(path: &std::path::Path, seals: SealFlags, first_block: u64) -> Self {
        let mut socket = UnixStream::connect(path).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&greeting(7, 0)).unwrap();

        let (mut offer, mut space) = ([0; 32], [MaybeUninit::uninit(); 64]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut offer)], &mut control, RecvFlags::CMSG_CLOEXEC)
            .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else { panic!("no memory came") };
        let (theirs, words) = (File::from(fds.next().unwrap()), offer.as_chunks::<8>().0);
        assert_eq!(&words[0], b"pubsubus");
        assert_eq!(path.file_name().unwrap(), &*format!("{:016x}.sock", u64::from_ne_bytes(words[2])));
        assert!(theirs.set_len(0).is_err(), "its memory is sealed");

        let own =
            File::from(rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap());
        own.set_len(64 << 10).unwrap();
        rustix::fs::fcntl_add_seals(&own, seals).unwrap();
        let (fds, mut space) = ([own.as_fd()], [MaybeUninit::uninit(); 64]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        rustix::net::sendmsg(&socket, &[IoSlice::new(&greeting(7, first_block))], &mut control, SendFlags::empty())
            .unwrap();
        Self { socket, own, theirs, their_block: u64::from_ne_bytes(words[3]), at: OWN_BLOCK + 256, written: 0 }
    }

    fn join(path: &std::path::Path) -> Self {
        let mut other = Self::dial(path, SealFlags::SHRINK, OWN_BLOCK);
        other.write(&[&header(MET, 0, 0)], 32);
        other
    }

    /// Writes a record, and announces it as adding `charge` to the position.
    fn write(&mut self, parts: &[&[u8]], charge: u64) {
        self.own.write_all_at(&parts.concat(), self.at).unwrap();
        self.at += parts.concat().len().next_multiple_of(8) as u64;
        self.written = self.written.wrapping_add(charge);
        self.own.write_all_at(&self.written.to_ne_bytes(), OWN_BLOCK).unwrap();
        let _ = self.socket.write_all(&[0]);
    }

    fn wait_until_taken(&self) {
        eventually(|| word(&self.theirs, self.their_block + 128) == self.written);
    }

    fn expect_end(&mut self) {
        self.socket.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_member_that_speaks_version_1_is_understood_and_understands() {
    let bus = Bus::new();
    let member = bus.join();
    let mailbox = member.subscribed("in", BLOCKING);
    let mut other = Other::join(&bus.files()[0]);
    other.write(&[&header(SUBSCRIBE, 3, 0), b"out"], 35);
    other.write(&[&header(MESSAGE, 2, 5), b"inhello"], 39);
    // The ring goes on in another segment, with a message whose body lies in memory that has been added since.
    other.write(&[&header(SEGMENT, 0, 1000), &16_384u64.to_ne_bytes()], 0);
    other.at = 16_384;
    other.own.write_all_at(&[&b"in"[..], &[b'x'; 5000]].concat(), 1 << 20).unwrap();
    other.write(&[&header(MESSAGE, 2, 5000), &(1u64 << 20).to_ne_bytes()], 5034);
    other.wait_until_taken();
    assert_eq!(waiting(&mailbox), ["in=hello".into(), format!("in={}", "x".repeat(5000))]);

    member.publish("out", "hi").unwrap();
    let mut ring = [0; 45];
    other.theirs.read_exact_at(&mut ring, other.their_block + 256).unwrap();
    assert_eq!(ring[..10], [&header(SUBSCRIBE, 2, 0)[..], b"in"].concat());
    assert_eq!(ring[16..24], header(MET, 1, 0));
    assert_eq!(ring[32..], [&header(MESSAGE, 3, 2)[..], b"outhi"].concat());
    assert_eq!((word(&other.theirs, other.their_block), member.link_totals().buffered_bytes), (104, 104));
    other.own.write_all_at(&104u64.to_ne_bytes(), OWN_BLOCK + 128).unwrap();
    assert_eq!((member.flush(PATIENCE), member.link_totals().buffered_bytes), (Ok(()), 0));

    // It has been woken from its sleep number 0 once, and is woken again only for the next.
    other.own.write_all_at(&1u64.to_ne_bytes(), 0).unwrap();
    (0..3).for_each(|_| _ = member.publish("out", "").unwrap());
    let mut wake_ups = [9; 9];
    assert_eq!((other.socket.read(&mut wake_ups).unwrap(), &wake_ups[..2]), (2, &[0, 0][..]));

    other.own.write_all_at(&5u64.to_ne_bytes(), OWN_BLOCK + 8).unwrap();
    other.write(&[], 0);
    assert_failure(&member.next_failure(), Error::Dropped, "dropped for it: 5");
}

#[test]
fn nonsense_ends_that_one_connection_with_a_report() {
    type Case = (&'static str, fn(&mut Other));
    let cases: [Case; 10] = [
        ("unknown record", |other| other.write(&[&header(99, 0, 0)], 32)),
        ("past the limits", |other| other.write(&[&header(MESSAGE, 0, 1 << 31)], 32 + (1 << 31))),
        ("does not fit", |other| other.write(&[&header(MESSAGE, 0, 100)], 40)),
        ("does not fit", |other| other.write(&[&header(MESSAGE, 0, 4000)], 4032)),
        ("does not fit", |other| other.write(&[&header(MET, 0, 0)], u64::MAX)),
        ("does not fit", |other| other.write(&[&header(SEGMENT, 0, 99), &other.at.to_ne_bytes()], 32)),
        ("outside its memory", |other| other.write(&[&header(MESSAGE, 0, 5000), &u64::MAX.to_ne_bytes()], 5032)),
        ("malformed pattern", |other| other.write(&[&header(PATH_SUBSCRIBE, 1, 0), b"{"], 33)),
        ("unknown byte", |other| other.socket.write_all(b"?").unwrap()),
        ("never written", |other| other.own.write_all_at(&u64::MAX.to_ne_bytes(), OWN_BLOCK + 128).unwrap()),
    ];
    let bus = Bus::new();
    let member = bus.join();
    let (path, bystander) = (bus.files().remove(0), bus.join());
    let mailbox = member.subscribed("x", BLOCKING);
    for (gaps, (cause, offend)) in (1..).zip(cases) {
        let mut other = Other::join(&path);
        other.wait_until_taken();
        offend(&mut other);
        member.link_totals();
        assert_failure(&member.next_failure(), Error::Connection, cause);
        other.expect_end();
        assert_eq!((member.members(), mailbox.gaps()), (Some(2), gaps), "{cause}");
        assert_eq!((bystander.publish_confirmed("x", "", PATIENCE), waiting(&mailbox).len()), (Ok(1), 1));
    }
}

#[test]
fn a_bad_greeting_or_memory_that_could_shrink_is_refused_with_a_report() {
    let bus = Bus::new();
    let member = bus.join();
    let path = bus.files().remove(0);
    for (bytes, cause) in
        [(&b"PING\r\n"[..], "wrong length"), (&[7; 32], "does not speak"), (&greeting(1, 9), "out of turn")]
    {
        UnixStream::connect(&path).unwrap().write_all(bytes).unwrap();
        assert_failure(&member.next_failure(), Error::Connection, cause);
    }
    for (seals, first_block, cause) in
        [(SealFlags::GROW, OWN_BLOCK, "could shrink"), (SealFlags::SHRINK, 1 << 40, "outside")]
    {
        Other::dial(&path, seals, first_block).expect_end();
        assert_failure(&member.next_failure(), Error::Connection, cause);
    }
    assert_eq!(bus.join().members(), Some(2));
}
