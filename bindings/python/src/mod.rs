//! `libpubsub._native`: what the Python package cannot do, or cannot do fast, in Python.
//!
//! The package decides lifetimes and owns the threads and event loops. No thread that Python did not
//! start ever attaches to the interpreter here, so nobody else waits for it.

mod args;
mod backlog;
mod broker;
mod callback;
mod errors;
mod handle;
mod link;
mod message;
mod object;
mod options;
mod reader;
#[cfg(feature = "server")]
mod server;
mod subscriber;
mod thread;
mod waker;
mod watchers;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("CLOSE_TIMEOUT", crate::ConnectOptions::new().close_timeout.as_secs_f64())?;
    module.add("Message", message::class(module.py())?)?;
    module.add_class::<backlog::Backlog>()?;
    module.add_class::<broker::BaseBroker>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<link::Answer>()?;
    module.add_class::<reader::Reader>()?;
    #[cfg(feature = "server")]
    module.add_class::<server::Server>()?;
    module.add_class::<subscriber::BaseSubscriber>()?;
    module.add_class::<waker::LoopWaker>()?;
    module.add_function(wrap_pyfunction!(link::connect, module)?)?;
    module.add_function(wrap_pyfunction!(message::new_message, module)?)?;
    module.add_function(wrap_pyfunction!(thread::in_callback, module)?)?;
    module.add_function(wrap_pyfunction!(thread::set_main_thread, module)?)?;
    errors::init(module.py())
}
