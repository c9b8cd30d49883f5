//! Certificates: the server's and ours.

use std::os::fd::FromRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::*;

const FOR_LOOPBACK: &str = "-addext subjectAltName=IP:127.0.0.1";
const BY_AUTHORITY: &str = "-CA ca.pem -CAkey ca.key -addext basicConstraints=critical,CA:FALSE";

/// Presents NAME.pem. Without further arguments it asks for no client certificate.
fn server_with(files: &Scratch, name: &str, arguments: &[&str]) -> (RedisServer, String) {
    let (certificate, key) = (files.path(&format!("{name}.pem")), files.path(&format!("{name}.key")));
    let tls = ["--port", "0", "--tls-port", RedisServer::PORT, "--tls-auth-clients", "no"];
    let server =
        RedisServer::start(&[&tls[..], &["--tls-cert-file", &certificate, "--tls-key-file", &key], arguments].concat());
    let url = format!("rediss://{}", server.address());
    (server, url)
}

/// Makes ca.pem, and server.pem and client.pem under it. The server wants a client's certificate.
fn mutual(files: &Scratch, protocol: &str) -> (RedisServer, String) {
    files.certify("ca", "");
    files.certify("server", &format!("{BY_AUTHORITY} {FOR_LOOPBACK}"));
    files.certify("client", BY_AUTHORITY);
    let authority = files.path("ca.pem");
    let arguments = ["--tls-auth-clients", "yes", "--tls-ca-cert-file", &authority, "--tls-protocols", protocol];
    server_with(files, "server", &arguments)
}

