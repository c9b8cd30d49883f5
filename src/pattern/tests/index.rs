use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::random_text;
use crate::pattern::{Index, Indexed, PathPattern, Pattern, Scratch};
use crate::sync::Lock;
use crate::sync::Thread;
use crate::sync::lane::Lanes;
use crate::sync::reclaim::Garbage;

struct Item {
    id: usize,
    text: String,
    path: Option<PathPattern>,
    reads: AtomicUsize,
}

impl Indexed for Item {
    fn pattern(&self) -> Pattern<'_> {
        self.reads.fetch_add(1, Relaxed);
        self.path.as_ref().map_or(Pattern::Glob(self.text.as_bytes()), Pattern::Path)
    }
}

/// An index over a fixed pool of items. Those that start with `path:` are path patterns.
struct Fixture {
    index: Index<Item>,
    lanes: Lanes<()>,
    garbage: Lock<Garbage>,
    items: Vec<Item>,
}

impl Fixture {
    fn new(texts: impl IntoIterator<Item = String>) -> Self {
        let item = |(id, text): (usize, String)| {
            let path = text.strip_prefix("path:").map(|text| PathPattern::new(text.as_bytes()).unwrap());
            Item { id, text, path, reads: AtomicUsize::new(0) }
        };
        Fixture {
            index: Index::new(),
            lanes: Lanes::new(),
            garbage: Lock::default(),
            items: texts.into_iter().enumerate().map(item).collect(),
        }
    }

    fn full(texts: impl IntoIterator<Item = String>) -> Self {
        let fixture = Fixture::new(texts);
        (0..fixture.items.len()).for_each(|id| fixture.insert(id));
        fixture
    }

    fn insert(&self, id: usize) {
        // SAFETY: each test has one writer, and the items outlive the index.
        unsafe { self.index.insert(NonNull::from(&self.items[id]), &mut self.garbage.lock()) };
        self.garbage.lock().collect(&self.lanes.all);
    }

    fn remove(&self, id: usize) {
        // SAFETY: as for `insert`.
        unsafe { self.index.remove(NonNull::from(&self.items[id]), &mut self.garbage.lock()) };
        self.garbage.lock().collect(&self.lanes.all);
    }

    fn toggle(&self, id: usize, present: &mut BTreeSet<usize>) {
        if present.remove(&id) {
            self.remove(id);
        } else {
            present.insert(id);
            self.insert(id);
        }
    }

    fn find(&self, channel: &str) -> Vec<usize> {
        self.find_and_count_steps(channel).0
    }

    fn find_and_count_steps(&self, channel: &str) -> (Vec<usize>, usize) {
        let thread = Thread::current();
        let pin = self.lanes.own(&thread).pin();
        let (mut ids, mut scratch) = (Vec::new(), Scratch::default());
        self.index.find(channel.as_bytes(), &pin, &mut scratch, |item| ids.push(item.id));
        ids.sort_unstable();
        (ids, scratch.steps())
    }

    fn scan(&self, ids: impl IntoIterator<Item = usize>, channel: &str) -> Vec<usize> {
        ids.into_iter().filter(|&id| self.items[id].pattern().matches(channel.as_bytes())).collect()
    }

    /// How many patterns were looked at since the last call.
    fn reads(&self) -> usize {
        self.items.iter().map(|item| item.reads.swap(0, Relaxed)).sum()
    }

    /// With 16 bytes a node for the allocator.
    fn heap_bytes(&mut self) -> usize {
        self.index.nodes().iter().map(|node| node.bytes() + 16).sum()
    }
}

const LITERALS: [&str; 8] = ["a", "b", "/", "/", "ab", "\0", "é", "aaaaaaab"];

fn random_pattern(rng: &mut fastrand::Rng) -> String {
    if rng.bool() {
        random_text(rng, &[&LITERALS[..], &["*", "*", "*", "*", "?", "[ab]", "[^b]", "[\0a]", "\\a", "["]].concat(), 6)
    } else {
        let wildcards = ["*", "*", "?", "[!a]", "[bé]", "**/", "/**", "/**/", "{a,b}", "{,a/,*}", "{a,a}"];
        format!("path:{}", random_text(rng, &[&LITERALS[..], &wildcards].concat(), 5))
    }
}

