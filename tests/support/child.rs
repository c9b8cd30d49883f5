//! This same program in another process, which obeys one line at a time and answers each with one.

#![allow(dead_code, reason = "each test program uses a part")]

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

/// It is set in the child, and holds its orders for [`in_the_child`].
pub const SWITCH: &str = "PUBSUB_TEST_CHILD";

/// Has a child pass its orders to `$work` and exit, before any test runs.
#[macro_export]
macro_rules! in_the_child {
    ($work:expr) => {
        #[used]
        #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
        #[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
        static BEFORE_THE_TESTS: extern "C" fn() = {
            extern "C" fn work_if_asked() {
                if let Ok(orders) = std::env::var("PUBSUB_TEST_CHILD") {
                    let work: fn(&str) = $work;
                    work(&orders);
                    std::process::exit(0);
                }
            }
            work_if_asked
        };
    };
}

/// For the child: answers each line of its input, until that ends.
pub fn answer_lines(mut obey: impl FnMut(&str) -> String) {
    std::io::stdin().lines().for_each(|line| println!("{}", obey(&line.unwrap())));
}

pub struct Child {
    process: std::process::Child,
    answers: BufReader<ChildStdout>,
}

impl Child {
    pub fn start() -> Self {
        Self::start_under(&["env"])
    }

    pub fn start_with(orders: &str) -> Self {
        Self::spawn(&["env"], orders)
    }

    /// `wrapper` is a command that runs its last argument.
    pub fn start_under(wrapper: &[&str]) -> Self {
        Self::spawn(wrapper, "")
    }

    fn spawn(wrapper: &[&str], orders: &str) -> Self {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(std::env::current_exe().unwrap()).env(SWITCH, orders);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()), process }
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn answer(&mut self) -> String {
        let mut line = String::new();
        assert!(self.answers.read_line(&mut line).unwrap() > 0, "the child has died");
        line.trim_end().into()
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.answer()
    }

    #[track_caller]
    pub fn obey(&mut self, line: &str) {
        assert_eq!(self.ask(line), "ok", "{line}");
    }

    pub fn number(&mut self, line: &str) -> u64 {
        self.ask(line).parse().unwrap()
    }

    /// Ends its input, and returns the rest of its output once it has exited with success.
    pub fn finish(mut self) -> Vec<String> {
        drop(self.process.stdin.take());
        let rest = (&mut self.answers).lines().map(Result::unwrap).collect();
        assert!(self.process.wait().unwrap().success());
        rest
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        let pid = self.process.id() as i32;
        // SAFETY: the process is this test's own child, and the status is not wanted.
        assert!(unsafe { libc::kill(pid, libc::SIGSTOP) == 0 && libc::waitpid(pid, &mut 0, libc::WUNTRACED) == pid });
    }

    pub fn thaw(&self) {
        // SAFETY: the process is this test's own child.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, libc::SIGCONT) }, 0);
    }

    /// Kills the process, and leaves the child that it has forked to answer.
    pub fn kill_parent(&mut self) {
        let input = self.process.stdin.take();
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.process.stdin = input;
    }

    /// A line of its `/proc` status, as a number.
    pub fn status(&self, field: &str) -> u64 {
        status_field(&format!("/proc/{}/status", self.process.id()), field)
    }

    /// How often its threads have been woken.
    pub fn wake_ups(&self) -> u64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        threads
            .map(|it| status_field(&format!("{}/status", it.unwrap().path().display()), "voluntary_ctxt_switches"))
            .sum()
    }
}

impl Drop for Child {
    /// SIGKILL.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn status_field(path: &str, field: &str) -> u64 {
    let text = std::fs::read_to_string(path).unwrap();
    let line = text.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
