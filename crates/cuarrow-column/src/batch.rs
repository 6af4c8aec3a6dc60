//! Columns of one length, with a schema.

use std::slice;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{Field, SchemaRef};
use cuarrow_memory::{Device, Error, ErrorKind, ExecContext, Resource, Result};

use crate::array::{DeviceArray, check_rows};
use crate::names::{matching_columns, position_of};
use crate::relocate::{Keep, Relocation};
use crate::structure::{common_device, invalid};
use crate::transfer::{self, TableUpload, Uploaded};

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

    /// As [`try_new`](Self::try_new), for columns that came with their schema from elsewhere. Other libraries let a column that
    /// is not nullable have nulls, so this does too. A batch with no columns can have rows.
    pub fn from_parts(schema: SchemaRef, mut columns: Vec<DeviceArray>, num_rows: usize) -> Result<Self> {
        let (fields, given) = (schema.fields().len(), columns.len());
        if fields != given {
            return Err(invalid(format!("the schema has {fields} fields, but there are {given} columns")));
        }
        for (field, column) in schema.fields().iter().zip(&mut columns) {
            check_column(field, column, num_rows).map_err(|error| in_column(field, error))?;
            column.take_order_from(field);
        }
        common_device(columns.iter().filter_map(DeviceArray::device))?;
        Ok(Self { schema, columns, num_rows })
    }

    fn check_nulls(&self) -> Result<()> {
        let mut columns = self.schema.fields().iter().zip(&self.columns);
        columns.try_for_each(|(field, column)| {
            check_nullable(field, column).map_err(|error| in_column(field, error))
        })
    }

    /// Uploads a batch. See [`DeviceArray::from_host`].
    pub fn from_host(batch: &RecordBatch, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Ok(Self::from_host_many(slice::from_ref(batch), ctx, out)?.swap_remove(0))
    }

    /// Uploads several batches. Dictionaries that are equal go up once, and are then shared.
    pub fn from_host_many(batches: &[RecordBatch], ctx: &ExecContext, out: &Resource) -> Result<Vec<Self>> {
        let arrays: Vec<&dyn Array> =
            batches.iter().flat_map(RecordBatch::columns).map(AsRef::as_ref).collect();
        let fields = batches.iter().flat_map(|batch| batch.schema_ref().fields().iter());
        let mut columns = transfer::upload(&arrays, &mut Default::default(), ctx, out)
            .map_err(|failure| failure.among(fields))?
            .into_iter();
        let join = |batch: &RecordBatch| {
            Self::from_parts(
                batch.schema(),
                columns.by_ref().take(batch.num_columns()).collect(),
                batch.num_rows(),
            )
        };
        batches.iter().map(join).collect()
    }

    /// Uploads the chunks of a table as one batch. Each goes straight to its place, and their dictionaries are merged.
    ///
    /// The chunks' columns are matched to `schema` by name.
    pub fn from_host_chunks(
        schema: SchemaRef,
        chunks: &[RecordBatch],
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        upload_as_one(schema, chunks, &mut Uploaded::default(), ctx, out)
    }

    /// Downloads the batch, waits for it, and validates it in full.
    pub fn to_host(&self, ctx: &ExecContext) -> Result<RecordBatch> {
        self.download(&mut Vec::new(), transfer::Landing::Ordinary(ctx))
    }

    /// Downloads the batch into pinned memory. See [`DeviceArray::to_host_pinned`].
    pub fn to_host_pinned(&self, ctx: &ExecContext, pinned: &Resource) -> Result<RecordBatch> {
        self.download(&mut Vec::new(), transfer::Landing::Pinned(ctx, pinned))
    }

    pub(crate) fn download(
        &self,
        dictionaries: &mut transfer::Dictionaries,
        landing: transfer::Landing<'_>,
    ) -> Result<RecordBatch> {
        let columns = transfer::download(&self.columns, dictionaries, landing)
            .map_err(|failure| failure.among(self.schema.fields()))?;
        self.with_host_columns(columns)
    }

    /// The batch on the host, given its downloaded columns. As in pyarrow, one that is not nullable may have nulls.
    pub(crate) fn with_host_columns(&self, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
        let shapes = self.columns.iter().map(|column| (column.data_type(), self.num_rows));
        if !shapes.eq(columns.iter().map(|column| (column.data_type(), column.len()))) {
            return Err(invalid("the batch does not match its schema"));
        }
        // SAFETY: the columns have the schema's types and this many rows.
        #[allow(unsafe_code)]
        Ok(unsafe { RecordBatch::new_unchecked(self.schema(), columns, self.num_rows) })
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

    /// The same batch with every buffer on `out`. See [`DeviceArray::ensure_on`].
    pub fn ensure_on(&self, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Relocation::new(Keep::OnOut, ctx, out).batch(self)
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

    /// The column with this name. `None` if there is none, or more than one: [`index_of`](Self::index_of) says which.
    pub fn column_by_name(&self, name: &str) -> Option<&DeviceArray> {
        self.index_of(name).ok().map(|index| &self.columns[index])
    }

    /// The position of the column with this name. Fails if there is none, or more than one.
    pub fn index_of(&self, name: &str) -> Result<usize> {
        position_of(name, &self.schema)
    }

    /// The device of the columns. A batch with no buffers is at home on any.
    pub fn device(&self) -> Option<&Device> {
        self.columns.iter().find_map(DeviceArray::device)
    }

    /// The same batch, with columns that hold the same values.
    pub(crate) fn with_columns(&self, columns: Vec<DeviceArray>) -> Self {
        Self { schema: self.schema(), columns, num_rows: self.num_rows }
    }
}

/// See [`DeviceRecordBatch::from_host_chunks`]. `dictionaries` do not go up again, and are replaced by this batch's.
pub(crate) fn upload_as_one(
    schema: SchemaRef,
    chunks: &[RecordBatch],
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let (mut columns, mut rows) = (vec![Vec::new(); schema.fields().len()], 0_usize);
    for (index, chunk) in chunks.iter().enumerate() {
        let positions = matching_columns(chunk.schema_ref(), &schema)
            .map_err(|error| error.context(format!("chunk {index}")))?;
        columns
            .iter_mut()
            .zip(positions)
            .for_each(|(column, position)| column.push(chunk.column(position).clone()));
        rows = rows.saturating_add(chunk.num_rows());
    }
    let batch = TableUpload::new(schema, None, ctx, out)?
        .append([Ok((rows, columns))], |_| Ok(()))?
        .finish(dictionaries)?;
    batch.check_nulls().map(|()| batch)
}

fn check_column(field: &Field, column: &DeviceArray, num_rows: usize) -> Result<()> {
    if column.data_type() != field.data_type() {
        return Err(invalid(format!(
            "it is {}, but the schema says {}",
            column.data_type(),
            field.data_type()
        )));
    }
    if column.len() != num_rows {
        return Err(invalid(format!("it has {} rows, but the batch has {num_rows}", column.len())));
    }
    Ok(())
}

pub(crate) fn check_nullable(field: &Field, column: &DeviceArray) -> Result<()> {
    if !field.is_nullable() && column.validity().is_some() && column.known_null_count() > Some(0) {
        return Err(invalid("it has nulls, but the schema says that it is not nullable"));
    }
    Ok(())
}

/// Names the column in which an error arose.
pub fn in_column(field: &Field, error: Error) -> Error {
    error.context(format!("column {:?}", field.name()))
}

/// Lets a function take batches and a reader's results alike.
impl From<DeviceRecordBatch> for Result<DeviceRecordBatch> {
    fn from(batch: DeviceRecordBatch) -> Self {
        Ok(batch)
    }
}