#[track_caller]
fn assert_connects(url: &str, options: ConnectOptions) {
    assert_eq!(Broker::connect_with(url, options).and_then(|it| it.publish_confirmed("a", "", PATIENCE)), Ok(0));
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
fn a_servers_own_certificate_is_trusted_if_it_is_that_one_in_date_and_for_that_name() {
    let files = Scratch::new("own");
    let trusting = |name: &str| ConnectOptions::new().ca_file(files.path(&format!("{name}.pem")));
    files.certify("own", FOR_LOOPBACK);
    files.certify("other", FOR_LOOPBACK);
    let (_server, url) = server_with(&files, "own", &[]);
    assert_works(&Broker::connect_with(&url, trusting("own")).unwrap());
    assert_refused(&url, trusting("other"), Error::Connection, "as ca_file");
    assert_refused(&url.replace("127.0.0.1", "localhost"), trusting("own"), Error::Connection, "not valid for");

    files.certify("ca", "");
    files.certify("issued", &format!("{BY_AUTHORITY} {FOR_LOOPBACK}"));
    let (_server, url) = server_with(&files, "issued", &[]);
    assert_connects(&url, trusting("issued"));

    // It runs out in the second in which it is made.
    files.openssl("x509 -in own.pem -signkey own.key -days 0 -out old.pem");
    std::fs::copy(files.path("own.key"), files.path("old.key")).unwrap();
    let (_server, url) = server_with(&files, "old", &[]);
    eventually(|| Broker::connect_with(&url, trusting("old")).is_err());
    assert_refused(&url, trusting("old"), Error::Connection, "expired");
}

#[test]
fn a_certificate_with_only_a_common_name_is_explained() {
    let files = Scratch::new("common-name");
    files.certify("ca", "");
    files.certify("localhost", "");
    files.certify("issued", BY_AUTHORITY);
    files.certify_without_extensions("bare");
    for (name, authority) in [("localhost", "localhost.pem"), ("issued", "ca.pem"), ("bare", "ca.pem")] {
        let (_server, url) = server_with(&files, name, &[]);
        let options = ConnectOptions::new().ca_file(files.path(authority));
        assert_refused(&url.replace("127.0.0.1", "localhost"), options, Error::Connection, "-addext subjectAltName");
    }
}

#[test]
fn an_empty_system_store_is_explained() {
    alone(&[("SSL_CERT_FILE", "/dev/null"), ("SSL_CERT_DIR", "/dev/null")], || {
        let files = Scratch::new("empty-store");
        files.certify("own", FOR_LOOPBACK);
        let (_server, url) = server_with(&files, "own", &[]);
        assert_refused(&url, ConnectOptions::new(), Error::Connection, "is empty, so install");
    });
}

#[test]
fn trust_works_in_each_of_redis_pys_spellings() {
    let files = Scratch::new("trust");
    files.certify("ca", "");
    files.certify("wrong", "");
    files.certify("server", &format!("{BY_AUTHORITY} {FOR_LOOPBACK}"));
    let (_server, url) = server_with(&files, "server", &[]);
    let (authority, options) = (files.path("ca.pem"), ConnectOptions::new);
    std::fs::create_dir(files.path("store")).unwrap();
    std::fs::copy(&authority, files.path("store/ca.pem")).unwrap();
    let data: String = std::fs::read(&authority).unwrap().iter().map(|byte| format!("%{byte:02x}")).collect();
    let by_name = url.replace("127.0.0.1", "localhost");

    assert_connects(&format!("{url}?ssl_ca_certs={authority}&ssl_cert_reqs=required"), options());
    assert_connects(&format!("{url}?ssl_ca_path={}", files.path("store")), options());
    assert_connects(&format!("{url}?ssl_ca_data={data}"), options());
    assert_connects(&format!("{by_name}?ssl_ca_certs={authority}&ssl_check_hostname=False"), options());
    assert_connects(&format!("{by_name}?ssl_cert_reqs=none"), options());
    assert_connects(&format!("{by_name}?ssl_cert_reqs=CERT_NONE"), options());
    assert_connects(&format!("{url}?ssl_ca_certs=/absent"), options().ca_file(&authority));

    let refused = |url: String, options, part| assert_refused(&url, options, Error::Connection, part);
    refused(format!("{by_name}?ssl_ca_certs={authority}&ssl_check_hostname=true"), options(), "not valid for");
    refused(format!("{url}?ssl_check_hostname=false"), options(), "UnknownIssuer");
    refused(format!("{url}?ssl_cert_reqs=optional"), options(), "UnknownIssuer");
    refused(format!("{url}?ssl_cert_reqs=none"), options().ca_file(files.path("wrong.pem")), "UnknownIssuer");

    for switch in ["ssl=true", "tls=True", "SSL=1", "secure=yes"] {
        assert_connects(&format!("{}?{switch}&ssl_ca_certs={authority}", url.replace("rediss:", "redis:")), options());
    }
}

#[test]
fn a_security_setting_that_cannot_be_honoured_is_an_error_before_anything_is_sent() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (files, at) = (Scratch::new("unhonoured"), listener.local_addr().unwrap().to_string());
    let cases = [
        ("redis://AT?ssl_cert_reqs=required", Error::Invalid, "ssl_cert_reqs"),
        ("redis://AT?ssl=false&ssl_ca_certs=ca.pem", Error::Invalid, "not rediss://"),
        ("redis://AT?useSsl=true", Error::Invalid, "useSsl"),
        ("redis+sentinel://AT/bus?sentinel_ssl_ca_certs=ca.pem", Error::Invalid, "not rediss://"),
        ("unix://SOCKET?tls=true", Error::Invalid, "not rediss://"),
        ("redis://AT?ssl", Error::Address, "true or false"),
        ("redis://AT?ssl=true&ssl=false", Error::Address, "both true and false"),
        ("rediss://AT?tls=false", Error::Address, "tls is false"),
        ("rediss://AT?ssl_cert_reqs=never", Error::Address, "required, optional or none"),
        ("rediss://AT?ssl_ca_certs=/absent", Error::Invalid, "/absent"),
        ("rediss://AT?ssl_ca_path=/absent", Error::Invalid, "/absent"),
        ("rediss://AT?ssl_ca_data=sesame", Error::Invalid, "ssl_ca_data"),
        ("rediss://AT?ssl_certfile=/absent", Error::Invalid, "/absent"),
        ("rediss://AT?ssl_keyfile=/absent", Error::Invalid, "without a ssl_certfile"),
        ("rediss://AT?ssl_min_version=772", Error::Invalid, "not supported: ssl_min_version"),
    ];
    for (url, error, part) in cases {
        let url = url.replace("AT", &format!(":sesame@{at}")).replace("SOCKET", &files.path("socket"));
        assert_refused(&url, ConnectOptions::new(), error, part);
    }
    for url in ["memory://".into(), format!("ipc://{}", files.path("bus"))] {
        assert_refused(&url, ConnectOptions::new().ca_file("ca.pem"), Error::Invalid, "not rediss://");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn a_client_certificate_gets_in_and_each_mistake_is_named() {
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        let files = Scratch::new(protocol);
        let (server, url) = mutual(&files, protocol);
        let trusting = || ConnectOptions::new().ca_file(files.path("ca.pem"));
        let with = |cert: &str, key: &str| trusting().cert_file(files.path(cert)).key_file(files.path(key));
        let text = |name| std::fs::read_to_string(files.path(name)).unwrap();
        files.certify("stranger", "");
        files.certify_without_extensions("bare");
        files.openssl("pkey -in client.key -aes128 -passout pass:sesame -out locked.key");
        let both = format!("\u{feff}{}{}", text("client.pem"), text("client.key")).replace('\n', "\r\n");
        std::fs::write(files.path("both.pem"), both).unwrap();

        assert_works(&Broker::connect_with(&url, with("client.pem", "client.key")).unwrap());
        assert_connects(&url, with("bare.pem", "bare.key"));
        assert_connects(&url, trusting().cert_file(files.path("both.pem")));
        let query = format!("ssl_certfile={}&ssl_keyfile={}", files.path("client.pem"), files.path("client.key"));
        assert_connects(&format!("{url}?{query}"), trusting());

        assert_refused(&url, trusting(), Error::Connection, "give cert_file and key_file");
        assert_refused(&url, with("stranger.pem", "stranger.key"), Error::Connection, "does not accept the client");
        assert_refused(&url, with("client.pem", "stranger.key"), Error::Invalid, "does not belong");
        assert_refused(&url, with("client.pem", "locked.key"), Error::Invalid, "encrypted");
        assert_refused(&url, with("client.pem", "client.pem"), Error::Invalid, "no PEM private key");
        assert_refused(&url, with("absent.pem", "client.key"), Error::Invalid, "absent.pem");
        assert_refused(&url, trusting().key_file("client.key"), Error::Invalid, "without a cert_file");
        assert_refused(&server.url(), ConnectOptions::new().cert_file("client.pem"), Error::Invalid, "not rediss://");
    }
}

#[test]
fn certificates_that_are_renewed_in_place_serve_the_next_connection() {
    let files = Scratch::new("renewed");
    let (mut server, url) = mutual(&files, "TLSv1.3");
    let options = ConnectOptions::new().cert_file(files.path("client.pem")).key_file(files.path("client.key"));
    std::fs::copy(files.path("ca.pem"), files.path("trusted.pem")).unwrap();
    let broker = Watched::connect_with(&url, options.ca_file(files.path("trusted.pem")));

    files.certify("ca", "");
    files.certify("server", &format!("{BY_AUTHORITY} {FOR_LOOPBACK}"));
    server.restart();
    broker.expect_status(Status::Disconnected);
    broker.expect_failure(Error::Connection, "certificate");
    files.certify("client", BY_AUTHORITY);
    std::fs::copy(files.path("ca.pem"), files.path("trusted.pem")).unwrap();
    broker.expect_status(Status::Connected);
    assert_works(&broker);
}

#[test]
fn an_append_to_a_broken_connection_raises_no_sigpipe() {
    alone(&[], || {
        static WAS_RAISED: AtomicBool = AtomicBool::new(false);
        extern "C" fn note(_: i32) {
            WAS_RAISED.store(true, SeqCst);
        }
        // SAFETY: the handler only stores to an atomic, and this process runs no other test.
        unsafe { libc::signal(libc::SIGPIPE, note as *const () as libc::sighandler_t) };
        let files = Scratch::new("sigpipe");
        files.certify("server", FOR_LOOPBACK);
        let (server, url) = server_with(&files, "server", &[]);
        let broker = Watched::connect_with(&url, ConnectOptions::new().ca_file(files.path("server.pem")));
        let stream = broker.stream("a", pubsub::StreamOptions::new()).unwrap();
        stream.publish("1").unwrap();

        // A paused server cannot hang up, so the next write is the first to find that its connection is broken.
        server.pause();
        let is_to_server = |fd: &i32| {
            // SAFETY: the descriptor is only asked for its address, and is not closed.
            let socket = std::mem::ManuallyDrop::new(unsafe { std::net::TcpStream::from_raw_fd(*fd) });
            socket.peer_addr().is_ok_and(|peer| peer.port() == server.port())
        };
        // SAFETY: it takes no pointer.
        let broken = (3..256).filter(is_to_server).filter(|&fd| unsafe { libc::shutdown(fd, libc::SHUT_WR) } == 0);
        assert!(broken.count() > 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(200));
                server.resume();
            });
            // It may fail, since nobody can tell whether the server got it.
            drop(stream.publish("2"));
        });
        stream.publish("3").unwrap();
        assert!(!WAS_RAISED.load(SeqCst));
    });
}
