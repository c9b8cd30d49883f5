//! A blocking RESP2 and RESP3 connection that hides nothing: every frame is the test's to read.

use std::fmt;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

/// Turns a reply that never comes into a failure instead of a hang.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Eq)]
pub enum Reply {
    Status(String),
    Error(String),
    Integer(i64),
    Bulk(Vec<u8>),
    Null,
    Array(Vec<Reply>),
    Push(Vec<Reply>),
    /// Keys and values, alternating.
    Map(Vec<Reply>),
}

impl Reply {
    pub fn bulk(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(bytes.as_ref().to_vec())
    }

    #[track_caller]
    pub fn integer(&self) -> i64 {
        match self {
            Self::Integer(number) => *number,
            other => panic!("expected an integer, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bulk(bytes) => bytes,
            other => panic!("expected a bulk string, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn items(&self) -> &[Reply] {
        match self {
            Self::Array(items) | Self::Push(items) | Self::Map(items) => items,
            other => panic!("expected an aggregate, got {other:?}"),
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(text) => write!(f, "+{text}"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Integer(number) => write!(f, ":{number}"),
            Self::Bulk(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Null => write!(f, "null"),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::Push(items) => write!(f, ">{items:?}"),
            Self::Map(items) => write!(f, "%{items:?}"),
        }
    }
}

pub struct Connection {
    stream: BufReader<TcpStream>,
}

impl Connection {
    /// Connects to a loopback port.
    pub fn open(port: u16) -> Self {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).expect("the server is listening");
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream: BufReader::new(stream) }
    }

    /// Sends a command and reads one frame.
    pub fn call(&mut self, command: &[impl AsRef<[u8]>]) -> Reply {
        self.send(command);
        self.read()
    }

    pub fn send(&mut self, command: &[impl AsRef<[u8]>]) {
        let mut frame = format!("*{}\r\n", command.len()).into_bytes();
        for word in command.iter().map(AsRef::as_ref) {
            write!(frame, "${}\r\n", word.len()).unwrap();
            frame.extend_from_slice(word);
            frame.extend_from_slice(b"\r\n");
        }
        self.send_raw(&frame);
    }

    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).expect("the server takes the command");
    }

    pub fn read(&mut self) -> Reply {
        let mut line = String::new();
        self.stream.read_line(&mut line).expect("the server replies");
        let line = line.strip_suffix("\r\n").expect("the server keeps the connection open");
        let (kind, rest) = line.split_at(1);
        let length = || rest.parse::<usize>().expect("a length");
        match (kind, rest) {
            ("+", _) => Reply::Status(rest.to_owned()),
            ("-", _) => Reply::Error(rest.to_owned()),
            (":", _) => Reply::Integer(rest.parse().expect("an integer")),
            ("_", "") | ("$" | "*", "-1") => Reply::Null,
            ("$" | "=", _) => Reply::Bulk(self.read_bulk(length())),
            ("*" | "~", _) => Reply::Array(self.read_many(length())),
            (">", _) => Reply::Push(self.read_many(length())),
            ("%", _) => Reply::Map(self.read_many(2 * length())),
            _ => panic!("not a RESP frame: {line:?}"),
        }
    }

    /// Every frame the server already owes this connection, found by sending a PING behind them.
    pub fn drain(&mut self) -> Vec<Reply> {
        self.send(&["PING"]);
        let is_pong = |reply: &Reply| match reply {
            Reply::Status(text) => text == "PONG",
            Reply::Array(items) => items.first() == Some(&Reply::bulk("pong")),
            _ => false,
        };
        std::iter::repeat_with(|| self.read()).take_while(|reply| !is_pong(reply)).collect()
    }

    /// Waits for the server to close the connection, and returns what it sent until then.
    pub fn read_until_closed(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        if let Err(error) = self.stream.read_to_end(&mut rest) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection stayed open");
        }
        rest
    }

    fn read_bulk(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length + 2];
        self.stream.read_exact(&mut bytes).expect("a whole bulk string");
        assert_eq!(bytes.split_off(length), b"\r\n");
        bytes
    }

    fn read_many(&mut self, count: usize) -> Vec<Reply> {
        (0..count).map(|_| self.read()).collect()
    }
}
