//! [`IpcReader`]: reading Arrow's IPC format onto a device.

use std::collections::HashMap;
use std::fmt;
use std::io::{Read, Seek};
use std::sync::Arc;

use arrow_ipc as fb;
use arrow_schema::{Schema, SchemaRef};
use bytes::Bytes;
use cuarrow_base::Count;
use cuarrow_memory::{Buffer, Error, ErrorKind, ExecContext, Resource, Result};

use super::decode::MessageWalk;
use super::dictionaries::{DeclaredDictionaries, Dictionaries, declare};
use super::framing::Messages;
use super::input::{Input, Source};
use super::schema::{TypeWithIds, check_encodable, metadata_of, schema_of, verify_footer, verify_message};
use crate::batch::DeviceRecordBatch;
use crate::error::{in_column, invalid_data, non_negative};

/// Reads Arrow's IPC format, as a stream or a file (which is also Feather V2), straight onto a device.
///
/// Each batch's body is uploaded in one piece, and its columns are slices of that piece. The host holds one message at
/// a time. A dictionary's deltas are appended through the host, so each batch that follows a delta costs a copy of the
/// whole dictionary. The reader checks structure, and contents are checked when they are first used. After an error,
/// the iterator ends.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::{DeviceRecordBatch, IpcReader, IpcWriter};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let batch = record_batch!(("id", Int32, [1, 2]), ("name", Utf8, ["a", "b"]))?;
/// let mut writer = IpcWriter::file(Vec::new(), batch.schema(), Default::default())?;
/// writer.write(&DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp())?, &ctx)?;
/// let file = writer.finish()?;
///
/// for names in IpcReader::builder().columns([1]).read_bytes(file, &ctx, ctx.temp())? {
///     assert_eq!(names?.to_host(&ctx)?, batch.project(&[1])?);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct IpcReader<'a> {
    messages: Messages<'a>,
    /// The first message, if it was not a schema.
    peeked: Option<Vec<u8>>,
    has_ended: bool,
    /// The schema of all the columns, including those that are not read.
    full_schema: SchemaRef,
    schema: SchemaRef,
    /// The type of each column, and whether the column is read.
    column_types: Vec<(TypeWithIds, bool)>,
    columns: Vec<usize>,
    declared: DeclaredDictionaries,
    dictionaries: Dictionaries,
    batch_metadata: HashMap<String, String>,
    ctx: ExecContext,
    out: Resource,
}

/// Sets the options of an [`IpcReader`], and opens its source. Each method that opens one tells a file from a stream by
/// the first bytes.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct IpcReaderBuilder {
    columns: Option<Vec<usize>>,
    schema: Option<SchemaRef>,
}

impl IpcReaderBuilder {
    /// Reads only the columns at these positions, in this order. The others are not uploaded.
    pub fn columns(mut self, positions: impl IntoIterator<Item = usize>) -> Self {
        self.columns = Some(positions.into_iter().collect());
        self
    }

    /// The schema for bytes that do not start with one, such as a batch that Arrow C++ serialised. If the bytes do
    /// start with a schema, it must have the same types.
    pub fn schema(mut self, schema: SchemaRef) -> Self {
        self.schema = Some(schema);
        self
    }

    /// Reads from any reader, such as a pipe, and takes no bytes past the end of a stream. A file is read as the stream
    /// inside it, so its dictionaries must come before their batches.
    pub fn read<'a>(
        self,
        reader: impl Read + Send + 'a,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<IpcReader<'a>> {
        self.open(Source::Stream(Box::new(reader)), ctx, out)
    }

    /// Reads from the present position to the end. A file is read by its footer.
    pub fn read_seekable<'a>(
        self,
        reader: impl Read + Seek + Send + 'a,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<IpcReader<'a>> {
        self.open(Source::Seekable(Box::new(reader), 0), ctx, out)
    }

    /// Reads from the host's memory, such as a mapped file.
    pub fn read_bytes(
        self,
        bytes: impl Into<Bytes>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<IpcReader<'static>> {
        self.open(Source::Host(bytes.into()), ctx, out)
    }

    /// Reads bytes that are on the device already. Only the metadata is downloaded, and the columns are slices of
    /// `buffer`. `out` is used only for dictionaries that have deltas. Compressed bodies are refused.
    pub fn read_buffer(
        self,
        buffer: Buffer,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<IpcReader<'static>> {
        self.open(Source::Device(buffer), ctx, out)
    }

