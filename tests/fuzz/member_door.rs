//! The fuzzer's way to take from a bus's lines. It is compiled into `broker::group` under `cfg(fuzzing)` only.

use super::{Purpose, Supply, Want};
use crate::Client;

impl Client {
    /// Has this member of a group look at the lines of `supply` for each purpose. Returns the bytes that it has taken.
    pub(crate) fn fuzzed_take(&self, supply: &dyn Supply) -> Vec<u8> {
        let (mut last, mut bytes) = (Default::default(), Vec::new());
        for purpose in [Purpose::Peek, Purpose::Count, Purpose::ShowProgress, Purpose::Take] {
            let taken = supply.take(&mut Want::new(self.broker(), self.state(), &mut last, purpose));
            for record in taken.iter().flat_map(|records| records.iter()) {
                bytes.extend(record.envelope.channel.iter().chain(record.envelope.data));
            }
        }
        bytes
    }
}