#[test]
fn the_index_finds_what_a_scan_finds_under_adds_and_removes() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut matches = 0;
    for pool in [1, 2, 3, 10, 10, 30, 30, 100, 600] {
        let mut fixture = Fixture::new((0..pool).map(|_| random_pattern(&mut rng)));
        let mut present = BTreeSet::new();
        for step in 0..1500 {
            fixture.toggle(rng.usize(..pool), &mut present);
            assert_eq!(fixture.index.is_empty(), present.is_empty());
            let channel = random_text(&mut rng, &LITERALS, if step % 10 == 0 { 80 } else { 6 });
            let expected = fixture.scan(present.iter().copied(), &channel);
            assert_eq!(fixture.find(&channel), expected, "{channel:?}");
            matches += expected.len();
        }
        present.into_iter().for_each(|id| fixture.remove(id));
        assert_eq!(fixture.heap_bytes(), 0);
    }
    assert!(matches > 10_000, "{matches}");
}

/// Parts of patterns, each with some text that it may match.
const SAMPLED: [(&str, &[&str]); 16] = [
    ("a", &["a"]),
    ("/", &["/"]),
    ("é", &["é"]),
    ("ab0", &["ab0"]),
    ("a0a0a0a0a0", &["a0a0a0a0a0"]),
    ("?", &["a", "0", "é", "🦀"]),
    ("??", &["ab", "é", "频0"]),
    ("[Aa]", &["a", "A"]),
    ("[0a]", &["a", "0", "p"]),
    ("[0-9a-f]", &["b", "0", "p"]),
    ("[^a]", &["b", "A", "é"]),
    ("[^0bé]", &["a", "ũ", "0"]),
    ("[a-é]", &["b", "é", "ũ"]),
    ("*", &["", "a", "0a0", "é/a"]),
    ("*", &["", "b", "aaA"]),
    ("/**/", &["/", "//", "/a/é/"]),
];

#[test]
fn patterns_that_are_nearly_alike_are_found_as_by_a_scan() {
    let mut rng = fastrand::Rng::with_seed(9);
    let mut matches = 0;
    for round in 0..1500 {
        let mut parts: Vec<_> = (0..rng.usize(1..9)).map(|_| SAMPLED[rng.usize(..SAMPLED.len())]).collect();
        let (mut texts, mut channels) = (Vec::new(), Vec::new());
        for _ in 0..6 {
            let at = rng.usize(..parts.len());
            parts[at] = SAMPLED[rng.usize(..SAMPLED.len())];
            let text = String::from_iter([["", "path:"][round % 2]].into_iter().chain(parts.iter().map(|it| it.0)));
            // With a twin, every key of the route is in the trie.
            texts.extend(std::iter::repeat_n(text, rng.usize(1..=2)));
            channels.extend((0..3).map(|_| String::from_iter(parts.iter().map(|it| it.1[rng.usize(..it.1.len())]))));
        }
        let fixture = Fixture::full(texts.clone());
        for channel in channels {
            let expected = fixture.scan(0..texts.len(), &channel);
            assert_eq!(fixture.find(&channel), expected, "{texts:?} on {channel}");
            matches += expected.len();
        }
    }
    assert!(matches > 20_000, "{matches}");
}

#[test]
fn a_long_level_between_globstars_may_end_where_the_last_level_begins() {
    let fixture = Fixture::full(["path:**/temperature/**/x", "path:**/temperatures/**/x"].map(String::from));
    assert_eq!(fixture.find("temperature/x"), [0]);
}

#[test]
fn long_literals_are_found_in_channels_full_of_false_starts() {
    let mut rng = fastrand::Rng::with_seed(6);
    let mut matches = 0;
    for _ in 0..20 {
        let mut literal = || random_text(&mut rng, &["aaaaaaaa", "aaaaaaaa", "aaaa/", "b", "c"], 4);
        let texts = (0..30).map(|id| match id % 3 {
            0 => format!("*{}*{}*", literal(), literal()),
            1 => format!("{}*{}*{}", literal(), literal(), literal()),
            _ => format!("path:**/*{}/**/{}*/**", literal(), literal()),
        });
        let fixture = Fixture::full(texts);
        for _ in 0..50 {
            let channel = random_text(&mut rng, &[&"a".repeat(90), "aaaaaaaa", "aaaa/", "b", "c"], 10);
            let expected = fixture.scan(0..30, &channel);
            assert_eq!(fixture.find(&channel), expected, "{channel}");
            matches += expected.len();
        }
    }
    assert!(matches > 1000, "{matches}");
}

