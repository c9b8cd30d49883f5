//! A member in another process, and the commands that it obeys.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

pub use super::process::Child;
use super::process::{answer_lines, status_field};
use super::stream::{CHANNEL, Checker, Flood, numbered};
use super::*;

impl Child {
    pub fn joined(bus: &Bus) -> Self {
        let mut child = Self::start();
        child.obey(&format!("join {}", bus.url()));
        child
    }
}

/// This process's descriptors, mappings of the bus's memory, and threads.
fn holdings() -> String {
    let count = |directory| std::fs::read_dir(directory).unwrap().count();
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:libpubsub").count();
    format!("{} {mappings} {}", count("/proc/self/fd"), count("/proc/self/task"))
}

fn set_limit(resource: rustix::process::Resource, limit: u64) {
    let maximum = rustix::process::getrlimit(resource).maximum;
    rustix::process::setrlimit(resource, rustix::process::Rlimit { current: Some(limit), maximum }).unwrap();
}

/// Closes every descriptor but the standard ones, as a daemon does, and opens files that get their numbers.
fn replace_descriptors() -> Vec<(File, u64)> {
    // SAFETY: this is what is being tested. The library must find out, and the tests have no other descriptors.
    (3..256).for_each(|fd| _ = unsafe { libc::close(fd) });
    let open = |_| File::from(rustix::fs::memfd_create("own", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    (0..24).map(open).map(|file| (file.metadata().unwrap().ino(), file)).map(|(inode, file)| (file, inode)).collect()
}

fn is_untouched(file: &File, inode: u64) -> bool {
    file.metadata().is_ok_and(|found| found.ino() == inode && found.len() == 0)
}

/// Makes `fallocate` fail unless its mode is 0, as it does under gVisor.
fn refuse_fallocate_with_flags() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
    let step = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_fallocate as u32, 0, 3),
        // The low half of the second argument.
        step(BPF_LD | BPF_W | BPF_ABS, 24, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 0, 1, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32, 0, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the pointer is to a whole program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program), 0);
    }
    let file = rustix::fs::memfd_create("own", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    assert_eq!(
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, 1),
        Err(rustix::io::Errno::OPNOTSUPP)
    );
}

// The script is never dropped, so a child whose input ends exits with its broker open.
crate::in_the_child!(|_| {
    let script = Box::leak(Box::<Script>::default());
    answer_lines(|line| script.obey(line));
});

/// A message's number, or a gap with its size.
type Event = Result<u64, Option<u64>>;

#[derive(Default)]
struct Script {
    member: Option<Member>,
    checker: Option<Checker>,
    mailbox: Option<Mailbox>,
    older: Vec<Mailbox>,
    files: Vec<(File, u64)>,
    /// The number of each message that has been read, and the size of each gap.
    story: Arc<Mutex<Vec<Event>>>,
    flood: Option<Flood>,
    reported: u64,
}

impl Script {
    /// Empties the mailbox, and describes its runs of numbered messages and its gaps.
    fn read(&self) -> String {
        while let Ok(message) = self.mailbox.as_ref().unwrap().try_receive() {
            let number = u64::from_le_bytes(message.data()[8..16].try_into().unwrap());
            self.story.lock().unwrap().push(Ok(number));
        }
        let story = std::mem::take(&mut *self.story.lock().unwrap());
        let runs = story.chunk_by(|one, next| one.is_ok_and(|one| *next == Ok(one + 1)));
        let describe = |run: &[Event]| match run[0] {
            Ok(first) => format!("{first} to {}", first + run.len() as u64 - 1),
            Err(count) => format!("gap {}", count.map_or("?".into(), |count| count.to_string())),
        };
        runs.map(describe).collect::<Vec<_>>().join(", ")
    }

