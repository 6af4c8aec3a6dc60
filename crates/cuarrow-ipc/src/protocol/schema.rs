//! Encodes and decodes schemas, in Arrow's own FlatBuffers format.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::writer::DictionaryTracker;
use arrow_schema::Schema;
use bytes::Bytes;
use cuarrow_column::parts::{check_encodable, decode_schema};
use cuarrow_memory::{Error, ErrorKind, Result};

use super::incoming::PreparedSchema;
use super::{MAX_SENDER_FRAME_LEN, violation};

/// The longest encoded schema. It leaves room for the rest of the frame.
const MAX_SCHEMA_LEN: usize = MAX_SENDER_FRAME_LEN - 1024;

pub(crate) fn encode(schema: &Schema) -> Result<Bytes> {
    check_encodable(schema)?;
    let mut dictionaries = DictionaryTracker::new(false);
    let encoded = IpcSchemaEncoder::new().with_dictionary_tracker(&mut dictionaries).schema_to_fb(schema);
    match encoded.finished_data() {
        bytes if bytes.len() <= MAX_SCHEMA_LEN => Ok(Bytes::copy_from_slice(bytes)),
        _ => Err(Error::new(ErrorKind::Unsupported, "a schema may take up to 256 MiB")),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Schema> {
    decode_schema(bytes).map_err(|cause| violation(format!("its schema is malformed: {cause}")))
}

/// The schemas that a connection has received recently, so that repeated reads of a table decode its schema once.
#[derive(Default)]
pub(super) struct SchemaCache {
    known: HashMap<Bytes, Arc<PreparedSchema>>,
    encoded_len: usize,
}

impl SchemaCache {
    /// The cache is emptied when its encoded schemas add up to more than this.
    const MAX_BYTES: usize = 1 << 20;

    pub(super) fn decode(&mut self, bytes: &Bytes) -> Result<Arc<PreparedSchema>> {
        if let Some(schema) = self.known.get(bytes) {
            return Ok(schema.clone());
        }
        if self.encoded_len > Self::MAX_BYTES {
            *self = Self::default();
        }
        let schema = Arc::new(PreparedSchema::of(decode(bytes)?.into()));
        self.encoded_len += bytes.len();
        self.known.insert(bytes.clone(), schema.clone());
        Ok(schema)
    }
}
