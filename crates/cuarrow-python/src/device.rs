//! Devices, streams and contexts.

use std::ptr;

use cuarrow::memory as core;
use cuarrow::memory::foreign::find_own_stream;
use pyo3::prelude::*;

use crate::error::{Raises, unsupported};
use crate::place::{self, default_device};
use crate::resources::Resource;
use crate::waiting::{detached, wait_for_stream};

/// A GPU, or the host, which runs the same API on ordinary memory.
///
/// Its name is "cuda:N", "host", or "auto" for cuda:0 if that works and otherwise the host. With no name it is the
/// default device: that of `CUARROW_DEVICE`, or "auto".
#[pyclass(module = "cuarrow", frozen, eq)]
#[derive(PartialEq)]
pub struct Device(pub core::Device);

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (name=None))]
    fn new(py: Python<'_>, name: Option<&str>) -> Raises<Self> {
        detached(py, || name.map_or_else(default_device, str::parse)).map(Self)
    }

    /// Returns cuda:0 if that works, and otherwise the host.
    #[staticmethod]
    fn detect(py: Python<'_>) -> Self {
        Self(py.detach(core::Device::detect))
    }

    /// Returns the host device, which needs no GPU.
    #[staticmethod]
    fn host() -> Self {
        Self(core::Device::host())
    }

    /// Returns the GPU with this ordinal. This never falls back to the host.
    #[staticmethod]
    fn cuda(py: Python<'_>, ordinal: usize) -> Raises<Self> {
        detached(py, || core::Device::cuda(ordinal)).map(Self)
    }

    /// The CUDA ordinal, or None for the host.
    #[getter]
    fn cuda_ordinal(&self) -> Option<usize> {
        self.0.cuda_ordinal()
    }

    /// The GPU's model name.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The 16 bytes that identify the device across processes.
    #[getter]
    fn uuid(&self) -> [u8; 16] {
        self.0.uuid()
    }

    /// The size of its memory, in bytes. On the host, this is the container's memory limit, if there is a lower one.
    #[getter]
    fn total_memory(&self) -> usize {
        self.0.total_memory()
    }

    /// Returns how many bytes of the device's memory no process is using.
    fn free_memory(&self) -> Raises<usize> {
        Ok(self.0.free_memory()?)
    }

    fn __hash__(&self) -> usize {
        self.0.cuda_ordinal().map_or(0, |ordinal| ordinal + 1)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Device('{}')", self.0)
    }
}

/// The device that was given, or the default one.
pub fn device_or_default(device: Option<&Device>) -> cuarrow::Result<core::Device> {
    device.map_or_else(default_device, |device| Ok(device.0.clone()))
}

/// A sequence of work on a device, which runs in order, while the CPU goes on.
#[pyclass(module = "cuarrow", frozen, eq)]
#[derive(PartialEq)]
pub struct Stream(pub core::Stream);

#[pymethods]
impl Stream {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(py: Python<'_>, device: Option<&Device>) -> Raises<Self> {
        detached(py, || core::Stream::new(&device_or_default(device)?)).map(Self)
    }

    /// Uses another library's `CUstream`, which must be valid for as long as `owner` is kept. Zero is the legacy stream.
    #[staticmethod]
    #[pyo3(signature = (raw, owner, device=None))]
    fn from_raw(py: Python<'_>, raw: usize, owner: Py<PyAny>, device: Option<&Device>) -> Raises<Self> {
        // SAFETY: Python's protocols pass streams as integers, for which the caller vouches.
        detached(py, || unsafe { stream_at(&device_or_default(device)?, raw, owner) }).map(Self)
    }

    /// The `CUstream`, or None on the host device.
    #[getter]
    fn raw(&self) -> Option<usize> {
        raw(&self.0)
    }

    /// The device that runs the stream's work.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// Waits for the work queued so far.
    fn synchronize(&self, py: Python<'_>) -> Raises<()> {
        detached(py, || wait_for_stream(&self.0))
    }

