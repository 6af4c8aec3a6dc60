//! Joining the rows of two batches by their keys.

mod index;
mod input;
mod options;
mod probe;

use std::fmt;

use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::check_same_device;
use cuarrow_memory::{Device, ExecContext, Resource, Result};

use self::index::JoinIndex;
use self::input::JoinInput;
pub use self::options::{JoinOptions, JoinType};
use self::probe::JoinProbe;
use super::validate_for_kernels;
use crate::plan::join::IndexUsage;
use crate::plan::order::value_type;

/// The rows of two batches whose keys are equal, in no fixed order. `on` names the keys.
///
/// The result has the left side's columns and then the right side's. Each key appears once: it comes from the right
/// side in a right join, and otherwise from the left. In a full join, a right row with no match supplies its own key.
///
/// Keys are compared as in [`aggregate`](crate::aggregate), except that a null matches nothing. Integers of different
/// types are compared by value. So are different layouts of text, different layouts of binary, and dictionaries.
/// Other keys need the same type on both sides, and in a full join every key does. The other columns may have any
/// type.
///
/// The hash table is built from the side with fewer rows, except that a full join on floats builds it from the right
/// side. This waits for the size of the result before it allocates the result. If each row of one side appears once
/// and in order, the result may share that side's columns.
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
    let _range = NvtxRange::new("join");
    let (options, right) = (options.into(), JoinInput::new("the right side", right, on, ctx)?);
    let left = JoinInput::left_of(&right, left, &options, ctx)?;
    // A full join takes a pair's keys from the probe side. Equal floats may differ in their bits (-0.0 and 0.0), so
    // the left side must probe for the result to have the left side's bits.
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
/// The table keeps the batch alive. Many threads can join with one table at once, each with its own context.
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
    /// Builds the hash table of the columns `on`. On a GPU, the table is allocated from `out`. On the host device, it
    /// is on the heap.
    pub fn new(right: &DeviceRecordBatch, on: &[&str], ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let _range = NvtxRange::new("join_table");
        let right = JoinInput::new("the right side", right, on, ctx)?;
        validate_for_kernels(&right.batch, ctx)?;
        let usage = IndexUsage { needs_pairs: true, probe: &right.keys, columns: right.batch.columns() };
        let index = JoinIndex::new(&right.keys, usage, ctx, out)?;
        Ok(Self { right, index, device: ctx.device().clone() })
    }

    /// Gives what [`join`] would give for `left` and this table's batch. Calls are independent, so a right or a full
    /// join includes every right row that this `left` does not match.
    pub fn join(
        &self,
        left: &DeviceRecordBatch,
        options: impl Into<JoinOptions>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceRecordBatch> {
        let _range = NvtxRange::new("join");
        check_same_device("table", &self.device, "context", ctx.device())?;
        let (right, index, options) = (&self.right, &self.index, &options.into());
        let left = &JoinInput::left_of(right, left, options, ctx)?;
        JoinProbe { left, right, index, is_left_built: false, options, ctx, out }
            .run(&left.keys_cast_to_match(right, ctx)?)
    }

    /// The batch that the table was built from.
    pub fn batch(&self) -> &DeviceRecordBatch {
        &self.right.batch
    }

    /// The device that the table was built on.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl fmt::Debug for JoinTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinTable({} rows on {})", Count(self.right.batch.num_rows()), self.device)
    }
}
