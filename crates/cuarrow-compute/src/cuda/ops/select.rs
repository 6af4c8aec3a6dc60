//! `filter`, `take` and `compact` on a GPU, which need no kernels beyond the primitives.

use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::validate::{check_indices, check_indices_kernel};
use crate::columns::{Columns, ColumnsExt};
use crate::cuda::codegen;
use crate::cuda::primitives::faults::Faults;
use crate::cuda::primitives::gather::{SelectionKind, Sharing, gather, kernels_for};
use crate::cuda::primitives::selection::{Indices, Mask, Selection};
use crate::kernel::load_in_parallel;
use crate::plan::Program;

/// The input's columns and then the programs' outputs, in the rows that `mask` keeps. Also returns the number of
/// those rows.
///
/// # Safety
///
/// The input and the programs' inputs are validated, and have the rows of the mask, which is boolean.
pub(crate) unsafe fn select(
    input: &impl Columns,
    programs: &[Program],
    mask: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(Vec<DeviceArray>, usize)> {
    let generated =
        programs.iter().map(|program| codegen::kernel(program, true)).collect::<Result<Vec<_>>>()?;
    let built_in: Vec<_> = kernels_for(input.arrays(), SelectionKind::Mask).chain(Mask::kernels()).collect();
    load_in_parallel(generated.iter().chain(built_in), ctx);
    let mask = Mask::of(mask, ctx)?;
    let (rows, keeps_all) = (mask.count, mask.count == input.rows());
    // SAFETY: the caller's promise.
    unsafe {
        let computed = codegen::run(programs, input.rows(), Some(&mask), ctx, out)?;
        let mut arrays = match keeps_all {
            true => input.arrays().to_vec(),
            false => gather(input.arrays(), &Selection::Mask(mask), Sharing::ShareAll, ctx, out)?,
        };
        arrays.extend(computed);
        Ok((arrays, rows))
    }
}

/// The rows at `indices`, or else the first row of `indices` that is out of bounds.
///
/// # Safety
///
/// The input is validated, and the indices are integers.
pub(crate) unsafe fn take(
    input: &impl Columns,
    indices: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Result<Vec<DeviceArray>, usize>> {
    load_in_parallel(
        kernels_for(input.arrays(), SelectionKind::Indices).chain([check_indices_kernel()]),
        ctx,
    );
    let mut faults = Faults::new(1, ctx)?;
    check_indices(indices, input.rows(), faults.reporter(0), ctx)?;
    if let Some((_, fault)) = faults.first(ctx)? {
        return Ok(Err(fault.row));
    }
    let rows = Selection::Indices(Indices::of(indices, ctx)?);
    // SAFETY: the caller's promise, and the check above.
    unsafe { gather(input.arrays(), &rows, Sharing::ShareAll, ctx, out) }.map(Ok)
}

/// # Safety
///
/// As [`take`], and each index is null or is one of the input's rows.
pub(crate) unsafe fn take_unchecked(
    input: &impl Columns,
    indices: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    load_in_parallel(kernels_for(input.arrays(), SelectionKind::Indices), ctx);
    // SAFETY: the caller's promise.
    unsafe {
        gather(input.arrays(), &Selection::Indices(Indices::of(indices, ctx)?), Sharing::ShareAll, ctx, out)
    }
}

/// # Safety
///
/// The input is validated.
pub(crate) unsafe fn compact(
    input: &impl Columns,
    copies_dictionaries: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    load_in_parallel(kernels_for(input.arrays(), SelectionKind::Indices), ctx);
    let sharing = if copies_dictionaries { Sharing::CopyAll } else { Sharing::ShareDictionaries };
    // SAFETY: the caller's promise, and these are the input's rows.
    unsafe { gather(input.arrays(), &Selection::all(input.rows()), sharing, ctx, out) }
}
