//! Serving a broker over Redis's protocol.

use pyo3::prelude::*;

use super::args::{Bytes, duration};
use super::errors::OrRaise;
use super::handle::Handle;
use crate::ffi::bridge;
use crate::{ListenOptions, ServerTotals};

/// The package closes it: dropping an open one would wait with the GIL held.
#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Server(bridge::Server);

#[pymethods]
impl Server {
    #[new]
    fn new(
        py: Python<'_>,
        handle: &Handle,
        address: &str,
        password: Option<&Bound<'_, PyAny>>,
        limits: [usize; 4],
        auth_timeout: f64,
    ) -> PyResult<Self> {
        let [connections, bytes, frame_bytes, subscriptions] = limits;
        let mut options = ListenOptions::new().max_connections(connections).max_bytes(bytes);
        options = options.max_frame_bytes(frame_bytes).max_subscriptions(subscriptions);
        options = options.auth_timeout(duration(auth_timeout));
        if let Some(password) = password {
            options = options.password(Bytes::name(password, "password")?.get());
        }
        let broker = handle.broker(py)?;
        py.detach(move || broker.listen(address, &options)).map(Self).or_raise(py)
    }

    fn port(&self) -> Option<u16> {
        self.0.port()
    }

    fn totals(&self, py: Python<'_>) -> PyResult<[u64; 4]> {
        let ServerTotals { connections, accepted, refused, overflowed } = self.0.totals().or_raise(py)?;
        Ok([connections, accepted, refused, overflowed])
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