    fn open<'a>(self, source: Source<'a>, ctx: &ExecContext, out: &Resource) -> Result<IpcReader<'a>> {
        let (mut messages, footer) = Messages::open(Input::new(source)?, ctx)?;
        let mut peeked = None;
        let found = match &footer {
            Some(footer) => schema_with_ids(verify_footer(footer)?.schema())
                .map_err(|error| error.context("the footer"))?,
            None => first_schema(&mut messages, &mut peeked, ctx)
                .map_err(|error| in_message(messages.start, error))?,
        };
        let (full_schema, column_types) = match (found, self.schema) {
            (Some((found, _)), Some(given)) if !have_same_types(&found, &given) => {
                return Err(Error::new(
                    ErrorKind::InvalidArgument,
                    "the bytes have a schema of other types than the one given",
                ));
            }
            (Some((found, column_types)), _) => (Arc::new(found), column_types),
            (None, Some(given)) => {
                check_encodable(&given).map(|()| (given.clone(), TypeWithIds::of(&given, None)))?
            }
            (None, None) => {
                return Err(invalid_data("the bytes do not start with a schema, and none was given"));
            }
        };

        let mut reader = IpcReader {
            has_ended: footer.is_none() && peeked.as_ref().is_some_and(Vec::is_empty),
            messages,
            peeked,
            schema: full_schema.clone(),
            full_schema,
            columns: (0..column_types.len()).collect(),
            column_types: column_types.into_iter().map(|column_type| (column_type, true)).collect(),
            declared: DeclaredDictionaries::new(),
            dictionaries: Dictionaries::new(ctx, out),
            batch_metadata: HashMap::new(),
            ctx: ctx.clone(),
            out: out.clone(),
        };
        reader.project(&self.columns.unwrap_or_else(|| reader.columns.clone()))?;
        Ok(reader)
    }
}

impl IpcReader<'_> {
    /// Starts a reader.
    pub fn builder() -> IpcReaderBuilder {
        IpcReaderBuilder::default()
    }

    /// The schema of the batches, with its metadata.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// From now on, reads only the columns at these positions in [`schema`](Self::schema), in this order.
    pub fn project(&mut self, positions: &[usize]) -> Result<()> {
        self.schema = Arc::new(self.schema.project(positions).map_err(|cause| {
            Error::new(ErrorKind::InvalidArgument, "cannot pick the columns").with_source(cause)
        })?);
        self.columns = positions.iter().map(|&position| self.columns[position]).collect();
        self.column_types.iter_mut().for_each(|(_, is_read)| *is_read = false);
        self.columns.iter().for_each(|&column| self.column_types[column].1 = true);
        self.declared.clear();
        self.column_types
            .iter()
            .try_for_each(|(column_type, is_read)| declare(column_type, *is_read, &mut self.declared))
    }

    /// The offset in the input that the reader has reached.
    pub fn bytes_read(&self) -> usize {
        self.messages.input.position
    }

    /// The custom metadata of the message that held the last batch.
    pub fn batch_metadata(&self) -> &HashMap<String, String> {
        &self.batch_metadata
    }

    /// The custom metadata of a file's footer. Without seeking, it is known only after the last batch.
    pub fn file_metadata(&self) -> &HashMap<String, String> {
        &self.messages.file_metadata
    }

    fn next_batch(&mut self) -> Result<Option<DeviceRecordBatch>> {
        while let Some(metadata) =
            self.peeked.take().map_or_else(|| self.messages.next(&self.ctx), |first| Ok(Some(first)))?
        {
            let message = message_of(&metadata)?;
            let body_len = non_negative(message.bodyLength(), "its body's length")?;
            let walk = |batch| MessageWalk::new(message, batch, body_len);
            if let Some(batch) = message.header_as_record_batch() {
                self.batch_metadata = metadata_of(message.custom_metadata());
                return self.batch(walk(batch), body_len).map(Some);
            }
            let dictionary = message.header_as_dictionary_batch();
            let Some((dictionary, values)) =
                dictionary.and_then(|dictionary| Some((dictionary, dictionary.data()?)))
            else {
                return Err(invalid_data(format!(
                    "it is a {:?}, not a batch or a dictionary",
                    message.header_type()
                )));
            };
            let id = dictionary.id();
            self.dictionary(id, dictionary.isDelta(), walk(values), body_len)
                .map_err(|error| error.context(format!("dictionary {id}")))?;
        }
        Ok(None)
    }

    fn batch(&mut self, mut walk: MessageWalk<'_>, body_len: usize) -> Result<DeviceRecordBatch> {
        let (fields, rows) = (self.full_schema.fields(), walk.rows()?);
        walk.detect_run_validity(self.column_types.iter().map(|(column_type, _)| column_type));
        let nodes = self.column_types.iter().zip(fields).map(|((column_type, is_read), field)| {
            let node = if *is_read {
                walk.column(column_type).map(Some)
            } else {
                walk.skip(column_type).map(|()| None)
            };
            node.map_err(|error| in_column(field, error))
        });
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        let loaded = walk.load(self.messages.input.body(body_len, &self.ctx)?, &self.ctx, &self.out)?;
        let arrays = nodes.into_iter().zip(fields).map(|(node, field)| {
            node.map(|node| node.build(&loaded, &mut self.dictionaries))
                .transpose()
                .map_err(|error| in_column(field, error))
        });
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let columns = self.columns.iter().filter_map(|&column| arrays[column].clone()).collect();
        DeviceRecordBatch::from_parts(self.schema(), columns, rows)
    }

    fn dictionary(
        &mut self,
        id: i64,
        is_delta: bool,
        mut walk: MessageWalk<'_>,
        body_len: usize,
    ) -> Result<()> {
        let (column_type, is_used) =
            self.declared.get(&id).ok_or_else(|| invalid_data("the schema has no such dictionary"))?;
        walk.detect_run_validity([column_type].into_iter());
        let (node, may_replace) = (walk.column(column_type)?, !self.messages.is_file());
        let body = self.messages.input.body(body_len, &self.ctx)?;
        if !is_used {
            return Ok(());
        }
        // A delta is temporary: it is dropped once it has been appended.
        let out = if is_delta && self.dictionaries.has(id) { self.ctx.temp() } else { &self.out };
        let values = node.build(&walk.load(body, &self.ctx, out)?, &mut self.dictionaries)?;
        self.dictionaries.define(id, values, is_delta, may_replace)
    }
}

