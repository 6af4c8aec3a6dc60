//! Running totals: tiles are summed, those sums are scanned, and then each tile is scanned from its start.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{BufferMut, ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::faults::{Fault, FaultReporter, Faults};
use crate::cuda::primitives::prefix_sums::{PrefixSums, scan_kernel};
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::kernel::column::{Column, may_have_nulls};
use crate::kernel::{THREADS, load_in_parallel};
use crate::plan::order::Order;
use crate::plan::totals::BadLength;
use crate::{Kernel, Out, TypedKernel, kernel_params};

kernel_params! {
    struct Scan<'a> {
        column: &'a Column,
        is_signed: bool,
        rows: usize,
        sums: Out<'a, u64>,
        /// Zero for totals of eight bytes. Otherwise the totals are Arrow offsets of this width.
        offset_width: usize,
        totals: Out<'a, u8>,
        validity: Out<'a, u32>,
        faults: FaultReporter<'a>,
    }
    const SCAN_TILE: usize = 2048;
    const OVERFLOWED: u32 = 0;
    const NEGATIVE: u32 = 1;
}

builtins! {
    in "scan.cu";
    SUM_INTEGERS: Scan = "sum_tiles<u64>";
    SUM_FLOATS: Scan = "sum_tiles<f64>";
    SCAN_INTEGERS: Scan = "scan_tiles<u64>";
    SCAN_FLOATS: Scan = "scan_tiles<f64>";
}

/// The kernels that [`offsets`] needs, apart from [`scan_kernel`].
pub(super) fn offset_kernels() -> [&'static Kernel; 2] {
    [SUM_INTEGERS.kernel(), SCAN_INTEGERS.kernel()]
}

/// The offsets and their total. The offsets have wrapped if the total does not fit `to`, so the caller must check the
/// total.
///
/// # Safety
///
/// The lengths are integers, and `to` is `Int32` or `Int64`.
pub(crate) unsafe fn offsets(
    lengths: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Result<(DeviceArray, usize), BadLength>> {
    let (rows, width) = (lengths.len() + 1, to.primitive_width().unwrap_or(8));
    // SAFETY: the caller's promise, and the scan writes every offset.
    let (offsets, total, fault) = unsafe {
        let mut offsets = uninit_values(rows, width, ctx, out)?;
        let (total, fault) = scan(lengths, width, &mut offsets, None, ctx)?;
        (offsets.freeze(), total, fault)
    };
    Ok(match fault {
        Some(Fault { row, cause: NEGATIVE }) => Err(BadLength::Negative(row)),
        Some(Fault { row, .. }) => Err(BadLength::Overflow(row)),
        None => Ok((DeviceArray::try_new(to.clone(), rows, None, [offsets], [])?, total)),
    })
}

/// The totals, or else the first row at which they overflow.
///
/// # Safety
///
/// The array has booleans, or numbers of eight bytes at most. `to` is their widened type.
pub(crate) unsafe fn cumulative_sum(
    array: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Result<DeviceArray, usize>> {
    // SAFETY: the caller's promise, and the scan writes every total and every word of the validity.
    unsafe {
        let mut totals = uninit_values(array.len(), 8, ctx, out)?;
        let mut validity = may_have_nulls(array).then(|| uninit_bitmap(array.len(), ctx, out)).transpose()?;
        if let (_, Some(fault)) = scan(array, 0, &mut totals, validity.as_mut(), ctx)? {
            return Ok(Err(fault.row));
        }
        DeviceArray::try_new(to.clone(), array.len(), validity.map(BufferMut::freeze), [totals.freeze()], [])
            .map(Ok)
    }
}

/// Writes the running totals. For integers, it returns the final total and the first fault. For floats, it returns
/// neither, and does not wait.
///
/// # Safety
///
/// The array has booleans or numbers of eight bytes at most, and the outputs have room for its rows.
unsafe fn scan(
    array: &DeviceArray,
    offset_width: usize,
    totals: &mut BufferMut,
    mut validity: Option<&mut BufferMut>,
    ctx: &ExecContext,
) -> Result<(usize, Option<Fault>)> {
    let (column, order, rows) = (&Column::of(array, ctx)?, Order::of(array.data_type())?, array.len());
    let (tiles, mut faults) = (rows.div_ceil(SCAN_TILE).max(1), Faults::new(1, ctx)?);
    // SAFETY: the first kernel writes a sum for each tile.
    let mut sums = unsafe { PrefixSums::new(1, tiles, ctx) }?;
    let mut run = |kernel: &TypedKernel<Scan>, sums: &mut PrefixSums| {
        let params = Scan {
            column,
            is_signed: order == Order::Signed,
            rows,
            sums: (&mut sums.words).into(),
            offset_width,
            totals: (&mut *totals).into(),
            validity: validity.as_deref_mut().into(),
            faults: faults.reporter(0),
        };
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(ctx, &params).run_blocks(tiles, THREADS) }
    };
    if order == Order::Float {
        run(&SUM_FLOATS, &mut sums)?;
        sums.scan_floats(ctx)?;
        return run(&SCAN_FLOATS, &mut sums).map(|()| (0, None));
    }
    load_in_parallel([SUM_INTEGERS.kernel(), scan_kernel(), SCAN_INTEGERS.kernel()], ctx);
    run(&SUM_INTEGERS, &mut sums)?;
    let total = sums.scan_for_totals(ctx)?[0];
    run(&SCAN_INTEGERS, &mut sums)?;
    Ok((total, faults.first(ctx)?.map(|(_, fault)| fault)))
}
