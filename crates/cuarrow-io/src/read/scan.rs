//! [`Scan`]: reading a table batch by batch, and filtering it.

use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};
use cuarrow_column::parts::{Keep, Relocation};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_compute::{Expr, compact_sharing_dictionaries, filter};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::arrow::ArrowFiles;
use super::join::join;
use super::progress::Progress;
use crate::error::invalid_argument;
#[cfg(feature = "parquet")]
use crate::parquet::ParquetFiles;
use crate::partitions::FolderColumn;
use crate::read_options::ReadOptions;
use crate::source::{FileFormat, Input, Source, cannot_read};
use crate::types::has_views;

/// The batches of a table, in order. [`scan`](crate::scan) makes one. After an error, it ends.
pub struct Scan {
    /// How errors name the source.
    name: String,
    files: Files,
    schema: SchemaRef,
    filter: Option<Expr>,
    /// Copies to `out` the buffers that a batch shares with a temporary batch.
    relocation: Relocation,
    /// The resource for the rows that pass the filter.
    kept: Resource,
    progress: Progress,
    ctx: ExecContext,
}

enum Files {
    Arrow(Box<ArrowFiles>),
    #[cfg(feature = "parquet")]
    Parquet(Box<ParquetFiles>),
    Ended,
}

impl Scan {
    /// Opens a source. If `reads_all` is set, only [`Self::read_all`] will be called.
    pub(super) fn open(
        source: Source,
        options: ReadOptions,
        reads_all: bool,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        options.check()?;
        let source_name = source.name();
        let progress = Progress::on_terminal(&source_name, options.shows_progress == Some(true));
        let mut inputs = source.into_inputs()?;
        let folder_columns =
            FolderColumn::all(&inputs.iter().map(|input| &input.folders).collect::<Vec<_>>());
        let Input { name, source, folders } = inputs.remove(0);
        let (opened, format) = source.open(options.is_stopped).map_err(|error| cannot_read(&name, error))?;
        inputs.insert(0, Input { name, source: opened.into(), folders });

        let (filter, temp) = (options.filter.clone(), ctx.temp());
        let (files, read, requested_count) = match format {
            FileFormat::Arrow => {
                let is_temporary =
                    reads_all || filter.is_some() || options.batch_rows.is_some() || options.shard.1 > 1;
                let files = ArrowFiles::open(
                    inputs,
                    &folder_columns,
                    options,
                    ctx,
                    if is_temporary { temp } else { out },
                )?;
                let (schema, requested_count) = (files.schema.clone(), files.requested_count);
                (Files::Arrow(Box::new(files)), schema, requested_count)
            }
            #[cfg(feature = "parquet")]
            FileFormat::Parquet => {
                let files = ParquetFiles::open(
                    inputs,
                    &folder_columns,
                    options,
                    reads_all,
                    ctx,
                    if filter.is_some() { temp } else { out },
                )?;
                let (schema, requested_count) = (files.schema.clone(), files.requested_count);
                (Files::Parquet(Box::new(files)), schema, requested_count)
            }
            #[cfg(not(feature = "parquet"))]
            FileFormat::Parquet => return Err(cannot_read(&inputs[0].name, crate::error::no_parquet())),
        };
        let scan = Self {
            name: source_name,
            files,
            schema: Arc::new(Schema::new_with_metadata(
                &read.fields()[..requested_count],
                read.metadata().clone(),
            )),
            filter,
            relocation: Relocation::new(Keep::OnOut, ctx, out),
            kept: if reads_all { temp } else { out }.clone(),
            progress,
            ctx: ctx.clone(),
        };
        // A filter that does not suit the columns is an error even if no row is read.
        if scan.filter.is_some() {
            scan.filtered(DeviceRecordBatch::from_host_chunks(read, &[], ctx, temp)?, temp)?;
        }
        Ok(scan)
    }

