//! Choosing the Parquet type of one column, and encoding the column for one row group.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
use cuarrow_column::parts::with_child_fields;
use cuarrow_memory::Result;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression as Codec, ConvertedType, Encoding, LogicalType, Type as PhysicalType};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::CANNOT_ENCODE;
use super::categories::{Categories, has_categories};
use super::convert::{convert, expanded};
use crate::error::unsupported;
use crate::parquet::OrInvalid;
use crate::parquet::schema::{
    is_byte_array, leaf_like, leaves, logical_type_of, schema_of, value_type, with_leaves,
    with_parquet_leaves,
};

pub(super) struct Column {
    /// The field that the file's Arrow schema records, which is the field that is read back.
    pub(super) stored: Field,
    pub(super) parquet_type: TypePtr,
    /// The field that the `parquet` crate is given. For a leaf with [`Categories`] it has only the keys, since the
    /// crate would otherwise make a dictionary of its own.
    given: Field,
    given_schema: SchemaDescriptor,
}

impl Column {
    pub(super) fn new(field: &Field) -> Result<Self> {
        let stored = stored(field);
        let stored_leaves = leaves(&stored);
        if let Some(leaf) =
            stored_leaves.iter().find(|leaf| leaf.dict_is_ordered() == Some(true) && !has_categories(leaf))
        {
            let values = value_type(leaf.data_type());
            return Err(unsupported(format!(
                "Parquet keeps the order of a dictionary only for text and binary, not for {values}"
            )));
        }
        if stored_leaves.iter().any(|leaf| value_type(leaf.data_type()) == &DataType::FixedSizeBinary(0)) {
            return Err(unsupported("Parquet cannot hold binary values of width zero"));
        }
        let nearest = with_leaves(&stored, &mut |leaf| {
            leaf.clone().with_data_type(nearest_type(value_type(leaf.data_type())))
        });
        let schema = ArrowSchemaConverter::new().convert(&Schema::new(vec![nearest.clone()]));
        let schema = schema.map_err(|cause| unsupported("Parquet cannot hold it").with_source(cause))?;

        let mut stored_leaf = stored_leaves.iter();
        let mut parquet_type = with_parquet_leaves(&schema.root_schema().get_fields()[0], &mut |leaf| {
            let (field, same) =
                (stored_leaf.next()?, leaf_like(leaf.get_basic_info(), leaf.get_physical_type()));
            match (value_type(field.data_type()), logical_type_of(field)) {
                (DataType::Interval(_), _) => {
                    Some(same.with_length(12).with_converted_type(ConvertedType::INTERVAL).build())
                }
                (values, logical @ Some(_)) if is_byte_array(values) => {
                    Some(same.with_logical_type(logical).build())
                }
                _ => None,
            }
        })?;
        if let (DataType::Struct(_), logical @ Some(LogicalType::Variant(_))) =
            (stored.data_type(), logical_type_of(&stored))
        {
            let info = parquet_type.get_basic_info();
            let group = Type::group_type_builder(info.name())
                .with_repetition(info.repetition())
                .with_id(info.has_id().then(|| info.id()));
            let group = group.with_logical_type(logical).with_fields(parquet_type.get_fields().into());
            parquet_type = Arc::new(group.build().or_invalid("its type is impossible")?);
        }

        let mut stored_leaf = stored_leaves.iter();
        let with_keys = with_parquet_leaves(&parquet_type, &mut |leaf| {
            has_categories(stored_leaf.next()?)
                .then(|| leaf_like(leaf.get_basic_info(), PhysicalType::INT32).build())
        })?;
        let mut stored_leaf = stored_leaves.iter();
        let given = with_leaves(&nearest, &mut |leaf| match stored_leaf.next() {
            Some(stored) if has_categories(stored) => {
                Field::new(leaf.name(), DataType::Int32, leaf.is_nullable())
            }
            _ => leaf.clone(),
        });
        Ok(Self { parquet_type, given, given_schema: schema_of(vec![with_keys])?, stored })
    }

