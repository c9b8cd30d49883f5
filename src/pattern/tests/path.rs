use super::{oracle, random_text};
use crate::Error;
use crate::pattern::PathPattern;
use crate::pattern::path::literal_prefix;

fn matches(pattern: &str, channel: &str) -> bool {
    let parsed = PathPattern::new(pattern.as_bytes()).unwrap();
    let answer = parsed.matches(channel.as_bytes());
    assert_eq!(parsed.sweep(channel.as_bytes()), answer, "sweeping {pattern} over {channel}");
    answer
}

#[track_caller]
fn check(pattern: &str, matching: &[&str], others: &[&str]) {
    for channel in matching {
        assert!(matches(pattern, channel), "{pattern} misses {channel}");
    }
    for channel in others {
        assert!(!matches(pattern, channel), "{pattern} matches {channel}");
    }
}

#[test]
fn wildcards_stay_inside_a_level() {
    check("sensors/*/temp", &["sensors/1/temp", "sensors//temp"], &["sensors/1/2/temp"]);
    check("a?b", &["a.b"], &["a/b", "ab"]);
    check("a[!x]b", &["a.b"], &["a/b", "axb"]);
    check("a[/]b", &[], &["a/b", "a.b", "aéb"]);
    check("a[^/]b", &["a.b"], &["a/b"]);
    check("a**", &["a", "ab"], &["a/b"]);
    check("***", &["a", ""], &["a/b"]);
    check("", &[""], &["a", "/"]);
}

#[test]
fn a_globstar_spans_zero_or_more_levels() {
    check("logs/**/error", &["logs/error", "logs/a/b/error"], &["logs/xerror", "logs"]);
    check("a/**", &["a", "a/", "a/b/c"], &["ab"]);
    check("**/*.js", &["a/b.c/d.js", "d.js"], &["d.js/a"]);
    check("**/a/b/**/**/a", &["a/a/b/a"], &["a/b", "a/x/b/a"]);
    check("**", &["", "/", "a/b"], &[]);
    // globset would match `a`, which has no empty level.
    check("**/**//**", &["a//b", "/a"], &["a"]);
}

#[test]
fn braces_choose() {
    check("{ab,a}bc", &["abc", "abbc"], &["bc"]);
    check("a{,b}", &["a", "ab"], &["abb"]);
    // They are expanded first, so they can make a globstar, as globset's cannot.
    check("a/*{x,*}", &["a", "a/x", "a/b/c"], &["b"]);
    check("{a,b{c,d/e}},", &["a,", "bc,", "bd/e,"], &["b,", "a"]);
    check("{[,}],\\,x}", &[",", "}", ",x"], &["x"]);
    check("{**,a}/b", &["b", "x/y/b"], &["a"]);
}

#[test]
fn escapes_and_a_leading_bang_are_literal() {
    check("!a*/!b*", &["!a/!b"], &["x/y", "a/b"]);
    check("\\n\\b*", &["nb"], &["\n\u{8}"]);
    check("\\*\\{a\\}\\\\", &["*{a}\\"], &["x{a}\\"]);
    check("\\**", &["*", "*a"], &["a"]);
    check("[\\n\\]-a]", &["n", "]", "^", "_", "a"], &["\n", "-", "\\"]);
    check("[]-]", &["]", "-"], &["a"]);
}

#[test]
fn wildcards_count_characters() {
    check("?", &["é", "频", "🦀"], &["éé"]);
    check("*??", &["éé"], &["é", "频"]);
    check("[α-ω]*é", &["λé", "λèé"], &["Ωé", "aé", "λè"]);
    check("[!é]", &["è", "e"], &["é"]);
}

#[test]
fn a_channel_that_is_not_utf8_never_matches() {
    for pattern in ["**", "*", "a*", "a?"] {
        assert!(!PathPattern::new(pattern.as_bytes()).unwrap().matches(b"a\xff"));
    }
}

#[test]
fn a_malformed_pattern_is_refused_with_its_cause() {
    let refusal = |text: &[u8]| PathPattern::new(text).err();
    assert_eq!(refusal(b"a\xff"), Some(Error::PatternNotUtf8));
    assert_eq!(refusal(b"[a"), Some(Error::PatternUnclosedClass));
    assert_eq!(refusal(b"[]"), Some(Error::PatternUnclosedClass));
    assert_eq!(refusal(b"{a,{b}"), Some(Error::PatternUnclosedBrace));
    assert_eq!(refusal(b"a}"), Some(Error::PatternUnopenedBrace));
    assert_eq!(refusal(b"a\\"), Some(Error::PatternDanglingEscape));
    assert_eq!(refusal(b"[z-a]"), Some(Error::PatternReversedRange));
    assert_eq!(refusal(&[b'a'; 4096]), None);
    assert_eq!(refusal(&[b'a'; 4097]), Some(Error::PatternTooLong));
    let most = "{a,b}".repeat(8);
    assert_eq!(refusal(most.as_bytes()), None);
    assert_eq!(refusal(format!("{{{most},c}}").as_bytes()), Some(Error::TooManyExpansions));
    assert_eq!(refusal(most.repeat(100).as_bytes()), Some(Error::TooManyExpansions));
}

#[test]
fn deep_and_repetitive_patterns_finish() {
    check(&format!("{}a{}", "{".repeat(2000), "}".repeat(2000)), &["a"], &["b"]);
    let level = "a".repeat(65_000);
    for unit in ["*a", "a"] {
        check(&format!("*{}b*", unit.repeat(2000)), &[&format!("{level}b")], &[&level]);
    }
    let levels = "a/".repeat(30_000);
    check(&format!("{}b/**", "**/a/".repeat(800)), &[&format!("{levels}b")], &[&levels]);
}

