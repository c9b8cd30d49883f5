//! Slow and plain matchers, for the tests and the fuzzers. They share no code with the real ones.

/// Tracks every prefix of `text` that the steps so far can match. A `None` step is a wildcard for
/// any run of items; another takes one item that `accepts`.
fn reaches_end<S, T>(steps: impl Iterator<Item = Option<S>>, text: &[T], accepts: impl Fn(&S, &T) -> bool) -> bool {
    let mut reached = vec![0];
    for step in steps {
        reached = match step {
            None => reached.first().map_or_else(Vec::new, |&first| (first..=text.len()).collect()),
            Some(step) => {
                let takes = |&at: &usize| text.get(at).is_some_and(|item| accepts(&step, item));
                reached.into_iter().filter(takes).map(|at| at + 1).collect()
            }
        };
    }
    reached.last() == Some(&text.len())
}

#[derive(Clone, PartialEq)]
struct Set<T> {
    negated: bool,
    ranges: Vec<(T, T)>,
}

impl<T: Ord + Copy> Set<T> {
    const ANY: Self = Set { negated: true, ranges: Vec::new() };

    fn only(item: T) -> Self {
        Set { negated: false, ranges: vec![(item, item)] }
    }

    fn has(&self, item: &T) -> bool {
        self.ranges.iter().any(|(low, high)| low <= item && item <= high) != self.negated
    }
}

/// Whether a Redis pattern matches.
pub fn redis(pattern: &[u8], channel: &[u8]) -> bool {
    let mut rest = pattern;
    let steps = std::iter::from_fn(|| {
        Some(match *rest.split_off_first()? {
            b'*' => None,
            b'?' => Some(Set::ANY),
            b'[' => Some(redis_class(&mut rest)),
            b'\\' => Some(Set::only(*rest.split_off_first().unwrap_or(&b'\\'))),
            byte => Some(Set::only(byte)),
        })
    });
    reaches_end(steps, channel, Set::has) && (pattern.is_empty() || !channel.is_empty())
}

fn redis_class(rest: &mut &[u8]) -> Set<u8> {
    let mut set = Set { negated: rest.starts_with(b"^"), ranges: Vec::new() };
    *rest = &rest[usize::from(set.negated)..];
    while let Some(&first) = rest.split_off_first().filter(|&&first| first != b']') {
        let (range, used) = match (first, *rest) {
            (b'\\', &[byte, ..]) => ((byte, byte), 1),
            (_, &[b'-', last, ..]) => ((first.min(last), first.max(last)), 2),
            _ => ((first, first), 0),
        };
        set.ranges.push(range);
        *rest = &rest[used..];
    }
    set
}

#[derive(Clone, PartialEq)]
enum Part {
    Star,
    Slash,
    One(Set<char>),
    Open,
    Comma,
    Close,
}

/// A path pattern, as its brace-free alternatives.
pub struct Path(Vec<Vec<Part>>);

impl Path {
    /// `None` for a pattern that must be refused.
    pub fn new(pattern: &[u8]) -> Option<Path> {
        let chars: Vec<_> = str::from_utf8(pattern).ok().filter(|text| text.len() <= 4096)?.chars().collect();
        let whole = path_parts(&chars)?;
        // References, because each of up to 2,000 braces copies every alternative.
        let (mut plain, mut braced) = (Vec::new(), vec![Vec::from_iter(&whole)]);
        while let Some(parts) = braced.pop() {
            let Some(open) = parts.iter().position(|&part| *part == Part::Open) else {
                plain.push(parts.into_iter().cloned().collect());
                continue;
            };
            let (mut cuts, mut depth) = (vec![open], 0);
            for (at, &part) in parts.iter().enumerate().skip(open) {
                depth += i32::from(*part == Part::Open) - i32::from(*part == Part::Close);
                if depth == 0 || (depth == 1 && *part == Part::Comma) {
                    cuts.push(at);
                }
                if depth == 0 {
                    break;
                }
            }
            if plain.len() + braced.len() + cuts.len() - 1 > 256 {
                return None;
            }
            let after = &parts[cuts[cuts.len() - 1] + 1..];
            braced.extend(cuts.windows(2).map(|cut| [&parts[..open], &parts[cut[0] + 1..cut[1]], after].concat()));
        }
        Some(Path(plain))
    }

    pub fn matches(&self, channel: &[u8]) -> bool {
        let Ok(channel) = str::from_utf8(channel) else {
            return false;
        };
        let levels: Vec<Vec<char>> = channel.split('/').map(|level| level.chars().collect()).collect();
        self.0.iter().any(|parts| {
            let steps = parts.split(|part| *part == Part::Slash);
            let steps = steps.map(|level| (level != [Part::Star, Part::Star]).then_some(level));
            reaches_end(steps, &levels, |parts, level| {
                let steps = parts.iter().map(|part| if let Part::One(set) = part { Some(set) } else { None });
                reaches_end(steps, level, |set, next| set.has(next))
            })
        })
    }
}

fn path_parts(mut rest: &[char]) -> Option<Vec<Part>> {
    let (mut parts, mut depth) = (Vec::new(), 0_usize);
    while let Some(&next) = rest.split_off_first() {
        parts.push(match next {
            '*' => Part::Star,
            '?' => Part::One(Set::ANY),
            '[' => Part::One(path_class(&mut rest)?),
            '{' => {
                depth += 1;
                Part::Open
            }
            ',' if depth > 0 => Part::Comma,
            '}' => {
                depth = depth.checked_sub(1)?;
                Part::Close
            }
            _ => match literal(next, &mut rest)? {
                '/' => Part::Slash,
                other => Part::One(Set::only(other)),
            },
        });
    }
    (depth == 0).then_some(parts)
}

fn path_class(rest: &mut &[char]) -> Option<Set<char>> {
    let mut set = Set { negated: matches!(rest.first(), Some('!' | '^')), ranges: Vec::new() };
    *rest = &rest[usize::from(set.negated)..];
    loop {
        let low = match *rest.split_off_first()? {
            ']' if !set.ranges.is_empty() => return Some(set),
            next => literal(next, rest)?,
        };
        let high = match **rest {
            ['-', end, ..] if end != ']' => {
                *rest = &rest[2..];
                literal(end, rest).filter(|&high| low <= high)?
            }
            _ => low,
        };
        set.ranges.push((low, high));
    }
}

fn literal(next: char, rest: &mut &[char]) -> Option<char> {
    if next == '\\' { rest.split_off_first().copied() } else { Some(next) }
}

/// A path pattern as globset reads it, but that a last `**` may span no level.
pub fn globset(pattern: &str) -> impl Fn(&str) -> bool + use<> {
    let mut texts = vec![pattern, pattern.trim_end_matches("/**")];
    texts.dedup();
    let compile = |text| {
        let glob = globset::GlobBuilder::new(text).literal_separator(true).empty_alternates(true).build();
        glob.unwrap().compile_matcher()
    };
    let matchers: Vec<_> = texts.into_iter().map(compile).collect();
    move |channel| matchers.iter().any(|matcher| matcher.is_match(channel))
}
