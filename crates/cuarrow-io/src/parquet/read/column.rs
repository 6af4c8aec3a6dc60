//! The Arrow type of one column of one file, and how the `parquet` crate is to decode it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatchReader;
use arrow_schema::{DataType, Field, Fields, IntervalUnit, TimeUnit};
use cuarrow_column::parts::check_type;
use cuarrow_memory::Result;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups};
use parquet::arrow::{FieldLevels, ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::{ConvertedType, Encoding, LogicalType, Type as PhysicalType};
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::file::ParquetFile;
use crate::error::unsupported;
use crate::parquet::OrInvalid;
use crate::parquet::schema::{
    LOGICAL_TYPE, is_byte_array, leaf_like, leaves, logical_type_as_text, schema_of, value_type, with_leaves,
    with_parquet_leaves,
};

/// The type of the 12 bytes of an INT96 timestamp or an interval. The `parquet` crate loses part of both, so it is made
/// to decode them as bytes.
pub(super) const RAW_12_BYTES: DataType = DataType::FixedSizeBinary(12);

pub(super) struct Column {
    pub(super) file: Arc<ParquetFile>,
    /// The field that the user gets, if the table has no other files.
    pub(super) field: Field,
    /// The field that the `parquet` crate decodes.
    pub(super) decoded: Field,
    /// The column's position in the file.
    pub(super) position: usize,
    /// The positions of the column's leaves in the file.
    pub(super) leaves: Range<usize>,
    /// A schema of this column alone, as it is decoded.
    pub(super) schema: SchemaDescriptor,
    levels: FieldLevels,
}

impl Column {
    /// `stored` is the Arrow field that the column probably had when it was written.
    pub(super) fn new(file: &Arc<ParquetFile>, position: usize, stored: Option<&Field>) -> Result<Self> {
        let file_schema = file.footer.file_metadata().schema_descr();
        let (root, leaf_range) = (
            &file_schema.root_schema().get_fields()[position],
            file.first_leaves[position]..file.first_leaves[position + 1],
        );
        let raw = with_parquet_leaves(root, &mut |leaf| {
            let info = leaf.get_basic_info();
            let is_raw = leaf.get_physical_type() == PhysicalType::INT96
                || info.converted_type() == ConvertedType::INTERVAL;
            is_raw.then(|| leaf_like(info, PhysicalType::FIXED_LEN_BYTE_ARRAY).with_length(12).build())
        })?;
        let schema = schema_of(vec![raw])?;
        let decode_as = |hint: Option<&Field>| {
            let hint = hint.map(|hint| Fields::from(vec![hint.clone()]));
            let levels = parquet_to_arrow_field_levels(&schema, ProjectionMask::all(), hint.as_ref())
                .or_invalid("its type cannot be read")?;
            let fields = reader(&levels, &file.footer, Vec::new(), 1)?.schema().fields().clone();
            Result::Ok((
                Field::clone(fields.first().ok_or_else(|| unsupported("it is a group with no columns"))?),
                levels,
            ))
        };

        // The stored Arrow type says which kind of list, string or decimal to make. `Leaf::choose` then corrects each leaf.
        let unhinted = decode_as(None)?.0;
        let stored = stored.filter(|stored| leaves(stored).len() == leaf_range.len());
        let without_dictionaries = |stored| {
            with_leaves(stored, &mut |leaf| leaf.clone().with_data_type(value_type(leaf.data_type()).clone()))
        };
        let hinted =
            stored.and_then(|stored| Some((decode_as(Some(&without_dictionaries(stored))).ok()?.0, stored)));
        let (hinted, stored) =
            hinted.map_or((unhinted.clone(), &unhinted), |(hinted, stored)| (hinted, stored));
        let hinted = with_metadata(hinted, [(LOGICAL_TYPE, logical_type_as_text(root.get_basic_info()))]);
        let all =
            leaves(&unhinted).into_iter().zip(leaves(&hinted)).zip(leaves(stored)).zip(leaf_range.clone());
        let choose = |(((unhinted, hinted), stored), position)| {
            Leaf { file, position, descriptor: file_schema.column(position), unhinted, hinted, stored }
                .choose()
        };
        let (decoded, wanted): (Vec<_>, Vec<_>) = all.map(choose).unzip();
        let assemble = |leaves: Vec<Field>| {
            let mut leaves = leaves.into_iter();
            with_leaves(&hinted, &mut |leaf| leaves.next().unwrap_or_else(|| leaf.clone()))
        };
        let (field, (decoded, levels)) = (assemble(wanted), decode_as(Some(&assemble(decoded)))?);
        check_type(field.data_type())?;
        Ok(Self { file: file.clone(), position, field, decoded, leaves: leaf_range, schema, levels })
    }

    /// A reader of `rows` rows at a time, given the pages of each leaf.
    pub(super) fn reader(
        &self,
        pages: Vec<Box<dyn PageReader>>,
        rows: usize,
    ) -> Result<ParquetRecordBatchReader> {
        reader(&self.levels, &self.file.footer, pages, rows)
    }

    /// For each leaf, whether it has INT96 timestamps.
    pub(super) fn int96_leaves(&self) -> impl Iterator<Item = bool> {
        let schema = self.file.footer.file_metadata().schema_descr();
        self.leaves.clone().map(|leaf| schema.column(leaf).physical_type() == PhysicalType::INT96)
    }
}

/// Adds the pairs that have a value, and whose key the field lacks.
fn with_metadata<'a>(field: Field, pairs: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Field {
    let mut metadata = field.metadata().clone();
    for (key, value) in pairs.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        if !metadata.contains_key(key) {
            metadata.insert(key, value);
        }
    }
    field.with_metadata(metadata)
}

