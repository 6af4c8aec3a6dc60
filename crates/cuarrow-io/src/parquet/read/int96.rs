//! Choosing the unit of INT96 timestamps, which can lie outside the years that 64-bit nanoseconds reach.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, TimeUnit};
use cuarrow_memory::{ErrorKind, Result};

use super::batcher::{BatchLimits, Batcher, SCAN_BATCH_BYTES, SCAN_WINDOW_BYTES};
use super::column::Column;
use super::file::ParquetFile;
use super::table::{Table, TableColumn};
use crate::parquet::schema::with_leaves;
use crate::read_options::ReadOptions;

/// The same table, in whose schema each column of INT96 timestamps has a unit that holds all its values.
pub(super) fn with_int96_units(table: Table, options: &ReadOptions) -> Result<Table> {
    let fields = table.schema.fields().iter().zip(&table.columns).map(|(field, column)| match column {
        TableColumn::Stored(columns) => with_int96_unit(Field::clone(field), columns, &table.files, options),
        TableColumn::Folder(_) => Ok(Field::clone(field)),
    });
    let schema =
        Schema::new_with_metadata(fields.collect::<Result<Vec<_>>>()?, table.schema.metadata().clone());
    Ok(Table { schema: Arc::new(schema), ..table })
}

/// Gives a column's INT96 timestamps the unit of microseconds, if some do not fit nanoseconds. Their statistics have no
/// defined order, so only decoding them all can tell.
fn with_int96_unit(
    field: Field,
    columns: &Arc<[Column]>,
    files: &[Arc<ParquetFile>],
    options: &ReadOptions,
) -> Result<Field> {
    let Some(column) = columns.iter().find(|column| column.int96_leaves().any(|is_int96| is_int96)) else {
        return Ok(field);
    };
    let schema = Arc::new(Schema::new(vec![field.clone()]));
    let one_column =
        Arc::new(Table { files: files.into(), schema, columns: vec![TableColumn::Stored(columns.clone())] });
    let mut batcher =
        Batcher::start(one_column.clone(), one_column.groups(&ReadOptions::new())?, SCAN_WINDOW_BYTES)?;
    loop {
        options.check_not_stopped()?;
        match batcher.next(BatchLimits {
            rows: usize::MAX,
            bytes: SCAN_BATCH_BYTES,
            ends_at_dictionaries: false,
        }) {
            Ok(Some(_)) => {}
            Err(error) if error.kind() == ErrorKind::Arithmetic => break,
            // Any other error will be reported if those rows are read.
            Ok(None) | Err(_) => return Ok(field),
        }
    }
    let mut are_int96 = column.int96_leaves();
    Ok(with_leaves(&field, &mut |leaf| match are_int96.next() {
        Some(true) => leaf.clone().with_data_type(DataType::Timestamp(TimeUnit::Microsecond, None)),
        _ => leaf.clone(),
    }))
}