    fn obey(&mut self, line: &str) -> String {
        let words: Vec<_> = line.split(' ').collect();
        let number = |place: usize| words[place].parse::<u64>().unwrap();
        let member = || self.member.as_ref().unwrap();
        match words[0] {
            "join" => match Broker::connect_with(words[1], ConnectOptions::new().max_buffered_bytes(8 << 20)) {
                Ok(broker) => self.member = Some(Member::new(broker)),
                Err(failure) => return format!("{:?}: {failure}", failure.error()),
            },
            "leave" => *self = Self::default(),
            "members" => return member().members().unwrap().to_string(),
            "holdings" => return holdings(),
            "check" => self.checker = Some(Checker::start(member(), BLOCKING.max_bytes(1 << 20))),
            "received" => return self.checker.as_ref().unwrap().run(number(1)).count.to_string(),
            "faults" => {
                return (self.checker.as_ref().unwrap().faults() + member().failures().len() as u64).to_string();
            }
            "subscribe" => {
                let options = match words.get(2).copied() {
                    Some("lossy") => MailboxOptions::new().overflow(Overflow::DropOldest),
                    Some("impatient") => MailboxOptions::new().block_timeout(Duration::from_millis(100)),
                    Some("endless") => MailboxOptions::new().block_timeout(Duration::MAX),
                    Some("large") => MailboxOptions::new().max_bytes(1 << 30),
                    _ => MailboxOptions::new(),
                };
                let (mailbox, story) = (member().subscribed(words[1], options), self.story.clone());
                mailbox.on_gap(move |count| story.lock().unwrap().push(Err(count)));
                self.older.extend(self.mailbox.replace(mailbox));
            }
            "try" => {
                let outcome = member().publish(CHANNEL, numbered(0, 0, number(1) as usize));
                return outcome.map_or_else(|error| error.to_string(), |_| "ok".into());
            }
            "daemonize" => self.files = replace_descriptors(),
            "untouched" => {
                return self.files.iter().filter(|(file, inode)| is_untouched(file, *inode)).count().to_string();
            }
            "refuse-keep-size" => refuse_fallocate_with_flags(),
            "try-subscribe" => {
                let mailbox = member().mailbox(MailboxOptions::new());
                mailbox.subscribe(words[1]).unwrap();
                return format!("{:?}", self.mailbox.insert(mailbox).flush(PATIENCE));
            }
            "part" => (self.member, self.mailbox) = (None, None),
            "read" => return self.read(),
            "dropped" => return self.mailbox.as_ref().unwrap().dropped().to_string(),
            "queued" => return self.mailbox.as_ref().unwrap().queued().messages.to_string(),
            "gaps" => return self.mailbox.as_ref().unwrap().gaps().to_string(),
            "reported" => {
                self.reported += member().failures().iter().map(|failure| count_in(failure.text())).sum::<u64>();
                return self.reported.to_string();
            }
            "failure" => return member().next_failure().to_string(),
            "send" => (0..number(2))
                .for_each(|n| _ = member().publish(CHANNEL, numbered(number(1), n, number(3) as usize)).unwrap()),
            "confirm" => return member().publish_confirmed(words[1], "", PATIENCE).unwrap().to_string(),
            "flood" => self.flood = Some(Flood::start(member(), number(1), number(2) as usize)),
            "stop" => return self.flood.take().unwrap().stop().to_string(),
            "limit-descriptors" => set_limit(rustix::process::Resource::Nofile, number(1)),
            "limit-files" => set_limit(rustix::process::Resource::Fsize, number(1)),
            "limit-memory" => set_limit(
                rustix::process::Resource::As,
                (status_field("/proc/self/status", "VmSize") << 10) + number(1),
            ),
            // SAFETY: it takes no pointer.
            "become" => assert_eq!(unsafe { libc::setuid(number(1) as u32) }, 0),
            "rejoin" => member().rejoin().unwrap(),
            // The forked child answers from now on, until its input ends.
            // SAFETY: the library lets a child go on, and the parent only sleeps.
            "fork" if unsafe { libc::fork() } != 0 => loop {
                std::thread::park();
            },
            "fork" => {}
            other => panic!("no such command: {other}"),
        }
        "ok".into()
    }
}
