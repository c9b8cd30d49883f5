//! Serving a broker over Redis's protocol.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::errors::OrRaise;
use super::handle::Handle;
use super::options;
use crate::ServerTotals;
use crate::ffi::bridge;

/// The package closes it: dropping an open one would wait with the GIL held.
#[pyclass(frozen, module = "libpubsub._native")]
pub(super) struct Server(bridge::Server);

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python<'_>, handle: &Handle, address: &str, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (broker, options) = (handle.broker(py)?, options::listen(options)?);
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
