//! Aggregates on a GPU. Their kernels are all generated, in [`groups`](crate::cuda::codegen::groups).

use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::cuda::codegen::groups::{GroupKernels, Purpose};
use crate::cuda::primitives::gather::{SelectionKind, kernels_for};
use crate::kernel::load_in_parallel;
use crate::plan::{Grouping, Groups};

/// Runs a grouping. `keys` are the original key columns, which the grouping may have replaced by numbers.
pub(crate) fn aggregate(
    grouping: &Grouping,
    keys: &DeviceRecordBatch,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Groups> {
    let kernels = GroupKernels::new(grouping, Purpose::Aggregate(keys))?;

    let sources = grouping.measures.iter().filter_map(|measure| measure.source.clone());
    let gathered: Vec<DeviceArray> =
        keys.columns().iter().filter(|_| !kernels.gives_key).cloned().chain(sources).collect();
    let built_in: Vec<_> =
        kernels_for(&gathered, SelectionKind::Indices).filter(|_| !gathered.is_empty()).collect();
    load_in_parallel(kernels.build_kernels().chain([&kernels.finish]).chain(built_in), ctx);

    kernels.aggregate(ctx, out)
}
