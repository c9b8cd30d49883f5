//! The command, and a worker that can be frozen, as processes that end with their test.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::*;

pub struct Process {
    child: Child,
    output: Option<BufReader<ChildStdout>>,
}

/// How a process ended.
#[derive(Debug)]
pub struct Ended {
    pub status: i32,
    pub bytes: Vec<u8>,
    pub output: String,
    pub errors: String,
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pubsub"));
    command.args(arguments).env_remove("PUBSUB_URL");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn pubsub(arguments: &[&str]) -> Process {
    Process::start(&mut command(arguments))
}

/// This same program, as a broker named `name` with a mailbox for `jobs` that it never reads.
pub fn worker(url: &str, name: &str) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut worker = Process::start(
        command.env(child::SWITCH, format!("{name} {url}")).stdin(Stdio::piped()).stdout(Stdio::piped()),
    );
    assert_eq!(worker.line(), "ready");
    worker
}

crate::in_the_child!(work);

fn work(setting: &str) {
    let (name, url) = setting.split_once(' ').unwrap();
    // A frozen broker stays listed on a server for a few heartbeats.
    let broker = Broker::connect_with(url, ConnectOptions::new().name(name).heartbeat(PATIENCE)).unwrap();
    broker.on_error(|_, _| {});
    let _jobs = subscribed(&broker, "jobs", SMALL);
    println!("ready");
    for line in std::io::stdin().lines() {
        assert_eq!(line.unwrap(), "fork");
        // SAFETY: the library is made to be used in a forked child.
        if unsafe { libc::fork() } == 0 {
            broker.publish("forked", "").unwrap();
            println!("{}", std::process::id());
            // SAFETY: the pointer is to one byte. The read ends when the test closes the pipe.
            unsafe { libc::_exit(libc::read(0, [0u8].as_mut_ptr().cast(), 1) as i32) };
        }
    }
    std::process::exit(0);
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { output: child.stdout.take().map(BufReader::new), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the process is this test's own child.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: as above, and the status is not wanted.
        assert!(unsafe { libc::waitpid(self.pid() as i32, &mut 0, libc::WUNTRACED) } > 0);
    }

    pub fn give(self, input: &[u8]) -> Self {
        self.child.stdin.as_ref().unwrap().write_all(input).unwrap();
        self
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.output.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
            panic!("it has ended: {:?}", self.end());
        }
        line.trim_end_matches('\n').into()
    }

    pub fn close_output(&mut self) {
        self.output = None;
    }

    /// Waits for its end, and leaves its output unread until then.
    pub fn await_end(&mut self) {
        eventually(|| self.child.try_wait().unwrap());
    }

    /// Closes its input, and waits for its end.
    pub fn end(&mut self) -> Ended {
        drop(self.child.stdin.take());
        let (mut bytes, mut errors) = (Vec::new(), String::new());
        let (output, stderr, child) = (self.output.take(), self.child.stderr.take(), &mut self.child);
        let status = std::thread::scope(|scope| {
            scope.spawn(|| output.map(|mut output| output.read_to_end(&mut bytes).unwrap()));
            scope.spawn(|| stderr.map(|mut stderr| stderr.read_to_string(&mut errors).unwrap()));
            let start = Instant::now();
            eventually(|| {
                if start.elapsed() > PATIENCE - Duration::from_secs(10) {
                    child.kill().unwrap();
                }
                child.try_wait().unwrap()
            })
        });
        let status = status.code().unwrap_or_else(|| panic!("it was killed ({status}): {errors}"));
        Ended { status, output: String::from_utf8_lossy(&bytes).into(), bytes, errors }
    }

    /// Its output, after it has succeeded.
    #[track_caller]
    pub fn succeed(&mut self) -> String {
        let ended = self.end();
        assert_eq!(ended.status, 0, "{ended:?}");
        ended.output
    }

    /// What it said, after it has failed with this status and printed nothing.
    #[track_caller]
    pub fn fail(&mut self, status: i32) -> String {
        let ended = self.end();
        assert_eq!((ended.status, ended.output.as_str()), (status, ""), "{ended:?}");
        ended.errors
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
