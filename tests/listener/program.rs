//! The `pubsub-server` program.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::*;

pub fn program(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pubsub-server"));
    command.args(arguments).env_remove("PUBSUB_PASSWORD");
    command
}

/// A process that is killed when dropped, and its standard output.
pub struct Running(Child, BufReader<std::process::ChildStdout>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().expect("the program is installed");
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    pub fn line(&mut self) -> String {
        (&mut self.1).lines().next().expect("it prints another line").unwrap()
    }

    pub fn port(&mut self) -> u16 {
        self.line().strip_prefix("listening on 127.0.0.1:").unwrap().parse().unwrap()
    }

    /// One of the sizes that Linux gives for it.
    #[cfg(target_os = "linux")]
    pub fn mebibytes(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        status.split_whitespace().skip_while(|word| *word != field).nth(1).unwrap().parse::<u64>().unwrap() >> 10
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: kill takes no pointer, and the child has not been waited for.
        unsafe { libc::kill(self.0.id() as libc::pid_t, signal) };
    }

    pub fn stop_with(&mut self, signal: i32) {
        self.signal(signal);
        assert_eq!(self.0.wait().unwrap().code(), Some(0));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn it_serves_with_its_options_until_sigterm() {
    let mut server = Running::start(program(&["--max-subscriptions=1", "0"]).env("PUBSUB_PASSWORD", "sesame"));
    let mut connection = Connection::open(server.port());
    assert_eq!(connection.call(&["AUTH", "sesame"]), status("OK"));
    assert!(matches!(connection.call(&["SUBSCRIBE", "a", "b"]), Reply::Error(text) if text.contains("limit is 1")));
    server.stop_with(libc::SIGTERM);
    assert_eq!(connection.read_until_closed(), b"");
}

#[test]
fn it_removes_its_unix_socket_on_sigint() {
    let path = socket_path("program");
    let address = format!("unix:{}", path.display());
    let mut server = Running::start(&mut program(&[&address]));
    assert_eq!(server.line(), format!("listening on {address}"));
    assert!(path.exists());
    server.stop_with(libc::SIGINT);
    assert!(!path.exists());
}

#[test]
fn it_explains_itself_and_its_failures() {
    let cases: [(&[&str], i32, &str); 8] = [
        (&["--help"], 0, "Usage: pubsub-server"),
        (&["-V"], 0, env!("CARGO_PKG_VERSION")),
        (&["0", "--port"], 2, "invalid option '--port'"),
        (&["0", "0"], 2, "unexpected argument"),
        (&["0", "--auth-timeout", "-1"], 2, "negative"),
        (&["0", "--max-bytes", "0"], 1, "max_bytes must be more than zero"),
        (&["0", "--bus", "chat"], 2, "a bus is ipc://NAME"),
        (&["65536"], 1, "has a port above 65535"),
    ];
    for (arguments, code, text) in cases {
        let output = program(arguments).output().unwrap();
        let printed = String::from_utf8(if code == 0 { output.stdout } else { output.stderr }).unwrap();
        assert!(output.status.code() == Some(code) && printed.contains(text), "{arguments:?}: {printed}");
    }
}

#[test]
fn it_outlasts_running_out_of_descriptors() {
    let script = ["-c", "ulimit -n 32 && exec \"$0\" 0", env!("CARGO_BIN_EXE_pubsub-server")];
    let mut server = Running::start(Command::new("sh").args(script).env_remove("PUBSUB_PASSWORD"));
    let port = server.port();
    let waiting: Vec<_> = (0..60).map(|_| Connection::open(port)).collect();
    for mut connection in waiting {
        assert_eq!(connection.call(&["PING"]), status("PONG"));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn declared_lengths_and_shared_payloads_take_no_memory_for_each_connection() {
    let mut server = Running::start(&mut program(&["0"]));
    let port = server.port();
    let mebibytes = || server.mebibytes("VmData:");
    let mut publisher = Connection::open(port);
    publisher.call(&["PING"]);
    let before = mebibytes();
    let mut crowd: Vec<_> = (0..100).map(|_| Connection::open(port)).collect();
    for connection in &mut crowd {
        connection.send_raw(b"SUBSCRIBE a\r\n*1000000\r\n$500000000\r\nx");
        connection.read();
    }
    assert_eq!(publisher.call(&["PUBLISH", "a", &"x".repeat(16 << 20)]), Reply::Integer(100));
    (0..3).for_each(|_| drop(publisher.call(&["PING"])));
    assert!(mebibytes() < before + 100, "{before} MiB grew to {}", mebibytes());
}

#[test]
#[cfg(target_os = "linux")]
fn a_command_or_reply_that_there_is_no_memory_for_ends_only_its_connection() {
    let script = ["-c", "ulimit -d 100000 && exec \"$0\" 0", env!("CARGO_BIN_EXE_pubsub-server")];
    let mut server = Running::start(Command::new("sh").args(script).env_remove("PUBSUB_PASSWORD"));
    let port = server.port();
    let (mut bystander, mut greedy) = (Connection::open(port), Connection::open(port));
    greedy.send_raw(&encode(&["ECHO", &"x".repeat(120 << 20)]));
    assert_eq!(greedy.read(), error("ERR Protocol error: the server has no memory for this command"));

    let mut greedy = Connection::open(port);
    greedy.send_raw(&encode(&["ECHO", &"x".repeat(55 << 20)]));
    assert!(!greedy.read_until_closed().starts_with(b"$"));
    assert_eq!(bystander.call(&["PING"]), status("PONG"));
}
