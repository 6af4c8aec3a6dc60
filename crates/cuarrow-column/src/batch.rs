//! [`DeviceRecordBatch`]: columns of one length, with a schema.

use std::sync::Arc;

use arrow_schema::{Field, SchemaRef};
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use crate::array::{DeviceArray, check_rows};
use crate::error::{in_column, invalid_data};
use crate::names::position_of;
use crate::structure::common_device;

/// An Arrow record batch whose columns are on a device. Cloning, slicing and projecting copy no values.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let batch = record_batch!(("id", Int32, [1, 2, 3]), ("name", Utf8, ["a", "b", "c"]))?;
/// let names = DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp())?.project(&[1])?;
/// assert_eq!(names.to_host(&ctx)?, batch.project(&[1])?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct DeviceRecordBatch {
    schema: SchemaRef,
    columns: Vec<DeviceArray>,
    num_rows: usize,
}

impl DeviceRecordBatch {
    /// Makes a batch of columns that match the schema, have one length and are on one device.
    pub fn try_new(schema: SchemaRef, columns: Vec<DeviceArray>) -> Result<Self> {
        let num_rows = columns.first().map_or(0, DeviceArray::len);
        let batch = Self::from_parts(schema, columns, num_rows)?;
        batch.check_nulls().map(|()| batch)
    }

    /// As [`try_new`](Self::try_new), for columns that came with their schema from another library or process. Other
    /// libraries allow nulls in a column that is not nullable, so this call does too. A batch with no columns can have
    /// rows.
    pub fn from_parts(schema: SchemaRef, mut columns: Vec<DeviceArray>, num_rows: usize) -> Result<Self> {
        let (fields, given) = (schema.fields().len(), columns.len());
        if fields != given {
            return Err(invalid_data(format!(
                "the schema has {fields} fields, but there are {given} columns"
            )));
        }
        for (field, column) in schema.fields().iter().zip(&mut columns) {
            check_column(field, column, num_rows).map_err(|error| in_column(field, error))?;
            column.set_ordered_from(field);
        }
        common_device(columns.iter().filter_map(DeviceArray::device))?;
        Ok(Self { schema, columns, num_rows })
    }

    /// Fails if a column that is not nullable is known to have nulls.
    pub(crate) fn check_nulls(&self) -> Result<()> {
        let mut columns = self.schema.fields().iter().zip(&self.columns);
        columns.try_for_each(|(field, column)| {
            check_nullable(field, column).map_err(|error| in_column(field, error))
        })
    }

    /// `len` rows from `offset`, sharing this batch's buffers.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        check_rows(offset, len, self.num_rows)?;
        let columns = self.columns.iter().map(|column| column.slice(offset, len)).collect::<Result<_>>()?;
        Ok(Self { schema: self.schema(), columns, num_rows: len })
    }

    /// The columns at these positions, in this order.
    pub fn project(&self, indices: &[usize]) -> Result<Self> {
        let schema = self.schema.project(indices).map_err(|cause| {
            Error::new(ErrorKind::InvalidArgument, "cannot project the batch").with_source(cause)
        })?;
        let columns = indices.iter().map(|&index| self.columns[index].clone()).collect();
        Ok(Self { schema: Arc::new(schema), columns, num_rows: self.num_rows })
    }

    /// The schema.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// The schema, borrowed.
    #[inline]
    pub fn schema_ref(&self) -> &SchemaRef {
        &self.schema
    }

    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.num_rows
    }

    /// The number of columns.
    pub fn num_columns(&self) -> usize {
        self.columns.len()
    }

    /// The columns, in the schema's order.
    pub fn columns(&self) -> &[DeviceArray] {
        &self.columns
    }

    /// The column with this name. Gives `None` if there is no such column, or more than one:
    /// [`index_of`](Self::index_of) says which.
    pub fn column_by_name(&self, name: &str) -> Option<&DeviceArray> {
        self.index_of(name).ok().map(|index| &self.columns[index])
    }

    /// The position of the column with this name. Fails if there is none, or more than one.
    pub fn index_of(&self, name: &str) -> Result<usize> {
        position_of(name, &self.schema)
    }

    /// The device of the columns. A batch with no buffers has no device, and can be used on any.
    pub fn device(&self) -> Option<&Device> {
        self.columns.iter().find_map(DeviceArray::device)
    }

    /// The same batch with other columns, which must hold the same values as the present ones.
    pub(crate) fn with_columns(&self, columns: Vec<DeviceArray>) -> Self {
        Self { schema: self.schema(), columns, num_rows: self.num_rows }
    }
}

fn check_column(field: &Field, column: &DeviceArray, num_rows: usize) -> Result<()> {
    if column.data_type() != field.data_type() {
        return Err(invalid_data(format!(
            "it is {}, but the schema says {}",
            column.data_type(),
            field.data_type()
        )));
    }
    if column.len() != num_rows {
        return Err(invalid_data(format!("it has {} rows, but the batch has {num_rows}", column.len())));
    }
    Ok(())
}

pub(crate) fn check_nullable(field: &Field, column: &DeviceArray) -> Result<()> {
    if !field.is_nullable() && column.validity().is_some() && column.known_null_count() > Some(0) {
        return Err(invalid_data("it has nulls, but the schema says that it is not nullable"));
    }
    Ok(())
}

/// Lets one function accept both an iterator of batches and an iterator of results, such as a reader.
impl From<DeviceRecordBatch> for Result<DeviceRecordBatch> {
    fn from(batch: DeviceRecordBatch) -> Self {
        Ok(batch)
    }
}
