//! Getting in: URLs, passwords, ACLs, TLS and Unix sockets.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use support::Reply;

use super::*;

/// A directory of this test's own. Its path is short enough for a socket.
struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("pubsub-{}-{name}", std::process::id()));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn path(&self, name: &str) -> String {
        self.0.join(name).into_os_string().into_string().unwrap()
    }

    /// Makes NAME.pem and NAME.key.
    fn certify(&self, name: &str, arguments: &str) {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
        let words = format!("req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.pem {arguments}");
        let output = Command::new("openssl").args(words.split_whitespace()).current_dir(&self.0).output();
        let output = output.expect("this test needs openssl on PATH");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).unwrap();
    }
}

/// Every password in these tests has "sesame" in it.
#[track_caller]
fn assert_refused(url: &str, options: ConnectOptions, error: Error, part: &str) {
    let failure = Broker::connect_with(url, options).unwrap_err();
    assert_failure(&failure, error, part);
    assert!(!format!("{failure:?}").contains("sesame"), "{failure:?}");
}

#[track_caller]
fn assert_works(broker: &Broker) {
    let mailbox = subscribed(broker, "a");
    broker.publish("a", "1").unwrap();
    broker.publish("a", vec![b'x'; 2 << 20]).unwrap();
    let all = received(broker, &mailbox);
    assert_eq!((&*all[0], all[1].len()), ("a=1", 2 + (2 << 20)));
    assert!(!format!("{broker:?}").contains("sesame"));
}

fn with_login(server: &RedisServer, login: &str) -> String {
    server.url().replace("://", &format!("://{login}@"))
}

#[test]
fn a_malformed_url_or_option_is_refused_without_showing_the_password() {
    let server = RedisServer::start(&[]);
    let at = format!("127.0.0.1:{}", server.port());
    let urls = ["", "sesame", "redis://", "unix:sesame", "http://:sesame@AT", "redis://:sesame@AT/db"];
    for url in urls.into_iter().chain(["redis://AT#sesame@AT", "redis://AT?sesame@AT", "rediss://AT/#insecure"]) {
        assert_refused(&url.replace("AT", &at), ConnectOptions::new(), Error::Address, "");
    }
    let (url, options) = (server.url(), ConnectOptions::new);
    assert_refused(&url, options().heartbeat(Duration::ZERO), Error::Invalid, "heartbeat");
    assert_refused(&url, options().timeout(Duration::ZERO), Error::Invalid, "timeout");
    assert_refused(&url, options().max_buffered_bytes(0), Error::Invalid, "max_buffered_bytes");
    assert_refused(&url, options().ca_file("ca.pem"), Error::Invalid, "not rediss://");
    let endless = options().timeout(Duration::MAX).heartbeat(Duration::MAX).close_timeout(Duration::MAX);
    assert_works(&Broker::connect_with(format!("{url}/99"), endless.max_buffered_bytes(usize::MAX)).unwrap());
}

#[test]
fn a_first_connection_that_fails_says_why() {
    let mut server = RedisServer::start(&[]);
    let url = with_login(&server, ":sesame");
    server.pause();
    assert_refused(&url, ConnectOptions::new().timeout(Duration::from_millis(100)), Error::Timeout, "within 100ms");
    server.stop();
    assert_refused(&url, ConnectOptions::new(), Error::Connection, "refused");
}

#[test]
fn a_server_that_is_not_redis_or_repeats_the_password_is_refused() {
    let answers = [
        ("HTTP/1.1 400 Bad Request\r\n\r\n", Error::Connection, "not in Redis's protocol"),
        ("-ERR unknown command 'HELLO', with args beginning with: 'sesame'\r\n", Error::Refused, "unknown command"),
        ("-ERR unknown command `HELLO`, with args beginning with: `sesame`\r\n", Error::Refused, "Redis 6"),
        ("-ERR open-sesame-at-length is no good\r\n", Error::Refused, "repeats the password"),
        ("-ERR 'open-sesame-at'... is no good\r\n", Error::Refused, "repeats the password"),
        ("-open-sesame-at-length is no good\r\n", Error::Refused, "repeats the password"),
    ];
    for (answer, error, part) in answers {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://:open-sesame-at-length@{}", listener.local_addr().unwrap());
        let mock = std::thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            stream.write_all(answer.repeat(3).as_bytes()).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        assert_refused(&url, ConnectOptions::new(), error, part);
        mock.join().unwrap();
    }
}

#[test]
fn only_the_right_user_and_password_get_in() {
    let server = RedisServer::start(&["--requirepass", "sesame/@#"]);
    let mut admin = server.connect();
    admin.call(&["AUTH", "sesame/@#"]);
    admin.call(&["ACL", "SETUSER", "ada", "on", ">sesame2", "&*", "+@pubsub"]);
    admin.call(&["ACL", "SETUSER", "guest", "on", "nopass", "&*", "+@pubsub"]);
    assert_refused(&server.url(), ConnectOptions::new(), Error::Auth, "requires a password");
    for login in [":sesame", "ada:sesame", "eve:sesame2", "ada"] {
        assert_refused(&with_login(&server, login), ConnectOptions::new(), Error::Auth, "user and password");
    }
    for login in [":sesame%2F%40%23", "ada:sesame2", "guest"] {
        assert_works(&Broker::connect(with_login(&server, login)).unwrap());
    }
}

