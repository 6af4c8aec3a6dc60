//! Schemas on the wire, in Arrow's own encoding.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::writer::DictionaryTracker;
use arrow_schema::Schema;
use bytes::Bytes;
use cuarrow_column::parts::{check_encodable, decode_schema};
use cuarrow_memory::{Error, ErrorKind, Result};

use super::incoming::Shape;
use super::{LONGEST_SENDER_FRAME, violation};

/// Leaves room for the rest of the frame.
const LONGEST_SCHEMA: usize = LONGEST_SENDER_FRAME - 1024;

pub(crate) fn encode(schema: &Schema) -> Result<Bytes> {
    check_encodable(schema)?;
    let mut dictionaries = DictionaryTracker::new(false);
    let encoded = IpcSchemaEncoder::new().with_dictionary_tracker(&mut dictionaries).schema_to_fb(schema);
    match encoded.finished_data() {
        bytes if bytes.len() <= LONGEST_SCHEMA => Ok(Bytes::copy_from_slice(bytes)),
        _ => Err(Error::new(ErrorKind::Unsupported, "a schema may take up to 256 MiB")),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Schema> {
    decode_schema(bytes).map_err(|cause| violation(format!("its schema is malformed: {cause}")))
}

/// The schemas that a connection has met lately. Reads of one table, or of tables that are alike, decode theirs once.
#[derive(Default)]
pub(super) struct Schemas {
    known: HashMap<Bytes, Arc<Shape>>,
    encoded_len: usize,
}

impl Schemas {
    /// They are all forgotten when their encodings add up to more than this.
    const MOST_BYTES: usize = 1 << 20;

    pub(super) fn decode(&mut self, bytes: &Bytes) -> Result<Arc<Shape>> {
        if let Some(schema) = self.known.get(bytes) {
            return Ok(schema.clone());
        }
        if self.encoded_len > Self::MOST_BYTES {
            *self = Self::default();
        }
        let schema = Arc::new(Shape::of(decode(bytes)?.into()));
        self.encoded_len += bytes.len();
        self.known.insert(bytes.clone(), schema.clone());
        Ok(schema)
    }
}
