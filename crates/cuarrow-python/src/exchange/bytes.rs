//! Batches as Arrow IPC bytes: behind a CUDA IPC handle, for `cuarrow.handle`, and on the host, for `cuarrow.ray`.

use cuarrow::Result;
use cuarrow::column::{IpcReader, IpcWriter};
use cuarrow::ipc::handle::{self, Handle};
use cuarrow::memory::Direct;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::{Any, with_table};
use crate::batch::RecordBatch;
use crate::closable::Closable;
use crate::device::ExecContext;
use crate::error::Raises;
use crate::place::{context, context_and_output};
use crate::plugin::metered;
use crate::resources::Resource;
use crate::types::schema_from;
use crate::waiting::{detached, wait_for_inputs};

/// Batches behind a CUDA IPC handle. Keep this open until every process that has opened the handle has dropped its batches.
#[pyclass(module = "cuarrow.handle", frozen)]
pub struct Export {
    export: Closable<handle::Export>,
    /// The handle, as `pyarrow.cuda.IpcMemHandle.from_buffer` takes it.
    #[pyo3(get)]
    handle: Vec<u8>,
}

#[pymethods]
impl Export {
    /// Frees the exported memory.
    fn close(&self, py: Python<'_>) {
        self.export.close(py);
    }

    fn __repr__(&self) -> String {
        self.export.repr(format_args!("cuarrow.handle.Export with a handle of {} bytes", self.handle.len()))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}

/// If `omits_schema`, `batches` is one batch, which gets no schema before it.
#[pyfunction]
pub fn export_handle(
    batches: Any<'_, '_>,
    schema: Option<Any<'_, '_>>,
    omits_schema: bool,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<Export> {
    let py = batches.py();
    let export = with_table(batches, schema, |schema, batches| {
        detached(py, || {
            let ctx = context(batches.iter().find_map(|batch| batch.device()), ctx, out)?;
            let out = out.map_or_else(|| metered(&Direct::new(ctx.device())), |out| out.0.clone());
            wait_for_inputs(ctx.stream(), &batches)?;
            match &batches[..] {
                [batch] if omits_schema => handle::export_batch(batch, &ctx, &out),
                _ if omits_schema => Err(crate::error::invalid("export_batch takes one batch")),
                _ => handle::export(&schema, &batches, &ctx, &out),
            }
        })
    })?;
    Ok(Export { handle: export.handle().to_bytes(), export: Closable::new(export, "export") })
}

fn batches(reader: IpcReader<'_>) -> Result<Vec<RecordBatch>> {
    reader.map(|batch| batch.map(RecordBatch)).collect()
}

#[pyfunction]
pub fn open_handle(
    py: Python<'_>,
    handle: &[u8],
    schema: Option<Any<'_, '_>>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<Vec<RecordBatch>> {
    let builder = schema
        .map(schema_from)
        .transpose()?
        .into_iter()
        .fold(IpcReader::builder(), |builder, schema| builder.schema(schema));
    detached(py, || {
        let (ctx, out) = context_and_output(None, ctx, out)?;
        // SAFETY: `cuarrow.handle.open` asks its caller to vouch for the handle and its exporter.
        batches(builder.read_buffer(
            unsafe { Handle::from_bytes(handle)?.open(ctx.device()) }?,
            &ctx,
            &out,
        )?)
    })
}

#[pyfunction]
pub fn write_ipc(py: Python<'_>, batch: &RecordBatch) -> Raises<Vec<u8>> {
    detached(py, || {
        let mut writer = IpcWriter::stream(Vec::new(), batch.0.schema(), Default::default())?;
        writer.write(&batch.0, &context(batch.0.device(), None, None)?)?;
        writer.finish()
    })
}

#[pyfunction]
pub fn read_ipc(
    py: Python<'_>,
    bytes: PyBackedBytes,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<Vec<RecordBatch>> {
    detached(py, || {
        context_and_output(None, ctx, out)
            .and_then(|(ctx, out)| batches(IpcReader::builder().read(&bytes[..], &ctx, &out)?))
    })
}
