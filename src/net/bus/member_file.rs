//! A member's file in the directory. It says who the member is, and lists what it subscribes to, so that others learn
//! both without its help.
//!
//! Invariant: only the owner writes entries, and each carries a check that depends on the file's epoch. So a reader
//! takes neither half an entry nor one that is left from an earlier epoch. Nobody maps another member's file.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::protocol::{Fault, MAGIC, VERSION, mix};
use crate::net::options::MAX_NAME_LEN as NAME_LEN;
use crate::routes::Kind;
use crate::sync::inherited::CloseOnFork;
use crate::sys::{random_word, shared};
use crate::{MailboxOptions, Queued};

/// The start of the file. Its owner maps it, to load the words that others write.
#[repr(C)]
pub(super) struct Header {
    magic: u64,
    version: u64,
    /// It is random and not 0, and tells this file from one that takes its place.
    serial: u64,
    pid: u64,
    /// Where the entries start in its low 40 bits, and above them a count of how often they have been rewritten.
    epoch: AtomicU64,
    /// A newcomer writes a new value here after it has sent its hello.
    pub knock: AtomicU64,
    /// A newcomer writes a new value here if it could not send its hello.
    pub missed: AtomicU64,
    /// Roughly how many bytes of messages others have set aside for the member since it last ran.
    pub reserved: AtomicU64,
    /// Not 0 while the member holds keys, and for a moment after. A newcomer learns which keys only with the member's
    /// answer.
    is_holding: AtomicU64,
    name: [u8; NAME_LEN],
}

pub(super) const KNOCK: usize = offset_of!(Header, knock);
pub(super) const MISSED: usize = offset_of!(Header, missed);
pub(super) const RESERVED: usize = offset_of!(Header, reserved);
pub(super) const IS_HOLDING: usize = offset_of!(Header, is_holding);
pub(super) const EPOCH: usize = offset_of!(Header, epoch);
pub(super) const FIRST_ENTRY: usize = size_of::<Header>();
pub(super) const START_BITS: u32 = 40;

/// What the patient clients of a topic can bear: the least of their bounds, and the longest of their timeouts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Bounds {
    pub max_messages: u32,
    pub max_bytes: u32,
    /// In milliseconds. The largest value is for ever.
    pub timeout: u32,
}

impl Bounds {
    pub fn of(options: &MailboxOptions) -> Self {
        let (Queued { messages, bytes }, timeout) = (options.bounds(), options.block_timeout);
        let narrow = |value: u128| value.try_into().unwrap_or(u32::MAX);
        let [max_messages, max_bytes, timeout] = [messages as u128, bytes as u128, timeout.as_millis()].map(narrow);
        Self { max_messages, max_bytes, timeout }
    }

    pub fn with(self, other: Self) -> Self {
        Self {
            max_messages: self.max_messages.min(other.max_messages),
            max_bytes: self.max_bytes.min(other.max_bytes),
            timeout: self.timeout.max(other.timeout),
        }
    }

    pub fn timeout(self) -> Duration {
        if self.timeout == u32::MAX { Duration::MAX } else { Duration::from_millis(self.timeout.into()) }
    }
}

/// Which classes of client a topic has in one member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Policy {
    pub patient: Option<Bounds>,
    pub has_lossy: bool,
}

/// How many bits a key has. Topics with the same clients have the same key.
pub(super) const KEY_BITS: u32 = 24;

/// An entry says which clients a topic now has. The default `policy` means that it has none left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry<'a> {
    pub kind: Kind,
    pub name: &'a [u8],
    /// The topic had no clients before this.
    pub is_new: bool,
    /// It is one subscription of a group's member, and its fields are a [`GroupEntry`](super::group::GroupEntry)'s.
    pub is_grouped: bool,
    pub key: u32,
    pub policy: Policy,
}

const KINDS: [Kind; 3] = [Kind::Channel, Kind::Pattern, Kind::Path];
/// A check, the name's length, the kind with flags, the key, and the bounds, in 32 bits each.
pub(super) const ENTRY_HEADER: usize = 28;
const IS_NEW: u32 = 1 << 8;
const HAS_PATIENT: u32 = 1 << 9;
const HAS_LOSSY: u32 = 1 << 10;

fn check_of(epoch: u64, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().copied().map(u64::from_ne_bytes).chain(rest.iter().copied().map(u64::from));
    words.fold(mix(epoch), |check, word| mix(check ^ word)) as u32
}

impl<'a> Entry<'a> {
    pub fn encode(&self, epoch: u64, to: &mut Vec<u8>) {
        let Policy { patient, has_lossy } = self.policy;
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let kind = KINDS.iter().position(|&kind| kind == self.kind).expect("every kind is listed") as u32;
        let kind = kind + flag(self.is_grouped, KINDS.len() as u32);
        let kind = kind | flag(self.is_new, IS_NEW) | flag(patient.is_some(), HAS_PATIENT) | flag(has_lossy, HAS_LOSSY);
        let Bounds { max_messages, max_bytes, timeout } = patient.unwrap_or_default();
        let at = to.len();
        to.extend(
            [0, self.name.len() as u32, kind, self.key, max_messages, max_bytes, timeout]
                .map(u32::to_ne_bytes)
                .as_flattened(),
        );
        to.extend(self.name);
        let check = check_of(epoch, &to[at + 4..]);
        to[at..at + 4].copy_from_slice(&check.to_ne_bytes());
    }

