//! Passwords, limits, and input that is not a command.

use pubsub::{Error, MAX_CHANNEL_LEN, MAX_PATTERN_LEN};

use super::*;

fn guarded() -> ListenOptions {
    ListenOptions::new().password("sesame")
}

/// What the server says to `input` before it closes the connection.
fn last_words(bus: &Bus, input: &[u8]) -> String {
    let mut connection = bus.connect();
    connection.send_raw(input);
    String::from_utf8(connection.read_until_closed()).unwrap()
}

#[test]
fn nothing_works_before_the_right_password() {
    let bus = Bus::with(guarded());
    let mut connection = bus.connect();
    let wrong = error("WRONGPASS invalid username-password pair or user is disabled.");
    for guess in ["", "sesam", "sesamE", "sesamesesame", "sesame\0"] {
        assert_eq!(connection.call(&["AUTH", guess]), wrong);
        assert_eq!(connection.call(&["HELLO", "3", "AUTH", "default", guess]), wrong);
    }
    assert_eq!(connection.call(&["AUTH", "root", "sesame"]), wrong);
    for command in [&["PUBLISH", "a", "b"][..], &["PSUBSCRIBE", "*"], &["PUBSUB", "CHANNELS"], &["INFO"], &["PING"]] {
        assert_eq!(connection.call(command), error("NOAUTH Authentication required."));
    }
    assert_eq!((bus.broker.totals().published, bus.broker.numpat()), (0, 0));
    assert_eq!(connection.call(&["AUTH", "sesame"]), status("OK"));
    assert_eq!(connection.call(&["PUBLISH", "a", "b"]), Reply::Integer(0));
}

#[test]
fn only_small_commands_are_read_before_the_password() {
    let bus = Bus::with(guarded());
    assert_eq!(last_words(&bus, b"*11\r\n"), "-ERR Protocol error: unauthenticated multibulk length\r\n");
    assert_eq!(last_words(&bus, b"*1\r\n$16385\r\n"), "-ERR Protocol error: unauthenticated bulk length\r\n");
    assert_eq!(last_words(&bus, &[b'a'; 16385]), "-ERR Protocol error: too big inline request\r\n");

    let (mut connection, large) = (bus.connect(), "x".repeat(100_000));
    connection.send_raw(&[encode(&["AUTH", "sesame"]), encode(&["ECHO", &large])].concat());
    assert_eq!(connection.drain(), [status("OK"), Reply::bulk(large)]);
}

#[test]
fn a_connection_that_does_not_authenticate_in_time_is_closed() {
    let bus = Bus::with(guarded().auth_timeout(Duration::from_millis(50)));
    assert_eq!(last_words(&bus, b""), "");
    assert_eq!(last_words(&bus, b"*2\r\n$4\r\nAUTH\r\n$6\r\nses"), "");
    assert_eq!(bus.server.totals().refused, 2);
}

#[test]
fn the_time_to_authenticate_stops_with_the_password_and_starts_again_with_reset() {
    let bus = Bus::with(guarded().auth_timeout(Duration::from_secs(2)));
    let (mut member, mut leaver) = (bus.connect(), bus.connect());
    assert_eq!(member.call(&["AUTH", "sesame"]), status("OK"));
    assert_eq!(leaver.call(&["AUTH", "sesame"]), status("OK"));
    leaver.send(&["RESET"]);
    assert_eq!(leaver.read_until_closed(), b"+RESET\r\n");
    assert_eq!(member.call(&["PING"]), status("PONG"));
}

#[test]
fn a_web_page_cannot_publish() {
    let bus = Bus::new();
    let openings = [
        "POST / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "GET /?q=\" HTTP/1.1\r\n\r\n",
        "OPTIONS * HTTP/1.0\r\n\r\n",
        "PUBLISH /a HTTP/1.1\r\n\r\n",
        "\r\nPRI * HTTP/2.0\r\n\r\n",
        "host: localhost\r\n",
    ];
    for opening in openings {
        assert_eq!(last_words(&bus, format!("{opening}PUBLISH a b\r\n").as_bytes()), "", "{opening}");
    }
    assert_eq!((bus.broker.totals().published, bus.server.totals().refused), (0, openings.len() as u64));
    assert_eq!(bus.connect().call(&["PUBLISH", "POST", "HTTP/1.1"]), Reply::Integer(0));
}

#[test]
fn one_connection_too_many_is_told_so_until_a_place_is_free() {
    let bus = Bus::with(ListenOptions::new().max_connections(2));
    let (mut first, _second) = (bus.subscriber("a"), bus.subscriber("a"));
    assert_eq!(last_words(&bus, b""), "-ERR max number of clients reached\r\n");
    first.send(&["QUIT"]);
    assert_eq!(first.read_until_closed(), b"+OK\r\n");
    let _third = bus.subscriber("a");
    let totals = bus.server.totals();
    assert_eq!((totals.connections, totals.accepted, totals.refused), (2, 3, 1));
}

#[test]
fn a_command_past_the_size_limit_is_refused_from_its_header() {
    let fits = encode(&["ECHO", &"x".repeat(1000)]);
    let bus = Bus::with(ListenOptions::new().max_frame_bytes(fits.len()));
    let mut connection = bus.connect();
    connection.send_raw(&fits);
    assert_eq!(connection.read().bytes().len(), 1000);

    let refusal =
        format!("-ERR Protocol error: invalid bulk length: the limit is {} bytes for a command\r\n", fits.len());
    assert_eq!(last_words(&bus, b"*2\r\n$4\r\nECHO\r\n$1001\r\n"), refusal);
    assert_eq!(last_words(&bus, &encode(&["word"; 200])), refusal);
    assert_eq!(last_words(&bus, &encode(&["ECHO", &"x".repeat(10 << 20)])), refusal, "the sender still hears why");
}

