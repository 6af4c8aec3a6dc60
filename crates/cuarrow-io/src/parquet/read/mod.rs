//! Reading Parquet. Threads decode the columns of several row groups at once, while the caller's thread uploads.

mod batcher;
mod column;
mod common_type;
mod convert;
mod delta;
mod file;
mod groups;
mod int96;
mod pages;
mod region;
mod statistics;
mod table;
mod task;
mod threads;

use std::sync::Arc;

use arrow_schema::SchemaRef;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::transfer::{TableUpload, UploadedDictionaries};
use cuarrow_memory::{ExecContext, Resource, Result};

use self::batcher::{
    BatchLimits, Batcher, MAX_BATCH_BYTES, READ_BATCH_BYTES, READ_WINDOW_BYTES, SCAN_BATCH_BYTES,
    SCAN_WINDOW_BYTES,
};
use self::int96::with_int96_units;
use self::table::Table;
use crate::partitions::FolderColumn;
use crate::read_options::ReadOptions;
use crate::source::{Input, cannot_read};

/// The Parquet files of a table, read as batches on the device.
pub(crate) struct ParquetFiles {
    pub(crate) schema: SchemaRef,
    /// How many of the first columns were asked for. Only the filter needs the rest.
    pub(crate) requested_count: usize,
    /// How errors name the files.
    name: String,
    batcher: Batcher,
    limits: BatchLimits,
    dictionaries: UploadedDictionaries,
    options: ReadOptions,
    ctx: ExecContext,
    out: Resource,
}

impl ParquetFiles {
    pub(crate) fn open(
        inputs: Vec<Input>,
        folder_columns: &[FolderColumn],
        options: ReadOptions,
        reads_all: bool,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let (table, requested_count) = Table::open(inputs, folder_columns, &options)?;
        let table = with_int96_units(table, &options)?;
        let (schema, groups) = (table.schema.clone(), table.groups(&options)?);
        let name = match &table.files[..] {
            [only] => only.name.clone(),
            files => format!("{} and {} more files", files[0].name, files.len() - 1),
        };
        let (bytes, window) = if reads_all {
            (READ_BATCH_BYTES, READ_WINDOW_BYTES)
        } else {
            (SCAN_BATCH_BYTES, SCAN_WINDOW_BYTES)
        };
        let (rows, bytes) = options.batch_rows.map_or((usize::MAX, bytes), |rows| (rows, MAX_BATCH_BYTES));
        Ok(Self {
            schema,
            requested_count,
            name,
            batcher: Batcher::start(Arc::new(table), groups, window)?,
            limits: BatchLimits { rows, bytes, ends_at_dictionaries: true },
            dictionaries: UploadedDictionaries::default(),
            options,
            ctx: ctx.clone(),
            out: out.clone(),
        })
    }

    pub(crate) fn next(&mut self) -> Result<Option<DeviceRecordBatch>> {
        self.options.check_not_stopped()?;
        let Some(chunks) = self.batcher.next(self.limits)? else { return Ok(None) };
        let upload = TableUpload::new(self.schema.clone(), None, &self.ctx, &self.out)?
            .append([Ok(chunks)], |_| Ok(()))?;
        upload.finish(&mut self.dictionaries).map(Some).map_err(|error| cannot_read(&self.name, error))
    }

    /// Reads all the rows as one batch. `show` is called with the rows read so far, and their total.
    pub(crate) fn read_all(&mut self, mut show: impl FnMut(u64, Option<u64>)) -> Result<DeviceRecordBatch> {
        let (all_rows, limits) =
            (self.batcher.all_rows, BatchLimits { ends_at_dictionaries: false, ..self.limits });
        let upload = TableUpload::new(self.schema.clone(), Some(all_rows), &self.ctx, &self.out)?.widening();
        let upload = upload.append(self.batcher.batches(limits), |rows| {
            show(rows as u64, Some(all_rows as u64));
            self.options.check_not_stopped()
        })?;
        upload.finish(&mut UploadedDictionaries::default()).map_err(|error| cannot_read(&self.name, error))
    }

    /// The number of rows that have been read, and their total.
    pub(crate) fn progress(&self) -> (u64, Option<u64>) {
        (self.batcher.row as u64, Some(self.batcher.all_rows as u64))
    }
}
