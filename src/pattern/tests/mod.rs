mod glob;
mod index;
mod oracle;
mod path;

/// Joins up to `most` random picks from `parts`.
fn random_text(rng: &mut fastrand::Rng, parts: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| parts[rng.usize(..parts.len())]).collect()
}
