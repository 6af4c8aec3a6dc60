//! Helpers that take batches apart and put them together.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_schema::{Field, FieldRef, Schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::Result;

use crate::errors::invalid;

/// The positions of the columns with these names.
pub(crate) fn column_indices(batch: &DeviceRecordBatch, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
    names.iter().map(|name| batch.index_of(name.as_ref())).collect()
}

/// A batch of `arrays`, with the column names of `like`. Each field takes the type of its new array.
pub(crate) fn replace_arrays(
    like: &DeviceRecordBatch,
    arrays: Vec<DeviceArray>,
) -> Result<DeviceRecordBatch> {
    let retype = |(field, array): (&FieldRef, DeviceArray)| match field.data_type() == array.data_type() {
        true => (field.clone(), array),
        false => (Arc::new(field.as_ref().clone().with_data_type(array.data_type().clone())), array),
    };
    batch_of(like.schema_ref().fields().iter().zip(arrays).map(retype), like.num_rows())
}

pub(crate) fn batch_of(
    columns: impl IntoIterator<Item = (FieldRef, DeviceArray)>,
    rows: usize,
) -> Result<DeviceRecordBatch> {
    let (fields, arrays): (Vec<_>, _) = columns.into_iter().unzip();
    DeviceRecordBatch::from_parts(Arc::new(Schema::new(fields)), arrays, rows)
}

/// Each column with its field.
pub(crate) fn fields_and_arrays(batch: &DeviceRecordBatch) -> impl Iterator<Item = (FieldRef, DeviceArray)> {
    batch.schema_ref().fields().iter().cloned().zip(batch.columns().iter().cloned())
}

/// The array, with a nullable field of this name.
pub(crate) fn named_column(name: &str, array: DeviceArray) -> (FieldRef, DeviceArray) {
    (Arc::new(Field::new(name, array.data_type().clone(), true)), array)
}

pub(crate) fn nullable(field: &Field) -> FieldRef {
    Arc::new(field.clone().with_nullable(true))
}

/// Fails if two of a result's columns would have the same name.
pub(crate) fn check_names_differ<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.into_iter().find(|&name| !seen.insert(name)) {
        Some(name) => Err(invalid(format!("two columns are named {name:?}"))),
        None => Ok(()),
    }
}
