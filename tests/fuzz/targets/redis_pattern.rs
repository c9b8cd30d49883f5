//! A Redis pattern matches what an exhaustive search says, both alone and through the index.

#![no_main]

use libpubsub_fuzz::{is_own, may_see, oracle, pattern_and_channel};
use pubsub::Broker;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (pattern, channel) = pattern_and_channel(input);
    let expected = usize::from(may_see(&pattern, &channel) && oracle::redis(&pattern, &channel));
    let broker = Broker::new();
    let client = broker.client(|_| {});

    client.psubscribe(&pattern).unwrap();
    // The index reads a pattern's keys only as far as another's agree with them.
    let twin = [&pattern[..], b"?"].concat();
    let twin_matches = client.psubscribe(&twin).is_ok() && may_see(&twin, &channel) && oracle::redis(&twin, &channel);
    let published = broker.publish(&channel, "").unwrap();
    client.subscribe(&channel).unwrap();
    let listed = broker.channels_matching(&pattern).unwrap().len();

    let case = || format!("{} on {}", pattern.escape_ascii(), channel.escape_ascii());
    assert_eq!(published, expected + usize::from(twin_matches), "{}", case());
    assert_eq!(listed, if is_own(&channel) { 0 } else { expected }, "{}", case());
});