#[test]
fn a_literal_is_found_at_every_offset_of_a_long_channel() {
    let literals = (1..=20).map(|len| &"0123456789ABCDEFGHIJ"[..len]);
    let fixture = Fixture::full(literals.map(|literal| format!("*{literal}*")));
    for offset in 0..200 {
        assert_eq!(fixture.find(&format!("{}0123456789ABCDEFGHIJ", "-".repeat(offset))).len(), 20, "{offset}");
    }
}

#[test]
fn a_channel_is_tried_against_few_of_many_patterns() {
    let shapes = [
        ("sensor.N.*", "sensor.N.x"),
        ("*.N.temp", "x.N.temp"),
        ("*.N.*", "x.N.y"),
        ("site.*.N.*.temp", "site.x.N.y.temp"),
        ("*.shared.*.N.*", "x.shared.y.N.z"),
        ("*a.long.part.that.all.have.N.and.more*", "xa.long.part.that.all.have.N.and.more"),
        ("a.R.*.C.b", "a.R.x.C.b"),
        ("path:sensor/N/*", "sensor/N/x"),
        ("path:**/N/temp", "x/N/temp"),
        ("path:**/N/**", "N/y"),
        ("path:{aN,bN}/*.{png,jpg}", "bN/x.jpg"),
    ];
    for (pattern, channel) in shapes {
        let fill = |text: &str, n: usize| {
            text.replace('N', &n.to_string()).replace('R', &(n / 50).to_string()).replace('C', &(n % 50).to_string())
        };
        let fixture = Fixture::full((0..2500).map(|n| fill(pattern, n)));
        for n in [0, 17, 1234, 2499] {
            fixture.reads();
            assert_eq!(fixture.find(&fill(channel, n)), [n], "{pattern}");
            assert!(fixture.reads() <= 2, "{pattern}");
        }
    }
}

/// Writes a digit of a pattern's number, or the same of a channel that only that pattern matches.
type Spelling = fn(u8) -> (String, String);

const SPELLINGS: [Spelling; 7] = [
    |digit| (format!("[{}{}]", char::from(b'A' + digit), char::from(b'a' + digit)), char::from(b'a' + digit).into()),
    |digit| {
        (
            format!("[{}-{}]", char::from(b'a' + 2 * digit), char::from(b'b' + 2 * digit)),
            char::from(b'b' + 2 * digit).into(),
        )
    },
    |digit| (format!("[^{}]", "0123456789".replace(char::from(b'0' + digit), "")), digit.to_string()),
    |digit| (format!("[{digit}x-z]"), digit.to_string()),
    |digit| (format!("x{}", "?".repeat(digit.into())), format!("x{}", "-".repeat(digit.into()))),
    |digit| {
        let mask = |filler: &str| format!("{}x{}", filler.repeat(digit.into()), filler.repeat(9 - usize::from(digit)));
        (mask("?"), mask("-"))
    },
    |digit| (format!("?{digit}"), format!("-{digit}")),
];

#[test]
fn patterns_that_differ_in_classes_or_gaps_are_told_apart_in_few_steps() {
    let frames = [
        ("user:N:*", "user:N:inbox"),
        ("N", "N"),
        ("*:N", "inbox:N"),
        ("*:N:*", "user:N:inbox"),
        ("[^a]*:N:*[^b]", "user:N:inbox"),
        ("path:user/N/*", "user/N/café"),
        ("path:**/N", "café/N"),
        ("path:**/N/**", "café/N/inbox"),
    ];
    for spell in SPELLINGS {
        let spelt = |n: usize| -> (String, String) { format!("{n:03}").bytes().map(|it| spell(it - b'0')).unzip() };
        for (pattern, channel) in frames {
            let fixture = Fixture::full((0..1000).map(|n| pattern.replace('N', &spelt(n).0)));
            for n in [0, 17, 555, 999] {
                fixture.reads();
                let (found, steps) = fixture.find_and_count_steps(&channel.replace('N', &spelt(n).1));
                let reads = fixture.reads();
                assert!(found.contains(&n), "{}", fixture.items[n].text);
                assert!(reads <= found.len() + 12 && steps < 1000, "{}: {reads}, {steps}", fixture.items[n].text);
            }
        }
    }
}

