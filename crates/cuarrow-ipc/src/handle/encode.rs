//! Encodes batches as Arrow IPC messages on the device, without downloading their values.

use std::collections::HashMap;

use arrow_ipc as fb;
use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::writer::DictionaryTracker;
use arrow_schema::{DataType, Schema, SchemaRef};
use cuarrow_column::parts::{
    Extent, Layout, Location, check_encodable, child_types, in_column, null_count_on_host, trimmed,
    validate_on_host, with_schema,
};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, BufferMut, Error, ErrorKind, ExecContext, Resource, Result};

/// The alignment of each message's body and each buffer, as Arrow recommends.
const ALIGNMENT: usize = 64;
const CONTINUATION: [u8; 4] = [0xff; 4];

/// Creates an empty builder from arrow-ipc's `flatbuffers`. That dependency may have a different major version from
/// this crate's, so no code here names its types.
macro_rules! builder {
    () => {{
        let mut builder = IpcSchemaEncoder::new().schema_to_fb(&Schema::empty());
        builder.reset();
        builder
    }};
}

/// Wraps a FlatBuffers table in a `Message`, and returns the builder's finished bytes.
macro_rules! message {
    ($builder:ident, $kind:expr, $header:expr, $body_len:expr) => {{
        let arguments = fb::MessageArgs {
            version: fb::MetadataVersion::V5,
            header_type: $kind,
            header: Some($header),
            bodyLength: $body_len as i64,
            custom_metadata: None,
        };
        let message = fb::Message::create(&mut $builder, &arguments);
        $builder.finish(message, None);
        $builder.finished_data()
    }};
}

/// Arrow IPC messages that have been laid out, but not yet copied into one buffer.
///
/// This holds the messages' metadata on the host, and keeps the batches' device buffers alive. [`Self::write`] joins
/// them. Unlike [`export`](super::export), it works on any device and resource.
#[derive(Debug, Default)]
pub struct Encoded {
    /// The metadata of all the messages, one after another.
    metadata: Vec<u8>,
    frames: Vec<Frame>,
    /// Each buffer, with its offset in the output.
    buffers: Vec<(usize, Buffer)>,
    size: usize,
    /// The values that each dictionary id currently stands for. They are held so that no other array can get the same
    /// location.
    dictionaries: HashMap<i64, (Location, DeviceArray)>,
}

/// Where one message's metadata goes in the output.
#[derive(Clone, Copy, Debug)]
struct Frame {
    offset: usize,
    len: usize,
}

/// One message's description of its arrays.
#[derive(Default)]
struct Body {
    nodes: Vec<fb::FieldNode>,
    buffers: Vec<Option<Buffer>>,
    view_buffer_counts: Vec<i64>,
}

