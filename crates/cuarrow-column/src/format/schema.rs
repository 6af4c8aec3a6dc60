//! Verifying Arrow's FlatBuffers with bounded work, and reading the schemas in them.

use std::collections::HashMap;

use arrow_ipc as fb;
use arrow_schema::{DataType, Schema};
use cuarrow_memory::{Error, ErrorKind, Result};

use super::pairs::{Table, escape_pairs, max_apparent_size};
use crate::error::{in_column, invalid_data};
use crate::layout::{MAX_DEPTH, check_depth, check_type, child_types};

/// Defines functions that verify a FlatBuffer and return its root. They name no type of the `flatbuffers` crate,
/// because arrow-ipc may change which major version of that crate it uses.
macro_rules! verifiers {
    ($($name:ident: $table:ident = $root:ident;)+) => {$(
        pub(super) fn $name(bytes: &[u8]) -> Result<fb::$table<'_>> {
            let mut limits = default_options(fb::$root);
            // One table can be referred to many times, so these limits bound the work as well as the size.
            limits.max_depth = MAX_DEPTH + 8;
            limits.max_tables = bytes.len() / 4;
            limits.max_apparent_size = max_apparent_size(bytes.len());
            fb::$root(&limits, bytes).or_else(|cause| {
                check_depth(if format!("{cause:?}") == "DepthLimitReached" { usize::MAX } else { 0 })?;
                Err(invalid_data(format!(
                    "its metadata is malformed: {}",
                    cause.to_string().lines().next().unwrap_or_default()
                )))
            })
        }
    )+};
}

verifiers! {
    verify_footer: Footer = root_as_footer_with_opts;
    verify_message: Message = root_as_message_with_opts;
    verify_schema: Schema = root_as_schema_with_opts;
}

/// The default of whichever type `verify` takes as its options.
fn default_options<'a, Options: Default, Root>(_verify: impl Fn(&Options, &'a [u8]) -> Root) -> Options {
    Options::default()
}

pub(super) fn schema_of(table: fb::Schema<'_>) -> Result<Schema> {
    if !table.endianness().equals_to_target_endianness() {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "it is big-endian, and only little-endian data can be read",
        ));
    }
    let schema = fb::convert::try_fb_to_schema(table)
        .map_err(|cause| invalid_data("its schema is impossible").with_source(cause))?;
    check_fields(&schema, check_type).map(|()| schema)
}

/// Reads a FlatBuffer whose root is a `Schema` table. The bytes need not be trusted. Fails if they are malformed or
/// big-endian, or if arrays of a column's type cannot exist.
pub fn decode_schema(bytes: &[u8]) -> Result<Schema> {
    schema_of(verify_schema(bytes)?)
}

/// As [`decode_schema`], for a stream's first message with its length in front. Parquet files keep their Arrow schema
/// in this form.
pub fn decode_schema_message(bytes: &[u8]) -> Result<Schema> {
    let mut message = bytes.get(message_start(bytes)..).unwrap_or_default().to_vec();
    escape_pairs(&mut message, Table::Message);
    schema_of(verify_message(&message)?.header_as_schema().ok_or_else(|| invalid_data("it is not a schema"))?)
}

/// The number of bytes before a message's metadata: its length and, since Arrow 0.15, a marker.
pub(super) fn message_start(bytes: &[u8]) -> usize {
    if bytes.starts_with(&[0xff; 4]) { 8 } else { 4 }
}

/// Checks that arrays of each column's type can exist, and that Arrow's IPC format can describe those types.
pub fn check_encodable(schema: &Schema) -> Result<()> {
    fn check(data_type: &DataType) -> Result<()> {
        if matches!(data_type, DataType::Dictionary(_, values) if matches!(**values, DataType::Dictionary(..)))
        {
            let message =
                "an Arrow schema cannot describe a dictionary whose values are directly a dictionary";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        child_types(data_type).into_iter().try_for_each(check)
    }
    check_fields(schema, |data_type| check_type(data_type).and_then(|()| check(data_type)))
}

fn check_fields(schema: &Schema, check: impl Fn(&DataType) -> Result<()>) -> Result<()> {
    schema
        .fields()
        .iter()
        .try_for_each(|field| check(field.data_type()).map_err(|error| in_column(field, error)))
}

pub(super) fn metadata_of<'a>(
    pairs: Option<impl IntoIterator<Item = fb::KeyValue<'a>>>,
) -> HashMap<String, String> {
    pairs.into_iter().flatten().filter_map(|pair| Some((pair.key()?.into(), pair.value()?.into()))).collect()
}

/// A type, with the id of each dictionary in it.
#[derive(Clone, PartialEq)]
pub(super) struct TypeWithIds {
    pub(super) data_type: DataType,
    /// The id, if this is a dictionary. Its one child is then its values.
    pub(super) id: Option<i64>,
    pub(super) children: Vec<TypeWithIds>,
}

impl TypeWithIds {
    /// The types of a schema's columns. With no `table` to give their ids, dictionaries are numbered in order, as Arrow
    /// C++ does.
    pub(super) fn of(schema: &Schema, table: Option<fb::Schema<'_>>) -> Vec<Self> {
        let (mut tables, mut count) = (table.and_then(|table| table.fields()).into_iter().flatten(), 0);
        schema.fields().iter().map(|field| Self::new(field.data_type(), tables.next(), &mut count)).collect()
    }

    fn new(data_type: &DataType, table: Option<fb::Field<'_>>, count: &mut i64) -> Self {
        if let DataType::Dictionary(_, values) = data_type {
            let id = table.and_then(|table| table.dictionary()).map_or(*count, |encoding| encoding.id());
            *count += 1;
            // One table describes both a dictionary and its values.
            return Self {
                data_type: data_type.clone(),
                id: Some(id),
                children: vec![Self::new(values, table, count)],
            };
        }
        let mut tables = table.and_then(|table| table.children()).into_iter().flatten();
        let children =
            child_types(data_type).into_iter().map(|child| Self::new(child, tables.next(), count)).collect();
        Self { data_type: data_type.clone(), id: None, children }
    }
}
