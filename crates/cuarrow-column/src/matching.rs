//! Matching a batch's columns to those of another schema, by name and by type.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};
use cuarrow_memory::Result;

use crate::batch::{DeviceRecordBatch, check_nullable};
use crate::error::{in_column, invalid_argument};
use crate::layout::{child_fields, child_types};
use crate::metadata::VALUES_PREFIX;
use crate::names::ColumnNames;

/// For each column of `wanted`, its position in `actual`. The two schemas must have the same names and types, in any
/// order.
///
/// A name may repeat only if both schemas have all their names in the same order.
pub(crate) fn matching_columns(actual: &Schema, wanted: &Schema) -> Result<Vec<usize>> {
    let (count, wanted) = (actual.fields().len(), wanted.fields());
    if count != wanted.len() {
        return Err(invalid_argument(format!("it has {count} columns, where {} are expected", wanted.len())));
    }
    let names = || wanted.iter().map(|field| field.name());
    let positions = match actual.fields().iter().map(|field| field.name()).eq(names()) {
        true => (0..count).collect(),
        false => ColumnNames::of(actual).positions(names())?,
    };
    for (field, &position) in wanted.iter().zip(&positions) {
        check_same_type(field, actual.field(position)).map_err(|error| in_column(field, error))?;
    }
    Ok(positions)
}

/// The batch with `schema` in place of its own, and its columns in that schema's order. No values are copied.
///
/// Fails unless the two schemas have the same names and [types](check_same_type), or if a column with nulls would
/// become one that is not nullable. A name may repeat only if both schemas have all their names in the same order.
pub fn with_schema(batch: &DeviceRecordBatch, schema: &SchemaRef) -> Result<DeviceRecordBatch> {
    let actual = batch.schema();
    let take = |(field, position): (&Arc<Field>, usize)| {
        let column = &batch.columns()[position];
        if actual.field(position).is_nullable() {
            check_nullable(field, column).map_err(|error| in_column(field, error))?;
        }
        Ok(column.clone())
    };
    let columns = schema.fields().iter().zip(matching_columns(&actual, schema)?).map(take);
    DeviceRecordBatch::from_parts(schema.clone(), columns.collect::<Result<_>>()?, batch.num_rows())
}

/// As [`with_schema`], for a caller that needs only the columns. A batch that has the schema's fields already is
/// returned as it is, with its own metadata.
pub fn with_column_order<'a>(
    batch: &'a DeviceRecordBatch,
    schema: &SchemaRef,
) -> Result<Cow<'a, DeviceRecordBatch>> {
    let actual = batch.schema_ref();
    let mut pairs = actual.fields().iter().zip(schema.fields());
    if Arc::ptr_eq(actual, schema)
        || actual.fields() == schema.fields() && pairs.all(|(a, b)| are_ordered_alike(a, b))
    {
        return Ok(Cow::Borrowed(batch));
    }
    with_schema(batch, schema).map(Cow::Owned)
}

/// The name and parameters of the field's extension type, if it has one.
fn extension(field: &Field) -> Option<(&str, &str)> {
    Some((field.extension_type_name()?, field.extension_type_metadata().unwrap_or_default()))
}

/// The field's type in words, for an error message. It includes any extension type.
pub fn describe_type(field: &Field) -> String {
    match extension(field) {
        Some((name, parameters)) => {
            format!("the extension type {name:?} {parameters:?} of {}", field.data_type())
        }
        None => field.data_type().to_string(),
    }
}

/// Checks that two fields agree in everything that gives a column's values their meaning: the type, the extension type,
/// and whether each dictionary is ordered. Their own names, and whether they are nullable, may differ.
pub fn check_same_type(expected: &Field, found: &Field) -> Result<()> {
    if expected.data_type() != found.data_type() || extension(expected) != extension(found) {
        return Err(invalid_argument(format!(
            "it is {}, where {} is expected",
            describe_type(found),
            describe_type(expected)
        )));
    }
    // These keys are part of the type: a Polars Enum's categories, and the extension type of a dictionary's values.
    let is_of_type = |key: &str| {
        key.starts_with("_PL_ENUM_VALUES")
            || key.strip_prefix(VALUES_PREFIX).is_some_and(|key| key.starts_with("ARROW:extension:"))
    };
    let differs =
        |key: &&String| is_of_type(key) && expected.metadata().get(key) != found.metadata().get(key);
    if let Some(key) = expected.metadata().keys().chain(found.metadata().keys()).find(differs) {
        return Err(invalid_argument(format!(
            "its dictionary has another type than is expected: the metadata {key:?} differs"
        )));
    }
    if !are_ordered_alike(expected, found) {
        return Err(invalid_argument("an ordered dictionary cannot be mixed with one that is not ordered"));
    }
    Ok(())
}

/// Whether two fields of equal type agree on which dictionaries are ordered. arrow-rs ignores that when it compares
/// fields.
fn are_ordered_alike(a: &Field, b: &Field) -> bool {
    fn inside(a: &DataType, b: &DataType) -> bool {
        child_fields(a).iter().zip(child_fields(b)).all(|(a, b)| a.dict_is_ordered() == b.dict_is_ordered())
            && child_types(a).iter().zip(child_types(b)).all(|(a, b)| inside(a, b))
    }
    a.data_type().is_primitive()
        || a.dict_is_ordered() == b.dict_is_ordered() && inside(a.data_type(), b.data_type())
}
