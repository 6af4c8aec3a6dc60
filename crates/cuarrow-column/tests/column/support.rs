//! The imports and helpers that these tests share.

pub use std::sync::Arc;

pub use arrow_array::types::*;
pub use arrow_array::*;
pub use arrow_ipc::writer::{DictionaryHandling, FileWriter, IpcWriteOptions, StreamWriter};
pub use arrow_ipc::{CompressionType, MetadataVersion};
pub use arrow_schema::{DataType, Field, Schema, SchemaRef};
pub use cuarrow_column::{DeviceArray, DeviceRecordBatch, IpcReader, IpcReaderBuilder, IpcWriter};
pub use cuarrow_harness::assert_fails;
pub use cuarrow_harness::device_tests;
pub use cuarrow_memory::{Buffer, Device, ErrorKind, ExecContext, Pool, Statistics};
pub use cuarrow_testing::{Generator, data_types};

pub fn setup(device: &Device) -> (ExecContext, Statistics) {
    (ExecContext::new(device).unwrap(), Statistics::new(&Pool::new(device).unwrap()))
}

#[track_caller]
pub fn assert_same(found: &dyn Array, expected: &dyn Array) {
    found.to_data().validate_full().unwrap();
    assert!(found == expected, "{}: found {found:?}, expected {expected:?}", expected.data_type());
}

pub fn schema_of(types: Vec<DataType>) -> SchemaRef {
    let fields = types
        .into_iter()
        .enumerate()
        .map(|(index, data_type)| Field::new(format!("c{index}"), data_type, true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// The kinds of source that a reader takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceKind {
    Reader,
    Seekable,
    Bytes,
    Device,
}

pub const SOURCE_KINDS: [SourceKind; 4] =
    [SourceKind::Reader, SourceKind::Seekable, SourceKind::Bytes, SourceKind::Device];

impl SourceKind {
    pub fn open<'a>(
        self,
        builder: IpcReaderBuilder,
        bytes: &'a [u8],
        ctx: &ExecContext,
        out: &Statistics,
    ) -> cuarrow_memory::Result<IpcReader<'a>> {
        match self {
            Self::Reader => builder.read(bytes, ctx, out),
            Self::Seekable => builder.read_seekable(std::io::Cursor::new(bytes), ctx, out),
            Self::Bytes => builder.read_bytes(bytes.to_vec(), ctx, out),
            Self::Device => {
                // Bodies may be aligned to only 8 bytes.
                let padded = Buffer::from_host(&[&[0; 8], bytes].concat(), ctx, ctx.temp())?;
                builder.read_buffer(padded.slice(8, bytes.len())?, ctx, out)
            }
        }
    }

    /// Every batch, downloaded.
    pub fn read(
        self,
        bytes: &[u8],
        ctx: &ExecContext,
        out: &Statistics,
    ) -> cuarrow_memory::Result<Vec<RecordBatch>> {
        self.open(IpcReader::builder(), bytes, ctx, out)?.map(|batch| batch?.to_host(ctx)).collect()
    }
}

/// Batches as arrow-rs writes them: a stream, and a file.
pub fn written(batches: &[RecordBatch], options: IpcWriteOptions) -> [Vec<u8>; 2] {
    let mut file =
        FileWriter::try_new_with_options(Vec::new(), &batches[0].schema(), options.clone()).unwrap();
    batches.iter().for_each(|batch| file.write(batch).unwrap());
    [streamed(batches, options), file.into_inner().unwrap()]
}

pub fn streamed(batches: &[RecordBatch], options: IpcWriteOptions) -> Vec<u8> {
    let mut stream = StreamWriter::try_new_with_options(Vec::new(), &batches[0].schema(), options).unwrap();
    batches.iter().for_each(|batch| stream.write(batch).unwrap());
    stream.into_inner().unwrap()
}
