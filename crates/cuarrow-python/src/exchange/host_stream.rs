//! What `Receiver.to_host` returns.

use std::sync::Arc;

use cuarrow::Result;
use cuarrow::arrow::array::{Array, StructArray};
use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::arrow::ffi::FFI_ArrowArray;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::column::ffi::{ArrowArrayStream, field_of};
use cuarrow::column::parts::Downloader;
use cuarrow::memory::ExecContext;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::Any;
use crate::capsules::schema_capsule;
use crate::error::{Raises, invalid};
use crate::requested;
use crate::types::{Schema, describe_columns};

type Batches = Box<dyn Iterator<Item = Result<DeviceRecordBatch>> + Send>;

const SPENT: &str = "the stream has been read already: it can be read only once";

/// Batches that are downloaded as they are read. Pass it to `pyarrow.table`, `polars.DataFrame`, a DuckDB query or the like.
///
/// It can be read once.
#[pyclass(module = "cuarrow", frozen)]
pub struct HostStream {
    /// The first export to ask for a batch takes them all. DuckDB makes others, only for their schema.
    batches: Arc<Mutex<Option<Batches>>>,
    schema: SchemaRef,
    ctx: ExecContext,
}

impl HostStream {
    pub fn new(schema: SchemaRef, batches: Batches, ctx: ExecContext) -> Self {
        Self { batches: Arc::new(Mutex::new(Some(batches))), schema, ctx }
    }
}

#[pymethods]
impl HostStream {
    /// The schema of every batch.
    #[getter]
    fn schema(&self) -> Schema {
        Schema(self.schema.clone())
    }

    fn __repr__(&self) -> String {
        let state = if self.batches.lock().is_none() { ", already read" } else { "" };
        format!("<cuarrow.HostStream of {}{state}>", describe_columns(&self.schema))
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &field_of(&self.schema))
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Any<'_, 'py>>,
    ) -> Raises<Bound<'py, PyCapsule>> {
        // The stream keeps its own types, as the interface allows.
        requested::differs(&field_of(&self.schema), requested_schema)?;
        if self.batches.lock().is_none() {
            return Err(invalid(SPENT).into());
        }
        let (shared, ctx, mut own, mut downloader) =
            (self.batches.clone(), self.ctx.clone(), None, Downloader::default());
        let next = move || {
            own = own.take().or_else(|| shared.lock().take());
            let Some(batch) = own.as_mut().ok_or_else(|| invalid(SPENT))?.next().transpose()? else {
                downloader = Downloader::default();
                return Ok(None);
            };
            Ok(Some(FFI_ArrowArray::new(&StructArray::from(downloader.download(&batch, &ctx)?).to_data())))
        };
        Ok(PyCapsule::new_with_value(
            py,
            ArrowArrayStream::from_fn(field_of(&self.schema), next),
            c"arrow_array_stream",
        )?)
    }
}
