//! Reading Parquet. Threads decode the columns of several row groups at once, while the caller's thread uploads.

mod chunks;
mod column;
mod common;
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
use cuarrow_column::transfer::{TableUpload, Uploaded};
use cuarrow_memory::{ExecContext, Resource, Result};

use self::chunks::{Cutter, LARGEST_BATCH, Limits, READ_BATCH, READ_WINDOW, SCAN_BATCH, SCAN_WINDOW};
use self::int96::with_int96_units;
use self::table::Table;
use crate::partitions::Partition;
use crate::read_options::ReadOptions;
use crate::source::{Input, cannot_read};

/// The Parquet files of a table, read as batches on the device.
pub(crate) struct ParquetFiles {
    pub(crate) schema: SchemaRef,
    /// How many of the first columns were asked for. Only the filter needs the rest.
    pub(crate) asked_for: usize,
    /// How errors name the files.
    name: String,
    cutter: Cutter,
    limits: Limits,
    dictionaries: Uploaded,
    options: ReadOptions,
    ctx: ExecContext,
    out: Resource,
}

impl ParquetFiles {
    pub(crate) fn open(
        inputs: Vec<Input>,
        partitions: &[Partition],
        options: ReadOptions,
        is_whole: bool,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let (table, asked_for) = Table::open(inputs, partitions, &options)?;
        let table = with_int96_units(table, &options)?;
        let (schema, groups) = (table.schema.clone(), table.groups(&options)?);
        let name = match &table.files[..] {
            [only] => only.name.clone(),
            files => format!("{} and {} more files", files[0].name, files.len() - 1),
        };
        let (bytes, window) = if is_whole { (READ_BATCH, READ_WINDOW) } else { (SCAN_BATCH, SCAN_WINDOW) };
        let (rows, bytes) = options.batch_rows.map_or((usize::MAX, bytes), |rows| (rows, LARGEST_BATCH));
        Ok(Self {
            schema,
            asked_for,
            name,
            cutter: Cutter::start(Arc::new(table), groups, window)?,
            limits: Limits { rows, bytes, ends_at_dictionaries: true },
            dictionaries: Uploaded::default(),
            options,
            ctx: ctx.clone(),
            out: out.clone(),
        })
    }

    pub(crate) fn next(&mut self) -> Result<Option<DeviceRecordBatch>> {
        self.options.check_not_stopped()?;
        let Some(chunks) = self.cutter.next(self.limits)? else { return Ok(None) };
        let upload = TableUpload::new(self.schema.clone(), None, &self.ctx, &self.out)?
            .append([Ok(chunks)], |_| Ok(()))?;
        upload.finish(&mut self.dictionaries).map(Some).map_err(|error| cannot_read(&self.name, error))
    }

    /// Reads all the rows as one batch. `show` is called with the rows read so far, and their total.
    pub(crate) fn read_all(&mut self, mut show: impl FnMut(u64, Option<u64>)) -> Result<DeviceRecordBatch> {
        let (all_rows, limits) =
            (self.cutter.all_rows, Limits { ends_at_dictionaries: false, ..self.limits });
        let upload = TableUpload::new(self.schema.clone(), Some(all_rows), &self.ctx, &self.out)?.widening();
        let upload = upload.append(self.cutter.batches(limits), |rows| {
            show(rows as u64, Some(all_rows as u64));
            self.options.check_not_stopped()
        })?;
        upload.finish(&mut Uploaded::default()).map_err(|error| cannot_read(&self.name, error))
    }

    /// The number of rows that have been read, and their total.
    pub(crate) fn progress(&self) -> (u64, Option<u64>) {
        (self.cutter.row as u64, Some(self.cutter.all_rows as u64))
    }
}
