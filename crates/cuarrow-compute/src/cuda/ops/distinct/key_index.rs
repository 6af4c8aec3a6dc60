//! A hash table from keys to the first row that has them.

use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::Kernel;
use crate::batch::{batch_of, fields_and_arrays, named_column};
use crate::cuda::codegen::groups::{GroupKernels, GroupTable, Matches, Purpose};
use crate::cuda::primitives::gather::{Sharing, gather_one};
use crate::cuda::primitives::selection::{Indices, Selection};
use crate::kernel::load_in_parallel;
use crate::plan::Grouping;
use crate::plan::order::values_of;

/// A hash table of some keys, together with the keys, which a search needs for comparing.
pub(crate) struct KeyIndex {
    /// If there are more keys than a kernel takes, the earlier keys have an index of their own. The row that it finds
    /// is then the first key of this index.
    earlier: Option<Box<KeyIndex>>,
    keys: Grouping,
    pub(crate) table: GroupTable,
}

impl KeyIndex {
    /// Builds the index on `out`. `purpose` must be `Index` or `Join`.
    ///
    /// While the build's kernels compile, so do `next_kernels`, and the kernel that looks up keys with the types of
    /// `probe`.
    pub(crate) fn new(
        keys: &DeviceRecordBatch,
        purpose: Purpose,
        mut probe: Option<&DeviceRecordBatch>,
        next_kernels: Vec<&'static Kernel>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let (mut earlier, mut table_keys) = (None, keys.clone());
        if let Some((first, last)) = split(keys)? {
            let table = Self::new(&first, purpose, None, vec![], ctx, out)?;
            table_keys = with_first_key(table.find_build_rows(ctx, out)?.into_array()?, &last)?;
            (earlier, probe) = (Some(Box::new(table)), None);
        }
        let keys = Grouping::of_keys(&table_keys, ctx)?;
        let kernels = GroupKernels::new(&keys, purpose)?;
        let look_up = probe.map(|probe| kernels.look_up(&Grouping::of_keys(probe, ctx)?)).transpose()?;
        load_in_parallel(kernels.build_kernels().chain(&look_up).chain(next_kernels), ctx);
        let mut table = kernels.build(ctx)?;
        if out != ctx.temp() {
            table.slots = table.slots.copy(ctx, out)?;
        }
        Ok(Self { earlier, keys, table })
    }

    pub(crate) fn rows(&self) -> usize {
        self.keys.rows
    }

    /// Looks up the rows that the table was built from.
    pub(crate) fn find_build_rows(&self, ctx: &ExecContext, out: &Resource) -> Result<Matches> {
        // SAFETY: the table was built from these keys.
        unsafe { self.table.look_up(&self.keys, &self.keys, ctx, out) }
    }

    /// For each row of `keys`, the first build row with the same keys, or null. The result is `UInt32`, on
    /// `ctx.temp()`.
    ///
    /// # Safety
    ///
    /// Nulls do not match in this index. The keys are validated, and their values are stored in the same way as the
    /// index's keys.
    pub(crate) unsafe fn find(&self, keys: &DeviceRecordBatch, ctx: &ExecContext) -> Result<DeviceArray> {
        // SAFETY: the caller's promise also holds for a subset of the keys, and for a dictionary's values. A
        // validated dictionary's keys are within its values.
        unsafe {
            let keys = match (&self.earlier, split(keys)?, keys.columns()) {
                (Some(earlier), Some((first, last)), _) => with_first_key(earlier.find(&first, ctx)?, &last)?,
                (.., [dictionary]) if values_of(dictionary).len() < dictionary.len() => {
                    let found =
                        self.find(&with_first_key(values_of(dictionary).clone(), &keys.project(&[])?)?, ctx)?;
                    let rows = Selection::Indices(Indices::of(dictionary, ctx)?);
                    return gather_one(&found, &rows, Sharing::ShareAll, ctx, ctx.temp());
                }
                _ => keys.clone(),
            };
            self.table.look_up(&Grouping::of_keys(&keys, ctx)?, &self.keys, ctx, ctx.temp())?.into_array()
        }
    }
}

/// If there are too many keys for one kernel, splits them into the earlier keys and the last keys. The last keys
/// leave room for one more.
fn split(keys: &DeviceRecordBatch) -> Result<Option<(DeviceRecordBatch, DeviceRecordBatch)>> {
    if keys.num_columns() <= Grouping::MAX_KEYS {
        return Ok(None);
    }
    let all: Vec<_> = (0..keys.num_columns()).collect();
    let (first, last) = all.split_at(all.len() + 1 - Grouping::MAX_KEYS);
    Ok(Some((keys.project(first)?, keys.project(last)?)))
}

fn with_first_key(key: DeviceArray, others: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
    let rows = key.len();
    batch_of([named_column("", key)].into_iter().chain(fields_and_arrays(others)), rows)
}