    /// Encodes chunks of the type `field` as one row group. For each leaf, it returns some bytes, and metadata that
    /// says where the leaf's pages are in those bytes.
    pub(super) fn encode(
        &self,
        field: &Field,
        chunks: &[ArrayRef],
        codec: Codec,
    ) -> Result<Vec<(Bytes, ColumnCloseResult)>> {
        let chunks = chunks.iter().map(|chunk| {
            if field.data_type() == self.stored.data_type() {
                Ok(chunk.clone())
            } else {
                expanded(chunk, self.stored.data_type())
            }
        });
        let chunks = chunks.collect::<Result<Vec<_>>>()?;
        let mut categories = Categories::of(&self.stored, &chunks)?;

        let mut properties = WriterProperties::builder()
            .set_compression(codec)
            .set_max_row_group_row_count(None)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        for (leaf, _) in
            self.given_schema.columns().iter().zip(&categories).filter(|(_, categories)| categories.is_some())
        {
            properties = properties
                .set_column_dictionary_enabled(leaf.path().clone(), false)
                .set_column_encoding(leaf.path().clone(), Encoding::PLAIN)
                .set_column_compression(leaf.path().clone(), Codec::UNCOMPRESSED);
        }
        // The column is written as a file of its own, in memory. Its pages are then copied to the real file.
        let options =
            ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let (schema, mut file) = (Arc::new(Schema::new(vec![self.given.clone()])), Vec::new());
        let writer = ArrowWriter::try_new_with_options(
            &mut file,
            schema.clone(),
            options.with_parquet_schema(self.given_schema.clone()),
        );
        let mut writer = writer.or_invalid(CANNOT_ENCODE)?;
        for chunk in chunks {
            let given = convert(chunk, self.given.data_type(), &mut categories.iter_mut())?;
            let batch = RecordBatch::try_new(schema.clone(), vec![given]).or_invalid(CANNOT_ENCODE)?;
            writer.write(&batch).or_invalid(CANNOT_ENCODE)?;
        }
        let (footer, file) = (writer.close().or_invalid(CANNOT_ENCODE)?, Bytes::from(file));

        let (group, schema) = (footer.row_group(0), schema_of(vec![self.parquet_type.clone()])?);
        let leaf = |(index, categories): (usize, Option<Categories>)| {
            let (bytes, metadata) = match categories {
                Some(categories) => {
                    categories.encode(&file, group.column(index), schema.column(index), codec)?
                }
                None => (file.clone(), group.column(index).clone()),
            };
            let (bytes_written, rows_written) = (metadata.compressed_size() as u64, group.num_rows() as u64);
            Ok((
                bytes,
                ColumnCloseResult {
                    bytes_written,
                    rows_written,
                    metadata,
                    bloom_filter: None,
                    column_index: None,
                    offset_index: None,
                },
            ))
        };
        categories.into_iter().enumerate().map(leaf).collect()
    }
}

/// The field as the file stores it. Parquet has neither runs nor dictionaries of nested values, so those are stored as
/// their values.
fn stored(field: &Field) -> Field {
    let of_values = |values: &DataType| stored(&field.clone().with_data_type(values.clone()));
    match field.data_type() {
        DataType::RunEndEncoded(_, values) => {
            of_values(values.data_type()).with_nullable(field.is_nullable() || values.is_nullable())
        }
        DataType::Dictionary(_, values)
            if values.is_nested()
                || matches!(**values, DataType::Dictionary(..) | DataType::RunEndEncoded(..)) =>
        {
            match field.dict_is_ordered() {
                // `Column::new` refuses an ordered dictionary of such values.
                Some(true) => field.clone(),
                _ => of_values(values),
            }
        }
        other => field.clone().with_data_type(with_child_fields(other, stored)),
    }
}

/// The nearest type that Parquet has, which other readers will see. The `parquet` crate would write the first three
/// types below as bare integers.
fn nearest_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        DataType::Interval(_) => DataType::FixedSizeBinary(12),
        other => other.clone(),
    }
}