/// A leaf column, with the three fields from which its Arrow type is chosen.
struct Leaf<'a> {
    file: &'a ParquetFile,
    position: usize,
    descriptor: ColumnDescPtr,
    /// The field that follows from the Parquet type alone.
    unhinted: &'a Field,
    /// The field that follows from the Parquet type, with the stored type as a hint.
    hinted: &'a Field,
    /// The field that the writer was given.
    stored: &'a Field,
}

impl Leaf<'_> {
    /// The field to decode, and the field that the user gets.
    fn choose(&self) -> (Field, Field) {
        use DataType::*;
        // Parquet lacks some of Arrow's types. pyarrow gives the nearest type that Parquet has. So does cuarrow, unless
        // cuarrow wrote the file. Files from cuarrow's first release name parquet-rs as their writer.
        let is_by_cuarrow = self.file.was_written_by("cuarrow") || self.file.was_written_by("parquet-rs");
        let (stored, info) =
            (value_type(self.stored.data_type()), self.descriptor.self_type().get_basic_info());
        let same = |data_type: DataType| (data_type.clone(), data_type);
        let (decoded, wanted) = match (self.unhinted.data_type(), stored) {
            _ if self.descriptor.physical_type() == PhysicalType::INT96 => {
                (RAW_12_BYTES, Timestamp(TimeUnit::Nanosecond, None))
            }
            (_, Interval(_)) if info.converted_type() == ConvertedType::INTERVAL => {
                (RAW_12_BYTES, stored.clone())
            }
            _ if info.converted_type() == ConvertedType::INTERVAL => {
                (RAW_12_BYTES, Interval(IntervalUnit::MonthDayNano))
            }
            (Timestamp(unit, zone), Timestamp(stored_unit, stored_zone)) => {
                let zone = zone.as_ref().map(|utc| stored_zone.as_ref().unwrap_or(utc).clone());
                let has_seconds =
                    is_by_cuarrow && (unit, stored_unit) == (&TimeUnit::Millisecond, &TimeUnit::Second);
                (
                    Timestamp(*unit, zone.clone()),
                    Timestamp(if has_seconds { *stored_unit } else { *unit }, zone),
                )
            }
            (unhinted @ Time32(_), Time32(_)) | (unhinted @ Date32, Date64) => {
                (unhinted.clone(), if is_by_cuarrow { stored } else { unhinted }.clone())
            }
            // The stored type may be out of date, and using it would then move the decimal point.
            (unhinted, _)
                if precision_and_scale(unhinted) != precision_and_scale(self.hinted.data_type()) =>
            {
                same(unhinted.clone())
            }
            _ => same(self.hinted.data_type().clone()),
        };

        let is_ordered = self.stored.dict_is_ordered() == Some(true);
        let (decoded, wanted) = match self.stored.data_type() {
            Dictionary(keys, _) if is_byte_array(&wanted) => {
                (Dictionary(Int32.into(), decoded.into()), Dictionary(keys.clone(), wanted.into()))
            }
            Dictionary(keys, _) if is_by_cuarrow && wanted != Null => {
                (decoded, Dictionary(keys.clone(), wanted.into()))
            }
            _ => (decoded, wanted),
        };
        let is_utc =
            matches!(info.logical_type_ref(), Some(LogicalType::Time(time)) if time.is_adjusted_to_u_t_c);
        let pairs = self.unhinted.metadata().iter().map(|(key, value)| (key.as_str(), Some(value.clone())));
        let pairs =
            pairs.chain([(LOGICAL_TYPE, logical_type_as_text(info)), (UTC_TIME, is_utc.then(String::new))]);
        let field = with_metadata(self.hinted.clone(), pairs);
        let is_ordered = is_ordered && matches!(decoded, Dictionary(..)) && self.keeps_order();
        (field.clone().with_data_type(decoded), field.with_data_type(wanted).with_dict_is_ordered(is_ordered))
    }

    /// Whether the file still records how a dictionary was ordered. It does if every value is a key into the dictionary
    /// that the writer was given. The `parquet` crate's writer makes a dictionary of its own, which loses the order.
    fn keeps_order(&self) -> bool {
        let is_key_encoding =
            |encoding| matches!(encoding, Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY);
        let has_only_keys = |chunk: &ColumnChunkMetaData| match chunk.page_encoding_stats_mask() {
            Some(encodings) => encodings.encodings().all(is_key_encoding),
            None => chunk.encodings().any(is_key_encoding),
        };
        let is_all_null = |chunk: &ColumnChunkMetaData| {
            chunk.num_values() == 0
                || chunk.statistics().and_then(|statistics| statistics.null_count_opt())
                    == Some(chunk.num_values() as u64)
        };
        let mut chunks = self.file.footer.row_groups().iter().map(|group| group.column(self.position));
        !self.file.was_written_by("parquet-rs")
            && chunks.all(|chunk| has_only_keys(chunk) || is_all_null(chunk))
    }
}

