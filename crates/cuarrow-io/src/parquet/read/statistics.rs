//! Reading a column's least and greatest value in each row group from a file's statistics.

use arrow_array::{Array, new_null_array};
use arrow_schema::DataType;
use cuarrow_compute::pruning::Bounds;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{ColumnOrder, SortOrder, Type as PhysicalType};
use parquet::file::metadata::ColumnChunkMetaData;

use super::column::{Column, RAW_12_BYTES};
use super::table::{Table, TableColumn};
use crate::parquet::catching_panics;
use crate::parquet::schema::value_type;

/// The bounds of a column in each row group of a file. Gives `None` if the statistics cannot be used.
pub(super) fn bounds_of(table: &Table, column: usize, file: usize) -> Option<Bounds> {
    let count = table.files[file].footer.num_row_groups();
    match &table.columns[column] {
        TableColumn::Folder(folder_column) => {
            let values = folder_column.repeated(file, count).ok()?;
            let is_null = values.null_count() > 0;
            Some(Bounds {
                min: values.clone(),
                max: values,
                may_be_null: vec![is_null; count],
                may_be_valid: vec![!is_null; count],
            })
        }
        // An ordered dictionary is compared by its own order, which the statistics do not follow.
        _ if table.schema.field(column).dict_is_ordered() == Some(true) => None,
        TableColumn::Stored(columns) => {
            catching_panics("statistics", || Ok(stored_bounds(&columns[file]))).ok()?
        }
    }
}

fn stored_bounds(column: &Column) -> Option<Bounds> {
    let (footer, leaf, data_type) =
        (&column.file.footer, column.leaves.start, value_type(column.decoded.data_type()));
    if data_type.is_nested() || data_type == &DataType::Null {
        return None;
    }
    let chunks = || footer.row_groups().iter().map(|group| group.column(leaf));
    let nulls = |chunk: &ColumnChunkMetaData| chunk.statistics()?.null_count_opt();
    let may_be_null = chunks().map(|chunk| column.decoded.is_nullable() && nulls(chunk) != Some(0)).collect();
    let may_be_valid = chunks().map(|chunk| nulls(chunk) != Some(chunk.num_values() as u64)).collect();

    // Old writers compared everything as signed numbers, or as signed bytes.
    let (schema, order) = (footer.file_metadata().schema_descr(), footer.file_metadata().column_order(leaf));
    let descriptor = schema.column(leaf);
    let is_bytes =
        matches!(descriptor.physical_type(), PhysicalType::BYTE_ARRAY | PhysicalType::FIXED_LEN_BYTE_ARRAY);
    let is_signed_number = !is_bytes && descriptor.sort_order() == SortOrder::SIGNED;
    let has_order = !matches!(order, ColumnOrder::UNDEFINED | ColumnOrder::UNKNOWN)
        && order.sort_order() != SortOrder::UNDEFINED;
    let has_deprecated_bounds = chunks()
        .filter_map(|chunk| chunk.statistics())
        .any(|statistics| statistics.is_min_max_deprecated() && statistics.min_bytes_opt().is_some());
    if data_type == &RAW_12_BYTES || !(is_signed_number || has_order && !has_deprecated_bounds) {
        let unknown = new_null_array(data_type, footer.num_row_groups());
        return Some(Bounds { min: unknown.clone(), max: unknown, may_be_null, may_be_valid });
    }
    let field = column.decoded.clone().with_data_type(data_type.clone());
    let converter = StatisticsConverter::from_column_index(leaf, &field, schema).ok()?;
    let (min, max) = (
        converter.row_group_mins(footer.row_groups()).ok()?,
        converter.row_group_maxes(footer.row_groups()).ok()?,
    );
    Some(Bounds { min, max, may_be_null, may_be_valid })
}
