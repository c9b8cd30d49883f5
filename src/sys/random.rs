//! Names that nobody else has, or can guess.

use std::io;

pub(crate) fn random_word() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom::getrandom(&mut bytes).map_err(|cause| io::Error::other(format!("no random numbers: {cause}")))?;
    Ok(u64::from_ne_bytes(bytes))
}