/// The `parquet` crate writes a time of day as UTC if its field has this key.
const UTC_TIME: &str = "adjusted_to_utc";

/// The precision and the scale of a decimal.
fn precision_and_scale(data_type: &DataType) -> Option<(u8, i8)> {
    use DataType::*;
    match *data_type {
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => Some((precision, scale)),
        _ => None,
    }
}

fn reader(
    levels: &FieldLevels,
    footer: &ParquetMetaData,
    pages: Vec<Box<dyn PageReader>>,
    rows: usize,
) -> Result<ParquetRecordBatchReader> {
    let pages = GivenPages { footer, leaves: RefCell::new(pages.into_iter().map(Some).collect()) };
    ParquetRecordBatchReader::try_new_with_row_groups(levels, &pages, rows, None)
        .or_invalid("it cannot be decoded")
}

/// Hands the `parquet` crate the pages of each leaf, once.
struct GivenPages<'a> {
    footer: &'a ParquetMetaData,
    leaves: RefCell<Vec<Option<Box<dyn PageReader>>>>,
}

impl RowGroups for GivenPages<'_> {
    /// Only a reader of no columns calls this method.
    fn num_rows(&self) -> usize {
        0
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        Ok(Box::new(OneChunk(self.leaves.borrow_mut().get_mut(leaf).and_then(Option::take))))
    }

    /// Only a reader of row numbers calls this method.
    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.footer
    }
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneChunk {}
