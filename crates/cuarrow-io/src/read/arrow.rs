//! Reading the batches of Arrow files and streams, one file after another.

use std::sync::Arc;
use std::vec;

use arrow_schema::{Field, Fields, Schema, SchemaRef};
use cuarrow_column::parts::with_schema;
use cuarrow_column::{DeviceArray, DeviceRecordBatch, IpcReader};
use cuarrow_memory::{ExecContext, IoContext, Resource, Result};

use crate::error::invalid_argument;
use crate::partitions::FolderColumn;
use crate::read_options::{ColumnOrigin, ReadOptions, positions_in_later_file};
use crate::source::{FileFormat, FileSource, Input, Opened, cannot_read};

pub(super) struct ArrowFiles {
    pub(super) schema: SchemaRef,
    /// How many of the first columns were asked for. Only the filter needs the rest.
    pub(super) requested_count: usize,
    origins: Vec<ColumnOrigin>,
    /// All the columns of the first file, and the schema of the columns that are read from files.
    first: (Fields, SchemaRef),
    current: OpenFile,
    later_files: vec::IntoIter<Input>,
    /// The position of the current file.
    position: usize,
    /// The rows of the last batch that have not been returned yet.
    rest: Option<DeviceRecordBatch>,
    rows_read: usize,
    options: ReadOptions,
    ctx: ExecContext,
    out: Resource,
}

/// The file that is being read.
struct OpenFile {
    name: String,
    reader: IpcReader<'static>,
    /// The size in bytes, unless the file is a pipe.
    size: Option<u64>,
}

impl OpenFile {
    fn open(
        name: String,
        source: FileSource,
        options: &ReadOptions,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let open = || match source.open(options.is_stopped)? {
            (_, FileFormat::Parquet) => Err(invalid_argument("it is Parquet, and the first file is Arrow")),
            (Opened::Stream(reader), _) => Ok((IpcReader::builder().read(reader, ctx, out)?, None)),
            (Opened::File(file), _) => {
                let size = file.metadata().io_context("it has no size")?.len();
                Ok((IpcReader::builder().read_seekable(file, ctx, out)?, Some(size)))
            }
        };
        let (reader, size) = open().map_err(|error| cannot_read(&name, error))?;
        Ok(Self { name, reader, size })
    }
}

impl ArrowFiles {
    pub(super) fn open(
        inputs: Vec<Input>,
        folder_columns: &[FolderColumn],
        options: ReadOptions,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let mut later_files = inputs.into_iter();
        let Input { name, source, .. } =
            later_files.next().ok_or_else(|| invalid_argument("there are no files to read"))?;
        let mut current = OpenFile::open(name, source, &options, ctx, out)?;
        let file_schema = current.reader.schema();
        let (origins, requested_count) = options
            .choose_columns(file_schema.fields(), folder_columns)
            .map_err(|error| cannot_read(&current.name, error))?;
        current.reader.project(&ColumnOrigin::positions(&origins))?;
        let fields = origins.iter().map(|origin| match origin {
            ColumnOrigin::Stored(position) => Field::clone(file_schema.field(*position)),
            ColumnOrigin::Folder(folder_column) => folder_column.field.clone(),
        });
        Ok(Self {
            schema: Arc::new(Schema::new_with_metadata(
                fields.collect::<Vec<_>>(),
                file_schema.metadata().clone(),
            )),
            requested_count,
            origins,
            first: (file_schema.fields().clone(), current.reader.schema()),
            current,
            later_files,
            position: 0,
            rest: None,
            rows_read: 0,
            options,
            ctx: ctx.clone(),
            out: out.clone(),
        })
    }

    pub(super) fn next(&mut self) -> Result<Option<DeviceRecordBatch>> {
        while self.rest.is_none() {
            self.options.check_not_stopped()?;
            self.rest = self.next_in_file().map_err(|error| cannot_read(&self.current.name, error))?;
            if self.rest.is_none() {
                let Some(Input { name, source, .. }) = self.later_files.next() else { return Ok(None) };
                (self.current, self.position) =
                    (OpenFile::open(name, source, &self.options, &self.ctx, &self.out)?, self.position + 1);
                let (fields, has_all_columns) =
                    (self.current.reader.schema().fields().clone(), self.options.columns.is_none());
                positions_in_later_file(
                    &self.first.0,
                    &ColumnOrigin::positions(&self.origins),
                    &fields,
                    has_all_columns,
                )
                .and_then(|positions| self.current.reader.project(&positions))
                .map_err(|error| cannot_read(&self.current.name, error))?;
            }
        }
        let Some(batch) = self.rest.take() else { return Ok(None) };
        let rows = batch.num_rows().min(self.options.batch_rows.unwrap_or(usize::MAX));
        self.rest = Some(batch.slice(rows, batch.num_rows() - rows)?).filter(|rest| rest.num_rows() > 0);
        self.with_folders(&batch.slice(0, rows)?).map(Some)
    }

    /// The shard's share of the next batch.
    fn next_in_file(&mut self) -> Result<Option<DeviceRecordBatch>> {
        let Some(batch) = self.current.reader.next().transpose()? else { return Ok(None) };
        let rows = self.options.shard_of_batch(self.rows_read, batch.num_rows());
        self.rows_read = self.rows_read.wrapping_add(batch.num_rows());
        with_schema(&batch, &self.first.1)?.slice(rows.start, rows.len()).map(Some)
    }

    /// Adds the columns that come from the names of the file's folders.
    fn with_folders(&self, batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        let mut stored = batch.columns().iter().cloned().map(Ok);
        let columns = self.origins.iter().filter_map(|origin| match origin {
            ColumnOrigin::Stored(_) => stored.next(),
            ColumnOrigin::Folder(folder_column) => {
                let values = folder_column.repeated(self.position, batch.num_rows());
                Some(values.and_then(|values| DeviceArray::from_host(&values, &self.ctx, &self.out)))
            }
        });
        DeviceRecordBatch::from_parts(self.schema.clone(), columns.collect::<Result<_>>()?, batch.num_rows())
    }

    /// How much of the work is done, and its total. For a pipe, the result is the bytes read, with no total.
    pub(super) fn progress(&self) -> (u64, Option<u64>) {
        let done = self.current.reader.bytes_read() as u64;
        let Some(size) = self.current.size else { return (done, None) };
        let (before, files) = (self.position as u64, (self.position + 1 + self.later_files.len()) as u64);
        (100 * before + 100 * done / size.max(1), Some(100 * files))
    }
}