#[test]
fn classes_beyond_ascii_are_told_apart_in_path_patterns() {
    let letter = |first: char, n: usize| (first..).nth(n).unwrap();
    let class = |n: usize| format!("[{}{}]", letter('А', n), letter('а', n));
    let fixture = Fixture::full((0..900).map(|n| format!("path:*/{}{}", class(n / 30), class(n % 30))));
    fixture.reads();
    assert_eq!(fixture.find("город/Вб"), [61]);
    assert_eq!(fixture.reads(), 1);
}

#[test]
fn a_channel_that_no_class_accepts_is_refused_at_once() {
    let letter = |n: usize| char::from(b'a' + (n % 25) as u8);
    let fixture = Fixture::full((0..5000).map(|n| format!("k:[{}{}{}]", letter(n), letter(n / 25), letter(n / 625))));
    let (found, steps) = fixture.find_and_count_steps("k:z");
    assert!(found.is_empty() && steps < 10, "{steps}");
}

#[test]
fn a_search_of_the_longest_channel_keeps_to_its_allowance() {
    for unit in ["a", "*a", "[ab]", "?a"] {
        let body = unit.repeat(4000 / unit.len());
        let fixture = Fixture::full(["b*", "c*", "c*c", "*d"].map(|last| format!("*{body}{last}")));
        let (found, steps) = fixture.find_and_count_steps(&format!("{}c", "a".repeat(65_535)));
        assert_eq!(found, [1], "{unit}");
        assert!(steps < 1_200_000, "{unit}: {steps}");
    }
}

#[test]
fn long_patterns_with_many_alternatives_are_keyed_by_their_ends() {
    let text = |n: usize| format!("path:{}/{}{n}", "{a,b}".repeat(8), "[0a]/".repeat(800));
    let mut fixture = Fixture::full((0..3).map(text));
    assert!(fixture.heap_bytes() < 1 << 20, "{}", fixture.heap_bytes());
    fixture.reads();
    assert_eq!(fixture.find(&format!("abababab/{}1", "a/".repeat(800))), [1]);
    assert_eq!(fixture.reads(), 1);
}

#[test]
fn the_index_lets_through_all_that_a_class_accepts() {
    let mut rng = fastrand::Rng::with_seed(10);
    let mut matches = 0;
    for round in 0..200 {
        let mut range = || {
            let low = rng.char('^'..'\u{180}');
            format!("{low}-{}", rng.char(low..'\u{200}'))
        };
        let class = format!("[{}0-4{}{}]", ["", "^"][round % 2], range(), range());
        let texts = ["", "", "path:", "path:"].map(|kind| format!("{kind}{class}*"));
        let fixture = Fixture::full(texts);
        for channel in ('0'..'\u{220}').skip(round % 5).step_by(5).map(String::from) {
            let expected = fixture.scan(0..4, &channel);
            assert_eq!(fixture.find(&channel), expected, "{class} on {channel}");
            matches += expected.len();
        }
    }
    assert!(matches > 10_000, "{matches}");
}

#[test]
fn patterns_with_the_same_keys_come_and_go_without_being_reread() {
    for literal in ["", "same."] {
        let spelling = |n: usize| format!("{n:b}").replace('0', "x").replace('1', "y");
        let fixture = Fixture::full((0..5000).map(|n| format!("{literal}[xy{}]", spelling(n))));
        assert!(fixture.reads() < 3 * 5000);
        assert_eq!(fixture.find(&format!("{literal}x")).len(), 5000);
        fixture.reads();
        (1..5000).for_each(|id| fixture.remove(id));
        assert!(fixture.reads() < 5000);
        assert_eq!(fixture.find(&format!("{literal}x")), [0]);
    }
}

#[test]
fn memory_is_given_back_as_patterns_leave() {
    let mut fixture = Fixture::full((0..10_000).map(|n| format!("path:{n}/*.{{png,jpg}}")));
    assert!(fixture.heap_bytes() <= 40 * 10_000);
    (100..10_000).for_each(|id| fixture.remove(id));
    assert!(fixture.heap_bytes() <= 60 * 100);
}

