//! Writing a device's batches out.

use std::fmt;
use std::io::Write;

use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_schema::{ArrowError, SchemaRef};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::schema::check_encodable;
use crate::batch::DeviceRecordBatch;
use crate::names::with_schema;
use crate::transfer::{Dictionaries, Landing};

/// Writes batches from a device as an Arrow IPC file or stream. [`IpcReader`](crate::IpcReader) has an example.
///
/// Each batch is downloaded and validated, and a dictionary only when it changes. arrow-rs's options choose the
/// compression and whether a dictionary that grows is written as a delta. A file cannot replace a dictionary.
pub struct IpcWriter<W: Write> {
    format: Format<W>,
    schema: SchemaRef,
    dictionaries: Dictionaries,
}

enum Format<W: Write> {
    File(FileWriter<W>),
    Stream(StreamWriter<W>),
}

impl<W: Write> IpcWriter<W> {
    /// Starts a file. Many small writes follow, so give it a buffered writer.
    pub fn file(writer: W, schema: SchemaRef, options: IpcWriteOptions) -> Result<Self> {
        check_encodable(&schema)?;
        let format =
            Format::File(FileWriter::try_new_with_options(writer, &schema, options).map_err(failed)?);
        Ok(Self { format, schema, dictionaries: Vec::new() })
    }

    /// Starts a stream.
    pub fn stream(writer: W, schema: SchemaRef, options: IpcWriteOptions) -> Result<Self> {
        check_encodable(&schema)?;
        let format =
            Format::Stream(StreamWriter::try_new_with_options(writer, &schema, options).map_err(failed)?);
        Ok(Self { format, schema, dictionaries: Vec::new() })
    }

    /// Writes a batch, whose columns are matched to the schema by name.
    pub fn write(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<()> {
        let batch =
            with_schema(batch, &self.schema)?.download(&mut self.dictionaries, Landing::Ordinary(ctx))?;
        match &mut self.format {
            Format::File(file) => file.write(&batch),
            Format::Stream(stream) => stream.write(&batch).and_then(|()| stream.flush()),
        }
        .map_err(failed)
    }

    /// Writes the end, flushes, and returns the writer. A file cannot be read without this.
    pub fn finish(self) -> Result<W> {
        match self.format {
            Format::File(file) => file.into_inner(),
            Format::Stream(stream) => stream.into_inner(),
        }
        .map_err(failed)
    }
}

impl<W: Write> fmt::Debug for IpcWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IpcWriter").field("schema", &self.schema).finish_non_exhaustive()
    }
}

fn failed(cause: ArrowError) -> Error {
    let kind =
        if matches!(cause, ArrowError::IoError(..)) { ErrorKind::Io } else { ErrorKind::InvalidArgument };
    Error::new(kind, "cannot write Arrow IPC").with_source(cause)
}