#[test]
fn malformed_input_is_named_after_the_replies_before_it() {
    let bus = Bus::new();
    let cases: [(&[u8], &str); 9] = [
        (b"*1048577\r\n", "invalid multibulk length: the limit is 1048576 words"),
        (b"*1111111111111111111111111", "invalid multibulk length"),
        (b"*1\n$4\nPING\n", "invalid multibulk length"),
        (b"*1\r\n$99999999999999999999\r\n", "invalid bulk length"),
        (b"*1\r\n$9223372036854775807\r\n", "invalid bulk length: the limit is 537001984 bytes for a command"),
        (b"*1\r\n*1\r\n", "expected '$', got '*'"),
        (b"*1\r\n$4\r\nPINGxx", "expected CRLF after a bulk string"),
        (b"ECHO \"a\"b\r\n", "unbalanced quotes in request"),
        (&[b'a'; 65537], "too big inline request"),
    ];
    for (input, cause) in cases {
        let said = last_words(&bus, &[b"PING\r\n", input].concat());
        assert_eq!(said, format!("+PONG\r\n-ERR Protocol error: {cause}\r\n"));
    }
}

#[test]
fn a_subscribe_past_the_limit_takes_none_of_its_names() {
    let bus = Bus::with(ListenOptions::new().max_subscriptions(2));
    let mut connection = bus.subscriber("a");
    let refusal = error("ERR max number of subscriptions reached: the limit is 2 for a connection");
    assert_eq!(connection.call(&["SUBSCRIBE", "b", "c"]), refusal);
    assert_eq!(bus.broker.channels(), [b"a"]);

    connection.send(&["SUBSCRIBE", "b", "a", "b"]);
    assert_eq!(connection.drain(), ["b", "a", "b"].map(|name| acknowledgement("subscribe", name, 2)));
    assert_eq!(connection.call(&["PSUBSCRIBE", "a"]), refusal);
}

#[test]
fn a_name_past_its_limit_is_an_error_and_the_connection_goes_on() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    let (channel, pattern) = ("c".repeat(MAX_CHANNEL_LEN + 1), "p".repeat(MAX_PATTERN_LEN + 1));
    let refusal = |cause: Error| error(&format!("ERR {cause}"));
    assert_eq!(connection.call(&["PUBLISH", &channel, "x"]), refusal(Error::ChannelTooLong));
    assert_eq!(connection.call(&["SUBSCRIBE", "a", &channel]), refusal(Error::ChannelTooLong));
    assert_eq!(connection.call(&["PSUBSCRIBE", &pattern]), refusal(Error::PatternTooLong));
    assert_eq!(connection.call(&["PUBSUB", "CHANNELS", &pattern]), refusal(Error::PatternTooLong));
    assert_eq!(connection.call(&["CLIENT", "SETNAME", &pattern]), error("ERR the client name is longer than 4 KiB"));
    assert_eq!(connection.call(&["UNSUBSCRIBE", &channel]), acknowledgement("unsubscribe", &channel, 0));
    assert_eq!(connection.call(&["SUBSCRIBE", &channel[1..]]), acknowledgement("subscribe", &channel[1..], 1));
}

#[test]
fn an_error_cannot_be_made_to_forge_a_reply_or_steer_a_terminal() {
    let bus = Bus::new();
    let mut connection = bus.connect();
    connection.send(&[&b"x\r\n+OK"[..], b"\x1b[2J\xff"]);
    assert_eq!(connection.drain(), [error("ERR unknown command 'x  +OK', with args beginning with: ' [2J\u{fffd}' ")]);
}

#[test]
fn options_out_of_range_are_refused_by_name() {
    let new = ListenOptions::new;
    let cases = [
        (new().password(""), "the password is empty"),
        (new().password([b'x'; 4097]), "the password is longer than 4 KiB"),
        (new().max_connections(0), "max_connections must be more than zero"),
        (new().max_bytes(0), "max_bytes must be more than zero"),
        (new().max_total_bytes(0), "max_total_bytes must be more than zero"),
        (new().max_frame_bytes(0), "max_frame_bytes must be more than zero"),
        (new().max_subscriptions(0), "max_subscriptions must be more than zero"),
        (new().auth_timeout(Duration::ZERO), "auth_timeout must be more than zero"),
    ];
    for (options, text) in cases {
        let failure = Broker::new().listen_with("0", options).unwrap_err();
        assert_eq!((failure.error(), failure.text()), (Error::Invalid, text));
    }
}

#[test]
fn the_largest_limits_work() {
    let most = usize::MAX;
    let options = guarded().max_connections(most).max_bytes(most).max_frame_bytes(most).max_subscriptions(most);
    let bus = Bus::with(options.auth_timeout(Duration::MAX));
    let mut connection = bus.connect();
    assert_eq!(connection.call(&["PING"]), error("NOAUTH Authentication required."));
    assert_eq!(connection.call(&["AUTH", "sesame"]), status("OK"));
    assert_eq!(connection.call(&["SUBSCRIBE", "a"]), acknowledgement("subscribe", "a", 1));
    connection.send_raw(b"*1\r\n$9223372036854775807\r\nx");
    bus.broker.publish("a", "hi").unwrap();
    assert_eq!(connection.read(), message("a", "hi"));
}

#[test]
fn printing_the_options_does_not_show_the_password() {
    let bytes = format!("{:?}", b"sesame");
    let printed = format!("{:?}", guarded());
    assert!(!printed.contains("sesame") && !printed.contains(&bytes), "{printed}");
}
