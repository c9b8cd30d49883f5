//! Chooses when garbage is collected. A collection fences every thread, which would also do the work of the
//! teardown's own fences and hide the loss of one. So only the models that are about freeing collect at once.

use std::cell::Cell;

std::thread_local! {
    static BATCH_BYTES: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Has the calling test free each value at the first moment that the protocol allows.
pub(crate) fn collect_at_once(yes: bool) {
    BATCH_BYTES.set(if yes { 0 } else { usize::MAX });
}

pub(crate) fn garbage_batch_bytes() -> usize {
    BATCH_BYTES.get()
}
