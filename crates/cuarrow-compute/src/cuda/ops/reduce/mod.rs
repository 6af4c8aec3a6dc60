//! Reducing a column to one row.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{SelectionKind, Sharing, gather_one, kernels_for};
use crate::cuda::primitives::key::{Key, select_by_width};
use crate::cuda::primitives::selection::{Indices, Selection};
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::kernel::{BoundedVec, THREADS, load_in_parallel};
use crate::plan::order::Order;
use crate::plan::totals::{range_of, to_five_words};
use crate::{Out, TypedKernel, kernel_params};

kernel_params! {
    struct Reduce<'a> {
        key: &'a Key,
        rows: usize,
        /// True for a maximum, and false for a minimum. A sum ignores it.
        descending: bool,
        /// The number of partial results to merge. It is zero in the first launch.
        partial_count: usize,
        partials: Out<'a, u8>,
        result: Outputs<'a>,
    }
    /// The size of the largest state that a block writes for the second launch.
    const STATE_BYTES: usize = 48;
}

kernel_params! {
    /// Where a reduction writes its result. Only a sum uses more than `value`.
    struct Outputs<'a> {
        value: Out<'a, u8>,
        width: usize,
        validity: Out<'a, u32>,
        /// Unless this is null, the kernel writes here whether the total is outside `range`.
        overflowed: Out<'a, u64>,
        /// The least total and then the greatest, each in five words.
        range: BoundedVec<u64, 10>,
    }
}

builtins! {
    in "reduce.cu";
    SUM_BOOL: Reduce = "reduce<Sum<bool, WideInt<2>>>";
    SUM_I8: Reduce = "reduce<Sum<i8, WideInt<2>>>";
    SUM_I16: Reduce = "reduce<Sum<i16, WideInt<2>>>";
    SUM_I32: Reduce = "reduce<Sum<i32, WideInt<2>>>";
    SUM_I64: Reduce = "reduce<Sum<i64, WideInt<2>>>";
    SUM_U8: Reduce = "reduce<Sum<u8, WideInt<2>>>";
    SUM_U16: Reduce = "reduce<Sum<u16, WideInt<2>>>";
    SUM_U32: Reduce = "reduce<Sum<u32, WideInt<2>>>";
    SUM_U64: Reduce = "reduce<Sum<u64, WideInt<2>>>";
    SUM_I128: Reduce = "reduce<Sum<WideInt<2>, WideInt<3>>>";
    SUM_I256: Reduce = "reduce<Sum<WideInt<4>, WideInt<5>>>";
    SUM_F16: Reduce = "reduce<Sum<f16, f64>>";
    SUM_F32: Reduce = "reduce<Sum<f32, f64>>";
    SUM_F64: Reduce = "reduce<Sum<f64, f64>>";
    MIN_OR_MAX_8: Reduce = "reduce<MinOrMax<8>>";
    MIN_OR_MAX_4: Reduce = "reduce<MinOrMax<4>>";
    MIN_OR_MAX_F64: Reduce = "reduce<MinOrMax<8, true>>";
    MIN_OR_MAX_F32: Reduce = "reduce<MinOrMax<4, true>>";
    MIN_OR_MAX_ANY: Reduce = "reduce<MinOrMax<0>>";
}

const ROWS_PER_BLOCK: usize = 8 * THREADS as usize;
/// The limit is the same on every GPU, so that floats are added in the same order on all of them.
const MAX_BLOCKS: usize = 4096;

