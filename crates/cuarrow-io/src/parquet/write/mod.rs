//! Writing Parquet. Batches are collected on the host until they fill a row group, whose columns are then encoded on
//! all cores.

mod categories;
mod column;
mod convert;

use std::io::Write;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{Field, Schema, SchemaRef};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cuarrow_base::map_on_cores;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::format::{HoldingWriter, encode_schema_message};
use cuarrow_column::metadata::restored;
use cuarrow_column::parts::{Downloader, in_column, with_schema};
use cuarrow_memory::{Error, ErrorKind, ExecContext, IoContext, Result};
use parquet::basic::Compression as Codec;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;

use self::column::Column;
use super::arrays::{DictionaryTracker, size_of_rows};
use super::footer::{Footer, TAIL_BYTES};
use super::schema::schema_of;
use super::{ARROW_SCHEMA, catching_panics};
use crate::error::unsupported;
use crate::format::Compression;

const CANNOT_ENCODE: &str = "it cannot be encoded";

/// A row group ends at whichever of these two limits it reaches first.
const MAX_GROUP_ROWS: usize = 1 << 20;
const MAX_GROUP_BYTES: usize = 128 << 20;

pub(crate) fn write(
    output: &mut (dyn Write + Send),
    schema: SchemaRef,
    batches: &mut dyn Iterator<Item = Result<DeviceRecordBatch>>,
    compression: Compression,
    ctx: &ExecContext,
) -> Result<()> {
    let (mut writer, mut downloader) =
        (Writer::start(output, schema.clone(), compression)?, Downloader::default());
    for batch in batches {
        let batch = with_schema(&batch?, &schema)?;
        let (rows, groups) = (batch.num_rows(), batch.nbytes(ctx)?.div_ceil(MAX_GROUP_BYTES).max(1));
        let step = rows.div_ceil(groups).clamp(1, MAX_GROUP_ROWS);
        for start in (0..rows).step_by(step) {
            writer.add(&downloader.download(&batch.slice(start, step.min(rows - start))?, ctx)?)?;
        }
    }
    writer.finish()
}

struct Writer<'a> {
    file: SerializedFileWriter<HoldingWriter<&'a mut (dyn Write + Send)>>,
    schema: SchemaRef,
    columns: Vec<Column>,
    codec: Codec,
    group: PendingRowGroup,
}

/// The rows of the next row group, which have not been written yet.
#[derive(Default)]
struct PendingRowGroup {
    batches: Vec<RecordBatch>,
    dictionaries: Vec<DictionaryTracker>,
    rows: usize,
    bytes: usize,
}

impl PendingRowGroup {
    /// Records a batch's dictionaries, and returns whether they are sure to merge with those of the row group.
    fn try_add(&mut self, batch: &RecordBatch) -> bool {
        self.dictionaries.resize_with(batch.num_columns(), DictionaryTracker::default);
        let mut columns = self.dictionaries.iter_mut().zip(batch.schema_ref().fields()).zip(batch.columns());
        columns.all(|((tracker, field), column)| tracker.try_add(field, &column.to_data()))
    }

    /// Whether the row group should end before it gets `rows` and `bytes` more. Each row group repeats the
    /// dictionaries, so it should have at least as many rows as they have values.
    fn is_full(&self, rows: usize, bytes: usize) -> bool {
        let longest = self.dictionaries.iter().map(DictionaryTracker::longest).max().unwrap_or(0);
        (self.rows + rows > MAX_GROUP_ROWS || self.bytes + bytes > MAX_GROUP_BYTES)
            && (self.rows >= longest || self.bytes >= 8 * MAX_GROUP_BYTES)
    }
}