#[test]
fn the_deepest_patterns_need_no_deep_stack() {
    let work = || {
        let fixture = Fixture::full(["b", "c"].map(|last| format!("{}{last}*", "*a".repeat(2047))));
        assert_eq!(fixture.find(&format!("{}c", "a".repeat(2100))), [1]);
    };
    std::thread::Builder::new().stack_size(64 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_channel_that_repeats_a_literal_finds_each_pattern_once() {
    let fixture = Fixture::full(["*a*", "*aa*", "*a*a*", "*a*b*", "path:{*a*,*aa*,**}"].map(String::from));
    assert_eq!(fixture.find(&"a".repeat(65_536)), [0, 1, 2, 4]);
}

#[test]
fn readers_find_every_lasting_pattern_once_while_others_come_and_go() {
    const LASTING: usize = 40;
    const POOL: usize = 400;
    let mut rng = fastrand::Rng::with_seed(5);
    let fixture = Fixture::new((0..POOL).map(|_| random_pattern(&mut rng)));
    (0..LASTING).for_each(|id| fixture.insert(id));
    let channels: Vec<_> = (0..200).map(|_| random_text(&mut rng, &LITERALS, 6)).collect();
    let possible: Vec<_> = channels.iter().map(|channel| fixture.scan(0..POOL, channel)).collect();
    let done = AtomicBool::new(false);
    let read = || {
        loop {
            for (channel, possible) in channels.iter().zip(&possible) {
                let found = fixture.find(channel);
                let expected: Vec<_> =
                    possible.iter().copied().filter(|id| *id < LASTING || found.contains(id)).collect();
                assert_eq!(found, expected, "{channel:?}");
            }
            if done.load(Relaxed) {
                break;
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(read);
        scope.spawn(read);
        let writer = scope.spawn(|| {
            let mut passing: Vec<_> = (LASTING..POOL).collect();
            for _ in 0..40 {
                passing.iter().for_each(|&id| fixture.insert(id));
                rng.shuffle(&mut passing);
                passing.iter().for_each(|&id| fixture.remove(id));
            }
        });
        let outcome = writer.join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

/// A pattern of `places` random wildcards and digits after `prefix`, and a channel that it matches.
fn overlapping(rng: &mut fastrand::Rng, prefix: &str, places: usize) -> (String, String) {
    const PARTS: [(&str, &str); 7] =
        [("0", "0"), ("1", "1"), ("?", "0"), ("?", "q"), ("[0-2]", "2"), ("[^0]", "A"), ("[1q-z]", "1")];
    let parts: Vec<_> = (0..places).map(|_| PARTS[rng.usize(..PARTS.len())]).collect();
    let end = [("", ""), ("", ""), ("*", ""), ("*x", "0x")][rng.usize(..4)];
    [(prefix, prefix)].into_iter().chain(parts).chain([end]).unzip()
}

#[test]
fn patterns_that_overlap_densely_are_found_as_by_a_scan_while_they_come_and_go() {
    let mut rng = fastrand::Rng::with_seed(11);
    let prefixes = ["", "", "", "the.prefix."];
    let (texts, channels): (Vec<_>, Vec<_>) =
        (0..4000).map(|n| overlapping(&mut rng, prefixes[n % 4], [12, 30, 40][n % 3])).unzip();
    let (fixture, mut present) = (Fixture::new(texts), BTreeSet::new());
    for step in 0..12_000 {
        let id = if step < 4000 { step } else { rng.usize(..4000) };
        fixture.toggle(id, &mut present);
        if step % 200 == 0 {
            for channel in [&channels[id][..], &channels[id][..rng.usize(..12)]] {
                assert_eq!(fixture.find(channel), fixture.scan(present.iter().copied(), channel), "{channel}");
            }
        }
    }
    assert!(!fixture.index.sieve.is_empty());
    present.iter().for_each(|&id| assert!(fixture.find(&channels[id]).contains(&id), "{}", channels[id]));
    present.into_iter().for_each(|id| fixture.remove(id));
    assert!(fixture.index.sieve.is_empty());
}

#[test]
fn a_channel_is_tried_against_few_of_many_patterns_that_overlap() {
    let mut rng = fastrand::Rng::with_seed(12);
    // The second kind is alike in all the places that the sieve would test.
    for (prefix, most_steps) in [(String::new(), 1000), (format!("????{}", "-".repeat(40)), usize::MAX)] {
        let (texts, channels): (Vec<_>, Vec<_>) = (0..5000).map(|_| overlapping(&mut rng, &prefix, 40)).unzip();
        let fixture = Fixture::full(texts);
        for id in (0..5000).step_by(250) {
            fixture.reads();
            let (found, steps) = fixture.find_and_count_steps(&channels[id]);
            assert!(found.contains(&id) && steps < most_steps, "{steps}");
            assert!(fixture.reads() < 500, "{prefix}");
        }
    }
}
