//! Joining the rows of two batches by their keys.

mod index;
mod input;
mod probe;
mod options;

use std::fmt;

use cuarrow_base::{Count, Profiled};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::check_same_device;
use cuarrow_memory::{Device, ExecContext, Resource, Result};

use self::index::JoinIndex;
use self::input::JoinInput;
use self::probe::JoinProbe;
pub use self::options::{JoinOptions, JoinType};
use super::validate_for_kernels;
use crate::plan::join::IndexUsage;
use crate::plan::order::value_type;

/// The rows of two batches whose keys are equal, in no fixed order. `on` names the keys.
///
/// The result has the left's columns and then the right's, with each key once: the right's in a right join, and
/// otherwise the left's. In a full join, a right row with no match gives its own key.
///
/// Keys are compared as in [`aggregate`](crate::aggregate), except that a null matches nothing. Integers of different
/// types are compared by value, and so are the layouts of text, those of binary, and dictionaries. Other keys need the
/// same type on both sides, as all do in a full join. The other columns may have any type.
///
/// The hash table is built on the side with fewer rows, or on the right in a full join by floats. This waits for the size
/// of the result before it allocates it. If each row of one side appears once and in order, the result may share that side's
/// columns.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{JoinType, join};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let up = |batch| DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp());
/// let flights = up(record_batch!(("to", Utf8, ["IAH", "MIA"]), ("delay", Int64, [2, 75]))?)?;
/// let airports = up(record_batch!(("to", Utf8, ["MIA"]), ("city", Utf8, ["Miami"]))?)?;
/// let joined = join(&flights, &airports, &["to"], JoinType::Inner, &ctx, ctx.temp())?;
/// let expected = record_batch!(("to", Utf8, ["MIA"]), ("delay", Int64, [75]), ("city", Utf8, ["Miami"]))?;
/// assert_eq!(joined.to_host(&ctx)?, expected);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn join(
    left: &DeviceRecordBatch,
    right: &DeviceRecordBatch,
    on: &[&str],
    options: impl Into<JoinOptions>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = Profiled::new("join");
    let (options, right) = (options.into(), JoinInput::new("the right side", right, on, ctx)?);
    let left = JoinInput::left_of(&right, left, &options, ctx)?;
    // A full join takes a pair's keys from the side that probes, and equal floats may differ in their bits.
    let has_floats = left.keys.columns().iter().any(|key| value_type(key.data_type()).is_floating());
    let must_left_probe = options.how == JoinType::Full && has_floats;
    let is_left_built = left.batch.num_rows() < right.batch.num_rows() && !must_left_probe;
    let (probe, build) = if is_left_built { (&right, &left) } else { (&left, &right) };
    let usage = IndexUsage {
        needs_pairs: !matches!(options.how, JoinType::Semi | JoinType::Anti),
        probe: &probe.keys_cast_to_match(build, ctx)?,
        columns: &[left.batch.columns(), right.batch.columns()].concat(),
    };
    let index = &JoinIndex::new(&build.keys, usage, ctx, ctx.temp())?;
    JoinProbe { left: &left, right: &right, index, is_left_built, options: &options, ctx, out }
        .run(usage.probe)
}

/// The right side of a join with its hash table, which is built once for any number of left sides.
///
/// It keeps the batch. Many threads can join with it at once, each with its own context.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{JoinTable, JoinType};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let up = |batch| DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp());
/// let closed = JoinTable::new(&up(record_batch!(("to", Utf8, ["MIA"]))?)?, &["to"], &ctx, ctx.temp())?;
/// let flights = up(record_batch!(("to", Utf8, ["IAH", "MIA"]))?)?;
/// let flying = closed.join(&flights, JoinType::Anti, &ctx, ctx.temp())?;
/// assert_eq!(flying.to_host(&ctx)?, record_batch!(("to", Utf8, ["IAH"]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct JoinTable {
    right: JoinInput,
    index: JoinIndex,
    device: Device,
}

impl JoinTable {
    /// Builds the hash table of the columns `on`. On a GPU it lies on `out`, and on the host device on the heap.
    pub fn new(right: &DeviceRecordBatch, on: &[&str], ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let _range = Profiled::new("join_table");
        let right = JoinInput::new("the right side", right, on, ctx)?;
        validate_for_kernels(&right.batch, ctx)?;
        let usage = IndexUsage { needs_pairs: true, probe: &right.keys, columns: right.batch.columns() };
        let index = JoinIndex::new(&right.keys, usage, ctx, out)?;
        Ok(Self { right, index, device: ctx.device().clone() })
    }

    /// What [`join`] gives for `left` and this table's batch. Each call is a join of its own, so a right or a full join
    /// gives the right rows that this `left` does not match.
    pub fn join(
        &self,
        left: &DeviceRecordBatch,
        options: impl Into<JoinOptions>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceRecordBatch> {
        let _range = Profiled::new("join");
        check_same_device("table", &self.device, "context", ctx.device())?;
        let (right, index, options) = (&self.right, &self.index, &options.into());
        let left = &JoinInput::left_of(right, left, options, ctx)?;
        JoinProbe { left, right, index, is_left_built: false, options, ctx, out }
            .run(&left.keys_cast_to_match(right, ctx)?)
    }

    /// The batch that it was built from.
    pub fn batch(&self) -> &DeviceRecordBatch {
        &self.right.batch
    }

    /// The device that it was built on.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl fmt::Debug for JoinTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinTable({} rows on {})", Count(self.right.batch.num_rows()), self.device)
    }
}
