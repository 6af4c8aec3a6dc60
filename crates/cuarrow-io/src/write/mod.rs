//! Writing tables: the public calls, and Arrow's formats.

mod output;

use std::io::{BufWriter, Write};
use std::path::Path;

use arrow_ipc::CompressionType;
use arrow_ipc::writer::IpcWriteOptions;
use arrow_schema::SchemaRef;
use cuarrow_column::parts::{Keep, Relocation};
use cuarrow_column::{DeviceArray, DeviceRecordBatch, IpcWriter};
use cuarrow_memory::{Error, ExecContext, PinnedPool, Result};

use self::output::Output;
use crate::error::{invalid_argument, unsupported};
use crate::format::{Compression, Format};
use crate::interrupt::Interruptible;
use crate::types::has_dictionary;

/// Writes batches to a file, in the [`Format`] that its extension names, and returns the number of rows. The batches'
/// columns are matched to `schema` by name.
///
/// An existing file is replaced only when the new one is complete, and keeps its owner, group and mode. A link is followed,
/// and a named pipe is written into.
pub fn write(
    path: impl AsRef<Path>,
    schema: SchemaRef,
    batches: impl IntoIterator<Item: Into<Result<DeviceRecordBatch>>>,
    ctx: &ExecContext,
) -> Result<usize> {
    WriteOptions::new().write(path, schema, batches, ctx)
}

/// The options of [`write()`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WriteOptions {
    format: Option<Format>,
    compression: Option<Compression>,
    is_stopped: fn() -> bool,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self { format: None, compression: None, is_stopped: || false }
    }
}

impl WriteOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The format, whatever the file's extension.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// How to compress the values.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Fails once `is_stopped` returns true. It is called on the writing thread, before each write of up to a few MiB.
    pub fn stop_if(self, is_stopped: fn() -> bool) -> Self {
        Self { is_stopped, ..self }
    }

    /// As [`write()`], with these options.
    pub fn write(
        self,
        path: impl AsRef<Path>,
        schema: SchemaRef,
        batches: impl IntoIterator<Item: Into<Result<DeviceRecordBatch>>>,
        ctx: &ExecContext,
    ) -> Result<usize> {
        let path = path.as_ref();
        let format = self.format.or_else(|| path.extension()?.to_str()?.parse().ok());
        let format = format.ok_or_else(|| {
            invalid_argument(format!(
                "{path:?} must end in .arrow, .arrows or .parquet, unless a format is given"
            ))
        })?;
        let write = || {
            let mut output = Output::create(path, self.is_stopped)?;
            let rows = self.format(format).write_to(output.file(), schema, batches, ctx)?;
            output.commit().map(|()| rows)
        };
        write().map_err(|error: Error| error.context(format!("cannot write {path:?}")))
    }

    /// Writes to anything, such as standard output, and returns the number of rows. The default format is an Arrow stream.
    pub fn write_to(
        self,
        writer: impl Write + Send,
        schema: SchemaRef,
        batches: impl IntoIterator<Item: Into<Result<DeviceRecordBatch>>>,
        ctx: &ExecContext,
    ) -> Result<usize> {
        let mut rows = 0_usize;
        let mut batches = batches.into_iter().map(Into::into).inspect(|batch| {
            rows = rows.saturating_add(batch.as_ref().map_or(0, DeviceRecordBatch::num_rows));
        });
        let mut writer = BufWriter::with_capacity(1 << 20, Interruptible(writer, self.is_stopped));
        self.encode(&mut writer, schema, &mut batches, ctx).map(|()| rows)
    }

    fn encode(
        self,
        writer: &mut (dyn Write + Send),
        schema: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<DeviceRecordBatch>>,
        ctx: &ExecContext,
    ) -> Result<()> {
        let format = self.format.unwrap_or(Format::ArrowStream);
        if format == Format::Parquet {
            #[cfg(feature = "parquet")]
            return crate::parquet::write(
                writer,
                schema,
                batches,
                self.compression.unwrap_or(Compression::Snappy),
                ctx,
            );
            #[cfg(not(feature = "parquet"))]
            return Err(crate::error::no_parquet());
        }
        let codec = match self.compression.unwrap_or(Compression::None) {
            Compression::None => None,
            Compression::Lz4 => Some(CompressionType::LZ4_FRAME),
            Compression::Zstd => Some(CompressionType::ZSTD),
            other => {
                return Err(invalid_argument(format!(
                    "Arrow's formats can be compressed with lz4 or zstd, not {other:?}"
                )));
            }
        };
        let options = IpcWriteOptions::default().try_with_compression(codec);
        let options = options.map_err(|cause| unsupported("it cannot be compressed").with_source(cause))?;
        let merges_dictionaries = format == Format::ArrowFile
            && schema.fields().iter().any(|field| has_dictionary(field.data_type()));
        let start = if format == Format::ArrowFile { IpcWriter::file } else { IpcWriter::stream };
        let mut writer = start(writer, schema, options)?;
        if merges_dictionaries {
            writer.write_all(&collect_without_leases(batches, ctx)?, ctx)?;
        } else {
            for batch in batches {
                writer.write(&batch?, ctx)?;
            }
        }
        writer.finish().map(drop)
    }
}

/// Collects all the batches. Those from another process are copied to host memory, since a server that spills may have
/// no room to lend them all at once.
fn collect_without_leases(
    batches: &mut dyn Iterator<Item = Result<DeviceRecordBatch>>,
    ctx: &ExecContext,
) -> Result<Vec<DeviceRecordBatch>> {
    fn is_leased(array: &DeviceArray) -> bool {
        array.buffers().iter().any(cuarrow_memory::Buffer::is_received)
            || array.children().iter().any(is_leased)
    }
    let mut copies = Relocation::new(Keep::OnOut, ctx, &PinnedPool::new(ctx.device()));
    let mut copy_if_leased = |batch: DeviceRecordBatch| {
        if batch.columns().iter().any(is_leased) { copies.batch(&batch) } else { Ok(batch) }
    };
    batches.map(|batch| copy_if_leased(batch?)).collect()
}