impl Iterator for IpcReader<'_> {
    type Item = Result<DeviceRecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_ended {
            return None;
        }
        let batch = self.next_batch().map_err(|error| in_message(self.messages.start, error)).transpose();
        self.has_ended = !matches!(batch, Some(Ok(_)));
        batch
    }
}

impl fmt::Debug for IpcReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IpcReader(at byte {}, onto {})", self.messages.input.position, self.ctx.device())
    }
}

fn in_message(start: usize, error: Error) -> Error {
    error.context(format!("the message at byte {}", Count(start)))
}

fn message_of(metadata: &[u8]) -> Result<fb::Message<'_>> {
    let message = verify_message(metadata)?;
    match message.version() {
        fb::MetadataVersion::V4 | fb::MetadataVersion::V5 => Ok(message),
        other => Err(Error::new(
            ErrorKind::Unsupported,
            format!("its metadata is {other:?}, and only V4 and V5 can be read"),
        )),
    }
}

/// Reads the first message, and returns its schema. Any other message is left in `peeked`. If there is no message at
/// all, `peeked` gets an empty vector.
fn first_schema(
    messages: &mut Messages<'_>,
    peeked: &mut Option<Vec<u8>>,
    ctx: &ExecContext,
) -> Result<Option<(Schema, Vec<TypeWithIds>)>> {
    let metadata = messages.next(ctx)?.unwrap_or_default();
    let found =
        if metadata.is_empty() { None } else { schema_with_ids(message_of(&metadata)?.header_as_schema())? };
    *peeked = found.is_none().then_some(metadata);
    Ok(found)
}

fn schema_with_ids(table: Option<fb::Schema<'_>>) -> Result<Option<(Schema, Vec<TypeWithIds>)>> {
    let Some(schema) = table.map(schema_of).transpose()? else { return Ok(None) };
    let column_types = TypeWithIds::of(&schema, table);
    Ok(Some((schema, column_types)))
}

fn have_same_types(a: &Schema, b: &Schema) -> bool {
    a.fields().iter().map(|field| field.data_type()).eq(b.fields().iter().map(|field| field.data_type()))
}