impl<'a> Writer<'a> {
    fn start(
        output: &'a mut (dyn Write + Send),
        schema: SchemaRef,
        compression: Compression,
    ) -> Result<Self> {
        if schema.fields().is_empty() {
            return Err(unsupported("Parquet cannot hold a table with no columns"));
        }
        let column = |field: &Field| {
            catching_panics("Parquet cannot hold it", || Column::new(field))
                .map_err(|error| in_column(field, error))
        };
        let columns = schema.fields().iter().map(|field| column(field)).collect::<Result<Vec<_>>>()?;
        let codec = match compression {
            Compression::None => Codec::UNCOMPRESSED,
            Compression::Snappy => Codec::SNAPPY,
            Compression::Gzip => Codec::GZIP(Default::default()),
            Compression::Brotli => Codec::BROTLI(Default::default()),
            Compression::Lz4 => Codec::LZ4_RAW,
            Compression::Zstd => Codec::ZSTD(Default::default()),
        };
        // Readers that know Arrow take the metadata from the stored schema, and the others from the footer.
        let stored = Schema::new_with_metadata(
            columns.iter().map(|column| column.stored.clone()).collect::<Vec<_>>(),
            schema.metadata().clone(),
        );
        let pairs = schema
            .metadata()
            .iter()
            .filter(|(key, _)| *key != ARROW_SCHEMA)
            .map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let stored = KeyValue::new(
            ARROW_SCHEMA.into(),
            BASE64_STANDARD.encode(encode_schema_message(Arc::new(stored))?),
        );
        let properties = WriterProperties::builder()
            .set_created_by(concat!("cuarrow version ", env!("CARGO_PKG_VERSION")).into())
            .set_key_value_metadata(Some(pairs.chain([stored]).collect()));
        let root =
            schema_of(columns.iter().map(|column| column.parquet_type.clone()).collect())?.root_schema_ptr();
        let file = SerializedFileWriter::new(HoldingWriter::new(output), root, Arc::new(properties.build()))
            .map_err(write_error)?;
        Ok(Self { file, schema, columns, codec, group: PendingRowGroup::default() })
    }

    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let bytes = batch.columns().iter().map(|column| size_of_rows(&column.to_data())).sum();
        if self.group.is_full(batch.num_rows(), bytes) || !self.group.try_add(batch) {
            self.write_group()?;
            self.group.try_add(batch);
        }
        self.group.rows += batch.num_rows();
        self.group.bytes += bytes;
        self.group.batches.push(batch.clone());
        Ok(())
    }

    fn write_group(&mut self) -> Result<()> {
        let PendingRowGroup { batches, bytes, .. } = std::mem::take(&mut self.group);
        if batches.is_empty() {
            return Ok(());
        }
        let (columns, codec) = (self.columns.iter().zip(self.schema.fields()).enumerate(), self.codec);
        // Encoding is slower than copying, so the size is scaled up to use all cores sooner.
        let encoded = map_on_cores(columns, 16 * bytes, |(index, (column, field))| {
            let chunks: Vec<ArrayRef> = batches.iter().map(|batch| batch.column(index).clone()).collect();
            catching_panics(CANNOT_ENCODE, || column.encode(field, &chunks, codec))
                .map_err(|error| in_column(field, error))
        });
        let mut group = self.file.next_row_group().map_err(write_error)?;
        for (bytes, leaf) in encoded.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten() {
            group.append_column(&bytes, leaf).map_err(write_error)?;
        }
        group.close().map(drop).map_err(write_error)
    }

    fn finish(mut self) -> Result<()> {
        self.write_group()?;
        self.file.flush().io_context("it cannot be written")?;
        self.file.inner_mut().hold();
        self.file
            .into_inner()
            .map_err(write_error)?
            .release(restore_metadata)
            .io_context("it cannot be written")
    }
}

/// Restores the metadata that is not UTF-8 in a footer. `end` is the end of the file.
fn restore_metadata(end: &mut Vec<u8>) {
    let tail = end.len() - TAIL_BYTES;
    let start = tail - end[tail..].first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize);
    if let Ok(footer) = Footer::of(&end[start..tail]) {
        let footer = footer.rewritten(&end[start..tail], restored);
        end.splice(start..tail + 4, footer.iter().copied().chain((footer.len() as u32).to_le_bytes()));
    }
}

fn write_error(cause: ParquetError) -> Error {
    let kind =
        if matches!(cause, ParquetError::External(_)) { ErrorKind::Io } else { ErrorKind::Unsupported };
    Error::new(kind, "it cannot be written").with_source(cause)
}