    /// Decodes the entry at the start of `bytes`, or gives `None` if it is incomplete or fails its check. Returns the
    /// entry's length, and the entry unless its kind is unknown.
    fn decode(epoch: u64, bytes: &'a [u8]) -> Option<(usize, Option<Self>)> {
        let fields = bytes.first_chunk::<ENTRY_HEADER>()?.as_chunks().0;
        let [check, name_len, kind, key, max_messages, max_bytes, timeout] =
            std::array::from_fn(|field| u32::from_ne_bytes(fields[field]));
        let whole =
            bytes.get(..ENTRY_HEADER + name_len as usize).filter(|whole| check_of(epoch, &whole[4..]) == check)?;
        let patient = (kind & HAS_PATIENT != 0).then_some(Bounds { max_messages, max_bytes, timeout });
        let (is_new, policy) = (kind & IS_NEW != 0, Policy { patient, has_lossy: kind & HAS_LOSSY != 0 });
        let (name, key) = (&whole[ENTRY_HEADER..], key % (1 << KEY_BITS));
        let (kind, is_grouped) = (usize::from(kind as u8), usize::from(kind as u8) >= KINDS.len());
        let kind = KINDS.iter().chain(&KINDS).nth(kind);
        Some((whole.len(), kind.map(|&kind| Self { kind, name, is_new, is_grouped, key, policy })))
    }
}

/// How far a reader has come in a file.
#[derive(Clone, Copy, Default)]
pub(super) struct Bookmark {
    epoch: u64,
    offset: usize,
}

impl Bookmark {
    pub fn place(self) -> u64 {
        place_in_file(self.epoch, self.offset)
    }
}

/// A number that is greater for each later entry of a file, also after it has been written afresh.
pub(super) fn place_in_file(epoch: u64, offset: usize) -> u64 {
    epoch >> START_BITS << START_BITS | offset as u64
}

/// What a reader finds.
pub(super) enum Change<'a> {
    /// The entries have been rewritten, and all that were read before are void.
    Reset,
    Entry(Entry<'a>),
}

pub(super) struct MemberFile {
    file: CloseOnFork<File>,
    pub serial: u64,
    pub name: String,
    pub pid: u32,
    /// The name and the pid, as reports show them.
    pub label: String,
}

impl MemberFile {
    /// Gives a new file this member's header. It has no entries until it is given an epoch.
    pub fn create(file: CloseOnFork<File>, name: &str) -> io::Result<Self> {
        let (serial, pid): (_, u64) = (random_word()? | 1, std::process::id().into());
        let mut header = [MAGIC, VERSION, serial, pid, 0, 0, 0, 0, 0].map(u64::to_ne_bytes).concat();
        header.extend(name.as_bytes());
        header.resize(FIRST_ENTRY, 0);
        let this = Self { file, serial, name: name.into(), pid: pid as u32, label: String::new() };
        this.write(0, &header).map(|()| this)
    }

    /// Reads the header of another member's file.
    pub fn open(file: CloseOnFork<File>) -> Result<Self, Fault> {
        const NO_HEADER: Fault = Fault::Malformed("has a member file that makes no sense");
        let mut header = [0; FIRST_ENTRY];
        if !file.metadata()?.is_file() || file.read_exact_at(&mut header, 0).is_err() {
            return Err(NO_HEADER);
        }
        match std::array::from_fn(|word| u64::from_ne_bytes(header.as_chunks().0[word])) {
            [MAGIC, VERSION, serial, pid] if serial != 0 => {
                let name: String =
                    String::from_utf8_lossy(&header[FIRST_ENTRY - NAME_LEN..]).trim_end_matches('\0').into();
                Ok(Self { file, serial, label: format!("{name:?} (pid {pid})"), name, pid: pid as u32 })
            }
            [MAGIC, version, ..] if version != VERSION => Err(Fault::Version(version)),
            _ => Err(NO_HEADER),
        }
    }

    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.file.checked()?.as_fd())
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        shared::check_file_len(offset + bytes.len())?;
        self.file.checked()?.write_all_at(bytes, offset as u64)
    }

    pub fn truncate(&self, len: usize) -> io::Result<()> {
        self.file.checked()?.set_len(len as u64)
    }

    pub fn set_word(&self, offset: usize, word: u64) -> io::Result<()> {
        self.write(offset, &word.to_ne_bytes())
    }

    pub fn word(&self, offset: usize) -> io::Result<u64> {
        let mut word = [0; 8];
        self.file.checked()?.read_exact_at(&mut word, offset as u64)?;
        Ok(u64::from_ne_bytes(word))
    }

    /// Gives `apply` what has been written since the bookmark, and moves that on.
    pub fn read_on(
        &self,
        bookmark: &mut Bookmark,
        mut apply: impl FnMut(Change<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        /// It holds the longest entry.
        const MOST_AT_ONCE: usize = 256 << 10;
        const ATTEMPTS: usize = 1000;
        let file = self.file.checked()?;
        let mut bytes = vec![0; 1 << 10];
        for _ in 0..ATTEMPTS {
            while bookmark.epoch != 0 {
                let len = file.read_at(&mut bytes, bookmark.offset as u64)?;
                let mut rest = &bytes[..len];
                while let Some((len, entry)) = Entry::decode(bookmark.epoch, rest) {
                    entry.map_or(Ok(()), |entry| apply(Change::Entry(entry)))?;
                    rest = &rest[len..];
                }
                bookmark.offset += len - rest.len();
                if len < bytes.len() || rest.len() == MOST_AT_ONCE {
                    break;
                }
                bytes.resize(MOST_AT_ONCE, 0);
            }
            // The epoch is read after the entries, because the owner overwrites entries only after it has changed the
            // epoch.
            let epoch = self.word(EPOCH)?;
            if epoch == bookmark.epoch {
                return Ok(());
            }
            if bookmark.epoch != 0 {
                apply(Change::Reset)?;
            }
            *bookmark = Bookmark { epoch, offset: (epoch % (1 << START_BITS)) as usize };
        }
        Err(Fault::Malformed("keeps rewriting its subscriptions"))
    }
}