#[test]
fn braces_and_thousands_of_levels_between_globstars_finish() {
    let pattern = format!("**/{}{}b/**", "{*,?}/".repeat(8), "*/".repeat(2000));
    let levels = "a/".repeat(32_000);
    let parsed = PathPattern::new(pattern.as_bytes()).unwrap();
    assert!(!parsed.matches(levels.as_bytes()));
    assert!(parsed.matches(format!("{levels}b").as_bytes()));
}

#[test]
fn a_sweep_holds_the_most_tokens_and_the_deepest_choices() {
    check(&"?".repeat(4096), &[&"é".repeat(4096)], &[&"é".repeat(4095), &"é".repeat(4097)]);
    check(&format!("{}b{}", "{a,".repeat(255), "}".repeat(255)), &["a", "b"], &["c"]);
}

#[test]
fn a_sweep_agrees_with_an_exhaustive_search_across_its_blocks() {
    let parts = [
        "a",
        "é",
        "/",
        "*",
        "*",
        "*/",
        "**/",
        "/**",
        "/**/",
        "?",
        "[!a]",
        "[a-é]",
        "{*,}",
        "{/,*}",
        "{a,{/*,é}}",
        "{*}",
    ];
    let mut rng = fastrand::Rng::with_seed(8);
    let mut outcomes = [0; 2];
    for _ in 0..1500 {
        let text = random_text(&mut rng, &parts, 7);
        let Some(reference) = oracle::Path::new(text.as_bytes()) else { continue };
        let pattern = PathPattern::new(text.as_bytes()).unwrap();
        for _ in 0..8 {
            // The filler brings what follows it to the end of a block.
            let filler = ["a", "/", "é", "a/"][rng.usize(..4)].chars().cycle().take(rng.usize(..3) * 61);
            let mut end = || random_text(&mut rng, &["a", "a", "é", "/", "/", "🦀"], 4);
            let channel = end() + &String::from_iter(filler) + &end();
            let expected = reference.matches(channel.as_bytes());
            assert_eq!(pattern.sweep(channel.as_bytes()), expected, "{text} on {channel}");
            outcomes[usize::from(expected)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
}

#[test]
fn the_literal_prefix_is_what_every_match_starts_with() {
    for (pattern, prefix) in [("a/b*", "a/b"), ("a/**", "a"), ("a/**/b", "a/"), ("\\*{ab,ac}", "*a"), ("**/a", "")] {
        assert_eq!(literal_prefix(pattern.as_bytes()), prefix.as_bytes(), "{pattern}");
    }
}

#[test]
fn random_patterns_agree_with_globset() {
    // globset lets a negated class match `/` unless it is listed.
    let parts = [
        "a", "b", "!", "a*", "*b", "?", "[ab]", "[!a/]", "[]-b]", "[!]/-]", "\\*", "\\n", "{a,b}", "{ab,a,}", "{a/b,?}",
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    let mut matched = 0;
    for _ in 0..500 {
        let levels: Vec<_> = (0..rng.usize(1..=4))
            .map(|_| match rng.u8(..4) {
                0 => "**".to_owned(),
                1 => "*".to_owned(),
                _ => parts[rng.usize(..parts.len())].to_owned() + &random_text(&mut rng, &parts, 1).replace("*b", "b*"),
            })
            .collect();
        let text = levels.join("/");
        let reference = oracle::globset(&text);
        let pattern = PathPattern::new(text.as_bytes()).unwrap();
        assert_eq!(pattern.text(), text.as_bytes());
        let prefix = literal_prefix(text.as_bytes());
        for _ in 0..100 {
            let channel = random_text(&mut rng, &["a", "a", "b", "b", "/", "/", "!", "*", "n", "]"], 7);
            let expected = reference(&channel);
            assert_eq!(pattern.matches(channel.as_bytes()), expected, "{text} on {channel}");
            assert!(!expected || channel.as_bytes().starts_with(&prefix), "{text} on {channel}");
            // Renaming a letter to one of three bytes changes no answer.
            assert_eq!(matches(&text.replace('n', "频"), &channel.replace('n', "频")), expected, "{text} on {channel}");
            matched += usize::from(expected);
        }
    }
    assert!(matched > 2000, "{matched}");
}

#[test]
fn any_text_is_refused_or_matched_as_by_an_exhaustive_search() {
    let parts = ["a", "é", "/", "/", "*", "**", "?", "[", "]", "[a-é]", "!", "^", "-", "\\", "{", ",", "}", "{a,}"];
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut refused, mut matched) = (0, 0);
    for _ in 0..10_000 {
        let text = random_text(&mut rng, &parts, 6);
        let (pattern, reference) = (PathPattern::new(text.as_bytes()).ok(), oracle::Path::new(text.as_bytes()));
        assert_eq!(pattern.is_some(), reference.is_some(), "{text}");
        let Some((pattern, reference)) = pattern.zip(reference) else {
            refused += 1;
            continue;
        };
        for _ in 0..10 {
            let channel = random_text(&mut rng, &["a", "a", "é", "/", "-", "]", "!"], 4);
            let expected = reference.matches(channel.as_bytes());
            assert_eq!(pattern.matches(channel.as_bytes()), expected, "{text} on {channel}");
            matched += usize::from(expected);
        }
    }
    assert!(refused > 1000 && matched > 1000, "{refused} {matched}");
}