#[test]
fn a_password_that_stops_working_is_reported_and_tried_again() {
    let server = RedisServer::start(&["--user", "ada", "on", ">sesame", "&*", "+@all"]);
    let (broker, mut admin) = (Watched::connect(&with_login(&server, "ada:sesame")), server.connect());
    admin.call(&["ACL", "SETUSER", "ada", "off"]);
    admin.call(&["CLIENT", "KILL", "USER", "ada"]);
    broker.expect_status(Status::Disconnected);
    broker.expect_failure(Error::Auth, "user and password");
    assert_failure(&broker.flush(Duration::ZERO).unwrap_err(), Error::Timeout, "user and password");
    admin.call(&["ACL", "SETUSER", "ada", "on"]);
    broker.expect_status(Status::Connected);
    assert_works(&broker);
}

fn restricted() -> (RedisServer, Watched) {
    let server = RedisServer::start(&["--user", "ada", "on", ">sesame", "resetchannels", "&a", "&b", "&s/*", "+@all"]);
    let broker = Watched::connect(&with_login(&server, "ada:sesame"));
    (server, broker)
}

#[test]
fn a_refused_subscription_is_reported_and_takes_no_other_down() {
    let (server, broker) = restricted();
    let mailbox = subscribed(&broker, "a");
    mailbox.subscribe("secret\n").unwrap();
    mailbox.subscribe("b").unwrap();
    mailbox.path_subscribe("s/*/temp").unwrap();
    let mut admin = server.connect();
    for _ in 0..2 {
        assert_failure(&broker.flush(PATIENCE).unwrap_err(), Error::Refused, r#"channel "secret\n": NOPERM"#);
        broker.expect_failure(Error::Refused, "secret");
        for channel in ["a", "secret\n", "b", "s/1/temp"] {
            admin.call(&["PUBLISH", channel, ""]);
        }
        assert_eq!(received(&broker, &mailbox), ["a=", "b=", "s/*/temp>s/1/temp="]);

        assert_eq!(admin.call(&["CLIENT", "KILL", "USER", "ada"]), Reply::Integer(1));
        broker.expect_status(Status::Disconnected);
        broker.expect_status(Status::Connected);
    }
    broker.expect_failure(Error::Refused, "secret");
    mailbox.psubscribe("s/*/temp").unwrap();
    broker.expect_failure(Error::Refused, r#"pattern "s/*/temp""#);
}

#[test]
fn refused_publishes_are_all_counted_and_the_rest_go_through() {
    let (_server, watched) = restricted();
    let mailbox = subscribed(&watched, "a");
    assert_failure(&watched.publish_confirmed("secret", "", PATIENCE).unwrap_err(), Error::Refused, "NOPERM");
    for channel in ["secret", "a", "secret", "secret", "a"] {
        watched.publish(channel, "").unwrap();
    }
    assert_failure(&watched.flush(PATIENCE).unwrap_err(), Error::Refused, "further failures: 2");
    assert_eq!(received(&watched, &mailbox), ["a=", "a="]);
    watched.expect_failure(Error::Refused, "refused a publish");
    watched.expect_failure(Error::Refused, "more publishes: 2");
}

#[test]
fn tls_needs_the_right_authority_and_name() {
    let files = Scratch::new("tls");
    files.certify("right", "");
    files.certify("wrong", "");
    let leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    files.certify("server", &format!("-CA right.pem -CAkey right.key {leaf}"));
    let (certificate, key) = (files.path("server.pem"), files.path("server.key"));
    let tls = ["--port", "0", "--tls-port", RedisServer::PORT, "--tls-auth-clients", "no", "--requirepass", "sesame"];
    let mut server =
        RedisServer::start(&[&tls[..], &["--tls-cert-file", &certificate, "--tls-key-file", &key]].concat());
    let url = with_login(&server, ":sesame").replace("redis:", "rediss:");
    let trusting = |name| ConnectOptions::new().ca_file(files.path(name));

    assert_refused(&url, trusting("wrong.pem"), Error::Connection, "UnknownIssuer");
    assert_refused(&url, ConnectOptions::new(), Error::Connection, "UnknownIssuer");
    assert_refused(&url.replace("127.0.0.1", "localhost"), trusting("right.pem"), Error::Connection, "not valid for");
    assert_refused(&url, trusting("absent.pem"), Error::Invalid, "absent.pem");
    assert_refused(&url, trusting("right.key"), Error::Invalid, "no PEM certificate");
    assert_refused(&server.url(), ConnectOptions::new(), Error::Connection, "");

    let broker = Watched::connect_with(&url, trusting("right.pem"));
    assert_works(&broker);
    broker.flush(PATIENCE).unwrap();
    server.restart();
    broker.expect_status(Status::Disconnected);
    assert_works(&broker);
}

#[test]
fn a_unix_socket_works_and_takes_a_password() {
    let files = Scratch::new("unix");
    let path = files.path("redis.sock");
    assert_refused(&format!("unix://{path}?pass=sesame"), ConnectOptions::new(), Error::Connection, &path);
    let _server = RedisServer::start(&["--unixsocket", &path, "--requirepass", "sesame"]);
    assert_refused(&format!("redis+unix://{path}?pass=sesame2"), ConnectOptions::new(), Error::Auth, &path);
    assert_works(&Broker::connect(format!("unix://{path}?pass=sesame")).unwrap());
}