/// For each array, the first row that a sort by its key would give, with nulls last.
///
/// # Safety
///
/// Each array and its key are validated, and have the same rows.
pub(crate) unsafe fn min_or_max(
    arrays: &[DeviceArray],
    keys: &[DeviceArray],
    descending: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let keys = keys
        .iter()
        .map(|key| Ok(Key::of(key, ctx)?.with_nan_last(descending)))
        .collect::<Result<Vec<_>>>()?;
    let kernel_for = |key: &Key| match key.order {
        Order::Float => {
            select_by_width(key.number_width(), [&MIN_OR_MAX_F64, &MIN_OR_MAX_F32, &MIN_OR_MAX_ANY])
        }
        _ => select_by_width(key.number_width(), [&MIN_OR_MAX_8, &MIN_OR_MAX_4, &MIN_OR_MAX_ANY]),
    };
    load_in_parallel(
        kernels_for(arrays, SelectionKind::Indices).chain(keys.iter().map(|key| kernel_for(key).kernel())),
        ctx,
    );
    // SAFETY: the caller's promise. The kernel writes the number of one of the rows, or -1.
    let first = |(array, key): (&DeviceArray, &Key)| unsafe {
        let mut row = uninit_values(1, 8, ctx, ctx.temp())?;
        let (value, range) = ((&mut row).into(), BoundedVec(vec![]));
        let outputs = Outputs { value, width: 8, validity: None.into(), overflowed: None.into(), range };
        reduce(kernel_for(key), key, array.len(), descending, outputs, ctx)?;
        let row = Selection::Indices(Indices::signed(row.freeze(), 1, true));
        gather_one(array, &row, Sharing::ShareAll, ctx, out)
    };
    arrays.iter().zip(&keys).map(first).collect()
}

/// The total of the array as the type `to`, or `None` if it does not fit.
///
/// # Safety
///
/// The array is validated, and `to` is its own type or its `sum_type`.
pub(crate) unsafe fn sum(
    array: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Option<DeviceArray>> {
    use DataType::*;
    let (from, width) = (array.data_type(), to.primitive_width().unwrap_or(8));
    let kernel = match from {
        Boolean => &SUM_BOOL,
        Int8 => &SUM_I8,
        Int16 => &SUM_I16,
        Int32 | Decimal32(..) => &SUM_I32,
        UInt8 => &SUM_U8,
        UInt16 => &SUM_U16,
        UInt32 => &SUM_U32,
        UInt64 => &SUM_U64,
        Decimal128(..) => &SUM_I128,
        Decimal256(..) => &SUM_I256,
        Float16 => &SUM_F16,
        Float32 => &SUM_F32,
        Float64 => &SUM_F64,
        _ => &SUM_I64,
    };
    let always_fits = to == &Float64 || to.is_integer() && from != to && u32::try_from(array.len()).is_ok();
    // SAFETY: the kernel is the one for this type. It writes a value of this width and a word of validity. It also
    // writes whether the total overflowed, straight to pinned memory.
    unsafe {
        let (mut value, mut validity) = (uninit_values(1, width, ctx, out)?, uninit_bitmap(1, ctx, out)?);
        let mut overflowed = (!always_fits).then(|| uninit_values(1, 8, ctx, ctx.staging())).transpose()?;
        let outputs = Outputs {
            value: (&mut value).into(),
            width,
            validity: (&mut validity).into(),
            overflowed: overflowed.as_mut().into(),
            range: range_of(to).into_iter().flat_map(to_five_words).collect(),
        };
        reduce(kernel, &Key::of(array, ctx)?, array.len(), false, outputs, ctx)?;
        let total = DeviceArray::try_new(to.clone(), 1, Some(validity.freeze()), [value.freeze()], [])?;
        let has_overflowed = overflowed.as_mut().map(|word| word.as_host_slice_mut()).transpose()?;
        Ok(has_overflowed.is_none_or(|word| word[0] == 0).then_some(total))
    }
}

/// # Safety
///
/// The key is validated and has `rows` rows. The kernel suits its type, and has the outputs that it writes.
unsafe fn reduce(
    kernel: &TypedKernel<Reduce>,
    key: &Key,
    rows: usize,
    descending: bool,
    result: Outputs,
    ctx: &ExecContext,
) -> Result<()> {
    let blocks = rows.div_ceil(ROWS_PER_BLOCK).clamp(1, MAX_BLOCKS);
    // SAFETY: each block of the first launch writes the state that the second reads.
    let mut partials = unsafe { uninit_values(blocks, STATE_BYTES, ctx, ctx.temp()) }?;
    let mut params =
        Reduce { key, rows, descending, partial_count: 0, partials: (&mut partials).into(), result };
    for (blocks, partial_count) in [(blocks, 0), (1, blocks)] {
        params.partial_count = partial_count;
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(ctx, &params).run_blocks(blocks, THREADS) }?;
    }
    Ok(())
}