    /// The schema of the batches, with its metadata.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    pub(super) fn read_all(mut self) -> Result<DeviceRecordBatch> {
        #[cfg(feature = "parquet")]
        if let (Files::Parquet(files), None) = (&mut self.files, &self.filter) {
            return files.read_all(|done, all| self.progress.show(done, all));
        }
        let batches = std::iter::from_fn(|| self.next_unmoved().transpose()).collect::<Result<Vec<_>>>()?;
        self.files = Files::Ended;
        join(self.schema(), batches, &self.ctx, self.relocation.resource())
    }

    /// The next batch, whose buffers may be temporary ones.
    fn next_unmoved(&mut self) -> Result<Option<DeviceRecordBatch>> {
        let (batch, (done, all)) = match &mut self.files {
            Files::Arrow(files) => (files.next()?, files.progress()),
            #[cfg(feature = "parquet")]
            Files::Parquet(files) => (files.next()?, files.progress()),
            Files::Ended => return Ok(None),
        };
        self.progress.show(done, all);
        batch.map(|batch| self.filtered(batch, &self.kept)).transpose()
    }

    /// The rows that pass the filter, of the columns that were asked for.
    fn filtered(&self, batch: DeviceRecordBatch, out: &Resource) -> Result<DeviceRecordBatch> {
        let Some(predicate) = &self.filter else { return Ok(batch) };
        let mask = cuarrow_compute::evaluate(
            predicate,
            &with_empty_dictionaries_unordered(&batch)?,
            &self.ctx,
            self.ctx.temp(),
        );
        let columns = batch.project(&(0..self.schema.fields().len()).collect::<Vec<_>>())?;
        match mask {
            Ok(mask) if mask.data_type() == &DataType::Boolean => kept_rows(&columns, &mask, &self.ctx, out),
            Ok(other) => {
                Err(invalid_argument(format!("the filter must be Boolean, not {}", other.data_type())))
            }
            Err(error) if batch.num_rows() == 0 => Err(error.context("the filter")),
            Err(error) => Err(error.context(format!("the filter, on a batch of {}", self.name))),
        }
    }
}

/// As `filter`, but the result's views do not hold the values of the rows that were dropped.
fn kept_rows(
    batch: &DeviceRecordBatch,
    mask: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    if !batch.columns().iter().any(|column| has_views(column.data_type())) {
        return filter(batch, mask, ctx, out);
    }
    let kept = filter(batch, mask, ctx, ctx.temp())?;
    let columns = kept.columns().iter().map(|column| compact_sharing_dictionaries(column, ctx, out));
    DeviceRecordBatch::from_parts(kept.schema(), columns.collect::<Result<_>>()?, kept.num_rows())
}

/// The same batch, in which no empty dictionary is ordered. Such a column has only nulls, but if it were ordered,
/// comparing it with any literal would fail.
fn with_empty_dictionaries_unordered(batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
    let field = |(field, column): (&FieldRef, &DeviceArray)| {
        Field::clone(field).with_dict_is_ordered(column.is_ordered() && !column.children()[0].is_empty())
    };
    let fields: Vec<_> = batch.schema().fields().iter().zip(batch.columns()).map(field).collect();
    DeviceRecordBatch::from_parts(Arc::new(Schema::new(fields)), batch.columns().into(), batch.num_rows())
}

impl Iterator for Scan {
    type Item = Result<DeviceRecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = loop {
            match self.next_unmoved() {
                Ok(Some(batch)) if batch.num_rows() == 0 && self.filter.is_some() => {}
                batch => break batch.transpose().map(|batch| self.relocation.batch(&batch?)),
            }
        };
        self.relocation.release_last_batch();
        if !matches!(batch, Some(Ok(_))) {
            // Drop the threads, the files and the last dictionaries now, even if the caller keeps the scan.
            self.files = Files::Ended;
            self.relocation = Relocation::new(Keep::OnOut, &self.ctx, self.relocation.resource());
            self.progress.clear();
        }
        batch
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").field("schema", &self.schema).finish_non_exhaustive()
    }
}
