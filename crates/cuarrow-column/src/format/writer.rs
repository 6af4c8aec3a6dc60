//! [`IpcWriter`]: writing a device's batches in Arrow's IPC format.

use std::fmt;
use std::io::Write;

use arrow_array::RecordBatch;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_schema::{ArrowError, Schema, SchemaRef};
use cuarrow_memory::{Error, ErrorKind, ExecContext, IoContext, Result};

use super::framing::{TAIL_BYTES, footer_len};
use super::holding_writer::HoldingWriter;
use super::pairs::{Table, restore_pairs};
use super::schema::{check_encodable, message_start};
use crate::batch::DeviceRecordBatch;
use crate::dictionary::UnifyingDownloader;
use crate::matching::with_schema;
use crate::transfer::{Destination, DownloadedDictionaries};

const CANNOT_WRITE: &str = "cannot write Arrow IPC";
/// The length of the magic that starts a file, with the least padding that it can have.
const FILE_MAGIC_BYTES: usize = 8;

/// Writes batches from a device as an Arrow IPC file or stream. [`IpcReader`](crate::IpcReader) has an example.
///
/// Each batch is downloaded and validated. A dictionary is downloaded only when it changes. arrow-rs's options choose
/// the compression, and whether a dictionary that grows is written as a delta. A file cannot replace a dictionary, so
/// use [`write_all`](Self::write_all) if the batches' dictionaries may differ.
pub struct IpcWriter<W: Write> {
    format: Format<W>,
    schema: SchemaRef,
    dictionaries: DownloadedDictionaries,
}

/// arrow-rs's writer. The schema that it writes, at the start and in a file's footer, is held back so that metadata
/// that is not UTF-8 can be restored.
enum Format<W: Write> {
    File(FileWriter<HoldingWriter<W>>),
    Stream(StreamWriter<HoldingWriter<W>>),
}

impl<W: Write> IpcWriter<W> {
    /// Starts a file. Many small writes follow, so pass a buffered writer.
    pub fn file(writer: W, schema: SchemaRef, options: IpcWriteOptions) -> Result<Self> {
        let mut file = FileWriter::try_new_with_options(holding_writer(writer, &schema)?, &schema, options)
            .map_err(write_error)?;
        file.get_mut()
            .release(|start| restore_schema(&mut start[FILE_MAGIC_BYTES..]))
            .io_context(CANNOT_WRITE)?;
        Ok(Self { format: Format::File(file), schema, dictionaries: Vec::new() })
    }

    /// Starts a stream.
    pub fn stream(writer: W, schema: SchemaRef, options: IpcWriteOptions) -> Result<Self> {
        let mut stream =
            StreamWriter::try_new_with_options(holding_writer(writer, &schema)?, &schema, options)
                .map_err(write_error)?;
        stream.get_mut().release(|start| restore_schema(start)).io_context(CANNOT_WRITE)?;
        Ok(Self { format: Format::Stream(stream), schema, dictionaries: Vec::new() })
    }

    /// Writes a batch, whose columns are matched to the schema by name.
    pub fn write(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<()> {
        let batch =
            with_schema(batch, &self.schema)?.download(&mut self.dictionaries, Destination::Pageable(ctx))?;
        self.write_downloaded(&batch)
    }

    /// Writes batches whose dictionaries may differ. Each column gets one dictionary for all the batches, as a file
    /// requires.
    pub fn write_all(&mut self, batches: &[DeviceRecordBatch], ctx: &ExecContext) -> Result<()> {
        let batches =
            batches.iter().map(|batch| with_schema(batch, &self.schema)).collect::<Result<Vec<_>>>()?;
        let mut unified = UnifyingDownloader::batches(&batches, ctx).map_err(|error| {
            error.context(
                "an Arrow file has one dictionary for each column, which an Arrow stream does not need",
            )
        })?;
        unified.try_for_each(|batch| self.write_downloaded(&batch?))
    }

    fn write_downloaded(&mut self, batch: &RecordBatch) -> Result<()> {
        match &mut self.format {
            Format::File(file) => file.write(batch),
            Format::Stream(stream) => stream.write(batch).and_then(|()| stream.flush()),
        }
        .map_err(write_error)
    }

    /// Writes the end, flushes, and returns the writer. A file cannot be read without this.
    pub fn finish(self) -> Result<W> {
        let writer = match self.format {
            Format::File(mut file) => {
                file.get_mut().hold();
                let mut writer = file.into_inner().map_err(write_error)?;
                writer.release(|end| restore_footer(end)).io_context(CANNOT_WRITE)?;
                writer
            }
            Format::Stream(stream) => stream.into_inner().map_err(write_error)?,
        };
        Ok(writer.into_inner())
    }
}

fn holding_writer<W: Write>(writer: W, schema: &Schema) -> Result<HoldingWriter<W>> {
    check_encodable(schema)?;
    let mut writer = HoldingWriter::new(writer);
    writer.hold();
    Ok(writer)
}

/// Restores the metadata in the first message, which follows any zeros that pad a file's magic.
fn restore_schema(bytes: &mut [u8]) {
    let padding = bytes.chunks(4).take_while(|word| word == &[0; 4]).count() * 4;
    let start = padding + message_start(&bytes[padding..]);
    restore_pairs(&mut bytes[start..], Table::Message);
}

/// Restores the metadata in a footer. `bytes` are the end of the file.
fn restore_footer(bytes: &mut [u8]) {
    let end = bytes.len() - TAIL_BYTES;
    if let Ok(len) = footer_len(&bytes[end..]) {
        restore_pairs(&mut bytes[end - len..end], Table::Footer);
    }
}

impl<W: Write> fmt::Debug for IpcWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IpcWriter").field("schema", &self.schema).finish_non_exhaustive()
    }
}

fn write_error(cause: ArrowError) -> Error {
    let kind =
        if matches!(cause, ArrowError::IoError(..)) { ErrorKind::Io } else { ErrorKind::InvalidArgument };
    Error::new(kind, CANNOT_WRITE).with_source(cause)
}

/// Writes the message that [`decode_schema_message`](super::decode_schema_message) reads. Fails if the IPC format
/// cannot describe the schema.
pub fn encode_schema_message(schema: SchemaRef) -> Result<Vec<u8>> {
    let mut stream = IpcWriter::stream(Vec::new(), schema, Default::default())?.finish()?;
    // Drop the marker of the stream's end.
    stream.truncate(stream.len() - 8);
    Ok(stream)
}