    /// Makes later work wait for the work queued on `other` so far. The CPU does not wait.
    fn wait(&self, other: &Self) -> Raises<()> {
        Ok(self.0.wait(&other.0.record()?)?)
    }

    /// Fails if the stream is being captured into a CUDA graph.
    fn _check_not_capturing(&self) -> Raises<()> {
        Ok(self.0.check_not_capturing()?)
    }

    fn __hash__(&self) -> usize {
        self.raw().unwrap_or(0)
    }

    fn __cuda_stream__(&self) -> Raises<(u8, usize)> {
        Ok((0, self.raw().ok_or_else(|| unsupported("the host device has no raw streams"))?))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// The stream that another library names. It may be one of ours, which that library's object does not keep alive.
///
/// # Safety
///
/// If it is not ours, as [`core::Stream::from_raw`].
pub unsafe fn stream_at(
    device: &core::Device,
    raw: usize,
    owner: impl Send + Sync + 'static,
) -> cuarrow::Result<core::Stream> {
    match find_own_stream(raw).filter(|own| own.device() == device) {
        Some(own) => Ok(own),
        // SAFETY: the caller's promise.
        None => unsafe { core::Stream::from_raw(device, ptr::with_exposed_provenance_mut(raw), owner) },
    }
}

pub fn raw(stream: &core::Stream) -> Option<usize> {
    stream.as_raw().map(|raw| raw.expose_provenance())
}

/// A stream, a resource for temporaries, and pinned memory for staging copies. By default, these are a new stream, the
/// device's default resource and a shared `PinnedPool`.
#[pyclass(module = "cuarrow", frozen)]
#[derive(Clone)]
pub struct ExecContext(pub core::ExecContext);

#[pymethods]
impl ExecContext {
    #[new]
    #[pyo3(signature = (device=None, *, stream=None, temp=None, staging=None))]
    fn new(
        py: Python<'_>,
        device: Option<&Device>,
        stream: Option<&Stream>,
        temp: Option<&Resource>,
        staging: Option<&Resource>,
    ) -> Raises<Self> {
        let named = device
            .map(|device| &device.0)
            .or(stream.map(|stream| stream.0.device()))
            .or(temp.or(staging).map(|resource| resource.0.device()));
        let build = || {
            let builder = core::ExecContext::builder(&named.cloned().map_or_else(default_device, Ok)?);
            let builder = stream.iter().fold(builder, |builder, stream| builder.stream(&stream.0));
            let builder = staging.iter().fold(builder, |builder, staging| builder.staging(&staging.0));
            match temp {
                Some(temp) => builder.temp(&temp.0).build(),
                None => place::metered(builder.build()?),
            }
        };
        detached(py, build).map(Self)
    }

    /// Returns the context that this thread's calls use when they are given none.
    #[staticmethod]
    #[pyo3(signature = (device=None))]
    fn for_thread(py: Python<'_>, device: Option<&Device>) -> Raises<Self> {
        place::context_for(py, device, None, None)
    }

    /// The device of the stream and the resource.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// The stream on which work is queued.
    #[getter]
    fn stream(&self) -> Stream {
        Stream(self.0.stream().clone())
    }

    /// The resource for memory that does not outlast a call.
    #[getter]
    fn temp(&self) -> Resource {
        Resource(self.0.temp().clone())
    }

    /// The pinned memory through which uploads and downloads pass.
    #[getter]
    fn staging(&self) -> Resource {
        Resource(self.0.staging().clone())
    }

    /// Waits for the work queued so far.
    fn synchronize(&self, py: Python<'_>) -> Raises<()> {
        detached(py, || wait_for_stream(self.0.stream()))
    }

    /// Waits for the work queued so far on every stream that cuarrow has made or been given.
    #[staticmethod]
    #[pyo3(signature = (device=None))]
    fn synchronize_all(py: Python<'_>, device: Option<&Device>) -> Raises<()> {
        detached(py, || core::ExecContext::synchronize_all(&device_or_default(device)?))
    }

    fn __repr__(&self) -> String {
        format!("ExecContext({:?})", self.0.stream())
    }
}
