//! The spill store.

use std::path::PathBuf;

use cuarrow::column::parts::ColumnNames;
use cuarrow::{column as core, memory};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::arguments::column_names;
use crate::batch::RecordBatch;
use crate::device::ExecContext;
use crate::error::Raises;
use crate::exchange::batch_of;
use crate::interpreter::Any;
use crate::place::{context, output};
use crate::reports::SpillReport;
use crate::resources::Resource;
use crate::resources::pools::Pool;
use crate::size::Size;
use crate::types::Schema;
use crate::waiting::detached;

/// Holds batches that may leave the device when `pool` is full. The least recently used go first: to pinned host memory,
/// and from there to an unnamed file in `folder`, if there is one.
///
/// `host_limit` is the most host memory that it holds: by default "25%". With 0, batches go straight to the file.
///
/// Any allocation or reservation that finds the pool full makes the store spill. A batch stays where it is while you hold it,
/// or another process does.
#[pyclass(module = "cuarrow", frozen)]
pub struct SpillStore {
    pub store: core::SpillStore,
    /// The pool as Python's `out` gives it, which under pytest counts what passes.
    pub out: memory::Resource,
    /// The pool in which it makes room.
    #[pyo3(get)]
    pool: Py<Pool>,
}

#[pymethods]
impl SpillStore {
    #[new]
    #[pyo3(signature = (pool, *, host_limit=None, folder=None))]
    fn new(pool: Bound<'_, Pool>, host_limit: Option<Size>, folder: Option<PathBuf>) -> Raises<Self> {
        let builder = folder
            .into_iter()
            .fold(core::SpillStore::builder(&pool.get().0), core::SpillStoreBuilder::folder);
        let limit = |builder: core::SpillStoreBuilder, size: Size| {
            builder.host_limit(size.on(&memory::Device::host()))
        };
        let store = detached(pool.py(), || host_limit.into_iter().fold(builder, limit).build())?;
        Ok(Self { store, out: pool.as_super().get().0.clone(), pool: pool.unbind() })
    }

    /// Takes a batch that lies on the pool, without copying it. It can be spilled once you have dropped your own.
    fn put(this: Bound<'_, Self>, batch: Any<'_, '_>) -> Raises<Spillable> {
        let (store, batch) = (&this.get().store, batch_of(batch)?.get().0.clone());
        Ok(Spillable { batch: detached(this.py(), || store.put(batch))?, store: this.unbind() })
    }

    /// Spills now, until it has freed `size` of the device's memory, or else all that nobody holds. Returns the bytes freed.
    #[pyo3(signature = (size=None))]
    fn spill(&self, py: Python<'_>, size: Option<Size>) -> Raises<usize> {
        detached(py, || self.store.spill(size.map_or(usize::MAX, |size| size.of(&self.out))))
    }

    /// Gives back the host memory that is kept for reuse, and returns its size.
    fn trim(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || self.store.trim())
    }

    /// Returns how many batches and bytes are on the device, in host memory and in the file.
    fn report(&self, py: Python<'_>) -> Raises<SpillReport> {
        detached(py, || self.store.report()).map(Into::into)
    }

    /// The most host memory that it holds, in bytes.
    #[getter]
    fn host_limit(&self) -> usize {
        self.store.host_limit()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.store)
    }
}

/// A batch that may leave the device, from `SpillStore.put`. Dropping it frees the batch, wherever that is.
#[pyclass(module = "cuarrow", frozen)]
pub struct Spillable {
    batch: core::Spillable,
    store: Py<SpillStore>,
}

#[pymethods]
impl Spillable {
    /// Returns the batch on the device, or only the `columns` with these names. It stays there while you hold the result.
    ///
    /// A spilled batch comes back on `out`, which is the store's pool by default, and the store keeps it there for later calls.
    /// With another `out`, such as a reservation, or with only some columns, the copy is yours alone.
    #[pyo3(signature = (*, columns=None, ctx=None, out=None))]
    fn get(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = column_names)] columns: Option<Vec<String>>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<RecordBatch> {
        let positions =
            columns.map(|names| ColumnNames::of(&self.batch.schema()).positions(&names)).transpose();
        let positions = positions.map_err(|error| PyKeyError::new_err(error.to_string()))?;
        let SpillStore { store, out: pool, .. } = self.store.get();
        let get = || {
            let ctx = context(Some(pool.device()), ctx, out)?;
            let out = match out {
                Some(other) if other.0 != *pool => output(&ctx, out)?,
                _ => store.pool().clone().into(),
            };
            match positions {
                Some(positions) => self.batch.get_columns(&positions, &ctx, &out),
                None => self.batch.get(&ctx, &out),
            }
        };
        detached(py, get).map(RecordBatch)
    }

    /// Where the batch is now: "device", "host" or "file".
    #[getter]
    fn tier(&self, py: Python<'_>) -> Raises<String> {
        detached(py, || self.batch.tier()).map(|tier| tier.to_string())
    }

    /// The names and types of the batch's columns.
    #[getter]
    fn schema(&self) -> Schema {
        Schema(self.batch.schema())
    }

    /// The number of rows in the batch.
    #[getter]
    fn num_rows(&self) -> usize {
        self.batch.num_rows()
    }

    fn __repr__(&self) -> String {
        let tier = self.batch.tier().map_or("unknown".into(), |tier| tier.to_string());
        format!("Spillable(num_rows={}, tier={tier:?})", self.batch.num_rows())
    }
}
