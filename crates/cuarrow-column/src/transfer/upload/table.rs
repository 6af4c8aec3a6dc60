//! Uploading a table as its chunks arrive.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow_array::ArrayRef;
use arrow_schema::{Field, FieldRef, Schema, SchemaRef};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::dictionaries::UploadedDictionaries;
use super::finish::finish;
use super::level::LevelPlan;
use super::piece::Piece;
use super::steps::{append, new_level, plan_and_send};
use super::target::{PartialUploads, TargetBuffer};
use crate::batch::DeviceRecordBatch;
use crate::error::{in_column, invalid_argument};

/// One step of a [`TableUpload`]: a number of rows, and each column's chunks of those rows on the host. The columns may
/// be divided into chunks at different rows.
pub type HostChunks = (usize, Vec<Vec<ArrayRef>>);

/// Uploads a table that arrives a few chunks at a time, as one batch.
///
/// If you have all the chunks already, [`DeviceRecordBatch::from_host_chunks`] does this in one call.
#[derive(Debug)]
pub struct TableUpload {
    schema: SchemaRef,
    levels: Vec<LevelPlan>,
    partial: PartialUploads,
    rows: usize,
    may_widen: bool,
    ctx: ExecContext,
    out: Resource,
}

impl TableUpload {
    /// Starts an upload to `out`, with no rows yet. If you know the exact number of `rows` that there will be, pass it,
    /// which saves a copy on the device. Fails if arrays of a column's type cannot exist.
    pub fn new(schema: SchemaRef, rows: Option<usize>, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let level = |field: &FieldRef| new_level(field, rows).map_err(|error| in_column(field, error));
        let levels = schema.fields().iter().map(level).collect::<Result<_>>()?;
        Ok(Self {
            schema,
            levels,
            partial: PartialUploads::default(),
            rows: 0,
            may_widen: false,
            ctx: ctx.clone(),
            out: out.clone(),
        })
    }

    /// Lets a column that outgrows its type get a wider type, such as `LargeUtf8` for `Utf8`, or wider dictionary keys.
    /// Otherwise such a column is an error.
    #[must_use]
    pub fn widening(self) -> Self {
        Self { may_widen: true, ..self }
    }

    /// Adds the rows of each step. One step's values are uploaded while another thread gets the next step. Before each
    /// such upload, `before_sending` is called on this thread with the number of rows so far. Offsets, bitmaps and
    /// dictionaries stay on the host until [`finish`](Self::finish).
    ///
    /// Buffers whose size follows from the number of rows go straight to `out`. The others go to `ctx.temp()`, and are
    /// copied to `out` at the end, one at a time.
    ///
    /// Fails if a step's chunks do not match the schema or the step's number of rows. Any error ends the upload, and
    /// frees its memory.
    pub fn append(
        mut self,
        steps: impl IntoIterator<Item = Result<HostChunks>, IntoIter: Send>,
        mut before_sending: impl FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let (fields, all_rows) = (self.schema.fields(), AtomicUsize::new(self.rows));
        let plan = |levels: &mut [LevelPlan], (rows, columns): HostChunks| {
            if columns.len() != levels.len() {
                return Err(invalid_argument(format!(
                    "there are {} columns, where {} are expected",
                    columns.len(),
                    levels.len()
                )));
            }
            let total = all_rows
                .load(Relaxed)
                .checked_add(rows)
                .ok_or_else(|| invalid_argument("there are 2^64 rows or more"))?;
            for ((level, chunks), field) in levels.iter_mut().zip(columns).zip(fields) {
                append(level, &chunks).map_err(|error| in_column(field, error))?;
                if level.len != total {
                    return Err(in_column(
                        field,
                        invalid_argument(format!("its chunks do not add up to {rows} rows")),
                    ));
                }
            }
            all_rows.store(total, Relaxed);
            Ok(())
        };
        let can_send_early =
            |target: &TargetBuffer| !matches!(target.pieces.first(), Some(Piece::Integers { .. }));
        let send = |partial: &mut PartialUploads| {
            before_sending(all_rows.load(Relaxed)).and_then(|()| partial.send(&self.ctx, &self.out))
        };
        plan_and_send(&mut self.levels, &mut self.partial, can_send_early, steps.into_iter(), plan, send)?;
        Ok(Self { rows: all_rows.into_inner(), ..self })
    }

    /// Uploads the rest, and makes the batch. A dictionary that is in `known` is not uploaded again, so always use one
    /// `known` with the same `out`. Afterwards, `known` holds this batch's dictionaries.
    pub fn finish(self, known: &mut UploadedDictionaries) -> Result<DeviceRecordBatch> {
        let Self { mut schema, levels, partial, rows, may_widen, ctx, out } = self;
        let columns = finish(levels, partial, may_widen, known, &ctx, &out)
            .map_err(|failure| failure.naming_column(schema.fields()))?;
        if may_widen {
            let pairs = schema.fields().iter().zip(&columns);
            let fields =
                pairs.map(|(field, column)| Field::clone(field).with_data_type(column.data_type().clone()));
            schema =
                Arc::new(Schema::new_with_metadata(fields.collect::<Vec<_>>(), schema.metadata().clone()));
        }
        DeviceRecordBatch::from_parts(schema, columns, rows)
    }
}
