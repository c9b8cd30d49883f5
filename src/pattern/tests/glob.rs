use super::{oracle, random_text};
use crate::pattern::glob::matches;

#[test]
fn recorded_server_answers_hold() {
    let cases = include_str!("../../../tests/data/redis-patterns.jsonl");
    assert_eq!(cases.lines().count(), 58);
    for line in cases.lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let bytes = |field: &str| case[field].as_str().unwrap().as_bytes();
        assert_eq!(case["match"], matches(bytes("pattern"), bytes("channel")), "{line}");
        assert_eq!(case["match"], oracle::redis(bytes("pattern"), bytes("channel")), "{line}");
    }
}

#[test]
fn ranges_compare_unsigned_bytes() {
    assert!(matches(b"[a-\xf0]", b"\x90"));
    assert!(!matches(b"[a-\xf0]", b"A"));
}

#[test]
fn short_patterns_agree_with_an_exhaustive_search() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..30_000 {
        let pattern = random_text(&mut rng, &["a", "b", "*", "*", "?", "[", "]", "^", "-", "\\"], 7);
        let channel = random_text(&mut rng, &["a", "a", "b", "b", "]", "-", "\\"], 6);
        let expected = oracle::redis(pattern.as_bytes(), channel.as_bytes());
        assert_eq!(matches(pattern.as_bytes(), channel.as_bytes()), expected, "{pattern} on {channel}");
    }
}

#[test]
fn repetitive_long_channels_agree_with_an_exhaustive_search() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut outcomes = [0; 2];
    for _ in 0..40 {
        let mut segment = || random_text(&mut rng, &["a", "a", "?", "[^b]", "[a-c]"], 100);
        let pattern = format!("*{}b{}*{}c*", segment(), segment(), segment());
        let mut channel = vec![b'a'; rng.usize(300..9000)];
        for &byte in b"bbc" {
            let at = rng.usize(..channel.len());
            channel[at] = byte;
        }
        let expected = oracle::redis(pattern.as_bytes(), &channel);
        assert_eq!(matches(pattern.as_bytes(), &channel), expected, "{pattern}");
        outcomes[usize::from(expected)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 5), "{outcomes:?}");
}

#[test]
fn the_largest_pattern_on_the_largest_channel_finishes() {
    let mut channel = vec![b'a'; 65_536];
    for unit in ["*a", "a", "?", "[ac]"] {
        let pattern = format!("*{}b*", unit.repeat(4092 / unit.len()));
        channel[65_000] = b'a';
        assert!(!matches(pattern.as_bytes(), &channel), "{unit}");
        channel[65_000] = b'b';
        assert!(matches(pattern.as_bytes(), &channel), "{unit}");
    }
}