impl Encoded {
    /// Lays out a whole Arrow IPC stream: the schema, the dictionaries, the batches and the end marker.
    ///
    /// Fails if a batch does not match the schema, or if a column is invalid.
    pub fn stream<'a>(
        schema: &SchemaRef,
        batches: impl IntoIterator<Item = &'a DeviceRecordBatch>,
        ctx: &ExecContext,
    ) -> Result<Self> {
        check_encodable(schema)?;
        let mut encoded = Self::default();
        let mut builder = builder!();
        let mut ids = DictionaryTracker::new(false);
        let table = IpcSchemaEncoder::new()
            .with_dictionary_tracker(&mut ids)
            .schema_to_fb_offset(&mut builder, schema);
        encoded.frame(message!(builder, fb::MessageHeader::Schema, table.as_union_value(), 0));
        for (index, batch) in batches.into_iter().enumerate() {
            with_schema(batch, schema)
                .and_then(|batch| encoded.add_batch(&batch, ctx))
                .map_err(|error| error.context(format!("batch {index}")))?;
        }
        encoded.frame(&[]);
        Ok(encoded)
    }

    /// Lays out one batch with no schema. Fails if a column is invalid or has a dictionary.
    pub fn batch(batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<Self> {
        let schema = batch.schema();
        if let Some(field) = schema.fields().iter().find(|field| count_dictionaries(field.data_type()) > 0) {
            let message = "a batch on its own has no place for a dictionary: export it with its schema";
            return Err(in_column(field, Error::new(ErrorKind::InvalidArgument, message)));
        }
        let mut encoded = Self::default();
        encoded.add_batch(batch, ctx).map(|()| encoded)
    }

    /// The total size of the messages, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Allocates `capacity` bytes from `out`, and copies the messages to the start of them. The rest is zeroed, so that
    /// it exposes no other data. `capacity` must be at least [`Self::size`].
    pub fn write(&self, capacity: usize, ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
        let metadata = Buffer::from_host(&self.metadata, ctx, ctx.temp())?;
        let mut start = 0;
        let mut whole = BufferMut::zeroed(capacity, ctx, out)?;
        for &Frame { offset, len } in &self.frames {
            whole.copy_from(offset, &metadata.slice(start, len)?, ctx)?;
            start += len;
        }
        self.buffers.iter().try_for_each(|(offset, buffer)| whole.copy_from(*offset, buffer, ctx))?;
        Ok(whole.freeze())
    }

    fn add_batch(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<()> {
        let mut body = Body::default();
        let mut next_id = 0;
        for (field, column) in batch.schema().fields().iter().zip(batch.columns()) {
            validate_on_host(column, ctx)
                .and_then(|()| self.add_column(column, &mut body, &mut next_id, ctx))
                .map_err(|error| in_column(field, error))?;
        }
        self.add_body(body, batch.num_rows(), None);
        Ok(())
    }

    /// Arrow IPC has no array offsets. So a column is rebuilt with only its own rows, unless slicing its buffers by
    /// bytes is enough.
    fn add_column(
        &mut self,
        column: &DeviceArray,
        body: &mut Body,
        next_id: &mut i64,
        ctx: &ExecContext,
    ) -> Result<()> {
        let can_slice_bytes = match Layout::of(column.data_type())? {
            Layout::Fixed(_) | Layout::Dictionary(_) => {
                column.offset().is_multiple_of(8) || column.known_null_count() == Some(0)
            }
            Layout::Bits => column.offset().is_multiple_of(8),
            layout => layout == Layout::Null,
        };
        let column = if can_slice_bytes { column.clone() } else { trimmed(column, ctx, ctx.temp())? };
        self.add_array(&column, body, next_id, ctx)
    }

    fn add_array(
        &mut self,
        array: &DeviceArray,
        body: &mut Body,
        next_id: &mut i64,
        ctx: &ExecContext,
    ) -> Result<()> {
        let layout = Layout::of(array.data_type())?;
        let nulls = null_count_on_host(array, ctx)?;
        let first = array.offset();
        let len = array.len();
        let extents = layout.extents();
        let rows_of = |buffer: &Buffer, extent| match extent {
            Some(Extent::Bits) => buffer.slice(first / 8, len.div_ceil(8)),
            Some(Extent::Rows(element)) => buffer.slice(first * element.width, len * element.width),
            _ => Ok(buffer.clone()),
        };
        body.nodes.push(fb::FieldNode::new(len as i64, nulls as i64));
        if layout.has_validity() {
            body.buffers.push(
                array
                    .validity()
                    .filter(|_| nulls > 0)
                    .map(|bits| rows_of(bits, Some(Extent::Bits)))
                    .transpose()?,
            );
        }
        for (index, buffer) in array.buffers().iter().enumerate() {
            body.buffers.push(Some(rows_of(buffer, extents.get(index).copied())?));
        }
        match layout {
            Layout::Views => body.view_buffer_counts.push(array.buffers().len() as i64 - 1),
            Layout::Dictionary(_) => return self.add_dictionary(&array.children()[0], next_id, ctx),
            _ => {}
        }
        array.children().iter().try_for_each(|child| self.add_array(child, body, next_id, ctx))
    }

    /// Adds a dictionary message, unless the id already stands for these values. Dictionaries nested in the values get
    /// lower ids than their parent, as in arrow-rs's encoding of the schema.
    fn add_dictionary(&mut self, values: &DeviceArray, next_id: &mut i64, ctx: &ExecContext) -> Result<()> {
        let id = *next_id + count_dictionaries(values.data_type());
        let location = Location::of(values);
        if self.dictionaries.get(&id).is_none_or(|(defined, _)| *defined != location) {
            let mut body = Body::default();
            self.add_column(values, &mut body, next_id, ctx)?;
            self.add_body(body, values.len(), Some(id));
            self.dictionaries.insert(id, (location, values.clone()));
        }
        *next_id = id + 1;
        Ok(())
    }

    /// Adds the message for a batch, or for a dictionary if there is an `id`.
    fn add_body(&mut self, body: Body, rows: usize, id: Option<i64>) {
        let mut builder = builder!();
        let mut len = 0;
        let position = |buffer: &Option<Buffer>| {
            let position = fb::Buffer::new(len as i64, buffer.as_ref().map_or(0, Buffer::len) as i64);
            len += (position.length() as usize).next_multiple_of(ALIGNMENT);
            position
        };
        let positions: Vec<_> = body.buffers.iter().map(position).collect();
        let counts = &body.view_buffer_counts;
        let description = fb::RecordBatchArgs {
            length: rows as i64,
            nodes: Some(builder.create_vector(&body.nodes)),
            buffers: Some(builder.create_vector(&positions)),
            compression: None,
            variadicBufferCounts: (!counts.is_empty()).then(|| builder.create_vector(counts)),
        };
        let batch = fb::RecordBatch::create(&mut builder, &description);
        let (kind, header) = match id {
            Some(id) => {
                let dictionary = fb::DictionaryBatchArgs { id, data: Some(batch), isDelta: false };
                (
                    fb::MessageHeader::DictionaryBatch,
                    fb::DictionaryBatch::create(&mut builder, &dictionary).as_union_value(),
                )
            }
            None => (fb::MessageHeader::RecordBatch, batch.as_union_value()),
        };
        self.frame(message!(builder, kind, header, len));
        let with_offsets = positions
            .iter()
            .zip(body.buffers)
            .filter_map(|(position, buffer)| Some((self.size + position.offset() as usize, buffer?)));
        self.buffers.extend(with_offsets);
        self.size += len;
    }

    /// Adds a message's metadata, padded so that the body after it is aligned. Empty metadata marks the end of a
    /// stream.
    fn frame(&mut self, metadata: &[u8]) {
        let start = self.metadata.len();
        let len = if metadata.is_empty() { 8 } else { (8 + metadata.len()).next_multiple_of(ALIGNMENT) };
        self.metadata.extend([&CONTINUATION, &(len as u32 - 8).to_le_bytes(), metadata].concat());
        self.metadata.resize(start + len, 0);
        self.frames.push(Frame { offset: self.size, len });
        self.size += len;
    }
}

fn count_dictionaries(data_type: &DataType) -> i64 {
    i64::from(matches!(data_type, DataType::Dictionary(..)))
        + child_types(data_type).into_iter().map(count_dictionaries).sum::<i64>()
}
