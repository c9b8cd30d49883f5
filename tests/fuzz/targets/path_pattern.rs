//! A path pattern is refused or matched as an exhaustive search says, and as globset does where the
//! two syntaxes agree.

#![no_main]

use libpubsub_fuzz::{may_see, oracle, pattern_and_channel};
use pubsub::Broker;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (pattern, channel) = pattern_and_channel(input);
    let broker = Broker::new();
    let client = broker.client(|_| {});

    let reference = oracle::Path::new(&pattern);
    assert_eq!(client.path_subscribe(&pattern).is_ok(), reference.is_some(), "{}", pattern.escape_ascii());
    let Some(reference) = reference else { return };

    let expected = reference.matches(&channel);
    let case = || format!("{} on {}", pattern.escape_ascii(), channel.escape_ascii());
    assert_eq!(
        broker.publish(&channel, "").unwrap(),
        usize::from(expected && may_see(&pattern, &channel)),
        "{}",
        case()
    );
    if let (Ok(pattern), Ok(channel)) = (str::from_utf8(&pattern), str::from_utf8(&channel))
        && globset_agrees(pattern, channel)
    {
        assert_eq!(oracle::globset(pattern)(channel), expected, "globset: {}", case());
    }

    // A long first level uses up the matcher's patience, so the pattern is swept. And the index reads a
    // pattern's keys only as far as another's agree with them, which a twin's all do.
    let longer = [&[b'?'; 760][..], b"/", &pattern].concat();
    let twin = [b"{}", &longer[..]].concat();
    client.punsubscribe_all().unwrap();
    if client.path_subscribe(&twin).is_ok() {
        client.path_subscribe(&longer).unwrap();
        let published = broker.publish([&[b'a'; 760][..], b"/", &channel].concat(), "").unwrap();
        assert_eq!(published, 2 * usize::from(expected), "swept: {}", case());
    }
});

/// Leaves out what globset reads otherwise, and patterns that it is slow to compile.
fn globset_agrees(pattern: &str, channel: &str) -> bool {
    // It counts bytes, not characters.
    let is_ascii = pattern.is_ascii() && channel.is_ascii();
    // Its classes can match `/`, have no escapes, and chain ranges, as in `[a-b-c]`.
    let odd_class =
        pattern.contains('[') && (channel.contains('/') || pattern.contains('\\') || pattern.matches('-').count() > 1);
    // It decides what `**` is before it expands braces or escapes, and loses an empty level after one.
    let odd_globstar =
        pattern.contains("**") && (pattern.contains('\\') || pattern.ends_with("**/") || pattern.contains("**//"));
    let may_join_stars = pattern.contains('{') && pattern.matches('*').count() > 1;
    pattern.len() <= 40 && is_ascii && !odd_class && !odd_globstar && !may_join_stars
}
