//! Uploading arrays. The chunks of a column go straight to their places in its final buffers.
//!
//! A [`Level`] plans one array from its chunks, and copies nothing. The threads that fill the staging memory then shift
//! offsets, bitmaps, keys and views as they copy them.

mod bits;
mod dictionaries;
mod finish;
mod level;
mod piece;
mod target;

use std::sync::Arc;

use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

pub use self::dictionaries::Uploaded;
use self::finish::finish;
use self::level::Level;
use self::piece::Piece;
use self::target::Target;
use super::Failure;
use crate::array::DeviceArray;
use crate::batch::{DeviceRecordBatch, assemble, in_column};
use crate::layout::check_type;

/// Uploads each array by itself. `dictionaries` do not go up again, and are replaced by those that these arrays have.
pub(crate) fn upload(
    arrays: &[&dyn Array],
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, Failure> {
    let mut levels = Vec::with_capacity(arrays.len());
    for (index, array) in arrays.iter().enumerate() {
        let (data, data_type) = (array.to_data(), array.data_type());
        let mut plan = || {
            check_type(data_type)?;
            levels.push(Level::new(data_type, false)?);
            levels[index].append(&[(&data, (0..data.len()).into())])
        };
        plan().map_err(Failure::in_array(index))?;
    }
    finish(levels, false, dictionaries, ctx, out)
}

/// Uploads the chunks of a column as one array.
pub(crate) struct ColumnUpload<'a> {
    level: Level,
    field: &'a Field,
    ctx: &'a ExecContext,
    out: &'a Resource,
}

impl<'a> ColumnUpload<'a> {
    /// The chunks will have exactly this many `rows`, if that is known.
    pub(crate) fn new(
        field: &'a Field,
        rows: Option<usize>,
        ctx: &'a ExecContext,
        out: &'a Resource,
    ) -> Result<Self> {
        Ok(Self { level: level_of(field, rows)?, field, ctx, out })
    }

    pub(crate) fn append(mut self, chunks: &[ArrayRef]) -> Result<Self> {
        append(&mut self.level, chunks).map(|()| self)
    }

    /// Sends what can go straight to its final buffer already.
    pub(crate) fn send(mut self) -> Result<Self> {
        let mut targets = Vec::new();
        self.level.find_targets(|target| target.final_size.is_some(), &mut targets);
        Target::send(targets, self.ctx, self.out).map(|()| self)
    }

    /// `dictionaries` do not go up again, and are replaced by those that this array has.
    pub(crate) fn finish(self, dictionaries: &mut Uploaded) -> Result<DeviceArray> {
        let mut arrays =
            finish(vec![self.level], false, dictionaries, self.ctx, self.out).map_err(Failure::into_error)?;
        arrays[0].take_order_from(self.field);
        Ok(arrays.swap_remove(0))
    }
}

fn level_of(field: &Field, rows: Option<usize>) -> Result<Level> {
    check_type(field.data_type())?;
    let mut level = Level::of(field)?;
    rows.into_iter().for_each(|rows| level.expect_rows(rows));
    Ok(level)
}

fn append(level: &mut Level, chunks: &[ArrayRef]) -> Result<()> {
    let data: Vec<_> = chunks.iter().map(|chunk| chunk.to_data()).collect();
    if let Some(other) = data.iter().map(|chunk| chunk.data_type()).find(|&own| own != &level.data_type) {
        return Err(mismatch(format!("a chunk is {other}, where {} is expected", level.data_type)));
    }
    level.append(&data.iter().map(|chunk| (chunk, (0..chunk.len()).into())).collect::<Vec<_>>())
}

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Uploads a table that arrives a few chunks at a time, as one batch.
///
/// If you have all the chunks already, [`DeviceRecordBatch::from_host_chunks`] does this in one call.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::TableUpload;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let chunk = record_batch!(("id", Int32, [1, 2]))?;
/// let columns = [vec![chunk.column(0).clone()]];
/// let upload = TableUpload::new(chunk.schema(), Some(4), &ctx, ctx.temp())?;
/// let batch = upload.append(2, &columns)?.send()?.append(2, &columns)?.finish(&mut Default::default())?;
/// assert_eq!(batch.to_host(&ctx)?, record_batch!(("id", Int32, [1, 2, 1, 2]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TableUpload {
    schema: SchemaRef,
    levels: Vec<Level>,
    rows: usize,
    widens: bool,
    ctx: ExecContext,
    out: Resource,
}

impl TableUpload {
    /// Starts with no rows. Pass the exact number of `rows` that there will be, if you know it.
    pub fn new(schema: SchemaRef, rows: Option<usize>, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let level = |field: &FieldRef| level_of(field, rows).map_err(|error| in_column(field, error));
        let levels = schema.fields().iter().map(level).collect::<Result<_>>()?;
        Ok(Self { schema, levels, rows: 0, widens: false, ctx: ctx.clone(), out: out.clone() })
    }

    /// Lets a column that outgrows its type have a wider one, such as `LargeUtf8` for `Utf8`, or wider dictionary keys.
    #[must_use]
    pub fn widening(self) -> Self {
        Self { widens: true, ..self }
    }

    /// Adds `rows` rows. Each column has them in any number of chunks, which are held until they have been sent.
    pub fn append(mut self, rows: usize, columns: &[Vec<ArrayRef>]) -> Result<Self> {
        if columns.len() != self.levels.len() {
            return Err(mismatch(format!(
                "there are {} columns, where {} are expected",
                columns.len(),
                self.levels.len()
            )));
        }
        self.rows =
            self.rows.checked_add(rows).ok_or_else(|| mismatch("there are 2^64 rows or more".into()))?;
        for ((level, chunks), field) in self.levels.iter_mut().zip(columns).zip(self.schema.fields()) {
            append(level, chunks).map_err(|error| in_column(field, error))?;
            if level.len != self.rows {
                return Err(in_column(field, mismatch(format!("its chunks do not add up to {rows} rows"))));
            }
        }
        Ok(self)
    }

    /// Uploads the values so far. Offsets, bitmaps and dictionaries stay on the host until the end.
    ///
    /// Buffers whose size follows from the number of rows go straight to `out`. The others go to `ctx.temp()`, and are
    /// copied to `out` at the end, one at a time.
    pub fn send(mut self) -> Result<Self> {
        let is_final = |target: &Target| !matches!(target.pieces.first(), Some(Piece::Integers { .. }));
        let mut targets = Vec::new();
        self.levels.iter_mut().for_each(|level| level.find_targets(is_final, &mut targets));
        Target::send(targets, &self.ctx, &self.out)?;
        Ok(self)
    }

    /// Uploads the rest. A dictionary that is in `known` does not go up again, and `known` then holds this batch's. So use
    /// one `known` with one `out`.
    pub fn finish(self, known: &mut Uploaded) -> Result<DeviceRecordBatch> {
        let Self { mut schema, levels, rows, widens, ctx, out } = self;
        let columns =
            finish(levels, widens, known, &ctx, &out).map_err(|failure| failure.among(schema.fields()))?;
        if widens {
            let types = columns.iter().map(|column| DataType::clone(column.data_type()));
            let fields =
                schema.fields().iter().zip(types).map(|(field, own)| Field::clone(field).with_data_type(own));
            schema =
                Arc::new(Schema::new_with_metadata(fields.collect::<Vec<_>>(), schema.metadata().clone()));
        }
        assemble(schema, columns, rows)
    }
}
