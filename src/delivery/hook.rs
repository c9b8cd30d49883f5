//! Where a broker sends the failures that no caller can be told of.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::ground::Lock;
use crate::sys::warn;
use crate::{Failure, Message};

pub(crate) type Hook = Arc<dyn Fn(&Failure, Option<&Message>) + Send + Sync>;

#[derive(Default)]
pub(crate) struct ErrorHook(Lock<Option<Hook>>);

impl ErrorHook {
    /// The old hook is dropped once its running calls have returned.
    pub fn set(&self, hook: Option<Hook>) {
        let old = std::mem::replace(&mut *self.0.lock(), hook);
        drop(old);
    }

    #[cfg(any(feature = "redis", feature = "server"))]
    pub fn is_set(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn report(&self, failure: &Failure, message: Option<&Message>) {
        let hook = self.0.lock().clone();
        match hook {
            // The panic has been printed, and there is nobody further to tell.
            Some(hook) => drop(catch_unwind(AssertUnwindSafe(move || hook(failure, message)))),
            None => match message {
                Some(message) => warn(format_args!("a callback failed on {}: {failure}", quoted(message.channel()))),
                None => warn(format_args!("{failure}")),
            },
        }
    }
}

/// The start of a name, safe to put in a line of text.
pub(crate) fn quoted(name: &[u8]) -> String {
    const SHOWN: usize = 80;
    let rest = if name.len() > SHOWN { "..." } else { "" };
    format!("\"{}\"{rest}", name[..name.len().min(SHOWN)].escape_ascii())
}
